"""Brings the pairs of one source into one peak before they are counted.

Two things part them. Pixels can have different delays. And a time is a phase of the clock, so two photons
on either side of a clock edge give a difference that lies a period away: an image of the peak.
Lengths are in bins.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kelpiex._physics.peak.accidentals import Axis, Background, Flags, Floats, half_window_ps
from kelpiex._physics.peak.peak_search import Bump, find_peak
from kelpiex._physics.peak.side_teeth import find_comb

Integers = NDArray[np.int64]

_CELL_PS = 250  # each pixel's histogram is searched in cells of about this width
_APART = 0.8  # of half the counting window; peaks that lie closer share it as they are
_BY_LAPS = 0.04  # of the period; unequal laps part the peaks by this, but also blur them into one
_BLURRED = 6  # widths of one pixel's peak, over which those of many form one
_SIGMAS = 4
_TURNS = 4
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
    place = bump.start + (bump.width - 1) / 2
    bins = np.arange(bump.start - 2 * bump.width, bump.start + 3 * bump.width)
    for _ in range(6):
        # A weight that follows the mean keeps tails and accidentals from pulling it.
        weights = excess[bins % len(excess)] * np.exp(-2 * ((bins - place) / bump.width) ** 2)
        place = np.clip(weights @ bins / weights.sum(), bins[0], bins[-1]) if weights.sum() > 0 else place
    return float(place)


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

    The clearest pixel comes first. Then the groups take turns: each pixel's delay is found from the sum over
    those of its partners that have theirs, which shows a peak long before a single pair does.

    Args:
        counts: The same-frame differences, as (pair, bin).
        shifted: Those of shifted frames.
        weight: What one difference adds to `shifted`.
        pixels: A number for each pair's pixel of A, and for that of B.
        axis: The bins.
    """
    found = _PixelSearch(counts, shifted, weight, axis).aligned(pixels)
    if not found.shifts.any():
        return found
    counts, shifted = moved(counts, found.shifts), moved(shifted, found.shifts).sum(axis=0)
    total = counts.sum(axis=0)
    background = Background.measured(shifted, weight, total, axis)
    if background.teeth or not (comb := find_comb(total, axis, find_peak(total, background))):
        return found
    # Under a free-running laser any tooth passes for a peak, so each pixel's must stand above its others.
    placed = found.placed.copy()
    for arm in pixels:
        for pixel in (each := np.unique(arm[found.placed])):
            own = counts[(arm == pixel) & found.placed].sum(axis=0)
            placed[arm == pixel] &= comb.of(own).significance(len(each)) >= _SIGMAS - 1
    if placed.sum() > found.placed.sum() / 2:
        return Alignment(found.shifts, placed)
    return Alignment(0 * found.shifts, np.ones(len(placed), bool))


class _PixelSearch:
    def __init__(self, counts: Integers, shifted: Floats, weight: float, axis: Axis) -> None:
        self.counts, self.shifted, self.weight, self.n_bins = counts, shifted, weight, counts.shape[1]
        self.cell = max(1, min(int(_CELL_PS / axis.bin_ps), self.n_bins // 16))
        self.starts = np.arange(0, self.n_bins - self.cell + 1, self.cell)
        self.axis = replace(axis, delta=axis.delta[self.starts], bin_ps=self.cell * axis.bin_ps)
        self.apart, self.circular = _APART * half_window_ps(axis.half_base) / axis.bin_ps, axis.is_circle
        self.by_laps = 0 if axis.calibrated else _BY_LAPS * axis.half_base / axis.bin_ps
        self.teeth = Background.measured(shifted.sum(axis=0), weight, counts.sum(axis=0), axis).teeth

    def aligned(self, pixels: tuple[Integers, Integers]) -> Alignment:
        n_pairs = len(self.counts)
        shifts, placed = np.zeros(n_pairs, np.int64), np.zeros((2, n_pairs), bool)
        together = Alignment(shifts.copy(), np.ones(n_pairs, bool))
        arms = [[np.flatnonzero(arm == pixel) for pixel in np.unique(arm)] for arm in pixels]
        one_to_one = len(arms[0]) == len(arms[1]) == n_pairs
        peaks = [self._peaks(arm, shifts) for arm in arms[: 2 - one_to_one]]
        if not (found := [(arm, *peak) for arm, its in enumerate(peaks) for peak in its]):
            return together
        arm, seed, target, _ = max(found, key=lambda peak: peak[3].significance)
        if all(abs(self._nearest(place - target)) + bump.width / 2 < self.apart for *_, place, bump in found):
            return together

        placed[arm, seed], widths = True, []
        placed[1 - arm] = one_to_one
        for turn in range(1 if one_to_one else _TURNS):
            arm = arm if one_to_one else 1 - arm
            for number, (pairs, place, bump) in enumerate(self._peaks(arms[arm], shifts, placed[1 - arm])):
                target = place if turn == number == 0 else target
                shifts[pairs] += round(self._nearest(place - target))
                placed[arm, pairs] = True
                widths.append(bump.width)
        shifts, known = np.rint(self._nearest(shifts)).astype(np.int64), placed[0] & placed[1]
        if not known.any():
            return together
        width = np.median(widths)
        if np.ptp(shifts[known]) <= max(self.apart, width, min(self.apart + self.by_laps, _BLURRED * width)):
            return together
        # A pixel without a peak of its own is taken to have the mean delay of its group.
        for arm in range(2):
            if not placed[arm].all():
                for pairs in arms[1 - arm]:
                    its = pairs[known[pairs]]
                    shifts[pairs[~placed[arm, pairs]]] = np.mean(shifts[its if len(its) else known])
        mean = np.average(shifts, weights=self.counts.sum(axis=1) * known + 1e-9)
        return Alignment(shifts - round(mean), known)

    def _nearest(self, offset: Any) -> Any:
        return offset - self.n_bins * np.rint(offset / self.n_bins)

    def _peaks(
        self, sets: list[Any], shifts: Integers, used: Flags | None = None
    ) -> list[tuple[Any, float, Bump]]:
        """The sets that have a peak in their `used` pairs, each with its place and its bump."""
        peaks = []
        for pairs in sets:
            own = pairs if used is None else pairs[used[pairs]]
            fine = [moved(each[own], shifts[own]).sum(axis=0) for each in (self.counts, self.shifted)]
            if fine[0].sum() < _SIGMAS:
                continue
            counts, raw = (np.add.reduceat(each, self.starts) for each in fine)
            if self.teeth:
                usable = self.axis.above_feet
                background = Background.toothed(raw, self.weight, usable, usable, self.axis)
            else:
                background = Background.measured(raw, self.weight, counts, self.axis)
            bump = find_peak(counts, background, n_histograms=len(sets), circular=self.circular)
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
