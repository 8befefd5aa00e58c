"""The one rule for dates and times that are held as text, in any source.

A value is a day, perhaps followed by a time and an offset from UTC. A day that begins with its
year or names its month has one reading. Any other takes `date_format=`, or a day above 12
somewhere in the column. Python reads each distinct day, as Arrow takes 30 February for a date.
"""

import contextlib
import datetime
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fastols.errors import ArgumentError, ColumnError, listing

_PARTS = (
    r"^(?P<day>.*?)(?:(?:T|,? +)(?P<hour>[01]?\d|2[0-3])(?P<minute>:[0-5]\d)"
    r"(?:(?P<second>:[0-5]\d)(?:[.,](?P<fraction>\d{1,9}?)0*)?)?"
    r" ?(?P<half>(?i:[AP]M))? ?(?P<zone>Z|UTC|[+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?)?)?$"
)
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*"
_NAMED = rf"(\d\d?(st|nd|rd|th)?[-/. ]*{_MONTH}|{_MONTH}[-/. ]+\d\d?(st|nd|rd|th)?)"
_DAY, _PADDED = r"([0-2]?\d|3[01])", r"([0-2]\d|3[01])"  # or a month; codes have larger parts
_DATE_LIKE = "^({})([ T,]+\\d.*)?$".format(
    "|".join(
        [
            rf"\d{{4}}[-/.]({_DAY}|{_MONTH})[-/.]{_DAY}",
            rf"{_DAY}[-/.]{_DAY}[-/.]\d{{4}}",
            rf"{_NAMED}([-/., ]*\d{{4}}|[-/., ]+\d\d)",
            rf"{_DAY}/{_DAY}/\d\d|{_PADDED}[-.]{_PADDED}[-.]\d\d",
        ]
    )
)
_PLAIN_FORMATS = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_DAY_FIRST, _MONTH_FIRST = "%d %m %Y", "%m %d %Y"
_USUAL_TIME = re.compile(r"(T|,? )%[HI]:%M(:%S([.,]%f)?)?( ?%p)?( ?%z)?$")
_ISO_TYPES = (pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"))
_N_SAMPLED = 64


def check_date_format(date_format: str) -> None:
    """Refuse a format that Python cannot read dates with."""
    example = datetime.datetime(2001, 12, 25, tzinfo=datetime.UTC)
    try:
        if "%" not in date_format:
            raise ValueError("it has no field")
        datetime.datetime.strptime(example.strftime(date_format), date_format.replace("%-", "%"))
    except (ValueError, re.error) as error:
        raise ArgumentError(
            f"date_format must be like '%d/%m/%Y', but {date_format!r} is not: {error}"
        ) from error


def _strptime(text: str, pattern: str) -> str | None:
    try:
        moment = datetime.datetime.strptime(text, pattern)
    except (ValueError, re.error):
        return None
    if text.isdigit() and len(text) != len(moment.strftime(pattern)):  # 202411 is no %Y%m%d
        return None
    return moment.isoformat() if re.search("%[HIMSXcz]", pattern) else moment.date().isoformat()


@functools.lru_cache(maxsize=2**16)
def _iso_day(text: str, date_format: str | None, order: str | None) -> str | None:
    """Respell a day as ISO 8601, or give None."""
    if date_format and (day := _strptime(text, date_format)):
        return day
    if not re.match(_DATE_LIKE, text):
        return None
    words = " ".join(re.findall(r"\d+|[a-zA-Z]{3,}", text))
    days = (_strptime(words, pattern) for pattern in (*_PLAIN_FORMATS, order) if pattern)
    return next(filter(None, days), None)


def _filled(texts: pa.Array) -> pa.Array:
    """Trim text, and make empty text null."""
    trimmed = pc.utf8_trim_whitespace(texts.cast(pa.string()))
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def _as_iso(texts: pa.Array, date_format: str | None, order: str | None) -> pa.Array:
    """Respell values as Arrow reads them. What is no date becomes null."""

    def days_of(values: pa.Array, pattern: str | None) -> pa.Array:
        distinct = values.dictionary_encode()
        days = [_iso_day(day, pattern, order) for day in distinct.dictionary.to_pylist()]
        return pa.array(days, pa.string()).take(distinct.indices)

    day_format = date_format and _USUAL_TIME.sub("", date_format.replace("%-", "%"))
    if day_format and re.search("%[HIMSXcz]", day_format):  # Python reads the time too
        whole = days_of(texts, date_format and date_format.replace("%-", "%"))
        return pc.if_else(pc.match_substring(whole, "T"), whole, _as_iso(texts, None, None))
    parts = pc.extract_regex(texts, _PARTS).flatten()
    day, hour, minute, second, fraction, half, zone = parts
    days = days_of(day, day_format)
    hours = _filled(hour).cast(pa.int8())
    morning = pc.if_else(pc.equal(hours, 12), 0, hours)
    afternoon = pc.if_else(pc.less(hours, 12), pc.add(hours, 12), hours)
    by_half = pc.if_else(pc.starts_with(half, "a", ignore_case=True), morning, afternoon)
    hour = pc.utf8_lpad(pc.if_else(pc.equal(half, ""), hours, by_half).cast(pa.string()), 2, "0")
    fraction = pc.binary_join_element_wise(".", _filled(fraction), "").fill_null("")
    zone = pc.replace_substring(zone, "UTC", "Z")
    time = pc.binary_join_element_wise("T", hour, minute, second, fraction, zone, "")
    return pc.binary_join_element_wise(days, time.fill_null(""), "")


def _cast(texts: pa.Array, kind: pa.DataType) -> pa.Array | None:
    with contextlib.suppress(pa.ArrowInvalid):
        texts.drop_null()[:1].cast(kind)  # a cast that fails is slow, so try one value first
        return texts.cast(kind)
    return None


def _stray_error(name: str, strays: list[str]) -> ColumnError:
    return ColumnError(
        f"Column {name!r} holds values which look like dates, but {listing(strays, 3)} cannot be "
        "read as such. Pass date_format=, such as '%d/%m/%Y' or '%d/%m/%y %H:%M'. If those "
        "values are missing, pass them as missing=."
    )


class DateSpelling(NamedTuple):
    """How a column's dates are written, and the type that holds them."""

    kind: pa.DataType
    date_format: str | None = None
    order: str | None = None  # of day and month, where the values showed it

    def parse(self, name: str, texts: pa.Array) -> pa.Array:
        """Read text as dates or timestamps, or refuse it."""
        texts = _filled(texts)
        if not self.date_format and (dates := _cast(texts, self.kind)) is not None:
            return dates
        distinct = texts.dictionary_encode()
        spelt = _as_iso(distinct.dictionary, self.date_format, self.order)
        if spelt.null_count:
            raise _stray_error(name, distinct.dictionary.filter(spelt.is_null())[:9].to_pylist())
        if (dates := _cast(spelt, self.kind)) is None:
            raise ColumnError(
                f"The values of column {name!r} do not all fit the type {self.kind}. Write all of "
                "them with a time or with an offset from UTC, or none."
            )
        return dates.take(distinct.indices)


class DateSurvey:
    """Finds a column's spelling, a chunk at a time."""

    def __init__(self, name: str, date_format: str | None) -> None:
        self._name, self._format = name, date_format
        self.is_text: bool | None = None  # unknown until a value is seen
        self._n_values = self._n_date_like = 0
        self._kinds: set[pa.DataType] = set()
        # For each order of day and month, some values that it cannot read.
        orders = [None] if date_format else [None, _DAY_FIRST, _MONTH_FIRST]
        self._strays: dict[str | None, list[str]] = {order: [] for order in orders}

    def _date_like(self, values: pa.Array) -> pa.Array:
        by_shape = pc.match_substring_regex(values, _DATE_LIKE)
        if not self._format or not by_shape.false_count:
            return by_shape
        return pc.or_(by_shape, _as_iso(values, self._format, None).is_valid())

    def add(self, texts: pa.Array) -> None:
        """Take in more of the column."""
        texts = texts.drop_null()
        if self.is_text is None and len(texts):
            step = max(len(texts) // _N_SAMPLED, 1)
            sample = _filled(texts.take(list(range(0, len(texts), step)))).drop_null()
            if len(sample):
                self.is_text = not self._date_like(sample).true_count
        if self.is_text or not len(values := _filled(pc.unique(texts)).drop_null()):
            return
        self._n_values += len(values)
        for kind in () if self._format else _ISO_TYPES:
            if _cast(values, kind) is not None:
                self._n_date_like += len(values)
                self._kinds.add(kind)
                return
        self._n_date_like += self._date_like(values).true_count
        for order, strays in self._strays.items():
            if not strays:
                spelt = _as_iso(values, self._format, order)
                strays += values.filter(spelt.is_null())[:9].to_pylist()
                self._note_kind(spelt)

    def _note_kind(self, spelt: pa.Array) -> None:
        def any_has(pattern: str) -> bool:
            return bool(pc.match_substring_regex(spelt, pattern).true_count)

        unit, zone = "ns" if any_has(r"\.\d{7}") else "us", "UTC" if any_has("T.*[Z+-]") else None
        self._kinds.add(pa.timestamp(unit, zone) if any_has("T") else pa.date32())

    def finish(self) -> DateSpelling | None:
        """Give the spelling, or None for ordinary text. Refuse dates that are in doubt."""
        if 2 * self._n_date_like <= self._n_values:
            return None
        orders = [order for order, strays in self._strays.items() if not strays]
        if not orders:
            raise _stray_error(self._name, min(self._strays.values(), key=len))
        if orders == [_DAY_FIRST, _MONTH_FIRST]:
            raise ColumnError(
                f"The dates in column {self._name!r} could have the day or the month first. Pass "
                "date_format=, such as '%d/%m/%Y'."
            )
        times = self._kinds - {pa.date32()}
        unit = "ns" if any(kind.unit == "ns" for kind in times) else "us"
        zone = "UTC" if any(kind.tz for kind in times) else None
        kind = pa.timestamp(unit, zone) if times else pa.date32()
        return DateSpelling(kind, self._format, orders[0])


def find_spelling(
    name: str, texts: Iterable[pa.Array], date_format: str | None
) -> DateSpelling | None:
    """Tell how a text column's dates are written, or give None if it holds no dates."""
    survey = DateSurvey(name, date_format)
    for chunk in texts:
        survey.add(chunk)
        if survey.is_text:
            break
    return survey.finish()
