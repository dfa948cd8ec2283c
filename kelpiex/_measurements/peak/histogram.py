"""The histogram of a set of pixel pairs, summed so that the pairs of one source lie in one peak."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._measurements.common.bins import DEFAULT_WINDOW_S
from kelpiex._physics.peak.accidentals import Axis, Background, Flags, Floats, running_mean
from kelpiex._physics.peak.alignment import Integers, align, folded, image_spacing, moved
from kelpiex._physics.peak.first_photon import undisplaced
from kelpiex._physics.peak.peak_search import Bump
from kelpiex._physics.timing.clock import code_span_s
from kelpiex._schema.provenance import Provenance
from kelpiex._util.errors import KelpieError

MIN_BINS = 9
_SHORTEST_PERIOD_PS = 10_000
_ACCIDENTALS_TO_JUDGE = 200
_TRIANGLE_TOLERANCE = 0.3  # six standard deviations at that many; real clocks differ by a factor
_WHOLE_PERIOD = 0.95  # a period that was estimated from the codes is off by less
_UNPLACED_SHARE = 0.05


def usable_pairs(result: xr.Dataset, background: str) -> Flags:
    name = Provenance.of(result).name
    if result.sizes["delta"] < MIN_BINS:
        raise KelpieError(f"{name}: a fit needs {MIN_BINS} bins. Use a wider window_s or a smaller bin_s.")
    observed = result.n_frames.values[0] > 0
    if "hits_a" in result:  # a pixel that the calibration has no times for
        observed &= (result.hits_a.values * result.hits_b.values > 0) | ~result.outside.values.any(axis=0)
    if background == "triangle":
        if not result.clock_period_s > 0:
            raise KelpieError(
                f"{name}: the triangle needs the clock. Open the run with clock_period_s= (--clock)."
            )
        return np.asarray(observed)
    has_background = ~np.isnan(result.background.values[:, 0])
    if observed.any() and not has_background.any():
        raise KelpieError(
            f"{name} has no shifted frames to measure the background from. "
            "Use max_lag of 1 or more on consecutive frames, or background='triangle'."
        )
    return np.asarray(observed & has_background)


@dataclass(frozen=True, eq=False)
class Timebase:
    """The bins of a result of `coincidences`, and the times that its differences depend on."""

    axis: Axis
    period_ps: float  # the stated one, or else the span of the codes; NaN if neither is known
    shutter_ps: float  # NaN if unknown
    is_stated: bool

    @classmethod
    def of(cls, result: xr.Dataset) -> "Timebase":
        delta, bin_ps = result.delta.values, float(result.bin_s) * 1e12
        period, shutter = float(result.clock_period_s) * 1e12, float(result.shutter_s) * 1e12 or np.nan
        if not (is_stated := period > 0) and "code_counts" in result and not Provenance.of(result).gates:
            period = (code_span_s(result.code_counts.values) or np.nan) * 1e12
        elif not is_stated and "ungated_photons" in result:
            before_gate = np.append(0, result.ungated_photons.values.sum(axis=0).round().astype(np.int64))
            period = (code_span_s(before_gate) or np.nan) * 1e12
        half_base = np.fmin(period if period > 0 else _reach_of_accidentals(result), shutter)
        calibrated = bool(result.calibration_id.item())
        axis = Axis(delta, bin_ps, float(half_base), period if result.wrap else None, calibrated)
        return cls(axis, period, shutter, is_stated)

    @property
    def period_bins(self) -> int:
        """The bins in a period, or 0 unless the histogram holds every difference."""
        axis = self.axis
        reach = min(-axis.delta[0], axis.delta[-1]) + axis.bin_ps
        whole = 2 * reach >= axis.period if axis.period else reach >= _WHOLE_PERIOD * self.period_ps
        n_bins = round(self.period_ps / axis.bin_ps) if whole else 0
        return n_bins if n_bins >= MIN_BINS else 0


def _reach_of_accidentals(result: xr.Dataset) -> float:
    delta, accidentals = result.delta.values, np.nansum(result.background.values, axis=0)
    if accidentals.sum() > _ACCIDENTALS_TO_JUDGE / 8:
        # A triangle reaches three times as far as its mean, and one that the window cuts, further.
        reach = 3 * np.average(abs(delta), weights=accidentals)
        if reach < 0.8 * abs(delta).max():
            return float(max(reach, _SHORTEST_PERIOD_PS))
    return DEFAULT_WINDOW_S * 1e12


@dataclass(frozen=True, eq=False)
class PairSet:
    """Some pairs of a result, seen on an axis of their own. Arrays without `delta` lie along these pairs.

    Where the result holds a whole clock period, the axis is that period, so the peak's image is on the peak.
    """

    result: xr.Dataset
    pairs: NDArray[np.intp]
    timebase: Timebase
    period_bins: int  # 0 where the axis is the result's
    shifts: Integers  # the bins by which each pair's own delay is taken off
    summed: Flags  # the pairs in `counts`; the others are only counted in the window that those give
    middle: int = 0  # of the axis, in bins from zero
    unplaced_ps: float = 0.0  # how far from the peak the pairs of pixels without a delay of their own may lie

    @classmethod
    def of(cls, result: xr.Dataset, pairs: NDArray[np.intp], timebase: Timebase) -> "PairSet":
        n = len(pairs)
        return cls(result, pairs, timebase, timebase.period_bins, np.zeros(n, np.int64), np.ones(n, bool))

    def along_pairs(self, name: str) -> Any:
        variable = self.result.variables[name]
        return variable.values[:, self.pairs] if "lag" in variable.dims else variable.values[self.pairs]

    @cached_property
    def axis(self) -> Axis:
        stored, n = self.timebase.axis, self.period_bins
        if not n:
            return stored
        period = n * stored.bin_ps
        delta = stored.bin_ps * (np.arange(n, dtype=np.float64) - n // 2 + self.middle)
        half_base = stored.half_base if stored.half_base < self.timebase.period_ps else period
        return replace(stored, delta=delta, period=period, half_base=half_base)

    @property
    def _first(self) -> int:
        """Where the result's first bin lies on the axis."""
        return round((self.timebase.axis.delta[0] - self.axis.delta[0]) / self.axis.bin_ps)

    def _on_axis(self, histograms: NDArray[Any]) -> NDArray[Any]:
        if self.period_bins:
            histograms = folded(histograms, self._first, self.period_bins)
        return moved(histograms, self.shifts)

    @cached_property
    def _stored(self) -> Integers:
        return np.asarray(self.result.variables["counts"].values[0, self.pairs])

    @cached_property
    def by_pair(self) -> Integers:
        return self._on_axis(self._stored)

    @cached_property
    def counts(self) -> Integers:
        return np.asarray(self.by_pair.sum(axis=0, where=self.summed[:, None]))

    @cached_property
    def _shifted(self) -> Floats:
        return self._on_axis(self.along_pairs("background"))

    @cached_property
    def measured(self) -> Background | None:
        """The shifted frames, if there are any."""
        raw = self._shifted.sum(axis=0, where=self.summed[:, None])
        if np.isnan(raw).any():
            return None
        variance = (self.along_pairs("residual_error") ** 2 - self._stored).sum(where=self.summed[:, None])
        weight = variance / raw.sum() if raw.any() else 1 / max(self.result.sizes["lag"] - 1, 1)
        return Background.measured(raw, weight, self.counts, self.axis)

    def aligned(self) -> "PairSet":
        """With each pixel's own delay taken off, if their peaks lie apart."""
        if self.summed.sum() < 2 or not self.measured:
            return self
        a, b = (self.along_pairs(f"row_{arm}") << 16 | self.along_pairs(f"col_{arm}") for arm in "ab")
        counts, shifted = self.by_pair * self.summed[:, None], self._shifted * self.summed[:, None]
        shifts, placed = align(counts, shifted, self.measured.weight, (a, b), self.axis)
        if not shifts.any():
            return self
        in_doubt = self.by_chance[~placed & self.summed].sum() > _UNPLACED_SHARE * self.by_chance.sum()
        return replace(self, shifts=shifts, unplaced_ps=in_doubt * self.axis.bin_ps * abs(shifts).max())

    def centred_on(self, bump: Bump) -> "PairSet":
        """With the axis about this peak, or about its image if that is the stronger one."""
        n, stored = self.period_bins, self.timebase.axis
        if not n:
            return self
        middle = round(self.axis.delta[bump.middle % n] / stored.bin_ps)
        if not stored.period:
            image = middle - n if middle > 0 else middle + n
            counts, residual = self._stored_sums
            near, far = (
                stored.distance(each * stored.bin_ps) <= stored.bin_ps * max(bump.width, stored.lap)
                for each in (middle, image)
            )
            if residual[far].sum() - residual[near].sum() > 3 * np.sqrt(counts[near | far].sum() + 1):
                middle = image
            exact = stored.calibrated and self.timebase.is_stated
            if not exact and not (self.measured and self.measured.teeth):
                n = image_spacing(counts, stored.bin_at(middle * stored.bin_ps), n)
        if n == self.period_bins and abs(middle) < n // 8:
            return self
        return replace(self, middle=middle, period_bins=n)

    @cached_property
    def _stored_sums(self) -> tuple[Integers, Floats]:
        """The same-frame counts and their excess over shifted frames, on the result's axis."""
        counts = moved(self._stored, self.shifts).sum(axis=0)
        return counts, counts - np.nan_to_num(moved(self.along_pairs("background"), self.shifts).sum(axis=0))

    def accidentals_on_stored_axis(self, curve: Floats) -> Floats:
        stored, weights = self.timebase.axis, self.timebase.axis.triangle
        if self.measured and (self.measured.teeth or Provenance.of(self.result).gates):
            box = max(stored.lap, 2 * self.measured.box)
            seen = running_mean(self.along_pairs("background").sum(axis=0), box).clip(0)
            weights = seen + 1e-6 * weights**8  # where none were seen, the nearer image has them
        in_sum = max(self.by_chance[self.summed].sum(), 1e-9)
        return self._on_stored_axis(curve, weights, (self.by_chance + 1e-9 / self.summed.sum()) / in_sum)

    def peak_on_stored_axis(self, curve: Floats, centre_ps: float) -> Floats:
        stored, residual = self.timebase.axis, self._stored_sums[1]
        in_peak = curve >= curve.max() / 20
        is_main = abs(stored.delta - centre_ps) <= len(curve) * stored.bin_ps / 2
        in_images = residual * in_peak[(np.arange(len(residual)) + self._first) % len(curve)]
        main = np.clip(in_images[is_main].sum() / max(in_images.sum(), 1e-9), 1e-3, 1)
        return self._on_stored_axis(curve, np.where(is_main, main, 1 - main), self.shares_of_peak(in_peak))

    def shares_of_peak(self, window: Flags) -> Floats:
        """Each pair's share of the summed excess in a window."""
        shifted = np.nan_to_num(self._shifted[:, window].sum(axis=1))
        excess = (self.inside(window) - shifted).clip(0) * self.summed + 1e-9
        return np.asarray(excess / excess.sum())

    def on_peak_and_image(self, window: Flags, centre_ps: float) -> Floats:
        """A window's differences, as (same frame or shifted frames, at the centre or a period away)."""
        stored, (counts, residual) = self.timebase.axis, self._stored_sums
        inside = window[(np.arange(len(counts)) + self._first) % len(window)]
        is_image = abs(stored.delta - centre_ps) > len(window) * stored.bin_ps / 2
        return np.array([np.bincount(is_image, inside * each, 2) for each in (counts, counts - residual)])

    def _on_stored_axis(self, curve: Floats, weights: Floats, of_pairs: Floats) -> Floats:
        """Undoes the shifts, by each pair's share, and the folding, by the `weights` of the result's bins."""
        shifts, number = np.unique(self.shifts, return_inverse=True)
        curve = np.average([np.roll(curve, by) for by in shifts], 0, np.bincount(number, of_pairs))
        curve *= of_pairs.sum()
        bins, weights = (np.arange(len(weights)) + self._first) % len(curve), weights + 1e-9
        return np.asarray(curve[bins] * weights / np.bincount(bins, weights)[bins])

    @cached_property
    def n_frames(self) -> Integers:
        return np.asarray(self.along_pairs("n_frames")[0])

    @cached_property
    def both(self) -> Integers:
        """The frames in which both pixels fired."""
        return np.asarray(self._stored.sum(axis=1) + self.along_pairs("outside")[0])

    @cached_property
    def _shifted_outside(self) -> Floats:
        outside, n_frames = (self.along_pairs(name)[1:].sum(axis=0) for name in ("outside", "n_frames"))
        return np.asarray(outside * self.n_frames / np.maximum(n_frames, 1))

    @property
    def outside(self) -> tuple[float, float]:
        """The differences beyond the histogram, in the same frame and in shifted frames."""
        own, shifted = self.along_pairs("outside")[0], self._shifted_outside
        return float(own[self.summed].sum()), float(shifted[self.summed].sum())

    @cached_property
    def by_chance(self) -> Floats:
        """`both` in shifted frames, scaled to the frames of lag 0. Without any, it is `both`."""
        shifted = self.along_pairs("background").sum(axis=1) + self._shifted_outside
        return np.asarray(np.where(np.isnan(shifted), self.both, shifted))

    @property
    def has_singles(self) -> bool:
        return "hits_a" in self.result

    @cached_property
    def hits(self) -> tuple[Any, Any]:
        """A result without singles is taken to have pixels that are equally bright."""
        if self.has_singles:
            return self.along_pairs("hits_a"), self.along_pairs("hits_b")
        return (np.sqrt(self.by_chance * self.n_frames),) * 2

    @cached_property
    def undisplaced(self) -> Floats:
        return np.asarray(undisplaced(self.n_frames, *self.hits))

    def inside(self, window: Flags) -> Integers:
        return np.asarray(self.by_pair[:, window].sum(axis=1))

    def excess(self, window: Flags, accidentals: float) -> Floats:
        """Each pair's part of the coincidences in a window that holds so many accidentals in all."""
        shares = (self.by_chance + 1e-9) / (self.by_chance + 1e-9).sum()
        return np.asarray(self.inside(window) - accidentals * shares)

    def delays_ps(self, centre_ps: float) -> Floats:
        """How long after the photon of A that of B is recorded, before any calibration."""
        taken_off = self.along_pairs("delay_taken_off") if "delay_taken_off" in self.result else 0
        return np.asarray(centre_ps + self.axis.bin_ps * self.shifts + taken_off)

    def pairs_by_totals(self, weight: float) -> tuple[float, float]:
        """The pairs that explain how often both pixels fire, whatever the times, and their variance."""
        neither = np.prod([1 - hits / self.n_frames for hits in self.hits], axis=0)
        found = ((self.both - self.by_chance) / self.undisplaced)[self.summed].sum()
        return found, ((1 + weight) * self.by_chance * neither / self.undisplaced**2)[self.summed].sum()

    def scale_left_by_pairs(self, teeth: Background, flicker: float) -> float:
        """A tooth over that of shifted frames, which lack the pairs, and the share `flicker` of the tooth."""
        by_chance = max(self.by_chance[self.summed].sum(), 1e-9)
        # A pair displaces accidentals that hold one of its photons, so it spares those of two dark counts.
        parts = np.array_split(np.flatnonzero(teeth.usable), MIN_BINS)
        floor = np.median(
            [teeth.raw[part].sum() / max(self.axis.triangle[part].sum(), 1e-9) for part in parts]
        )
        in_teeth = 1 - floor * self.axis.half_base / self.axis.bin_ps / by_chance
        added = self.both - self.by_chance * (1 + flicker * in_teeth)
        displaced = (added * (1 / self.undisplaced - 1))[self.summed].sum() / by_chance
        return float(max(1 + flicker - displaced / np.sqrt(max(in_teeth, 0.05)), 1e-3))

    def ideal(self) -> Background:
        """Under a triangle of the wrong base, the accidentals themselves would be fitted as a peak."""
        measured, name, stored = self.measured, Provenance.of(self.result).name, self.timebase.axis
        if measured and measured.raw.sum() >= _ACCIDENTALS_TO_JUDGE * measured.weight:
            shapes = self.along_pairs("background").sum(axis=0), stored.triangle
            seen, expected = (np.average(abs(stored.delta), weights=each) for each in shapes)
            if abs(seen / expected - 1) > _TRIANGLE_TOLERANCE:
                raise KelpieError(
                    f"{name}: the accidentals are {seen / expected:.2g} times as wide as the triangle of its "
                    "clock and shutter. Correct clock_period_s or shutter_s, or use background='measured'."
                )
        if measured and measured.teeth:
            raise KelpieError(
                f"{name}: the accidentals lie in teeth, as under pulsed light, and form no triangle. "
                "Use background='measured'."
            )
        return Background.noiseless((measured.raw if measured else self.counts).sum(), self.axis)
