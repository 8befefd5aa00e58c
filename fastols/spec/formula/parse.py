"""Reads a formula into targets and terms, with formulaic's parser."""

import ast
import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fastols.data.columns.bundles import BUNDLE
from fastols.data.columns.names import CONSTANTS, STRING, StandIns, backticked
from fastols.errors import FormulaError
from fastols.spec.formula import parts
from fastols.spec.formula.expressions import read_expression
from fastols.spec.formula.terms import Atom as Atom
from fastols.spec.formula.terms import Expander, Term, has_dot, summands, symbol_of, term_name
from fastols.spec.formula.terms import column_atom as column_atom

_SUM_OF_NAMES = r" *{0}(?: *\+ *{0})*+ *".format("[A-Za-z_][A-Za-z0-9_]*+")
_PLAIN_FORMULA = re.compile(f"({_SUM_OF_NAMES})?~{_SUM_OF_NAMES}")
_LISTED_NAME = r"`[^`+]++`|[A-Za-z_][\w.]*+"
_LISTED_TARGETS = re.compile(rf"\s*+(?:{_LISTED_NAME})(?:\s*+\+\s*+(?:{_LISTED_NAME}))*+\s*+~")
_DEPENDS_ON_COLUMNS = re.compile(r"(?<!\w)\.(?!\w)|\bpi\b|" + "|".join(CONSTANTS))


class Parsed(NamedTuple):
    """A model before its data has been seen.

    With instruments, `terms` are the exogenous ones, then the instruments, then the endogenous
    ones. One state of all those columns holds both stages.
    """

    targets: tuple[Atom, ...]
    terms: tuple[tuple[Atom, ...], ...]
    intercept: bool
    keeps_levels: bool = False  # every level of every factor has a column
    absorbed: parts.Effects = ()  # they span the constant, so `intercept` is then false
    n_instruments: int = 0
    n_endogenous: int = 0

    def absorbing(self, effects: Iterable[tuple[str, ...]]) -> "Parsed":
        """Give the model with more absorbed effects. One that is named twice counts once."""
        distinct: dict[frozenset[str], tuple[str, ...]] = {}
        for effect in (*self.absorbed, *effects):
            distinct.setdefault(frozenset(effect), effect)
        if not distinct:
            return self
        return self._replace(absorbed=tuple(distinct.values()), intercept=False)

    def absorbed_columns(self) -> list[str]:
        """List the columns that label the absorbed effects' levels."""
        return list(dict.fromkeys(itertools.chain(*self.absorbed)))

    def atoms(self) -> list[Atom]:
        """List the targets, and then the atoms of each term."""
        return [*self.targets, *itertools.chain(*self.terms)]

    def columns(self) -> list[str]:
        """List the data's columns that the targets and the terms read."""
        return [name for atom in self.atoms() for name in atom.node.columns()]


def unbundled(parsed: Parsed) -> Parsed:
    """Give a model whose targets are named columns, if they were a bundle."""
    if parsed.targets[0].node.value != BUNDLE:
        return parsed
    return parsed._replace(targets=tuple(map(column_atom, parsed.targets[0].labels or ())))


def _escaped(string: str) -> str:
    """Spell a string without the brackets and backticks that formulaic would try to pair."""
    if not re.search(r"[][(){}`]", string):
        return string
    return "'" + "".join(f"\\U{ord(char):08x}" for char in ast.literal_eval(string)) + "'"


class _Text(StandIns):
    """A formula as formulaic must see it.

    Awkward names have stand-ins, and `^` becomes `**`: inside a function, Python would read it as
    exclusive-or, and bind it more loosely than a sum.
    """

    def __init__(self, formula: str, columns: Collection[str]) -> None:
        super().__init__(formula, columns)
        self._power = "**" if "**" in re.sub(STRING, "", self.plain) else "^"

    def tree(self) -> Any:
        """Give formulaic's tree, whose right side begins with the intercept."""
        from formulaic.parser import DefaultFormulaParser

        plain = re.sub(
            rf"({STRING})|\^",
            lambda found: _escaped(found[1]) if found[1] else "**",
            self.plain,
        )
        return DefaultFormulaParser(feature_flags={"all"}).get_ast(plain, context={})

    def shown(self, text: str) -> str:
        """Give an expression as the user wrote it."""
        text = re.sub(rf"({STRING})|\*\*", lambda found: found[1] or self._power, text)
        return self.restored(text)

    def atom(self, token: Any) -> Atom:
        """Read a leaf of the tree."""
        if token.kind.value == "name":
            return column_atom(self.column_name(token.token))
        shown = self.shown(token.token)
        if token.kind.value == "python":
            node = read_expression(token.token, shown, self.column_name, self._columns)
            if node.columns():
                return Atom(node, shown)
        name = shown.strip("'\"")
        raise FormulaError(
            f"{shown} uses no column. To scale a column, write I(2 * x). If that is a column's "
            f"name, write {backticked(name)}."
        )


def _targets(tree: Any, text: _Text) -> Iterator[Atom]:
    for sign, part in summands(tree):
        symbol = symbol_of(part) if sign == "+" else sign
        if symbol in ("+", "-") and sign == "+":
            yield from _targets(part, text)
        elif symbol or part.kind.value == "value":
            raise FormulaError(
                "Before the ~, a formula lists its targets, joined by +, so "
                f"{text.shown(symbol or part.token)!r} has no meaning there. For arithmetic, write "
                "I(a - b) ~ x. Put a name that is not one word, or is a number, in backticks."
            )
        elif not (atom := text.atom(part)).node.is_one_number:
            raise FormulaError(f"{atom.name} cannot be a target, which is one column of numbers.")
        else:
            yield atom


def _model(targets: Sequence[Atom], *sets: Collection[Term]) -> Parsed:
    """Put each set of terms in order of degree, under names that tell them apart."""
    all_terms = [term for terms in sets for term in sorted(terms, key=len)]
    for node, count in Counter(atom.node for atom in targets).items():
        if count > 1:
            name = next(atom.name for atom in targets if atom.node == node)
            raise FormulaError(f"The formula names the target {name!r} twice.")
    counts = Counter(term_name(term) if term else "Intercept" for term in all_terms)
    terms = [
        (term[0]._replace(name=backticked(term[0].name)),)
        if len(term) == 1 and term[0].node.operation == "column" and counts[term[0].name] > 1
        else term
        for term in filter(None, all_terms)
    ]
    return Parsed(tuple(targets), tuple(terms), len(terms) < len(all_terms))


def _columns_in(terms: Iterable[Term]) -> set[str]:
    return {name for term in terms for atom in term for name in atom.node.columns()}


def _parse(
    formula: str, text: _Text, columns: Sequence[str], reserved: Iterable[str], has_targets: bool
) -> Parsed:
    tree = text.tree()
    *left, right = tree.args if symbol_of(tree) == "~" else [tree]
    if bool(left) != has_targets:
        form = "'y ~ a + b'" if has_targets else "'~ a + b', with no target"
        raise FormulaError(f"The formula {formula[:400]!r} must have the form {form}.")
    targets = [target for side in left for target in _targets(side, text)]
    used = {name for target in targets for name in target.node.columns()}
    right, effects = parts.split_at_bar(right)
    absorbed = () if effects is None else parts.read_effects(effects, Expander(text.atom))
    used.update(*absorbed)
    reserved = set(reserved)

    def expander(set_aside: Any = None) -> Expander:
        free = [name for name in columns if name not in used]
        return Expander(text.atom, free, used | reserved, set_aside)

    if (brackets := parts.find_brackets(right)) is None:
        return _model(targets, expander().expand(right, is_whole=True).values()).absorbing(absorbed)
    # A dot on either side leaves out the columns that the brackets name.
    used |= _columns_in(parts.read_brackets(brackets, expander())[0].values())
    endogenous, instruments = parts.read_brackets(brackets, expander())
    used |= set() if has_dot(brackets) else _columns_in(instruments.values())
    exogenous = expander(brackets).expand(right, is_whole=True)
    instruments = parts.excluded_instruments(exogenous, endogenous, instruments)
    model = _model(targets, exogenous.values(), instruments.values(), endogenous.values())
    if parts.asks_for_constant(brackets) and not (model.intercept or absorbed):
        raise FormulaError("To have a constant as an instrument alone, add a column of ones.")
    counted = model._replace(n_instruments=len(instruments), n_endogenous=len(endogenous))
    return counted.absorbing(absorbed)


def parser_faults() -> tuple[type[Exception], ...]:
    """List what formulaic raises. It lets some malformed input through to code that then fails."""
    from formulaic.errors import FormulaicError

    builtin = SyntaxError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError
    return FormulaicError, *builtin, RuntimeError, StopIteration


@functools.lru_cache(maxsize=256)
def _parse_once(
    formula: str, columns: tuple[str, ...], reserved: tuple[str, ...], has_targets: bool
) -> Parsed:
    # A plain formula spares importing formulaic, and pandas with it.
    if (plain := _PLAIN_FORMULA.fullmatch(formula)) and bool(plain[1]) == has_targets:
        left, right = (map(column_atom, re.findall(r"\w+", side)) for side in formula.split("~"))
        return _model(list(left), [(), *((atom,) for atom in dict.fromkeys(right))])
    text = _Text(formula, {*columns, *reserved})
    try:
        return _parse(formula, text, columns, reserved, has_targets)
    except FormulaError as error:
        raise FormulaError(text.restored(str(error))) from None
    except parser_faults() as error:
        cause, _, place = text.shown(re.sub(r"\x1b\[[0-9;]*m", "", str(error))).partition("\n\n")
        place = place.replace("⧛", ">>").replace("⧚", "<<")
        where = f" See {place}" if place and len(place) < 400 else ""
        cause = cause.replace("(<unknown>, line 1)", "inside a function's brackets.")
        if formula.count("~") > 1:
            cause += f" Instruments go in brackets, as in {parts.INSTRUMENTS_FORM}."
        raise FormulaError(
            f"Cannot read the formula {formula[:400]!r}: {cause} Arithmetic goes inside I(), and a "
            f"name that is not one word goes in backticks.{where}"
        ) from None


@functools.lru_cache(maxsize=256)
def absorbed_in(formula: str) -> parts.Effects:
    """Give a formula's absorbed effects before its data is opened. `parse` reports any fault."""
    if "|" in formula:
        with contextlib.suppress(FormulaError, *parser_faults()):
            text = _Text(formula, ())
            if (effects := parts.split_at_bar(text.tree().args[-1])[1]) is not None:
                return parts.read_effects(effects, Expander(text.atom))
    return ()


def _parse_for(
    formula: str, columns: Iterable[str], reserved: Iterable[str], has_targets: bool
) -> Parsed:
    if not _DEPENDS_ON_COLUMNS.search(formula):
        columns = reserved = ()
    return _parse_once(formula, tuple(columns), tuple(reserved), has_targets)


def parse(formula: str, columns: Iterable[str], reserved: Iterable[str] = ()) -> Parsed:
    """Parse `targets ~ terms`. A dot stands for those of `columns` that no target uses.

    `reserved` are the data's other columns, such as keys. Removing one from a dot is harmless.
    """
    return _parse_for(formula, columns, reserved, has_targets=True)


def listed_targets(formula: str) -> tuple[list[str], str]:
    """Give the targets and the right side, if the left is only a sum of names. Else give none."""
    if not (left := _LISTED_TARGETS.match(formula)):
        return [], formula
    names = [name.strip().strip("`") for name in left[0][:-1].split("+")]
    return names, formula[left.end() - 1 :]


def parse_right_side(text: str, columns: Iterable[str], reserved: Iterable[str] = ()) -> Parsed:
    """Parse `~ terms`, with or without the tilde, as `parse` would. The model has no targets."""
    return _parse_for(text, columns, reserved, has_targets=False)
