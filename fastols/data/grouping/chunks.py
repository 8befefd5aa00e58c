"""Chunks: blocks of the data, cut into tasks whose rows come in runs of one group.

Rows whose keys already come in runs are read where they lie. Others are gathered up to a
fixed size and sorted by group into scratch. The cuts depend on the data alone, never on the
number of threads.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import Numbers
from fastols.data.columns.rows import Rows, decoded, join_rows, one_array
from fastols.data.grouping import keys as keying
from fastols.data.grouping.shares import count_groups
from fastols.engine import sorting, workers
from fastols.engine.buffers import check_fits, empty
from fastols_kernels.layout import Floats, Ints, round_up, state_size
from fastols_kernels.linear.regroup import Codes

_TASK_CELLS = 2**22
_SMALLEST_TASK_CELLS = 2**18
_LONGEST_TASK = 4e10  # multiply-adds
_SORT_CELLS = 3 * 2**24  # and a fifth of that for rows that are not in memory already
_SAMPLE_ROWS = 1024


class Grouping(NamedTuple):
    """How rows are shared among groups: by key columns, in stacks of one size, or not at all."""

    names: tuple[str, ...] = ()
    n_stacks: int | None = None

    @property
    def stored_names(self) -> tuple[str, ...]:
        """The key columns that are read from the data."""
        return () if self.n_stacks else self.names

    def keys_of(self, rows: Rows) -> list[pa.Array]:
        """Give the key columns of some rows. Stacks must be given whole."""
        if self.n_stacks:
            return [pa.array(np.repeat(np.arange(self.n_stacks), rows.n_rows // self.n_stacks))]
        return [one_array(rows.columns[name]) for name in self.names]


class _SharedNumbers:
    """Loads a part's columns once for several tasks, and lets go of them after the last."""

    def __init__(self, load: Callable[[], Numbers], n_uses: int) -> None:
        self._load, self._n_uses, self._lock = load, n_uses, threading.Lock()
        self._held: Numbers | None = None

    def __call__(self) -> Numbers:
        with self._lock:
            numbers = self._held or self._load()
            self._n_uses -= 1
            self._held = numbers if self._n_uses else None
        return numbers


class Part(NamedTuple):
    """The rows of one task. Segment `i` is rows `bounds[i]` to `bounds[i + 1]`."""

    numbers: Callable[[], Numbers]
    bounds: Ints
    first_segment: int  # among the chunk's
    first_row: int  # among the chunk's, once they are sorted

    @property
    def span(self) -> slice:
        """This part's place among the chunk's sorted rows."""
        return slice(self.first_row, self.first_row + int(self.bounds[-1]))

    @property
    def segments(self) -> slice:
        """This part's place among the chunk's segments."""
        return slice(self.first_segment, self.first_segment + len(self.bounds) - 1)

    def shared(self, n_tasks: int) -> "Part":
        """Give this part with columns that are loaded once for so many tasks."""
        return (
            self if n_tasks == 1 else self._replace(numbers=_SharedNumbers(self.numbers, n_tasks))
        )


class Chunk(NamedTuple):
    """Some parts, and the groups that their segments belong to."""

    parts: list[Part]
    groups: Ints  # for each segment, its row in `keys`
    keys: list[pa.Array]  # distinct and in order; no columns if there is one group
    n_groups: int
    rows: Rows  # in input order
    places: Sequence[Codes] = ()  # in pieces, where sorting put each row; empty if it moved none

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self.rows.n_rows

    def order(self) -> Ints:
        """Give the place among the chunk's input rows of each of the parts' rows."""
        if not self.places:
            return np.arange(self.n_rows)
        return sorting.inverse(np.concatenate(self.places))

    def by_part(self, name: str) -> Callable[[Part], pa.Array]:
        """Give a function from a part to its rows of one of the data's columns."""
        column = self.rows.columns[name]
        if not self.places:
            return lambda part: one_array(column[part.span])
        array, order = decoded(one_array(column)), self.order()
        return lambda part: array.take(order[part.span])

    def to_input_order(self, values: Floats, threads: int) -> Floats:
        """Put values whose last axis follows the parts' rows in input order."""
        if not self.places:
            return values
        moved: Floats = empty(*values.shape)
        ends = np.cumsum([len(piece) for piece in self.places])

        def move(item: tuple[tuple[int, ...], int]) -> None:
            row, piece = item
            places = self.places[piece]
            values[row].take(
                places, out=moved[row][ends[piece] - len(places) : ends[piece]], mode="clip"
            )

        workers.run(move, list(product(np.ndindex(values.shape[:-1]), range(len(ends)))), threads)
        return moved


class ChunkPlan(NamedTuple):
    """What it takes to turn rows into chunks."""

    grouping: Grouping
    loader: Callable[[Rows, int], Callable[[slice], Numbers]]  # of so many spans of some rows
    n_columns: int  # of one model
    n_targets: int
    is_built: bool  # each task computes its columns, which should stay in cache
    threads: int
    is_in_memory: bool
    is_shard: bool  # other threads have their own

    @property
    def task_cells(self) -> int:
        """The cells that a thread takes at a time."""
        return _TASK_CELLS // 4 if self.is_built else _TASK_CELLS

    def task_rows(self, n_rows: int) -> int:
        """Give the most rows in a task: enough to repay factoring and merging its state."""
        width = self.n_columns
        cells, per_column = self.task_cells, 32 if self.is_built else 128
        longest = max(min(per_column * width, int(_LONGEST_TASK) // width**2), 2 * width)
        most = max(cells // width, longest)
        if self.is_shard:  # its blocks are about this long, and should not leave a short task over
            return most if self.is_built else most * 3 // 2
        fewest = max(cells // 8 // (width + self.n_targets - 1), _SMALLEST_TASK_CELLS // width)
        return min(most, max(fewest, 16 * width, -(-n_rows // 8)))


def _parts(loaders: Iterable[Callable[[], Numbers]], bounds: Iterable[Ints]) -> list[Part]:
    parts, first, first_row = [], 0, 0
    for loader, part_bounds in zip(loaders, bounds, strict=True):
        parts.append(Part(loader, part_bounds, first, first_row))
        first_row += int(part_bounds[-1])
        first += len(part_bounds) - 1
    return parts


def _with_known_bounds(
    rows: Rows,
    edges: Ints,
    keys: list[pa.Array],
    spans: Sequence[slice],
    load: Callable[[slice], Numbers],
) -> Chunk:
    """Make a chunk of groups that lie in order, group `g` from `edges[g]` to `edges[g + 1]`."""
    groups, bounds = [], []
    for span in spans:
        first = int(np.searchsorted(edges, span.start, "right")) - 1 if span.start else 0
        stop = int(np.searchsorted(edges, span.stop)) if span.stop < edges[-1] else len(edges) - 1
        part_bounds = edges[first : stop + 1] - span.start
        part_bounds[0], part_bounds[-1] = 0, span.stop - span.start
        groups.append(np.arange(first, stop))
        bounds.append(part_bounds)
    parts = _parts((partial(load, span) for span in spans), bounds)
    return Chunk(parts, np.concatenate(groups), keys, len(edges) - 1, rows)


def _between_groups(edges: Ints, cuts: Sequence[int], breaks: Sequence[int] = ()) -> list[slice]:
    """Cut rows between groups only. A group across a break in the columns' memory stands alone."""
    after = np.searchsorted(edges, [0, *cuts, *breaks])
    before = np.searchsorted(edges, breaks, "right") - 1
    stops = np.unique(edges[np.concatenate([after, before])]).tolist()
    return [slice(*pair) for pair in pairwise(stops)] or [slice(0, 0)]


def is_one_task(n_cells: int) -> bool:
    """Tell whether there are some cells, but too few to share out."""
    return 0 < n_cells <= _SMALLEST_TASK_CELLS


def whole_chunk(rows: Rows, numbers: Numbers) -> Chunk:
    """Make a chunk of one task and one group."""
    part = Part(lambda: numbers, np.array([0, rows.n_rows]), 0, 0)
    return Chunk([part], np.zeros(1, np.int64), [], 1, rows)


def _in_stacks(rows: Rows, plan: ChunkPlan) -> Chunk:
    edges, keys = np.array([0, rows.n_rows]), []
    if plan.grouping.n_stacks:
        keys = [pa.array(np.arange(plan.grouping.n_stacks))]
        edges = np.arange(plan.grouping.n_stacks + 1) * (rows.n_rows // plan.grouping.n_stacks)
    spans = rows.cut(plan.task_rows(rows.n_rows)) or [slice(0, 0)]
    return _with_known_bounds(rows, edges, keys, spans, plan.loader(rows, len(spans)))


def _shortest_run(n_columns: int) -> float:
    """Give the mean length below which runs' states would outweigh their rows."""
    return max(4, state_size(n_columns) / n_columns)


def looks_scattered(rows: Rows, grouping: Grouping, n_columns: int) -> bool:
    """Judge from two samples, so that shuffled keys are not listed as runs."""
    if rows.n_rows < 4 * _SAMPLE_ROWS:
        return False
    keyed = rows._replace(columns={name: rows.columns[name] for name in grouping.names})
    for start in (rows.n_rows // 4, rows.n_rows * 3 // 4):
        keys = grouping.keys_of(keyed.take(slice(start, start + _SAMPLE_ROWS)))
        has_short_runs = keying.count_runs(keys) * _shortest_run(n_columns) > _SAMPLE_ROWS
        if has_short_runs and not keying.is_sorted(keys):
            return True
    return False


def _in_runs(rows: Rows, plan: ChunkPlan, follows_runs: bool = False) -> Chunk | None:
    """Make a chunk of the runs of equal keys, unless there are too many."""
    is_worth_a_look = rows.n_rows >= 64 * _SAMPLE_ROWS and not follows_runs
    if is_worth_a_look and looks_scattered(rows, plan.grouping, plan.n_columns):
        return None
    spans = rows.cut(plan.task_rows(rows.n_rows))
    keyed = rows._replace(columns={name: rows.columns[name] for name in plan.grouping.names})
    runs = workers.run(
        lambda span: keying.list_runs(plan.grouping.keys_of(keyed.take(span))), spans, plan.threads
    )
    bounds, heads, are_rising = zip(*runs, strict=True)
    if all(are_rising):
        groups, keys = keying.rank_pieces(heads, plan.threads)
    else:
        groups, keys = keying.rank(keying.concatenate(heads))
    if (len(groups) - len(keys[0]) - len(spans)) * _shortest_run(plan.n_columns) > rows.n_rows / 2:
        return None
    load = plan.loader(rows, len(spans))
    parts = _parts((partial(load, span) for span in spans), bounds)
    return Chunk(parts, groups, keys, len(keys[0]), rows)


def _sorted_by_group(rows: Rows, plan: ChunkPlan, whole_part_rows: int = 0) -> Chunk:
    """Make a chunk by a stable counting sort, which any number of threads does alike.

    With `whole_part_rows`, parts have about so many rows and no group is cut.
    """
    threads = min(
        plan.threads, rows.n_rows * plan.n_columns // _SMALLEST_TASK_CELLS + 1, rows.n_rows
    )
    counted = count_groups(rows, plan.grouping.keys_of, threads)
    lots, keys, edges, _ = counted
    example = plan.loader(rows, 1)(slice(0, 1)).columns
    if not plan.is_in_memory and rows.n_rows * plan.n_columns > _TASK_CELLS:
        pa.default_memory_pool().release_unused()  # or it comes to hold twice what is in use
    scratch = sorting.new_scratch(example, rows.n_rows)

    def scatter(index: int) -> None:
        lot, cursors = lots[index], counted.cursors(index)
        # Columns that are not built take no room, so longer spans only spare Python.
        n_cells = plan.task_cells if plan.is_built else 4 * plan.task_cells
        spans = lot.rows.cut(max(n_cells // scratch.shape[1], 1))
        load = plan.loader(lot.rows, len(spans))
        for span in spans:
            numbers = load(span)
            sorting.scatter(numbers.columns, lot.codes[span], cursors, scratch)

    workers.run(scatter, range(len(lots)), threads)
    spans = workers.spans(rows.n_rows, whole_part_rows or plan.task_rows(rows.n_rows))
    chunk = _with_known_bounds(
        rows,
        edges,
        keys,
        _between_groups(edges, [span.stop for span in spans]) if whole_part_rows else spans,
        Numbers(sorting.scattered_columns(example, scratch), scratch).take,
    )
    return chunk._replace(places=[lot.codes for lot in lots])


def numbers_at_places(
    rows: Rows, numbers_of: Callable[[Rows], Numbers], places: Ints | None, threads: int
) -> Numbers:
    """Give the model's columns with each row moved to its place, or unmoved if there are none."""
    if places is None:
        return numbers_of(rows)
    example = numbers_of(rows.take(slice(0, 1))).columns
    scratch = sorting.new_scratch(example, rows.n_rows)

    def scatter(span: slice) -> None:
        numbers = numbers_of(rows.take(span))
        codes = np.arange(span.stop - span.start, dtype=np.int32)
        sorting.scatter(numbers.columns, codes, places[span].astype(np.int32), scratch)

    workers.run(scatter, rows.cut(max(_TASK_CELLS // 8 // scratch.shape[1], 1)), threads)
    return Numbers(sorting.scattered_columns(example, scratch), scratch)


def _without_rows(rows: Rows, plan: ChunkPlan) -> Chunk:
    return Chunk([], np.arange(0), [decoded(key) for key in plan.grouping.keys_of(rows)], 0, rows)


def chunk_of_whole_groups(
    rows: Rows, plan: ChunkPlan, part_rows: int | None = None, cuts_groups: bool = False
) -> Chunk:
    """Make a chunk in which each group is one segment, or consecutive ones if `cuts_groups`.

    Rows are moved only if they must be.
    """
    part_rows = max(part_rows or plan.task_rows(rows.n_rows), 1)
    if plan.grouping.stored_names and not rows.n_rows:
        return _without_rows(rows, plan)
    runs = _in_runs(rows, plan) if plan.grouping.stored_names else _in_stacks(rows, plan)
    if runs:
        is_first = np.diff(runs.groups, prepend=-1) != 0
        if np.count_nonzero(is_first) == runs.n_groups:
            if cuts_groups:
                return runs
            starts = np.concatenate([part.bounds[:-1] + part.first_row for part in runs.parts])
            edges = np.append(starts[is_first], rows.n_rows)
            cuts = [span.stop for span in rows.cut(part_rows)]
            breaks = [span.stop for span in rows.cut(rows.n_rows)[:-1]]
            spans = _between_groups(edges, cuts, breaks)
            chunk = _with_known_bounds(rows, edges, runs.keys, spans, plan.loader(rows, len(spans)))
            return chunk._replace(groups=runs.groups[is_first])
    n_bytes = 8 * rows.n_rows * round_up(plan.n_columns + plan.n_targets - 1, 8)
    mend = "Put each group's rows together first, or fit some of the groups at a time."
    check_fits(n_bytes, f"Sorting {rows.n_rows:,} rows by group", mend)
    return _sorted_by_group(rows, plan, 0 if cuts_groups else part_rows)


def chunks(blocks: Iterable[Rows], plan: ChunkPlan) -> Iterator[Chunk]:
    """Give the chunks of the data, in order."""
    n_cells = _SORT_CELLS if plan.is_in_memory else _SORT_CELLS // 5
    most_sorted = max(n_cells // round_up(plan.n_columns + plan.n_targets - 1, 8), 1)
    held: list[Rows] = []

    def sort_held() -> Iterator[Chunk]:
        if held:
            rows = join_rows(held)
            held.clear()
            for span in workers.spans(rows.n_rows, most_sorted):
                yield _sorted_by_group(rows.take(span), plan)

    follows_runs = False
    for rows in blocks:
        if not plan.grouping.names or plan.grouping.n_stacks:
            yield _in_stacks(rows, plan)
        elif not rows.n_rows and not rows.first:  # the data is empty
            yield _without_rows(rows, plan)
        elif rows.n_rows:
            chunk = _in_runs(rows, plan, follows_runs)
            follows_runs = chunk is not None
            if chunk or sum(earlier.n_rows for earlier in held) + rows.n_rows > most_sorted:
                yield from sort_held()
            if chunk:
                yield chunk
            else:
                held.append(rows)
            del chunk
        del rows  # so that the next block can take this one's memory
    yield from sort_held()
