"""Calendar windows, gaps and robust errors, against `ols` and statsmodels on each window's rows."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
from click.testing import CliRunner

import fastols
from fastols.cli import main


def panel(seed, n=150, has_ties=False, unit="s", zone=None):
    rng = np.random.default_rng(seed)
    days = [np.sort(rng.choice(n * 3, n, replace=has_ties)) for _ in range(2)]
    times = pd.to_datetime("2019-11-20") + pd.to_timedelta(np.concatenate(days), "D")
    frame = pd.DataFrame({"g": np.repeat([0, 1], n), "t": times.as_unit(unit).tz_localize(zone)})
    frame["x"], frame["w"] = rng.normal(size=2 * n), rng.uniform(1, 2, 2 * n)
    frame["y"] = frame.x + rng.normal(size=2 * n) * (1 + abs(frame.x))
    frame["z"] = np.where(rng.random(2 * n) < 0.1, np.nan, rng.normal(size=2 * n))
    return frame


def before(time, length):
    count = int(length.rstrip("dmoq"))
    if length.endswith("d"):
        return time - pd.Timedelta(days=count)
    return time - pd.DateOffset(months=count * (3 if length.endswith("q") else 1))


def window_of(frame, row, window, gap):
    time = frame.t[row]
    rows = frame[frame.g == frame.g[row]].sort_values("t", kind="stable")
    if isinstance(gap, str):
        end = before(time, gap)
    elif gap:
        earlier = rows.t[rows.t < time].unique()
        end = earlier[-gap] if len(earlier) >= gap else rows.t.min() - pd.Timedelta(days=1)
    else:
        end = time
        if not isinstance(window, str):
            rows = rows.loc[:row]
    rows = rows[rows.t <= end]
    if isinstance(window, str):
        both = f"{gap}{window}".count("mo") == 2
        start = (
            before(time, f"{int(gap[:-2]) + int(window[:-2])}mo") if both else before(end, window)
        )
        return rows[rows.t > start]
    return rows if window is None else rows[-window:]


SHAPES = [
    ("3mo", None),
    ("1q", 2),
    ("3mo", "1mo"),
    ("2mo", "10d"),
    ("50d", "1mo"),
    ("50d", "7d"),
    ("50d", 1),
    (20, 3),
    (20, "10d"),
    (None, 2),
    (None, "2mo"),
]


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize(("window", "gap"), SHAPES)
def test_each_window_has_its_rows(window, gap, has_ties):
    frame = panel(0, 90, has_ties, "ns").sample(frac=1, random_state=0).reset_index(drop=True)
    options = {"by": "g", "order_by": "t", "window": window, "gap": gap, "min_rows": 5}
    fit = fastols.rolling(frame, "y + z ~ x", **options)
    expected = np.full((len(frame), 2, 2), np.nan)
    for row in frame.index:
        for place, target in enumerate("yz"):
            rows = window_of(frame, row, window, gap).dropna(subset=target)
            if len(rows) >= 5:
                expected[row, place] = np.polyfit(rows.x, rows[target], 1)[::-1]
    np.testing.assert_allclose(fit.params, expected.reshape(-1, 2), 1e-8, 1e-11)
    variances = np.diagonal(fit.covariance(), axis1=1, axis2=2)  # which come from the states
    np.testing.assert_allclose(np.sqrt(variances), fit.bse, 1e-8)

    in_order = frame.sort_values("t", kind="stable")
    reader = pa.Table.from_pandas(in_order).to_batches(max_chunksize=7)
    some = fastols.rolling(pa.Table.from_batches(reader), "y + z ~ x", every="1mo", **options)
    rows = in_order.index[some.keys["row"].to_numpy()[::2]]
    np.testing.assert_allclose(some.params, expected[rows].reshape(-1, 2), 1e-8, 1e-11)


@pytest.mark.parametrize(("window", "gap"), SHAPES)
def test_a_stream_keeps_the_rows_that_later_windows_need(window, gap, monkeypatch):
    frame = pa.table(panel(1, has_ties=True).sort_values("t", kind="stable"))
    options = {"by": "g", "order_by": "t", "window": window, "gap": gap, "every": "1w"}
    whole = fastols.rolling(frame, "y ~ x", **options)

    def in_small_blocks(job, _):
        (rows,) = job.blocks()
        return [rows.take(span) for span in rows.cut(11)]

    monkeypatch.setattr("fastols.estimators.rolling.periods.checked_blocks", in_small_blocks)
    np.testing.assert_allclose(
        fastols.rolling(frame, "y ~ x", **options).params, whole.params, 1e-8
    )


@pytest.mark.parametrize("frequency", ["MS", "ME", "BME", "BMS"])
@pytest.mark.parametrize("zone", [None, "Asia/Tokyo", "America/New_York"])
def test_monthly_rows_count_as_whole_months_whichever_day_they_bear(frequency, zone):
    months = pd.date_range("2010-01-01", periods=130, freq=frequency, tz=zone)
    rows = {"t": months, "y": np.arange(130.0)}
    for window, n in (("60mo", 60), ("5y", 60), ("1q", 3), ("1mo", 1)):
        for gap, skipped in ((None, 0), ("1mo", 1), (1, 1)):
            fit = fastols.rolling(pd.DataFrame(rows), "y ~ 1", order_by="t", window=window, gap=gap)
            last = np.arange(n + skipped, 130) - skipped
            np.testing.assert_allclose(fit.params[n + skipped :, 0], last - (n - 1) / 2)


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3", "HAC"])
def test_robust_errors_are_those_of_statsmodels(cov):
    frame, more = panel(2, 60), {"lags": 3} if cov == "HAC" else {}
    options = {"by": "g", "order_by": "t", "weights": "w", "cov": cov, **more}
    fit = fastols.rolling(frame, "y ~ x", window=25, gap=2, **options)
    assert np.isnan(fit.bse[:26]).all()
    for row in (26, 59, 86, 119):
        rows = window_of(frame, row, 25, 2)
        model = sm.WLS(rows.y, sm.add_constant(rows.x), rows.w)
        expected = model.fit(cov_type=cov, cov_kwds={"maxlags": 3} if more else None)
        np.testing.assert_allclose(fit.bse[row], expected.bse, 1e-9)
        np.testing.assert_allclose(fit.covariance()[row], expected.cov_params(), 1e-8)


@pytest.mark.parametrize("more", [{"cov": "HC3"}, {"cov": "HAC", "lags": 2}, {"cov": "HAC"}])
@pytest.mark.parametrize("half_life", [None, "20d"])
def test_a_robust_window_is_ols_on_its_rows(more, half_life, monkeypatch, tmp_path):
    monkeypatch.setattr("fastols.estimators.rolling.robust._BATCH_CELLS", 5000)
    frame = panel(3, has_ties=True).sample(frac=1, random_state=1).reset_index(drop=True)
    frame["f"] = np.random.default_rng(0).choice(["a", "b"], len(frame))
    options = {"by": "g", "order_by": "t", "window": "4mo", "half_life": half_life, **more}
    fit = pickle.loads(pickle.dumps(fastols.rolling(frame, "y + z ~ x + f", **options)))
    monthly = fastols.rolling(frame, "y + z ~ x + f", every="1mo", **options)
    chosen = monthly.keys["row"].to_numpy()[::2]
    np.testing.assert_allclose(monthly.bse, fit.bse.reshape(-1, 2, 3)[chosen].reshape(-1, 3), 1e-7)
    statistics = fit.statistics()
    for row in frame.index[frame.t > "2020-04"][:6]:
        rows = window_of(frame, row, "4mo", None).copy()
        rows["left"] = 0.5 ** ((rows.t.max() - rows.t).dt.days / 20) if half_life else 1.0
        alone = fastols.ols(rows, "y + z ~ x + f", weights="left", order_by="t", **more)
        np.testing.assert_allclose(fit[row].bse, alone.bse, 1e-8)
        np.testing.assert_allclose(fit[row].pvalues, alone.pvalues, 1e-7)
        np.testing.assert_allclose(statistics["f"][2 * row :][:2], alone.statistics()["f"], 1e-7)
        new = frame.loc[[row]].assign(t=frame.t[row] + pd.Timedelta(hours=1))
        ours, theirs = (model.predict(new, "confidence")["z_lower"] for model in (fit, alone))
        np.testing.assert_allclose(ours, theirs, 1e-7)
    fit.latest().save(tmp_path / "latest.parquet")
    np.testing.assert_array_equal(fastols.load(tmp_path / "latest.parquet").bse, fit.latest().bse)
    assert "Standard errors" in fit.summary()


def test_after_a_gap_a_row_is_predicted_by_its_own_window():
    frame = panel(4)
    fit = fastols.rolling(frame, "y ~ x", by="g", order_by="t", window=10, gap=3)
    expected = fit.params[:, 0] + fit.params[:, 1] * frame.x
    rows = fit.diagnostics()
    for column in (rows["fitted"], rows["prediction"], fit.predict(frame)["prediction"]):
        np.testing.assert_allclose(column, expected, 1e-9)
    np.testing.assert_allclose(rows["residual"], frame.y - expected, 1e-8)
    with pytest.raises(fastols.ArgumentError, match="not in its window"):
        fit.diagnostics("leverage")


def test_rows_with_no_time_or_no_rows_have_no_models():
    frame = panel(5, 30)
    frame.loc[[3, 40], "t"] = pd.NaT
    options = {"by": "g", "order_by": "t", "window": "2mo", "gap": "3d", "cov": "HC1"}
    fit = fastols.rolling(frame, "y ~ x", **options)
    known = fastols.rolling(frame.dropna(subset="t"), "y ~ x", **options)
    assert np.isnan(fit.params[[3, 40]]).all()
    np.testing.assert_allclose(np.delete(fit.bse, [3, 40], 0), known.bse, 1e-9)
    for gap in (1, "1mo"):
        assert len(fastols.rolling(frame[:0], "y ~ x", **options | {"gap": gap})) == 0
    far = fastols.rolling(panel(5, 30, unit="ns"), "y ~ x", **options | {"gap": "9000y"})
    assert np.isnan(far.bse).all()


def test_a_lead_needs_a_gap_that_hides_the_future():
    rows = {"t": np.arange(30), "x": np.sin(np.arange(30)), "y": np.cos(np.arange(30) ** 2)}
    with pytest.raises(fastols.FormulaError, match="gap=3"):
        fastols.rolling(rows, "lead(y, 3) ~ x", order_by="t", window=8)
    with pytest.raises(fastols.FormulaError, match="later period"):
        fastols.rolling(rows, "y ~ lead(x)", order_by="t", window=8)
    fit = fastols.rolling(rows, "lead(y, 3) ~ x", order_by="t", window=8, gap=3)
    np.testing.assert_allclose(
        fit.params[20, ::-1], np.polyfit(rows["x"][10:18], rows["y"][13:21], 1)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gap": -1}, "gap"),
        ({"gap": "1mo", "order_by": "x"}, "dates or times"),
        ({"gap": "1m"}, "minutes"),
        ({"half_life": "1mo"}, "in days"),
        ({"window": "20000y"}, "at most"),
        ({"cov": "cluster"}, "must be one of"),
        ({"lags": 2}, "lags"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(fastols.FastOLSError, match=message):
        fastols.rolling(panel(6), "y ~ x", **{"order_by": "t", "window": 9} | options)


def test_the_command(tmp_path):
    frame, source, out = panel(7), tmp_path / "in.parquet", tmp_path / "out.parquet"
    frame.to_parquet(source)
    flags = "--by g --order-by t --window 3mo --gap 1 --cov HAC --lags 2 --table coefficients -o"
    result = CliRunner().invoke(main, ["roll", str(source), "y ~ x", *flags.split(), str(out)])
    assert result.exit_code == 0, result.output
    options = {"by": "g", "order_by": "t", "window": "3mo", "gap": 1, "cov": "HAC", "lags": 2}
    expected = fastols.rolling(frame, "y ~ x", **options).bse.ravel()
    np.testing.assert_allclose(pd.read_parquet(out).std_error, expected)
