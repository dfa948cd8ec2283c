"""Progress bars for notebooks and terminals. Logs get none."""

import sys
import threading
import warnings
from typing import Any

import dask
from dask.callbacks import Callback

DELAY_S = 1.0


def progress_bar(description: str, total: int, unit: str, **options: Any) -> Any:
    """A tqdm bar on stderr, which appears once the work has taken a second."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # without ipywidgets, tqdm warns and draws text, which will do
        from tqdm.auto import tqdm

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    shown = watched and dask.config.get("kelpiex.progress", True)
    return tqdm(
        desc=description, total=total, unit=unit, delay=DELAY_S, leave=False, disable=not shown, **options
    )


class _ReadProgress(Callback):
    """Follows the tasks that read raw files, on Dask's local schedulers, and no others."""

    def __init__(self, prefixes: tuple[str, ...]) -> None:
        super().__init__()
        self._prefixes = prefixes
        self._bars: dict[int, Any] = {}

    def _reads(self, key: Any) -> bool:
        return isinstance(key, tuple) and str(key[0]).startswith(self._prefixes)

    def _start_state(self, dsk: Any, state: Any) -> None:
        # A batch computes many runs in threads, under one bar of its own.
        if threading.current_thread() is threading.main_thread() and (total := sum(map(self._reads, dsk))):
            self._bars[id(state)] = progress_bar("Reading", total, "task")

    def _posttask(self, key: Any, result: Any, dsk: Any, state: Any, worker: Any) -> None:
        if id(state) in self._bars and self._reads(key):
            self._bars[id(state)].update()

    def _finish(self, dsk: Any, state: Any, errored: bool) -> None:
        if id(state) in self._bars:
            self._bars.pop(id(state)).close()


READ_PROGRESS = _ReadProgress(("fold-", "time_series-", "photon_counts-"))
