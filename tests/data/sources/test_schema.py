"""A column means the same in every source, and at every step of a model's life."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.samples import B_PARAMS, B_X, B_Y, assert_same_fit, in_batches

DAYS = np.datetime64("2024-02-20") + np.arange(24)
TARGET = np.arange(24) ** 2 % 11 + np.arange(24) / 2
MIDNIGHTS = pd.Series(DAYS.astype("M8[ns]"))
CALENDARS = {
    "date32": pa.array(DAYS),
    "date64": pa.array(DAYS).cast(pa.date64()),
    "nanoseconds": pa.array(MIDNIGHTS),
    "seconds": pa.array(DAYS.astype("M8[s]")),
    "ISO text": pa.array(DAYS.astype(str)),
    "named months": pa.array(MIDNIGHTS.dt.strftime("%d %b %Y")),
    "view": pa.array(DAYS.astype(str), pa.string_view()),
    "run-end": pc.run_end_encode(pa.array(DAYS)),
}
MODELS = {
    "ols": lambda rows: fastols.ols(rows, "y ~ day"),
    "functions": lambda rows: fastols.ols(rows, "y ~ poly(day, 2) + I(day >= '2024-03-01')"),
    "factor": lambda rows: fastols.ols(pa.concat_tables([rows] * 2), "y ~ C(day)"),
    "keys": lambda rows: fastols.ols(rows, "y ~ 1", by="day"),
    "knn": lambda rows: fastols.knn(rows, "y ~ day", k=3),
    "ridge": lambda rows: fastols.ridge(rows, "y ~ day", scale=True),
    "subset": lambda rows: fastols.best_subset(rows, "y ~ day").best(),
    "rolling": lambda rows: fastols.rolling(rows, "y ~ day", window=9).latest(),
}


def dated(days):
    return pa.table({"day": days, "y": TARGET})


def predictions(model, rows, **options):
    return model.predict(rows, **options)["prediction"].to_numpy()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("old", ["date32", "nanoseconds", "ISO text"])
def test_a_day_is_one_value_in_every_form(model, old, tmp_path):
    fitted = MODELS[model](dated(CALENDARS[old]))
    fitted.save(tmp_path / "model.parquet")
    expected = predictions(MODELS[model](dated(CALENDARS["date32"])), dated(CALENDARS["date32"]))
    assert not np.isnan(expected).any()
    for form, days in CALENDARS.items():
        if (old, form) != ("ISO text", "named months") or model not in ("factor", "keys"):
            assert_allclose(predictions(fitted, dated(days)), expected, 1e-9, 1e-9, err_msg=form)
    loaded = fastols.load(tmp_path / "model.parquet")
    assert_allclose(predictions(loaded, dated(CALENDARS["seconds"])), expected, 1e-9, 1e-9)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("days", [np.arange(24.0) + 19773, np.arange(24).astype("m8[s]")])
def test_another_kind_is_refused(model, days):
    with pytest.raises(fastols.ColumnError, match=r"'day' holds .* but held dates"):
        MODELS[model](dated(DAYS)).predict(dated(days))


def test_noon_is_half_a_day_and_a_zone_has_its_own_midnight():
    by_day = fastols.ols(dated(DAYS), "y ~ day")
    at_midnight, slope = predictions(by_day, dated(DAYS)), by_day.params[1]
    noons, tokyo = MIDNIGHTS + pd.Timedelta("12h"), MIDNIGHTS.dt.tz_localize("Asia/Tokyo")
    assert_allclose(predictions(by_day, dated(noons)), at_midnight + slope / 2)
    assert_allclose(predictions(by_day, dated(tokyo)), at_midnight)
    assert_allclose(predictions(by_day, None, x=DAYS.astype("M8[s]")), at_midnight)
    zoned = fastols.ols(dated(tokyo), "y ~ day")
    for days in (DAYS, tokyo.dt.tz_convert("America/Lima")):
        assert_allclose(predictions(zoned, dated(days)), at_midnight)
    with pytest.raises(fastols.ColumnError, match=r"no zone.*Asia/Tokyo"):
        zoned.predict(dated(MIDNIGHTS))
    mixed = [datetime.date(2024, 2, 20), datetime.datetime(2024, 2, 20, 12)]
    assert_allclose(np.diff(predictions(by_day, {"day": mixed})), slope / 2)


@pytest.mark.parametrize(
    "formula", ["y ~ day", "y ~ poly(day, 2)", "y ~ day + I(day > '2024-03-04')"]
)
@pytest.mark.parametrize(("old", "new"), [("date32", "seconds"), ("nanoseconds", "date64")])
def test_updates_and_merges_convert_the_unit(formula, old, new):
    first, second = dated(CALENDARS[old])[::2], dated(CALENDARS[new])[1::2]
    expected, half = fastols.ols(dated(CALENDARS[old]), formula), fastols.ols(first, formula)
    assert_same_fit(half.update(second), expected, 1e-8)
    assert_same_fit(fastols.merge([half, fastols.ols(second, formula)]), expected, 1e-8)


def test_units_that_cannot_be_joined_are_refused():
    days, seconds = dated(DAYS), dated(CALENDARS["seconds"])
    for formula in ("y ~ log(day)", "day ~ y"):
        with pytest.raises(fastols.ColumnError, match="dates in one fit and timestamps"):
            fastols.merge([fastols.ols(rows, formula) for rows in (days[:9], seconds[9:])])
    assert_same_fit(
        fastols.ols(days[:9], "day ~ y").update(seconds[9:]), fastols.ols(days, "day ~ y")
    )
    with pytest.raises(fastols.ColumnError, match="dates in one fit, and numbers"):
        fastols.merge([fastols.ols(rows, "y ~ day") for rows in (days, dated(np.arange(24)))])
    with pytest.raises(fastols.ColumnError, match="cannot be mixed"):
        fastols.ols(days.append_column("at", CALENDARS["seconds"]), "y ~ I(at - day)")


def test_dates_as_text_give_the_same_model_from_any_source(tmp_path):
    frame = pd.DataFrame({"day": MIDNIGHTS.dt.strftime("%d/%m/%Y"), "y": TARGET})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    expected = fastols.ols(dated(DAYS), "y ~ day")
    for data in (frame, pl.from_pandas(frame), pl.from_pandas(frame).lazy(), *tmp_path.iterdir()):
        assert_same_fit(fastols.ols(data, "y ~ day"), expected)
    with pytest.raises(fastols.ColumnError, match="day or the month first"):
        fastols.ols(frame[10:20], "y ~ day")
    fit = fastols.ols(frame[10:20], "y ~ day", date_format="%d/%m/%Y")
    assert_allclose(predictions(fit, frame[11:13]), predictions(fit, dated(DAYS)[11:13]))
    assert len(fastols.ols(frame, "y ~ C(day)").terms) == 24
    with pytest.raises(fastols.ColumnError, match=r"look like dates.*C\(day\)"):
        fastols.ols(frame.astype({"day": "category"}), "y ~ day")


def test_dates_as_text_order_by_date():
    frame = pd.DataFrame(
        {"day": MIDNIGHTS.dt.strftime("%d/%m/%Y"), "x": np.arange(24) % 5, "y": TARGET}
    )
    expected = fastols.rolling(frame, "y ~ x", window=5).params
    for data in (frame[::-1], in_batches(pa.table(frame[::-1]), 5)):
        assert_allclose(
            fastols.rolling(data, "y ~ x", window=5, order_by="day").params[::-1], expected
        )
    backward, forward = (
        fastols.ols(frame.sample(frac=1, random_state=0), "y ~ x"),
        fastols.ols(frame, "y ~ x"),
    )
    assert_allclose(backward.checks("day")["durbin_watson"], forward.checks()["durbin_watson"])


@pytest.mark.parametrize(
    ("order", "is_sortable"),
    [
        (["2023Q3", "2023Q4", "2024Q1", "2024Q2"], True),
        (["a", "b", "c", "d"], True),
        (["t08", "t09", "t10", "t11"], True),
        (["t8", "t9", "t10", "t11"], False),
        (["8", "9", "10", "11"], False),
        (["Jan", "Feb", "Mar", "Apr"], False),
        (["11/2023", "12/2023", "01/2024", "02/2024"], False),
    ],
)
def test_text_orders_rows_only_if_its_spelling_sorts_rightly(order, is_sortable):
    def fit():
        return fastols.rolling({"t": order, "x": B_X, "y": B_Y}, "y ~ x", window=4, order_by="t")

    if is_sortable:
        assert_allclose(fit().params[-1], B_PARAMS)
    else:
        with pytest.raises(fastols.ColumnError, match="sort by its spelling"):
            fit()


def test_periods_are_found_by_value(tmp_path):
    quarters = pd.PeriodIndex(["2021Q4", "2022Q1"] * 2, freq="Q")
    frame = pd.DataFrame({"q": quarters, "y": [1, 5, 3, 9]})
    frame.to_parquet(tmp_path / "rows.parquet")
    for data in (frame, tmp_path / "rows.parquet"):
        keyed = fastols.ols(data, "y ~ 1", by="q")
        assert list(keyed) == list(quarters[:2])
        assert keyed["2022Q1"].params == keyed[quarters[1]].params == 7
        assert pd.Period("2022-01", "M") not in keyed
        assert "q = 2022Q1" in repr(keyed["2022Q1"])
        factor = fastols.ols(data, "y ~ C(q, Treatment('2022Q1'))")
        assert factor.terms[1].endswith("[T.2021Q4]")
        for fit in (keyed, factor):
            assert_allclose(predictions(fit, {"q": ["2022Q1"]}), [7])
            with pytest.raises(fastols.ColumnError, match="frequency M"):
                fit.predict(frame.assign(q=quarters.asfreq("M")))
        assert_allclose(fastols.ols(data, "y ~ 1", filter="q > '2021Q4'").params, [7])


def test_float32_levels_and_keys_are_found_as_they_print():
    rows = {"h": np.float32([0.1, 0.2] * 2), "y": [1, 5, 3, 9]}
    assert fastols.ols(rows, "y ~ C(h)").terms[1] == "C(h)[T.0.2]"
    assert fastols.ols(rows, "y ~ 1", by="h")[0.2].params == 7
    for formula in ("y ~ C(h, Treatment(0.2))", "y ~ C(h, levels=[0.2, 0.1])"):
        assert_allclose(fastols.ols(rows, formula).params, [7, -5])
    wide = {**rows, "h": [0.1, 0.2] * 2}
    for old, new in ((rows, wide), (wide, rows)):
        for fit in (fastols.ols(old, "y ~ C(h)"), fastols.ols(old, "y ~ 1", by="h")):
            assert_allclose(predictions(fit, new), [2, 7] * 2)
            assert fit.update({**new, "y": B_Y}).params.size == 2


def test_bins_are_keys_and_factors(tmp_path):
    frame = pd.DataFrame({"bin": pd.cut(B_X, [0, 2, 4]), "y": [1, 3, 5, 9]})
    keyed = fastols.ols(frame, "y ~ 1", by="bin", filter="y > 0")
    assert keyed.keys.to_pandas()["bin"].tolist() == [pd.Interval(0, 2), pd.Interval(2, 4)]
    assert keyed[pd.Interval(2, 4)].params == 7
    for fit in (keyed, fastols.ols(frame, "y ~ bin"), fastols.knn(frame, "y ~ bin", k=2)):
        fit.save(tmp_path / "model.parquet")
        assert_allclose(predictions(fastols.load(tmp_path / "model.parquet"), frame), [2, 2, 7, 7])
    assert_allclose(keyed.update(frame[2:], filter=False).params, [[2], [7]])


def test_a_polars_category_has_sorted_levels_and_an_enum_its_own(tmp_path):
    for kind, baseline in ((pl.Categorical, "a"), (pl.Enum(["c", "a", "b"]), "c")):
        frame = pl.DataFrame({"g": pl.Series(list("bcabca"), dtype=kind), "y": range(6)})
        frame.write_parquet(tmp_path / "rows.parquet")
        for data in (frame, frame.reverse().lazy(), pa.table(frame), tmp_path / "rows.parquet"):
            assert f"g[T.{baseline}]" not in fastols.ols(data, "y ~ g").terms


def test_a_lazy_frame_computes_only_the_columns_in_use():
    frame = pl.LazyFrame({"x": B_X, "y": B_Y, "text": list("abcd")})
    frame = frame.with_columns(bad=pl.col("text").cast(pl.Int64))
    assert_allclose(fastols.ols(frame, "y ~ x", cov="HC1").params, B_PARAMS)
    with pytest.raises(fastols.DataError, match="could not be read"):
        fastols.ols(frame, "y ~ bad")


@pytest.mark.parametrize("mark", [-999, "-999", -999.0, "-9.99e2"])
@pytest.mark.parametrize("kind", ["int16", "float32", "float64"])
def test_a_number_can_mark_a_missing_value(mark, kind):
    x, y = np.array([*B_X, -999], kind), [*B_Y, 7]
    for call in ({"data": {"x": x, "y": y}, "formula": "y ~ x"}, {"x": x[:, None], "y": y}):
        fit = fastols.ols(**call, missing=mark)
        assert_allclose(fit.params, B_PARAMS)
        assert fit.predict(x=x).column(0).is_null().to_pylist() == [False] * 4 + [True]


def test_pandas_objects_pair_by_label_or_are_refused():
    x, y = pd.Series(B_X), pd.Series(B_Y)
    assert_allclose(fastols.ols(x=x[::-1], y=y[::-1]).params, B_PARAMS)
    for call in (
        {"x": x.to_frame("x"), "y": y[::-1]},
        {"x": x, "y": B_Y, "weights": x[::-1]},
        {"x": x, "y": y, "by": x.set_axis(list("abcd"))},
        {"data": {"x": x, "y": y[::-1]}, "formula": "y ~ x"},
    ):
        with pytest.raises(fastols.ColumnError, match="different indexes"):
            fastols.ols(**call)


def test_one_new_row_is_read_by_its_labels():
    frame = pd.DataFrame({"g": list("aaaa"), "a": B_X, "b": [1, 0, 0, 3], "y": B_Y})
    fit = fastols.ols(frame, "y ~ a + b", by="g")
    for row in (frame.iloc[2][::-1], frame[2:3].to_dict("records")):
        assert fit.predict(row).equals(fit.predict(frame[2:3]))
    with pytest.raises(fastols.ColumnError, match="labels must include"):
        fit.predict(pd.Series({"a": 1, "c": 2}))


def test_masks_are_never_lost():
    x = np.ma.masked_equal([*B_X, 99], 99)
    for form in (list(x), list(x[:, None]), x.astype(object), x.astype("M8[D]"), x[None, :, None]):
        y = np.reshape([*B_Y, 0], np.shape(form)[:2] if np.ndim(form) == 3 else -1)
        assert_allclose(np.ravel(fastols.ols(x=form, y=y).params), B_PARAMS)


def test_an_index_that_was_saved_as_a_column_is_no_predictor():
    frame = pd.DataFrame({"Unnamed: 0": range(4), "x": B_X, "y": B_Y})
    assert fastols.ols(frame, "y ~ .", filter="x > 0").terms == ["Intercept", "x"]


def test_string_views_in_parquet(tmp_path):
    table = pa.table({"g": pa.array(list("aabb"), pa.string_view()), "x": B_X, "y": B_Y})
    pq.write_table(table, tmp_path / "rows.parquet")
    fit = fastols.ols(tmp_path / "rows.parquet", "y ~ x", by="g", filter="g == 'b'")
    assert_allclose(fit.params, [[-4, 2]])


def test_a_categorys_order_does_not_depend_on_its_chunks():
    frame = pd.DataFrame({"size": pd.Categorical(["lo", "hi"] * 4, ["lo", "hi"]), "y": range(8)})
    assert (
        fastols.ols(pa.Table.from_batches(pa.table(frame).to_batches(3)), "y ~ size").terms[1]
        == "size[T.hi]"
    )
