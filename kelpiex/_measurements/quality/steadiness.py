"""Sums over whole frames, which show whether a run has bursts or flickers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy import uint64
from numpy.typing import NDArray

from kelpiex._camera.frame import SATURATED
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.common.observed import observed_frames
from kelpiex._physics.sensor.bursts import SAME_CODE_HITS, frame_sizes, of_one_value
from kelpiex._tiles.tile import Grid, Tile

FEWEST_HITS = 32  # above the usual frame, for a burst that is known by its size
_NAMED_PER_TILE = 4
# Far too many cells to be dense, so their Tally stays a list.
_LISTED = {"file": 2**17, "frame": 2**24, "hits": 2**20, "one_code": 2}
# Codes lie in stripes of 4.8 ns. Those numbered 1 and 3 modulo 4 never touch, so no photon pair or
# cross-talk is shared between them, and only a changing brightness makes their hits correlate.
_STRIPE_BITS = 6
_SIGMAS = 5
# In widths from the median to the 95th percentile. Thermal light passes it in one frame of 10^12.
_FAR_OUT = 12
# Photon pairs and cross-talk bring one more hit with a hit at most, and so add less to the Fano factor.
_BEYOND_PAIRS = 1.5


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
        size = frame_sizes(hits.starts, hits.value, counts=counts)
        one_code = np.zeros(len(size), bool)
        if not counts:
            one_code[of_one_value(hits.starts, hits.value, counts, SAME_CODE_HITS)[:, 0]] = True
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


@dataclass(frozen=True)
class Steadiness:
    frames: NDArray[np.int64]  # by their hits, without those of one code
    n_one_code: int
    one_code_hits: int
    stripes: Moments
    next_frame: Moments
    suspects: list[Suspect]
    paths: Sequence[str]

    @classmethod
    def of(cls, sums: xr.Dataset, paths: Sequence[str]) -> "Steadiness":
        """From the totals of `FrameSums`."""
        frames = sums["frames"].values
        n_one_code, one_code_hits = sums["one_code"].values.tolist()
        stripes, next_frame = (Moments(*each) for each in sums["moments"].values.tolist())
        suspects = [Suspect(*each) for each in sums["suspects"].values.tolist()]
        used = frames[: np.flatnonzero(frames).max(initial=0) + 1]
        return cls(used, n_one_code, one_code_hits, stripes, next_frame, suspects, paths)

    def name_of(self, burst: Suspect) -> str:
        file = PurePath(self.paths[burst.file]).name or f"file {burst.file}"
        return f"frame {burst.frame} of {file} ({burst.hits:,} hits)"

    @property
    def n_frames(self) -> int:
        return int(self.frames.sum()) + self.n_one_code

    @cached_property
    def max_hits(self) -> int:
        median, high = np.searchsorted(self.frames.cumsum(), np.array([0.5, 0.95]) * self.frames.sum())
        return int(median + _FAR_OUT * (high - median) + FEWEST_HITS)

    @cached_property
    def n_too_large(self) -> int:
        return int(self.frames[self.max_hits + 1 :].sum())

    @property
    def n_bursts(self) -> int:
        return self.n_one_code + self.n_too_large

    @property
    def burst_hits(self) -> int:
        return self.one_code_hits + int(
            (self.frames * np.arange(len(self.frames)))[self.max_hits + 1 :].sum()
        )

    @property
    def bursts(self) -> list[Suspect]:
        """Where many lie close together, not all are known by name."""
        return [each for each in self.suspects if each.one_code or each.hits > self.max_hits]

    @cached_property
    def mean_and_variance(self) -> tuple[float, float]:
        """Of the hits in a frame."""
        n, size = max(self.frames.sum(), 1), np.arange(len(self.frames))
        mean = self.frames @ size / n
        return float(mean), float(self.frames @ (size - mean) ** 2 / n)

    @property
    def next_frame_correlation(self) -> float:
        return _correlation(self.next_frame, 0)

    def flicker(self, own_variance: float, exclusion: float) -> float:
        """The rms over the mean of a frame's brightness, or 0 if it is not significant.

        `own_variance` is that of a frame's hits if pixels were independent. `exclusion` is the negative
        correlation of two stripes, between which a pixel's one hit has to choose.
        """
        n, (mean, variance) = self.frames.sum(), self.mean_and_variance
        excess = max(variance - own_variance, 0)
        in_all = excess / mean**2
        noise = _SIGMAS * math.sqrt((2 * own_variance**2 + mean) / n)
        estimates = [
            self.next_frame_correlation,
            # A free-running laser makes stripes correlate too, but leaves the frame's total steady.
            min(_correlation(self.stripes, exclusion), in_all) * (excess > noise),
            in_all * (excess > _BEYOND_PAIRS * mean + noise),
        ]
        return math.sqrt(max(estimates))


def _correlation(sums: Moments, exclusion: float) -> float:
    """The covariance over the product of the means, or 0 if it is not significant."""
    if not sums.x or not sums.y:
        return 0.0
    by_chance = sums.x * sums.y / sums.n
    excess = sums.xy - by_chance * (1 - exclusion)
    noise = math.sqrt(max(0, (sums.xx - sums.x**2 / sums.n) * (sums.yy - sums.y**2 / sums.n)) / sums.n)
    return excess / by_chance if excess > _SIGMAS * (noise + 1) else 0.0
