"""The comb of a pulsed source that is not locked to the clock.

Its pulses have another phase in every frame, so shifted frames show no teeth. The accidentals under one
tooth are then measured by the teeth beside it. Lengths are in bins.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from kelpiex._camera.frame import NOMINAL_CODE_PS
from kelpiex._physics.fitting.significance import log_chance, sigmas
from kelpiex._physics.peak.accidentals import Axis, Background, Flags, Floats
from kelpiex._physics.peak.peak_search import Bump, likelihood_ratio

# The peaks of pixel pairs with different delays lie closer. A finer comb is found at a multiple.
_CLOSEST_PS = 4000
_WIDTHS_IN_CODES = (2, 6, 18, 54)
_MOST_TEETH = 16  # on each side
_ORDERS = np.concatenate([np.arange(-_MOST_TEETH, 0), np.arange(1, _MOST_TEETH + 1)])
_LOWEST_TRIANGLE = 0.3
_VALLEYS = (0.5, 0.25, 0.15)  # of the way to the next tooth inwards; a finer comb may have one half way
_LEAST_SIGMAS, _SURE_SIGMAS = 2.5, 5
_FAR_WIDER = 8
_LEAST_CONTRAST = 1.05
_SHAPES_DIFFER_PS = 3000  # within this, uncalibrated rings give each tooth a shape of its own
_UNEQUAL = 0.01
_TELLING_FALL = 0.06  # from one tooth to the next
_SAME_TOOTH = 0.025  # of the period; two of the rings' scatter


@dataclass(frozen=True, eq=False)
class _Around:
    """A histogram as seen from one bin. One that covers a wrapped period is a circle."""

    counts: NDArray[np.int64]
    axis: Axis
    centre: int

    @cached_property
    def circle(self) -> int:
        bins = round(self.axis.period / self.axis.bin_ps) if self.axis.period else 0
        return bins if bins <= len(self.counts) else 0

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """Of each bin from the centre; on a circle, by the shorter way round."""
        offsets, n = np.arange(len(self.counts)) - self.centre, self.circle
        return (offsets + n // 2) % n - n // 2 if n else offsets

    def at(self, offsets: Any) -> tuple[Floats, Floats]:
        """The counts, and the height of the triangle. Both are zero where they cannot be used."""
        bins, triangle = self.centre + offsets, self.axis.triangle
        if self.circle:
            folded = np.bincount(np.arange(len(self.counts)) % self.circle, self.counts)
            return folded[bins % self.circle], triangle[bins % self.circle]
        inside = np.clip(bins, 0, len(self.counts) - 1)
        usable = (inside == bins) & (triangle[inside] >= _LOWEST_TRIANGLE)
        return usable * self.counts[inside].astype(float), usable * triangle[inside]

    @cached_property
    def _running(self) -> Floats:
        n = len(self.counts)
        counts, triangle = self.at(np.arange(-n, n + 1))
        return np.pad(np.cumsum([counts, triangle, triangle > 0], axis=1), [(0, 0), (1, 0)])

    def boxes(self, offsets: Any, width: int) -> tuple[Floats, Floats]:
        """The sums of both over boxes; zero for a box that is not whole or, on a circle, is met twice."""
        n = len(self.counts)
        start = np.clip(np.rint(offsets).astype(np.int64) + n - width // 2, 0, 2 * n + 1 - width)
        counts, triangle, bins = self._running[:, start + width] - self._running[:, start]
        kept = (bins == width) & (abs(offsets - width) < (self.circle / 2 or n - width))
        return kept * counts, kept * triangle

    def side_total(self, beyond: int) -> tuple[float, float]:
        half = self.circle // 2 or len(self.counts)
        offsets = np.arange(-half, half)
        counts, triangle = self.at(offsets[abs(offsets) > beyond])
        return counts.sum(), triangle.sum()


@dataclass(frozen=True, eq=False)
class Comb:
    around: _Around
    spacing: float
    width: int  # of a tooth
    height: tuple[float, float] | None = (
        None  # the centre's over the side teeth's, and its variance, if known
    )

    def of(self, counts: NDArray[np.int64]) -> "Comb":
        """The same teeth in another histogram."""
        return replace(self, around=replace(self.around, counts=counts))

    def for_window(self, centre: int, width: float) -> "Comb":
        """Judged by the same window on every tooth, if the histogram holds any."""
        around = self.around if centre == self.around.centre else replace(self.around, centre=centre)
        moved = replace(self, around=around, width=int(min(width, self.spacing - 1)) // 2 * 2 + 1)
        return moved if len(moved._teeth[0]) else self

    @cached_property
    def _teeth(self) -> tuple[NDArray[np.int64], Floats, Floats]:
        """The orders, counts and triangle sums of the side teeth that the histogram holds."""
        counts, triangle = self.around.boxes(_ORDERS * self.spacing, self.width)
        return _ORDERS[triangle > 0], counts[triangle > 0], triangle[triangle > 0]

    def stands_out(self) -> bool:
        """A peak's tails have no valleys, and an echo lies on one side or close by."""
        orders, counts, triangle = self._teeth
        valleys = [
            self.around.boxes((orders - np.sign(orders) * way) * self.spacing, self.width) for way in _VALLEYS
        ]
        low, under = min(valleys, key=lambda valley: (valley[0].sum() + 1) / max(valley[1].sum(), 1e-9))
        ratio = triangle.sum() / max(under.sum(), 1e-9)
        if sigmas(log_chance(counts.sum(), low.sum(), _LEAST_CONTRAST * ratio), 1) < _LEAST_SIGMAS:
            return False
        excess = counts - triangle * low.sum() / under.sum()
        parts = [orders < 0, orders > 0, abs(orders) > abs(orders).max() / 2]
        least = 0.2 * excess.sum() / triangle.sum()
        return all(excess[part].sum() >= least * triangle[part].sum() for part in parts)

    @cached_property
    def _height(self) -> tuple[float, float, float]:
        """The centre's height over the side teeth's mean, its variance, and their reduced chi-square.

        Teeth fall with their order, since fewer pulses of a shutter lie further apart.
        """
        if self.height:
            return *self.height, 1.0
        orders, counts, triangle = self._teeth
        expected = triangle * max(counts.sum(), 1) / triangle.sum()
        mean_order = np.average(abs(orders), weights=expected)
        spread = abs(orders) - mean_order
        leverage = expected @ spread**2 if abs(orders).max() > 2 else np.inf
        if counts @ spread > _LEAST_SIGMAS * np.sqrt(leverage):
            leverage = np.inf  # they rise, so one is missing or the centre is not the middle one
        slope = counts @ spread / leverage
        chi2 = ((counts - expected * (1 + slope * spread)) ** 2 / expected).sum()
        freedom = len(orders) - 1 - np.isfinite(leverage)
        unequal = freedom > 0 and special.chdtrc(freedom, chi2) < _UNEQUAL
        return max(1 - slope * mean_order, 0.5), mean_order**2 / leverage, chi2 / freedom if unequal else 1.0

    @property
    def mixes_orders(self) -> bool:
        """Whether folding by the clock has put teeth beside each other, and not on each other."""
        circle = self.around.circle
        rest = abs(circle - self.spacing * round(circle / self.spacing))
        return bool(circle and (rest > _SAME_TOOTH * circle or self.height or not self.is_even))

    def hides_centre(self, shutter: float) -> bool:
        """Whether the side teeth may be lower than the centre, without showing by how much.

        They are lower because a shutter holds fewer pulses that lie further apart.
        """
        few = abs(self._teeth[0]).max() <= 2 and self.spacing / shutter > _TELLING_FALL
        return self.mixes_orders and (few or not self.is_even)

    def sharpened(self) -> "Comb":
        """With the spacing at which the side teeth add up most sharply. The search only found their boxes."""
        orders, tooth = self._teeth[0], np.arange(-self.width, self.width + 1)
        spacings = self.spacing + np.linspace(-0.5, 0.5, 21) * self.width / abs(orders).max()
        places = np.rint(spacings[:, None] * orders).astype(int)
        stacks = self.around.at(places[..., None] + tooth)[0].sum(axis=1)
        best = replace(self, spacing=float(spacings[(stacks**2).sum(axis=1).argmax()]))
        return best if len(best._teeth[0]) else self

    def with_centre(self, accidentals: float, variance: float) -> "Comb":
        """With so many accidentals in the central box, if that is more than the side teeth have."""
        _, counts, triangle = self._teeth
        side = max(counts.sum(), 1) / triangle.sum() * self.around.axis.triangle[self.central].sum()
        return replace(self, height=(accidentals / side, variance / side**2)) if accidentals > side else self

    @property
    def central(self) -> Flags:
        return np.asarray(abs(self.around.offsets) <= self.width // 2)

    @property
    def is_even(self) -> bool:
        return self._height[2] == 1

    @cached_property
    def _weight(self) -> float:
        """As a counted background, it has the noise of the extrapolation and of unequal teeth too."""
        _, counts, triangle = self._teeth
        height, variance, scatter = self._height
        share = max(self.around.axis.triangle[self.around.centre], 1e-9) * self.width / triangle.sum()
        return float(share * (height + variance * counts.sum() / height) * scatter + share * (scatter - 1))

    def background(self) -> Background:
        """The mean of the side teeth, repeated along the whole histogram."""
        around, half = self.around, int(self.spacing / 2) + 1
        places = np.rint(self._teeth[0] * self.spacing).astype(int)
        stack, under = around.at(places[:, None] + np.arange(-half, half + 1))
        tooth = stack.sum(axis=0) / np.maximum(under.sum(axis=0), 1e-9)
        offsets = around.offsets
        phase = np.rint(offsets - self.spacing * np.rint(offsets / self.spacing)).astype(int)
        usable = (abs(offsets) < half) & (under.sum(axis=0) > 0)[half + phase]
        raw = self._height[0] * tooth[half + phase] * around.axis.triangle
        return Background.toothed(raw, self._weight, usable, np.zeros(len(raw), bool), around.axis)

    def share_within(self, half_width: float) -> float:
        """The share of all accidentals that lie within so many bins of a tooth's centre."""
        raw, around = self.background().raw, self.around
        near = abs(around.offsets) <= half_width
        tooth = abs(around.offsets) <= self.spacing / 2
        of_period = self.spacing / around.axis.triangle.sum()
        if not around.circle:
            of_period = self.spacing * around.axis.bin_ps / around.axis.half_base
        return float(min(raw[near].sum() / max(raw[tooth].sum(), 1e-9) * of_period, 0.9))

    def significance(self, n_histograms: int) -> float:
        """Of the central tooth over the others. Any of them could have been the highest."""
        around, log_p = self.around, []
        narrowest = _SHAPES_DIFFER_PS / around.axis.bin_ps
        narrowest = min(2 * self.width, narrowest) if around.axis.calibrated else max(narrowest, self.width)
        for factor in (1, 2, 4):
            comb = self.for_window(around.centre, factor * narrowest)
            box = comb.central
            _, counts, triangle = comb._teeth
            expected = comb._height[0] * counts.sum() / triangle.sum() * around.axis.triangle[box].sum()
            log_p.append(log_chance(around.counts[box].sum(), expected / comb._weight, comb._weight))
        return float(sigmas(np.min(log_p), len(log_p) * (len(self._teeth[0]) + 1) * n_histograms))


def find_comb(counts: NDArray[np.int64], axis: Axis, bump: Bump) -> Comb | None:
    """The evenly spaced teeth about a bump, in same-frame differences whose shifted frames are smooth.

    It tries every spacing and a few widths, since the teeth must be placed to give the accidentals.
    `TimeShares.bunching` only asks whether the whole sensor's differences have an excess anywhere.
    """
    around = _Around(counts, axis, bump.middle % len(counts))
    closest = max(_CLOSEST_PS / axis.bin_ps, 1.5 * bump.width)
    total, room = around.side_total(int(closest / 2))
    reach = min(len(counts) / 2, axis.half_base / axis.bin_ps) + 1
    trials, scans = 0, []
    for width in {max(1, round(codes * NOMINAL_CODE_PS / axis.bin_ps)) for codes in _WIDTHS_IN_CODES}:
        first = max(closest, 2.5 * width)
        # In steps that move the outermost tooth by a third of its width.
        spacings = np.exp(np.arange(np.log(first), np.log(reach), width / (3 * reach)))
        on, triangle = around.boxes(spacings[:, None] * _ORDERS, width)
        n_teeth, on, triangle = (triangle > 0).sum(axis=1), on.sum(axis=1), triangle.sum(axis=1)
        if not n_teeth.any():
            continue
        trials += len(spacings) // 3
        tests = on, np.maximum(total - on, 0), np.maximum(triangle, 1e-9) / np.maximum(room - triangle, 1e-9)
        strength = likelihood_ratio(*tests)
        best, tallest = strength.argmax(), (on * (n_teeth >= 6) / np.maximum(triangle, 1e-9)).argmax()
        log_p = log_chance(*(each[best] for each in tests))
        scans.append((strength[best], width, log_p, spacings[[best, tallest]]))
    if not scans:
        return None
    _, width, log_p, spacings = max(scans, key=lambda scan: scan[:2])
    comb, of_tallest = (Comb(around, spacing, width) for spacing in spacings)
    # Teeth far wider than a clear peak cannot be its cause, so a chance comb must not hide it.
    unlike = bump.significance > _SURE_SIGMAS and width > _FAR_WIDER * bump.width
    if sigmas(log_p, trials) < (_SURE_SIGMAS if unlike else _LEAST_SIGMAS) or not comb.stands_out():
        return None
    # Folded by the clock, pulses far apart give teeth between those of neighbouring pulses, and lower ones.
    better = not comb.is_even and len(of_tallest._teeth[0]) and of_tallest.is_even and of_tallest.stands_out()
    return (of_tallest if better else comb).sharpened()
