"""Estimates the accidental coincidences in a window, and counts the pairs above them.

`accidentals` is the estimator. It needs a template, which has the shape of the accidentals and no pairs.
`Background` prepares the template of a histogram, and `count` applies the estimator to one.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from kelpiex._camera.frame import NOMINAL_CODE_PS, TAPS

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_COUNTS_TO_SMOOTH = 400  # 5 % noise
_COUNTS_TO_SMOOTH_A_TOOTH = 25
_WIDEST_SMOOTHING = 0.2  # of the triangle's half-base; it lowers the apex by 5 %
# Pairs that straddle a clock edge land at the triangle's feet, and are no accidentals.
_FOOT = 0.15
_NOISELESS = 1e-4
_TEETH_CONTRAST = 0.1  # rms; uneven codes and the smoothed apex stay well under it
_TEETH_SIGMAS = 5
_DIP_SIGMAS = 2
_MISSING_SIGMAS, _LEAST_MISSING = 3.5, 0.03
_WIDEST_TOOTH = 0.7  # of the period
_SMOOTHING_HIDES = 3  # sigmas
_FEWEST_BESIDE = 0.1  # accidentals in the sidebands, over those in the window
# The real camera's peak has a sigma of 714 ps, and tails to 3 ns.
_HALF_WINDOW_PS = 5000


class Accidentals(NamedTuple):
    expected: Any
    variance: Any  # of the estimate; the counts in the window have their own
    scale: Any  # of the template


def accidentals(
    template: Any, template_beside: Any, counts_beside: Any, *, weight: Any = 0.0, scale: Any = 1.0
) -> Accidentals:
    """Estimate the accidentals in a window from its sidebands. The arguments broadcast.

    With T and T' a template's sums over the window and the sidebands, and n' the same-frame counts in
    the sidebands,

        A = n' T / T',    var A = (T / T')^2 n' + w (n' / T')^2 (T + T^2 / T').

    This is the on/off estimate of a background, with a measured ratio of
    exposures. The scale n' / T' is not 1: flicker raises it, and true pairs, which displace accidentals
    in a pixel that records one photon a frame, lower it.

    Args:
        template: T. It comes from shifted frames, from the cross-correlation of the two pixels' time
            histograms, or under a free-running laser from the side teeth.
        template_beside: T'. Where it is 0 there are no sidebands, and A = `scale` T.
        counts_beside: n'.
        weight: w, what one counted difference adds to the template: 1 / K for the mean of K shifted
            frames, and 0 for a template without noise.
        scale: The scale where there are no sidebands.
    """
    has_sidebands = np.greater(template_beside, 0)
    beside = np.where(has_sidebands, template_beside, np.inf)
    scale, ratio = np.where(has_sidebands, counts_beside / beside, scale), template / beside
    of_template = weight * scale**2 * (np.maximum(template, weight) + ratio * template)
    return Accidentals(scale * template, ratio**2 * np.maximum(counts_beside, 1) + of_template, scale[()])


def missing_share(scale: Any, found: Any, template_beside: Any, weight: float) -> Any:
    """The share of the template that the sidebands lack, or 0 where chance explains it.

    `scale` is that of independent photons, and `found` that of the sidebands. Pulses that have a new phase
    in each frame, and no side tooth, gather these accidentals under the peak. A source that emits one pair
    at a time never makes them. The histograms of the two are alike, so the error must cover both.
    """
    noise = np.sqrt(np.maximum(scale, 0) * (scale * weight + 1) / np.maximum(template_beside, 1e-9))
    return np.where(scale - found > np.maximum(_MISSING_SIGMAS * noise, _LEAST_MISSING), scale - found, 0)


def half_window_ps(span_ps: float, peak_reach_ps: float = 0.0) -> float:
    """How far on each side of a peak's centre pairs are counted.

    It is 5 ns, which holds a SPAD's tails whether or not a run has the counts to show them, and more for
    a peak that is seen to reach further. `span_ps` is the clock period, or the shutter if that is
    shorter; the 5 ns shrink to leave half of it for sidebands.
    """
    return max(min(_HALF_WINDOW_PS, span_ps / 4), peak_reach_ps)


def running_mean(values: NDArray[Any], bins: int) -> Floats:
    return np.asarray(ndimage.uniform_filter1d(values, bins, output=np.float64, mode="reflect"))


@dataclass(frozen=True, eq=False)
class Axis:
    """The time differences of a histogram, in ps."""

    delta: Floats
    bin_ps: float
    half_base: float  # of the triangle that steady light gives
    period: float | None  # where the differences are wrapped
    calibrated: bool
    envelope: Floats | None = None  # in place of the triangle, where a gate has changed that

    @cached_property
    def triangle(self) -> Floats:
        """With a height of 1. When wrapped, the triangles of neighbouring periods overlap."""
        if self.envelope is not None:
            return self.envelope
        apart = self.distance(0.0)
        images = (apart, self.period - apart) if self.period else (apart,)
        return np.asarray(sum(np.maximum(0, 1 - each / self.half_base) for each in images))

    @property
    def is_circle(self) -> bool:
        """Whether it covers a whole wrapped period, so that its ends join."""
        return bool(self.period and (len(self.delta) + 0.5) * self.bin_ps >= self.period)

    def distance(self, delta_ps: float) -> Floats:
        """Of each bin from this difference; when wrapped, by the shorter way round."""
        apart = self.delta - delta_ps
        return np.asarray(abs(apart - self.period * np.rint(apart / self.period) if self.period else apart))

    @cached_property
    def above_feet(self) -> Flags:
        return np.asarray(self.triangle >= _FOOT * self.triangle.max())

    def bin_at(self, delta_ps: float) -> int:
        return int(self.distance(delta_ps).argmin())

    @property
    def lap(self) -> int:
        """The bins in one lap of a TDC's ring, over which uneven codes average out."""
        return max(1, round(TAPS * NOMINAL_CODE_PS / self.bin_ps))


@dataclass(frozen=True, eq=False)
class Background:
    """A template of the accidentals in a histogram, and the noise that it brings."""

    raw: Floats  # the accidentals expected in each bin at a scale of 1
    weight: float  # what one counted accidental adds to `raw`
    shape: Floats  # for a likelihood, which cannot take an expectation of zero
    box: int  # bins in the running mean that gave `shape`
    usable: Flags  # the bins that a fit may use
    sidebands: Flags  # those that may set the scale
    teeth: bool = False
    scale: float = 1.0  # where there are no sidebands to give it

    @classmethod
    def measured(cls, raw: Floats, weight: float, counts: NDArray[np.int64], axis: Axis) -> "Background":
        widest = max(1, min(len(raw), int(_WIDEST_SMOOTHING * axis.half_base / axis.bin_ps)))
        coarse = running_mean(raw, widest)
        if _has_teeth(raw / weight, coarse / weight, axis.lap):
            # Picked by the shifted frames alone, the teeth would be those that chance made too high.
            together = running_mean(raw / weight + counts, axis.lap)
            high = together >= _FOOT * running_mean(raw / weight, axis.lap).max()
            return cls.toothed(raw, weight, axis.above_feet, axis.above_feet & high, axis)
        box = int(min(widest, _COUNTS_TO_SMOOTH / max(coarse.max() / weight, 1e-9))) // 2 * 2 + 1
        return cls._smooth(raw, weight, box, axis)

    @classmethod
    def given(cls, raw: Floats, weight: float) -> "Background":
        """As it is, where nothing is known of the axis."""
        everywhere = np.ones(len(raw), bool)
        return cls(raw, weight, np.maximum(raw, weight / len(raw)), 1, everywhere, everywhere)

    @classmethod
    def noiseless(cls, total: float, axis: Axis) -> "Background":
        return cls._smooth(
            axis.triangle * max(total, 1) / max(axis.triangle.sum(), 1e-9), _NOISELESS, 1, axis
        )

    @classmethod
    def _smooth(cls, raw: Floats, weight: float, box: int, axis: Axis) -> "Background":
        # No accidental in a whole box is not a certain zero.
        shape = np.maximum(running_mean(raw, box), 0.1 * weight / max(box, len(raw) / 10))
        # A few counts cannot show where the feet are.
        usable = (
            shape >= _FOOT * shape.max() if raw.sum() > 5 * _COUNTS_TO_SMOOTH * weight else axis.above_feet
        )
        return cls(raw, weight, shape, box, usable, usable)

    @classmethod
    def toothed(cls, raw: Floats, weight: float, usable: Flags, sidebands: Flags, axis: Axis) -> "Background":
        """Smoothing would spread the tooth under the peak, and leave its top to be counted as pairs."""
        box = 1
        while 2 * box < axis.lap and box * running_mean(raw, box).max() < _COUNTS_TO_SMOOTH_A_TOOTH * weight:
            box = 2 * box + 1
        fine = running_mean(raw, box)
        in_gaps = np.clip(running_mean(raw, 3 * axis.lap), weight / len(raw) / 2, weight / box / 2)
        shape = np.where(fine > weight / box / 100, fine, in_gaps)
        return cls(raw, weight, shape, box, usable, sidebands, teeth=True)

    @cached_property
    def unsmoothed(self) -> "Background":
        return replace(self, shape=self.raw, box=1)

    def without_lattice(self, code_bins: float) -> "Background":
        """Smoothed over one code, if equal rings put all differences on multiples of it.

        A model of the peak is smooth, and against such a template it would be drawn to one side.
        """
        if not self.teeth or code_bins < 2:
            return self
        box = round(code_bins) | 1
        smooth = running_mean(self.raw, box)
        if ((self.raw - smooth) ** 2).sum() < smooth @ smooth / 2 + 4 * self.weight * smooth.sum():
            return self
        return replace(self, shape=running_mean(self.shape, box), box=box)

    def times(self, factor: float) -> "Background":
        return replace(self, raw=factor * self.raw, shape=factor * self.shape, weight=factor * self.weight)

    def lacks_sidebands(self, peak: Flags) -> bool:
        """Whether the peak covers the one tooth that there is."""
        return self.teeth and self.raw[self.sidebands & ~peak].sum() <= 0.4 * self.raw[peak].sum()

    def covariance(self, gradients: Floats) -> Any:
        """Of quantities whose derivatives with respect to `shape` are the rows of `gradients`."""
        rows = np.atleast_2d(running_mean(gradients, self.box))  # a running mean is its own transpose
        # Not a matrix product, whose threads cost more than they save at this size.
        return np.einsum("ib,jb->ij", rows * self.weight * self.shape, rows).squeeze()


def _has_teeth(counts: Floats, smooth: Floats, lap: int) -> bool:
    """Whether the differences of shifted frames scatter about their running mean by more than chance allows.

    This asks whether the template may be smoothed. A gate or a modulation of 10 % forbids that too, though
    `pulses.locked_pulses` sees no pulse in either. A free-running laser leaves shifted frames smooth.
    """
    starts = np.arange(0, len(counts), lap)
    # The outermost bins of a wrapped histogram are only partly filled.
    cells = slice(1, -1) if lap == 1 else slice(None)
    seen, expected = (np.add.reduceat(each, starts)[cells] for each in (counts, smooth))
    judged = expected > _FOOT * expected.max()
    seen, expected = seen[judged], expected[judged]
    surplus = ((seen - expected) ** 2 / expected - 1).sum()
    by_chance = np.sqrt((2 + 1 / expected).sum())
    return bool(surplus > max(_TEETH_SIGMAS * by_chance, _TEETH_CONTRAST**2 * expected.sum()))


class Count(NamedTuple):
    window: Flags
    on: float
    accidentals: float
    variance: float  # of the accidentals
    scale: float
    beside: float  # the accidentals that the sidebands would hold at a scale of 1; 0 if they gave none

    @property
    def excess(self) -> float:
        return self.on - self.accidentals

    @property
    def excess_variance(self) -> float:
        return max(self.on, 1) + self.variance


def car(on: Any, accidentals: Any, variance: Any) -> tuple[Any, Any]:
    """The excess over the accidentals, and its error. `variance` is that of the accidentals."""
    ratio = on / accidentals
    return ratio - 1, np.sqrt(np.maximum(on, 1) + ratio**2 * variance) / accidentals


def count(
    counts: NDArray[np.int64],
    background: Background,
    window: Flags,
    peak: Flags,
    axis: Axis,
    outside: tuple[float, float] = (0, 0),
) -> Count | None:
    """Count the differences in a window and their accidentals. No model of the peak enters.

    `peak` marks the bins that pairs may reach, which are no sidebands. `outside` is the same-frame and the
    shifted differences beyond the histogram, which serve where it is too narrow for sidebands of its own.
    The result is None without bins in the window, or without any sidebands.
    """
    if not window.any():
        return None
    hidden = background.raw[window].sum() - background.shape[window].sum()
    noise = np.sqrt(background.weight * (background.shape[window].sum() + background.weight))
    if background.teeth or (background.box > 1 and abs(hidden) > _SMOOTHING_HIDES * noise):
        background = background.unsmoothed
    peak = peak | window
    if background.teeth:
        # The flanks of the peak's own tooth hold as large a share of pairs as its top.
        peak = ndimage.maximum_filter1d(peak, axis.lap | 1)
    on, under = int(counts[window].sum()), background.shape[window].sum()
    sidebands = background.sidebands & ~peak
    off, beside = counts[sidebands].sum(), background.shape[sidebands].sum()
    if beside < under < outside[1]:
        off, beside = off + outside[0], beside + outside[1]
    elif background.lacks_sidebands(peak) and not (axis.is_circle and window.mean() > _WIDEST_TOOTH):
        off = beside = 0
    elif beside <= _FEWEST_BESIDE * under:
        return None
    found = accidentals(under, beside, off, weight=background.weight, scale=background.scale)
    return Count(window, on, float(found.expected), float(found.variance), float(found.scale), beside)


def with_dip_allowed_for(
    found: Count, counts: NDArray[np.int64], background: Background, core: Flags
) -> Count:
    """Take the accidentals' scale from the window's own wings, if those lie below it.

    Tails can only add to the wings. Where they hold too few, the accidentals dip about the peak, as they
    do between the neighbours of a real LinoSPAD2, and sidebands further out overstate them.
    """
    wings = found.window & ~core
    seen, template, whole = (
        counts[wings].sum(),
        background.raw[wings].sum(),
        background.raw[found.window].sum(),
    )
    expected = found.scale * template
    if template <= whole / 2 or expected - seen <= _DIP_SIGMAS * np.sqrt(expected + found.variance):
        return found
    near = accidentals(whole - template, template, seen, weight=background.weight)
    return found._replace(accidentals=seen + float(near.expected), variance=float(near.variance))
