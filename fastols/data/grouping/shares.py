"""The counting that lets several threads sort rows by group, each writing to its own places.

A few *shares* of the rows have their keys coded apart. Each share is cut into *lots*, and each lot
is scattered by one thread. The sort is stable, so the cuts never show in its result.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import Rows
from fastols.data.grouping import keys as keying
from fastols.engine import sorting, workers
from fastols.engine.buffers import bounds_of, empty
from fastols_kernels.layout import Ints
from fastols_kernels.linear.regroup import Codes

_MOST_SHARES = 4  # each lists, sorts and looks up nearly every key
_MOST_LOTS = 16  # each keeps a count for every group


class _Share(NamedTuple):
    codes: Codes
    n_codes: int
    present: Ints  # the code of each key
    counts: Codes
    keys: list[pa.Array]  # distinct and in order


class Lot(NamedTuple):
    """The rows that one thread scatters."""

    rows: Rows
    codes: Codes
    share: _Share
    groups: Ints  # of the share's keys

    def counts(self) -> Codes:
        """Count the rows of each of the share's keys."""
        if len(self.codes) == len(self.share.codes):
            return self.share.counts
        return sorting.count_codes(self.codes, self.share.n_codes)[self.share.present]


class Counted(NamedTuple):
    """Where each lot's rows of each group belong."""

    lots: list[Lot]
    keys: list[pa.Array]  # distinct and in order
    edges: Ints  # group `g` will lie from `edges[g]` to `edges[g + 1]`
    ahead: Codes  # for each lot and group, the group's rows in earlier lots

    def cursors(self, index: int) -> Codes:
        """Give the place of a lot's first row with each code."""
        lot = self.lots[index]
        cursors = np.empty(lot.share.n_codes, np.int32)
        cursors[lot.share.present] = self.edges[lot.groups] + self.ahead[index][lot.groups]
        return cursors


def _code_share(keys: Sequence[pa.Array]) -> _Share:
    codes, n_codes = keying.quick_codes(keys)
    present, counts, examples = sorting.tally(codes, n_codes)
    distinct = keying.take(keys, examples)
    if any(pa.types.is_dictionary(key.type) for key in keys):
        places, unique = keying.rank(distinct)
        if len(unique[0]) < len(present):  # a dictionary lists a value twice
            codes = places[np.searchsorted(present, codes)].astype(np.int32)
            n_codes, distinct = len(unique[0]), unique
            present, counts, _ = sorting.tally(codes, n_codes)
    order = keying.sorted_rows(distinct)
    return _Share(codes, n_codes, present[order], counts[order], keying.take(distinct, order))


def _rows_ahead(lots: Sequence[Lot], n_groups: int, threads: int) -> Codes:
    """Count each group's rows in the lots before each lot, and last in all of them."""
    counts: Codes = empty(len(lots) + 1, n_groups, dtype=np.int32)

    def count(index: int) -> None:
        counts[index + 1] = 0
        counts[index + 1][lots[index].groups] = lots[index].counts()

    workers.run(count, range(len(lots)), threads if len(lots) > 2 else 1)
    counts[0] = 0
    for earlier, later in pairwise(counts[1:]):
        later += earlier
    return counts


def count_groups(rows: Rows, keys_of: Callable[[Rows], list[pa.Array]], threads: int) -> Counted:
    """Cut some rows into about a lot for each thread, and count their groups."""
    n_shares = min(threads, _MOST_SHARES)
    parts = list(map(rows.take, workers.even_spans(rows.n_rows, n_shares)))
    shares = workers.run(lambda part: _code_share(keys_of(part)), parts, threads)
    groups, keys = keying.rank_each([share.keys for share in shares], threads)
    lots = [
        Lot(part.take(span), share.codes[span], share, its_groups)
        for part, share, its_groups in zip(parts, shares, groups, strict=True)
        for span in workers.even_spans(part.n_rows, -(-min(threads, _MOST_LOTS) // n_shares))
    ]
    ahead = _rows_ahead(lots, len(keys[0]), threads)
    return Counted(lots, keys, bounds_of(ahead[-1]), ahead)
