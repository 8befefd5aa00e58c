"""Comparing, coding and ordering key columns of any Arrow type.

Keys are equal by value: encodings do not count, -0.0 is 0.0, and NaN is NaN. They sort
ascending, with NaN after the numbers and null last.
"""

import bisect
import contextlib
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.rows import common_type, decoded
from fastols.data.columns.values import conformed
from fastols.engine import workers
from fastols.engine.buffers import bounds_of, empty
from fastols.engine.sorting import inverse, runs_of, tally
from fastols.engine.text_keys import is_long_text, text_changes, text_codes, text_order
from fastols.errors import ColumnError
from fastols_kernels.layout import Flags, Ints
from fastols_kernels.linear.regroup import Codes

_SAMPLE_ROWS = 64
_MANY_ROWS = 2**14  # below this, NumPy is done before a kernel is loaded


def sortable(value: Any) -> tuple[Any, ...]:
    """Give what orders a Python value among the keys of its column."""
    if value is None:
        return (2,)
    if isinstance(value, float) and math.isnan(value):
        return (1,)
    if isinstance(value, dict):
        value = list(value.values())
    return (0, tuple(map(sortable, value)) if isinstance(value, list | tuple) else value)


def _integers(array: pa.Array) -> Any:
    """View the integers behind an array, if it has no nulls and they order it."""
    kind, types = array.type, pa.types
    if array.null_count or not len(array):
        return None
    if types.is_integer(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
        dtype = np.dtype(f"{'u' if types.is_unsigned_integer(kind) else 'i'}{kind.byte_width}")
        return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    return None


def _comparable(array: pa.Array) -> list[pa.Array]:
    """Give arrays that Arrow can hash and sort, and that together order the keys."""
    array = decoded(array)
    kind, types = array.type, pa.types
    if types.is_floating(kind):
        numbers = pc.add(array.cast(pa.float64()), 0.0)
        return [pc.if_else(pc.is_nan(numbers), math.nan, numbers)]
    if types.is_decimal(kind) and kind.bit_width < 128:
        return [array.cast(pa.decimal128(kind.precision, kind.scale))]
    if types.is_null(kind):
        return [array.cast(pa.int8())]
    if types.is_struct(kind):
        return [
            array.is_null(),
            *(part for field in array.flatten() for part in _comparable(field)),
        ]
    if types.is_nested(kind) or types.is_interval(kind):  # Arrow cannot compare these
        values = [sortable(value) for value in array.to_pylist()]
        places = {value: place for place, value in enumerate(sorted(set(values)))}
        return [pa.array([places[value] for value in values], pa.int64())]
    return [array]


def _distinguishing(keys: Sequence[pa.Array]) -> list[pa.Array]:
    """Give arrays that differ wherever the keys do, and perhaps elsewhere too."""
    return [
        part
        for key in keys
        for part in ([key.indices] if pa.types.is_dictionary(key.type) else _comparable(key))
    ]


def _neighbours(array: pa.Array, comparison: str) -> Flags:
    """Compare each item with the next. A comparison with null is false."""
    values = _integers(array)
    if values is not None:
        return getattr(np, comparison)(values[:-1], values[1:])
    result = pc.call_function(comparison, [array[:-1], array[1:]])
    return np.asarray(result.fill_null(False) if result.null_count else result)


def _changes(array: pa.Array) -> Flags:
    if is_long_text(array):
        return text_changes(array)
    changed = _neighbours(array, "not_equal")
    if array.null_count:
        is_null = np.asarray(array.is_null())
        changed |= is_null[:-1] != is_null[1:]
    return changed


def _run_starts(changed: Flags) -> Ints:
    return np.concatenate([[0], np.flatnonzero(changed) + 1])


def take(keys: Sequence[pa.Array], rows: Any) -> list[pa.Array]:
    """Give some rows of the keys, decoded."""
    rows = pa.array(rows)
    return [
        decoded(key.take(rows)) if pa.types.is_dictionary(key.type) else decoded(key).take(rows)
        for key in keys
    ]


def _key_changes(keys: Sequence[pa.Array]) -> Flags:
    parts = _distinguishing(keys)
    changed = _changes(parts[0])
    for part in parts[1:]:
        changed |= _changes(part)
    return changed


def count_runs(keys: Sequence[pa.Array]) -> int:
    """Count the runs of equal keys."""
    return 1 + int(np.count_nonzero(_key_changes(keys)))


def find_runs(keys: Sequence[pa.Array]) -> tuple[Ints, list[pa.Array]]:
    """Give the first row and the key of each run of equal keys. Neighbours may share a key."""
    keys = [key if pa.types.is_dictionary(key.type) else decoded(key) for key in keys]
    starts = _run_starts(_key_changes(keys))
    return starts, take(keys, starts)


def list_runs(keys: Sequence[pa.Array]) -> tuple[Ints, list[pa.Array], bool]:
    """Give the runs' bounds and keys, and tell if those are certainly distinct and in order."""
    if len(keys) == 1 and len(keys[0]) >= _MANY_ROWS and (values := _integers(keys[0])) is not None:
        bounds, heads, rises = runs_of(values)
        buffers = [None, pa.py_buffer(heads)]
        return bounds, [pa.Array.from_buffers(keys[0].type, len(heads), buffers, 0)], rises
    starts, heads = find_runs(keys)
    return np.append(starts, len(keys[0])), heads, is_rising(heads)


def _rises(parts: Sequence[pa.Array]) -> Flags | None:
    """If the keys are in order, tell where they change."""
    if len(parts[0]) >= _MANY_ROWS and _rises([p[:_SAMPLE_ROWS] for p in parts]) is None:
        return None
    rising = None
    for part in parts:
        less = _neighbours(part, "less")
        undecided = _changes(part) & ~less
        if (undecided if rising is None else undecided & ~rising).any():
            return None
        rising = less if rising is None else rising | less
    return rising


def is_sorted(keys: Sequence[pa.Array]) -> bool:
    """Tell whether the keys are certainly in order."""
    return _rises([part for key in keys for part in _comparable(key)]) is not None


def run_bounds(keys: Sequence[pa.Array], n_rows: int) -> Ints | None:
    """Give the bounds of the groups, if each group's rows are plainly together."""
    if not keys:
        return np.array([0, n_rows])
    starts, heads = find_runs(keys)
    if 4 * len(starts) > n_rows and not is_sorted(heads):  # sorting costs less than making sure
        return None
    return np.append(starts, n_rows) if len(rank(heads)[1][0]) == len(starts) else None


def rises_within(keys: Sequence[pa.Array], bounds: Ints) -> bool:
    """Tell whether a key with no nulls certainly falls only where a group begins."""
    parts = [part for key in keys for part in _comparable(key)]
    if len(parts) != 1:
        return not parts
    falls = np.flatnonzero(_neighbours(parts[0], "greater")) + 1
    return len(falls) <= len(bounds) and bool(np.isin(falls, bounds).all())


def _column_codes(array: pa.Array) -> tuple[Codes, int]:
    values = _integers(array)
    if values is not None:
        lowest = values.min()
        spread = int(values.max()) - int(lowest) + 1
        if spread <= len(values) + 1024:  # the values can index a table, so need no hashing
            codes = empty(len(values), dtype=np.int32)
            np.subtract(
                values,
                lowest,
                out=codes,
                dtype=np.int32 if values.itemsize < 4 else None,
                casting="unsafe",
            )
            return codes, spread
    if is_long_text(array):
        return text_codes(array)
    encoded = pc.dictionary_encode(array, null_encoding="encode")
    return encoded.indices.to_numpy(zero_copy_only=False, writable=True), len(encoded.dictionary)


def _codes(parts: Sequence[pa.Array]) -> tuple[Codes, int]:
    codes, n_codes = _column_codes(parts[0])
    for part in parts[1:]:
        more, n_more = _column_codes(part)
        codes, n_codes = _column_codes(pa.array(codes * np.int64(n_more) + more))
    return codes, n_codes


def quick_codes(keys: Sequence[pa.Array]) -> tuple[Codes, int]:
    """Code the rows in no order. Some codes may go unused, and two may share a key."""
    return _codes(_distinguishing(keys))


def exact_codes(keys: Sequence[pa.Array]) -> tuple[Codes, int]:
    """Code the rows in no order, with one code for each key. Some codes may go unused."""
    return _codes([part for key in keys for part in _comparable(key)])


def _order(distinct: Sequence[pa.Array]) -> Ints:
    """Give the rows of some distinct, comparable keys in order."""
    if len(distinct) == 1 and is_long_text(distinct[0]):
        return text_order(distinct[0])
    if len(distinct) == 1 and (values := _integers(distinct[0])) is not None:
        return np.argsort(values)
    table = pa.table(distinct, names=[str(index) for index in range(len(distinct))])
    return pc.sort_indices(table, [(name, "ascending") for name in table.column_names]).to_numpy()


def sorted_rows(keys: Sequence[pa.Array]) -> Ints:
    """Give the rows of distinct keys in order."""
    parts = [part for key in keys for part in _comparable(key)]
    return _order(parts) if _rises(parts) is None else np.arange(len(parts[0]))


def rank(keys: Sequence[pa.Array]) -> tuple[Ints, list[pa.Array]]:
    """Give each row's place among the distinct keys, and those keys in order."""
    parts = [part for key in keys for part in _comparable(key)]
    n_rows = len(parts[0])
    if n_rows < 2:
        return np.zeros(n_rows, np.int64), [decoded(key) for key in keys]
    rising = _rises(parts)
    if rising is not None:
        starts = _run_starts(rising)
        places = np.zeros(n_rows, np.int64)
        np.cumsum(rising, out=places[1:])
        return places, take(keys, starts)
    codes, n_codes = _codes(parts)
    present, _, examples = tally(codes, n_codes)
    distinct = take(parts, examples)
    if _rises(distinct) is None:
        order = _order(distinct)
        present, examples = present[order], examples[order]
    place_of_code = np.empty(n_codes, np.int64)
    place_of_code[present] = np.arange(len(present))
    return place_of_code[codes], take(keys, examples)


def concatenate(pieces: Sequence[Sequence[pa.Array]]) -> list[pa.Array]:
    """Join pieces of decoded keys."""
    return [
        pa.concat_arrays(list(column)) if len(column) > 1 else column[0]
        for column in zip(*pieces, strict=True)
    ]


def rank_together(pieces: Sequence[Sequence[pa.Array]]) -> tuple[list[Ints], list[pa.Array]]:
    """Give the places of each piece's keys among all the distinct keys, and those in order."""
    places, keys = rank(concatenate(pieces))
    return np.split(places, np.cumsum([len(piece[0]) for piece in pieces[:-1]], dtype=int)), keys


def is_rising(keys: Sequence[pa.Array]) -> bool:
    """Tell whether the keys are certainly distinct and in order."""
    rising = _rises([part for key in keys for part in _comparable(key)])
    return rising is not None and bool(rising.all())


def _chained(pieces: Sequence[Sequence[pa.Array]]) -> tuple[Ints, list[pa.Array]] | None:
    """Rank pieces that follow one another, where only their ends can share a key."""
    lengths = np.array([len(piece[0]) for piece in pieces])
    stops, joined = np.cumsum(lengths), concatenate(pieces)
    ends = take(joined, np.column_stack([stops - lengths, stops - 1]).ravel())
    rising = _rises([part for key in ends for part in _comparable(key)])
    if rising is None:
        return None
    places, repeats = np.arange(stops[-1]), stops[:-1][~rising[1::2]].tolist()
    if not repeats:
        return places, joined
    spans = list(pairwise([0, *repeats, len(places)]))
    for n_repeats, (start, stop) in enumerate(spans):
        places[start:stop] -= n_repeats
    kept = [[key[start + (start > 0) : stop] for key in joined] for start, stop in spans]
    return places, concatenate(kept)


def _united(
    known: Sequence[pa.Array], others: Sequence[pa.Array]
) -> tuple[Ints, Ints, list[pa.Array]]:
    """Add keys to distinct ones that lack them. Give the places of both, and all keys in order."""
    places, new = rank(others)
    keys = concatenate([known, new])
    order = _order([part for key in keys for part in _comparable(key)])
    of_known, of_new = np.split(inverse(order), [len(known[0])])
    return of_known, of_new[places], take(keys, order)


def rank_each(
    pieces: Sequence[Sequence[pa.Array]], threads: int = 1
) -> tuple[list[Ints], list[pa.Array]]:
    """Do as `rank_together` does, for pieces whose own keys are decoded, distinct and in order."""
    lengths = [len(piece[0]) for piece in pieces]
    if sum(lengths) == max(lengths):
        return list(map(np.arange, lengths)), list(pieces[lengths.index(max(lengths))])
    if sum(lengths) < _MANY_ROWS or len(pieces) > 4 * threads:
        return rank_together(pieces)
    # Shuffled rows give every piece much the same keys, so the longest piece has most of them.
    longest = list(pieces[lengths.index(max(lengths))])

    def find_in_longest(piece: Sequence[pa.Array]) -> tuple[Ints, Ints, list[pa.Array]]:
        rows = locate(piece, longest)
        missing = np.flatnonzero(rows < 0)
        return rows, missing, take(piece, missing) if len(missing) else []

    rows, missing, others = zip(*workers.run(find_in_longest, pieces, threads), strict=True)
    if not any(others):
        return list(rows), longest
    of_longest, of_others, keys = _united(longest, concatenate(list(filter(None, others))))
    bounds = bounds_of(list(map(len, missing)))

    def renumber(index: int) -> Ints:
        places = of_longest[rows[index]]
        places[missing[index]] = of_others[bounds[index] : bounds[index + 1]]
        return places

    return workers.run(renumber, range(len(pieces)), threads), keys


def rank_pieces(
    pieces: Sequence[Sequence[pa.Array]], threads: int = 1
) -> tuple[Ints, list[pa.Array]]:
    """Do as `rank_each` does, and join the places."""
    filled = [piece for piece in pieces if len(piece[0])] or pieces[:1]
    if len(filled) > 1 and (chained := _chained(filled)):
        return chained
    places, keys = rank_each(filled, threads)
    return np.concatenate(places) if len(places) > 1 else places[0], keys


def _place(scalar: pa.Scalar) -> tuple[Any, ...]:
    # Python's own dates and times would lose nanoseconds.
    is_time = pa.types.is_temporal(scalar.type) and not pa.types.is_interval(scalar.type)
    return sortable(scalar.value if is_time else scalar.as_py())


def first_at_or_after(known: Sequence[pa.Array], key: Sequence[pa.Scalar]) -> tuple[int, bool]:
    """Search sorted keys, and tell whether the one that was found is equal."""

    def place_of(row: int) -> list[tuple[Any, ...]]:
        return [_place(column[row]) for column in known]

    wanted, n_known = list(map(_place, key)), len(known[0])
    row = bisect.bisect_left(range(n_known), wanted, key=place_of)
    return row, row < n_known and place_of(row) == wanted


def _positions(keys: Sequence[pa.Array], known: Sequence[pa.Array]) -> Ints:
    n_known = len(known[0])
    codes, n_codes = exact_codes(concatenate([known, keys]))
    rows = np.full(n_codes, -1)
    rows[codes[:n_known]] = np.arange(n_known)
    return rows[codes[n_known:]]


def positions(values: pa.Array, known: pa.Array) -> Ints:
    """Give each value's row among the distinct `known` values of its type, or -1."""
    if values.type not in (pa.string(), pa.large_string()):
        return _positions([values], [known])
    return np.asarray(pc.index_in(values, known).fill_null(-1)).astype(np.int64)


def locate(keys: Sequence[pa.Array], known: Sequence[pa.Array]) -> Ints:
    """Give each key's row among the `known` keys, or -1. Both are distinct and in order."""
    if not len(keys[0]):
        return np.arange(0)
    first, stop = 0, len(known[0])
    if 2 * len(keys[0]) < stop:  # looking only at their own range keeps a pass over chunks linear
        first, _ = first_at_or_after(known, [key[0] for key in keys])
        stop = sum(first_at_or_after(known, [key[-1] for key in keys]))
    near = [column[first:stop] for column in known]
    if all(key.equals(other) for key, other in zip(keys, near, strict=True)):
        return np.arange(first, stop)
    rows = _positions(keys, near)
    return np.where(rows < 0, -1, rows + first) if first else rows


def find(names: Sequence[str], keys: Sequence[pa.Array], known: Sequence[pa.Array]) -> Ints:
    """Do as `locate` does, for keys that may be in other types than the known ones."""
    if all(key.type == other.type for key, other in zip(keys, known, strict=True)):
        return locate(keys, known)
    pairs = [
        conformed(f"Key column {name!r}", key, other)
        for name, key, other in zip(names, keys, known, strict=True)
    ]
    places, distinct = rank([key for key, _ in pairs])
    is_foreign = np.any([marks for _, marks in pairs], axis=0)
    return np.where(is_foreign, -1, locate(distinct, known)[places])


def rank_by_runs(keys: Sequence[pa.Array]) -> tuple[Ints, list[pa.Array]]:
    """Do as `rank` does, and more quickly where equal keys lie together."""
    if not len(keys[0]):
        return rank(keys)
    starts, heads = find_runs(keys)
    places, distinct = rank(heads)
    return np.repeat(places, np.diff(starts, append=len(keys[0]))), distinct


def alike(name: str, arrays: Sequence[pa.Array]) -> list[pa.Array]:
    """Give decoded arrays in one type that holds them all."""
    kinds = dict.fromkeys(array.type for array in arrays)
    if len(kinds) == 1:
        return list(arrays)
    # The earliest type that holds every value is kept, so a model's keys stay as they were.
    for known in arrays:
        with contextlib.suppress(ColumnError):
            pairs = [conformed(name, array, known) for array in arrays]
            is_narrower = pa.types.is_floating(known.type) and any(
                len(pc.unique(new)) < len(pc.unique(old))
                for (new, _), old in zip(pairs, arrays, strict=True)
            )
            if not is_narrower and not any(is_foreign.any() for _, is_foreign in pairs):
                return [array for array, _ in pairs]
    with contextlib.suppress(pa.ArrowException):
        if (kind := common_type(kinds)) is not None:
            return [array.cast(kind) for array in arrays]
    raise ColumnError(f"{name} has the types {' and '.join(map(str, kinds))}. Convert it to one.")


def encoded_as(array: pa.Array, kind: pa.DataType, declared: pa.Array | None = None) -> pa.Array:
    """Give decoded keys in their input type. A dictionary starts with its `declared` values."""
    if array.type == kind:
        return array
    array = decoded(array)
    if pa.types.is_dictionary(kind):
        values = pa.concat_arrays([array[:0] if declared is None else declared, array]).drop_null()
        _, first_mentions = np.unique(rank([values])[0], return_index=True)
        values = values.take(np.sort(first_mentions))
        fits = len(values) <= np.iinfo(kind.index_type.to_pandas_dtype()).max
        found = positions(array, values)
        indices = pa.array(found, mask=found < 0).cast(kind.index_type if fits else pa.int32())
        return pa.DictionaryArray.from_arrays(
            indices, encoded_as(values, kind.value_type), ordered=kind.ordered
        )
    if pa.types.is_run_end_encoded(kind):
        ends = pa.array(np.arange(1, len(array) + 1), kind.run_end_type)
        return pa.RunEndEncodedArray.from_arrays(ends, encoded_as(array, kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(encoded_as(array, kind.storage_type))
    return array.cast(kind)
