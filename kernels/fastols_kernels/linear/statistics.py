"""The classical statistics of very many models, as Arrow's columns, in one pass over memory.

A model for each row makes this table as large as the data, and a NumPy call for each step would
cost more than the fit. The formulas are those of `fastols.fitting.models`.
"""

import math
from typing import NamedTuple

from llvmlite import ir

from fastols_kernels.compiler.jit import inline, kernel
from fastols_kernels.layout import LOG_WEIGHT_SUM, N_DROPPED, Floats, Ints
from fastols_kernels.linalg.packs import gather_rows
from fastols_kernels.linear import solve
from fastols_kernels.linear.solve import Settings
from fastols_kernels.simd.bits import bits_of
from fastols_kernels.simd.elementary import log
from fastols_kernels.simd.memory import address_of_table, fence, stream_to
from fastols_kernels.simd.primitives import IR_VECTOR, IR_WORDS, LANES, VECTOR, Emitter, primitive
from fastols_kernels.simd.vectors import Vector, is_number, load, sqrt, store, where

COUNTS = ("status", "n", "n_dropped", "rank", "df_model", "df_resid")
MEASURES = ("rss", "tss", "rse", "r2", "adj_r2", "f", "log_lik", "aic", "bic")
_N_COUNTS = len(COUNTS)
_LOG_2_PI_E = math.log(2 * math.pi) + 1


class Table(NamedTuple):
    """A row for each of `COUNTS`, as int64, and of `MEASURES`. Rows are padded to 64 models."""

    values: Floats
    validity: Ints  # a bit for each value; they start clear


@primitive(VECTOR, VECTOR)
def _as_integers(emit: Emitter, value: ir.Value) -> ir.Value:
    """Give a vector that has the bits of whole numbers as int64."""
    return emit.ir.bitcast(emit.ir.fptosi(value, IR_WORDS), IR_VECTOR)


@inline
def _write(table: Table, column: int, model: int, value: Vector) -> None:
    is_known = abs(value) < 2.0**63 if column < _N_COUNTS else is_number(value)
    if column < _N_COUNTS:
        value = _as_integers(where(is_known, value, 0.0))
    stream_to(address_of_table(table.values) + (column * table.values.shape[1] + model) * 8, value)
    table.validity[column, model >> 6] |= bits_of(is_known) << (model & 63)


@inline
def _positive(value: Vector) -> Vector:
    return where(value > 0.0, value, math.nan)


@inline
def _log_of_positive(value: Vector) -> Vector:
    return where((value > 0.0) & (value < math.inf), log(value), _positive(value))


@kernel
def write_statistics(
    counts: Floats,
    summary: Floats,
    settings: Settings,
    first: int,
    rows: Ints,
    packed: Floats,
    table: Table,
    f_test: Floats,
) -> None:
    """Write some models' statistics from place `first`, a multiple of 64.

    `f_test` gets a row for each of F and its two degrees of freedom.
    """
    for start in range(0, len(summary), LANES):
        for lane in range(LANES):
            rows[lane] = min(start + lane, len(summary) - 1)
        gather_rows(counts, rows, LANES, packed)
        n_dropped = load(packed, N_DROPPED * LANES)
        log_weights = load(packed, LOG_WEIGHT_SUM * LANES) * (0.0 if settings.frequency else 1.0)
        gather_rows(summary, rows, LANES, packed)
        n, rank = load(packed, solve.N * LANES), load(packed, solve.RANK * LANES)
        residual = load(packed, solve.RESIDUAL_NORM * LANES)
        explained, r2 = load(packed, solve.EXPLAINED_NORM * LANES), load(packed, solve.R2 * LANES)
        df_model, df_resid = rank - (1.0 if settings.intercept else 0.0), n - rank
        rse, log_n = residual / sqrt(df_resid), _log_of_positive(n)
        ratio = explained / _positive(rse)
        f = ratio * ratio / _positive(df_model)
        log_lik = log_weights * 0.5 - n * (_log_of_positive(residual) + (_LOG_2_PI_E - log_n) * 0.5)
        model = first + start
        _write(table, 0, model, load(packed, solve.STATUS * LANES))
        _write(table, 1, model, n)
        _write(table, 2, model, n_dropped)
        _write(table, 3, model, rank)
        _write(table, 4, model, df_model)
        _write(table, 5, model, df_resid)
        _write(table, 6, model, residual * residual)
        _write(table, 7, model, explained * explained + residual * residual)
        _write(table, 8, model, rse)
        _write(table, 9, model, r2)
        _write(table, 10, model, r2 - (1.0 - r2) * df_model / _positive(df_resid))
        _write(table, 11, model, f)
        _write(table, 12, model, log_lik)
        _write(table, 13, model, 2.0 * rank - 2.0 * log_lik)
        _write(table, 14, model, log_n * rank - 2.0 * log_lik)
        store(f_test[0], start, f)
        store(f_test[1], start, df_model)
        store(f_test[2], start, df_resid)
    fence()
