"""Measures each pixel's relative gain under even light, and how much the gains differ."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, View
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.rates.dcr import DCR, NO_SHUTTER, dark_rates, photons_of, plan_photons
from kelpiex._measurements.sensor.afterpulsing import ProductSum, excess_of
from kelpiex._physics.sensor import uniformity
from kelpiex._physics.sensor.afterpulses import REFERENCE_SPAN, recorded_fano
from kelpiex._physics.sensor.rates import Floats, Summary
from kelpiex._schema.reasons import explained, faults_of
from kelpiex._schema.shared import HITS, MAP, PIXELS, PROVENANCE, with_error
from kelpiex._schema.spec import Field, coordinate
from kelpiex._style import style
from kelpiex._style.maps import draw_map, observed
from kelpiex._util.errors import KelpieError

_FEWEST_PIXELS = 4
_LARGEST_SPREAD = 0.5  # beyond, the light is an image and no flat field
_UNSTEADY = 0.1  # a hot pixel's rate may differ so much between two runs, and it weighs less for that
_LARGEST_DARK_SHARE = 0.3  # of the variance


def flat_field(ds: xr.Dataset, *, dark: xr.Dataset | None = None) -> xr.Dataset:
    """Measure each pixel's relative gain under even light, and the true spread of the gains.

    A pixel's signal is its photons a frame, corrected for the first photon in a timestamp program, less its
    dark counts. The gain is that over the mean signal. `prnu` is the rms of the gains without the counting
    noise, which EMVA 1288 calls the photo response non-uniformity. A smooth slope or dome may be the
    light's rather than the sensor's. It is given as `shading`, and the error of `prnu` covers it.

    Args:
        ds: A run of counts or timestamps under even light.
        dark: A dark run or its `dcr`. Its rates are scaled if the hot pixels show that they have changed.
            Without one, pixels that stand out like hot ones get no gain, and the error covers the dark
            counts of the others. If those matter much, there is only `prnu_upper`.

    Returns:
        A lazy result with `gain`, whose mean is 1, and `prnu`, each with its `_error`.

    Examples:
        >>> small = {"program": "S0C", "nframes": 1000, "tail": False}
        >>> truth = kx.simulate("flat", light=0.5, gain_spread=0.05, **small)
        >>> truth = kx.simulate("no_light", **small)
        >>> result = kx.flat_field(kx.open_run("flat"), dark=kx.open_run("no_light")).compute()
        >>> print(f"{result.prnu:.0%}")
        5%
    """
    return measure(FLAT_FIELD, ds, dark=dark)


def _plan(frames: Frames, *, dark: xr.Dataset | None = None) -> Plan:
    plan, faults = plan_photons(frames), []
    coords = dict(frames.pixels)
    if dark is not None:
        if not frames.settings["shutter_s"]:
            raise KelpieError(f"{frames.name}: {NO_SHUTTER}")
        dark = dark_rates(dark, frames.ds)
        # Only noise may be taken out of the spread. A wrong scale of the dark rates shows in the hot pixels.
        noise = "dcr_statistical_error" if "dcr_statistical_error" in dark else "dcr_error"
        rates = dark[["dcr", noise]].reset_coords(drop=True).reindex(row=frames.rows, col=frames.cols)
        coords |= {"dark_rate": rates.dcr.variable, "dark_rate_error": rates[noise].variable}
        faults = faults_of(dark)
    # Afterpulses and dead time change the noise of counts, and the run itself shows by how much.
    products = [] if frames.is_timestamps else [ProductSum(REFERENCE_SPAN)]
    collect = partial(_collect, plan.collect, len(plan.sums), faults)
    return replace(plan, sums=[*plan.sums, *products], coords=coords, collect=collect)


def _collect(
    photons: Callable[..., Any], n_own: int, faults: list[str], *totals: xr.Dataset
) -> dict[str, Any]:
    values = {name: each for name, each in photons(*totals[:n_own]).items() if name != "idle_frames"}
    fano = recorded_fano(*excess_of(totals[0].assign(totals[-1]))) if totals[n_own:] else np.nan
    extra = np.nan_to_num(fano - 1) * int(values["hits"].sum())
    return values | {"extra_variance": extra, "nan_reason": "\n".join(faults)}


def _derive(r: xr.Dataset) -> xr.Dataset:
    r, photons = photons_of(r, "their counts, and no gain")
    n_frames, has_dark = r.n_frames.variable.transpose(*MAP).values, "dark_rate" in r
    fano = 1 + float(r.extra_variance) / max(int(r.hits.sum()), 1)
    dark, dark_error = (
        r[name].variable.transpose(*MAP).values * float(r.shutter_s) if has_dark else np.zeros(n_frames.shape)
        for name in ("dark_rate", "dark_rate_error")
    )
    signal, noise = photons.value / n_frames - dark, fano * ((photons.error / n_frames) ** 2 + dark_error**2)
    used = np.isfinite(signal + noise)
    gain, gain_error = np.full((2, *used.shape), np.nan)
    prnu, shading = Summary(), np.nan
    if has_dark and (np.isnan(dark) & (n_frames > 0)).any():
        r = explained(r, "dark", "The dark run has no rate for some pixels, so they have no gain.")

    if used.sum() < _FEWEST_PIXELS or not uniformity.is_lit(signal[used], noise[used]):
        r = explained(r, "few_hits", "Too few pixels are lit for a gain and prnu. Light the whole sensor.")
    else:
        if not has_dark and (hot := uniformity.stand_out(signal[used], noise[used])).any():
            used[used] = ~hot
            cause = f"{hot.sum()} pixels stand out as hot pixels do, and have no gain."
            r = explained(r, "hot_pixels", f"{cause} Give a dark run as dark=.")
        if has_dark and (change := uniformity.dark_change(signal[used], noise[used], dark[used])):
            signal = signal - change * dark
            r = r.assign_attrs(notes=f"The dark rates are changed by {change:+.1%}, as the hot pixels show.")
        mean = signal[used].mean()
        gain[used] = signal[used] / mean
        gain_error[used] = np.maximum(np.sqrt(noise), 1 / n_frames)[used] / mean  # of at least one count
        # What the noise would be at the mean signal. A first photon's is larger than Poisson's.
        own = mean + dark[used]
        own = own if "saturated_frames" in r else np.expm1(own)
        typical = fano * (own / n_frames[used] + dark_error[used] ** 2) + (_UNSTEADY * dark[used]) ** 2
        typical /= mean**2
        places = np.meshgrid(r["row"].values, r["col"].values, indexing="ij")
        prnu, shading, reason = _spread(
            gain[used], noise[used] / mean**2, typical, [each[used] * 1.0 for each in places], has_dark
        )
        r = explained(r, "prnu", reason) if reason else r
    return r.assign(
        gain=(MAP, gain),
        gain_error=(MAP, gain_error),
        prnu=prnu.value,
        prnu_error=prnu.error,
        prnu_upper=prnu.upper,
        shading=shading,
    )


def _spread(
    gain: Floats, noise: Floats, typical_noise: Floats, places: list[Floats], has_dark: bool
) -> tuple[Summary, float, str]:
    """The non-uniformity, the shading, and why the first is only a bound."""
    deviations = gain - np.average(gain, weights=1 / (np.median((gain - 1) ** 2) + typical_noise))
    spread = uniformity.true_spread(deviations, noise, typical_noise)
    of_shading = uniformity.shading_variance(
        deviations, 1 / (max(spread.variance, 0) + typical_noise), *places
    )
    of_dark = 0.0 if has_dark else uniformity.dark_variance(deviations, noise)
    prnu, error, *_ = spread.summary()
    bound, shading = Summary(upper=prnu + 2 * error), float(np.sqrt(of_shading))
    if of_dark > _LARGEST_DARK_SHARE * max(spread.variance, spread.error):
        return bound, shading, "Dark counts leave only a bound on prnu. Give a dark run as dark=."
    if prnu - 2 * error > _LARGEST_SPREAD:
        return bound, shading, "The light is too uneven for more than a bound on prnu. Use a diffuser."
    least = np.sqrt(max(prnu**2 - of_shading - of_dark, 0))
    return Summary(prnu, float(np.hypot(error, prnu - least))), shading, ""


def _draw_gain(ax: Any, result: xr.Dataset, *, log: bool | None = None) -> style.Caption:
    draw_map(ax, observed(result, "gain"), log=bool(log), clip=True)
    prnu, error = (100 * style.number(result, name) for name in ("prnu", "prnu_error"))
    return style.Caption("Flat field", "" if np.isnan(prnu) else f"PRNU {style.with_error(prnu, error)} %")


FLAT_FIELD = register(
    Kind(
        name="flat_field",
        rank=26,
        fields={
            "gain": Field("float64", MAP, "relative gain"),
            "gain_error": Field("float64", MAP, "error of the relative gain"),
            **with_error("prnu", "true relative spread of the gains"),
            "prnu_upper": Field("float64", (), "upper bound on a prnu that is NaN"),
            "shading": Field("float64", (), "rms of a smooth slope or dome in the gains"),
            "extra_variance": Field("float64", (), "variance of all hits beyond Poisson's", adds=True),
            **{name: HITS[name] for name in ("hits", "n_frames", "saturated_frames")},
            "gated_photons": DCR.fields["gated_photons"],
            "dark_rate": coordinate("float64", MAP, "dark rate taken off", "1/s", optional="dark"),
            "dark_rate_error": coordinate("float64", MAP, "error of the dark rate", "1/s", optional="dark"),
        }
        | PIXELS
        | PROVENANCE,
        computation=Computation(plan=_plan, derive=_derive),
        choice=Choice(takes={"dark": "dcr"}),
        display=Display(
            views={"map": View(_draw_gain, "Flat field")},
            title="Uniformity",
            headlines={
                "prnu": Headline(
                    "prnu",
                    "PRNU",
                    percent=True,
                    scanned=True,
                    meaning="PRNU is the rms spread of the pixels' gains, without counting noise.",
                )
            },
            lighting="lit",
        ),
    )
)
