"""Windows' models. Their states outweigh their results, so are computed only if they are needed."""

from typing import Any

import numpy as np

from fastols.engine.buffers import check_fits
from fastols.engine.caching import cached
from fastols.engine.sliding import GapSlider, Slider
from fastols.estimators.rolling.kept_rows import KeptRows
from fastols.fitting.models import Models
from fastols_kernels.layout import Floats, Ints, state_size

# A few requests for a few models each are computed apart. After that, all states are, and are kept.
_FEW_MODELS, _FEW_REQUESTS = 2**12, 16


class WindowModels(Models):
    """Solved models that have only their counts at hand, and can compute their states."""

    def __init__(
        self, solved: Models, slider: Slider | GapSlider, places: Ints | None, kept: KeptRows
    ) -> None:
        """Take over from `solved`, whose states end after their counts."""
        vars(self).update(vars(solved))
        self._counts = vars(self).pop("states")
        self._slider, self._places, self._kept = slider, places, kept
        self._n_requests = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Become plain models, which need no rows."""
        return object.__new__, (Models,), self.__getstate__()

    @property
    def counts(self) -> Floats:
        """The counts that begin each state."""
        return self._counts

    @cached
    def states(self) -> Floats:
        """Every window's state."""
        size = 8 * state_size(self._slider.n_columns) * len(self.counts)
        check_fits(size, f"The states of {len(self.counts):,} windows", "Use every=.")
        self._kept.check()
        return self._slider.states()

    def states_of(self, rows: slice | Ints) -> Floats:
        """Give some models' states."""
        models: Any = range(len(self.counts))[rows] if isinstance(rows, slice) else rows
        if "states" in vars(self) or len(models) > _FEW_MODELS or self._n_requests >= _FEW_REQUESTS:
            return self.states[rows]
        self._n_requests += 1
        self._kept.check()
        windows, targets = np.divmod(np.asarray(models, np.int64), self._slider.n_targets)
        places, inverse = np.unique(
            windows if self._places is None else self._places[windows], return_inverse=True
        )
        return self._slider.states_at(places)[inverse, targets]
