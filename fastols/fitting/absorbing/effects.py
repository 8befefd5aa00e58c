"""What a fit keeps of its absorbed effects, to report them and to predict."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastols.engine.panels.tables import column_of
from fastols.fitting.absorbing.levels import Levels
from fastols.fitting.absorbing.structure import Structure
from fastols.fitting.absorbing.within import Explained
from fastols.fitting.estimates import quietly
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.linear.regroup import Codes

# A null vector's sum over a row's levels is rounding below the first, and real above the second.
_NULL_ROUNDING, _LEAST_GAP = 1e-6, 1e-3
_SOLVE_ERROR = 1e-11


class Connections(NamedTuple):
    """Which sums of effects the rows determine. The arrays have a value for each level."""

    anchor: int  # the formula's first effect, which holds the constant
    parts: list[Codes]  # for each other effect, labels of the parts that it forms with the anchor
    null_vector: Floats | None  # with three effects or more: random effects that change no row

    @classmethod
    def of(
        cls, structure: Structure, explained: Explained, first: tuple[str, ...]
    ) -> "Connections":
        """Take them from a solve, whose last column was that of the null vector."""
        anchor, projection = structure.levels.columns.index(first), explained.projection
        parts = [labels for pair, labels in structure.links.parts.items() if anchor in pair]
        if len(parts) < 2:
            return cls(anchor, parts, None)
        # The solve bounds a weighted error, which leaves most room in the lightest rows.
        errors = _SOLVE_ERROR * np.sqrt(structure.weight_sums / structure.links.lightest())
        null_vector = column_of(projection.layers[0], len(projection.shifts))
        if np.any(errors > _NULL_ROUNDING):
            shrinkage = _NULL_ROUNDING / np.clip(errors, _NULL_ROUNDING, _LEAST_GAP)
            null_vector = null_vector * shrinkage[structure.levels.groups]
        return cls(anchor, parts, null_vector)

    def others(self) -> list[tuple[int, Codes]]:
        """Give each effect but the anchor, with its labels."""
        return [(at + (at >= self.anchor), labels) for at, labels in enumerate(self.parts)]

    def select(self, levels: Ints) -> "Connections":
        """Give those of some levels."""
        null_vector = None if self.null_vector is None else self.null_vector[levels]
        return Connections(self.anchor, [labels[levels] for labels in self.parts], null_vector)

    def determine(self, codes: Codes) -> Flags:
        """Mark the rows whose levels' effects have a sum that the fit determines."""
        is_known = np.ones(codes.shape[1], bool)
        for effect, labels in self.others():
            is_known &= labels[codes[effect]] == labels[codes[self.anchor]]
        if self.null_vector is not None:
            is_known &= abs(self.null_vector[codes].sum(axis=0)) < _NULL_ROUNDING
        return is_known


class TargetEffects(NamedTuple):
    """The effects of some targets that have the same rows."""

    explained: Explained
    connections: Connections

    @quietly
    def estimates(self, levels: Levels, terms: list[str], target: str, slopes: Floats) -> Floats:
        """Give each level's effect on a target, from each group's slopes. NaN if it has no rows.

        In each connected part, the first level of every effect but the anchor has 0.
        """
        projection, places = self.explained.projection, self.explained.places(terms, [target])
        groups, anchor = levels.groups[:-1], self.connections.anchor
        anchored = slice(*levels.starts[anchor, [0, -1]])
        estimates, constants = np.zeros(levels.n_levels), np.zeros(len(slopes))
        for place, factors in zip(places, [*-slopes.T, np.ones(len(slopes))], strict=True):
            estimates += column_of(projection.layers, place)[:, :-1].sum(axis=0) * factors[groups]
            constants += projection.shifts[place] * factors
        for effect, labels in self.connections.others():
            span = slice(*levels.starts[effect, [0, -1]])
            _, firsts, parts = np.unique(labels[span], return_index=True, return_inverse=True)
            references = estimates[span][firsts]
            estimates[span] -= references[parts]
            if len(firsts):
                found = np.searchsorted(labels[span][firsts], labels[anchored])
                estimates[anchored] += references.take(found, mode="clip")
        estimates[anchored] += constants[groups[anchored]]
        return estimates


class Effects(NamedTuple):
    """The levels, and the effects of every target."""

    levels: Levels
    of_targets: list[TargetEffects]

    def select(self, group: int | Ints | None, targets: Sequence[str]) -> "Effects":
        """Give those of some targets, in one group, in some, or with no groups."""
        kept = [each for each in self.of_targets if set(targets) & set(each.explained.targets)]
        if group is None:
            return Effects(self.levels, kept)
        levels, codes = (
            self.levels.of_group(group) if isinstance(group, int) else self.levels.of_groups(group)
        )
        for at, (explained, connections) in enumerate(kept):
            columns = range(len(explained.projection.shifts))
            explained = explained._replace(projection=explained.projection.select(columns, codes))
            kept[at] = TargetEffects(explained, connections.select(codes))
        return Effects(levels, kept)
