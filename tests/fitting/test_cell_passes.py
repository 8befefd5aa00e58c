"""Second passes of models with many dummies, against NumPy and against the dummies' own pass."""

import contextlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from fastols.fitting import cell_passes
from tests.fitting.test_cells import make_rows


@pytest.fixture(autouse=True)
def opened(monkeypatch):
    """Make cells free, so that small data takes them, and record each pass that does."""
    record, start = [], cell_passes.CellPass.__init__

    def recording(self, analysis, cells, purpose, *more):
        record.append(purpose)
        start(self, analysis, cells, purpose, *more)

    monkeypatch.setattr(cell_passes.CellPass, "__init__", recording)
    monkeypatch.setattr(cell_passes, "_cell_cost", lambda *_: 0)
    return record


@contextlib.contextmanager
def densely(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cell_passes, "by_cell", lambda *_: None)
        yield


def assert_tables(ours, theirs, rtol=1e-7):
    pd.testing.assert_frame_equal(ours.to_pandas(), theirs.to_pandas(), rtol=rtol, atol=1e-9)


@pytest.mark.parametrize("cov", ["HC0", "HC3", "cluster"])
def test_errors_leverages_and_intervals_are_numpys(cov, opened):
    rows = make_rows(0)
    fit = fastols.ols(rows, "y ~ x + C(k)", cov=cov, cluster="z" if cov == "cluster" else None)
    x = np.column_stack([np.ones(len(rows)), rows.x, pd.get_dummies(rows.k, drop_first=True)])
    bread, (n, p) = np.linalg.inv(x.T @ x), x.shape
    fitted, leverage = x @ np.linalg.lstsq(x, rows.y)[0], (x @ bread * x).sum(axis=1)
    scores = x * ((rows.y.to_numpy() - fitted) / (1 - leverage * (cov == "HC3")))[:, None]
    if cov == "cluster":
        scores = pd.DataFrame(scores).groupby(rows.z).sum().to_numpy()
        scores = scores * np.sqrt(50 / 49 * (n - 1) / (n - p))
    covariance = bread @ scores.T @ scores @ bread
    assert_allclose(fit.bse, np.sqrt(covariance.diagonal()), rtol=1e-9)
    assert_allclose(fit.diagnostics()["leverage"], leverage, rtol=1e-9)
    predicted = fit.predict(rows, interval="confidence")
    assert_allclose(predicted["prediction"], fitted, atol=1e-10)
    assert_allclose(predicted["std_error"], np.sqrt((x @ covariance * x).sum(axis=1)), rtol=1e-8)
    assert len(opened) == 3


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y + y2 ~ 0 + C(k) + x + z", {"cov": "HC1", "weights": "z", "weight_kind": "frequency"}),
        ("y ~ C(k, Sum) * x + offset(z)", {"cov": "HC2", "weights": "w"}),
        ("y + y2 ~ C(k) + x:m + scale(z)", {"cluster": "z", "by": "g"}),
        ("y ~ C(k) + I(k // 10) + x", {"cluster": ["z", "m"], "weights": "w"}),
        ("y ~ I(x + 1e9) + C(k) + I(z * 1e-30)", {"cov": "HC3", "by": "g"}),
        ("y ~ C(k) + x", {"cluster": "k", "weights": "z", "weight_kind": "frequency"}),
        ("y ~ C(k) + [x ~ z + y2]", {}),
    ],
)
def test_any_model_gives_the_dense_pass(formula, options, opened, monkeypatch):
    rows = make_rows(1, n_levels=120)
    for step, name in enumerate(["x", "y", "m", "w", "k"], 50):
        rows[name] = rows[name].mask(rows.index % step == 3)
    new = rows.assign(k=rows.k + 3, g=rows.g + 1, w=2.0)

    def results():
        fit = fastols.ols(rows, formula, **options)
        return fit.coefficients(), fit.diagnostics(), fit.predict(new, interval="prediction")

    ours = results()
    assert "diagnostics()" in opened
    with densely(monkeypatch):
        for table, expected in zip(ours, results(), strict=True):
            assert_tables(table, expected, 1e-6)


@pytest.mark.parametrize("cov", ["HC1", "HC3"])
def test_bad_groups_and_lone_rows_give_the_dense_pass(cov, opened, monkeypatch):
    rows = make_rows(4, 60_000).assign(g=lambda rows: rows.index % 5)
    rows.loc[5, "x"] = np.inf
    rows.loc[rows.g == 1, "y"] = np.nan
    rows.loc[rows.g == 2, "y"] = 7.0
    rows.loc[8, "k"] = 1000
    fit = fastols.ols(rows, "y ~ x + C(k)", by="g", cov=cov)
    diagnostics = fit.diagnostics()
    assert len(opened) == 2
    with densely(monkeypatch):
        expected = fastols.ols(rows, "y ~ x + C(k)", by="g", cov=cov)
        assert_tables(fit.coefficients(), expected.coefficients())
        assert_tables(diagnostics, expected.diagnostics())
    assert_tables(fit[4].diagnostics(), diagnostics.filter(pa.array(rows.g == 4)))


def test_files_and_threads_change_no_bit(tmp_path, opened):
    pq.write_table(pa.table(make_rows(3, 60_000)), tmp_path / "rows.parquet", row_group_size=7000)
    one, three = (
        fastols.ols(tmp_path / "rows.parquet", "y ~ x + C(k)", by="g", cluster="z", threads=count)
        for count in (1, 3)
    )
    assert_array_equal(one.bse, three.bse)
    assert one.diagnostics().equals(three.diagnostics())
    assert len(opened) == 4


def test_a_slight_change_in_the_rows_is_refused(opened):
    rows = {name: values.to_numpy().copy() for name, values in make_rows(5).items() if name != "m"}
    fit = fastols.ols(rows, "y ~ x + C(k)")
    rows["y"][7] += 0.01
    with pytest.raises(fastols.DataError, match="has changed"):
        fit.diagnostics()
    assert opened == ["diagnostics()"]
