"""From a call's arguments to its source and its model."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.bundles import BUNDLE, FEWEST_BUNDLED
from fastols.data.columns.comparisons import has_own_order
from fastols.data.columns.rows import decoded
from fastols.data.columns.text import TextOptions
from fastols.data.dask import DaskRunner
from fastols.data.grouping.chunks import Grouping
from fastols.data.sources.arrays import from_arrays
from fastols.data.sources.base import Source
from fastols.data.sources.opening import open_source
from fastols.data.sources.paths import names_files
from fastols.data.sources.reading import Reading, check_array_options, check_reading, names_in
from fastols.data.sources.schema import SchemaView, conform, with_dates, with_order
from fastols.errors import ArgumentError, FormulaError, check_choice
from fastols.spec.checks import check_weights, column_names, one_column
from fastols.spec.execution import Execution, thread_count
from fastols.spec.formula.column_checks import possible_dates
from fastols.spec.formula.designing import design_for
from fastols.spec.formula.learnt import Learnt
from fastols.spec.formula.parse import (
    Parsed,
    absorbed_in,
    column_atom,
    listed_targets,
    parse,
    parse_right_side,
)
from fastols.spec.formula.shifts import with_shifts
from fastols.spec.formula.survey import Survey
from fastols.spec.model import ModelSpec
from fastols.spec.options import ModelArguments
from fastols.spec.roles import columns_of, named_effects, numbered, spread

_RUN_OPTIONS = ("client", "threads", "progress")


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


def _many_targets(formula: str, source: Source) -> tuple[list[str], str]:
    """Take a long list of columns off a formula's left side, so that it goes the way of `y=`."""
    if formula.count("+") + 1 >= FEWEST_BUNDLED:
        names, right_side = listed_targets(formula)
        if len(source.places.keys() & names) == len(names) >= FEWEST_BUNDLED:
            return names, right_side
    return [], formula


def _for_dot(source: Source, taken: set[str], targets: list[str], is_free: bool) -> Iterator[str]:
    """Give the columns that a dot stands for, or else the others. Most formulas never ask."""
    used = {*taken, *targets}
    free = dict.fromkeys(name for name in source.free_names if name not in used)
    yield from free if is_free else (name for name in source.names if name not in free)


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
    if y is None:
        targets, formula = _many_targets(formula, source)
    else:
        targets = column_names("y", y)
    free, reserved = (_for_dot(source, taken, targets, is_free) for is_free in (True, False))
    if y is None and not targets:
        parsed = parse(formula, free, reserved)
    else:
        atoms = _additive({}, _named(targets, source, True), None).targets
        parsed = parse_right_side(formula, free, reserved)._replace(targets=atoms)
    if intercept not in (None, parsed.intercept) and not parsed.absorbed:
        raise ArgumentError(
            "A formula sets its own intercept: write '0 +' to have none, and leave out intercept=."
        )
    return parsed


def _controls(controls: Any, source: Source) -> Parsed:
    if isinstance(controls, str) and "~" in controls:
        return parse_right_side(controls.partition("~")[2], (), source.names)
    return _additive(dict.fromkeys(column_names("controls", controls)), {}, None)


class _Described(NamedTuple):
    """The data of a call, and the part that each of its columns plays."""

    source: Source
    parsed: Parsed
    controls: Parsed | None
    grouping: Grouping
    roles: dict[str, str]  # with the weights


def _of_arrays(model: ModelArguments, roles: dict[str, Any], reading: Reading) -> _Described:
    if model.x is None or model.y is None:
        raise ArgumentError(
            "Pass data with a formula or with y= and x=, or pass arrays as both x= and y=."
        )
    arrays = from_arrays(model.x, model.y, model.by, roles, model.controls)
    names = {role: role for role in roles}
    effects = [(name,) for name in columns_of("absorb", names)]
    return _Described(
        SchemaView(arrays.source, reading.text),
        _additive(arrays.predictors, arrays.targets, model.intercept).absorbing(effects),
        None if model.controls is None else _additive(arrays.controls, {}, None),
        Grouping(tuple(arrays.keys), arrays.n_stacks),
        names,
    )


def _label_columns(formula: Any, absorb: Any, roles: Mapping[str, Any]) -> list[str]:
    """List the columns beside the keys whose spelling matters, as it does in `01` and `1`."""
    effects = absorbed_in(formula) if isinstance(formula, str) else getattr(formula, "absorbed", ())
    if absorb is not None:  # the data has yet to show which of its two readings holds
        effects += named_effects(absorb, None) + named_effects(absorb, ())
    unit = column_names("unit", roles.get("unit"))
    return [*itertools.chain(*effects), *columns_of("cluster", roles), *unit]


def _mentioned(formula: Any, model: ModelArguments) -> frozenset[str]:
    """Guess the columns of a call, which can be checked only once the data is open."""
    if isinstance(formula, Parsed):
        formula = [*formula.columns(), *formula.absorbed_columns()]
    arguments = [model.y, model.x, model.by, model.weights, model.controls, *model.roles.values()]
    names: set[str] = set()
    for argument in (formula, *arguments):
        if isinstance(argument, str):
            names |= names_in(argument)
        elif isinstance(argument, list | tuple):
            names.update(name for name in argument if isinstance(name, str))
    return frozenset(names)


def _refuse_panel_parts(parsed: Parsed) -> None:
    if parsed.absorbed:
        dummies = ":".join(f"C({name})" for name in parsed.absorbed[0])
        raise FormulaError(
            "Only ols absorbs effects, since taking them out beforehand is exact only for one "
            f"least-squares fit of all the rows. Write them as dummies, such as {dummies}, or fit "
            "each level apart with by=."
        )
    if parsed.n_endogenous:
        raise FormulaError(
            "Only ols takes instruments, since its two stages are consistent only for one "
            "least-squares fit of given terms. Use ols, or leave out the brackets."
        )


def _of_data(
    data: Any, formula: Any, model: ModelArguments, roles: dict[str, Any], reading: Reading
) -> _Described:
    if isinstance(data, str) and "~" in data[1:] and not isinstance(formula, str | Parsed | None):
        raise ArgumentError("The data comes first and the formula second: ols(data, 'y ~ x').")
    keys = column_names("by", model.by)
    absorb = roles.pop("absorb", None)
    labels = frozenset([*keys, *_label_columns(formula, absorb, roles)])
    source = open_source(data, reading._replace(labels=labels))
    effects = () if absorb is None else named_effects(absorb, source.names)
    source.check_names(keys)
    names = {role: one_column(role, value, source) for role, value in roles.items()}
    controls = None if model.controls is None else _controls(model.controls, source)
    if isinstance(formula, Parsed):
        parsed = formula
    elif formula is None:
        parsed = _of_columns(model.y, model.x, model.intercept, source, model.many)
    else:
        taken = {*keys, *names.values(), *(controls.columns() if controls else ())}
        taken.update(*effects)
        parsed = _of_formula(formula, model.y, model.x, model.intercept, source, taken)
    if (parsed := parsed if isinstance(formula, Parsed) else parsed.absorbing(effects)).absorbed:
        source.check_names(parsed.absorbed_columns())
        names |= numbered("absorb", parsed.absorbed_columns())
    return _Described(source, parsed, controls, Grouping(tuple(keys)), names)


class Request(NamedTuple):
    """A checked call, whose formula has yet to learn from the data."""

    source: Source
    parsed: Parsed
    controls: Parsed | None
    text: TextOptions
    grouping: Grouping
    weights: str | None
    frequency: bool
    roles: dict[str, str]
    execution: Execution
    earlier: Learnt | None  # from the rows that these are to join

    def _key_order(self, name: str) -> pa.Array | None:
        if not has_own_order(self.source.types(name)[0]):
            return None
        chunks = next(self.source.preview([name])).columns[name].chunks
        return decoded(chunks[0].dictionary) if chunks else None

    def learn(self) -> ModelSpec:
        """Learn the formula's levels and transforms, and give the model."""
        source, keys = self.source, self.grouping.stored_names
        survey = Survey(
            source, self.execution, keys, counts=self.weights if self.frequency else None
        )
        design = design_for(
            self.parsed, self.text, survey, [*keys, *self.roles.values()], self.earlier
        )
        fields = [pa.field(name, source.input_type(name)) for name in self.grouping.names]
        orders = {name: order for name in keys if (order := self._key_order(name)) is not None}
        return ModelSpec(
            self.parsed,
            design,
            self.grouping,
            fields,
            orders,
            self.weights,
            self.frequency,
            self.roles,
        )

    def local(self, function: str) -> "Request":
        """Refuse a client, for a function that needs its rows together."""
        if self.execution.dask:
            raise ArgumentError(
                f"{function} needs each group's rows together, so it takes no client=. Submit a "
                "call for each partition of the keys."
            )
        return self


def make_request(
    data: Any,
    formula: str | Parsed | None,
    model: ModelArguments,
    options: Mapping[str, Any],
    earlier: Learnt | None = None,
    *,
    takes_panel_parts: bool = False,
) -> Request:
    """Check a call's arguments. If its rows are to join `earlier` ones, they take their kinds.

    Absorbed effects and instruments are refused in a new model, unless the caller takes them.
    """
    read_options = {name: value for name, value in options.items() if name not in _RUN_OPTIONS}
    threads, texts = thread_count(options.get("threads")), earlier and earlier.text_columns
    reading = check_reading(**read_options)._replace(threads=threads, texts=texts or frozenset())
    check_choice("weight_kind", model.weight_kind, ("variance", "frequency"))
    if model.intercept is not None:
        if not isinstance(model.intercept, bool | np.bool_):
            raise ArgumentError(f"intercept must be True or False, not {model.intercept!r}.")
        model = model._replace(intercept=bool(model.intercept))
    given = {"weights": model.weights, **model.roles}
    given = {role: value for role, value in given.items() if value is not None}
    given = spread(given, model.x, data is not None)
    if data is not None:
        if names_files(data) and options.get("client") is None:
            reading = reading._replace(expected=_mentioned(formula, model))
        source, parsed, controls, grouping, roles = _of_data(data, formula, model, given, reading)
    elif formula is None:
        check_array_options(read_options)
        source, parsed, controls, grouping, roles = _of_arrays(model, given, reading)
    else:
        raise ArgumentError(
            "A formula names columns, so pass the table that has them as the first argument."
        )
    for part in () if takes_panel_parts or earlier else filter(None, (parsed, controls)):
        _refuse_panel_parts(part)
    text, others = reading.text, [*grouping.stored_names, *roles.values()]
    atoms = [*parsed.atoms(), *(controls.atoms() if controls else ())]
    source = with_shifts(source, atoms, grouping, roles, text, options.get("client"))
    source.check_names([*parsed.columns(), *(controls.columns() if controls else ())])
    if earlier:
        source, kinds = conform(source, earlier.kinds, [*parsed.columns(), *others], text)
        earlier = replace(earlier, kinds=kinds)
    else:
        dated = [
            name for part in (parsed, controls) if part for name in possible_dates(part, source)
        ]
        source = with_dates(source, dated, text)
        source = with_order(source, roles["order_by"], text) if "order_by" in roles else source
    for name in others:
        source.types(name)  # files may disagree
    if (weights := roles.pop("weights", None)) is not None:
        check_weights(weights, source)
    frequency = weights is not None and model.weight_kind == "frequency"
    execution = Execution(
        threads, options.get("progress"), DaskRunner.of(options.get("client"), source)
    )
    return Request(
        source, parsed, controls, text, grouping, weights, frequency, roles, execution, earlier
    )
