"""The families and links that `glm` offers, and the way from a linear predictor to a mean."""

from typing import Any, NamedTuple

import numpy as np

from fastols.errors import ArgumentError, check_choice
from fastols.inference.prediction import InverseLink
from fastols_kernels.layout import Floats
from fastols_kernels.reweighted import families


def _logistic(linear: Floats) -> tuple[Floats, Floats]:
    odds = np.exp(-abs(linear))
    return np.where(linear > 0, 1, odds) / (1 + odds), odds / (1 + odds) ** 2


def _normal(linear: Floats) -> tuple[Floats, Floats]:
    from scipy.special import ndtr

    return ndtr(linear), np.exp(-(linear**2) / 2) / np.sqrt(2 * np.pi)


def _exponential(linear: Floats) -> tuple[Floats, Floats]:
    mean = np.exp(linear)
    return mean, mean


class Family(NamedTuple):
    """A distribution and a link."""

    name: str
    link: str
    code: int  # for the kernels
    inverse_link: InverseLink

    @property
    def has_free_dispersion(self) -> bool:
        """Whether the dispersion is estimated, and not 1."""
        return self.name == "gamma"


# A family's first link is its default.
_FAMILIES = (
    Family("binomial", "logit", families.LOGIT, _logistic),
    Family("binomial", "probit", families.PROBIT, _normal),
    Family("poisson", "log", families.POISSON, _exponential),
    Family("gamma", "log", families.GAMMA, _exponential),
)


def choose_family(name: Any, link: Any) -> Family:
    """Give the family that the arguments name."""
    check_choice("family", name, list(dict.fromkeys(family.name for family in _FAMILIES)))
    offered = [family for family in _FAMILIES if family.name == name]
    for family in offered:
        if link is None or (isinstance(link, str) and link == family.link):
            return family
    links = " or ".join(repr(family.link) for family in offered)
    raise ArgumentError(f"With family={name!r}, link= must be {links}, not {link!r}.")
