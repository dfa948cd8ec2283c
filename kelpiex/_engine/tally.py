"""Defines what a sum over frames is, and the exact counters in which it keeps its totals."""

import math
import mmap
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._compat.xarray_internals import unindexed
from kelpiex._tiles.tile import Grid, Tile

_EVENT_BYTES = 4
_FEW_ARRAYS, _SMALL_ARRAY = 16, 2**14
_LISTED_CELLS = 2**48
# A listed Tally whose first dimension is RANK keeps only its lowest cells. With ranks drawn at random, that
# is a sample of bounded size, and the same one however its parts were merged.
RANK, MOST_SAMPLED = "rank", 2**20
_COUNTERS = (np.uint8, np.uint16, np.uint32, np.int64)


@kernel
def add_events(cells: Array, counts: Array, full: int) -> int:
    """Adds one to each cell, until it meets one that is full. Returns how many it added."""
    for n, cell in enumerate(cells):
        if counts[cell] == full:
            return n
        counts[cell] += 1
    return len(cells)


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
        """Adds one for each index. They are copied, so the array can be filled again."""
        return self._count(cells.astype(np.uint32 if self._cells <= 2**32 else np.int64))

    def _count(self, cells: NDArray[np.integer]) -> "Tally":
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
            if counts.dtype.kind in "fc":  # a user's weights
                dense = dense.astype(np.result_type(dense, counts, np.float64), copy=False)
            elif dense.itemsize < 8:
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
            if self._extent < self._cells:
                dense = dense[: self._extent].copy()  # a view would keep the rest in memory
            self._spans, self._dense = [(0, dense)], None
        if next(iter(self.sizes), None) == RANK and sum(map(len, self._events)) > MOST_SAMPLED:
            self._events = [np.partition(np.concatenate(self._events), MOST_SAMPLED)[:MOST_SAMPLED].copy()]
        small = [cells for cells in self._events if len(cells) < _SMALL_ARRAY]
        if len(small) > _FEW_ARRAYS:
            self._events = [
                np.concatenate(small),
                *(each for each in self._events if len(each) >= _SMALL_ARRAY),
            ]
        return self

    def flat(self) -> tuple[bool, NDArray[Any]]:
        """Returns the tally as one array: True and the counts of the first cells, or False and a cell for
        each count.
        """
        if self._dense is None and not self._spans:
            return False, np.concatenate(self._events) if self._events else np.empty(0, np.uint32)
        total = self._sum([self])
        return True, total._flush()[: total._extent]

    @classmethod
    def of_flat(cls, sizes: Mapping[str, int], is_dense: bool, values: NDArray[Any]) -> "Tally":
        tally = cls(sizes)
        if (len(values) > tally._cells) if is_dense else ((values < 0) | (values >= tally._cells)).any():
            raise ValueError("the cells lie outside the array")
        return (tally.add(values) if is_dense else tally.count(values)).packed()

    @classmethod
    def _sum(cls, parts: list["Tally"], counter: type[np.integer] = np.uint8) -> "Tally":
        # Parts are left as they are, since Dask may hand them to a task again.
        # A sum by file has more cells once its run has gained files; the earlier ones keep their place.
        total = cls(max(parts, key=lambda part: part._cells).sizes, counter)
        for part in parts:
            for first, counts in part._spans:
                total.add(counts, first)
            for cells in part._events:
                total._count(cells)
        return total

    def _widest(self) -> NDArray[Any]:
        """Returns all the cells in a new array of int64, or of floats for a user's weights."""
        if not self._events and len(self._spans) == 1:
            counts = self._spans[0][1]
            if len(counts) == self._cells and counts.dtype.kind in "iu":
                return counts.astype(np.int64)
        return self._sum([self], np.int64)._flush()

    def __sizeof__(self) -> int:
        return sum(counts.nbytes for _, counts in self._spans) + sum(cells.nbytes for cells in self._events)


Totals = dict[str, Tally]


def packed(totals: Totals) -> Totals:
    return {name: tally.packed() for name, tally in totals.items()}


def merge(*parts: Totals) -> Totals:
    return {name: Tally._sum([part[name] for part in parts]).packed() for name in parts[0]}


def as_dataset(totals: Totals) -> xr.Dataset:
    """Converts totals to new, dense int64 arrays.

    A Tally too large for one gives a sorted row of indices for each count.
    """
    variables: dict[str, Any] = {}
    for name, tally in totals.items():
        if tally._cells > _LISTED_CELLS:
            indices = np.unravel_index(np.sort(tally.flat()[1]), tuple(tally.sizes.values()))
            variables[name] = xr.Variable((f"{name}_count", f"{name}_dim"), np.transpose(indices))
            continue
        dense = tally._widest().reshape(tuple(tally.sizes.values()))
        variables[name] = xr.Variable(tuple(tally.sizes), dense, fastpath=True)
    return unindexed(variables, {})


class Sum(Protocol):
    """A frozen dataclass of what is to be counted. Equal sums are made once, so it holds nothing of the run.

    Its totals must be the same however the frames are cut into tiles and tasks. One that depends on the
    order of the files, and has no dimension `file`, says so with `in_file_order = True`.
    """

    @property
    def lookahead(self) -> int:
        """The largest lag that it needs. A tile may hold more frames than that, for another sum."""

    def start(self, grid: Grid, n_files: int) -> Any:
        """Returns the counters of one task, which has far fewer than 2**32 frames."""

    def add(self, state: Any, tile: Tile) -> None: ...

    def totals(self, state: Any) -> Totals: ...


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
        """Returns the counts of the first cells, in the narrowest type that holds them."""
        low, carried = self.low[:n_cells], self.carried[:n_cells]
        narrowest = np.min_scalar_type(int(carried.max(initial=0)) + 255)
        return np.asarray(np.add(low, carried, dtype=narrowest, casting="unsafe"))
