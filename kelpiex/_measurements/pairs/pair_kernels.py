"""The Numba kernels of the sums over all pixel pairs, apart from `counting_kernels`."""

from typing import Any

import numpy as np
from numpy import int64, uint32, uint64

from kelpiex._compat.numba_internals import LANES, Array, kernel

NO_PHASE = 1  # real phases are even
_FEW_HITS, _SAMPLED = 8, 8  # the spectrum takes every frame of few hits, and one in eight of the others


@kernel
def with_phases(starts: Array, pixel: Array, code: Array, phases: Array) -> tuple[Array, Array, Array]:
    """The hits that have a time, with spare places at the end. `phases` is (pixel, code), or one row."""
    new_pixel, phase = np.empty(len(pixel) + LANES, uint32), np.empty(len(pixel) + LANES, uint32)
    before = np.empty(len(pixel) + 1, uint32)
    table, step, n = phases.ravel(), phases.shape[1] * (len(phases) > 1), 0
    for hit in range(uint64(len(pixel))):
        own = table[uint64(pixel[hit] * step + code[hit])]
        before[hit], new_pixel[uint64(n)], phase[uint64(n)] = n, pixel[hit], own
        n += own != NO_PHASE
    before[-1], new_pixel[n:], phase[n:] = n, 0, 0
    return before[starts].astype(int64), new_pixel, phase


@kernel
def count_shifted(starts: Array, pixel: Array, n_own: int, n_pixels: int, max_lag: int) -> int:
    """The pairs of hits of different pixels that are 1 to `max_lag` frames apart."""
    ahead = np.zeros(n_pixels, int64)  # each pixel's hits in the frames that follow
    n_pairs, last = 0, len(starts) - 1
    for hit in range(uint64(starts[0]), uint64(starts[min(max_lag, last)])):
        ahead[pixel[hit]] += 1
    for frame in range(n_own):
        start, next_frame, stop = starts[frame], starts[frame + 1], starts[min(frame + max_lag + 1, last)]
        for hit in range(uint64(starts[min(frame + max_lag, last)]), uint64(stop)):
            ahead[pixel[hit]] += 1
        for hit in range(uint64(start), uint64(next_frame)):
            ahead[pixel[hit]] -= 1
            n_pairs += stop - next_frame - ahead[pixel[hit]]
    return n_pairs


@kernel
def add_spectrum(
    starts: Array, phase: Array, n_own: int, first: int, bins_a_turn: int, spectrum: Array
) -> None:
    """The size of the time differences within a frame, over all pairs. It only has to show a shape."""
    for frame in range(n_own):
        if starts[frame + 1] - starts[frame] <= _FEW_HITS or (first + frame) % _SAMPLED == 0:
            for hit in range(starts[frame], starts[frame + 1]):
                for other in range(uint64(hit + 1), uint64(starts[frame + 1])):
                    size: Any = abs(int64(np.int32(phase[other] - phase[hit])))
                    spectrum[min((size * bins_a_turn + 2**31) >> 32, len(spectrum) - 1)] += 1


@kernel
def bin_by_time(by_code: Array, phases: Array, bins_a_turn: int, by_time: Array) -> int:
    """Adds counts of (code, pixel) to (pixel, time bin). Returns those that have no time."""
    untimed, n_pixels = 0, by_code.shape[1]
    for first in range(0, n_pixels, 8):  # a cache line of pixels
        for code in range(len(by_code)):
            for pixel in range(first, min(first + 8, n_pixels)):
                phase = phases[min(pixel, len(phases) - 1), code]
                time_bin = int64(phase) * bins_a_turn >> 32
                if phase == NO_PHASE:
                    untimed += by_code[code, pixel]
                elif time_bin < by_time.shape[1]:
                    by_time[pixel, time_bin] += by_code[code, pixel]
    return untimed


@kernel
def add_products(
    starts: Array, pixel: Array, count: Array, n_own: int, max_lag: int, products: Array
) -> None:
    """`products` is (2, pair): of two pixels' counts in one frame, and 1 to `max_lag` frames apart."""
    for frame in range(n_own):
        next_frame, stop = starts[frame + 1], starts[min(frame + max_lag + 1, len(starts) - 1)]
        for hit in range(starts[frame], next_frame):
            for other in range(hit + 1, stop):
                low, high = int64(min(pixel[hit], pixel[other])), int64(max(pixel[hit], pixel[other]))
                if low != high:
                    products[int64(other >= next_frame), high * (high - 1) // 2 + low] += (
                        int64(count[hit]) * count[other]
                    )
