"""Exact counts that stay sparse while that is smaller, and merge by addition."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._fold.kernels import add_events

# An event weighs more than its bytes: lists of them pile up across tasks, and each is added again.
_EVENT_WEIGHT = 32


class Tally:
    """Counts in the cells of an array, which are addressed by their flat index.

    A dim run puts a few thousand differences into a histogram of fifty million cells. Holding
    them as a list spares every task from clearing, sending and adding that histogram.
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = dict(sizes)
        self._cells = math.prod(self.sizes.values())
        self._events: list[NDArray[np.integer]] = []
        self._spans: list[tuple[int, NDArray[np.integer]]] = []
        self._held = 0
        self._dense: NDArray[np.int64] | None = None
        self._low: NDArray[np.uint8] | None = None  # the part of the events that has not carried
        self._extent = 0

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
        return self._hold(_EVENT_WEIGHT * len(cells))

    def _hold(self, weight: int) -> "Tally":
        self._held += weight
        if self._held > 8 * self._cells:
            if self._events and self._low is None:
                self._low = np.zeros(self._cells, np.uint8)
            self._flush()
        return self

    def _flush(self) -> NDArray[np.int64]:
        if self._dense is None:
            self._dense = np.zeros(self._cells, np.int64)
        for first, counts in self._spans:
            self._dense[first : first + len(counts)] += counts
            self._extent = max(self._extent, first + len(counts))
        for cells in self._events:
            self._extent = self._cells
            if self._low is None:
                np.add.at(self._dense, cells, 1)
            else:
                add_events(cells, self._low, self._dense)
        self._spans, self._events = [], []
        return self._dense

    def _settled(self) -> NDArray[np.int64]:
        dense = self._flush()
        if self._low is not None:
            dense += self._low
            self._low = None
        return dense

    def packed(self) -> "Tally":
        """Ends the counting, and leaves few and small arrays to be kept or sent."""
        if self._dense is not None:
            self._spans, self._dense = [(0, self._settled()[: self._extent])], None
        if self._events:
            narrow = np.min_scalar_type(self._cells)
            self._events = [np.concatenate(self._events, dtype=narrow, casting="unsafe")]
        return self

    @classmethod
    def _sum(cls, parts: list["Tally"]) -> "Tally":
        # Parts are left as they are, since Dask may hand them to a task again.
        total = cls(parts[0].sizes)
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
        dense = Tally._sum([part[name] for part in parts])._settled()
        variables[name] = (tuple(first.sizes), dense.reshape(tuple(first.sizes.values())))
    return xr.Dataset(variables)
