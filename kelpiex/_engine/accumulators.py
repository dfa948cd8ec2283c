"""The sums that fold can make. Each gives the integers of one xarray expression in `_analysis`."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from kelpiex._engine.tally import Tally, Totals
from kelpiex._raw.frame import MAX_CODE, PIXELS, SIDE, WIRE_INDEX, WORDS
from kelpiex._sources import kernels

# Accumulators keep wire order (side, word), which vectorises; these tables translate once.
_PLACE_OF = np.stack([np.arange(PIXELS) % 2, WIRE_INDEX.repeat(2)], axis=1)
_PIXEL_OF = np.empty((2, WORDS), np.int16)
_PIXEL_OF[*_PLACE_OF.T] = np.arange(PIXELS)
_MAP = {"row": SIDE, "col": SIDE}


class Tile:
    """The frames that are in the cache now: `n_own` to sum, then those that lags look ahead to."""

    def __init__(self, words: NDArray[np.uint32], n_own: int, file: int, room: NDArray[np.int16]) -> None:
        self.words, self.n_own, self.file = words, n_own, file
        self._room = room  # for the list of hits; the next tile reuses it
        self.own = words[:n_own]
        self._hits: Any = None  # Python 3.11's cached_property would let one thread in at a time

    @property
    def hits(self) -> tuple[NDArray[np.int64], NDArray[np.int16], NDArray[np.int16]]:
        """Where each frame's hits start, and each hit's pixel (row-major) and code."""
        if self._hits is None:
            starts = np.empty(len(self.words) + 1, np.int64)
            pixels, codes = self._room
            n = kernels.list_hits(self.words, _PIXEL_OF, starts, pixels, codes)
            self._hits = starts, pixels[:n], codes[:n]
        return self._hits


# A coroutine: it is sent each tile and then None, and answers None with its totals.
Summing = Generator[Totals | None, Tile | None, None]


class Accumulator(Protocol):
    @property
    def lookahead(self) -> int: ...

    def summing(self) -> Summing: ...


def _as_map(wire: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(wire[*_PLACE_OF.T]).reshape(SIDE, SIDE)


@dataclass(frozen=True)
class Hits:
    counts: bool
    drop_idle: bool
    n_files: int | None  # given for sums by file
    lookahead = 0

    def summing(self) -> Summing:
        by_file = {} if self.n_files is None else {"file": self.n_files}
        names = ["hits", "n_frames", *(["saturated_frames"] if self.counts else [])]
        totals = {name: Tally(by_file | _MAP) for name in names} | {"idle_frames": Tally(by_file)}
        tile = yield None
        while tile:
            file = tile.file if by_file else 0
            hits, saturated = np.zeros((2, 2, WORDS), np.int64)
            n_frames = n_idle = 0
            while tile and (not by_file or tile.file == file):
                if self.counts:
                    n_idle += kernels.add_counts(tile.own, hits, saturated)
                else:
                    n_idle += kernels.add_fired(tile.own, hits)
                n_frames += tile.n_own
                tile = yield None
            observed = np.full(PIXELS, n_frames - n_idle * self.drop_idle)
            for name, sums in zip(names, (_as_map(hits), observed, _as_map(saturated)), strict=False):
                totals[name].add(sums, file * PIXELS)
            totals["idle_frames"].add(np.array([n_idle]), file)
        yield totals


@dataclass(frozen=True)
class SquaredCounts:
    lookahead = 0

    def summing(self) -> Summing:
        squares = np.zeros((2, WORDS), np.int64)
        while tile := (yield None):
            kernels.add_squared_counts(tile.own, squares)
        yield {"squares": Tally.of(_as_map(squares), *_MAP)}


@dataclass(frozen=True)
class Codes:
    lookahead = 0

    def summing(self) -> Summing:
        # Code-major, so that the codes which a fast clock never reaches cost no memory.
        # A task has far fewer than 2**32 frames.
        low = np.zeros((MAX_CODE + 1) * PIXELS, np.uint8)
        carried = np.zeros(len(low), np.uint32)
        largest = n_frames = 0
        while tile := (yield None):
            starts, pixels, codes = tile.hits
            n = starts[tile.n_own]
            largest = max(largest, kernels.add_codes(pixels[:n], codes[:n], low, carried))
            n_frames += tile.n_own
        reached = slice((largest + 1) * PIXELS)
        yield {
            "code_counts": Tally({"code": MAX_CODE + 1} | _MAP).add(low[reached] + carried[reached]),
            "n_frames": Tally(_MAP).add(np.full(PIXELS, n_frames)),
        }


@dataclass(frozen=True, eq=False)
class Differences:
    """Time differences between two groups of pixels, in the unit of the time tables."""

    pixels_a: NDArray[np.int64]  # flat positions
    pixels_b: NDArray[np.int64]
    times_a: NDArray[np.float64]  # (pixel, code), or one row for all; NaN where a code has no time
    times_b: NDArray[np.float64]
    pair_of: NDArray[np.int32]  # (a, b): the pair's number, or -1
    n_pairs: int
    max_lag: int
    width: float
    half: int  # bins on each side of zero
    period: float  # 0 for no wrapping

    @property
    def lookahead(self) -> int:
        return self.max_lag

    @property
    def sizes(self) -> dict[str, int]:
        return {"lag": self.max_lag + 1, "pair": self.n_pairs, "delta": 2 * self.half + 1}

    def summing(self) -> Summing:
        counts = Tally(self.sizes)
        frames = np.zeros(self.max_lag + 1, np.int64)
        outside = np.zeros((self.max_lag + 1, self.n_pairs), np.int64)
        seen = np.zeros(MAX_CODE + 1, np.int64)
        groups = (
            _PLACE_OF[self.pixels_a],
            _PLACE_OF[self.pixels_b],
            self.times_a,
            self.times_b,
            self.pair_of,
        )
        bins = (self.width, self.half, self.period)
        while tile := (yield None):
            counts.count(
                kernels.list_differences(tile.words, tile.n_own, *groups, *bins, frames, outside, seen)
            )
        counted = np.isin(np.arange(self.n_pairs), self.pair_of)
        yield {
            "counts": counts,
            "n_frames": Tally.of(np.outer(frames, counted), "lag", "pair"),
            "outside": Tally.of(outside, "lag", "pair"),
            "codes_seen": Tally.of(seen, "code"),
        }
