"""Numba kernels of the archive. Only `hits_fit` and `values_fit` may be given unchecked arrays."""

from numpy import int16, uint8, uint16, uint32

from kelpiex._raw.frame import COARSE_SHIFT, COUNT_SHIFT, LATE_FINE, PIXEL_BITS, PIXELS, TAPS
from kelpiex._sources.compiling import Array, kernel


@kernel
def _swapped(word: uint32) -> uint32:
    halves = uint32(uint32(word << 16) | word >> 16)
    return uint32((halves & 0x00FF00FF) << 8 | (halves >> 8) & 0x00FF00FF)


@kernel
def _place(pixel: int16) -> int16:
    """Where a pixel comes in its frame: twice its word, plus one for the word's second pixel."""
    return int16((pixel & 0x3E1) | (pixel & 2) << 3 | (pixel & 0x1C) >> 1)


@kernel
def hits_fit(starts: Array, pixel: Array) -> bool:
    """Whether `starts` rise from 0 to the end, and each frame names pixels once each, in wire order."""
    if starts[0] != 0 or starts[-1] != len(pixel):
        return False
    falling = False
    for frame in range(len(starts) - 1):
        falling |= starts[frame] > starts[frame + 1]
    if falling or not len(pixel):
        return not falling
    bits, steps_back = uint16(pixel[0]), uint32(0)
    earlier, later = pixel[:-1], pixel[1:]
    for hit in range(len(later)):
        bits = uint16(bits | uint16(later[hit]))
        steps_back = uint32(steps_back + uint32(_place(later[hit]) <= _place(earlier[hit])))
    # A step back is in order only where a new frame starts.
    allowed = 0
    for frame in range(len(starts) - 1):
        first = starts[frame]
        if 0 < first < starts[frame + 1]:
            allowed += _place(pixel[first]) <= _place(pixel[first - 1])
    return bool(bits < PIXELS and steps_back == allowed)


@kernel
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
            place = _place(pixel[hit])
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
