"""Robust covariances. Each is a subclass of `base.Covariance`, in a file of this folder.

The files are found when the package is imported, so a new one needs no mention elsewhere.
"""

import importlib
import pkgutil
from typing import Any

from fastols.errors import ArgumentError, check_choice
from fastols.fitting.models import Robust
from fastols.inference.covariance.base import Covariance
from fastols.inference.covariance.estimation import robust_covariance

__all__ = ["Covariance", "choose_covariance", "covariance_behind", "robust_covariance"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def choose_covariance(kind: Any, **arguments: Any) -> Covariance | None:
    """Give the covariance that `cov=` names, or None for the classical one.

    `arguments` are those of the call that belong to some covariance, such as `lags`.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    if kind is None:
        kind = "cluster" if "cluster" in given else "classical"
    name = kind if isinstance(kind, str) else ""
    if name == "classical" and not given:
        return None
    chosen = Covariance.by_kind.get(name)
    needed = set(chosen.arguments if chosen else ())
    faults = (given.keys() ^ needed) - set(chosen.optional_arguments if chosen else ())
    if chosen and not faults:
        return chosen(kind, **given)
    check_choice("cov", kind, ("classical", *Covariance.by_kind))
    odd = min(faults)
    takers = [
        other
        for other, cls in Covariance.by_kind.items()
        if odd in (*cls.arguments, *cls.optional_arguments)
    ]
    partner = kind if kind in takers else takers[0]
    raise ArgumentError(f"cov={partner!r} and {odd}= go together. Pass both, or neither.")


def covariance_behind(robust: Robust) -> type[Covariance]:
    """Give the class that made some errors, which may have been loaded from a file."""
    classes = Covariance.by_kind.values()
    return next((cls for cls in classes if robust.name.startswith(cls.name_prefixes)), Covariance)
