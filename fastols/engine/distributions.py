"""P-values and critical values for many models at once."""

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.engine.scratch import reused
from fastols_kernels.inference.tails import scratch_size, upper_tails
from fastols_kernels.layout import Floats, Ints, aligned
from fastols_kernels.simd.primitives import LANES

_TASK_VALUES, _FEW_MODELS = 2**16, 8
_ENDLESS_DF = 1e20  # here F is chi-square over its degrees of freedom, to the last digit


@reused
def _scratch(per_model: int) -> tuple[Ints, Floats]:
    return np.empty(LANES, np.int64), aligned(scratch_size(per_model))[0]


def _tails(roots: Floats, df_num: Floats, df_den: Floats, threads: int) -> Floats:
    tails, per_model = empty(*roots.shape), roots.shape[1]

    def compute(span: slice) -> None:
        # Copies give the kernel one signature, whether or not the inputs are writable.
        copies = [values[span].astype(np.float64, order="C") for values in (roots, df_num, df_den)]
        upper_tails(copies[0], copies[1], copies[2], *_scratch(per_model), tails[span])

    workers.run(compute, workers.spans(len(roots), _TASK_VALUES // max(per_model, 1)), threads)
    return tails


def t_p_values(t: Floats, df: Floats, threads: int) -> Floats:
    """Give two-sided p-values for a row of t statistics per model."""
    return _tails(t, np.ones(len(t)), df, threads)


def f_p_values(f: Floats, df_num: Floats, df_den: Floats, threads: int) -> Floats:
    """Give the p-value of each F statistic."""
    return _tails(np.sqrt(f)[:, None], df_num, df_den, threads)[:, 0]


def chi_square_p_values(statistics: Floats, df: Floats) -> Floats:
    """Give the p-value of each chi-square statistic."""
    return f_p_values(statistics / df, df, np.full(len(df), _ENDLESS_DF), 1)


def t_critical(level: float, df: Floats) -> Floats:
    """Give the half-width, in standard errors, of an interval at this level."""
    from scipy.special import stdtrit

    if len(df) <= _FEW_MODELS:
        return -stdtrit(np.floor(df), (1 - level) / 2)
    whole = np.where(df > 0, df, 0).astype(np.int64)
    if whole.max() <= 4 * len(df):  # a table indexed by df needs no sort
        distinct = np.flatnonzero(np.bincount(whole))
        places, positions, size = distinct, whole, distinct[-1] + 1
    else:
        distinct, positions = np.unique(whole, return_inverse=True)
        places, size = np.arange(len(distinct)), len(distinct)
    table = np.empty(size)
    table[places] = -stdtrit(np.where(distinct > 0, distinct, np.nan), (1 - level) / 2)
    return table[positions]
