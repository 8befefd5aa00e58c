"""A job without its rows, as JSON: the formula's terms, what it learnt, and the columns' roles."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.bundles import BUNDLE
from fastols.data.columns.kinds import Kind, register_pandas_types
from fastols.data.columns.rows import decoded
from fastols.data.columns.text import TextOptions
from fastols.data.grouping import keys as keying
from fastols.data.grouping.chunks import Grouping
from fastols.data.grouping.panel import Steps
from fastols.data.sources.base import AbsentSource
from fastols.data.sources.locations import Location
from fastols.engine.buffers import bounds_of
from fastols.fitting.batches import Batch
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels, as_formula
from fastols.results.model_file import container
from fastols.results.model_file.container import pack_array, unpack_array
from fastols.results.model_file.migrations import migrated
from fastols.spec.execution import Execution, thread_count
from fastols.spec.formula.design import make_design
from fastols.spec.formula.learning import levels_of, transform_degrees
from fastols.spec.formula.learnt import Learnt, Rounding
from fastols.spec.formula.levels import Seen
from fastols.spec.formula.moments import Moments
from fastols.spec.formula.parse import Atom, Parsed, unbundled
from fastols.spec.formula.quantiles import Sorted
from fastols.spec.formula.syntax import restored_node
from fastols.spec.model import ModelSpec
from fastols_kernels.layout import Ints


def _atom(tree: list[Any]) -> Atom:
    return Atom(restored_node(tree[0]), str(tree[1]), None if tree[2] is None else tuple(tree[2]))


def _optional(convert: Any, value: Any) -> Any:
    return None if value is None else convert(value)


def _packed(moments: Moments) -> Any:
    """Give a row for each group: its count, its centres, and then its spreads."""
    return np.vstack(moments).T


def _unpacked(rows: Any) -> Moments:
    counts, centres, spreads = np.split(
        np.array(rows, np.float64).T, [1, np.shape(rows)[1] // 2 + 1]
    )
    if len(centres) != len(spreads) + 1 or not len(spreads):
        raise ValueError("a transform's numbers are not whole")
    return Moments(counts[0], centres, spreads)


def _packed_steps(steps: Steps) -> list[Any]:
    return [steps.key_names, list(map(pack_array, steps.keys)), steps.table.tolist()]


def _unpacked_steps(packed: list[Any]) -> Steps:
    names, keys, table = packed
    return Steps(tuple(names), list(map(unpack_array, keys)), np.array(table, np.int64))


def transform_columns(job: Job, groups: Ints) -> dict[str, pa.Array]:
    """Give a column for each transform that is learnt by group, given each row's group."""
    learnt = job.design.learnt
    columns = {
        f"transform_{number}": container.lists(_packed(moments)[groups])
        for number, (node, moments) in enumerate(learnt.moments.items())
        if learnt.is_by_group(node)
    }
    # A group may keep all its values, so they are written once, in its first row.
    for number, (node, kept) in enumerate(learnt.quantiles.items()):
        owners = groups * learnt.is_by_group(node.operands[0])
        firsts, sizes = np.sort(np.unique(owners, return_index=True)[1]), np.zeros_like(groups)
        values, bounds, _ = kept.take(owners[firsts])
        sizes[firsts] = np.diff(bounds)
        columns[f"quantiles_{number}"] = pa.LargeListArray.from_arrays(bounds_of(sizes), values)
    return columns


def _restored_quantiles(column: pa.ChunkedArray, groups: Ints) -> Sorted:
    lists = column.take(np.unique(groups, return_index=True)[1]).combine_chunks()
    return Sorted(
        np.array(lists.flatten(), np.float64), bounds_of(np.asarray(lists.value_lengths()))
    )


def describe_job(job: Job, labels: Labels) -> dict[str, Any]:
    """Describe all but the rows and the keys' values."""
    design, learnt = job.design, job.design.learnt
    keys = [
        {
            "name": field.name,
            "type": pack_array(pa.nulls(0, field.type)),
            "order": _optional(pack_array, labels.declared.get(field.name)),
        }
        for field in labels.fields[: -1 if labels.variants else None]
    ]
    variants = {}
    if labels.variants:
        values = pa.array(labels.variants, labels.fields[-1].type)
        variants["variants"] = {"name": labels.fields[-1].name, "values": pack_array(values)}
    factors = [
        {
            "node": node,
            "levels": pack_array(levels.seen.values),
            "names": levels.names,
            "declared": _optional(pack_array, levels.seen.declared),
            "is_ordered": levels.seen.is_ordered,
        }
        for node, levels in learnt.levels.items()
    ]
    return {
        "formula": as_formula(design, labels.targets, job.spec.parsed),
        "model": unbundled(job.spec.parsed)._asdict(),
        "terms": design.terms,
        "targets": labels.targets,
        "columns": [
            {
                "name": name,
                "kind": kind.name,
                "unit": kind.unit,
                "zone": kind.zone,
                "typical": kind.typical,
                "precision": learnt.precisions[stored],
            }
            for stored, kind in learnt.kinds.items()
            for name in (job.spec.parsed.targets[0].labels or () if stored == BUNDLE else [stored])
        ],
        "precision": design.precision,
        "noise": design.noise,
        "sizes": list(learnt.sizes.items()),
        "quantiles": [[node, learnt.is_by_group(node.operands[0])] for node in learnt.quantiles],
        "steps": _optional(_packed_steps, learnt.steps),
        "batches": [batch._asdict() for batch in job.batches or ()],
        "keys": keys,
        **variants,
        "is_grouped": bool(job.spec.grouping.names),
        "weights": job.spec.weights,
        "frequency": job.spec.frequency,
        "min_rows": job.spec.min_rows,
        "roles": job.spec.roles,
        "text": learnt.text._asdict(),
        "factors": factors,
        "transforms": [
            {
                "node": node,
                "rounding": learnt.roundings[node],
                "moments": None if learnt.is_by_group(node) else _packed(moments)[0].tolist(),
            }
            for node, moments in learnt.moments.items()
        ],
    }


def _learnt(
    description: dict[str, Any], parsed: Parsed, table: pa.Table, fields: list[pa.Field]
) -> Learnt:
    text = description["text"]
    learnt = Learnt(TextOptions(**{**text, "missing": tuple(text["missing"])}))
    for column in description["columns"]:
        learnt.kinds[column["name"]] = Kind(
            *(column[field] for field in ("kind", "unit", "zone", "typical"))
        )
        learnt.precisions[column["name"]] = float(column["precision"])
    learnt.sizes = {restored_node(tree): float(size) for tree, size in description["sizes"]}
    learnt.steps = _optional(_unpacked_steps, description.get("steps"))
    degrees = transform_degrees(parsed)
    for number, transform in enumerate(description["transforms"]):
        node = restored_node(transform["node"])
        rows: Any = [transform["moments"]]
        if transform["moments"] is None:
            groups, learnt.keys = restore_keys(table, fields)
            learnt.key_names = tuple(field.name for field in fields)
            firsts = table[f"transform_{number}"].take(np.unique(groups, return_index=True)[1])
            rows = container.numbers(firsts, 2 * degrees[node] + 2)
        learnt.moments[node] = _unpacked(rows)
        learnt.roundings[node] = Rounding(*map(float, transform["rounding"]))
    for number, (tree, is_by_group) in enumerate(description.get("quantiles", ())):
        groups = np.zeros(table.num_rows, np.int64)
        if is_by_group:
            groups, learnt.keys = restore_keys(table, fields)
            learnt.key_names = tuple(field.name for field in fields)
        column = table[f"quantiles_{number}"]
        learnt.quantiles[restored_node(tree)] = _restored_quantiles(column, groups)
    for factor in description["factors"]:
        node, declared = restored_node(factor["node"]), _optional(unpack_array, factor["declared"])
        seen = Seen(unpack_array(factor["levels"]), declared, factor["is_ordered"])
        levels = levels_of(Atom(node, ""), seen, learnt)
        learnt.levels[node] = levels._replace(names=list(map(str, factor["names"])))
    return learnt


def restore_job(
    description: dict[str, Any], table: pa.Table, path: Location
) -> tuple[Job, list[pa.Field]]:
    """Undo `describe_job`. Give the key columns too."""
    description = migrated(description, table)
    if any(b"pandas." in base64.b64decode(key["type"]) for key in description["keys"]):
        register_pandas_types()
    fields = [pa.field(key["name"], unpack_array(key["type"]).type) for key in description["keys"]]
    model = description["model"]
    terms = tuple(tuple(map(_atom, term)) for term in model["terms"])
    parsed = Parsed(
        tuple(map(_atom, model["targets"])),
        terms,
        bool(model["intercept"]),
        model["keeps_levels"],
        absorbed=tuple(tuple(map(str, effect)) for effect in model.get("absorbed", ())),
        n_instruments=int(model.get("n_instruments", 0)),
        n_endogenous=int(model.get("n_endogenous", 0)),
    )
    design = make_design(parsed, _learnt(description, parsed, table, fields))
    if design.terms != description["terms"]:  # a search chose some
        design, _ = design.keeping(np.isin(design.terms[design.intercept :], description["terms"]))
    design = design.for_targets(description["targets"])
    found = design.terms, design.targets, len(design.precision)
    if found != (description["terms"], description["targets"], len(description["precision"])):
        raise ValueError("its formula does not give its terms")
    precision, noise = np.array([description["precision"], description["noise"]], float).tolist()
    design = replace(design, precision=precision, noise=noise)
    grouped = fields if description["is_grouped"] else []
    source = AbsentSource("a model file does not hold them")
    source.saved_in = [path]
    orders = {
        key["name"]: unpack_array(key["order"]) for key in description["keys"] if key["order"]
    }
    spec = ModelSpec(
        parsed,
        design,
        Grouping(tuple(field.name for field in grouped)),
        grouped,
        orders,
        description["weights"],
        bool(description["frequency"]),
        dict(description["roles"]),
        min_rows=int(description.get("min_rows", 0)),
    )
    job = Job(spec, source, Execution(thread_count(None)))
    job.batches = _optional(
        lambda batches: [Batch(**batch) for batch in batches], description["batches"]
    )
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


def model_table(job: Job, labels: Labels, arrays: Mapping[str, Any]) -> pa.Table:
    """Give a row for each model: its keys, its arrays as lists, and its learnt transforms."""
    columns = {name: container.lists(values) for name, values in arrays.items()}
    columns |= transform_columns(job, np.arange(len(labels)) // labels.per_group)
    return plain_labels(labels).table(columns)


def restore_labelled(
    table: pa.Table, description: dict[str, Any], path: Location
) -> tuple[Job, Labels]:
    """Give the job and the labels of a file that has a row for each model."""
    job, fields = restore_job(description, table, path)
    groups, keys = restore_keys(table, fields)
    labels = Labels(fields, keys, job.spec.key_orders, job.design.targets)
    if variants := description.get("variants"):
        labels = labels.with_variants(str(variants["name"]), unpack_array(variants["values"]))
    if not np.array_equal(groups, np.arange(len(labels)) // labels.per_group):
        raise ValueError("its models are not in order, or not all there")
    return job, labels
