"""Linear models in a file: a row for each, with its state and its solution."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.sources.locations import Location
from fastols.fitting.analysis import Analysis
from fastols.fitting.labels import Labels
from fastols.fitting.merging import batches_of
from fastols.fitting.models import Robust
from fastols.results.model_file import container
from fastols.results.model_file.jobs import (
    describe_job,
    plain_labels,
    restore_job,
    restore_keys,
    transform_columns,
)
from fastols_kernels.layout import Floats, state_size
from fastols_kernels.linear.solve import N_SUMMARY, Solution, whitener_size


def save_linear(
    analysis: Analysis, path: Any, penalised: Mapping[str, Floats] | None = None
) -> None:
    """Write an analysis, with the arrays of a penalised fit if it is one."""
    job, models, labels = analysis
    solution, robust = models.solution, models.robust
    arrays = {
        "estimates": solution.estimates,
        "errors": solution.errors,
        "summary": solution.summary,
        "state": models.states,
        **(penalised or {}),
    }
    if robust:
        arrays |= {
            "robust_meat": robust.meats,
            "robust_errors": robust.errors,
            "robust_df": robust.df[:, None],
        }
    description = {
        "kind": "penalised" if penalised else "linear",
        **describe_job(replace(job, batches=batches_of(analysis)), labels),
        "covariance": robust and robust.name,
        "is_selected": models.is_selected,
        "n_alphas": penalised and penalised["alphas"].shape[1],
    }
    columns = {name: container.lists(values) for name, values in arrays.items()}
    columns |= transform_columns(job, np.arange(len(labels)) // len(labels.targets))
    table = plain_labels(labels).table(columns)
    container.write(table, description, path, job.source.files)


def restore_linear(table: pa.Table, description: dict[str, Any], path: Location) -> Analysis:
    """Undo `save_linear`."""
    job, fields = restore_job(description, table, path)
    design, (groups, keys) = job.design, restore_keys(table, fields)
    labels, n_columns = Labels(fields, keys, job.spec.key_orders, design.targets), design.n_columns
    if not np.array_equal(groups, np.arange(len(labels)) // len(design.targets)):
        raise ValueError("its models are not in order, or not all there")

    def column(name: str, size: int) -> Floats:
        return container.numbers(table[name], size)

    estimates, errors = (column(name, len(design.terms)) for name in ("estimates", "errors"))
    solution = Solution(
        estimates, errors, column("summary", N_SUMMARY), np.empty((0, whitener_size(n_columns)))
    )
    robust = None
    if description["covariance"]:
        robust = Robust(
            column("robust_meat", (n_columns - 1) ** 2),
            column("robust_errors", len(design.terms)),
            column("robust_df", 1)[:, 0],
            description["covariance"],
        )
    models = job.models(column("state", state_size(n_columns)), solution=solution)
    models.robust, models.is_selected = robust, description["is_selected"]
    return Analysis(job, models, labels)
