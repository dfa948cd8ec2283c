"""The accumulator of the search over all pixel pairs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._engine.accumulators import Summing
from kelpiex._engine.tally import Tally
from kelpiex._measurements.pairs import pair_kernels
from kelpiex._raw.frame import MAX_CODE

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
        return {"shifted": 2, "pair": len(self.used) * (len(self.used) - 1) // 2}

    def summing(self) -> Summing:
        # A task has far fewer than 2**32 pairs of frames.
        counts = np.zeros(2 * self.sizes["pair"], np.uint32)
        frame_pairs, untimed = np.zeros(2, np.int64), np.zeros(1, np.int64)
        seen = np.zeros(MAX_CODE + 1, np.int64)
        lags = np.arange(1, self.max_lag + 1)
        while tile := (yield None):
            *hits, n_untimed = pair_kernels.timed_hits(*tile.hits, tile.n_own, self.used, self.times, seen)
            pair_kernels.add_close_pairs(*hits, tile.n_own, self.max_lag, self.window, counts)
            frame_pairs += tile.n_own, 2 * np.clip(len(tile.words) - lags, 0, tile.n_own).sum()
            untimed += n_untimed
        yield {
            "counts": Tally(self.sizes).add(counts),
            "frame_pairs": Tally.of(frame_pairs, "shifted"),
            "unobserved": Tally(self.sizes),
            "untimed": Tally({}).add(untimed),
            "codes_seen": Tally.of(seen, "code"),
        }
