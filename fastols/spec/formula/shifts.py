"""`lag`, `lead` and `diff`: what a call must give them, and where they cannot be used.

The parser turns each into columns under a `shifted_name`, and a `PanelView` serves those. So the
rest of a formula treats a column in another period as it treats any column.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from fastols.data.columns.text import TextOptions
from fastols.data.grouping.chunks import Grouping
from fastols.data.grouping.panel import Steps
from fastols.data.sources.base import Source
from fastols.data.sources.panel import PanelView, shift_of
from fastols.data.sources.schema import with_order
from fastols.errors import ArgumentError, FormulaError
from fastols.spec.formula.design import Design
from fastols.spec.formula.terms import Atom


def first_shifted(atoms: Iterable[Atom]) -> Atom | None:
    """Find an atom that reads another period."""
    return next((atom for atom in atoms if any(map(shift_of, atom.node.columns()))), None)


def with_shifts(
    source: Source,
    atoms: Iterable[Atom],
    grouping: Grouping,
    roles: Mapping[str, str],
    text: TextOptions,
    client: Any,
    steps: Steps | None = None,
) -> Source:
    """Give a source that has the shifted columns which some atoms read."""
    if (atom := first_shifted(atoms)) is None:
        return source
    if "order_by" not in roles:
        raise ArgumentError(
            f"{atom.name} follows periods, so pass the column of periods as order_by=, and in a "
            "panel the column of units as unit=. Where a function takes no order_by=, add the "
            "shifted column to the data."
        )
    if client is not None:
        raise ArgumentError(
            f"{atom.name} needs each unit's rows together, which a worker's share of the files "
            "may not have. Leave out client=, or add the shifted column to the files."
        )
    source.check_rereadable(f"Finding each row's period for {atom.name}")
    source = with_order(source, roles["order_by"], text)
    return PanelView(source, grouping, roles.get("unit"), roles["order_by"], steps=steps)


def check_no_leads(design: Design) -> None:
    """Refuse a predictor that would let a rolling fit see the future."""
    for atom in design.predictor_atoms:
        if any(shift[1] > 0 for shift in map(shift_of, atom.node.columns()) if shift):
            raise FormulaError(
                f"{atom.name} comes from a later period, which a rolling fit must not see. Use "
                "lag() among the predictors, or lead() on the target."
            )
