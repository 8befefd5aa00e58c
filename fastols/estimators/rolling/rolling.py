"""`rolling`: checks its arguments, and fits a window for each row or each period."""

import datetime
from dataclasses import replace
from types import EllipsisType
from typing import Any, Literal, Unpack

import numpy as np
import pyarrow as pa

from fastols.data.columns.rows import is_dated, join_rows, one_array, plain_type
from fastols.data.grouping.chunks import Grouping
from fastols.data.grouping.ordering import arrange
from fastols.data.output import tables
from fastols.data.sources.panel import shift_of
from fastols.data.sources.views import StackView
from fastols.engine.buffers import check_fits
from fastols.engine.progress import Progress
from fastols.errors import ArgumentError, ColumnError, FormulaError, check_choice
from fastols.estimators.rolling.fit import RollingFit
from fastols.estimators.rolling.kept_rows import KeptRows
from fastols.estimators.rolling.lengths import check_length, step_seconds
from fastols.estimators.rolling.periods import ROW, period_models
from fastols.estimators.rolling.robust import window_covariances
from fastols.estimators.rolling.series import Rule, checked_blocks, make_windows, too_fine
from fastols.estimators.rolling.window_models import WindowModels
from fastols.fitting.job import Job
from fastols.inference.covariance import Covariance, choose_covariance
from fastols.spec.arguments import make_request
from fastols.spec.checks import whole_number
from fastols.spec.formula.learning import learnt_transforms
from fastols.spec.formula.shifts import check_no_leads
from fastols.spec.options import Columns, ModelArguments, RunOptions, WeightKind
from fastols_kernels.linear.solve import Settings

Duration = str | datetime.timedelta | np.timedelta64
_COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3", "HAC")


def _check_rule(job: Job, rule: Rule) -> None:
    if rule.half_life and job.spec.frequency:
        raise ArgumentError("half_life makes fractional weights, so they cannot count rows.")
    for argument, length in rule.durations.items():
        if rule.order_by is None:
            raise ArgumentError(f"{argument} is a duration, so order_by= must name the times.")
        kind = plain_type(job.source.types(rule.order_by)[0])
        is_clock = pa.types.is_time(kind) or pa.types.is_duration(kind)
        if not (is_dated(kind) or (is_clock and not length.months)):
            raise ColumnError(
                f"{argument} is a duration, so column {rule.order_by!r} must hold dates or times, "
                f"not {kind}. Convert it, or count rows."
            )
        if 0 < length.seconds < step_seconds(kind):
            holds = "whole days" if pa.types.is_date(kind) else f"steps of 1{kind.unit}"
            raise too_fine(argument, length, rule.order_by, holds)


def _check_leads(job: Job, rule: Rule) -> None:
    """Refuse a lead by which a row's prediction would come from values later than the row."""
    check_no_leads(job.design)
    for atom in job.design.target_atoms:
        shifts = [shift[1] for shift in map(shift_of, atom.node.columns()) if shift]
        # With no gap, a row is predicted from the window that ends one period before it.
        if (ahead := max(shifts, default=0)) > max(rule.gap.rows if rule.gap else 0, 1):
            raise FormulaError(
                f"{atom.name} is known only {ahead:,} periods after its row, so windows would see "
                f"the future. Pass gap={ahead}."
            )


def _check_memory(job: Job, n_rows: int) -> None:
    design = job.design
    size = 8 * n_rows * (len(design.targets) * (2 * design.n_columns + 10) + design.n_columns + 3)
    check_fits(
        size, f"A model for each of {n_rows:,} rows", "Use every=, or fewer groups at a time."
    )


def _for_each_row(
    job: Job, rule: Rule, settings: Settings, covariance: Covariance | None
) -> RollingFit:
    _check_memory(job, job.source.n_rows or 0)
    rows = join_rows(list(checked_blocks(job, rule)))
    _check_memory(job, rows.n_rows)
    labelling = {*job.spec.grouping.names, *job.spec.roles.values()}
    kept = KeptRows(rows, labelling, job.threads)
    series = arrange(job.spec.grouping, rule.order_by, kept.rows)
    sliding = make_windows(job, rule, series, settings)
    slider = sliding.slider
    with Progress("Rolling", rows.n_rows, job.execution.progress) as progress:
        counts, solution = slider.solve(progress.advance)
    models = WindowModels(job.models(counts, settings, solution), slider, series.places, kept)
    if covariance:
        places = np.arange(rows.n_rows) if series.places is None else series.places
        models.robust = window_covariances(job, models, series, sliding, places, covariance)
    return RollingFit(job, rule, models, kept, series, tables.repeats(rows.n_rows, 1))


def rolling(
    data: Any = None,
    formula: str | None = None,
    *,
    y: Columns = None,
    x: Columns = None,
    by: Columns = None,
    weights: Columns = None,
    weight_kind: WeightKind = "variance",
    intercept: bool | None = None,
    window: int | Duration | EllipsisType | None = ...,
    order_by: Columns = None,
    min_rows: int | None = None,
    half_life: float | Duration | None = None,
    every: int | Duration | None = None,
    gap: int | Duration | None = None,
    cov: Literal["classical", "HC0", "HC1", "HC2", "HC3", "HAC"] = "classical",
    lags: int | None = None,
    unit: Columns = None,
    **options: Unpack[RunOptions],
) -> RollingFit:
    """Fit a model to the window of rows that ends at each row, within its group.

    Parameters
    ----------
    data, formula, y, x, by, weights, weight_kind, intercept, **options
        The data and the model, as for `ols`.
    window
        A count of rows; a duration such as ``"30d"`` or ``"60mo"``; or None, for all the rows so
        far, which is the default with `half_life`. Rows of one time share one window of a duration.
    order_by
        The column that orders each group's rows. By default they are in input order.
    min_rows
        The fewest usable rows that give a model. For a count of rows, the whole window by default.
    half_life
        The age, in rows or as a duration, at which a row's weight is halved.
    every
        Give a model only at the last row of each period: a count of rows, a duration, or calendar
        months such as ``"1mo"``.
    gap
        How long before its row a window ends: a duration, or a count of the group's distinct times.
        With 1, a row's model is fitted to earlier rows alone.
    cov, lags, unit
        As for `ols`. Robust errors take time in proportion to the windows' lengths.

    Examples
    --------
    >>> import fastols
    >>> fit = fastols.rolling({"x": [1, 2, 3, 4], "y": [1, 3, 2, 7]}, "y ~ x", window=3)
    >>> fit.params[:, 1].round(6).tolist()
    [nan, nan, 0.5, 2.0]
    """
    if window is ... and half_life is None:
        raise ArgumentError("Pass window=: a count of rows, a duration, or None for all so far.")
    given = {
        "window": None if window is ... else window,
        "half_life": half_life,
        "every": every,
        "gap": gap,
    }
    lengths = [check_length(argument, value) for argument, value in given.items()]
    n_rows = int(lengths[0].rows) if lengths[0] else 0
    least = n_rows if min_rows is None else whole_number("min_rows", min_rows, 0)
    if 0 < n_rows < least:
        raise ArgumentError(f"min_rows is {least:,}, but a window has only {n_rows:,} rows.")
    check_choice("cov", "classical" if cov is None else cov, _COVARIANCES)
    covariance = choose_covariance(cov, lags=lags)
    roles = {"order_by": order_by} | ({} if unit is None else {"unit": unit})
    request = make_request(
        data,
        formula,
        ModelArguments(y, x, by, weights, weight_kind, intercept, roles),
        options,
    )
    for atom in learnt_transforms(request.parsed).values():
        raise FormulaError(
            f"{atom.name} is learnt from all the rows, so windows would see later ones. Use fixed "
            "numbers, as in I((x - 50) / 10) or poly(x, 2, raw=True)."
        )
    job = Job.of(request.local("rolling"))
    if job.spec.grouping.n_stacks:
        source = StackView(job.source, job.spec.grouping)
        job = replace(job.with_spec(grouping=Grouping(job.spec.grouping.names)), source=source)
    rule = Rule(job.spec.roles.get("order_by"), *lengths)
    _check_rule(job, rule)
    _check_leads(job, rule)
    settings = job.settings(min_rows=float(min(least, 2**63)))
    if not rule.every:
        return _for_each_row(job, rule, settings, covariance)
    rows, models, fading = period_models(job, rule, settings, covariance)
    kept, series = KeptRows(rows, (), job.threads), arrange(job.spec.grouping, rule.order_by, rows)
    numbers = one_array(rows.columns[ROW])
    return RollingFit(job, rule, models, kept, series, numbers, fading)
