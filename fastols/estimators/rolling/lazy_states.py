"""Windows' states, which outweigh their results, so are computed only if something needs them."""

import threading
from typing import Any

import numpy as np

from fastols.engine.buffers import check_fits
from fastols.engine.sliding import Slider
from fastols.engine.solving import solve
from fastols.errors import DataError
from fastols_kernels.layout import Floats, Ints, state_size
from fastols_kernels.linear.solve import RESIDUAL_NORM, Settings, Solution

_FEW = 2**12  # models that are computed on their own, the first few times
_MOST_SINGLES = 16


class LazyStates:
    """Stands for a table of states. Its counts are at hand."""

    def __init__(
        self,
        slider: Slider,
        places: Ints | None,
        counts: Floats,
        settings: Settings,
        solution: Solution,
        threads: int,
    ) -> None:
        self._slider, self._places, self._counts = slider, places, counts
        self._settings, self._solution, self._threads = settings, solution, threads
        self._whole: Floats | None = None
        self._n_singles, self._lock = 0, threading.Lock()

    def _checked(self, states: Floats, models: Any) -> Floats:
        now = solve(states, self._settings, self._threads).summary[:, RESIDUAL_NORM]
        before = self._solution.summary[models, RESIDUAL_NORM]
        is_comparable = (now > 0) & (before > 0)
        if (np.isnan(now) != np.isnan(before)).any() or (
            is_comparable & (abs(now - before) > 1e-3 * before)
        ).any():
            raise DataError("This needs the rows again, but they have changed. Fit again.")
        return states

    def _some(self, models: Ints) -> Floats:
        rows, targets = np.divmod(models, self._slider.n_targets)
        places, inverse = np.unique(
            rows if self._places is None else self._places[rows], return_inverse=True
        )
        return self._checked(self._slider.states_at(places)[inverse, targets], models)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self._counts[index]
        with self._lock:
            if self._whole is None:
                models: Any = range(len(self))[index] if isinstance(index, slice) else index
                if len(models) <= _FEW and self._n_singles < _MOST_SINGLES:
                    self._n_singles += 1
                    return self._some(np.asarray(models, np.int64))
                size = state_size(len(self._settings.precision))
                check_fits(
                    8 * size * len(self), f"The states of {len(self):,} windows", "Use every=."
                )
                self._whole = self._checked(self._slider.states(), slice(None))
        return self._whole[index]

    def __len__(self) -> int:
        return len(self._counts)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)
