"""scikit-learn estimators. They need the `sklearn` extra."""

from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

import fastols
from fastols.errors import missing_extra

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise missing_extra("The estimators need scikit-learn", "sklearn", "scikit-learn") from error

__all__ = ["BestSubsetRegressor", "KNNRegressor", "OLSRegressor"]


def _weights(sample_weight: Any, x: Any) -> Any:
    """Check the weights of some rows, if there are any."""
    if sample_weight is None:
        return None
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (len(x),) or (weights < 0).any():
        raise ValueError(f"sample_weight must be {len(x):,} numbers, none of them negative.")
    if not weights.any():
        raise ValueError("Every sample weight is zero, so there is nothing to fit.")
    return weights


def _weight_kind(weights: Any) -> Literal["frequency", "variance"]:
    """In scikit-learn, a whole number as a weight stands for so many copies of its row."""
    return "variance" if weights is None or (weights % 1).any() else "frequency"


def _names(estimator: Any) -> list[str] | None:
    """Give the names of the frame's columns, if they can name terms."""
    names = list(getattr(estimator, "feature_names_in_", ()))
    return names if names and len({*names, "Intercept"}) > len(names) else None


def _unused(name: str, taken: list[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _frame(names: list[str], x: Any) -> pa.Table:
    return pa.table(list(np.asarray(x, float, order="F").T), names=names)


def _rows(estimator: Any, x: Any, y: Any, weights: Any) -> dict[str, Any]:
    """Give the arguments that describe some checked rows, under the frame's names if it had any."""
    if (names := _names(estimator)) is None:
        return {"x": x, "y": y, "weights": weights}
    targets = ["y"] if y.ndim == 1 else [f"y{place}" for place in range(y.shape[1])]
    targets = [_unused(target, names) for target in targets]
    data, column = _frame([*names, *targets], np.column_stack([x, y])), None
    if weights is not None:
        column = _unused("weights", names)
        data = data.append_column(column, pa.array(weights))
    return {"data": data, "x": names, "y": targets, "weights": column}


class _Linear(RegressorMixin, BaseEstimator):
    coef_: Any
    intercept_: Any

    def predict(self, X: Any) -> Any:
        """Predict a target for each row."""
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_.T + self.intercept_


class OLSRegressor(MultiOutputMixin, _Linear):
    """Least squares. A column that earlier ones span gets a coefficient of 0.

    After `fit`, `fit_` is the `Fit`, with its errors and tests.

    Examples
    --------
    >>> OLSRegressor().fit([[1], [2], [3], [4]], [1, 3, 2, 4]).coef_.round(6).tolist()
    [0.8]
    """

    def __init__(self, *, fit_intercept: bool = True, threads: int | None = None) -> None:
        self.fit_intercept = fit_intercept
        self.threads = threads

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one model for each target."""
        x, y = validate_data(self, X, y, multi_output=True, y_numeric=True)
        weights = _weights(sample_weight, x)
        options: Any = {"intercept": self.fit_intercept, "threads": self.threads}
        self.fit_ = fit = fastols.ols(**_rows(self, x, y, weights), **options)
        if np.isnan(fit.params).all():  # with too few rows, repeats let the first columns in
            rows = np.arange(len(x)) if weights is None else np.flatnonzero(weights)
            rows = np.tile(rows, x.shape[1] // len(rows) + 1)
            fit = fastols.ols(
                x=x[rows], y=y[rows], weights=None if weights is None else weights[rows], **options
            )
        params = np.nan_to_num(fit.params).reshape(*y.shape[1:], -1)
        self.coef_ = params[..., int(self.fit_intercept) :]
        self.intercept_ = params[..., 0] if self.fit_intercept else np.zeros(y.shape[1:])
        return self


class BestSubsetRegressor(_Linear):
    """Least squares on the subset of the columns that is best by a criterion.

    After `fit`, `support_` marks the chosen columns, and `fit_` is their `Fit`.

    Examples
    --------
    >>> x, y = [[1, 1], [2, 0], [3, 0], [4, 1], [5, 1], [6, 0]], [2, 4, 7, 8, 11, 12]
    >>> BestSubsetRegressor().fit(x, y).support_.tolist()
    [True, False]
    """

    def __init__(
        self,
        *,
        criterion: Literal["aic", "bic", "cp", "adj_r2"] = "bic",
        max_size: int | None = None,
        fit_intercept: bool = True,
        time_limit: float | None = None,
        threads: int | None = None,
    ) -> None:
        self.criterion = criterion
        self.max_size = max_size
        self.fit_intercept = fit_intercept
        self.time_limit = time_limit
        self.threads = threads

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search the subsets, and fit the best."""
        x, y = validate_data(self, X, y, y_numeric=True, ensure_min_samples=3)
        weights = _weights(sample_weight, x)
        self.fit_ = fastols.best_subset(
            **_rows(self, x, y, weights),
            weight_kind=_weight_kind(weights),
            criterion=self.criterion,
            max_size=self.max_size,
            intercept=self.fit_intercept,
            time_limit=self.time_limit,
            threads=self.threads,
        ).best()
        params = dict(zip(self.fit_.terms, np.nan_to_num(self.fit_.params), strict=True))
        names = _names(self) or [f"x{column}" for column in range(x.shape[1])]
        self.support_ = np.array([name in params for name in names])
        self.coef_ = np.array([params.get(name, 0.0) for name in names])
        self.intercept_ = params.get("Intercept", 0.0)
        return self


class KNNRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """K nearest neighbours, with the arguments of `fastols.knn`. `model_` is its result.

    Examples
    --------
    >>> KNNRegressor(1).fit([[-1], [1]], [0, 10]).predict([[0]]).tolist()
    [5.0]
    """

    def __init__(
        self,
        k: int | str = 5,
        *,
        weighting: str = "uniform",
        metric: str = "euclidean",
        scale: bool = False,
        threads: int | None = None,
    ) -> None:
        self.k = k
        self.weighting = weighting
        self.metric = metric
        self.scale = scale
        self.threads = threads

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Build the tree."""
        least = 2 if self.k == "cv" else self.k if isinstance(self.k, int) else 1
        x, y = validate_data(
            self, X, y, multi_output=True, y_numeric=True, ensure_min_samples=least
        )
        weights = _weights(sample_weight, x)
        self.model_ = fastols.knn(
            **_rows(self, x, y, weights), weight_kind=_weight_kind(weights), **self.get_params()
        )
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> Any:
        """Predict the targets for each row."""
        check_is_fitted(self)
        x, names = validate_data(self, X, reset=False), _names(self)
        table = self.model_.predict(_frame(names, x)) if names else self.model_.predict(x=x)
        return np.column_stack(table.columns).reshape(-1, *self._target_shape)
