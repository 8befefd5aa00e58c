"""Absorbed effects in a model file. The row of a group's first model lists the group's levels."""

from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.grouping import keys as keying
from fastols.engine.buffers import bounds_of
from fastols.engine.panels.tables import Projection
from fastols.fitting.absorbing.effects import Connections, Effects, TargetEffects
from fastols.fitting.absorbing.levels import Levels
from fastols.fitting.absorbing.within import Explained
from fastols.fitting.analysis import Analysis
from fastols.results.model_file.container import pack_array, unpack_array
from fastols_kernels.layout import Ints


def _on_first_rows(values: pa.Array, sizes: Ints, n_targets: int) -> pa.Array:
    of_models = np.zeros((len(sizes), n_targets), np.int64)
    of_models[:, 0] = sizes
    return pa.LargeListArray.from_arrays(bounds_of(of_models.ravel()), values)


def _order_by_group(levels: Levels) -> Ints:
    return np.argsort(levels.groups[:-1], kind="stable")


def effects_contents(effects: Effects, n_targets: int) -> tuple[dict[str, pa.Array], Any]:
    """Give the effects as columns that have a row for each model, and a description."""
    levels, order = effects.levels, _order_by_group(effects.levels)
    sizes, columns, types, described = np.diff(levels.starts), {}, {}, []
    for effect, (names, keys) in enumerate(zip(levels.columns, levels.keys, strict=True)):
        for place, key in enumerate(keys[-len(names) :]):
            columns[f"levels_{effect}_{place}"] = _on_first_rows(key, sizes[effect], n_targets)
            types[f"levels_{effect}_{place}"] = pack_array(pa.nulls(0, key.type))
    for number, (explained, connections) in enumerate(effects.of_targets):
        terms, targets, projection = explained
        anchor, parts, null_vector = connections
        vectors: list[Any] = [*parts, *([] if null_vector is None else [null_vector])]
        values = np.column_stack([*projection.values(order), *(row[order] for row in vectors)])
        widths = sizes.sum(axis=0) * values.shape[1]
        columns[f"effects_{number}"] = _on_first_rows(pa.array(values.ravel()), widths, n_targets)
        described.append(
            {
                "terms": terms,
                "targets": targets,
                "shifts": projection.shifts.tolist(),
                "n_layers": len(projection.layers),
                "anchor": anchor,
            }
        )
    return columns, {"columns": levels.columns, "types": types, "of_targets": described}


def _restore_levels(table: pa.Table, description: Any, analysis: Analysis) -> Levels:
    job, _, labels = analysis
    columns, keys = [tuple(map(str, names)) for names in description["columns"]], []
    for effect, names in enumerate(columns):
        stored = [f"levels_{effect}_{place}" for place in range(len(names))]
        lists = [table[name].combine_chunks() for name in stored]
        groups = lists[0].value_parent_indices().to_numpy() // len(labels.targets)
        values = [
            listed.flatten().cast(unpack_array(description["types"][name]).type)
            for name, listed in zip(stored, lists, strict=True)
        ]
        keys.append([*keying.take(labels.keys if job.spec.grouping.names else [], groups), *values])
    levels = Levels.of(columns, keys)
    if levels.n_groups != labels.n_groups or set(columns) != set(job.spec.parsed.absorbed):
        raise ValueError("its levels are not those of its models")
    return levels


def restore_effects(table: pa.Table, description: Any, analysis: Analysis) -> Effects:
    """Undo `effects_contents`."""
    levels = _restore_levels(table, description, analysis)
    order, n_parts, of_targets = _order_by_group(levels), len(levels.columns) - 1, []
    for number, described in enumerate(description["of_targets"]):
        terms, targets, n_layers = (described[name] for name in ("terms", "targets", "n_layers"))
        n_columns = len(terms) + len(targets)
        n_estimates = n_layers * n_columns
        values = np.full((levels.n_levels + 1, n_estimates + n_parts + (n_parts > 1)), np.nan)
        stored = np.asarray(table[f"effects_{number}"].combine_chunks().flatten())
        values[order] = stored.reshape(values[:-1].shape)
        layers = values[:, :n_estimates].reshape(-1, n_layers, n_columns).swapaxes(0, 1)
        projection = Projection.of(np.reshape(described["shifts"], n_columns).astype(float), layers)
        parts = np.nan_to_num(values[:, n_estimates:].T[:n_parts], nan=-1).astype(np.int32)
        null_vector = values[:, -1].copy() if n_parts > 1 else None
        connections = Connections(int(described["anchor"]), list(parts), null_vector)
        of_targets.append(TargetEffects(Explained(terms, targets, projection), connections))
    return Effects(levels, of_targets)
