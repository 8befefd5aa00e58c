"""From the cells to all that does not depend on the columns: singletons, links and ranks."""

from typing import NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.engine.panels import linking
from fastols.engine.panels.linking import Links
from fastols.errors import DataError
from fastols.fitting.absorbing.cells import Cells
from fastols.fitting.absorbing.levels import THREADED_ROWS, Levels
from fastols.spec.model import ModelSpec
from fastols_kernels.layout import Flags, Floats
from fastols_kernels.linear.regroup import Codes

_MOST_LEVELS = 2**31 - 2


class Structure(NamedTuple):
    """The levels and their links. Counts have a value for each group."""

    levels: Levels
    links: Links
    row_codes: Codes | None  # of each row, if the rows are in memory
    n: Floats
    weight_sums: Floats
    n_singletons: Floats
    df: Floats
    df_unnested: Floats


def coded_columns(spec: ModelSpec) -> list[tuple[str, ...]]:
    """List the effects, and then the clusterings that are not among them."""
    return list(dict.fromkeys([*spec.parsed.absorbed, *((name,) for name in spec.clusters)]))


def _kept(is_kept: Flags | None, *arrays: np.ndarray) -> list[np.ndarray]:
    if is_kept is None or is_kept.all():
        return list(arrays)
    return [array.compress(is_kept, axis=-1) if array.size else array for array in arrays]


def _sum_by_group(values: Floats, levels: Levels) -> Floats:
    n_first = levels.starts[0, -1]
    return np.bincount(levels.groups[:n_first], values[:n_first], levels.n_groups).astype(float)


def find_structure(cells: Cells, spec: ModelSpec, threads: int) -> Structure:
    """Number the levels, drop the singletons, and count the degrees of freedom."""
    coded, n_effects = coded_columns(spec), len(set(spec.parsed.absorbed))
    order = sorted(range(n_effects), key=lambda effect: -len(cells.codings[effect].keys[0]))
    levels = Levels.of([coded[at] for at in order], [cells.codings[at].keys for at in order])
    if levels.n_levels > _MOST_LEVELS:
        raise DataError(f"The effects have more than {_MOST_LEVELS:,} levels. Fit fewer groups.")
    order += range(n_effects, len(coded))
    all_codes = empty(len(coded), len(cells.codings[0].codes), dtype=np.int32)
    threads = threads if all_codes.shape[1] > THREADED_ROWS else 1

    def recode(row: int) -> None:
        codes, places, _ = cells.codings[order[row]]
        first = levels.starts[row, 0] if row < n_effects else 0
        linking.recoded(codes, places + first, all_codes[row])

    workers.run(recode, range(len(coded)), threads)
    codes, weights, counts = _kept(cells.is_usable, all_codes, cells.weights, cells.counts)
    sizes = linking.totals_by_code(codes[:n_effects], counts, levels.n_levels + 1, threads)
    n_usable = _sum_by_group(sizes, levels)
    codes, weights = _kept(linking.without_singletons(codes[:n_effects], sizes), codes, weights)
    n, totals = _sum_by_group(sizes, levels), sizes
    if len(weights):
        totals = linking.totals_by_code(codes[:n_effects], weights, len(sizes), threads)
    links = linking.link(codes[:n_effects], weights, totals, levels.starts, threads)
    df = df_unnested = links.rank()
    if spec.clusters:
        ways = [order.index(coded.index((name,))) for name in spec.clusters]

        def is_counted(effect: int) -> Flags:
            if set(levels.columns[effect]) & set(spec.clusters):
                return np.zeros(levels.n_groups, bool)
            starts = levels.starts[effect]
            return ~np.any(
                [linking.is_nested(codes[effect], codes[way], starts) for way in ways], 0
            )

        # Nested effects still stand for an intercept.
        df_unnested = links.rank(workers.run(is_counted, range(n_effects), threads))
        df_unnested = np.maximum(df_unnested, np.minimum(df, 1))
    row_codes = None if cells.is_usable is None else all_codes[:n_effects]
    return Structure(
        levels, links, row_codes, n, _sum_by_group(totals, levels), n_usable - n, df, df_unnested
    )
