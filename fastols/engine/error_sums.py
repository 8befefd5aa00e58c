"""Sums the errors of predictions by model."""

from collections.abc import Sequence

import numpy as np

from fastols.engine.buffers import as_input, zeros
from fastols_kernels.inference.error_sums import N_FIELDS, sum_errors
from fastols_kernels.layout import Floats, Ints


def error_sums(
    owners: Ints,
    n_owners: int,
    observed: Floats,
    predicted: Floats,
    weights: Floats,
    frequency: bool,
    others: Sequence[Floats],
) -> Floats:
    """Give a row for each field of `sum_errors`, and then for each of the `others`."""
    sums: Floats = zeros(n_owners, N_FIELDS + len(others))
    values = as_input(np.reshape(others, (len(others), len(owners))))
    sum_errors(
        owners, as_input(observed), as_input(predicted), as_input(weights), frequency, values, sums
    )
    return sums.T
