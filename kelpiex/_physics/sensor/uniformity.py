"""Estimates the pixels' relative gains under even light, and their spread without the counting noise.

The spread is the photo response non-uniformity of EMVA 1288: the root of the variance between the pixels'
signals, less the variance of counting, over the mean signal.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kelpiex._physics.sensor.rates import Floats, Summary

_CLEARLY = 5  # sigmas
_HOT_SIGMAS = 4.5
_MAD_TO_SIGMA = 1.4826


class Spread(NamedTuple):
    variance: float
    error: float  # of the variance

    def summary(self) -> Summary:
        """Of its root. The error stays right where the variance is too small to be told from 0."""
        variance = max(self.variance, 0)
        high, low = np.sqrt([variance + self.error, max(variance - self.error, 0)])
        return Summary(float(np.sqrt(variance)), float(self.error / max(high + low, np.sqrt(self.error))))


def true_spread(deviations: Floats, noise: Floats, typical_noise: Floats) -> Spread:
    """The variance of these pixels' true values about their mean.

    `noise` is each value's variance. `typical_noise` is what it would be at a gain of 1, since weights that
    follow the values would bias the result.
    """
    excess = deviations**2 * len(noise) / (len(noise) - 1) - noise
    variance = max(float(np.median(deviations**2) * _MAD_TO_SIGMA**2), 0)
    for _ in range(3):
        weights = (max(variance, 0) + typical_noise) ** -2
        weights /= weights.sum()
        variance = float(weights @ excess)
    true = max(variance, 0)
    of_counting = weights**2 @ (4 * true * noise + 2 * noise**2)
    of_weights = 2 * true**2 * ((weights - 1 / len(weights)) ** 2).sum()
    return Spread(variance, float(np.sqrt(of_counting + of_weights)))


def shading_variance(deviations: Floats, weights: Floats, rows: Floats, cols: Floats) -> float:
    """That of the parabolic surface through the pixels, or 0 if independent pixels explain it."""
    terms = np.stack([rows**0, rows, cols, rows**2, rows * cols, cols**2], axis=1)
    root = np.sqrt(weights / weights.mean())
    coefficients, _, rank, _ = np.linalg.lstsq(terms * root[:, None], deviations * root)
    surface = terms @ coefficients
    if not 1 < rank < len(deviations):
        return 0.0
    by_chance = (((deviations - surface) * root) ** 2).sum() / (len(deviations) - rank) / len(deviations)
    explained = float(np.average(surface**2, weights=weights))
    return explained - (rank - 1) * by_chance if explained > 25 * by_chance else 0.0  # one run in 7,000


def dark_change(signal: Floats, noise: Floats, dark: Floats) -> float:
    """By what share the dark rates were higher under the light than in the dark run, if that is clear.

    A few tenths of a degree change them by per cents, which shows as signal in the hot pixels.
    """
    middle = np.median(signal)
    weights = 1 / (np.median((signal - middle) ** 2) * _MAD_TO_SIGMA**2 + noise)
    leverage = dark - np.average(dark, weights=weights)
    information = weights @ leverage**2
    slope = (weights * leverage) @ signal / information
    return float(slope) if abs(slope) * np.sqrt(information) > _CLEARLY else 0.0


def stand_out(signal: Floats, noise: Floats) -> NDArray[np.bool_]:
    """The pixels that lie so far above the others that dark counts are the likely cause."""
    roots = np.sqrt(signal)  # their scatter is even on both sides, also at few counts
    centre = np.median(roots)
    sigma = max(_MAD_TO_SIGMA * np.median(abs(roots - centre)), np.sqrt(np.median(noise)) / (2 * centre))
    return np.asarray(roots > centre + _HOT_SIGMAS * sigma)


def dark_variance(deviations: Floats, noise: Floats) -> float:
    """How much of the variance dark counts may give, where no dark run takes them off.

    Dark rates have a long upper tail, so they show as skewness. A tail that is cut at c and has the third
    moment m adds a variance of about 2.5 m / c.
    """
    variance = float(np.mean(deviations**2))
    skewness = np.mean(deviations**3 - noise**2) / variance**1.5  # Poisson counts have some of their own
    return float(2.5 / _HOT_SIGMAS * variance * max(skewness - 2 * np.sqrt(6 / len(deviations)), 0))


def is_lit(signal: Floats, noise: Floats) -> bool:
    return bool(signal.sum() > _CLEARLY * np.sqrt(noise.sum()) and np.median(signal) > 0)
