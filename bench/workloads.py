"""Seeded tables to fit. The predictors' means are far from zero, as in real data."""

import functools
import os
from typing import NamedTuple

import numpy as np
import pyarrow as pa

SMOKE = "FASTOLS_BENCH_SMOKE"  # in the environment, so that other processes see it too


def is_smoke():
    return SMOKE in os.environ


def sized(count, in_smoke):
    """Give a count, or at most `in_smoke` in a run that only checks the cases."""
    return min(count, in_smoke) if is_smoke() else count


class Shape(NamedTuple):
    groups: int
    rows: int
    predictors: int

    def __str__(self):
        return f"{self.groups:,} × {self.rows:,} × {self.predictors}"

    def sized(self):
        groups = sized(self.groups, 400 if self.rows <= 200 else 3)
        return Shape(groups, sized(self.rows, 4_000), self.predictors)

    @property
    def names(self):
        return [f"x{index}" for index in range(self.predictors)]

    @property
    def by(self):
        return "key" if self.groups > 1 else None


MAIN = Shape(100_000, 50, 5)


def make_table(shape, sizes=None):
    """Give a table sorted by `key`, in which each group has its own intercept and first slope."""
    rng = np.random.default_rng(0)
    key = np.repeat(np.arange(shape.groups), shape.rows if sizes is None else sizes)
    y = rng.normal(size=len(key)) + rng.normal(size=shape.groups)[key]
    columns = {"key": key}
    for index, name in enumerate(shape.names):
        noise = rng.normal(size=len(key))
        slope = rng.normal(size=shape.groups)[key] if index == 0 else rng.normal()
        columns[name] = noise + rng.uniform(50, 500)
        y += slope * columns[name]
    return pa.table({**columns, "y": y})


_main_table = functools.cache(make_table)
_latest_table = functools.lru_cache(maxsize=1)(make_table)


def table_of(shape):
    """Give a shared table. The main one is kept for the whole run, as many cases use it."""
    return (_main_table if shape == MAIN.sized() else _latest_table)(shape)


def replaced(table, **columns):
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})


def shuffled(table):
    return table.take(np.random.default_rng(1).permutation(len(table)))


def in_order(table, order):
    return shuffled(table) if order == "shuffled" else table


def with_clusters(table, shape):
    """Deal each group's rows into ten clusters, named in `firm`."""
    return replaced(table, firm=np.tile(np.arange(shape.rows) % 10, shape.groups))


def with_text_keys(table, kind="string"):
    key = table["key"].to_numpy()
    labels = pa.array([f"store-{group:06d}" for group in range(key.max() + 1)])
    return replaced(table, key=labels.take(key).cast(kind))


def with_nulls(table):
    """Make 1% of every column but the key null."""
    rng = np.random.default_rng(2)
    names = table.column_names[1:]
    return replaced(
        table,
        **{
            name: pa.array(table[name].to_numpy(), mask=rng.random(len(table)) < 0.01)
            for name in names
        },
    )


def with_weights(table):
    return replaced(table, weight=np.random.default_rng(3).uniform(0.5, 2, len(table)))


def as_float32(table):
    return replaced(table, **{name: table[name].cast("float32") for name in table.column_names[1:]})


def nearly_collinear(table):
    """Give every group a condition number near a million, which rules out Cholesky."""
    noise = np.random.default_rng(4).normal(size=len(table))
    return replaced(table, x1=table["x0"].to_numpy() + 1e-6 * noise)


def skewed_sizes(shape):
    """Give group sizes from a few rows to hundreds of thousands, with the same total."""
    shares = np.random.default_rng(5).permutation(1 / np.arange(1, shape.groups + 1))
    spare = shape.groups * (shape.rows - shape.predictors - 3)
    return shape.predictors + 3 + (shares / shares.sum() * spare).astype(np.int64)
