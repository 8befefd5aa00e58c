"""What must hold on any data: exact answers, and no dependence on how the rows arrive."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from tests.naive.exact import least_squares
from tests.samples import assert_same_fit, grouped, in_batches, predictors, shuffled, with_columns

seeds = st.integers(0, 2**32 - 1)


@settings(max_examples=120)
@given(
    seeds, st.integers(1, 5), st.integers(0, 9), st.integers(0, 12), st.booleans(), st.booleans()
)
def test_ill_conditioned_fits_match_exact_arithmetic(
    seed, n_predictors, closeness, quietness, weighted, intercept
):
    rng = np.random.default_rng(seed)
    n_rows = n_predictors + int(rng.integers(3, 30))
    x = rng.normal(size=(n_rows, 1)) + 10.0**-closeness * rng.normal(size=(n_rows, n_predictors))
    x = (x + rng.choice([0, 10])) * 10.0 ** rng.integers(-30, 30, n_predictors)
    y = x @ (rng.normal(size=n_predictors) / abs(x).max(axis=0)) + 10.0**-quietness * rng.normal(
        size=n_rows
    )
    weights = 10 ** rng.uniform(-2, 2, n_rows) if weighted else None
    fit, exact = (
        fastols.ols(x=x, y=y, weights=weights, intercept=intercept),
        least_squares(x, y, weights, intercept),
    )
    assert (abs(fit.params - exact.params) <= 1e-10 * abs(exact.params)).all()
    assert_allclose(fit.statistics()["rss"], exact.rss, rtol=1e-9)
    # The errors come from the factor, which loses the digits that the condition number says.
    assert_allclose(fit.bse, exact.bse, rtol=1e-9 + 10.0 ** (closeness - 13))


@settings(max_examples=60)
@given(seeds, st.sampled_from([2, 5, 13, 30, 45]), st.sampled_from([60, 300, 3000]), st.booleans())
def test_dependent_columns_go_and_the_rest_is_as_without_them(seed, n_free, n_rows, intercept):
    rng = np.random.default_rng(seed)
    n_rows += n_free
    columns, is_free = [], []
    for _ in range(n_free):
        columns.append(
            rng.normal(rng.choice([0, 1000]), 1, n_rows)
            if rng.random() < 0.7
            else rng.random(n_rows) < 0.5
        )
        is_free.append(True)
        if rng.random() < 0.3:
            parts = rng.choice([0, 1, -0.3], len(columns)) @ np.array(columns)
            columns.append(parts + intercept * rng.choice([0, 0.7]))
            is_free.append(False)
    x, y = np.array(columns, float).T, rng.normal(size=n_rows)
    fit, reduced = (
        fastols.ols(x=x, y=y, intercept=intercept),
        fastols.ols(x=x[:, is_free], y=y, intercept=intercept),
    )
    kept = np.array([True] * intercept + is_free)
    assert_array_equal(~np.isnan(fit.params), kept)
    assert_allclose(fit.tvalues[kept], reduced.tvalues, rtol=1e-8, atol=1e-8)


def messy(seed, n_predictors):
    """Groups of very uneven sizes, with nulls, and with a dummy that is constant in some."""
    rng = np.random.default_rng(seed)
    table = grouped(np.minimum(rng.pareto(0.6, 150) * 8 + 1, 4000).astype(int), n_predictors, seed)
    holes = {
        name: pa.array(table[name].to_numpy(), mask=rng.random(len(table)) < 0.03)
        for name in ("x0", "y", "w")
    }
    return with_columns(table, **holes, xd=rng.random(len(table)) < 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("seed", "n_predictors"), [(0, 1), (1, 4), (2, 11), (3, 42)])
def test_chunks_and_row_order_change_only_the_rounding(seed, n_predictors, weights, request):
    table = messy(seed, n_predictors)
    model = {"y": "y", "x": predictors(table), "by": "g", "weights": weights}
    expected = fastols.ols(table, **model)
    request.getfixturevalue("_tiny_chunks")
    half = len(table) // 2
    mixed = pa.concat_tables([table[half:], shuffled(table[:half])])
    for rows in (table, shuffled(table), mixed, table[::-1]):
        for data in (rows, in_batches(rows, 97), pa.Table.from_batches(rows.to_batches(501))):
            assert_same_fit(fastols.ols(data, **model), expected, 1e-8)


@pytest.mark.usefixtures("_tiny_chunks")
@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize("arrange", [lambda table: table, shuffled], ids=["sorted", "shuffled"])
def test_the_thread_count_changes_no_bit(arrange, by):
    table = messy(4, 3)
    table = arrange(
        with_columns(table, xn=table["x1"].to_numpy() + 1e-7 * np.sin(np.arange(len(table))))
    )
    fits = [
        fastols.ols(table, y=["y", "w"], x=predictors(table), by=by, threads=threads)
        for threads in (1, 2, 3, 8)
    ]
    for fit in fits[1:]:
        assert fit.coefficients().equals(fits[0].coefficients())
        assert fit.statistics().equals(fits[0].statistics())


@pytest.mark.parametrize("arrange", [lambda table: table, shuffled], ids=["sorted", "shuffled"])
def test_each_target_drops_only_its_own_nulls(arrange):
    table = arrange(messy(5, 2))
    both = fastols.ols(table, y=["y", "w"], x=["x0", "x1"], by="g")
    assert both.keys["target"].to_pylist()[:3] == ["y", "w", "y"]
    for index, target in enumerate(["y", "w"]):
        alone = fastols.ols(table, y=target, x=["x0", "x1"], by="g")
        assert_allclose(both.params[index::2], alone.params, rtol=1e-9)
        assert both.statistics()["n"].to_pylist()[index::2] == alone.statistics()["n"].to_pylist()


@pytest.mark.usefixtures("_tiny_chunks")
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_scales_survive_merging(scale):
    table = grouped([5000])
    scaled = with_columns(table, x0=table["x0"].to_numpy() * scale)
    assert_allclose(
        fastols.ols(scaled, "y ~ x0 + x1").tvalues,
        fastols.ols(table, "y ~ x0 + x1").tvalues,
        rtol=1e-10,
    )


@pytest.mark.usefixtures("_tiny_chunks")
@pytest.mark.parametrize("row", [0, 2500, 4999])
def test_an_infinity_survives_merging(row):
    x = np.arange(5000.0)
    x[row] = np.inf
    assert (
        fastols.ols(x=x, y=np.sin(np.arange(5000))).statistics()["status"][0].as_py()
        == "non_finite"
    )


def test_a_call_leaves_nothing_behind_for_the_next():
    """Scratch and designs are kept between calls, so spoil them in every way between two alike."""
    rng = np.random.default_rng(0)

    def results(n_rows, spoiler=None, kind=float, **options):
        rows = np.random.default_rng(n_rows)
        x, y = rows.normal(size=(n_rows, 3)).astype(kind), rows.normal(size=n_rows)
        if spoiler is not None:
            x[rng.integers(n_rows), rng.integers(3)] = spoiler
        tables = []
        for by in (None, np.arange(n_rows) % 3):
            fit = fastols.ols(x=x, y=y, by=by, cov="HC3", **options)
            tables += [fit.coefficients(), fit.diagnostics(), fit.predict(x, "confidence", by=by)]
        return [*tables, fastols.rolling(x=x, y=y, window=9, **options).coefficients()]

    for n_rows in (40, 7000):
        expected = results(n_rows)
        for spoiler in (np.nan, np.inf, 1e300):
            results(n_rows + 5, spoiler, intercept=False)
            results(n_rows - 3, spoiler, weights=rng.random(n_rows - 3))
            results(n_rows, kind=np.float32)
            assert results(n_rows) == expected


def test_a_remembered_design_follows_the_types():
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], 50).astype(np.float32)
    data = {"y": np.arange(50.0) ** 2, **dict(zip("abc", shares.T, strict=True))}
    wide = {name: values.astype(float) for name, values in data.items()}
    ranks = [
        fastols.ols(rows, "y ~ a + b + c").statistics()["rank"][0] for rows in (wide, data, wide)
    ]
    assert [rank.as_py() for rank in ranks] == [4, 3, 4]


@pytest.mark.parametrize("n_rows", [5, 200, 9000])
def test_a_small_fit_has_the_same_bits_however_it_is_called(n_rows):
    rng = np.random.default_rng(0)
    x, y = rng.normal(9, 1, (n_rows, 3)), rng.normal(size=n_rows)
    fits = [fastols.ols(x=x, y=y, cov="HC3", threads=threads) for threads in (None, 1, 2)]
    assert len({fit.params.tobytes() + fit.bse.tobytes() for fit in fits}) == 1
