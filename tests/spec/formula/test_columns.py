"""Formulas give formulaic's columns, learnt from all the rows."""

import formulaic
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastols
from tests.samples import B_PARAMS, B_X, B_Y, in_batches, mixed, only_row, oracle

FRAME = mixed(900)
NEW = mixed(40, seed=1)
ATOMS = [
    *("x", "a", "b", "size", "`odd name`", "log(z)", "I(z ** 2 / x)", "C(k)", "center(w)"),
    *("scale(time)", "poly(firm, 2)", "C(g, Sum)"),
]


def assert_as_formulaic(formula, frame=FRAME, data=None):
    fit, expected = fastols.ols(frame if data is None else data, formula), oracle(frame, formula)
    assert fit.terms == list(expected.params.index)
    assert_allclose(fit.tvalues, expected.tvalues, rtol=1e-7, atol=1e-7)
    assert_allclose(fit.bse, expected.bse, rtol=1e-7)
    columns = formulaic.model_matrix(formula, frame).rhs.model_spec.get_model_matrix(NEW)
    assert_allclose(fit.predict(NEW)["prediction"], expected.predict(columns), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x * a - x",
        "y ~ a / x",
        "y ~ (x + z + b) ** 2",
        "y ~ 0 + a:b",
        "y ~ a + a:b:size",
        "y ~ a:b:size",
        "y ~ x + a - 1",
        "log(y) ~ log1p(x) + sqrt(z) + exp(-w) + abs(x - 10) + np.sin(time) + np.cos(time)",
        "scale(y) ~ log(`odd name`) + scale(log(x)) + I(center(z) ** 2)",
        "y ~ poly(x, 5) + poly(center(z), degree=3, raw=True)",
        "y ~ C(a, Treatment('q')) * x + C(b, contr.treatment(base='v'))",
        "y ~ 0 + C(a, contr.sum) + C(size, contr.sum)",
        "y ~ C(a, levels=['r', 'p', 'q']) + C(x > 10) + {z * w}",
        "y ~ I(a == 'p') + I((x > 9) & (z < 3))",
        "y ~ . - time",
        "y ~ C(k // 2) + C(firm % 3)",
    ],
)
def test_formulas(formula):
    assert_as_formulaic(formula.replace("sqrt", "np.sqrt").replace("log1p", "np.log1p"))


@pytest.mark.slow
@settings(max_examples=80)
@given(
    st.lists(
        st.lists(st.sampled_from(ATOMS), min_size=1, max_size=3, unique=True),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
)
def test_generated_formulas(terms, intercept):
    assert_as_formulaic(f"y ~ {int(intercept)} + " + " + ".join(":".join(term) for term in terms))


@pytest.mark.usefixtures("_tiny_chunks")
def test_levels_and_transforms_come_from_every_chunk(tmp_path):
    frame = FRAME.sort_values(
        ["a", "x"], ascending=False, ignore_index=True
    )  # the baseline comes last
    frame.to_parquet(tmp_path / "data.parquet", row_group_size=50)
    assert_as_formulaic("y ~ a * scale(z) + poly(x, 4) + size + poly(k, 3)", frame, tmp_path)


def test_poly_far_from_zero_and_of_high_degree():
    far = FRAME.assign(x=FRAME["time"] + 1.7e9)
    assert_allclose(
        fastols.ols(far, "y ~ poly(x, 15)").params,
        fastols.ols(FRAME, "y ~ poly(time, 15)").params,
        rtol=1e-5,
    )
    assert_allclose(fastols.ols(far, "y ~ poly(x, 15)").vif()["vif"], 1, rtol=1e-9)


@pytest.mark.parametrize(
    "term", ["I(x^2)", "I(x**2)", "I((x + 0)^2 + 0)", "poly(x, 2, raw=True)", "x:I(x)"]
)
@pytest.mark.parametrize("kind", ["int16", "int64"])
def test_a_square_of_integers_does_not_overflow(term, kind):
    x = np.array([1, 2, 3, 5]) * (np.iinfo(kind).max // 5)
    fit = fastols.ols({"x": x.astype(kind), "y": 3 * x.astype(float) ** 2}, f"y ~ {term}")
    assert fit.params[-1] == pytest.approx(3, rel=1e-12)


def test_names_are_formulaics():
    data = {"x": B_X, "a b": B_Y, "a_b": B_X, "Sepal.Length": B_X, "y": B_Y}
    fit = fastols.ols(data, "y ~ I(x^2) + I(`a b`+a_b) + `a b` + log(Sepal.Length)")
    assert fit.terms == ["Intercept", "I(x ^ 2)", "I(`a b` + a_b)", "a b", "log(Sepal.Length)"]


def test_a_dot_leaves_out_targets_keys_and_weights():
    frame = FRAME[["x", "odd name", "g", "w", "y", "z", "k"]].set_index("k")
    fit = fastols.ols(frame, "log(y) + z ~ .", by="g", weights="w")
    assert fit.terms == ["Intercept", "x", "odd name"]
    assert fit.keys["target"].to_pylist()[:2] == ["log(y)", "z"]


def test_a_dot_leaves_out_the_index_that_pandas_saved(tmp_path):
    FRAME[["x", "y"]].sample(frac=1, random_state=0).to_parquet(tmp_path / "data.parquet")
    assert fastols.ols(tmp_path, "y ~ .").terms == ["Intercept", "x"]


def test_an_offset_has_coefficient_one():
    fit, moved = fastols.ols(FRAME, "y ~ x + offset(2 * z)"), fastols.ols(FRAME, "I(y - 2 * z) ~ x")
    assert_allclose(fit.params, moved.params, rtol=1e-13)
    for name in ("prediction", "lower", "upper"):
        assert_allclose(
            fit.predict(NEW, "prediction")[name],
            moved.predict(NEW, "prediction")[name] + 2 * NEW["z"],
        )
    assert_allclose(np.add(*fit.diagnostics(["fitted", "residual"]).columns), FRAME["y"])


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ log(z)",
        "y ~ center(log(z))",
        "y ~ poly(log(z), 2)",
        "y ~ log(z):b",
        "log(z) ~ x",
        "y ~ sin(log(z))",
    ],
)
def test_log_of_zero_marks_only_its_group(formula):
    frame = FRAME.assign(z=FRAME["z"].mask(FRAME.index == 5, 0))
    statuses = fastols.ols(frame, formula, by="g").statistics()["status"].to_pylist()
    assert statuses == ["non_finite" if group == frame["g"][5] else "ok" for group in range(3)]


@pytest.mark.parametrize(
    "formula",
    ["y ~ a", "y ~ x:a", "y ~ x + one", "y ~ I(a == 'p')", "y ~ C(z > 2)", "y ~ poly(z, 2)"],
)
def test_a_null_in_any_part_of_a_term_drops_the_row(formula):
    frame = FRAME.assign(one="only")
    frame.loc[[0, 7], ["a", "one", "z"]] = None
    fit = fastols.ols(frame, formula)
    assert only_row(fit.statistics())["n_dropped"] == 2
    assert fit.rsquared == pytest.approx(fastols.ols(frame.dropna(), formula).rsquared, rel=1e-11)


def test_levels_that_no_usable_row_has_get_no_column():
    frame = FRAME.assign(y=FRAME["y"].mask(FRAME["a"] == "p")).query("size != 'lo'")
    fit = fastols.ols(frame, "y ~ a + size")
    assert fit.terms == ["Intercept", "a[T.r]", "size[T.hi]"]
    assert "ok" in repr(fit)


def test_dictionaries_that_differ_by_chunk_declare_no_order():
    chunks = [pa.array(part).dictionary_encode() for part in (["c", "a"], ["b", "a"])]
    assert fastols.ols(pa.table({"f": pa.chunked_array(chunks), "y": B_Y}), "y ~ f").terms[1:] == [
        "f[T.b]",
        "f[T.c]",
    ]


def test_bins_from_pandas_are_a_factor():
    frame = FRAME.assign(z=pd.cut(FRAME["z"], [1, 2, 3, 4]))
    fit = fastols.ols(frame, "y ~ z")
    assert fit.terms == ["Intercept", "z[T.2 to 3]", "z[T.3 to 4]"]
    assert_allclose(fit.predict(frame)["prediction"], frame.groupby("z")["y"].transform("mean"))


def test_text_named_in_x_is_a_factor_too():
    assert fastols.ols(FRAME, y="y", x=["b", "x"]).terms == ["Intercept", "b[T.v]", "x"]


def test_rounding_hidden_by_centring_is_still_rounding():
    frame = FRAME.assign(x=FRAME["x"] + 1e7, z=FRAME["z"] + 1e7).eval("total = x + z")
    assert np.isnan(fastols.ols(frame, "y ~ center(x) + center(z) + center(total)").params[3])


def test_a_stream_is_read_once_if_nothing_has_to_be_learnt():
    table = pa.table(FRAME)
    formula = "y ~ log(x) * C(a, levels=['p', 'q', 'r'])"
    assert_allclose(
        fastols.ols(in_batches(table, 50), formula).params, fastols.ols(table, formula).params
    )
    for formula in ("y ~ a", "y ~ center(x)"):
        stream = in_batches(table, 50)
        with pytest.raises(fastols.DataError, match=r"second pass.*only once"):
            fastols.ols(stream, formula)
        assert len(stream.read_all()) == len(table)


@pytest.mark.parametrize(
    ("values", "message", "options"),
    [
        (["1", "2", "?", "3", " 4.0"], r"'x' is text.*'\?'.*missing=\['\?'\]", {"missing": "?"}),
        (["1,0", "2,0", None, "3,0", "4"], r"'x' is text.*'1,0'.*decimal=','", {"decimal": ","}),
        (["1", "2", None, "3", "4"], r"decimal='\.'.*C\(x\)", {"decimal": "."}),
    ],
)
@pytest.mark.parametrize("encode", [pa.array, lambda values: pa.array(values, pa.string_view())])
def test_numbers_stored_as_text_never_become_dummies(values, message, options, encode):
    data = {"x": encode(values), "y": [1, 3, 9, 2, 4]}
    for formula in ("y ~ x", "y ~ log(x)", "x ~ y"):
        with pytest.raises(fastols.ColumnError, match=message):
            fastols.ols(data, formula)
    fit = fastols.ols(data, "y ~ x", **options)
    assert_allclose(fit.params, B_PARAMS)
    assert fit.predict(data)["prediction"].null_count == 1
    assert len(fastols.ols(data, "y ~ C(x)").terms) >= 4


def test_marks_that_were_not_listed_are_refused():
    with pytest.raises(fastols.ColumnError, match=r"missing=\['\?', 'n\.a\.'\]"):
        fastols.ols({"x": ["1", "?", "n.a.", "4", "5"], "y": range(5)}, "y ~ x", missing="?")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ (x + z", r"See y ~ >>\(<<x"),
        ("y ~ x z", "Missing operator between `x` and `z`"),
        ("y ~ log(x,,)", "invalid syntax"),
        ("y ~ x | z | k", "one . at most"),
        ("y ~ lgo(x)", "no function 'lgo'. Did you mean 'log'"),
        ("y ~ log(x, 10)", "takes only 'x'"),
        ("y ~ log(wx)", "no column 'wx'"),
        ("y ~ I(x.max())", "no function 'x.max'"),
        ("y ~ I([v for v in x])", "is not allowed"),
        ("y ~ poly(x, z)", "must be a constant"),
        ("y ~ poly(x, 0)", "from 1 to 30"),
        ("y ~ poly(k, 4)", "number of distinct values, 4"),
        ("y ~ log(poly(x, 2))", "cannot stand inside"),
        ("y ~ x:offset(z)", "offset cannot be part"),
        ("y ~ 2:x", r"write I\(2 \* x\)"),
        ("C(k) ~ x", "cannot be a target"),
        ("y ~ C(a, Helmert)", "must be Sum"),
        ("y ~ C(a, Treatment('Q'))", "no level 'Q'. Did you mean 'q'"),
        ("y ~ C(a, levels=['p', 'q'])", "has 'r', which its levels do not list"),
        ("y ~ I(x == 'p')", "'x' holds numbers"),
        ("y ~ (x + z + k + w) ** 40", "too many terms"),
        ("y ~ C(time):C(x)", r"With C\(time\):C\(x\) the model has .* the limit is 10,000"),
    ],
)
def test_a_faulty_formula_is_pointed_at(formula, message):
    with pytest.raises(fastols.FastOLSError, match=message):
        fastols.ols(FRAME, formula)


def test_a_formula_is_never_run(tmp_path):
    with pytest.raises(fastols.FormulaError, match="no function"):
        fastols.ols(FRAME, f"y ~ I(open({str(tmp_path / 'made')!r}, 'w'))")
    assert not list(tmp_path.iterdir())


@settings(max_examples=400)
@given(
    st.lists(
        st.sampled_from([*"~+-*:/^().,`'[]{}|=01 ", "x", "y", "a", "I(", "C(", "poly(", "**", "2"]),
        max_size=9,
    )
)
def test_any_text_gives_a_fit_or_our_own_error(tokens):
    try:
        outcome = fastols.ols(FRAME[:30], "y ~ " + "".join(tokens))
    except fastols.FastOLSError as error:
        outcome = error
    assert isinstance(
        outcome, fastols.Fit | fastols.FormulaError | fastols.ColumnError | fastols.ArgumentError
    )


def test_a_factor_that_is_too_large_is_refused():
    ids = pd.DataFrame(
        {"id": [f"user-{row}" for row in range(300_000)], "y": 1.0, "g": range(300_000)}
    )
    with pytest.raises(fastols.ColumnError, match="id has more than 5,000 levels"):
        fastols.ols(ids, "y ~ id")
    with pytest.raises(fastols.ArgumentError, match=r"GiB.*C\(g % 3000\) has 2,999"):
        fastols.ols(ids, "y ~ C(g % 3000)", by="g")
