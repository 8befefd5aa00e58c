"""`QuantileFit`: the result of `quantile`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows
from fastols.data.output import tables
from fastols.errors import changed_data
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import DenseEstimates
from fastols.fitting.estimates import positive, quietly
from fastols.fitting.job import Job
from fastols.inference.accuracy import Loss
from fastols.inference.prediction import linear_predictions
from fastols.inference.response import Spreads
from fastols.inference.rowwise import RowTables, copied_columns, kept_columns
from fastols.results.base import Names, Path
from fastols.results.delivery import deliver_rows
from fastols.results.dense_fit import DenseFit
from fastols.spec.checks import column_names
from fastols_kernels.layout import Floats

DIAGNOSTICS = ("fitted", "residual", "loss")


def _check_loss(observed: Floats, fitted: Floats, q: float) -> Floats:
    """Give r (q - [r < 0]) for each residual r (Koenker and Bassett 1978)."""
    residual = observed - fitted
    return abs(residual * (q - (residual < 0)))


def _no_spreads(analysis: Analysis[Any], rows: Rows) -> Floats:
    return np.zeros((analysis.labels.per_group, rows.n_rows))


@quietly
def _row_values(observed: Floats, fitted: Floats, weights: Floats, q: float) -> dict[str, Floats]:
    """Give one model's diagnostics."""
    fitted = np.where(np.isnan(weights), np.nan, fitted)
    loss = weights * _check_loss(observed, fitted, q)
    return {"fitted": fitted, "residual": observed - fitted, "loss": loss}


def _diagnostics(
    analysis: Analysis[DenseEstimates],
    names: Sequence[str],
    quantiles: Sequence[float],
    n_used: float,
) -> RowTables:
    job, _, labels = analysis
    job.source.check_rereadable("diagnostics()")
    copied = copied_columns(names, DIAGNOSTICS, job)
    wanted = [name for name in names if name in DIAGNOSTICS]
    headings = [*copied, *(prefix + name for prefix in labels.prefixes for name in wanted)]
    n_seen = 0.0
    for rows, out in linear_predictions(analysis, copied):
        observed, weights = job.design.target_values(rows), np.ones(rows.n_rows)
        if job.spec.weights is not None:
            weights = positive(as_floats(rows.columns[job.spec.weights]))
        arrays = kept_columns(rows, copied)
        for output, (fitted,) in enumerate(out):
            variant, target = divmod(output, len(observed))
            values = _row_values(observed[target], fitted, weights, quantiles[variant])
            is_used = ~np.isnan(values["fitted"])
            n_seen += weights[is_used].sum() if job.spec.frequency else is_used.sum()
            arrays += [tables.floats(values[name]) for name in wanted]
        yield tables.row_table(headings, arrays)
    if n_seen != n_used:
        raise changed_data("diagnostics()")
    return None


class QuantileFit(DenseFit, kind="quantile"):
    """Quantile regressions: one for each group, quantile and target.

    The standard errors take a second pass over the rows, when they are first needed.
    """

    _WEIGHS_RESPONSE = False
    _ERRORS = "kernel"
    _REFUSALS: ClassVar[Mapping[str, str]] = {
        "update": "A quantile fit cannot be updated, since new rows move it by amounts that depend "
        "on each of the old rows, which it does not keep. Fit again, on all the rows."
    }

    @property
    def _quantiles(self) -> list[float]:
        """The quantiles that each group has here."""
        return list(self._labels.variants or self._settings["q"])

    def _headline(self) -> str:
        headline = super()._headline()
        return headline if self._labels.variants else f"{headline} at q = {self._quantiles[0]}"

    def _loss(self) -> Loss:
        quantiles = np.repeat(self._quantiles, len(self._labels.targets))
        return lambda observed, fitted, output: _check_loss(observed, fitted, quantiles[output])

    def _spreads(self, job: Job) -> Spreads:
        """Add no correction: the logarithm of a quantile is the quantile of the logarithm."""
        return _no_spreads

    def _notes(self) -> list[str]:
        notes = ["Errors are from Powell's kernel sandwich."]
        is_null = np.isnan(self._models.bse).all(axis=1) & (self._models.df_inference > 0)
        if (is_null & self._models.has_model).any():
            notes.append(
                "They are null where the middle half of the residuals are equal, which leaves the "
                "kernel no width."
            )
        return notes

    def diagnostics(
        self, columns: Names = None, *, output: Path | None = None, filesystem: Any = None
    ) -> pa.Table:
        """Give each input row's fitted value, residual and loss, in input order.

        This reads the rows again.

        Parameters
        ----------
        columns
            Some of ``"fitted"``, ``"residual"`` and ``"loss"``; by default all. Columns of the
            data can be named too, and come first.
        output
            A file to stream the table to. Nothing is then returned.
        filesystem
            The file system on which `output` lies.

        Examples
        --------
        >>> import fastols
        >>> fastols.quantile({"y": [1, 2, 10]}, "y ~ 1").diagnostics().to_pydict()
        {'fitted': [2.0, 2.0, 2.0], 'residual': [-1.0, 0.0, 8.0], 'loss': [0.5, 0.0, 4.0]}
        """
        make = partial(
            _diagnostics,
            names=DIAGNOSTICS if columns is None else column_names("columns", columns),
            quantiles=self._quantiles,
            n_used=self._statistics["n"][self._models.has_model].sum(),
        )
        analysis: Analysis[Any] = self._analysis
        return deliver_rows(analysis, make, output, self._job.source.paths, filesystem)
