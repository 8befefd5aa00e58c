"""Model files that version 0.2.1 wrote. The dated ones hold B's y for 1 to 4 March 2024."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastols
from tests.samples import B_Y

FIXTURES = Path(__file__).parents[1] / "fixtures"
DAYS = np.datetime64("2024-03-01") + np.arange(4)
LINE = [1.3, 2.1, 2.9, 3.7]


@pytest.fixture(params=["as written", "saved again"])
def load(request, tmp_path):
    def load(name):
        model = fastols.load(FIXTURES / f"{name}-v1.parquet")
        model.save(tmp_path / "model.parquet")
        return model if request.param == "as written" else fastols.load(tmp_path / "model.parquet")

    return load


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_the_stored_values_show_the_unit(load, unit):
    rows = {"day": DAYS.astype(f"M8[{unit}]"), "y": B_Y}
    assert_allclose(load("knn-seconds").predict(rows)[0], B_Y)
    for name in ("days", "seconds"):
        assert_allclose(load(name).predict(rows)[0], LINE)
        more = {"day": rows["day"], "y": np.add(B_Y, 2)}
        assert_allclose(load(name).update(more).predict(rows)[0], np.add(LINE, 1))
    merged = fastols.merge([load("days"), fastols.ols(more, "y ~ day")])
    assert_allclose(merged.predict(rows)[0], np.add(LINE, 1))


def test_bare_numbers_predict_as_they_did(load):
    assert_allclose(load("days").predict({"day": DAYS.astype(int)})[0], LINE)


def test_names_transforms_and_comparisons_stay_as_they_were(load):
    fit = load("rich")
    assert fit.terms[3::3] == ["C(h)[T.0.20000000298023224]", "C(q)[T.205]"]
    rows = {"g": [0, 1, 0, 1], "x": [0, 6, 2, 8], "h": np.float32([0.1, 0.2, 0.3, 0.1])}
    rows |= {"a": list("ppqq"), "q": pd.PeriodIndex(["2021Q1"] * 4, freq="Q"), "day": DAYS}
    expected = [4.108905898299024, 3.214784529082287, 4.270708502143839, 3.9296551177280996]
    assert_allclose(fit.predict(rows)[0], expected, 1e-12)
    assert_allclose(fit.update({**rows, "y": expected}).predict(rows)[0], expected)


def test_centres_that_ignored_frequency_weights_go_on_doing_so(load):
    """The file holds B with weights 1, 1, 1, 9, as y ~ center(x)."""
    more = {"x": [5, 9], "y": [7, 6], "w": [20, 1]}
    x, y, w = np.array([1, 2, 3, 4, 5, 9]), [*B_Y, 7, 6], [1, 1, 1, 9, 20, 1]
    expected = np.polyfit(x - x.mean(), y, 1, w=np.sqrt(w))[::-1]
    assert_allclose(load("counted").update(more).params, expected)
    today = fastols.ols(more, "y ~ center(x)", weights="w", weight_kind="frequency")
    with pytest.raises(fastols.ArgumentError, match="ignored frequency weights"):
        fastols.merge([load("counted"), today])
