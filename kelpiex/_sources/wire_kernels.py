"""Numba kernels on wire words (frame, 512), read without swapping their bytes.

The constants imported here are fixed by the hardware; the tests against NumPy would show a stale one.
"""

import numpy as np
from numpy import int32, uint32, uint64

from kelpiex._raw.frame import (
    COARSE_SHIFT,
    COUNT_SHIFT,
    FINE_MASK,
    IDLE_WORDS,
    LATE_FINE,
    PIXEL_BITS,
    PIXEL_MASK,
    SATURATED,
    TAPS,
    WORD_MASK,
    WORDS,
)
from kelpiex._sources.compiling import Array, kernel, trailing_zeros

# A pixel fired if its value is 20 to 23 (coarse 1, fine 4 to 7), or 32 and above (coarse 2 or more).
_FIRED_GROUPS = 1 << 20 // 4 | 1 << 32 // 4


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
def _count_idle(words: Array, frames: Array) -> int:
    idle = 0
    used = _swapped(uint32(WORD_MASK))
    for frame in frames:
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
def sum_fired(words: Array, frames: Array, pixel_of: Array, hits: Array) -> int:
    """Returns the idle frames, which saves taking the GIL again. `pixel_of` is (side, word)."""
    left, right = np.zeros(WORDS, int32), np.zeros(WORDS, int32)
    for frame in frames:
        line = words[frame]
        for i in range(WORDS):
            left[i] += _fired(_pixel(line[i], 0))
            right[i] += _fired(_pixel(line[i], 1))
    for i in range(WORDS):
        hits[pixel_of[0, i]], hits[pixel_of[1, i]] = left[i], right[i]
    return _count_idle(words, frames)


@kernel
def sum_counts(words: Array, frames: Array, pixel_of: Array, hits: Array, saturated: Array) -> int:
    """Returns the idle frames."""
    left, right = np.zeros(WORDS, int32), np.zeros(WORDS, int32)
    largest = int32(0)
    for frame in frames:
        line = words[frame]
        for i in range(WORDS):
            first, second = int32(_pixel(line[i], 0) >> COUNT_SHIFT), int32(_pixel(line[i], 1) >> COUNT_SHIFT)
            left[i] += first
            right[i] += second
            largest = max(largest, max(first, second))
    for i in range(WORDS):
        hits[pixel_of[0, i]], hits[pixel_of[1, i]] = left[i], right[i]
    saturated[:] = 0
    for frame in frames[: len(frames) if largest == SATURATED else 0]:
        for side in range(2):
            for i in range(WORDS):
                saturated[pixel_of[side, i]] += _pixel(words[frame, i], side) >> COUNT_SHIFT == SATURATED
    return _count_idle(words, frames)


@kernel
def list_hits(
    words: Array, counts: bool, pixel_of: Array, starts: Array, pixels: Array, values: Array
) -> int:
    """Lists the hits of pixels whose `pixel_of` is not negative, in wire order. Returns their number.

    Vector code flags the hits of a frame, so that the branching part sees only those.
    """
    flags = np.empty(WORDS, np.uint8)
    groups = flags.view(uint64)
    occupied = np.empty(len(groups) + 1, np.int64)
    wanted = np.empty(WORDS, np.uint8)
    for i in range(WORDS):
        wanted[i] = (pixel_of[0, i] >= 0) + 2 * (pixel_of[1, i] >= 0)
    wanted_groups = wanted.view(uint64)
    n = 0
    for frame in range(len(words)):
        starts[frame] = n
        line = words[frame]
        if counts:
            for i in range(WORDS):
                flags[i] = (_pixel(line[i], 0) >> COUNT_SHIFT > 0) + 2 * (
                    _pixel(line[i], 1) >> COUNT_SHIFT > 0
                )
        else:
            for i in range(WORDS):
                flags[i] = _fired(_pixel(line[i], 0)) + 2 * _fired(_pixel(line[i], 1))
        n_occupied = 0
        for group in range(len(groups)):
            occupied[n_occupied] = group
            n_occupied += groups[group] & wanted_groups[group] != 0
        for k in range(n_occupied):
            group = occupied[k]
            bits = groups[group] & wanted_groups[group]
            while bits:
                bit = np.int64(trailing_zeros(bits))
                bits &= bits - uint64(1)
                word, side = uint64(8 * group + (bit >> 3)), bit & 1
                value = _pixel(line[word], side)
                pixels[uint64(n)] = pixel_of[uint64(side), word]
                values[uint64(n)] = value >> COUNT_SHIFT if counts else _code(value)
                n += 1
    starts[len(words)] = n
    return n


@kernel
def list_few_codes(
    words: Array, wanted: Array, place_of: Array, starts: Array, pixels: Array, codes: Array
) -> int:
    """Like `list_hits`, but it looks only at the `wanted` pixels. `place_of` gives their (side, word)."""
    members, sides, places = np.empty((3, len(wanted)), np.int64)
    n_members = 0
    for member, pixel in enumerate(wanted):
        members[n_members], sides[n_members], places[n_members] = (
            member,
            place_of[pixel, 0],
            place_of[pixel, 1],
        )
        n_members += pixel >= 0
    n = 0
    for frame in range(len(words)):
        starts[frame] = n
        line = words[frame]
        for k in range(n_members):
            code = _code(_pixel(line[uint64(places[k])], sides[k]))
            pixels[uint64(n)], codes[uint64(n)] = members[k], code
            n += code > 0
    starts[len(words)] = n
    return n
