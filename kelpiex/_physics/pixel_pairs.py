"""Numbers the pairs of different pixels, and places them in the sum and minus projections.

Pairs are numbered in the order of `np.tril_indices(n, -1)`.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._compat.numba_internals import Array, kernel


def n_pairs(n_pixels: int) -> int:
    return n_pixels * (n_pixels - 1) // 2


def pair_number(one: Any, other: Any) -> NDArray[np.int64]:
    low, high = np.minimum(one, other), np.maximum(one, other)
    return np.asarray(high * (high - 1) // 2 + low)


def pair_pixels(number: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    high = ((1 + np.sqrt(1 + 8 * number)) // 2).astype(np.int64)
    return number - high * (high - 1) // 2, high


def by_pair(square: NDArray[Any]) -> NDArray[Any]:
    return square[np.tri(len(square), k=-1, dtype=bool)]


def symmetric(values: NDArray[Any], diagonal: float = 0) -> NDArray[Any]:
    n_pixels = (1 + math.isqrt(1 + 8 * len(values))) // 2
    square = np.empty((n_pixels, n_pixels), values.dtype)
    np.fill_diagonal(square, diagonal)
    _mirror(values, square)
    return square


@kernel
def _mirror(values: Array, square: Array) -> None:
    """Eight columns at a time, which share a cache line."""
    for first in range(0, len(square), 8):
        stop = min(first + 8, len(square))
        for low in range(stop):
            for high in range(max(first, low + 1), stop):
                square[high, low] = square[low, high] = values[high * (high - 1) // 2 + low]


ONTO = ("sum", "minus")


@dataclass(frozen=True, eq=False)
class Geometry:
    """Squares are (pixel, pixel), with pixels flat in `rows` and `cols`."""

    rows: NDArray[np.int64]
    cols: NDArray[np.int64]

    @property
    def places(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The row and the column of each pixel."""
        return self.rows.repeat(len(self.cols)), np.tile(self.cols, len(self.rows))

    def neighbours(self, radius: int) -> NDArray[np.bool_]:
        """The square of pixels at most this many rows and columns apart, a pixel with itself included."""
        near_rows, near_cols = (abs(each[:, None] - each) <= radius for each in (self.rows, self.cols))
        return np.kron(near_rows, near_cols)

    def projection(self, onto: str) -> "Projection":
        combine = np.add.outer if onto == "sum" else np.subtract.outer
        rows, cols = (combine(each, each) for each in (self.rows, self.cols))
        axes = [np.arange(each.min(), each.max() + 1) for each in (rows, cols)]
        cells = (rows - rows.min())[:, None, :, None] * len(axes[1]) + (cols - cols.min())[None, :, None, :]
        return Projection(axes[0], axes[1], cells.reshape(self.rows.size * self.cols.size, -1))


@dataclass(frozen=True, eq=False)
class Projection:
    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    cells: NDArray[np.int64]  # the square of flat positions in the map

    def of(self, square: NDArray[Any]) -> NDArray[np.float64]:
        """The sum in each cell. The square must hold no NaN."""
        sums = np.bincount(self.cells.ravel(), square.ravel(), self.rows.size * self.cols.size)
        return sums.reshape(self.rows.size, self.cols.size).astype(np.float64)
