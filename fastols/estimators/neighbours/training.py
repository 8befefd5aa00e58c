"""The rows that a neighbour model keeps, and which of them each target can use."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.engine.buffers import bounds_of, check_fits, ranges, row_numbers, sizes_of
from fastols.engine.planting import Members, forest_bytes
from fastols.fitting.gathering import Origin, choose_origin, gather
from fastols.fitting.job import Job
from fastols.fitting.prepared import all_groups
from fastols_kernels.layout import Flags, Floats, Ints
from fastols_kernels.neighbours.votes import Voters


class Training(NamedTuple):
    """Every input row. Those of one group are in input order."""

    coordinates: Floats  # a row for each dimension
    targets: Floats
    weights: Floats  # empty if there are none
    input_rows: Ints
    members: Members
    keys: list[pa.Array]
    origin: Origin
    is_finite: bool

    def has_rows_of(self, other: "Training") -> bool:
        """Tell whether two readings of the data gave the same rows, in the same groups."""
        arrays = zip([*self[:4], *self.members], [*other[:4], *other.members], strict=True)
        return all(np.array_equal(*pair, equal_nan=True) for pair in arrays) and np.array_equal(
            self.origin.shifts, other.origin.shifts
        )


class Sample(NamedTuple):
    """Some targets that have the same usable rows."""

    targets: Ints
    members: Members  # none for a group that holds an infinity
    voters: Voters
    n: Floats  # for each group: its rows, or the sum of their frequency weights
    n_dropped: Ints
    is_finite: Flags


def _check_memory(job: Job, n_rows: int, n_groups: int) -> None:
    n_dims, n_targets = job.design.n_columns - 2, len(job.design.targets)
    check_fits(
        8 * n_rows * (n_dims + n_targets + 3) + forest_bytes(n_rows, n_groups, n_dims),
        f"Trees for {n_rows:,} rows in {n_dims:,} dimensions",
        "Use a sample of the rows, fewer columns or levels, or some of the groups at a time.",
    )


def _members_of(rows: Ints, groups: Ints, lengths: Ints, n_groups: int) -> Members:
    """List the rows of each group, given the group and the length of each run of rows."""
    bounds = bounds_of(np.bincount(groups, lengths, n_groups))
    if not np.count_nonzero(groups[1:] < groups[:-1]):
        return Members(rows, bounds)
    order = np.argsort(groups, kind="stable")
    return Members(ranges((np.cumsum(lengths) - lengths)[order], lengths[order]), bounds)


def read_training(job: Job) -> Training:
    """Copy the job's rows."""
    _check_memory(job, job.source.n_rows or 0, 1)
    chunk, is_weighted = all_groups(job, cuts_groups=True), job.spec.weights is not None
    _check_memory(job, chunk.n_rows, chunk.n_groups)
    origin = choose_origin(job, chunk.rows)
    wanted = slice(not is_weighted, None)
    matrix, is_finite = gather(chunk.parts, origin.shifts, wanted, job.threads)
    lengths = np.concatenate([np.arange(0), *(sizes_of(part.bounds) for part in chunk.parts)])
    first_target = is_weighted + job.design.n_columns - 2
    rows = row_numbers(chunk.n_rows)
    return Training(
        matrix[is_weighted:first_target],
        matrix[first_target:],
        matrix[0] if is_weighted else np.empty(0),
        chunk.order() if chunk.places else rows,
        _members_of(rows, chunk.groups, lengths, chunk.n_groups),
        chunk.keys,
        origin,
        is_finite,
    )


def _sample(
    training: Training, frequency: bool, targets: Ints, members: Members, is_infinite: Flags | None
) -> Sample:
    sizes = sizes_of(members.bounds)
    counts = training.weights if frequency else np.empty(0)
    n: Any = (
        np.bincount(members.groups(), counts[members.rows], len(sizes))
        if frequency
        else sizes * 1.0
    )
    is_finite = np.ones(len(sizes), bool)
    if is_infinite is not None and is_infinite.any():
        is_finite = sizes_of(members.kept(is_infinite[members.rows]).bounds) == 0
        members = members.kept(np.repeat(is_finite, sizes))
    means = training.targets if len(targets) == len(training.targets) else training.targets[targets]
    voters = Voters(means, np.empty((1, 0)), counts, training.weights)
    return Sample(targets, members, voters, n, sizes_of(training.members.bounds) - sizes, is_finite)


def find_samples(training: Training, frequency: bool) -> list[Sample]:
    """Drop each target's null rows, and bring together the targets that are left alike."""
    members, weights = training.members, training.weights
    if training.is_finite:
        members = members if weights.all() else members.kept(weights[members.rows] > 0)
        return [_sample(training, frequency, np.arange(len(training.targets)), members, None)]
    is_known = weights > 0 if len(weights) else np.ones(len(training.input_rows), bool)
    is_infinite = np.isinf(weights) if len(weights) else ~is_known
    for column in training.coordinates:
        is_known &= ~np.isnan(column)
        is_infinite |= np.isinf(column)
    alike: dict[bytes, list[int]] = {}
    for target, values in enumerate(training.targets):
        marks = [is_known & ~np.isnan(values), is_known & np.isinf(values)]
        alike.setdefault(np.packbits(marks).tobytes(), []).append(target)
    return [
        _sample(
            training,
            frequency,
            np.array(targets),
            members.kept((is_known & ~np.isnan(training.targets[targets[0]]))[members.rows]),
            is_infinite | np.isinf(training.targets[targets[0]]),
        )
        for targets in alike.values()
    ]
