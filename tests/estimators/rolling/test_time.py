"""Time runs one way: ties, predictions, and durations that do not suit their column."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastols
from fastols.data.sources import base as sources
from tests.samples import assert_same_fit, in_batches

DAY = pd.Timedelta(days=1)
START = pd.Timestamp("2024-01-01")


def panel(n_rows=400, seed=0):
    """Give shuffled rows, about five to each group and day."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["x", "y", "v"])
    days = rng.integers(0, n_rows // 10, n_rows)
    weights = rng.uniform(0.5, 2, n_rows)
    return frame.assign(g=rng.choice(["q", "p"], n_rows), t=START + days * DAY, w=weights)


def column(table, name="prediction"):
    return table[name].to_numpy()


@pytest.mark.parametrize(
    "rule", [{"window": "6d"}, {"window": "6d", "half_life": "2d"}, {"half_life": "4d"}], ids=str
)
def test_the_order_of_one_times_rows_does_not_matter(rule):
    frame = panel()
    fit, backward = (
        fastols.rolling(rows, "y + v ~ x", by="g", order_by="t", **rule)
        for rows in (frame, frame[::-1])
    )
    assert_allclose(fit.params[::2], backward.params[::2][::-1], rtol=1e-9)
    assert_allclose(fit.covariance()[1::2], backward.covariance()[1::2][::-1], rtol=1e-8)
    assert_allclose(fit.diagnostics().to_pandas(), backward.diagnostics().to_pandas()[::-1], 1e-8)


@pytest.mark.parametrize("every", [None, 3, "1w"])
@pytest.mark.parametrize("rule", [{"window": 12}, {"window": None}, {"window": "5d"}], ids=str)
def test_predictions_come_from_an_earlier_time(rule, every):
    frame = panel()
    fit = fastols.rolling(frame, "y ~ x", by="g", order_by="t", every=every, **rule)
    ends = fit.keys.to_pandas().sort_values("t", kind="stable")
    expected = np.full(len(frame), np.nan)
    for row in frame.itertuples():
        earlier = ends.index[(ends.g == row.g) & (ends.t < row.t)]
        if len(earlier):
            expected[row.Index] = fit.params[earlier[-1]] @ [1, row.x]
    assert_allclose(column(fit.predict(frame)), expected, atol=1e-12)
    assert_allclose(column(fit.diagnostics()), expected[column(fit.keys, "row")], atol=1e-12)


@pytest.mark.parametrize("interval", ["confidence", "prediction"])
def test_intervals_of_several_targets_from_a_file_to_a_file(interval, tmp_path):
    frame, new = panel(), panel(60, 1)
    new["t"] += 20.5 * DAY
    new.to_parquet(tmp_path / "new.parquet")
    fit = fastols.rolling(frame, "y + v ~ x", by="g", order_by="t", window="8d", weights="w")
    output = tmp_path / "out.parquet"
    fit.predict(tmp_path / "new.parquet", interval, 0.9, keep="g", output=output)
    table = pq.read_table(output).to_pandas()
    assert table["g"].tolist() == new["g"].tolist()
    for row in new.itertuples():
        rows = frame[(frame.g == row.g) & (frame.t < row.t)]
        rows = rows[rows.t > rows.t.max() - 8 * DAY]
        expected = sm.WLS(rows.v, sm.add_constant(rows.x), rows.w).fit()
        expected = expected.get_prediction([1, row.x], weights=row.w)
        limits = expected.conf_int(obs=interval == "prediction", alpha=0.1)[0]
        assert_allclose(table.loc[row.Index, ["v_lower", "v_upper"]].astype(float), limits)


def test_dates_mean_the_same_in_text_files_and_frames(tmp_path):
    frame, path = panel(), tmp_path / "rows.csv"
    frame.to_csv(path, sep=";", index=False)
    frame.to_csv(tmp_path / "day_first.csv", sep=";", index=False, date_format="%d/%m/%Y")
    model = {"formula": "y ~ x", "by": "g", "order_by": "t", "window": "8d"}
    for fit in (fastols.rolling(frame, **model), fastols.rolling(path, separator=";", **model)):
        expected = column(fit.diagnostics())
        for data in (path, frame, frame.assign(t=frame["t"].dt.date), frame.astype({"t": str})):
            assert_allclose(column(fit.predict(data, keep="t")), expected, rtol=1e-9)
        table = fit.predict(tmp_path / "day_first.csv", date_format="%d/%m/%Y", filter="x > 0")
        assert_allclose(column(table), expected[frame["x"] > 0], rtol=1e-9)


def test_rows_with_no_window_or_no_time():
    frame = panel()
    fit = fastols.rolling(frame, "y ~ x", by="g", order_by="t", window="8d")
    late = START + 900 * DAY
    new = pd.DataFrame({"g": list("ppprq"), "t": [START, pd.NaT, late, late, late], "x": 1.0})
    latest = column(fit.latest().predict(new))
    for data in (new, in_batches(pa.table(new), 2)):
        assert_allclose(column(fit.predict(data)), np.r_[np.nan, np.nan, latest[2:]])
    assert_array_equal(column(fit.predict(new.drop(columns="t"))), latest)
    assert fit.predict(new[:0], "confidence").shape == (0, 4)
    empty = fastols.rolling(frame[:0], "y ~ x", by="g", order_by="t", window="8d")
    assert empty.predict(frame)["prediction"].null_count == len(frame)


def test_what_a_window_leaves_undetermined_is_null():
    rows = {"t": range(8), "f": list("aaaababa"), "y": [1, 2, 3, 4, 9, 5, 7, 6]}
    fit = fastols.rolling(rows, "y ~ f", order_by="t", window=4)
    new = {"t": [4, 4, 5, 5], "f": list("abbc")}
    assert_allclose(column(fit.predict(new)), [2.5, np.nan, 9, np.nan])


def stamps(ticks, unit, zone=None):
    return pa.array(ticks, pa.timestamp(unit, zone))


LEVELS = ["one", "two", "three", "four"]


@pytest.mark.parametrize(
    ("known", "new", "expected"),
    [
        ([1, 2, 3], [1.0, 1.5, 2.0, 9.0], [None, 10, 10, 30]),
        (list("bdf"), list("bcfz"), [None, 10, 20, 30]),
        (stamps([1, 2, 3], "s"), stamps([1000, 1001, 2000, 3001], "ms"), [None, 10, 10, 30]),
        (stamps([1, 10**9, 10**9 + 1], "ns"), stamps([0, 1, 2, 10**11], "s"), [None, 10, 30, 30]),
        (stamps([1, 2, 3], "s", "UTC"), stamps([2, 3], "s", "Asia/Tokyo"), [10, 20]),
        (
            [datetime.date(1970, 1, day) for day in (1, 2, 3)],
            stamps([86_399, 86_400, 2 * 86_400 + 5], "s"),
            [None, 10, 20],
        ),
        (
            pd.Series(pd.Categorical(LEVELS[:3], LEVELS, ordered=True)),
            ["four", "three", "five"],
            [30, 20, None],
        ),
    ],
    ids=["numbers", "text", "finer", "coarser", "zones", "dates", "categories"],
)
def test_times_are_compared_by_value(known, new, expected):
    fit = fastols.rolling({"t": known, "y": [10, 20, 30]}, "y ~ 1", order_by="t", window=1)
    assert_allclose(column(fit.predict({"t": new})), np.array(expected, float))


def test_times_of_another_kind_are_refused():
    fit = fastols.rolling(panel(), "y ~ x", order_by="t", window="8d")
    with pytest.raises(fastols.ColumnError, match="'t'"):
        fit.predict({"t": [19_800], "x": [1]})


def test_a_far_predictor_costs_the_residuals_no_digits():
    steps, y = np.arange(200), np.random.default_rng(0).normal(size=200)
    near, far = (
        fastols.rolling(x=steps + offset, y=y, window=20).diagnostics() for offset in (0, 10**15)
    )
    assert_allclose(far.to_pandas(), near.to_pandas(), atol=1e-10)


@pytest.mark.parametrize("every", [1, 4, "3d"])
@pytest.mark.parametrize("rule", [{"window": "5d"}, {"half_life": "4d"}], ids=str)
def test_a_time_that_spans_chunks_has_one_window(rule, every, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_BLOCK_BYTES", 2**8)
    table = pa.table(panel().sort_values("t", ignore_index=True))
    with pa.ipc.new_file(tmp_path / "rows.arrow", table.schema) as writer:
        writer.write_table(table, 7)
    whole, fit = (
        fastols.rolling(data, "y ~ x", by="g", order_by="t", every=period, **rule)
        for data, period in ((table, None), (tmp_path / "rows.arrow", every))
    )
    assert_same_fit(fit, fastols.rolling(table, "y ~ x", by="g", order_by="t", every=every, **rule))
    assert_allclose(fit.params, whole.params[column(fit.keys, "row")], rtol=1e-9)


@pytest.mark.parametrize("argument", ["window", "half_life", "every"])
@pytest.mark.parametrize("kind", ["date32", "date64", "timestamp[ns]"])
def test_minutes_on_dates_are_refused(kind, argument):
    rows = {"t": pa.array(range(6), pa.int32()).cast("date32").cast(kind), "y": range(6)}
    with pytest.raises(fastols.ArgumentError, match=f"{argument}='60m' is finer"):
        fastols.rolling(rows, "y ~ 1", order_by="t", **{"window": 3, argument: "60m"})


def test_a_duration_may_be_one_step_but_no_less():
    rows = {"t": stamps([0, 0, 1], "s"), "y": [1, 3, 8]}
    assert_allclose(fastols.rolling(rows, "y ~ 1", order_by="t", window="1s").params.T, [[2, 2, 8]])
    with pytest.raises(fastols.ArgumentError, match="steps of 1s"):
        fastols.rolling(rows, "y ~ 1", order_by="t", window="999ms")


USES = {
    "covariance": lambda fit: fit.covariance(),
    "test": lambda fit: fit.test("x = 1")["f"],
    "diagnostics": lambda fit: fit.diagnostics().to_pandas(),
    "latest": lambda fit: fit.latest().covariance(),
    "predict": lambda fit: fit.predict({"g": [1], "t": [45], "x": [2]}, "confidence").to_pandas(),
    "pickle": lambda fit: pickle.loads(pickle.dumps(fit)).diagnostics().to_pandas(),
}


def arrays():
    x, y = np.random.default_rng(0).normal(size=(2, 50))
    return {"g": np.arange(50) // 25, "t": np.arange(50), "x": x, "y": y}


@pytest.mark.parametrize("wrap", [dict, pa.table])
@pytest.mark.parametrize("edit", ["scale", "swap", "last bit"])
@pytest.mark.parametrize("use", USES)
def test_edited_values_are_refused(use, edit, wrap):
    rows = arrays()
    fit, x = fastols.rolling(wrap(rows), "y ~ x", by="g", order_by="t", window=8), rows["x"]
    x[:] = {"scale": 2 * x, "swap": x[::-1], "last bit": np.r_[x[:-1], np.nextafter(x[-1], 9)]}[
        edit
    ]
    with pytest.raises(fastols.DataError, match="have changed"):
        USES[use](fit)


@pytest.mark.parametrize("wrap", [dict, pa.table])
@pytest.mark.parametrize(("edited", "every"), [("gt", None), ("gtxy", 1)])
def test_edited_keys_and_the_rows_of_periods_change_nothing(edited, every, wrap):
    rows = arrays()
    fit, expected = (
        fastols.rolling(wrap(data), "y ~ x", by="g", order_by="t", window=8, every=every)
        for data in (rows, arrays())
    )
    for name in edited:
        rows[name][:] = rows[name][::-1]
    assert fit.keys.equals(expected.keys)
    for use in USES.values():
        assert_allclose(use(fit), use(expected), rtol=1e-9)


def test_the_rest_of_a_buffer_may_be_edited():
    rows = arrays()
    fit = fastols.rolling(pa.table(rows)[5:40], "y ~ x", window=8)
    before = fit.diagnostics()
    rows["x"][[4, 40]] = 0
    assert fit.diagnostics().equals(before)


def faded_limit(rows, half_life, new):
    """Give the upper 95% limit and the noise of a new row, by Kish's effective count of rows."""
    fade = 0.5 ** ((rows.t.max() - rows.t) / half_life)
    rows = rows.assign(fade=fade)[rows.w > 0].dropna()
    fit = sm.WLS(rows.y, sm.add_constant(rows.x), rows.w * rows.fade).fit()
    sums, squares, at = rows.fade.sum(), (rows.fade**2).sum(), np.array([1, new["x"][0]])
    freedom, leverage = sums**2 / squares - 2, at @ fit.normalized_cov_params @ at
    noise = fit.ssr / freedom * sums / squares / new["w"][0]
    spread = np.sqrt(noise + fit.ssr / freedom * leverage)
    return at @ fit.params + stats.t.ppf(0.975, int(freedom)) * spread, noise


@pytest.mark.parametrize(
    "rule", [{}, {"window": "12d"}, {"gap": 1}, {"every": "5d"}, {"every": "5d", "window": "12d"}]
)
def test_a_new_row_has_not_faded(rule, monkeypatch):
    frame = panel().sort_values("t")
    frame.loc[frame.index[::7], "x"], frame.loc[frame.index[::11], "w"] = np.nan, 0
    data = frame.assign(size=np.exp(frame.y))
    if "every" in rule:
        monkeypatch.setattr(sources, "_BLOCK_BYTES", 2**8)
        data = in_batches(pa.table(data), 30)
    fit = fastols.rolling(
        data, "log(size) ~ x", by="g", order_by="t", weights="w", half_life="4d", **rule
    )
    rows, new = frame[frame.g == "q"], {"g": ["q"], "x": [0.7], "w": [1.5]}
    rows = rows[rows.t < rows.t.max()] if "gap" in rule else rows
    rows = rows[rows.t > rows.t.max() - 12 * DAY] if "window" in rule else rows
    upper, noise = faded_limit(rows, 4 * DAY, new)
    timed = new | {"t": [START + 99 * DAY]}
    for asked in (timed, new):
        assert_allclose(column(fit.predict(asked, "prediction"), "upper"), upper)
    mean = np.exp(column(fit.predict(timed)) + noise / 2)
    assert_allclose(column(fit.predict(timed, scale="response")), mean)
