"""Predictions from dense estimates, for runs of rows that share a model."""

import math

from fastols_kernels.compiler.jit import kernel
from fastols_kernels.layout import Floats, Ints


@kernel
def linear_forms(
    terms: Floats, bounds: Ints, models: Ints, estimates: Floats, shifts: Floats, out: Floats
) -> None:
    """Write Σ b (x - shift) for each row, or NaN where a segment's model is -1.

    `terms` has a row of values for each term. Segment `i` has row `i` of the estimates and shifts.
    """
    for segment in range(len(models)):
        start, stop = bounds[segment], bounds[segment + 1]
        sums = out[start:stop]
        for row in range(len(sums)):
            sums[row] = math.nan if models[segment] < 0 else 0.0
        for term in range(len(terms)):
            values = terms[term, start:stop]
            estimate, shift = estimates[segment, term], shifts[segment, term]
            for row in range(len(sums)):
                sums[row] += estimate * (values[row] - shift)
