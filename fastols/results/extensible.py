"""`Extensible`: least-squares fits that more rows can join, and what they carry over."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self, Unpack

import numpy as np

from fastols.engine.caching import cached
from fastols.fitting import fading
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.merging import aligned, merge_analyses, update
from fastols.inference import smearing
from fastols.inference.response import rates_of
from fastols.results.base import Predictions
from fastols.results.least_squares import LeastSquares
from fastols.spec.options import Columns, RunOptions
from fastols_kernels.layout import Floats


class UpdateOptions(RunOptions, total=False):
    """New rows as arrays, and how to read and run."""

    x: Columns
    y: Columns
    by: Columns
    weights: Columns


class Extensible(LeastSquares):
    """Fits that can be updated and merged. The states do not hold the fading or the smearing."""

    def _to_extend(self) -> Analysis:
        """Give the analysis that more rows join."""
        return self._analysis

    def _of_extended(self, analysis: Analysis) -> Self:
        """Undo `_to_extend`."""
        return type(self)(analysis)

    def _fading(self) -> Floats:
        """Give each model's fading. Rows that have not faded each add 1 to both its sums."""
        if "fading" in self._extras:
            return self._extras["fading"]
        return np.repeat(self._models.n[:, None], 2, axis=1)

    @cached
    def _unfaded(self) -> Analysis:
        """The analysis whose noise is that of a new row."""
        if (sums := self._extras.get("fading")) is None:
            return self._analysis
        rescaled = self._of_extended(fading.rescaled(self._to_extend(), sums))
        return fading.with_effective_freedom(rescaled._analysis, sums)

    def _noise(self) -> Floats:
        return self._unfaded.models.rse

    def _predictions(
        self, job: Job, interval: str | None, level: float, keep: Sequence[str]
    ) -> Predictions:
        analysis, make = super()._predictions(job, interval, level, keep)
        return (self._unfaded._replace(job=job) if interval == "prediction" else analysis), make

    def _normal_residuals(self) -> smearing.Residuals:
        return smearing.of_states(self._analysis, self._noise(), self._fading()[:, 0])

    def _excess(self) -> Floats | None:
        """Give the part of each model's smearing that more rows would not change."""
        smears = self._smearing()
        return None if smears is None else smears - self._normal_residuals().smearing

    def _aligned(self, values: Floats, whole: "Extensible") -> Floats:
        return aligned(values, self._labels, whole._labels)

    def _merged(self, fits: Sequence["Extensible"], allow_repeats: bool) -> Self:
        """Give the fit to all the rows of some fits of this class."""
        if len(fits) == 1:
            return self
        whole = self._of_extended(merge_analyses([fit._to_extend() for fit in fits], allow_repeats))
        if any("fading" in fit._extras for fit in fits):
            sums = np.sum([fit._aligned(fit._fading(), whole) for fit in fits], axis=0)
            whole._extras = {"fading": sums}
        known = [(fit, excess) for fit in fits if (excess := fit._excess()) is not None]
        if known:
            excesses = [fit._aligned(excess, whole) for fit, excess in known]
            weights = [fit._aligned(fit._fading()[:, 0], whole) for fit, _ in known]
            rest = np.maximum(whole._fading()[:, 0] - np.sum(weights, axis=0), 0)
            whole._keep_excess(smearing.mean_excess([*excesses, 0 * rest], [*weights, rest]))
        return whole

    def _keep_excess(self, excess: Floats) -> None:
        self._extras = {**self._extras, "smearing": excess + self._normal_residuals().smearing}

    def _pass_on(self, whole: "Extensible", added: Job, decay: float) -> None:
        """Give an updated fit its fading and its smearing. `added` is the job of its new rows."""
        if decay < 1 or "fading" in self._extras:
            old_sums = self._aligned(self._fading(), whole) * [decay, decay**2]
            n_added = whole._models.n - self._aligned(self._models.n, whole)
            whole._extras = {"fading": old_sums + n_added[:, None]}
        if not self._is_smeared():
            return
        excess = self._excess()
        carried = self._aligned(np.zeros(len(self)) if excess is None else excess, whole)
        rows = replace(whole._job, source=added.source, execution=added.execution)
        if (residuals := whole._residuals(rows)) is not None:
            noise = whole._noise() * np.tile(rates_of(rows.design), whole._labels.n_groups)
            smears = smearing.extended(whole._normal_residuals(), residuals, noise, carried)
            whole._extras = {**whole._extras, "smearing": smears}
        elif excess is not None:
            whole._keep_excess(np.nan_to_num(carried))

    def _fading_notes(self) -> list[list[str]]:
        sums = self._extras.get("fading")
        lines = [] if sums is None else fading.note_on(self._analysis, sums)
        return [lines] if lines else []

    def update(
        self,
        data: Any = None,
        *,
        decay: float = 1.0,
        allow_repeats: bool = False,
        **options: Unpack[UpdateOptions],
    ) -> Self:
        """Give a new fit to this one's rows and some more, without reading the old ones again.

        Parameters
        ----------
        data
            The new rows, in any form that `ols` takes. They may have new groups and levels.
        decay
            What to multiply the old rows' weights by, so that the fit follows change. The result
            is weighted least squares, in which `n` still counts every row. Prediction intervals
            and `pool` allow for old rows being no noisier than new ones.
        allow_repeats
            Whether to count a batch of rows again that the fit already holds.
        **options
            `x`, `y`, `by` and `weights` for arrays; or those of `ols` that say how to read and run.
            If the fit had a `filter`, pass one again, or ``filter=False`` for all the new rows.

        Examples
        --------
        >>> import fastols
        >>> fit = fastols.ols({"x": [1, 2], "y": [1, 3]}, "y ~ x")
        >>> fit.update({"x": [3, 4], "y": [2, 4]}).params.round(6).tolist()
        [0.5, 0.8]
        """
        analysis, added = update(self._to_extend(), data, dict(options), allow_repeats, decay)
        whole = self._of_extended(analysis)
        self._pass_on(whole, added, float(decay))
        return whole
