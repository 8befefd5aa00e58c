"""The pass that sorts each group's values, for the transforms that depend on their order."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import one_array
from fastols.data.grouping import keys as keying
from fastols.data.runners import Runner
from fastols.engine import workers
from fastols.spec.formula.evaluate import Evaluator
from fastols.spec.formula.learnt import Learnt
from fastols.spec.formula.quantiles import Sorted, sort_by_group
from fastols.spec.formula.survey import Survey
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import Floats, Ints

_TASK_ROWS = 2**18
# The values, their counts, each row's place in the keys, and the keys.
_Block = tuple[list[Floats], Floats | None, Ints, list[pa.Array]]


def _read_values(survey: Survey, operands: Sequence[Node], learnt: Learnt) -> list[_Block]:
    names = [*(name for operand in operands for name in operand.columns()), *learnt.key_names]
    names += [survey.counts] if survey.counts else []
    blocks: list[_Block] = []
    for rows in survey.source.read(list(dict.fromkeys(names)), survey.execution.threads):
        for part in [rows.take(span) for span in rows.cut(_TASK_ROWS)] or [rows]:
            keys = [one_array(part.columns[name]) for name in learnt.key_names]
            places, keys = keying.rank_by_runs(keys) if keys else (np.arange(0), [])
            values = list(map(Evaluator(part, learnt).numbers, operands))
            blocks.append((values, survey.counts_of(part), places, keys))
    return blocks


def sort_values(
    operands: Sequence[Node], learnt: Learnt, survey: Survey
) -> tuple[dict[Node, Sorted], list[pa.Array]]:
    """Give each operand's values in order, by group unless it is pooled, and the groups' keys."""
    shards = Runner(survey.source, survey.execution.dask).map(
        survey, _read_values, operands, learnt
    )
    blocks = [block for shard in shards.gather() for block in shard]
    values, count_blocks, places, key_blocks = zip(*blocks, strict=True)
    counts = np.concatenate(count_blocks) if survey.counts else None
    groups, keys = np.arange(0), list[pa.Array]()
    if learnt.key_names:
        columns = zip(learnt.key_names, *key_blocks, strict=True)
        alike = (keying.alike(f"Key column {name!r}", arrays) for name, *arrays in columns)
        ranks, keys = keying.rank(list(map(pa.concat_arrays, alike)))
        pieces = np.split(ranks, np.cumsum([len(block[0]) for block in key_blocks[:-1]], dtype=int))
        groups = np.concatenate(list(map(np.take, pieces, places)))

    def sort(at: int) -> Sorted:
        n_groups = len(keys[0]) if learnt.is_by_group(operands[at]) else 1
        column = np.concatenate([block[at] for block in values])
        return sort_by_group(column, groups, n_groups, counts)

    found = workers.run(sort, range(len(operands)), survey.execution.threads)
    return dict(zip(operands, found, strict=True)), keys
