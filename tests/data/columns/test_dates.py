"""Dates and times that are held as text."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pytest

from fastols import ColumnError
from fastols.data.columns.dates import find_spelling


def read(values, date_format=None):
    texts = pa.array(values, pa.string())
    spelling = find_spelling("t", [texts[:1], texts[1:]], date_format)
    return spelling and spelling.parse("t", texts).to_pylist()


@pytest.mark.parametrize(
    ("spelling", "is_given"),
    [
        *((day + time, is_given)
          for day in ("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%b %d, %Y")
          for time in ("", " %H:%M", "T%H:%M:%S.%f", " %I:%M:%S %p", " %H:%M:%S%z")
          for is_given in (False, True)),
        ("%d/%m/%y", True), ("%Y%m%d", True), ("%Y-%d-%m", True), ("%Hh%M %d/%m/%Y", True),
        ("%Y%m%d%H%M%S", True), ("%d%b%Y", False), ("%d %B %Y", False),
    ],
)  # fmt: skip
def test_spellings_agree_with_python(spelling, is_given):
    start = dt.datetime(1999, 1, 13, tzinfo=dt.timezone(dt.timedelta(hours=-3, minutes=-30)))
    steps = np.random.default_rng(0).integers(0, 10**15, 60).tolist()
    texts = [(start + dt.timedelta(microseconds=step)).strftime(spelling) for step in [0, *steps]]
    moments = [dt.datetime.strptime(text, spelling) for text in texts]
    expected = moments if "%M" in spelling else [moment.date() for moment in moments]
    assert read([*texts, None, " "], spelling if is_given else None) == [*expected, None, None]


def test_a_time_is_never_dropped():
    expected = [dt.datetime(2024, 1, 13), dt.datetime(2024, 1, 13, 9, 30)]
    assert read(["2024-01-13", "2024-01-13 09:30"]) == expected
    assert read(["13/1/2024", "13/1/2024 9:30"], "%d/%m/%Y") == expected


@pytest.mark.parametrize(
    "values",
    [["a", "b"], ["1.2.10", "1.3.11"], ["1:10"], ["2024-01"], ["20240101"], [None], ["Q1 2024"],
     ["40-47-84"], ["1234-56-78"], ["2024-01-01", "north", "south"]],
    ids=str,
)  # fmt: skip
def test_other_text_is_left_alone(values):
    assert read(values) is None
    assert read(values, "%d/%m/%Y") is None


@pytest.mark.parametrize(
    ("values", "date_format", "message"),
    [
        (["01/02/2024", "03/02/2024"], None, "day or the month"),
        (["13/01/24", "14/01/24"], None, "date_format="),
        (["13/01/2024", "01/13/2024"], None, "date_format="),
        (["01/13/2024"], "%d/%m/%Y", "'01/13/2024'"),
        (["2024-01-01", "2024-01-02", "Total"], None, "'Total'"),
        (["2023-02-28", "2023-02-30"], None, "'2023-02-30'"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], None, "offset"),
    ],
)
def test_doubtful_dates_are_refused(values, date_format, message):
    with pytest.raises(ColumnError, match=message):
        read(values, date_format)
