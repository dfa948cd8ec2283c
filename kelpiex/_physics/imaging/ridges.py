"""Finds a ridge of pairs in a projection, on a background whose shape is known and whose amount is not.

Maps hold each pair once. A `mirrored` one, the minus projection, holds it in two opposite cells.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Floats = NDArray[np.float64]

WIDTHS = (1.0, 2.0, 4.0, 8.0)  # pixels
_FITTED_WIDTHS = np.geomspace(0.5, 64, 29)
_ALLOWED_CHI2 = 2.0
_DISPLACED_SIGMAS = 2.0  # by which a place must beat zero
_MOST_LEFT = 0.5  # of the noise beside a ridge


class Place(NamedTuple):
    """Positions in `WIDTHS` and in the map."""

    width: int
    row: int
    col: int


class Extent(NamedTuple):
    cells: NDArray[np.bool_]  # that hold a ridge, but for wings that are lost in the noise
    most_level: float  # the largest share of the background that the data allows beside it


def unproven(value: Any, error: Any) -> Any:
    """The error that covers an effect which is as a rule absent, and which the data hints at.

    Leaving out the first half sigma keeps the errors of most runs without the effect as they are.
    """
    return np.maximum(value - error / 2, 0)


def _gaussians(size: int, centres: Any, widths: Any) -> Floats:
    """(centre and width, cell)."""
    apart = np.arange(size) - np.reshape(centres, (-1, 1, 1))
    exponent = (apart / np.reshape(widths, (-1, 1))) ** 2 / 2
    return np.asarray(np.exp(-exponent.clip(max=50)).reshape(-1, size))  # subnormal numbers are slow


@dataclass(frozen=True, eq=False)
class Contrast:
    """Weights a map by K - k, where K is a Gaussian and k is its mean over the background."""

    excess: Floats
    variance: Floats
    background: Floats
    mirrored: bool

    def under(self, values: Floats) -> Floats:
        """The sums of a map with the weights K, at every `Place`."""
        return np.array([down @ values @ right.T for down, right in self._weights])

    @cached_property
    def _weights(self) -> list[list[Floats]]:
        return [[_gaussians(size, np.arange(size), width) for size in self.excess.shape] for width in WIDTHS]

    def weighted(self) -> tuple[Floats, Floats]:
        """The weighted sums and their errors, at every `Place`."""
        sums, variances, copies = [], [], 1 + self.mirrored
        for down, right in self._weights:
            mean = down @ self.background @ right.T / self.background.sum()
            squares = down**2 @ self.variance @ (right**2).T
            if self.mirrored:
                squares += (down * down[::-1]) @ self.variance @ (right * right[::-1]).T
            crossed = 2 * down @ self.variance @ right.T - mean * self.variance.sum()
            sums.append(down @ self.excess @ right.T - mean * self.excess.sum())
            variances.append(squares - copies * mean * crossed)
        return np.array(sums), np.sqrt(np.maximum(variances, 0) + 1)

    def best(self, sigmas: Floats) -> Place:
        """Near zero, a ridge and its mirror image are one wider ridge, so zero is preferred."""
        place = Place(*map(int, np.unravel_index(sigmas.argmax(), sigmas.shape)))
        zero = self.at_zero(sigmas)
        return zero if self.mirrored and sigmas[zero] > sigmas[place] - _DISPLACED_SIGMAS else place

    def at_zero(self, sigmas: Floats) -> Place:
        row, col = (size // 2 for size in self.excess.shape)
        return Place(int(sigmas[:, row, col].argmax()), row, col)

    def is_at_zero(self, place: Place) -> bool:
        return self.mirrored and place[1:] == tuple(size // 2 for size in self.excess.shape)

    def gaussian(self, place: Place) -> Floats:
        down, right = map(_gaussians, self.excess.shape, place[1:], [WIDTHS[place.width]] * 2)
        return self._with_mirror(np.outer(down, right))

    def _with_mirror(self, shape: Floats) -> Floats:
        return np.maximum(shape, shape[::-1, ::-1]) if self.mirrored else shape

    def extent(self, place: Place) -> Extent:
        """Fit the map as background * (c + a K), with c >= 0 and K near this place.

        The widest K that the data allows counts, since wings that are too faint to be seen still add up.
        """
        weights = 1 / (ndimage.uniform_filter(self.variance, 3, mode="constant").clip(0) + 0.5)
        at_zero = self.is_at_zero(place)
        if at_zero:
            weights /= 2
        elif self.mirrored:
            down, right = (np.arange(size) - size // 2 for size in weights.shape)
            weights *= np.add.outer(down * down[place.row], right * right[place.col]) > 0
        steps = np.arange(-3, 4) * WIDTHS[place.width] / 4 if not at_zero else np.zeros(1)
        down, right = (
            _gaussians(size, centre + steps, _FITTED_WIDTHS)
            for size, centre in zip(weights.shape, place[1:], strict=True)
        )
        norm, data = weights * self.background**2, weights * self.background * self.excess
        crossed, squared = down @ norm @ right.T, down**2 @ norm @ (right**2).T + 1e-12
        on_ridge = down @ data @ right.T
        level = (data.sum() - on_ridge * crossed / squared) / (norm.sum() - crossed**2 / squared + 1e-12)
        level = level.clip(0)
        height = (on_ridge - level * crossed) / squared
        gain = np.where(height > 0, level * data.sum() + height * on_ridge, 0)  # in chi-square
        pairs = np.where(gain >= gain.max() - _ALLOWED_CHI2, height * (down @ self.background @ right.T), 0)
        row, col = np.unravel_index(pairs.argmax(), pairs.shape)
        shape = self._with_mirror(np.outer(down[row], right[col]))

        inwards, copies = np.argsort(shape, axis=None), 1 + self.mirrored
        left = np.cumsum((height[row, col] * shape * self.background).ravel()[inwards])
        noise = np.sqrt(copies * np.cumsum(self.variance.ravel()[inwards]) + 1)
        edge = shape.ravel()[inwards][left <= _MOST_LEFT * noise].max(initial=0)
        return Extent(shape > edge, float(level[gain >= gain.max() - 2 * _ALLOWED_CHI2].max()))
