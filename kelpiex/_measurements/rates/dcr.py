"""Measures each pixel's dark count rate, and sums the sensor up in a few numbers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._camera.metadata import readout_share
from kelpiex._camera.programs import see_other_spads
from kelpiex._camera.settings import are_known_to_differ
from kelpiex._compat.xarray_internals import assigned
from kelpiex._dataset.dataset import run_in
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, Situation, View, always
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.common.gates import GateCorrection, gate_correction
from kelpiex._measurements.common.hit_sum import hit_sum
from kelpiex._measurements.rates import views as rates
from kelpiex._measurements.rates.gaps import doubtful_frames, gap_sums
from kelpiex._measurements.rates.hitmap import (
    HITMAP,
    counted_idle_frames_as_live,
    named_pixels,
    with_saturation_explained,
)
from kelpiex._physics.sensor.rates import (
    Estimate,
    Floats,
    Summary,
    counted,
    dead_time_share,
    first_photons,
    is_hot,
    mean_rate,
    median_rate,
    unsteady_range,
)
from kelpiex._schema.labelled import as_result
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import explained, faults_of
from kelpiex._schema.shared import HITS, MAP, PIXELS, PROVENANCE, statistical_error_of, statistical_errors
from kelpiex._schema.spec import Counting, Field, Migration, close
from kelpiex._style.style import with_error
from kelpiex._util.errors import KelpieError

NO_SHUTTER = "shutter_s is unknown or 0, so there is no live time. Give it with shutter_s= (--shutter)."
MAPS = ("dcr", "dcr_error", "dcr_lower", "dcr_upper")  # in the order of an Estimate
_N_HOTTEST = 10


def dcr(ds: xr.Dataset, *, drop_idle: bool = False) -> xr.Dataset:
    """Measure each pixel's dark count rate, per second of open shutter.

    For counts it is H / (N * shutter), with H the hits in N frames. A timestamp program sees only a frame's
    first photon, so there it is -ln(1 - H / N) / shutter. After a gate it is the rate of the photons that
    came in the gate, whether or not an earlier one hid them. If the empty frames are too many or too
    bunched for steady counts, the errors also cover what lost frames or flashes could have done.

    The errors and the interval cover two open questions too: a counter's dead time of up to 50 ns, and a
    live readout under the `long_exposure` firmware. These move all runs alike, so to compare runs of one
    shutter use `dcr_statistical_error`, `median_dcr_statistical_error` and `mean_dcr_statistical_error`.

    Args:
        ds: A dark run whose `shutter_s` is known.
        drop_idle: Leaves every frame that looks idle out of the live time. A truly dark frame may look so
            too, and then this inflates the rate. The idle frames that are no data are left out in any case.

    Returns:
        A lazy result with `dcr`, `dcr_error`, the 68 % interval `dcr_lower` to `dcr_upper`,
        `hot` (above ten times the median), `median_dcr`, `mean_dcr` and `hot_fraction`, each of
        these three with its `_error`. A pixel whose counter saturated, or that fired in every frame, has
        only `dcr_lower`, and `nan_reason` names it. `dcr_uncorrected` is H / (N * shutter).

    Raises:
        KelpieError: `shutter_s` is unknown or 0.

    Examples:
        >>> result = kx.dcr(kx.open_run("demo/raw/dark", program="S0C")).compute()
        >>> print(f"{result.median_dcr:.0f} +- {result.median_dcr_error:.0f} /s")
        112 +- 10 /s
    """
    return measure(DCR, ds, drop_idle=drop_idle)


def dark_rates(dark: xr.Dataset, lit: xr.Dataset) -> xr.Dataset:
    """The computed `dcr` of a measurement's `dark=`, if it suits `lit`, which is a run or a result.

    Its `dcr_error` is that of the dark counts in a shutter of `lit`. A live readout changes those only if
    the shutters differ, and a dead time takes them from both runs.
    """
    dark = as_result(dark, "dcr") if run_in(dark) is None else dcr(dark)
    of_dark, of_lit = Provenance.of(dark), Provenance.of(lit)
    name, programs = of_dark.run or "dark", [str(np.asarray(each.get("program", ""))) for each in (dark, lit)]
    if see_other_spads(*programs):
        raise KelpieError(
            f"{name} is a run of {programs[0]}, which sees other SPADs than {programs[1]}. "
            f"Take the dark run with {programs[1]}."
        )
    biases = float(dark.bias_voltage_v), float(lit.get("bias_voltage_v", np.nan))
    if are_known_to_differ(*biases):
        raise KelpieError(
            f"{name} was taken at {biases[0]:g} V, which gives other dark counts than {biases[1]:g} V. "
            "Take the dark run at the same bias."
        )
    if of_dark.gates != of_lit.gates:
        raise KelpieError(
            f"{name} and {of_lit.run or 'the run'} are gated differently, so their dark counts "
            "differ too. Give both the same gate."
        )
    dark = dark.compute()
    if (noise := dark.variables.get("dcr_statistical_error")) is None:
        return dark
    mismatch = 1 - (1 - _readout_share(dark)) / (1 - _readout_share(lit))
    return dark.assign(dcr_error=(noise**2 + (mismatch * dark.variables["dcr"]) ** 2) ** 0.5)


def _readout_share(ds: xr.Dataset) -> float:
    return readout_share(*(float(ds.variables.get(name, np.nan)) for name in ("shutter_s", "frame_period_s")))


def _needs(run: Situation) -> str | None:
    return None if (run.settings["shutter_s"] or 0) > 0 else NO_SHUTTER


def plan_photons(frames: Frames, *, drop_idle: bool = False) -> Plan:
    """The sums that `photons_of` starts from."""
    sums: list[Any] = [hit_sum(frames, drop_idle=drop_idle)]
    coords = frames.pixels | {"drop_idle": drop_idle}
    optional = [] if frames.is_timestamps else ["counts"]
    if gates := gate_correction(frames):
        return Plan([*sums, gates.sum], coords, partial(_with_gated_photons, gates), [*optional, "gated"])
    return Plan(sums, coords, optional=optional)


def _plan(frames: Frames, *, drop_idle: bool = False) -> Plan:
    plan = plan_photons(frames, drop_idle=drop_idle)
    return replace(
        plan,
        sums=[*plan.sums, *gap_sums(frames, drop_idle=drop_idle)],
        collect=partial(_with_doubtful_frames, plan.collect, len(plan.sums)),
        optional=[*plan.optional, "statistical", "stretches"],
    )


def _with_doubtful_frames(photons: Callable[..., Any], n_own: int, *totals: xr.Dataset) -> dict[Any, Any]:
    return {**photons(*totals[:n_own]), "doubtful_frames": doubtful_frames(*totals[n_own:])}


def _with_gated_photons(gates: GateCorrection, maps: xr.Dataset, codes: xr.Dataset) -> xr.Dataset:
    return maps.assign(gated_photons=maps.hits / gates.live_share(codes))


def photons_of(r: xr.Dataset, withheld: str) -> tuple[xr.Dataset, Estimate]:
    """The photons that came to each pixel in all its frames, and the result with why some have a bound."""
    hits, n_frames = (r[name].variable.transpose(*MAP).values for name in ("hits", "n_frames"))
    n_frames = np.where(n_frames > 0, n_frames, np.nan)
    if "saturated_frames" in r:
        photons = counted(hits).bounded(r.saturated_frames.variable.transpose(*MAP).values > 0)
        r = with_saturation_explained(r, withheld)
    elif "gated_photons" in r:
        gated = r.gated_photons.variable.transpose(*MAP).values
        photons = counted(hits).times(np.where(gated > 0, gated / hits, 1)).bounded(np.isnan(gated))
        if np.isnan(gated[n_frames > 0]).any():
            cause = "The photons that hid those in the gate are unknown, which leaves no more than a bound on"
            remedy = "Gate the lazy run and analyse it as it is, state its clock, or dim the light."
            r = explained(r, "gate", f"{cause} {withheld}. {remedy}")
    else:
        photons = first_photons(hits, n_frames)
        if names := named_pixels(r, hits == n_frames):
            cause = f"Every frame has a hit in {names}, which leaves no more than a bound on {withheld}."
            r = explained(r, "pile_up", f"{cause} Shorten the shutter, or mask those pixels.")
    return r, photons


class Ranges(NamedTuple):
    """What may have moved the rates, beside counting. Each is a number, or a map if it differs by SPAD."""

    least: Any = 1.0  # factors on the rate, for flashes and for lost frames
    most: Any = 1.0
    readout: Any = 0.0  # the share by which a live readout would lower it
    is_counter: Any = False  # it has a dead time

    def shifts(self, rate: Any) -> tuple[Any, Any]:
        """How far a rate may be off in this run alone, and in all runs alike."""
        shared = self.readout + self.is_counter * dead_time_share(rate)
        return rate * np.maximum(1 - self.least, self.most - 1), rate * shared

    def lowest(self, rate: Any) -> Any:
        return rate * self.least * (1 - self.readout)

    def highest(self, rate: Any) -> Any:
        return rate * self.most * (1 + self.is_counter * dead_time_share(rate))


def counted_rates(r: xr.Dataset) -> tuple[xr.Dataset, Estimate, Floats, Ranges]:
    """From the sums: the result with its reasons, the rates with their counting errors, and the live time."""
    stored = r.variables
    hits, n_frames = (stored[name].transpose(*MAP).values for name in ("hits", "n_frames"))
    live_s = np.where(n_frames > 0, n_frames * float(stored["shutter_s"]), np.nan)
    r, photons = photons_of(r, "dcr and mean_dcr")
    n_idle = 0 if stored["drop_idle"] else int(stored["idle_frames"])
    least, most = unsteady_range(hits, n_frames, n_idle, int(stored.get("doubtful_frames", 0)))
    return (
        r,
        photons.times(1 / live_s),
        live_s,
        Ranges(least, most, _readout_share(r), "saturated_frames" in r),
    )


def _derive(r: xr.Dataset) -> xr.Dataset:
    r, rate, live_s, ranges = counted_rates(r)
    bare = r.variables["hits"].transpose(*MAP).values / live_s
    r = summarised(assigned(r, dcr_uncorrected=(MAP, bare)), rate, live_s, ranges)
    if ranges.least == ranges.most or faults_of(r):
        return r
    return explained(
        r,
        "unsteady",
        f"The empty frames are too many or too bunched for steady counts, so the errors cover "
        f"{ranges.least:.3g} to {ranges.most:.3g} times the rate. Use kx.drop_bursts for flashes, kx.hitmap "
        "for chopped light, or drop_idle=True for lost frames in a run that has no empty ones.",
    )


def summarised(r: xr.Dataset, rate: Estimate, live_s: Floats, ranges: Ranges) -> xr.Dataset:
    """Add the rates (row, col), `hot` and the figures of the sensor, with errors that cover `ranges`."""
    hot, seen = is_hot(np.fmax(rate.value, rate.lower), live_s), ~np.isnan(rate.lower)
    median, mean, share, bare = Summary(), Summary(), Summary(), np.array([np.nan])
    shifts, overall, of_mean = ranges.shifts(rate.value), Ranges(), [0.0, 0.0]
    if n_seen := int(seen.sum()):
        known, bare = Estimate(*(each[seen] for each in rate)), r.variables["dcr_uncorrected"].values[seen]
        median, mean = median_rate(known, live_s[seen]), mean_rate(known, live_s[seen])
        overall = Ranges(*(each[seen].mean() if np.ndim(each) else each for each in ranges))
        of_mean = [each[seen].mean() for each in shifts]
        if np.isnan(median.lower):
            fraction = hot.sum() / n_seen
            share = Summary(fraction, np.sqrt(max(fraction * (1 - fraction), 1 / n_seen) / n_seen))
    if median.upper > 0:
        r = explained(r, "few_hits", "The pixels have too few hits for median_dcr. Record more frames.")
    maps = _value_and_errors("dcr", rate, *shifts)
    maps |= {"dcr_lower": ranges.lowest(rate.lower), "dcr_upper": ranges.highest(rate.upper), "hot": hot}
    return assigned(
        r,
        **{name: (MAP, values) for name, values in maps.items()},
        **_value_and_errors("median_dcr", median, *overall.shifts(median.value)),
        median_dcr_lower=overall.lowest(median.lower),
        median_dcr_upper=overall.highest(median.upper),
        median_dcr_uncorrected=np.median(bare),
        **_value_and_errors("mean_dcr", mean, *of_mean),
        mean_dcr_lower=overall.lowest(mean.lower),
        mean_dcr_uncorrected=bare.mean(),
        hot_fraction=share.value,
        hot_fraction_error=share.error,
    )


def _value_and_errors(name: str, rate: Estimate | Summary, own: Any, shared: Any) -> dict[str, Any]:
    statistical = np.hypot(rate.error, own)
    errors = {f"{name}_error": np.hypot(statistical, shared), statistical_error_of(name): statistical}
    return {name: rate.value} | errors


def _from_version_1(old: xr.Dataset) -> Any:
    """Its sums give no rate after a gate, nor if idle frames were taken for live time."""
    return {} if Provenance.of(old).gates or counted_idle_frames_as_live(old) else _derive(old)


def hottest_pixels(result: xr.Dataset) -> pd.DataFrame:
    pixels = result[[*MAPS, "hot"]].reset_coords(drop=True).to_dataframe(["row", "col"])
    pixels["known"] = pixels["dcr"].fillna(pixels["dcr_lower"])
    hottest = pixels[pixels["known"] > 0].nlargest(_N_HOTTEST, "known").reset_index()
    texts = [
        f"over {known:,.0f}" if np.isnan(error) else with_error(known, error)
        for known, error in zip(hottest["known"], hottest["dcr_error"], strict=True)
    ]
    hot = np.where(hottest["hot"], "yes", "no")
    return pd.DataFrame({"Row": hottest["row"], "Column": hottest["col"], "Rate [1/s]": texts, "Hot": hot})


def _counting(r: xr.Dataset) -> Counting:
    step = (r.get("dcr_statistical_error", r.dcr_error) ** 2 / r.dcr).where(
        r.dcr > 0, 1 / (r.n_frames * r.shutter_s)
    )
    return Counting(step, per_open_second=1 if "saturated_frames" in r else np.nan)


def _rate(dims: tuple[str, ...], long_name: str, optional: str | None = None) -> Field:
    return Field("float64", dims, long_name, "1/s", optional=optional)


RATES = {
    "dcr": replace(_rate(MAP, "dark count rate"), counting=_counting),
    "dcr_error": _rate(MAP, "error of the dark count rate"),
    "dcr_lower": _rate(MAP, "lower end of the 68 % interval"),
    "dcr_upper": _rate(MAP, "upper end of the 68 % interval"),
    "dcr_uncorrected": _rate(MAP, "hits over the live time"),
    "hot": Field("bool", MAP, "hot pixel"),
    "median_dcr": _rate((), "median dark count rate"),
    "median_dcr_error": _rate((), "error of the median rate"),
    "median_dcr_lower": _rate((), "lower bound on a median rate that is NaN"),
    "median_dcr_upper": _rate((), "upper bound on a median rate that is NaN"),
    "median_dcr_uncorrected": _rate((), "median of dcr_uncorrected"),
    "mean_dcr": _rate((), "mean dark count rate"),
    "mean_dcr_error": _rate((), "error of the mean rate"),
    "mean_dcr_lower": _rate((), "lower bound on a mean rate that is NaN"),
    "mean_dcr_uncorrected": _rate((), "mean of dcr_uncorrected"),
    "hot_fraction": Field("float64", (), "share of hot pixels"),
    "hot_fraction_error": Field("float64", (), "error of the share of hot pixels"),
}
STATISTICAL = statistical_errors(RATES, "dcr", "median_dcr", "mean_dcr")
RENAMED = {name: f"{name}_uncorrected" for name in (*MAPS, "median_dcr", "mean_dcr")}
# Only a result that was stored in format 1 has these.
STORED_ONLY = {
    f"{name}_uncorrected": replace(
        RATES[name], long_name=f"uncorrected {RATES[name].long_name}", optional="format_1"
    )
    for name in MAPS[1:]
} | {
    "dcr_corrected": _rate(MAP, "dark count rate without pile-up", "format_1_timestamps"),
    "dcr_corrected_error": _rate(MAP, "error of the corrected rate", "format_1_timestamps"),
}
_STORED_ERRORS = {
    f"{name}_error_uncorrected": _rate((), f"error of {name}_uncorrected", "format_1_errors")
    for name in ("median_dcr", "mean_dcr")
}

DCR = register(
    Kind(
        name="dcr",
        rank=10,
        fields=HITS
        | RATES
        | STATISTICAL
        | {
            "doubtful_frames": Field(
                "int64", (), "idle frames that may be lost", optional="stretches", adds=True
            )
        }
        | {"gated_photons": Field("float64", MAP, "photons in the gates", optional="gated", adds=True)}
        | STORED_ONLY
        | _STORED_ERRORS
        | PIXELS
        | PROVENANCE,
        relations={
            "hits and n_frames are not negative": HITMAP.relations["hits and n_frames are not negative"],
            "dcr_uncorrected is hits / (n_frames * shutter_s)": lambda r: close(
                r.dcr_uncorrected, r.hits / (r.n_frames * r.shutter_s)
            ),
            "dcr lies in its interval": lambda r: not ((r.dcr < r.dcr_lower) | (r.dcr > r.dcr_upper)).any(),
        },
        computation=Computation(version=3, plan=_plan, derive=_derive, needs=_needs),
        migration=Migration(
            renamed=RENAMED | {name.removesuffix("_uncorrected"): name for name in _STORED_ERRORS},
            derive=_from_version_1,
        ),
        choice=Choice(by_default=always, recipe_keys={"drop_idle": "drop_idle"}),
        display=Display(
            views={
                "map": View(rates.dcr_map, "Dark count rate"),
                "distribution": View(rates.dcr_distribution, "Dark count rate, sorted"),
            },
            headlines={
                "median_dcr": Headline("median_dcr", "Median DCR", scanned=True),
                "mean_dcr": Headline("mean_dcr", "Mean DCR"),
                "hot_fraction": Headline("hot_fraction", "Hot pixels", percent=True),
            },
            title="Dark counts",
            listings={"Hottest pixels": hottest_pixels},
            lighting="dark",
        ),
    )
)
