"""The sums that only the checks need: over whole frames for bursts and flicker, and of squared counts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import uint64

from kelpiex._camera.frame import SATURATED
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.common.observed import observed_frames
from kelpiex._measurements.quality.bursts import has_one_code, sizes
from kelpiex._tiles.tile import Grid, Tile

FEWEST_HITS = 32  # above the usual frame, for a burst that is known by its size
_NAMED_PER_TILE = 4
# Far too many cells to be dense, so their Tally stays a list.
_LISTED = {"file": 2**17, "frame": 2**24, "hits": 2**20, "one_code": 2}
# Codes lie in stripes of 4.8 ns. Those numbered 1 and 3 modulo 4 never touch, so no photon pair or
# cross-talk is shared between them, and only a changing brightness makes their hits correlate.
_STRIPE_BITS = 6


class Moments(NamedTuple):
    """Of two numbers x and y, over frames."""

    n: int
    x: int
    y: int
    xx: int
    yy: int
    xy: int


class Suspect(NamedTuple):
    file: int
    frame: int
    hits: int
    one_code: int


class _Counters(NamedTuple):
    frames: Array  # by their hits, without those of one code
    one_code: Array  # such frames, and their hits
    moments: Array  # of the two stripes of a frame, and of the hits of a frame and the next
    suspects: Tally


@dataclass(frozen=True)
class FrameSums:
    """The limit on a frame's size is known only at the end, so a few suspects of each tile are listed."""

    lookahead = 1

    def start(self, grid: Grid, n_files: int) -> _Counters:
        frames = np.zeros(grid.n_pixels * (SATURATED if grid.counts else 1) + 1, np.int64)
        moments = np.zeros((2, len(Moments._fields)), np.int64)
        return _Counters(frames, np.zeros(2, np.int64), moments, Tally(_LISTED))

    def add(self, state: _Counters, tile: Tile) -> None:
        hits, counts = tile.hits(), tile.grid.counts
        size = sizes(hits, counts=counts)
        one_code = np.zeros(len(size), bool) if counts else has_one_code(hits.starts, hits.value)
        observed = observed_frames(tile, slice(None))
        odd = _add(hits.starts, hits.value, size, one_code, observed, tile.n_own, counts, *state[:3])
        if len(odd):
            odd = odd[np.lexsort((-size[odd], ~one_code[odd]))[:_NAMED_PER_TILE]]
            index = (tile.file, tile.first + odd, size[odd], one_code[odd].astype(np.int64))
            if tile.file < _LISTED["file"] and 0 <= tile.first <= _LISTED["frame"] - tile.n_own:
                state.suspects.count(np.ravel_multi_index(index, tuple(_LISTED.values())))

    def totals(self, state: _Counters) -> Totals:
        return {
            "frames": Tally({"n": len(state.frames)}).add(state.frames[: _last(state.frames) + 1]),
            "one_code": Tally.of(state.one_code, "frames_and_hits"),
            "moments": Tally.of(state.moments, "of", "moment"),
            "suspects": state.suspects,
        }


def _last(counts: Array) -> int:
    return int(np.flatnonzero(counts).max(initial=0))


@kernel
def _add(
    starts: Array,
    code: Array,
    size: Array,
    one_code: Array,
    observed: Array,
    n_own: int,
    counts: bool,
    frames: Array,
    of_one_code: Array,
    moments: Array,
) -> Array:
    """Returns the own frames that have one code, or stand out from the tile's others."""
    n_observed = 0
    for frame in range(n_own):
        if not observed[frame]:
            continue
        n_observed += 1
        if one_code[frame]:
            of_one_code[0] += 1
            of_one_code[1] += size[frame]
            continue
        frames[size[frame]] += 1
        x = y = 0
        for hit in range(uint64(starts[frame]), uint64(starts[frame + (not counts)])):
            stripe = (code[hit] >> _STRIPE_BITS) & 3
            x += stripe == 1
            y += stripe == 3
        _add_moments(moments, 0, x, y)
        if frame + 1 < len(size) and observed[frame + 1]:
            _add_moments(moments, 1, size[frame], size[frame + 1])
    own = size[:n_own]
    others = (own.sum() - own) / max(1, n_observed - 1)
    return np.flatnonzero(one_code[:n_own] | (own > others + FEWEST_HITS + 4 * np.sqrt(others)))


@kernel
def _add_moments(moments: Array, row: int, x: int, y: int) -> None:
    for column, term in enumerate((1, x, y, x * x, y * y, x * y)):
        moments[row, column] += term


@dataclass(frozen=True)
class SquaredCounts:
    lookahead = 0

    def start(self, grid: Grid, n_files: int) -> Array:
        return np.zeros(grid.shape, np.int64)

    def add(self, squares: Array, tile: Tile) -> None:
        starts, pixel, count = tile.hits()
        _add_squares(pixel[: starts[tile.n_own]], count, squares.ravel())

    def totals(self, squares: Array) -> Totals:
        return {"squares": Tally.of(squares, "row", "col")}


@kernel
def _add_squares(pixel: Array, count: Array, squares: Array) -> None:
    for hit in range(len(pixel)):
        squares[pixel[hit]] += np.int64(count[hit]) ** 2
