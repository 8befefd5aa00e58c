"""F tests of terms and of linear constraints, contrasts, and the analysis of variance.

Each test is a Wald test under the fit's covariance. Under the classical one, that is the same as
comparing the two nested models. For q constraints L b = c, F = d' (L V L')⁻¹ d / q, with
d = L b - c and V the covariance of the estimates b.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.engine.distributions import f_p_values, t_critical, t_p_values
from fastols.engine.wald import Wald, wald_on_effects
from fastols.engine.whitening import Whitener
from fastols.errors import ArgumentError
from fastols.fitting import wald_tests
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import Estimates, finite, positive
from fastols.fitting.models import Models
from fastols.inference.marginal_terms import type_three_hypothesis
from fastols.inference.multiplicity import Adjustment, adjusted_column
from fastols.spec.formula.constraints import Hypothesis, read_hypothesis
from fastols.spec.formula.design import Design
from fastols_kernels.layout import Floats


def _finished(models: Models, results: Floats) -> tuple[Floats, Floats, Floats]:
    """Give df, F and p from Wald results shaped (models, tests, fields)."""
    _, df, f = np.moveaxis(results, 2, 0)
    df = np.where(np.isnan(models.rank)[:, None], np.nan, df)
    f = np.where((models.rse > 0)[:, None], f, np.nan)
    df_den = np.repeat(models.df_inference, f.shape[1])
    return df, f, f_p_values(f.ravel(), df.ravel(), df_den, models.threads)


def wald_table(
    analysis: Analysis[Estimates], hypothesis: Any, adjust: Adjustment | None = None
) -> pa.Table:
    """Give a row for each model. Under the normal distribution, `df_den` is null."""
    job, models, labels = analysis
    parsed = read_hypothesis(hypothesis, job.design)
    is_used = np.count_nonzero(parsed.matrix, axis=0) > 0
    is_used[parsed.zeros] = True
    (f, df), df_den = models.wald(parsed), models.df_of(is_used)
    p_values = f_p_values(f, df, finite(df_den), models.threads)
    columns = {
        "f": tables.floats(f),
        "df_num": tables.integers(df),
        "df_den": tables.integers(df_den),
        "p_value": tables.floats(p_values),
        **adjusted_column(p_values[:, None], adjust),
    }
    return labels.table(columns)


def _read_contrast(text: str, design: Design) -> tuple[Floats, float]:
    """Give a contrast's multiples of the terms, and its constant."""
    zeros, matrix, values = read_hypothesis(text, design)
    if len(zeros) + len(matrix) != 1:
        raise ArgumentError(
            f"{text!r} is {len(zeros) + len(matrix)} combinations of terms. A contrast is one, "
            "such as 'b - a'. List several apart, or test them together with test()."
        )
    return (np.eye(1, len(design.terms), zeros[0])[0], 0.0) if zeros else (matrix[0], -values[0])


def contrast_table(
    analysis: Analysis[Estimates], contrasts: Any, level: float, adjust: Adjustment | None = None
) -> pa.Table:
    """Give a row for each model and each linear combination L b, whose error is √(L V L')."""
    job, models, labels = analysis
    texts = [contrasts] if isinstance(contrasts, str) else contrasts
    is_list = isinstance(texts, list | tuple) and texts
    if not is_list or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ArgumentError("A contrast is a combination of terms, such as 'b - a', or a list.")
    rows, constants = zip(*(_read_contrast(text, job.design) for text in texts), strict=True)
    values, errors = models.combinations(np.array(rows))
    df = finite(np.column_stack([models.df_of(row != 0) for row in rows])).ravel()
    with np.errstate(all="ignore"):
        values, margins = values + constants, errors * t_critical(level, df).reshape(errors.shape)
        t = values / positive(errors)
        columns = {
            "estimate": values,
            "std_error": errors,
            "t": t,
            "p_value": t_p_values(t.reshape(-1, 1), df, models.threads),
            "conf_low": values - margins,
            "conf_high": values + margins,
        }
    arrays = {name: tables.floats(column) for name, column in columns.items()}
    arrays |= adjusted_column(columns["p_value"].reshape(t.shape), adjust)
    return labels.table({"contrast": tables.cycled(texts, 1, len(labels)), **arrays}, len(texts))


def anova_table(analysis: Analysis, kind: Any) -> pa.Table:
    """Give a row for each model and each term of its formula."""
    if kind not in (1, 2, 3, "I", "II", "III"):
        raise ArgumentError(
            f"kind must be 1 (each term after those before it), 2 or 3, not {kind!r}."
        )
    models, effects = analysis.models, analysis.job.design.effects
    interactions = [effect for effect in effects if len(effect.atoms) > 1]
    nothing = np.empty((0, len(analysis.terms)))

    is_third = kind in (3, "III")
    marginal = [type_three_hypothesis(analysis.job.design, effect) for effect in effects * is_third]

    def test_effects(whitener: Whitener, rows: Any) -> Floats:
        distances = whitener.effects / (whitener.target_scale * models.test_unit[rows])[:, None]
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
            elif is_third:
                result = wald_tests.of_hypothesis(models.tested(whitener, rows), marginal[index])
            else:
                given = [
                    place
                    for other in interactions
                    if effect.atoms < other.atoms
                    for place in other.places
                ]
                result = wald_tests.of_hypothesis(
                    models.tested(whitener, rows),
                    Hypothesis(list(effect.places), nothing, nothing[:, 0]),
                    given,
                )
            results[:, index] = np.column_stack(result)
        return results

    results = models.for_whiteners(test_effects)
    df, f, p_values = _finished(models, results)
    with np.errstate(over="ignore"):
        squares = results[:, :, 0] * models.test_unit[:, None] ** 2
    columns = {
        "term": tables.cycled([effect.name for effect in effects], 1, len(results)),
        "df": tables.integers(df),
        "sum_sq": tables.floats(np.where(np.isnan(df), np.nan, squares)),
        "f": tables.floats(f),
        "p_value": tables.floats(p_values),
    }
    return analysis.labels.table(columns, len(effects))
