"""A factor's levels: finding them, ordering them, and coding rows by them."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.kinds import Kind, declares_order
from fastols.data.columns.rows import decoded
from fastols.data.columns.text import is_text
from fastols.data.columns.values import conformed, from_python, period_ordinals, spellings
from fastols.data.grouping import keys
from fastols.errors import ColumnError, FormulaError, listing, suggestion
from fastols.spec.formula.syntax import Coding

MOST_LEVELS = 5_000


class Seen(NamedTuple):
    """The distinct values in some rows."""

    values: pa.Array
    declared: pa.Array | None  # the dictionary, if the rows agree on one
    is_ordered: bool = False
    is_dictionary: bool = False


def _distinct(array: pa.Array) -> pa.Array:
    if pa.types.is_floating(array.type):
        array = array.filter(pc.invert(pc.is_nan(array)))
    if not pa.types.is_primitive(array.type) and not pa.types.is_nested(array.type):
        array = (
            array
            if pa.types.is_decimal(array.type) or pa.types.is_null(array.type)
            else pc.unique(array)
        )
    return keys.rank([array.drop_null()])[1][0]


def see(array: pa.Array) -> Seen:
    """Note the distinct values of one chunk."""
    if not pa.types.is_dictionary(array.type):
        return Seen(_distinct(decoded(array)), None)
    dictionary = decoded(array.dictionary)
    return Seen(
        _distinct(dictionary.take(pc.unique(array.indices))),
        dictionary if declares_order(array.type) else None,
        array.type.ordered,
        True,
    )


def merge_seen(parts: Sequence[Seen]) -> Seen:
    """Join chunks. Dictionaries that differ declare no order, unless they are marked as ordered."""
    if len(parts) == 1:
        return parts[0]
    values = _distinct(pa.concat_arrays(keys.alike("A factor", [part.values for part in parts])))
    listed = (part.declared for part in parts if part.declared is not None)
    dictionaries = [conformed("A factor", dictionary, values)[0] for dictionary in listed]
    declared, is_ordered = None, parts[0].is_ordered
    if len(dictionaries) == len(parts):
        if all(other.equals(dictionaries[0]) for other in dictionaries[1:]):
            declared = dictionaries[0]
        elif is_ordered:
            declared = pa.concat_arrays(dictionaries)
            declared = declared.take(np.sort(np.unique(keys.rank([declared])[0], True)[1]))
    return Seen(values, declared, is_ordered, parts[0].is_dictionary)


class Levels(NamedTuple):
    """A factor's levels, and how they become columns."""

    values: pa.Array  # sorted
    names: list[str]  # of the values
    places: Any  # each value's place in the order of the levels
    omitted: int  # the place of the level that has no column when the intercept is spanned
    is_sum: bool
    is_closed: bool  # the formula lists the levels
    declared: pa.Array | None = None
    is_ordered: bool = False

    @property
    def seen(self) -> Seen:
        """What the rows showed, to merge with what others do."""
        return Seen(self.values, self.declared, self.is_ordered)

    def labels(self, is_reduced: bool) -> list[str]:
        """Give what follows the factor's name in each of its columns' names."""
        prefix = ("S." if self.is_sum else "T.") if is_reduced else ""
        return [
            f"[{prefix}{self.names[value]}]"
            for place, value in enumerate(np.argsort(self.places).tolist())
            if not is_reduced or place != self.omitted
        ]

    def find(self, name: str, array: pa.Array) -> Any:
        """Give each value's row among `values`, or -1. A level is found by value, in any type."""
        if self.is_closed and array.type != self.values.type and not is_text(array.type):
            # Listed levels are constants, so they take the column's type.
            listed, is_foreign = conformed(name, self.values, decoded(array))
            rows = np.flatnonzero(~is_foreign)
            return np.append(rows, -1)[keys.positions(decoded(array), listed.take(rows))]
        values, is_foreign = conformed(name, array, self.values)
        return np.where(is_foreign, -1, keys.positions(values, self.values))

    def codes(self, name: str, array: pa.Array, must_know: bool) -> Any:
        """Give each row's place among the levels, or -1 for a null or an unknown value."""
        is_encoded = pa.types.is_dictionary(array.type)
        found = self.find(name, array.dictionary if is_encoded else array)
        codes = np.append(self.places, -1).astype(np.int16)[found]
        if is_encoded:
            codes = np.append(codes, np.int16(-1))[
                np.asarray(array.indices.cast(pa.int32()).fill_null(-1))
            ]
        if must_know and self.is_closed:
            strays = _distinct(decoded(array).filter(codes < 0)).to_pylist()
            if strays:
                raise ColumnError(
                    f"{name} has {listing(strays, 5)}, which its levels do not list. Add them, or "
                    "filter those rows."
                )
        return codes

    def columns(self, codes: Any, is_reduced: bool) -> Any:
        """Give a row of int8 for each of the factor's columns."""
        places = np.arange(len(self.places), dtype=np.int16)
        if is_reduced and len(places):
            places = np.delete(places, self.omitted)
        indicators = (codes == places[:, None]).view(np.int8)
        if is_reduced and self.is_sum:
            indicators -= (codes == self.omitted).view(np.int8)
        return indicators


def _baseline(name: str, baseline: Any, values: pa.Array, names: list[str], kind: Kind) -> int:
    """Find a level by its value, or else by its name."""
    with contextlib.suppress(ValueError, TypeError, pa.ArrowException):
        wanted, (is_foreign,) = from_python([baseline], values, kind)
        if not is_foreign and (row := int(keys.positions(wanted, values)[0])) >= 0:
            return row
    if str(baseline) not in names:
        raise FormulaError(
            f"In {name}: there is no level {baseline!r}. {suggestion(str(baseline), names)}"
        )
    return names.index(str(baseline))


def choose_levels(name: str, coding: Coding, seen: Seen | None, kind: Kind) -> Levels:
    """Order a factor's levels: as listed, else as its dictionary declares, else sorted."""
    if seen is None:
        listed = pa.array(coding.levels)
        if kind.name == "period":
            listed = period_ordinals(listed.to_pylist(), str(kind.unit))
            if listed.null_count:
                raise FormulaError(f"In {name}: the levels must be {kind}.")
        seen = Seen(_distinct(listed), listed)
    values, places = seen.values, np.arange(len(seen.values))
    if len(values) > MOST_LEVELS:
        raise ColumnError(
            f"{name} has more than {MOST_LEVELS:,} levels, such as "
            f"{listing(values[:3].to_pylist())}, and each would be a column. "
            "Leave it out, group its levels, or fit a model for each with by=."
        )
    if seen.declared is not None:
        found = keys.positions(seen.declared, values)
        _, first_mentions = np.unique(found[found >= 0], return_index=True)
        places = np.argsort(np.argsort(first_mentions))
    omitted, names = len(values) - 1 if coding.is_sum else 0, spellings(values, kind)
    if coding.baseline is not None and len(values):
        omitted = places[_baseline(name, coding.baseline, values, names, kind)]
    return Levels(
        values,
        names,
        places,
        int(omitted),
        coding.is_sum,
        coding.levels is not None,
        seen.declared,
        seen.is_ordered,
    )
