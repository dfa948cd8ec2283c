"""How the points of a curve scatter about their true values. Arrays are (curve, point).

The variance of a counted value is taken from the model and never from the count itself. Weights from the
data favour the points that fell low, which biases a fit by about one count a point. The deviance is
Cash's statistic, and with a measured background XSPEC's W statistic, as Sherpa's `WStat` documents it.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]

# Below this many expected counts the variance stays constant, so that a fit can pass through zero.
_FEWEST_COUNTS = 0.5


@dataclass(frozen=True)
class Points:
    """Measured values, of which NaN marks a missing one. These have Gaussian errors of a known size."""

    values: Floats
    step: Floats  # the error

    def __getitem__(self, curves: Any) -> Self:
        return replace(self, **{name: array[curves] for name, array in vars(self).items()})

    @property
    def known(self) -> NDArray[np.bool_]:
        return np.isfinite(sum(vars(self).values())) & (self.step > 0)

    def variance(self, model: Floats) -> Floats:
        """The variance that each value has if the model is true."""
        return self.step**2

    def deviance(self, model: Floats) -> Floats:
        """Twice the negative log-likelihood of each value, less that of a perfect fit."""
        return ((self.values - model) / self.step) ** 2

    def chi2_moments(self, model: Floats) -> tuple[Floats, Floats]:
        """The mean and the variance of each point's share of chi-square, if the model is true."""
        return np.ones_like(model), np.full_like(model, 2)


@dataclass(frozen=True)
class CountedPoints(Points):
    """Each value is `step * (n - background)`, where n is a Poisson count.

    The background is itself an estimate, which is treated as a second, scaled Poisson count with the
    stated variance. Its true value is profiled out. For a true signal of s counts, the best background b
    solves

        n / (s + b) - 1 = (1 - background / b) / a,    a = background_variance / background,

    and the value then has the variance `step^2 (s + b + a b)`.
    """

    background: Floats
    background_variance: Floats

    @property
    def counts(self) -> Floats:
        return np.maximum(self.values / self.step + self.background, 0)

    def variance(self, model: Floats) -> Floats:
        signal, background, ratio = self._profiled(model)
        return self.step**2 * (signal + background * (1 + ratio))

    def deviance(self, model: Floats) -> Floats:
        signal, background, ratio = self._profiled(model)
        of_background = special.kl_div(self.background, background) / np.where(ratio > 1e-9, ratio, np.inf)
        poisson = 2 * (special.kl_div(self.counts, signal + background) + of_background)
        # Where the model lies below the least signal, a parabola continues the curve with the same slope.
        excess = self.values / self.step
        beyond = (excess - model / self.step) ** 2 - (excess - signal) ** 2
        return poisson + beyond / (signal + background * (1 + ratio))

    def chi2_moments(self, model: Floats) -> tuple[Floats, Floats]:
        assumed = self.variance(model) / self.step**2
        true = np.clip(model / self.step + self.background + self.background_variance, 0, None)
        share = np.where(assumed > 2 * _FEWEST_COUNTS, 1, np.minimum(true / assumed, 1))
        return share, 2 * share**2 + share / assumed

    def _profiled(self, model: Floats) -> tuple[Floats, Floats, Floats]:
        """The signal and the best background in counts, and the background's variance over its mean."""
        signal = np.maximum(model / self.step, _FEWEST_COUNTS - self.background)
        if not self.background_variance.any():
            return signal, self.background, self.background_variance
        ratio = self.background_variance / np.where(self.background > 0, self.background, np.inf)
        linear = (1 + ratio) * signal - ratio * self.counts - self.background
        root = np.sqrt(np.maximum(linear**2 + 4 * (1 + ratio) * self.background * signal, 0))
        return signal, (root - linear) / (2 * (1 + ratio)), ratio
