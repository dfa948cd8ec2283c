"""Pairs of different pixels are numbered in the order of `np.tril_indices(n, -1)`."""

import math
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
