"""A progress bar on standard error."""

import threading
import time
from typing import Any

from fastols_kernels.compiler.watching import is_watched

_QUIET_SECONDS = 1.0


class Progress:
    """Counts rows from any thread. Unless it was asked for, it appears only if the work is long."""

    def __init__(
        self, label: str, total: int | None, wanted: bool | None, unit: str = "rows"
    ) -> None:
        self._label, self._total, self._wanted = label, total, wanted
        self._unit = unit
        self._due = time.monotonic() + (0 if wanted else _QUIET_SECONDS)
        self._lock = threading.Lock()
        self._done = 0.0
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._wanted = False
            if self._bar is not None:
                self._bar.stop()

    def _start(self) -> None:
        from rich import console, progress

        self._bar = progress.Progress(
            progress.TextColumn(self._label),
            progress.BarColumn(),
            progress.TextColumn("{task.completed:,.0f} " + self._unit),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=self._wanted is None,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=self._total)
        self._bar.start()

    def advance(self, n_rows: float) -> None:
        """Count some rows as done."""
        with self._lock:
            self._done += n_rows
            if self._wanted is False or time.monotonic() < self._due:
                return
            if self._bar is None and (self._wanted or is_watched()):
                self._start()
            if self._bar is not None:
                self._bar.update(self._task, completed=self._done)
