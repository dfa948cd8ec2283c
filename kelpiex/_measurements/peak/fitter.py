"""Names the light of one histogram, and finds, fits and counts its peak."""

import weakref
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr
from dask.base import is_dask_collection
from scipy import optimize, special
from xxhash import xxh3_128_digest

from kelpiex._camera.frame import NOMINAL_CODE_PS
from kelpiex._measurements.common.code_times import has_measured_laps
from kelpiex._measurements.peak.corrections import (
    WITHIN_A_PULSE_PS,
    Counted,
    GroupCrosstalk,
    without_talking_neighbours,
)
from kelpiex._measurements.peak.delay import Delay, shown_share, time_scale_error
from kelpiex._measurements.peak.histogram import PairSet
from kelpiex._physics.peak import peak_fit
from kelpiex._physics.peak.accidentals import (
    Count,
    Flags,
    accidentals,
    car,
    count,
    half_window_ps,
    missing_share,
    running_mean,
    with_dip_allowed_for,
)
from kelpiex._physics.peak.alignment import delay_variance
from kelpiex._physics.peak.peak_fit import AREA, CENTRE, SCALE, SIGMA, WIDE, WIDE_SHARE, Fit, Wide
from kelpiex._physics.peak.peak_search import Bump, find_peak
from kelpiex._physics.peak.side_teeth import Comb, find_comb
from kelpiex._physics.timing.tdc import LAP_RMS
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.shared import error_of

LIGHTS = ("steady", "flickering", "pulsed", "free_running", "bunched", "bursts")  # the last in format 1 only

# How the result was made.
_METHODS = {
    "pulsed": "The light is pulsed in step with the clock, or gated: the accidentals lie in teeth",
    "free_running": "The light is pulsed and free-running: the same frame has several teeth, which shifted "
    "frames lack. Only what a tooth holds beyond the side teeth counts as a peak",
    "flickering": "The light flickers or is thermal: the same frame has more accidentals than shifted "
    "frames. Their scale is taken from the sidebands",
    "bunched": "The peak is no higher than the bunching of thermal light (g2 of 2 at most, before the "
    "shutter's clock periods dilute it), so it is no proof of pairs",
}
_LONE_TOOTH = "No other tooth gives the accidentals' scale, so it is that of the shifted frames"
_UNEQUAL_PULSES = "The pulses' energy varies, so neighbours within a group give the accidentals' scale"
_ALIGNED = "The pixels' peaks lie apart, so each pair's own delay was taken off before they were summed"
_NEIGHBOURS = "Neighbours across the two groups are left out of the fit, and counted less their cross-talk"
_FURTHER = "Pairs were also found away from the peak, and the window takes them in"
_MISSING = (
    "The sidebands lack accidentals. Free-running pulses gather them under the peak, and a source of single "
    "pairs has none. The error covers both"
)
_STATED_DELAY = "The whole clock periods in assumed_delay are from delay_s"
_POOR_FIT = "The model describes the peak poorly, so fwhm is read from the histogram"

# Why a value is NaN, as a topic and a sentence.
Reason = tuple[str, str]
NO_WIDE_PART = {
    "gaussian": ("shape", "The data needs no second Gaussian, so one was fitted"),
    "tails": ("shape", "The data shows no tails, so a Gaussian was fitted"),
}
_UNRESOLVED = "shape", "The peak is narrower than the bins, so it has no width. Use a smaller bin_s"
_FIT_FAILED = "peak", "The fit failed on a significant excess"
_LAPS = (
    "jitter",
    "Without a calibration of each pixel, the TDCs' unequal laps widen the peak, so jitter_per_detector is "
    "only an upper bound. Pass one from calibrate_tdc to coincidences as calibration=",
)
_DELAYS = "jitter", "The pixels' delays are all of the peak's width. Take them off with kx.calibrate_delays"
_CUT = "window", "The peak runs past the histogram's end. Widen the window_s of coincidences"
_NO_SIDEBANDS = "window", "The histogram does not hold both the peak's window and sidebands beside it"
_ELSEWHERE = (
    "window",
    "Pairs lie outside the histogram, as behind a long delay or across a clock edge. State the clock, and "
    "leave the window_s of coincidences at its default",
)
_GATHERED = (
    "light",
    "Both pixels fire together too seldom for the excess to be pairs. It is accidentals, gathered by a "
    "pulsed, free-running source whose side teeth the histogram does not show. Widen window_s, or lock the "
    "source to the clock",
)
_NO_ACCIDENTALS = "car", "No accidentals were seen, so there is no ratio to them. Take more frames"
NOT_CORRECTED = (
    "first_photon",
    "The pairs that earlier photons hid are unknown: a pixel fires in every frame, or the hits before a gate "
    "or of single pixels were not kept. Use less light, or analyse the raw run again",
)

_SIGMAS = 4
_FURTHER_SIGMAS, _TELLING_SHARE = 3.5, 0.01
_WIDEST_WINDOW = 0.35  # of the period, on each side
_LACKING = 0.35  # of the accidentals
_RESOLVED_BINS = 0.3
_POOR_P_VALUE = 1e-4
_WIDE_PART = {"gaussian": ("wide_share", "sigma_wide"), "tails": ("tail_share", "tail")}


@dataclass
class Found:
    """`values` has the names of the variables of `fit_peak`."""

    values: dict[str, Any] = field(default_factory=dict)
    methods: list[str] = field(default_factory=list)
    reasons: list[Reason] = field(default_factory=list)
    counted: Counted | None = None

    def name_light(self, light: str) -> None:
        self.values["light"] = light
        self.methods.append(_METHODS[light])

    def state(self, name: str, value: Any, error: Any) -> None:
        self.values |= {name: value, error_of(name): error}


_LAST_FOUND: dict[int, tuple[Any, Found]] = {}  # by the id of a result, for as long as that lives


def _contents(pairs: PairSet) -> list[Any]:
    contents: list[Any] = [pairs.pairs.tolist(), repr(pairs.result.attrs)]
    for name, each in pairs.result.variables.items():
        values = np.ascontiguousarray(each.values)
        held = xxh3_128_digest(values.data) if values.dtype.kind in "biuf" else values.tolist()
        contents.append((name, each.dims, values.shape, values.dtype, held))
    return contents


@dataclass(frozen=True)
class Fitter:
    """The options of `fit_peak`. `pair_statistics` uses the same defaults, so that a run has one count."""

    wide: Wide = "tails"
    triangle: bool = False
    window_ps: float | None = None
    centre_ps: float | None = None
    min_significance: float = 3.0
    delay_ps: float | None = None
    n_histograms: int = 1

    def describe_once(self, pairs: PairSet, source: object) -> Found:
        """`fit_peak` and `pair_statistics` of one computed result, `source`, share their fit."""
        if self.n_histograms > 1 or not isinstance(source, xr.Dataset) or is_dask_collection(source):
            return self.describe(pairs)
        key = self, _contents(pairs)  # its arrays may have been changed in place
        if (last := _LAST_FOUND.get(id(source))) is None:
            weakref.finalize(source, _LAST_FOUND.pop, id(source), None)
        if last is None or last[0] != key:
            last = _LAST_FOUND[id(source)] = key, self.describe(pairs)
        found = last[1]
        return Found(deepcopy(found.values), list(found.methods), list(found.reasons), found.counted)

    def describe(self, pairs: PairSet) -> Found:
        pairs = without_talking_neighbours(pairs).aligned()
        bump = self._bump(pairs)
        if bump.significance >= self.min_significance and (centred := pairs.centred_on(bump)) is not pairs:
            pairs, bump = centred, self._bump(centred)
        return _Histogram(self, pairs, bump).describe()

    def _bump(self, pairs: PairSet) -> Bump:
        background = pairs.measured or pairs.ideal()
        return find_peak(
            pairs.counts, background, n_histograms=self.n_histograms, circular=pairs.axis.is_circle
        )


class _Histogram:
    """The steps of describing one histogram, each of which adds to `found`."""

    def __init__(self, options: Fitter, pairs: PairSet, bump: Bump) -> None:
        self.options, self.pairs, self.bump, self.axis = options, pairs, bump, pairs.axis
        self.background = pairs.ideal() if options.triangle or not pairs.measured else pairs.measured
        self.comb: Comb | None = None
        self.fit: Fit | None = None
        self.flicker = self.flicker_error = 0.0  # the share that it adds to a lone tooth
        self.peak = np.zeros(len(self.axis.delta), bool)  # the bins that pairs may reach
        self.found = Found({"light": "steady", "shift": self.axis.bin_ps * pairs.shifts})
        self.found.methods += [_ALIGNED] * bool(pairs.shifts.any()) + [_NEIGHBOURS] * (not pairs.summed.all())
        self.found.methods += [_STATED_DELAY] * (options.delay_ps is not None)

    def describe(self) -> Found:
        found = self.found
        self._find_teeth()
        found.values["significance"] = self.bump.significance
        if self.has_peak:
            self._fit()
        else:
            found.reasons.append(("peak", f"No peak reaches {self.options.min_significance:g} sigma"))
        self._draw()
        counted = self._count()
        if measured := self.pairs.measured:
            beside = measured.usable & ~self.peak
            on, shifted = self.pairs.counts[beside].sum(), measured.raw[beside].sum()
            if beside.any():
                found.state("control", on - shifted, np.sqrt(max(on + measured.weight * shifted, 1)))
        if found.values["light"] == "steady":
            if self.fit and counted and self._is_gathered(counted):
                kept = ("control", "control_error", "shift", "background")
                values = {name: found.values[name] for name in kept if name in found.values}
                return Found(values | {"light": "free_running", "significance": 0.0}, reasons=[_GATHERED])
            if self._flickers():
                found.name_light("flickering")
        flickers = found.values["light"] == "flickering"
        if self.fit and self._could_be_bunching():
            found.name_light("bunched")
        if counted:
            self._state_counts(counted, flickers)
        return found

    @property
    def has_peak(self) -> bool:
        return self.bump.significance >= self.options.min_significance

    def _find_teeth(self) -> None:
        pairs, bump = self.pairs, self.bump
        if self.background.teeth:
            self.flicker, self.flicker_error = GroupCrosstalk.within_groups(pairs).flicker
            scale = pairs.scale_left_by_pairs(self.background, self.flicker)
            self.background = replace(self.background, scale=scale)
            self.found.name_light("pulsed")
            return
        where = bump if bump.significance > 0 else Bump(self.axis.bin_at(self.options.centre_ps or 0.0), 1, 0)
        axis = self.axis
        if pairs.measured and Provenance.of(pairs.result).gates:
            smooth = running_mean(pairs.measured.raw, 4 * axis.lap + 1).clip(0)
            axis = replace(axis, envelope=smooth / max(smooth.max(), 1e-9))
        if comb := find_comb(pairs.counts, axis, where):
            if pairs.measured and comb.hides_centre(pairs.timebase.shutter_ps / axis.bin_ps):
                wide = comb.for_window(comb.around.centre, 2 * half_window_ps(axis.half_base) / axis.bin_ps)
                n_pairs, variance = pairs.pairs_by_totals(pairs.measured.weight)
                chance = pairs.counts[wide.central].sum() - n_pairs
                comb = replace(comb, height=wide.with_centre(chance, max(variance - chance, 0)).height)
            self.comb, self.background = comb, comb.background()
            of_tooth = comb.significance(self.options.n_histograms)
            self.bump = bump._replace(significance=min(bump.significance, of_tooth))
            self.found.name_light("free_running")

    def _fit(self) -> None:
        counts, wide, found = self.pairs.counts, self.options.wide, self.found
        code_bins = NOMINAL_CODE_PS / self.axis.bin_ps
        fit = peak_fit.fitted_peak(
            counts, self.background.without_lattice(code_bins), self.bump, wide, code_bins
        )
        if not fit:
            found.reasons.append(_FIT_FAILED)
            return
        if min(fit.values[CENTRE], len(counts) - fit.values[CENTRE]) < 2 * fit.values[SIGMA]:
            found.reasons.append(_NO_SIDEBANDS if self.axis.is_circle else _CUT)
            return
        self.fit, bin_ps = fit, self.axis.bin_ps
        found.values["peak_found"] = True
        is_poor = False
        if fit.degrees_of_freedom > 0:
            found.values["reduced_chi2"] = fit.chi2 / fit.degrees_of_freedom
            found.values["p_value"] = special.chdtrc(fit.degrees_of_freedom, fit.chi2)
            is_poor = found.values["p_value"] < _POOR_P_VALUE
        errors = np.sqrt(abs(np.diag(fit.covariance)))
        names = {SCALE: "background_scale", AREA: "area", CENTRE: "centre", SIGMA: "sigma"}
        if wide and fit.gaussian:
            names |= dict(zip((WIDE_SHARE, WIDE), _WIDE_PART[wide], strict=True))
        elif wide:
            found.reasons.append(NO_WIDE_PART[wide])
        for index, name in names.items():
            unit = bin_ps if index in (CENTRE, SIGMA, WIDE) else 1
            found.state(name, unit * fit.values[index], unit * errors[index])
        found.values["centre"] += self.axis.delta[0] - bin_ps / 2
        if fit.values[SIGMA] < _RESOLVED_BINS:
            found.reasons.append(_UNRESOLVED)
            found.state("sigma", np.nan, np.nan)
            found.values["centre_error"] = bin_ps / np.sqrt(12)
        else:
            self._state_widths(fit, is_poor)
        centre, noise = found.values["centre"], found.values["centre_error"]
        near = self.axis.distance(centre) <= bin_ps * (peak_fit.reach(fit.values, wide) + 1)
        systematic = time_scale_error(self.pairs, self.pairs.shares_of_peak(near), centre)
        found.values |= {"centre_noise": noise, "centre_systematic": systematic}
        found.values["centre_error"] = np.hypot(noise, systematic)

    def _state_widths(self, fit: Fit, is_poor: bool) -> None:
        found, wide, bin_ps, gaussian = self.found, self.options.wide, self.axis.bin_ps, fit.gaussian or fit
        bare = bin_ps * np.array([gaussian.values[SIGMA], np.sqrt(abs(gaussian.covariance[SIGMA, SIGMA]))])
        for name, factor in {
            "sigma": 1,
            "fwhm": np.sqrt(8 * np.log(2)),
            "jitter_per_detector": 0.5**0.5,
        }.items():
            found.state(f"{name}_uncorrected", *factor * bare)

        gradient = optimize.approx_fprime(fit.values, peak_fit.fwhm, 1e-6, wide)
        fwhm, error = peak_fit.fwhm(fit.values, wide), np.sqrt(abs(gradient @ fit.covariance @ gradient))
        doubts = []  # relative errors of both widths, beyond those of the fit
        if fit.rival:
            # Tails that this run is too faint to prove would make the core narrower.
            values, chance = fit.rival
            doubts.append(np.sqrt(chance) * (peak_fit.fwhm(values, wide) / fwhm - 1))
        if self.pairs.shifts.any():
            # Delays are taken off in whole bins, which widens the peak a little.
            doubts.append(1 / (12 * fit.values[SIGMA] ** 2))
            doubts.append(0.5 * bool(self.pairs.unplaced_ps))  # pixels without a delay widen it much more
        if self.comb and self.comb.mixes_orders:
            # The side teeth then have another shape than the one under the peak.
            tooth = self.background.raw[self.comb.central].sum()
            doubts.append(tooth / (tooth + fit.values[AREA]) / 2)
        error, sigma = np.hypot(error, np.linalg.norm(doubts) * fwhm), found.values["sigma"]
        # Under five codes, a poor fit is the comb of the codes themselves, and its envelope is the answer.
        if is_poor and fwhm * bin_ps > 5 * NOMINAL_CODE_PS:
            excess = self.pairs.counts - fit.values[SCALE] * self.background.shape
            near = self.axis.distance(found.values["centre"]) <= bin_ps * peak_fit.reach(fit.values, wide)
            read = peak_fit.half_maximum_width(excess * near, self.pairs.counts, fwhm / 5)
            if np.isfinite(read[0]) and abs(read[0] - fwhm) > 2 * read[1]:
                found.methods.append(_POOR_FIT)
                doubts.append(read[0] / fwhm - 1)
                fwhm, error = read
        found.values["sigma_error"] = np.hypot(found.values["sigma_error"], np.linalg.norm(doubts) * sigma)
        found.state("fwhm", bin_ps * fwhm, bin_ps * error)
        self._state_jitter(fwhm)

    def _state_jitter(self, fwhm: float) -> None:
        """The peak's width is two pixels' jitter, the spread of their delays, and any error of the TDCs."""
        found, pairs, bin_ps = self.found, self.pairs, self.axis.bin_ps
        sigma, error = found.values["sigma"], found.values["sigma_error"]
        spread, noise = 0.0, 0.0
        # A nominal table holds only if the peak is far narrower than the usual spread of the laps allows.
        smear = LAP_RMS * self.axis.half_base / np.sqrt(6)
        knows_laps = has_measured_laps(pairs.result) or (self.axis.calibrated and sigma < smear / 2)
        if knows_laps and pairs.summed.sum() > 1:
            offsets = (self.axis.delta - found.values["centre"]) / bin_ps
            near = abs(offsets) <= 1.5 * fwhm + 1
            shares = pairs.by_chance[pairs.summed] / max(pairs.by_chance[pairs.summed].sum(), 1e-9)
            chance = np.outer(shares, found.values["background_scale"] * self.background.shape[near])
            spread, noise = bin_ps**2 * delay_variance(
                pairs.by_pair[pairs.summed][:, near], chance, offsets[near]
            )
        if knows_laps and (own := sigma**2 - max(spread, 0)) > 2 * noise:
            found.state(
                "jitter_per_detector", np.sqrt(own / 2), np.hypot(sigma * error, noise / 2) / np.sqrt(2 * own)
            )
        else:
            found.values["jitter_per_detector_upper"] = (sigma + 2 * error) / np.sqrt(2)
            found.reasons.append(_DELAYS if knows_laps else _LAPS)

    def _draw(self) -> None:
        """The curves, on the axis of the result."""
        values, counts, background = self.found.values, self.pairs.counts, self.background
        if self.fit:
            scale = self.fit.values[SCALE]
        else:
            sidebands = background.sidebands
            scale = counts[sidebands].sum() / background.shape[sidebands].sum() if sidebands.any() else 1
        values["background"] = self.pairs.accidentals_on_stored_axis(scale * background.shape)
        if self.fit:
            self.on_top = peak_fit.counts_in(
                np.arange(len(counts) + 1.0), self.fit.values, self.options.wide
            )[0]
            values["model"] = values["background"] + self.pairs.peak_on_stored_axis(
                self.on_top, values["centre"]
            )

    def _count(self) -> Count | None:
        """Of the summed pairs."""
        options, axis, found = self.options, self.axis, self.found
        centre_ps, reach_ps = self._expected_centre_ps(), 0.0
        if self.fit:
            centre_ps, reach_ps = (
                found.values["centre"],
                axis.bin_ps * peak_fit.reach(self.fit.values, options.wide),
            )
        elif self.has_peak:
            centre_ps, reach_ps = (
                axis.delta[self.bump.middle % len(axis.delta)],
                axis.bin_ps * self.bump.width,
            )
        half_ps = half_window_ps(axis.half_base, reach_ps)
        half_ps = max(half_ps, min(half_ps + self.pairs.unplaced_ps, _WIDEST_WINDOW * axis.half_base))
        if self.comb:
            half_ps = min(half_ps, axis.bin_ps * (self.comb.spacing - 1) / 2)
        self.centre_ps = centre_ps if options.centre_ps is None else options.centre_ps
        if self.has_peak:
            self._mark(centre_ps, half_ps)
        half_ps = half_ps if options.window_ps is None else options.window_ps
        window = axis.distance(self.centre_ps) <= max(half_ps, axis.bin_ps / 2) * (1 + 1e-9)
        if self.comb:
            comb = self.comb.for_window(axis.bin_at(self.centre_ps), 2 * half_ps / axis.bin_ps)
            self.background = comb.background()
        elif options.window_ps is None and self.has_peak:
            window = self._with_further_peaks(window)

        outside = (0.0, 0.0) if self.comb or axis.is_circle else self.pairs.outside
        counted = count(self.pairs.counts, self.background, window, self.peak, axis, outside)
        if counted and self.fit and counted.beside and not self.background.teeth:
            core = axis.distance(centre_ps) <= reach_ps + axis.bin_ps
            counted = with_dip_allowed_for(counted, self.pairs.counts, self.background, core)
        self.peak |= window
        room_ps = np.inf if axis.is_circle else min(centre_ps - axis.delta[0], axis.delta[-1] - centre_ps)
        if not counted:
            found.reasons.append(_NO_SIDEBANDS)
        elif options.window_ps is None and room_ps + axis.bin_ps < 0.7 * reach_ps:
            found.reasons.append(_CUT)
        elif options.window_ps is None and self._lie_elsewhere(counted):
            found.reasons.append(_ELSEWHERE)
        else:
            return counted
        return None

    def _expected_centre_ps(self) -> float:
        """Where the stated delay puts the peak."""
        if self.options.delay_ps is None:
            return 0.0
        centre, period = (
            self.options.delay_ps - self.pairs.delays_ps(0.0).mean(),
            self.pairs.timebase.period_ps,
        )
        return float(centre - period * round(centre / period) if period > 0 else centre)

    def _mark(self, centre_ps: float, half_ps: float) -> None:
        period = self.pairs.timebase.period_ps
        for image_ps in (0, -period, period) if period > 0 and not self.axis.period else (0,):
            self.peak |= self.axis.distance(centre_ps + image_ps) <= half_ps + self.axis.bin_ps

    def _with_further_peaks(self, window: Flags) -> Flags:
        """Long tails, an echo, or a pixel whose own delay could not be found."""
        counts, axis, background = self.pairs.counts, self.axis, self.background
        while (counted := count(counts, background, window, self.peak, axis)) and counted.beside:
            scaled = background.times(max(counted.scale, 1e-3))
            expected = scaled.raw if background.teeth else scaled.shape
            rest = np.where(window | self.peak | ~background.usable, expected, counts)
            bump = find_peak(rest, scaled, n_histograms=self.options.n_histograms, circular=axis.is_circle)
            there = axis.delta[bump.middle % len(counts)]
            box = axis.distance(there) <= axis.bin_ps * bump.width / 2
            wider = window | (
                axis.distance(there) <= max(half_window_ps(axis.half_base) / 2, axis.bin_ps * bump.width)
            )
            if (
                bump.significance < _FURTHER_SIGMAS
                or (rest - expected)[box].sum() < _TELLING_SHARE * counted.excess
                or not window.sum() < wider.sum() <= 2 * _WIDEST_WINDOW * background.usable.sum()
            ):
                break
            window = wider
            self.found.methods.append(_FURTHER)
        return window

    def _lie_elsewhere(self, counted: Count) -> bool:
        """Whether a histogram that is narrower than the period misses pairs that cannot be allowed for."""
        pairs, measured = self.pairs, self.pairs.measured
        if self.axis.is_circle or self.comb or not measured or not any(pairs.outside):
            return False
        delays = pairs.delays_ps(self.centre_ps)
        if (
            measured.teeth
            and not self.axis.period
            and self.has_peak
            and abs(delays).max() > WITHIN_A_PULSE_PS
        ):
            return True  # either all or none of a pulse's pairs straddle the clock's edge
        beside = ~self.peak if self.has_peak else np.ones_like(self.peak)
        beside = beside & (measured.raw[beside].sum() > 0.4 * measured.raw[~beside].sum())
        own, shifted = pairs.outside
        chance = accidentals(
            shifted, measured.raw[beside].sum(), pairs.counts[beside].sum(), weight=measured.weight
        )
        surplus = own - chance.expected - counted.excess * (1 / shown_share(pairs, delays).mean() - 1)
        return bool(surplus > max(5 * np.sqrt(own + chance.variance), 0.1 * counted.excess))

    def _state_counts(self, count: Count, flickers: bool) -> None:
        found, pairs, axis = self.found, self.pairs, self.axis
        teeth = self.background if pairs.measured and pairs.measured.teeth else None
        if teeth and not count.beside:
            found.methods.append(_UNEQUAL_PULSES if self.flicker else _LONE_TOOTH)
            of_flicker = self.flicker_error * count.accidentals / count.scale / pairs.undisplaced.mean()
            count = count._replace(variance=count.variance + of_flicker**2)
        if half := self._gathered(count) / 2:
            found.methods.append(_MISSING)
            # Single pairs never fire two pixels of one group. Without neighbours, nothing speaks for either.
            share = GroupCrosstalk.within_groups(pairs).gathered
            taken_off, half = (0.0, half) if np.isnan(share) else (share * half,) * 2
            count = count._replace(
                accidentals=count.accidentals + taken_off, variance=count.variance + half**2
            )
        delay = Delay.of(
            pairs,
            count,
            self.centre_ps,
            found.values.get("centre_error", 0.0),
            self.options.delay_ps,
            is_steady_peak=bool(self.fit and not teeth and not self.comb),
        )
        found.values["assumed_delay"] = delay.mean
        counted = Counted.of(pairs, count, delay, found.values, teeth, self.comb)
        systematic = np.hypot(counted.systematic, half / max(count.excess, 1))
        found.counted = counted = replace(counted, systematic=systematic)
        offsets = axis.distance(self.centre_ps) * np.sign(axis.delta - self.centre_ps)
        if axis.period:
            offsets = (axis.delta - self.centre_ps + axis.period / 2) % axis.period - axis.period / 2
        found.values["window_start"] = self.centre_ps + offsets[count.window].min() - axis.bin_ps / 2
        found.values["window_stop"] = self.centre_ps + offsets[count.window].max() + axis.bin_ps / 2
        found.state("n_coincidences", *counted.recorded)
        found.state(
            "n_coincidences_uncorrected", counted.count.excess, np.sqrt(counted.count.excess_variance)
        )
        if count.accidentals > 0:
            for name, each in {"car": counted.without_crosstalk, "car_uncorrected": counted.count}.items():
                found.state(name, *car(each.on, each.accidentals, each.variance))
        else:
            found.reasons.append(_NO_ACCIDENTALS)

        gain = counted.unhidden().gain if pairs.has_singles else np.full(len(pairs.pairs), np.nan)
        if np.isnan(gain).any():
            found.reasons.append(NOT_CORRECTED)
            return
        arrived = gain @ (counted.excess - counted.crosstalk)
        typical = np.sqrt(np.average(gain**2, weights=pairs.inside(count.window) + 1e-9))
        noise = typical * np.sqrt(counted.count.excess_variance + counted.crosstalk_error**2)
        error = np.hypot(noise, arrived * counted.gain_error(flicker_hides_dark=flickers))
        found.state("n_coincidences_corrected", arrived, error)

    def _gathered(self, counted: Count) -> float:
        """The accidentals that the sidebands lack, and that may therefore lie under the peak."""
        pairs, measured = self.pairs, self.pairs.measured
        if (
            not (self.fit and measured and counted.beside and pairs.has_singles)
            or measured.teeth
            or self.comb
        ):
            return 0.0
        by_chance, undisplaced = (each[pairs.summed] for each in (pairs.by_chance + 1e-9, pairs.undisplaced))
        kept = np.average(undisplaced, weights=by_chance)
        displaced = pairs.excess(counted.window, counted.accidentals)[pairs.summed] @ (1 - undisplaced)
        share = missing_share(1 - displaced / by_chance.sum(), counted.scale, counted.beside, measured.weight)
        return float(np.clip(share * by_chance.sum() / kept, 0, max(counted.excess, 0)))

    def _is_gathered(self, counted: Count) -> bool:
        """Whether the peak is a tooth of a free-running laser whose other teeth do not show.

        Pairs add frames in which both pixels fire. Pulses only move those frames' differences together,
        which leaves the sidebands lower than pairs would.
        """
        pairs, measured = self.pairs, self.pairs.measured
        if not measured or not pairs.summed.all():
            return False
        by_chance = pairs.by_chance.sum()
        neither = np.prod([1 - hits / pairs.n_frames for hits in pairs.hits], axis=0)
        expected = pairs.excess(counted.window, counted.accidentals) @ pairs.undisplaced
        variance = (1 + measured.weight) * pairs.by_chance @ neither
        noise = np.sqrt(variance + (counted.excess - expected) ** 2 / max(counted.on, 1) + 1)
        added = pairs.both.sum() - by_chance
        if added > max(3 * noise, expected / 2):
            return False
        # Without singles, a bright pixel beside a dim one displaces more than is allowed for.
        if pairs.has_singles and expected - added > max(_SIGMAS * noise, expected / 2):
            return True
        scale = 1 - (counted.excess - expected) / max(by_chance, 1e-9)
        scale_noise = np.sqrt(np.maximum(scale, 0) * (1 + measured.weight) / counted.beside)
        return bool(scale - counted.scale > max(_SIGMAS * scale_noise, _LACKING))

    def _flickers(self) -> bool:
        """Flicker lifts the sidebands. A peak's tails may leave a tenth of it there too."""
        values, measured = self.found.values, self.pairs.measured
        if "control" not in values or not measured:
            return False
        least = _SIGMAS * values["control_error"], 0.02 * measured.raw.sum(), 0.1 * values.get("area", 0)
        return bool(values["control"] > max(least))

    def _could_be_bunching(self) -> bool:
        """Thermal light doubles the coincidences of photons that arrive together, and of no others."""
        values, top = self.found.values, int(self.on_top.argmax())
        height = self.on_top[top] / (values["background_scale"] * self.background.shape[top])
        n_periods = np.fmax(1, self.pairs.timebase.shutter_ps / self.axis.half_base)
        # The teeth of a free-running source need not lie on each other when folded.
        limit = 1 if self.comb else 1 / n_periods
        noise = np.hypot(
            values["area_error"] / values["area"],
            np.nan_to_num(values.get("fwhm_error", 0) / values.get("fwhm", 1)),
        )
        return bool(height * np.exp(-3 * min(noise, 0.3)) <= 1.1 * limit)
