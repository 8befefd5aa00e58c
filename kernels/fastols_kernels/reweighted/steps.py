"""The reweighting loop's one step: each model in a phase reads its sweep, and moves on."""

import math

from fastols_kernels.compiler.jit import inner
from fastols_kernels.layout import Floats
from fastols_kernels.reweighted import families, records
from fastols_kernels.reweighted.huber_steps import after_huber_step, after_measure, after_trim
from fastols_kernels.reweighted.likelihood_steps import (
    after_null,
    after_start,
    after_step,
    read_survey,
    separates,
)
from fastols_kernels.reweighted.newton import (
    divide_point,
    solve_products,
    whiten_again,
)
from fastols_kernels.reweighted.records import (
    COEFFICIENTS,
    PHASE,
    POINT,
    Settings,
    Work,
    change,
    copy_list,
    end,
    get,
)
from fastols_kernels.reweighted.stepping import go_to
from fastols_kernels.simd.vectors import (
    any_lane,
    is_finite,
    splat,
)

_MOST_SWEEPS = 3000


@inner
def advance(phase: int, products: Floats, settings: Settings, work: Work) -> bool:
    """Move on the models in this phase, and tell whether their rows must be loaded again."""
    record, family = work.record, settings.family
    chosen, n_sweeps = get(record, PHASE) == phase, get(record, records.N_SWEEPS)
    change(record, records.N_SWEEPS, chosen, n_sweeps + 1.0)
    change(record, records.N_ROWS_SEEN, chosen, get(work.tally, records.ROW_SUM))
    if any_lane(chosen & (n_sweeps == 0.0)):
        chosen &= read_survey(work, chosen & (n_sweeps == 0.0))
    if family < families.GAMMA and phase != records.START and phase != records.FINISH:
        is_separated = chosen & separates(work)
        copy_list(work, is_separated, POINT, COEFFICIENTS)
        end(work, is_separated, records.SEPARATED)
        chosen &= ~is_separated
    growth, has_changed = splat(math.inf), False
    if phase != records.NULL and phase != records.CHECK and phase != records.MEASURE:
        growth = solve_products(products, 1e-12 if phase == records.PROBE else 0.0, work)
    if phase == records.START:
        after_start(work, chosen, growth, family)
    elif phase == records.NULL:
        after_null(work, chosen)
    elif phase == records.PROBE:
        for _ in range(3):
            divide_point(work, chosen)
        change(record, PHASE, chosen, splat(records.CHECK))
    elif phase == records.CHECK:
        go_to(work, chosen, records.STEP)
    elif phase == records.MEASURE:
        after_measure(work, chosen, settings.precision)
    elif phase == records.TRIM:
        after_trim(work, chosen, growth)
    elif phase == records.FINISH:
        whiten_again(work, chosen)
        if family == families.GAMMA:
            change(record, records.SATURATED, chosen, get(work.tally, records.LIKELIHOOD_SUM))
        end(work, chosen, records.NOT_CONVERGED)
        end(work, chosen & is_finite(growth), records.CONVERGED)
    elif family == families.HUBER:
        after_huber_step(work, chosen, growth)
    else:
        has_changed = after_step(work, chosen, growth, settings)
    is_endless = (n_sweeps > _MOST_SWEEPS) & (get(record, PHASE) < records.DONE)
    end(work, is_endless, records.NOT_CONVERGED)
    return has_changed
