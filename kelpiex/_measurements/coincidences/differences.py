"""Counts the time differences of pairs of pixels, by lag, and those of neighbours within a group."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._engine.tally import Tally, Totals
from kelpiex._tiles.tile import Grid, Tile

_CELLS_AT_ONCE = 2**17  # a bright tile has hundreds of millions of differences
_HIT = np.dtype([("time", np.float64), ("frame", np.uint32), ("pixel", np.uint32)])
# Rows and columns to a neighbour. Two share a side, and two a corner; the other four are met from their side.
NEIGHBOUR_STEPS = ((0, 1), (1, 0), (1, 1), (1, -1))
_NO_NEIGHBOURS = np.empty((0, len(NEIGHBOUR_STEPS)), np.int16)


@dataclass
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
    neighbours: NDArray[np.int64]  # (lag 0 or 1, prompt or not, contact)
    n_cells: int = 0  # those of `cells` that wait to be counted

    def count_cells(self) -> Tally:
        n_cells, self.n_cells = self.n_cells, 0
        return self.counts.count(self.cells[:n_cells])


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
    # (pixel, direction): the next pixel of the same group in each of `NEIGHBOUR_STEPS`, or -1.
    neighbours: NDArray[np.int16] | None = None
    prompt: float = 0.0  # neighbours' differences within this of zero may be cross-talk
    ungated: bool = False

    @property
    def lookahead(self) -> int:
        return self.max_lag

    def start(self, grid: Grid, n_files: int) -> _Counters:
        n_lags = self.max_lag + 1
        return _Counters(
            Tally({"lag": n_lags, "pair": self.n_pairs, "delta": 2 * self.half + 1}),
            np.zeros(n_lags, np.int64),
            np.zeros((n_lags, self.n_pairs), np.int64),
            np.zeros((n_lags, self.n_pairs), np.int64),
            np.zeros(MAX_CODE + 1, np.int64),
            np.empty(_CELLS_AT_ONCE + n_lags * len(self.pixels), np.int64),
            np.stack([(self.pair_of >= 0).any(axis=1), (self.pair_of >= 0).any(axis=0)]),
            np.zeros(len(self.pixels), np.int64),
            np.zeros(self.pair_of.shape, np.int64),
            np.zeros((2, 2, 2), np.int64),
        )

    def add(self, state: _Counters, tile: Tile) -> None:
        hits = tile.hits(self.pixels, ungated=self.ungated)
        n_own = hits.starts[tile.n_own]
        bins = (self.pair_of, self.width, self.half, self.period, state.outside, state.cells)
        singles = (self.times, state.roles, state.hits, state.seen)
        near = (_NO_NEIGHBOURS if self.neighbours is None else self.neighbours, self.prompt, state.neighbours)
        a, b, starts_b, state.n_cells = _add_hits(*hits, n_own, singles, near, bins, state.n_cells)
        while state.n_cells >= _CELLS_AT_ONCE:
            state.count_cells()
            done, state.n_cells = _list_differences(a, b, starts_b, *bins, 0)
            a = a[done:]
        if tile.unobserved is not None:
            pixel, code = hits.pixel[:n_own], hits.value[:n_own]
            timed = ~np.isnan(self.times[np.minimum(pixel, len(self.times) - 1), code])
            fired = np.zeros((len(self.pixels), tile.n_own), np.float32)
            fired[pixel, np.arange(tile.n_own).repeat(np.diff(hits.starts[: tile.n_own + 1]))] = timed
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
        return self._of_neighbours(state) | {
            "hits_a": Tally.of(singles[0], "pair"),
            "hits_b": Tally.of(singles[1], "pair"),
            "counts": state.count_cells(),
            "n_frames": Tally.of(np.outer(state.frames, counted) - state.lost, "lag", "pair"),
            "outside": Tally.of(state.outside, "lag", "pair"),
            "code_counts": Tally.of(state.seen, "code"),
        }

    def _of_neighbours(self, state: _Counters) -> Totals:
        if self.neighbours is None:
            return {}
        of_both = np.where(self.neighbours >= 0, state.hits[:, None] + state.hits[self.neighbours], 0)
        (prompt, other), (prompt_shifted, other_shifted) = state.neighbours
        sums = {
            "neighbour_hits": of_both.sum(axis=0).reshape(2, 2).sum(axis=1),
            "neighbour_prompt": prompt,
            "neighbour_other": other,
            "neighbour_prompt_shifted": prompt_shifted,
            "neighbour_other_shifted": other_shifted,
        }
        return {name: Tally.of(values, "contact") for name, values in sums.items()}


@kernel
def _add_hits(
    starts: Array, pixel: Array, code: Array, n_own: int, singles: Any, near: Any, bins: Any, n: int
) -> tuple[Array, Array, Array, int]:
    """One call does a dim tile, since each hands the GIL to another thread.

    Returns the hits of A that are left once the cells are full, the rest of `_groups`, and the cells' number.
    """
    a, b, starts_b, frame = _groups(starts, pixel, code, n_own, *singles)
    if len(near[0]):
        _count_neighbours(frame, pixel, code, n_own, singles[0], *near)
    done, n = _list_differences(a, b, starts_b, *bins, n)
    return a[done:], b, starts_b, n


@kernel
def _groups(
    starts: Array, pixel: Array, code: Array, n_own: int, times: Array, roles: Array, hits: Array, seen: Array
) -> tuple[Array, Array, Array, Array]:
    """The own hits of A, all hits of B, where each frame's start in B, and each hit's frame.

    It counts the own hits. Most frames have no hit or one, and a loop over each frame's hits would guess
    its end wrong.
    """
    n_starting = np.zeros(len(pixel) + 1, np.uint32)
    for start in starts[1:]:
        n_starting[uint64(start)] += 1
    a, b = np.empty(len(pixel) + 1, _HIT), np.empty(len(pixel) + 1, _HIT)
    b_before = np.empty(len(pixel) + 1, np.int64)
    frames = np.empty(len(pixel), np.int32)
    frame = n_a = n_b = 0
    for hit in range(len(pixel)):
        frame += n_starting[hit]
        own, its_code, is_own = uint64(pixel[hit]), code[hit], hit < n_own
        time = times[min(own, uint64(len(times) - 1)), uint64(its_code)]
        hits[own] += is_own & (time == time)  # false for NaN
        seen[uint64(its_code)] += is_own
        for entry in (a[uint64(n_a)], b[uint64(n_b)]):
            entry.time, entry.frame, entry.pixel = time, frame, own
        b_before[hit], frames[hit] = n_b, frame
        n_a, n_b = n_a + (roles[0, own] & is_own), n_b + roles[1, own]
    b_before[-1] = n_b
    return a[:n_a], b[:n_b], b_before[starts], frames


@kernel
def _list_differences(
    hits_a: Array,
    hits_b: Array,
    starts_b: Array,
    pair_of: Array,
    width: float,
    half: int,
    period: float,
    outside: Array,
    cells: Array,
    n: int,
) -> tuple[int, int]:
    """Appends the flat (lag, pair, delta) of differences to `n` `cells`.

    Returns how many hits of A it took until `cells` was full, and the number of cells.
    """
    n_lags, n_pairs = outside.shape
    for number in range(len(hits_a)):
        if n >= _CELLS_AT_ONCE:
            return number, n
        a = hits_a[number]
        frame, time_a, pairs = np.int64(a.frame), a.time, pair_of[a.pixel]
        for each in range(uint64(starts_b[frame]), uint64(starts_b[min(frame + n_lags, len(starts_b) - 1)])):
            b = hits_b[each]
            pair, lag, delta = pairs[b.pixel], np.int64(b.frame) - frame, b.time - time_a
            if pair < 0:
                continue
            if period:
                delta -= period * np.floor(delta / period + 0.5)
            offset = np.floor(delta / width + 0.5)
            if abs(offset) <= half:  # false for the NaN of a code with no time
                cells[uint64(n)] = (lag * n_pairs + pair) * (2 * half + 1) + half + np.int64(offset)
                n += 1
            else:
                outside[lag, pair] += 1
    return len(hits_a), n


@kernel
def _count_neighbours(
    frame: Array,
    pixel: Array,
    code: Array,
    n_own: int,
    times: Array,
    neighbours: Array,
    prompt: float,
    counts: Array,
) -> None:
    """Pairs each own hit with its neighbours' hits in the same frame and in the next."""
    # Each pixel's latest hit in an even and in an odd frame. The extra pixel stands for no neighbour.
    fired_in = np.full((len(neighbours) + 1, 2), -1, np.int32)
    with_code = np.zeros((len(neighbours) + 1, 2), np.int16)
    ahead, last_row = 0, len(times) - 1
    for hit in range(n_own):
        now, own = frame[hit], pixel[hit]
        while ahead < len(pixel) and frame[ahead] <= now + 1:
            place = uint64(pixel[ahead]), uint64(frame[ahead] & 1)
            fired_in[place], with_code[place] = frame[ahead], code[ahead]
            ahead += 1
        for direction in range(4):
            other = neighbours[uint64(own), direction]
            if max(fired_in[other, 0], fired_in[other, 1]) < now:
                continue
            for lag in range(2):
                if fired_in[other, (now + lag) & 1] == now + lag:
                    its_time = times[min(other, last_row), with_code[other, (now + lag) & 1]]
                    apart = abs(its_time - times[min(own, last_row), code[hit]])
                    counts[lag, int(apart > prompt), direction // 2] += apart == apart  # false for NaN
