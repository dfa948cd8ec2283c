"""Numbers the pairs of different pixels, and places them in the sum and minus projections.

Pairs are numbered in the order of `np.tril_indices(n, -1)`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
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


def sums_by_pixel(values: NDArray[Any]) -> NDArray[np.float64]:
    """For each pixel, the sum over its pairs. NaN counts as 0."""
    sums = np.zeros(_n_pixels(values))
    _add_by_pixel(values.astype(np.float64, copy=False), sums)
    return sums


@kernel
def _add_by_pixel(values: Array, sums: Array) -> None:
    for high in range(len(sums)):
        own, total = values[high * (high - 1) // 2 :], 0.0
        for low in range(high):
            value = 0.0 if np.isnan(own[low]) else own[low]
            sums[low] += value
            total += value
        sums[high] += total


def products(factors: NDArray[Any]) -> NDArray[Any]:
    """For each pair, the product of its two pixels' factors."""
    values = np.empty(n_pairs(len(factors)))
    _multiply(factors.astype(np.float64), values)
    return values


@kernel
def _multiply(factors: Array, values: Array) -> None:
    for high in range(len(factors)):
        own, factor = values[high * (high - 1) // 2 :], factors[high]
        for low in range(high):
            own[low] = factor * factors[low]


def _n_pixels(values: NDArray[Any]) -> int:
    return (1 + math.isqrt(1 + 8 * len(values))) // 2


def by_pair(square: NDArray[Any]) -> NDArray[Any]:
    return square[np.tri(len(square), k=-1, dtype=bool)]


def symmetric(values: NDArray[Any], diagonal: float = 0) -> NDArray[Any]:
    square = np.empty((_n_pixels(values),) * 2, values.dtype)
    np.fill_diagonal(square, diagonal)
    _mirror(values, square)
    return square


@kernel
def _mirror(values: Array, square: Array) -> None:
    """The rows first, and then the columns in blocks, which stay in the cache."""
    for high in range(len(square)):
        square[high, :high] = values[high * (high - 1) // 2 : high * (high + 1) // 2]
    for first in range(0, len(square), 8):
        for start in range(first, len(square), 64):
            for low in range(first, min(first + 8, len(square))):
                for high in range(max(start, low + 1), min(start + 64, len(square))):
                    square[np.uint64(low), np.uint64(high)] = values[np.uint64(high * (high - 1) // 2 + low)]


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

    def by_offset(self, radius: int) -> "PairsByOffset":
        """Every pair of pixels at most this many rows and columns apart, once."""
        width = 2 * radius + 1
        down, right = np.divmod(np.arange(width**2 // 2), width)
        rows, cols = (each - each.min() for each in self.places)
        position = np.full((rows.max() + width, cols.max() + width), -1)
        position[rows + radius, cols + radius] = np.arange(len(rows))
        partners = position[rows + down[:, None], cols + right[:, None]]
        offset, a = np.nonzero(partners >= 0)
        b = partners[offset, a]
        return PairsByOffset(down - radius, right - radius, offset, a, b, pair_number(a, b))

    def projection(self, onto: str) -> "Projection":
        combine = np.add.outer if onto == "sum" else np.subtract.outer
        rows, cols = (
            np.arange(each.min(), each.max() + 1)
            for each in (combine(own, own) for own in (self.rows, self.cols))
        )
        down, right = (each - each.min() for each in self.places)
        first = down * len(cols) + right
        return Projection(rows, cols, first, first if onto == "sum" else rows.size * cols.size // 2 - first)

    def projected(self, values: NDArray[Any], onto: str) -> NDArray[np.float64]:
        """The sums of values by pair in the cells of `projection`. A difference counts with either sign.

        NaN counts as 0.
        """
        cells = self.projection(onto)
        sums = np.zeros((cells.rows.size, cells.cols.size))
        _add_by_cell(values.astype(np.float64, copy=False), cells.of_first, cells.of_second, sums.ravel())
        return sums if onto == "sum" else sums + sums[::-1, ::-1]


@kernel
def _add_by_cell(values: Array, of_high: Array, of_low: Array, sums: Array) -> None:
    for high in range(len(of_high)):
        own = values[high * (high - 1) // 2 :]
        for low in range(high):
            sums[np.uint64(of_high[high] + of_low[low])] += 0.0 if np.isnan(own[low]) else own[low]


@dataclass(frozen=True, eq=False)
class PairsByOffset:
    """The offsets are the first half of a square of them. The second half is its mirror image."""

    down: NDArray[np.int64]  # by offset
    right: NDArray[np.int64]
    offset: NDArray[np.int64]  # this and the rest are by pair
    a: NDArray[np.int64]
    b: NDArray[np.int64]
    number: NDArray[np.int64]

    @property
    def distance(self) -> NDArray[np.int64]:
        """Of each offset: the larger of its rows and columns."""
        return np.asarray(np.maximum(abs(self.down), abs(self.right)))

    @property
    def is_adjacent(self) -> NDArray[np.bool_]:
        """Of each offset: whether the pixels share an edge."""
        return np.asarray(abs(self.down) + abs(self.right) == 1)

    def sums(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """At each offset. NaN counts as 0."""
        return np.bincount(self.offset, np.nan_to_num(values), len(self.down)).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Projection:
    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    # A pair's flat position in the map is the sum of these, of its first and of its second pixel.
    of_first: NDArray[np.int64]
    of_second: NDArray[np.int64]

    @cached_property
    def cells(self) -> NDArray[np.int64]:
        """The square of those positions."""
        return np.asarray(self.of_first[:, None] + self.of_second)

    def of(self, square: NDArray[Any]) -> NDArray[np.float64]:
        """The sum in each cell. The square must hold no NaN."""
        sums = np.bincount(self.cells.ravel(), square.ravel(), self.rows.size * self.cols.size)
        return sums.reshape(self.rows.size, self.cols.size).astype(np.float64)
