"""Finds, fits and counts the peak of one histogram."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import optimize, special

from kelpiex._camera.frame import NOMINAL_CODE_PS
from kelpiex._measurements.common.crowds import remark_on_bursts
from kelpiex._measurements.peak import look_alikes, peak_shapes
from kelpiex._measurements.peak.counting import Count, car, count
from kelpiex._measurements.peak.pair_sets import PairSet
from kelpiex._measurements.peak.peak_background import Axis, Background, Flags
from kelpiex._measurements.peak.peak_model import Fit, Likelihood
from kelpiex._measurements.peak.peak_search import Bump, strongest_bump
from kelpiex._measurements.peak.peak_shapes import AREA, CENTRE, SCALE, SIGMA, WIDE, WIDE_SHARE, Wide
from kelpiex._measurements.peak.side_teeth import find_comb
from kelpiex._physics.first_photon import unhide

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
        bump = strongest_bump(counts, measured or background, self.n_histograms)
        comb = None
        if background.teeth:
            background = replace(background, scale=pairs.scale_left_by_pairs(background))
            found.name_light("pulsed", look_alikes.LOCKED)
        elif comb := find_comb(counts, self.axis, self._where_to_seek_a_comb(bump)):
            background = comb.background()
            bump = bump._replace(significance=min(bump.significance, comb.significance(self.n_histograms)))
            found.name_light("free_running", look_alikes.FREE_RUNNING)
        found.values["significance"] = bump.significance

        centre_ps, window_ps, peak = self.centre_ps, self.window_ps, np.zeros(len(counts), bool)
        if fit := self._fit(counts, background, bump, found.remarks):
            found.values |= self._fitted(fit, found.remarks)
            inner, outer = (
                self.axis.bin_ps * peak_shapes.reach(fit.values, self.wide, sigmas)
                for sigmas in (WINDOW_SIGMAS, _SIDEBAND_SIGMAS)
            )
            peak = abs(self.axis.delta - found.values["centre"]) <= outer + self.axis.bin_ps
            centre_ps = found.values["centre"] if centre_ps is None else centre_ps
            window_ps = inner if window_ps is None else window_ps
            found.values["background"] = fit.values[SCALE] * background.shape
            on_top = peak_shapes.counts_in(np.arange(len(counts) + 1.0), fit.values, self.wide)[0]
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
        gradient = optimize.approx_fprime(fit.values, peak_shapes.fwhm, 1e-6, self.wide)
        values["fwhm"] = bin_ps * peak_shapes.fwhm(fit.values, self.wide)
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
            found.remarks.append(look_alikes.LONE_TOOTH)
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
            if fit and found.count and look_alikes.lacks_accidentals(pairs, found.count):
                if not look_alikes.adds_frames(pairs, found.count):
                    kept = {name: values[name] for name in ("control", "control_error") if name in values}
                    return Found(
                        kept | {"light": "free_running", "significance": 0.0}, [look_alikes.GATHERED]
                    )
                found.remarks.append(look_alikes.PARTLY_GATHERED)
            elif look_alikes.flickers(pairs, values):
                found.name_light("flickering", look_alikes.FLICKERING)
        if (fit or found.count) and (remark := remark_on_bursts(pairs.result)):
            found.name_light("bursts", remark)
        elif fit and look_alikes.could_be_bunching(pairs, values):
            found.name_light("bunched", look_alikes.BUNCHED)
        return found


def _control(pairs: PairSet, measured: Background, peak: Flags) -> dict[str, float]:
    """What the shifted frames, as they are, leave beside the peak."""
    beside = measured.usable & ~peak
    if not beside.any():
        return {}
    on, shifted = pairs.counts[beside].sum(), measured.raw[beside].sum()
    return {"control": on - shifted, "control_error": np.sqrt(max(on + measured.weight * shifted, 1))}
