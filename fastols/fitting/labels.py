"""Which model is which: the keys and targets of a batch."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fastols.data.columns.kinds import canonical_type, kind_of
from fastols.data.columns.values import from_python, python_value, spellings
from fastols.data.grouping.keys import encoded_as, first_at_or_after, take
from fastols.data.output import tables
from fastols.data.output.report import cell, printable
from fastols.errors import ArgumentError, UnknownKeyError, listing, suggestion
from fastols.spec.formula.design import Design
from fastols.spec.formula.parse import Parsed
from fastols.spec.formula.terms import term_name
from fastols_kernels.layout import Ints

_MOST_NAMES = 8


def _sum_of(names: list[str]) -> str:
    shown = (
        names
        if len(names) <= _MOST_NAMES
        else [*names[: _MOST_NAMES - 1], f"... ({len(names):,} in all)"]
    )
    return " + ".join(shown)


def as_formula(design: Design, targets: list[str], parsed: Parsed | None = None) -> str:
    """Spell a model in brief. `parsed` has its instruments and absorbed effects."""
    names, brackets, bar = [effect.name for effect in design.effects], "", ""
    if parsed and parsed.n_endogenous:
        spelt = list(map(term_name, parsed.terms[-parsed.n_instruments - parsed.n_endogenous :]))
        names = [name for name in names if name not in spelt]
        instruments, endogenous = spelt[: parsed.n_instruments], spelt[parsed.n_instruments :]
        brackets = f"[{_sum_of(endogenous)} ~ {_sum_of(instruments)}]"
    if parsed and parsed.absorbed:
        bar = " | " + _sum_of([":".join(effect) for effect in parsed.absorbed])
    names += [atom.name for atom in design.offsets]
    predictors = names if design.intercept or bar else ["0", *names]
    right = " + ".join(filter(None, [_sum_of(predictors), brackets])) or "1"
    return printable(f"{_sum_of(targets)} ~ {right}{bar}")


def _as_scalar(value: Any, column: pa.Array, field: pa.Field) -> pa.Scalar:
    (scalar,), (is_foreign,) = from_python([value], column, kind_of(canonical_type(field.type)))
    if is_foreign:
        raise ValueError("no key of this type has that value")
    return scalar


def _shown(key: pa.Array, field: pa.Field) -> str:
    is_plain = key.null_count or pa.types.is_floating(key.type)
    kind = kind_of(canonical_type(field.type))
    return cell(key[0].as_py()) if is_plain else spellings(key, kind)[0]


@dataclass(frozen=True)
class Taken:
    """A key that stands for several models, which stay a batch."""

    models: Ints  # rising
    labels: "Labels"


def model_numbers(models: slice | Ints) -> Ints:
    """List the models that `Labels.select` found."""
    return np.arange(models.start, models.stop) if isinstance(models, slice) else models


@dataclass(frozen=True)
class Labels:
    """Models come group by group, and within a group target by target.

    The last key may be a setting, such as a quantile. Each group of the data is then a group here
    for each of the setting's values.
    """

    fields: list[pa.Field]  # the key columns as they came in
    keys: list[pa.Array]  # decoded, a row per group
    declared: Mapping[str, pa.Array]  # the order of an ordered dictionary's values
    targets: list[str]
    variants: tuple[Any, ...] = dataclasses.field(
        default=(), kw_only=True
    )  # the values of such a setting

    def with_variants(self, name: str, values: pa.Array) -> "Labels":
        """Add a last key that takes each of some sorted values in every group."""
        groups, places = np.divmod(np.arange(self.n_groups * len(values)), len(values))
        return replace(
            self,
            fields=[*self.fields, pa.field(name, values.type)],
            keys=[*take(self.keys, groups), values.take(places)],
            variants=tuple(values.to_pylist()),
        )

    @property
    def data_keys(self) -> list[pa.Array]:
        """The keys that come from the data, with a row for each of its groups."""
        if not self.variants:
            return self.keys
        return take(self.keys[:-1], np.arange(0, self.n_groups, len(self.variants)))

    @property
    def per_group(self) -> int:
        """The number of models that each group of the data has."""
        return len(self.targets) * max(len(self.variants), 1)

    @property
    def prefixes(self) -> list[str]:
        """What leads the names of the columns of each of a group's models, in a table of rows."""
        targets = [f"{target}_" for target in self.targets] if len(self.targets) > 1 else [""]
        if len(self.variants) < 2:
            return targets
        name = self.fields[-1].name
        return [f"{target}{name}{value}_" for value in self.variants for target in targets]

    @property
    def n_groups(self) -> int:
        """The number of groups."""
        return len(self.keys[0]) if self.keys else 1

    def __len__(self) -> int:
        return self.n_groups * len(self.targets)

    def table(self, results: Mapping[str, pa.Array], per_model: int = 1) -> pa.Table:
        """Lead results that have `per_model` rows for each model with its key and target."""
        return tables.table([*self.key_columns(per_model), self.target_column(per_model)], results)

    def key_columns(self, per_model: int) -> list[tuple[str, pa.Array]]:
        """Give the named columns of keys, with `per_model` rows for each model."""
        per_group = per_model * len(self.targets)
        is_repeated = per_group != 1 and self.keys
        return self._keys_of(tables.repeats(self.n_groups, per_group) if is_repeated else None)

    def target_column(self, per_model: int) -> tuple[str, pa.Array]:
        """Give the named column of targets, with `per_model` rows for each model."""
        return "target", tables.cycled(self.targets, per_model, self.n_groups)

    def table_of(self, models: Ints, results: Mapping[str, pa.Array]) -> pa.Table:
        """Lead results with the key and target of each row's model."""
        groups, targets = np.divmod(models, len(self.targets))
        names = tables.cycled(self.targets, 1, 1).take(targets)
        return tables.table([*self._keys_of(pa.array(groups)), ("target", names)], results)

    def _keys_of(self, groups: pa.Array | None) -> list[tuple[str, pa.Array]]:
        columns = []
        for field, key in zip(self.fields, self.keys, strict=True):
            declared = self.declared.get(field.name)
            if groups is not None and pa.types.is_dictionary(field.type):
                column = encoded_as(key, field.type, declared).take(groups)
            else:
                column = encoded_as(
                    key if groups is None else key.take(groups), field.type, declared
                )
            columns.append((field.name, column))
        return columns

    def headline(self, design: Design, parsed: Parsed | None = None) -> str:
        """Give a model as a formula, with these keys."""
        text = as_formula(design, self.targets, parsed)
        pairs = list(zip(self.fields, self.keys, strict=True))
        if pairs and self.n_groups == 1:
            text += " for " + ", ".join(
                f"{field.name} = {_shown(key, field)}" for field, key in pairs
            )
        elif pairs:
            text += " by " + ", ".join(field.name for field in self.fields)
        return printable(text)

    def first(self, n_models: int) -> "Labels":
        """Label the first groups, enough of them to hold so many models."""
        n_groups = -(-n_models // len(self.targets))
        return replace(self, keys=[key[:n_groups] for key in self.keys])

    def name_of(self, model: int) -> Any:
        """Give what names a model: its key values, then its target if there are several."""
        group, target = divmod(int(model), len(self.targets))
        parts = [
            python_value(key[group], kind_of(canonical_type(field.type)))
            for key, field in zip(self.keys, self.fields, strict=True)
        ]
        parts += [self.targets[target]] if len(self.targets) > 1 or not parts else []
        return parts[0] if len(parts) == 1 else tuple(parts)

    def _find_group(self, values: tuple[Any, ...]) -> int:
        with contextlib.suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
            key = list(map(_as_scalar, values, self.keys, self.fields))
            group, is_found = first_at_or_after(self.keys, key) if key else (0, True)
            if is_found:
                return group
        described = ", ".join(
            f"{field.name} = {value!r} (of type {field.type})"
            for field, value in zip(self.fields, values, strict=True)
        )
        raise UnknownKeyError(f"No model has {described}. The table `keys` lists the models.")

    def select(self, key: Any) -> tuple[slice | Ints, "Labels"]:
        """Find the models of a key, which may end in a target."""
        if isinstance(key, Taken):
            return key.models, key.labels
        values = key if isinstance(key, tuple) else (key,)
        n_keys, n_targets = len(self.keys), len(self.targets)
        if self.variants and len(values) == n_keys - 1:
            first = self._find_group((*values, self.variants[0]))
            stop = first + len(self.variants)
            chosen = replace(self, keys=[column[first:stop] for column in self.keys])
            return slice(first * n_targets, stop * n_targets), chosen
        if len(values) not in (n_keys, n_keys + 1):
            names = [field.name for field in self.fields]
            raise UnknownKeyError(
                f"A key gives a value for each of {listing([*names, 'target'])}; the last is "
                "optional."
            )
        group = self._find_group(values[:n_keys])
        chosen = replace(self, keys=[column[group : group + 1] for column in self.keys])
        if self.variants:
            chosen = replace(chosen, variants=(self.variants[group % len(self.variants)],))
        if len(values) == n_keys:
            return slice(group * n_targets, (group + 1) * n_targets), chosen
        if values[-1] not in self.targets:
            raise UnknownKeyError(
                f"No model has the target {values[-1]!r}. "
                f"{suggestion(str(values[-1]), self.targets)}"
            )
        model = group * n_targets + self.targets.index(values[-1])
        return slice(model, model + 1), replace(chosen, targets=[values[-1]])

    def one_model(self, key: Any) -> tuple[int, "Labels"]:
        """Give the number and the labels of a key's one model. The only model needs no key."""
        if len(self) == 1 and isinstance(key, tuple) and not key:
            return 0, self
        rows, labels = self.select(key)
        if len(labels) != 1:
            raise ArgumentError("That is several models. End the key with a target's name.")
        return int(model_numbers(rows)[0]), labels
