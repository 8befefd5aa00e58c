"""The t statistic and the confidence limits of each estimate."""

import math

from fastols_kernels.compiler.jit import kernel
from fastols_kernels.layout import Floats


@kernel
def t_and_limits(
    estimates: Floats, errors: Floats, critical: Floats, t: Floats, low: Floats, high: Floats
) -> bool:
    """Write b / s, which is NaN if s is 0, and b ± c s. Tell whether every s and b / s is finite.

    There is a row, and a critical value c, for each model. If there are no c, nor are there limits.
    """
    is_finite = True
    for model in range(len(estimates)):
        for term in range(estimates.shape[1]):
            estimate, error = estimates[model, term], errors[model, term]
            t[model, term] = ratio = estimate / error if error != 0 else math.nan
            is_finite &= (abs(ratio) < math.inf) & (error < math.inf)
            if len(critical):
                low[model, term] = estimate - critical[model] * error
                high[model, term] = estimate + critical[model] * error
    return is_finite
