"""The position, width and size of the coincidence peak."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._engine.finished import variables_of
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, View, has_timestamps
from kelpiex._engine.registry import register
from kelpiex._measurements.coincidences.coincidences import COINCIDENCES, coincidence_histogram
from kelpiex._measurements.coincidences.views import (
    TIME_DIFFERENCE_VIEWS,
    calibrated_or_not,
    centres,
    conditions_of_car,
    peak,
)
from kelpiex._measurements.common.code_times import has_measured_laps
from kelpiex._measurements.peak.fitter import LIGHTS, NOT_CORRECTED, Fitter, Found, Reason
from kelpiex._measurements.peak.histogram import PairSet, Timebase, usable_pairs
from kelpiex._physics.fitting.significance import require_significance
from kelpiex._physics.peak.peak_fit import Wide
from kelpiex._schema.labelled import labelled, variable
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import faults_of, inheriting
from kelpiex._schema.shared import (
    CALIBRATION_USED,
    CHECKED,
    DELTA,
    FILES,
    PAIR,
    PAIRS,
    PROVENANCE,
    SETTINGS,
    uncorrected,
    with_error,
)
from kelpiex._schema.spec import Counting, Field, Migration, parameter
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.limits import seconds, whole_number

BACKGROUNDS = ("measured", "triangle")
_ENDS = ("", "_error")
_USUAL_LAGS, _MANY_FRAMES = 8, 10**12


def fit_peak(
    coincidences: xr.Dataset,
    *,
    per_pair: bool = False,
    n_gaussians: int = 1,
    tails: bool | None = None,
    background: str = "measured",
    window_s: float | None = None,
    centre_s: float | None = None,
    delay_s: float | None = None,
    min_significance: float = 3.0,
) -> xr.Dataset:
    """Fit the coincidence peak by Poisson likelihood, and count the coincidences in it.

    The light may be steady, pulsed, flickering or thermal, and `light` says which was found. Pairs are
    counted wherever they lie: in the peak's tails, a clock period away, or at a pixel's own delay.

    A peak that fills the clock period gives NaN, and so does a delay beyond 100 ns if no clock is stated.

    Args:
        coincidences: A fresh or loaded result of `coincidences`.
        per_pair: Fits each pair by itself, instead of their sum.
        n_gaussians: 2 adds a wider Gaussian with the same centre.
        tails: Spreads a share of the Gaussian by an exponential on both sides, as a SPAD does. By default
            this is done where the data shows tails; False fits a Gaussian whatever it shows.
        background: `"measured"` takes the shape of the shifted frames, `"triangle"` the ideal one,
            which needs the clock. Its scale is fitted wherever there are sidebands.
        window_s: `n_coincidences` and `car` count the bins within this of the centre. By default it is
            5 ns, which holds the tails whether or not the run shows them, and more for a wider peak.
        centre_s: The centre of that window. By default the fitted one, or without a peak that of `delay_s`.
        delay_s: Roughly how long after A's photon B's reaches the camera. Phases do not show whole clock
            periods, so by default the delay is taken to be under one period.
        min_significance: The least significance of a peak in sigmas, allowing for every position,
            width and pair that was tried.

    Returns:
        A computed result with `peak_found` and `significance`; `centre`, `sigma`, `fwhm` and
        `jitter_per_detector` (in ps); `n_coincidences`, the pairs that were recorded, and
        `n_coincidences_corrected`, those that arrived; and `car`, each with its `_error`. `car` is the
        excess over the accidentals, which a shutter of `shutter_periods` clock periods multiplies by that
        number. `counts`, `background` and `model` are the curves. Without a peak the counts are near zero
        and the widths are NaN. `jitter_per_detector` needs a calibration. `nan_reason` gives the cause of
        each NaN. `centre` is a phase of the clock, and `assumed_delay` has the whole periods too.
        `centre_systematic` is the part of its error that the time scale gives, and that runs share.

    Examples:
        >>> spots = {"spot_a": [(8, 8)], "spot_b": [(20, 20)], "pairs_per_frame": 0.5, "efficiency": 0.5}
        >>> _ = kx.simulate("pump", n_files=1, nframes=2000, tail=False, pulse_period_s=25e-9, **spots)
        >>> fit = kx.fit_peak(kx.coincidences(kx.open_run("pump"), [(8, 8)], [(20, 20)]))
        >>> bool(fit.peak_found), fit.light.item()
        (True, 'pulsed')
    """
    wide = _wide_part(whole_number("n_gaussians", n_gaussians, 1, 2), tails)
    if background not in BACKGROUNDS:
        raise KelpieError(f"background is {background!r}. Use 'measured' or 'triangle'.")
    window_ps = None if window_s is None else seconds("window_s", window_s, 0, 1e-3) * 1e12
    centre_ps = None if centre_s is None else seconds("centre_s", centre_s, -1e-3, 1e-3) * 1e12
    min_significance = require_significance(min_significance)
    result = coincidence_histogram(coincidences)
    delay_ps = stated_delay_ps(delay_s, float(result.shutter_s))
    fitter = Fitter(wide, background == "triangle", window_ps, centre_ps, min_significance, delay_ps)
    values, record, reasons = _fitted(result, fitter, per_pair=per_pair, source=coincidences)
    values |= variables_of(result, PAIRS, DELTA, CALIBRATION_USED, SETTINGS, FILES, ("bin_s", "wrap"))
    values |= {"background_model": background, "shutter_periods": shutter_periods(result)}
    values |= variables_of(result, CHECKED) | {"nan_reason": "\n".join(lines_of(reasons))}
    return inheriting(labelled(FIT_PEAK, values, record.attrs(result.attrs)), result)


def stated_delay_ps(delay_s: float | None, shutter_s: float) -> float | None:
    if delay_s is None:
        return None
    if 0 < shutter_s <= abs(delay_s := seconds("delay_s", delay_s, -1e-3, 1e-3)):
        raise KelpieError(
            f"delay_s is {delay_s * 1e9:g} ns, so no shutter of {shutter_s * 1e9:g} ns holds both photons of "
            "a pair. Check both."
        )
    return delay_s * 1e12


def _fitted(
    result: xr.Dataset, fitter: Fitter, *, per_pair: bool, source: object = None
) -> tuple[dict[str, Any], Provenance, list[Reason]]:
    usable = (
        usable_pairs(result, "triangle" if fitter.triangle else "measured") if not faults_of(result) else None
    )
    n_pairs, record = result.sizes["pair"], Provenance.of(result)
    observed = result.n_frames.values[0] > 0 if usable is None else usable
    sets = [np.flatnonzero(observed)]
    if per_pair:
        sets = [np.array([pair] if observed[pair] else [], int) for pair in range(n_pairs)]
    elif not observed.all():
        record = record.noting(
            f"{(~observed).sum()} of {n_pairs} pairs have no frames or no background, and are left out."
        )
    fitter, timebase = replace(fitter, n_histograms=len(sets)), Timebase.of(result)
    optional = [None, _LABELS.get(fitter.wide), "delay"]
    optional += ["time_scale"] * (not has_measured_laps(result) or "scale_error_a" in result)
    values = {
        name: np.full((len(sets), *(result.sizes[dim] for dim in field.dims)), field.not_given, field.dtype)
        for name, field in _PEAK.items()
        if field.optional in optional
    }
    shift, pairs_of = np.zeros(n_pairs), defaultdict[Reason, list[int]](list)
    for number, pairs in enumerate(sets):
        found = Found(reasons=[] if usable is None else [("peak", "There are no frames, or no shifted ones")])
        if len(pairs) and usable is not None:
            found = fitter.describe_once(PairSet.of(result, pairs, timebase), source)
            shift[pairs] = found.values.pop("shift")
        for name, value in (found.values | {"counts": result.counts.values[0, pairs].sum(axis=0)}).items():
            if name in values:
                values[name][number] = value
        for remark in dict.fromkeys([("", method) for method in found.methods] + found.reasons):
            pairs_of[remark].append(int(result.pair.values[number]))
    remarks = [
        (topic, f"{text} ({len(pairs)} of {len(sets)} pairs: {first_few(pairs)})" if per_pair else text)
        for (topic, text), pairs in pairs_of.items()
    ]
    record = record.noting(*(f"{text}." for topic, text in remarks if not topic), kind="method")
    values = {name: value if per_pair else value[0] for name, value in values.items()}
    return values | {"shift": shift}, record, [remark for remark in remarks if remark[0]]


def lines_of(reasons: list[Reason]) -> list[str]:
    """For `nan_reason`."""
    return [f"{topic}: {sentence}." for topic, sentence in reasons]


def _counting(r: xr.Dataset, name: str) -> Counting:
    """The variance that the pairs do not explain is taken for that of a Poisson background."""
    # The error of the mean of repeats is smaller than that of each.
    variance = r.n_coincidences_error**2 * r.get("n_runs", 1)
    step = r[f"{name}_error"] / r.n_coincidences_error
    return Counting(step, (variance - r.n_coincidences).clip(min=0), is_total=True)


def _from_format_1(old: xr.Dataset) -> xr.Dataset:
    """Fits the stored curves again. They hold neither the singles nor the single pairs of a sum."""
    per_pair = "pair" in old.counts.dims
    counts, background = (
        np.atleast_2d(old[name].transpose(..., "delta")) for name in ("counts", "background")
    )
    bursts = np.atleast_1d(old.light.values if "light" in old else "") == "bursts"
    n_frames = np.ones((2, 1), np.int64) * (_MANY_FRAMES * ~(bursts | np.isnan(background).any(axis=1)))
    sums = {
        "counts": (("lag", "pair", "delta"), np.stack([counts, counts])),
        "n_frames": (("lag", "pair"), n_frames),
        "outside": (("lag", "pair"), 0 * n_frames),
        "background": (("pair", "delta"), background),
        "residual_error": (("pair", "delta"), np.sqrt(counts + background / _USUAL_LAGS)),
    }
    kept = variables_of(
        old if per_pair else old.isel(pair=[0]), PAIRS, DELTA, CALIBRATION_USED, SETTINGS, ("bin_s", "wrap")
    )
    wide: Wide = "gaussian" if "sigma_wide" in old else "tails"
    values, record, reasons = _fitted(
        xr.Dataset(sums | kept, attrs=old.attrs), Fitter(wide), per_pair=per_pair
    )

    if "n_coincidences_corrected_uncorrected" in old:
        with np.errstate(divide="ignore", invalid="ignore"):
            gain = (old.n_coincidences_corrected_uncorrected / old.n_coincidences_uncorrected).values
        gain = gain / (
            1 - np.nan_to_num(abs(values["centre"]) / (1e12 * old.shutter_s.where(old.shutter_s > 0).values))
        )
        if np.isfinite(gain).any() and not record.gates:
            values |= {
                f"n_coincidences_corrected{end}": gain * values[f"n_coincidences{end}"] for end in _ENDS
            }
            reasons = [reason for reason in reasons if reason[0] != NOT_CORRECTED[0]]
    if not per_pair and old.sizes["pair"] > 1 and np.isfinite(values["jitter_per_detector"]):
        values["jitter_per_detector_upper"] = values["jitter_per_detector"]
        values |= {f"jitter_per_detector{end}": np.nan for end in _ENDS}
        reasons.append(
            ("jitter", "The spread of the pixels' delays was not stored. Fit the coincidences again")
        )
    if bursts.any():
        reasons = [("bursts", "A few garbage frames supplied the peak. Analyse the run again")]
    values.pop("centre_systematic", None)  # the stored error of the centre stays, and has no such part
    values |= {"shift": np.zeros(old.sizes["pair"]), "shutter_periods": shutter_periods(old)}
    record = record.noting(
        "Fitted again from the curves of format 1, which hold no measure of cross-talk.", kind="method"
    )
    values["nan_reason"] = "\n".join(lines_of(reasons))
    fresh = {name: variable(FIT_PEAK.fields[name], value) for name, value in values.items()}
    return xr.Dataset(fresh, attrs=record.attrs(old.attrs))


def _wide_part(n_gaussians: int, tails: bool | None) -> Wide:
    if tails and n_gaussians == 2:
        raise KelpieError("tails and n_gaussians=2 are two models of the same part of the peak. Choose one.")
    return "gaussian" if n_gaussians == 2 else "tails" if tails or tails is None else None


def shutter_periods(result: xr.Dataset) -> Any:
    return (
        result.variables["shutter_s"].where(result.variables["shutter_s"] > 0)
        / result.variables["clock_period_s"]
    )


_LABELS: dict[Wide, str] = {"gaussian": "two_gaussians", "tails": "tails"}
CAR = with_error("car", "ratio of excess to accidentals")
PERIODS = "clock periods in the shutter, M; a long shutter has M times the accidentals, and dilutes CAR"
ASSUMED_DELAY = Field("float64", (), "delay of B after A that the corrections assume", "ps", optional="delay")
_PEAK = (
    {
        "peak_found": Field("bool", (), "a significant peak was fitted"),
        "significance": Field("float64", (), "significance in sigmas, allowing for the search"),
        "light": Field(LIGHTS, (), "kind of light"),
    }
    | with_error("centre", "centre", "ps")
    | {
        "centre_systematic": Field(
            "float64", (), "part of the centre's error that is the time scale's", "ps", optional="time_scale"
        ),
        "assumed_delay": ASSUMED_DELAY,
    }
    | with_error("sigma", "standard deviation of the Gaussian core", "ps")
    | with_error("fwhm", "full width at half maximum", "ps")
    | with_error("jitter_per_detector", "sigma of one of two equal pixels", "ps")
    | {"jitter_per_detector_upper": Field("float64", (), "upper bound on the sigma of one pixel", "ps")}
    | with_error("area", "area of the fitted peak")
    | with_error("sigma_wide", "standard deviation of the wide Gaussian", "ps", optional="two_gaussians")
    | with_error("wide_share", "wide Gaussian's share of the area", optional="two_gaussians")
    | with_error("tail", "time constant of the tails", "ps", optional="tails")
    | with_error("tail_share", "share of the area that has tails", optional="tails")
    | with_error("background_scale", "scale of the background")
    | with_error("n_coincidences", "pairs recorded", counting=partial(_counting, name="n_coincidences"))
    | with_error(
        "n_coincidences_corrected",
        "pairs that arrived",
        counting=partial(_counting, name="n_coincidences_corrected"),
    )
    | CAR
    | with_error("sigma_uncorrected", "standard deviation of one Gaussian", "ps")
    | with_error("fwhm_uncorrected", "full width at half maximum of one Gaussian", "ps")
    | with_error("jitter_per_detector_uncorrected", "sigma of one Gaussian over the root of 2", "ps")
    | with_error("n_coincidences_uncorrected", "excess in the window, with any cross-talk")
    | with_error("car_uncorrected", "ratio of that excess to accidentals")
    | with_error(
        "n_coincidences_corrected_uncorrected", "excess with only the hidden pairs", optional="format_1_gain"
    )
    | with_error("control", "same frame less shifted frames, beside the peak")
    | {
        "window_start": Field("float64", (), "start of the coincidence window", "ps"),
        "window_stop": Field("float64", (), "end of the coincidence window", "ps"),
        "window_start_uncorrected": Field(
            "float64", (), "start of the window of format 1", "ps", optional="format_1"
        ),
        "window_stop_uncorrected": Field(
            "float64", (), "end of the window of format 1", "ps", optional="format_1"
        ),
        "reduced_chi2": Field("float64", (), "chi-square over its degrees of freedom"),
        "p_value": Field("float64", (), "chance of a worse fit"),
        "counts": Field("int64", ("delta",), "time differences in the same frame"),
        "background": Field("float64", ("delta",), "fitted accidentals"),
        "model": Field("float64", ("delta",), "fitted peak and accidentals"),
    }
)

FIT_PEAK = register(
    Kind(
        name="fit_peak",
        rank=70,
        fields={name: replace(f, leading="pair") for name, f in _PEAK.items()}
        | {
            "shift": Field("float64", PAIR, "pair's own delay, taken off before summing", "ps"),
            "shutter_periods": Field("float64", (), PERIODS),
            "background_model": parameter(BACKGROUNDS, "shape of the background"),
            "bin_s": COINCIDENCES.fields["bin_s"],
            "wrap": COINCIDENCES.fields["wrap"],
        }
        | PAIRS
        | DELTA
        | CALIBRATION_USED
        | PROVENANCE,
        relations={
            "a centre is given where a peak was found": lambda r: (r.centre.notnull() == r.peak_found).all()
        },
        migration=Migration(
            renamed=uncorrected(
                "sigma", "fwhm", "jitter_per_detector", "n_coincidences", "n_coincidences_corrected", "car"
            )
            | {name: f"{name}_uncorrected" for name in ("window_start", "window_stop")},
            derive=_from_format_1,
        ),
        computation=Computation(version=4, follows="coincidences", make=fit_peak, lazy=False),
        choice=Choice(
            suits=has_timestamps, by_default=lambda run: run.campaign, recipe_keys={"delay_s": "delay"}
        ),
        display=Display(
            views={
                "centres": View(
                    centres,
                    "Peak centres",
                    lambda result: "centre" in result and "pair" in result["centre"].dims,
                )
            }
            | TIME_DIFFERENCE_VIEWS
            | {"peak": View(peak, "Coincidence peak")},
            title="Timing resolution",
            lighting="lit",
            headlines={
                "n_coincidences": Headline("n_coincidences", "Coincidences"),
                "peak_sigma": Headline(
                    "sigma",
                    "Peak sigma",
                    scanned=True,
                    meaning="Peak sigma is the width of the time difference of two pixels, not of one pixel.",
                    qualifier=calibrated_or_not,
                ),
                "peak_fwhm": Headline("fwhm", "Peak FWHM", qualifier=calibrated_or_not),
                "car": Headline(
                    "car",
                    "CAR",
                    scanned=True,
                    meaning="CAR is the peak's excess over the accidentals under it. A shutter of M clock "
                    "periods has M times the accidentals of a time tagger, so a long shutter dilutes it.",
                    qualifier=conditions_of_car,
                ),
                "shutter_periods": Headline("shutter_periods", "M"),
            },
        ),
    )
)
