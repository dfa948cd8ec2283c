"""How many of the photons in a gate can have their partner in it too.

A delay d between the arms leaves steady light in a gate of the width W the share 1 - |d| / W. Of a pulse it
leaves all or nothing, and jitter takes more at the edges. With S(t) the source's pairs over the clock period,
g each arm's gate and k one detector's response, the share of B's photons is

    sum_t S(t) (k * g_B)(t) (k * g_A)(t - d) / sum_t S(t) (k * g_B)(t).

Arrays lie along equal bins of one period, and times are in bins.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import fft

from kelpiex._physics.peak.accidentals import Floats

_ROUNDS = 40
_FLOOR = 3  # photons within a response, so that single ones do not pass for pulses
_LEAST_EXPOSED = 0.02
_TRIES, _NARROWEST, _MOST_NARROWED = 8, 1.5, 0.4


class Arm(NamedTuple):
    photons: Floats  # before the gate, with the dark counts
    gated: Floats  # in the gate, without the dark counts that are known
    is_open: Floats  # the share of the arm's light that the gate would keep


def later(values: Floats, bins: float) -> Floats:
    whole, rest = divmod(bins, 1)
    return np.asarray((1 - rest) * np.roll(values, int(whole)) + rest * np.roll(values, int(whole) + 1))


def times_exposed(n_bins: int, shutter: float, delay: float = 0.0) -> Floats:
    """How often a shutter holds both a photon of each phase and one that came `delay` earlier."""
    time = np.arange(n_bins) + 0.5
    start, stop = (np.ceil((end - time) / n_bins) for end in (max(delay, 0), shutter + min(delay, 0)))
    return np.asarray(np.maximum(stop - start, 0))


def frequencies(n_bins: int) -> Floats:
    """Angular ones, at which spectra are given."""
    return np.asarray(2 * np.pi * fft.rfftfreq(n_bins))


def response(n_bins: int, peak: Floats) -> Floats:
    """The spectrum of one of two equal detectors, from that of their peak."""
    shape = fft.irfft(np.sqrt(peak), n_bins).clip(0)
    return np.asarray(fft.rfft(shape / shape.sum()).real)


@dataclass(frozen=True, eq=False)
class Overlap:
    """Seen from the arm `own`, whose photons come `delay` after those of the other."""

    own: Arm
    other: Arm
    delay: float
    difference: float | None  # only the pairs that are recorded here count; None if their image does too
    shutter: float
    response: Floats

    def reversed(self) -> "Overlap":
        """Seen from the other arm."""
        difference = None if self.difference is None else -self.difference
        return replace(self, own=self.other, other=self.own, delay=-self.delay, difference=difference)

    def _blurred(self, values: Floats) -> Floats:
        return np.asarray(fft.irfft(fft.rfft(values) * self.response, len(values)))

    def _exposures(self) -> tuple[Floats, Floats]:
        """Of a photon, at least 1, and of a pair that counts."""
        n = len(self.own.photons)
        both = times_exposed(n, self.shutter, self.delay)
        if self.difference is not None:
            both *= (np.arange(n) + 0.5 - self.difference) // n == 0
        return np.maximum(times_exposed(n, self.shutter), 1), both

    @cached_property
    def _births(self) -> Floats:
        """The own photons in the gate, by when they would have come without jitter."""
        photons = self.own.photons + _FLOOR * fft.irfft(self.response, len(self.own.photons))[0]
        source = photons.copy()
        for _ in range(_ROUNDS):  # Richardson-Lucy deconvolution
            source *= self._blurred(photons / self._blurred(source).clip(1e-9))
        return np.asarray(source * self._blurred(self.own.gated / self._blurred(source).clip(1e-9)))

    def heralds(self) -> float:
        """The photons in the gate whose partner, if it is detected, is in the gate and the shutter too."""
        one, both = self._exposures()
        return float((self._births * both / one) @ later(self._blurred(self.other.is_open), self.delay))

    def _distortion(self) -> tuple[float, float]:
        """By how much the gate moves the peak, and the share of its width that it leaves."""
        n = len(self.own.photons)
        shape, late = fft.irfft(self.response, n), fft.fftfreq(n, 1 / n)
        moments = fft.rfft([shape, late * shape, late**2 * shape]).conj()
        own, other = (fft.irfft(moments * fft.rfft(arm.is_open), n) for arm in (self.own, self.other))
        own = self._births.clip(0) * (own[0] > 1e-6) * own / own[0].clip(1e-6)
        products = own @ np.transpose([later(each, self.delay) for each in other])
        if products[0, 0] < 1:
            return 0.0, 1.0
        (_, first, second), (own_first, mixed, _), (own_second, _, _) = products / products[0, 0]
        variance = own_second - 2 * mixed + second - (own_first - first) ** 2
        return own_first - first, np.sqrt(max(variance, 0) / (2 * shape @ late**2))

    def before_gate(self, sigma: float) -> tuple[float, float]:
        """The delay and the sigma of the Gaussian peak of which the gate leaves this one."""
        delay, width, n = self.delay, sigma, len(self.own.photons)
        for _ in range(_TRIES if sigma > _NARROWEST else 0):
            gaussian = response(n, np.exp(-((width * frequencies(n)) ** 2) / 2))
            moved, left = replace(self, delay=delay, response=gaussian)._distortion()
            last, delay, width = (delay, width), self.delay - moved, sigma / max(left, _MOST_NARROWED)
            if np.hypot(delay - last[0], width - last[1]) < 0.01 * sigma:
                break
        return delay, width

    def exposed(self) -> float:
        """How often the shutter holds a pair that lies in the gate, on average.

        The product of both arms' light says where pairs lie, and little of it is dark counts.
        """
        one, both = self._exposures()
        own, other = (self._blurred(arm.gated / one).clip(0) for arm in (self.own, self.other))
        weights = own * later(other, self.delay)
        if weights.sum() <= 1e-6 * own.sum() * other.mean():
            return float(one.mean())
        return float(max(np.average(both, weights=weights), _LEAST_EXPOSED))
