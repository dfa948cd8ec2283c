"""Where the one pulse of each of a thousand histograms lies, whatever its shape. Lengths are in bins.

The time of a pulse is the top of its histogram under a Gaussian filter. All histograms get the same
filter, so pulses of one shape are timed alike, and a symmetric pulse is timed at its centre.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from kelpiex._physics.accidentals import Flags, Floats
from kelpiex._physics.significance import log_chance, sigmas

NARROWEST_PS = 60  # a narrower filter would see single codes
_ROWS_TO_TRY = 64
_COUNTS_FOR_AN_ERROR = 20
_LEAST_SIGMAS = 3.5
_LEAST_CONTRAST = 1.5


class Pulses(NamedTuple):
    found: Flags
    place: Floats  # from the centre of the first bin
    error: Floats
    height: Floats  # the counts under the filter, above the mean level


def pulses_in(counts: NDArray[Any], narrowest: float) -> Pulses:
    """`counts` is (histogram, bin), and its ends join. The filter is the one that times them best."""
    widths = max(narrowest, 1.0) * 2.0 ** np.arange(12)
    widths = widths[: max(1, np.count_nonzero(widths <= counts.shape[1] / 16))]
    totals = counts.sum(axis=1)
    brighter = np.flatnonzero(totals >= np.median(totals[totals > 0]) if totals.any() else totals == 0)
    sample = counts[brighter[:: len(brighter) // _ROWS_TO_TRY + 1]]

    def merit(width: float) -> tuple[bool, float]:
        tried = _filtered(sample, width)
        height = np.median(tried.height * tried.found)
        # Of a few counts, the narrowest filter would pick one and call it exact.
        if height < _COUNTS_FOR_AN_ERROR:
            return False, float(np.mean(tried.height * tried.found) / width**0.25)
        return True, -float(np.median(tried.error[tried.found]))

    return _filtered(counts, max(widths, key=merit))


def _filtered(counts: NDArray[Any], width: float) -> Pulses:
    n_rows, n_bins = counts.shape
    rows = np.arange(n_rows)[:, None]
    response = np.sqrt(2 * np.pi) * width * np.exp(-2 * (np.pi * width * fft.rfftfreq(n_bins)) ** 2)
    top = fft.irfft(fft.rfft(counts) * response, n_bins).argmax(axis=1)
    reach = min(int(5 * width) + 1, (n_bins - 1) // 2)
    offsets = np.arange(-reach, reach + 1)
    near = counts[rows, (top[:, None] + offsets) % n_bins]

    shift = np.zeros(n_rows)
    for _ in range(3):  # Newton's steps from the best bin
        z = (offsets - shift[:, None]) / width
        weighted = near * np.exp(-(z**2) / 2)
        curvature = np.maximum((weighted * (1 - z**2)).sum(axis=1), 1e-9)
        shift = np.clip(shift + width * (weighted * z).sum(axis=1) / curvature, -1, 1)

    core = abs(offsets) <= 1.5 * width
    on, total, share = near[:, core].sum(axis=1), counts.sum(axis=1), core.sum() / n_bins
    log_p = log_chance(on, np.maximum(total - on, 0), share / (1 - share))
    found = (sigmas(log_p, n_bins / width) >= _LEAST_SIGMAS) & (on > _LEAST_CONTRAST * share * total)
    under = weighted.sum(axis=1)
    height = np.maximum(under - total / n_bins * np.sqrt(2 * np.pi) * width, 1e-9)
    # One histogram's few counts give its error badly, so the pulse's shape is taken from all of them.
    noise = (weighted * z**2 * np.exp(-(z**2) / 2)).sum(axis=1)
    noise, slope = (
        each[found].sum() / max(by[found].sum(), 1e-9) for each, by in ((noise, under), (curvature, height))
    )
    return Pulses(found, top + shift, width * np.sqrt(noise * under) / max(slope, 1e-9) / height, height)


def on_one_pulse(counts: NDArray[Any]) -> tuple[Floats, int]:
    """Histograms of one period, folded onto the spacing of their pulses; and the pulses in a period."""
    spectrum = fft.rfft(counts)
    strength = abs(spectrum[:, 1 : max(2, spectrum.shape[1] // 8)].sum(axis=0))
    n_pulses = 1 + int((strength >= strength.max() / 2).argmax())
    if n_pulses == 1:
        return counts, 1
    return np.maximum(fft.irfft(spectrum[:, ::n_pulses]), 0), n_pulses
