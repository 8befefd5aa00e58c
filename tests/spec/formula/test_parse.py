"""A formula does what it says, or is refused, whatever its columns and levels are called."""

import ast
import contextlib
import keyword
import pickle
import random

import formulaic
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastols
from fastols.data.columns.names import StandIns, backticked
from fastols.errors import MissingExtraError, UnknownKeyError, suggestion
from fastols.spec.formula.parse import parse, parse_right_side
from fastols.spec.formula.syntax import FUNCTIONS

X, Z, Y = np.random.default_rng(0).uniform(1, 2, size=(3, 40))
WORDS = [
    *keyword.kwlist,
    *["log", "C", "I", "np", "Sum", "Intercept", "np.log", "a.b", "x.1", ".a", "a.", "a.class"],
    *[
        "2nd",
        "é",
        "e\u0301",
        "\u00b5g",
        "\ufb01t",
        "m²",
        "\uff58",
        "मूल्य",
        "°C",
        "价格",
        "__debug__",
    ],
    *["__debug__", "fastols_name_0_"],
]
PHRASES = [
    "0",
    "1",
    "2.5",
    ".",
    " a",
    "a b",
    "it's",
    '"',
    "a`b",
    "a\\",
    "a\nb",
    "a^b",
    "(",
    "%",
]
PHRASES += ["a**b", "a:b", "a ~ b", "log(z)", "{a}", "#a", "[0, 1)", "a-b", "a, b", "%"]


def names_of(parsed):
    return [":".join(atom.name for atom in term) for term in parsed.terms]


def random_terms(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice([*"abcdefg", "log(a)"])
    left, right = (random_terms(rng, depth - 1) for _ in range(2))
    sign = rng.choice([*"+++-*:/", "%in%", "**"])
    return rng.choice(["({} {} {})", "{} {} {}"]).format(left, sign, 2 if sign == "**" else right)


def test_what_is_accepted_has_formulaics_terms():
    rng, n_accepted = random.Random(0), 0
    for _ in range(500):
        formula = f"y ~ {rng.choice(['', '0 + ', '-1 + ', '1 + '])}{random_terms(rng, 3)}"
        with contextlib.suppress(fastols.FormulaError):
            parsed = parse(formula, [])
            expected = list(map(str, formulaic.Formula(formula).rhs))
            assert ["1"] * parsed.intercept + names_of(parsed) == expected, formula
            n_accepted += 1
    assert n_accepted > 150


@pytest.mark.parametrize(
    "formula",
    [f"{left} ~ x" for left in ["y - z", "-y", "y*z", "y/z", "y:z", "y^2", "y + 1", "y + 0", "2*y"]]
    + [f"{left} ~ x" for left in ["(y + z)/2", "y - 1", "1", ".", "y + (z - y)", "y %in% z"]]
    + [f"y ~ {right}" for right in ["x^2", "x + x**3", "log(x)^2", "x*x", "x:x", "x:z:x", "x/x"]]
    + [f"y ~ {right}" for right in ["(x:z)^2", "(x*z)^2", "x^0.5", "x^-1", "x^0", "x^z", "1/x"]]
    + [f"y ~ {right}" for right in ["x*1", "x/2", "x*(x + z)", "x - z", "-x", "x*z - x:y", ". - X"]]
    + [f"y ~ {right}" for right in ["(x - 1):z", "x + (0 + z)", "x - offset(z)", "x*0", "x + 2"]],
)
def test_a_part_that_would_do_nothing_is_refused_with_the_mend(formula):
    with pytest.raises(fastols.FormulaError, match=r"I\("):
        parse(formula, ["x", "y", "z"])


@pytest.mark.parametrize(
    ("right", "terms"),
    [
        ("a + b + a*b", ["a", "b", "a:b"]),
        ("(a + b):(a + b)", ["a", "b", "a:b"]),
        ("(a + b)^3 - b:a", ["a", "b"]),
        ("a * .", ["a", "b", "a:b"]),
        ("(. - key - y)^2", ["a", "b", "a:b"]),
        ("(1 + a):b", ["b", "a:b"]),
        ("0 + a - 1", ["a"]),
        ("a + np.log(b) - log(b)", ["a"]),
        ("a:b + `a:b`", ["`a:b`", "a:b"]),
        ("I(a == '**') + I(b^2)", ["I(a == '**')", "I(b ^ 2)"]),
    ],
)
def test_usual_idioms_stay(right, terms):
    whole = parse(f"y ~ {right}", ["a", "y", "b"], ["key"])
    assert names_of(whole) == terms
    for text in (right, f"~ {right}"):
        assert parse_right_side(text, ["a", "b"], ["key", "y"]) == whole._replace(targets=())


def test_each_form_refuses_the_other():
    with pytest.raises(fastols.FormulaError, match="no target"):
        parse_right_side("y ~ x", [])
    with pytest.raises(fastols.FormulaError, match="must have the form"):
        parse("~ x", [])
    with pytest.raises(fastols.FormulaError, match="'y' twice"):
        parse("y + y ~ x", [])


@pytest.mark.parametrize(
    ("name", "spelling"),
    [(name, name) for name in WORDS] + [(name, backticked(name)) for name in WORDS + PHRASES],
)
def test_any_name_works_anywhere(name, spelling):
    def fits(formula, target, *columns):
        fit = fastols.ols({name: X, "z": Z, "y": Y}, formula.replace("@", spelling))
        assert_allclose(fit.params, np.linalg.lstsq(np.c_[X**0, *columns], target)[0])
        return fit

    fit = fits("y ~ @ + z", Y, X, Z)
    fits("y~@*z", Y, X, Z, X * Z)
    fits("y ~ log(@) + I(z*@^2)", Y, np.log(X), Z * X**2)
    fits("y ~ .", Y, X, Z)
    fits("y ~ . - @", Y, Z)
    fits("@ ~ .", X, Z, Y)
    fits("log(@) ~ .", np.log(X), Z, Y)
    assert_allclose(fit.test(f"{backticked(name)} = 0")["f"], fit.tvalues[1] ** 2)


def test_names_that_python_would_merge_stay_apart():
    parsed = parse("y ~ I(\u00b5 - \u03bc) + C(g, Treatment('(0, 1] `a` ^'))", [])
    assert parsed.columns() == ["y", "\u00b5", "\u03bc", "g"]
    assert parsed.terms[1][0].node.coding.baseline == "(0, 1] `a` ^"


def test_keywords_are_names_only_where_they_cannot_be_operators():
    text = "not class > 1e-3 and`a b`not in ['if'] or in is not None and not (from == True)"
    names = StandIns(text)
    found = [node.id for node in ast.walk(ast.parse(names.plain)) if isinstance(node, ast.Name)]
    assert sorted(map(names.column_name, found)) == ["a b", "class", "from", "in"]


@pytest.mark.parametrize("spelling", ["y{}", "`y {}`"])
def test_long_sums(spelling):
    names = " + ".join(map(spelling.format, range(5000)))
    assert len(parse(f"{names} ~ x", []).targets) == len(parse(f"x ~ {names}", []).terms) == 5000


def test_levels_are_matched_exactly():
    levels = ["!", "a b", "ab", "a  b", "ab ", "a'", 'a"', "`ab`", "a**", "a^", "a:b", "b:a"]
    levels += ["(0, 1]", "[1, 2)", "a] b", "a-b", "a - b"]
    rng = np.random.default_rng(1)
    rows = {"g": levels * 5, "x": rng.normal(size=85), "y": rng.normal(size=85)}
    fit = fastols.ols(rows, "y ~ g * x")
    for term, t in zip(fit.terms, fit.tvalues, strict=True):
        turned = "x : " + term.removesuffix(":x") if term.endswith(":x") else term
        for text in (term, f"{term} = 0", f"2*{term}=0", f"0 = ({turned})"):
            assert_allclose(fit.test(text)["f"], t**2, err_msg=text)
    for text in ("g[T.a   b]", "g[T. ab] = 0", "g[T.a -b] = 0"):
        with pytest.raises(fastols.ArgumentError, match="no term"):
            fit.test(text)
        with pytest.raises(fastols.ArgumentError, match="not a term"):
            fastols.stepwise(rows, "y ~ g + x", include=text)


def test_a_difference_is_not_taken_for_a_column():
    fit = fastols.ols({"a": X, "b": Z, "a-b": X * Z, "y": Y}, "y ~ .")
    for text in ("a - b", "`a`-`b`"):
        assert fit.test(text)["f"] == fit.test("a = b")["f"] != fit.test("`a-b` = 0")["f"]


def test_only_a_slip_or_a_synonym_of_a_function_is_corrected():
    def advice(name):
        return suggestion(name, FUNCTIONS, 20, {"ln": "log"})

    for name in ("tan", "cumsum", "te", "sign", "cosh", "asin", "logit", "expm1", "log3"):
        assert advice(name).startswith("The choices are")
    meant = {"ln": "log", "lgo": "log", "LOG": "log", "centre": "center", "ofset": "offset"}
    assert [advice(name) for name in meant] == [f"Did you mean {n!r}?" for n in meant.values()]


@pytest.mark.parametrize("kind", [fastols.ColumnError, UnknownKeyError, MissingExtraError])
def test_terminal_escapes_stay_text_in_errors(kind):
    error = kind("a\x1b[2J\x9b\r\n\u202eé")
    assert str(error) == str(pickle.loads(pickle.dumps(error))) == r"a\x1b[2J\x9b\r\n\u202eé"
