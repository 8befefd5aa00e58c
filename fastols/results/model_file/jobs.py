"""A job without its rows, as JSON: the formula's terms, what it learnt, and the columns' roles."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import decoded
from fastols.data.columns.text import TextOptions
from fastols.data.grouping import keys as keying
from fastols.data.grouping.windows import Grouping
from fastols.data.sources.base import AbsentSource
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels, as_formula
from fastols.results.model_file.container import pack_array, unpack_array
from fastols.spec.arguments import thread_count
from fastols.spec.formula.design import make_design
from fastols.spec.formula.evaluate import Learnt
from fastols.spec.formula.levels import Seen, choose_levels
from fastols.spec.formula.moments import Moments
from fastols.spec.formula.parse import Atom, Parsed, unbundled
from fastols.spec.formula.syntax import MOST_DEGREE, OPERATIONS, Coding, Node


def _node(tree: list[Any]) -> Node:
    operation, value, operands = tree
    # Operations name NumPy functions, so a file must not be free to choose them.
    if operation not in OPERATIONS or (operation in ("poly", "powers") and value > MOST_DEGREE):
        raise ValueError(f"{operation!r} is not an operation that formulas have")
    if operation == "C":
        value = Coding(value[0], value[1], None if value[2] is None else tuple(value[2]))
    return Node(operation, value, tuple(map(_node, operands)))


def _atom(tree: list[Any]) -> Atom:
    return Atom(_node(tree[0]), str(tree[1]), None if tree[2] is None else tuple(tree[2]))


def _optional(convert: Any, value: Any) -> Any:
    return None if value is None else convert(value)


def describe_job(job: Job, labels: Labels) -> dict[str, Any]:
    """Describe all but the rows and the keys' values."""
    design, learnt = job.design, job.design.learnt
    keys = [
        {
            "name": field.name,
            "type": pack_array(pa.nulls(0, field.type)),
            "order": _optional(pack_array, labels.declared.get(field.name)),
        }
        for field in labels.fields
    ]
    factors = [
        {
            "node": node,
            "levels": pack_array(own.seen.values),
            "declared": _optional(pack_array, own.seen.declared),
            "is_ordered": own.seen.is_ordered,
        }
        for node, own in learnt.levels.items()
    ]
    return {
        "formula": as_formula(design, labels.targets),
        "model": unbundled(job.parsed)._asdict(),
        "terms": design.terms,
        "targets": labels.targets,
        "precision": design.precision,
        "keys": keys,
        "is_grouped": bool(job.grouping.names),
        "weights": job.weights,
        "frequency": job.frequency,
        "roles": job.roles,
        "text": learnt.text._asdict(),
        "factors": factors,
        "transforms": [{"node": node, **own._asdict()} for node, own in learnt.moments.items()],
    }


def _learnt(description: dict[str, Any]) -> Learnt:
    text = description["text"]
    learnt = Learnt(TextOptions(**{**text, "missing": tuple(text["missing"])}))
    for own in description["transforms"]:
        moments = Moments(own["n_values"], tuple(own["centres"]), tuple(own["spreads"]))
        learnt.moments[_node(own["node"])] = moments
    for own in description["factors"]:
        node, declared = _node(own["node"]), _optional(unpack_array, own["declared"])
        seen = Seen(unpack_array(own["levels"]), declared, own["is_ordered"])
        learnt.levels[node] = choose_levels("", node.coding, seen)
    return learnt


def restore_job(description: dict[str, Any], path: Path) -> tuple[Job, list[pa.Field]]:
    """Undo `describe_job`. Give the key columns too."""
    model = description["model"]
    terms = tuple(tuple(map(_atom, term)) for term in model["terms"])
    parsed = Parsed(
        tuple(map(_atom, model["targets"])), terms, bool(model["intercept"]), model["keeps_levels"]
    )
    design = make_design(parsed, lambda _: [pa.float64()], _learnt(description))
    if design.terms != description["terms"]:  # a search chose some
        design, _ = design.keeping(np.isin(design.terms[design.intercept :], description["terms"]))
    design = design.for_targets(description["targets"])
    found = design.terms, design.targets, len(design.precision)
    if found != (description["terms"], description["targets"], len(description["precision"])):
        raise ValueError("its formula does not give its terms")
    design = replace(design, precision=list(map(float, description["precision"])))
    fields = [pa.field(key["name"], unpack_array(key["type"]).type) for key in description["keys"]]
    grouped = fields if description["is_grouped"] else []
    source = AbsentSource("a model file does not hold them")
    source.saved_in = [path]
    job = Job(
        source,
        parsed,
        design,
        Grouping(tuple(field.name for field in grouped)),
        grouped,
        description["weights"],
        bool(description["frequency"]),
        thread_count(None),
        None,
        None,
        dict(description["roles"]),
    )
    job.declared = {
        key["name"]: unpack_array(key["order"]) for key in description["keys"] if key["order"]
    }
    return job, fields


def plain_labels(labels: Labels) -> Labels:
    """Give labels whose keys are written decoded."""
    return replace(
        labels,
        fields=[
            field.with_type(key.type) for field, key in zip(labels.fields, labels.keys, strict=True)
        ],
    )


def restore_keys(table: pa.Table, fields: list[pa.Field]) -> tuple[Any, list[pa.Array]]:
    """Give each row's group, and the groups' keys, from a table's first columns."""
    if not fields:
        return np.zeros(table.num_rows, np.int64), []
    kinds = [decoded(pa.nulls(0, field.type)).type for field in fields]
    columns = zip(table.columns, kinds, strict=False)
    return keying.rank([column.combine_chunks().cast(kind) for column, kind in columns])
