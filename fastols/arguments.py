"""The one way to describe a job: checks the arguments that every entry point shares."""

import numbers
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from fastols.data.arrays import from_arrays
from fastols.data.numbers import is_numeric
from fastols.data.rows import plain_type
from fastols.data.sources import Source, open_source
from fastols.data.text import text_options
from fastols.data.windows import Grouping
from fastols.errors import ArgumentError, ColumnError, check_choice
from fastols.formula.design import make_design
from fastols.formula.learning import Survey, learn
from fastols.formula.parse import Parsed, column_atom, parse
from fastols.job import Job


class JobOptions(TypedDict, total=False):
    """The arguments that every entry point takes. `ols` describes them."""

    y: Any
    x: Any
    by: Any
    weights: Any
    weight_kind: str
    intercept: bool | None
    missing: Any
    decimal: str | None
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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def column_names(argument: str, value: Any) -> list[str]:
    """Give an argument that names one column or several as a list."""
    if value is None:
        return []
    names = [value] if isinstance(value, str) or not hasattr(value, "__len__") else value
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            f"With data, {argument}= takes column names, as text. "
            "To use an array, add it to the data as a column, or pass only arrays."
        )
    names = [str(name) for name in names]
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
    terms, target_atoms = (
        tuple(column_atom(name)._replace(labels=labels) for name, labels in side.items())
        for side in (predictors, targets)
    )
    return Parsed(target_atoms, tuple((atom,) for atom in terms), intercept is not False)


def _model(formula: Any, y: Any, x: Any, intercept: bool | None, free: Sequence[str]) -> Parsed:
    if formula is None:
        if y is None or x is None:
            raise ArgumentError(
                "Describe the model with a formula such as 'y ~ a + b', or with both y= and x=."
            )
        return _additive(
            dict.fromkeys(column_names("x", x)), dict.fromkeys(column_names("y", y)), intercept
        )
    if not isinstance(formula, str):
        raise ArgumentError(
            f"The formula must be text such as 'y ~ a + b', not a {type(formula).__name__}."
        )
    if y is not None or x is not None:
        raise ArgumentError("Pass a formula, or y= and x=, but not both.")
    parsed = parse(formula, free)
    if intercept not in (None, parsed.intercept):
        raise ArgumentError(
            "A formula sets its own intercept: write '0 +' to have none, and leave out intercept=."
        )
    return parsed


def make_job(
    data: Any,
    formula: str | None,
    *,
    y: Any = None,
    x: Any = None,
    by: Any = None,
    weights: Any = None,
    weight_kind: str = "variance",
    intercept: bool | None = None,
    missing: Any = None,
    decimal: str | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    roles: Mapping[str, Any] | None = None,
    second_pass: str | None = None,
    keeps_levels: bool = False,
    **unknown: Any,
) -> Job:
    """Check a call's arguments, and learn its formula's levels and transforms.

    `roles` holds the entry point's other columns. `second_pass` says why it will read twice.
    """
    if unknown:
        raise ArgumentError(
            f"This function takes no {next(iter(unknown))}=. Its help lists the arguments."
        )
    check_choice("weight_kind", weight_kind, ("variance", "frequency"))
    if intercept is not None and not isinstance(intercept, bool | np.bool_):
        raise ArgumentError(f"intercept must be True or False, not {intercept!r}.")
    intercept = None if intercept is None else bool(intercept)
    n_threads, text = thread_count(threads), text_options(missing, decimal)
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
        if x is None or y is None:
            raise ArgumentError(
                "Pass data with a formula or with y= and x=, or pass arrays as both x= and y=."
            )
        source, predictors, targets, keys, n_stacks = from_arrays(x, y, by, given)
        names, parsed = {role: role for role in given}, _additive(predictors, targets, intercept)
    else:
        if isinstance(data, str) and "~" in data[1:] and not isinstance(formula, str | None):
            raise ArgumentError("The data comes first and the formula second: ols(data, 'y ~ x').")
        source, keys, n_stacks = open_source(data), column_names("by", by), None
        source.check_names(keys)
        names = {role: one_column(role, value, source) for role, value in given.items()}
        taken = {*keys, *names.values()}
        parsed = _model(
            formula, y, x, intercept, [name for name in source.free_names if name not in taken]
        )
    for name in [*keys, *names.values()]:
        source.types(name)  # files may disagree
    weight_name = names.pop("weights", None)
    if weight_name is not None:
        check_weights(weight_name, source)
    if second_pass:
        source.check_rereadable(second_pass)
    parsed = parsed._replace(keeps_levels=keeps_levels)
    design = make_design(parsed, source, learn(parsed, text, Survey(source, n_threads, progress)))
    frequency = weight_name is not None and weight_kind == "frequency"
    return Job(
        source,
        parsed,
        design,
        Grouping(tuple(keys), n_stacks),
        weight_name,
        frequency,
        n_threads,
        progress,
        names,
    )
