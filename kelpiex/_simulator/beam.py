"""Where the two photons of a pair land when a crystal's near or far field is imaged."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import SIDE


@dataclass(frozen=True, eq=False)
class Beam:
    """Sum and difference of the two positions are independent Gaussians. Lengths are rms, in pixels."""

    far_field: bool
    width: float  # of either photon alone
    correlation_width: float
    centres: NDArray[np.float64]  # (arm, row and col)
    mask: NDArray[np.float64]  # what the first arm transmits to each flat pixel

    @property
    def sum_and_minus_widths(self) -> tuple[float, float]:
        wide = math.sqrt(4 * self.width**2 - self.correlation_width**2)
        return (self.correlation_width, wide) if self.far_field else (wide, self.correlation_width)

    def pixels(self, n: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Flat pixels (arm, pair), and -1 for a photon that misses the sensor or that the mask stops."""
        total, difference = (rng.normal(0, width, (n, 2)) for width in self.sum_and_minus_widths)
        position = self.centres[:, None] + np.array([total + difference, total - difference]) / 2
        position = np.rint(position).astype(np.int64)
        pixel = np.where(((position >= 0) & (position < SIDE)).all(axis=-1), position @ [SIDE, 1], -1)
        pixel[0, rng.random(n) >= self.mask[pixel[0]]] = -1
        return pixel
