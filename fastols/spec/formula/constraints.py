"""Reads a hypothesis: names of terms that are zero, and linear constraints on them."""

import functools
import itertools
import re
from typing import Any, NamedTuple

import numpy as np

from fastols.errors import ArgumentError, suggestion
from fastols.spec.formula.design import Design
from fastols.spec.formula.parse import parser_faults
from fastols_kernels.layout import Floats

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"


class Hypothesis(NamedTuple):
    """The terms in `zeros` are zero, and `matrix @ estimates == values`."""

    zeros: list[int]
    matrix: Floats
    values: Floats


def _squeezed(name: str) -> str:
    return re.sub(r"[\s`]", "", name).replace("**", "^").replace('"', "'")


class TermNames:
    """Finds a model's names in text, however they are spaced or quoted."""

    def __init__(self, design: Design) -> None:
        self.places: dict[str, range] = {}
        for effect in design.effects:
            self.places[effect.name] = effect.places
            if len(effect.atoms) == 1 and (node := next(iter(effect.atoms))).operation == "C":
                self.places.setdefault(node.columns()[0], effect.places)
        self.places |= {term: range(place, place + 1) for place, term in enumerate(design.terms)}
        self._loose = {_squeezed(name): places for name, places in self.places.items()}

    def find(self, text: str) -> range | None:
        """Give the places of the term, or of all the columns of the factor, that text names."""
        orders = itertools.islice(itertools.permutations(_squeezed(text).split(":")), 120)
        found = (self._loose.get(":".join(order)) for order in orders)
        return self.places.get(
            text.strip(), next((places for places in found if places is not None), None)
        )

    def replaced(self, text: str) -> tuple[str, list[int]]:
        """Write each name in a constraint as `v` and its number in the list that is returned."""
        rest, plain, used = _squeezed(text), "", []
        while rest:
            ends = (match.start() for match in reversed(list(re.finditer(r"[-+*/=,)]|$", rest))))
            end = next(
                (
                    end
                    for end in ends
                    if rest[:end] in self._loose and not re.fullmatch(_NUMBER, rest[:end])
                ),
                0,
            )
            if end:
                places = self._loose[rest[:end]]
                if len(places) != 1:
                    raise ArgumentError(
                        f"In {text!r}: {rest[:end]} is {len(places)} columns. Name one, or list it "
                        "alone to test them all."
                    )
                used += [] if places[0] in used else [places[0]]
                plain += f" v{used.index(places[0])} "
            elif match := re.match(rf"{_NUMBER}(?![\w.])|[-+*/=,()]", rest):
                end = match.end()
                plain += (
                    np.format_float_positional(float(match[0]), trim="-")
                    if match[0][-1].isdigit()
                    else match[0]
                )
            else:
                unknown = re.split(r"[-+*/=,]", rest)[0]
                raise ArgumentError(
                    f"The model has no term {unknown!r}. {suggestion(unknown, self.places)}"
                )
            rest = rest[end:]
        return plain, used


@functools.lru_cache(maxsize=64)
def _equations(plain: str, n_names: int) -> Floats:
    from formulaic.utils.constraints import LinearConstraints

    equations = []
    for chain in plain.split(","):
        sides = chain.split("=") if "=" in chain else [chain, "0"]
        equations += [f"({left}) - ({right})" for left, right in itertools.pairwise(sides)]
    parsed = LinearConstraints.from_spec(equations, [f"v{index}" for index in range(n_names)])
    return np.column_stack([parsed.constraint_matrix, parsed.constraint_values])


def _constraints(text: str, names: TermNames, n_terms: int) -> Floats:
    """Give a row for each equation in the text: its multiples of the terms, then its value."""
    plain, used = names.replaced(text)
    try:
        equations = _equations(plain, len(used))
    except parser_faults():
        raise ArgumentError(
            f"{text!r} is not a linear constraint such as 'a = b' or 'a + 2 * b = 1'."
        ) from None
    rows = np.zeros((len(equations), n_terms + 1))
    rows[:, [*used, -1]] = equations
    return rows


def read_hypothesis(hypothesis: Any, design: Design) -> Hypothesis:
    """Read a name or a constraint, or a list of them."""
    items = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    if (
        not isinstance(items, list | tuple)
        or not items
        or not all(isinstance(item, str) and item.strip() for item in items)
    ):
        raise ArgumentError(
            "A hypothesis is a list of terms, such as ['a', 'b'], or a constraint, such as 'a = b'."
        )
    names, n_terms = TermNames(design), len(design.terms)
    zeros: set[int] = set()
    blocks = [np.empty((0, n_terms + 1))]
    for item in items:
        if (places := names.find(item)) is not None:
            zeros.update(places)
        else:
            blocks.append(_constraints(item, names, n_terms))
    rows = np.concatenate(blocks)
    free = np.delete(rows, sorted(zeros), axis=1)
    kept: list[int] = []
    for index in range(len(rows)):
        if not np.isfinite(rows[index]).all():
            raise ArgumentError(f"The constraints {hypothesis!r} hold a number that is not finite.")
        multiples = np.linalg.lstsq(free[kept, :-1].T, free[index, :-1])[0]
        left = abs(free[index] - multiples @ free[kept])
        size = abs(free[index]) + abs(multiples) @ abs(free[kept])
        if left[:-1].sum() > 1e-12 * size[:-1].sum():
            kept.append(index)
        elif left[-1] > 1e-12 * size[-1]:
            raise ArgumentError(f"The constraints {hypothesis!r} cannot all hold.")
    if not zeros and not kept and len(rows):
        raise ArgumentError(f"{hypothesis!r} constrains no term.")
    return Hypothesis(sorted(zeros), rows[kept, :-1], rows[kept, -1])
