"""Counters for kernels that add one to a million cells in no order."""

import mmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class ByteCounters(NamedTuple):
    """A count is `low + carried`. A kernel adds 256 to `carried` when a byte of `low` wraps to 0.

    Bytes are what fits the cache.
    """

    low: NDArray[np.uint8]
    carried: NDArray[np.uint32]

    @classmethod
    def zeros(cls, n_cells: int) -> "ByteCounters":
        # Most pages are never used. `np.zeros` would clear them all whenever it is given recycled memory.
        pages = mmap.mmap(-1, 5 * n_cells, access=mmap.ACCESS_COPY)
        return cls(
            np.frombuffer(pages, np.uint8, offset=4 * n_cells), np.frombuffer(pages, np.uint32, n_cells)
        )

    def counts(self, n_cells: int) -> NDArray[np.unsignedinteger]:
        """Of the first cells, in the narrowest type that holds them."""
        low, carried = self.low[:n_cells], self.carried[:n_cells]
        narrowest = np.min_scalar_type(int(carried.max(initial=0)) + 255)
        return np.asarray(np.add(low, carried, dtype=narrowest, casting="unsafe"))
