"""From a job with absorbed effects to the states of what they leave of its columns.

One pass finds the levels, one sums the columns by level, and one factors what the solved effects
leave. If they leave little of a column, their rounding matters, and the last two are repeated.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.grouping.chunks import Chunk
from fastols.engine.buffers import check_fits, on_lines
from fastols.engine.panels.solving import explained_spreads, solve_effects
from fastols.engine.panels.tables import LevelSums, Projection, by_level, column_of, unpacked
from fastols.errors import changed_data
from fastols.fitting.absorbing.cells import find_cells
from fastols.fitting.absorbing.counts import Absorbed
from fastols.fitting.absorbing.effects import Connections
from fastols.fitting.absorbing.levels import CodedView
from fastols.fitting.absorbing.spanned import clear_noise, column_norms
from fastols.fitting.absorbing.structure import Structure, coded_columns, find_structure
from fastols.fitting.absorbing.summing import sum_residuals
from fastols.fitting.absorbing.within import Explained, WithinJob
from fastols.fitting.estimates import quietly
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.states import gather_states
from fastols_kernels.layout import N_DROPPED, N_ROWS, WEIGHT_SUM, Flags, Floats, round_up
from fastols_kernels.linear.solve import FACTOR_NOISE
from fastols_kernels.simd.primitives import LANES

_LITTLE_LEFT = 1e-2  # of a column's norm
# The error of absorbing, as shares of three norms of a column: of what is left of it, about its
# mean, and as it was read.
_ERROR_OF_REST, _ERROR_OF_SPREAD, _ERROR_OF_WHOLE = 1e-10, 2.0**-42, 2.0**-60


class Within(NamedTuple):
    """The states of some targets that have the same rows, and the job that gave them."""

    job: WithinJob
    keys: list[pa.Array]
    states: Floats  # a row for each model
    at_hand: Chunk | None
    absorbed: Absorbed
    connections: Connections

    def models(self) -> Models:
        """Solve the states."""
        return self.absorbed.applied(self.job.models(self.states))

    def lacks_rank(self) -> bool:
        """Tell whether rows were dropped, and no model has full rank."""
        if not self.states[:, N_DROPPED].any():
            return False
        return not (self.models().rank == len(self.job.design.terms)).any()


class _Layer(NamedTuple):
    """One solve. The last two are shaped (groups, columns)."""

    sums: LevelSums
    norm_table: Floats
    norms: Floats
    has_failed: Flags


def _by_model(values: Floats | Flags, n_terms: int) -> Floats:
    """Turn (groups, terms and targets) into (models, terms and a target)."""
    targets = values[:, n_terms:]
    terms = np.repeat(values[:, :n_terms], targets.shape[1], axis=0)
    return np.column_stack([terms, targets.ravel()])


def _add_layer(job: WithinJob, structure: Structure, is_wanted: Flags | None = None) -> _Layer:
    """Solve for the effects in what is left of the columns, or of some groups' columns."""
    levels, system, projection = job.levels, structure.links.system, job.explained.projection
    n_columns, old = len(projection.shifts), projection.layers
    is_kept = system.weights > 0 if structure.n_singletons.any() else np.empty(0, bool)
    sums = sum_residuals(job, is_kept)
    sizes = sums.of_range(len(levels.columns)).copy()
    layers = on_lines(len(old) + 1, old.shape[1], (levels.n_levels + 1) * LANES)
    if is_wanted is not None:
        layers[:-1] = old
        for column in range(len(sizes) * LANES):  # a column of no size is given no effects
            is_passed = ~is_wanted[:, column] if column < n_columns else slice(None)
            column_of(sizes, column)[is_passed] = np.nan
    estimates, others = layers[-1], slice(levels.starts[0, -1], levels.n_levels)
    by_level(estimates)[:, others], by_level(estimates)[:, -1] = 0, np.nan
    if is_wanted is None and len(levels.columns) > 2:
        # From a random guess, a column of zeros converges on a random null vector.
        guess = np.random.default_rng(0).standard_normal(others.stop - others.start)
        column_of(estimates, n_columns)[others] = guess
        column_of(sizes, n_columns)[:] = structure.weight_sums
    solved = solve_effects(system, sums.table, sizes, estimates, job.threads)
    projection.layers = layers
    return _Layer(
        sums,
        solved.norms,
        unpacked(solved.norms, n_columns),
        unpacked(solved.failures, n_columns) > 0,
    )


@quietly
def _noise(job: Job, states: Floats, norms: Floats, spreads: Floats, rests: Floats) -> Floats:
    """Bound the norm of the errors in what is left of each model's columns."""
    settings, root_weights = job.settings(), np.sqrt(states[:, WEIGHT_SUM, None])
    whole = np.maximum(norms, spreads)
    of_input = whole * settings.precision[1:] + root_weights * settings.noise[1:]
    return of_input + _ERROR_OF_REST * rests + _ERROR_OF_SPREAD * spreads + _ERROR_OF_WHOLE * whole


@quietly
def _absorb_alike(job: Job, structure: Structure, shifts: Floats) -> Within:
    design, levels, spec = job.design, structure.levels, job.spec
    n_terms, n_targets = len(design.terms), len(design.targets)
    width = round_up(n_terms + n_targets + (len(levels.columns) > 2))
    what = f"The effects of {levels.n_levels:,} levels on {n_terms + n_targets:,} columns"
    check_fits(32 * levels.n_levels * width, what, "Fit fewer terms or targets at a time.")
    projection = Projection(shifts, np.empty((0, width // LANES, 0)))
    within = WithinJob(
        spec,
        CodedView(job.source, spec.grouping, levels, structure.row_codes),
        job.execution,
        levels=levels,
        explained=Explained(design.terms, design.targets, projection),
    )

    def factor() -> tuple[list[pa.Array], Floats, Chunk | None, Floats]:
        (keys, states), at_hand, _ = gather_states(within)
        states = states.reshape(-1, states.shape[2])
        if len(states) != levels.n_groups * n_targets:
            raise changed_data()
        return keys, states, at_hand, column_norms(states, design.n_columns)

    first = _add_layer(within, structure)
    keys, states, at_hand, rests = factor()
    of_groups = np.hstack([rests[::n_targets, :-1], rests[:, -1].reshape(-1, n_targets)])
    has_failed, is_wanted = first.has_failed, of_groups < _LITTLE_LEFT * first.norms
    if is_wanted.any():
        second = _add_layer(within, structure, is_wanted)
        has_failed = np.where(is_wanted, second.has_failed, has_failed)
        del at_hand, second
        keys, states, at_hand, rests = factor()
    counted = states[:, WEIGHT_SUM if spec.frequency else N_ROWS]
    if np.any(np.isfinite(rests).all(axis=1) & (counted != np.repeat(structure.n, n_targets))):
        raise changed_data()
    system, layers = structure.links.system, projection.layers
    spreads = explained_spreads(system, first.sums.table, layers, first.norm_table)
    spreads = np.hypot(_by_model(unpacked(spreads, n_terms + n_targets), n_terms), rests)
    norms = _by_model(first.norms, n_terms)
    noise = _noise(job, states, norms, spreads, rests)
    clear_noise(states, noise, spec.frequency, job.threads)
    absorbed = Absorbed(
        np.repeat(structure.df, n_targets),
        np.repeat(structure.df_unnested, n_targets),
        np.repeat(structure.n_singletons, n_targets),
        np.count_nonzero(rests[:, :-1] > noise[:, :-1], axis=1).astype(float),
        np.where(_by_model(has_failed, n_terms).any(axis=1), 0.0, 1.0),
        np.where(spreads <= noise + FACTOR_NOISE * norms, 0.0, spreads)[:, -1],
        ((64 * noise + 1e-8 * spreads) / np.sqrt(states[:, WEIGHT_SUM, None]))[:, :-1],
    )
    connections = Connections.of(structure, within.explained, spec.parsed.absorbed[0])
    return Within(within, keys, states, at_hand, absorbed, connections)


def absorb(job: Job) -> list[Within]:
    """Absorb a job's effects from all its targets, or from each if their nulls differ."""
    job.source.check_rereadable("Absorbing effects")
    design, cells = job.design, find_cells(job, coded_columns(job.spec))
    if not cells.are_targets_alike:
        del cells
        alone = (job.with_spec(design=design.for_targets([name])) for name in design.targets)
        return [within for single in alone for within in absorb(single)]
    shifts = cells.shifts
    structure = find_structure(cells, job.spec, job.threads)
    del cells
    shifts = np.zeros(len(design.terms) + len(design.targets)) if shifts is None else shifts
    return [_absorb_alike(job, structure, shifts)]
