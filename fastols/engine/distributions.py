"""P-values and critical values for many models at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastols.engine import workers
from fastols.engine.buffers import as_input, empty
from fastols.engine.scratch import reused
from fastols_kernels.inference import student
from fastols_kernels.inference.marginals import t_and_limits
from fastols_kernels.inference.tails import SCRATCH_SIZE, upper_tails
from fastols_kernels.layout import Floats, Ints, aligned
from fastols_kernels.simd.primitives import LANES

_TASK_VALUES, _FEW_MODELS = 2**17, 8
_MANY_VALUES = 2**15  # enough to repay loading a second kernel
_ENDLESS_DF = 1e20  # here F is chi-square over its degrees of freedom, to the last digit


@reused
def _student_scratch(per_model: int) -> tuple[Ints, Floats]:
    return np.empty(LANES, np.int64), aligned(student.scratch_size(per_model))[0]


def _write_tails(roots: Floats, df_num: Floats, df_den: Floats, out: Floats) -> None:
    upper_tails(as_input(roots), as_input(df_num), as_input(df_den), np.zeros(SCRATCH_SIZE), out)


def _write_t_tails(t: Floats, df: Floats, n_in_all: int, out: Floats) -> None:
    if n_in_all < _MANY_VALUES or not np.count_nonzero(df >= student.FEWEST_DF):
        return _write_tails(t, np.ones(len(t)), df, out)
    per_model, places = t.shape[1], empty(t.size, dtype=np.int64)
    t, df = as_input(t), as_input(df)
    count = student.student_tails(t, df, *_student_scratch(per_model), out, places)
    if len(places := places[:count]):
        rest = np.empty((count, 1))
        _write_tails(t.reshape(-1, 1)[places], np.ones(count), df[places // per_model], rest)
        out.reshape(-1, 1)[places] = rest


def _by_spans(task: Callable[[slice], Any], values: Floats, threads: int) -> list[Any]:
    most = _TASK_VALUES // max(values.shape[1], 1)
    return workers.run(task, workers.spans(len(values), most), threads)


def t_p_values(t: Floats, df: Floats, threads: int) -> Floats:
    """Give two-sided p-values for a row of t statistics per model."""
    tails: Floats = empty(*t.shape)
    _by_spans(lambda span: _write_t_tails(t[span], df[span], t.size, tails[span]), t, threads)
    return tails


class TTests(NamedTuple):
    """A row for each model. What was not asked for has no rows."""

    t: Floats
    p_value: Floats
    low: Floats
    high: Floats
    is_complete: bool  # there is certainly no NaN in these, nor in the estimates and errors


def t_tests(
    estimates: Floats,
    errors: Floats,
    threads: int,
    df: Floats | None = None,
    critical: Floats | None = None,
) -> TTests:
    """Give t statistics; p-values if there are `df`; and limits if there are `critical` values."""
    n_models, n_terms = estimates.shape
    t, p_values = empty(n_models, n_terms), empty(0 if df is None else n_models, n_terms)
    critical = np.empty(0) if critical is None else critical
    low, high = (empty(len(critical), n_terms) for _ in range(2))

    def test(span: slice) -> bool:
        some, its_errors, limits = (as_input(part[span]) for part in (estimates, errors, critical))
        is_complete = t_and_limits(some, its_errors, limits, t[span], low[span], high[span])
        if df is None:
            return is_complete
        _write_t_tails(t[span], df[span], t.size, p_values[span])
        return is_complete and df[span].min() >= 1

    return TTests(t, p_values, low, high, all(_by_spans(test, t, threads)))


def f_p_values(f: Floats, df_num: Floats, df_den: Floats, threads: int) -> Floats:
    """Give the p-value of each F statistic."""
    roots, tails = np.sqrt(f)[:, None], empty(len(f), 1)
    _by_spans(lambda at: _write_tails(roots[at], df_num[at], df_den[at], tails[at]), roots, threads)
    return tails[:, 0]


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
