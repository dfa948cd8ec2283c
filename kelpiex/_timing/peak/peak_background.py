"""The shape of the accidentals under a peak, and the noise that it brings into a fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Floats = NDArray[np.float64]

_COUNTS_TO_SMOOTH = 400  # 5 % noise
_WIDEST_SMOOTHING = 0.2  # of the triangle's half-base; it lowers the apex by 5 %
# Pairs that straddle a clock edge land at the triangle's feet, and are no accidentals.
_FOOT = 0.15
_NOISELESS = 1e-4


def triangle(delta: Floats, half_base: float, period: float | None) -> Floats:
    """Wrapped with a `period`, the triangles of neighbouring periods overlap."""
    shifts = (-period, 0, period) if period else (0,)
    return np.asarray(sum(np.maximum(0, 1 - abs(delta + shift) / half_base) for shift in shifts))


@dataclass(frozen=True, eq=False)
class Background:
    raw: Floats  # the accidentals expected in each bin at a scale of 1
    weight: float  # what one counted accidental adds to `raw`
    box: int  # bins in the running mean
    ideal: Floats  # the triangle, with a height of 1

    @classmethod
    def measured(cls, raw: Floats, weight: float, ideal: Floats, half_base_bins: float) -> "Background":
        """Most narrow bins are empty, and a likelihood cannot take an expectation of zero: so smooth."""
        widest = max(1, min(len(raw), int(_WIDEST_SMOOTHING * half_base_bins)))
        per_bin = ndimage.uniform_filter1d(raw, widest, mode="reflect").max() / weight
        box = min(widest, _COUNTS_TO_SMOOTH / max(per_bin, 1e-9))
        return cls(raw, weight, int(box) // 2 * 2 + 1, ideal)

    @classmethod
    def noiseless(cls, ideal: Floats, total: float) -> "Background":
        return cls(ideal * max(total, 1) / max(ideal.sum(), 1e-9), _NOISELESS, 1, ideal)

    def smooth(self, values: Floats) -> Floats:
        return np.asarray(ndimage.uniform_filter1d(values, self.box, mode="reflect"))

    @cached_property
    def shape(self) -> Floats:
        # No accidental in a whole box is not a certain zero.
        return np.maximum(self.smooth(self.raw), 0.1 * self.weight / max(self.box, len(self.raw) / 10))

    @cached_property
    def sidebands(self) -> NDArray[np.bool_]:
        """The bins that may set the scale."""
        # A few counts cannot show where the feet are.
        shape = self.shape if self.raw.sum() > 5 * _COUNTS_TO_SMOOTH * self.weight else self.ideal
        return np.asarray(shape >= _FOOT * shape.max())

    def covariance(self, gradients: Floats) -> Any:
        """Of quantities whose derivatives with respect to `shape` are the rows of `gradients`."""
        by_raw = self.smooth(gradients)  # a running mean is its own transpose
        rows = np.atleast_2d(by_raw)
        # Not a matrix product, whose threads cost more than they save at this size.
        return np.einsum("ib,jb->ij", rows * self.weight * self.shape, rows).squeeze()
