"""The scikit-learn estimators."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastols.sklearn import BestSubsetRegressor, KNNRegressor, OLSRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 5))
Y = X[:, :2] @ [[1, 3], [2, 4]] + RNG.normal(size=(200, 2))


@pytest.mark.slow
@parametrize_with_checks([OLSRegressor(), BestSubsetRegressor(), KNNRegressor()])
def test_the_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_least_squares_equals_theirs(fit_intercept):
    weights = np.arange(200) % 3
    ours, theirs = (
        kind(fit_intercept=fit_intercept).fit(X, Y, weights)
        for kind in (OLSRegressor, LinearRegression)
    )
    assert_allclose(ours.coef_, theirs.coef_)
    assert_allclose(ours.predict(X), theirs.predict(X))


def test_a_subset_and_a_grid_search():
    best = BestSubsetRegressor().fit(X, Y[:, 0])
    assert best.support_.tolist() == [True, True, False, False, False]
    assert_allclose(best.predict(X), LinearRegression().fit(X[:, :2], Y[:, 0]).predict(X[:, :2]))
    ours = GridSearchCV(KNNRegressor(), {"k": [1, 5, 40]}).fit(X, Y)
    theirs = GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 5, 40]}).fit(X, Y)
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


@pytest.mark.parametrize("kind", [OLSRegressor, BestSubsetRegressor, KNNRegressor])
def test_a_frame_names_the_terms(kind):
    names, weights = ["unit price", "y", "weights", "a:b", "x0"], np.arange(200) % 3 + 0.5
    frame = pd.DataFrame(X, columns=names)
    named, bare = kind().fit(frame, Y[:, 0], weights), kind().fit(X, Y[:, 0], weights)
    inner = named.model_ if kind is KNNRegressor else named.fit_
    expected = names[:2] if kind is BestSubsetRegressor else names
    assert [term for term in inner.terms if term != "Intercept"] == expected
    assert_allclose(named.predict(frame), bare.predict(X))
    assert_allclose(inner.predict(frame)["prediction"], bare.predict(X))
    assert_allclose(named.fit(X, Y[:, 0], weights).predict(X), bare.predict(X))


@pytest.mark.parametrize("kind", [OLSRegressor, BestSubsetRegressor, KNNRegressor])
def test_whole_weights_are_copies_of_rows(kind):
    counts = np.arange(200) % 4
    copied = kind().fit(X.repeat(counts, axis=0), Y[:, 0].repeat(counts))
    assert_allclose(kind().fit(X, Y[:, 0], counts).predict(X), copied.predict(X))
    with pytest.raises(ValueError, match="negative"):
        kind().fit(X, Y[:, 0], counts - 1)


def test_a_column_may_be_named_intercept():
    frame = pd.DataFrame(X[:, :2], columns=["Intercept", "b"])
    expected = LinearRegression().fit(frame, Y[:, 0]).coef_
    assert_allclose(BestSubsetRegressor().fit(frame, Y[:, 0]).coef_, expected)
