"""Where the time differences of independent pixels fall, from each pixel's own histogram of times.

The distribution of the differences is the cross-correlation of the two histograms. It is the template of
`accidentals` for all pairs of pixels at once.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from kelpiex._physics.imaging.pixel_pairs import by_pair, pair_number

Floats = NDArray[np.float64]

_ROUNDING, _ROUNDING_SHARE = 0.01, 1e-5  # of the transform: in pairs of hits, and as a share of all
_TOOTH_SIGMAS, _TOOTH_RATIO = 6, 1.05


class Bunching(NamedTuple):
    is_seen: bool = False
    has_teeth: bool = False  # peaks of their own, and not only the flank of the one at zero


def _below(edge: float, apart: NDArray[Any]) -> Floats:
    """The chance that the difference of two hits, whose bins are so far apart, is below the edge."""
    reach = np.clip(edge - apart, -1, 1)
    return np.asarray(0.5 + reach - reach * abs(reach) / 2)


@dataclass(frozen=True, eq=False)
class TimeShares:
    """Times are in bins. With `wrap` they go round the clock period."""

    singles: NDArray[np.int64]  # (pixel, bin)
    window: float  # its half-width
    wrap: bool

    @property
    def n_bins(self) -> int:
        return int(self.singles.shape[1])

    @cached_property
    def hits(self) -> Floats:
        return np.asarray(self.singles.sum(axis=1), np.float64)

    @cached_property
    def _float_singles(self) -> NDArray[np.float32]:
        return self.singles.astype(np.float32)

    @cached_property
    def _spectra(self) -> Any:
        return fft.rfft(self._float_singles)

    def _window_spectrum(self, half_width: float) -> NDArray[np.float32]:
        apart = np.minimum(np.arange(self.n_bins), self.n_bins - np.arange(self.n_bins))
        return np.asarray(fft.rfft(_below(half_width, apart)).real, np.float32)

    @cached_property
    def close_pairs(self) -> Floats:
        """For each pair of pixels: the pairs of one hit from each that lie within the window."""
        windowed = fft.irfft(self._spectra * self._window_spectrum(self.window))
        close = by_pair(windowed @ self._float_singles.T).astype(np.float64)
        close[close < _ROUNDING] = 0
        return close

    def summed_close_pairs(self, a: Any, b: Any, half_widths: list[float]) -> Floats:
        """The same for windows of these widths, summed over the pairs of `a` with `b`."""
        cross = np.einsum("pf,pf->f", self._spectra[a], self._spectra.conj()[b])
        return np.array([fft.irfft(cross * self._window_spectrum(each))[0] for each in half_widths])

    def in_arcs(self, a: NDArray[np.int64], b: NDArray[np.int64]) -> Floats:
        """The shares (arc, pair) of t_b - t_a in the window and, going round, in three arcs outside it.

        The arcs are equally long, and are called late, opposite and early. Without `wrap`, all positive
        differences outside the window are late, and all negative ones early.
        """
        total, close = self.hits[a] * self.hits[b], self.close_pairs[pair_number(a, b)]
        pixels, places = np.unique(np.append(a, b), return_inverse=True)
        of_a, of_b, late_pairs = places[: len(a)], places[len(a) :], self._late_pairs(pixels)
        late, early = late_pairs[of_a, of_b], late_pairs[of_b, of_a]
        found = np.array([close, late, (total - close - late - early) * self.wrap, early])
        found[found < np.maximum(_ROUNDING, _ROUNDING_SHARE * total)] = 0
        return np.asarray(found / np.maximum(found.sum(axis=0), 1))

    def pooled_in_arcs(self) -> Floats:
        """The shares of `in_arcs` for two pixels that each have the times of all."""
        pooled = replace(self, singles=np.tile(self.singles.sum(axis=0), (2, 1)))
        return pooled.in_arcs(np.array([0]), np.array([1]))[:, 0]

    def _late_pairs(self, pixels: NDArray[np.int64]) -> NDArray[np.float32]:
        """As (a, b) among these pixels: the pairs of one hit from each, with that of b in the late arc."""
        n = self.n_bins * (1 if self.wrap else 2)
        end = self.window + (n - 2 * self.window) / 3 if self.wrap else n / 2
        apart = np.arange(n) + np.array([[-n], [0], [n]])
        arc = (_below(end, apart) - _below(self.window, apart)).sum(axis=0)
        singles = self._float_singles[pixels]
        spectra = self._spectra[pixels] if self.wrap else fft.rfft(singles, n)
        shifted = fft.irfft(spectra * fft.rfft(arc).astype(np.complex64))[:, : self.n_bins]
        return np.asarray(shifted @ singles.T)

    def bunching(self, spectrum: NDArray[np.int64]) -> Bunching:
        """Find windows beside the true one that hold more differences than the histograms explain.

        `spectrum` counts the same-frame differences of all pairs by their size.
        """
        spectra, window = self._spectra.astype(np.complex128), self._window_spectrum(self.window)
        expected = fft.irfft((abs(spectra.sum(axis=0)) ** 2 - (abs(spectra) ** 2).sum(axis=0)) * window)
        seen = fft.irfft(fft.rfft(spectrum + np.roll(spectrum[::-1], 1)) * window)
        size = np.arange(self.n_bins)
        beside = (size > 2 * self.window + 2) & (size <= self.n_bins / 2 - self.window)
        beside &= expected > 0.3 * expected.max()
        if not beside.any() or seen[beside].sum() <= 0:
            return Bunching()
        # The bins blur the edge of a tooth that the histograms do explain.
        highest = ndimage.maximum_filter1d(expected, 7)
        seen, expected = seen[beside], highest[beside] * seen[beside].sum() / expected[beside].sum()
        sigmas = 2 * (np.sqrt(np.maximum(seen, 0)) - np.sqrt(expected))
        high = (sigmas > _TOOTH_SIGMAS) & (seen > _TOOTH_RATIO * expected)
        return Bunching(bool(high.any()), bool((high & (np.cumsum(sigmas < 0) > 0)).any()))
