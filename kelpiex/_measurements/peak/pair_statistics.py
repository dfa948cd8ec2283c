"""The figures of a source of photon pairs: its rates, and the efficiency of each arm."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from kelpiex._camera.frame import SIDE
from kelpiex._camera.metadata import readout_share
from kelpiex._engine.finished import variables_of
from kelpiex._engine.frames import frames_of
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, Situation, View, has_timestamps
from kelpiex._engine.measurement import derived, require_needs
from kelpiex._engine.registry import register
from kelpiex._measurements.coincidences.coincidences import (
    COINCIDENCES,
    Pixels,
    coincidence_histogram,
    coincidences,
)
from kelpiex._measurements.coincidences.views import stated_car
from kelpiex._measurements.peak.corrections import Counted
from kelpiex._measurements.peak.fit_peak import (
    ASSUMED_DELAY,
    CAR,
    PERIODS,
    lines_of,
    shutter_periods,
    stated_delay_ps,
)
from kelpiex._measurements.peak.fitter import NOT_CORRECTED, Fitter, Found
from kelpiex._measurements.peak.histogram import PairSet, Timebase, usable_pairs
from kelpiex._measurements.rates.dcr import dark_rates
from kelpiex._physics.peak.accidentals import car
from kelpiex._physics.peak.first_photon import Unhidden, unhide
from kelpiex._schema.labelled import as_result, labelled
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import explained, faults_of, inheriting
from kelpiex._schema.shared import (
    CALIBRATION_USED,
    CHECKED,
    FILES,
    PAIR,
    PAIRS,
    PROVENANCE,
    SETTINGS,
    statistical_error_of,
    statistical_errors,
    uncorrected,
    with_error,
)
from kelpiex._schema.spec import Counting, Field, Migration
from kelpiex._style import style
from kelpiex._style.style import BLUE, GREY, ORANGE, SKY, Caption, finish_chart, number, say
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.limits import seconds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NO_SHUTTER = "shutter_s is unknown or 0, and a rate needs it. Give it to open_run (--shutter)."
_NO_DARK = (
    "Without a dark run, dark counts are among the singles, so each efficiency is only a lower bound. "
    "Pass dark= (options.pair_statistics.dark in a recipe)."
)
_UNPROVEN = (
    "The peak is so low that thermal bunching, or cross-talk between neighbouring pixels, could make it, so "
    "the pair rate is only an upper bound. Use less light, or groups that do not touch."
)
_NO_OVERLAP = (
    "The partners of the gated photons may lie outside the gate, so each efficiency is only a lower bound. "
    "Gate the lazy run, with its clock, widely enough for both arms. Without a peak, state delay_s."
)
# For A and for B: the share of its singles whose partner the gate would keep, and the error of that.
_Overlaps = Sequence[Sequence[float]]
_WHOLE: _Overlaps = ((1.0, 0.0), (1.0, 0.0))
_LEAST_OVERLAP = 0.02
_MOST_CROSSTALK = 3  # times the usual amount
_FORMAT_1_ERROR = 0.05  # the tails of a faint peak, and cross-talk within the groups
_RATES = ("pair_rate", "singles_a", "singles_b")
_ENDS = ("", "_error")
_FIGURES = ("pair_rate", "singles_a", "singles_b", "efficiency_a", "efficiency_b")
_OTHER_ARM = {"a": "b", "b": "a"}


def pair_statistics(
    ds: xr.Dataset,
    a: Pixels,
    b: Pixels,
    *,
    dark: xr.Dataset | None = None,
    calibration: xr.Dataset | None = None,
    window_s: float | None = None,
    delay_s: float | None = None,
) -> xr.Dataset:
    """Measure the rate of photon pairs, and the share of them that each arm detects.

    Rates are per second of open shutter. They are corrected for the photons that a pixel's first one hides,
    for neighbours' cross-talk, and for the pairs that a delay cuts off at the shutter's ends. After a gate,
    the rates are those in it, and the efficiencies allow for the partners that it cuts off.

    Args:
        ds: A run of a timestamp program, with a known shutter.
        a: The (row, col) of the pixels of arm A.
        b: Those of arm B.
        dark: A dark run or its `dcr`, to be taken off the singles. The efficiencies need it.
        calibration: A TDC calibration. Without one, each code is 74.9 ps.
        window_s: Pairs are counted within this of the peak's centre. By default it is the window of
            `fit_peak`.
        delay_s: Roughly how long after A's photon B's reaches the camera. It is needed from a clock
            period on. `assumed_delay` is the delay that was corrected for.

    Returns:
        A computed result with `singles_a`, `singles_b`, `pair_rate` (of pairs detected in both arms),
        `efficiency_a` (pairs over B's singles), `efficiency_b` and `car`, each with its `_error`. `car`
        is the excess over the accidentals, which a shutter of `shutter_periods` clock periods multiplies
        by that number. Without a peak the pair rate is near zero. Without `dark` the efficiencies
        are NaN, and `efficiency_a_lower` and `efficiency_b_lower` bound them. `nan_reason` gives the
        cause of each NaN.

    Examples:
        >>> a, b = [(8, 8)], [(20, 20)]
        >>> pairs = {"pairs_per_frame": 1, "efficiency": 0.5, "spot_a": a, "spot_b": b}
        >>> _ = kx.simulate("source", n_files=1, nframes=4000, tail=False, **pairs)
        >>> _ = kx.simulate("no_source", n_files=1, nframes=4000, tail=False)
        >>> source = kx.pair_statistics(kx.open_run("source"), a, b, dark=kx.open_run("no_source"))
        >>> print(f"{source.efficiency_a:.1f} +- {source.efficiency_a_error:.2f}")
        0.5 +- 0.02
    """
    frames = frames_of(ds)
    frames.require_timestamps("a pair rate")
    require_needs(PAIR_STATISTICS, frames, ())
    _window_ps(window_s)
    stated_delay_ps(delay_s, frames.settings["shutter_s"])
    histogram = coincidences(ds, a, b, calibration=calibration)
    return _of_coincidences(histogram, dark=dark, window_s=window_s, delay_s=delay_s)


def _window_ps(window_s: float | None) -> float | None:
    return None if window_s is None else seconds("window_s", window_s, 0, 1e-3) * 1e12


def _of_coincidences(
    histogram: xr.Dataset,
    *,
    dark: xr.Dataset | None = None,
    window_s: float | None = None,
    delay_s: float | None = None,
) -> xr.Dataset:
    if dark is not None:
        dark = dark_rates(dark, as_result(histogram, "coincidences"))
    result = coincidence_histogram(histogram)
    record, faulty = Provenance.of(result).using(dark=dark), bool(faults_of(result, dark))
    usable = result.n_frames.values[0] > 0 if faulty else usable_pairs(result, "measured")
    if not usable.any():
        raise KelpieError(
            f"{record.name}: every pair holds a masked or uncalibrated pixel. Name other pixels."
        )
    if not usable.all():
        record = record.noting(
            f"{(~usable).sum()} of {len(usable)} pairs hold a masked or dead pixel, and are left out."
        )
    pairs = PairSet.of(result, np.flatnonzero(usable), Timebase.of(result))
    if not faulty and (sum(pairs.hits) - pairs.both >= pairs.n_frames).any():
        raise KelpieError(
            f"{record.name}: some pixel pairs fire in every frame, so their rates are unknown. "
            "Use less light or a shorter shutter, or mask hot pixels."
        )
    fitter = Fitter(
        window_ps=_window_ps(window_s), delay_ps=stated_delay_ps(delay_s, float(result.shutter_s))
    )
    found = Found() if faulty else fitter.describe_once(pairs, histogram)
    sums = _sums(pairs, found, _dark_counts(pairs, None if faulty else dark), has_dark=dark is not None)
    if record.gates:
        sums |= _overlap_sums(found, sums, is_placed=found.values.get("peak_found") or delay_s is not None)
    for name, values in sums.items():
        if np.ndim(values):
            sums[name] = np.zeros(len(usable), values.dtype)
            sums[name][usable] = values
    with np.errstate(divide="ignore", invalid="ignore"):
        values = derived(
            PAIR_STATISTICS, sums | variables_of(result, PAIRS, CALIBRATION_USED, SETTINGS)
        ).values
    record = record.noting(*(f"{text}." for text in found.methods), kind="method")
    reasons = [reason for reason in found.reasons if reason[0] in ("window", "light", NOT_CORRECTED[0])]
    lines = [*filter(None, values["nan_reason"].values if "nan_reason" in values else ()), *lines_of(reasons)]
    values = values | variables_of(result, FILES, CHECKED) | {"nan_reason": "\n".join(lines)}
    return inheriting(labelled(PAIR_STATISTICS, values, record.attrs(result.attrs)), result, dark=dark)


def _sums(pairs: PairSet, found: Found, dark: dict[str, Any], *, has_dark: bool) -> dict[str, Any]:
    """What adds up over runs."""
    n_frames, n_most = pairs.n_frames, int(pairs.n_frames.max())
    sums = {name: np.full(len(n_frames), np.nan) if field.dims else np.nan for name, field in _SUMS.items()}
    sums |= dark | {
        "n_frames": n_frames,
        "hits_a": pairs.hits[0],
        "hits_b": pairs.hits[1],
        "both": pairs.both,
    }
    sums |= {"frames_without_dark": n_most * (not has_dark), "frames_unproven": 0}
    sums["delay_sum"] = found.values.get("assumed_delay", np.nan) * n_most
    in_a_frame = [dark[f"dark_counts_{arm}"] / n_frames for arm in "ab"]
    counted = found.counted or Counted.nothing(pairs)
    *photons, gain = counted.unhidden(*in_a_frame)
    sums |= {f"photons_{arm}": n_frames * each for arm, each in zip("ab", photons, strict=True)}
    if not found.counted:
        return sums
    count, n_pairs = counted.count, counted.recorded[0]
    unknown = min(counted.unmeasured_crosstalk, max(n_pairs, 0))
    only_crosstalk = (
        found.values.get("peak_found") and n_pairs < _MOST_CROSSTALK * counted.unmeasured_crosstalk
    )
    relative = counted.gain_error(flicker_hides_dark=found.values["light"] == "flickering" and not has_dark)
    return sums | {
        "excess": counted.excess,
        "crosstalk": counted.crosstalk,
        "crosstalk_variance": counted.crosstalk_error**2 + unknown**2,
        "gain_sum": gain * n_frames,
        "gain_error_sum": relative * n_most,
        "counts": count.on,
        "accidentals": count.accidentals,
        "accidentals_variance": count.variance,
        "window_sum": count.window.sum() * pairs.axis.bin_ps * n_most,
        "frames_unproven": n_most * bool(only_crosstalk or found.values["light"] == "bunched"),
    }


def _overlap_sums(found: Found, sums: dict[str, Any], *, is_placed: bool) -> dict[str, Any]:
    """Those of a gated run. `is_placed` says whether the delay is known."""
    shares, n_most = np.full((2, 2), np.nan), int(sums["n_frames"].max())
    if is_placed and found.counted and found.counted.gated:
        shares = found.counted.gated.overlap([sums[f"dark_counts_{arm}"] / sums["n_frames"] for arm in "ab"])
    names = (f"overlap_{arm}{end}_sum" for arm, end in product("ab", _ENDS))
    return {"gated_frames": n_most} | dict(zip(names, n_most * shares.ravel(), strict=True))


def _dark_counts(pairs: PairSet, dark: xr.Dataset | None) -> dict[str, Any]:
    """Those that each pair's pixels have in its frames, with their errors."""
    if dark is None:
        return {f"dark_counts_{arm}{end}": np.zeros(len(pairs.pairs)) for arm in "ab" for end in _ENDS}
    sensor = dark[["dcr", "dcr_error"]].reset_coords(drop=True)
    sensor = sensor.reindex(row=np.arange(SIDE), col=np.arange(SIDE)).transpose("row", "col")
    counts: dict[str, Any] = {}
    live_s = pairs.n_frames * float(pairs.result.shutter_s)
    for arm in "ab":
        at = np.array([pairs.along_pairs(f"{axis}_{arm}") for axis in ("row", "col")])
        counts |= {f"dark_counts_{arm}{end}": sensor["dcr" + end].values[*at] * live_s for end in _ENDS}
        if (lacking := ~np.isfinite(counts[f"dark_counts_{arm}"])).any():
            pixels = sorted(set(map(tuple, at.T[lacking].tolist())))
            raise KelpieError(
                f"{Provenance.of(pairs.result).name}: the dark run has no rate for "
                f"{first_few(pixels)}. Mask the same pixels in both runs."
            )
    return counts


def _derive(sums: xr.Dataset) -> xr.Dataset:
    # Plain arrays along the pairs spare each step from comparing coordinates.
    r = SimpleNamespace(**{str(name): variable.values for name, variable in sums.variables.items()})
    overlaps = _overlaps(r)
    photons = r.photons_a, r.photons_b
    figures = _figures(
        r, r.excess - r.crosstalk, r.gain_sum / r.n_frames, *photons, overlaps=overlaps or _WHOLE
    )
    bare = _first_photon_only(r)
    plain = SimpleNamespace(**vars(r) | {"crosstalk_variance": 0.0, "gain_error_sum": 0.0})
    of_format_1 = _figures(
        plain, r.excess, bare.gain, bare.photons_a * r.n_frames, bare.photons_b * r.n_frames
    )
    figures |= {new: of_format_1[old] for old, new in uncorrected(*_FIGURES).items()}

    talk, chance = r.crosstalk.sum(), np.where(r.accidentals > 0, r.accidentals, np.nan)
    of_talk = max(talk + r.crosstalk_variance, 0) * (chance / np.maximum(r.counts - talk, 1)) ** 2
    figures["car"], figures["car_error"] = car(r.counts - talk, chance, r.accidentals_variance + of_talk)
    figures |= {"window": r.window_sum / r.n_frames.max(), "shutter_periods": shutter_periods(sums)}
    if "delay_sum" in sums:
        figures["assumed_delay"] = r.delay_sum / r.n_frames.max()
    for arm, end in product("ab", _ENDS):
        rate = getattr(r, f"dark_counts_{arm}{end}") / (np.maximum(r.n_frames, 1) * r.shutter_s)
        figures[f"dark_{arm}{end}"] = ("pair", rate)

    reasons = {}
    figures |= dict.fromkeys(("pair_rate_upper", "efficiency_a_lower", "efficiency_b_lower"), np.nan)
    efficiencies = [f"efficiency_{arm}{end}" for arm, end in product("ab", _ENDS)]
    if np.isnan(figures["pair_rate"]):
        reasons["count"] = "The pairs could not be counted."
    elif r.frames_unproven:
        figures["pair_rate_upper"], reasons["peak"] = figures["pair_rate"], _UNPROVEN
        figures |= dict.fromkeys(["pair_rate", "pair_rate_error", *efficiencies], np.nan)
    elif r.frames_without_dark or not overlaps:
        for name in ("efficiency_a", "efficiency_b"):
            # Without a peak in the gate, the ratio may be one of noise to noise.
            beyond_noise = np.fmax(figures[name] - 2 * figures[f"{name}_error"], 0)
            figures[f"{name}_lower"] = figures[name] if overlaps else beyond_noise
        figures |= dict.fromkeys(efficiencies, np.nan)
        reasons |= ({"dark": _NO_DARK} if r.frames_without_dark else {}) | (
            {} if overlaps else {"gate": _NO_OVERLAP}
        )
    elif min(figures["singles_a"], figures["singles_b"]) <= 0:
        reasons["singles"] = "An arm has no more hits than in the dark, so the other has no efficiency."
    if r.accidentals <= 0:
        reasons["car"] = "No accidentals were seen, so there is no ratio to them. Take more frames."
    # The readout may be live. That moves the rates of all runs alike, and no efficiency.
    readout = readout_share(float(r.shutter_s), float(r.frame_period_s))
    for name in _RATES:
        figures[statistical_error_of(name)] = noise = figures[f"{name}_error"]
        figures[f"{name}_error"] = np.hypot(noise, readout * figures[name])
    result = sums.assign(figures)
    for topic, sentence in reasons.items():
        result = explained(result, topic, sentence)
    return result


def _overlaps(r: SimpleNamespace) -> _Overlaps | None:
    """None where a gate leaves them unknown, or leaves nothing."""
    if not hasattr(r, "gated_frames"):
        return _WHOLE
    found = [[getattr(r, f"overlap_{arm}{end}_sum") / r.gated_frames for end in _ENDS] for arm in "ab"]
    return found if all(share > max(2 * error, _LEAST_OVERLAP) for share, error in found) else None


def _counting(r: xr.Dataset) -> Counting:
    variance = r.accidentals_variance + r.crosstalk_variance
    noise = r.get("pair_rate_statistical_error", r.pair_rate_error)
    step = noise / np.sqrt(r.counts.clip(min=1) + variance)
    return Counting(step, (r.accidentals + r.crosstalk.sum("pair")).clip(min=0), variance.clip(min=0))


def _first_photon_only(r: SimpleNamespace) -> Unhidden:
    dark = (each / np.maximum(r.n_frames, 1) for each in (r.dark_counts_a, r.dark_counts_b))
    return unhide(r.n_frames, r.hits_a, r.hits_b, r.both, np.nan_to_num(r.excess), *dark)


def _unseen_share(r: SimpleNamespace, *photons: Any) -> float:
    """The pairs of pixels that pooled runs never observed together, over the others, going by the singles."""
    seen = r.n_frames > 0
    if seen.all():
        return 0.0
    weight = np.ones(len(seen))
    for pixel, counted in zip((SIDE * r.row_a + r.col_a, SIDE * r.row_b + r.col_b), photons, strict=True):
        singles = np.bincount(pixel, np.where(seen, counted, 0)) / np.bincount(pixel, r.n_frames).clip(1)
        weight *= singles[pixel].clip(0)
    return float(weight[~seen].sum() / weight[seen].sum()) if weight[seen].sum() > 0 else 0.0


def _figures(
    r: SimpleNamespace, pairs: Any, gain: Any, *photons: Any, overlaps: _Overlaps = _WHOLE
) -> dict[str, Any]:
    """The rates and efficiencies, from each pixel pair's recorded pairs, gain and photons."""
    seen, live_s = r.n_frames > 0, r.n_frames * r.shutter_s
    per_count = np.where(seen, gain / live_s, 0)
    pair_rate = per_count @ pairs
    # A pixel pair's counts in the window are its excess, and accidentals in proportion to `both`.
    in_window = r.excess.clip(0) + r.accidentals * r.both / max(r.both.sum(), 1) + 1e-9 * seen
    variance = per_count**2 @ in_window / in_window.sum()
    variance *= np.maximum(r.counts, 1) + r.accidentals_variance + r.crosstalk_variance
    variance += (pair_rate * r.gain_error_sum / r.n_frames.max()) ** 2
    unseen = _unseen_share(r, *photons)
    pair_rate, variance = pair_rate * (1 + unseen), variance * (1 + unseen) ** 2 + (pair_rate * unseen) ** 2

    figures = {"pair_rate": pair_rate, "pair_rate_error": np.sqrt(variance)}
    for arm, counted, (overlap, overlap_error) in zip("ab", photons, overlaps, strict=True):
        row, col, hits, dark_error = (
            getattr(r, name.format(arm)) for name in ("row_{}", "col_{}", "hits_{}", "dark_counts_{}_error")
        )
        # Each pixel once, from the pair that has the most frames of it.
        order = np.argsort(-r.n_frames, kind="stable")[: seen.sum()]
        once = order[np.unique((SIDE * row + col)[order], return_index=True)[1]]
        singles = (counted / live_s)[once].sum()
        own_variance = hits.clip(1) * r.n_frames / (r.n_frames - hits)
        singles_variance = ((own_variance + dark_error**2) / live_s**2)[once].sum()
        efficiency = pair_rate / (overlap * singles) if singles > 0 else np.nan
        # Every pair is one of the singles too, so their noise partly cancels.
        spread = (
            variance + efficiency**2 * overlap * singles_variance - 2 * efficiency * pair_rate / live_s.max()
        )
        spread = np.maximum(spread, live_s.max() ** -2) + (pair_rate * overlap_error / overlap) ** 2
        figures |= {
            f"singles_{arm}": singles,
            f"singles_{arm}_error": np.sqrt(singles_variance),
            f"efficiency_{_OTHER_ARM[arm]}": efficiency,
            f"efficiency_{_OTHER_ARM[arm]}_error": np.sqrt(spread) / (overlap * singles),
        }
    return figures


def _from_format_1(old: xr.Dataset) -> xr.Dataset:
    """Its sums allow only the first-photon correction, so the error covers the others."""
    n_frames, record = old.n_frames.values, Provenance.of(old)
    sums: dict[str, Any] = {name: each.values for name, each in variables_of(old, _SUMS).items()}
    for arm, end in product("ab", _ENDS):
        sums[f"dark_counts_{arm}{end}"] = old[f"dark_{arm}{end}"].values * n_frames * float(old.shutter_s)
    with np.errstate(divide="ignore", invalid="ignore"):
        *photons, gain = (
            np.nan_to_num(each) * n_frames for each in _first_photon_only(SimpleNamespace(**sums))
        )
        lost = np.nan if record.gates else 1
        sums |= {
            "photons_a": lost * photons[0],
            "photons_b": lost * photons[1],
            "gain_sum": lost * gain,
            "gain_error_sum": _FORMAT_1_ERROR * n_frames.max(),
            "crosstalk": np.zeros(len(n_frames)),
            "crosstalk_variance": 0.0,
            "frames_without_dark": n_frames.max() * (not old.dark_a_error.any()),
            "frames_unproven": n_frames.max() * ("no proof of pairs" in str(record.notes)),
        }
        values = derived(PAIR_STATISTICS, sums | variables_of(old, PAIRS, SETTINGS)).values
    note = "Format 1 holds no measure of cross-talk or of a faint peak's tails, so the errors include 5 %."
    return xr.Dataset(values, attrs=record.noting(note, kind="method").attrs(old.attrs))


def _needs(run: Situation) -> str | None:
    return None if run.settings["shutter_s"] else _NO_SHUTTER


_BARS = {"pair_rate": ("pairs", ORANGE), "singles_b": ("singles B", SKY), "singles_a": ("singles A", BLUE)}


def _stated(result: xr.Dataset, name: str, scale: float = 1) -> str:
    return style.with_error(scale * number(result, name), scale * number(result, f"{name}_error"))


def _without_dark(result: xr.Dataset) -> str:
    return "no dark run" if number(result, "frames_without_dark") > 0 else ""


def _efficiency(result: xr.Dataset, arm: str) -> str:
    lower = 100 * number(result, f"efficiency_{arm}_lower")
    return f"at least {lower:.3g}" if np.isfinite(lower) else _stated(result, f"efficiency_{arm}", 100)


def rates(ax: Axes, result: xr.Dataset) -> Caption:
    values, errors = ([number(result, name + suffix) for name in _BARS] for suffix in ("", "_error"))
    labels, colours = zip(*_BARS.values(), strict=True)
    bars = ax.barh(labels, np.nan_to_num(values), 0.6, xerr=errors, color=colours, ecolor=GREY)
    texts = [_stated(result, name) if np.isfinite(number(result, name)) else "unknown" for name in _BARS]
    ax.bar_label(bars, texts, padding=4, fontsize="small")
    bars.datavalues = values  # a bar needs a length for its label, but the report must not give that as 0
    ax.margins(x=0.4)
    if not np.nansum(np.abs(values)):
        say(ax, "no hits")
    finish_chart(ax, "rate in the open shutter [1/s]", "")
    if np.isnan(number(result, "pair_rate")):
        return Caption("Pair source", "the pairs could not be counted")
    a, b = (_efficiency(result, arm) for arm in "ab")
    dark = f", {word}" if (word := _without_dark(result)) else ""
    return Caption("Pair source", f"efficiency A {a} %, B {b} %{dark}\n{stated_car(result)}")


_SUMS = {
    "n_frames": Field("int64", PAIR, "frames observed"),
    "hits_a": COINCIDENCES.fields["hits_a"],
    "hits_b": COINCIDENCES.fields["hits_b"],
    "both": Field("int64", PAIR, "frames in which both pixels fired"),
    "excess": Field("float64", PAIR, "excess in the coincidence window"),
    "crosstalk": Field("float64", PAIR, "cross-talk between the groups in that excess"),
    "crosstalk_variance": Field("float64", (), "variance of that cross-talk"),
    "gain_sum": Field("float64", PAIR, "pairs that arrived for each one recorded, summed over the frames"),
    "gain_error_sum": Field("float64", (), "its relative error, summed over the frames"),
    "frames_without_dark": Field("int64", (), "frames for which no dark run was given"),
    "frames_unproven": Field("int64", (), "frames whose peak may be bunching or cross-talk"),
    "counts": Field("float64", (), "differences in the coincidence window"),
    "accidentals": Field("float64", (), "accidentals in the coincidence window"),
    "accidentals_variance": Field("float64", (), "variance of the accidentals"),
    "window_sum": Field("float64", (), "width of the coincidence window, summed over the frames", "ps"),
}
for _arm in "ab":
    _pixel = f"pixel {_arm.upper()}"
    _SUMS[f"photons_{_arm}"] = Field(
        "float64", PAIR, f"hits of {_pixel}, corrected and less any dark counts given"
    )
    _SUMS[f"dark_counts_{_arm}"] = Field("float64", PAIR, f"dark counts expected of {_pixel}")
    _SUMS[f"dark_counts_{_arm}_error"] = Field("float64", PAIR, f"error of the dark counts of {_pixel}")
_GATE_SUMS = {"gated_frames": Field("int64", (), "frames that were gated", optional="gate", adds=True)} | {
    f"overlap_{arm}{end}_sum": Field(
        "float64",
        (),
        f"{what}share of {arm.upper()}'s singles whose partner lies in the gate, summed over the frames",
        optional="gate",
        adds=True,
    )
    for arm in "ab"
    for end, what in zip(_ENDS, ("", "error of the "), strict=True)
}
_LABELS = {
    "singles_a": ("rate of detections in A, less any dark rate given", "1/s"),
    "singles_b": ("rate of detections in B, less any dark rate given", "1/s"),
    "pair_rate": ("rate of pairs detected in both arms", "1/s"),
    "efficiency_a": ("efficiency of A, pairs over B's singles", None),
    "efficiency_b": ("efficiency of B, pairs over A's singles", None),
}
_FIELDS: dict[str, Field] = {}
for _name, (_label, _units) in _LABELS.items():
    _FIELDS |= with_error(_name, _label, _units)
    _FIELDS |= with_error(f"{_name}_uncorrected", f"{_label}, with only the first-photon correction", _units)
_FIELDS["pair_rate"] = replace(_FIELDS["pair_rate"], counting=_counting)
_EFFICIENCY = "An arm's efficiency is the pair rate over the other arm's singles, less their dark counts."

PAIR_STATISTICS = register(
    Kind(
        name="pair_statistics",
        rank=75,
        fields=_FIELDS
        | statistical_errors(_FIELDS, *_RATES)
        | CAR
        | {
            "pair_rate_upper": Field("float64", (), "upper bound on the rate of pairs", "1/s"),
            "efficiency_a_lower": Field("float64", (), "lower bound on the efficiency of A"),
            "efficiency_b_lower": Field("float64", (), "lower bound on the efficiency of B"),
            "window": Field("float64", (), "width of the coincidence window", "ps"),
            "shutter_periods": Field("float64", (), PERIODS),
            "assumed_delay": ASSUMED_DELAY,
            "delay_sum": replace(ASSUMED_DELAY, long_name="that delay, summed over the frames", adds=True),
        }
        | _GATE_SUMS
        | {name: replace(field, adds=True, optional=None) for name, field in _SUMS.items()}
        | {
            f"dark_{arm}{suffix}": Field("float64", PAIR, f"{what}dark rate of pixel {arm.upper()}", "1/s")
            for arm in "ab"
            for suffix, what in (("", ""), ("_error", "error of the "))
        }
        | PAIRS
        | CALIBRATION_USED
        | PROVENANCE,
        relations={"a pixel has at most one hit a frame": lambda r: (r.hits_a <= r.n_frames).all()},
        migration=Migration(renamed=uncorrected(*_FIGURES), derive=_from_format_1),
        computation=Computation(
            version=3, follows="coincidences", make=_of_coincidences, derive=_derive, lazy=False, needs=_needs
        ),
        choice=Choice(
            suits=has_timestamps,
            by_default=lambda run: run.campaign and not _needs(run),
            recipe_keys={"delay_s": "delay"},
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
                    "efficiency_a", "Efficiency A", True, True, _EFFICIENCY, _without_dark
                ),
                "efficiency_b": Headline(
                    "efficiency_b", "Efficiency B", True, True, _EFFICIENCY, _without_dark
                ),
            },
        ),
    )
)
