"""The columns that label rows: clusters, units and absorbed effects.

A role has one column. An argument with several gives numbered roles: `cluster`, `cluster2`.
"""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from fastols.errors import ArgumentError
from fastols.spec.checks import column_names
from fastols.spec.formula.parts import Effects

MOST_CLUSTERINGS = 3


def numbered(argument: str, columns: Iterable[Any]) -> dict[str, Any]:
    """Give a role to each of an argument's columns."""
    return {f"{argument}{at + 1 if at else ''}": column for at, column in enumerate(columns)}


def columns_of(argument: str, roles: Mapping[str, str]) -> list[str]:
    """Undo `numbered`."""
    return [name for role, name in roles.items() if role.rstrip("0123456789") == argument]


def _arrays_in(value: Any, is_stacked: bool) -> list[Any]:
    """Split a list of arrays, a frame or a matrix. Beside stacks, one array has two dimensions."""
    if isinstance(value, list | tuple) and len(value):
        first = value[0]
        is_array = hasattr(first, "__len__") and not isinstance(first, str | bytes)
        if getattr(first, "ndim", int(is_array)) == 1 + is_stacked:
            return list(value)
    elif hasattr(value, "columns") and not is_stacked:
        return [value[name] for name in getattr(value, "column_names", value.columns)]
    elif getattr(value, "ndim", 1) == 2 and not is_stacked:
        return list(value.T)
    return [value]


def spread(roles: Mapping[str, Any], x: Any, has_data: bool) -> dict[str, Any]:
    """Give one column to each role. With data, effects wait until the formula has been read."""
    spread_out: dict[str, Any] = {}
    for role, value in roles.items():
        if role == "cluster" or (role == "absorb" and not has_data):
            is_stacked = getattr(x, "ndim", 0) == 3
            columns = column_names(role, value) if has_data else _arrays_in(value, is_stacked)
            if role == "cluster" and not 0 < len(columns) <= MOST_CLUSTERINGS:
                raise ArgumentError(
                    f"cluster= takes one column or up to {MOST_CLUSTERINGS}, not {len(columns)}."
                )
            spread_out |= numbered(role, columns)
        else:
            spread_out[role] = value
    return spread_out


def named_effects(absorb: Any, names: Container[str] | None) -> Effects:
    """Read `absorb=`. Text that is not among the data's `names` may join columns by `:` and `+`.

    Without `names`, all text is taken for a name.
    """
    effects: list[tuple[str, ...]] = []
    is_listed = isinstance(absorb, list | tuple)
    for item in absorb if is_listed else column_names("absorb", absorb):
        if isinstance(item, str) and names is not None and item not in names:
            effects += [tuple(re.split(r"\s*:\s*", part.strip())) for part in item.split("+")]
        elif columns := column_names("absorb", item):
            effects.append(tuple(columns))
    return tuple(effects)
