"""The one way to describe a job: checks the arguments that every entry point shares."""

import numbers
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.dask import Cluster
from fastols.data.columns.bundles import BUNDLE, FEWEST_BUNDLED
from fastols.data.columns.numbers import is_numeric
from fastols.data.columns.rows import plain_type
from fastols.data.columns.text import TextOptions
from fastols.data.grouping.chunks import Grouping
from fastols.data.sources.arrays import from_arrays
from fastols.data.sources.base import Source
from fastols.data.sources.opening import open_source
from fastols.data.sources.reading import ReadOptions, check_array_options, check_reading
from fastols.data.sources.schema import SchemaView, conform, with_dates, with_order
from fastols.engine.machine import usable_cores
from fastols.errors import ArgumentError, ColumnError, check_choice
from fastols.fitting.job import Job
from fastols.spec.formula.column_checks import possible_dates
from fastols.spec.formula.designing import design_for
from fastols.spec.formula.learnt import Learnt
from fastols.spec.formula.parse import Parsed, column_atom, parse, parse_right_side
from fastols.spec.formula.survey import Survey


class JobOptions(ReadOptions, total=False):
    """The arguments that every entry point takes. `ols` describes them."""

    y: Any
    x: Any
    by: Any
    weights: Any
    weight_kind: str
    intercept: bool | None
    client: Any
    threads: int | None
    progress: bool | None


def whole_number(argument: str, value: Any, least: int) -> int:
    """Refuse a value that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{argument} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def check_level(level: Any, argument: str = "level") -> float:
    """Refuse a level that is not a probability."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ArgumentError(
            f"{argument} must lie between 0 and 1, such as 0.95 or 0.05, not {level!r}."
        )
    return float(level)


def thread_count(threads: Any) -> int:
    """Give the threads to use: those asked for, else `FASTOLS_THREADS`, else the usable cores."""
    if threads is not None:
        return whole_number("threads", threads, 1)
    if text := os.environ.get("FASTOLS_THREADS", "").strip():
        return whole_number("FASTOLS_THREADS", int(text) if text.isdecimal() else text, 1)
    return usable_cores()


def column_names(argument: str, value: Any) -> list[str]:
    """Give an argument that names one column or several as a list."""
    if value is None:
        return []
    names = [value] if isinstance(value, str) or not hasattr(value, "__len__") else value
    if not all(issubclass(kind, str) for kind in set(map(type, names))):
        raise ArgumentError(
            f"With data, {argument}= takes column names, as text. "
            "To use an array, add it to the data as a column, or pass only arrays."
        )
    names = list(map(str, names))
    if len(set(names)) < len(names):
        raise ArgumentError(f"{argument}= names {Counter(names).most_common(1)[0][0]!r} twice.")
    return names


def one_column(argument: str, value: Any, source: Source) -> str:
    """Give the one column of the data that an argument names."""
    names = column_names(argument, value)
    if len(names) != 1:
        raise ArgumentError(f"{argument}= takes one column.")
    source.check_names(names)
    return names[0]


def check_weights(name: str, source: Source) -> None:
    """Refuse a column whose type cannot hold weights."""
    kind = source.types(name)[0]
    if not is_numeric(kind) or pa.types.is_temporal(plain_type(kind)):
        raise ColumnError(f"Column {name!r} has type {kind}, but a weight must be a number.")


def _additive(
    predictors: Mapping[str, tuple[str, ...] | None],
    targets: Mapping[str, tuple[str, ...] | None],
    intercept: bool | None,
) -> Parsed:
    terms = [(column_atom(*item),) for item in predictors.items()]
    return Parsed(
        tuple(map(column_atom, targets, targets.values())), tuple(terms), intercept is not False
    )


def _named(names: list[str], source: Source, may_bundle: bool) -> dict[str, tuple[str, ...] | None]:
    if may_bundle and len(names) >= FEWEST_BUNDLED:
        source.check_names(names)
        if source.bundle(names):
            return {BUNDLE: tuple(names)}
    return dict.fromkeys(names)


def _of_columns(y: Any, x: Any, intercept: bool | None, source: Source, many: str) -> Parsed:
    if y is None or x is None:
        raise ArgumentError(
            "Describe the model with a formula such as 'y ~ a + b', or with both y= and x=."
        )
    predictors, targets = (
        _named(column_names(side, names), source, side == many)
        for side, names in (("x", x), ("y", y))
    )
    return _additive(predictors, targets, intercept)


def _of_formula(
    formula: Any, y: Any, x: Any, intercept: bool | None, source: Source, taken: set[str]
) -> Parsed:
    if not isinstance(formula, str):
        raise ArgumentError(
            f"The formula must be text such as 'y ~ a + b', not a {type(formula).__name__}."
        )
    is_right_side = formula.lstrip().startswith("~")
    if x is not None or (y is not None and not is_right_side):
        raise ArgumentError(
            "Pass a formula, or y= and x=, but not both. y= can go with a right side, as '~ a * b'."
        )
    targets = column_names("y", y)
    taken = taken | set(targets)
    free = dict.fromkeys(name for name in source.free_names if name not in taken)
    reserved = (name for name in source.names if name not in free)
    if y is None:
        parsed = parse(formula, list(free), reserved)
    else:
        atoms = _additive({}, _named(targets, source, True), None).targets
        parsed = parse_right_side(formula, list(free), reserved)._replace(targets=atoms)
    if intercept not in (None, parsed.intercept):
        raise ArgumentError(
            "A formula sets its own intercept: write '0 +' to have none, and leave out intercept=."
        )
    return parsed


class Request(NamedTuple):
    """A checked call, whose formula has yet to learn from the data."""

    source: Source
    parsed: Parsed
    text: TextOptions
    grouping: Grouping
    weights: str | None
    frequency: bool
    threads: int
    progress: bool | None
    roles: dict[str, str]
    controls: Parsed | None
    cluster: Cluster | None

    earlier: Learnt | None = None  # from the rows that these are to join

    def job(self) -> Job:
        """Learn the formula's levels and transforms."""
        if self.controls is not None:
            raise ArgumentError("Only scan takes controls=. Add them to the predictors.")
        source, parsed = self.source, self.parsed
        survey = Survey(
            source, self.threads, self.progress, self.cluster, self.grouping.stored_names
        )
        others = [*self.grouping.stored_names, *self.roles.values()]
        return Job(
            source,
            parsed,
            design_for(parsed, self.text, survey, others, self.earlier),
            self.grouping,
            [pa.field(name, source.input_type(name)) for name in self.grouping.names],
            self.weights,
            self.frequency,
            self.threads,
            self.progress,
            self.cluster,
            self.roles,
        )

    def local(self, function: str) -> "Request":
        """Refuse a client, for a function that needs its rows together."""
        if self.cluster:
            raise ArgumentError(
                f"{function} needs each group's rows together, so it takes no client=. Submit a "
                "call for each partition of the keys."
            )
        return self


def _controls(controls: Any) -> Parsed:
    if isinstance(controls, str) and "~" in controls:
        return parse_right_side(controls.partition("~")[2], ())
    return _additive(dict.fromkeys(column_names("controls", controls)), {}, None)


def make_request(
    data: Any,
    formula: str | None,
    *,
    y: Any = None,
    x: Any = None,
    by: Any = None,
    weights: Any = None,
    weight_kind: str = "variance",
    intercept: bool | None = None,
    client: Any = None,
    model: Parsed | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    roles: Mapping[str, Any] | None = None,
    controls: Any = None,
    many: str = "y",
    earlier: Learnt | None = None,
    **read_options: Any,
) -> Request:
    """Check a call's arguments.

    `roles` holds the entry point's other columns. `many` is the argument that may name thousands.
    """
    reading = check_reading(**read_options)
    check_choice("weight_kind", weight_kind, ("variance", "frequency"))
    if intercept is not None and not isinstance(intercept, bool | np.bool_):
        raise ArgumentError(f"intercept must be True or False, not {intercept!r}.")
    intercept = None if intercept is None else bool(intercept)
    n_threads, text = thread_count(threads), reading.text
    given = {
        role: value
        for role, value in {"weights": weights, **(roles or {})}.items()
        if value is not None
    }
    if data is None:
        if formula is not None:
            raise ArgumentError(
                "A formula names columns, so pass the table that has them as the first argument."
            )
        check_array_options(read_options)
        if x is None or y is None:
            raise ArgumentError(
                "Pass data with a formula or with y= and x=, or pass arrays as both x= and y=."
            )
        source, predictors, targets, keys, n_stacks, fixed = from_arrays(x, y, by, given, controls)
        source = SchemaView(source, text)
        held = None if controls is None else _additive(fixed, {}, None)
        names, parsed = {role: role for role in given}, _additive(predictors, targets, intercept)
    else:
        if isinstance(data, str) and "~" in data[1:] and not isinstance(formula, str | None):
            raise ArgumentError("The data comes first and the formula second: ols(data, 'y ~ x').")
        keys, n_stacks = column_names("by", by), None
        labels = frozenset([*keys, *column_names("cluster", given.get("cluster"))])
        texts = earlier.text_columns if earlier else frozenset()
        source = open_source(data, reading._replace(labels=labels, texts=texts, threads=n_threads))
        source.check_names(keys)
        names = {role: one_column(role, value, source) for role, value in given.items()}
        held = None if controls is None else _controls(controls)
        taken = {*keys, *names.values()}
        taken |= {
            name
            for term in (held.terms if held else ())
            for atom in term
            for name in atom.node.columns()
        }
        if model is not None:
            parsed = model
        elif formula is None:
            parsed = _of_columns(y, x, intercept, source, many)
        else:
            parsed = _of_formula(formula, y, x, intercept, source, taken)
    source.check_names(parsed.columns())
    if earlier:
        used = [*parsed.columns(), *keys, *names.values()]
        source, kinds = conform(source, earlier.kinds, used, text)
        earlier = replace(earlier, kinds=kinds)
    else:
        source.check_names(held.columns() if held else ())
        dated = [name for part in (parsed, held) if part for name in possible_dates(part, source)]
        source = with_dates(source, dated, text)
        source = with_order(source, names["order_by"], text) if "order_by" in names else source
    for name in [*keys, *names.values()]:
        source.types(name)  # files may disagree
    weight_name = names.pop("weights", None)
    if weight_name is not None:
        check_weights(weight_name, source)
    frequency = weight_name is not None and weight_kind == "frequency"
    grouping = Grouping(tuple(keys), n_stacks)
    return Request(
        source,
        parsed,
        text,
        grouping,
        weight_name,
        frequency,
        n_threads,
        progress,
        names,
        held,
        Cluster.of(client, source),
        earlier,
    )


def make_job(data: Any, formula: str | None, second_pass: str | None = None, **options: Any) -> Job:
    """Check a call's arguments, and learn its formula. `second_pass` says why it reads twice."""
    request = make_request(data, formula, **options)
    if second_pass:
        request.source.check_rereadable(second_pass)
    return request.job()
