"""Where the tasks of a campaign run. This file has the default: threads of this process."""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol

import dask
from dask.system import CPU_COUNT
from dask.typing import Key


class Engine(Protocol):
    """While its context is open, every Dask computation goes to it."""

    @property
    def side_by_side(self) -> int:
        """How many runs keep it busy."""

    def done_among(self, keys: Collection[Key]) -> set[Key]:
        """Those of these tasks that are finished, in the computations that are under way."""

    def check(self) -> None:
        """Raises KelpieError once it can do no more work."""


class _Threads(ThreadPoolExecutor):
    """One pool for all runs. Dask would give each its own, with a core's worth of memory a thread."""

    def __init__(self, n_threads: int) -> None:
        super().__init__(n_threads, "kelpiex-task")
        self.side_by_side = n_threads + 1
        self._states: dict[object, Any] = {}

    def get(self, graph: Any, keys: Any, **options: Any) -> Any:
        ticket = object()
        follow = (None, lambda dsk, state: self._states.update({ticket: state}), None, None, None)
        try:
            return dask.threaded.get(graph, keys, **options | {"pool": self, "callbacks": [follow]})
        finally:
            self._states.pop(ticket, None)

    def done_among(self, keys: Collection[Key]) -> set[Key]:
        return {key for state in list(self._states.values()) for key in state["finished"].intersection(keys)}

    def check(self) -> None:
        """Threads do not get lost."""


@contextmanager
def threads() -> Iterator[Engine]:
    pool = _Threads(dask.config.get("num_workers", None) or CPU_COUNT)
    with dask.config.set(scheduler=pool.get):
        try:
            yield pool
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
