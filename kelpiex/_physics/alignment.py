"""Brings the pairs of one source into one peak before they are counted.

Two things part them. Pixels can have different delays. And a time is a phase of the clock, so two photons
on either side of a clock edge give a difference that lies a period away: an image of the peak.
Lengths are in bins.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kelpiex._physics.accidentals import Axis, Background, Flags, Floats, running_mean
from kelpiex._physics.peak_search import Bump, find_peak
from kelpiex._physics.side_teeth import find_comb

Integers = NDArray[np.int64]

_CELL_PS = 250  # each pixel's histogram is searched in cells of about this width
_APART_PS = 2000  # peaks that lie closer share a window as they are
_SIGMAS = 4
_PERIOD_TOLERANCE = 0.04  # of a period in nominal codes, or of one that was estimated from them


def folded(histograms: NDArray[Any], first: int, n_bins: int) -> NDArray[Any]:
    """Add up the bins that lie `n_bins` apart, along the last axis. Bin 0 goes to bin `first`."""
    before = first % n_bins
    after = -(before + histograms.shape[-1]) % n_bins
    padded = np.pad(histograms, [(0, 0)] * (histograms.ndim - 1) + [(before, after)])
    return np.asarray(padded.reshape(*histograms.shape[:-1], -1, n_bins).sum(axis=-2))


def moved(histograms: NDArray[Any], shifts: Integers) -> NDArray[Any]:
    """Each row moved towards lower bins by its shift. The ends join."""
    if not shifts.any():
        return histograms
    return np.stack([np.roll(row, -shift) for row, shift in zip(histograms, shifts, strict=True)])


def centroid(excess: Floats, bump: Bump) -> float:
    """The mean position of the excess in and around a bump, counted from the centre of bin 0."""
    bins = np.arange(bump.start - bump.width // 2, bump.start + bump.width + bump.width // 2)
    weights = excess[bins % len(excess)]
    return float(np.clip(weights @ bins / max(weights.sum(), 1e-9), bins[0], bins[-1]))


def image_spacing(counts: Integers, peak: int, period: int) -> int:
    """The distance from a peak to its image in an unwrapped histogram, or `period` if none shows."""
    reach, places = int(_PERIOD_TOLERANCE * period) + 4, []
    for expected in (peak, peak - period if peak >= period else peak + period):
        start = max(expected - 2 * reach, 0)
        near = counts[start : expected + 2 * reach]
        if len(near) < 3 * reach or (bump := find_peak(near)).significance < _SIGMAS:
            return period
        places.append(start + centroid(near - np.median(near), bump))
    spacing = round(abs(places[1] - places[0]))
    return spacing if abs(spacing - period) <= reach else period


class Alignment(NamedTuple):
    shifts: Integers  # of each pair of pixels; all 0 where the peaks lie together
    placed: Flags  # the pairs whose pixels showed where their peak is


def align(
    counts: Integers, shifted: Floats, weight: float, pixels: tuple[Integers, Integers], axis: Axis
) -> Alignment:
    """Find the delay of each pair of pixels, if some pixel's peak lies apart from the others'.

    A pixel's histogram is the sum over its partners, which shows a peak long before a single pair does.
    The pixels of A and of B are moved in turn onto the strongest peak.

    Args:
        counts: The same-frame differences, as (pair, bin).
        shifted: Those of shifted frames.
        weight: What one difference adds to `shifted`.
        pixels: A number for each pair's pixel of A, and for that of B.
        axis: The bins.
    """
    search = _PixelSearch(counts, shifted, weight, axis)
    found = search.aligned(pixels)
    if found.shifts.any():
        total = moved(counts, found.shifts).sum(axis=0)
        if comb := find_comb(total, axis, find_peak(total)):
            # Under a free-running laser any tooth passes for a peak, so it must stand above the teeth.
            teeth = comb.background().raw
            search.floor = running_mean(teeth, search.cell).max() / teeth[axis.above_feet].mean()
            return search.aligned(pixels)
    return found


class _PixelSearch:
    def __init__(self, counts: Integers, shifted: Floats, weight: float, axis: Axis) -> None:
        self.counts, self.shifted, self.weight, self.n_bins = counts, shifted, weight, counts.shape[1]
        self.cell = max(1, min(int(_CELL_PS / axis.bin_ps), self.n_bins // 16))
        self.starts = np.arange(0, self.n_bins - self.cell + 1, self.cell)
        self.axis = replace(axis, delta=axis.delta[self.starts], bin_ps=self.cell * axis.bin_ps)
        self.apart, self.floor, self.circular = _APART_PS / axis.bin_ps, 1.0, axis.is_circle
        self.teeth = Background.measured(shifted.sum(axis=0), weight, counts.sum(axis=0), axis).teeth

    def aligned(self, pixels: tuple[Integers, Integers]) -> Alignment:
        n_pairs = len(self.counts)
        arms = [[np.flatnonzero(arm == pixel) for pixel in np.unique(arm)] for arm in pixels]
        shifts, placed = np.zeros(n_pairs, np.int64), np.zeros((2, n_pairs), bool)
        peaks = [peak for arm in arms if len(arm) > 1 for peak in self._peaks(arm, shifts)]
        target = max(peaks, key=lambda peak: peak[2].significance)[1] if peaks else 0.0
        if not any(self._lies_apart(place - target, bump) for _, place, bump in peaks):
            return Alignment(shifts, np.ones(n_pairs, bool))
        for arm in (0, 1, 0, 1):
            for pairs, place, _ in self._peaks(arms[arm], shifts):
                shifts[pairs] += round(self._nearest(place - target))
                placed[arm, pairs] = True
        # Pixels with several equal peaks can each have chosen another one.
        for pairs, place, bump in self._peaks(list(np.arange(n_pairs)[:, None]), shifts):
            if self._lies_apart(place - target, bump):
                shifts[pairs] += round(self._nearest(place - target))
        shifts = np.rint(self._nearest(shifts)).astype(np.int64)
        mean = np.average(shifts, weights=self.counts.sum(axis=1) * placed.all(axis=0) + 1e-9)
        return Alignment(shifts - round(mean), placed.all(axis=0))

    def _nearest(self, offset: Any) -> Any:
        return offset - self.n_bins * np.rint(offset / self.n_bins)

    def _lies_apart(self, offset: float, bump: Bump) -> bool:
        return bool(abs(self._nearest(offset)) > max(self.apart, bump.width))

    def _peaks(self, sets: list[Any], shifts: Integers) -> list[tuple[Any, float, Bump]]:
        """The sets of pairs that have a peak, each with its place and its bump."""
        peaks = []
        for pairs in sets:
            fine = [moved(each[pairs], shifts[pairs]).sum(axis=0) for each in (self.counts, self.shifted)]
            if fine[0].sum() < _SIGMAS:
                continue
            counts, raw = (np.add.reduceat(each, self.starts) for each in fine)
            if self.teeth:
                background = Background.toothed(raw, self.weight, *[self.axis.above_feet] * 2, self.axis)
            else:
                background = Background.measured(raw, self.weight, counts, self.axis)
            bump = find_peak(
                counts, background.times(self.floor), n_histograms=len(sets), circular=self.circular
            )
            if bump.significance >= _SIGMAS:
                bump = Bump(self.cell * bump.start, self.cell * bump.width, bump.significance)
                peaks.append((pairs, centroid(fine[0] - fine[1], bump), bump))
        return peaks


def delay_variance(counts: Integers, accidentals: Floats, offsets: Floats) -> Floats:
    """The variance of the pairs' own centres about that of their sum, and its error.

    With e a pair's excess and m its first moment about the common centre, it is sum(m^2) / sum(e^2), each
    less what counting noise adds.

    Args:
        counts: As (pair, bin), over the peak.
        accidentals: The same shape.
        offsets: Of each bin from the common centre.
    """
    excess = counts - accidentals
    moment, noise = excess @ offsets, counts @ offsets**2
    weight = max((excess.sum(axis=1) ** 2 - counts.sum(axis=1)).sum(), 1e-9)
    error = np.sqrt(2 * noise @ noise + 4 * noise @ (moment**2 - noise).clip(0))
    return np.asarray(np.array([(moment**2 - noise).sum(), error]) / weight)
