"""What every robust covariance defines.

The covariance of the estimates is c s² A M A'. Here s² A A' is the classical covariance, c is a
small-sample correction, and the *meat* M sums outer products of *scores*. A row's score is its
residual over s, times its predictors in the model's orthonormal coordinates.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from fastols.data.grouping.chunks import Chunk
from fastols.engine import workers
from fastols.fitting.analysis import Analysis
from fastols.fitting.job import Job
from fastols.fitting.models import Models, Robust
from fastols.fitting.passes import Pass
from fastols.inference.covariance.meats import Meats, Terms
from fastols_kernels.layout import Flags, Floats

SumMeats: TypeAlias = Callable[["Covariance"], Meats]  # makes a covariance's pass over the rows

_TASK_CELLS = 2**19


class Partial(NamedTuple):
    """Sums that rows elsewhere may add to, such as those of a cluster's scores."""

    keys: list[pa.Array]  # distinct and in order
    sums: Floats  # a row for each key


class Covariance:
    """A kind of robust covariance, with the arguments of one call.

    `estimate` asks for one pass or several. A pass calls `accumulate` on all the rows, or on each
    shard of them. Whatever that leaves partial goes through `merge`, and then `finish`.
    """

    by_kind: ClassVar[dict[str, type["Covariance"]]] = {}

    kinds: ClassVar[tuple[str, ...]] = ()  # the values of `cov=` that choose it
    arguments: ClassVar[tuple[str, ...]] = ()  # that it needs, and that go to its constructor
    optional_arguments: ClassVar[tuple[str, ...]] = ()
    name_prefixes: ClassVar[tuple[str, ...]] = ()  # by which a saved `name` is recognised
    needs_order: ClassVar[bool] = False  # each group's rows must come in order, so in one shard
    # What a summary advises if the errors are serially correlated.
    serial_advice: ClassVar[str] = "The standard errors do not allow for this. Use cov='HAC'."

    def __init_subclass__(cls) -> None:
        Covariance.by_kind.update(dict.fromkeys(vars(cls).get("kinds", ()), cls))

    def __init__(self, kind: str) -> None:
        self.kind = kind

    @property
    def purpose(self) -> str:
        """What messages call its pass over the rows."""
        return f"cov={self.kind!r}"

    @property
    def roles(self) -> dict[str, Any]:
        """The columns that it needs, by role. A row with a null in one is dropped."""
        return {}

    def estimate(self, job: Job, models: Models, sum_meats: SumMeats) -> Robust:
        """Give the models' errors."""
        return self.errors_from(sum_meats(self), job, models)

    def errors_from(self, meats: Meats, job: Job, models: Models) -> Robust:
        """Finish and correct some complete meats."""
        meats.finish()
        values, errors, scale = meats.values, meats.unit_errors, models.rse
        with np.errstate(all="ignore"):
            if (correction := self.correction(models, meats.counts)) is not None:
                scale = scale * np.sqrt(correction)

        @np.errstate(all="ignore")
        def correct(span: slice) -> None:
            if correction is not None:
                values[span] *= correction[span, None]
            errors[span] *= scale[span, None]
            errors[span][np.isnan(models.solution.estimates[span])] = np.nan

        spans = workers.spans(len(values), _TASK_CELLS // max(values.shape[1], 1))
        workers.run(correct, spans, models.threads)
        df = self.degrees_of_freedom(models, meats.counts)
        return Robust(values, errors, df, self.name(job, models, meats.counts), meats.counts)

    def open_pass(self, analysis: Analysis, at_hand: Chunk | None) -> Pass:
        """Begin a pass. A chunk at hand holds all the rows."""
        job, models, labels = analysis
        order_by = job.spec.roles.get("order_by") if self.needs_order else None
        return Pass(job, models, labels.keys, self.purpose, at_hand, order_by)

    def accumulate(self, second: Pass, meats: Meats) -> Partial | None:
        """Go over the rows. Add to `meats` what is complete, and give the rest."""
        raise NotImplementedError

    def merge(self, pieces: Sequence[Partial]) -> Partial:
        """Add up the partial sums of different rows."""
        raise NotImplementedError

    def finish(self, partial: Partial, size: int) -> Terms:
        """Turn the complete sums of some keys into terms of meats that have `size` rows."""
        raise NotImplementedError

    def correction(self, models: Models, counts: Floats) -> Floats | None:
        """Give the small-sample factor, if there is one. `counts` are those in `Meats`."""
        return None

    def degrees_of_freedom(self, models: Models, counts: Floats) -> Floats:
        """Give the degrees of freedom of t, and of the denominator of F."""
        return models.df_resid

    def name(self, job: Job, models: Models, counts: Floats) -> str:
        """Name the errors, for summaries and model files."""
        return self.kind

    @classmethod
    def details(cls, models: Models) -> str:
        """Give what a summary says after the name."""
        return ""

    @classmethod
    def reasons_for_nulls(cls, models: Models) -> dict[str, Flags]:
        """Give each reason for null errors that is peculiar to it, and the models that it fits."""
        return {}
