"""What `glm` and `huber` share: their job, and their results' diagnostics and plots."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows
from fastols.data.output import tables
from fastols.errors import (
    ArgumentError,
    changed_data,
    check_choice,
)
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import DenseEstimates
from fastols.fitting.job import Job, make_job
from fastols.fitting.reweighting.job import check_rereadable
from fastols.inference.prediction import linear_predictions
from fastols.inference.rowwise import RowTables, copied_columns, kept_columns
from fastols.results.base import Names, Path
from fastols.results.delivery import deliver_rows
from fastols.results.dense_fit import DenseFit
from fastols.results.plots import residuals
from fastols.results.plots.figures import new_figure
from fastols.spec.checks import column_names
from fastols.spec.options import ModelArguments
from fastols_kernels.layout import Floats, Ints

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PlotKind: TypeAlias = Literal["diagnostics", "residuals", "scale_location", "qq", "coefficient"]

_PANELS = {
    "residuals": residuals.against_fitted,
    "qq": residuals.normal_quantiles,
    "scale_location": residuals.scale_location,
}


def reweighted_job(
    function: str, data: Any, formula: str | None, model: ModelArguments, options: Mapping[str, Any]
) -> Job:
    """Check a call's arguments, and learn its formula."""
    if "absorb" in options:
        raise ArgumentError(
            f"{function} cannot absorb effects, since they would have to be taken out again under "
            "each step's weights. Add them as factors, as in 'y ~ x + C(firm)', or use by=."
        )
    return make_job(data, formula, model, options, f"Each step of {function}")


class FittedRows(NamedTuple):
    """Some rows of one target, with NaN for a linear predictor where a row was not used."""

    job: Job
    rows: Rows
    targets: Floats
    linear: Floats
    errors: Floats  # of the linear predictor, under the classical covariance
    models: Ints
    counts: Floats  # of the rows that each stands for
    precisions: Floats  # the inverse variances


# It gives a column for each diagnostic, and each row's share of its model's check sum.
Diagnose: TypeAlias = Callable[[FittedRows], tuple[dict[str, Floats], Floats]]


def _diagnostic_tables(
    analysis: Analysis[DenseEstimates],
    diagnose: Diagnose,
    check_sums: Floats,
    wanted: Sequence[str],
    copied: Sequence[str],
) -> RowTables:
    job, _, labels = analysis
    numbers, sums = np.arange(len(labels), dtype=np.float64)[:, None], np.zeros(len(labels))
    names = [prefix + name for prefix in labels.prefixes for name in wanted]
    for rows, out in linear_predictions(analysis, copied, numbers):
        ones = np.ones(rows.n_rows)
        weights = ones if job.spec.weights is None else as_floats(rows.columns[job.spec.weights])
        kinds = (weights, ones) if job.spec.frequency else (ones, weights)
        arrays = kept_columns(rows, copied)
        for targets, (linear, errors, owners) in zip(
            job.design.target_values(rows), out, strict=True
        ):
            is_used = (weights > 0) & ~np.isnan(linear)
            linear, models = (
                np.where(is_used, linear, np.nan),
                np.where(is_used, owners, 0).astype(int),
            )
            if not len(labels):
                arrays += [tables.floats(linear)] * len(wanted)
                continue
            with np.errstate(all="ignore"):
                columns, shares = diagnose(
                    FittedRows(job, rows, targets, linear, errors, models, *kinds)
                )
            sums += np.bincount(models[is_used], shares[is_used], len(sums))
            arrays += [tables.floats(columns[name]) for name in wanted]
        yield tables.row_table([*copied, *names], arrays)
    if not job.source.is_shard and (abs(sums - check_sums) > 1e-3 * (check_sums + 1)).any():
        raise changed_data()
    return None


class ReweightedFit(DenseFit):
    """Models that were fitted by reweighting."""

    _COUNTS = ("n", "n_dropped", "rank", "df_resid", "iterations", "n_clusters")
    _DIAGNOSTICS: ClassVar[Sequence[str]]
    _PLOTTED_RESIDUAL: ClassVar[str]
    _REFUSALS: ClassVar[Mapping[str, str]] = {
        "update": "New rows change the weight of every old row, and a fit does not keep its rows, "
        "so it cannot be updated. Fit again to all the rows."
    }

    @abstractmethod
    def _diagnoser(self) -> tuple[DenseEstimates, Diagnose, Floats]:
        """Give estimates with the classical covariance, the diagnostics, and the check sums.

        A model's rows must add up to its check sum, unless that is NaN, or else they have changed.
        """

    def diagnostics(
        self, columns: Names = None, *, output: Path | None = None, filesystem: Any = None
    ) -> pa.Table:
        """Give each input row's fit and residuals, in input order. This reads the rows again.

        Parameters
        ----------
        columns
            The diagnostics to compute; by default all. Columns of the data can be named too, and
            come first.
        output
            A file to stream the table to. Nothing is then returned.
        filesystem
            The file system on which `output` lies.
        """
        source, known = self._job.source, self._DIAGNOSTICS
        check_rereadable(self._job, "diagnostics()")
        names = known if columns is None else column_names("columns", columns)
        copied = copied_columns(names, known, self._job)
        estimates, diagnose, check_sums = self._diagnoser()
        make = functools.partial(
            _diagnostic_tables,
            diagnose=diagnose,
            check_sums=check_sums,
            wanted=[name for name in names if name in known],
            copied=copied,
        )
        analysis: Any = self._analysis._replace(models=estimates)
        return deliver_rows(analysis, make, output, source.files, filesystem)

    def plot(
        self, kind: PlotKind | None = None, terms: Names = None, *, ax: Any = None
    ) -> "Figure":
        """Draw one model's residuals, or the estimates. This needs the `plot` extra.

        Parameters
        ----------
        kind
            ``"residuals"``, ``"qq"``, ``"scale_location"``, all three as ``"diagnostics"``, or
            ``"coefficient"``. By default the diagnostics, if one model has its rows at hand.
        terms
            The term for ``"coefficient"``.
        ax
            Matplotlib axes to draw on, in place of a new figure.
        """
        if kind is None:
            has_rows = len(self) == 1 and not self._job.source.why_read_once
            kind = "diagnostics" if has_rows and ax is terms is None else "coefficient"
        check_choice("kind", kind, get_args(PlotKind))
        if kind == "coefficient":
            return super().plot(kind, terms, ax=ax)
        if len(self) != 1:
            raise ArgumentError(
                f"The {kind!r} plot shows one model. Choose one with fit[key], or plot "
                "'coefficient'."
            )
        if not self._models.has_model[0]:
            raise ArgumentError(
                "There is nothing to plot: the model has no estimates. The summary says why."
            )
        if kind == "diagnostics" and ax is not None:
            raise ArgumentError(
                "The 'diagnostics' plot has three panels. Choose one to draw on ax=."
            )
        table = self.diagnostics()
        used = np.flatnonzero(table["fitted"].is_valid())
        fitted, residual, standard = (
            table[name].to_numpy()[used]
            for name in ("fitted", self._PLOTTED_RESIDUAL, "std_residual")
        )
        unused = np.full(len(used), np.nan)
        rows = residuals.Residuals(
            fitted, residual, standard, unused, unused, unused, used, 0, None
        )
        panels = list(_PANELS) if kind == "diagnostics" else [kind]
        size = (13, 4.5) if kind == "diagnostics" else (7, 5)
        with new_figure(self._headline(), [panels], size, ax) as (figure, axes):
            for panel in panels:
                _PANELS[panel](axes[panel], rows)
        return figure
