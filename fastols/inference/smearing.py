"""What a logarithm's residuals add to the target's mean, beyond what normal errors would.

A model's *smearing* is the logarithm of the mean of exp(e - s² / 2) over its rows, where e is a
row's residual and s its spread. With one spread, that makes a prediction exp(m) × mean(exp(e)).
See Duan (1983), "Smearing estimate: a nonparametric retransformation method".

States do not hold it, and it changes with the estimates. The *excess* is the part of it that the
residuals' mean and variance do not explain. That hardly changes, so merged fits carry it over.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Rows
from fastols.engine.buffers import empty
from fastols.engine.error_sums import error_sums
from fastols.engine.whitening import shifted_factors
from fastols.fitting.analysis import Analysis
from fastols.fitting.estimates import positive, quietly
from fastols.fitting.job import Job
from fastols.fitting.reducing import runner_of
from fastols.inference.accuracy import groups_of_rows, job_of_rows, over_spans
from fastols.inference.response import Maker, Spreads, rates_of
from fastols_kernels.inference import error_sums as fields
from fastols_kernels.layout import SHIFT, Floats, Ints

_LEAST_SHARE = 1e-6  # of the weight, below which subtraction cannot give the old rows' moments


class Residuals(NamedTuple):
    """Sums over each model's rows, in natural logarithms. The first three are weighted.

    The ratios count each row alike, since a noisy row adds no less to a total.
    """

    weight: Floats
    total: Floats
    squares: Floats
    n_rows: Floats
    ratios: Floats  # of exp(e - s² / 2)

    @property
    @quietly
    def smearing(self) -> Floats:
        """Each model's smearing."""
        return np.log(self.ratios / self.n_rows)


@quietly
def _sums_of_span(
    analysis: Analysis[Any],
    spreads: Spreads,
    fitted: Job,
    rows: Rows,
    predictions: pa.Table,
    span: slice,
) -> list[tuple[Ints, Floats]]:
    """Give some models and their `Residuals`, for each target that is a logarithm."""
    (job, _, labels), spec, rows, found = analysis, fitted.spec, rows.take(span), []
    noise = spreads(analysis._replace(job=job_of_rows(job, rows)), rows)
    groups, owners = groups_of_rows(job, rows, labels)
    observed, rates = fitted.design.target_values(rows), rates_of(fitted.design)
    given = as_floats(rows.columns[spec.weights]) if spec.weights else 1.0
    weights = np.multiply(fitted.usable(rows), given, out=empty(rows.n_rows))
    for target in np.flatnonzero(rates):
        actual, rate = observed[target], rates[target]
        predicted = as_floats(predictions[span].column(int(target)))
        ratios = np.multiply(noise[target], -rate / 2, out=empty(rows.n_rows))
        ratios *= noise[target]
        ratios += actual
        ratios -= predicted
        np.exp(np.multiply(ratios, rate, out=ratios), out=ratios)
        counted = [ratios * weights if spec.frequency else ratios]
        sums = error_sums(owners, len(groups), actual, predicted, weights, spec.frequency, counted)
        moments = sums[fields.WEIGHT], -rate * sums[fields.ERRORS], rate**2 * sums[fields.SQUARES]
        residuals = np.array([*moments, sums[fields.N_SCORED], sums[fields.N_FIELDS]])
        found.append((groups * labels.per_group + target, residuals))
    return found


def _sums_of_shard(
    analysis: Analysis[Any], make: Maker, spreads: Spreads, fitted: Job
) -> tuple[Ints, Floats]:
    """Give the models that some rows belong to, and their sums."""
    job, _, labels = analysis
    # Rows that have no model go to spare places at the end.
    sums = np.zeros((len(Residuals._fields), len(labels) + labels.per_group))
    for rows in job.blocks(fitted.inputs):
        if not rows.n_rows:
            continue
        predictions = pa.concat_tables(make(analysis._replace(job=job_of_rows(job, rows))))
        task = partial(_sums_of_span, analysis, spreads, fitted, rows, predictions)
        for models, values in chain.from_iterable(over_spans(task, job, rows)):
            sums[:, models] += values
    models = np.flatnonzero(sums[0, : len(labels)])
    return models, sums[:, models]


def measure(analysis: Analysis[Any], make: Maker, spreads: Spreads, fitted: Job) -> Residuals:
    """Go over the rows of a `fitted` job, which the analysis predicts by `make`."""
    runner, sums = runner_of(analysis.job), np.zeros((len(Residuals._fields), len(analysis.labels)))
    for models, values in runner.map(analysis, _sums_of_shard, make, spreads, fitted).gather():
        sums[:, models] += values
    return Residuals(*sums)


@quietly
def of_states(analysis: Analysis, noise: Floats, counts: Floats) -> Residuals:
    """Give the sums that least-squares states hold, with the ratios of normal errors.

    `noise` is the spread at a weight of 1, and `counts` are the rows, or what is left of them.
    """
    job, models, labels = analysis
    rates, means = np.tile(rates_of(job.design), labels.n_groups), np.zeros(len(labels))
    if not job.design.intercept:
        size = job.design.n_columns
        ones = shifted_factors(models.states, size)[:, 0]
        centres = models.states[:, SHIFT + 1 : SHIFT + size] + ones[:, 1:] / ones[:, :1]
        fitted = (centres[:, :-1] * np.nan_to_num(models.solution.estimates)).sum(axis=1)
        means = centres[:, -1] - fitted
    weight, squares = models.weight_sum, rates**2 * models.rss
    return _as_normal(weight, rates * means * weight, squares, counts, rates * noise)


def _as_normal(
    weight: Floats, total: Floats, squares: Floats, n_rows: Floats, noise: Floats
) -> Residuals:
    mean = total / weight
    surplus = np.maximum(squares / weight - mean**2, 0) - n_rows * noise**2 / weight
    return Residuals(weight, total, squares, n_rows, n_rows * np.exp(mean + surplus / 2))


@quietly
def mean_excess(excesses: Sequence[Floats] | Floats, weights: Sequence[Floats] | Floats) -> Floats:
    """Give the excess of several parts' rows together. An unknown one counts as none."""
    lifted = np.multiply(weights, np.exp(np.nan_to_num(excesses)))
    return np.log(lifted.sum(axis=0) / positive(np.sum(weights, axis=0)))


@quietly
def extended(whole: Residuals, added: Residuals, noise: Floats, excess: Floats) -> Floats:
    """Give the smearing after an update. The old rows have what the added ones leave."""
    weight, total, squares, n_rows, _ = np.subtract(whole, added)
    has_old = weight > _LEAST_SHARE * whole.weight
    old = _as_normal(weight, total, squares, n_rows, noise).ratios * np.exp(np.nan_to_num(excess))
    return np.log((added.ratios + np.where(has_old, old, 0)) / (added.n_rows + n_rows * has_old))


def predicting_itself(fitted: Job) -> Job:
    """Give the job of predicting a fit's own rows."""
    fitted.source.check_rereadable("Smearing")
    spec = fitted.spec
    job = fitted.for_new_rows(
        fitted.source, spec.grouping, None if spec.frequency else spec.weights
    )
    return replace(job, execution=job.execution._replace(progress=False))
