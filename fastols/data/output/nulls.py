"""Counts the rows of a table that came out null, as it is written."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from fastols.errors import DataError


@dataclass
class CountedOutput:
    """An output whose null rows are counted. If that fails the job, no file is replaced."""

    output: Any
    endings: Sequence[str]  # of the names of the columns that hold results
    copied: Sequence[str]  # the data's own columns, whose nulls do not count
    is_strict: bool
    n_rows: int = 0
    n_null: int = 0

    @property
    def finding(self) -> str:
        """The count, in words."""
        return f"{self.n_null:,} of {self.n_rows:,} rows came out null."

    def counting(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Pass on some tables."""
        for table in tables:
            names = [name for name in table.column_names if name.endswith(tuple(self.endings))]
            nulls = [table[name].is_null() for name in names if name not in self.copied]
            self.n_rows += table.num_rows
            self.n_null += (
                pc.sum(functools.reduce(pc.or_, nulls), min_count=0).as_py() if nulls else 0
            )
            yield table
        if self.n_null and self.is_strict:
            raise DataError(f"{self.finding} With --strict, that is an error.")
