"""Holds the archive's Numba kernels. Only `hits_fit` and `values_fit` may be given unchecked arrays."""

import numpy as np
from numpy import uint8, uint16, uint32, uint64

from kelpiex._camera.frame import COARSE_SHIFT, COUNT_SHIFT, LATE_FINE, PIXEL_BITS, PIXELS, TAPS
from kelpiex._compat.numba_internals import Array, brief_kernel, kernel


@kernel
def _swapped(word: uint32) -> uint32:
    halves = uint32(uint32(word << 16) | word >> 16)
    return uint32((halves & 0x00FF00FF) << 8 | (halves >> 8) & 0x00FF00FF)


# The casts keep Numba from widening to 64 bits, which would make vector code four times slower.
@kernel
def _place(pixel: uint16) -> uint16:
    """Returns where a pixel comes in its frame: twice its word, plus one for the word's second pixel."""
    line, channel = uint16(pixel & uint16(2)), uint16(pixel & uint16(0x1C))
    return uint16(uint16(pixel & uint16(0x3E1)) | uint16(line << uint16(3)) | uint16(channel >> uint16(1)))


@kernel
def hits_fit(starts: Array, pixel: Array) -> bool:
    """Tests that `starts` rise from 0 to the end, and that each frame names a pixel once, in wire order."""
    wrong = starts[0] != 0 or starts[-1] != len(pixel)
    ends = starts[1:]
    for frame in range(len(ends)):
        wrong |= starts[frame] > ends[frame]
    if wrong or not len(pixel):
        return not wrong
    steps_back = np.empty(len(pixel) + 1, uint8)
    bits, later, its_step = pixel[0], pixel[1:], steps_back[1:]
    for hit in range(len(later)):
        bits = uint16(bits | later[hit])
        its_step[hit] = _place(later[hit]) <= _place(pixel[hit])
    for start in starts:  # only here is a step back in order
        steps_back[uint64(start)] = 0
    any_step = uint8(0)
    for hit in range(len(steps_back)):
        any_step = uint8(any_step | steps_back[hit])
    return bool(bits < PIXELS and not any_step)


@brief_kernel
def values_fit(value: Array, largest: int) -> bool:
    highest = uint16(0)
    for hit in range(len(value)):
        highest = max(highest, uint16(value[hit] - 1))  # zero and less wrap around
    return bool(highest < largest)


@kernel
def toggle_hits(words: Array, starts: Array, pixel: Array, value: Array, counts: bool) -> None:
    """XORs the usual bits of each hit into wire words, which takes hits out of frames or puts them back."""
    for frame in range(len(words)):
        line = words[frame]
        for hit in range(starts[frame], starts[frame + 1]):
            fine = -value[hit] & (TAPS - 1)
            coarse = (value[hit] + fine) // TAPS + (fine < LATE_FINE)
            bits = value[hit] << COUNT_SHIFT if counts else coarse << COARSE_SHIFT | fine
            place = _place(uint16(pixel[hit]))
            line[place >> 1] ^= _swapped(uint32(bits << (PIXEL_BITS * (1 - (place & 1)))))


@kernel
def split_planes(words: Array, planes: Array) -> None:
    """Spreads flat wire words over four planes of bytes. Noise in the low bits then fills the first only."""
    fine, second, first, high = planes[0], planes[1], planes[2], planes[3]
    for i in range(len(words)):
        word = _swapped(words[i])
        fine[i] = uint8((word >> 10) & 0xF0 | word & 0x0F)
        second[i] = uint8(word >> 4)
        first[i] = uint8(word >> 18)
        high[i] = uint8((word >> 24) & 0xFC | (word >> 12) & 0x03)


@kernel
def join_planes(planes: Array, words: Array) -> None:
    fine, second, first, high = planes[0], planes[1], planes[2], planes[3]
    for i in range(len(words)):
        low = uint32((fine[i] & 0xF0) << 10 | fine[i] & 0x0F | second[i] << 4 | first[i] << 18)
        words[i] = _swapped(uint32(low | (high[i] & 0xFC) << 24 | (high[i] & 0x03) << 12))
