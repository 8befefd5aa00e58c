"""A model, apart from its rows and from how it is run. It is what a model file describes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from fastols.data.grouping.chunks import Grouping
from fastols.spec.formula.design import Design
from fastols.spec.formula.parse import Parsed
from fastols.spec.roles import columns_of


class ModelSpec(NamedTuple):
    """The targets, terms, keys and roles of a model. Each column's kind is in `design.learnt`."""

    parsed: Parsed
    design: Design
    grouping: Grouping
    key_fields: list[pa.Field]  # in their input types
    key_orders: Mapping[str, pa.Array]  # the values of each key that is an ordered category
    weights: str | None
    frequency: bool  # the weights count rows
    roles: Mapping[str, str]  # more columns, such as `cluster`. A null in one drops its row
    min_rows: int = 0  # a model with fewer has no estimates

    @property
    def clusters(self) -> list[str]:
        """The columns that name each row's clusters."""
        return columns_of("cluster", self.roles)

    def inputs(self, with_targets: bool) -> list[str]:
        """List the data's columns that the model reads."""
        design = self.design
        names = design.inputs if with_targets else design.predictor_inputs
        weights = [] if self.weights is None else [self.weights]
        keys = [*self.grouping.stored_names, *design.learnt.key_names]
        return list(dict.fromkeys([*names, *weights, *self.roles.values(), *keys]))

    def with_learnt(self, **changes: Any) -> "ModelSpec":
        """Change something that was learnt, on which the terms do not depend."""
        learnt = replace(self.design.learnt, **changes)
        return self._replace(design=replace(self.design, learnt=learnt))

    def for_group(self, key: Sequence[pa.Array], targets: Sequence[str]) -> "ModelSpec":
        """Give the model of some targets in one group, as if its rows were all the data."""
        learnt = self.design.learnt.for_group(key)
        design = replace(self.design.for_targets(targets), learnt=learnt)
        return self._replace(design=design, grouping=Grouping(), key_fields=[])
