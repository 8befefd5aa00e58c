"""Factors beside absorbed effects, against regressions on dummies that are built by hand."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastols


def make_study(starts):
    """Give a shuffled, unbalanced panel. Half of the units are never treated."""
    rng = np.random.default_rng(0)
    cells = pd.MultiIndex.from_product([range(60), range(2000, 2016)], names=["unit", "year"])
    rows = cells.to_frame(index=False).sample(frac=0.9, random_state=rng)
    rows["treated"] = rows.unit % 2
    rows["t"] = rows.year - np.array(starts)[rows.unit // 2 % len(starts)]
    rows["y"] = rows.unit / 7 + np.maximum(rows.t, 0) * rows.treated + rng.normal(size=len(rows))
    return rows


def against_base(rows, periods):
    events = [(rows.t == period) * rows.treated for period in periods]
    design = np.column_stack([*events, pd.get_dummies(rows.unit), pd.get_dummies(rows.year)])
    return np.linalg.lstsq(design.astype(float), rows.y)[0][: len(periods)]


@pytest.mark.parametrize("starts", [[2004], [2003, 2005, 2011]])
@pytest.mark.parametrize("kinds", [{}, {"t": float, "treated": bool}])
@pytest.mark.parametrize("term", ["C(t, Treatment(-1)):treated", "treated:C(t, Treatment(-1))"])
def test_an_event_study_is_measured_against_its_base_period(term, kinds, starts, tmp_path):
    rows = make_study(starts)
    periods = sorted(set(rows.t) - {-1})
    fit = fastols.ols(rows.astype(kinds), f"y ~ {term} | unit + year", cluster="unit")
    assert [float(name.split("[T.")[1].split("]")[0]) for name in fit.terms] == periods
    assert_allclose(fit.params, against_base(rows, periods), rtol=1e-9)
    assert np.isfinite(fit.bse).all()
    fit.save(tmp_path / "model")
    assert fastols.load(tmp_path / "model").terms == fit.terms


@pytest.mark.parametrize(
    "term",
    [
        "C(year, Treatment(2003)):treated",
        "C(year, Treatment(2003)):C(treated)",
        "C(year, Treatment(2003)) * treated",
        "C(year, Treatment(2003)) * C(treated)",
    ],
)
def test_what_the_effects_absorb_does_not_confound_the_rest(term):
    rows = make_study([2004])
    fit = fastols.ols(rows, f"y ~ {term} | unit + year")
    is_event = np.array([":" in name for name in fit.terms])
    assert np.isnan(fit.params[~is_event]).all()
    assert_allclose(fit.params[is_event], against_base(rows, sorted(set(rows.t) - {-1})), rtol=1e-9)


def test_with_no_chosen_base_each_level_keeps_its_slope():
    rows = make_study([2004]).assign(x=lambda rows: np.sin(rows.index))
    fit = fastols.ols(rows, "y ~ C(treated):x | unit")
    assert fit.terms == ["C(treated)[0]:x", "C(treated)[1]:x"]
