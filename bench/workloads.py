"""Seeded tables to fit. The predictors' means are far from zero, as in real data."""

import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class Shape(NamedTuple):
    groups: int
    rows: int
    predictors: int

    def __str__(self):
        return f"{self.groups:,} × {self.rows:,} × {self.predictors}"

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


table_of = functools.lru_cache(maxsize=1)(make_table)


def replaced(table, **columns):
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})


def shuffled(table):
    return table.take(np.random.default_rng(1).permutation(len(table)))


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
