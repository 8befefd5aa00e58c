"""Robust errors for a generalised linear model, as those of its last least-squares step.

With w a row's observed working weight and u its score, regress u / √w on √w x with no intercept.
That has the model's information and the model's scores, so any sandwich of it is the model's
(Zeileis 2006). The prior weights stay as they were, of either kind.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastols.data.columns.numbers import Numbers, describe
from fastols.data.grouping.chunks import Chunk, Part
from fastols.engine.buffers import empty, sizes_of
from fastols.engine.reweighting import row_terms
from fastols.engine.whitening import Whitener
from fastols.errors import changed_data
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import quietly
from fastols.fitting.gathering import copy_columns
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.passes import groups_of
from fastols.fitting.reducing import reduce_chunks
from fastols.fitting.reweighting.estimation import Reweighted
from fastols.fitting.reweighting.job import Extras, ReweightedJob
from fastols.fitting.states import factor_chunk, merge_groups
from fastols.inference.covariance import Covariance, robust_covariance
from fastols.spec.model import ModelSpec
from fastols_kernels.layout import Columns, Floats, Ints


class _Fits(NamedTuple):
    """The models of one target. Arrays have a row for each term, and a column for each group."""

    spec: ModelSpec
    keys: Sequence[Any]
    family: int
    origin: Floats  # taken off each term as it is read, to keep a time's digits
    estimates: Floats  # 0 for an aliased term, and NaN where there is no model
    shifts: Floats  # beyond the origin
    scales: Floats  # 0 for an aliased term


@quietly
def _working_numbers(fits: _Fits, extras: Extras | None, groups: Ints, part: Part) -> Numbers:
    numbers, size = part.numbers(), len(fits.estimates)
    layout, n_rows = numbers.columns
    values, has_weights = empty(size + 1, n_rows), fits.spec.weights is not None
    read = layout[1 - has_weights :]
    origin = np.append(fits.origin, 0)[1 - has_weights :]
    copy_columns(Columns(read, n_rows), origin, values[1 - has_weights :])
    weights, lengths = values[0].copy() if has_weights else None, sizes_of(part.bounds)
    values[0] = 1

    def of_rows(table: Floats) -> Floats:
        return table[groups] if len(groups) == 1 else table[groups].repeat(lengths)

    linear = extras.offsets[part.span].astype(np.float64) if extras else np.zeros(n_rows)
    trials = extras.trials[part.span] if extras else 1.0
    for column, estimates, shifts in zip(values, fits.estimates, fits.shifts, strict=False):
        column -= of_rows(shifts)
        linear += column * of_rows(estimates)
    terms = row_terms(fits.family, values[size] / trials, linear, expected=False)
    roots = terms.root * np.sqrt(trials)
    for column, scales in zip(values, fits.scales, strict=False):
        column *= of_rows(scales)
        column *= roots
    values[size] = terms.residual * np.sqrt(trials)
    return describe(weights, [values[1 - fits.spec.design.intercept :].T], n_rows)


@dataclass
class _WorkingJob(Job):
    fits: Any = None

    def _original(self) -> ReweightedJob:
        spec = self.spec._replace(design=self.fits.spec.design)
        return ReweightedJob(spec, self.source, self.execution, has_link=True)

    def working(self, chunk: Chunk) -> Chunk:
        """Turn a chunk of the model's columns into one of working columns."""
        groups = groups_of(chunk, self.spec.grouping.names, self.fits.keys)[chunk.groups]
        if (groups < 0).any():
            raise changed_data()
        load = functools.partial(_working_numbers, self.fits, self._original().extras(chunk))
        parts = [
            part._replace(numbers=functools.partial(load, groups[part.segments], part))
            for part in chunk.parts
        ]
        return chunk._replace(parts=parts)

    def chunks(self, more: Sequence[str] = ()) -> Iterator[Chunk]:
        return map(self.working, self._original().chunks(more))


@dataclass
class _AsGiven(Models):
    """Working models whose whiteners lead to the estimates of the columns as they were given.

    The repair of a covariance that is not positive semi-definite depends on the columns' units.
    """

    shifts: Any = None
    scales: Any = None

    def whitener(self, packed: Floats, rows: Any) -> Whitener:
        whitener = super().whitener(packed, rows)
        scales, inverse = self.scales[rows], whitener.inverse[:, 1:]
        whitener.scale = whitener.scale.copy()
        whitener.scale[:, 1:] *= np.where(scales > 0, scales, 1)
        moves = self.shifts[rows] * whitener.scale[:, 1:] / whitener.scale[:, 1:2]
        inverse[:, 0] -= np.einsum("mi,mij->mj", moves, inverse)
        return whitener


def working_models(fitted: Reweighted, family: int, target: int, covariance: Covariance) -> Models:
    """Give one target's working models, with their robust covariance.

    That is the covariance of the model's shifted and scaled columns.
    """
    job, labels, outcomes = fitted.job, fitted.first.labels, fitted.outcomes
    n_targets = len(job.design.targets)
    design, rows = (
        job.design.for_targets([job.design.targets[target]]),
        slice(target, None, n_targets),
    )
    has_fit = fitted.has_fit[rows]
    is_kept = ~np.isnan(outcomes.estimates[rows]) & has_fit[:, None]
    estimates = np.where(is_kept, outcomes.estimates[rows], np.where(has_fit, 0, np.nan)[:, None])
    shifts, scales = outcomes.shifts[rows], np.where(is_kept, outcomes.scales[rows], 0)
    origin = np.where(np.array([1, *design.precision]) == 0, shifts[has_fit.argmax()], 0)
    tables = (np.ascontiguousarray(table.T) for table in (estimates, shifts - origin, scales))
    exact = [0.0] * len(design.terms)
    working_design = replace(
        design,
        intercept=False,
        precision=exact,
        noise=exact,
        factors=[],
    )
    fits = _Fits(job.spec._replace(design=design), labels.keys, family, origin, *tables)
    working = _WorkingJob(
        job.spec._replace(design=working_design), job.source, job.execution, fits=fits
    )
    # The fit's own chunk would load every target for each.
    at_hand = working.working(fitted.at_hand) if fitted.at_hand and n_targets == 1 else None
    (keys, states), at_hand, _ = reduce_chunks(
        working, covariance.purpose, factor_chunk, merge_groups, at_hand=at_hand, by_key=True
    )
    if len(states) != len(has_fit):
        raise changed_data()
    models = working.models(states[:, 0])
    terms, fields = slice(1 - design.intercept, None), Models.__getstate__(models)
    as_given = _AsGiven(**fields, shifts=shifts[:, terms], scales=scales[:, terms])
    analysis: Analysis = Analysis(working, as_given, working.labels(keys))
    models.robust = robust_covariance(analysis, covariance, at_hand)
    return models
