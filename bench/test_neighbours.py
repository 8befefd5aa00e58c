"""KNN, from arrays to predictions: building and querying, with every peer on all cores."""

import functools
import os

import numpy as np
import pandas as pd
import pynanoflann
import pytest
from pykdtree.kdtree import KDTree
from scipy.spatial import cKDTree
from sklearn.neighbors import KNeighborsRegressor

import fastols
from bench.agreement import assert_allclose
from bench.targets.neighbours import CLOUDS, SMALL_TREES
from bench.turns import Contender
from bench.workloads import sized
from tests.naive import neighbours as naive

CORES = os.cpu_count()


def by_nanoflann(x, y, queries, k, threads=CORES):
    tree = pynanoflann.KDTree(n_neighbors=k, leaf_size=20)
    tree.fit(x)
    return y[tree.kneighbors(queries, n_jobs=threads)[1]].mean(axis=1)


def by_scipy(x, y, queries, k, threads=CORES):
    tree = cKDTree(x, balanced_tree=False, compact_nodes=False)
    return y[tree.query(queries, k, workers=threads)[1].reshape(-1, k)].mean(axis=1)


def by_pykdtree(x, y, queries, k, threads=CORES):
    return y[KDTree(x).query(queries, k, sqr_dists=True)[1].reshape(-1, k)].mean(axis=1)


def by_scikit_learn(x, y, queries, k, threads=CORES):
    return KNeighborsRegressor(k, n_jobs=threads).fit(x, y).predict(queries)


def by_brute_force(x, y, queries, k):
    return KNeighborsRegressor(k, algorithm="brute").fit(x, y).predict(queries)


def by_fastols(x, y, queries, k):
    return fastols.knn(x=x, y=y, k=k).predict(x=queries)["prediction"].to_numpy()


TREES = {
    "pykdtree": by_pykdtree,
    "SciPy": by_scipy,
    "pynanoflann": by_nanoflann,
    "scikit-learn": by_scikit_learn,
}
PEERS = {**TREES, "scikit-learn's brute force": by_brute_force}


def can_win(cloud, peer):
    """Leave out the pairings that take several times as long as the best peer."""
    if peer in TREES:
        return cloud.dims < 16 and (peer != "scikit-learn" or cloud.points < 100_000)
    return cloud.dims > 8


def sample(cloud):
    rng, shape = np.random.default_rng(0), (cloud.points + cloud.queries, cloud.dims)
    points = {
        "uniform": lambda: rng.random(shape),
        "normal": lambda: rng.normal(size=shape),
        "discrete": lambda: rng.integers(0, 10, shape).astype(float),
        "clustered": lambda: (
            rng.normal(0, 50, (100, cloud.dims))[rng.integers(0, 100, shape[0])]
            + rng.normal(size=shape)
        ),
    }[cloud.kind]()
    x, queries = np.split(points, [cloud.points])
    return x, x.sum(axis=1) + rng.normal(size=len(x)), queries, cloud.k


@pytest.mark.parametrize("case", CLOUDS)
def test_one_tree(contest, case):
    problem = sample(
        case._replace(points=sized(case.points, 2_000), queries=sized(case.queries, 200))
    )
    x, y, queries, k = problem
    expected = functools.cache(lambda: [naive.predict(x, y, query, k)[0] for query in queries[:5]])

    def agrees(tolerance):
        return lambda result: assert_allclose(result[:5], expected(), atol=tolerance)

    check_peer = agrees(2 if case.kind == "discrete" else 1e-9)  # they break ties
    rivals = [
        Contender(name, functools.partial(peer, *problem), check_peer)
        for name, peer in PEERS.items()
        if can_win(case, name)
    ]
    contest(lambda: by_fastols(*problem), agrees(1e-9), rivals)


@pytest.mark.parametrize("case", SMALL_TREES)
def test_small_trees(contest, case):
    rng, shapes = np.random.default_rng(0), ((200, 3), (200,), (SMALL_TREES[case], 3))
    x, y, queries = (rng.random((sized(10_000, 20), *shape)) for shape in shapes)
    expected = [naive.predict(x[0], y[0], query, 10)[0] for query in queries[0]]

    def frame(points, **more):
        columns = dict(zip("abc", points.reshape(-1, 3).T, strict=True))
        return pd.DataFrame({"key": np.arange(len(x)).repeat(points.shape[1]), **columns, **more})

    training, new = frame(x, y=y.ravel()), frame(queries)

    def by_model():
        return fastols.knn(training, "y ~ a + b + c", by="key", k=10).predict(new)["prediction"]

    def from_frames():
        pairs = zip(training.groupby("key"), new.groupby("key"), strict=True)
        arrays = ((known.to_numpy(), asked.to_numpy()) for (_, known), (_, asked) in pairs)
        return np.concatenate(
            [
                by_pykdtree(known[:, 1:4].copy(), known[:, 4], asked[:, 1:].copy(), 10)
                for known, asked in arrays
            ]
        )

    def from_stacks(tree):
        return np.concatenate([tree(*group, 10, 1) for group in zip(x, y, queries, strict=True)])

    def check(result):
        assert_allclose(result[: len(expected)], expected)

    loops = [
        Contender(f"loop on stacked arrays, {name}", functools.partial(from_stacks, tree), check)
        for name, tree in TREES.items()
        if name != "scikit-learn"
    ]
    contest(by_model, check, [Contender("groupby and pykdtree", from_frames, check), *loops])
