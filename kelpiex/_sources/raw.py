"""Stretches of raw files, summed and listed straight from their wire words."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from kelpiex._raw import blocks
from kelpiex._raw.frame import PIXELS, WIRE_INDEX, WORDS
from kelpiex._raw.reader import RawFile, word_buffer
from kelpiex._raw.replay import open_frames
from kelpiex._sources import wire_kernels
from kelpiex._sources.hits import Hits, Pixels
from kelpiex._sources.tile import PixelSums, Stretch

# Kernels work in wire order (side, word), which vectorises. These tables translate.
_PLACE_OF = np.stack([np.arange(PIXELS) % 2, WIRE_INDEX.repeat(2)], axis=1)
PIXEL_OF = np.empty((2, WORDS), np.int16)
PIXEL_OF[*_PLACE_OF.T] = np.arange(PIXELS)
_NEVER_SATURATED = np.zeros(PIXELS, np.int64)
_FEW_PIXELS = 48  # up to here, testing each is quicker than flagging the whole frame


class RawReader:
    def __init__(self, counts: bool, lookahead: int) -> None:
        self.length, self._counts = blocks.TILE, counts
        # Once for all files: a Dask worker returns freed memory to the system, and fresh pages are slow.
        self._words = word_buffer(self.length + lookahead)
        self._rooms: list[NDArray[np.int16]] = []

    @contextmanager
    def opened(self, file: RawFile) -> Iterator[Callable[[int, int], Stretch]]:
        with open_frames(file) as reader:
            yield lambda first, n: _Words(reader.read_into(self._words[:n], first), self._counts, self)

    def room(self, number: int) -> NDArray[np.int16]:
        """For a stretch's list of hits with this number. Only the pages that hits reach cost memory."""
        if number == len(self._rooms):
            self._rooms.append(np.empty((2, len(self._words) * PIXELS + 1), np.int16))
        return self._rooms[number]


class _Words(Stretch):
    def __init__(self, words: NDArray[np.uint32], counts: bool, reader: RawReader) -> None:
        self._words, self._counts, self._reader = words.view(np.uint32), counts, reader
        self._n_lists = 0

    def hits(self, pixels: Pixels | None = None) -> Hits:
        words, starts = self._words, np.empty(len(self._words) + 1, np.int64)
        listed, values = self._reader.room(self._n_lists)
        self._n_lists += 1
        if pixels is None:
            n = wire_kernels.list_hits(words, self._counts, PIXEL_OF, starts, listed, values)
        elif len(pixels) <= _FEW_PIXELS and not self._counts:
            n = wire_kernels.list_few_codes(words, pixels, _PLACE_OF, starts, listed, values)
        else:
            position = np.full(PIXELS + 1, -1, np.int16)
            position[pixels] = np.arange(len(pixels))
            n = wire_kernels.list_hits(words, self._counts, position[PIXEL_OF], starts, listed, values)
        return Hits(starts, listed[:n], values[:n])

    def pixel_sums(self, frames: NDArray[np.int64]) -> PixelSums:
        hits, saturated = np.empty(PIXELS, np.int64), _NEVER_SATURATED
        if self._counts:
            saturated = np.empty(PIXELS, np.int64)
            n_idle = wire_kernels.sum_counts(self._words, frames, PIXEL_OF, hits, saturated)
        else:
            n_idle = wire_kernels.sum_fired(self._words, frames, PIXEL_OF, hits)
        return PixelSums(hits, saturated, n_idle)
