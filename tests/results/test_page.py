"""The report's table of checks."""

import re

import numpy as np
import pytest

import fastols


def checks_on_page(fit, folder):
    fit.report(folder / "page.html")
    page = (folder / "page.html").read_text("utf-8")
    table = page.partition('<table class="checks">')[2].partition("</table>")[0]
    rows = [re.findall("<td>(.*?)</td>", row) for row in table.split("<tr")[2:]]
    return {name: rest for name, *rest in rows}, page


@pytest.mark.parametrize("by", [None, "g"])
def test_each_check_has_a_verdict_and_each_problem_a_remedy(tmp_path, by):
    x, z, noise = np.random.default_rng(0).uniform(-1, 1, size=(3, 2000))
    data = {"g": np.arange(2000) % 20, "x": x, "z": z, "y": x + x**2 + noise / 9}
    fit = fastols.ols(data, "y ~ x + z", by=by)
    checks, page = checks_on_page(fit, tmp_path)
    verdict, evidence, remedy = checks["Non-linearity"]
    assert (verdict, next(iter(checks))) == ("Problem", "Non-linearity")
    assert evidence.startswith("20 of 20 models" if by else "RESET p &lt; 0.001")
    assert "poly(x, 2)" in remedy
    assert checks["Collinearity"][::2] == ["No sign", ""]
    assert checks["Correlated errors"][0] == "Not checked"
    assert "reset_p_value" not in page

    fit.save(tmp_path / "model.parquet")
    checks, page = checks_on_page(fastols.load(tmp_path / "model.parquet"), tmp_path)
    assert list(checks) == ["Collinearity"]
    assert "The residuals were not checked" in page


X, Z, NOISE = np.random.default_rng(1).normal(size=(3, 200))
ROWS = {"g": np.arange(200) % 8, "<i>x": X, "z": Z, "v": X + Z, "y": X + Z + Z**2 + NOISE}
FORMULA = "y ~ `<i>x` + z"
KINDS = {
    "average": (lambda: fastols.ols(ROWS, FORMULA, by="g").average(), "Coefficients"),
    "pooled": (lambda: fastols.ols(ROWS, FORMULA, by="g").pool(), "Coefficients"),
    "instrumented": (lambda: fastols.ols(ROWS, "y ~ `<i>x` + [v ~ z]"), "Coefficients"),
    "quantile": (lambda: fastols.quantile(ROWS, FORMULA, q=[0.2, 0.8]), "Coefficients"),
    "lasso": (lambda: fastols.lasso(ROWS, FORMULA, alpha="cv"), "Coefficients"),
    "search": (lambda: fastols.best_subset(ROWS, FORMULA), "The choice"),
    "comparison": (lambda: fastols.compare(ROWS, FORMULA), "The choice"),
    "scan": (lambda: fastols.scan(ROWS, FORMULA), "Summary"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_results_have_a_report(kind, tmp_path):
    make, heading = KINDS[kind]
    make().report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert f"<h2>{heading}" in page
    assert ("&lt;i&gt;x" in page, "<i>" in page) == (True, False)


def test_a_notebook_gets_the_problems_as_a_table():
    summary = fastols.ols(ROWS, "y ~ z").summary()
    cells = re.findall("<td[^>]*>(.*?)</td>", summary._repr_html_())
    assert cells[cells.index("Non-linearity") + 1] == "RESET p &lt; 0.001"
    assert "- Non-linearity (RESET p < 0.001)." in summary
    assert max(map(len, summary.splitlines())) <= 100
