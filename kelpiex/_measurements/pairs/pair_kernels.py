"""The Numba kernels of the sums over all pixel pairs."""

from typing import Any

import numpy as np
from numpy import int64, uint8, uint32, uint64

from kelpiex._sources.compiling import Array, count_bits, kernel, trailing_zeros, within

NO_PHASE = 1  # real phases are even
_BATCH = 8192
_AT_A_TIME = 7  # cells are listed whether or not there are so many: a test for each would be mispredicted
_SHIFTED = 2**15  # a listed cell is `pixel << 16 | other`, and has this bit if their frames differ
_FEW_HITS, _SAMPLED = 8, 8  # the spectrum takes every frame of few hits, and one in eight of the others


@kernel
def with_phases(starts: Array, pixel: Array, code: Array, phases: Array) -> tuple[Array, Array, Array]:
    """The hits that have a time, with spare places at the end. `phases` is (pixel, code), or one row."""
    new_pixel, phase = np.empty(len(pixel) + 128, uint32), np.empty(len(pixel) + 128, uint32)
    before = np.empty(len(pixel) + 1, uint32)
    table, step, n = phases.ravel(), phases.shape[1] * (len(phases) > 1), 0
    for hit in range(uint64(len(pixel))):
        own = table[uint64(pixel[hit] * step + code[hit])]
        before[hit], new_pixel[uint64(n)], phase[uint64(n)] = n, pixel[hit], own
        n += own != NO_PHASE
    before[-1], new_pixel[n:], phase[n:] = n, 0, 0
    return before[starts].astype(int64), new_pixel, phase


@kernel
def _count(cells: Array, n: int, low: Array, carried: Array) -> None:
    """Folds the cells into the triangle first, which then fits the cache. The casts allow vector code."""
    n_pairs = uint32(len(low) // 2)
    for k in range(uint64(n)):
        pixel, other = uint32(cells[k] >> 16), uint32(cells[k] & (_SHIFTED - 1))
        high = max(pixel, other)
        pair = uint32(uint32(high * uint32(high - 1)) >> 1) + min(pixel, other)
        cell = uint32(pair + (n_pairs if cells[k] & _SHIFTED else uint32(0)))
        cells[k] = cell if pixel != other else uint32(2 * n_pairs)
    for k in range(uint64(n)):
        cell = cells[k]
        low[cell] = count = uint8(low[cell] + 1)
        if count == 0:
            carried[cell] += 256


@kernel
def add_same_frame(
    starts: Array, pixel: Array, n_own: int, n_pixels: int, low: Array, carried: Array
) -> None:
    """Counts every two hits of a frame into flat (pixel, other).

    A count is `low + carried`, because bytes stay in the cache.
    """
    for frame in range(n_own):
        stop = uint64(starts[frame + 1])
        for hit in range(uint64(starts[frame]), stop):
            row = uint64(pixel[hit] * n_pixels)
            for other in range(hit + uint64(1), stop):
                cell = row + pixel[other]
                low[cell] = count = uint8(low[cell] + 1)
                if count == 0:
                    carried[cell] += 256


@kernel
def add_close(
    starts: Array,
    pixel: Array,
    phase: Array,
    n_own: int,
    n_pixels: int,
    window: int,
    max_lag: int,
    low: Array,
    carried: Array,
) -> None:
    """Counts close hits into flat (2, pair): in one frame, and 1 to `max_lag` frames apart.

    One more cell takes each pixel with itself. The hits that can partner a hit follow it in the list, and
    are compared 64 at a time. Cells are counted in batches, in which their cache misses overlap.
    """
    span = uint32(2 * window)
    cells, n = np.empty(_BATCH + 64 * (n_pixels + 1), uint32), 0
    columns = pixel + uint32(_SHIFTED)
    for frame in range(n_own):
        start, next_frame = starts[frame], starts[frame + 1]
        stop = starts[min(frame + max_lag + 1, len(starts) - 1)]
        for hit in range(uint64(start), uint64(next_frame)):
            columns[hit] = pixel[hit]
        for first in range(start, stop, 64):
            others = ~uint64(0) >> uint64(max(0, first + 64 - stop))
            for hit in range(start, min(next_frame, first + 63)):
                later = ~uint64(0) << uint64(max(0, hit + 1 - first))
                close = within(phase, first, uint32(phase[uint64(hit)] - uint32(window)), span)
                close &= others & later
                row, end = uint32(pixel[uint64(hit)] << 16), n + count_bits(close)
                while True:
                    for k in range(_AT_A_TIME):
                        cells[uint64(n + k)] = row + columns[uint64(first) + trailing_zeros(close)]
                        close &= close - uint64(1)
                    n += _AT_A_TIME
                    if n >= end:
                        break
                n = end
            if n >= _BATCH:
                _count(cells, n, low, carried)
                n = 0
    _count(cells, n, low, carried)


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
