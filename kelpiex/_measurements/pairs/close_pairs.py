"""The sums over every pair of pixels, which `find_pairs` and `joint_distribution` share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._engine.byte_counters import ByteCounters
from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.pairs import counting_kernels, pair_kernels
from kelpiex._measurements.pairs.triangle import by_pair, n_pairs
from kelpiex._tiles.tile import Grid, Tile

TIME_BINS = 1024


class _FramePairs:
    """For `shifted` 0 the frames, and for 1 the pairs of frames at any lag, with either pixel first."""

    def __init__(self, n_pixels: int, max_lag: int) -> None:
        self._pixels, self._max_lag = np.arange(n_pixels), max_lag
        self._frames = np.zeros(2, np.int64)
        self._lost = Tally({"shifted": 2, "any_pair": n_pairs(n_pixels)})

    def add(self, tile: Tile) -> None:
        frames = tile.frame_pairs(self._max_lag)
        self._frames += frames[0], 2 * frames[1:].sum()
        for lag in range(self._max_lag + 1) if tile.unobserved is not None else ():
            lost = tile.frame_pairs_lost(lag, self._pixels, self._pixels)
            lost = by_pair(lost + lost.T if lag else lost)
            self._lost.add(lost, len(lost) if lag else 0)

    def totals(self) -> Totals:
        return {"frame_pairs": Tally.of(self._frames, "shifted"), "unobserved": self._lost}


@dataclass
class _Counters:
    n_pixels: int
    frames: _FramePairs
    close: ByteCounters
    same_frame: ByteCounters
    spectrum: NDArray[np.int64]
    n_shifted: int = 0


@dataclass(frozen=True, eq=False)
class ClosePairs:
    """For every pair of pixels, the hits that lie within `window` of each other, and those that do not.

    Times are phases on a circle of 2**32, so that one unsigned comparison also wraps them.
    """

    phases: NDArray[np.uint32]  # (pixel, code), or one row for all; even, or NO_PHASE
    window: int
    bins_a_turn: int
    lookahead: int

    def start(self, grid: Grid, n_files: int) -> _Counters:
        n = grid.n_pixels
        close, same_frame = (
            ByteCounters.zeros(k * n_pairs(n) + counting_kernels.SPARE_CELLS) for k in (2, 1)
        )
        return _Counters(n, _FramePairs(n, self.lookahead), close, same_frame, np.zeros(TIME_BINS, np.int64))

    def add(self, state: _Counters, tile: Tile) -> None:
        starts, pixel, phase = pair_kernels.with_phases(*tile.hits(), self.phases)
        sizes = tile.n_own, state.n_pixels
        counting_kernels.add_same_frame(starts, pixel, *sizes, *state.same_frame)
        counting_kernels.add_close(starts, pixel, phase, *sizes, self.window, self.lookahead, *state.close)
        state.n_shifted += pair_kernels.count_shifted(starts, pixel, *sizes, self.lookahead)
        pair_kernels.add_spectrum(starts, phase, tile.n_own, tile.first, self.bins_a_turn, state.spectrum)
        state.frames.add(tile)

    def totals(self, state: _Counters) -> Totals:
        n = n_pairs(state.n_pixels)
        close = state.close.counts(2 * n)
        return state.frames.totals() | {
            "close_counts": Tally.of(close.reshape(2, n), "shifted", "any_pair"),
            "far_counts": Tally.of(state.same_frame.counts(n) - close[:n], "any_pair"),
            "shifted_hit_pairs": Tally({}).add(np.array([state.n_shifted])),
            "spectrum": Tally.of(state.spectrum, "time_bin"),
        }


@dataclass(frozen=True)
class CountProducts:
    """The same for photon counts, which have no times: every two photons count as close."""

    lookahead: int

    def start(self, grid: Grid, n_files: int) -> tuple[Any, ...]:
        return np.zeros((2, n_pairs(grid.n_pixels)), np.int64), _FramePairs(grid.n_pixels, self.lookahead)

    def add(self, state: tuple[Any, ...], tile: Tile) -> None:
        pair_kernels.add_products(*tile.hits(), tile.n_own, self.lookahead, state[0])
        state[1].add(tile)

    def totals(self, state: tuple[Any, ...]) -> Totals:
        return {"close_counts": Tally.of(state[0], "shifted", "any_pair"), **state[1].totals()}
