"""Checks the rows to predict against the model, and makes a job of them."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats, check_numeric
from fastols.data.columns.rows import Rows, join_rows, type_of
from fastols.data.columns.text import TextOptions
from fastols.data.dask import DaskRunner
from fastols.data.grouping.chunks import Grouping
from fastols.data.sources.arrays import as_array, from_arrays
from fastols.data.sources.base import MemorySource, Source, check_same_labels
from fastols.data.sources.opening import open_source
from fastols.data.sources.paths import names_files
from fastols.data.sources.reading import Reading, check_array_options, check_reading
from fastols.data.sources.schema import SchemaView, conform
from fastols.errors import ArgumentError, ColumnError, listing
from fastols.fitting.job import Job
from fastols.spec.checks import check_weights, one_column
from fastols.spec.formula.column_checks import check_new_types
from fastols.spec.formula.shifts import first_shifted, with_shifts

_MOST_LABELS = 2**16


def _input_labels(job: Job) -> dict[str, tuple[str, ...] | None]:
    """Give the model's input columns, with the labels of one that is a matrix."""
    labels = {
        atom.node.value: atom.labels
        for term in job.spec.parsed.terms
        for atom in term
        if atom.labels is not None
    }
    return {name: labels.get(name) for name in job.design.predictor_inputs}


def _whole(source: Source, names: list[str]) -> Rows:
    return join_rows(list(source.read(names, 1)))


def _from_matrix(job: Job, x: Any, by: Any, weights: Any) -> tuple[Source, Grouping]:
    """Name a bare array's columns after the model's inputs, in order."""
    if atom := first_shifted(job.design.predictor_atoms):
        raise ArgumentError(f"{atom.name} follows periods, so pass the new rows as a table.")
    inputs = _input_labels(job)
    names = [
        label
        for name, labels in inputs.items()
        for label in ((name,) if labels is None else labels)
    ]
    check_same_labels({"x": x, "by": by, "weights": weights})
    x = as_array("x", x, may_be_text=True)
    is_lone_column = getattr(x, "ndim", 1) == 1 and list(inputs.values()) == [None]
    if getattr(x, "ndim", 1) == 1 and not is_lone_column:
        check_numeric("x", type_of(x), "an array of predictors")
        x = as_floats(x)[None, :] if len(x) == len(names) > 1 else as_floats(x)[:, None]
    if not is_lone_column and x.shape[-1] != len(names):
        raise ColumnError(
            f"x has {x.shape[-1]} columns, but the model needs {len(names)}: {listing(names)}."
        )
    source, _, _, keys, n_stacks, _ = from_arrays(x, None, by, {"weights": weights})
    if len(keys) != len(job.spec.grouping.names):
        needs = (
            "by= with each row's key, or x with a stack for each model"
            if job.spec.grouping.names
            else "neither by= nor stacks"
        )
        raise ArgumentError(f"This fit takes {needs}.")
    given = _whole(source, list(source.names))
    matrix = given.columns.pop("x0" if is_lone_column else "x")
    columns = dict(zip(job.spec.grouping.names, map(given.columns.pop, keys), strict=True))
    for index, (name, labels) in enumerate(inputs.items()):
        columns[name] = matrix if is_lone_column or labels is not None else matrix[:, index]
    grouping = Grouping(job.spec.grouping.names, n_stacks)
    if n_stacks and job.design.learnt.key_names:  # each row needs its key, to find its transforms
        columns[grouping.names[0]] = pa.chunked_array(grouping.keys_of(given))
    source = MemorySource.of(columns | given.columns, given.n_rows)
    return SchemaView(source, job.design.learnt.text), grouping


def _as_one_row(series: Any, job: Job) -> Any:
    """Give a pandas Series whose labels are the model's inputs as a row, and any other as it is."""
    names = [label for name, labels in _input_labels(job).items() for label in labels or (name,)]
    row = (
        {str(label): value for label, value in series.items()}
        if len(series) <= _MOST_LABELS
        else {}
    )
    is_named = series.index.dtype.kind not in "iu" or len(names) > 1
    if is_named and len(row) == len(series) and set(names) <= set(row):
        return [row]
    if len(names) > 1 and list(series.index) != list(range(len(names))):
        raise ColumnError(
            f"A Series is one new row, so its labels must include {listing(names)}, but they are "
            f"{listing(list(series.index[:20]))}."
        )
    return series


def _from_table(job: Job, data: Any, reading: Reading) -> Source:
    """Open a table, and gather its columns into a matrix if the model was fitted to one."""
    source = open_source(data, reading._replace(texts=job.design.learnt.text_columns))
    for name, labels in _input_labels(job).items():
        if labels is not None:
            source.check_names(labels)
            rows = _whole(source, list(source.names))
            return MemorySource.of(
                {
                    **rows.columns,
                    name: np.column_stack([as_floats(rows.columns[label]) for label in labels]),
                },
                rows.n_rows,
            )
    return source


def _with_shifts(job: Job, source: Source, grouping: Grouping, client: Any) -> Source:
    """Let new rows find their lags among themselves, by the fit's own steps."""
    learnt, roles, atoms = job.design.learnt, job.spec.roles, job.design.predictor_atoms
    if first_shifted(atoms) is None:
        return source
    if "order_by" not in roles:
        raise ArgumentError(
            "Each of these windows has its own key, so new rows cannot find their lags. Predict "
            "with the rolling fit, its latest(), or one window's [row]."
        )
    source.check_names([roles[role] for role in ("unit", "order_by") if role in roles])
    source, _ = conform(source, learnt.kinds, [roles["order_by"]], learnt.text)
    return with_shifts(source, atoms, grouping, roles, learnt.text, client, learnt.steps)


def with_remembered(options: Mapping[str, Any], text: TextOptions) -> dict[str, Any]:
    """Add to some read options the fit's way of reading text, where they give none."""
    remembered = {
        "missing": list(text.missing) if text.has_marks else None,
        "decimal": text.decimal if text.were_given else None,
        "date_format": text.date_format,
    }
    known = {name: value for name, value in remembered.items() if value is not None}
    return {
        **options,
        **{name: value for name, value in known.items() if options.get(name) is None},
    }


def prediction_job(
    job: Job,
    data: Any,
    x: Any,
    by: Any,
    weights: Any,
    with_noise: bool,
    keep: Sequence[str],
    client: Any,
    read_options: Mapping[str, Any],
) -> Job:
    """Give the job of predicting new rows. Weights matter only to an interval `with_noise`."""
    if (data is None) == (x is None):
        raise ArgumentError("Pass the rows to predict: a table, or an array as x=.")
    data = x if data is None else data
    data = _as_one_row(data, job) if hasattr(data, "iloc") and data.ndim == 1 else data
    reading = check_reading(**with_remembered(read_options, job.design.learnt.text))
    if reading.text != job.design.learnt.text:
        job = replace(job, spec=job.spec.with_learnt(text=reading.text))
    reading = reading._replace(
        threads=job.threads,
        labels=frozenset(keep) - {*job.design.inputs, job.spec.weights or ""},
        expected=frozenset(
            [*job.design.inputs, *job.spec.grouping.names, *keep] if client is None else ()
        ),
    )
    if isinstance(weights, numbers.Real):
        raise ArgumentError(
            "weights= takes a column's name, or an array with a weight for each row."
        )
    is_listed = isinstance(data, list | tuple) and not (
        data and (names_files(data) or isinstance(data[0], Mapping))
    )
    is_series = getattr(data, "ndim", 0) == 1 and not getattr(
        getattr(data, "dtype", None), "names", None
    )
    if is_listed or is_series or (isinstance(data, np.ndarray) and not data.dtype.names):
        check_array_options(read_options)
        source, grouping = _from_matrix(job, data, by, weights)
        weights = None if weights is None else "weights"
    else:
        if by is not None:
            raise ArgumentError("A table holds its own keys, so leave out by=.")
        source, grouping = _from_table(job, data, reading), Grouping(job.spec.grouping.names)
    if weights is None and with_noise and job.spec.weights is not None and not job.spec.frequency:
        if job.spec.weights not in source.names:
            raise ColumnError(
                "The fit is weighted, so a prediction interval needs each new row's weight. Add "
                f"the column {job.spec.weights!r}, or pass weights=."
            )
        weights = job.spec.weights
    name = one_column("weights", weights, source) if with_noise and weights is not None else None
    if name is not None:
        check_weights(name, source)
    source = _with_shifts(job, source, grouping, client)
    source.check_names([*job.design.predictor_inputs, *grouping.stored_names, *keep])
    learnt = job.design.learnt
    # A key or an order that is only copied is brought to its kind too.
    names = [
        *job.design.predictor_inputs,
        *grouping.stored_names,
        *set(keep) & {job.spec.roles.get("order_by")},
    ]
    source, kinds = conform(source, learnt.kinds, filter(None, names), learnt.text)
    job = job if kinds == learnt.kinds else replace(job, spec=job.spec.with_learnt(kinds=kinds))
    check_new_types(job.design.predictor_atoms, job.design.learnt, source)
    predicting = job.for_new_rows(source, grouping, name)
    is_shared = job.execution.dask and source.shards(1)
    dask = DaskRunner.of(client, source) or (job.execution.dask if is_shared else None)
    return replace(predicting, execution=job.execution._replace(dask=dask))
