"""Numba kernels on tiles of wire words (frame, 512), read without swapping their bytes.

Numba's cache notices changes to this file alone, and freezes the constants imported here. They
are fixed by the hardware; the tests that compare these kernels with NumPy would show a stale one.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import int32, uint32, uint64

from kelpiex._raw.frame import (
    COARSE_SHIFT,
    COUNT_SHIFT,
    FINE_MASK,
    IDLE_WORDS,
    LATE_FINE,
    PIXEL_BITS,
    PIXEL_MASK,
    PIXELS,
    SATURATED,
    TAPS,
    WORD_MASK,
    WORDS,
)

Array = np.ndarray[Any, Any]
# A pixel fired if its value is 20 to 23 (coarse 1, fine 4 to 7), or 32 and above (coarse 2 or more).
_FIRED_GROUPS = 1 << 20 // 4 | 1 << 32 // 4


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no cache folder is writable
        return numba.njit(nogil=True)(function)


# The casts keep Numba from widening to 64 bits, which would halve the speed of vector code.
@kernel
def _swapped(word: uint32) -> uint32:
    return (
        uint32(word << 24) | uint32((word & 0xFF00) << 8) | uint32((word >> 8) & 0xFF00) | uint32(word >> 24)
    )


@kernel
def _pixel(word: uint32, side: int) -> int32:
    return int32((_swapped(word) >> (PIXEL_BITS * (1 - side))) & PIXEL_MASK)


@kernel
def _code(pixel: int32) -> int32:
    fine = int32(pixel & FINE_MASK)
    return int32(TAPS * int32((pixel >> COARSE_SHIFT) - (fine < LATE_FINE)) - fine)


@kernel
def _fired(pixel: int32) -> int32:
    """`_code(pixel) > 0` in fewer steps, looked up by group of four values."""
    return int32((uint32(_FIRED_GROUPS) >> uint32(min(uint32(pixel >> 2), uint32(8)))) & 1)


@kernel
def _count_idle(words: Array) -> int:
    idle = 0
    used = _swapped(uint32(WORD_MASK))
    for frame in range(len(words)):
        first = uint32(words[frame, 0] & used)
        if first != _swapped(uint32(IDLE_WORDS[0])) and first != _swapped(uint32(IDLE_WORDS[1])):
            continue
        different = uint32(0)
        for part in range(WORDS // 128):
            stretch = words[frame, 128 * part : 128 * (part + 1)]
            for i in range(128):
                different = uint32(different | uint32(stretch[i] ^ first))
            if different & used:
                break
        idle += (different & used) == 0
    return idle


@kernel
def add_fired(words: Array, hits: Array) -> int:
    """`hits` is (2, 512), in wire order. Returns the idle frames, which saves taking the GIL again."""
    left, right = np.zeros(WORDS, int32), np.zeros(WORDS, int32)
    for frame in range(len(words)):
        line = words[frame]
        for i in range(WORDS):
            left[i] += _fired(_pixel(line[i], 0))
            right[i] += _fired(_pixel(line[i], 1))
    hits[0] += left
    hits[1] += right
    return _count_idle(words)


@kernel
def add_counts(words: Array, hits: Array, saturated: Array) -> int:
    """Both are (2, 512), in wire order. Returns the idle frames."""
    left, right = np.zeros(WORDS, int32), np.zeros(WORDS, int32)
    largest = int32(0)
    for frame in range(len(words)):
        line = words[frame]
        for i in range(WORDS):
            first, second = int32(_pixel(line[i], 0) >> COUNT_SHIFT), int32(_pixel(line[i], 1) >> COUNT_SHIFT)
            left[i] += first
            right[i] += second
            largest = max(largest, max(first, second))
    hits[0] += left
    hits[1] += right
    for frame in range(len(words) if largest == SATURATED else 0):
        for side in range(2):
            for i in range(WORDS):
                saturated[side, i] += _pixel(words[frame, i], side) >> COUNT_SHIFT == SATURATED
    return _count_idle(words)


@kernel
def add_squared_counts(words: Array, squares: Array) -> None:
    for frame in range(len(words)):
        line = words[frame]
        for side in range(2):
            sums = squares[side]
            for i in range(WORDS):
                count = int32(_pixel(line[i], side) >> COUNT_SHIFT)
                sums[i] += int32(count * count)


@kernel
def list_hits(words: Array, pixel_of: Array, starts: Array, pixels: Array, codes: Array) -> int:
    """Lists every hit: those of frame f are at starts[f] to starts[f + 1]. Returns their number.

    Vector code flags the hits of a frame, so that the branching part sees only those.
    """
    flags = np.empty(WORDS, np.uint8)
    groups = flags.view(uint64)
    occupied = np.empty(len(groups) + 1, np.int64)
    n = 0
    for frame in range(len(words)):
        starts[frame] = n
        line = words[frame]
        for i in range(WORDS):
            flags[i] = _fired(_pixel(line[i], 0)) + 2 * _fired(_pixel(line[i], 1))
        n_occupied = 0
        for group in range(len(groups)):
            occupied[n_occupied] = group
            n_occupied += groups[group] != 0
        for k in range(n_occupied):
            group = occupied[k]
            bits = groups[group]
            while bits:
                bit = np.int64(trailing_zeros(bits))  # type: ignore[call-arg]
                bits &= bits - uint64(1)
                i, side = 8 * group + (bit >> 3), bit & 1
                pixels[n] = pixel_of[side, i]
                codes[n] = _code(_pixel(line[i], side))
                n += 1
    starts[len(words)] = n
    return n


@kernel
def add_events(cells: Array, counts: Array, full: int) -> int:
    """Adds one to each cell, until it meets one that is full. Returns how many it added."""
    for n, cell in enumerate(cells):
        if counts[cell] == full:
            return n
        counts[cell] += 1
    return len(cells)


@kernel
def add_codes(pixels: Array, codes: Array, low: Array, carried: Array) -> int:
    """The cells are flat (code, pixel). Returns the largest code.

    A count is `low + carried`. Bytes keep the histogram in the cache, and rarely carry.
    """
    largest = 0
    for hit in range(len(codes)):
        cell = codes[hit] * PIXELS + pixels[hit]
        low[cell] += 1
        if low[cell] == 0:
            carried[cell] += 256
        largest = max(largest, codes[hit])
    return largest


@kernel
def _group_hits(
    words: Array, n_own: int, places: Array, times: Array, seen: Array
) -> tuple[Array, Array, Array]:
    """The hits of a few pixels, each at (side, word): starts by frame, pixel in the group, time."""
    starts = np.empty(len(words) + 1, np.int64)
    members = np.empty(len(words) * len(places) + 1, int32)
    codes = np.empty(len(members), int32)
    n = 0
    for frame in range(len(words)):
        starts[frame] = n
        line = words[frame]
        for member in range(len(places)):
            members[n] = member
            codes[n] = _code(_pixel(line[places[member, 1]], places[member, 0]))
            n += codes[n] > 0
    starts[len(words)] = n
    hit_times = np.empty(n)
    for hit in range(n):
        hit_times[hit] = times[min(members[hit], len(times) - 1), codes[hit]]
    for hit in range(starts[n_own]):
        seen[codes[hit]] += 1
    return starts, members, hit_times


@kernel
def list_differences(
    words: Array,
    n_own: int,
    places_a: Array,
    places_b: Array,
    times_a: Array,
    times_b: Array,
    pair_of: Array,
    width: float,
    half: int,
    period: float,
    frames: Array,
    outside: Array,
    seen: Array,
) -> Array:
    """The flat (lag, pair, delta) index of each difference whose A is in the first `n_own` frames."""
    n_lags, n_pairs = outside.shape
    starts_a, members_a, hits_a = _group_hits(words[:n_own], n_own, places_a, times_a, seen)
    starts_b, members_b, hits_b = _group_hits(words, n_own, places_b, times_b, seen)
    for lag in range(n_lags):
        frames[lag] += max(0, min(n_own, len(words) - lag))
    most = 0
    for frame in range(n_own):
        partners = starts_b[min(frame + n_lags, len(words))] - starts_b[frame]
        most += min((starts_a[frame + 1] - starts_a[frame]) * partners, n_lags * n_pairs)

    cells = np.empty(most, np.int64)
    n = 0
    for frame in range(n_own):
        for a in range(starts_a[frame], starts_a[frame + 1]):
            for lag in range(min(n_lags, len(words) - frame)):
                for b in range(starts_b[frame + lag], starts_b[frame + lag + 1]):
                    pair = pair_of[members_a[a], members_b[b]]
                    if pair < 0:
                        continue
                    delta = hits_b[b] - hits_a[a]
                    if period:
                        delta -= period * np.floor(delta / period + 0.5)
                    offset = np.floor(delta / width + 0.5)
                    if abs(offset) <= half:  # false for the NaN of a code with no time
                        cells[n] = (lag * n_pairs + pair) * (2 * half + 1) + half + np.int64(offset)
                        n += 1
                    else:
                        outside[lag, pair] += 1
    return cells[:n]
