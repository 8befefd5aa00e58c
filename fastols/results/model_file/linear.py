"""Linear models in a file: a row for each, with its state and its solution."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.sources.locations import Location
from fastols.fitting.analysis import Analysis
from fastols.fitting.merging import batches_of
from fastols.fitting.models import Robust
from fastols.results.model_file import container
from fastols.results.model_file.container import Contents
from fastols.results.model_file.jobs import describe_job, model_table, restore_labelled
from fastols_kernels.layout import Floats, state_size
from fastols_kernels.linear.solve import N_SUMMARY, Solution, whitener_size


def linear_contents(
    analysis: Analysis, arrays: Mapping[str, Floats] | None = None, **more: Any
) -> Contents:
    """Give an analysis as a file's contents, with more arrays and more of a description."""
    job, models, labels = analysis
    solution, robust = models.solution, models.robust
    arrays = {
        "estimates": solution.estimates,
        "errors": solution.errors,
        "summary": solution.summary,
        "state": models.states,
        **(arrays or {}),
    }
    if models.df_absorbed is not None:
        nested = np.broadcast_to(models.df_nested, len(labels))
        arrays |= {"df_absorbed": np.column_stack([models.df_absorbed, nested])}
    if robust:
        arrays |= {
            "robust_meat": robust.meats,
            "robust_errors": robust.errors,
            "robust_df": robust.df[:, None],
        }
        optional = {"robust_counts": robust.counts, "robust_notes": robust.notes}
        arrays |= {name: values for name, values in optional.items() if values is not None}
    description = {
        **describe_job(replace(job, batches=batches_of(analysis)), labels),
        "covariance": robust and robust.name,
        "is_selected": models.is_selected,
        **more,
    }
    return Contents(model_table(job, labels, arrays), description)


def restore_linear(table: pa.Table, description: dict[str, Any], path: Location) -> Analysis:
    """Undo `linear_contents`."""
    job, labels = restore_labelled(table, description, path)
    design, n_columns = job.design, job.design.n_columns
    stored = table.column_names[len(labels.fields) :]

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
            *(
                container.numbers(table[name]) if name in stored else None
                for name in ("robust_counts", "robust_notes")
            ),
        )
    models = job.models(column("state", state_size(n_columns)), solution=solution)
    models.robust, models.is_selected = robust, description["is_selected"]
    if "df_absorbed" in stored:
        models.df_absorbed, models.df_nested = column("df_absorbed", 2).T
    return Analysis(job, models, labels)
