"""What `summary()` says about selections and penalised fits. It stays short with many terms."""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.output import tables
from fastols.data.output.report import Grid, Report, grid
from fastols_kernels.layout import Floats
from fastols_kernels.selection.subsets import Bytes

MOST_SUBSETS = 10
_MOST_TERMS, _MOST_IN_A_CELL = 30, 6
_QUANTILES = {"5%": 0.05, "median": 0.5, "95%": 0.95}


def _joined(names: Sequence[str], most: int) -> str:
    rest = f" and {len(names) - most:,} more" * (len(names) > most)
    return " + ".join(names[:most]) + rest if names else "no terms"


def _last(table: pa.Table, name: str) -> pa.ChunkedArray:
    """Give a result's column, though a key may have the same name."""
    return table.column(table.schema.get_all_field_indices(name)[-1])


def _by_term(terms: Sequence[str], columns: dict[str, Floats]) -> list[list[str] | Grid]:
    """Give a row for each of the first terms, and count the rest."""
    shown = {name: tables.floats(values[:_MOST_TERMS]) for name, values in columns.items()}
    table = pa.table({"term": pa.array(terms[:_MOST_TERMS], pa.string()), **shown})
    rest = len(terms) - _MOST_TERMS
    return [grid(table), *([[f"And {rest:,} more terms."]] if rest > 0 else [])]


def summarise_subsets(
    opening: list[str], terms: list[str], chosen: Bytes, subsets: pa.Table, criterion: str
) -> Report:
    """Name one model's chosen terms, and list some rows of its `models()`."""
    if not len(chosen):
        return Report.of([opening])
    choice = _joined(list(itertools.compress(terms, chosen[0])), _MOST_TERMS)
    columns = {name: _last(subsets, name) for name in ("size", "r2", "adj_r2", "cp", "aic", "bic")}
    names = [_joined(each or [], _MOST_IN_A_CELL) for each in _last(subsets, "terms").to_pylist()]
    table = pa.table({**columns, "terms": names})
    return Report.of(
        [[*opening, f"Chosen: {choice}"], [f"The best subsets by {criterion}:"], grid(table)]
    )


def summarise_choices(opening: list[str], terms: list[str], chosen: Bytes) -> Report:
    """Give the share of a batch's models that chose each term, the commonest first."""
    if not len(chosen):
        return Report.of([opening])
    shares, sizes = chosen.mean(axis=0), chosen.sum(axis=1)
    order = np.argsort(-shares, kind="stable")
    extent = f"Terms chosen: {sizes.min()} to {sizes.max()}, with a median of {np.median(sizes):g}"
    by_term = _by_term([terms[at] for at in order], {"share of models": shares[order]})
    return Report.of([[*opening, extent], *by_term])


def summarise_penalised(
    opening: list[str], terms: list[str], estimates: Floats, statistics: pa.Table
) -> Report:
    """List one model's non-zero estimates, or the spread of a batch's, the commonest first."""
    known = estimates[~np.isnan(estimates).any(axis=1)]
    if not len(known):
        return Report.of([opening])
    shares = (known != 0).mean(axis=0)
    order = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
    measures = {name: _last(statistics, name) for name in ("n", "alpha", "n_nonzero", "r2")}
    if len(estimates) == 1:
        columns, overall = {"estimate": known[0, order]}, pa.table(measures)
    else:
        levels = list(_QUANTILES.values())
        columns = {"share non-zero": shares[order]}
        columns |= zip(_QUANTILES, np.quantile(known[:, order], levels, axis=0), strict=True)
        spreads = {name: pc.quantile(values, levels) for name, values in measures.items()}
        overall = pa.table({"": list(_QUANTILES), **spreads})
    n_zero = len(terms) - len(order)
    closing = [f"Terms left at zero: {n_zero:,}"] * bool(n_zero)
    closing.append("The estimates are shrunk, so they have no standard errors or p-values.")
    by_term = _by_term([terms[at] for at in order], columns)
    return Report.of([opening, grid(overall), *by_term, closing])
