"""`load` and `merge`."""

import os
from collections.abc import Iterable
from typing import Any

from fastols.errors import ArgumentError
from fastols.fitting.merging import merge_analyses
from fastols.results.fit import Fit
from fastols.results.model_file import container
from fastols.results.model_file.linear import restore_linear


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that `save` wrote: a `Fit`, a `PenalisedFit` or a `NeighborModel`.

    The file holds no code, and nothing in it is run.

    Examples
    --------
    >>> import fastols, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.parquet")
    ...     fastols.ols(x=[1, 2, 3, 4], y=[1, 3, 2, 4]).save(path)
    ...     fastols.load(path).params.round(6).tolist()
    [0.5, 0.8]
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load takes the path of a saved model, not a {type(path).__name__}.")
    with container.opened(path) as (table, description, home):
        if description["kind"] == "knn":
            from fastols.estimators.neighbours.model import NeighborModel, make_indexes
            from fastols.estimators.neighbours.storing import restore_neighbours
            from fastols.estimators.neighbours.validation import check_ks

            job, training, method, ks = restore_neighbours(table, description, home)
            indexes, ends = make_indexes(job, training, method), description.get("range_of_ks")
            return NeighborModel(job, training, indexes, method, ks, ends and check_ks(ends))
        analysis = restore_linear(table, description, home)
        if description["kind"] == "linear":
            return Fit(analysis)
        from fastols.estimators.penalised import PenalisedFit

        n_alphas, n_slopes = description["n_alphas"], analysis.job.design.n_columns - 2
        alphas, rss, errors = (
            container.numbers(table[name], n_alphas) if name in table.column_names else None
            for name in ("alphas", "rss_shares", "validation_errors")
        )
        if alphas is None or rss is None:
            raise ValueError("it has no path")
        return PenalisedFit(
            analysis, alphas, container.numbers(table["slopes"], n_alphas, n_slopes), rss, errors
        )


def merge(fits: Iterable[Fit | str | os.PathLike[str]], *, allow_repeats: bool = False) -> Fit:
    """Give the fit to all the rows of several fits of one model, or of their files.

    A batch of rows that two of them hold is refused, unless `allow_repeats` is true.

    Examples
    --------
    >>> import fastols
    >>> halves = fastols.ols(x=[1, 2], y=[1, 3]), fastols.ols(x=[3, 4], y=[2, 4])
    >>> fastols.merge(halves).params.round(6).tolist()
    [0.5, 0.8]
    """
    if isinstance(fits, Fit | str) or not isinstance(fits, Iterable):
        raise ArgumentError("merge takes a list of fits, or of the files that they were saved to.")
    loaded = [load(fit) if isinstance(fit, str | os.PathLike) else fit for fit in fits]
    for kind in {type(fit) for fit in loaded} - {Fit}:
        raise ArgumentError(f"Only fits from ols can be merged, not a {kind.__name__}.")
    if not loaded:
        raise ArgumentError("There are no fits to merge.")
    return Fit(merge_analyses([fit._analysis for fit in loaded], allow_repeats))
