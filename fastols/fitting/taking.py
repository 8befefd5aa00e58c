"""Finds the models that `take` names, and gives the job of their groups."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.kinds import canonical_type, kind_of
from fastols.data.columns.rows import Rows, decoded, join_rows, one_array
from fastols.data.columns.values import from_python
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Grouping
from fastols.data.sources.locations import Location
from fastols.data.sources.opening import open_source
from fastols.data.sources.reading import check_reading
from fastols.data.sources.views import GroupView, StackView
from fastols.errors import ArgumentError, UnknownKeyError, listing
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels, Taken
from fastols_kernels.layout import Ints


def _columns_of_table(table: Any, labels: Labels) -> tuple[list[pa.Array], list[str] | None]:
    """Give a table's key columns, and its targets if it has them."""
    source = open_source(table, check_reading())
    # A result's table renames a key whose name it needs.
    names = [
        f"{field.name}_key" if f"{field.name}_key" in source.names else field.name
        for field in labels.fields
    ]
    names = names[:-1] if labels.variants and names[-1] not in source.names else names
    has_targets = "target" in source.names and "target" not in names
    source.check_names(names)
    rows = join_rows(list(source.read([*names, *["target"] * has_targets], 1)))
    targets = one_array(rows.columns["target"]).to_pylist() if has_targets else None
    return [decoded(one_array(rows.columns[name])) for name in names], targets


def _columns_of_list(keys: list[Any], labels: Labels) -> tuple[list[pa.Array], list[str] | None]:
    """Give the same from keys as `[key]` takes them."""
    n_keys = len(labels.fields)
    tuples = [key if isinstance(key, tuple) else (key,) for key in keys]
    (length, *others) = set(map(len, tuples)) or {n_keys}
    if others or not n_keys - bool(labels.variants) <= length <= n_keys + 1:
        names = [field.name for field in labels.fields]
        raise UnknownKeyError(
            f"Each key gives a value for each of {listing([*names, 'target'])}; the last is "
            "optional, but in all keys alike."
        )
    columns = []
    for at, (field, known) in enumerate(zip(labels.fields[:length], labels.keys, strict=False)):
        values = [key[at] for key in tuples]
        try:
            column, is_foreign = from_python(values, known, kind_of(canonical_type(field.type)))
        except (pa.ArrowException, TypeError, ValueError, OverflowError):
            is_foreign = np.ones(1, bool)
        if is_foreign.any():
            for key in keys:
                labels.select(key)  # which says what is wrong with the first bad one
            raise UnknownKeyError(f"Give every value of {field.name} in one type.")
        columns.append(column)
    return columns, [key[-1] for key in tuples] if length > n_keys else None


def _groups_named(columns: list[pa.Array], labels: Labels, n_rows: int) -> Ints:
    """Give a row of groups for each key. One with no value of a last setting has them all."""
    is_short = len(columns) < len(labels.fields)
    known, size = (labels.data_keys, len(labels.variants)) if is_short else (labels.keys, 1)
    groups = np.zeros(n_rows, np.int64)
    if columns and n_rows:
        places, distinct = keying.rank(columns)
        names = [field.name for field in labels.fields[: len(columns)]]
        groups = keying.find(names, distinct, known)[places]
        for row in np.flatnonzero(groups < 0)[:1]:
            pairs = (
                f"{name} = {key[row].as_py()!r}" for name, key in zip(names, columns, strict=True)
            )
            raise UnknownKeyError(f"No model has {', '.join(pairs)}. The table `keys` lists them.")
    return groups[:, None] * size + np.arange(size)


def find_taken(keys: Any, labels: Labels) -> Taken:
    """Find the models of a list of keys, or of a table of them."""
    is_file = isinstance(keys, os.PathLike | Location)
    if (
        is_file
        or isinstance(keys, Mapping)
        or hasattr(keys, "columns")
        or hasattr(keys, "read_next_batch")
    ):
        columns, targets = _columns_of_table(keys, labels)
    elif isinstance(keys, Iterable) and not isinstance(keys, str | bytes):
        columns, targets = _columns_of_list(list(keys), labels)
    else:
        raise ArgumentError(f"take needs a list of keys or a table of them, not {keys!r}.")
    n_targets, n_variants = len(labels.targets), max(len(labels.variants), 1)
    groups = _groups_named(columns, labels, len(columns[0]) if columns else len(targets or [0]))
    places = np.arange(n_targets)[None, :]
    if targets:
        numbers = {target: place for place, target in enumerate(labels.targets)}
        for target in set(targets) - set(numbers):
            raise UnknownKeyError(f"No model has the target {target!r}.")
        places = np.array([numbers[target] for target in targets])[:, None]
    models = np.unique(groups[:, :, None] * n_targets + places[:, None, :])
    groups, places = np.unique(models // n_targets), np.unique(places)
    variants = np.unique(groups % n_variants) if len(groups) else np.arange(n_variants)
    n_whole = len(np.unique(groups // n_variants)) * len(variants) * len(places)
    if (
        len(models) != n_whole
        or 1 < len(places) < n_targets
        or not (len(models) or labels.data_keys)
    ):
        raise ArgumentError(
            "Every group that is taken must keep the same models, with one target or all. Give the "
            "groups' keys alone, or take one target at a time."
        )
    chosen = replace(
        labels,
        keys=keying.take(labels.keys, groups),
        targets=[labels.targets[place] for place in places],
        variants=tuple(labels.variants[at] for at in variants) if labels.variants else (),
    )
    return Taken(models, chosen)


class _GroupsView(GroupView):
    """The rows of some groups."""

    def _matches(self, rows: Rows) -> Ints:
        if not rows.n_rows:
            return np.arange(0)
        places, distinct = keying.rank_by_runs(self._grouping.keys_of(rows))
        return np.flatnonzero((keying.locate(distinct, self._key) >= 0)[places])


def _for_groups(job: Job, keys: Sequence[pa.Array], targets: Sequence[str]) -> Job:
    grouping, learnt = Grouping(job.spec.grouping.names), job.design.learnt.for_groups(keys)
    source = StackView(job.source, job.spec.grouping) if job.spec.grouping.n_stacks else job.source
    design = replace(job.design.for_targets(targets), learnt=learnt)
    spec = job.spec._replace(design=design, grouping=grouping)
    return replace(job, spec=spec, source=_GroupsView(source, grouping, keys))


def job_of(job: Job, key: Any, labels: Labels) -> Job:
    """Give the job of the models that a key chose, as if their rows were all the data."""
    if isinstance(key, Taken) and job.spec.grouping.names:
        return _for_groups(job, labels.data_keys, labels.targets)
    return job.for_group(labels.data_keys, labels.targets)
