"""The Numba kernel of the search over all pixel pairs."""

import numpy as np
from numpy import int32, uint32, uint64

from kelpiex._sources.compiling import Array, kernel, trailing_zeros

_BATCH = 4096


@kernel
def timed_hits(
    starts: Array, pixels: Array, codes: Array, n_own: int, used: Array, times: Array, seen: Array
) -> tuple[Array, Array, Array, int]:
    """The hits of used pixels that have a time: starts, pixels, times, and how many own hits have none."""
    new_starts = np.empty_like(starts)
    new_pixels, new_times = np.empty(len(pixels), int32), np.empty(len(pixels), int32)
    n = n_untimed = 0
    for frame in range(len(starts) - 1):
        new_starts[frame] = n
        for hit in range(starts[frame], starts[frame + 1]):
            if used[pixels[hit]]:
                new_pixels[n] = pixels[hit]
                new_times[n] = times[min(pixels[hit], len(times) - 1), codes[hit]]
                if frame < n_own:
                    seen[codes[hit]] += 1
                    n_untimed += new_times[n] < 0
                n += new_times[n] >= 0
    new_starts[-1] = n
    return new_starts, new_pixels[:n], new_times[:n], n_untimed


@kernel
def add_close_pairs(
    starts: Array, pixels: Array, times: Array, n_own: int, max_lag: int, window: int, counts: Array
) -> None:
    """`counts` is flat (2, pair): in one frame, and 1 to `max_lag` frames apart.

    The hits that can partner a hit follow it in the list. Vector code flags the close ones, 64 at
    a time, so that the branching part sees only those. Unsigned indices spare a test for negatives.
    """
    padded = np.zeros(len(times) + 64, int32)
    padded[: len(times)] = times
    span, n_pairs = uint32(2 * window), len(counts) // 2
    # `counts` is larger than the cache. Added in batches, its misses overlap, which doubles the speed.
    cells, n = np.empty(_BATCH + 64, uint32), 0
    for frame in range(n_own):
        next_frame, stop = starts[frame + 1], starts[min(frame + max_lag + 1, len(starts) - 1)]
        for hit in range(starts[frame], next_frame):
            own, earliest = np.int64(pixels[hit]), int32(times[hit] - window)
            for first in range(hit + 1, stop, 64):
                close = uint64(0)
                for i in range(64):
                    close |= uint64(uint32(padded[uint64(first + i)] - earliest) <= span) << uint64(i)
                close &= ~uint64(0) >> uint64(max(0, first + 64 - stop))
                while close:
                    partner = first + np.int64(trailing_zeros(close))
                    close &= close - uint64(1)
                    other = np.int64(pixels[uint64(partner)])
                    low, high = min(own, other), max(own, other)
                    cells[uint64(n)] = (high * (high - 1) >> 1) + low + n_pairs * (partner >= next_frame)
                    n += low != high
                if n >= _BATCH:
                    for k in range(n):
                        counts[cells[k]] += 1
                    n = 0
    for k in range(n):
        counts[cells[k]] += 1
