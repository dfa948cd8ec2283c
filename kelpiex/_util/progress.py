"""Shows progress bars in notebooks and terminals, but not in logs."""

import sys
import threading
import warnings
from typing import Any

import dask
from dask.callbacks import Callback

DELAY_S = 1.0


def progress_bar(description: str, total: int, unit: str, **options: Any) -> Any:
    """Returns a tqdm bar on stderr, which appears once the work has taken a second."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # without ipywidgets, tqdm warns and draws text, which will do
        from tqdm.auto import tqdm

    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    watched = sys.stderr.isatty() or hasattr(shell, "kernel")
    shown = watched and dask.config.get("kelpiex.progress", True)
    return tqdm(
        desc=description, total=total, unit=unit, delay=DELAY_S, leave=False, disable=not shown, **options
    )


class _ReadProgress(Callback):
    """Follows the computations that read raw files, on Dask's local schedulers, and no others."""

    def __init__(self) -> None:
        super().__init__(start_state=self._open_bar, posttask=self._advance_bar, finish=self._close_bar)
        self._bars: dict[int, Any] = {}

    def _open_bar(self, dsk: Any, state: Any) -> None:
        # A batch computes many runs in threads, under one bar of its own.
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and any(hasattr(type(each), "reads_frames") for each in state["cache"].values()):
            self._bars[id(state)] = progress_bar(
                "Reading", len(state["ready"]) + len(state["waiting"]), "task"
            )

    def _advance_bar(self, key: Any, result: Any, dsk: Any, state: Any, worker: Any) -> None:
        if id(state) in self._bars:
            self._bars[id(state)].update()

    def _close_bar(self, dsk: Any, state: Any, errored: bool) -> None:
        if id(state) in self._bars:
            self._bars.pop(id(state)).close()


READ_PROGRESS = _ReadProgress()
