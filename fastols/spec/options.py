"""The arguments that every entry point shares: those of the model, and those of the run."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from fastols.data.sources.reading import ReadOptions


class ArrayLike(Protocol):
    """An array, a series or a frame, from any library."""

    def __len__(self) -> int: ...


Columns: TypeAlias = str | Sequence[str] | ArrayLike | None  # names in the data, or else arrays
# Each effect is a name, or a tuple of names for their combinations; or else an array.
Absorb: TypeAlias = str | Sequence[str | Sequence[str] | ArrayLike] | ArrayLike | None
WeightKind: TypeAlias = Literal["variance", "frequency"]


class ModelArguments(NamedTuple):
    """What a call says of its model, beside the formula. `ols` describes the first six."""

    y: Columns = None
    x: Columns = None
    by: Columns = None
    weights: Columns = None
    weight_kind: WeightKind = "variance"
    intercept: bool | None = None
    # More columns by their role: `order_by`, `unit`, `cluster`, `absorb`. A row with a null in one
    # is dropped.
    roles: Mapping[str, Any] = MappingProxyType({})
    controls: Any = None  # the terms that are in every regression of a scan
    many: Literal["x", "y"] = "y"  # the side that may name thousands of columns


class RunOptions(ReadOptions, total=False):
    """How to read the rows, and where to work on them. `ols` describes these."""

    client: Any
    threads: int | None
    progress: bool | None
