"""The Numba kernel of the search over all pixel pairs."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import int32, uint32, uint64

from kelpiex._fold.kernels import Array, kernel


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
    """`counts` is (2, pair): in one frame, and 1 to `max_lag` frames apart.

    The hits that can partner a hit follow it in the list. Vector code flags the close ones, so
    that the branching part sees only those.
    """
    flags = np.zeros(64, np.uint8)
    groups = flags.view(uint64)
    # Vector code runs in whole blocks of 64, past the last partner; the surplus flags are masked.
    padded = np.zeros(len(times) + 64, int32)
    padded[: len(times)] = times
    span = uint32(2 * window)
    for frame in range(n_own):
        next_frame, stop = starts[frame + 1], starts[min(frame + max_lag + 1, len(starts) - 1)]
        for hit in range(starts[frame], next_frame):
            own, earliest = np.int64(pixels[hit]), int32(times[hit] - window)
            for first in range(hit + 1, stop, 64):
                block = padded[first : first + 64]
                for i in range(64):
                    flags[i] = uint32(block[i] - earliest) <= span
                bits = uint64(0)
                for group in range(8):
                    # The product gathers the low bits of eight bytes in the top byte.
                    bits |= ((groups[group] * uint64(0x0102040810204080)) >> uint64(56)) << uint64(8 * group)
                bits &= ~uint64(0) >> uint64(max(0, first + 64 - stop))
                while bits:
                    partner = first + np.int64(trailing_zeros(bits))  # type: ignore[call-arg]
                    bits &= bits - uint64(1)
                    other = np.int64(pixels[uint64(partner)])
                    low, high = min(own, other), max(own, other)
                    pair = uint64((high * (high - 1) >> 1) + low) * uint64(low != high)
                    counts[uint64(partner >= next_frame), pair] += uint32(low != high)
