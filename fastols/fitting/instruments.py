"""Two-stage least squares, from the state of all the model's columns and its instruments."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastols.engine.solving import solve
from fastols.engine.two_stages import JointFactors, Stages
from fastols.errors import FormulaError
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import RANK_DEFICIENT, SATURATED, positive, statistic
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.spec.formula.design import make_design
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.linear import solve as fields
from fastols_kernels.linear.solve import Settings


def stages_of(job: Job) -> Stages:
    """Find the instruments and the endogenous terms among a job's joint columns."""
    parsed, design = job.spec.parsed, job.design
    effects = design.effects[-parsed.n_instruments - parsed.n_endogenous :]
    starts = (effects[at].places.start + 1 - design.intercept for at in (0, parsed.n_instruments))
    return Stages(next(starts), next(starts), design.n_columns - 1)


def check_order_condition(job: Job) -> None:
    """Refuse a model whose instruments have fewer columns than its endogenous terms."""
    stages = stages_of(job)
    n_instruments = stages.first_endogenous - stages.first_instrument
    if not stages.n_endogenous:
        raise FormulaError(
            "The endogenous terms have no column of their own, as when a factor has one level. "
            "Leave out the brackets."
        )
    if n_instruments < stages.n_endogenous:
        raise too_few_instruments(stages.n_endogenous, f"the instruments have {n_instruments}")


def too_few_instruments(n_endogenous: int, finding: str) -> FormulaError:
    """Give the error for a model that no group's rows can identify."""
    return FormulaError(
        f"There are too few instruments: the endogenous terms have {n_endogenous} "
        f"column{'s' * (n_endogenous > 1)}, and {finding}. Add instruments, or treat fewer terms "
        "as endogenous."
    )


def _some_settings(settings: Settings, columns: Ints) -> Settings:
    return settings._replace(precision=settings.precision[columns], noise=settings.noise[columns])


def _blank(models: Models, is_blank: Flags) -> None:
    """Take away some models' estimates, before anything has been read from them."""
    estimates, errors, summary, _ = models.solution
    estimates[is_blank] = errors[is_blank] = np.nan
    for place in (fields.RANK, fields.RESIDUAL_NORM, fields.EXPLAINED_NORM, fields.R2):
        summary[is_blank, place] = np.nan


@dataclass
class Joint:
    """The least-squares models of the joint columns, from which every stage follows."""

    models: Models
    stages: Stages

    def select(self, rows: slice | Ints) -> "Joint":
        """Give that of some models."""
        return Joint(self.models.select(rows), self.stages)

    def compute(self, task: Callable[[JointFactors, Any], Any], chosen: Ints | None = None) -> Any:
        """Compute a row for each model, or each chosen one, from the factors of a few at a time."""
        models = self.models

        def of_some(rows: Any) -> Any:
            states, whiteners = models.states[rows], models.packed_whiteners(rows)
            return task(
                JointFactors(states, whiteners, self.stages, models.settings.intercept), rows
            )

        return models.for_some(of_some, chosen)

    def regression(self, states: Floats, columns: Ints) -> Models:
        """Solve states that were derived from the joint ones, and that have these columns."""
        joint, settings = self.models, _some_settings(self.models.settings, columns)
        models = replace(
            joint,
            states=states,
            settings=settings,
            solution=solve(states, settings, joint.threads),
            factor_columns=np.append(joint.factor_columns, False)[columns[:-1]],
        )
        is_unfitted = np.isnan(joint.rank)
        _blank(models, is_unfitted)
        models.solution.summary[is_unfitted, fields.STATUS] = joint.status[is_unfitted]
        return models

    def ordinary(self) -> Models:
        """Give the models that take every term for exogenous."""
        states = self.compute(lambda factors, _: factors.ordinary_states())
        return self.regression(states, self.stages.structural)

    def on_rows(self, stage: Models, whiteners: Floats) -> Models:
        """Give a stage's models as a pass over the joint columns takes them."""
        solution = self.models.solution._replace(summary=stage.solution.summary, whitener=whiteners)
        return replace(self.models, solution=solution)


@dataclass
class TwoStageModels(Models):
    """Second stages. Their states give the estimates, the residuals and the covariance of 2SLS."""

    joint: Joint = field(kw_only=True)
    robust_strength: Floats | None = None  # the first stages' tests, under a robust covariance

    @classmethod
    def of(
        cls, second: Models, joint: Joint, robust_strength: Floats | None = None
    ) -> "TwoStageModels":
        """Give second stages with what they came from."""
        parts = {name: getattr(second, name) for name in Models.__dataclass_fields__}
        return cls(**parts, joint=joint, robust_strength=robust_strength)

    def select(self, rows: slice | Ints) -> "TwoStageModels":
        strength = None if self.robust_strength is None else self.robust_strength[rows]
        return self.of(super().select(rows), self.joint.select(rows), strength)

    @property
    def is_unidentified(self) -> Flags:
        """Whether the instruments leave some endogenous term undetermined."""
        return np.isnan(self.rank) & ~np.isnan(self.joint.models.rank)

    @statistic
    def tss(self) -> Floats:
        """The target's weighted sum of squares, centred if there is an intercept."""
        return np.where(np.isnan(self.rank), np.nan, self.joint.models.tss)

    @statistic
    def log_lik(self) -> Floats:
        """The estimates maximise no likelihood, so there is none."""
        return np.full(len(self.states), np.nan)

    def on_rows(self) -> Models:
        """Give the models as a pass over the joint columns takes them."""
        whiteners = self.joint.compute(
            lambda factors, rows: factors.second_stage_on_rows(self.packed_whiteners(rows))
        )
        return self.joint.on_rows(self, whiteners)


def _redundant(joint: Joint) -> Flags:
    """Mark the endogenous columns that follow from the earlier terms, instruments aside."""
    n_endogenous, estimates = joint.stages.n_endogenous, joint.models.solution.estimates
    is_redundant: Flags = np.isnan(estimates[:, -n_endogenous:])
    if len(suspects := np.flatnonzero(is_redundant.any(axis=1))):
        estimates = joint.select(suspects).ordinary().solution.estimates
        is_redundant[suspects] = np.isnan(estimates[:, -n_endogenous:])
    return is_redundant


def second_stages(joint: Joint) -> TwoStageModels:
    """Give the two-stage estimates. A model that is not identified has none at all.

    Dropping the term that has no instrument would bias all the others.
    """
    is_redundant, stages = _redundant(joint), joint.stages
    states = joint.compute(lambda factors, rows: factors.second_stage_states(is_redundant[rows]))
    second = joint.regression(states, stages.structural)
    summary, totals = second.solution.summary, joint.models.solution.summary
    is_aliased = np.isnan(second.solution.estimates[:, -stages.n_endogenous :])
    is_unidentified = (is_aliased & ~is_redundant).any(axis=1) & ~np.isnan(joint.models.rank)
    with np.errstate(all="ignore"):
        spread = np.hypot(totals[:, fields.EXPLAINED_NORM], totals[:, fields.RESIDUAL_NORM])
        summary[:, fields.R2] = 1 - (summary[:, fields.RESIDUAL_NORM] / positive(spread)) ** 2
    _blank(second, is_unidentified)
    summary[is_unidentified, fields.STATUS] = RANK_DEFICIENT
    models = TwoStageModels.of(second, joint)
    summary[models.df_resid == 0, fields.STATUS] = SATURATED  # absorbed effects may use up the rows
    return models


def two_stages(analysis: Analysis) -> Analysis[TwoStageModels]:
    """Give the structural model's analysis, from the least-squares one of the joint columns."""
    job, models, labels = analysis
    check_order_condition(job)
    return Analysis(structural_job(job), second_stages(Joint(models, stages_of(job))), labels)


def structural_job(job: Job) -> Job:
    """Give the job without the instruments' columns. A null in one still drops its row."""
    stages = stages_of(job)
    design, _ = job.design.keeping(np.isin(np.arange(1, stages.target), stages.structural))
    return job.with_spec(design=design)


def joint_job(job: Job, settings: Settings | None = None) -> Job:
    """Give the job of the joint columns again, from that of the structural model."""
    narrow = job.design
    design = make_design(job.spec.parsed, narrow.learnt)
    design = replace(design, targets=narrow.targets, target_atoms=narrow.target_atoms)
    if settings is not None:
        precision, noise = settings.precision[1:-1].tolist(), settings.noise[1:-1].tolist()
        design = replace(design, precision=precision, noise=noise)
    return job.with_spec(design=design)


def joint_analysis(analysis: Analysis[TwoStageModels]) -> Analysis:
    """Undo `two_stages`."""
    job, models, labels = analysis
    return Analysis(joint_job(job, models.joint.models.settings), models.joint.models, labels)


def analysis_on_rows(analysis: Analysis[TwoStageModels]) -> Analysis:
    """Give an analysis whose passes see the projected predictors and the structural residuals."""
    return joint_analysis(analysis)._replace(models=analysis.models.on_rows())
