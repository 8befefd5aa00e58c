"""Hides from each selected model of a batch the terms that only other models chose.

The batch shares one design, so a new row has a value for every term. A null, an infinity or an
unseen level must spoil the row's prediction only if its model uses that term.
"""

import numpy as np

from fastols.data.grouping.chunks import Chunk
from fastols.engine.buffers import numpy_fields, sizes_of
from fastols.engine.projecting import Fitted
from fastols.fitting.gathering import copy_columns
from fastols.fitting.job import Job
from fastols.fitting.models import Models
from fastols.fitting.passes import Visit
from fastols.spec.formula.evaluate import Evaluator
from fastols_kernels.layout import ADJACENT, POSITION, SHIFT, Columns, Flags


def unchosen_columns(models: Models) -> Flags | None:
    """Mark the predictors that each model was selected without. Give None if there are none."""
    if not models.is_selected:
        return None
    is_unchosen = np.isnan(models.states[:, SHIFT + 1 : SHIFT + len(models.settings.precision) - 1])
    return is_unchosen if is_unchosen.any() else None


class UnchosenTerms:
    """Blanks the unchosen terms in one chunk of rows to predict."""

    def __init__(self, job: Job, is_unchosen: Flags, chunk: Chunk) -> None:
        design, self._is_unchosen = job.design, is_unchosen
        evaluator = Evaluator(chunk.rows, design.learnt)
        # For each factor: the predictors made from it, and the rows whose level is not known.
        self._factors: list[tuple[list[int], Flags]] = []
        for node, name, _ in design.factors:
            is_unknown = (
                design.learnt.levels[node].codes(name, evaluator.categories(node), False) < 0
            )
            if is_unknown.any():
                effects = [effect for effect in design.effects if node in effect.atoms]
                columns = [at - design.intercept for effect in effects for at in effect.places]
                self._factors.append((columns, is_unknown[chunk.order()]))

    def hidden(self, visit: Visit, fitted: Fitted) -> Fitted:
        """Give a task's rows with zeros for what is unusable and unchosen."""
        layout, n_rows = fitted.columns.layout.copy(), fitted.columns.n_rows
        is_unchosen, sizes = self._is_unchosen[visit.models], sizes_of(visit.part.bounds)
        columns = np.flatnonzero(is_unchosen.any(axis=0))
        values = np.empty((len(columns), n_rows))
        totals = copy_columns(Columns(layout[1 + columns], n_rows), np.zeros(len(columns)), values)
        if np.isfinite(totals).all() and not self._factors:
            return fitted
        for place in np.flatnonzero(~np.isfinite(totals)):
            values[place, np.repeat(is_unchosen[:, columns[place]], sizes)] = 0
            layout[1 + columns[place]] = numpy_fields(values[place])
        # In rows to predict, the target is zero, or null where a level is not known.
        target = np.zeros(n_rows)
        for factor_columns, is_unknown in self._factors:
            is_used = np.repeat(~is_unchosen[:, factor_columns].all(axis=1), sizes)
            target[is_used & is_unknown[visit.part.span]] = np.nan
        layout[fitted.n_columns - 1 + visit.target] = numpy_fields(target)
        layout[:, [ADJACENT, POSITION]] = 0
        return fitted._replace(
            columns=Columns(layout, n_rows), owners=(fitted.owners, values, target)
        )
