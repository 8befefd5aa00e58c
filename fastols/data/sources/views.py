"""Sources that show another source's rows: those of one group, or all of them in some order."""

import copy
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Column, Rows, decoded, join_rows, one_array
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Grouping
from fastols.data.grouping.ordering import arrange, order_key
from fastols.data.sources.base import Source
from fastols_kernels.layout import Ints

_NO_GROUPS = Grouping()


def _taken(column: Column, rows: Ints) -> Column:
    if isinstance(column, np.ndarray):
        return column[rows]
    if isinstance(column, pa.Table):
        return column.take(rows)
    span = column[int(rows.min()) : int(rows.max()) + 1] if len(rows) else column[:0]
    array = one_array(span)
    array = array if pa.types.is_dictionary(array.type) else decoded(array)
    return pa.chunked_array([array.take(rows - (rows.min() if len(rows) else 0))])


def taken_rows(rows: Rows, places: Ints) -> Rows:
    """Copy some of the rows."""
    return Rows(
        {name: _taken(column, places) for name, column in rows.columns.items()}, 0, len(places)
    )


class View(Source):
    """Another source's columns."""

    def __init__(self, source: Source, grouping: Grouping = _NO_GROUPS) -> None:
        self._source, self._grouping = source, grouping
        self.names, self.files, self.why_read_once = (
            source.names,
            source.files,
            source.why_read_once,
        )
        self.n_stored_rows, self.is_in_memory = source.n_stored_rows, source.is_in_memory
        self.n_lone_files = source.n_lone_files
        self.needs_offset, self.filter = source.needs_offset, source.filter
        self.is_text, self.advice = source.is_text, source.advice

    @property
    def free_names(self) -> Sequence[str]:
        return self._source.free_names

    def input_type(self, name: str) -> pa.DataType:
        return self._source.input_type(name)

    def preview(self, names: Sequence[str]) -> Iterator[Rows]:
        return self._source.preview(names)

    def check_names(self, wanted: Iterable[str]) -> None:
        self._source.check_names(wanted)

    def types(self, name: str) -> Sequence[pa.DataType]:
        return self._source.types(name)

    def shards(self, count: int) -> list[Source] | None:
        shards: list[Source] = []
        for part in self._source.shards(count) or ():
            shard = copy.copy(self)
            shard._source, shard.files, shard.n_stored_rows = part, (), 0
            shard.n_rows = None if self.n_rows is None else part.n_rows
            shards.append(shard)
        return shards or None

    def _with_keys(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        return self._source.read(
            list(dict.fromkeys([*names, *self._grouping.stored_names])), threads
        )


class GroupView(View):
    """The rows of one group."""

    def __init__(self, source: Source, grouping: Grouping, key: Sequence[pa.Array]) -> None:
        super().__init__(source, grouping)
        self._key = key

    def _matches(self, rows: Rows) -> Ints:
        if self._grouping.n_stacks:
            size = rows.n_rows // self._grouping.n_stacks
            return np.arange(size) + size * self._key[0][0].as_py()
        if not rows.n_rows:
            return np.arange(0)
        places, distinct = keying.rank_by_runs(self._grouping.keys_of(rows))
        return np.flatnonzero((keying.locate(distinct, self._key) == 0)[places])

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        first = 0
        for rows in self._with_keys(names, threads):
            matches = self._matches(rows)
            if len(matches) or not rows.first:
                yield Rows(
                    {name: _taken(rows.columns[name], matches) for name in names},
                    first,
                    len(matches),
                )
            first += len(matches)


class OrderedView(View):
    """The rows of each group in the order of a column, with ties in input order.

    Data that is in order already is streamed. Other data is sorted in memory.
    """

    def __init__(self, source: Source, grouping: Grouping, order_by: str) -> None:
        super().__init__(source, grouping)
        self._order_by, self.n_rows = order_by, source.n_rows

    def _sort_keys(self, rows: Rows) -> list[pa.Array]:
        return [
            *map(decoded, self._grouping.keys_of(rows)),
            order_key(rows.columns[self._order_by]),
        ]

    def _is_in_order(self, threads: int) -> bool:
        within_runs = overall = True
        last: list[list[pa.Array]] = []
        for rows in self._with_keys([self._order_by], threads):
            keys = keying.concatenate([*last, self._sort_keys(rows)])
            last = [[key[-1:] for key in keys]]
            within_runs = within_runs and keying.is_sorted(keys)
            overall = overall and keying.is_sorted(keys[-1:])
            if not within_runs and not overall:
                return False
        return True

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        if self._is_in_order(threads):
            yield from self._source.read(names, threads)
            return
        rows = join_rows(list(self._with_keys([*names, self._order_by], threads)))
        order = arrange(self._grouping, self._order_by, rows, sets_apart=False).order
        yield rows if order is None else taken_rows(rows, order)


class StackView(View):
    """Stacks, with their numbers as a column."""

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        for rows in self._source.read(names, threads):
            (name,), keys = self._grouping.names, pa.chunked_array(self._grouping.keys_of(rows))
            yield rows._replace(columns={**rows.columns, name: keys})


class ExtendedView(View):
    """The rows with one more column."""

    def __init__(self, source: Source, name: str, column: Column) -> None:
        super().__init__(source)
        self._name, self._column, self.n_rows = name, column, source.n_rows
        self.needs_offset = True

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        for rows in self._source.read([name for name in names if name != self._name], threads):
            values = self._column[self.offset + rows.first :][: rows.n_rows]
            yield rows._replace(columns={**rows.columns, self._name: values})


def dealt_folds(rows: Ints, n_folds: int, seed: int) -> Ints:
    """Deal each run of as many rows as folds round from a random start, so folds are even."""
    runs, places = np.divmod(rows.astype(np.uint64), n_folds)
    runs += seed * 0x9E3779B97F4A7C15 % 2**64
    for _ in range(2):  # a hash, so that a row's fold does not depend on the chunks
        runs *= 0xD1342543DE82EF95
        runs ^= runs >> 32
    return ((runs % n_folds + places) % n_folds).astype(np.int64)


class FoldView(View):
    """The rows with their keys and their fold as new columns."""

    def __init__(self, source: Source, grouping: Grouping, folds: int | str, seed: int) -> None:
        super().__init__(source, grouping)
        self._folds, self._seed, self.n_rows = folds, seed, source.n_rows
        self.needs_offset |= not isinstance(folds, str)
        self.key_names = tuple(f"\0{index}" for index in range(len(grouping.names) + 1))

    def _fold_of(self, rows: Rows) -> pa.Array:
        if isinstance(self._folds, str):
            return one_array(rows.columns[self._folds])
        numbers = np.arange(rows.n_rows) + (self.offset + rows.first)
        return pa.array(dealt_folds(numbers, self._folds, self._seed))

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        stored = [name for name in names if name not in self.key_names]
        for rows in self._with_keys(
            [*stored, self._folds] if isinstance(self._folds, str) else stored, threads
        ):
            keys = [
                pa.chunked_array([key])
                for key in (*self._grouping.keys_of(rows), self._fold_of(rows))
            ]
            yield rows._replace(
                columns={**rows.columns, **dict(zip(self.key_names, keys, strict=True))}
            )
