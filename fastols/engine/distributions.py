"""P-values and critical values for many models at once."""

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import empty
from fastols.engine.scratch import reused
from fastols_kernels.inference import student
from fastols_kernels.inference.tails import SCRATCH_SIZE, upper_tails
from fastols_kernels.layout import Floats, Ints, aligned
from fastols_kernels.simd.primitives import LANES

_TASK_VALUES, _FEW_MODELS = 2**16, 8
_MANY_VALUES = 2**15  # enough to repay loading a second kernel
_ENDLESS_DF = 1e20  # here F is chi-square over its degrees of freedom, to the last digit


@reused
def _student_scratch(per_model: int) -> tuple[Ints, Floats]:
    return np.empty(LANES, np.int64), aligned(student.scratch_size(per_model))[0]


def _as_input(values: Floats) -> Floats:
    """Give a read-only view, so that a kernel has one signature whatever it is given."""
    view = np.ascontiguousarray(values, np.float64).view()
    view.setflags(write=False)
    return view


def _tails(roots: Floats, df_num: Floats, df_den: Floats, threads: int) -> Floats:
    tails, per_model = empty(*roots.shape), roots.shape[1]

    def compute(span: slice) -> None:
        some, nums, dens = (_as_input(values[span]) for values in (roots, df_num, df_den))
        upper_tails(some, nums, dens, np.zeros(SCRATCH_SIZE), tails[span])

    workers.run(compute, workers.spans(len(roots), _TASK_VALUES // max(per_model, 1)), threads)
    return tails


def t_p_values(t: Floats, df: Floats, threads: int) -> Floats:
    """Give two-sided p-values for a row of t statistics per model."""
    if t.size < _MANY_VALUES:
        return _tails(t, np.ones(len(t)), df, threads)
    tails, per_model = empty(*t.shape), t.shape[1]

    def compute(span: slice) -> None:
        some, some_df, out = _as_input(t[span]), _as_input(df[span]), tails[span]
        if not (some_df >= student.FEWEST_DF).any():
            out[:] = _tails(some, np.ones(len(some)), some_df, 1)
            return
        places = empty(some.size, dtype=np.int64)
        count = student.student_tails(some, some_df, *_student_scratch(per_model), out, places)
        if len(places := places[:count]):
            rest = some.reshape(-1, 1)[places], np.ones(count), some_df[places // per_model]
            out.reshape(-1, 1)[places] = _tails(*rest, 1)

    workers.run(compute, workers.spans(len(t), 2 * _TASK_VALUES // per_model), threads)
    return tails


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
    if df.min() == df.max():
        return np.full(len(df), t_critical(level, df[:1])[0])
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
