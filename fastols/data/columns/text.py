"""Numbers that are stored as text."""

import functools
import numbers
import re
import unicodedata
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.names import backticked
from fastols.data.columns.rows import decoded, plain_type
from fastols.errors import ArgumentError, ColumnError, listing

_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity|nan))$"
_NUMBER_IN_ANY_STYLE = r"^\s*[+-]?[\d.,]*\d[\d.,]*([eE][+-]?\d+)?\s*$"
_AMOUNT = r"^[(+\x{2212}-]?\p{Sc}?\pZ?-?\d[\d.,'\pZ]*(\p{Sc}|%|\pZ\S{1,5}|[.,]\d+\pL{1,5})?\)?$"
_DAY_AND_MONTH = (
    r"(\d\d?(?i:st|nd|rd|th)?{0}(\d\d?|\pL{{3,9}})|\pL{{3,9}}{0}\d\d?(?i:st|nd|rd|th)?)"
)
_YEAR = r"(19|20)\d\d"
_DATE = r"^({1}{0}{2}|{2}{0}{1})([ T,].*)?$".format(
    "[-/., ]+", _DAY_AND_MONTH.format("[-/., ]+"), _YEAR
)
_MISSORTED = (
    r"(?i)\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)",
    r"^\D*\d\d?\D+(19|20)\d\d$",  # the year comes last, as in 03/2024 and Q1 2024
    r"(?i)\d ?[ap]m$",
    r"^-\d",
)
_MOST_SKELETONS = 4  # of numbered labels such as t9 and t10; identifiers have many more
_USUAL_MARKS = {"", "?", "-", ".", "na", "n/a", "nan", "null", "none"}


@functools.lru_cache(maxsize=64)
def is_text(kind: pa.DataType) -> bool:
    """Tell whether a type holds text."""
    return plain_type(kind) in (pa.string(), pa.large_string())


class TextOptions(NamedTuple):
    """How to read text: the marks that mean a missing value, and the decimal mark."""

    missing: tuple[str, ...] = ()
    decimal: str = "."
    were_given: bool = False
    has_marks: bool = False  # `missing` was given, if only as an empty list
    date_format: str | None = None

    @property
    def numeric_marks(self) -> list[Decimal]:
        """The marks that are numbers, such as -999, which are missing in numeric columns too."""
        plain = (mark.replace(self.decimal, ".") for mark in self.missing)
        return [
            Decimal(mark) for mark in plain if re.match(_NUMBER, mark) and mark.lower() != "nan"
        ]

    def without_marks(self, array: pa.Array) -> pa.Array:
        """Turn the marks of a missing value into nulls."""
        if not self.missing or not is_text(array.type):
            return array
        array = decoded(array)
        marks = pa.array(self.missing, array.type)
        return pc.if_else(pc.is_in(pc.utf8_trim_whitespace(array), marks), None, array)

    def numbers(self, name: str, array: pa.Array) -> pa.Array:
        """Read text as float64, or refuse it."""
        array = self.without_marks(decoded(array))
        plain = pc.utf8_trim_whitespace(array)
        if self.decimal == ",":  # a point would be a thousands mark, or a mistake
            plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
        strays = pc.unique(array.filter(pc.invert(pc.match_substring_regex(plain, _NUMBER))))
        if len(strays):
            raise numbers_as_text(name, strays[:100].to_pylist(), self)
        return plain.cast(pa.float64())


def text_options(missing: Any, decimal: Any, date_format: str | None = None) -> TextOptions:
    """Check the `missing` and `decimal` arguments."""
    if missing is decimal is None:
        return TextOptions(date_format=date_format)
    marks = (
        missing if isinstance(missing, list | tuple | set) else [missing] * (missing is not None)
    )
    if not all(isinstance(mark, str | numbers.Real) for mark in marks):
        raise ArgumentError(
            f"missing takes text or numbers, such as missing=['?', -999], not {missing!r}."
        )
    if decimal not in (None, ".", ","):
        raise ArgumentError(f"decimal must be '.' or ',', not {decimal!r}.")
    decimal = decimal or "."
    spelt = (
        mark.strip() if isinstance(mark, str) else str(mark).replace(".", decimal) for mark in marks
    )
    return TextOptions(tuple(spelt), decimal, True, missing is not None, date_format)


def _is_numeral(values: list[str]) -> list[bool]:
    return pc.match_substring_regex(pa.array(values, pa.string()), _NUMBER_IN_ANY_STYLE).to_pylist()


def looks_numeric(values: list[str]) -> bool:
    """Tell whether most of a column's distinct values are numbers, marks aside."""
    real = [value for value in values if value.strip().casefold() not in _USUAL_MARKS]
    return 2 * sum(_is_numeral(real)) > len(real)


def _mostly(values: list[str] | pa.Array, pattern: str) -> bool:
    texts = pa.array(values, pa.string()) if isinstance(values, list) else values
    return 2 * pc.match_substring_regex(texts, pattern).true_count > len(values)


def check_sortable(name: str, values: pa.Array, is_from_csv: bool) -> None:
    """Refuse distinct texts as an order, where their spelling would not sort as their meaning."""
    shapes = pc.unique(pc.replace_substring_regex(values, r"\d", "0"))
    n_skeletons = len(pc.unique(pc.replace_substring_regex(shapes, "0+", "0")))
    is_uneven = n_skeletons < len(shapes) and n_skeletons <= _MOST_SKELETONS
    if is_from_csv or is_uneven or any(_mostly(values, pattern) for pattern in _MISSORTED):
        raise ColumnError(
            f"Column {name!r} was read as text, such as {listing(values[:3].to_pylist())}, which "
            "would sort by its spelling. For dates pass date_format=, and for numbers missing= or "
            "decimal=. Otherwise make it an ordered category."
        )


def check_not_dates(name: str, values: list[str]) -> None:
    """Refuse a column that would be a factor with a level for each date."""
    # Arrow takes 10 ms to compile the whole pattern, so first look for years.
    if _mostly(values, _YEAR) and _mostly(values, _DATE):
        examples = listing(list(dict.fromkeys([*values[:2], values[-1]])))
        raise ColumnError(
            f"Column {name!r} holds {examples}, which look like dates. Convert them, or pass "
            "date_format=, such as '%b %d, %Y', and mend any that are not. To keep each as a "
            f"level, write C({_quoted(name)})."
        )


def check_levels_from_text(name: str, values: list[str], options: TextOptions) -> None:
    """Refuse a CSV column that would be a factor only by an accident of spelling."""
    folded = [unicodedata.normalize("NFKC", value).casefold() for value in values]
    spellings = dict(zip(folded, values, strict=True))
    twins = [
        side
        for value, plain in zip(values, folded, strict=True)
        if (other := spellings[plain]) != value
        for side in (value, other)
    ]
    if _mostly(values, r"\d") and _mostly(values, _AMOUNT):
        cause = f"{listing(values, 3)}, which look like numbers. Remove their units and spaces"
    elif twins:
        cause = f"{listing(twins[:2])}, which differ only in case or in encoding. Spell them alike"
    elif "NA" in values and not options.has_marks:
        cause = (
            "'NA', which may be a missing value or a name. Pass missing='NA' if it is missing, or "
            "else missing=[]"
        )
    else:
        return
    raise ColumnError(
        f"Column {name!r} holds {cause}. To keep each as a level, write C({_quoted(name)})."
    )


def _quoted(name: str) -> str:
    return name if name.isidentifier() else backticked(name)


def are_labels(values: list[str]) -> bool:
    """Tell whether values are all whole numbers, as the labels of a declared category may be."""
    return all(value.isdecimal() for value in values)


def numbers_as_text(name: str, values: list[str], options: TextOptions) -> ColumnError:
    """Explain that a text column cannot be read as numbers as it stands."""
    is_numeral = _is_numeral(values)
    strays = [value for value, flag in zip(values, is_numeral, strict=True) if not flag]
    numerals = [value for value, flag in zip(values, is_numeral, strict=True) if flag]
    other_mark = "," if options.decimal == "." else "."
    marked = [value for value in numerals if other_mark in value]
    mends = []
    if not numerals and not options.were_given:
        mends.append(f"It holds {listing(values, 3)}.")
    elif strays:
        marks = [*options.missing, *strays[:5]]
        mends.append(
            f"It holds {listing(strays, 5)}; if such values are missing, pass missing={marks}."
        )
    if marked:
        mends.append(
            f"It holds {listing(marked, 3)}; if {other_mark!r} is the decimal mark, pass "
            f"decimal={other_mark!r}, and if it marks thousands, remove it."
        )
    if not mends:
        mends.append(f"It holds {listing(values, 3)}; to read them as numbers, pass decimal='.'.")
    return ColumnError(
        f"Column {name!r} is text, not numbers. {' '.join(mends)} For a factor, write "
        f"C({_quoted(name)})."
    )
