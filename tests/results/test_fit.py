"""The members of a Fit."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from tests.samples import B_X, B_Y, assert_same_fit, grouped, with_columns

COEFFICIENTS = ["term", "estimate", "std_error", "t", "p_value", "conf_low", "conf_high"]
STATISTICS = (
    "status n n_dropped rank df_model df_resid rss tss rse r2 adj_r2 f f_p_value log_lik aic bic"
)


@pytest.fixture(scope="module")
def batch():
    return fastols.ols(grouped([20, 2, 30]), "y + w ~ x0 + x1", by="g")


def test_tables_have_their_fixed_columns(batch):
    assert batch.keys.column_names == ["g", "target"]
    assert batch.coefficients().column_names == ["g", "target", *COEFFICIENTS]
    assert batch.statistics().column_names == ["g", "target", *STATISTICS.split()]
    assert batch.coefficients(wide=True).column_names == ["g", "target", "Intercept", "x0", "x1"]


def test_tables_agree_with_arrays_and_hold_null_for_nan(batch):
    long = batch.coefficients()
    long.validate(full=True)
    assert long["g"].to_pylist() == [0] * 6 + [1] * 6 + [2] * 6
    assert long["target"].to_pylist() == (["y"] * 3 + ["w"] * 3) * 3
    assert long["term"].to_pylist() == batch.terms * 6
    assert long["estimate"].null_count == 6
    assert_array_equal(long["p_value"].to_numpy(), batch.pvalues.ravel())
    assert_array_equal(batch.coefficients(wide=True)["x1"].to_numpy(), batch.params[:, 2])


def test_arrays_have_a_model_axis_exactly_in_a_batch():
    table = grouped([20])
    alone, one_group = fastols.ols(table, "y ~ x0"), fastols.ols(table, "y ~ x0", by="g")
    assert (alone.params.shape, alone.rsquared.shape, alone.covariance().shape) == (
        (2,),
        (),
        (2, 2),
    )
    assert (one_group.bse.shape, one_group.rsquared.shape) == ((1, 2), (1,))
    assert one_group[0].params.shape == (2,)


def test_arrays_cannot_change_the_tables(batch):
    with pytest.raises(ValueError, match="read-only"):
        batch.params[0, 0] = 1


def test_selecting_by_key_and_target(batch):
    assert list(batch) == [(group, target) for group in range(3) for target in ("y", "w")]
    assert_array_equal(batch[2].params, batch.params[4:])
    assert_array_equal(batch[2, "w"].covariance(), batch.covariance()[5])
    assert batch[2, "w"].keys.to_pylist() == [{"g": 2, "target": "w"}]
    assert (2 in batch, 2.5 in batch, "2" in batch, None in batch) == (True, False, False, False)
    with pytest.raises(KeyError, match="No model has g = 9"):
        batch[9]
    with pytest.raises(fastols.FastOLSError, match="Did you mean 'y'"):
        batch[0, "Y"]


def test_covariance_is_nan_for_a_dropped_term():
    covariance = fastols.ols({"x": B_X, "c": [3] * 4, "y": B_Y}, "y ~ c + x").covariance()
    assert np.isnan(covariance[1]).all()
    assert_allclose(covariance[::2, ::2], [[1.35, -0.45], [-0.45, 0.18]], rtol=1e-13)


@pytest.mark.parametrize("kind", [pa.string(), pa.dictionary(pa.int8(), pa.string()), pa.int16()])
def test_an_empty_table_gives_empty_results(kind, batch):
    empty = with_columns(grouped([3])[:0], g=pa.array([], kind))
    fit = fastols.ols(empty, "y ~ x0", by="g")
    assert (fit.params.shape, fit.pvalues.shape, fit.covariance().shape) == (
        (0, 2),
        (0, 2),
        (0, 2, 2),
    )
    assert fit.coefficients().schema == batch.coefficients().schema.set(0, pa.field("g", kind))
    assert len(fit.statistics()) == len(fit.coefficients(wide=True)) == 0
    assert "0 models" in fit.summary()


def test_an_empty_table_without_keys_has_too_few_rows():
    assert "too_few_rows" in repr(fastols.ols(grouped([3])[:0], "y ~ x0"))


def test_repr_and_summary_count_the_statuses(batch):
    assert repr(batch) == "<Fit y + w ~ x0 + x1 by g: 6 models, 4 ok, 2 too_few_rows>"
    assert "too_few_rows: there are fewer usable rows than terms" in batch.summary()


def test_the_summary_of_one_model_shows_its_numbers():
    summary = fastols.ols(x=B_X, y=B_Y).summary(checks=False)
    assert summary.splitlines()[-6].split()[:5] == ["x0", "0.8000", "0.4243", "1.886", "0.200"]
    assert "R-squared 0.6400, adjusted 0.4600" in summary


def test_the_summary_of_a_large_batch_is_short():
    assert (
        len(fastols.ols(grouped([6] * 50_000), "y ~ x0", by="g").summary(checks=False).splitlines())
        < 30
    )


def test_names_stay_text_in_a_summary():
    name = "<b>[red]\x1b[2J"
    summary = fastols.ols(
        {name: B_X * 2, "y": B_Y * 2, "g": ["<i>"] * 4 + ["b"] * 4}, y="y", x=name, by="g"
    ).summary()
    assert r"<b>[red]\x1b[2J" in summary
    assert "&lt;i&gt;" in summary._repr_html_()
    assert not any(tag in summary._repr_html_() for tag in ("<b>", "<i>"))


def test_a_fit_can_be_pickled(batch):
    assert pickle.loads(pickle.dumps(batch)).coefficients().equals(batch.coefficients())


def test_progress_is_on_standard_error_and_only_if_wanted(capsys):
    fastols.ols(x=B_X, y=B_Y)
    assert capsys.readouterr() == ("", "")
    fastols.ols(x=B_X, y=B_Y, progress=True)
    printed = capsys.readouterr()
    assert not printed.out
    assert "4 rows" in printed.err


@pytest.mark.parametrize("cov", ["classical", "HC3", "cluster", "HAC"])
@pytest.mark.parametrize("intercept", [None, False])
@pytest.mark.parametrize("fault", [None, np.nan, np.inf, 1e200, "collinear", "exact"])
@pytest.mark.parametrize("view", [np.asarray, np.asfortranarray, lambda values: values[::-2]])
def test_the_shortcut_for_small_arrays_changes_nothing(view, fault, intercept, cov):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(99, 3)), rng.normal(size=99)
    if fault == "collinear":
        x[:, 2] = x[:, 1] + 1e-7 * x[:, 2]
    elif fault == "exact":
        y = x @ [1, 2, 3]
    elif fault:
        x[4, 1] = fault
    options = {"x": view(x), "y": view(y), "intercept": intercept, "cov": cov}
    options |= {"cluster": {"cluster": view(np.arange(99) % 7)}, "HAC": {"lags": 2}}.get(cov, {})
    fit, _ = fastols.ols(**options), fastols.ols(x=x[:9], y=-y[:9], intercept=intercept)
    expected = fastols.ols(**options, progress=True)  # a bar needs the general way
    assert_same_fit(fit, expected)
    assert np.allclose(
        *(each.diagnostics()["leverage"].to_numpy() for each in (fit, expected)), equal_nan=True
    )
