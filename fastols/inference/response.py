"""Predictions in the target's own units, where the model is of its logarithm.

If log y is normal with mean m and variance v, then y has the mean exp(m + v / 2). A plain exp(m)
is the median, and falls short of every total. `smearing.py` adds what other errors call for.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows
from fastols.data.output import tables
from fastols.engine.buffers import empty
from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import positive, quietly
from fastols.fitting.job import Job
from fastols.inference.accuracy import groups_of_rows, job_of_rows, over_spans, target_atoms
from fastols.inference.rowwise import RowTables
from fastols.spec.formula.design import Design
from fastols.spec.formula.parse import Atom
from fastols_kernels.layout import Floats

Maker: TypeAlias = Callable[[Analysis[Any]], RowTables]
# It gives the standard deviation of some rows about their predictions: (outputs, rows).
Spreads: TypeAlias = Callable[[Analysis[Any], Rows], Floats]

_RATES = {"log": 1.0, "log1p": 1.0, "log2": math.log(2), "log10": math.log(10)}


class Logarithm(NamedTuple):
    """The target log(y + constant) / rate."""

    rate: float
    constant: float

    @quietly
    def undone(self, values: Floats) -> Floats:
        """Give y."""
        if self.constant == 1:
            return np.expm1(self.rate * values)
        return np.exp(self.rate * values) - self.constant


def _logarithm_in(atom: Atom) -> Logarithm | None:
    node = atom.node
    if node.operation == "column":
        return None
    if node.operation in _RATES:
        inner, constant = node.operands[0], float(node.operation == "log1p")
        if inner.operation in ("add", "subtract"):
            first, second = inner.operands
            if second.operation == "constant":
                inner, constant = (
                    first,
                    constant + second.value * (1 if inner.operation == "add" else -1),
                )
            elif first.operation == "constant" and inner.operation == "add":
                inner, constant = second, constant + first.value
        return Logarithm(_RATES[node.operation], constant)
    raise ArgumentError(
        f"scale='response' undoes only a target's logarithm, and this one is {atom.name}. Leave "
        "it out, and undo the transform yourself."
    )


def logarithms_of(design: Design) -> list[Logarithm | None]:
    """Give each target's logarithm, or None for a plain column. Refuse any other transform."""
    return list(map(_logarithm_in, target_atoms(design)))


def rates_of(design: Design) -> Floats:
    """Give what turns each target into a natural logarithm, or 0 if it is no logarithm."""
    return np.array([_RATES.get(atom.node.operation, 0.0) for atom in target_atoms(design)])


def _of_rows(analysis: Analysis[Any], rows: Rows, values: Floats, of_new: Floats) -> Floats:
    """Give each row the values of its group's models, or `of_new` if its key is new."""
    groups, places = groups_of_rows(analysis.job, rows, analysis.labels)
    of_groups = np.append(values, of_new).reshape(-1, len(of_new))[groups]
    return of_groups.T.take(places, axis=1, out=empty(len(of_new), len(places)), mode="clip")


def per_weight(job: Job, rows: Rows, spreads: Floats) -> Floats:
    """Turn standard deviations at a weight of 1 into those at each row's weight."""
    if job.spec.weights is None:
        return spreads
    return spreads / np.sqrt(positive(as_floats(rows.columns[job.spec.weights])))


def spreads_of_groups(analysis: Analysis[Any], rows: Rows, noise: Floats) -> Floats:
    """Give each row the `noise` of its group's models."""
    unknown = np.full(analysis.labels.per_group, np.nan)
    return per_weight(analysis.job, rows, _of_rows(analysis, rows, noise, unknown))


def no_spreads(analysis: Analysis[Any], rows: Rows) -> Floats:
    """Give zeros, for a model that tells nothing of its errors."""
    return np.zeros((analysis.labels.per_group, rows.n_rows))


def spreads_of_intervals(analysis: Analysis[Any], rows: Rows, make: Maker) -> Floats:
    """Give the errors behind the prediction intervals that `make` gives."""
    return np.array(list(map(as_floats, pa.concat_tables(make(analysis)).columns[1::4])))


@quietly
def _on_response_scale(
    columns: list[Floats], log: Logarithm, lift: Floats, interval: str | None
) -> list[Floats]:
    """Undo a prediction, and any error and limits. Those of a new row are quantiles."""
    mean = log.undone(columns[0] + lift)
    mean[np.isinf(mean)] = np.nan
    if not interval:
        return [mean]
    _, error, low, high = columns
    limits = [log.undone(end + (lift if interval == "confidence" else 0)) for end in (low, high)]
    return [mean, (mean + log.constant) * np.sqrt(np.expm1((log.rate * error) ** 2)), *limits]


def response_predictions(
    analysis: Analysis[Any],
    make: Maker,
    spreads: Spreads,
    smearing: Floats | None,
    interval: str | None,
    n_kept: int,
    more: Sequence[str],
) -> RowTables:
    """Give the tables of `make` with each logarithm undone. It needs the `more` columns."""
    logs, width = logarithms_of(analysis.job.design), 4 if interval else 1
    per_group = analysis.labels.per_group

    @quietly
    def undo(rows: Rows, table: pa.Table, span: slice) -> pa.Table:
        rows, columns = rows.take(span), table[span].columns
        block = analysis._replace(job=job_of_rows(analysis.job, rows))
        smears = np.zeros((per_group, 1))
        if smearing is not None and len(smearing):
            # Only a pooled model predicts a new key, and all its groups have the same.
            smears = _of_rows(block, rows, smearing, smearing[:per_group])
        for output, spread in enumerate(spreads(block, rows)):
            if log := logs[output % len(logs)]:
                its = slice(n_kept + output * width, n_kept + (output + 1) * width)
                lift = log.rate * spread**2 / 2 + smears[output] / log.rate
                undone = _on_response_scale(list(map(as_floats, columns[its])), log, lift, interval)
                columns[its] = map(tables.floats, undone)
        return pa.Table.from_arrays(columns, names=table.column_names)

    for rows in analysis.job.blocks(more):
        table = pa.concat_tables(make(analysis._replace(job=job_of_rows(analysis.job, rows))))
        if rows.n_rows:
            yield from over_spans(partial(undo, rows, table), analysis.job, rows)
        else:
            yield table
    return None
