"""Defines a list of hits, and filters and sums it."""

from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from kelpiex._camera.frame import SATURATED
from kelpiex._compat.numba_internals import Array, kernel

Pixels = NDArray[np.int64]


class Hits(NamedTuple):
    """A list of hits. Those of frame f are at `starts[f]:starts[f + 1]`, in no particular order."""

    starts: NDArray[np.int64]
    pixel: NDArray[np.int16]
    value: NDArray[np.int16]  # the code, from 1 to MAX_CODE; or the count, from 1 to SATURATED

    def of_pixels(self, pixels: Pixels, n_pixels: int) -> "Hits":
        """Keeps the hits of these pixels.

        Each hit's pixel becomes its position in `pixels`, whose entries of -1 stand for none.
        """
        position = np.full(n_pixels + 1, -1, np.int16)
        position[pixels] = np.arange(len(pixels))
        moved = position[self.pixel]
        return self._replace(pixel=moved).where(moved >= 0)

    def where(self, kept: NDArray[np.bool_]) -> "Hits":
        starts, (pixel, value) = np.empty(len(self.starts), np.int64), np.empty((2, len(kept)), np.int16)
        n = _copy_kept(*self, kept, starts, pixel, value)
        return Hits(starts, pixel[:n], value[:n])

    def in_frames(self, kept: NDArray[np.bool_]) -> "Hits":
        """Keeps the hits of these frames. The other frames stay, and are empty."""
        return self.where(kept.repeat(np.diff(self.starts)))

    def pixel_sums(self, frames: NDArray[np.int64], n_pixels: int, *, counts: bool) -> tuple[Array, Array]:
        """Returns each pixel's hits or summed counts in these frames, and its saturated frames."""
        sums, saturated = np.zeros((2, n_pixels), np.int64)
        _sum_by_pixel(*self, frames, counts, sums, saturated)
        return sums, saturated


@kernel
def _copy_kept(
    starts: Array,
    pixel: Array,
    value: Array,
    kept: Array,
    new_starts: Array,
    new_pixel: Array,
    new_value: Array,
) -> int:
    n = 0
    for frame in range(len(starts) - 1):
        new_starts[frame] = n
        for hit in range(uint64(starts[frame]), uint64(starts[frame + 1])):
            new_pixel[uint64(n)], new_value[uint64(n)] = pixel[hit], value[hit]
            n += kept[hit]
    new_starts[-1] = n
    return n


@kernel
def _sum_by_pixel(
    starts: Array, pixel: Array, value: Array, frames: Array, counts: bool, sums: Array, saturated: Array
) -> None:
    for frame in frames:
        for hit in range(uint64(starts[frame]), uint64(starts[frame + 1])):
            sums[uint64(pixel[hit])] += value[hit] if counts else 1
            if counts and value[hit] == SATURATED:
                saturated[pixel[hit]] += 1
