"""The coincidences in a window, above the accidentals. No model of the peak enters."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from kelpiex._measurements.peak.peak_background import Axis, Background, Flags

_SMOOTHING_HIDES = 3  # sigmas


class Count(NamedTuple):
    window: Flags
    on: int
    accidentals: float
    variance: float  # of the accidentals
    scale: float
    beside: float  # the accidentals that the sidebands would hold at a scale of 1; 0 if they gave none

    @property
    def excess(self) -> float:
        return self.on - self.accidentals

    @property
    def excess_variance(self) -> float:
        return max(self.on, 1) + self.variance


def car(on: Any, accidentals: Any, variance: Any) -> tuple[Any, Any]:
    """The excess over the accidentals, and its error. `variance` is that of the accidentals."""
    ratio = on / accidentals
    return ratio - 1, np.sqrt(np.maximum(on, 1) + ratio**2 * variance) / accidentals


def count(
    counts: NDArray[np.int64], background: Background, window: Flags, peak: Flags, axis: Axis
) -> Count | None:
    """None without bins in the window or sidebands. `peak` marks the bins that pairs may reach."""
    if not window.any():
        return None
    hidden = background.raw[window].sum() - background.shape[window].sum()
    noise = np.sqrt(background.weight * (background.shape[window].sum() + background.weight))
    if background.teeth or (background.box > 1 and abs(hidden) > _SMOOTHING_HIDES * noise):
        background = background.unsmoothed
    peak = peak | window
    if background.teeth:
        # The flanks of the peak's own tooth hold as large a share of pairs as its top.
        peak = ndimage.maximum_filter1d(peak, axis.lap | 1)
    on, under = int(counts[window].sum()), background.shape[window].sum()
    if background.lacks_sidebands(peak):
        variance = background.weight * max(under, background.weight)
        return Count(window, on, background.scale * under, variance, background.scale, 0.0)
    sidebands = background.sidebands & ~peak
    off, beside = counts[sidebands].sum(), background.shape[sidebands].sum()
    if not beside:
        return None
    ratio = under / beside
    variance = ratio**2 * max(off, 1) + background.covariance(off / beside * (window - ratio * sidebands))
    return Count(window, on, ratio * off, variance, off / beside, beside)
