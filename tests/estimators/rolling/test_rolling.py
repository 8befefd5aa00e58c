"""Every window against a refit of its rows."""

import datetime
import pickle
import tracemalloc

import matplotlib
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from statsmodels.regression.rolling import RollingOLS

import fastols
from fastols.data.sources import base as sources
from fastols.data.sources import formats
from fastols.engine import sliding, spanning
from fastols.estimators.rolling import statistics
from tests.samples import assert_same_fit, grouped, in_batches, matrix, mixed, oracle

matplotlib.use("agg")
DAY = pd.Timedelta(days=1)


def panel(sizes=(3, 90, 700), seed=0):
    """Give shuffled series on irregular days, some of which repeat."""
    frame = grouped(sizes, 2, seed).to_pandas()
    rng = np.random.default_rng(seed)
    gaps = rng.choice([0, 1, 1, 2, 5, 60], len(frame), p=[0.1, 0.3, 0.3, 0.2, 0.09, 0.01])
    days = pd.Series(gaps).groupby(frame["g"]).cumsum()
    frame["t"] = pd.Timestamp("2020-01-01") + days * DAY
    return frame.sample(frac=1, random_state=seed).reset_index(drop=True)


def refit(frame, formula, window, half_life=None, weights=None, **options):
    """Copy out the rows of each window, and fit them as a group."""
    rows, owners, decays = [], [], []
    shares_ties = isinstance(window or half_life, pd.Timedelta)
    for _, group in frame.sort_values("t", kind="stable").groupby("g"):
        clock = {int: np.arange(len(group)), pd.Timedelta: group["t"].to_numpy()}
        for place, row in enumerate(group.index):
            end = (group["t"] <= group["t"][row]).sum() - 1 if shares_ties else place
            ages = {kind: (ticks[end] - ticks)[: end + 1] for kind, ticks in clock.items()}
            inside = slice(None) if window is None else ages[type(window)] < window
            rows.append(group.index[: end + 1][inside])
            owners.append(np.full(len(rows[-1]), row))
            halvings = ages[type(half_life)][inside] / half_life if half_life else 0 * owners[-1]
            decays.append(0.5**halvings)
    copies = frame.loc[np.concatenate(rows)].assign(owner=np.concatenate(owners))
    copies["decay"] = np.concatenate(decays) * (copies[weights] if weights else 1)
    return fastols.ols(copies, formula, by="owner", weights="decay", **options)


def roll(frame, formula, window, **options):
    options = {"by": "g", "order_by": "t", "min_rows": 0, **options}
    return fastols.rolling(frame, formula, window=window, **options)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    ("window", "half_life"),
    [(1, None), (4, None), (12, None), (100, None), (600, None), (None, None), (30 * DAY, None),
     (900 * DAY, None), (None, 5), (None, 40 * DAY), (50, 9 * DAY), (800 * DAY, 100)],
    ids=str,
)  # fmt: skip
def test_every_window_equals_a_refit(window, half_life, weights):
    frame = panel()
    frame.loc[::37, "x0"] = np.nan
    frame.loc[::53, "y"] = np.nan
    frame.loc[::61, "w"] = 0
    fit = roll(frame, "y ~ x0 + x1", window, half_life=half_life, weights=weights)
    expected = refit(frame, "y ~ x0 + x1", window, half_life, weights)
    assert_same_fit(fit, expected, 1e-8)
    assert_allclose(fit.pvalues, expected.pvalues, rtol=1e-6)
    assert_allclose(fit.covariance(), expected.covariance(), rtol=1e-6, atol=1e-12)
    assert fit.keys.column_names == ["g", "t", "row", "target"]
    assert fit.keys["t"].to_pandas().equals(frame["t"])


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**31),
    window=st.sampled_from([3, 7, 16, 45, 300, None, 20 * DAY]),
    formula=st.sampled_from(["y ~ x0 + x1", "y ~ 0 + x0 + x1", "y + w ~ x0 * x1", "y ~ 1"]),
    faults=st.sets(st.sampled_from(["spike", "gap", "constant", "copy", "infinity", "tiny"])),
)
def test_faults_in_the_rows(seed, window, formula, faults):
    frame = panel((2, 40, 380), seed).sort_values(["g", "t"], ignore_index=True)
    rng = np.random.default_rng(seed)
    for fault in sorted(faults):
        first = int(rng.integers(len(frame) - 60))
        row, block = slice(first, first), slice(first, first + 59)
        where, name, values = {
            "spike": (row, "x0", 1e6),
            "gap": (block, "x1", np.nan),
            "constant": (block, "x1", 0.1),
            "copy": (block, "x1", 2 * frame["x0"]),
            "infinity": (row, "y", np.inf),
            "tiny": (block, "y", 1e-130 * frame["y"]),
        }[fault]
        frame.loc[where, name] = values
    assert_same_fit(roll(frame, formula, window), refit(frame, formula, window), 1e-6)


@pytest.mark.parametrize("n_predictors", [1, 6, 7, 15, 45])
def test_against_statsmodels(n_predictors):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(700, n_predictors)), rng.normal(size=700)
    fit = fastols.rolling(x=x, y=y, window=120)
    expected = RollingOLS(y, sm.add_constant(x), 120).fit(use_t=True)
    for name in ("params", "bse", "pvalues", "rsquared"):
        assert_allclose(getattr(fit, name), getattr(expected, name), rtol=1e-7, atol=1e-11)
    assert fit.statistics()["status"].to_pylist() == ["too_few_rows"] * 119 + ["ok"] * 581


@pytest.mark.parametrize("spike", [1e9, 1e300, np.inf])
@pytest.mark.parametrize("row", [2, 11, 16, 17])
def test_an_outlier_leaves_no_trace(row, spike):
    x = np.tile([0.0, 1, 3, 7], 30)
    y = 5 - 3 * x
    x[row] = spike
    fit = fastols.rolling(x=x, y=y, window=12)
    assert_allclose(fit.params[row + 12 :], np.tile([5, -3], (108 - row, 1)), rtol=1e-13)
    assert not np.isclose(fit.params[row + 11, 1], -3)


@pytest.mark.parametrize("options", [{"window": 20}, {"half_life": 3}], ids=str)
def test_drifting_levels_keep_their_digits(options):
    rng = np.random.default_rng(0)
    steps = np.cumsum(rng.integers(1, 1000, 50_000) + 10**15 * (np.arange(50_000) % 20_000 == 0))
    y = rng.normal(size=len(steps))
    times = pa.array(1_700_000_000 * 10**9 + steps, pa.timestamp("ns"))
    fit = fastols.rolling({"t": times, "y": y}, "y ~ t", **options)
    for row in (300, 19_999, 33_333, 49_999):
        ages = np.arange(options.get("window", 300))
        weights = 0.5 ** (ages / options.get("half_life", np.inf))
        slope = np.polyfit(steps[row - ages] - steps[row], y[row - ages], 1, w=weights**0.5)[0]
        assert_allclose(fit.params[row, 1], slope * 1e9, rtol=1e-9)


@pytest.mark.parametrize("window", [10, None])
def test_no_window_sees_a_later_row(window):
    frame = mixed().sort_values("time", ignore_index=True)
    changed = frame.assign(
        x=frame.x.where(frame.index < 100, 1e9), y=frame.y.where(frame.index < 100)
    )
    fits = [fastols.rolling(part, "log(y) ~ x + z", window=window) for part in (frame, changed)]
    assert_allclose(fits[0].params[:100], fits[1].params[:100], rtol=1e-12)


@pytest.mark.parametrize("term", ["scale(x)", "center(x)", "poly(x, 2)", "I(z * center(x))"])
def test_learnt_transforms_are_refused(term):
    with pytest.raises(fastols.FormulaError, match="would see later"):
        fastols.rolling(mixed(), f"y ~ {term}", window=20)


def test_factors_offsets_and_frequency_weights():
    frame = mixed().rename(columns={"time": "t"}).assign(t=lambda part: part.t * DAY)
    formula = "y ~ x + a + offset(z)"
    fit = roll(frame, formula, 15, weights="k", weight_kind="frequency")
    assert_same_fit(fit, refit(frame, formula, 15, weights="k", weight_kind="frequency"))


@pytest.mark.parametrize("formula", ["y + z ~ x + a", "y ~ 0 + x", "y ~ 1", "I(2 * x) ~ x"])
@pytest.mark.parametrize(
    "options", [{}, {"weights": "w"}, {"weights": "k", "weight_kind": "frequency"}], ids=str
)
def test_statistics_are_those_of_any_fit(formula, options, monkeypatch):
    monkeypatch.setattr(statistics, "_TASK_MODELS", 128)
    frame = mixed(333)
    frame.loc[::29, "y"], frame.loc[100, "x"] = np.nan, np.inf
    fit = fastols.rolling(frame, formula, by="g", window=9, min_rows=0, **options)
    table, expected = fit.statistics(), fastols.Fit.statistics(fit)
    table.validate(full=True)
    assert table.schema == expected.schema
    assert [part.null_count for part in table] == [part.null_count for part in expected]
    pd.testing.assert_frame_equal(table.to_pandas(), expected.to_pandas(), rtol=1e-12, atol=0)


def test_min_rows_counts_usable_rows():
    data = {"x": [1, 2, None, 4, 5, 7, 8], "y": [1, 3, 2, 4, 4, 9, 7]}

    def answered(**options):
        return (~np.isnan(fastols.rolling(data, "y ~ x", **options).params[:, 0])).tolist()

    assert answered(window=3) == [False] * 5 + [True] * 2
    assert answered(window=3, min_rows=2) == [False] + [True] * 6
    assert answered(window=None, min_rows=4) == [False] * 4 + [True] * 3
    assert answered(window=100) == [False] * 7


@pytest.mark.parametrize("order", ["float", "text", "category", "date"])
def test_any_order_column_and_rows_with_no_place(order):
    frame = mixed(60)
    ranks = frame["time"].where(frame.index % 7 > 0)
    frame["t"] = {
        "float": ranks / 3,
        "text": ranks.map("{:04.0f}".format, na_action="ignore"),
        "category": pd.Categorical(-ranks, -np.arange(60.0), ordered=True),
        "date": (pd.Timestamp("2020-01-01") + ranks * DAY).dt.date.where(ranks.notna(), None),
    }[order]
    placed = frame[ranks.notna()].sort_values("time")
    fit, expected = roll(frame, "y ~ x", 5), roll(placed, "y ~ x", 5, order_by=None)
    assert_allclose(fit.params[placed.index], expected.params, rtol=1e-9)
    assert fit.statistics()["n"].to_pylist()[::7] == [0] * 9
    assert fit.diagnostics()["prediction"].to_pylist()[::7] == [None] * 9
    assert len(roll(frame, "y ~ x", 5, every=1)) == len(placed)


@pytest.mark.parametrize(
    "window",
    ["3d", "72H", "2d 24h", "2.5d", datetime.timedelta(3), np.timedelta64(3, "D"), 3 * DAY],
    ids=str,
)
@pytest.mark.parametrize("kind", ["date32", "date64", "timestamp[s]", "timestamp[ns]"])
def test_durations(window, kind):
    days = pa.array([0, 1, 1, 2, 3, 9], pa.int32()).cast("date32").cast(kind)
    fit = fastols.rolling({"t": days, "y": range(6)}, "y ~ 1", window=window, order_by="t")
    assert fit.statistics()["n"].to_pylist() == [1, 3, 3, 4, 4, 1]


@pytest.fixture
def _small_chunks(monkeypatch):
    monkeypatch.setattr(sources, "_BLOCK_BYTES", 2**11)
    monkeypatch.setattr(spanning, "_SEGMENT_CELLS", 2**7)
    monkeypatch.setattr(spanning, "_TASK_CELLS", 2**9)
    monkeypatch.setattr(sliding, "_TASK_COST", 2**15)


@pytest.mark.usefixtures("_small_chunks")
@pytest.mark.parametrize("sort_by", [["t"], ["g", "t"], ["w"]], ids=str)
@pytest.mark.parametrize("every", [1, 7, "1w", "1mo"])
@pytest.mark.parametrize(
    ("window", "half_life"), [(20, None), ("45d", 8), (None, None), (None, "30d"), (None, 11)]
)
def test_periods_from_chunks_are_some_of_the_windows(window, half_life, every, sort_by, tmp_path):
    frame = panel().sort_values(sort_by, kind="stable", ignore_index=True)
    with pa.ipc.new_file(tmp_path / "rows.arrow", pa.Schema.from_pandas(frame)) as writer:
        writer.write_table(pa.table(frame), 20)
    options = {"half_life": half_life, "min_rows": 5}
    whole = roll(frame, "y + w ~ x0 + x1", window, **options)
    assert_same_fit(roll(tmp_path / "rows.arrow", "y + w ~ x0 + x1", window, **options), whole)
    fit = roll(tmp_path / "rows.arrow", "y + w ~ x0 + x1", window, every=every, **options)
    ordered = frame.sort_values("t", kind="stable")
    periods = (
        ordered["t"].dt.to_period({"1w": "W", "1mo": "M"}[every])
        if isinstance(every, str)
        else ordered.groupby("g").cumcount() // every
    )
    rows = np.sort(ordered.groupby(["g", periods]).tail(1).index)
    models = (2 * rows[:, None] + [0, 1]).ravel()
    assert fit.keys.equals(whole.keys.take(models))
    assert_allclose(fit.params, whole.params[models], rtol=1e-8)
    for name in ("n", "rss", "log_lik"):
        assert_allclose(fit.statistics()[name], whole.statistics()[name].take(models), rtol=1e-8)
    assert_allclose(
        fit.diagnostics()["y_residual"], whole.diagnostics()["y_residual"].take(rows), atol=1e-9
    )


def test_periods_follow_local_clocks():
    times = pd.date_range("2021-10-30 12:00", periods=96, freq="30min", tz="Europe/Paris")
    data = {"t": times, "y": np.arange(96)}
    days = fastols.rolling(data, "y ~ 1", window=1, order_by="t", every="1d").keys["row"]
    hours = fastols.rolling(data, "y ~ 1", window=1, order_by="t", every="1h").keys["row"]
    assert days.to_pylist() == [23, 73, 95]
    assert hours.to_pylist() == list(range(1, 96, 2))


@pytest.mark.parametrize("window", [100, None])
def test_periods_stream_in_bounded_memory(window, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_BLOCK_BYTES", 2**18)
    monkeypatch.setattr(formats, "_BATCH_CELLS", 2**14)
    peaks = []
    for n_rows in (50_000, 50_000, 1_000_000):
        pq.write_table(grouped([n_rows]), tmp_path / "rows.parquet")
        tracemalloc.start()
        fit = fastols.rolling(tmp_path / "rows.parquet", "y ~ x0", window=window, every=10_000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(fit) == 100
    assert peaks[2] < 2 * peaks[1]


def test_the_last_row_and_the_step_ahead():
    frame = mixed(90)
    frame.loc[70, "y"] = np.nan
    fit = fastols.rolling(
        frame, "y ~ x + offset(z)", window=12, by="g", order_by="time", weights="w", min_rows=11
    )
    table = fit.diagnostics().to_pandas()
    leverage = fit.diagnostics(["time", "leverage"]).to_pandas()
    assert list(table) == ["fitted", "residual", "prediction", "prediction_error"]
    assert leverage["time"].equals(frame["time"])
    for _, part in frame.sort_values("time").groupby("g"):
        assert table["prediction"][part.index[:10]].isna().all()
        for place in range(12, len(part)):
            row = part.iloc[place]
            now, before = (
                oracle(part.iloc[stop - 12 : stop].dropna(), "I(y - z) ~ x", "w")
                for stop in (place + 1, place)
            )
            ahead, fitted = (part.params @ [1, row.x] + row.z for part in (before, now))
            expected = [fitted + 0 * row.y, row.y - fitted, ahead, row.y - ahead]
            assert_allclose(table.loc[row.name], expected, atol=1e-9)


def test_one_window_and_the_latest_ones():
    frame = mixed()
    fit = fastols.rolling(frame, "y + w ~ x + a", window=40, by="g")
    expected = fastols.ols(frame.groupby("g").tail(40), "y + w ~ x + a", by="g")
    assert_same_fit(fit.latest(), expected)
    assert_allclose(
        fit.predict(frame, "confidence")["y_lower"],
        expected.predict(frame, "confidence")["y_lower"],
    )
    last, alone = fit[239, "w"], expected[frame["g"][239], "w"]
    assert_allclose(last.params, alone.params)
    assert_allclose(last.test("a")["f"], alone.test("a")["f"])
    assert_allclose(last.predict(frame)["prediction"], alone.predict(frame)["prediction"])
    assert "row = 239" in last.summary()
    assert (239 in fit, 240 in fit, next(iter(fit))) == (True, False, (0, "y"))
    assert_allclose(fit.vif()["vif"][-2:], alone.vif()["vif"])
    assert_allclose(fit.anova()["f"][-2:], alone.anova()["f"])
    assert_allclose(fit.correlations()["correlation"][-6:], alone.correlations()["correlation"])
    assert "Windows of 40 rows" in fit.summary()
    assert repr(fit).startswith("<RollingFit y + w ~ x + a by g: 480 models")
    assert_array_equal(pickle.loads(pickle.dumps(fit)).covariance(), fit.covariance())
    line = fit.plot(terms="x").axes[0].lines[1]
    assert_allclose(line.get_ydata(), fit.params[1::2, 1][frame["g"] == frame["g"].min()])


def test_stacks_streams_threads_and_no_rows():
    table = grouped([30_000] * 4)
    # The columns are contiguous, as the table's are. Another stride may round otherwise.
    x = np.asfortranarray(matrix(table, ["x0", "x1"])).reshape(4, -1, 2)
    y = table["y"].to_numpy().reshape(4, -1)
    fit = fastols.rolling(in_batches(table, 999), "y ~ x0 + x1", by="g", window=900, threads=1)
    assert_array_equal(fastols.rolling(x=x, y=y, window=900, threads=3).params, fit.params)
    assert fastols.rolling(x=x, y=y, window=900, every=10_000).keys["model"].to_pylist()[::3] == [
        0,
        1,
        2,
        3,
    ]
    for options in ({}, {"by": "g"}, {"every": 3}, {"every": 3, "by": "g", "order_by": "w"}):
        empty = fastols.rolling(table[:0], "y ~ x0", window=5, **options)
        assert len(empty.coefficients()) == len(empty.diagnostics()) == 0
        assert "0 models" in empty.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass window="),
        ({"window": 0}, "whole number from 1"),
        ({"window": 2.5}, "unless it is a duration"),
        ({"window": "30"}, "not a duration"),
        ({"window": "1M"}, "not a duration"),
        ({"window": "0d"}, "above zero"),
        ({"window": -DAY}, "above zero"),
        ({"half_life": "3mo"}, "vary in length"),
        ({"window": "3d"}, "order_by= must name"),
        ({"window": "3d", "order_by": "time"}, "must hold dates or times"),
        ({"window": 10**12}, "pass window=None"),
        ({"window": 10**400}, "pass window=None"),
        ({"window": "9" * 19 + "w"}, "pass window=None"),
        ({"window": " " * 10**6}, "too long"),
        ({"window": 5, "half_life": True}, "whole number"),
        ({"window": 5, "min_rows": 6}, "only 5 rows"),
        ({"window": 5, "half_life": -1}, "above zero"),
        ({"window": 5, "half_life": 2, "weights": "k", "weight_kind": "frequency"}, "count rows"),
        ({"window": 5, "cluster": "x"}, "takes no cluster="),
    ],
)
def test_faulty_calls(options, message):
    with pytest.raises(fastols.FastOLSError, match=message):
        fastols.rolling(mixed(), "y ~ x", **options)
