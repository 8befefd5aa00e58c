"""`lag`, `lead` and `diff`, against columns that a dictionary of rows shifts by hand."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastols
from fastols import FastOLSError

PANEL = {"unit": "firm", "order_by": "t"}


def make_panel(seed=0, n_firms=12, n_periods=15):
    """Give shuffled rows with holes. No firm has period 7, and firms' names recur in each group."""
    rng = np.random.default_rng(seed)
    cells = pd.MultiIndex.from_product(
        [["a", "b"], [f"0{firm}" for firm in range(n_firms)], range(n_periods)],
        names=["g", "firm", "t"],
    )
    frame = cells.to_frame(index=False).query("t != 7").sample(frac=0.85, random_state=rng)
    n = len(frame)
    frame = frame.assign(
        x=rng.uniform(1, 3, n),
        z=rng.integers(0, 9, n),
        y=rng.normal(size=n),
        w=rng.uniform(1, 2, n),
        kind=rng.choice(["p", "q", "r"], n),
    ).reset_index(drop=True)
    frame.loc[::17, "x"] = np.nan
    return frame


def by_hand(frame, values, back):
    cells = list(zip(frame.g, frame.firm, frame.t, strict=True))
    known = dict(zip(cells, values, strict=True))
    return pd.Series([known.get((g, firm, t - back)) for g, firm, t in cells], index=frame.index)


def with_columns(frame):
    scaled = frame.groupby("g").x.transform(lambda x: (x - x.mean()) / x.std())
    x1 = by_hand(frame, frame.x, 1)
    return frame.assign(
        x1=x1,
        x2=by_hand(frame, frame.x, 2),
        x5=by_hand(frame, frame.x, 5),
        z1=by_hand(frame, frame.z, 1),
        y1=by_hand(frame, frame.y, 1),
        y_next=by_hand(frame, frame.y, -1),
        z_later=by_hand(frame, frame.z, -3),
        kind1=by_hand(frame, frame.kind, 1),
        scaled1=by_hand(frame, scaled, 1),
    )


def column(table, name):
    return table[name].to_numpy(zero_copy_only=False)


@pytest.mark.parametrize(
    ("formula", "plain"),
    [
        ("y ~ lag(x) + lag(x, k=5) + lead(z, 3)", "y ~ x1 + x5 + z_later"),
        ("diff(y) + lead(y) ~ diff(x, 2)", "I(y - y1) + y_next ~ I(x - x2)"),
        ("y ~ log(lag(x)) + diff(log(x))", "y ~ log(x1) + I(log(x) - log(x1))"),
        ("y ~ lag(lag(x)) + diff(diff(x))", "y ~ x2 + I(x - 2 * x1 + x2)"),
        ("y ~ lag(lead(x)) + lag(z, 0)", "y ~ x + z"),
        ("y ~ lag(kind) * lag(x)", "y ~ kind1 * x1"),
        ("y ~ lag(C(kind, Sum)) + I(lag(z) > 4)", "y ~ C(kind1, Sum) + I(z1 > 4)"),
        ("y ~ lag(kind == 'p') + offset(lag(y))", "y ~ I(kind1 == 'p') + offset(y1)"),
        ("y ~ lag(scale(x))", "y ~ scaled1"),
        ("y ~ scale(lag(x)) + poly(lag(z), 2)", "y ~ scale(x1) + poly(z1, 2)"),
    ],
)
def test_shifts_follow_periods_in_any_row_order(formula, plain):
    frame = make_panel()
    expected = fastols.ols(with_columns(frame), plain, by="g", weights="w")
    fit = fastols.ols(frame, formula, by="g", weights="w", **PANEL)
    assert_allclose(fit.params, expected.params, rtol=1e-9)
    assert fit.statistics()["n_dropped"] == expected.statistics()["n_dropped"]
    assert_allclose(
        fit.predict(frame).to_pandas().iloc[:, -1],
        expected.predict(with_columns(frame)).to_pandas().iloc[:, -1],
        rtol=1e-9,
    )
    in_order = frame.sort_values(["g", "firm", "t"])
    assert_allclose(fastols.ols(in_order, formula, by="g", weights="w", **PANEL).params, fit.params)


def _sessions(t):
    return pd.Series(pd.bdate_range("2021-12-23", periods=40)[t], index=t.index)


CLOCKS = {
    "floats": lambda t: t + 1990.0,
    "huge numbers": lambda t: t + 2**62,
    "months as numbers": lambda t: 100 * (2019 + (t + 8) // 12) + (t + 8) % 12 + 1,
    "dates as numbers": lambda t: _sessions(t).dt.strftime("%Y%m%d").astype(int),
    "quarters as text": lambda t: pd.period_range("2019Q3", periods=20, freq="Q")[t].astype(str),
    "years": lambda t: pd.to_datetime({"year": 1965 + t, "month": 12, "day": 31}),
    "quarters": lambda t: pd.date_range("1968-02-01", periods=20, freq="3MS")[t],
    "month ends": lambda t: pd.date_range("2019-09-30", periods=20, freq="ME")[t].date,
    "last trading days": lambda t: pd.date_range("2019-09-30", periods=20, freq="BME")[t],
    "months as text": lambda t: pd.date_range("2019-09", periods=20, freq="MS")[t].astype(str),
    "four weeks": lambda t: pd.date_range("2020-01-01", periods=20, freq="28D")[t],
    "thirty days": lambda t: pd.date_range("2020-12-01", periods=20, freq="30D")[t],
    "weeks": lambda t: pd.date_range("1969-12-07", periods=20, freq="W")[t],
    "business days": _sessions,
    "days over a change of clock": lambda t: pd.date_range(
        "2021-03-22", periods=20, tz="Europe/London"
    )[t],
    "hours over a change of clock": lambda t: pd.date_range(
        "2021-10-30 20:00", periods=20, freq="h", tz="Europe/London"
    )[t],
    "durations": lambda t: pd.to_timedelta(t * 7, unit="min"),
    "periods": lambda t: pd.period_range("2019Q3", periods=20, freq="Q")[t],
    "double periods": lambda t: pd.period_range("2019-02", periods=20, freq="2M")[t],
    "ordered categories": lambda t: pd.Categorical.from_codes(t, list("qwertyuiopasdfg"), True),
}


@pytest.mark.parametrize("clock", CLOCKS)
def test_every_kind_of_time_gives_the_same_periods(clock, tmp_path):
    frame = make_panel(1)
    expected = fastols.ols(with_columns(frame), "y ~ x1 + z_later", by="g")
    timed = frame.assign(t=CLOCKS[clock](frame.t))
    fit = fastols.ols(timed, "y ~ lag(x) + lead(z, 3)", by="g", **PANEL)
    assert_allclose(fit.params, expected.params, rtol=1e-10)
    fit.save(tmp_path / "model")
    # Every third period alone must not pass for a longer step.
    for loaded in (fastols.load(tmp_path / "model"), pickle.loads(pickle.dumps(fit))):
        assert np.isnan(column(loaded.predict(timed[frame.t % 3 == 0]), "prediction")).all()
        assert_allclose(
            column(loaded.predict(timed), "prediction"),
            column(expected.predict(with_columns(frame)), "prediction"),
        )


def test_each_group_has_its_own_step_and_is_fitted_as_if_alone():
    frame = make_panel(2)
    times = CLOCKS["quarters"](frame.t).where(frame.g == "a", _sessions(frame.t))
    timed = frame.assign(t=times)
    fit = fastols.ols(timed, "y ~ lag(x)", by="g", **PANEL)
    assert_allclose(fit.params, fastols.ols(with_columns(frame), "y ~ x1", by="g").params)
    for key, rows in timed.groupby("g"):
        alone = fastols.ols(rows, "y ~ lag(x)", **PANEL)
        assert_allclose(fit[key].params, alone.params)
        assert_allclose(*(column(one.predict(rows), "prediction") for one in (fit[key], alone)))
        assert_allclose(*(column(one.diagnostics(), "residual") for one in (fit[key], alone)))
    strangers = timed.assign(g=timed.g.replace("b", "c"))
    assert np.isnan(column(fit.predict(strangers), "prediction")[timed.g == "b"]).all()


def test_firms_may_end_their_years_in_different_months():
    frame = make_panel(3)
    months = frame.firm.astype(int) + 1
    timed = frame.assign(t=pd.to_datetime({"year": 2000 + frame.t, "month": months, "day": 28}))
    assert_allclose(
        fastols.ols(timed, "y ~ lag(x)", by="g", **PANEL).params,
        fastols.ols(with_columns(frame), "y ~ x1", by="g").params,
    )


def test_a_holiday_does_not_break_a_weekly_series():
    days = pd.Series(pd.date_range("2021-01-01", periods=60, freq="W-FRI"))
    days[13] -= pd.Timedelta(days=1)
    data = {"t": days, "y": np.sin(np.arange(60.0) ** 2)}
    assert fastols.ols(data, "y ~ lag(y)", order_by="t").statistics()["n"][0].as_py() == 59


def test_rows_with_no_unit_or_time_are_dropped_and_lend_nothing():
    frame = make_panel(4)
    holed = frame.assign(
        firm=frame.firm.mask(frame.index % 9 == 0), t=frame.t.mask(frame.index % 11 == 0)
    )
    fit = fastols.ols(holed, "y ~ lag(x)", by="g", **PANEL)
    expected = fastols.ols(with_columns(holed.dropna(subset=["firm", "t"])), "y ~ x1", by="g")
    assert_allclose(fit.params, expected.params)


def test_files_filters_and_second_passes(tmp_path):
    frame = make_panel(5)
    for number, start in enumerate(range(0, len(frame), 100)):
        pq.write_table(pa.table(frame[start : start + 100]), tmp_path / f"{number}.parquet")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    kept = with_columns(frame[frame.z != 3])  # a row that the filter drops is absent
    options = {"by": "g", "cov": "cluster", "cluster": "firm"}
    expected = fastols.ols(kept, "y ~ x1 + kind1", **options)
    for data in (str(tmp_path / "*.parquet"), tmp_path / "rows.csv", pl.from_pandas(frame)):
        fit = fastols.ols(data, "y ~ lag(x) + lag(kind)", filter="z != 3", **options, **PANEL)
        assert_allclose(fit.bse, expected.bse)
        assert_allclose(
            column(fit.diagnostics(), "residual"), column(expected.diagnostics(), "residual")
        )
        assert_allclose(
            column(fit.predict(data, filter="z != 3"), "prediction"),
            column(expected.predict(kept), "prediction"),
        )


def test_errors_over_time_see_the_lagged_columns():
    frame = make_panel(6)
    options = {"by": "g", "cov": "HAC", "lags": 2, "order_by": "t"}
    one_firm = frame[frame.firm == "03"]
    assert_allclose(
        fastols.ols(one_firm, "y ~ lag(z)", **options).bse,
        fastols.ols(with_columns(one_firm), "y ~ z1", **options).bse,
    )


def test_rolling_fits_take_lags():
    frame = make_panel(7, n_firms=2, n_periods=60)
    options = {"by": ["g", "firm"], "window": 12, "order_by": "t"}
    fit = fastols.rolling(frame, "y ~ lag(x)", **options)
    expected = fastols.rolling(with_columns(frame), "y ~ x1", **options)
    assert_allclose(fit.params, expected.params, rtol=1e-9)
    assert_allclose(
        column(fit.predict(frame), "prediction"),
        column(expected.predict(with_columns(frame)), "prediction"),
    )


def test_a_rolling_fit_sees_no_later_period():
    options = {"by": "g", "window": 20, **PANEL}
    with pytest.raises(FastOLSError, match="later period"):
        fastols.rolling(make_panel(), "y ~ z:log(lead(lag(x), 2))", **options)
    assert fastols.rolling(make_panel(), "y ~ lead(lag(x, 2))", **options).terms[1:]


@pytest.mark.parametrize(
    ("formula", "plain"),
    [
        ("diff(y) ~ lag(x) | firm + t", "I(y - y1) ~ x1 | firm + t"),
        ("y ~ z + [lag(x) ~ lag(x, 2) + lag(z)]", "y ~ z + [x1 ~ x2 + z1]"),
        ("y ~ [diff(x) ~ lag(x, 2)] | firm", "y ~ [I(x - x1) ~ x2] | firm"),
    ],
)
def test_shifts_beside_effects_and_instruments(formula, plain):
    frame, options = make_panel(9), {"by": "g", "cluster": "firm"}
    fit = fastols.ols(frame, formula, **options, **PANEL)
    expected = fastols.ols(with_columns(frame), plain, **options)
    assert_allclose(fit.params, expected.params, rtol=1e-9)
    assert_allclose(fit.bse, expected.bse, rtol=1e-9)
    assert_allclose(
        column(fit.predict(frame), "prediction"),
        column(expected.predict(with_columns(frame)), "prediction"),
    )


def test_scores_find_a_shifted_target_among_the_new_rows():
    frame, new = make_panel(10), make_panel(11)
    fit = fastols.ols(frame, "diff(y) ~ x", by="g", **PANEL)
    expected = fastols.ols(with_columns(frame), "I(y - y1) ~ x", by="g")
    assert_allclose(
        column(fit.score(new), "rmse"), column(expected.score(with_columns(new)), "rmse")
    )
    assert len(fit.predict(new[["g", "x"]])) == len(new)


def test_many_rows_give_the_same_bits_on_any_thread_count():
    rng = np.random.default_rng(8)
    cells = rng.permutation(400_000)[:300_000]
    data = {"firm": cells // 40, "t": cells % 40, "y": rng.normal(size=len(cells))}
    fits = [fastols.ols(data, "y ~ lag(y, 2)", threads=count, **PANEL) for count in (1, 3)]
    assert_array_equal(fits[0].params, fits[1].params)
    n_pairs = np.count_nonzero(np.isin(cells - 2, cells) & (data["t"] >= 2))
    assert fits[0].statistics()["n"][0].as_py() == n_pairs


def test_no_rows_and_no_partners_are_too_few():
    frame = make_panel()
    dated = frame.assign(t=_sessions(frame.t))
    one_firm = frame[(frame.g == "a") & (frame.firm == "01")]
    for data in (frame[:0], dated[:0], dated.assign(t=dated.t.mask(frame.t >= 0)), one_firm):
        fit = fastols.ols(data, "y ~ lag(z, 99)", **PANEL)
        assert fit.statistics()["status"].to_pylist() == ["too_few_rows"]


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ lag(x)", {"unit": "firm"}, "order_by="),
        ("y ~ lag(x)", PANEL, "repeat one period, firm = 0.*, t = "),
        ("y ~ lag(x)", {"order_by": "t", "by": "g"}, "as unit="),
        ("y ~ lag(x)", {"order_by": "w"}, "fractional"),
        ("y ~ lag(x)", {"order_by": "kind"}, "'kind'"),
        ("y ~ lag(xx)", PANEL, "no column 'xx'"),
        ("y ~ lag(x, -1)", PANEL, "lead"),
        ("y ~ lag(x, 1.5)", PANEL, "whole number"),
        ("y ~ diff(x, 0)", PANEL, "from 1"),
        ("y ~ lag(x, z)", PANEL, "constant"),
        ("y ~ diff(C(z))", PANEL, "cannot stand inside"),
        (f"y ~ {'diff(' * 30}x{')' * 30}", PANEL, "too many differences"),
        ("y ~ lag(x)", {**PANEL, "client": object()}, "rows together"),
    ],
)
def test_faults_name_their_cause(formula, options, message):
    with pytest.raises(FastOLSError, match=message):
        fastols.ols(make_panel(), formula, **options)


def test_what_cannot_be_exact_is_refused():
    frame = make_panel()
    early, late = (
        fastols.ols(rows, "diff(y) ~ lag(x)", by="g", **PANEL)
        for rows in (frame[frame.t < 4], frame[frame.t >= 4])
    )
    with pytest.raises(FastOLSError, match="keeps no rows"):
        early.update(frame[frame.t >= 4])
    with pytest.raises(FastOLSError, match="keeps no rows"):
        fastols.merge([early, late])
    with pytest.raises(FastOLSError, match="only once"):
        fastols.ols(pa.table(frame).to_reader(), "y ~ lag(x)", by="g", **PANEL)
    with pytest.raises(FastOLSError, match="no column 't'"):
        late.predict(frame.drop(columns="t"))
    with pytest.raises(FastOLSError, match="as a table"):
        late.predict(x=np.ones(3), by=["a"] * 3)
