"""Tests of each model's assumptions, from one pass over its rows in order."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.engine.distributions import chi_square_p_values, f_p_values
from fastols.engine.projecting import row_results
from fastols.engine.scoring import AssumptionSums
from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.fitting.models import Models, positive
from fastols.fitting.passes import Pass, Visit
from fastols.fitting.reducing import runner_of
from fastols.inference.collinearity import condition_numbers, inflation_factors
from fastols_kernels.inference import assumptions as fields
from fastols_kernels.inference import rowwise
from fastols_kernels.inference.assumptions import (
    FITTED_2,
    FITTED_3,
    NOTHING_LEFT,
    ONE,
    RESIDUAL,
    SQUARE,
)
from fastols_kernels.layout import Floats, Ints

MOST_LAGS = 1000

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


def _gather(analysis: Analysis, order_by: str | None, lags: int) -> AssumptionSums:
    job, models = analysis.job, analysis.models
    second = Pass(job, models, analysis.keys_for(job), "checks()", order_by=order_by)
    sums = AssumptionSums(len(models.states), lags, job.design.n_columns - 1)

    def row_values(visit: Visit, _: Ints) -> tuple[Floats, Ints]:
        fitted = second.fitted(visit)
        values = empty(fields.COORDINATE_ROWS + fitted.n_columns - 1, fitted.columns.n_rows)
        second.note(visit, row_results(fitted, _ROW_RESULTS, values))
        return values, visit.models

    with np.errstate(all="ignore"):
        sums.records[:, fields.CENTRE] = (
            models.unit_factors.means[:, -1] if job.design.intercept else 0
        )
        sums.records[:, fields.SPREAD] = models.fitted_spread
        sums.records[:, fields.ROOT_SCALE] = np.sqrt(models.n / models.weight_sum)
    sums.records[:, [fields.MOST_STUDENT, fields.MOST_COOKS]] = -1
    second.in_row_order(row_values, sums.add)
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
        is_new = pivot > NOTHING_LEFT * raw[:, place, place]
        column = np.where(is_new[:, None], left[:, index] / np.sqrt(pivot)[:, None], 0)
        left = left - column[:, :, None] * column[:, None, :]
        explained, rank = explained + column[:, -1] ** 2, rank + is_new
    return explained, positive(rank)


def _reset(models: Models, raw: Floats, left: Floats, rss: Floats) -> dict[str, Floats]:
    """Ramsey's (1969) RESET: the F test of adding the fitted values' squares and cubes."""
    gain, df_gain = _explained(raw, left, RESIDUAL, (FITTED_2, FITTED_3))
    df_rest = positive(models.df_resid - df_gain)
    f = gain / df_gain / (np.maximum(rss - gain, 0) / df_rest)
    f = np.where(models.df_model > 0, f, np.nan)
    return {"reset_f": f, "reset_p_value": f_p_values(f, df_gain, df_rest, 1)}


def _serial_correlation(models: Models, records: Floats, has_lags: bool) -> dict[str, Floats]:
    """Test the residuals u of T periods.

    Durbin and Watson's (1950) statistic is Σ (uₜ - uₜ₋₁)² / Σ uₜ². Breusch's and Godfrey's (1978)
    is T R², from the regression of u on the model's columns and on its own lags.
    """
    n_periods, squares = records[:, fields.N_PERIODS], records[:, fields.PERIOD_SQUARES]
    # A model that has an effect for each period leaves its periods no residuals.
    varies = (models.rse > 0) & (n_periods > 1) & (squares > NOTHING_LEFT * n_periods)
    squares = np.where(varies, squares, np.nan)
    df = positive(records[:, fields.LAG_RANK])
    has_room = has_lags & (np.minimum(models.df_resid, n_periods - 1) > df)
    godfrey = np.where(has_room, n_periods * records[:, fields.LAG_SQUARES] / squares, np.nan)
    return {
        "durbin_watson": records[:, fields.STEP_SQUARES] / squares,
        "breusch_godfrey": godfrey,
        "breusch_godfrey_p_value": chi_square_p_values(godfrey, df),
    }


def _breusch_pagan(models: Models, raw: Floats, left: Floats, rss: Floats) -> dict[str, Floats]:
    """Koenker's (1981) form: n R², from squared residuals on a constant and the model's columns."""
    n = positive(raw[:, ONE, ONE])
    level, df_level = _explained(raw, left, SQUARE, (ONE,))
    spread = raw[:, SQUARE, SQUARE] - rss**2 / n
    df = positive(models.rank + np.nan_to_num(df_level) - 1)
    spread = np.where((spread > NOTHING_LEFT * raw[:, SQUARE, SQUARE]) & (df > 0), spread, np.nan)
    pagan = n * np.maximum(1 - (left[:, SQUARE, SQUARE] - level) / spread, 0)
    return {"breusch_pagan": pagan, "breusch_pagan_p_value": chi_square_p_values(pagan, df)}


def _jarque_bera(raw: Floats, rss: Floats) -> dict[str, Floats]:
    """Jarque and Bera's (1980) statistic: n / 6 * (skewness² + (kurtosis - 3)² / 4)."""
    n = positive(raw[:, ONE, ONE])
    mean, second = raw[:, ONE, RESIDUAL] / n, rss / n
    third, fourth = raw[:, RESIDUAL, SQUARE] / n, raw[:, SQUARE, SQUARE] / n
    variance = second - mean**2
    skewness = (third - 3 * mean * second + 2 * mean**3) / variance**1.5
    kurtosis = (fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance**2
    bera = n / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4)
    return {"jarque_bera": bera, "jarque_bera_p_value": np.exp(-bera / 2)}


def row_checks(analysis: Analysis, order_by: str | None, lags: int) -> dict[str, Floats]:
    """Give the checks that need the rows, by column name."""
    if lags > MOST_LAGS:
        raise ArgumentError(
            f"lags is {lags:,}, and the limit is {MOST_LAGS:,}. Pass the number of periods over "
            "which errors may stay correlated."
        )
    # They depend on the order of all the rows.
    return runner_of(analysis.job).run_whole(analysis, _check_rows, order_by, lags)


def _check_rows(analysis: Analysis, order_by: str | None, lags: int) -> dict[str, Floats]:
    job, models = analysis.job, analysis.models
    # If no model has room for the lags, only Durbin and Watson's one is worth summing.
    has_lags = bool((models.df_resid > lags).any())
    sums = _gather(analysis, order_by or job.spec.roles.get("order_by"), lags if has_lags else 1)

    def test_some(rows: slice) -> dict[str, Floats]:
        some, (raw, left) = models.select(rows), sums.finish(rows)
        rss = np.where(some.rse > 0, raw[:, RESIDUAL, RESIDUAL], np.nan)
        with np.errstate(all="ignore"):
            return (
                _reset(some, raw, left, rss)
                | _serial_correlation(some, sums.records[rows], has_lags)
                | _breusch_pagan(some, raw, left, rss)
                | _jarque_bera(raw, rss)
            )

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


def checks_table(
    analysis: Analysis, order_by: str | None, lags: int, checked: dict[str, Floats] | None = None
) -> pa.Table:
    """Give a row for each model. `checked` is the result of `row_checks`, if that is at hand."""
    results = dict(checked or row_checks(analysis, order_by, lags))
    results["max_vif"] = np.fmax.reduce(inflation_factors(analysis), axis=1, initial=np.nan)
    results["condition_number"] = condition_numbers(analysis)
    return analysis.labels.table(
        {
            name: (tables.integers if name.startswith("n_") else tables.floats)(values)
            for name, values in results.items()
        }
    )
