import html
import re

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

import fastols
from fastols.data.output.report import figure, p_cell


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"firm": np.arange(240) % 30, "kind": np.array(list("abc"))[rng.integers(3, size=240)]}
    )
    frame[["x", "z", "noise"]] = rng.normal(size=(240, 3))
    return frame.eval("y = 1000 + 2 * x - 0.1 * z + noise").eval("half = firm % 2")


def cells_of(page):
    rows = re.findall(r"<tr>(.*?)</tr>", page, re.S)
    found = [re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row, re.S) for row in rows]
    assert not any("<" in text for row in found for text in row)
    return [[html.unescape(text).strip() for text in row] for row in found]


def test_models_stand_side_by_side(panel):
    plain, within = (
        fastols.ols(panel, "y ~ x"),
        fastols.ols(panel, "y ~ x + z | firm", cluster="firm"),
    )
    header, *rows = cells_of(fastols.table({"Plain": plain, "Within": within}).to_html())
    named = {name: values for name, *values in rows}
    assert header == ["", "Plain", "Within"]
    assert named["x"] == [f"{plain.params[1]:.2f}***", f"{within.params[0]:.2f}***"]
    assert rows[4] == ["", f"({plain.bse[1]:.4f})", f"({within.bse[0]:.4f})"]
    assert named["Intercept"] == ["1,000***", ""]
    assert named["Effects of firm"] == ["no", "yes"]
    assert named["Errors"] == ["classical", "clustered by firm"]
    assert named["Clusters"] == ["", "30"]
    assert named["Observations"] == ["240", "240"]
    assert named["R²"][0] == f"{plain.rsquared:.3f}"


def test_every_kind_of_model_has_a_column(panel):
    by_firm = fastols.ols(panel, "y ~ x", by="firm")
    fits = [
        fastols.ols(panel, "y ~ x", by="half"),
        fastols.quantile(panel, "y ~ x", q=[0.25, 0.75]),
        fastols.huber(panel, "y ~ x"),
        fastols.lasso(panel, "y ~ x", alpha=0.01),
        by_firm.average(),
        by_firm.pool()[3],
    ]
    header, _, slopes, *_ = cells_of(fastols.table(fits, "x", stars=False, digits=6).to_html())
    assert header[1:6] == ["half = 0", "half = 1", "q = 0.25", "q = 0.75", "(5)"]
    expected = np.concatenate([np.atleast_2d(fit.params)[:, 1] for fit in fits])
    assert list(map(float, slopes[1:])) == pytest.approx(expected, rel=1e-5)


def test_an_average_names_its_errors_and_counts_its_models(panel):
    fit = fastols.ols(panel.rename(columns={"firm": "Newey-West"}), "y ~ x", by="Newey-West")
    named = {
        name: rest
        for name, *rest in cells_of(fastols.table([fit.average(), fit.average(1)]).to_html())
    }
    assert named["Errors"] == ["spread of models", "Newey-West, 1 lag"]
    assert named["Models averaged"] == ["30", "30"]


def test_chosen_terms_come_in_their_order(panel):
    fit = fastols.ols(panel, "y ~ x + kind + z")
    names = [row[0] for row in cells_of(fastols.table(fit, ["z", "kind"]).to_html())[2:8:2]]
    assert names == ["z", *fit.terms[2:4]]


def test_names_stay_text(panel):
    name = r"[a](b) *c* _d_ <i>|$x^2$ & 5% #{\input} ~"
    shown = fastols.table({name: fastols.ols(panel.rename(columns={"x": name}), y="y", x=name)})
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(shown.to_markdown())
    assert cells_of(rendered) == cells_of(shown.to_html())
    assert cells_of(rendered)[0][1] == name
    escaped = (
        r"{[}a{]}(b) {*}c{*} \_d\_ \textless{}i\textgreater{}\textbar{}\$x\textasciicircum{}2\$ "
        r"\& 5\% \#\{\textbackslash{}input\} \textasciitilde{}"
    )
    assert shown.to_latex().count(escaped) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rows: fastols.table([]), "from 1 to"),
        (lambda rows: fastols.table("fit"), "not a str"),
        (lambda rows: fastols.table(fastols.best_subset(rows, "y ~ x + z")), "best"),
        (lambda rows: fastols.table(fastols.ols(rows, "y ~ 1", by="x")), "take"),
        (lambda rows: fastols.table(fastols.ols(rows, "y ~ x"), "xx"), "Did you mean 'x'"),
    ],
)
def test_what_has_no_table_is_refused(panel, make, message):
    with pytest.raises(fastols.ArgumentError, match=message):
        make(panel)


def test_figures_have_four_digits():
    values = [0.8, -12.3456, 9.99996, 123456.7, 1.23456e7, 0.000123456, 1.2e-9, -0.0, 12000, None]
    expected = "0.8000 -12.35 10.00 123,457 1.235e+07 0.0001235 1.200e-09 0 12,000 null"
    assert list(map(figure, values)) == expected.split()
    assert list(map(p_cell, [0.86, 0.0012, 0.00099, None])) == [
        "0.860",
        "0.00120",
        "<0.001",
        "null",
    ]


def test_a_summary_aligns_its_points(panel):
    summary = fastols.ols(panel.eval("y = y - 950 + 30 * z"), "y ~ x + z").summary(False)
    lines = [line for line in summary.splitlines() if line.startswith(("Intercept", "x ", "z "))]
    assert len({tuple(at.start() for at in re.finditer(r"\.", line)) for line in lines}) == 1
    assert all("<0.001" in line for line in lines)


def test_a_summary_of_many_terms_is_short(panel):
    summary = fastols.ols(panel.assign(k=np.arange(240) % 100), "y ~ C(k) + x").summary(False)
    assert len(summary.splitlines()) < 25
    assert "\nx " in summary
    assert "and 96 more terms" in summary


def test_several_targets_and_quantiles_show_their_tests(panel):
    for fit in fastols.ols(panel, "y + z ~ x"), fastols.quantile(panel, "y ~ x", q=[0.1, 0.9]):
        assert all(figure(t) in fit.summary() for t in fit.tvalues.ravel())
    by_half = fastols.quantile(panel, "y ~ x", q=[0.1, 0.9], by="half").summary()
    assert "estimates for y, q = 0.9:" in by_half
