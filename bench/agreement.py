"""Checks of answers, which also note how closely they agreed."""

import numpy as np

GAPS = []  # since the last timing began


def assert_allclose(actual, desired, **tolerances):
    np.testing.assert_allclose(actual, desired, **tolerances)
    actual, desired = (np.asarray(own, float) for own in (actual, desired))
    if np.isfinite(desired).any():
        GAPS.append(np.nanmax(abs(actual - desired)) / (np.nanmax(abs(desired)) or 1))
