"""Steps from an updated factor equal fresh fits, over long paths."""

import numpy as np
import pytest

import fastols


def rss_of(columns, y):
    x = np.column_stack([np.ones(len(y)), *columns])
    return ((y - x @ np.linalg.lstsq(x, y, rcond=1e-10)[0]) ** 2).sum()


@pytest.mark.parametrize("direction", ["forward", "mixed"])
@pytest.mark.parametrize(("seed", "n_rows"), [(0, 300), (1, 300), (2, 90), (3, 25)])
def test_each_step_is_the_best_of_fresh_fits(seed, n_rows, direction):
    rng = np.random.default_rng(seed)
    x, levels = rng.normal(size=(24, n_rows)), rng.integers(0, 4, (2, n_rows))
    y = x[:12].sum(axis=0) + levels[0] % 2 + rng.normal(0, 0.3, n_rows)
    # These stand in for several columns at first, and must leave later.
    x[12:15] = x[:12].reshape(3, 4, -1).sum(axis=1) + rng.normal(0, 0.7, (3, n_rows))
    levels[1] = np.searchsorted([-1, 0, 1], x[4:8].sum(axis=0))
    data = {f"x{at}": column for at, column in enumerate(x)}
    columns = {name: [column] for name, column in data.items()}
    for name, values in zip("ab", levels, strict=True):
        data[name] = np.array(list("pqrs"))[values]
        columns[name] = [values == v for v in np.unique(values)[1:]]

    def bic(names):
        chosen = [column for name in names for column in columns[name]]
        if len(chosen) > n_rows - 2:
            return np.inf
        return n_rows * np.log(rss_of(chosen, y) / n_rows) + np.log(n_rows) * len(chosen)

    members, expected = set(), []
    while True:
        moves = [name for name in columns if direction == "mixed" or name not in members]
        best = min(moves, key=lambda name: bic(members ^ {name}))
        if bic(members ^ {best}) >= bic(members):
            break
        members ^= {best}
        expected.append(best)
    path = fastols.stepwise(data | {"y": y}, "y ~ .", direction=direction).path()
    assert path["term"].to_pylist()[1:] == expected
    if direction == "mixed" and n_rows == 300:
        assert len(expected) > len(members)
