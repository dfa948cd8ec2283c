"""Keeps the results of runs that proceed side by side within the command's memory."""

import threading
from collections.abc import Callable, Iterator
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
    def share(self) -> Iterator[Callable[[int], None]]:
        """The share of one run. Its function waits until there is room for so many bytes in all."""
        held = 0

        def resize(n_bytes: int) -> None:
            nonlocal held
            n_bytes = min(n_bytes, self._total)
            with self._changed:
                # Two runs that kept their shares while they waited for more could wait for ever.
                self._free, held = self._free + held, 0
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._closed or self._free >= n_bytes)
                if self._closed and n_bytes:
                    raise CancelledError
                self._free, held = self._free - n_bytes, n_bytes

        try:
            yield resize
        finally:
            resize(0)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
