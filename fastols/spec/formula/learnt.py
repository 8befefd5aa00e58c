"""What a model learns from its rows before it is fitted. Predictions use it unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.kinds import FACTOR, Kind
from fastols.data.columns.text import TextOptions
from fastols.data.grouping import keys as keying
from fastols.data.grouping.panel import Steps
from fastols.data.sources.panel import stored_name
from fastols.spec.formula.levels import Levels
from fastols.spec.formula.moments import Moments
from fastols.spec.formula.quantiles import Sorted
from fastols.spec.formula.syntax import Node

POOLED = slice(0, 1)  # the moments of all rows, as an index that broadcasts


class Rounding(NamedTuple):
    """A value v may be off by `relative` × |v| + `absolute`, through rounding alone."""

    relative: float = 0.0
    absolute: float = 0.0

    def at(self, values: Any) -> Any:
        """Give the error at some values."""
        return self.relative * abs(values) + self.absolute


@dataclass
class Learnt:
    """The columns' kinds, the factors' levels, and the transforms' parameters."""

    text: TextOptions
    kinds: dict[str, Kind] = field(default_factory=dict)  # of each input column
    precisions: dict[str, float] = field(default_factory=dict)  # each one's relative rounding
    levels: dict[Node, Levels] = field(default_factory=dict)  # of each atom that is a factor
    moments: dict[Node, Moments] = field(default_factory=dict)  # of each transform's operand
    roundings: dict[Node, Rounding] = field(default_factory=dict)  # of those operands
    quantiles: dict[Node, Sorted] = field(default_factory=dict)  # of each transform that needs any
    sizes: dict[Node, float] = field(default_factory=dict)  # typical, where rounding depends on it
    # The groups that transforms learn from apart. There are none if no transform needs them.
    key_names: tuple[str, ...] = ()
    keys: list[pa.Array] = field(default_factory=list)
    steps: Steps | None = None  # between the periods that lags follow, if those are dates or times

    @property
    def text_columns(self) -> frozenset[str]:
        """The columns that held labels as text, which a new CSV file must keep as spelt."""
        return frozenset(stored_name(name) for name, kind in self.kinds.items() if kind == FACTOR)

    def is_by_group(self, operand: Node) -> bool:
        """Tell whether a transform's operand is learnt in each group apart."""
        return bool(self.key_names) and operand.operation != "pooled"

    def groups_of(self, keys: Sequence[pa.Array]) -> Any:
        """Find distinct keys, in order, among the groups. Those with no model get any place."""
        if not self.key_names:
            return POOLED
        return np.maximum(keying.find(self.key_names, keys, self.keys), 0)

    def for_groups(self, keys: Sequence[pa.Array]) -> "Learnt":
        """Keep what the transforms learnt of some groups, whose keys are distinct and in order."""
        if not self.key_names:
            return self
        groups = self.groups_of(keys)
        moments = {
            operand: found.take(groups) if self.is_by_group(operand) else found
            for operand, found in self.moments.items()
        }
        quantiles = {
            node: found.take(groups) if self.is_by_group(node.operands[0]) else found
            for node, found in self.quantiles.items()
        }
        return replace(self, moments=moments, quantiles=quantiles, keys=list(keys))

    def for_group(self, key: Sequence[pa.Array]) -> "Learnt":
        """Give what one group's rows alone would have taught."""
        steps = self.steps and self.steps.for_group(key)
        return replace(self.for_groups(key), key_names=(), keys=[], steps=steps)
