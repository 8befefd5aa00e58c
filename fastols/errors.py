"""The errors that a faulty call raises. A fault in one group's numbers is a status instead."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot break a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class FastOLSError(Exception):
    """The base of every error that fastols raises. Its message is one line of printable text."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(printable(arg) if isinstance(arg, str) else arg for arg in args))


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


def changed_data(purpose: str = "This") -> DataError:
    """Give the error for rows that are not those of an earlier pass."""
    return DataError(
        f"{purpose} takes another pass over the rows, but the data has changed since the fit. "
        "Fit again."
    )


def faulty_row(column: str, value: object, row: int, reason: str) -> ColumnError:
    """Give the error for a value that no model can use."""
    return ColumnError(f"{column} has {value} at row {row:,}, {reason}. Mend or filter such rows.")


def listing(names: Sequence[object], most: int = 12) -> str:
    """Quote some names for a message."""
    shown = ", ".join(repr(name) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def in_models(is_affected: Any) -> str:
    """Say how many models something applies to, if there are several."""
    count, n_models = int(is_affected.sum()), len(is_affected)
    return f" in {count:,} of {n_models:,} models" if n_models > 1 else ""


def _is_slip(typed: str, meant: str) -> bool:
    """Tell whether two neighbouring letters were swapped, or a long name lost or gained one."""
    swaps = (typed[:i] + typed[i : i + 2][::-1] + typed[i + 2 :] for i in range(len(typed)))
    short, long = sorted((typed, meant), key=len)
    return meant in swaps or (
        len(short) > 4 and short in (long[:i] + long[i + 1 :] for i in range(len(long)))
    )


def suggestion(
    name: str, known: Iterable[str], most: int = 12, synonyms: Mapping[str, str] | None = None
) -> str:
    """Ask whether the nearest known name was meant, or list the known names.

    Pass `synonyms` where a near name may mean something else, as `lag` and `log` do. Then only
    a synonym or a slip of the fingers is corrected.
    """
    names, folded = list(dict.fromkeys(known)), name.casefold().strip()
    by_folded = {other.casefold().strip(): other for other in names}
    if synonyms is None:
        nearest = difflib.get_close_matches(folded, by_folded, n=1)
    else:
        by_folded |= synonyms
        nearest = [other for other in by_folded if _is_slip(folded[:80], other)]
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"The choices are {listing(names, most)}." if names else "There are none."


def check_choice(argument: str, value: object, choices: Sequence[str]) -> None:
    """Refuse a value that is not among an argument's choices."""
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{argument} must be one of {listing(choices)}, not {value!r}.")
