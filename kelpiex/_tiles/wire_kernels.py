"""Numba kernels on wire words (frame, 512), read without swapping their bytes.

A pixel's place is twice the number of its word, plus one for the word's second pixel.
The constants imported here are fixed by the hardware; the tests against NumPy would show a stale one.
"""

import numpy as np
from numpy import int32, uint32, uint64

from kelpiex._camera.frame import (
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
from kelpiex._compat.numba_internals import Array, count_bits, halves_equal, kernel, trailing_zeros

SPARE = 4
# A pixel fired if its value is 32 and above (coarse 2 or more, or any count), or 20 to 23 (coarse 1, fine
# 4 to 7). These masks test both pixels of a word, and the bits of each lie in its own half.
_BOTH = 1 << PIXEL_BITS | 1
_HIGH, _MIDDLE, _LATE = (PIXEL_MASK - 31) * _BOTH, 28 * _BOTH, 20 * _BOTH
_FRAMES_IN_A_PIXEL = PIXEL_MASK // SATURATED  # the sum of so many counts fits a pixel's bits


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
def _is_idle(flat: Array, start: int) -> bool:
    used = _swapped(uint32(WORD_MASK))
    first = uint32(flat[uint64(start)] & used)
    is_idle = (first == _swapped(uint32(IDLE_WORDS[0]))) | (first == _swapped(uint32(IDLE_WORDS[1])))
    for part in range(start, start + WORDS, 128):
        if not is_idle:
            break
        equal = ~uint64(0)
        for group in range(4):
            equal &= halves_equal(flat, part + 32 * group, used, first)
        is_idle = equal == ~uint64(0)
    return bool(is_idle)


@kernel
def sum_fired(words: Array, frames: Array, pixel_at: Array, hits: Array) -> int:
    """Of fewer than 2**16 frames. Returns the idle ones, which saves taking the GIL again."""
    both, flat, n_idle = np.zeros(WORDS, uint32), words.ravel(), 0
    for frame in frames:
        for i in range(WORDS):
            word = _swapped(flat[uint64(frame * WORDS + i)])
            # The addition sets the top bit of each half that is not zero.
            has_high = uint32(uint32(word & _HIGH) + 0x7FFF7FFF)
            is_not_late = uint32(uint32(word & _MIDDLE ^ _LATE) + 0x7FFF7FFF)
            both[i] += uint32(uint32(has_high | ~is_not_late) >> 15) & 0x00010001
        n_idle += _is_idle(flat, frame * WORDS)
    for i in range(WORDS):
        hits[pixel_at[2 * i]], hits[pixel_at[2 * i + 1]] = both[i] >> 16, both[i] & 0xFFFF
    return n_idle


@kernel
def sum_counts(words: Array, frames: Array, pixel_at: Array, hits: Array, saturated: Array) -> int:
    """Returns the idle frames."""
    both, left, right = np.zeros(WORDS, uint32), np.zeros(WORDS, uint32), np.zeros(WORDS, uint32)
    one_more, flat, n_idle = uint32(0), words.ravel(), 0
    for start in range(0, len(frames), _FRAMES_IN_A_PIXEL):
        for frame in frames[start : start + _FRAMES_IN_A_PIXEL]:
            for i in range(WORDS):
                word = _swapped(flat[uint64(frame * WORDS + i)])
                counts = uint32(uint32(word >> COUNT_SHIFT) & SATURATED * _BOTH)
                both[i] += counts
                one_more = uint32(one_more | uint32(counts + _BOTH))
            n_idle += _is_idle(flat, frame * WORDS)
        for i in range(WORDS):
            left[i] += both[i] >> PIXEL_BITS
            right[i] += both[i] & PIXEL_MASK
            both[i] = 0
    for i in range(WORDS):
        hits[pixel_at[2 * i]], hits[pixel_at[2 * i + 1]] = left[i], right[i]
    saturated[:] = 0
    for frame in frames[: len(frames) if one_more & (SATURATED + 1) * _BOTH else 0]:
        for side in range(2):
            for i in range(WORDS):
                saturated[pixel_at[2 * i + side]] += _pixel(words[frame, i], side) >> COUNT_SHIFT == SATURATED
    return n_idle


@kernel
def list_hits(
    words: Array, counts: bool, pixel_at: Array, starts: Array, pixels: Array, values: Array
) -> int:
    """Lists the hits of places whose `pixel_at` is not negative, in wire order. Returns their number.

    `pixels` needs `SPARE` entries more. It first takes the places, several at a time whether or not
    there are so many, since a test for each would often be mispredicted.
    """
    wanted = np.zeros(PIXELS // 64, uint64)
    for i in range(PIXELS):
        wanted[i >> 6] |= uint64(pixel_at[i] >= 0) << uint64(i & 63)
    groups, flat = np.flatnonzero(wanted), words.ravel()
    high, middle = _swapped(uint32(_HIGH)), _swapped(uint32(0 if counts else _MIDDLE))
    late = _swapped(uint32(_LATE))
    n = 0
    for frame in range(len(words)):
        starts[frame], line = n, frame * WORDS
        for group in groups:
            first = line + 32 * group
            bits = ~halves_equal(flat, first, high, 0) | halves_equal(flat, first, middle, late)
            bits &= wanted[uint64(group)]
            end = n + count_bits(bits)
            while True:
                for k in range(SPARE):
                    pixels[uint64(n + k)] = uint64(64 * group) + trailing_zeros(bits)
                    bits &= bits - uint64(1)
                n += SPARE
                if n >= end:
                    break
            n = end
        for hit in range(uint64(starts[frame]), uint64(n)):
            place = pixels[hit]
            value = _pixel(flat[uint64(line + (place >> 1))], place & 1)
            pixels[hit] = pixel_at[uint64(place)]
            values[hit] = value >> COUNT_SHIFT if counts else _code(value)
    starts[len(words)] = n
    return n
