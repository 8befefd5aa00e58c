"""Errors and tests for two-stage least squares."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.grouping.chunks import Chunk
from fastols.data.output import tables
from fastols.engine.distributions import chi_square_p_values, f_p_values
from fastols.engine.two_stages import JointFactors, norms
from fastols.engine.wald import wald_on_effects
from fastols.engine.whitening import Whitener
from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import positive
from fastols.fitting.instruments import TwoStageModels, joint_analysis
from fastols.fitting.models import Models, Robust
from fastols.inference.covariance import Covariance
from fastols.inference.covariance.estimation import sum_meats
from fastols.inference.covariance.meats import Meats
from fastols_kernels.layout import Flags, Floats, Ints

WEAK_F = 10


class Strength(NamedTuple):
    """How well the instruments explain each endogenous column. Arrays are (models, columns)."""

    f: Floats
    df_num: Floats
    df_den: Floats
    partial_r2: Floats
    conditional_f: Floats


class _Errors(NamedTuple):
    """A robust covariance, and the joint columns' rows to compute it from."""

    covariance: Covariance
    joint: Analysis
    at_hand: Chunk | None

    def of(self, stage: Models, on_rows: Models, places: Ints) -> Robust:
        """Give a stage's errors. In a pass, its coordinates lie at `places` among the joint's."""
        analysis = self.joint._replace(models=on_rows)

        def stage_meats(covariance: Covariance) -> Meats:
            meats = sum_meats(analysis, self.at_hand, covariance)
            return Meats.of(stage, meats.squares()[:, places[:, None], places], meats.counts)

        return self.covariance.estimate(analysis.job, stage, stage_meats)


def check_covariance(covariance: Covariance | None) -> None:
    """Refuse a covariance that two stages do not have."""
    if covariance and covariance.kind in ("HC2", "HC3"):
        raise ArgumentError(
            f"{covariance.purpose} needs each row's leverage, which is not defined with "
            "instruments. Use cov='HC1'."
        )


def _test_last(models: Models, first: int) -> tuple[Floats, Floats, Floats]:
    """Test the columns from `first` on. Give F, its numerator's df, and the partial R²."""

    def test(whitener: Whitener, rows: Any) -> Floats:
        distances = whitener.effects / (whitener.target_scale * models.test_unit[rows])[:, None]
        tested = slice(first, None)
        return np.column_stack(
            wald_on_effects(distances, ~whitener.is_aliased, tested, models.meats(rows))
        )

    squares, df, f = models.for_whiteners(test).T
    df = np.where(np.isnan(models.rank), np.nan, df)
    with np.errstate(all="ignore"):
        share = squares / (squares + np.where(models.rse == 0, 0, models.df_resid))
    return np.where(models.rse > 0, f, np.nan), df, share


def _first_stage(models: TwoStageModels, mixes: Floats, errors: _Errors | None) -> Models:
    """Regress a mix of the endogenous columns on the exogenous terms and the instruments."""
    joint, size = models.joint, models.joint.stages.first_endogenous
    states = joint.compute(lambda factors, rows: factors.first_stage_states(mixes[rows]))
    stage = joint.regression(states, np.arange(size + 1))
    if errors:
        whiteners = joint.compute(
            lambda factors, rows: factors.first_stage_on_rows(
                stage.packed_whiteners(rows), mixes[rows]
            )
        )
        stage.robust = errors.of(stage, joint.on_rows(stage, whiteners), np.arange(size))
    return stage


def _conditional_mixes(models: TwoStageModels) -> Floats:
    """Give, down axis 1, each endogenous column less its two-stage fit by the others.

    Those are the columns of (X̂'X̂)⁻¹, each divided by its diagonal entry.
    """
    first = models.joint.stages.first_instrument

    def mixes(whitener: Whitener, _: Any) -> Floats:
        root, scale = whitener.inverse[:, first:], whitener.scale[:, first:]
        inverse = root @ root.transpose(0, 2, 1)
        ratios = scale[:, :, None] / scale[:, None, :]
        return np.nan_to_num(inverse / np.diagonal(inverse, axis1=1, axis2=2)[:, None, :] * ratios)

    return models.for_whiteners(mixes)


def _strength(models: TwoStageModels, errors: _Errors | None) -> Floats:
    """Give the fields of `Strength` along axis 1.

    The conditional F is Sanderson and Windmeijer's (2016). It tests the q instruments on what the
    other p - 1 endogenous columns leave of one, and divides by q - p + 1 in place of q.
    """
    first, count = models.joint.stages.first_instrument, models.joint.stages.n_endogenous
    has_estimate = ~np.isnan(models.solution.estimates[:, -count:])
    mixes = _conditional_mixes(models) if count > 1 else None
    results = []
    for column, unit in enumerate(np.eye(count)):
        stage = _first_stage(models, np.broadcast_to(unit, has_estimate.shape), errors)
        conditional, df, share = f, _, _ = _test_last(stage, first)
        if mixes is not None:
            conditional = _test_last(_first_stage(models, mixes[:, :, column], errors), first)[0]
            conditional = conditional * df / positive(df - has_estimate.sum(axis=1) + 1)
        conditional = np.where(has_estimate[:, column], conditional, np.nan)
        results.append([f, df, stage.df_inference, share, conditional])
    return np.transpose(results, (2, 1, 0))


def add_robust_errors(
    analysis: Analysis[TwoStageModels], covariance: Covariance, at_hand: Chunk | None
) -> None:
    """Give both stages a robust covariance, while the rows are certainly there.

    A row's score is its projected predictors times its structural residual.
    """
    models, errors = analysis.models, _Errors(covariance, joint_analysis(analysis), at_hand)
    models.robust = errors.of(models, models.on_rows(), models.joint.stages.structural[:-1])
    models.robust_strength = _strength(models, errors)


def strength(models: TwoStageModels) -> Strength:
    """Test the first stages, under the fit's covariance."""
    values = _strength(models, None) if models.robust_strength is None else models.robust_strength
    return Strength(*map(np.ascontiguousarray, values.transpose(1, 0, 2)))


def is_weak(models: TwoStageModels) -> Flags:
    """Mark the endogenous columns whose conditional F is below Staiger and Stock's (1997) limit.

    Where too few clusters leave no robust F, the classical one decides.
    """
    f = strength(models).conditional_f
    if models.robust and np.isnan(f).any():
        f = np.where(np.isnan(f), _strength(models, None)[:, -1], f)
    return f < WEAK_F


def first_stage_table(analysis: Analysis[TwoStageModels]) -> pa.Table:
    """Give a row for each model and endogenous column."""
    _, models, labels = analysis
    found, count = strength(models), models.joint.stages.n_endogenous
    p_values = f_p_values(
        found.f.ravel(), found.df_num.ravel(), found.df_den.ravel(), models.threads
    )
    results = {
        "term": tables.cycled(analysis.terms[-count:], 1, len(labels)),
        "f": tables.floats(found.f),
        "df_num": tables.integers(found.df_num),
        "df_den": tables.integers(found.df_den),
        "p_value": tables.floats(p_values),
        "partial_r2": tables.floats(found.partial_r2),
        "conditional_f": tables.floats(found.conditional_f),
    }
    return labels.table(results, count)


def _sargan(models: TwoStageModels) -> dict[str, Floats]:
    """Sargan's (1958) test that the instruments agree: n u'Pu / u'u, where P projects on them.

    It has a degree of freedom for each instrument beyond the endogenous columns. Absorbed effects
    are taken from n, or in short panels the test would reject far too often.
    """
    stages = models.joint.stages
    slopes = models.solution.estimates[:, -stages.n_endogenous :]
    n_instruments = stages.first_endogenous - stages.first_instrument

    def share_and_rank(factors: JointFactors, rows: Any) -> Floats:
        residuals = factors.residuals(np.nan_to_num(slopes[rows]))
        share = (norms(residuals[:, :n_instruments]) / norms(residuals)) ** 2
        return np.column_stack([share, (~factors.is_aliased[:, stages.instruments]).sum(axis=1)])

    share, rank = models.joint.compute(share_and_rank).T
    df = positive(rank - (~np.isnan(slopes)).sum(axis=1))
    sargan = np.where((models.rse > 0) & (df > 0), (models.df_resid + models.rank) * share, np.nan)
    return {"sargan": sargan, "sargan_p_value": chi_square_p_values(sargan, df)}


def _wu_hausman(models: TwoStageModels) -> dict[str, Floats]:
    """Wu's (1973) and Hausman's (1978) test that the endogenous terms are exogenous after all.

    It is the F test of adding their first stages' fitted values to ordinary least squares.
    """
    joint, stages = models.joint, models.joint.stages
    columns = stages.after_exogenous(stages.endogenous, stages.endogenous, stages.target)
    augmented = joint.regression(joint.compute(lambda f, _: f.augmented_states()), columns)
    f, df, _ = _test_last(augmented, stages.first_instrument + stages.n_endogenous)
    f = np.where(np.isnan(models.rank), np.nan, f)
    p_values = f_p_values(f, df, augmented.df_resid, models.threads)
    return {"wu_hausman": f, "wu_hausman_p_value": p_values}


def instrument_checks(models: TwoStageModels) -> dict[str, Floats]:
    """Give the tests that instruments add to `checks()`. They need no rows."""
    return _sargan(models) | _wu_hausman(models)
