"""`InstrumentedFit`: the result of two-stage least squares."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, Self, Unpack

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.data.output.report import Grid, Report, figures, grid
from fastols.data.sources.locations import Location
from fastols.errors import ArgumentError, in_models, listing
from fastols.fitting.analysis import Analysis
from fastols.fitting.instruments import (
    TwoStageModels,
    analysis_on_rows,
    joint_analysis,
    two_stages,
)
from fastols.fitting.merging import batches_of
from fastols.inference import collinearity, rowwise
from fastols.inference.instruments import WEAK_F, first_stage_table, instrument_checks, is_weak
from fastols.results.base import Names, Path
from fastols.results.extensible import UpdateOptions
from fastols.results.fit import Fit
from fastols.results.least_squares import LeastSquares
from fastols.results.model_file.container import Contents
from fastols.results.model_file.instruments import restore_two_stages, two_stage_parts
from fastols.results.model_file.linear import linear_contents, restore_linear
from fastols.results.page import Section, brief_sections
from fastols.results.regression import Coefficients
from fastols.results.summary import summarise
from fastols.spec.checks import column_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DIAGNOSTICS = ("fitted", "residual")
# These need leverages, or fitted values that are independent of the errors.
_UNDEFINED_CHECKS = (
    "reset_f",
    "reset_p_value",
    "n_outliers",
    "n_high_leverage",
    "max_student_residual",
    "max_cooks_distance",
)


def instrument_blocks(analysis: Analysis[TwoStageModels]) -> list[list[str] | Grid]:
    """Give what a summary says of the instruments."""
    models, blocks, lines = analysis.models, list[list[str] | Grid](), []
    if len(models.n) == 1:
        table = first_stage_table(analysis)
        blocks += [["The first stage:"], grid(table.select(range(table.num_columns)[-7:]))]
        checks = figures({name: values[0] for name, values in instrument_checks(models).items()})
        lines = [
            f"{title} {checks[name]}, p {checks[f'{name}_p_value']}"
            + ", if errors are independent with one variance" * bool(models.robust)
            for name, title in (("sargan", "Sargan"), ("wu_hausman", "Wu-Hausman"))
            if checks[name] != "null"
        ]
    if models.is_unidentified.any():
        lines.append(
            f"There are too few instruments{in_models(models.is_unidentified)}: they are constant, "
            "repeat one another, or explain nothing of some endogenous term. So every estimate is "
            "null."
        )
    if (weak := is_weak(models)).any():
        terms = np.array(analysis.terms[-weak.shape[1] :])[weak.any(axis=0)].tolist()
        lines.append(
            f"The instruments are weak for {listing(terms)}{in_models(weak.any(axis=1))}: the "
            f"first stage's conditional F is below {WEAK_F}. The estimates lean toward "
            "ordinary least squares, and their errors and tests are unreliable. Use stronger "
            "instruments, or fewer."
        )
    return [*blocks, lines] if lines else blocks


def _undefined(method: str, reason: str) -> NoReturn:
    raise ArgumentError(f"{method} is not defined with instruments, {reason}.")


class Instrumented(LeastSquares):
    """All that follows from the states of two stages, without the rows."""

    _analysis: Analysis[TwoStageModels]
    _models: TwoStageModels

    def _checks_of_states(self) -> dict[str, pa.Array]:
        """Give the second stage's collinearity, and the tests of the instruments."""
        factors = collinearity.inflation_factors(self._analysis)
        results = {
            "max_vif": np.fmax.reduce(factors, axis=1, initial=np.nan),
            "condition_number": collinearity.condition_numbers(self._analysis),
            **instrument_checks(self._models),
        }
        return {name: tables.floats(values) for name, values in results.items()}

    def first_stage(self) -> pa.Table:
        """Give a row for each model and endogenous term: how well the instruments explain it.

        `f` tests the instruments, under the fit's covariance. `conditional_f` tests what they
        explain beyond the other endogenous terms, and below 10 they are weak.
        """
        return first_stage_table(self._analysis)

    def correlations(self) -> pa.Table:
        """Give the weighted correlation of each pair among a model's terms and its target."""
        ordinary = Analysis(self._job, self._models.joint.ordinary(), self._labels)
        return collinearity.correlation_table(ordinary)

    def anova(self, kind: Any = 1) -> NoReturn:
        """Refuse: the terms' sums of squares do not add up."""
        _undefined("anova()", "since the sums of squares do not add up. Use test()")


class InstrumentedFit(Instrumented, Fit, kind="instrumented"):
    """Models that were fitted by two-stage least squares.

    Residuals and predictions use the endogenous terms' own values, not their first stages'.

    Examples
    --------
    >>> import fastols
    >>> data = {"z": [0, 0, 0, 1, 1, 1], "x": [1, 2, 3, 5, 6, 7], "y": [2, 1, 3, 9, 12, 9]}
    >>> fit = fastols.ols(data, "y ~ [x ~ z]")
    >>> fit.params.round(6).tolist(), round(fit.first_stage()["f"][0].as_py(), 6)
    ([-2.0, 2.0], 24.0)
    """

    def _contents(self) -> Contents:
        batches = [] if self._models.robust else batches_of(joint_analysis(self._analysis))
        arrays, description = two_stage_parts(self._models)
        analysis = self._analysis._replace(job=replace(self._job, batches=batches))
        return linear_contents(analysis, arrays, **description)

    @classmethod
    def _restore(cls, table: pa.Table, description: dict[str, Any], home: Location) -> Self:
        return cls(restore_two_stages(restore_linear(table, description, home), table, description))

    def _to_extend(self) -> Analysis:
        """Give the analysis that more rows join. Robust errors stay on it, to be refused."""
        joint = joint_analysis(self._analysis)
        return joint._replace(models=replace(joint.models, robust=self._models.robust))

    def _of_extended(self, analysis: Analysis) -> Self:
        return type(self)(two_stages(analysis))

    def update(
        self,
        data: Any = None,
        *,
        decay: float = 1.0,
        allow_repeats: bool = False,
        **options: Unpack[UpdateOptions],
    ) -> Self:
        """Give a new fit to this one's rows and some more, as `Fit.update` does."""
        if data is None:
            raise ArgumentError("Pass the new rows as a table that has the instruments.")
        return super().update(data, decay=decay, allow_repeats=allow_repeats, **options)

    def checks(self, order_by: str | None = None, lags: int = 1) -> pa.Table:
        """Test each model's instruments and its residuals. The arguments are `Fit.checks`'s.

        The tests of residuals read the rows again, and are left out if the fit has none.
        """
        results = {}
        if not self._job.source.why_read_once or order_by is not None or lags != 1:
            table = Fit(analysis_on_rows(self._analysis)).checks(order_by, lags)
            first = len(self._labels.fields) + 1
            results = dict(zip(table.column_names[first:], table.columns[first:], strict=True))
            results |= {name: pa.nulls(len(self), results[name].type) for name in _UNDEFINED_CHECKS}
        return self._labels.table(results | self._checks_of_states())

    def diagnostics(
        self, columns: Names = None, *, output: Path | None = None, filesystem: Any = None
    ) -> pa.Table:
        """Give each input row's `fitted` value and `residual`, as `Fit.diagnostics` does."""
        names = _DIAGNOSTICS if columns is None else column_names("columns", columns)
        for name in names:
            if name in (*rowwise.DIAGNOSTICS, "dfbetas") and name not in _DIAGNOSTICS:
                _undefined(name, "since rows have no leverage. Ask for fitted or residual")
        on_rows = Fit(analysis_on_rows(self._analysis))
        return on_rows.diagnostics(names, output=output, filesystem=filesystem)

    def summary(self, checks: bool = True) -> Report:
        """Describe the models and their first stages. This reads no rows, whatever `checks` is."""
        return summarise(
            self._analysis, False, more=[*instrument_blocks(self._analysis), *self._fading_notes()]
        )

    def plot(self, kind: Any = "coefficient", terms: Names = None, *, ax: Any = None) -> "Figure":
        """Draw estimates with their intervals. This needs the `plot` extra."""
        return Coefficients.plot(self, kind, terms, ax=ax)

    def _sections(self) -> Iterator[Section]:
        return brief_sections(self)  # the checks need leverages
