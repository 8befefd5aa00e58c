"""Polynomials in several variables, whose coefficients may have a value for each group."""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np

Monomial = tuple[int, ...]  # its variables in order, each as often as its power
_NEGLIGIBLE = 1e-9  # of a polynomial's largest coefficient


class Polynomial:
    """A sum of monomials, each with a coefficient."""

    __array_ufunc__ = None  # so that NumPy leaves the arithmetic to us

    def __init__(self, terms: dict[Monomial, Any]) -> None:
        self.terms = terms

    @classmethod
    def of(cls, value: Any) -> "Polynomial":
        """Give a polynomial as it is, and anything else as a constant."""
        return value if isinstance(value, cls) else cls({(): value})

    def __add__(self, other: Any) -> "Polynomial":
        terms = dict(self.terms)
        for monomial, coefficient in Polynomial.of(other).terms.items():
            terms[monomial] = terms.get(monomial, 0.0) + coefficient
        return Polynomial(terms)

    def __sub__(self, other: Any) -> "Polynomial":
        return self + Polynomial.of(other) * -1.0

    def __mul__(self, other: Any) -> "Polynomial":
        terms: dict[Monomial, Any] = {}
        for left, first in self.terms.items():
            for right, second in Polynomial.of(other).terms.items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0.0) + first * second
        return Polynomial(terms)

    def __truediv__(self, divisor: Any) -> "Polynomial":
        return Polynomial({monomial: value / divisor for monomial, value in self.terms.items()})


Combination = dict[int, Any]  # a multiple of each of some polynomials, by its number


class Span:
    """The linear combinations of some polynomials, found by Gaussian elimination.

    Only the terms that occur take part, so a multiple that should be zero is exactly zero.
    """

    def __init__(self, polynomials: Sequence[Polynomial]) -> None:
        self._by_leader: dict[Monomial, tuple[dict[Monomial, Any], Combination]] = {}
        for number, polynomial in enumerate(polynomials):
            leader, rest, taken = self._reduce(polynomial)
            if leader is not None:
                self._by_leader[leader] = (
                    rest,
                    {number: 1.0} | {at: -times for at, times in taken.items()},
                )

    def _reduce(
        self, polynomial: Polynomial
    ) -> tuple[Monomial | None, dict[Monomial, Any], Combination]:
        """Cancel leading terms. Give the first that stays, what is left, and what was taken."""
        rest, taken = dict(polynomial.terms), dict[int, Any]()
        largest: Any = 0.0
        for coefficient in rest.values():
            largest = np.maximum(largest, abs(coefficient))
        waiting = [(-len(monomial), monomial) for monomial in rest]
        heapq.heapify(waiting)
        while waiting:
            _, leader = heapq.heappop(waiting)
            if leader not in self._by_leader:
                if np.any(abs(rest[leader]) > _NEGLIGIBLE * largest):
                    return leader, rest, taken
                del rest[leader]
                continue
            terms, combination = self._by_leader[leader]
            times = rest.pop(leader) / terms[leader]
            for monomial, coefficient in terms.items():
                if monomial != leader:
                    if monomial not in rest:
                        heapq.heappush(waiting, (-len(monomial), monomial))
                    rest[monomial] = rest.get(monomial, 0.0) - times * coefficient
            for number, multiple in combination.items():
                taken[number] = taken.get(number, 0.0) + times * multiple
        return None, rest, taken

    def express(self, polynomial: Polynomial) -> Combination | None:
        """Give the combination that equals a polynomial, or None if there is none."""
        leader, _, taken = self._reduce(polynomial)
        is_sound = all(np.isfinite(times).all() for times in taken.values())
        return taken if leader is None and is_sound else None
