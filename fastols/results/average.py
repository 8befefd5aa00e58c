"""`Average`: the mean of each term over a batch's models (Fama-MacBeth, or the mean group)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Grouping
from fastols.data.output import tables
from fastols.data.output.report import Report, grid
from fastols.engine.distributions import TTests, t_critical, t_tests
from fastols.errors import ArgumentError
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import DenseEstimates
from fastols.fitting.estimates import OK, RANK_DEFICIENT, TOO_FEW_ROWS, positive, quietly
from fastols.fitting.labels import Labels
from fastols.results.regression import Coefficients
from fastols.spec.checks import whole_number
from fastols_kernels.layout import Flags, Floats, Ints

_MOST_LINES = 200


@dataclass
class Means(DenseEstimates):
    """Means, each of `counts` estimates, and so with that many degrees of freedom less 1."""

    counts: Floats = field(kw_only=True)

    def select(self, rows: slice | Ints) -> "Means":
        """Give some of the models."""
        some: Any = super().select(rows)
        some.counts = self.counts[rows]
        return some

    def df_of(self, is_used: Flags) -> Floats:
        """Give the degrees of freedom of the used term that has the fewest estimates."""
        return np.fmin.reduce(positive(self.counts[:, is_used] - 1), axis=1, initial=np.nan)

    def critical_values(self, level: float) -> Floats:
        """Give one for each mean, since each has its own degrees of freedom."""
        return t_critical(level, positive(self.counts.ravel() - 1))

    def t_tests(self, critical: Floats | None = None) -> TTests:
        means, errors = self.params.reshape(-1, 1), self.bse.reshape(-1, 1)
        flat = t_tests(means, errors, self.threads, self.counts.ravel() - 1, critical)
        t, p_value, low, high = (part.reshape(-1, self.counts.shape[1]) for part in flat[:4])
        return TTests(t, p_value, low, high, flat.is_complete)


@quietly
def means_of(estimates: Floats, lags: int) -> Means:
    """Average estimates shaped (outputs, terms, periods) over the periods that have them.

    With T estimates whose deviations from their mean are d, the mean's variance is
    Σ (1 - |t - u| / (lags + 1)) dₜ dᵤ / (T (T - 1)), over periods t and u at most `lags` apart.
    See Fama and MacBeth (1973), and Newey and West (1987). A period with no estimate has d = 0.
    """
    is_known = np.isfinite(estimates)
    counts = is_known.sum(axis=2).astype(np.float64)
    means = np.where(is_known, estimates / counts[:, :, None], 0).sum(axis=2)
    deviations = np.where(is_known, estimates - means[:, :, None], 0)
    scale = abs(deviations).max(axis=2, initial=0)
    sums = deviations / np.where(scale > 0, scale, 1)[:, :, None]
    if lags:
        # Two periods lie together in lags + 1 - |t - u| of the moving sums of lags + 1 periods.
        running = np.pad(sums, ((0, 0), (0, 0), (lags + 1, lags))).cumsum(axis=2)
        sums = running[:, :, lags + 1 :] - running[:, :, : -lags - 1]
    sums = sums / np.sqrt((lags + 1) * positive(counts * (counts - 1)))[:, :, None]
    has_estimate = counts > 0
    status = np.select(
        [has_estimate.all(1), has_estimate.any(1)], [OK, RANK_DEFICIENT], TOO_FEW_ROWS
    )
    return Means(
        np.where(has_estimate, means, np.nan),
        status.astype(np.float64),
        positive(counts.max(axis=1) - 1),
        np.einsum("mit,mjt->mij", sums, sums),
        scale=scale,
        counts=counts,
    )


def _counted(lags: int) -> str:
    return f"{lags:,} lag{'s' * (lags > 1)}"


class Average(Coefficients):
    """The mean of each term over a batch's models, for each target.

    Its errors come from the spread of the estimates, and not from their own errors. In
    `coefficients()`, `n` counts the models that have each term.
    """

    _analysis: Analysis[Means]
    _models: Means
    _REFUSALS: ClassVar[Mapping[str, str]] = {
        "save": "An average is not saved. Save its fit, and call average() after load().",
        **dict.fromkeys(("predict", "score"), "An average does not predict. Use its fit."),
    }

    def __init__(self, analysis: Analysis[Means], description: str, lags: int) -> None:
        super().__init__(analysis)
        self._description, self._lags = description, lags

    def _select(self, key: Any) -> "Average":
        return Average(self._analysis.select(key), self._description, self._lags)

    def _errors_name(self) -> str:
        return f"Newey-West, {_counted(self._lags)}" if self._lags else "spread of models"

    def _more_coefficients(self) -> dict[str, pa.Array]:
        return {"n": tables.integers(self._models.counts)}

    def summary(self) -> Report:
        """Give the means with their errors, and say how those were found."""
        table = self.coefficients()
        table = (
            table
            if len(self) > 1
            else table.select(range(len(self._labels.fields) + 1, table.num_columns))
        )
        more = table.num_rows - _MOST_LINES
        rest = [[f"and {more:,} more"]] if more > 0 else []
        return Report.of([[self._headline(), self._description], grid(table[:_MOST_LINES]), *rest])


def _in_key_order(labels: Labels) -> Ints:
    """Sort the groups as their keys do, where an ordered category has its own order."""
    places = [
        keying.positions(key, labels.declared[column.name])
        if column.name in labels.declared
        else keying.rank([key])[0]
        for column, key in zip(labels.fields, labels.data_keys, strict=False)
    ]
    return np.lexsort(places[::-1])


class Averageable(Coefficients):
    """Models of separate groups, whose estimates can be averaged."""

    def average(self, lags: int = 0) -> Average:
        """Average each term over the models, with errors from the spread of their estimates.

        By period, this is Fama and MacBeth's estimator. By unit, it is the mean-group estimator.
        A term that is null in some models is averaged over the others.

        Parameters
        ----------
        lags
            How many models apart, in the order of their keys, estimates may be correlated.
            Above 0, the errors are Newey and West's.

        Examples
        --------
        >>> import fastols
        >>> data = {"t": [1, 1, 2, 2, 3, 3], "x": [0, 1] * 3, "y": [0, 1, 0, 2, 0, 6]}
        >>> mean = fastols.ols(data, "y ~ x", by="t").average()
        >>> mean.params[1].round(4).item(), mean.bse[1].round(4).item()
        (3.0, 1.5275)
        """
        job, models, labels = self._analysis
        lags, names = whole_number("lags", lags, 0), job.spec.grouping.names
        if not names:
            raise ArgumentError("average() needs a model for each period or unit. Fit with by=.")
        n_groups = len(labels) // labels.per_group
        if lags and lags >= n_groups:
            raise ArgumentError(
                f"lags is {lags:,}, but there are only {n_groups:,} periods. Pass the number of "
                "periods over which the estimates stay correlated."
            )
        estimates = models.params.reshape(n_groups, labels.per_group, len(self.terms))
        if lags and labels.declared:
            estimates = estimates[_in_key_order(labels)]
        means = means_of(np.ascontiguousarray(estimates.transpose(1, 2, 0)), lags)
        pooled = Labels([], [], {}, labels.targets)
        if labels.variants:
            pooled = pooled.with_variants(labels.fields[-1].name, pa.array(labels.variants))
        errors = f"Newey-West errors and {_counted(lags)}" if lags else "errors from their spread"
        description = f"The mean of {n_groups:,} models by {', '.join(names)}, with {errors}"
        ungrouped = job.with_spec(grouping=Grouping(), key_fields=[])
        return Average(Analysis(ungrouped, means, pooled), description, lags)
