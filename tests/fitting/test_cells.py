"""Models with many dummies, against NumPy and against the pass that builds the dummies."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from fastols import FastOLSError
from fastols.fitting import cells, estimation


@pytest.fixture(autouse=True)
def answered(monkeypatch):
    """Record whether each fit came from its cells."""
    record, gather = [], cells.ByCell.gather

    def recording(self):
        result = gather(self)
        record.append(result is not None)
        return result

    monkeypatch.setattr(cells.ByCell, "gather", recording)
    return record


def make_rows(seed, n=30_000, n_levels=90):
    rng = np.random.default_rng(seed)
    k, x = rng.integers(0, n_levels, n), rng.normal(size=n)
    return pd.DataFrame(
        {
            "k": k,
            "m": rng.choice(list("abcdefghijklmnopqrst"), n),
            "g": rng.integers(0, 3, n),
            "x": x,
            "z": rng.integers(0, 50, n),
            "w": rng.uniform(0.5, 2, n),
            "y": np.sin(k) + x + rng.normal(size=n),
            "y2": rng.normal(size=n),
        }
    )


def densely(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setattr(estimation, "by_cell", lambda job: None)
        return fastols.ols(*arguments, **options)


def assert_same(fit, expected, rtol=1e-8):
    ours, theirs = fit.statistics().to_pandas(), expected.statistics().to_pandas()
    pd.testing.assert_frame_equal(ours, theirs, rtol=rtol, atol=0)
    assert_allclose(fit.bse, expected.bse, rtol=rtol)
    assert_allclose(fit.tvalues, expected.tvalues, rtol=rtol, atol=rtol)
    assert_allclose(fit.params, expected.params, rtol=1e-5, atol=1e-12)


def test_the_estimates_are_numpys(answered):
    rows = make_rows(0)
    fit = fastols.ols(rows, "y ~ x + C(k) + m", weights="w")
    dummies = [pd.get_dummies(rows[name], drop_first=True) for name in ("k", "m")]
    root = np.sqrt(rows.w.to_numpy())
    design = np.column_stack([np.ones(len(rows)), rows.x, *dummies]) * root[:, None]
    estimates, rss, *_ = np.linalg.lstsq(design, rows.y * root)
    variances = np.diag(np.linalg.inv(design.T @ design)) * rss / (len(rows) - len(estimates))
    assert answered == [True]
    assert_allclose(fit.params, estimates, atol=1e-11)
    assert_allclose(fit.bse, np.sqrt(variances), rtol=1e-10)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ C(k)",
        "y + y2 ~ 0 + C(k) + x + z",
        "y ~ C(k, Sum) * x + offset(z)",
        "y ~ poly(x, 2):C(k, Treatment(7)) + C(k) + log1p(z)",
        "y ~ C(k) + x:m + scale(z)",
        "y ~ C(z // 25):C(k) + x",
        "y ~ C(k) + I(k // 10) + C(k // 10) + k + x",
        "y ~ I(x + 1e9) + C(k) + I(z * 1e-30)",
    ],
)
@pytest.mark.parametrize("options", [{}, {"by": "g", "weights": "w"}], ids=["whole", "grouped"])
def test_any_formula_gives_the_dense_fit(formula, options, answered, monkeypatch):
    rows = make_rows(1, n_levels=120)
    rows = rows[(rows.g != 1) | (rows.k % 7 != 0)].reset_index(drop=True)  # even the baseline
    for step, name in enumerate(["x", "y", "m", "w", "k"], 50):
        rows[name] = rows[name].mask(rows.index % step == 3)
    rows.loc[::97, "w"] = 0
    fit = fastols.ols(rows, formula, **options)
    assert set(answered) == {True}
    assert_same(fit, densely(monkeypatch, rows, formula, **options))


def test_two_large_factors_make_the_cells_together(answered, monkeypatch):
    rows = make_rows(2, 60_000).assign(j=lambda rows: rows.index % 70)
    fit = fastols.ols(rows, "y ~ x + C(k) + C(j)", weights="z", weight_kind="frequency")
    assert answered == [True]
    assert_same(
        fit, densely(monkeypatch, rows, "y ~ x + C(k) + C(j)", weights="z", weight_kind="frequency")
    )


def test_files_threads_updates_and_second_passes(tmp_path, answered, monkeypatch):
    rows = make_rows(3, 60_000).sort_values("k").astype({"k": str}).assign(k=lambda r: "s" + r.k)
    pq.write_table(pa.table(rows), tmp_path / "rows.parquet", row_group_size=7000)
    fits = [
        fastols.ols(tmp_path / "rows.parquet", "y ~ x + k", by="g", cov="HC1", threads=count)
        for count in (1, 3)
    ]
    assert_array_equal(fits[0].params, fits[1].params)
    assert_same(fits[0], densely(monkeypatch, rows, "y ~ x + k", by="g", cov="HC1"))
    updated = fastols.ols(rows[:45_000], "y ~ center(x) * k").update(rows[45_000:])
    assert answered[:3] == [True] * 3
    assert_same(updated, densely(monkeypatch, rows, "y ~ center(x) * k"))


def test_bad_groups_touch_no_other(answered, monkeypatch):
    rows = make_rows(4, 60_000).assign(g=lambda rows: rows.index % 5)
    clean = fastols.ols(rows, "y ~ x + C(k)", by="g")
    rows.loc[5, "x"] = np.inf
    rows.loc[rows.g == 1, "y"] = np.nan
    rows.loc[rows.g == 2, "y"] = 7.0
    rows.loc[rows.g == 3, "y"] = 1000 + rows.k + 2 * rows.x
    fit = fastols.ols(rows, "y ~ x + C(k)", by="g")
    assert answered == [True, True]
    assert_array_equal(fit.params[4], clean.params[4])
    expected = densely(monkeypatch, rows, "y ~ x + C(k)", by="g")
    for name in ("status", "n", "n_dropped", "rank"):
        assert fit.statistics()[name] == expected.statistics()[name]
    assert_allclose(fit.params, expected.params, atol=1e-9)
    assert_allclose(fit.bse, expected.bse, rtol=1e-9)


@pytest.mark.parametrize("fault", ["huge row", "lone huge row", "heavy row", "huge", "tiny"])
def test_extreme_numbers_give_the_dense_answer(fault, monkeypatch):
    rows = make_rows(5)
    if fault in ("huge", "tiny"):
        rows["x"] *= 1e200 if fault == "huge" else 1e-200
    elif fault == "heavy row":
        rows.loc[9, "w"] = 1e13
    else:
        rows.loc[9, ["x", "y"]] = 1e20
        rows.loc[9, "k"] = 1000 if fault == "lone huge row" else 5
    fit = fastols.ols(rows, "y ~ x + C(k)", weights="w")
    assert_same(fit, densely(monkeypatch, rows, "y ~ x + C(k)", weights="w"), 1e-7)


@pytest.mark.parametrize("by", [None, "g"])
@pytest.mark.parametrize(
    "formula", ["y + y2 ~ C(k) + year + I(year^2)", "y ~ C(k, Sum) * year", "y ~ 0 + C(k) + stamp"]
)
def test_ill_conditioned_models_are_refined_to_the_same_digits(formula, by, answered, monkeypatch):
    rows = make_rows(7, 40_000).assign(
        year=lambda rows: 1e4 + rows.x, stamp=lambda rows: 10**9 + rows.z
    )
    rows["k"] = rows.k.mask(rows.index % 50 == 0)
    rows.loc[::41, "y"] = np.nan
    fit = fastols.ols(rows, formula, by=by, weights="w")
    assert answered == [True]
    expected = densely(monkeypatch, rows, formula, by=by, weights="w")
    monkeypatch.setattr(estimation, "refine_models", lambda *_, **__: None)
    unrefined = fastols.ols(rows, formula, by=by, weights="w")
    assert_allclose(fit.params, expected.params, rtol=1e-13)
    assert "stamp" in formula or not np.allclose(
        unrefined.params, expected.params, rtol=1e-13, atol=0
    )
    assert_allclose(fit.bse, expected.bse, rtol=1e-7)


def test_a_level_that_is_not_listed_is_still_refused():
    with pytest.raises(FastOLSError, match="89, which its levels do not list"):
        fastols.ols(make_rows(6), f"y ~ x + C(k, levels={list(range(89))})")


@pytest.mark.slow
def test_dask_workers_fit_and_refine_their_cells(tmp_path, answered):
    distributed = pytest.importorskip("distributed")
    rows, formula = make_rows(8, 60_000), "y ~ C(k) + I(x + 1e4) + I((x + 1e4)^2) + winsor(y2)"
    pq.write_table(pa.table(rows), tmp_path / "rows.parquet", row_group_size=7000)
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=1, scheduler_kwargs=scheduler, **options
        ) as workers,
        distributed.Client(workers, set_as_default=False) as client,
    ):
        fit = fastols.ols(tmp_path / "rows.parquet", formula, by="g", client=client)
        robust = [
            fastols.ols(tmp_path / "rows.parquet", "y ~ x + C(k)", client=client, **errors)
            for errors in ({"cov": "HC3"}, {"cluster": "z"})
        ]
        leverages = robust[0].diagnostics()["leverage"]
    assert answered == [True] * 3
    local = [
        fastols.ols(rows, "y ~ x + C(k)", cov="HC3"),
        fastols.ols(rows, "y ~ x + C(k)", cluster="z"),
    ]
    assert_allclose([each.bse for each in robust], [each.bse for each in local], rtol=1e-10)
    assert_allclose(leverages, local[0].diagnostics()["leverage"], rtol=1e-10)
    assert_allclose(fit.params, fastols.ols(rows, formula, by="g").params, rtol=1e-11)
