"""Many dummies against a few, and lags against a join in pandas."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastols
from bench.agreement import assert_allclose
from bench.targets.dummies import LAGGED, ONE_FACTOR, ROBUST, SLOPES, TWO_FACTORS
from bench.turns import Contender
from bench.workloads import sized

TERMS = {ONE_FACTOR: "C(k)", TWO_FACTORS: "C(k) + C(m)", SLOPES: "C(k) * c"}


def dummies(codes, values=1.0):
    entries = np.broadcast_to(values, len(codes))
    return sparse.csc_array((entries, (np.arange(len(codes)), codes)))[:, 1:]


@pytest.mark.parametrize("case", TERMS)
def test_many_levels(contest, case):
    rng, n_rows = np.random.default_rng(0), sized(1_000_000, 20_000)

    def contender(n_levels):
        k, m = rng.integers(0, n_levels, n_rows), rng.integers(0, 20, n_rows)
        x = rng.normal(size=(3, n_rows))
        y = x.sum(axis=0) + np.sin(k) + rng.normal(size=n_rows)
        frame = pd.DataFrame({**dict(zip("abc", x, strict=True)), "k": k, "m": m, "y": y})
        more = {TWO_FACTORS: [dummies(m)], SLOPES: [dummies(k, x[2])]}.get(case, [])
        design = sparse.hstack([np.ones((n_rows, 1)), x[:2].T, dummies(k), *more, x[2:].T])
        expected = np.linalg.solve((design.T @ design).toarray(), design.T @ y)

        def check(params):
            assert_allclose(np.sort(params), np.sort(expected), atol=1e-9)

        return lambda: fastols.ols(frame, f"y ~ a + b + c + {TERMS[case]}").params, check

    contest(*contender(400), [Contender("5 levels", *contender(5), compiles=True)])


@pytest.mark.parametrize("case", [ROBUST])
def test_robust_errors(contest, case):
    rng, n_rows = np.random.default_rng(0), sized(1_000_000, 20_000)

    def contender(n_levels):
        k, x = rng.integers(0, n_levels, n_rows), rng.normal(size=(3, n_rows))
        y = x.sum(axis=0) + np.sin(k) + rng.normal(size=n_rows)
        frame = pd.DataFrame({**dict(zip("abc", x, strict=True)), "k": k, "y": y})
        design = sparse.hstack([np.ones((n_rows, 1)), x.T, dummies(k)]).tocsr()
        bread = np.linalg.inv((design.T @ design).toarray())
        scores = sparse.diags_array(y - design @ (bread @ (design.T @ y))) @ design
        expected = np.sqrt((bread @ (scores.T @ scores) @ bread).diagonal())

        def check(errors):
            assert_allclose(errors, expected, rtol=1e-8)

        return lambda: fastols.ols(frame, "y ~ a + b + c + C(k)", cov="HC0").bse, check

    contest(*contender(400), [Contender("5 levels", *contender(5), compiles=True)])


@pytest.mark.parametrize("case", [LAGGED])
def test_lags(contest, case):
    rng, n_rows = np.random.default_rng(0), sized(2_000_000, 20_000)
    firms, years = np.divmod(rng.permutation(n_rows * 11 // 10)[:n_rows], 20)
    x, y = rng.normal(size=(2, n_rows))
    frame = pd.DataFrame({"firm": firms, "year": years, "x": x, "y": y})

    def by_formula():
        return fastols.ols(frame, "diff(y) ~ lag(x)", unit="firm", order_by="year").params

    def by_join():
        earlier = frame.assign(year=frame.year + 1)
        pairs = frame.merge(earlier, on=["firm", "year"], suffixes=("", "_before"))
        return fastols.ols(pairs, "I(y - y_before) ~ x_before").params

    expected = by_join()

    def check(params):
        assert_allclose(params, expected, atol=1e-12)

    contest(by_formula, check, [Contender("pandas' merge, then fastols", by_join, check)])
