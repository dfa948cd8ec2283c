"""What a pixel that records only the first photon of a frame hides from a pair of pixels.

A pair of photons is recorded when it is the first thing that either pixel sees. Light that flickers hides
more pairs than steady light of the same mean, and leaves more frames empty. Its brightness is taken to be
gamma-distributed, with the variance that explains the frames in which neither pixel fired.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

_LEAST_FLICKER, _MOST_FLICKER = -0.5, 10.0
_NODES = 8
_ROUNDS = 6


class Unhidden(NamedTuple):
    """For each pair of pixels; NaN where one or the other fired in every frame."""

    photons_a: Any  # a frame, on average, without the dark counts
    photons_b: Any
    gain: Any  # the pairs that arrived, over those that were recorded


def unhide(
    n_frames: Any, hits_a: Any, hits_b: Any, both: Any, pairs: Any, dark_a: Any = 0.0, dark_b: Any = 0.0
) -> Unhidden:
    """From arrays along the pairs of pixels.

    `both` counts frames, and `pairs` are the recorded ones. The dark counts of a frame do not flicker.
    """
    neither = n_frames - hits_a - hits_b + both
    n_frames, dark = np.where(neither > 0, n_frames, np.nan), dark_a + dark_b
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    moments = (nodes[:, None] + 1) / 2  # shares of the shutter at which a pair may come

    def solved(flicker: float) -> tuple[Unhidden, Any]:
        a, b = (
            special.boxcox(np.exp(-its_dark) * n_frames / (n_frames - hits), flicker)
            for hits, its_dark in ((hits_a, dark_a), (hits_b, dark_b))
        )
        gain = np.ones(len(a))
        for _ in range(_ROUNDS):
            events = np.maximum(a + b - gain * pairs / n_frames, 0)  # a pair is one event, not two
            unlit = np.nan_to_num(1 / special.inv_boxcox(events * moments, flicker), posinf=0)
            gain = 2 / (weights @ (np.exp(-dark * moments) * unlit ** (1 + flicker)))
        return Unhidden(a, b, gain), events

    def surplus_of_empty_frames(flicker: float) -> float:
        unlit = np.nan_to_num(1 / special.inv_boxcox(solved(flicker)[1], flicker), posinf=0)
        return float(np.nansum(n_frames * np.exp(-dark) * unlit - neither))

    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        steady = surplus_of_empty_frames(0.0)
        end = _MOST_FLICKER if steady < 0 else _LEAST_FLICKER
        found = steady * surplus_of_empty_frames(end) < 0
        return solved(optimize.brentq(surplus_of_empty_frames, 0.0, end, xtol=1e-4) if found else 0.0)[0]


def undisplaced(n_frames: Any, hits_a: Any, hits_b: Any) -> Any:
    """The share of recorded pairs that adds to the frames in which both pixels fired.

    The others displace an accidental that the frame would have had.
    """
    photons = -np.log(np.maximum((1 - hits_a / n_frames) * (1 - hits_b / n_frames), 1e-12))
    return 1 / special.exprel(photons)
