"""What the plots draw."""

import io
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import fastols
from tests.samples import grouped, mixed

matplotlib.use("agg")
FRAME = mixed(120)
KINDS = [
    "diagnostics",
    "fit",
    "residuals",
    "order",
    "scale_location",
    "qq",
    "leverage",
    "correlations",
    "rss_contours",
    "coefficient",
]
FITS = {
    "formula": lambda: fastols.ols(
        FRAME.assign(x=FRAME["x"].mask(FRAME.index == 3)),
        "log(y) ~ poly(x, 2) * b + offset(z)",
        weights="w",
        order_by="time",
    ),
    "one group": lambda: fastols.ols(FRAME, "y + w ~ a", by="g", cov="HC1")[1, "y"],
    "arrays": lambda: fastols.ols(x=FRAME[["x", "z"]].to_numpy(), y=FRAME["y"]),
    "dates and odd names": lambda: fastols.ols(
        {"$\\x$": pd.date_range("2024", periods=120), "y": FRAME["y"]}, y="y", x="$\\x$"
    ),
    "many rows": lambda: fastols.ols(grouped([200_000]), "y ~ x0 + x1"),
}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", FITS)
def test_every_kind_renders_with_few_marks(model, kind):
    figure = FITS[model]().plot(kind)
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    assert figure.axes[0].get_title()
    assert all(len(line.get_xdata()) < 10_000 for axes in figure.axes for line in axes.lines)


def test_the_fit_plot_shows_the_rows_and_the_predictions():
    fit = fastols.ols(FRAME, "y ~ log(x)")
    points, curve = fit.plot("fit").axes[0].lines
    assert_allclose(points.get_xydata(), FRAME[["x", "y"]])
    assert_allclose(curve.get_ydata(), fit.predict({"x": curve.get_xdata()})["prediction"])


def test_extremes_are_labelled_with_their_input_rows():
    y = FRAME["y"].mask(FRAME.index == 0).mask(FRAME.index == 77, 500)
    for kind in ("residuals", "qq", "leverage"):
        axes = fastols.ols(x=FRAME["x"], y=y).plot(kind).axes[0]
        assert "row 77" in [text.get_text() for text in axes.texts]


def test_the_smoother_follows_a_curve_that_the_model_missed():
    x = np.linspace(-1, 1, 20_000)
    smoother = fastols.ols(x=x, y=3 * x + x**2).plot("residuals").axes[0].lines[1]
    fitted, residual = smoother.get_xydata().T
    assert_allclose(residual, ((fitted - 1 / 3) / 3) ** 2 - 1 / 3, atol=0.03)


def test_each_contour_has_the_rss_of_its_label():
    x, y = FRAME[["x", "z"]], FRAME["y"]
    for line in fastols.ols(FRAME, "y ~ x + z").plot("rss_contours").axes[0].lines[:4]:
        for slopes in line.get_xydata()[::50]:
            assert (y - x @ slopes).var(ddof=0) * len(y) == pytest.approx(
                float(line.get_label()), rel=1e-6
            )


def test_a_coefficient_across_groups():
    fit = fastols.ols(FRAME, "y ~ x + z", by="a")
    axes = fit.plot("coefficient", "z").axes[0]
    assert_allclose(axes.lines[0].get_xdata(), np.sort(fit.params[:, 2]))
    assert [label.get_text() for label in axes.get_yticklabels()] == [
        "pqr"[group] for group in np.argsort(fit.params[:, 2])
    ]


def test_faulty_plots(monkeypatch):
    batch = fastols.ols(FRAME, "y ~ x", by="g")
    for fit, arguments, message in [
        (batch, ["qq"], r"fit\[key\]"),
        (batch, ["pie"], "must be one of"),
        (batch[0], ["fit", "X"], "Did you mean 'x'"),
    ]:
        with pytest.raises(fastols.ArgumentError, match=message):
            fit.plot(*arguments)
    assert not pyplot.get_fignums()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(fastols.FastOLSError, match="pip install"):
        batch[0].plot()
