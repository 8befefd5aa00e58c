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
