"""The base of results that go into a model file."""

from abc import abstractmethod
from typing import (
    Any,
    ClassVar,
    Self,
)

import pyarrow as pa

from fastols.data.sources.locations import Location
from fastols.results.base.batches import Path
from fastols.results.base.predictors import Predictor
from fastols.results.model_file import container
from fastols.results.model_file.container import Contents

# The optional columns that `_extras` are kept in, and the shape of a model's values in each.
_EXTRAS = {"smearing": (), "fading": (2,)}


class Saved(Predictor):
    """Models that can be saved. A subclass names its `kind`, by which `load` finds it."""

    _HAS_OWN_ROWS = True
    _kind: ClassVar[str]
    _KINDS: ClassVar[dict[str, type["Saved"]]] = {}

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls._kind, Saved._KINDS[kind] = kind, cls

    @abstractmethod
    def _contents(self) -> Contents:
        """Give what the model file holds."""

    @classmethod
    @abstractmethod
    def _restore(cls, table: pa.Table, description: dict[str, Any], home: Location) -> Self:
        """Undo `_contents`. A `ValueError` or a `LookupError` means that the file is damaged."""

    @classmethod
    def _load(cls, table: pa.Table, description: dict[str, Any], home: Location) -> Self:
        """Undo `save`."""
        model = cls._restore(table, description, home)
        model._extras = {
            name: container.numbers(table[f"extra_{name}"], *shape)
            for name, shape in _EXTRAS.items()
            if name in description.get("extras", ())
        }
        return model

    def __getstate__(self) -> dict[str, Any]:
        self._smearing()  # while the rows are at hand
        return vars(self)

    def save(self, path: Path, *, filesystem: Any = None) -> None:
        """Write the models to a Parquet file, which `fastols.load` reads.

        If a target is a logarithm, this reads the rows again, for ``scale="response"``.

        Parameters
        ----------
        path
            The file's path or URI.
        filesystem
            A file system from ``pyarrow.fs`` or fsspec, on which the path lies.
        """
        table, description = self._contents()
        self._smearing()
        for name, values in self._extras.items():
            table = table.append_column(f"extra_{name}", container.lists(values))
        description = {"kind": self._kind, "extras": list(self._extras), **description}
        container.write(table, description, path, self._job.source.files, filesystem)
