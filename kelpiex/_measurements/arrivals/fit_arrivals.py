"""Fits each pixel's arrival times with a pulse or a decay."""

import math
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._camera.frame import NOMINAL_CODE_PS
from kelpiex._engine.finished import listed, variables_of
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, View, has_timestamps
from kelpiex._engine.registry import register
from kelpiex._measurements.arrivals import views
from kelpiex._measurements.arrivals.arrival_histogram import ARRIVAL_HISTOGRAM
from kelpiex._measurements.common.code_times import has_measured_laps
from kelpiex._measurements.common.gates import GATE_IS_LOST
from kelpiex._physics.timing.arrival_fit import FWHM_PER_SIGMA, Fit, Floats, Model, fit_histograms
from kelpiex._physics.timing.pulses import count_pulses
from kelpiex._physics.timing.tdc import LAP_RMS
from kelpiex._schema.labelled import labelled
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import explained, inheriting
from kelpiex._schema.shared import CALIBRATION_USED, FILES, MAP, PIXELS, PROVENANCE, SETTINGS, with_error
from kelpiex._schema.spec import Field, coordinate, parameter
from kelpiex._util.errors import KelpieError

_MODELS = ("pulse", "decay")
_FEWEST_BINS = 8  # between two pulses
_CLOSEST_PULSES_PS = 2000
_GROSS_MISFIT = 0.6
_NOTABLE_MISFIT = 0.05
_VALUES = ("centre", "fwhm", "lifetime", "signal")


def fit_arrivals(arrival_histogram: xr.Dataset, *, model: str = "pulse") -> xr.Dataset:
    """Fit the arrival times of every pixel, for maps of delay and jitter or for a lifetime image.

    The fit maximises the Poisson likelihood. Its model has a steady background, the widths of the bins and
    of the codes, pile-up, any gate, and the light that earlier pulses leave behind. Several pulses in the
    histogram's period are found and fitted together. About 100 photons a pixel are enough.

    If a gate or the shutter hides the rise, only `lifetime` is given. If the pulse is narrow beside the
    bins, or uncalibrated laps may have widened it, there is only `fwhm_upper`. Without a calibration or a
    known shutter, the errors include the spread of the laps or of the pile-up. But an uncalibrated `centre`
    is on the pixel's own scale of codes, which is off by 1.2 % rms of that time. A recipe asks for a decay
    with `analyses = ["fit_arrivals"]` and `options.fit_arrivals.model = "decay"`.

    Args:
        arrival_histogram: A fresh or loaded result of `arrival_histogram`, with its whole period.
        model: `"pulse"` is a Gaussian, with an exponential tail if the pixels together show one.
            `"decay"` is an exponential decay, seen through a Gaussian response.

    Returns:
        A computed result with maps (row, col) in ps, each with its `_error`: `centre`, the time of the
        pulse's top; `fwhm`, its width without that of the codes; and for a decay `lifetime`, where
        `centre` and `fwhm` are those of the response. `signal` counts the photons above the background.
        A pixel that is too dim to show its own width takes that of the others, and is flagged in
        `common_width`. `mean_fwhm`, `mean_lifetime` and `delay_spread` sum up the pixels. Where a value
        is NaN, `nan_reason` says why.

    Raises:
        KelpieError: The clock is unknown, the histogram is cut, or the decay runs backwards.

    Examples:
        >>> light = {"light": 0.2, "pulse_period_s": 100e-9, "decay_s": 2e-9}
        >>> _ = kx.simulate("dye", n_files=1, nframes=1000, tail=False, **light)
        >>> run = kx.open_run("dye", clock_period_s=100e-9).isel(row=slice(8), col=slice(8))
        >>> fit = kx.fit_arrivals(kx.arrival_histogram(run), model="decay")
        >>> round(float(fit.mean_lifetime), -2)
        2000.0
    """
    if model not in _MODELS:
        raise KelpieError(f"model is {model!r}. Use 'pulse' or 'decay'.")
    (arrivals,) = listed([arrival_histogram], "fit_arrivals", "arrival_histogram")
    record, arrivals = Provenance.of(arrival_histogram), arrivals.transpose(*MAP, ...).compute()
    fit, spacing_ps = fitted(arrivals, "decay" if model == "decay" else "pulse")
    if fit.mirrored and model == "decay":
        raise KelpieError(
            f"{record.name}: the decay runs backwards in time, so the direction of the codes is stated "
            f"wrongly. Open the run with time_reversed={not arrivals.get('time_reversed', False)} "
            "(--time-reversed)."
        )
    values, reasons = _maps(fit, arrivals, spacing_ps, model)
    values |= _summary(values, fit, arrivals, spacing_ps)
    shape = (arrivals.sizes["row"], arrivals.sizes["col"])
    values = {name: each.reshape(shape) if np.ndim(each) else each for name, each in values.items()}
    values |= _profile(fit, float(arrivals.bin_s) * 1e12, spacing_ps) | {"model": model}
    values |= variables_of(arrivals, PIXELS, CALIBRATION_USED, SETTINGS, FILES, ["bin_s"])
    values["period_s"] = spacing_ps / 1e12
    if model != "decay":
        values = {name: each for name, each in values.items() if "lifetime" not in name}

    if n_common := int(fit.common_width.sum()):
        record = record.noting(f"{n_common:,} pixels are too dim to show their own width.", kind="method")
    if _NOTABLE_MISFIT < fit.misfit < _GROSS_MISFIT:
        record = record.noting(
            f"The model misses the histograms' shape by {fit.misfit:.0%}, as the errors say."
        )
    if fit.mirrored:
        record = record.noting("The pulse's tail comes before it. Check the run's time_reversed.")
    result = labelled(FIT_ARRIVALS, values, record.attrs(arrivals.attrs))
    for topic, sentence in reasons.items():
        result = explained(result, topic, sentence)
    return inheriting(result, arrivals)


def fitted(arrivals: xr.Dataset, model: Model) -> tuple[Fit, float]:
    """The fit of a computed arrival histogram along its flat pixels, and the ps between two pulses."""
    name, n_bins = Provenance.of(arrivals).name, arrivals.sizes["time"]
    period_ps, bin_ps = float(arrivals.period_s) * 1e12, float(arrivals.bin_s) * 1e12
    if not arrivals.clock_period_s > 0:
        raise KelpieError(f"{name}: pulses need the clock. Open the run with clock_period_s= (--clock).")
    if n_bins < _FEWEST_BINS or not np.allclose(
        arrivals.time, (np.arange(n_bins) + 0.5) * period_ps / n_bins
    ):
        raise KelpieError(
            f"{name}: a fit needs the whole period, in {_FEWEST_BINS} bins or more. Pass the histogram "
            "uncut, with a smaller bin_s; kx.gate keeps a part of the period."
        )
    counts, photons, live = (
        each.transpose(*MAP, "time").values.reshape(-1, n_bins)
        for each in (
            arrivals.get("counts_uncorrected", arrivals.counts),
            arrivals.photons,
            arrivals.live_frames,
        )
    )
    if np.isnan(live).all():
        raise KelpieError(f"{name}: {GATE_IS_LOST}")
    n_frames, fired = (
        arrivals[key].transpose(*MAP).values.reshape(-1, 1) for key in ("n_frames", "frames_fired")
    )
    usable = (fired < n_frames) & ~np.isnan(live)
    counts, live = np.where(usable, counts, 0), np.where(usable, live / np.maximum(n_frames, 1), 0)
    counts = np.nan_to_num(counts)
    if bin_ps > 2 * NOMINAL_CODE_PS and "counts_uncorrected" not in arrivals:
        # Within a wide bin, the photons need not come when the pixel is as ready as on average.
        inner = (np.roll(live, 1, axis=1) > 0) & (np.roll(live, -1, axis=1) > 0) & (photons > 0)
        live = np.where(inner & (counts > 0.02 * n_frames), counts / np.where(inner, photons, 1), live)
    n_pulses = count_pulses(counts, live, min(n_bins // _FEWEST_BINS, int(period_ps / _CLOSEST_PULSES_PS)))
    fit = fit_histograms(counts, live, bin_ps, model, n_pulses=n_pulses, code_ps=NOMINAL_CODE_PS)
    return fit, period_ps / n_pulses


def is_described(fit: Fit) -> bool:
    """Whether the model is near enough to the histograms for its parameters to mean anything."""
    return fit.misfit < _GROSS_MISFIT


def relative_to_their_mean(times: Floats, period_ps: float) -> Floats:
    """Times on a circle, less their mean."""
    phases = np.exp(2j * np.pi * times / period_ps)
    around = np.angle(phases * phases.mean().conjugate()) * period_ps / (2 * np.pi)
    return np.asarray(around - around.mean())


def _maps(
    fit: Fit, arrivals: xr.Dataset, spacing_ps: float, model: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """The values along the pixels, with all that adds to their errors, and the causes of any NaN."""
    maps = [*_VALUES, *(f"{name}_error" for name in _VALUES), "fwhm_upper", "reduced_chi2", "common_width"]
    values = {name: getattr(fit, name).copy() for name in maps}
    reasons = {}
    if n_missed := int((~fit.found & (arrivals.n_frames.values.ravel() > 0)).sum()):
        reasons["no_pulse"] = (
            f"{n_missed:,} pixels show no {model}, have no times or fired in every frame. "
            "Take more frames, under a laser that is locked to the clock."
        )
    if not is_described(fit):
        reasons["shape"] = (
            f"The histograms do not have the shape of one {model} in each period. Give arrival_histogram the "
            "laser's period_s, or fit its photons with a model of your own."
        )
        return {
            name: np.nan * each if name.startswith(_VALUES) else each for name, each in values.items()
        }, reasons

    # A departure from the model moves a value by at most the root of its chi-square, in errors.
    widened = np.sqrt(
        1
        + fit.misfit**2
        * np.fmax(fit.signal, arrivals.counts.sum("time").values.ravel() * np.isnan(fit.signal))
    )
    for name in _VALUES:
        values[f"{name}_error"] *= widened
    occupancy = (arrivals.frames_fired / arrivals.n_frames).values.ravel()
    if not arrivals.shutter_s > 0:  # pile-up may be twice what was corrected, or none
        folds = float(arrivals.clock_period_s) * 1e12 / spacing_ps
        slope = -np.log1p(-np.where(fit.found, occupancy, 0)) / folds / 8
        values["lifetime_error"] = np.hypot(values["lifetime_error"], slope * fit.lifetime)
        values["centre_error"] = np.hypot(values["centre_error"], slope * np.nan_to_num(fit.fwhm) / 2)
    if not has_measured_laps(arrivals):
        values["lifetime_error"] = np.hypot(values["lifetime_error"], LAP_RMS * fit.lifetime)
        values["fwhm_error"] = np.hypot(values["fwhm_error"], LAP_RMS * fit.fwhm)
        if _laps_may_widen(fit, float(arrivals.clock_period_s) * 1e12, spacing_ps):
            values["fwhm_upper"] = np.fmax(fit.fwhm, fit.fwhm_upper)
            values["fwhm"] = values["fwhm_error"] = np.nan * fit.fwhm
            reasons["laps"] = (
                "Without measured laps, the pulses of one clock period do not fold onto each other, so their "
                "fwhm is only a bound. Give arrival_histogram a calibration from calibrate_tdc."
            )
    if "laps" not in reasons and (fit.found & np.isfinite(fit.centre) & np.isnan(fit.fwhm)).any():
        reasons["width"] = (
            "There is no fwhm where pulses are narrow beside the bins or codes, or wide beside the period. "
            "For the first, use a smaller bin_s."
        )
    if (fit.found & np.isnan(fit.centre)).any():
        reasons["rise"] = "A gate or the shutter hides the rise of the decay, and with it centre and fwhm."
    if model == "decay" and (n_vague := int((fit.found & np.isnan(fit.lifetime)).sum())):
        reasons["lifetime"] = (
            f"In {n_vague:,} pixels, the photons are too few for a lifetime, or it is far shorter than the "
            "response or longer than the period."
        )
    return values, reasons


def _laps_may_widen(fit: Fit, clock_ps: float, spacing_ps: float) -> bool:
    """Whether the usual spread of the laps could make up a tenth of the pulses' variance."""
    variance = (fit.fwhm[np.isfinite(fit.fwhm)] / FWHM_PER_SIGMA) ** 2
    smear = LAP_RMS**2 * max(clock_ps**2 - spacing_ps**2, 0) / 12
    if not len(variance) or np.median(variance) < smear / 4:  # far narrower than unequal laps would allow
        return False
    own = np.isfinite(fit.fwhm) & ~fit.common_width
    if own.sum() >= max(8, len(variance) / 2):  # the laps would also make the pixels' widths differ
        noise = np.mean((2 * fit.fwhm[own] * np.minimum(fit.fwhm_error[own], 0.15 * fit.fwhm[own])) ** 2)
        smear = min(
            smear, math.sqrt(max(np.var(fit.fwhm[own] ** 2) - 1.5 * noise, 0) / 2) / FWHM_PER_SIGMA**2
        )
    return bool(smear > np.median(variance) / 10)


def _summary(values: dict[str, Any], fit: Fit, arrivals: xr.Dataset, spacing_ps: float) -> dict[str, float]:
    found = dict.fromkeys((f"{name}{end}" for name in _HEADLINES for end in ("", "_error")), math.nan)
    for name in ("fwhm", "lifetime"):
        known = np.isfinite(values[name])
        if known.sum() < max(1, fit.found.sum() / 2):  # the rest would be no fair sample
            continue
        each, error, noise = (
            values[name][known],
            values[f"{name}_error"][known],
            getattr(fit, f"{name}_error")[known],
        )
        # What was added to the statistical errors is the same in all pixels, and does not average out.
        shared = np.sqrt(np.maximum(error**2 - noise**2, 0)).mean()
        if name == "fwhm":
            common = fit.common_width[known]
            shared = math.hypot(
                shared, common.mean() * np.nan_to_num(fit.common_fwhm_error), _WIDTH_BIAS * each.mean()
            )
            noise = noise * ~common
        else:  # nor does the bias of a skew estimate
            shared = math.hypot(shared, np.mean(noise**2 / each) / 2)
        found |= {
            f"mean_{name}": each.mean(),
            f"mean_{name}_error": math.hypot(np.linalg.norm(noise) / known.sum(), shared),
        }

    if (known := np.isfinite(values["centre"])).sum() > 1:
        delays, noise = (
            relative_to_their_mean(values["centre"][known], spacing_ps),
            fit.centre_error[known] ** 2,
        )
        variance = max(delays.var(ddof=1) - noise.mean(), 0)
        slack = (
            math.sqrt((4 * variance * noise.mean() + 2 * np.mean(noise**2)) / known.sum()) + noise.mean() / 5
        )
        error = math.sqrt(variance + slack) - math.sqrt(variance)
        if not has_measured_laps(arrivals):  # unequal laps look like delays, the more the later the pulse
            first = float(np.median(values["centre"][known]))
            laps = LAP_RMS * (first + (float(arrivals.clock_period_s) * 1e12 - spacing_ps) / 2)
            error = math.hypot(error, math.sqrt(variance) - math.sqrt(max(variance - laps**2, 0)))
        found |= {"delay_spread": math.sqrt(variance), "delay_spread_error": error}
    return found


def _profile(fit: Fit, bin_ps: float, spacing_ps: float) -> dict[str, Any]:
    """The aligned sums for the plot, with the pulse a fifth of a period from the start."""
    if not fit.pooled.size:
        return {"time": [0.0], "pooled_counts": [0.0], "pooled_model": [0.0]}
    before = round((0.8 if fit.mirrored else 0.2) * spacing_ps / bin_ps)
    counts, model = np.roll(fit.pooled, before, axis=1)[:, : round(spacing_ps / bin_ps)]
    return {
        "time": (np.arange(len(counts)) - before) * bin_ps,
        "pooled_counts": counts,
        "pooled_model": model,
    }


def _map(name: str, long_name: str, units: str | None = "ps", **more: Any) -> dict[str, Field]:
    return {
        name: Field("float64", MAP, long_name, units, **more),
        f"{name}_error": Field("float64", MAP, f"error of the {long_name}", units, **more),
    }


_WIDTH_BIAS = 0.005  # of the model's Gaussian for the codes' own shape, in simulations
_HEADLINES = ("mean_fwhm", "mean_lifetime", "delay_spread")

FIT_ARRIVALS = register(
    Kind(
        name="fit_arrivals",
        rank=36,
        fields=_map("centre", "time of the pulse")
        | _map("fwhm", "full width at half maximum")
        | _map("lifetime", "lifetime", optional="decay")
        | _map("signal", "photons above the background", None)
        | {
            "fwhm_upper": Field("float64", MAP, "upper bound of the width, where that is not known", "ps"),
            "common_width": Field("bool", MAP, "pixel that takes the width of the others"),
            "reduced_chi2": Field("float64", MAP, "chi-square over its degrees of freedom"),
        }
        | with_error("mean_fwhm", "mean width of the pixels", "ps")
        | with_error("mean_lifetime", "mean lifetime of the pixels", "ps", optional="decay")
        | with_error("delay_spread", "rms of the pixels' centres, without their noise", "ps")
        | {
            "pooled_counts": Field(
                "float64", ("time",), "hits of all fitted pixels, aligned on their pulses"
            ),
            "pooled_model": Field("float64", ("time",), "sum of their models"),
            "time": coordinate("float64", ("time",), "time after the pulse", "ps"),
            "model": parameter(_MODELS, "model"),
            "bin_s": ARRIVAL_HISTOGRAM.fields["bin_s"],
            "period_s": parameter("float64", "time between two pulses", "s"),
        }
        | PIXELS
        | CALIBRATION_USED
        | PROVENANCE,
        computation=Computation(follows="arrival_histogram", make=fit_arrivals, lazy=False),
        choice=Choice(suits=has_timestamps),
        display=Display(
            title="Arrival times",
            lighting="lit",
            views={
                "lifetime": View(views.lifetime_map, "Lifetime image", lambda result: "lifetime" in result),
                "delay": View(views.centre_map, "Time of the pulse"),
                "jitter": View(views.fwhm_map, "Width of the response"),
                "fit": View(views.pooled_fit, "Arrival times and their fit"),
            },
            headlines={
                "mean_lifetime": Headline(
                    "mean_lifetime", "Mean lifetime", scanned=True, suits=lambda result: "lifetime" in result
                ),
                "response_fwhm": Headline(
                    "mean_fwhm",
                    "Response FWHM",
                    scanned=True,
                    meaning="Response FWHM is the width of one pixel's response and the laser's pulse.",
                ),
                "delay_spread": Headline("delay_spread", "Delay spread"),
            },
        ),
    )
)
