"""The grammar of absorbed effects and instruments, and the arguments that label rows."""

import numpy as np
import pytest

import fastols
from fastols.spec.arguments import make_request
from fastols.spec.formula.parse import parse
from fastols.spec.formula.terms import term_name
from fastols.spec.options import ModelArguments

DATA = {name: np.arange(12.0) ** (at % 3 + 1) % 7 for at, name in enumerate("yxazfgh")}


def names(parsed):
    return [term_name(term) for term in parsed.terms]


def request(data, formula, y=None, x=None, **roles):
    model = ModelArguments(y, x, roles=roles)
    return make_request(data, formula, model, {}, takes_panel_parts=True)


def test_effects_follow_the_bar_and_take_the_intercept():
    parsed = parse("y ~ x | f + g:h + h:g + C(f) + `a b`", [])
    assert parsed.absorbed == (("f",), ("g", "h"), ("a b",))
    assert names(parsed) == ["x"]
    assert not parsed.intercept


def test_terms_are_exogenous_then_instruments_then_endogenous():
    parsed = parse("y ~ [a:x + a ~ z + x + z + z:x] + x:w + x", [])
    assert names(parsed) == ["x", "x:w", "z", "z:x", "a", "a:x"]
    assert (parsed.n_instruments, parsed.n_endogenous, parsed.intercept) == (2, 2, True)


def test_a_dot_leaves_out_columns_with_another_part():
    found = request(DATA, "y ~ . + [a ~ z] | f", absorb="g", unit="h")
    assert names(found.parsed) == ["x", "z", "a"]
    assert found.parsed.absorbed == (("f",), ("g",))
    assert names(parse("y ~ x + [a ~ .] | f", "yxazfg")) == ["x", "z", "g", "a"]


@pytest.mark.parametrize("absorb", ["f + g:h", ["f", "g:h"], ["f", ("g", "h")]])
def test_absorb_names_what_the_bar_does(absorb):
    found = request(DATA, None, "y", "x", absorb=absorb)
    assert found.parsed == parse("y ~ x | f + g:h", [])
    assert list(found.roles.values()) == ["f", "g", "h"]


def test_arrays_give_several_effects_and_clusterings():
    pair = [DATA["f"], DATA["g"]]
    spec = request(
        None, None, DATA["y"], DATA["x"], absorb=pair, cluster=np.transpose(pair)
    ).learn()
    assert spec.parsed.absorbed == (("absorb",), ("absorb2",))
    assert spec.clusters == ["cluster", "cluster2"]


def test_labels_in_text_files_keep_their_spelling(tmp_path):
    (path := tmp_path / "rows.csv").write_text("y,x,f\n1,2,01\n2,3,1\n4,1,2\n")
    for found in (request(path, "y ~ x | f"), request(path, "y ~ x", absorb="f")):
        assert next(found.source.read(["f"], 1)).columns["f"].to_pylist() == ["01", "1", "2"]


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("y ~ x | f | g", "one | at most"),
        ("y ~ x | f^g", "state:year"),
        ("y ~ x | .", "name the columns"),
        ("y ~ x | log(f)", "Only columns"),
        ("y ~ x | nope", "nope"),
        ("y ~ x | f | a ~ z", "Instruments go in brackets"),
        ("y ~ [a ~ z] + [x ~ g]", "one pair of brackets"),
        ("y ~ a + [a ~ z]", "outside the brackets"),
        ("y ~ [a ~ a + z]", "an instrument"),
        ("y ~ x + [a ~ x]", "not itself a term"),
        ("y ~ x:[a ~ z]", "inside the brackets"),
        ("y ~ [a ~ z + offset(x)]", "offsets"),
        ("y ~ 0 + [a ~ 1 + z]", "column of ones"),
    ],
)
def test_faults_in_the_parts_are_named(formula, words):
    with pytest.raises(fastols.FastOLSError) as caught:
        fastols.ols(DATA, formula)
    assert words in str(caught.value)


@pytest.mark.parametrize("formula", ["y ~ x | f", "y ~ x + [a ~ z]"])
@pytest.mark.parametrize(
    "call",
    [
        lambda formula: fastols.rolling(DATA, formula, window=5),
        lambda formula: fastols.scan(DATA, formula),
        lambda formula: fastols.scan(DATA, y="y", x="g", controls=formula),
        lambda formula: fastols.best_subset(DATA, formula),
        lambda formula: fastols.lasso(DATA, formula),
        lambda formula: fastols.knn(DATA, formula),
    ],
)
def test_other_entry_points_refuse_the_parts(call, formula):
    with pytest.raises(fastols.FastOLSError, match="Only ols"):
        call(formula)


def test_cluster_implies_its_covariance_and_takes_up_to_three_columns():
    implied = fastols.ols(DATA, "y ~ x", cluster=["f"])
    assert np.array_equal(implied.bse, fastols.ols(DATA, "y ~ x", cov="cluster", cluster="f").bse)
    with pytest.raises(fastols.FastOLSError, match="up to 3"):
        fastols.ols(DATA, "y ~ x", cluster=["f", "g", "h", "z"])
