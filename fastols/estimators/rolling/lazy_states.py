"""Windows' states, which outweigh their results, so are computed only if something needs them."""

from typing import Any

import numpy as np

from fastols.engine.buffers import check_fits
from fastols.engine.sliding import Slider
from fastols.estimators.rolling.kept_rows import KeptRows
from fastols_kernels.layout import N_COUNTS, Floats, Ints, state_size

# A few requests for a few models each are computed apart. After that, all states are, and are kept.
_FEW_MODELS, _FEW_REQUESTS = 2**12, 16


class LazyStates:
    """Stands for a table of states. Its counts are at hand."""

    def __init__(self, slider: Slider, places: Ints | None, counts: Floats, kept: KeptRows) -> None:
        self._slider, self._places, self._counts, self._kept = slider, places, counts, kept
        self._entries = np.arange(state_size(slider.n_columns))
        self._whole: Floats | None = None
        self._n_requests = 0

    def _some(self, models: Ints) -> Floats:
        self._kept.check()
        rows, targets = np.divmod(models, self._slider.n_targets)
        places, inverse = np.unique(
            rows if self._places is None else self._places[rows], return_inverse=True
        )
        return self._slider.states_at(places)[inverse, targets]

    def _all(self) -> Floats:
        # There is no lock for a forked child to wait on. Threads that race get the same bits.
        if self._whole is None:
            size = 8 * len(self._entries) * len(self)
            check_fits(size, f"The states of {len(self):,} windows", "Use every=.")
            self._kept.check()
            self._whole = self._slider.states()
        return self._whole

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            is_count = np.max(self._entries[index[1]]) < N_COUNTS
            return self._counts[index] if is_count else self[index[0]][:, index[1]]
        models: Any = range(len(self))[index] if isinstance(index, slice) else index
        if self._whole is None and len(models) <= _FEW_MODELS:
            self._n_requests += 1
            if self._n_requests <= _FEW_REQUESTS:
                return self._some(np.asarray(models, np.int64))
        return self._all()[index]

    def __len__(self) -> int:
        return len(self._counts)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)
