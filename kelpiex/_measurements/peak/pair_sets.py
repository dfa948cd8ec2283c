"""The histogram of a set of pixel pairs, with what its frames say as a whole."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._measurements.common.bins import DEFAULT_WINDOW_S
from kelpiex._measurements.peak.peak_background import Axis, Background, Flags, Floats
from kelpiex._physics.first_photon import undisplaced
from kelpiex._util.errors import KelpieError

MIN_BINS = 9
_SHORTEST_PERIOD_PS = 10_000
_ACCIDENTALS_TO_JUDGE = 200
_TRIANGLE_TOLERANCE = 0.3  # six standard deviations at that many; real clocks differ by a factor


def usable_pairs(result: xr.Dataset, background: str) -> Flags:
    name = result.attrs.get("run", "The result")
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


def axis_of(result: xr.Dataset) -> Axis:
    delta, bin_ps = result.delta.values, float(result.bin_s) * 1e12
    period, shutter = float(result.clock_period_s) * 1e12, float(result.shutter_s) * 1e12
    if not period > 0:
        period = DEFAULT_WINDOW_S * 1e12
        accidentals = np.nansum(result.background.values, axis=0)
        if accidentals.sum() > _ACCIDENTALS_TO_JUDGE / 8:
            # A triangle reaches three times as far as its mean, and one that the window cuts, further.
            reach = 3 * np.average(abs(delta), weights=accidentals)
            period = max(reach, _SHORTEST_PERIOD_PS) if reach < 0.8 * abs(delta).max() else period
    return Axis(
        delta,
        bin_ps,
        min(period, shutter if shutter > 0 else np.inf),
        period if result.wrap else None,
        bool(result.calibration_id.item()),
    )


@dataclass(frozen=True, eq=False)
class PairSet:
    """Arrays without `delta` lie along the pairs of the set."""

    result: xr.Dataset
    pairs: NDArray[np.intp]
    axis: Axis
    folding: NDArray[np.int64] | None = None  # for each bin of the result, its bin on the axis

    def wrapped(self) -> "PairSet":
        """With differences modulo the clock period, if the histogram holds all of them."""
        axis, period = self.axis, float(self.result.clock_period_s) * 1e12
        if axis.period or not min(-axis.delta[0], axis.delta[-1]) + axis.bin_ps >= period:
            return self
        n_bins = round(period / axis.bin_ps)
        folding = (np.rint(axis.delta / axis.bin_ps).astype(np.int64) + n_bins // 2) % n_bins
        delta = np.asarray(axis.bin_ps * (np.arange(n_bins) - n_bins // 2), np.float64)
        return replace(self, axis=replace(axis, delta=delta, period=period), folding=folding)

    def _on_axis(self, histogram: NDArray[Any]) -> Any:
        return (
            histogram
            if self.folding is None
            else np.bincount(self.folding, histogram).astype(histogram.dtype)
        )

    def _of(self, name: str) -> Any:
        variable = self.result.variables[name]
        return variable.values[:, self.pairs] if "lag" in variable.dims else variable.values[self.pairs]

    @cached_property
    def by_pair(self) -> NDArray[np.int64]:
        return np.asarray(self.result.variables["counts"].values[0, self.pairs])

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.asarray(self._on_axis(self.by_pair.sum(axis=0)))

    @cached_property
    def n_frames(self) -> NDArray[np.int64]:
        return np.asarray(self._of("n_frames")[0])

    @cached_property
    def both(self) -> NDArray[np.int64]:
        """The frames in which both pixels fired."""
        return np.asarray(self.by_pair.sum(axis=1) + self._of("outside")[0])

    @cached_property
    def by_chance(self) -> Floats:
        """The same in shifted frames, scaled to the frames of lag 0. Without any, it is `both`."""
        outside, n_frames = (self._of(name)[1:].sum(axis=0) for name in ("outside", "n_frames"))
        shifted = self._of("background").sum(axis=1) + outside * self.n_frames / np.maximum(n_frames, 1)
        return np.asarray(np.where(n_frames > 0, shifted, self.both))

    @property
    def has_singles(self) -> bool:
        return "hits_a" in self.result

    @cached_property
    def hits(self) -> tuple[Any, Any]:
        """A result without singles is taken to have pixels that are equally bright."""
        if self.has_singles:
            return self._of("hits_a"), self._of("hits_b")
        return (np.sqrt(self.by_chance * self.n_frames),) * 2

    @cached_property
    def undisplaced(self) -> Floats:
        return np.asarray(undisplaced(self.n_frames, *self.hits))

    def inside(self, window: Flags) -> NDArray[np.int64]:
        return np.asarray(
            self.by_pair[:, window if self.folding is None else window[self.folding]].sum(axis=1)
        )

    def excess(self, window: Flags, accidentals: float) -> Floats:
        """Each pair's part of the coincidences in a window that holds so many accidentals in all."""
        shares = self.by_chance / max(self.by_chance.sum(), 1e-9)
        return np.asarray(self.inside(window) - accidentals * shares)

    @cached_property
    def measured(self) -> Background | None:
        raw = self._on_axis(self._of("background").sum(axis=0))
        if np.isnan(raw).any():
            return None
        variance = (self._of("residual_error") ** 2 - self.by_pair).sum()
        weight = variance / raw.sum() if raw.any() else 1 / max(self.result.sizes["lag"] - 1, 1)
        return Background.measured(raw, weight, self.counts, self.axis)

    def scale_left_by_pairs(self, teeth: Background) -> float:
        """The share of a tooth that is not displaced, if shifted frames lack nothing but pairs."""
        by_chance = max(self.by_chance.sum(), 1e-9)
        displaced = ((self.both - self.by_chance) * (1 / self.undisplaced - 1)).sum() / by_chance
        # A pair displaces accidentals that hold one of its photons, so it spares those of two dark counts.
        parts = np.array_split(np.flatnonzero(teeth.usable), MIN_BINS)
        floor = np.median(
            [teeth.raw[part].sum() / max(self.axis.triangle[part].sum(), 1e-9) for part in parts]
        )
        in_teeth = 1 - floor * self.axis.half_base / self.axis.bin_ps / by_chance
        return float(max(1 - displaced / np.sqrt(max(in_teeth, 0.05)), 1e-3))

    def ideal(self) -> Background:
        """Under a triangle of the wrong base, the accidentals themselves would be fitted as a peak."""
        measured, name = self.measured, self.result.attrs.get("run", "The result")
        if measured and measured.raw.sum() >= _ACCIDENTALS_TO_JUDGE * measured.weight:
            seen, expected = (
                np.average(abs(self.axis.delta), weights=each) for each in (measured.raw, self.axis.triangle)
            )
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
