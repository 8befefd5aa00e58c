"""`huber`: least squares that gives outliers less weight."""

import functools
import math
import numbers
from typing import Any, Unpack

import numpy as np

from fastols.errors import ArgumentError, in_models
from fastols.estimators.reweighted.base import Diagnose, FittedRows, ReweightedFit, reweighted_job
from fastols.fitting.dense import DenseEstimates
from fastols.fitting.estimates import positive, quietly
from fastols.fitting.reweighting.estimation import Reweighted, reweight
from fastols.spec.options import Columns, ModelArguments, RunOptions, WeightKind
from fastols_kernels.layout import Floats
from fastols_kernels.reweighted import records
from fastols_kernels.reweighted.families import HUBER

_ROUNDING_MARGIN = 64


def _diagnose(
    tuning: float, scales: Floats, roundings: Floats, rows: FittedRows
) -> tuple[dict[str, Floats], Floats]:
    """Give each row's weight, min(1, c / |u|), where u is its weighted residual over the scale."""
    scale, residual = scales[rows.models], rows.targets - rows.linear
    standard = residual * np.sqrt(rows.precisions) / positive(scale)
    rounding = _ROUNDING_MARGIN * (roundings[rows.models] + np.spacing(abs(rows.linear)))
    is_on_plane = abs(residual) * np.sqrt(rows.precisions) <= rounding
    weight = np.where(scale > 0, np.minimum(tuning / abs(standard), 1), is_on_plane + 0 * residual)
    columns = {"fitted": rows.linear, "residual": residual, "std_residual": standard}
    return columns | {"weight": weight}, rows.counts * np.minimum(abs(standard), tuning) ** 2


class HuberFit(ReweightedFit, kind="huber"):
    """One Huber fit, or a batch of them. Its methods are those of `Fit` that still apply.

    The diagnostics are ``fitted``, ``residual``, ``std_residual`` and the final ``weight``.
    """

    _ERRORS = "Huber's"
    _DIAGNOSTICS = ("fitted", "residual", "std_residual", "weight")
    _PLOTTED_RESIDUAL = "residual"

    def _diagnoser(self) -> tuple[DenseEstimates, Diagnose, Floats]:
        scale, rounding = self._statistics["scale"], self._statistics["_rounding"]
        diagnose = functools.partial(_diagnose, self._settings["tuning"], scale, rounding)
        is_clear = scale > 1e6 * rounding
        return self._models, diagnose, np.where(is_clear, self._statistics["_squares"], np.nan)

    def _notes(self) -> list[str]:
        notes = [f"Huber's loss, with tuning {self._settings['tuning']:g}. Tests are normal."]
        is_exact = (self._statistics["scale"] == 0) & (self._statistics["df_resid"] > 0)
        if is_exact.any():
            notes.append(
                f"Over half of the rows are fitted exactly{in_models(is_exact)}, so the scale is "
                "0 and there are no tests."
            )
        return notes


@quietly
def _spread(fitted: Reweighted) -> Floats:
    """Give the root of what multiplies (X'WX)⁻¹ in the covariance H1 (Huber 1981, section 7.6).

    That is K² s² Σ ψ² / (n - p) / m², where m is the share of rows that are not clipped, and
    K = 1 + p (1 - m) / (n m).
    """
    models, scale = fitted.first.models, fitted.result(records.SCALE)
    share = positive(fitted.result(records.CURVATURE)) / models.n
    correction = 1 + models.rank * (1 - share) / (models.n * share)
    spread = correction * scale * np.sqrt(fitted.result(records.SQUARES) / models.df_resid) / share
    return np.where(models.df_resid > 0, np.where(scale == 0, 0, spread), np.nan)


def huber(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    tuning: float = 1.345,
    order_by: Columns = None,
    unit: Columns = None,
    **options: Unpack[RunOptions],
) -> HuberFit:
    """Fit by Huber's loss, which is squared for small residuals and absolute for large ones.

    The scale is the median absolute residual over 0.6745, at the fit itself.

    Parameters
    ----------
    data, formula, y, x, by, weights, weight_kind, intercept, order_by, unit, **options
        As for `ols`.
    tuning
        The residual, in scales, beyond which a row has less weight. The default keeps 95% of the
        efficiency of least squares if the errors are normal.

    Examples
    --------
    >>> import fastols
    >>> data = {"x": [1, 2, 3, 4, 5, 6, 7], "y": [1.1, 1.9, 3.2, 40, 4.8, 6.1, 7.0]}
    >>> fastols.huber(data, "y ~ x").params.round(1).tolist()
    [0.1, 1.0]
    """
    if (
        isinstance(tuning, bool)
        or not isinstance(tuning, numbers.Real)
        or not 0 < tuning < math.inf
    ):
        raise ArgumentError(f"tuning must be a positive number, such as 1.345, not {tuning!r}.")
    given = {"order_by": order_by, "unit": unit}
    roles = {role: value for role, value in given.items() if value is not None}
    model = ModelArguments(y, x, by, weights, weight_kind, intercept, roles)
    fitted = reweight(reweighted_job("huber", data, formula, model, options), HUBER, float(tuning))
    statistics = fitted.counts() | {
        "scale": fitted.result(records.SCALE),
        "_squares": fitted.result(records.SQUARES),
        "_rounding": fitted.result(records.ROUNDING),
    }
    estimates = fitted.estimates(_spread(fitted), np.inf)
    return HuberFit(
        fitted.job, fitted.first.labels, estimates, statistics, {"tuning": float(tuning)}
    )
