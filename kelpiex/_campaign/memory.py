"""Keeps the results of runs that proceed side by side within the command's memory."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

MEMORY_BUDGET = 600_000_000


class MemoryBudget:
    """Holds a run back until its result fits beside the others. One that never would, runs alone."""

    def __init__(self, n_bytes: int = MEMORY_BUDGET) -> None:
        self._total = self._free = n_bytes
        self._closed = False
        self._changed = threading.Condition()

    @contextmanager
    def room_for(self, n_bytes: int) -> Iterator[None]:
        n_bytes = min(n_bytes, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._free >= n_bytes)
            if self._closed:
                raise CancelledError
            self._free -= n_bytes
        try:
            yield
        finally:
            with self._changed:
                self._free += n_bytes
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
