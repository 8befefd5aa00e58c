"""P-values that allow for the number of tests. Each row is a family, and NaN is not a test."""

from typing import Literal, TypeAlias, get_args

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.errors import check_choice
from fastols_kernels.layout import Floats

Adjustment: TypeAlias = Literal["bh", "holm"]


def adjusted(p_values: Floats, method: Adjustment) -> Floats:
    """Adjust m p-values, of which p(j) is the j-th smallest.

    Benjamini and Hochberg (1995) give the i-th the least of m p(j) / j over j ≥ i, which controls
    the share of false discoveries. Holm (1979) gives it the most of (m - j + 1) p(j) over j ≤ i,
    which controls the chance of any.
    """
    check_choice("adjust", method, get_args(Adjustment))
    order = np.argsort(p_values, axis=1)
    rising, places = np.take_along_axis(p_values, order, 1), np.arange(1, p_values.shape[1] + 1)
    n_tests = np.count_nonzero(~np.isnan(p_values), axis=1, keepdims=True)
    if method == "bh":
        values = np.fmin.accumulate((rising * n_tests / places)[:, ::-1], axis=1)[:, ::-1]
    else:
        values = np.minimum(np.maximum.accumulate(rising * (n_tests - places + 1), axis=1), 1)
    results = np.empty(p_values.shape)
    np.put_along_axis(results, order, values, 1)
    return results


def adjusted_column(p_values: Floats, method: Adjustment | None) -> dict[str, pa.Array]:
    """Give `p_adjusted` if it is wanted. Each column of p-values has a row for each model."""
    return {} if method is None else {"p_adjusted": tables.floats(adjusted(p_values.T, method).T)}
