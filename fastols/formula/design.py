"""The columns of a model, and how to get them from the data's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastols.data.numbers import check_numeric, precision
from fastols.data.rows import Column, Rows
from fastols.data.sources import Source
from fastols.errors import ArgumentError

INTERCEPT = "Intercept"
MOST_TERMS = 10_000


class Design(NamedTuple):
    """The terms and targets of a model."""

    terms: list[str]
    targets: list[str]
    intercept: bool
    inputs: list[str]  # the data's columns: the predictors', then the targets'
    precision: list[float]  # of each predictor

    @property
    def n_columns(self) -> int:
        """The columns in a state: ones, the predictors and a target."""
        return len(self.precision) + 2

    def columns(self, rows: Rows) -> list[Column]:
        """Give the predictors, then the targets."""
        return [rows.columns[name] for name in self.inputs]


def plain_design(
    source: Source,
    predictors: Mapping[str, Sequence[str]],
    targets: Mapping[str, Sequence[str]],
    intercept: bool,
) -> Design:
    """Make a design of the data's own columns, each given with its labels."""
    source.check_names([*targets, *predictors])
    terms = [INTERCEPT] * intercept + [label for labels in predictors.values() for label in labels]
    names = [label for labels in targets.values() for label in labels]
    if not terms or not names:
        raise ArgumentError("The model needs a target, and a predictor or an intercept.")
    if len(terms) > MOST_TERMS:
        raise ArgumentError(f"The model has {len(terms):,} terms, and the limit is {MOST_TERMS:,}.")
    if Counter(terms)[INTERCEPT] > 1:
        raise ArgumentError(
            f"A predictor is named {INTERCEPT!r}. Leave it out, or fit without an intercept."
        )
    for role, columns in (("a target", targets), ("a predictor", predictors)):
        for name in columns:
            check_numeric(name, source.types(name)[0], role)
    precisions = [max(map(precision, source.types(name))) for name in predictors]
    per_term = [
        value for value, labels in zip(precisions, predictors.values(), strict=True) for _ in labels
    ]
    return Design(terms, names, intercept, [*predictors, *targets], per_term)
