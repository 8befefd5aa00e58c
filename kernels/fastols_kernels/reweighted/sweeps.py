"""Loading a pack's rows as coordinates, and sweeping them at a point."""

import math

from fastols_kernels.compiler.jit import inline, inner
from fastols_kernels.inference.projection import project, split_weight, squared_length
from fastols_kernels.layout import Columns, Floats
from fastols_kernels.linalg.crossproducts import add_products
from fastols_kernels.linalg.tiles import Pack, Tile, load_tile
from fastols_kernels.reweighted import families, records
from fastols_kernels.reweighted.records import (
    BLOCK_VECTORS,
    Block,
    Rows,
    Settings,
    Work,
    add,
    get,
    place,
)
from fastols_kernels.reweighted.special import look_up_counts
from fastols_kernels.simd.elementary import log
from fastols_kernels.simd.primitives import LANES
from fastols_kernels.simd.vectors import (
    Vector,
    any_lane,
    load,
    maximum,
    minimum,
    multiply_add,
    registers,
    splat,
    sqrt,
    store,
    where,
)

_TOGETHER = 4  # vectors whose sums run side by side
_OFFSETS, _TRIALS = 1, 2  # columns of the extras


@inline
def _targets_at(tile: Tile) -> int:
    return (tile.n_columns - 1) * tile.pitch


@inline
def _extra(rows: Rows, settings: Settings, column: int, at: int, absent: float) -> Vector:
    if settings.has_extras:
        return load(rows.extras.values, column * rows.extras.pitch + at)
    return splat(absent)


@inline
def _raise_to(tally: Floats, field: int, value: Vector) -> None:
    store(tally, field * LANES, maximum(value, get(tally, field)))


@inner
def _survey(
    rows: Rows, n_vectors: int, is_looked_up: bool, settings: Settings, tally: Floats
) -> None:
    """Tally what no coefficient changes."""
    family, tile = settings.family, rows.tile
    targets, offsets, least, saturated = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    impossible, target_logs = splat(0.0), splat(0.0)
    for at in range(0, n_vectors * LANES, LANES):
        weight, target = load(tile.staging, at), load(tile.values, _targets_at(tile) + at)
        trials = _extra(rows, settings, _TRIALS, at, 1.0)
        impossible = where((weight > 0.0) & families.is_impossible(family, target), 1.0, impossible)
        targets = multiply_add(weight * trials, target, targets)
        offsets = multiply_add(weight * trials, _extra(rows, settings, _OFFSETS, at, 0.0), offsets)
        least = multiply_add(weight * trials, families.least_loss(family, target), least)
        target_logs = multiply_add(weight * target, load(rows.logs, at), target_logs)
        if is_looked_up:
            saturated -= weight * load(rows.sizes, at)
        else:
            saturated += weight * families.saturated_likelihood(family, target, trials)
    add(tally, records.TARGET_LOG_SUM, target_logs)
    add(tally, records.TARGET_SUM, targets)
    add(tally, records.OFFSET_SUM, offsets)
    add(tally, records.LEAST_LOSS_SUM, least)
    add(tally, records.SATURATED_SUM, saturated)
    _raise_to(tally, records.HAS_IMPOSSIBLE, impossible)


@inner
def load_rows(
    columns: Columns,
    extras: Columns,
    target: int,
    pack: Pack,
    offset: int,
    is_first: bool,
    settings: Settings,
    rows: Rows,
    tally: Floats,
) -> int:
    """Fill `rows` from `offset` rows into the pack, add to the tally, and count the vectors."""
    tile, others = rows.tile, rows.extras
    n_vectors = load_tile(columns, target, pack, offset, False, False, tile)
    project(tile, n_vectors, pack.width, rows.whitener)
    if settings.has_extras:
        load_tile(extras, 0, pack, offset, False, False, others)
    is_looked_up = settings.family == families.POISSON and look_up_counts(
        tile.values, _targets_at(tile), n_vectors * LANES, rows.logs, rows.sizes
    )
    needs_logs = families.POISSON <= settings.family <= families.GAMMA and not is_looked_up
    n_rows, weights, longest = splat(0.0), splat(0.0), splat(0.0)
    for at in range(0, n_vectors * LANES, LANES):
        weight, value = load(tile.staging, at), load(tile.values, _targets_at(tile) + at)
        is_used = weight > 0.0
        if settings.has_extras:
            trials = where(is_used, _extra(rows, settings, _TRIALS, at, 1.0), 1.0)
            shift = where(is_used, _extra(rows, settings, _OFFSETS, at, 0.0), 0.0)
            store(others.values, _TRIALS * others.pitch + at, trials)
            store(others.values, _OFFSETS * others.pitch + at, shift)
            weight, value = weight * trials, value / trials
            store(tile.values, _targets_at(tile) + at, value)
        if needs_logs:
            store(rows.logs, at, families.log_of_target(value))
        store(rows.roots, at, sqrt(weight) if settings.is_weighted else weight)
        n_rows += where(is_used, 1.0, 0.0)
        weights += weight
        longest = maximum(squared_length(tile, at), longest)
    add(tally, records.ROW_SUM, n_rows)
    add(tally, records.WEIGHT_SUM, weights)
    _raise_to(tally, records.LONGEST_SQUARED, longest)
    if settings.family == families.HUBER:
        smallest = splat(math.inf)
        for at in range(0, n_vectors * LANES, LANES):
            size = abs(load(tile.values, _targets_at(tile) + at))
            smallest = minimum(where(size > 0.0, size, math.inf), smallest)
        _raise_to(tally, records.INVERSE_OF_LEAST, 1.0 / smallest)
    elif is_first:
        _survey(rows, n_vectors, is_looked_up, settings, tally)
    return n_vectors


@inner
def _predict(tile: Tile, first: int, count: int, work: Work, out: Floats) -> None:
    """Write the linear predictor at the point, without any offset, for some vectors of rows."""
    for start in range(0, count * LANES, _TOGETHER * LANES):
        sums = registers()
        for column in range(work.size):
            coefficient = get(work.record, place(work, records.POINT, column))
            at = column * tile.pitch + first + start
            for part in range(_TOGETHER):
                value = load(tile.values, at + part * LANES)
                sums[part] = multiply_add(coefficient, value, sums[part])
        for part in range(_TOGETHER):
            store(out, start + part * LANES, sums[part])


@inner
def _tally_sides(rows: Rows, first: int, count: int, top: float, block: Block, work: Work) -> None:
    """Tally how nearly the point separates the rows. Only a target at an end may be run toward."""
    wrong, furthest = splat(0.0), splat(0.0)
    for at in range(0, count * LANES, LANES):
        target = load(rows.tile.values, _targets_at(rows.tile) + first + at)
        linear = load(block.linear, at)
        is_wrong = ((linear < 0.0) & (target > 0.0)) | ((linear > 0.0) & (target < top))
        wrong = maximum(where(is_wrong, abs(linear), 0.0), wrong)
        furthest = maximum(abs(linear), furthest)
    _raise_to(work.tally, records.WRONG_WAY, wrong)
    _raise_to(work.tally, records.FURTHEST, furthest)


@inline
def _weigh_by(
    family: int,
    rows: Rows,
    first: int,
    count: int,
    phase: int,
    settings: Settings,
    block: Block,
    tally: Floats,
) -> None:
    for at in range(0, count * LANES, LANES):
        linear = load(block.linear, at) + _extra(rows, settings, _OFFSETS, first + at, 0.0)
        store(block.roots, at, families.exponential(family, load(rows.logs, first + at), linear))
    residuals_at, product = _targets_at(block.tile), splat(1.0)
    losses, squares, slopes, curvatures = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for at in range(0, count * LANES, LANES):
        row = first + at
        target, prior = load(rows.tile.values, _targets_at(rows.tile) + row), load(rows.roots, row)
        linear, power = load(block.linear, at), load(block.roots, at)
        moved = linear + _extra(rows, settings, _OFFSETS, row, 0.0)
        if family == families.LOGIT and not settings.is_weighted:
            # A sum of logarithms costs less as the logarithm of a product.
            terms = families.logit_terms(target, moved, power)
            product *= multiply_add(prior * power, power, 1.0)
        else:
            is_last = phase == records.FINISH
            terms = families.row_terms(family, target, load(rows.logs, row), moved, power, is_last)
        root, residual, pearson = prior * terms.root, prior * terms.residual, prior * terms.pearson
        store(block.roots, at, root)
        # The start has no coefficients to step from, so its residual takes in the guess.
        whole = multiply_add(root, linear, residual) if phase == records.START else residual
        store(block.tile.values, residuals_at + at, whole)
        losses = multiply_add(prior * prior, terms.loss, losses)
        squares = multiply_add(pearson, pearson, squares)
        slopes = multiply_add(root, residual, slopes)
        curvatures = multiply_add(root, root, curvatures)
    add(tally, records.LOSS_SUM, losses + log(product) if family == families.LOGIT else losses)
    add(tally, records.SQUARES_SUM, squares)
    add(tally, records.SLOPE_SUM, slopes)
    add(tally, records.CURVATURE_SUM, curvatures)


@inner
def _weigh_by_family(
    rows: Rows, first: int, count: int, phase: int, settings: Settings, block: Block, tally: Floats
) -> None:
    """Write the working weights and residuals. The common families get loops of their own."""
    if settings.family == families.LOGIT:
        _weigh_by(families.LOGIT, rows, first, count, phase, settings, block, tally)
    elif settings.family == families.POISSON:
        _weigh_by(families.POISSON, rows, first, count, phase, settings, block, tally)
    else:
        _weigh_by(settings.family, rows, first, count, phase, settings, block, tally)


@inner
def _guess(rows: Rows, first: int, count: int, settings: Settings, block: Block) -> None:
    """Take each row's linear predictor from its own target."""
    for at in range(0, count * LANES, LANES):
        row = first + at
        target = load(rows.tile.values, _targets_at(rows.tile) + row)
        trials = _extra(rows, settings, _TRIALS, row, 1.0)
        mean = where(target >= 0.0, families.starting_mean(settings.family, target, trials), 1.0)
        guess = families.rough_link(settings.family, mean)
        store(block.linear, at, guess - _extra(rows, settings, _OFFSETS, row, 0.0))


@inner
def _weigh_those_that_stay(rows: Rows, first: int, count: int, top: float, block: Block) -> None:
    """Give no weight to a row that the point takes more than 1 toward its end of the range."""
    for at in range(0, count * LANES, LANES):
        target = load(rows.tile.values, _targets_at(rows.tile) + first + at)
        linear = load(block.linear, at)
        runs_off = ((linear < -1.0) & (target == 0.0)) | ((linear > 1.0) & (target == top))
        store(block.roots, at, where(runs_off, 0.0, load(rows.roots, first + at)))
        store(block.tile.values, _targets_at(block.tile) + at, 0.0)


@inner
def _tally_gamma_likelihood(rows: Rows, n_vectors: int, settings: Settings, work: Work) -> None:
    record = work.record
    shape = (get(record, records.N) - get(record, records.RANK)) / get(record, records.SQUARES)
    for at in range(0, n_vectors * LANES, LANES):
        count, precision = split_weight(load(rows.tile.staging, at), settings.frequency)
        likelihood = families.saturated_gamma_likelihood(load(rows.logs, at), shape * precision)
        add(work.tally, records.LIKELIHOOD_SUM, where(count > 0.0, count * likelihood, 0.0))


@inline
def _huber_loss(size: Vector, tuning: float) -> Vector:
    """Give u² / 2 up to c, and c |u| - c² / 2 beyond (Huber 1964)."""
    clipped = minimum(size, tuning)
    return clipped * (size - 0.5 * clipped)


@inner
def _weigh_by_huber(
    rows: Rows, first: int, count: int, phase: int, settings: Settings, block: Block, work: Work
) -> None:
    """Weigh rows by their residuals, which stay in units of the scale."""
    record, tuning = work.record, settings.tuning
    inverse = 1.0 / get(record, records.TRIAL_SCALE)
    rescale = get(record, records.TRIAL_SCALE) / get(record, records.SCALE)
    damped = get(record, records.DAMPING) * tuning
    losses, earlier, squares, inliers = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for at in range(0, count * LANES, LANES):
        prior = load(rows.roots, first + at)
        count_root, precision_root = split_weight(prior, settings.frequency)
        target = load(rows.tile.values, _targets_at(rows.tile) + first + at)
        residual = (target - load(block.linear, at)) * precision_root * inverse
        size, n_rows = abs(residual), count_root * count_root
        is_inlier, clipped = size <= tuning, maximum(minimum(residual, tuning), -tuning)
        if phase == records.TRIM:  # its scale is the median
            root = where(size <= 1.0 + 1e-9, 1.0, 0.0)
            pull = where(root > 0.0, residual, 0.0)
        else:
            root = where(is_inlier, 1.0, sqrt(damped / minimum(size, 1e200)))
            pull = clipped / root
        store(block.roots, at, prior * root)
        store(block.tile.values, _targets_at(block.tile) + at, count_root * pull)
        losses = multiply_add(n_rows, _huber_loss(size, tuning), losses)
        earlier = multiply_add(n_rows, _huber_loss(size * rescale, tuning), earlier)
        squares = multiply_add(n_rows * clipped, clipped, squares)
        inliers += where(is_inlier, n_rows, 0.0)
    add(work.tally, records.LOSS_SUM, losses)
    add(work.tally, records.EARLIER_LOSS_SUM, earlier)
    add(work.tally, records.SQUARES_SUM, squares)
    add(work.tally, records.CURVATURE_SUM, inliers)


@inner
def _apply_weights(tile: Tile, first: int, count: int, block: Block) -> None:
    out = block.tile
    for start in range(0, count * LANES, _TOGETHER * LANES):
        roots = registers()
        for part in range(_TOGETHER):
            roots[part] = load(block.roots, start + part * LANES)
        for column in range(tile.n_columns - 1):
            for part in range(_TOGETHER):
                at = start + part * LANES
                value = load(tile.values, column * tile.pitch + first + at)
                store(out.values, column * out.pitch + at, value * roots[part])


@inner
def write_sizes(rows: Rows, n_vectors: int, settings: Settings, work: Work) -> None:
    """Write the size of each row's weighted residual at the point."""
    _predict(rows.tile, 0, n_vectors, work, rows.sizes)
    for at in range(0, n_vectors * LANES, LANES):
        residual = load(rows.tile.values, _targets_at(rows.tile) + at) - load(rows.sizes, at)
        _, root = split_weight(load(rows.roots, at), settings.frequency)
        store(rows.sizes, at, minimum(abs(residual) * root, 1e308))


@inner
def sweep(
    rows: Rows,
    n_vectors: int,
    is_first: bool,
    phase: int,
    settings: Settings,
    block: Block,
    work: Work,
) -> None:
    """Add the rows to the tally and the products. Those start afresh if `is_first`."""
    family = settings.family
    top = 1.0 if families.is_binomial(family) else 1e308
    is_far = any_lane(get(work.record, records.REACH) > records.SEPARATED_REACH)
    may_separate = family < families.GAMMA and (is_far or phase != records.STEP)
    for vector in range(0, n_vectors, BLOCK_VECTORS):
        first, count = vector * LANES, min(BLOCK_VECTORS, n_vectors - vector)
        if phase == records.START:
            _guess(rows, first, count, settings, block)
        else:
            _predict(rows.tile, first, count, work, block.linear)
        if may_separate:
            _tally_sides(rows, first, count, top, block, work)
        if family == families.HUBER:
            _weigh_by_huber(rows, first, count, phase, settings, block, work)
        elif phase == records.PROBE:
            _weigh_those_that_stay(rows, first, count, top, block)
        elif phase != records.CHECK:
            _weigh_by_family(rows, first, count, phase, settings, block, work.tally)
        if phase != records.CHECK and phase != records.NULL:
            _apply_weights(rows.tile, first, count, block)
            add_products(block.tile, count, work.width, is_first and vector == 0, block.products)
    if phase == records.FINISH and family == families.GAMMA:
        _tally_gamma_likelihood(rows, n_vectors, settings, work)
