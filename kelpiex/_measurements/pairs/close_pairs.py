"""The accumulator of the search over all pixel pairs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.common.code_times import CodeTimes
from kelpiex._measurements.pairs import pair_kernels
from kelpiex._raw.frame import MAX_CODE
from kelpiex._sources.tile import Grid, Tile

NO_TIME = -1


def pair_number(one: Any, other: Any) -> NDArray[np.int64]:
    """Pairs of different pixels are numbered in the order of `np.tril_indices(n, -1)`."""
    low, high = np.minimum(one, other), np.maximum(one, other)
    return np.asarray(high * (high - 1) // 2 + low)


def pair_pixels(number: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    high = ((1 + np.sqrt(1 + 8 * number)) // 2).astype(np.int64)
    return number - high * (high - 1) // 2, high


@dataclass(frozen=True, eq=False)
class ClosePairs:
    """For every pair of pixels, the hits that lie within `window` of each other.

    `shifted` 0 is the same frame. 1 is lags 1 to `max_lag` together, with either pixel first.
    """

    used: NDArray[np.bool_]  # for each flat position
    times: NDArray[np.int32]  # (pixel, code), or one row for all; from 0, or NO_TIME
    window: int
    max_lag: int

    @property
    def lookahead(self) -> int:
        return self.max_lag

    @property
    def sizes(self) -> dict[str, int]:
        return {"shifted": 2, "any_pair": len(self.used) * (len(self.used) - 1) // 2}

    def start(self, grid: Grid, n_files: int) -> dict[str, Any]:
        return {
            "counts": np.zeros(2 * self.sizes["any_pair"], np.uint32),
            "frame_pairs": np.zeros(2, np.int64),
            "unobserved": Tally(self.sizes),
            "untimed": np.zeros(1, np.int64),
            "seen": np.zeros(MAX_CODE + 1, np.int64),
        }

    def add(self, state: dict[str, Any], tile: Tile) -> None:
        *hits, n_untimed = pair_kernels.timed_hits(
            *tile.hits(), tile.n_own, self.used, self.times, state["seen"]
        )
        pair_kernels.add_close_pairs(*hits, tile.n_own, self.max_lag, self.window, state["counts"])
        frames = tile.frame_pairs(self.max_lag)
        state["frame_pairs"] += frames[0], 2 * frames[1:].sum()
        state["untimed"] += n_untimed
        pixels = np.arange(len(self.used))
        for lag in range(self.max_lag + 1) if tile.unobserved is not None else ():
            lost = tile.frame_pairs_lost(lag, pixels, pixels)
            lost = (lost + bool(lag) * lost.T)[np.tril_indices(len(lost), -1)]
            state["unobserved"].add(lost, bool(lag) * len(lost))

    def totals(self, state: dict[str, Any]) -> Totals:
        return {
            "counts": Tally(self.sizes).add(state["counts"]),
            "frame_pairs": Tally.of(state["frame_pairs"], "shifted"),
            "unobserved": state["unobserved"],
            "untimed": Tally({}).add(state["untimed"]),
            "codes_seen": Tally.of(state["seen"], "code"),
        }


def close_pair_sum(times: CodeTimes, used: NDArray[np.bool_], window_s: float, max_lag: int) -> ClosePairs:
    # Whole codes or whole ps, so that the window has no rounding.
    table = times.of(np.arange(len(used)))
    np.rint(table, out=table)
    table -= np.nanmin(table)
    table[np.isnan(table)] = NO_TIME
    return ClosePairs(
        used, table.astype(np.int32), math.floor(window_s * 1e12 / times.unit_ps + 1e-9), max_lag
    )
