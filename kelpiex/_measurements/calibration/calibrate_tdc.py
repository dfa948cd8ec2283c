"""The time of each TDC code, from a code density measurement."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, NOMINAL_CODE_PS, SIDE, TAPS
from kelpiex._dataset.dataset import run_in
from kelpiex._engine.analyse import analyse
from kelpiex._engine.finished import variables_of
from kelpiex._measurements.calibration.tdc_tables import as_calibration, require_order, tap_model, true_rms
from kelpiex._physics.timing import code_density
from kelpiex._physics.timing.clock import (
    LONGEST_PERIOD_S,
    TOLERANCE,
    code_span_s,
    require_codes_fit_clock,
)
from kelpiex._physics.timing.code_density import Density, whole_laps
from kelpiex._physics.timing.pile_up import Exposure
from kelpiex._physics.timing.pulses import stuck_pixels
from kelpiex._physics.timing.tdc import GROUP, LAP_RMS, centres, running_sum
from kelpiex._schema.labelled import as_result
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import faults_of
from kelpiex._schema.shared import FILES, MODELS, SETTINGS
from kelpiex._util.errors import KelpieError, first_few, warn
from kelpiex._util.limits import seconds

MIN_PIXEL_HITS = 100
SHORTEST_PERIOD_S = 5e-9  # eight laps
_DIMS = ("row", "col", "code")
_OUTSIDE_SHARE = 0.002
_TRIMMED_SHARE = 0.01
_USUAL_LAP = 0.03
_LAP_BIAS = 2e-4  # two estimates of a real sensor's mean lap, 599.22 and 599.35 ps, differ by this much


def calibrate_tdc(
    data: xr.Dataset, *, clock_period_s: float | None = None, model: str = "taps", order: str | None = None
) -> xr.Dataset:
    """Measure the time of each TDC code from hits that are spread evenly over the clock period.

    The tap model takes the taps' widths from the laps that end at least 12 codes before the edge of a
    pixel's histogram. A pixel with few hits leans on the sensor's mean taps.

    Where the shutter is known, pile-up and the step from a shutter of no whole number of periods are
    corrected first. Flatness is then measured by the largest error that the histogram would give the dense
    model. If all pixels together depart by over 0.1 % of the period and 60 ps, `"dense"` is refused and
    `"taps"` corrects it. Over 0.5 % and 100 ps, both are refused. A pixel is `dead` if it departs by over 1
    % and 500 ps, has under 100 hits or a stuck TDC, or is cut before its edge.

    The period must lie between 5 ns and 612 ns, where the counter wraps. The codes must fill it to within
    10 %, and the shutter must be at least as long.

    Args:
        data: A run of a timestamp program under dim, uncorrelated light; or a Dataset with
            `code_counts` (row, col, code), such as a result of `code_histogram`.
        clock_period_s: The reference clock's period. By default, that of `data`.
        model: `"taps"` measures the 8 widths of each pixel's ring, and fits any clock. `"dense"`
            measures every code by itself, needs far more hits, and fits this clock only.
        order: The order of the codes in time: `"reference"`, or `"linear"`, which reverses each
            group of four. By default it is the one that the data favours, and else `"reference"`.

    Returns:
        A computed calibration with `code_time` (row, col, code) in ps, its largest error
        `code_time_error`, `dnl` and `inl` without counting noise, `hits`, `dead`, the `order` that
        was used, and `favoured_order`: `"reference"`, `"linear"` or `"undecided"`. The tap model
        adds `tap_width` and `lap`. `mean_code_width`, `lap_spread` and `rms_dnl` sum up the
        sensor. Dead pixels have NaN times, and the notes say why.

    Raises:
        KelpieError: The clock is unknown or the codes contradict it, the histogram is not flat
            even without pile-up and the shutter's step, or no pixel can be calibrated.

    Examples:
        >>> _ = kx.simulate("lamp", n_files=1, nframes=2000, tail=False, light=0.2, clock_period_s=20e-9)
        >>> calibration = kx.calibrate_tdc(kx.open_run("lamp"), clock_period_s=20e-9)
        >>> round(float(calibration.lap.mean()), -1)
        600.0
    """
    if model not in MODELS:
        raise KelpieError(f"model is {model!r}. Use 'taps' or 'dense'.")
    if order is not None:
        require_order(order)
    if clock_period_s is not None:
        clock_period_s = seconds("clock_period_s", clock_period_s, SHORTEST_PERIOD_S, LONGEST_PERIOD_S)
    histogram = _histogram_of(data, clock_period_s)
    measured = _Measured.of(histogram, clock_period_s)
    period_ps, hits = measured.period_s * 1e12, measured.counts.sum(axis=1)
    record = Provenance.of(histogram)
    exposure = Exposure(
        measured.shutter_s if measured.shutter_s > 0 else None,
        measured.period_s,
        time_reversed=bool(histogram.get("time_reversed", False)),
    )

    # A pixel without hits divides by zero, and is dead anyway.
    with np.errstate(divide="ignore", invalid="ignore"):
        flat = code_density.flattened(measured.counts, hits + measured.outside, measured.n_frames, exposure)
        counts, density = flat.counts, Density(whole_laps(flat.counts))
        alive, notes, scale_error = _judge(measured, density, model)
        favoured = density.favoured_order(alive, counts.shape[1] - 1)
        chosen = order or ("linear" if favoured == "linear" else "reference")
        keep = np.where(alive, 1, np.nan)[:, None]
        shape = (histogram.sizes["row"], histogram.sizes["col"], -1)
        if model == "taps":
            lap_ps = period_ps / density.laps_in_period
            taps, _ = code_density.without_noise(keep * TAPS * density.tap_shares, density.safe_hits)
            widths = lap_ps[:, None] / TAPS * np.roll(taps, 1, axis=1)
            values = tap_model(widths.reshape(shape), counts.shape[1], chosen)
            noise_ps = lap_ps * np.hypot(density.laps_in_period_error, 0.5 / np.sqrt(hits))
        else:
            times = keep * period_ps * centres(counts, chosen) / counts.sum(axis=1, keepdims=True)
            values = {"code_time": times.reshape(shape), "model": model}
            noise_ps = period_ps / 2 / np.sqrt(hits)
        codes, level = np.arange(counts.shape[1]), density.safe_hits / (TAPS * density.n_laps)
        safe = (codes > 0) & (codes <= TAPS * density.n_laps[:, None]) & alive[:, None]
        dnl = np.where(safe, counts / level[:, None] - 1, np.nan)
        bare = {"dnl_uncorrected": dnl, "inl_uncorrected": running_sum(np.nan_to_num(dnl), chosen) + 0 * dnl}
        each_pixel = bare | code_density.nonlinearity(dnl, level, chosen)
        error_ps = np.hypot(np.hypot(noise_ps, flat.error_ps), scale_error * period_ps)
        each_pixel |= {"hits": hits, "code_time_error": keep[:, 0] * error_ps}
        values |= {name: each.reshape(*shape[:2], *each.shape[1:]) for name, each in each_pixel.items()}
        values |= _summary(density, each_pixel, alive, period_ps, scale_error)

    if flat.is_notable:
        record = record.noting("Pile-up and any step from the shutter are corrected.", kind="method")
    if flat.against_direction:
        notes.append(
            f"{measured.name}: the code histogram slopes as if time ran the other way than is stated. "
            f"Open runs with time_reversed={not exposure.time_reversed} (--time-reversed)."
        )
        warn(notes[-1])
    if (typical_ps := np.median(noise_ps[alive])) > NOMINAL_CODE_PS:
        notes.append(
            f"With {np.median(hits[alive]):,.0f} hits in the median pixel, its times are uncertain by up to "
            f"{typical_ps:,.0f} ps. Take more frames."
        )
    if histogram["code"].values[0] == 0 and (histogram.code_counts[..., 0] > 0).any():
        notes.append("The entries at code 0 are left out, since a hit has a code above 0.")
    if favoured not in (chosen, "undecided"):
        notes.append(
            f"The codes are taken in {order} order, but the histogram's edge favours {favoured} order."
        )
    elif favoured == "undecided" and order is None:
        notes.append("The histogram's edge does not tell the order of the codes, so the reference is taken.")
    values |= {"favoured_order": favoured, "order": chosen}
    values |= {dim: histogram[dim].values for dim in _DIMS[:2]}
    if histogram.attrs.get("analysis") == "code_histogram":
        values |= variables_of(histogram, SETTINGS, FILES)
    attrs = {key: text for key, text in histogram.attrs.items() if isinstance(text, str)}
    if clock_period_s:
        attrs["clock_period_s_source"] = "argument"
    return as_calibration(values | {"clock_period_s": measured.period_s}, record.noting(*notes).attrs(attrs))


def _summary(
    density: Density, each_pixel: dict[str, Any], alive: Any, period_ps: float, scale_error: float
) -> dict[str, float]:
    """The figures for a data sheet, over the pixels that are not dead and without their counting noise."""
    laps = density.laps_in_period[alive]
    code_ps, noise = period_ps / TAPS / laps, (density.laps_in_period_error[alive] / laps) ** 2
    # `dnl` is drawn towards its mean, and its error is the part of the spread that this takes away.
    dnl_square = np.nanmean(each_pixel["dnl"][alive] ** 2) + np.mean(each_pixel["dnl_error"][alive] ** 2)
    width_error = code_ps.mean() * math.hypot(math.sqrt(noise.sum()) / len(laps), scale_error, _LAP_BIAS)
    return (
        {"mean_code_width": code_ps.mean(), "mean_code_width_error": width_error}
        | true_rms("lap_spread", np.var(code_ps / code_ps.mean()) - noise.mean(), noise)
        | true_rms("rms_dnl", dnl_square, (TAPS - 1) / density.safe_hits[alive], TAPS - 1)
    )


def checked_codes(run: xr.Dataset) -> xr.Dataset:
    """The run's code histogram, with the verdict of the run's quality checks."""
    codes = analyse(run, ["code_histogram", "quality"]).compute().children["code_histogram"]
    return as_result(codes, "code_histogram")


def _histogram_of(data: Any, clock_period_s: float | None) -> xr.Dataset:
    if (run := run_in(data)) is not None:
        # The clock sets the length of the code axis. Mixed clocks stay, to be refused.
        restate = clock_period_s and len(np.unique(run.get("clock_period_s", 0))) == 1
        data = checked_codes(run.assign_coords(clock_period_s=clock_period_s) if restate else run)
    if isinstance(data, xr.DataTree) or (isinstance(data, xr.Dataset) and "analysis" in data.attrs):
        node = data.compute().children.get("code_histogram", data) if isinstance(data, xr.DataTree) else data
        data = as_result(node, "code_histogram")
    if isinstance(data, xr.DataArray) and "code" in data.dims:
        data = data.to_dataset(name="code_counts")
    if not isinstance(data, xr.Dataset) or "code_counts" not in data:
        raise KelpieError(
            "calibrate_tdc needs a run of timestamps, or a Dataset with code_counts (row, col, code)."
        )
    name = data.attrs.get("run", "The Dataset")
    if set(data.code_counts.dims) != set(_DIMS):
        raise KelpieError(
            f"{name}: code_counts has dims {data.code_counts.dims}. It needs {_DIMS}; select with slices."
        )
    if not all(data.sizes[dim] and np.isin(data[dim].values, np.arange(SIDE)).all() for dim in _DIMS[:2]):
        raise KelpieError(
            f"{name}: row and col must lie from 0 to {SIDE - 1}. Calibrate each SPAD by itself."
        )
    codes = data["code"].values
    if (
        not 2 * TAPS < len(codes) <= MAX_CODE + 2 * TAPS
        or codes[0] not in (0, 1)
        or (np.diff(codes) != 1).any()
    ):
        raise KelpieError(
            f"{name}: the code axis is cut, binned or too long. Pass every code from 0 past the edge."
        )
    data = data.transpose(*_DIMS, ...).compute()
    # Stuck TDCs and the clock are judged below, pixel by pixel.
    if faults := [line for line in faults_of(data) if line.startswith(("readout", "program"))]:
        raise KelpieError(f"{name} gives no calibration. {faults[0].partition(': ')[2]}")
    return data


@dataclass(frozen=True)
class _Measured:
    """Pixels are flat; what is not known is NaN."""

    name: str
    pixels: list[tuple[int, int]]
    counts: NDArray[np.int64]  # (pixel, code from 0)
    outside: NDArray[np.float64]
    n_frames: NDArray[np.float64]
    period_s: float
    shutter_s: float

    @classmethod
    def of(cls, histogram: xr.Dataset, clock_period_s: float | None) -> "_Measured":
        name = histogram.attrs.get("run", "The Dataset")
        values = histogram.code_counts.fillna(0).values.reshape(-1, histogram.sizes["code"])
        if (
            values.dtype.kind not in "iuf"
            or not (np.isfinite(values) & (values >= 0) & (values % 1 == 0)).all()
        ):
            raise KelpieError(f"{name}: code_counts must be whole numbers of hits. Pass them unscaled.")
        counts = np.pad(values.astype(np.int64), [(0, 0), (int(histogram["code"].values[0]), 0)])
        counts[:, 0] = 0
        period_s = clock_period_s or float(histogram.get("clock_period_s", np.nan))
        if math.isnan(period_s):
            span_s = code_span_s(counts.sum(axis=0))
            hint = f" The codes reach about {span_s * 1e9:.3g} ns." if span_s else ""
            raise KelpieError(f"{name}: a calibration needs the clock. Pass clock_period_s= (--clock).{hint}")
        period_s = seconds(f"{name}: clock_period_s", period_s, SHORTEST_PERIOD_S, LONGEST_PERIOD_S)
        outside, n_frames = (
            (xr.zeros_like(histogram.code_counts[..., 0], float) + histogram.get(key, default)).values.ravel()
            for key, default in (("outside", 0), ("n_frames", np.nan))
        )
        pixels = [
            (row, col) for row in histogram["row"].values.tolist() for col in histogram["col"].values.tolist()
        ]
        shutter_s = float(histogram.get("shutter_s", np.nan)) or np.nan
        return cls(name, pixels, counts, outside, n_frames, period_s, shutter_s)

    def names(self, flagged: NDArray[np.bool_]) -> str:
        which = first_few([self.pixels[i] for i in np.flatnonzero(flagged)])
        return f"{flagged.sum()} of {len(flagged)} pixels ({which})"


def _judge(measured: _Measured, density: Density, model: str) -> tuple[NDArray[np.bool_], list[str], float]:
    """The pixels that can be calibrated, notes, and the relative error of all times where no edge shows.

    What is wrong with most pixels is refused.
    """
    name, period_s, shutter_s = measured.name, measured.period_s, measured.shutter_s
    hits = measured.counts.sum(axis=1) + measured.outside
    if shutter_s < period_s * (1 - 1e-6):
        raise KelpieError(
            f"{name}: the shutter is shorter than the clock period, so the hits do not cover it. "
            "Use a shutter of many whole clock periods."
        )
    alive = hits >= MIN_PIXEL_HITS
    if not alive.any():
        raise KelpieError(
            f"{name}: no pixel has {MIN_PIXEL_HITS} hits to calibrate. Take more frames or more light."
        )
    dead = {f"they are masked or have under {MIN_PIXEL_HITS} hits": ~alive}

    def drop(flagged: NDArray[np.bool_], cause: str, remedy: str = "") -> None:
        dead[cause] = flagged = flagged & alive
        if remedy and flagged.sum() > alive.sum() / 2:
            raise KelpieError(f"{name}: cannot calibrate {measured.names(flagged)}: {cause}. {remedy}")
        alive[flagged] = False

    drop(
        measured.outside > _OUTSIDE_SHARE * hits + 2,
        "their codes run past the histogram's last code",
        "State the clock that was used, or raise max_code.",
    )
    drop(stuck_pixels(measured.counts), "their TDC never stopped", "Check the reference clock.")
    # An axis that was trimmed to the largest code ends at the edge of a few pixels; an ideal one, of all.
    groups_past_edge = (measured.counts.shape[1] - 1) // GROUP - 1 - density.edge
    full_to_the_end = alive & (groups_past_edge <= 0)
    no_edge = full_to_the_end.any() and (groups_past_edge[alive] <= 1).all()
    if not no_edge and full_to_the_end.sum() > 2 + _TRIMMED_SHARE * alive.sum():
        cause = "the code axis is cut before their histogram's edge"
        drop(full_to_the_end, cause, "Pass every code from 0 past the edge.")
    uneven = code_density.uneven_pixels(density, period_s) & alive
    judged = alive if uneven.sum() > alive.sum() / 2 else alive & ~uneven
    occupancy = hits / measured.n_frames
    notes = code_density.require_flat(
        density, judged, model=model, period_s=period_s, shutter_s=shutter_s, occupancy=occupancy, name=name
    )
    drop(uneven, "their histograms are not flat", "Use dim, steady, uncorrelated light.")
    require_codes_fit_clock(
        measured.counts[alive].sum(axis=0), period_s, "its clock_period_s", name=name, shutter_s=None
    )
    lap = period_s * 1e12 / density.laps_in_period / (TAPS * NOMINAL_CODE_PS)
    drop(
        ~(abs(lap - 1) < 2 * TOLERANCE),
        "their codes do not span one clock period",
        "State the clock that was used.",
    )

    usual = np.median(lap[alive])
    if no_edge and abs(usual - 1) > _USUAL_LAP:
        raise KelpieError(
            f"{name}: every histogram is full up to the last code, and the laps are {usual - 1:+.1%} off "
            "the usual 599 ps, so the code axis is cut. Pass every code from 0 past the edge."
        )
    if no_edge:
        notes.append(
            f"{name}: every histogram is full up to the last code, which is taken as the period's end."
        )
        warn(notes[-1])
    if abs(usual - 1) > _USUAL_LAP:
        notes.append(f"The laps come out {usual - 1:+.1%} off the usual 599 ps. Check clock_period_s.")
    notes += [f"{measured.names(flags)} are dead: {cause}." for cause, flags in dead.items() if flags.any()]
    return alive, notes, max(abs(usual - 1), LAP_RMS) if no_edge else 0.0
