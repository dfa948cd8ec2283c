"""The position, width and size of the coincidence peak."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._engine.finished import coincidence_histogram, variables_of
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, View, has_timestamps
from kelpiex._engine.registry import register
from kelpiex._measurements.coincidences.coincidences import COINCIDENCES
from kelpiex._measurements.coincidences.views import (
    TIME_DIFFERENCE_VIEWS,
    calibrated_or_not,
    centres,
    peak,
    periods_of,
)
from kelpiex._measurements.peak.histogram import LIGHTS, Fitter, Found, PairSet, axis_of, usable_pairs
from kelpiex._physics.peak_fit import Wide
from kelpiex._physics.significance import require_significance
from kelpiex._schema.labelled import labelled, notes_with
from kelpiex._schema.shared import CALIBRATION_USED, DELTA, FILES, PAIRS, PROVENANCE, SETTINGS, with_error
from kelpiex._schema.spec import Field, parameter
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.limits import seconds, whole_number

BACKGROUNDS = ("measured", "triangle")


def fit_peak(
    coincidences: xr.Dataset,
    *,
    per_pair: bool = False,
    n_gaussians: int = 1,
    tails: bool = False,
    background: str = "measured",
    window_s: float | None = None,
    centre_s: float | None = None,
    min_significance: float = 3.0,
) -> xr.Dataset:
    """Fit the coincidence peak by Poisson likelihood, and count the coincidences in it.

    The light may be steady, pulsed, flickering or thermal. `light` and the notes say what was found.

    Args:
        coincidences: A fresh or loaded result of `coincidences`.
        per_pair: Fits each pair by itself, instead of their sum.
        n_gaussians: 2 adds a wider Gaussian with the same centre.
        tails: Spreads a share of the Gaussian by an exponential on both sides, as a SPAD does.
        background: `"measured"` takes the shape of the shifted frames, `"triangle"` the ideal one,
            which needs the clock. Its scale is fitted wherever there are sidebands.
        window_s: `n_coincidences` and `car` count the bins within this of the centre. By default
            it is four sigmas of the widest Gaussian, or seven time constants of the tails. A stated
            window needs no peak.
        centre_s: The centre of that window. By default the fitted one, or 0 without a peak.
        min_significance: The least significance of a peak in sigmas, allowing for every position,
            width and pair that was tried.

    Returns:
        A computed result with `peak_found` and `significance`; `centre`, `sigma`, `fwhm`,
        `jitter_per_detector` (in ps), `area`, `background_scale`, `n_coincidences`,
        `n_coincidences_corrected` (for first-photon loss), `car` and the off-peak `control`, each with
        its `_error`; the window used; `reduced_chi2` and `p_value`; and the curves `counts`,
        `background` and `model`. `car` is the excess over the accidentals, which a shutter of
        `shutter_periods` clock periods multiplies by that number. Two Gaussians add `sigma_wide` and
        `wide_share`, and tails add `tail` and `tail_share`. Without a peak the values are NaN, and the
        notes say why.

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
    usable = usable_pairs(result, background)
    sets = [np.flatnonzero(usable)]
    if per_pair:
        sets = [np.array([pair] if usable[pair] else [], int) for pair in range(len(usable))]
    axis = axis_of(result)
    fitter = Fitter(axis, wide, background == "triangle", window_ps, centre_ps, min_significance, len(sets))

    values = {
        name: np.full((len(sets), *(result.sizes[dim] for dim in field.dims)), field.not_given, field.dtype)
        for name, field in _PEAK.items()
        if field.optional in (None, "light", _LABELS.get(wide))
    }
    remarks = defaultdict(list)
    for number, pairs in enumerate(sets):
        found = Found({}, ["No peak was fitted: there are no frames, or no shifted ones"])
        if len(pairs):
            found = fitter.describe(PairSet(result, pairs, axis))
        for name, value in (found.values | {"counts": result.counts.values[0, pairs].sum(axis=0)}).items():
            values[name][number] = value
        for remark in found.remarks:
            remarks[remark].append(int(result.pair.values[number]))

    notes = [
        f"{remark} ({len(pairs)} of {len(sets)} pairs: {first_few(pairs)})." if per_pair else f"{remark}."
        for remark, pairs in remarks.items()
    ]
    if not per_pair and not usable.all():
        notes.append(
            f"{(~usable).sum()} of {len(usable)} pairs have no frames or no background, and are left out."
        )
    kept: dict[str, Any] = variables_of(
        result, PAIRS, DELTA, CALIBRATION_USED, SETTINGS, FILES, ("bin_s", "wrap")
    )
    kept |= {"background_model": background, "shutter_periods": shutter_periods(result)}
    return labelled(
        FIT_PEAK,
        {name: value if per_pair else value[0] for name, value in values.items()} | kept,
        result.attrs | {"notes": notes_with(result, *notes)},
    )


def _wide_part(n_gaussians: int, tails: bool) -> Wide:
    if tails and n_gaussians == 2:
        raise KelpieError("tails and n_gaussians=2 are two models of the same part of the peak. Choose one.")
    return "tails" if tails else "gaussian" if n_gaussians == 2 else None


def shutter_periods(result: xr.Dataset) -> Any:
    return (
        result.variables["shutter_s"].where(result.variables["shutter_s"] > 0)
        / result.variables["clock_period_s"]
    )


_LABELS: dict[Wide, str] = {"gaussian": "two_gaussians", "tails": "tails"}
CAR = with_error("car", "ratio of excess to accidentals")
PERIODS = "clock periods in the shutter, M; a long shutter has M times the accidentals, and dilutes CAR"
_PEAK = (
    {
        "peak_found": Field("bool", (), "a significant peak was fitted"),
        "significance": Field("float64", (), "significance in sigmas, allowing for the search"),
        "light": Field(LIGHTS, (), "kind of light", optional="light"),
    }
    | with_error("centre", "centre", "ps")
    | with_error("sigma", "standard deviation", "ps")
    | with_error("fwhm", "full width at half maximum", "ps")
    | with_error("jitter_per_detector", "sigma of one of two equal pixels", "ps", optional="light")
    | with_error("area", "area of the fitted peak")
    | with_error("sigma_wide", "standard deviation of the wide Gaussian", "ps", optional="two_gaussians")
    | with_error("wide_share", "wide Gaussian's share of the area", optional="two_gaussians")
    | with_error("tail", "time constant of the tails", "ps", optional="tails")
    | with_error("tail_share", "share of the area that has tails", optional="tails")
    | with_error("background_scale", "scale of the background")
    | with_error("n_coincidences", "excess in the coincidence window")
    | with_error("n_coincidences_corrected", "excess with the hidden pairs", optional="light")
    | CAR
    | with_error("control", "same frame less shifted frames, beside the peak", optional="light")
    | {
        "window_start": Field("float64", (), "start of the coincidence window", "ps"),
        "window_stop": Field("float64", (), "end of the coincidence window", "ps"),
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
            "shutter_periods": Field("float64", (), PERIODS, optional="light"),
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
        computation=Computation(version=2, follows="coincidences", make=fit_peak, lazy=False),
        choice=Choice(suits=has_timestamps, by_default=lambda run: run.campaign),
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
                "car": Headline(
                    "car",
                    "CAR",
                    scanned=True,
                    meaning="CAR is the peak's excess over the accidentals under it. A shutter of M clock "
                    "periods has M times the accidentals of a time tagger, so a long shutter dilutes it.",
                    qualifier=periods_of,
                ),
                "shutter_periods": Headline("shutter_periods", "M"),
            },
        ),
    )
)
