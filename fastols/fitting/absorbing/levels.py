"""The levels of absorbed effects, and a view that gives each row their numbers.

A level belongs to one group, so its key is the group's and then the effect's own columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows, join_rows, one_array
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Grouping
from fastols.data.sources.base import Source
from fastols.data.sources.views import View
from fastols.engine import workers
from fastols.engine.buffers import bounds_of, empty, ranges
from fastols.engine.caching import cached
from fastols.engine.panels.linking import recoded
from fastols.engine.sorting import tally
from fastols_kernels.layout import Ints
from fastols_kernels.linear.regroup import Codes

Keys = list[pa.Array]
THREADED_ROWS = 2**15


def number_levels(
    rows: Rows, grouping: Grouping, columns: Sequence[str]
) -> tuple[Codes, Ints, Keys]:
    """Give each row a code, each code its place among the distinct keys, and those in order."""
    keys = [*grouping.keys_of(rows), *(one_array(rows.columns[name]) for name in columns)]
    codes, n_codes = keying.quick_codes(keys)
    present, _, examples = tally(codes, n_codes)
    places = np.zeros(n_codes, np.int64)
    places[present], distinct = keying.rank(keying.take(keys, examples))
    return codes, places, distinct


@dataclass
class Levels:
    """The levels of all the effects, numbered together. The effect with the most comes first."""

    columns: list[tuple[str, ...]]  # of each effect
    keys: list[Keys]  # of each effect's levels, in order
    starts: Ints  # (effects, groups + 1): the first level of each effect in each group

    @classmethod
    def of(cls, columns: list[tuple[str, ...]], keys: list[Keys]) -> "Levels":
        """Number the levels. Every effect has some in every group."""
        firsts, starts = bounds_of([len(effect[0]) for effect in keys]), []
        for names, effect, first in zip(columns, keys, firsts, strict=False):
            n_levels, group_keys = len(effect[0]), effect[: -len(names)]
            heads = keying.find_runs(group_keys)[0] if group_keys and n_levels else [0]
            bounds = [0] if group_keys and not n_levels else np.append(heads, n_levels)
            starts.append(np.array(bounds) + first)
        return cls(columns, keys, np.array(starts))

    @property
    def n_levels(self) -> int:
        """The number of levels, which is also the code of an unknown one."""
        return int(self.starts[-1, -1])

    @property
    def n_groups(self) -> int:
        """The number of groups."""
        return self.starts.shape[1] - 1

    @cached
    def groups(self) -> Codes:
        """Each level's group, and last 0, for an unknown level."""
        groups = np.tile(np.arange(self.n_groups, dtype=np.int32), len(self.columns))
        return np.append(np.repeat(groups, np.diff(self.starts).ravel()), np.int32(0))

    @property
    def code_names(self) -> list[str]:
        """The columns that a `CodedView` adds."""
        return [f"\0level {effect}" for effect in range(len(self.columns))]

    def of_group(self, group: int) -> tuple["Levels", Ints]:
        """Give one group's levels, with no group keys, and their old codes, the unknown last."""
        bounds = self.starts[:, group : group + 2]
        keys = [
            [key[first:stop] for key in effect[-len(names) :]]
            for names, effect, (first, stop) in zip(
                self.columns, self.keys, (bounds - self.starts[:, :1]).tolist(), strict=True
            )
        ]
        codes = np.concatenate([*(np.arange(*pair) for pair in bounds), [self.n_levels]])
        return Levels.of(self.columns, keys), codes

    def of_groups(self, groups: Ints) -> tuple["Levels", Ints]:
        """Do the same for some rising groups, which keep their keys."""
        codes = [ranges(starts[groups], np.diff(starts)[groups]) for starts in self.starts]
        keys = [
            keying.take(effect, chosen - starts[0])
            for effect, chosen, starts in zip(self.keys, codes, self.starts, strict=True)
        ]
        return Levels.of(self.columns, keys), np.concatenate([*codes, [self.n_levels]])

    def look_up(self, rows: Rows, grouping: Grouping, threads: int) -> Codes:
        """Give each row's level of each effect."""
        out: Codes = empty(len(self.columns), rows.n_rows, dtype=np.int32)

        def look_up_effect(effect: int) -> None:
            columns, known = self.columns[effect], self.keys[effect]
            codes, places, distinct = number_levels(rows, grouping, columns)
            found = np.full(len(distinct[0]), -1)
            if len(known[0]):
                found = keying.find([*grouping.names, *columns], distinct, known)
            found = np.where(found < 0, self.n_levels, found + self.starts[effect, 0])
            recoded(codes, found[places], out[effect])

        effects = range(len(out) if rows.n_rows else 0)
        workers.run(look_up_effect, effects, threads if rows.n_rows > THREADED_ROWS else 1)
        return out

    def codes_in(self, rows: Rows) -> Codes:
        """Give the codes that a `CodedView` added to some rows, as (effects, rows)."""
        codes: Codes = empty(len(self.columns), rows.n_rows, dtype=np.int32)
        for effect, name in enumerate(self.code_names if rows.n_rows else ()):
            codes[effect] = one_array(rows.columns[name]).to_numpy()
        return codes


class CodedView(View):
    """The rows, with their levels' codes as more columns. Rows in memory may come with `codes`."""

    def __init__(
        self, source: Source, grouping: Grouping, levels: Levels, codes: Codes | None = None
    ) -> None:
        super().__init__(source, grouping)
        self._levels, self._codes, self.n_rows = levels, codes, source.n_rows

    def shards(self, count: int) -> list[Source] | None:
        # Each shard holds all the levels, and looks them up.
        if self.n_stored_rows:
            count = min(count, max(self.n_stored_rows // max(self._levels.n_levels, 1), 2))
        return super().shards(count)

    def _long_blocks(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        """Join blocks until they outnumber the levels, so that lookups take linear time."""
        held: list[Rows] = []
        for rows in self._with_keys(names, threads):
            held.append(rows)
            if 2 * (rows.first + rows.n_rows - held[0].first) >= self._levels.n_levels:
                rows, held = join_rows(held), []
                yield rows
        if held:
            yield join_rows(held)

    def read(self, names: Sequence[str], threads: int) -> Iterator[Rows]:
        levels = self._levels
        stored = [name for name in names if name not in levels.code_names]
        if len(stored) == len(names):
            yield from self._source.read(names, threads)
            return
        stored += [name for columns in levels.columns for name in columns]
        for rows in self._long_blocks(stored, threads):
            codes = self._codes
            if codes is None or codes.shape[1] != rows.n_rows:
                codes = levels.look_up(rows, self._grouping, threads)
            added = zip(levels.code_names, (pa.chunked_array([row]) for row in codes), strict=True)
            yield rows._replace(columns={**rows.columns, **dict(added)})
