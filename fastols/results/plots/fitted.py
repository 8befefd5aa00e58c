"""The fitted curve along one predictor, with its bands.

Other predictors are held at typical values, and each row is drawn at the curve plus its residual.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastols.data.columns.numbers import as_floats
from fastols.data.columns.rows import Column, decoded, is_dated, join_rows, one_array, type_of
from fastols.data.columns.text import is_text
from fastols.data.columns.values import python_values
from fastols.data.grouping import keys
from fastols.data.grouping.chunks import Grouping
from fastols.data.output.report import printable
from fastols.data.sources.base import MemorySource
from fastols.errors import ArgumentError, suggestion
from fastols.fitting.analysis import Analysis
from fastols.inference import rowwise
from fastols.results.plots import marks
from fastols_kernels.layout import Floats, Ints

_GRID = 400
_SAMPLE = 100_000
_MOST_LEVELS = 40


class _Inputs:
    """The predictors of the rows that the model used."""

    def __init__(self, analysis: Analysis, used: Ints) -> None:
        self._analysis, job = analysis, analysis.job
        design = job.design
        names = design.predictor_inputs + (
            [] if job.spec.weights is None or job.spec.frequency else [job.spec.weights]
        )
        rows = join_rows(list(job.source.read(list(dict.fromkeys(names)), job.threads)))
        self._weights = job.spec.weights if job.spec.weights in names else None
        self.columns: dict[str, Column] = {}
        self.matrix_labels: dict[str, tuple[str, int]] = {}
        operands = (
            atom.node.operands[0] if atom.node.operands else atom.node for atom in design.factors
        )
        self.factors = {node.value for node in operands if node.operation == "column"}
        self.types = {name: type_of(column) for name, column in rows.columns.items()}
        for name, column in rows.columns.items():
            if name in self.factors or (
                is_text(self.types[name]) and not design.learnt.text.were_given
            ):
                self.factors.add(name)
                self.columns[name] = decoded(one_array(column)).take(used)
            else:
                is_numeral = is_text(self.types[name])
                self.columns[name] = as_floats(
                    design.learnt.text.numbers(name, one_array(column)) if is_numeral else column
                )[used]
        for atom in (atom for term in job.spec.parsed.terms for atom in term):
            self.matrix_labels |= {
                label: (atom.node.value, place) for place, label in enumerate(atom.labels or ())
            }
        self.choices = [*self.matrix_labels] or design.predictor_inputs

    def values(self, label: str) -> Column:
        """Give one predictor's values."""
        name, place = self.matrix_labels.get(label, (label, None))
        return self.columns[name] if place is None else self.columns[name][:, place]

    def _typical(self, name: str, n_rows: int) -> Column:
        column = self.columns[name]
        if name in self.factors:
            counts = pc.value_counts(column[:: len(column) // _SAMPLE + 1])
            return pa.chunked_array(
                [pa.repeat(counts.field(0)[np.argmax(counts.field(1))], n_rows)]
            )
        median = np.quantile(column[:: len(column) // _SAMPLE + 1], 0.5, axis=0, method="nearest")
        return np.repeat(np.asarray(median)[None], n_rows, axis=0)

    def predict(self, label: str, values: Column, interval: str | None) -> dict[str, Floats]:
        """Predict at some values of one predictor."""
        columns = {name: self._typical(name, len(values)) for name in self.columns}
        name, place = self.matrix_labels.get(label, (label, None))
        if place is None:
            columns[name] = pa.chunked_array([values]) if name in self.factors else values
        else:
            columns[name][:, place] = values
        source = MemorySource.of(columns, len(values))
        weights = self._weights if interval == "prediction" else None
        job = self._analysis.job.for_new_rows(source, Grouping(), weights)
        table = pa.concat_tables(
            rowwise.predictions(self._analysis._replace(job=job), interval, 0.95)
        )
        return {name: table[name].to_numpy() for name in table.column_names}


def _by_level(axes: Any, inputs: _Inputs, label: str, residuals: Floats) -> None:
    places, (levels,) = keys.rank([inputs.values(label)])
    if len(levels) > _MOST_LEVELS:
        raise ArgumentError(
            f"{label} has {len(levels):,} levels, too many to draw. Choose another predictor."
        )
    bands = {
        interval: inputs.predict(label, levels, interval)
        for interval in ("prediction", "confidence")
    }
    centres = bands["confidence"]["prediction"]
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(places))
    marks.cloud(axes, places + jitter, centres[places] + residuals)
    for (interval, band), width in zip(bands.items(), (1.2, 5), strict=True):
        axes.vlines(
            range(len(levels)),
            band["lower"],
            band["upper"],
            color=marks.LINE,
            linewidth=width,
            label=f"95% {interval}",
            zorder=3,
        )
    axes.hlines(
        centres,
        np.arange(len(levels)) - 0.3,
        np.arange(len(levels)) + 0.3,
        color=marks.LINE,
        label="fit",
        zorder=3,
    )
    axes.set_xticks(
        range(len(levels)),
        [printable(str(level)) for level in python_values(levels)],
        rotation=0 if len(levels) < 8 else 90,
    )


def _along(axes: Any, inputs: _Inputs, label: str, residuals: Floats) -> None:
    x = inputs.values(label)
    grid = np.linspace(x.min(), x.max(), _GRID)
    heights = inputs.predict(label, x, None)["prediction"] + residuals
    kind = inputs.types.get(label, pa.float64())
    if is_dated(kind):
        from matplotlib import dates

        axes.xaxis_date()
        formatter = dates.ConciseDateFormatter(axes.xaxis.get_major_locator())  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_formatter(formatter)
    to_axis = 1 / 86_400 if pa.types.is_timestamp(kind) else 1  # Matplotlib counts days
    marks.cloud(axes, x * to_axis, heights)
    for interval, alpha in (("prediction", 0.1), ("confidence", 0.3)):
        band = inputs.predict(label, grid, interval)
        axes.fill_between(
            grid * to_axis,
            band["lower"],
            band["upper"],
            facecolor=(marks.LINE, alpha),
            edgecolor=(marks.LINE, 0.5),
            linewidth=0.6,
            label=f"95% {interval}",
            zorder=2.5,
        )
    axes.plot(
        grid * to_axis, band["prediction"], color=marks.LINE, linewidth=1.8, label="fit", zorder=3
    )


def draw_fit(axes: Any, analysis: Analysis, terms: Sequence[str]) -> None:
    """Draw the rows, the fit, and its confidence and prediction bands."""
    residuals = pa.concat_tables(rowwise.diagnostics(analysis, ["residual"]))["residual"].to_numpy()
    used = np.flatnonzero(~np.isnan(residuals))
    if not analysis.job.design.predictor_inputs or len(terms) > 1:
        raise ArgumentError("The 'fit' plot runs along one predictor.")
    inputs = _Inputs(analysis, used)
    label = (
        terms[0]
        if terms
        else next(
            (name for name in inputs.choices if name not in inputs.factors), inputs.choices[0]
        )
    )
    if label not in inputs.choices:
        raise ArgumentError(
            f"The model has no predictor {label!r}. {suggestion(label, inputs.choices)}"
        )
    (_by_level if label in inputs.factors else _along)(axes, inputs, label, residuals[used])
    title = (
        "The fit"
        if len(inputs.choices) == 1
        else "The fit, adjusted to typical values of the other predictors"
    )
    axes.set(title=title, xlabel=printable(label), ylabel=printable(analysis.labels.targets[0]))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3, frameon=False)
