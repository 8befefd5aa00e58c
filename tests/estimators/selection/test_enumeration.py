"""`all_subsets` where most branches are negligible, and so are only counted."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastols
from fastols.engine import searching


@pytest.mark.parametrize("most_looped", [4, 18])
@pytest.mark.parametrize(("least", "most"), [(0, 12), (5, 7)])
def test_counted_branches_change_no_result(most_looped, least, most, monkeypatch):
    monkeypatch.setattr(searching, "_MOST_LOOPED", most_looped)
    rng, n = np.random.default_rng(0), 300
    x = rng.normal(size=(n, 12))
    x[:, 11] = x[:, 0] * x[:, 1]
    y = x[:, [1, 4, 6, 9]].sum(axis=1) + 0.5 * rng.normal(size=n)
    data = {f"x{at}": x[:, at] for at in range(11)}
    formula = f"y ~ {' + '.join(data)} + x0:x1"
    every = fastols.all_subsets(data | {"y": y}, formula, min_size=least, max_size=most, n_best=9)

    members = np.array(list(itertools.product([False, True], repeat=12)))
    sizes, has_parts = members.sum(axis=1), members[:, :2].all(axis=1) | ~members[:, 11]
    members = members[has_parts & (sizes >= least) & (sizes <= most)]
    rss = np.array([np.linalg.lstsq(np.c_[np.ones(n), x[:, row]], y)[1][0] for row in members])
    bic = n * np.log(rss) + np.log(n) * members.sum(axis=1)
    weights = np.exp((bic.min() - bic) / 2)
    assert every.n_models == len(members)
    assert_allclose(every.models()["rss"], rss[np.argsort(bic)[:9]], rtol=1e-10)
    assert_allclose(every.inclusion()["probability"], weights @ members / weights.sum(), rtol=1e-8)
