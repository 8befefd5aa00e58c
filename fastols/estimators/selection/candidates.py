"""The terms that a search may choose among, and the rules that bind them."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from fastols.engine.buffers import bounds_of, sizes_of
from fastols.errors import ArgumentError, listing, suggestion
from fastols.spec.checks import column_names, whole_number
from fastols.spec.formula.constraints import TermNames
from fastols.spec.formula.design import Design, Effect
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import Flags
from fastols_kernels.selection.subsets import Terms

MOST_CANDIDATES = 5_000


class Candidates(NamedTuple):
    """The terms' names, their columns and rules, and which are forced in."""

    names: list[str]
    terms: Terms
    forced: Flags

    @property
    def n_free(self) -> int:
        """The number of terms that are not forced in."""
        return int(np.count_nonzero(~self.forced))

    def columns_of(self, members: Any) -> Flags:
        """Mark the predictors of each subset."""
        return np.repeat(members.astype(bool), sizes_of(self.terms.bounds), axis=-1)


def _powers(node: Node) -> Counter[Node]:
    """Write a node as a product of whole powers."""
    if node.operation == "positive":
        return _powers(node.operands[0])
    if node.operation == "multiply":
        return _powers(node.operands[0]) + _powers(node.operands[1])
    exponent = node.operands[1] if node.operation == "power" else None
    if (
        exponent
        and exponent.operation == "constant"
        and exponent.value > 1
        and exponent.value.is_integer()
    ):
        return Counter(
            {base: count * int(exponent.value) for base, count in _powers(node.operands[0]).items()}
        )
    return Counter() if node.operation == "constant" else Counter([node])


def _needs(effects: list[Effect]) -> list[tuple[int, int]]:
    """Pair each interaction or power with each of its lower terms."""
    powers = [sum(map(_powers, effect.atoms), Counter[Node]()) for effect in effects]
    # Each term is filed under its rarest variable, so that few pairs need comparing.
    uses = Counter(base for power in powers for base in power)
    filed: defaultdict[Node | None, list[int]] = defaultdict(list)
    for place, power in enumerate(powers):
        filed[min(power, key=uses.__getitem__, default=None)].append(place)
    return sorted(
        (higher, lower)
        for higher, power in enumerate(powers)
        if power.total() > 1
        for base in (None, *power)
        for lower in filed[base]
        if powers[lower] < power
    )


def named_places(argument: str, names: Any, design: Design) -> set[int]:
    """Give the places, among a design's terms, of the terms that an argument names."""
    if not (wanted := column_names(argument, names)):
        return set()
    known, found = TermNames(design), set[int]()
    for name in wanted:
        if (places := known.find(name)) is None:
            others = [effect.name for effect in design.effects if effect.places]
            raise ArgumentError(
                f"{argument}= names {name!r}, which is not a term. {suggestion(name, others)}"
            )
        found.update(places)
    return found


def make_candidates(
    design: Design, min_size: Any, max_size: Any, include: Any, hierarchy: bool, split_factors: bool
) -> Candidates:
    """Check the arguments that every search shares."""
    effects = [effect for effect in design.effects if effect.places]
    if split_factors:
        effects = [
            part
            for effect in effects
            for part in (
                [
                    effect._replace(name=design.terms[place], places=range(place, place + 1))
                    for place in effect.places
                ]
                if effect.has_factor
                else [effect]
            )
        ]
    if len(effects) > MOST_CANDIDATES:
        raise ArgumentError(
            f"There are {len(effects):,} candidate terms, and the limit is {MOST_CANDIDATES:,}."
        )
    names = [effect.name for effect in effects]
    included = named_places("include", include, design)
    forced = np.array([not included.isdisjoint(effect.places) for effect in effects], bool)
    needs = np.array(_needs(effects) if hierarchy and design.is_built else [], np.int64).reshape(
        -1, 2
    )
    forced[needs[forced[needs[:, 0]], 1]] = True
    least = whole_number("min_size", min_size, 0)
    most = (
        len(names) if max_size is None else min(whole_number("max_size", max_size, 0), len(names))
    )
    if least > most:
        raise ArgumentError(f"min_size is {least}, but a model can have at most {most} terms.")
    if forced.sum() > most:
        raise ArgumentError(
            f"max_size is {most}, but {listing([names[term] for term in np.flatnonzero(forced)])} "
            "must be in every model."
        )
    bounds = bounds_of([len(effect.places) for effect in effects])
    return Candidates(
        names,
        Terms(bounds, needs.ravel(), len(needs), len(names), int(bounds[-1]), least, most),
        forced,
    )
