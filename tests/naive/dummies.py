"""The regression on dummies, solved densely, and panels to try it on."""

from types import SimpleNamespace

import numpy as np
import pandas as pd


def dummies(frame, effects):
    """Give a column for each level of each effect, such as "a" or "a:b"."""
    codes = [frame.groupby(effect.split(":")).ngroup().to_numpy() for effect in effects]
    return np.hstack([np.eye(column.max() + 1)[column] for column in codes])


def without_singletons(frame, effects):
    while True:
        sizes = [frame.groupby(effect.split(":")).transform("size") for effect in effects]
        is_alone = np.any([size == 1 for size in sizes], axis=0)
        if not is_alone.any():
            return frame
        frame = frame[~is_alone]


def regress(frame, terms, effects, target="y", weights=None):
    """Fit the rows that have no null, no zero weight and no level to themselves."""
    names = [*terms, target, *":".join(effects).split(":"), *([weights] if weights else [])]
    usable = frame.dropna(subset=names)
    usable = usable[usable[weights] > 0] if weights else usable
    rows = without_singletons(usable, effects)
    root = np.sqrt(rows[weights].to_numpy()) if weights else np.ones(len(rows))
    basis, sizes, _ = np.linalg.svd(dummies(rows, effects) * root[:, None], full_matrices=False)
    basis = basis[:, sizes > 1e-9 * sizes[0]]
    columns = rows[[*terms, target]].to_numpy(float) * root[:, None]
    left = columns - basis @ (basis.T @ columns)
    x, y = left[:, :-1], left[:, -1]
    params = np.linalg.lstsq(x, y)[0]
    residuals, bread = y - x @ params, np.linalg.inv(x.T @ x)
    df_resid = len(rows) - basis.shape[1] - len(terms)
    centred = (rows[target] - np.average(rows[target], weights=root**2)) * root
    return SimpleNamespace(
        rows=rows,
        params=params,
        bread=bread,
        scores=x * residuals[:, None],
        bse=np.sqrt(np.diag(bread) * (residuals @ residuals) / df_resid),
        residuals=residuals / root,
        df_absorbed=basis.shape[1],
        df_resid=df_resid,
        n_dropped=len(frame) - len(usable),
        n_singletons=len(usable) - len(rows),
        r2=1 - residuals @ residuals / (centred @ centred),
        r2_within=1 - residuals @ residuals / (y @ y),
    )


def panel(seed, n_rows=400, n_workers=90, n_firms=14, n_parts=1, n_years=5):
    """Make an unbalanced panel. Its parts share no worker and no firm."""
    rng = np.random.default_rng(seed)
    worker = rng.integers(n_workers, size=n_rows)
    firm = rng.integers(n_firms, size=n_rows) * n_parts + worker % n_parts
    year = rng.integers(n_years, size=n_rows)
    of_worker, of_firm = rng.normal(size=n_workers), rng.normal(size=n_firms * n_parts)
    a = rng.normal(size=n_rows) + of_worker[worker] + 0.3 * year
    b = rng.normal(size=n_rows) + of_firm[firm]
    y = a - 2 * b + 3 * of_worker[worker] + of_firm[firm] + np.sin(year) + rng.normal(size=n_rows)
    columns = {"worker": worker, "firm": firm, "year": year, "industry": firm % (2 * n_parts)}
    return pd.DataFrame(columns | {"a": a, "b": b, "y": y, "w": rng.uniform(0.1, 5, n_rows)})


def ring(seed, n_firms=150, reach=1, n_workers=300, n_years=3):
    """Make a badly connected panel: the firms lie on a ring, and workers move only a few places."""
    rng = np.random.default_rng(seed)
    moves = rng.integers(reach + 1, size=(n_workers, n_years))
    firm = ((np.arange(n_workers)[:, None] + moves.cumsum(axis=1)) % n_firms).ravel()
    worker, year = np.divmod(np.arange(len(firm)), n_years)
    wave = 10 * np.sin(2 * np.pi * firm / n_firms)
    a, b, noise = rng.normal(size=(3, len(firm)))
    columns = {"worker": worker, "firm": firm, "year": year, "a": a + wave, "b": b + firm / 30}
    return pd.DataFrame(columns | {"y": a - b + 3 * wave + noise, "w": rng.lognormal(0, 2, len(a))})
