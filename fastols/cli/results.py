"""Gives the table that a command was asked for, and its summary."""

import inspect
from typing import Any

from fastols.cli.session import Session
from fastols.errors import ArgumentError

TABLES = ("coefficients", "wide", "statistics")
_NEEDS = {
    "first_stage": 'instruments, as in "y ~ x + [a ~ z]"',
    "fixed_effects": 'absorbed effects, as in "y ~ x | firm"',
    "population": "a model from fastols pool",
}


def _method(fitted: Any, name: str) -> Any:
    if not hasattr(fitted, name):
        raise ArgumentError(
            f"--table {name} needs {_NEEDS[name]}."
            if name in _NEEDS
            else f"A {type(fitted).__name__} has no table of {name}. Try --table statistics."
        )
    return getattr(fitted, name)


def _shown(session: Session, fitted: Any, table: str) -> Any:
    return _method(fitted, table)(session.average_lags or 0) if table == "average" else fitted


def table_of(session: Session, fitted: Any, table: str, level: float) -> Any:
    """Give one of a fit's tables."""
    shown = _shown(session, fitted, table)
    if session.contrasts:
        return _method(shown, "contrast")(session.contrasts, level, adjust=session.adjust)
    if table == "anova":
        return _method(shown, table)(session.anova_type or 1)
    if table not in ("coefficients", "wide", "average"):
        return _method(shown, table)()
    coefficients = _method(shown, "coefficients")
    if hasattr(shown, "bse"):
        return coefficients(level, table == "wide", adjust=session.adjust)
    if session.adjust:
        raise ArgumentError(f"A {type(shown).__name__} has no p-values to adjust.")
    return coefficients(wide=table == "wide")


def finish(
    session: Session, fitted: Any, table: str, level: float = 0.95, checks: bool = False
) -> None:
    """Check, save and deliver a fit. A table that cannot be made leaves the model file alone."""
    session.check(fitted.statistics())
    shown, is_whole = _shown(session, fitted, table), session.is_asked and table != "diagnostics"
    wanted = table_of(session, fitted, table, level) if is_whole else None
    session.keep(fitted)
    if wanted is not None:
        session.write(wanted)
    elif session.is_asked:
        session.stream_rows(fitted.diagnostics, ["fitted"], [])
    takes_checks = "checks" in inspect.signature(shown.summary).parameters
    session.say(shown.summary(checks) if takes_checks else shown.summary())
