"""Brings the description in an older model file up to the current version."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.kinds import FACTOR, Kind, kind_of
from fastols.results.model_file.container import unpack_array
from fastols.spec.formula.rounding import ROUNDOFF
from fastols.spec.formula.syntax import TRANSFORMS
from fastols_kernels.layout import N_COUNTS

Tree = list[Any]  # [operation, value, operands]


def _walk(tree: Tree) -> list[Tree]:
    return [tree, *(inner for operand in tree[2] for inner in _walk(operand))]


def _columns_in(tree: Tree) -> list[str]:
    return [value for operation, value, _ in _walk(tree) if operation == "column"]


def _operand(tree: Tree, is_grouped: bool) -> Tree:
    """Version 1 learnt every transform from all the groups together."""
    return ["pooled", None, [_tree(tree, is_grouped)]] if is_grouped else _tree(tree, is_grouped)


def _tree(tree: Tree, is_grouped: bool) -> Tree:
    operation, value, operands = tree
    if operation in TRANSFORMS:
        return [operation, value, [_operand(operands[0], is_grouped)]]
    if operands and operands[0][0] == "is":  # a comparison with text was (column is text) == 1
        _, text, (column,) = operands[0]
        return [operation, None, [column, ["constant", text, []]]]
    return [operation, value, [_tree(operand, is_grouped) for operand in operands]]


def _typical_sizes(description: dict[str, Any], table: pa.Table) -> dict[str, float]:
    """Give the size of the values in each column whose own values the file shows."""
    model, sizes = description["model"], {}
    for transform in description["transforms"]:
        if transform["node"][0] == "column" and transform["n_values"]:
            sizes[transform["node"][1]] = abs(transform["centres"][0])
    predictors = description["terms"][model["intercept"] :]
    for node, name, _ in (term[0] for term in model["terms"] if len(term) == 1):
        if node[0] == "column" and name in predictors:
            place = predictors.index(name)
            if description["kind"] == "knn":
                values = np.asarray(pc.list_element(table["point"], place))
                values = values + description["origin"]["shifts"][1 + place]
            else:  # a state's shift is one of its model's rows
                values = np.asarray(pc.list_element(table["state"], N_COUNTS + place))
            known = abs(values[np.isfinite(values) & (values != 0)])
            sizes[node[1]] = float(np.median(known)) if len(known) else 0.0
    return sizes


def _columns(description: dict[str, Any], table: pa.Table) -> list[dict[str, Any]]:
    """Describe the input columns, as far as the levels, the keys and the numbers show them."""
    model, sizes = description["model"], _typical_sizes(description, table)
    atoms = [*model["targets"], *(atom for term in model["terms"] for atom in term)]
    kinds = {
        name: Kind(None, typical=sizes.get(name))
        for node, _, _ in atoms
        for name in _columns_in(node)
    }
    texts = [
        key["name"]
        for key in description["keys"]
        if kind_of(unpack_array(key["type"]).type) == FACTOR
    ]
    for factor in description["factors"]:
        is_text = kind_of(unpack_array(factor["levels"]).type) == FACTOR
        texts += _columns_in(factor["node"]) if is_text else []
    kinds |= dict.fromkeys(texts, FACTOR)
    # A term of one column shows that column's rounding. In others, only float32 stands out.
    precisions: dict[str, float] = {}
    by_term = dict(
        zip(description["terms"][model["intercept"] :], description["precision"], strict=True)
    )
    for node, name, _ in sorted(atoms, key=lambda atom: atom[0][0] == "column"):
        found = (
            [value for term, value in by_term.items() if term.partition("[")[0] == name]
            if node[2]
            else []
        )
        coarse = 2.0**-23 if max(found, default=0) >= 2.0**-23 else ROUNDOFF
        precisions |= dict.fromkeys(
            _columns_in(node), coarse if node[2] else by_term.get(name, ROUNDOFF)
        )
    return [
        {
            "name": name,
            "kind": kind.name,
            "unit": None,
            "zone": None,
            "typical": kind.typical,
            "precision": precisions.get(name, 0.0),
        }
        for name, kind in kinds.items()
    ]


def _level_name(level: Any) -> str:
    is_interval = isinstance(level, dict) and list(level) == ["left", "right"]
    return f"{level['left']} to {level['right']}" if is_interval else str(level)


def _from_version_1(description: dict[str, Any], table: pa.Table) -> dict[str, Any]:
    model, is_grouped = description["model"], description["is_grouped"]
    atoms = [*model["targets"], *(atom for term in model["terms"] for atom in term)]

    def atom(tree: Tree) -> Tree:
        return [_tree(tree[0], is_grouped), *tree[1:]]

    def transform(found: dict[str, Any]) -> dict[str, Any]:
        users = (inner for node, _, _ in atoms for inner in _walk(node))
        degree = max(
            value or 1
            for name, value, operands in users
            if name in TRANSFORMS and operands == [found["node"]]
        )
        centres = [*found["centres"], *[0.0] * (degree + 1)][: degree + 1]
        spreads = [*found["spreads"], *[0.0] * degree][:degree]
        moments = [found["n_values"], *centres, *spreads]
        return {"node": _operand(found["node"], is_grouped), "rounding": [0, 0], "moments": moments}

    def factor(found: dict[str, Any]) -> dict[str, Any]:
        names = list(map(_level_name, unpack_array(found["levels"]).to_pylist()))
        return {**found, "node": _tree(found["node"], is_grouped), "names": names}

    terms = [list(map(atom, term)) for term in model["terms"]]
    return {
        **description,
        "model": {**model, "targets": list(map(atom, model["targets"])), "terms": terms},
        "transforms": list(map(transform, description["transforms"])),
        "factors": list(map(factor, description["factors"])),
        "columns": _columns(description, table),
        "noise": [0.0] * len(description["precision"]),
        "sizes": [],
        "batches": None,  # all the rows then count as one batch
    }


def migrated(description: dict[str, Any], table: pa.Table) -> dict[str, Any]:
    """Give a description as the current version would have written it."""
    return _from_version_1(description, table) if description["version"] == 1 else description
