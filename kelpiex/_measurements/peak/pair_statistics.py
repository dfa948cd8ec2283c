"""The figures of a source of photon pairs: its rates, and the efficiency of each arm."""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._camera.frame import SIDE
from kelpiex._camera.programs import see_other_spads
from kelpiex._camera.settings import are_known_to_differ
from kelpiex._dataset.dataset import run_in
from kelpiex._engine.finished import coincidence_histogram, variables_of
from kelpiex._engine.frames import frames_of
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, Situation, View, has_timestamps
from kelpiex._engine.measurement import derived, require_needs
from kelpiex._engine.registry import register
from kelpiex._measurements.coincidences.coincidences import COINCIDENCES, Pixels, coincidences
from kelpiex._measurements.coincidences.views import stated_car
from kelpiex._measurements.common.code_times import GATED
from kelpiex._measurements.peak.fit_peak import CAR, PERIODS, shutter_periods
from kelpiex._measurements.peak.histogram import ON_THE_SHAPE, Fitter, Found, PairSet, axis_of, usable_pairs
from kelpiex._measurements.rates.dcr import dcr
from kelpiex._physics.accidentals import car
from kelpiex._physics.first_photon import unhide
from kelpiex._schema.labelled import METHOD, as_result, labelled, notes_with
from kelpiex._schema.provenance import built_on
from kelpiex._schema.shared import CALIBRATION_USED, FILES, PAIR, PAIRS, PROVENANCE, SETTINGS, with_error
from kelpiex._schema.spec import Field, coordinate
from kelpiex._style import style
from kelpiex._style.style import BLUE, GREY, ORANGE, SKY, Caption, finish_chart, number, say
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.limits import seconds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NO_SHUTTER = "shutter_s is unknown or 0, and a rate needs it. Give it to open_run (--shutter)."
_NO_DARK = "No dark run is given, so dark counts are among the singles and lower the efficiencies."
_TELLING_LOSS = 0.01
_DARK = [(arm, suffix) for arm in "ab" for suffix in ("", "_error")]
_OTHER_ARM = {"a": "b", "b": "a"}


def pair_statistics(
    ds: xr.Dataset,
    a: Pixels,
    b: Pixels,
    *,
    dark: xr.Dataset | None = None,
    calibration: xr.Dataset | None = None,
    window_s: float | None = None,
) -> xr.Dataset:
    """Measure the rate of photon pairs, and the share of them that each arm detects.

    Rates are per second of open shutter, and are corrected for the photons that a pixel's first one hides.

    Args:
        ds: A run of a timestamp program, with a known shutter.
        a: The (row, col) of the pixels of arm A.
        b: Those of arm B.
        dark: A dark run or its `dcr`, to be taken off the singles.
        calibration: A TDC calibration. Without one, each code is 74.9 ps.
        window_s: Pairs are counted within this of the peak's centre. By default the window holds the
            fitted peak and its tails. A stated window needs no peak.

    Returns:
        A computed result with `singles_a`, `singles_b`, `pair_rate` (of pairs detected in both arms),
        `efficiency_a` (pairs over B's singles), `efficiency_b` and `car`, each with its `_error`. `car`
        is the excess over the accidentals, which a shutter of `shutter_periods` clock periods multiplies
        by that number. Without a peak only the singles are given, and the notes say why.

    Examples:
        >>> a, b = [(8, 8)], [(20, 20)]
        >>> pairs = {"pairs_per_frame": 1, "efficiency": 0.5, "spot_a": a, "spot_b": b}
        >>> _ = kx.simulate("source", n_files=1, nframes=4000, tail=False, **pairs)
        >>> source = kx.pair_statistics(kx.open_run("source"), a, b)
        >>> print(f"{source.efficiency_a:.1f} +- {source.efficiency_a_error:.2f}")
        0.5 +- 0.02
    """
    frames = frames_of(ds)
    frames.require_timestamps("a pair rate")
    require_needs(PAIR_STATISTICS, frames, ())
    _window_ps(window_s)
    wrap = bool(frames.settings["clock_period_s"])
    histogram = coincidences(ds, a, b, wrap=wrap, calibration=calibration)
    return _of_coincidences(histogram, dark=dark, window_s=window_s)


def _window_ps(window_s: float | None) -> float | None:
    return None if window_s is None else seconds("window_s", window_s, 0, 1e-3) * 1e12


def _of_coincidences(
    histogram: xr.Dataset, *, dark: xr.Dataset | None = None, window_s: float | None = None
) -> xr.Dataset:
    darkness = _dark_rates(as_result(histogram, "coincidences"), dark)
    result = coincidence_histogram(histogram)
    name, usable = result.attrs.get("run", "The result"), usable_pairs(result, "measured")
    if not usable.any():
        raise KelpieError(f"{name}: every pair holds a masked or uncalibrated pixel. Name other pixels.")
    pairs = PairSet(result, np.flatnonzero(usable), axis_of(result)).wrapped()
    if (sum(pairs.hits) - pairs.both >= pairs.n_frames).any():
        raise KelpieError(
            f"{name}: some pixel pairs fire in every frame, so their rates are unknown. "
            "Use less light or a shorter shutter, or mask hot pixels."
        )
    fitter = Fitter(pairs.axis, "tails", window_ps=_window_ps(window_s))
    found = fitter.describe(pairs)
    if "tail" in found.values and not found.count:
        found = replace(fitter, wide=None).describe(pairs)
        found.remarks.append(
            "The peak's tails fill the histogram, so some pairs are lost; widen its window_s"
        )
    notes = [f"{remark}." for remark in found.remarks if remark not in ON_THE_SHAPE]
    if not usable.all():
        notes.append(
            f"{(~usable).sum()} of {len(usable)} pairs hold a masked or dead pixel, and are left out."
        )
    if GATED in result.attrs:
        notes.append("Photons outside the gate hide pairs and singles too, and that loss is not corrected.")
    method = {METHOD: _NO_DARK} if dark is None else {}

    along_pairs = {"n_frames": pairs.n_frames, "both": pairs.both}
    along_pairs |= dict(zip(("hits_a", "hits_b"), pairs.hits, strict=True))
    sums = _counted(pairs, found, notes)
    for key, values in (along_pairs | {"excess": sums["excess"]}).items():
        sums[key] = np.zeros(len(usable), values.dtype)
        sums[key][usable] = values
    sums |= {key: np.where(usable, values, 0) for key, values in darkness.items()}
    _require_dark_rates(result, sums)
    given = variables_of(result, PAIRS, CALIBRATION_USED, SETTINGS)
    with np.errstate(divide="ignore", invalid="ignore"):
        values = derived(PAIR_STATISTICS, sums | given).values
    if min(values["singles_a"], values["singles_b"]) <= 0:
        notes.append("An arm has no more hits than in the dark, so the other has no efficiency.")
    attrs = (
        result.attrs
        | built_on(result, dark=dark)
        | method
        | {"notes": notes_with(result, *notes, *method.values())}
    )
    return labelled(PAIR_STATISTICS, values | variables_of(result, FILES), attrs)


def _counted(pairs: PairSet, found: Found, notes: list[str]) -> dict[str, Any]:
    if not (count := found.count):
        unknown = ("counts", "accidentals", "accidentals_variance", "window_sum")
        return dict.fromkeys(unknown, np.nan) | {"excess": np.full(len(pairs.pairs), np.nan)}
    kept = 1.0
    if not pairs.axis.period and "model" in found.values:
        # Two photons on either side of a clock edge give a difference that is a period away.
        kept = np.average(pairs.axis.triangle, weights=found.values["model"] - found.values["background"])
        if found.values["light"] == "pulsed":
            if kept < 1 - _TELLING_LOSS:
                notes.append("Pairs that straddle a clock edge are lost. State the clock, and use wrap.")
            kept = 1.0
    return {
        "excess": pairs.excess(count.window, count.accidentals) / kept,
        "counts": count.on / kept,
        "accidentals": count.accidentals / kept,
        "accidentals_variance": (count.excess_variance / kept - max(count.on, 1)) / kept,
        "window_sum": count.window.sum() * pairs.axis.bin_ps * pairs.n_frames.max(),
    }


def _dark_rates(histogram: xr.Dataset, dark: xr.Dataset | None) -> dict[str, Any]:
    """Of each pair's pixels, with their errors."""
    if dark is None:
        return {f"dark_{arm}{suffix}": 0.0 for arm, suffix in _DARK}
    dark = as_result(dark, "dcr") if run_in(dark) is None else dcr(dark)
    _require_alike(dark, histogram)
    rate = "dcr_corrected" if "dcr_corrected" in dark else "dcr"
    sensor = dark[[rate, f"{rate}_error"]].reset_coords(drop=True).compute()
    sensor = sensor.reindex(row=np.arange(SIDE), col=np.arange(SIDE)).transpose("row", "col")
    at = {arm: (histogram[f"row_{arm}"].values, histogram[f"col_{arm}"].values) for arm in "ab"}
    return {f"dark_{arm}{suffix}": sensor[rate + suffix].values[at[arm]] for arm, suffix in _DARK}


def _require_alike(dark: xr.Dataset, lit: xr.Dataset) -> None:
    name, programs = dark.attrs.get("run", "dark"), [str(each.program.item()) for each in (dark, lit)]
    if see_other_spads(*programs):
        raise KelpieError(
            f"{name} is a run of {programs[0]}, which sees other SPADs than {programs[1]}. "
            f"Take the dark run with {programs[1]}."
        )
    biases = float(dark.bias_voltage_v), float(lit.bias_voltage_v)
    if are_known_to_differ(*biases):
        raise KelpieError(
            f"{name} was taken at {biases[0]:g} V, which gives other dark counts than {biases[1]:g} V. "
            "Take the dark run at the same bias."
        )
    if dark.attrs.get(GATED) != lit.attrs.get(GATED):
        raise KelpieError(
            f"{name} and {lit.attrs.get('run', 'the run')} are gated differently, so their dark counts "
            "differ too. Give both the same gate."
        )


def _require_dark_rates(result: xr.Dataset, sums: dict[str, Any]) -> None:
    for arm in "ab":
        if (lacking := ~np.isfinite(sums[f"dark_{arm}"])).any():
            pixels = zip(
                *(result[f"{axis}_{arm}"].values[lacking].tolist() for axis in ("row", "col")), strict=True
            )
            raise KelpieError(
                f"{result.attrs.get('run', 'The result')}: the dark run has no rate for "
                f"{first_few(sorted(set(pixels)))}. Mask the same pixels in both runs."
            )


def _derive(sums: xr.Dataset) -> xr.Dataset:
    # Variables have named dimensions too, and spare each step from comparing coordinates.
    r = SimpleNamespace(**{str(name): variable for name, variable in sums.variables.items()})
    seen = r.n_frames > 0
    counted = r.n_frames, r.hits_a, r.hits_b, r.both, r.excess.fillna(0)
    unhidden = unhide(*(each.values for each in (*counted, r.dark_a * r.shutter_s, r.dark_b * r.shutter_s)))
    *photons, gain = (xr.Variable("pair", each) for each in unhidden)
    per_count = (gain / (r.n_frames * r.shutter_s)).where(seen, 0)
    pair_rate = (per_count * r.excess).sum(skipna=False)
    # A pixel pair's counts in the window are its excess, and accidentals in proportion to `both`.
    in_window = r.excess.clip(min=0) + r.accidentals * r.both / r.both.sum().clip(min=1) + 1e-9 * seen
    variance = (per_count**2 * in_window).sum() / in_window.sum()
    variance = variance * (r.counts.clip(min=1) + r.accidentals_variance)
    live_s = r.n_frames.max() * r.shutter_s

    figures = {"pair_rate": pair_rate, "pair_rate_error": np.sqrt(variance)}
    for arm, mean in zip("ab", photons, strict=True):
        row, col, hits, dark_error = (
            getattr(r, name.format(arm)) for name in ("row_{}", "col_{}", "hits_{}", "dark_{}_error")
        )
        once = seen & ~pd.Index((SIDE * row + col).where(seen).values).duplicated()
        singles = (mean / r.shutter_s).where(once, 0).sum(skipna=False)
        own_variance = hits.clip(min=1) / (r.n_frames - hits) / r.n_frames / r.shutter_s**2
        singles_variance = (own_variance + dark_error**2).where(once, 0).sum(skipna=False)
        efficiency = pair_rate / singles.where(singles > 0)
        # Every pair is one of the singles too, so their noise partly cancels.
        spread = variance + efficiency**2 * singles_variance - 2 * efficiency * pair_rate / live_s
        figures |= {
            f"singles_{arm}": singles,
            f"singles_{arm}_error": np.sqrt(singles_variance),
            f"efficiency_{_OTHER_ARM[arm]}": efficiency,
            f"efficiency_{_OTHER_ARM[arm]}_error": np.sqrt(np.maximum(spread, live_s**-2)) / singles,
        }
    figures["car"], figures["car_error"] = car(
        r.counts, r.accidentals.where(r.accidentals > 0), r.accidentals_variance
    )
    figures |= {"window": r.window_sum / r.n_frames.max(), "shutter_periods": shutter_periods(sums)}
    return sums.assign(figures)


def _needs(run: Situation) -> str | None:
    return None if run.settings["shutter_s"] else _NO_SHUTTER


_BARS = {"pair_rate": ("pairs", ORANGE), "singles_b": ("singles B", SKY), "singles_a": ("singles A", BLUE)}


def _stated(result: xr.Dataset, name: str, scale: float = 1) -> str:
    return style.with_error(scale * number(result, name), scale * number(result, f"{name}_error"))


def dark_or_not(result: xr.Dataset) -> str:
    return "" if "dark_a_error" not in result.coords or result["dark_a_error"].any() else "no dark run"


def rates(ax: Axes, result: xr.Dataset) -> Caption:
    values, errors = ([number(result, name + suffix) for name in _BARS] for suffix in ("", "_error"))
    labels, colours = zip(*_BARS.values(), strict=True)
    bars = ax.barh(labels, np.nan_to_num(values), 0.6, xerr=np.nan_to_num(errors), color=colours, ecolor=GREY)
    texts = [_stated(result, name) if np.isfinite(number(result, name)) else "no peak" for name in _BARS]
    ax.bar_label(bars, texts, padding=4, fontsize="small")
    ax.margins(x=0.4)
    if not np.nansum(np.abs(values)):
        say(ax, "no hits")
    finish_chart(ax, "rate in the open shutter [1/s]", "")
    if np.isnan(number(result, "pair_rate")):
        return Caption("Pair source", "no significant peak")
    a, b = (_stated(result, f"efficiency_{arm}", 100) for arm in "ab")
    dark = f", {word}" if (word := dark_or_not(result)) else ""
    return Caption("Pair source", f"efficiency A {a} %, B {b} %{dark}\n{stated_car(result)}")


_SUMS = {
    "n_frames": Field("int64", PAIR, "frames observed"),
    "hits_a": COINCIDENCES.fields["hits_a"],
    "hits_b": COINCIDENCES.fields["hits_b"],
    "both": Field("int64", PAIR, "frames in which both pixels fired"),
    "excess": Field("float64", PAIR, "pairs recorded"),
    "counts": Field("float64", (), "differences in the coincidence window"),
    "accidentals": Field("float64", (), "accidentals in the coincidence window"),
    "accidentals_variance": Field("float64", (), "variance of the accidentals"),
    "window_sum": Field("float64", (), "width of the coincidence window, summed over the frames", "ps"),
}
_EFFICIENCY = "An arm's efficiency is the pair rate over the other arm's singles, less any dark counts given."

PAIR_STATISTICS = register(
    Kind(
        name="pair_statistics",
        rank=75,
        fields=with_error("singles_a", "rate of photons in A", "1/s")
        | with_error("singles_b", "rate of photons in B", "1/s")
        | with_error("pair_rate", "rate of pairs detected in both arms", "1/s")
        | with_error("efficiency_a", "efficiency of A, pairs over B's singles")
        | with_error("efficiency_b", "efficiency of B, pairs over A's singles")
        | CAR
        | {
            "window": Field("float64", (), "width of the coincidence window", "ps"),
            "shutter_periods": Field("float64", (), PERIODS),
        }
        | {name: replace(field, adds=True, optional=None) for name, field in _SUMS.items()}
        | {
            f"dark_{arm}{suffix}": coordinate(
                "float64", PAIR, f"{what}dark rate of pixel {arm.upper()}", "1/s"
            )
            for arm in "ab"
            for suffix, what in (("", ""), ("_error", "error of the "))
        }
        | PAIRS
        | CALIBRATION_USED
        | PROVENANCE,
        relations={"a pixel has at most one hit a frame": lambda r: (r.hits_a <= r.n_frames).all()},
        computation=Computation(
            follows="coincidences", make=_of_coincidences, derive=_derive, lazy=False, needs=_needs
        ),
        choice=Choice(
            suits=has_timestamps,
            by_default=lambda run: run.campaign and not _needs(run),
            takes={"dark": "dcr"},
        ),
        display=Display(
            views={"rates": View(rates, "Rates of the pair source")},
            title="Pair source",
            lighting="lit",
            headlines={
                "pair_rate": Headline(
                    "pair_rate",
                    "Pair rate",
                    scanned=True,
                    meaning="The pair rate is per second of open shutter, corrected for first-photon loss.",
                ),
                "efficiency_a": Headline(
                    "efficiency_a", "Efficiency A", True, True, _EFFICIENCY, dark_or_not
                ),
                "efficiency_b": Headline(
                    "efficiency_b", "Efficiency B", True, True, _EFFICIENCY, dark_or_not
                ),
            },
        ),
    )
)
