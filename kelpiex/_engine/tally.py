"""Exact counts that stay sparse while that is smaller, and merge by addition."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._sources.kernels import add_events

_EVENT_BYTES = 4
_COUNTERS = (np.uint8, np.uint16, np.uint32, np.int64)


class Tally:
    """Counts in the cells of an array, which are addressed by their flat index.

    A dim run puts a few thousand differences into a histogram of fifty million cells. Holding
    them as a list spares every task from clearing, sending and adding that histogram. Once the
    list is the larger, the counters are as narrow as the largest count allows.
    """

    def __init__(self, sizes: Mapping[str, int], counter: type[np.integer] = np.uint8) -> None:
        self.sizes = dict(sizes)
        self._cells = math.prod(self.sizes.values())
        self._events: list[NDArray[np.integer]] = []
        self._spans: list[tuple[int, NDArray[np.integer]]] = []
        self._held = 0
        self._counter = counter
        self._dense: NDArray[np.integer] | None = None
        self._extent = 0  # the cells from here on are zero, and have cost no memory

    @classmethod
    def of(cls, counts: NDArray[np.integer], *dims: str) -> "Tally":
        return cls(dict(zip(dims, counts.shape, strict=True))).add(counts)

    def add(self, counts: NDArray[np.integer], first: int = 0) -> "Tally":
        """Adds to consecutive cells. The array must not change afterwards."""
        self._spans.append((first, counts.ravel()))
        return self._hold(counts.nbytes)

    def count(self, cells: NDArray[np.integer]) -> "Tally":
        """Adds one for each index. The array must not change afterwards."""
        self._events.append(cells)
        return self._hold(_EVENT_BYTES * len(cells))

    def _hold(self, size: int) -> "Tally":
        self._held += size
        if self._held > self._cells:
            self._flush()
        return self

    def _flush(self) -> NDArray[np.integer]:
        if self._dense is None:
            self._dense = np.zeros(self._cells, self._counter)
        dense = self._dense
        for first, counts in self._spans:
            span = slice(first, first + len(counts))
            if dense.dtype != np.int64:
                largest = int(dense[span].max(initial=0)) + int(counts.max(initial=0))
                dense = self._widened(dense, int(counts.min(initial=0)), largest)
            np.add(dense[span], counts, out=dense[span], casting="unsafe")
            self._extent = max(self._extent, span.stop)
        for cells in self._events:
            self._extent = self._cells
            while len(cells := cells[add_events(cells, dense, full := np.iinfo(dense.dtype).max) :]):
                dense = self._widened(dense, 0, full + 1)
        self._spans, self._events, self._dense = [], [], dense
        return dense

    def _widened(self, dense: NDArray[np.integer], least: int, largest: int) -> NDArray[np.integer]:
        fits = next(t for t in _COUNTERS if np.iinfo(t).min <= least and largest <= np.iinfo(t).max)
        if np.can_cast(fits, dense.dtype):
            return dense
        wider: NDArray[np.integer] = np.zeros(self._cells, fits)
        wider[: self._extent] = dense[: self._extent]
        return wider

    def packed(self) -> "Tally":
        """Ends the counting, and leaves few and small arrays to be kept or sent."""
        if self._dense is not None:
            dense = self._flush()
            self._spans, self._dense = [(0, dense[: self._extent])], None
        index = np.uint32 if self._cells <= 2**32 else np.int64
        if any(cells.dtype != index for cells in self._events):
            self._events = [np.concatenate(self._events, dtype=index, casting="unsafe")]
        return self

    @classmethod
    def _sum(cls, parts: list["Tally"], counter: type[np.integer] = np.uint8) -> "Tally":
        # Parts are left as they are, since Dask may hand them to a task again.
        total = cls(parts[0].sizes, counter)
        for part in parts:
            for first, counts in part._spans:
                total.add(counts, first)
            for cells in part._events:
                total.count(cells)
        return total

    def __sizeof__(self) -> int:
        return sum(counts.nbytes for _, counts in self._spans) + sum(cells.nbytes for cells in self._events)


Totals = dict[str, Tally]


def packed(totals: Totals) -> Totals:
    return {name: tally.packed() for name, tally in totals.items()}


def merge(*parts: Totals) -> Totals:
    return {name: Tally._sum([part[name] for part in parts]).packed() for name in parts[0]}


def as_dataset(parts: Iterable[Totals]) -> xr.Dataset:
    """The last merge, into dense int64 arrays."""
    parts = list(parts)
    variables: dict[str, Any] = {}
    for name, first in parts[0].items():
        dense = Tally._sum([part[name] for part in parts], np.int64)._flush()
        variables[name] = (tuple(first.sizes), dense.reshape(tuple(first.sizes.values())))
    return xr.Dataset(variables)
