"""The commands that take model files."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.cli.test_commands import run

X, Z, NOISE = np.random.default_rng(0).normal(size=(3, 400))
G = np.arange(400) % 8
ROWS = pa.table({"g": G, "x": X, "z": Z, "v": X + Z, "y": np.exp(G / 9 + X * G / 20 + NOISE / 3)})
KINDS = {
    "linear": lambda: fastols.ols(ROWS, "y ~ x", by="g"),
    "pooled": lambda: KINDS["linear"]().pool(),
    "absorbed": lambda: fastols.ols(ROWS, "y ~ x | g"),
    "instrumented": lambda: fastols.ols(ROWS, "y ~ [v ~ z]"),
    "glm": lambda: fastols.glm(ROWS, "y ~ x", family="gamma", by="g"),
    "huber": lambda: fastols.huber(ROWS, "y ~ x"),
    "quantile": lambda: fastols.quantile(ROWS, "y ~ x", q=[0.1, 0.9]),
    "penalised": lambda: fastols.lasso(ROWS, "y ~ x + z", alpha=0.01),
    "knn": lambda: fastols.knn(ROWS, "y ~ x"),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pq.write_table(ROWS, "rows.parquet")


def written(*arguments):
    result = run(*arguments, "-o", "out.parquet")
    assert result.exit_code == 0, result.stderr
    return pq.read_table("out.parquet").to_pydict()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_shown_scored_and_reported(kind, tmp_path):
    model = KINDS[kind]()
    model.save("model.parquet")
    assert run("show", "model.parquet").stdout.startswith("y ~ ")
    statistics = written("show", "model.parquet", "--table", "statistics")
    assert statistics == model.statistics().to_pydict()
    assert written("score", "model.parquet", "rows.parquet") == model.score(ROWS).to_pydict()
    assert run("report", "model.parquet").exit_code == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<h2>Summary" in page
    assert ("<h2>Coefficients" in page) == (kind != "knn")
    if kind != "knn":
        assert written("show", "model.parquet") == model.coefficients().to_pydict()


@pytest.mark.parametrize("formula", ["y ~ x | g", "y ~ [v ~ z]"])
def test_a_formula_without_checks_has_a_report(formula, tmp_path):
    assert run("report", "rows.parquet", formula).exit_code == 0
    assert "<h2>Coefficients" in (tmp_path / "report.html").read_text("utf-8")


def test_merging_on_to_an_input_is_all_or_nothing(tmp_path):
    fastols.ols(ROWS[:200], "y ~ x", by="g").save("a.parquet")
    fastols.ols(ROWS[200:], "y ~ x", by="g").save("b.parquet")
    merging = ["merge", "a.parquet", "b.parquet", "--save", "a.parquet"]
    assert run(*merging).exit_code == 0
    assert_allclose(fastols.load("a.parquet").params, KINDS["linear"]().params)
    before = (tmp_path / "a.parquet").read_bytes()
    again = run(*merging)
    assert (again.exit_code, "--allow-repeats" in again.stderr) == (1, True)
    assert run(*merging, "--allow-repeats", "-o", "b.parquet").exit_code == 1
    assert (tmp_path / "a.parquet").read_bytes() == before


def test_pooling_and_adjusting():
    fit = KINDS["linear"]()
    fit.save("model.parquet")
    table = written("pool", "model.parquet", "--term", "x", "--table", "population", "--save", "p")
    assert table == fit.pool("x").population().to_pydict()
    assert_allclose(fastols.load("p").params, fit.pool("x").params)
    expected = fit.coefficients(adjust="holm").to_pydict()
    assert written("show", "model.parquet", "--adjust", "holm") == expected
    assert written("fit", "rows.parquet", "y ~ x", "--by", "g", "--adjust", "holm") == expected
    assert "p_adjusted" in run("huber", "rows.parquet", "y ~ x", "--adjust", "bh").stdout


@pytest.mark.parametrize(
    ("kind", "arguments", "code", "message"),
    [
        ("linear", "pool m.parquet --save m.parquet", 1, "one of the inputs"),
        ("linear", "show m.parquet -o m.parquet", 1, "one of the inputs"),
        ("linear", "show m.parquet --table wide --adjust bh", 2, "--adjust goes with"),
        ("linear", "show m.parquet --table population", 1, "fastols pool"),
        ("linear", "report m.parquet --by g", 2, "--by goes with files"),
        ("linear", "report rows.parquet", 1, "model"),
        ("linear", "score m.parquet rows.parquet --filter g>0 --strict", 1, "1 of 8 models"),
        ("linear", "score m.parquet rows.parquet --filter g>9", 1, "No row"),
        ("knn", "show m.parquet --table wide", 1, "no table of coefficients"),
        ("knn", "pool m.parquet", 1, "least-squares"),
        ("huber", "merge m.parquet m.parquet --save n.parquet", 1, "merged"),
        ("penalised", "show m.parquet --adjust bh", 1, "no p-values"),
    ],
)
def test_refusals(kind, arguments, code, message):
    KINDS[kind]().save("m.parquet")
    result = run(*arguments.split())
    assert (result.exit_code, message in result.stderr) == (code, True), result.stderr


def test_contrasts_averages_and_types_of_anova():
    fit = fastols.ols(ROWS, "y ~ x * v", by="g")
    fit.save("model.parquet")
    cases = {
        ("--contrast", "x - v", "--adjust", "holm"): fit.contrast("x - v", adjust="holm"),
        ("--table", "anova", "--anova-type", "3"): fit.anova(3),
        ("--table", "average", "--average-lags", "2"): fit.average(2).coefficients(),
        ("--table", "average", "--contrast", "x - v"): fit.average().contrast("x - v"),
    }
    for flags, expected in cases.items():
        assert written("show", "model.parquet", *flags) == expected.to_pydict()
    averaged = written("huber", "rows.parquet", "y ~ x", "--by", "g", "--table", "average")
    assert_allclose(averaged["estimate"], fastols.huber(ROWS, "y ~ x", by="g").params.mean(axis=0))
    assert run("show", "model.parquet", "--anova-type", "3").exit_code == 2
    KINDS["penalised"]().save("lasso.parquet")
    assert run("show", "lasso.parquet", "--contrast", "x").exit_code == 1


def test_taking_and_setting_side_by_side(tmp_path):
    fit, within = KINDS["linear"](), KINDS["absorbed"]()
    fit.save("model.parquet")
    within.save("within.parquet")
    (tmp_path / "keys.csv").write_text("g,note\n5,a\n2,b\n")
    assert run("take", "model.parquet", "keys.csv", "--save", "some.parquet").exit_code == 0
    assert_allclose(fastols.load("some.parquet").params, fit.params[[2, 5]])
    flags = "--title", "A", "--title", "B", "--term", "x", "--to", "latex"
    expected = fastols.table({"A": fit.take([2, 5]), "B": within}, "x").to_latex()
    assert run("table", "some.parquet", "within.parquet", *flags).stdout == expected
    assert run("table", "some.parquet", *flags).exit_code == 2


@pytest.mark.parametrize("name", ["lasso", "ridge"])
def test_penalised_fits(name):
    flags = "--by", "g", "--alpha", "cv", "--rule", "1se", "--unpenalised", "z", "--folds", "5"
    options = {"by": "g", "alpha": "cv", "rule": "1se", "unpenalised": "z", "folds": 5}
    fit = getattr(fastols, name)(ROWS, "y ~ x + z", **options)
    assert written(name, "rows.parquet", "y ~ x + z", *flags) == fit.coefficients().to_pydict()
    errors = written(name, "rows.parquet", "y ~ x + z", *flags, "--table", "cross_validate")
    assert errors == fit.cross_validate().to_pydict()
