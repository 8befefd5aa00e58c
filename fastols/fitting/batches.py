"""A record of each batch of rows that a fit holds, so that none is counted twice by accident.

The record comes from the batch's states, so it costs a fit nothing, and it is the same whatever
the order of the rows, and whether they came from a file or a frame.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.engine.whitening import shifted_factors
from fastols.errors import ArgumentError
from fastols_kernels.layout import N_ROWS, SHIFT, Floats

_MOST_COLUMNS = 32
_SAME = 1e-9  # of a statistic's size


class Batch(NamedTuple):
    """What tells one batch of rows from another, and the filter that chose them."""

    digest: str  # of the keys, the levels, and each model's count of rows
    statistics: list[float]
    tolerances: list[float]
    n_rows: int
    filter: str | None
    files: list[str]

    def repeats(self, other: "Batch") -> bool:
        """Tell whether two batches have the same rows, or took one file through one filter."""
        if self.filter == other.filter and not set(self.files).isdisjoint(other.files):
            return True
        if self.digest != other.digest or len(self.statistics) != len(other.statistics):
            return False
        gaps = abs(np.subtract(self.statistics, other.statistics))
        return bool(self.n_rows and (gaps <= self.tolerances).all())


def digest_of(labels: Sequence[pa.Array], states: Floats) -> str:
    """Hash some labels by their values, whatever their types, and the models' counts of rows."""
    digest = hashlib.sha256(states[:, N_ROWS].tobytes())
    for array in labels:
        try:
            texts = array.cast(pa.large_string())
        except pa.ArrowException:
            texts = pa.array(map(repr, array.to_pylist()), pa.large_string())
        if pa.types.is_temporal(array.type):
            texts = pc.replace_substring_regex(texts, r"( 00:00:00)?(\.0+)?$", "")
        joined = pa.LargeListArray.from_arrays([0, len(texts)], texts.fill_null(""))
        digest.update(pc.binary_join(joined, pa.scalar("\0", pa.large_string()))[0].as_buffer())
    return digest.hexdigest()[:32]


def statistics_of(
    states: Floats, n_columns: int, more: Sequence[tuple[Floats, Floats]]
) -> tuple[Floats, Floats]:
    """Sum each column's mean, spread and product with the target over some models.

    Give how far rounding may move each sum too. `more` has other means, with their spreads.
    """
    factors = shifted_factors(states, n_columns)
    chosen = [*range(1, min(n_columns - 1, _MOST_COLUMNS)), n_columns - 1]
    with np.errstate(all="ignore"):
        columns = factors[:, :, chosen] / factors[:, :1, :1]
        means = states[:, SHIFT:][:, chosen] + columns[:, 0]
        spreads = np.hypot.reduce(columns[:, 1:], axis=1)
        along = np.einsum("mrc,mr->mc", columns[:, 1:], columns[:, 1:, -1] / spreads[:, -1:])
        pairs = [(means, spreads), (spreads, spreads), (along, spreads), (factors[:, :1, 0],) * 2]
        pairs += [
            (values[:, None], spread[:, None]) for mean, spread in more for values in (mean, spread)
        ]
        sums, tolerances = [], []
        for values, sizes in pairs:
            # Unequal weights tell batches apart whose groups have only swapped their rows.
            weights = (1 + np.arange(len(values)) * np.e % 1) / (2 * len(values) + 1)
            errors = _SAME * sizes + 2.0**-46 * abs(values)
            sums.append(weights @ np.where(np.isfinite(values), values, 0))
            tolerances.append(weights @ np.where(np.isfinite(errors), errors, 0))
    return np.concatenate(sums), np.concatenate(tolerances)


def check_new(batches: Sequence[Batch], held: Sequence[Batch]) -> None:
    """Refuse batches of which one is already held."""
    for batch in batches:
        if any(batch.repeats(other) for other in held):
            raise ArgumentError(
                f"The fit already holds this batch of {batch.n_rows:,} rows, or one of its files, "
                "so it would be counted twice. If that is meant, pass allow_repeats=True."
            )


def check_filter_given(held: Sequence[Batch]) -> None:
    """Refuse to add rows with no word on a filter, if those that are held passed one."""
    if filters := [batch.filter for batch in held if batch.filter is not None]:
        raise ArgumentError(
            f'The fit\'s rows passed the filter "{filters[-1]}", and this update has none. Pass '
            "it again as filter=, or pass filter=False to add all the new rows."
        )
