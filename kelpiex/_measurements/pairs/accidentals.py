"""The accidental coincidences of every pixel pair. docs/imaging.md gives the method."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import fft, ndimage, special

from kelpiex._physics.common_light import CommonLight, common_light
from kelpiex._physics.pixel_pairs import Geometry, by_pair, pair_pixels
from kelpiex._util.errors import KelpieError

Floats = NDArray[np.float64]

_MOST_IN_WINDOW = 0.5  # of a pair's accidentals; with more, its sidebands say too little
_LEAST_WINDOW_BINS = 2
_MOST_OCCUPANCY = 0.9
_MOST_UNBINNED = 1e-3
_ENOUGH_SHIFTED = 1000
_TOOTH_SIGMAS, _TOOTH_RATIO = 6, 1.05


@dataclass(frozen=True, eq=False)
class Accidentals:
    """Along the pairs of `triangle`. They are about `ratio * control + common`, and NaN if not observed."""

    counts: NDArray[np.int64]
    control: NDArray[np.int64]  # the pair's counts in its sidebands, or else in shifted frames
    ratio: Floats
    common: CommonLight
    gain: Floats | float  # of the excess, for the accidentals that true pairs displace
    uneven_sidebands: bool

    @property
    def expected(self) -> Floats:
        return self.counts - self.gain * (self.counts - self.ratio * self.control - self.common.counts)

    @property
    def variance(self) -> Floats:
        """Of the counts less the accidentals."""
        return self.gain**2 * (self.counts + self.ratio**2 * self.control)


def accidentals_of(r: xr.Dataset, *, imaging: bool) -> Accidentals:
    """For `imaging`, pairs are known to lie on a ridge, so common light needs no evidence from the times."""
    if "close_counts" not in r:
        raise KelpieError("These results do not hold the counts of all pairs. Analyse their runs again.")
    (counts, control), (frames, shifted_frames) = r.close_counts.values, r.pair_frames.values
    ratio = frames / np.where((shifted_frames > 0) & (frames > 0), shifted_frames, np.nan)
    by_sidebands: Any = np.zeros(len(counts), bool)
    uneven, gain = False, np.ones(len(counts))
    if "time_counts" in r:
        singles = r.time_counts.values.reshape(-1, r.sizes["time_bin"])
        spectra = fft.rfft(singles.astype(np.float32))
        window = window_spectrum(float(r.window_bins), singles.shape[1])
        share = _share_in_window(singles, spectra * window, int(control.sum()), int(r.shifted_hit_pairs))
        if has_sidebands(r):
            by_sidebands = (share <= _MOST_IN_WINDOW) & (share > 0) & (frames > 0)
            ratio = np.where(by_sidebands, share / (1 - share), ratio)
            control = np.where(by_sidebands, r.far_counts.values, control)
            uneven = _has_teeth(r.spectrum.values, spectra, window, float(r.window_bins))
        gain += np.where(by_sidebands | (frames == 0), 0, np.nan_to_num(share * _displaced(r, ~by_sidebands)))
    # Sidebands hold whatever light the pixels share in a frame, unless it is bunched in time.
    suspect = uneven or counts[~by_sidebands].sum() > counts.sum() / 2
    common = CommonLight()
    if suspect or imaging:
        geometry, variance = Geometry(r.row.values, r.col.values), counts + ratio**2 * control
        common = common_light(counts - ratio * control, variance, geometry, least=1 if uneven else 3)
    return Accidentals(
        counts, control, ratio, common._replace(determined=common.determined or not suspect), gain, uneven
    )


def has_sidebands(r: xr.Dataset) -> bool:
    """Hits fall outside the time bins where the stated clock is too fast."""
    return (
        "time_counts" in r
        and _LEAST_WINDOW_BINS <= float(r.window_bins) < r.sizes["time_bin"] * _MOST_IN_WINDOW
        and r.time_counts.values.sum() >= (1 - _MOST_UNBINNED) * (r.hits.values.sum() - int(r.untimed))
    )


def _displaced(r: xr.Dataset, wanted: NDArray[np.bool_]) -> Floats:
    """Shifted frames hold accidentals that, in the same frame, a true pair would have come before."""
    displaced = np.zeros(len(wanted))
    photons = -np.log1p(-np.minimum((r.hits / r.n_frames).values.ravel(), _MOST_OCCUPANCY))
    of_both = photons[np.stack(pair_pixels(np.flatnonzero(wanted)))].sum(axis=0)
    displaced[wanted] = special.exprel(of_both) - 1
    return displaced


def window_spectrum(half_width: float, n_bins: int) -> NDArray[np.float32]:
    """Of the chance that two hits, so many bins apart, are within the window."""
    apart = np.minimum(np.arange(n_bins), n_bins - np.arange(n_bins))
    reach = np.clip(half_width - apart, -1, 1)
    return np.asarray(fft.rfft(0.5 + reach - reach * abs(reach) / 2).real, np.float32)


def _share_in_window(singles: NDArray[np.int64], windowed: Any, n_close: int, n_all: int) -> Floats:
    """The chance that independent hits of two pixels are within the window, from their own histograms."""
    hits = singles.sum(axis=1).astype(np.float64)
    close = by_pair(fft.irfft(windowed) @ singles.astype(np.float32).T).astype(np.float64)
    products = by_pair(np.outer(hits, hits))
    close[close < 0.01] = 0  # the transform's rounding, where no two hits are close
    # Where all rings are alike, differences fall on a lattice that the bins blur. Shifted frames see it.
    if n_close >= _ENOUGH_SHIFTED:
        close *= (n_close / n_all) / (close.sum() / products.sum())
    return np.asarray(close / products)


def _has_teeth(spectrum: NDArray[np.int64], spectra: Any, window: Any, window_bins: float) -> bool:
    """Whether a window beside the true one holds more differences than the pixels' own histograms explain."""
    n_bins = len(spectrum)
    spectra = spectra.astype(np.complex128)
    expected = fft.irfft((abs(spectra.sum(axis=0)) ** 2 - (abs(spectra) ** 2).sum(axis=0)) * window)
    seen = fft.irfft(fft.rfft(spectrum + np.roll(spectrum[::-1], 1)) * window)
    beside = (np.arange(n_bins) > 2 * window_bins + 2) & (np.arange(n_bins) <= n_bins / 2 - window_bins)
    beside &= expected > 0.3 * expected.max()
    if not beside.any() or seen[beside].sum() <= 0:
        return False
    # The bins blur the edge of a tooth that the histograms do explain.
    highest = ndimage.maximum_filter1d(expected, 7)
    seen, expected = seen[beside], highest[beside] * seen[beside].sum() / expected[beside].sum()
    sigmas = 2 * (np.sqrt(np.maximum(seen, 0)) - np.sqrt(expected))
    return bool(((sigmas > _TOOTH_SIGMAS) & (seen > _TOOTH_RATIO * expected)).any())


def light_notes(n_common: float, common_unknown: bool, uneven_sidebands: bool) -> list[str]:
    notes = []
    if uneven_sidebands:
        notes.append(
            "The time differences have peaks outside the window, as from a pulsed laser that is not locked "
            "to the clock, thermal light or a delayed arm."
        )
    if n_common:
        notes.append(
            f"All lit pixels fire together, as under pulsed or flickering light. {n_common:,.0f} such "
            "coincidences count as accidentals, and so would pairs whose two positions are unrelated."
        )
    if common_unknown:
        notes.append(
            "Too few pixels are lit to tell pairs from light that pulses or flickers, which the excess may "
            "therefore include. kx.coincidences and kx.fit_peak can tell more."
        )
    return notes
