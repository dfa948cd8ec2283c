"""Reads raw files, and sums or lists their hits with Numba kernels on the wire words.

The kernels take words (frame, 512) without swapping their bytes. A pixel's place is twice the number of
its word, plus one for the word's second pixel. The constants that they import are fixed by the hardware,
and the tests against NumPy would show a stale one in Numba's cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from numpy import int32, uint32, uint64
from numpy.typing import NDArray

from kelpiex._camera import blocks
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
    WIRE_INDEX,
    WORD_MASK,
    WORDS,
)
from kelpiex._camera.reader import RawFile, word_buffer
from kelpiex._camera.replay import open_frames
from kelpiex._compat.numba_internals import (
    Array,
    count_bits,
    count_halves,
    halves_equal,
    kernel,
    prefetch,
    trailing_zeros,
)
from kelpiex._physics.sensor.bursts import (
    EQUAL_SHARE,
    FEWEST_EQUAL,
    FEWEST_HIGHEST,
    FEWEST_RANDOM,
    suspects_in,
)
from kelpiex._tiles.hits import Hits, Pixels
from kelpiex._tiles.tile import Flags, PixelSums, Stretch

# Kernels work in wire order, which vectorises. This is the pixel at each place.
PIXEL_AT = (2 * np.argsort(WIRE_INDEX)[:, None] + [0, 1]).astype(np.int16).ravel()
_NEVER_SATURATED = np.zeros(PIXELS, np.int64)
SPARE = 4
# A pixel fired if its value is 32 and above (coarse 2 or more, or any count), or 20 to 23 (coarse 1, fine
# 4 to 7). These masks test both pixels of a word, and the bits of each lie in its own half.
_BOTH = 1 << PIXEL_BITS | 1
_HIGH, _MIDDLE, _LATE = (PIXEL_MASK - 31) * _BOTH, 28 * _BOTH, 20 * _BOTH
_FRAMES_IN_A_PIXEL = PIXEL_MASK // SATURATED  # the sum of so many counts fits a pixel's bits
_IDLE = -1
_AHEAD, _LINE_WORDS = 2, 16  # frames that are fetched ahead, and the words of a cache line
_NONE = np.empty(0, np.int64)
_HIGHEST = 7 << PIXEL_BITS - 3
_SUSPECT = FEWEST_EQUAL, EQUAL_SHARE, FEWEST_RANDOM, FEWEST_HIGHEST

# Every pass over the words writes each frame's size: at least its hits without the counts of one, or `_IDLE`.
# It returns this outline of them, the number of idle frames and the largest size, which as a rule clears all.
Outline = tuple[int, int]


class RawReader:
    def __init__(self, counts: bool, lookahead: int) -> None:
        self.length, self._counts = blocks.TILE, counts
        # Once for all files: a Dask worker returns freed memory to the system, and fresh pages are slow.
        self._words = word_buffer(self.length + lookahead)
        self.every_frame = np.arange(len(self._words))
        self.sizes = np.empty(len(self._words), np.int64)
        self._rooms: list[NDArray[np.int16]] = []
        self._positions: dict[bytes, NDArray[np.int16]] = {}
        # What was first asked of the last stretch. The next does that in the pass that screens its frames.
        self.expected: Callable[[_Words], Outline] = _Words.look

    @contextmanager
    def opened(self, file: RawFile) -> Iterator[Callable[[int, int], Stretch]]:
        with open_frames(file) as reader:

            def idle_in_file(start: int, stop: int) -> Flags:
                sizes = np.empty(stop - start, np.int64)
                _size_frames(reader.read(start, stop).view(np.uint32), self._counts, sizes)
                return np.asarray(sizes == _IDLE)

            def read(first: int, n_frames: int) -> Stretch:
                stretch = _Words(reader.read_into(self._words[:n_frames], first), self._counts, self)
                stretch.idle_in_file = idle_in_file
                return stretch

            yield read

    def close(self) -> None:
        """No file stays open."""

    def room(self, number: int) -> NDArray[np.int16]:
        """Returns the buffer for a stretch's list of hits with this number.

        Only the pages that hits reach cost memory.
        """
        if number == len(self._rooms):
            self._rooms.append(np.empty((2, len(self._words) * PIXELS + SPARE), np.int16))
        return self._rooms[number]

    def positions_in(self, pixels: Pixels) -> NDArray[np.int16]:
        """Returns, for each place on the wire, its pixel's position in `pixels`, or -1.

        Every stretch asks for the same.
        """
        if (key := pixels.tobytes()) not in self._positions:
            position = np.full(PIXELS + 1, -1, np.int16)
            position[pixels] = np.arange(len(pixels))
            self._positions[key] = position[PIXEL_AT]
        return self._positions[key]


class _Words(Stretch):
    def __init__(self, words: NDArray[np.uint32], counts: bool, reader: RawReader) -> None:
        self._words, self._counts, self._reader = words.view(np.uint32), counts, reader
        self._sizes = reader.sizes[: len(words)]
        self._lists: dict[int, Hits] = {}  # by the identity of their `pixel_at`, which the reader keeps
        self._sums: PixelSums | None = None

    def hits(self, pixels: Pixels | None = None) -> Hits:
        pixel_at = PIXEL_AT if pixels is None else self._reader.positions_in(pixels)
        if self._reader.expected is _Words.look:
            self._reader.expected = partial(_Words._list, pixel_at=pixel_at)
        if id(pixel_at) not in self._lists:
            self._list(pixel_at, sized=False)
        return self._lists[id(pixel_at)]

    def first_hits(self, n_frames: int, pixels: Pixels | None) -> Hits:
        pixel_at = PIXEL_AT if pixels is None else self._reader.positions_in(pixels)
        if id(pixel_at) in self._lists:
            return super().first_hits(n_frames, pixels)
        starts, (listed, values) = np.empty(n_frames + 1, np.int64), self._reader.room(len(self._lists))
        n = list_hits(self._words[:n_frames], self._counts, pixel_at, starts, listed, values)
        return Hits(starts, listed[:n].copy(), values[:n].copy())

    def pixel_sums(self, frames: NDArray[np.int64]) -> PixelSums:
        if len(frames) < len(self._words):
            return self._sum(frames)[0]
        if self._reader.expected is _Words.look:
            self._reader.expected = _Words._sum_all
        return self._sums or self._sum(frames)[0]

    def suspects(self) -> tuple[Flags | None, NDArray[np.int64]]:
        first_pass, self._reader.expected = self._reader.expected, _Words.look
        n_idle, largest = first_pass(self)
        idle = self._sizes == _IDLE if n_idle else None
        frames = (
            _look_over(self._words, self._sizes, self._counts, *_SUSPECT)
            if largest >= FEWEST_EQUAL
            else _NONE
        )
        if not len(frames):
            return idle, frames
        starts = np.empty(len(frames) + 1, np.int64)
        listed, values = np.empty((2, len(frames) * PIXELS + SPARE), np.int16)
        list_hits(self._words[frames], self._counts, PIXEL_AT, starts, listed, values)
        found = suspects_in(starts, listed, values, counts=self._counts)
        found[:, 0] = frames[found[:, 0]]
        return idle, found

    def look(self) -> Outline:
        """The pass that only screens."""
        return _size_frames(self._words, self._counts, self._sizes)

    def _list(self, pixel_at: NDArray[np.int16], *, sized: bool = True) -> Outline:
        starts, (listed, values) = (
            np.empty(len(self._words) + 1, np.int64),
            self._reader.room(len(self._lists)),
        )
        sizes = self._sizes if sized else _NONE
        n, outline = _list_and_size(self._words, self._counts, pixel_at, starts, listed, values, sizes)
        self._lists[id(pixel_at)] = Hits(starts, listed[:n], values[:n])
        return outline

    def _sum_all(self) -> Outline:
        self._sums, outline = self._sum(self._reader.every_frame[: len(self._words)])
        return outline

    def _sum(self, frames: NDArray[np.int64]) -> tuple[PixelSums, Outline]:
        hits, saturated = np.empty(PIXELS, np.int64), _NEVER_SATURATED
        if self._counts:
            saturated = np.empty(PIXELS, np.int64)
            outline = sum_counts(self._words, frames, self._sizes, PIXEL_AT, hits, saturated)
        else:
            outline = sum_fired(self._words, frames, self._sizes, PIXEL_AT, hits)
        return PixelSums(hits, saturated, outline[0]), outline


def list_hits(
    words: Array, counts: bool, pixel_at: Array, starts: Array, pixels: Array, values: Array
) -> int:
    """Lists the hits of places whose `pixel_at` is not negative, in wire order. Returns their number.

    `pixels` needs `SPARE` entries more.
    """
    return int(_list_and_size(words, counts, pixel_at, starts, pixels, values, _NONE)[0])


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
def _fetch_ahead(flat: Array, first: int, n_words: int) -> None:
    """The processor's own look-ahead stops at the end of each page, which is every second frame."""
    for word in range(0, n_words, _LINE_WORDS):
        prefetch(flat, uint64(first + _AHEAD * WORDS + word))


@kernel
def _large(counts: bool) -> uint32:
    return _swapped(uint32((PIXEL_MASK - (63 if counts else 15)) * _BOTH))


@kernel
def _size_frames(words: Array, counts: bool, sizes: Array) -> Outline:
    flat = words.ravel()
    for frame in range(len(words)):
        _fetch_ahead(flat, frame * WORDS, WORDS)
        size = count_halves(flat, frame * WORDS, _large(counts))
        sizes[frame] = _IDLE if size == 0 and _is_idle(flat, frame * WORDS) else size
    return _outline(sizes)


@kernel
def _outline(sizes: Array) -> Outline:
    n_idle = largest = 0
    for frame in range(len(sizes)):
        n_idle, largest = n_idle + (sizes[frame] == _IDLE), max(largest, sizes[frame])
    return n_idle, largest


@kernel
def _look_over(
    words: Array,
    sizes: Array,
    counts: bool,
    fewest: int,
    share: float,
    fewest_random: int,
    fewest_highest: int,
) -> Array:
    """Returns the frames in which `suspects_in` could find anything.

    Such a frame has many hits, of which most agree in each bit, or some lie at the top of the range. Counts
    of one are no garbage.
    """
    flat, frames, n_found = words.ravel(), np.empty(len(words), np.int64), 0
    highest = _swapped(uint32(_HIGHEST * _BOTH))
    high, middle = _swapped(uint32(_HIGH)), _swapped(uint32(0 if counts else _MIDDLE))
    late, large = _swapped(uint32(_LATE)), _large(counts)
    for frame in range(len(words)):
        n_judged, n_highest = sizes[frame], 0
        if n_judged >= fewest_random:
            for first in range(frame * WORDS, (frame + 1) * WORDS, 32):
                n_highest += count_bits(halves_equal(flat, first, highest, highest))
        agree = n_judged >= fewest
        for bit in (5, 6, 7) if counts else (5, 4, 2):
            if not agree:
                break
            mask, n_hits, n_large, n_zeros = _swapped(uint32(_BOTH << bit)), 0, 0, 0
            for first in range(frame * WORDS, (frame + 1) * WORDS, 32):
                hits = ~halves_equal(flat, first, high, 0) | halves_equal(flat, first, middle, late)
                judged = hits & ~halves_equal(flat, first, large, 0)
                n_hits += count_bits(hits)
                n_large += count_bits(judged)
                n_zeros += count_bits(judged & halves_equal(flat, first, mask, 0))
            agree = max(n_zeros, n_large - n_zeros) >= max(fewest, share * n_hits)
        if agree or n_highest >= fewest_highest:
            frames[n_found] = frame
            n_found += 1
    return frames[:n_found]


@kernel
def sum_fired(words: Array, frames: Array, sizes: Array, pixel_at: Array, hits: Array) -> Outline:
    """Counts each pixel's hits in fewer than 2**16 frames."""
    both, flat = np.zeros(WORDS, uint32), words.ravel()
    for number, frame in enumerate(frames):
        _fetch_ahead(flat, frame * WORDS, WORDS)
        total = uint32(0)
        for i in range(WORDS):
            word = _swapped(flat[uint64(frame * WORDS + i)])
            # The addition sets the top bit of each half that is not zero.
            has_high = uint32(uint32(word & _HIGH) + 0x7FFF7FFF)
            is_not_late = uint32(uint32(word & _MIDDLE ^ _LATE) + 0x7FFF7FFF)
            fired = uint32(uint32(uint32(has_high | ~is_not_late) >> 15) & 0x00010001)
            both[i] += fired
            total = uint32(total + fired)
        is_idle = total == 0 and _is_idle(flat, frame * WORDS)
        sizes[number] = _IDLE if is_idle else (total >> 16) + (total & 0xFFFF)
    for i in range(WORDS):
        hits[pixel_at[2 * i]], hits[pixel_at[2 * i + 1]] = both[i] >> 16, both[i] & 0xFFFF
    return _outline(sizes[: len(frames)])


@kernel
def sum_counts(
    words: Array, frames: Array, sizes: Array, pixel_at: Array, hits: Array, saturated: Array
) -> Outline:
    both, left, right = np.zeros(WORDS, uint32), np.zeros(WORDS, uint32), np.zeros(WORDS, uint32)
    one_more, flat = uint32(0), words.ravel()
    for start in range(0, len(frames), _FRAMES_IN_A_PIXEL):
        for number in range(start, min(start + _FRAMES_IN_A_PIXEL, len(frames))):
            frame, bits = frames[number], uint32(0)
            _fetch_ahead(flat, frame * WORDS, WORDS)
            for i in range(WORDS):
                word = _swapped(flat[uint64(frame * WORDS + i)])
                counts = uint32(uint32(word >> COUNT_SHIFT) & SATURATED * _BOTH)
                both[i] += counts
                bits = uint32(bits | counts)
            one_more = uint32(one_more | uint32(bits + _BOTH))  # carries if a count may be saturated
            if bits & ~_BOTH:
                sizes[number] = count_halves(flat, frame * WORDS, _large(True))
            else:
                sizes[number] = _IDLE if bits == 0 and _is_idle(flat, frame * WORDS) else 0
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
    return _outline(sizes[: len(frames)])


@kernel
def _list_and_size(
    words: Array, counts: bool, pixel_at: Array, starts: Array, pixels: Array, values: Array, sizes: Array
) -> tuple[int, Outline]:
    """`sizes` may be empty.

    It first takes the places, several at a time whether or not there are so many, since a test for each
    would often be mispredicted.
    """
    wanted = np.zeros(PIXELS // 64, uint64)
    for i in range(PIXELS):
        wanted[i >> 6] |= uint64(pixel_at[i] >= 0) << uint64(i & 63)
    groups, flat = np.flatnonzero(wanted), words.ravel()
    high, middle = _swapped(uint32(_HIGH)), _swapped(uint32(0 if counts else _MIDDLE))
    late = _swapped(uint32(_LATE))
    n, hits_are_size = 0, not counts and pixel_at.min() >= 0
    for frame in range(len(words)):
        starts[frame], line = n, frame * WORDS
        size = 0
        if len(sizes) and not hits_are_size:
            _fetch_ahead(flat, line, WORDS)
            size = count_halves(flat, line, _large(counts))
        for group in groups:
            first = line + 32 * group
            _fetch_ahead(flat, first, 32)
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
        if len(sizes):
            size = n - starts[frame] if hits_are_size else size
            sizes[frame] = _IDLE if size == 0 and _is_idle(flat, line) else size
    starts[len(words)] = n
    return n, _outline(sizes)
