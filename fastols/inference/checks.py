"""Tests of each model's assumptions, from one pass over its rows in order."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.data.sources.base import Source
from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.engine.distributions import chi_square_p_values, f_p_values
from fastols.engine.projecting import Fitted, row_results
from fastols.engine.scoring import AssumptionSums
from fastols.fitting.analysis import Analysis
from fastols.fitting.models import Models, positive
from fastols.fitting.passes import Pass
from fastols.inference.collinearity import condition_numbers, inflation_factors
from fastols_kernels.inference import assumptions as fields
from fastols_kernels.inference import rowwise
from fastols_kernels.inference.assumptions import FITTED_2, FITTED_3, LAGS, ONE, RESIDUAL, SQUARE
from fastols_kernels.layout import Floats

_ROW_RESULTS = (
    rowwise.COUNT,
    rowwise.NORMALISED,
    rowwise.ROOT,
    rowwise.FITTED,
    rowwise.STUDENT_RESIDUAL,
    rowwise.RELATIVE_LEVERAGE,
    rowwise.COOKS_DISTANCE,
    rowwise.COORDINATES,
)
_TASK_MODELS = 2**13
_NOTHING_LEFT = 1e-9  # of a column's sum of squares


def _row_values(fitted: Fitted) -> tuple[Floats, Floats]:
    values = empty(fields.COORDINATE_ROWS + fitted.n_columns - 1, fitted.columns.n_rows)
    return values, row_results(fitted, _ROW_RESULTS, values)


def _gather(analysis: Analysis, order_by: str | None, lags: int) -> AssumptionSums:
    job, models = analysis.job, analysis.models
    second = Pass(job.in_order(order_by), models, analysis.keys_for(job), "checks()")
    sums = AssumptionSums(len(models.states), lags, job.design.n_columns - 1)
    with np.errstate(all="ignore"):
        sums.records[:, fields.CENTRE] = models.roots.means[:, -1] if job.design.intercept else 0
        sums.records[:, fields.SPREAD] = models.fitted_spread
        sums.records[:, fields.ROOT_SCALE] = np.sqrt(models.n / models.weight_sum)
    sums.records[:, [fields.MOST_STUDENT, fields.MOST_COOKS]] = -1
    second.in_row_order(_row_values, sums.add)
    return sums


def _explained(
    raw: Floats, left: Floats, target: int, extras: Iterable[int]
) -> tuple[Floats, Floats]:
    """Give the squares of one extra column that others explain beyond the model, and their rank."""
    places = [*extras, target]
    left = left[:, places][:, :, places]
    explained, rank = np.zeros((2, len(raw)))
    for index, place in enumerate(places[:-1]):
        pivot = left[:, index, index]
        is_new = pivot > _NOTHING_LEFT * raw[:, place, place]
        column = np.where(is_new[:, None], left[:, index] / np.sqrt(pivot)[:, None], 0)
        left = left - column[:, :, None] * column[:, None, :]
        explained, rank = explained + column[:, -1] ** 2, rank + is_new
    return explained, positive(rank)


def _residual_tests(
    models: Models, sums: AssumptionSums, rows: slice, lags: int
) -> dict[str, Floats]:
    raw, left = sums.products(rows)
    n = positive(raw[:, ONE, ONE])
    rss = np.where(models.rse > 0, raw[:, RESIDUAL, RESIDUAL], np.nan)

    curve, df_curve = _explained(raw, left, RESIDUAL, (FITTED_2, FITTED_3))
    df_rest = positive(models.df_resid - df_curve)
    reset = curve / df_curve / (np.maximum(rss - curve, 0) / df_rest) + 0 * positive(
        models.df_model
    )

    lagged, df_lags = _explained(raw, left, RESIDUAL, range(LAGS, LAGS + lags))
    godfrey = n * lagged / rss + 0 * positive(models.df_resid - df_lags)

    level, df_level = _explained(raw, left, SQUARE, (ONE,))
    spread = raw[:, SQUARE, SQUARE] - rss**2 / n
    spread = np.where(spread > _NOTHING_LEFT * raw[:, SQUARE, SQUARE], spread, np.nan)
    df_pagan = positive(models.rank + np.nan_to_num(df_level) - 1)
    pagan = n * np.maximum(1 - (left[:, SQUARE, SQUARE] - level) / spread, 0) + 0 * df_pagan

    mean, second = raw[:, ONE, RESIDUAL] / n, rss / n
    third, fourth = raw[:, RESIDUAL, SQUARE] / n, raw[:, SQUARE, SQUARE] / n
    variance = second - mean**2
    skewness = (third - 3 * mean * second + 2 * mean**3) / variance**1.5
    kurtosis = (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance**2
    bera = n / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4)
    return {
        "reset_f": reset,
        "reset_p_value": f_p_values(reset, df_curve, df_rest, 1),
        "durbin_watson": sums.records[rows, fields.STEPS] / rss,
        "breusch_godfrey": godfrey,
        "breusch_godfrey_p_value": chi_square_p_values(godfrey, df_lags),
        "breusch_pagan": pagan,
        "breusch_pagan_p_value": chi_square_p_values(pagan, df_pagan),
        "jarque_bera": bera,
        "jarque_bera_p_value": np.exp(-bera / 2),
    }


def _on_worker(source: Source, analysis: Analysis, *options: Any) -> dict[str, Floats]:
    return row_checks(analysis.on_shard(source), *options)


def row_checks(analysis: Analysis, order_by: str | None, lags: int) -> dict[str, Floats]:
    """Give the checks that need the rows, by column name."""
    job, models = analysis.job, analysis.models
    if job.cluster:  # they depend on the order of all the rows
        return job.cluster.run_whole(job.source, _on_worker, analysis, order_by, lags)
    sums = _gather(analysis, order_by or analysis.job.roles.get("order_by"), lags)

    def test_some(rows: slice) -> dict[str, Floats]:
        with np.errstate(all="ignore"):
            return _residual_tests(models.select(rows), sums, rows, lags)

    spans = workers.spans(len(models.states), _TASK_MODELS) or [slice(0, 0)]
    pieces = workers.run(test_some, spans, models.threads)
    tests = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    records = np.where(np.isnan(models.rank)[:, None], np.nan, sums.records)
    extremes = {
        "max_student_residual": fields.MOST_STUDENT,
        "max_cooks_distance": fields.MOST_COOKS,
    }
    tests |= {
        "n_outliers": records[:, fields.N_OUTLIERS],
        "n_high_leverage": records[:, fields.N_HIGH_LEVERAGE],
    }
    return tests | {
        name: np.where(records[:, field] < 0, np.nan, records[:, field])
        for name, field in extremes.items()
    }


def checks_table(analysis: Analysis, order_by: str | None, lags: int) -> pa.Table:
    """Give a row for each model."""
    results = row_checks(analysis, order_by, lags)
    results["max_vif"] = np.fmax.reduce(inflation_factors(analysis), axis=1, initial=np.nan)
    results["condition_number"] = condition_numbers(analysis)
    return analysis.labels.table(
        {
            name: (tables.integers if name.startswith("n_") else tables.floats)(values)
            for name, values in results.items()
        }
    )
