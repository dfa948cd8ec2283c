"""Where a pair of pixels lies in the sum and minus projections."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
