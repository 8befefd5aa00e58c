"""Two-stage least squares with absorbed effects, which are taken out of the instruments too."""

from typing import Any, Self

import pyarrow as pa

from fastols.data.output.report import Report
from fastols.data.sources.locations import Location
from fastols.estimators.absorbed.fit import absorb_targets, effects_of, interleaved, joined
from fastols.estimators.absorbed.result import AbsorbedFit
from fastols.estimators.absorbed.summary import summarise
from fastols.estimators.instruments import check_some_identified
from fastols.fitting.analysis import Analysis
from fastols.fitting.instruments import Joint, TwoStageModels, structural_job, two_stages
from fastols.fitting.job import Job
from fastols.inference.covariance import Covariance
from fastols.inference.instruments import add_robust_errors
from fastols.results.instrumented import Instrumented, instrument_blocks
from fastols.results.model_file.instruments import restore_two_stages, two_stage_parts


class AbsorbedInstrumentedFit(Instrumented, AbsorbedFit, kind="absorbed_instrumented"):
    """Models with absorbed effects that were fitted by two-stage least squares."""

    def _more_contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return two_stage_parts(self._models)

    @classmethod
    def _restore(cls, table: pa.Table, description: dict[str, Any], home: Location) -> Self:
        plain = AbsorbedFit._restore(table, description, home)
        analysis = restore_two_stages(plain._analysis, table, description)
        return cls(analysis, plain._absorbed, plain._effects)

    def checks(self, order_by: str | None = None, lags: int = 1) -> pa.Table:
        """Test each model's instruments. Residuals are not tested after absorbing."""
        if order_by is not None or lags != 1:
            return super().checks(order_by, lags)  # which refuses
        return self._labels.table(self._checks_of_states())

    def summary(self, checks: bool = True) -> Report:
        """Describe the models and their first stages. `checks` changes nothing."""
        more = instrument_blocks(self._analysis)
        return summarise(self._analysis, self._absorbed, self._effects, self.statistics(), more)


def fit_absorbed_instrumented(job: Job, covariance: Covariance | None) -> AbsorbedInstrumentedFit:
    """Absorb the effects, and fit both stages to what they leave."""
    job, withins = absorb_targets(job)
    pieces = []
    for within in withins:
        analysis = two_stages(Analysis(within.job, within.models(), within.job.labels(within.keys)))
        if covariance:
            add_robust_errors(analysis, covariance, within.at_hand)
        pieces.append(analysis.models)
    stages = pieces[0].joint.stages
    joint = Joint(joined([piece.joint.models for piece in pieces]), stages)
    strength = interleaved([piece.robust_strength for piece in pieces])
    models = TwoStageModels.of(joined(pieces), joint, strength)
    check_some_identified(models)
    absorbed = interleaved([within.absorbed for within in withins])
    return AbsorbedInstrumentedFit(
        Analysis(structural_job(job), models, job.labels(withins[0].keys)),
        absorbed._replace(slack=absorbed.slack[:, stages.structural[1:-1] - 1]),
        effects_of(withins),
    )
