"""Stretches of raw files, summed and listed straight from their wire words."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera import blocks
from kelpiex._camera.frame import PIXELS, WIRE_INDEX
from kelpiex._camera.reader import RawFile, word_buffer
from kelpiex._camera.replay import open_frames
from kelpiex._tiles import wire_kernels
from kelpiex._tiles.hits import Hits, Pixels
from kelpiex._tiles.tile import PixelSums, Stretch

# Kernels work in wire order, which vectorises. This is the pixel at each place.
PIXEL_AT = (2 * np.argsort(WIRE_INDEX)[:, None] + [0, 1]).astype(np.int16).ravel()
_NEVER_SATURATED = np.zeros(PIXELS, np.int64)


class RawReader:
    def __init__(self, counts: bool, lookahead: int) -> None:
        self.length, self._counts = blocks.TILE, counts
        # Once for all files: a Dask worker returns freed memory to the system, and fresh pages are slow.
        self._words = word_buffer(self.length + lookahead)
        self._rooms: list[NDArray[np.int16]] = []
        self._positions: dict[bytes, NDArray[np.int16]] = {}

    @contextmanager
    def opened(self, file: RawFile) -> Iterator[Callable[[int, int], Stretch]]:
        with open_frames(file) as reader:
            yield lambda first, n: _Words(reader.read_into(self._words[:n], first), self._counts, self)

    def room(self, number: int) -> NDArray[np.int16]:
        """For a stretch's list of hits with this number. Only the pages that hits reach cost memory."""
        if number == len(self._rooms):
            self._rooms.append(np.empty((2, len(self._words) * PIXELS + wire_kernels.SPARE), np.int16))
        return self._rooms[number]

    def positions_in(self, pixels: Pixels) -> NDArray[np.int16]:
        """For each place, the position of its pixel in these, or -1. Every stretch asks for the same."""
        if (key := pixels.tobytes()) not in self._positions:
            position = np.full(PIXELS + 1, -1, np.int16)
            position[pixels] = np.arange(len(pixels))
            self._positions[key] = position[PIXEL_AT]
        return self._positions[key]


class _Words(Stretch):
    def __init__(self, words: NDArray[np.uint32], counts: bool, reader: RawReader) -> None:
        self._words, self._counts, self._reader = words.view(np.uint32), counts, reader
        self._n_lists = 0

    def hits(self, pixels: Pixels | None = None) -> Hits:
        words, starts = self._words, np.empty(len(self._words) + 1, np.int64)
        listed, values = self._reader.room(self._n_lists)
        self._n_lists += 1
        pixel_at = PIXEL_AT if pixels is None else self._reader.positions_in(pixels)
        n = wire_kernels.list_hits(words, self._counts, pixel_at, starts, listed, values)
        return Hits(starts, listed[:n], values[:n])

    def pixel_sums(self, frames: NDArray[np.int64]) -> PixelSums:
        hits, saturated = np.empty(PIXELS, np.int64), _NEVER_SATURATED
        if self._counts:
            saturated = np.empty(PIXELS, np.int64)
            n_idle = wire_kernels.sum_counts(self._words, frames, PIXEL_AT, hits, saturated)
        else:
            n_idle = wire_kernels.sum_fired(self._words, frames, PIXEL_AT, hits)
        return PixelSums(hits, saturated, n_idle)
