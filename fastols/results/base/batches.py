"""What every result is: a batch of models that keys name."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    NoReturn,
    Self,
    TypeAlias,
)

import pyarrow as pa

from fastols.data.output.files import check_output
from fastols.data.sources.locations import Location
from fastols.errors import ArgumentError, UnknownKeyError
from fastols.fitting.job import Job
from fastols.fitting.labels import Labels
from fastols.fitting.taking import find_taken
from fastols.results import page
from fastols.results.summary import status_counts
from fastols_kernels.layout import Floats

Path: TypeAlias = str | os.PathLike[str]
Names: TypeAlias = str | Sequence[str] | None


def _refuse(reason: str, *_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(reason)


class Results(ABC):
    """A model for each group and target, sorted by key and then by target."""

    _labels: Labels
    # Methods that users may look for in vain, each with the reason and what to do instead.
    # A class adds to those of its bases.
    _REFUSALS: ClassVar[Mapping[str, str]] = {}

    @abstractmethod
    def _select(self, key: Any) -> "Results":
        """Give the models of a key."""

    @abstractmethod
    def _statuses(self) -> Floats:
        """Give each model's place in `STATUSES`."""

    @abstractmethod
    def _headline(self) -> str:
        """Say what was fitted, in brief."""

    def _outcome(self) -> str:
        """Say how the fits went, in brief."""
        return status_counts(self._statuses())

    def _shaped(self, values: Any) -> Any:
        """Give an array that has a row for each model, or the row of a lone model."""
        return values if self._is_batch() else values[0]

    @abstractmethod
    def _is_batch(self) -> bool:
        """Tell whether arrays have a model axis."""

    @property
    def keys(self) -> pa.Table:
        """A row for each model: its key columns and its target."""
        return self._labels.table({})

    def __getitem__(self, key: Any) -> Self:
        """Give the model of a key: a value, or a tuple with one for each key column.

        With several targets, add the target's name to the key, or get all of the group's models.
        """
        return self._select(key)  # type: ignore[return-value]

    def take(self, keys: Any) -> Self:
        """Give some of the models, as a batch that is still sorted by key.

        Parameters
        ----------
        keys
            A list of keys as ``[key]`` takes them, or a table that has the key columns, such as
            some rows of ``statistics()``, or the `pathlib.Path` of one.
            Every group must keep one and the same target, or all.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.ols({"g": list("abc"), "y": [1, 2, 3]}, "y ~ 1", by="g")
        >>> list(fit.take(["c", "a"]))
        ['a', 'c']
        """
        return self[find_taken(keys, self._labels)]

    def _refusal(self, name: str) -> str | None:
        reasons = (vars(kind).get("_REFUSALS", {}).get(name) for kind in type(self).__mro__)
        return next(filter(None, reasons), None)

    def _sections(self) -> Iterator[page.Section]:
        """Give the parts of the report."""
        return page.brief_sections(self)

    def _paths(self) -> Sequence[Any]:
        """List the paths that the models were made from."""
        return ()

    def report(self, path: Path | Location, *, filesystem: Any = None) -> None:
        """Write one self-contained HTML page of the summary, any checks, and the plots.

        This needs the `plot` extra.
        """
        if reason := self._refusal("report"):
            _refuse(reason)
        place = check_output(path, self._paths(), (".html", ".htm"), filesystem)
        page.write_page(self._headline(), self._sections(), place)

    def __contains__(self, key: Any) -> bool:
        try:
            self._labels.select(key)
        except UnknownKeyError:
            return False
        return True

    def __iter__(self) -> Iterator[Any]:
        """Give the key of each model."""
        return map(self._labels.name_of, range(len(self._labels)))

    def __len__(self) -> int:
        return len(self._labels)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._headline()}: {self._outcome()}>"

    if not TYPE_CHECKING:  # so that a type checker reports a call of what is refused

        def __getattr__(self, name: str) -> Any:
            if reason := self._refusal(name):
                return functools.partial(_refuse, reason)
            return object.__getattribute__(self, name)


class JobResults(Results):
    """The models of one job."""

    _job: Job

    def _headline(self) -> str:
        return self._labels.headline(self._job.design, self._job.spec.parsed)

    def _paths(self) -> Sequence[Any]:
        return self._job.source.paths

    def _errors_name(self) -> str:
        """Name the kind of standard errors, if there are any."""
        return ""

    def _is_batch(self) -> bool:
        return bool(self._job.spec.grouping.names) or self._labels.per_group > 1
