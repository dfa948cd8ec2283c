"""Fits the width that is left of a peak, without the part that the codes' own width adds.

Rounding two times to codes of width u spreads their difference by a triangle of half-base u, whose variance
is u^2 / 6. Taking that off a measured variance fails for a jitter below half a code, where most differences
are exactly 0 or u. So the triangle is part of the likelihood's model, which then holds at any jitter.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import fft, optimize

from kelpiex._physics.peak.accidentals import Floats

_NARROWEST_PS = 3.0
_BINS_A_SIGMA = 12
_TAILS_CHI2 = 6  # what tails must gain; chance gives a Gaussian that much in under 2 % of runs
_CORE = 1.25  # tails that widen the peak by less than this factor leave it a Gaussian core
_CENTRE, _SIGMA, _SIGNAL, _FLAT, _SHARE, _TAIL = range(6)


class Floor(NamedTuple):
    variance: float  # of the Gaussian core, or else of the Gaussian that is as wide at half its height
    variance_error: float
    n_pairs: float
    n_pairs_error: float
    curve: Floats  # the peak without the accidentals


class Bins:
    """Fine bins about zero, on which a peak is computed from its Fourier transform."""

    def __init__(self, reach_ps: float, rough_sigma_ps: float, code_ps: float) -> None:
        self.rough, self.code = rough_sigma_ps, code_ps
        self.width = max(_NARROWEST_PS, rough_sigma_ps / _BINS_A_SIGMA)
        self.half = math.ceil(reach_ps / self.width)
        self.centres = self.width * np.arange(-self.half, self.half + 1)
        self._n = fft.next_fast_len(3 * self.half, real=True)
        self._k = 2 * np.pi * fft.rfftfreq(self._n, self.width)
        self._triangle = np.sinc(self._k * code_ps / (2 * np.pi)) ** 2

    def count(self, differences: Floats) -> Floats:
        place = np.rint(differences / self.width).astype(np.int64) + self.half
        inside = place[(place >= 0) & (place <= 2 * self.half)]
        return np.bincount(inside, minlength=2 * self.half + 1).astype(np.float64)

    def peak(self, centre: float, sigma: float, share: float = 0.0, tail: float = 0.0) -> Floats:
        """A Gaussian, of which a share is spread by a two-sided exponential, seen through the codes."""
        k = self._k
        spectrum = (
            self._triangle * np.exp(-((k * sigma) ** 2) / 2) * (1 - share + share / (1 + (k * tail) ** 2))
        )
        shifted = spectrum * np.exp(-1j * k * (centre + self.half * self.width))
        return np.maximum(fft.irfft(shifted, self._n)[: len(self.centres)], 0)

    def gaussian_variance(self, sigma: float, share: float, tail: float) -> float:
        """That of the Gaussian whose peak has the same width at half its height."""
        target, variance = self._half_width(self.peak(0, sigma, share, tail)) ** 2, sigma**2
        for _ in range(4):
            found = self._half_width(self.peak(0, math.sqrt(variance))) ** 2
            variance = max(variance + (target - found) / math.log(4), sigma**2)
        return variance

    def _half_width(self, peak: Floats) -> float:
        falling = np.minimum.accumulate(peak[self.half :])
        return float(np.interp(-falling[0] / 2, -falling, self.centres[self.half :]))


def fit_floor(counts: Floats, bins: Bins, steady: Floats, tooth: Floats | float = 0.0) -> Floor:
    """Fit a peak by Poisson likelihood, with tails if the counts show them.

    Args:
        counts: The time differences in `bins`.
        bins: Their centres, in ps.
        steady: The shape of the steady accidentals, whose number is fitted.
        tooth: The accidentals of pulsed light, which lie under the peak.
    """
    steady, filled = steady / steady.sum(), np.flatnonzero(counts)
    beside = abs(bins.centres) > bins.centres[-1] / 2
    flat = max(counts[beside].sum() / steady[beside].sum(), 1)
    signal = max(counts.sum() - flat - np.sum(tooth), math.sqrt(counts.sum()) + 1)
    # In these units, each parameter has an error of about 1.
    step = math.sqrt(signal + (counts * (abs(bins.centres) < 2 * bins.rough)).sum()) / signal
    units = step * np.array([bins.rough, bins.rough, signal, math.sqrt(flat) / step, 1, 10 * bins.rough])
    longest = max(bins.centres[-1] / 3, 2 * bins.rough)
    lowest = np.array(
        [-bins.centres[-1] / 2, _NARROWEST_PS, 1, 1e-2, 0, max(0.7 * bins.rough, 1.2 * bins.code)]
    )
    highest = np.array([bins.centres[-1] / 2, bins.centres[-1] / 2, np.inf, np.inf, 1, longest])

    def peak(p: Floats) -> Floats:
        return np.asarray(p[_SIGNAL] * bins.peak(p[_CENTRE], p[_SIGMA], *p[_SHARE:]))

    def expected(p: Floats) -> Floats:
        return np.asarray(peak(p) + p[_FLAT] * steady + tooth)

    def slopes(function: Callable[[Floats], Floats], p: Floats) -> Floats:
        here = function(p)
        return np.array([(function(p + nudge) - here) / 1e-4 for nudge in 1e-4 * np.diag(units[: len(p)])])

    def fitted(start: Floats) -> tuple[Floats, float]:
        n = len(start)

        def cost(x: Floats) -> tuple[float, Floats]:
            model = expected(x * units[:n])
            gradient = slopes(expected, x * units[:n]) @ (1 - counts / model)
            return model.sum() - counts[filled] @ np.log(model[filled]), gradient

        limits = optimize.Bounds(lowest[:n] / units[:n], highest[:n] / units[:n])
        x = start.clip(lowest[:n], highest[:n]) / units[:n]
        best = optimize.minimize(cost, x, jac=True, bounds=limits, method="L-BFGS-B", options={"gtol": 0.02})
        return best.x * units[:n], 2 * best.fun

    sigma = math.sqrt(max(bins.rough**2 - bins.code**2 / 6, bins.rough**2 / 4))
    p, chi2 = fitted(np.array([0, sigma, signal, flat]))
    tailed, tailed_chi2 = fitted(np.append(p * [1, 1, 1, 0.9], [0.2, 3 * bins.rough]))
    if has_tails := chi2 - tailed_chi2 > _TAILS_CHI2:
        p = tailed

    # Where the tails shape the peak's top too, the Gaussian within them would understate its width.
    has_core = not has_tails or bins.gaussian_variance(p[_SIGMA], *p[_SHARE:]) < (_CORE * p[_SIGMA]) ** 2

    def variance(p: Floats) -> Floats:
        return np.array([p[_SIGMA] ** 2 if has_core else bins.gaussian_variance(p[_SIGMA], *p[_SHARE:])])

    # The information is summed over the counts, since equal codes leave most bins empty.
    scores = slopes(expected, p)[:, filled] / expected(p)[filled]
    covariance = np.linalg.inv((scores * counts[filled]) @ scores.T + 1e-3 * np.eye(len(p)))
    gradient = slopes(variance, p)[:, 0]
    return Floor(
        float(variance(p)[0]),
        math.sqrt(gradient @ covariance @ gradient),
        float(p[_SIGNAL]),
        units[_SIGNAL] * math.sqrt(covariance[_SIGNAL, _SIGNAL]),
        peak(p),
    )
