"""Checks of answers, which also note how closely they agreed."""

import numpy as np

GAPS = []  # since the last check began, each as a share of the oracle's largest value


def assert_allclose(actual, desired, **tolerances):
    np.testing.assert_allclose(actual, desired, **tolerances)
    actual, desired = np.asarray(actual, float), np.asarray(desired, float)
    if np.isfinite(desired).any():
        GAPS.append(float(np.nanmax(abs(actual - desired)) / (np.nanmax(abs(desired)) or 1)))


def largest_gap(check, result):
    """Run a check, and give the largest gap that it saw, or None if it compared no numbers."""
    GAPS.clear()
    check(result)
    return max(GAPS, default=None)
