"""Expands a formula's operators into terms, and refuses a part that would do nothing.

The tree comes from formulaic's parser, and the terms are those that formulaic gives, in its order.
Formulaic itself drops such parts silently, and takes quadratic time over a long sum.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from fastols.errors import FormulaError, suggestion
from fastols.spec.formula.syntax import Node

_MOST_PRODUCTS, _MOST_POWER = 200_000, 20


class Atom(NamedTuple):
    """One factor of a term."""

    node: Node
    name: str
    labels: tuple[str, ...] | None = None  # if the data's column is a matrix


Term = tuple[Atom, ...]  # the intercept has no atoms
Terms = dict[frozenset[Node], Term]  # in order; a:b and b:a have one key


def column_atom(name: str, labels: tuple[str, ...] | None = None) -> Atom:
    """Give the atom that is one of the data's columns."""
    return Atom(Node("column", name), name, labels)


def term_name(term: Term) -> str:
    """Spell a term."""
    return ":".join(atom.name for atom in term) or "1"


def symbol_of(tree: Any) -> str:
    """Give the operator at the root of a tree, or "" for a leaf."""
    return tree.operator.symbol if hasattr(tree, "operator") else ""


def summands(tree: Any) -> Iterator[tuple[str, Any]]:
    """Give each part of a sum with its sign, from the left, without recursion."""
    parts = []
    while (sign := symbol_of(tree)) in ("+", "-"):
        parts.append((sign, tree.args[-1]))
        if len(tree.args) == 1:
            return reversed(parts)
        tree = tree.args[0]
    return reversed([*parts, ("+", tree)])


def has_dot(tree: Any) -> bool:
    """Tell whether a dot stands anywhere in a tree."""
    trees = [tree]
    for part in trees:
        trees += getattr(part, "args", ())
    return "." in map(symbol_of, trees)


def _spelt(terms: Terms) -> str:
    text = " + ".join(map(term_name, list(terms.values())[:6])) + " + ..." * (len(terms) > 6)
    return f"({text})" if len(terms) > 1 else text


def _as_arithmetic(text: str) -> str:
    return f"For arithmetic, write I({text.replace(':', ' * ')})."


def _too_many() -> FormulaError:
    return FormulaError(
        "The formula expands to too many terms. Use lower powers or fewer products."
    )


class Expander:
    """Expands a right side.

    A dot stands for the columns in `free`. It leaves out those in `reserved`, such as keys, so
    removing one of them from it is harmless. A part that is `set_aside` gives no terms.
    """

    def __init__(
        self,
        read_atom: Callable[[Any], Atom],
        free: Sequence[str] = (),
        reserved: Collection[str] = (),
        set_aside: Any = None,
    ) -> None:
        self._set_aside = set_aside
        self._read_atom, self._free, self._reserved = read_atom, free, reserved
        self._n_products, self._has_met_dot = 0, False

    def expand(self, tree: Any, is_whole: bool = False) -> Terms:
        """Give the terms of a tree, which may be the whole right side."""
        symbol = symbol_of(tree)
        if symbol in ("+", "-"):
            return self._sum(tree, is_whole)
        if symbol == "**":
            return self._power(*tree.args)
        if symbol in ("*", ":", "/", "in"):
            return self._interaction(tree)
        if symbol == ".":
            self._has_met_dot = True
            return {frozenset([atom.node]): (atom,) for atom in map(column_atom, self._free)}
        if symbol == "~":
            raise FormulaError(
                "Instruments are added to the terms, as in 'y ~ x + [a ~ z]'. Interactions go "
                "inside the brackets: [a + a:x ~ z + z:x]."
            )
        if symbol:
            raise FormulaError(f"A formula must have the form 'y ~ a + b', with no more {symbol}.")
        if tree.token == "1":
            return {frozenset(): ()}
        atom = self._read_atom(tree)
        return {frozenset([atom.node]): (atom,)}

    def _sum(self, tree: Any, is_whole: bool) -> Terms:
        terms: Terms = {}
        for sign, part in summands(tree):
            if part is self._set_aside:
                continue
            for key, term in self.expand(part).items():
                if sign == "+":
                    terms.setdefault(key, term)
                elif terms.pop(key, None) is None and (term or not is_whole):
                    self._check_absent(term, terms)
        return terms

    def _check_absent(self, term: Term, terms: Terms) -> None:
        """Refuse to remove a term that is not there, unless a dot left it out."""
        if not term:
            raise FormulaError(
                "A 0 or a '- 1' inside brackets or a product would do nothing. To have no "
                "intercept, begin with '0 +'. For arithmetic, write I(x - 1)."
            )
        if self._has_met_dot and any(
            atom.node.operation == "column" and atom.node.value in self._reserved for atom in term
        ):
            return
        name, names = term_name(term), [term_name(other) for other in terms.values() if other]
        raise FormulaError(
            f"The formula removes {name!r}, which is not among the terms before it. "
            f"{suggestion(name, names)} {_as_arithmetic(f'a - {name}')}"
        )

    def _products(self, left: Terms, right: Terms) -> Terms:
        self._n_products += len(left) * len(right)
        if self._n_products > _MOST_PRODUCTS:
            raise _too_many()
        products: Terms = {}
        for key, term in left.items():
            for other_key, other in right.items():
                more = tuple(atom for atom in other if atom.node not in key)
                products.setdefault(key | other_key, term + more)
        return products

    def _interaction(self, tree: Any) -> Terms:
        symbol, (left, right) = symbol_of(tree), map(self.expand, tree.args)
        if symbol == "in":
            symbol, left, right = "/", right, left
        if symbol == "/":
            atoms = {atom.node: atom for term in left.values() for atom in term}
            products = self._products({frozenset(atoms): tuple(atoms.values())}, right)
        else:
            products = self._products(left, right)
        # A term times itself is that term. That is expected only of two sums, or of a dot.
        is_idle = all(key <= other or other <= key for key in left for other in right)
        is_square = 1 in (len(left), len(right)) and any(key in right for key in left)
        if (is_idle or is_square) and not has_dot(tree):
            text = f"{_spelt(left)} {symbol} {_spelt(right)}".replace(" : ", ":")
            raise FormulaError(
                f"In {text}: between terms, {symbol} forms interactions, and a term's "
                f"interaction with itself or with 1 would vanish. {_as_arithmetic(text)}"
            )
        terms: Terms = {}
        for part in {"*": (left, right, products), "/": (left, products), ":": (products,)}[symbol]:
            terms |= {key: term for key, term in part.items() if key not in terms}
        return terms

    def _power(self, base_tree: Any, exponent: Any) -> Terms:
        base, digits = self.expand(base_tree), getattr(exponent, "token", "")
        if not digits.isdecimal() or not int(digits):
            raise FormulaError(
                "A power of terms is a whole number, as in (a + b + c)^2 for all products of up "
                f"to two. {_as_arithmetic(f'{_spelt(base)}^0.5')}"
            )
        if int(digits) > _MOST_POWER and len(base) > 1:
            raise _too_many()
        terms = base
        for _ in range(min(int(digits), len(base)) - 1):
            terms = self._products(terms, base)
        if int(digits) > 1 and len(terms) == len(base) and not has_dot(base_tree):
            text = f"{_spelt(base)}^{digits}"
            raise FormulaError(
                f"In {text}: the power would vanish, since ^ forms the interactions of different "
                f"terms. {_as_arithmetic(text)}"
            )
        return terms
