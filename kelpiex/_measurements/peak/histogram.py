"""Analyses the summed histogram of some pixel pairs: the kind of light, the peak and its count."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import optimize, special

from kelpiex._camera.frame import NOMINAL_CODE_PS
from kelpiex._measurements.common.bins import DEFAULT_WINDOW_S
from kelpiex._measurements.common.crowds import remark_on_bursts
from kelpiex._physics import peak_fit
from kelpiex._physics.accidentals import Axis, Background, Count, Flags, Floats, car, count
from kelpiex._physics.first_photon import undisplaced, unhide
from kelpiex._physics.peak_fit import AREA, CENTRE, SCALE, SIGMA, WIDE, WIDE_SHARE, Fit, Likelihood, Wide
from kelpiex._physics.peak_search import Bump, find_peak
from kelpiex._physics.side_teeth import find_comb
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


LIGHTS = ("steady", "flickering", "pulsed", "free_running", "bunched", "bursts")

LOCKED = "The light is pulsed in step with the clock, or gated: the accidentals lie in teeth"
LONE_TOOTH = (
    "No other tooth gives the accidentals' scale, so it is that of the shifted frames. "
    "Pulses whose energy changes from frame to frame would read as pairs"
)
FREE_RUNNING = (
    "The light is pulsed and free-running: the same frame has several teeth, which shifted frames lack. "
    "Only what a tooth holds beyond the side teeth counts as a peak"
)
GATHERED = (
    "No peak was fitted: both pixels fire together too seldom for the excess to be pairs. It is accidentals, "
    "gathered by a pulsed, free-running source whose side teeth the histogram does not show. "
    "Widen window_s, or lock the source to the clock"
)
PARTLY_GATHERED = (
    "Accidentals are missing beside the peak. Unless the source gives at most one pair a frame, it is pulsed "
    "and free-running, and the count includes a tooth of accidentals"
)
FLICKERING = (
    "The light flickers or is thermal: the same frame has more accidentals than shifted frames. "
    "Their scale is taken from the sidebands"
)
BUNCHED = (
    "The peak is no higher than the bunching of thermal light (g2 of 2 at most, before the shutter's "
    "clock periods dilute it), so it is no proof of pairs"
)

_SIGMAS = 4
_LACKING = 0.35  # of the accidentals


def _frames_added(pairs: PairSet, counted: Count) -> tuple[float, float, float]:
    """Frames in which both pixels fired, beyond chance: those seen, their noise, and those that pairs add."""
    assert pairs.measured
    by_chance = pairs.by_chance.sum()
    neither = np.prod([1 - hits / pairs.n_frames for hits in pairs.hits], axis=0)
    expected = pairs.excess(counted.window, counted.accidentals) @ pairs.undisplaced
    variance = (1 + pairs.measured.weight) * pairs.by_chance @ neither
    variance += (counted.excess - expected) ** 2 / max(counted.on, 1)
    return pairs.both.sum() - by_chance, np.sqrt(variance + 1), float(expected)


def lacks_accidentals(pairs: PairSet, counted: Count) -> bool:
    """Whether more are missing beside the peak than its pairs would displace."""
    if not pairs.measured:
        return False
    seen, noise, expected = _frames_added(pairs, counted)
    # Without singles, a bright pixel beside a dim one displaces more than is allowed for.
    if pairs.has_singles and expected - seen > max(_SIGMAS * noise, expected / 2):
        return True
    scale = 1 - (counted.excess - expected) / max(pairs.by_chance.sum(), 1e-9)
    scale_noise = np.sqrt(max(scale, 0) * (1 + pairs.measured.weight) / counted.beside)
    return bool(scale - counted.scale > max(_SIGMAS * scale_noise, _LACKING))


def adds_frames(pairs: PairSet, counted: Count) -> bool:
    """Pairs add frames in which both pixels fire. Pulses only move those frames' differences together."""
    seen, noise, expected = _frames_added(pairs, counted)
    return bool(seen > max(3 * noise, expected / 2))


def flickers(pairs: PairSet, values: Mapping[str, Any]) -> bool:
    """The tails of a peak may leave a tenth of it in the sidebands."""
    if "control" not in values or not pairs.measured:
        return False
    least = _SIGMAS * values["control_error"], 0.02 * pairs.measured.raw.sum(), 0.1 * values.get("area", 0)
    return bool(values["control"] > max(least))


def could_be_bunching(pairs: PairSet, values: Mapping[str, Any]) -> bool:
    """Thermal light doubles the coincidences of photons that arrive together, and of no others."""
    top = int((values["model"] - values["background"]).argmax())
    height = values["model"][top] / values["background"][top] - 1
    n_periods = np.fmax(1, float(pairs.result.shutter_s) * 1e12 / pairs.axis.half_base)
    # The teeth of a free-running source need not lie on each other when folded.
    limit = 1 if values["light"] == "free_running" else 1 / n_periods
    noise = np.hypot(
        values["area_error"] / values["area"], np.nan_to_num(values["sigma_error"] / values["sigma"])
    )
    return bool(height * np.exp(-3 * min(noise, 0.3)) <= 1.1 * limit)


WINDOW_SIGMAS = 4
_SIDEBAND_SIGMAS = 5
_RESOLVED_BINS = 0.3
_POOR_FIT = 1e-4
_WIDE_PART = {"gaussian": ("wide_share", "sigma_wide"), "tails": ("tail_share", "tail")}

NO_WIDE_PART = {
    "gaussian": "The data needs no second Gaussian, so one was fitted",
    "tails": "The data needs no tails, so a Gaussian was fitted",
}
POOR_FIT = (
    "The model describes the histogram poorly, so the fitted errors may be too small. "
    "Try tails=True, and under a triangle, check clock_period_s too"
)
UNRESOLVED = "The peak is narrower than the bins, so it has no width; use a smaller bin_s"
ON_THE_SHAPE = (*NO_WIDE_PART.values(), POOR_FIT, UNRESOLVED)  # remarks that do not concern the count


@dataclass
class Found:
    """`values` has the names of the result's variables."""

    values: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    count: Count | None = None

    def name_light(self, light: str, remark: str) -> None:
        self.values["light"] = light
        self.remarks.append(remark)


@dataclass(frozen=True)
class Fitter:
    axis: Axis
    wide: Wide = None
    triangle: bool = False
    window_ps: float | None = None
    centre_ps: float | None = None
    min_significance: float = 3.0
    n_histograms: int = 1

    def describe(self, pairs: PairSet) -> Found:
        counts, measured, found = pairs.counts, pairs.measured, Found({"light": "steady"})
        background = pairs.ideal() if self.triangle or not measured else measured
        bump = find_peak(counts, measured or background, n_histograms=self.n_histograms)
        comb = None
        if background.teeth:
            background = replace(background, scale=pairs.scale_left_by_pairs(background))
            found.name_light("pulsed", LOCKED)
        elif comb := find_comb(counts, self.axis, self._where_to_seek_a_comb(bump)):
            background = comb.background()
            bump = bump._replace(significance=min(bump.significance, comb.significance(self.n_histograms)))
            found.name_light("free_running", FREE_RUNNING)
        found.values["significance"] = bump.significance

        centre_ps, window_ps, peak = self.centre_ps, self.window_ps, np.zeros(len(counts), bool)
        if fit := self._fit(counts, background, bump, found.remarks):
            found.values |= self._fitted(fit, found.remarks)
            inner, outer = (
                self.axis.bin_ps * peak_fit.reach(fit.values, self.wide, sigmas)
                for sigmas in (WINDOW_SIGMAS, _SIDEBAND_SIGMAS)
            )
            peak = abs(self.axis.delta - found.values["centre"]) <= outer + self.axis.bin_ps
            centre_ps = found.values["centre"] if centre_ps is None else centre_ps
            window_ps = inner if window_ps is None else window_ps
            found.values["background"] = fit.values[SCALE] * background.shape
            on_top = peak_fit.counts_in(np.arange(len(counts) + 1.0), fit.values, self.wide)[0]
            found.values["model"] = found.values["background"] + on_top
        else:
            sidebands = background.sidebands
            scale = counts[sidebands].sum() / background.shape[sidebands].sum() if sidebands.any() else 1
            found.values["background"] = scale * background.shape
        if window_ps is not None:
            if comb:
                centre = self.axis.bin_at(centre_ps or 0.0)
                background = comb.for_window(centre, 2 * window_ps / self.axis.bin_ps).background()
            self._count(pairs, background, peak, centre_ps or 0.0, window_ps, found)
        if measured:
            found.values |= _control(pairs, measured, peak | found.count.window if found.count else peak)
        return self._judged(pairs, fit, found)

    def _where_to_seek_a_comb(self, bump: Bump) -> Bump:
        if bump.significance > 0:
            return bump
        return Bump(self.axis.bin_at(self.centre_ps or 0.0), 1, 0.0)

    def _fit(self, counts: Any, background: Background, bump: Bump, remarks: list[str]) -> Fit | None:
        if bump.significance < self.min_significance:
            remarks.append(f"No peak reaches {self.min_significance:g} sigma")
        elif not (
            fit := Likelihood(counts, background, bump, self.wide).fit(NOMINAL_CODE_PS / self.axis.bin_ps)
        ):
            remarks.append("No peak was fitted: the fit failed on a significant excess")
        elif min(fit.values[CENTRE], len(counts) - fit.values[CENTRE]) < 2 * fit.values[SIGMA]:
            remarks.append("No peak was fitted: the excess runs past the histogram's end; widen its window_s")
        else:
            return fit
        return None

    def _fitted(self, fit: Fit, remarks: list[str]) -> dict[str, Any]:
        bin_ps = self.axis.bin_ps
        names = {SCALE: "background_scale", AREA: "area", CENTRE: "centre", SIGMA: "sigma"}
        if self.wide and len(fit.values) > WIDE_SHARE:
            names |= dict(zip((WIDE_SHARE, WIDE), _WIDE_PART[self.wide], strict=True))
        elif self.wide:
            remarks.append(NO_WIDE_PART[self.wide])
        values: dict[str, Any] = {"peak_found": True}
        for index, name in names.items():
            unit = bin_ps if index in (CENTRE, SIGMA, WIDE) else 1
            values[name] = unit * fit.values[index]
            values[f"{name}_error"] = unit * np.sqrt(abs(fit.covariance[index, index]))
        values["centre"] += self.axis.delta[0] - bin_ps / 2
        gradient = optimize.approx_fprime(fit.values, peak_fit.fwhm, 1e-6, self.wide)
        values["fwhm"] = bin_ps * peak_fit.fwhm(fit.values, self.wide)
        values["fwhm_error"] = bin_ps * np.sqrt(abs(gradient @ fit.covariance @ gradient))
        if fit.values[SIGMA] < _RESOLVED_BINS:
            remarks.append(UNRESOLVED)
            values |= dict.fromkeys(("sigma", "sigma_error", "fwhm", "fwhm_error"), np.nan)
            values["centre_error"] = bin_ps / np.sqrt(12)
        values["jitter_per_detector"] = values["sigma"] / np.sqrt(2)
        values["jitter_per_detector_error"] = values["sigma_error"] / np.sqrt(2)
        if fit.degrees_of_freedom > 0:
            values["reduced_chi2"] = fit.chi2 / fit.degrees_of_freedom
            values["p_value"] = special.chdtrc(fit.degrees_of_freedom, fit.chi2)
            if values["p_value"] < _POOR_FIT:
                remarks.append(POOR_FIT)
        return values

    def _count(
        self,
        pairs: PairSet,
        background: Background,
        peak: Flags,
        centre_ps: float,
        window_ps: float,
        found: Found,
    ) -> None:
        delta, bin_ps = self.axis.delta, self.axis.bin_ps
        window = abs(delta - centre_ps) <= max(window_ps, bin_ps / 2) * (1 + 1e-9)
        found.count = counted = count(pairs.counts, background, window, peak, self.axis)
        if not counted:
            found.remarks.append(
                "No coincidences were counted: the histogram must hold their window and sidebands"
            )
            return
        start, stop = delta[window][[0, -1]] + [-bin_ps / 2, bin_ps / 2]
        if start > centre_ps - window_ps + bin_ps or stop < centre_ps + window_ps - bin_ps:
            found.remarks.append("The histogram's end cuts the coincidence window")
        if not counted.beside and found.values["light"] == "pulsed":
            found.remarks.append(LONE_TOOTH)
        error = np.sqrt(counted.excess_variance)
        values = {"window_start": start, "window_stop": stop}
        values |= {"n_coincidences": counted.excess, "n_coincidences_error": error}
        if counted.accidentals > 0:
            values["car"], values["car_error"] = car(counted.on, counted.accidentals, counted.variance)
        else:
            found.remarks.append("No accidentals were seen, so there is no ratio to them")
        if pairs.has_singles:
            excess = pairs.excess(window, counted.accidentals)
            gain = unhide(pairs.n_frames, *pairs.hits, pairs.both, excess).gain
            values["n_coincidences_corrected"] = gain @ excess
            in_window = pairs.inside(window) + 1e-9
            values["n_coincidences_corrected_error"] = error * np.sqrt(np.average(gain**2, weights=in_window))
        found.values |= values

    def _judged(self, pairs: PairSet, fit: Fit | None, found: Found) -> Found:
        """Names what is not steady light with pairs in it."""
        values = found.values
        if values["light"] == "steady":
            if fit and found.count and lacks_accidentals(pairs, found.count):
                if not adds_frames(pairs, found.count):
                    kept = {name: values[name] for name in ("control", "control_error") if name in values}
                    return Found(kept | {"light": "free_running", "significance": 0.0}, [GATHERED])
                found.remarks.append(PARTLY_GATHERED)
            elif flickers(pairs, values):
                found.name_light("flickering", FLICKERING)
        if (fit or found.count) and (remark := remark_on_bursts(pairs.result)):
            found.name_light("bursts", remark)
        elif fit and could_be_bunching(pairs, values):
            found.name_light("bunched", BUNCHED)
        return found


def _control(pairs: PairSet, measured: Background, peak: Flags) -> dict[str, float]:
    """What the shifted frames, as they are, leave beside the peak."""
    beside = measured.usable & ~peak
    if not beside.any():
        return {}
    on, shifted = pairs.counts[beside].sum(), measured.raw[beside].sum()
    return {"control": on - shifted, "control_error": np.sqrt(max(on + measured.weight * shifted, 1))}
