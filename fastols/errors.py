"""The errors that a faulty call raises. A fault in one group's numbers is a status instead."""

import difflib
from collections.abc import Iterable, Sequence


class FastOLSError(Exception):
    """The base of every error that fastols raises."""


class ArgumentError(FastOLSError, ValueError):
    """An argument is missing, impossible, or at odds with another."""


class FormulaError(ArgumentError):
    """A formula cannot be understood."""


class ColumnError(FastOLSError, ValueError):
    """A column is missing, or its type or values do not suit its role."""


class DataError(FastOLSError):
    """The data cannot be read, or the output cannot be written."""


class UnknownKeyError(FastOLSError, KeyError):
    """No model has this key."""

    def __str__(self) -> str:
        return str(self.args[0])


class MissingExtraError(FastOLSError, ImportError):
    """An optional dependency is not installed."""


def missing_extra(need: str, extra: str, package: str) -> MissingExtraError:
    """Say how to install an optional dependency."""
    return MissingExtraError(
        f"{need}, which is in the {extra!r} extra. Install it with: pip install {package}"
    )


def listing(names: Sequence[object], most: int = 12) -> str:
    """Quote some names for a message."""
    shown = ", ".join(repr(name) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def suggestion(name: str, known: Iterable[str], most: int = 12) -> str:
    """Ask whether the nearest known name was meant, or list the known names."""
    by_folded = {other.casefold().strip(): other for other in known}
    nearest = difflib.get_close_matches(name.casefold().strip(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return (
        f"The choices are {listing(list(by_folded.values()), most)}."
        if by_folded
        else "There are none."
    )


def check_choice(argument: str, value: object, choices: Sequence[str]) -> None:
    """Refuse a value that is not among an argument's choices."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{argument} must be one of {listing(choices)}, not {value!r}.")
