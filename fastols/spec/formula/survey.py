"""The first pass, which finds factors' values and transforms' moments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows, one_array
from fastols.data.grouping import keys as keying
from fastols.data.runners import Runner
from fastols.data.sources.base import AbsentSource, Source
from fastols.engine import workers
from fastols.engine.progress import Progress
from fastols.spec.execution import Execution
from fastols.spec.formula.evaluate import Evaluator
from fastols.spec.formula.learnt import Learnt
from fastols.spec.formula.levels import MOST_LEVELS, Seen, merge_seen, see
from fastols.spec.formula.moments import Moments, merge_moments, moments_of
from fastols.spec.formula.syntax import Node
from fastols_kernels.layout import Flags, Floats

_TASK_ROWS = 2**16
_TASKS_PER_ROUND = 16  # short rounds let a factor with too many levels stop the pass early
_GROUPED_TASKS = 4  # that are joined into one where each group has moments, so that fewer merge


class Survey(NamedTuple):
    """Where to look, and how."""

    source: Source
    execution: Execution
    key_names: tuple[str, ...] = ()
    # If given: more columns to read, and which rows count toward the levels.
    usable: tuple[Sequence[str], Callable[[Rows], Flags]] | None = None
    counts: str | None = None  # the column of frequency weights

    def counts_of(self, rows: Rows) -> Floats | None:
        """Give the rows that each row stands for. A bad weight is left for the fit to report."""
        if self.counts is None:
            return None
        counts = as_floats(rows.columns[self.counts])
        return np.where(np.isfinite(counts) & (counts > 0), counts, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the rows and the client behind, when this goes to another process."""
        absent = AbsentSource("each worker has its own")
        return Survey, (absent, self.execution._replace(dask=None), *self[2:])

    def on_shard(self, source: Source) -> "Survey":
        """Give the survey of one Dask task."""
        return self._replace(source=source, execution=Execution(1, progress=False))


class Findings(NamedTuple):
    """What some rows showed."""

    seen: dict[Node, Seen]
    moments: dict[Node, Moments]
    keys: list[pa.Array]  # of the groups that have their own moments


def merge_findings(parts: Sequence[Findings], learnt: Learnt) -> Findings:
    """Give what all the parts' rows show together."""
    if len(parts) == 1:
        return parts[0]
    places, keys = np.arange(0), list[pa.Array]()
    if parts[0].keys:
        columns = zip(learnt.key_names, *(part.keys for part in parts), strict=True)
        alike = (keying.alike(f"Key column {name!r}", arrays) for name, *arrays in columns)
        places, keys = keying.rank(list(map(pa.concat_arrays, alike)))
    moments = {}
    for operand in parts[0].moments:
        groups = (
            (places, len(keys[0]))
            if learnt.is_by_group(operand)
            else (np.zeros(len(parts), np.int64), 1)
        )
        moments[operand] = merge_moments([part.moments[operand] for part in parts], *groups)
    factors = dict.fromkeys(node for part in parts for node in part.seen)
    seen = {
        node: merge_seen([part.seen[node] for part in parts if node in part.seen])
        for node in factors
    }
    return Findings(seen, moments, keys)


def _look(
    rows: Rows, factors: Sequence[Node], degrees: dict[Node, int], learnt: Learnt, survey: Survey
) -> Findings:
    evaluator = Evaluator(rows, learnt)
    categories = [evaluator.categories(node) for node in factors]
    if survey.usable and categories:
        is_usable = survey.usable[1](rows)
        categories = [array.filter(is_usable) for array in categories]
    groups, keys, moments = np.arange(0), list[pa.Array](), {}
    if any(map(learnt.is_by_group, degrees)):
        groups, keys = keying.rank_by_runs(
            [one_array(rows.columns[name]) for name in learnt.key_names]
        )
    counts = survey.counts_of(rows) if degrees else None
    for operand, degree in degrees.items():
        values = evaluator.numbers(operand)
        is_finite = np.isfinite(values) if counts is None else np.isfinite(values) & (counts > 0)
        finite = slice(None) if is_finite.all() else is_finite
        owners = (groups[finite], len(keys[0])) if learnt.is_by_group(operand) else (groups, 1)
        weights = None if counts is None else counts[finite]
        moments[operand] = moments_of(values[finite], *owners, degree, weights)
    return Findings(dict(zip(factors, map(see, categories), strict=True)), moments, keys)


def _one_pass(
    survey: Survey, factors: Sequence[Node], degrees: dict[Node, int], learnt: Learnt
) -> Findings:
    source = survey.source
    needed = [name for node in [*factors, *degrees] for name in node.columns()]
    needed += [survey.counts] if survey.counts and degrees else []
    names = list(dict.fromkeys([*needed, *learnt.key_names, *(survey.usable or [()])[0]]))
    task_rows = _TASK_ROWS * (_GROUPED_TASKS if learnt.key_names else 1)
    found: list[Findings] = []
    with Progress("Surveying", source.n_rows, survey.execution.progress and None) as progress:
        for rows in source.read(names, survey.execution.threads):
            parts = [rows.take(span) for span in rows.cut(task_rows)] or ([] if found else [rows])
            for first in range(0, len(parts), _TASKS_PER_ROUND):
                seen = found[0].seen if found else {}
                wanted = [
                    node
                    for node in factors
                    if node not in seen or len(seen[node].values) <= MOST_LEVELS
                ]
                if not wanted and not degrees:
                    return merge_findings(found, learnt)
                look = functools.partial(
                    _look, factors=wanted, degrees=degrees, learnt=learnt, survey=survey
                )
                found += workers.run(
                    look, parts[first : first + _TASKS_PER_ROUND], survey.execution.threads
                )
                # Merging when the groups have doubled keeps the work linear.
                sizes = [len(part.keys[0]) if part.keys else 1 for part in found]
                if sum(sizes) >= 2 * sizes[0]:
                    found = [merge_findings(found, learnt)]
            progress.advance(rows.n_rows)
    return merge_findings(found, learnt)


def survey_rows(
    factors: Sequence[Node], degrees: dict[Node, int], learnt: Learnt, survey: Survey
) -> Findings:
    """Find the values of some factors, and the moments of some operands up to their degrees."""
    runner = Runner(survey.source, survey.execution.dask)
    return merge_findings(runner.map(survey, _one_pass, factors, degrees, learnt).gather(), learnt)
