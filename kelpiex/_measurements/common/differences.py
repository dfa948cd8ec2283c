"""The sum behind a coincidence histogram: time differences of pairs of pixels, by lag."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.common.crowds import CROWDS
from kelpiex._raw.frame import MAX_CODE
from kelpiex._sources.compiling import Array, kernel
from kelpiex._sources.tile import Grid, Tile

_CELLS_AT_ONCE = 2**17  # a bright tile has hundreds of millions of differences


@dataclass(frozen=True)
class _Counters:
    counts: Tally
    frames: NDArray[np.int64]  # (lag,)
    lost: NDArray[np.int64]  # (lag, pair): of those, the ones in which a pixel is not observed
    outside: NDArray[np.int64]
    seen: NDArray[np.int64]
    cells: NDArray[np.int64]
    roles: NDArray[np.bool_]  # whether each pixel is an A, and whether it is a B
    hits: NDArray[np.int64]  # (pixel,): those that have a time
    hits_lost: NDArray[np.int64]  # (pixel, partner): of those, the ones at which the partner is not observed
    crowds: NDArray[np.int64]  # (frames or their differences, crowd)


@dataclass(frozen=True, eq=False)
class Differences:
    """Times are in the unit of the table."""

    pixels: NDArray[np.int64]  # the flat positions of both groups, each once
    times: NDArray[np.float64]  # (pixel, code), or one row for all; NaN where a code has no time
    pair_of: NDArray[np.int32]  # (pixel as A, pixel as B): the pair's number, or -1
    n_pairs: int
    max_lag: int
    width: float
    half: int  # bins on each side of zero
    period: float  # 0 for no wrapping
    near: float  # differences within this of zero make up a frame's crowd

    @property
    def lookahead(self) -> int:
        return self.max_lag

    def start(self, grid: Grid, n_files: int) -> _Counters:
        n_lags = self.max_lag + 1
        return _Counters(
            Tally({"lag": n_lags, "pair": self.n_pairs, "delta": 2 * self.half + 1}),
            np.zeros(n_lags, np.int64),
            *np.zeros((2, n_lags, self.n_pairs), np.int64),
            np.zeros(MAX_CODE + 1, np.int64),
            np.empty(_CELLS_AT_ONCE + n_lags * len(self.pixels), np.int64),
            np.stack([(self.pair_of >= 0).any(axis=1), (self.pair_of >= 0).any(axis=0)]),
            np.zeros(len(self.pixels), np.int64),
            np.zeros(self.pair_of.shape, np.int64),
            np.zeros((2, len(CROWDS)), np.int64),
        )

    def add(self, state: _Counters, tile: Tile) -> None:
        hits = tile.hits(self.pixels)
        bins = self.width, self.half, self.period
        done, n_own = 0, hits.starts[tile.n_own]
        while done < n_own:
            done, n = _list_differences(
                *hits,
                done,
                n_own,
                self.times,
                self.pair_of,
                state.roles,
                *bins,
                state.outside,
                state.seen,
                state.cells,
            )
            state.counts.count(state.cells[:n])
        own = hits.starts[: tile.n_own + 1], hits.pixel, hits.value
        _add_singles_and_crowds(
            *own, self.times, self.pair_of, state.roles, self.near, state.hits, state.crowds
        )
        if tile.unobserved is not None:
            pixel, code = hits.pixel[:n_own], hits.value[:n_own]
            timed = ~np.isnan(self.times[np.minimum(pixel, len(self.times) - 1), code])
            fired = np.zeros((len(self.pixels), tile.n_own), np.float32)
            fired[pixel, np.arange(tile.n_own).repeat(np.diff(own[0]))] = timed
            state.hits_lost[:] += (fired @ tile.unobserved[: tile.n_own, self.pixels]).astype(np.int64)
        state.frames[:] += tile.frame_pairs(self.max_lag)
        for lag in range(self.max_lag + 1) if tile.unobserved is not None else ():
            lost = tile.frame_pairs_lost(lag, self.pixels, self.pixels)
            state.lost[lag, self.pair_of[self.pair_of >= 0]] += lost[self.pair_of >= 0]

    def totals(self, state: _Counters) -> Totals:
        counted = np.isin(np.arange(self.n_pairs), self.pair_of)
        a, b = np.nonzero(self.pair_of >= 0)
        singles = np.zeros((2, self.n_pairs), np.int64)
        singles[:, self.pair_of[a, b]] = state.hits[[a, b]] - state.hits_lost[[a, b], [b, a]]
        return {
            "hits_a": Tally.of(singles[0], "pair"),
            "hits_b": Tally.of(singles[1], "pair"),
            "crowd_frames": Tally.of(state.crowds[0], "crowd"),
            "crowd_differences": Tally.of(state.crowds[1], "crowd"),
            "counts": state.counts,
            "n_frames": Tally.of(np.outer(state.frames, counted) - state.lost, "lag", "pair"),
            "outside": Tally.of(state.outside, "lag", "pair"),
            "codes_seen": Tally.of(state.seen, "code"),
        }


@kernel
def _add_singles_and_crowds(
    starts: Array,
    pixel: Array,
    code: Array,
    times: Array,
    pair_of: Array,
    roles: Array,
    near: float,
    hits: Array,
    crowds: Array,
) -> None:
    # The hits of one frame, as A and as B.
    hit_of, time_of = np.empty((2, len(hits) + 1), np.int64), np.empty((2, len(hits) + 1))
    for frame in range(len(starts) - 1):
        n_a = n_b = crowd = 0
        for hit in range(starts[frame], starts[frame + 1]):
            time = times[min(pixel[hit], len(times) - 1), code[hit]]
            hits[pixel[hit]] += time == time  # false for NaN
            hit_of[0, n_a] = hit_of[1, n_b] = hit
            time_of[0, n_a] = time_of[1, n_b] = time
            n_a, n_b = n_a + roles[0, pixel[hit]], n_b + roles[1, pixel[hit]]
        for a in range(n_a):
            for b in range(n_b):
                hit_a, hit_b = hit_of[0, a], hit_of[1, b]
                if (abs(time_of[1, b] - time_of[0, a]) <= near) | (code[hit_a] == code[hit_b]):
                    crowd += pair_of[pixel[hit_a], pixel[hit_b]] >= 0
        if crowd:
            power = 0
            while 1 << power < crowd:
                power += 1
            crowds[0, power] += 1
            crowds[1, power] += crowd


@kernel
def _list_differences(
    starts: Array,
    pixel: Array,
    code: Array,
    first_hit: int,
    n_own: int,
    times: Array,
    pair_of: Array,
    roles: Array,
    width: float,
    half: int,
    period: float,
    outside: Array,
    seen: Array,
    cells: Array,
) -> tuple[int, int]:
    """Puts the flat (lag, pair, delta) of differences into `cells`, for A from `first_hit` on.

    Returns the hit at which `cells` was full, or `n_own`, and the number of cells.
    """
    n_lags, n_pairs = outside.shape
    n_frames = len(starts) - 1
    # The hits of B are listed apart, as far as the lags reach.
    starts_b, pixel_b, time_b = (
        np.empty_like(starts),
        np.empty(len(pixel) + 1, np.int64),
        np.empty(len(pixel) + 1),
    )
    first_frame = 0
    while starts[first_frame + 1] <= first_hit:
        first_frame += 1
    n_b, n, listed = 0, 0, first_frame
    starts_b[listed] = 0
    for frame in range(first_frame, n_frames):
        while listed < min(frame + n_lags, n_frames):
            for hit in range(starts[listed], starts[listed + 1]):
                pixel_b[n_b], time_b[n_b] = pixel[hit], times[min(pixel[hit], len(times) - 1), code[hit]]
                n_b += roles[1, pixel[hit]]
            listed += 1
            starts_b[listed] = n_b
        for a in range(max(starts[frame], first_hit), starts[frame + 1]):
            if a == n_own or n >= _CELLS_AT_ONCE:
                return a, n
            seen[code[a]] += 1
            if not roles[0, pixel[a]]:
                continue
            time_a, pairs = times[min(pixel[a], len(times) - 1), code[a]], pair_of[pixel[a]]
            for lag in range(listed - frame):
                for b in range(starts_b[frame + lag], starts_b[frame + lag + 1]):
                    pair = pairs[pixel_b[b]]
                    if pair < 0:
                        continue
                    delta = time_b[b] - time_a
                    if period:
                        delta -= period * np.floor(delta / period + 0.5)
                    offset = np.floor(delta / width + 0.5)
                    if abs(offset) <= half:  # false for the NaN of a code with no time
                        cells[n] = (lag * n_pairs + pair) * (2 * half + 1) + half + np.int64(offset)
                        n += 1
                    else:
                        outside[lag, pair] += 1
    return n_own, n
