"""What a delay d between the arms does to pairs, when times are phases of a clock with the period P.

A shutter T that opens on an edge of the clock holds both photons of the share 1 - |d| / T of the pairs. Their
differences lie at the two values of d + k P that are within a period of zero: the peak and its image.
Times are in ps.
"""

from typing import Any, NamedTuple

import numpy as np

from kelpiex._physics.peak.accidentals import Floats

_LEAST_KEPT = 0.01
_SHARE_BIAS = 0.04  # of the odds for the image: pile-up, and tails that the window cuts
_LONGER_CHI2 = 16
_STATED_POWER = 10  # a stated delay decides, unless it is off by nearly half a period
_MOST_PERIODS = 1000


def kept_by_shutter(delay: Any, shutter: float) -> Any:
    """The share of steady light's pairs of which both photons come while the shutter is open."""
    return np.maximum(1 - np.nan_to_num(abs(delay) / shutter), _LEAST_KEPT)


def share_at(difference: Any, delay: Any, period: float, shutter: float) -> Any:
    """The share of steady light's recorded pairs that lies at this difference, and not at its image."""
    first, width = np.maximum(-difference, 0), np.maximum(period - abs(difference), 0)  # A's phases
    if not shutter > 0:
        return width / period

    def until(time: Any) -> Any:
        return time // period * width + np.clip(time % period - first, 0, width)

    start = np.maximum(-delay, 0)
    length = shutter * kept_by_shutter(delay, shutter)
    return (until(start + length) - until(start)) / length


class Split(NamedTuple):
    """How the pairs divide between the peak and its image."""

    pairs: Floats  # of the peak, and of the image
    noise: Floats  # the variance that accidentals add to each
    unevenness: float  # the relative rms of the light over the period

    def chi2(self, share: Floats, phase_error: float) -> Floats:
        """For these shares of the peak. The error of its position is in periods."""
        total, spread = self.pairs.sum(), share * (1 - share)
        bias = phase_error**2 + (_SHARE_BIAS * spread) ** 2 + self.unevenness**2 * spread.max()
        variance = total * spread + (1 - share) ** 2 * self.noise[0] + share**2 * self.noise[1]
        return np.asarray((self.pairs[0] - share * total) ** 2 / (abs(variance) + total**2 * bias + 1))


def whole_periods(
    differences: Floats,
    weights: Floats,
    period: float,
    shutter: float,
    *,
    stated: float | None,
    error: float,
    split: Split | None,
    wrapped: bool,
) -> tuple[float, float]:
    """The whole periods that the peak's position lacks of the delay, and the relative error of the pair rate.

    The delay is one of the two on either side of 0, or of the stated one. Each is weighted by the inverse
    square of its distance from that, and by the likelihood of the `split`: in a shutter of M periods, the
    odds for the image differ by about 2 / M between the two. Further periods change them by only 1 / M^2, as
    slightly uneven light does too. So where the split asks for a longer delay, only the error follows.

    Args:
        differences: Where the peak of each pair of pixels lies.
        weights: Each pair's share of the peak.
        period: P.
        shutter: T, or NaN.
        stated: The delay by the user, who knows better than the split.
        error: That of the peak's position.
        split: None where the light is not steady, or the image cannot be seen.
        wrapped: Whether the differences are modulo the period, so that the peak may be an image.
    """
    centre, expected = float(weights @ differences), stated or 0.0
    k = np.zeros(1)
    if period > 0:
        k = np.union1d(0, round((expected - centre) / period) + np.arange(-_MOST_PERIODS, _MOST_PERIODS + 1))
        # A pair at the peak has k edges of the clock between its photons.
        too_long = np.maximum(abs(centre + k * period), 0 if wrapped else (abs(k) + 1e-3) * period) >= shutter
        k = k[~too_long | (k == 0)] * period
    apart = np.hypot(centre + k - expected, 1)
    near = ~(apart > max(period, apart.min()))
    log_weight, allowed = -(2 if stated is None else _STATED_POWER) * np.log(apart), near
    if split and stated is None and shutter > 0 and len(k) > 1:
        # Pairs of pixels with equal delays are taken together.
        places, number = np.unique(differences.round(-2), return_inverse=True)
        places += centre - weights @ places[number]
        shares = share_at(places, places + k[:, None], period, shutter) @ np.bincount(number, weights)
        chi2 = split.chi2(shares, error / period)
        allowed = near | (chi2 < chi2[near].min() - _LONGER_CHI2)
        # A split that fits no delay says little about any.
        log_weight -= chi2 / max(chi2[allowed].min(), 1) / 2
    best = np.where(near, log_weight, -np.inf).argmax()
    chance = np.exp(log_weight[allowed] - log_weight[allowed].max())
    kept = kept_by_shutter(centre + k, shutter)
    variance = np.average((kept[best] / kept[allowed] - 1) ** 2, weights=chance)
    return float(k[best]), float(np.sqrt(variance + np.nan_to_num(error / shutter / kept[best]) ** 2))
