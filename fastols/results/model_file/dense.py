"""Dense estimates in a file: a row for each model, with its covariance and its statistics."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.sources.locations import Location
from fastols.fitting.analysis import Analysis
from fastols.fitting.dense import Aliasing, DenseEstimates
from fastols.fitting.estimates import STATUSES
from fastols.results.model_file import container
from fastols.results.model_file.container import Contents
from fastols.results.model_file.jobs import describe_job, model_table, restore_labelled
from fastols_kernels.layout import Floats


def dense_contents(
    analysis: Analysis[DenseEstimates], statistics: Mapping[str, Any], **more: Any
) -> Contents:
    """Give an analysis as a file's contents, with more arrays and more of a description."""
    job, dense, labels = analysis
    arrays: dict[str, Any] = {
        "estimates": dense.estimates,
        "status": dense.status,
        "df_inference": dense.df_inference,
    }
    if dense.matrices is not None:
        arrays["covariance"] = dense.shifted_covariance
    optional = {"shift": dense.shift, "scale": dense.scale, "intercept": dense.intercepts}
    arrays |= {name: values for name, values in optional.items() if values is not None}
    if dense.aliasing is not None:
        ties, slack, involved, _ = dense.aliasing
        arrays |= {"ties": ties, "tie_slack": slack, "tie_involves": involved}
    arrays |= {f"statistic_{name}": values for name, values in statistics.items()}
    arrays = {name: np.asarray(values, np.float64) for name, values in arrays.items()}
    shapes = {name: np.shape(values)[1:] for name, values in statistics.items()}
    description = {**describe_job(job, labels), "statistics": shapes, **more}
    return Contents(model_table(job, labels, arrays), description)


def restore_dense(
    table: pa.Table, description: dict[str, Any], path: Location
) -> tuple[Analysis[DenseEstimates], dict[str, Floats]]:
    """Undo `dense_contents`."""
    job, labels = restore_labelled(table, description, path)
    n_terms, size = len(job.design.terms), job.design.n_columns - 1
    stored = table.column_names[len(labels.fields) :]

    def column(name: str, *shape: int) -> Floats:
        return container.numbers(table[name], *shape)

    aliasing = None
    if "ties" in stored:
        aliasing = Aliasing(
            column("ties", size, size),
            column("tie_slack", size),
            column("tie_involves", size, size) > 0,
            np.broadcast_to(job.design.factor_columns, (len(labels), size)),
        )
    dense = DenseEstimates(
        column("estimates", n_terms),
        column("status"),
        column("df_inference"),
        column("covariance", n_terms, n_terms) if "covariance" in stored else None,
        job.threads,
        column("shift", n_terms) if "shift" in stored else None,
        aliasing,
        column("scale", n_terms) if "scale" in stored else None,
        column("intercept") if "intercept" in stored else None,
    )
    if not np.isin(dense.status, range(len(STATUSES))).all():
        raise ValueError("a model's status is not known")
    shapes = description["statistics"].items()
    statistics = {name: column(f"statistic_{name}", *shape) for name, shape in shapes}
    return Analysis(job, dense, labels), statistics
