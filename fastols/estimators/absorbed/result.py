"""`AbsorbedFit`: the result of least squares with absorbed effects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import pyarrow as pa

from fastols.data.output import tables
from fastols.data.output.report import Report
from fastols.data.sources.locations import Location
from fastols.data.sources.schema import conform
from fastols.errors import ArgumentError, ColumnError, suggestion
from fastols.estimators.absorbed.summary import summarise
from fastols.fitting.absorbing.counts import Absorbed
from fastols.fitting.absorbing.effects import Effects
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.inference import absorbed as rowwise
from fastols.results.base import Names, Path, Predictions
from fastols.results.delivery import deliver_rows
from fastols.results.fit import Fit
from fastols.results.model_file import container
from fastols.results.model_file.container import Contents
from fastols.results.model_file.effects import effects_contents, restore_effects
from fastols.results.model_file.linear import linear_contents, restore_linear
from fastols.results.page import Section, brief_sections
from fastols.results.regression import Coefficients
from fastols.spec.checks import column_names
from fastols.spec.roles import numbered
from fastols_kernels.layout import Floats

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AS_DUMMIES = "or fit the effects as dummies, with C()."


class AbsorbedFit(Fit, kind="absorbed"):
    """Models with absorbed effects, sorted by key and then by target.

    Estimates, errors and tests are those of the regression on the effects' dummies. `anova`, `vif`
    and `correlations` describe what the effects leave of the terms.

    Examples
    --------
    >>> import fastols
    >>> data = {"firm": list("aaabbb"), "x": [1, 2, 3, 1, 2, 3], "y": [1, 3, 5, 11, 14, 14]}
    >>> fit = fastols.ols(data, "y ~ x | firm")
    >>> fit.terms, fit.params.round(2).tolist()
    (['x'], [1.75])
    """

    def __init__(self, analysis: Analysis, absorbed: Absorbed, effects: Effects) -> None:
        super().__init__(analysis)
        self._absorbed, self._effects = absorbed, effects

    def _select(self, key: Any) -> Self:
        rows, labels = self._labels.select(key)
        n_targets = len(self._labels.targets)
        group = rows.start // n_targets if isinstance(rows, slice) else np.unique(rows // n_targets)
        effects = self._effects.select(
            group if self._job.spec.grouping.names else None, labels.targets
        )
        return type(self)(self._analysis.select(key), self._absorbed.select(rows), effects)

    def _more_statistics(self) -> dict[str, pa.Array]:
        absorbed, models = self._absorbed, self._models
        counts = {
            "n_dropped": models.n_dropped - absorbed.n_singletons,
            "n_singletons": absorbed.n_singletons,
            "df_absorbed": absorbed.df,
        }
        measures = {
            "tss": absorbed.tss(models),
            "r2": absorbed.r2(models),
            "adj_r2": absorbed.adj_r2(models),
            "r2_within": models.r2,
        }
        return {name: tables.floats(values) for name, values in measures.items()} | {
            name: tables.integers(values) for name, values in counts.items()
        }

    def _predictions(
        self, job: Job, interval: str | None, level: float, keep: Sequence[str]
    ) -> Predictions:
        if interval:
            raise ArgumentError(
                "An interval needs the errors of the effects, which absorbing does not give. "
                f"Leave out interval=, {_AS_DUMMIES}"
            )
        names, learnt = job.spec.parsed.absorbed_columns(), job.design.learnt
        if missing := [name for name in names if name not in job.source.names]:
            raise ColumnError(
                f"A prediction needs each row's absorbed levels, so pass a table that has the "
                f"column {missing[0]!r}. {suggestion(missing[0], job.source.names)}"
            )
        source, _ = conform(job.source, learnt.kinds, names, learnt.text)
        job = replace(job, source=source).with_spec(roles=numbered("absorb", names))
        slack = self._absorbed.slack
        make = partial(rowwise.predictions, effects=self._effects, slack=slack, keep=keep)
        return self._analysis._replace(job=job), make

    def _more_contents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Give further arrays for the model file, and more of its description."""
        return {}, {}

    def _contents(self) -> Contents:
        columns, described = effects_contents(self._effects, len(self._labels.targets))
        arrays, more = self._more_contents()
        arrays |= {"absorbed": np.column_stack(self._absorbed)}
        table, description = linear_contents(self._analysis, arrays, effects=described, **more)
        for name, column in columns.items():
            table = table.append_column(name, column)
        return Contents(table, description)

    @classmethod
    def _restore(cls, table: pa.Table, description: dict[str, Any], home: Location) -> Self:
        analysis, n_counts = restore_linear(table, description, home), len(Absorbed._fields) - 1
        values = container.numbers(table["absorbed"], n_counts + len(analysis.terms))
        absorbed = Absorbed._make([*values.T[:n_counts], values[:, n_counts:]])
        return cls(analysis, absorbed, restore_effects(table, description["effects"], analysis))

    @property
    def rsquared(self) -> Floats | float:
        """R² of the terms and the effects together. `statistics()` has ``r2_within`` too."""
        return self._shaped(self._absorbed.r2(self._models))

    def fixed_effects(self) -> pa.Table:
        """Give a row for each model and level: its ``effect``, ``level`` and ``estimate``.

        The first effect holds the constant. In each connected part, the first level of every
        other effect has 0.

        Examples
        --------
        >>> import fastols
        >>> data = {"firm": list("aabb"), "x": [0, 1, 0, 1], "y": [1, 3, 11, 13]}
        >>> table = fastols.ols(data, "y ~ x | firm").fixed_effects()
        >>> table["level"].to_pylist(), table["estimate"].to_numpy().round(6).tolist()
        (['a', 'b'], [1.0, 11.0])
        """
        return rowwise.effects_table(self._analysis, self._effects)

    def diagnostics(
        self, columns: Names = None, *, output: Path | None = None, filesystem: Any = None
    ) -> pa.Table:
        """Give each input row's ``fitted`` and ``residual``, as `Fit.diagnostics` does.

        A singleton's are null, like those of any other row that was dropped.
        """
        names = None if columns is None else column_names("columns", columns)
        make = partial(rowwise.diagnostics, effects=self._effects, names=names)
        return deliver_rows(self._analysis, make, output, self._job.source.files, filesystem)

    def summary(self, checks: bool = True) -> Report:
        """Describe one model in full, or a batch by the spread of its results.

        No assumptions are checked, so `checks` changes nothing.
        """
        return summarise(self._analysis, self._absorbed, self._effects, self.statistics())

    def plot(self, kind: Any = "coefficient", terms: Names = None, *, ax: Any = None) -> "Figure":
        """Draw estimates with their intervals. This needs the `plot` extra."""
        return Coefficients.plot(self, kind, terms, ax=ax)

    def _sections(self) -> Iterator[Section]:
        return brief_sections(self)  # the checks need leverages

    def checks(self, order_by: str | None = None, lags: int = 1) -> pa.Table:
        """Refuse: the checks need leverages."""
        raise ArgumentError(
            "checks() needs each row's leverage and the dummies, which absorbed effects do not "
            f"give. Look at the residuals from diagnostics(), {_AS_DUMMIES}"
        )

    def pool(self, terms: Names = None) -> NoReturn:
        """Refuse: the groups have no intercepts."""
        raise ArgumentError(
            "pool() needs each group's own intercept, which absorbed effects replace. Use "
            f"average(), {_AS_DUMMIES}"
        )

    def _to_extend(self) -> NoReturn:
        raise ArgumentError(
            "New rows change the absorbed effects, and so what is left of the old rows. So this "
            f"fit cannot be updated or merged. Fit all the rows again, {_AS_DUMMIES}"
        )
