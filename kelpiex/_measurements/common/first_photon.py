"""What a pixel that records only the first photon of a frame hides from a pair of pixels.

A pair of photons is recorded when it is the first thing that either pixel sees. So the pairs recorded are
the pairs' share of all events, times the frames in which either pixel fired. That holds in any light.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

_LEAST_FLICKER, _MOST_FLICKER = -0.5, 10.0


class Unhidden(NamedTuple):
    """For each pair of pixels; NaN where one or the other fired in every frame."""

    photons_a: Any  # a frame, on average
    photons_b: Any
    gain: Any  # the pairs that arrived, over those that were recorded


def unhide(n_frames: Any, hits_a: Any, hits_b: Any, both: Any, pairs: Any) -> Unhidden:
    """From arrays along the pairs of pixels. `both` counts frames; `pairs` are the recorded ones.

    Light that flickers leaves more frames empty than steady light of the same mean. Its brightness is
    taken to be gamma-distributed, with the variance that explains the frames in which neither fired.
    """
    either = np.maximum(hits_a + hits_b - both, 1e-9)
    n_frames = np.where(either < n_frames, n_frames, np.nan)

    def means(flicker: float) -> tuple[Any, Any, Any]:
        a, b = (special.boxcox(n_frames / (n_frames - hits), flicker) for hits in (hits_a, hits_b))
        return a, b, (a + b) / (1 + np.maximum(pairs / either, -0.5))  # a pair is one event, not two

    def surplus_of_empty_frames(flicker: float) -> float:
        expected = n_frames / special.inv_boxcox(means(flicker)[2], flicker)
        return float(np.nansum(np.nan_to_num(expected) - (n_frames - either)))

    flicker = 0.0
    for end in (_LEAST_FLICKER, _MOST_FLICKER):
        if surplus_of_empty_frames(0.0) * surplus_of_empty_frames(end) < 0:
            flicker = optimize.brentq(surplus_of_empty_frames, 0.0, end, xtol=1e-6)
    a, b, events = means(flicker)
    return Unhidden(a, b, np.where(both > 0, events * n_frames / either, 1))


def undisplaced(n_frames: Any, hits_a: Any, hits_b: Any) -> Any:
    """The share of recorded pairs that adds to the frames in which both pixels fired.

    The others displace an accidental that the frame would have had.
    """
    photons = -np.log(np.maximum((1 - hits_a / n_frames) * (1 - hits_b / n_frames), 1e-12))
    return 1 / special.exprel(photons)
