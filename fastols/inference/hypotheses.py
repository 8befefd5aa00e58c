"""F tests of terms and of linear constraints, and the analysis of variance.

Each is a Wald test under the fit's covariance. Under the classical one, that is the same as
comparing the two nested models. For q constraints L b = c, F = d' (L V L')⁻¹ d / q, with
d = L b - c and V the covariance of the estimates b.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.engine.distributions import f_p_values
from fastols.engine.wald import Wald, wald, wald_on_effects
from fastols.engine.whitening import Whitener
from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.fitting.models import Models
from fastols.spec.formula.constraints import Hypothesis, read_hypothesis
from fastols_kernels.layout import Floats


def _noise(models: Models, rows: Any) -> Floats:
    """Give the unit of a test's distances. A perfect fit still has sums of squares."""
    return np.where(models.rse[rows] > 0, models.rse[rows], 1.0)


def _test(
    models: Models, whitener: Whitener, rows: Any, hypothesis: Hypothesis, given: Sequence[int] = ()
) -> Wald:
    """Test a hypothesis, supposing that the `given` terms are zero."""
    first = whitener.first_term
    estimates, noise = np.nan_to_num(models.solution.estimates[rows]), _noise(models, rows)[:, None]
    zeros = np.array([*given, *hypothesis.zeros], np.int64)
    directions = whitener.inverse[:, first + zeros]
    distances = estimates[:, zeros] / whitener.scale[:, first + zeros] / noise
    is_deficient = whitener.is_aliased.any()
    # A factor's aliased column changes what the others mean, unless it is tested with them.
    outside = models.factor_columns.copy()
    outside[first + zeros] = False
    is_void = np.zeros(len(estimates), bool)
    if is_deficient and outside.any():
        is_void |= (whitener.involved[:, first + zeros[len(given) :]] & outside).any(axis=(1, 2))
    if len(hypothesis.matrix):
        combinations = np.zeros((len(estimates), len(hypothesis.matrix), len(outside)))
        combinations[:, :, first:] = hypothesis.matrix * whitener.scale[:, None, first:]
        largest = abs(combinations).max(axis=2)
        combinations /= largest[:, :, None]
        directions = np.concatenate([directions, combinations @ whitener.inverse], axis=1)
        gaps = (estimates @ hypothesis.matrix.T - hypothesis.values) / largest / noise
        distances = np.concatenate([distances, gaps], axis=1)
        if is_deficient:
            uses_aliased = (combinations != 0) & (whitener.is_aliased & ~models.factor_columns)[
                :, None, :
            ]
            is_void |= (uses_aliased | (whitener.breaks(combinations) & outside)).any(axis=(1, 2))
    result = wald(directions, distances, models.meats(rows), len(given))
    return Wald(*(np.where(is_void, np.nan, field) for field in result))


def _finished(models: Models, results: Floats) -> tuple[Floats, Floats, Floats]:
    """Give df, F and p from Wald results shaped (models, tests, fields)."""
    _, df, f = np.moveaxis(results, 2, 0)
    df = np.where(np.isnan(models.rank)[:, None], np.nan, df)
    f = np.where((models.rse > 0)[:, None], f, np.nan)
    df_den = np.repeat(models.df_inference, f.shape[1])
    return df, f, f_p_values(f.ravel(), df.ravel(), df_den, models.threads)


def test_table(analysis: Analysis, hypothesis: Any) -> pa.Table:
    """Give a row for each model."""
    models, parsed = analysis.models, read_hypothesis(hypothesis, analysis.job.design)
    results = models.for_whiteners(
        lambda whitener, rows: np.column_stack(_test(models, whitener, rows, parsed))
    )
    df, f, p_values = _finished(models, results[:, None])
    columns = {
        "f": tables.floats(f),
        "df_num": tables.integers(df),
        "df_den": tables.integers(models.df_inference),
    }
    return analysis.labels.table({**columns, "p_value": tables.floats(p_values)})


def anova_table(analysis: Analysis, kind: Any) -> pa.Table:
    """Give a row for each model and each term of its formula."""
    if kind not in (1, 2, "I", "II"):
        raise ArgumentError(f"kind must be 1 (each term after those before it) or 2, not {kind!r}.")
    models, effects = analysis.models, analysis.job.design.effects
    interactions = [effect for effect in effects if len(effect.atoms) > 1]
    nothing = np.empty((0, len(analysis.terms)))

    def test_effects(whitener: Whitener, rows: Any) -> Floats:
        distances = whitener.effects / (whitener.target_scale * _noise(models, rows))[:, None]
        results = np.empty((len(distances), len(effects), len(Wald._fields)))
        for index, effect in enumerate(effects):
            if kind in (1, "I"):
                places = slice(
                    whitener.first_term + effect.places.start,
                    whitener.first_term + effect.places.stop,
                )
                result = wald_on_effects(
                    distances, ~whitener.is_aliased, places, models.meats(rows)
                )
            else:
                given = [
                    place
                    for other in interactions
                    if effect.atoms < other.atoms
                    for place in other.places
                ]
                result = _test(
                    models,
                    whitener,
                    rows,
                    Hypothesis(list(effect.places), nothing, nothing[:, 0]),
                    given,
                )
            results[:, index] = np.column_stack(result)
        return results

    results = models.for_whiteners(test_effects)
    df, f, p_values = _finished(models, results)
    with np.errstate(over="ignore"):
        squares = results[:, :, 0] * _noise(models, slice(None))[:, None] ** 2
    columns = {
        "term": tables.cycled([effect.name for effect in effects], 1, len(results)),
        "df": tables.integers(df),
        "sum_sq": tables.floats(np.where(np.isnan(df), np.nan, squares)),
        "f": tables.floats(f),
        "p_value": tables.floats(p_values),
    }
    return analysis.labels.table(columns, len(effects))
