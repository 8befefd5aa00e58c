"""A factor's levels: finding them, ordering them, and coding rows by them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.rows import decoded
from fastols.data.grouping import keys
from fastols.errors import ColumnError, FormulaError, listing, suggestion
from fastols.spec.formula.syntax import Coding

MOST_LEVELS = 5_000


class Seen(NamedTuple):
    """The distinct values in some rows."""

    values: pa.Array
    declared: pa.Array | None  # the dictionary, if the rows agree on one
    is_ordered: bool = False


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
        _distinct(dictionary.take(pc.unique(array.indices))), dictionary, array.type.ordered
    )


def merge_seen(parts: Sequence[Seen]) -> Seen:
    """Join chunks. Dictionaries that differ declare no order, unless they are marked as ordered."""
    if len(parts) == 1:
        return parts[0]
    values = _distinct(pa.concat_arrays(keys.alike("A factor", [part.values for part in parts])))
    dictionaries = [part.declared.cast(values.type) for part in parts if part.declared is not None]
    declared, is_ordered = None, parts[0].is_ordered
    if len(dictionaries) == len(parts):
        if all(other.equals(dictionaries[0]) for other in dictionaries[1:]):
            declared = dictionaries[0]
        elif is_ordered:
            declared = pc.unique(pa.concat_arrays(dictionaries))
    return Seen(values, declared, is_ordered)


def _spelt(level: Any) -> str:
    is_interval = isinstance(level, dict) and list(level) == ["left", "right"]  # from pandas.cut
    return f"{level['left']} to {level['right']}" if is_interval else str(level)


class Levels(NamedTuple):
    """A factor's levels, and how they become columns."""

    values: pa.Array  # sorted
    places: Any  # each value's place in the order of the levels
    omitted: int  # the place of the level that has no column when the intercept is spanned
    is_sum: bool
    is_closed: bool  # the formula lists the levels
    declared: pa.Array | None = None
    is_ordered: bool = False

    @property
    def seen(self) -> Seen:
        """What the rows showed, to merge with what others do."""
        declared = self.declared
        if declared is None and (np.diff(self.places) < 0).any():  # pickled by version 0.1
            declared = self.values.take(np.argsort(self.places))
        return Seen(self.values, declared, self.is_ordered)

    def labels(self, is_reduced: bool) -> list[str]:
        """Give what follows the factor's name in each of its columns' names."""
        prefix = ("S." if self.is_sum else "T.") if is_reduced else ""
        ordered = self.values.take(np.argsort(self.places)).to_pylist()
        return [
            f"[{prefix}{_spelt(value)}]"
            for place, value in enumerate(ordered)
            if not is_reduced or place != self.omitted
        ]

    def codes(self, name: str, array: pa.Array, must_know: bool) -> Any:
        """Give each row's place among the levels, or -1 for a null or an unknown value."""
        is_encoded = pa.types.is_dictionary(array.type)
        values, is_foreign = keys.conformed(
            name, array.dictionary if is_encoded else array, self.values.type
        )
        found = keys.positions(values, self.values)
        found[is_foreign] = -1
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


def choose_levels(name: str, coding: Coding, seen: Seen | None) -> Levels:
    """Order a factor's levels: as listed, else as its dictionary declares, else sorted."""
    listed = None if coding.levels is None else pa.array(coding.levels)
    if seen is None:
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
    omitted = len(values) - 1 if coding.is_sum else 0
    if coding.baseline is not None and len(values):
        known = values.to_pylist()
        texts = list(map(str, known))
        if coding.baseline not in known and str(coding.baseline) not in texts:
            raise FormulaError(
                f"In {name}: there is no level {coding.baseline!r}. "
                f"{suggestion(str(coding.baseline), texts)}"
            )
        omitted = places[
            known.index(coding.baseline)
            if coding.baseline in known
            else texts.index(str(coding.baseline))
        ]
    return Levels(
        values,
        places,
        int(omitted),
        coding.is_sum,
        listed is not None,
        seen.declared,
        seen.is_ordered,
    )
