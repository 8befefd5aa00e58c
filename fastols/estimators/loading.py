"""`load` and `merge`."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar, overload

import fastols
from fastols.errors import ArgumentError
from fastols.results.base import Path, Saved
from fastols.results.fit import Fit
from fastols.results.model_file import container

Loaded = TypeVar("Loaded", bound=Saved)


def _class_of(kind: str) -> type[Saved]:
    """Find the class of a kind of model. It registers itself when its entry point is imported."""
    for name in sorted(fastols.__all__, key=lambda name: name != kind):
        if kind not in Saved._KINDS:
            getattr(fastols, name)
    if kind not in Saved._KINDS:
        raise ValueError(f"this fastols knows no model of kind {kind!r}. A later one may")
    return Saved._KINDS[kind]


@overload
def load(path: Path, *, kind: None = None, filesystem: Any = None) -> Saved: ...
@overload
def load(path: Path, *, kind: type[Loaded], filesystem: Any = None) -> Loaded: ...
def load(path: Path, *, kind: type[Saved] | None = None, filesystem: Any = None) -> Saved:
    """Read a model that `save` wrote. The file holds no code, and nothing in it is run.

    Parameters
    ----------
    path
        The file's path or URI.
    kind
        The class that the model must have, such as `Fit`. A type checker then knows it too.
    filesystem
        A file system from ``pyarrow.fs`` or fsspec, on which the path lies.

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
    with container.opened(path, filesystem) as (table, description, home):
        model = _class_of(description["kind"])._load(table, description, home)
    if kind is not None and not (isinstance(kind, type) and isinstance(model, kind)):
        wanted = getattr(kind, "__name__", f"{kind!r}, which is no class")
        raise ArgumentError(f"{os.fspath(path)} holds a {type(model).__name__}, not a {wanted}.")
    return model


def merge(
    fits: Iterable[Fit | Path], *, allow_repeats: bool = False, filesystem: Any = None
) -> Fit:
    """Give the fit to all the rows of several fits of one model, or of their files.

    A batch of rows that two of them hold is refused, unless `allow_repeats` is true. Paths lie on
    `filesystem`, if one is given.

    Examples
    --------
    >>> import fastols
    >>> halves = fastols.ols(x=[1, 2], y=[1, 3]), fastols.ols(x=[3, 4], y=[2, 4])
    >>> fastols.merge(halves).params.round(6).tolist()
    [0.5, 0.8]
    """
    if isinstance(fits, Fit | str) or not isinstance(fits, Iterable):
        raise ArgumentError("merge takes a list of fits, or of the files that they were saved to.")
    loaded: list[Any] = [
        load(fit, filesystem=filesystem) if isinstance(fit, str | os.PathLike) else fit
        for fit in fits
    ]
    for fit in loaded:
        if not isinstance(fit, Fit):
            raise ArgumentError(f"Only fits from ols can be merged, not a {type(fit).__name__}.")
    if len(set(map(type, loaded))) > 1:
        raise ArgumentError("Fits with different formulas cannot be joined.")
    if not loaded:
        raise ArgumentError("There are no fits to merge.")
    return loaded[0]._merged(loaded, allow_repeats)
