"""`GlmFit`: the result of `glm`."""

import functools
from dataclasses import replace
from typing import Any, Literal, Unpack

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows
from fastols.data.output.report import cell
from fastols.data.sources.reading import ReadOptions
from fastols.engine.distributions import chi_square_p_values
from fastols.engine.reweighting import row_terms
from fastols.errors import ArgumentError, ColumnError, check_choice, in_models, listing
from fastols.estimators.reweighted.base import Diagnose, FittedRows, ReweightedFit
from fastols.estimators.reweighted.links import Family, choose_family
from fastols.fitting.dense import DenseEstimates
from fastols.fitting.estimates import SEPARATED, positive, quietly
from fastols.fitting.job import Job
from fastols.fitting.reweighting.job import TRIALS, ReweightedJob, checked_trials, trials_of
from fastols.inference.accuracy import Deviance, Observed
from fastols.inference.deviance_tests import deviance_tests
from fastols.inference.prediction import InverseLink
from fastols.results.base import Names, NewRows, Path
from fastols.results.regression import Interval
from fastols_kernels.inference.projection import LEAST_SLACK
from fastols_kernels.layout import Floats
from fastols_kernels.reweighted import families

_OVERDISPERSED, _SIGNIFICANT = 1.25, 0.001


def _diagnose(
    family: Family, dispersions: Floats, ranks: Floats, rows: FittedRows
) -> tuple[dict[str, Floats], Floats]:
    """Give the residuals and the influence of Pregibon (1981).

    The leverage h is w x'(X'WX)⁻¹x. With r the Pearson residual, Cook's distance is
    r² h / (φ p (1 - h)²). The standardised residual is the deviance residual over √(φ (1 - h)).
    """
    trials = trials_of(rows.job, rows.rows)
    targets = rows.targets if trials is None else rows.targets / trials
    precisions = rows.precisions if trials is None else rows.precisions * trials
    terms, dispersion = (
        row_terms(family.code, targets, rows.linear),
        positive(dispersions[rows.models]),
    )
    mean, deviance = family.inverse_link(rows.linear)[0], precisions * terms.deviance
    residual, pearson = (
        np.copysign(np.sqrt(deviance), terms.pearson),
        np.sqrt(precisions) * terms.pearson,
    )
    leverage = precisions * (terms.root * rows.errors) ** 2 / dispersion
    leverage[1 - leverage <= LEAST_SLACK] = 1
    slack = positive(1 - leverage)
    return {
        "fitted": mean,
        "linear_predictor": rows.linear,
        "residual": targets - mean,
        "deviance_residual": residual,
        "pearson_residual": pearson,
        "std_residual": residual / np.sqrt(dispersion * slack),
        "leverage": leverage,
        "cooks_distance": (pearson / slack) ** 2 * leverage / (dispersion * ranks[rows.models]),
    }, rows.counts * deviance


@quietly
def _deviance_at_mean(family: Family, observed: Floats, mean: Floats) -> Floats:
    """Give the deviance of some rows. It depends on the mean alone, so any link will do."""
    mean = np.maximum(mean, np.finfo(float).tiny)
    if family.name != "binomial":
        return row_terms(family.code, observed, np.log(mean)).deviance
    logit = np.log(mean) - np.log1p(-np.minimum(mean, 1 - 2.0**-53))
    return row_terms(families.LOGIT, observed, logit).deviance


class GlmFit(ReweightedFit, kind="glm"):
    """One generalised linear model, or a batch. Its methods are those of `Fit` that still apply.

    The diagnostics are ``fitted``, ``linear_predictor``, ``residual``, ``deviance_residual``,
    ``pearson_residual``, ``std_residual``, ``leverage`` and ``cooks_distance``.
    """

    _DIAGNOSTICS = (
        "fitted",
        "linear_predictor",
        "residual",
        "deviance_residual",
        "pearson_residual",
        "std_residual",
        "leverage",
        "cooks_distance",
    )
    _PLOTTED_RESIDUAL = "deviance_residual"

    @property
    def _family(self) -> Family:
        return choose_family(self._settings["family"], self._settings["link"])

    def _inverse_link(self) -> InverseLink:
        return self._family.inverse_link

    def _deviance(self) -> Deviance:
        return functools.partial(_deviance_at_mean, self._family)

    def _scored_columns(self) -> list[str]:
        return [name] if (name := self._job.spec.roles.get(TRIALS)) else []

    @quietly
    def _observed(self, job: Job, rows: Rows) -> Observed:
        values, trials = job.design.target_values(rows), None
        for name in self._scored_columns():
            trials = positive(checked_trials(name, job, rows))
            values = values / trials
        family = self._family
        is_wrong = (values <= 0 if family.name == "gamma" else values < 0) & np.isfinite(values)
        is_wrong |= (family.name == "binomial") & (values > 1)
        if is_wrong.any():
            target = job.design.targets[int(is_wrong.any(axis=1).argmax())]
            raise ColumnError(
                f"Column {target!r} has a value that a {family.name} model cannot give. Mend or "
                "filter such rows."
            )
        return Observed(values, trials)

    def _diagnoser(self) -> tuple[DenseEstimates, Diagnose, Floats]:
        statistics, classical = self._statistics, self._models
        if "_classical" in statistics:
            classical = replace(classical, matrices=statistics["_classical"])
        diagnose = functools.partial(
            _diagnose, self._family, statistics["dispersion"], statistics["rank"]
        )
        return classical, diagnose, statistics["deviance"]

    @quietly
    def _overdispersion(self) -> str | None:
        """Say if Pearson's statistic is well above its degrees of freedom, and not by chance."""
        statistics = self._statistics
        if not self._settings["may_be_overdispersed"] or self._settings["errors"]:
            return None
        chi2, df = statistics["pearson_chi2"], positive(statistics["df_resid"])
        is_over = (chi2 > _OVERDISPERSED * df) & (chi_square_p_values(chi2, df) < _SIGNIFICANT)
        # Some of a large batch exceed any level by chance.
        if np.count_nonzero(is_over) <= 10 * _SIGNIFICANT * len(self):
            return None
        ratio = cell(float(np.median((chi2 / df)[is_over]).round(2)))
        return (
            f"Overdispersion{in_models(is_over)}: the variance is about {ratio} times what a "
            f"{self._family.name} model allows, so the standard errors are too small. Use "
            "cov='HC1', or cluster=."
        )

    def _notes(self) -> list[str]:
        family, errors = self._family, self._settings["errors"]
        tests = "t" if family.has_free_dispersion else "normal"
        notes = [f"Family {family.name}, link {family.link}. Tests use the {tests} distribution."]
        notes += [f"Standard errors: {errors}"] if errors else []
        if (is_separated := self._models.status == SEPARATED).any():
            is_named: Any = self._statistics["_runs_off"].any(axis=0)
            names = [term for term, named in zip(self.terms, is_named, strict=True) if named]
            notes.append(
                f"The estimates run off to infinity{in_models(is_separated)}, along "
                f"{listing(names)}. Drop such a term, or merge a level whose outcomes are all "
                "alike with another, or leave its rows out."
            )
        return notes + list(filter(None, [self._overdispersion()]))

    def predict(  # type: ignore[override]
        self,
        data: Any = None,
        interval: Interval | None = None,
        level: float = 0.95,
        *,
        scale: Literal["response", "link"] = "response",
        x: Any = None,
        by: Any = None,
        weights: Any = None,
        keep: Names = None,
        output: Path | None = None,
        client: Any = None,
        **read_options: Unpack[ReadOptions],
    ) -> pa.Table:
        """Predict each new row's mean, which for a binomial model is the chance of a success.

        Parameters
        ----------
        interval
            ``"confidence"`` for the limits of the mean, carried over from the linear predictor.
        scale
            ``"link"`` gives the linear predictor in place of the mean.
        data, level, x, by, weights, keep, output, client, **read_options
            As for `Fit.predict`.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.glm({"x": [0, 0, 1, 1], "y": [1, 3, 7, 9]}, "y ~ x", family="poisson")
        >>> fit.predict({"x": [0, 1]})["prediction"].to_numpy().round(6).tolist()
        [2.0, 8.0]
        """
        check_choice("scale", scale, ("response", "link"))
        rows = NewRows(data, x, by, weights, keep, output, client, read_options)
        inverse_link = self._inverse_link() if scale == "response" else None
        return self._predict(rows, interval, level, inverse_link=inverse_link)

    def anova(self, kind: Literal[1, 2, "I", "II"] = 1) -> pa.Table:
        """Give a likelihood-ratio test of each term. This fits smaller models to the rows.

        Parameters
        ----------
        kind
            1 tests each term after those before it. 2 tests it after all that do not contain it.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.glm({"x": [0, 0, 1, 1], "y": [1, 3, 7, 9]}, "y ~ x", family="poisson")
        >>> round(fit.anova()["deviance"][0].as_py(), 4)
        7.7098
        """
        if self._settings["errors"]:
            raise ArgumentError(
                "A likelihood-ratio test takes the model's own variance on trust, which this fit's "
                "robust errors do not. Use test('term'), or fit again without cov= and cluster=."
            )
        self._job.source.check_rereadable("anova()")
        assert isinstance(self._job, ReweightedJob)
        columns = deviance_tests(
            self._job, self._family.code, self._statistics, self._models.df_inference, kind
        )
        return self._labels.table(columns, len(self._job.design.effects))
