"""When each pixel's photons arrive within a period of the clock or of a laser."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._dataset.dataset import run_in
from kelpiex._engine.finished import listed, variables_of
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Kind, View, has_timestamps
from kelpiex._engine.measurement import Plan, lazy_result, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.arrivals import views
from kelpiex._measurements.calibration.code_histogram import CodeSum, last_code, reached_codes
from kelpiex._measurements.common.code_times import UNCALIBRATED, Sensor, code_times, folding_period_s
from kelpiex._measurements.common.gates import GATE_IS_LOST, GateCorrection, gate_correction
from kelpiex._physics.sensor.faults import stuck_tdc
from kelpiex._physics.timing.clock import require_codes_fit_clock
from kelpiex._physics.timing.pile_up import Exposure, passes, survival, whole_and_rest
from kelpiex._schema.labelled import as_result
from kelpiex._schema.provenance import Provenance, attrs_from
from kelpiex._schema.reasons import explained, faults_of
from kelpiex._schema.shared import CALIBRATION_USED, CHECKED, FILES, HITS, MAP, PIXELS, PROVENANCE, SETTINGS
from kelpiex._schema.spec import Field, Migration, coordinate, parameter
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import require_memory, seconds

DEFAULT_BIN_S = 50e-12


def arrival_histogram(
    data: xr.Dataset,
    *,
    calibration: xr.Dataset | None = None,
    bin_s: float | None = None,
    period_s: float | None = None,
) -> xr.Dataset:
    """Histogram each pixel's hits by their time in the clock period, in even bins.

    Under a laser that is locked to the clock, this is the instrument response, a decay or a time of
    flight. A code's hits are shared between the bins that it overlaps, so counts are fractions, and
    steady light is flat.

    Args:
        data: A run of a timestamp program, or its `code_histogram`.
        calibration: A TDC calibration. Without one, each code is 74.9 ps.
        bin_s: The bin width, 50 ps by default. It is rounded so that whole bins fill the period.
        period_s: A laser's period, onto which the times are folded. It must divide the clock period.

    Returns:
        A lazy result with `counts` and `photons` (row, col, time), where `time` is each bin's centre in
        ps. `photons` are those that arrived: the counts, plus what earlier photons of the frame hid.
        Where the shutter exposes some times more often than others, both are scaled to even exposure,
        and `counts_uncorrected` holds the hits as they are. `outside` counts the hits that have no time.

    Examples:
        >>> laser = {"light": 0.02, "pulse_period_s": 25e-9, "pulse_delay_s": 7.5e-9}
        >>> _ = kx.simulate("pulses", nframes=200, tail=False, **laser)
        >>> run = kx.open_run("pulses", clock_period_s=100e-9)
        >>> arrivals = kx.arrival_histogram(run, bin_s=1e-9, period_s=25e-9).compute()
        >>> float(arrivals.counts.sum(["row", "col"]).idxmax("time"))
        7500.0
    """
    options: dict[str, Any] = {"calibration": calibration, "bin_s": bin_s, "period_s": period_s}
    if run_in(data) is not None:
        return measure(ARRIVAL_HISTOGRAM, data, **options)
    (codes,) = listed([as_result(data, "code_histogram")], "arrival_histogram")
    name = codes.attrs.get("run", "The result")
    if not np.array_equal(codes["code"], np.arange(codes.sizes["code"])):
        raise KelpieError(f"{name}: the code axis is cut or binned. Pass every code from 0.")
    settings = {key: None if codes[key].isnull() else codes[key].values[()] for key in SETTINGS}
    sensor = _OfResult(name, codes["row"].values, codes["col"].values, settings, codes.attrs)
    lost = GateCorrection(Exposure(None, None), None, 1.0) if Provenance.of(codes).gates else None
    plan = _on_sensor(sensor, variables_of(codes, PIXELS), lost, **options)
    plan = replace(plan, collect=partial(_from_code_histogram, plan.collect, is_gated=bool(lost)))
    totals = dask.delayed(xr.Dataset.transpose, pure=True)(codes, "code", *MAP, ...)
    attrs = attrs_from(codes, *plan.notes, calibration=calibration)
    return lazy_result(ARRIVAL_HISTOGRAM, plan, [totals], settings | variables_of(codes, FILES), attrs)


class _OfResult(NamedTuple):
    name: str
    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    settings: dict[str, Any]
    attrs: dict[str, str]


def _from_code_histogram(collect: Callable[..., Any], codes: xr.Dataset, *, is_gated: bool) -> dict[str, Any]:
    """Hands on what the read of the frames found, and tests the TDCs, which a code histogram does not."""
    left_out = {name: codes.get(name, 0) for name, field in CHECKED.items() if field.adds}
    faults = faults_of(codes)
    if not is_gated and stuck_tdc(reached_codes(codes).T).everywhere:
        faults.append("tdc_stuck: A handful of codes hold nearly all hits. Check the reference clock.")
    return {**collect(codes), **left_out, "nan_reason": "\n".join(faults)}


def _plan(
    frames: Frames,
    *,
    calibration: xr.Dataset | None = None,
    bin_s: float | None = None,
    period_s: float | None = None,
) -> Plan:
    frames.require_timestamps("an arrival histogram")
    return _on_sensor(frames, frames.pixels, gate_correction(frames), calibration, bin_s, period_s)


def _on_sensor(
    sensor: Sensor,
    pixels: Mapping[str, Any],
    gates: GateCorrection | None,
    calibration: xr.Dataset | None,
    bin_s: float | None,
    period_s: float | None,
) -> Plan:
    times = code_times(calibration, sensor)
    n_pixels = len(sensor.rows) * len(sensor.cols)
    notes = times.notes_on(np.arange(n_pixels)) if times.calibrated else [UNCALIBRATED]
    n_codes = last_code(times.clock_period_s) + 1
    centres, widths = times.centres_ps(np.arange(n_pixels), n_codes), times.widths_ps(n_codes)
    width_ps = seconds("bin_s", DEFAULT_BIN_S if bin_s is None else bin_s, 1e-12, 1e-3) * 1e12
    if period_s := folding_period_s(period_s, times):
        first, n_bins = 0, max(1, round(period_s * 1e12 / width_ps))
        asked_ps, width_ps = width_ps, round(period_s * 1e12 / n_bins, 9)
        if bin_s and not math.isclose(asked_ps, width_ps, rel_tol=1e-6):
            notes.append(f"bin_s is {width_ps:g} ps, so that {n_bins:,} bins fill the period.")
    else:
        half = np.take(widths, np.arange(1, n_codes), axis=1, mode="wrap") / 2
        first = math.floor(np.fmin.reduce(centres[:, 1:] - half, axis=None, initial=0) / width_ps)
        n_bins = (
            math.floor(np.fmax.reduce(centres[:, 1:] + half, axis=None, initial=0) / width_ps) + 1 - first
        )
        notes.append("The clock is not stated, so a pulse on its edge stays split between the two ends.")
    require_memory(
        40 * n_pixels * n_bins,
        f"A histogram of {n_pixels:,} pixels and {n_bins:,} bins",
        "Use a wider bin_s, or state the clock.",
    )
    coords = {"time": (first + np.arange(n_bins) + 0.5) * width_ps, "bin_s": width_ps / 1e12}
    coords |= {**pixels, **times.parameters, "period_s": period_s}
    exposure = times.exposure
    # In a shutter of one clock period, a gate has kept whole periods only.
    is_even = gates is not None and exposure.periods <= 1 + 1e-6
    weights = None if is_even else _to_even_exposure(n_bins, exposure.shutter_s, period_s)
    bins = _Bins(first, n_bins, width_ps, weights)
    clock = times.clock_to_confirm(wrap=True)
    collect = _Collect(sensor.name, centres, widths, times.calibrated, bins, exposure, gates, clock)
    optional = ["uneven"] if weights is not None else []
    return Plan(
        [gates.sum if gates else CodeSum()], coords, collect, optional, notes=notes, timed=slice(None)
    )


def _to_even_exposure(n_bins: int, shutter_s: float | None, period_s: float | None) -> Array | None:
    """The factor on each bin, or None where the shutter exposes all that it reaches equally often."""
    if not shutter_s or not period_s or not all(whole_and_rest(shutter_s / period_s)):
        return None
    edges = np.linspace(0, 1, n_bins + 1)
    return shutter_s / period_s / passes(edges[:-1], edges[1:], shutter_s / period_s)


class _Bins(NamedTuple):
    first: int
    number: int
    width_ps: float
    weights: Array | None


@dataclass(frozen=True, eq=False)
class _Collect:
    """Turns the hits of each code into those of each bin."""

    name: str
    centres: Array
    widths: Array
    calibrated: bool
    bins: _Bins
    exposure: Exposure
    gates: GateCorrection | None
    clock: tuple[float, str] | None

    def __call__(self, sums: xr.Dataset) -> dict[str, Any]:
        shape, exposure, bins = sums.n_frames.shape, self.exposure, self.bins
        codes, n_frames = reached_codes(sums), sums.n_frames.values.ravel()
        beyond = sums["outside"].values.ravel() if "outside" in sums else np.zeros(len(n_frames), np.int64)
        if self.clock:
            # What a code histogram left out lies somewhere past its last code.
            pooled = np.append(codes.sum(axis=1), [0] * (sums.sizes["code"] - len(codes)) + [beyond.sum()])
            require_codes_fit_clock(
                pooled[: MAX_CODE + 1], *self.clock, name=self.name, shutter_s=exposure.shutter_s
            )
        fired = hits = codes.sum(axis=0) + beyond
        n_codes = self.centres.shape[1]
        reached = sums.code_counts.values.reshape(sums.sizes["code"], -1)[: max(n_codes, len(codes))]
        codes = reached if len(reached) >= n_codes else np.pad(reached, [(0, n_codes - len(reached)), (0, 0)])
        chance = exposure.survival(codes, fired, n_frames)
        if self.gates and self.gates.bits is not None:
            kept = self.gates.kept(len(codes))
            codes, chance = codes * kept, chance * kept
            hits = codes.sum(axis=0)

        counts, photons, live = (np.zeros((len(n_frames), bins.number)) for _ in range(3))
        period_ps = (exposure.period_s or np.inf) * 1e12
        whole, rest = whole_and_rest(exposure.periods)
        # A pixel's live frames are in units of the average exposure of a bin.
        span_ps = period_ps if exposure.period_s else bins.number * bins.width_ps
        mean_passes = max(exposure.periods * span_ps / (bins.number * bins.width_ps), 1)
        tables = (codes[:n_codes], np.ascontiguousarray(chance), self.centres, self.widths, self.calibrated)
        axis = (bins.first, bins.width_ps, period_ps, whole, rest)
        timed = _share(*tables, *axis, n_frames / mean_passes, counts, photons, live)

        values = {"counts": counts, "photons": photons, "live_frames": live}
        if bins.weights is not None:
            values |= {"counts_uncorrected": counts, "counts": counts * bins.weights}
            photons *= bins.weights
        photons[~exposure.is_correctable(fired, n_frames)] = np.nan
        if self.gates and self.gates.bits is None:
            photons[:] = live[:] = np.nan
            fired = np.full(len(fired), np.nan)
        maps = {"outside": hits - timed, "frames_fired": fired, "n_frames": n_frames}
        return {name: each.reshape(*shape, *each.shape[1:]) for name, each in (values | maps).items()}


@kernel
def _share(
    codes: Array,
    chance: Array,
    centres: Array,
    widths: Array,
    calibrated: bool,
    first: int,
    bin_ps: float,
    period_ps: float,
    whole: int,
    rest: float,
    frames: Array,
    counts: Array,
    photons: Array,
    live: Array,
) -> Array:
    """Adds each code to the bins that it overlaps, which wrap. Returns each pixel's hits that had a time."""
    n_pixels, n_bins = counts.shape
    timed, per_ps = np.zeros(n_pixels, np.int64), 1 / bin_ps
    for pixel in range(n_pixels):
        times, ring = centres[pixel % len(centres)], widths[pixel % len(widths)]
        column = pixel % 8
        if column == 0:  # a cache line of pixels at a time
            own_codes, own_chance = codes[:, pixel : pixel + 8].copy(), chance[:, pixel : pixel + 8].copy()
        last = len(codes) - 1
        while last and not own_codes[last, column]:
            last -= 1
        tap = 0
        for code in range(1, len(codes)):
            tap = tap + 1 if tap + 1 < len(ring) else 0
            start, end = times[code] - ring[tap] / 2, times[code] + ring[tap] / 2
            if not end >= start:  # the NaN of a code with no time
                continue
            in_period = abs(times[code] - times[0]) - ring[tap] / 2 < period_ps
            if in_period and (calibrated or code >= last):  # the clock's edge cuts the last code short
                start, end = max(start, times[0] - period_ps), min(end, times[0] + period_ps)
            hits, ready = own_codes[code, column], own_chance[code, column]
            # Uncalibrated, the codes of a fast ring run on past the period.
            passes = whole + (rest > 0 and times[code] % period_ps < rest * period_ps)
            watching = (
                frames[pixel] * passes * ready if in_period or (code <= last and not calibrated) else 0.0
            )
            if not hits and not watching:
                continue
            timed[pixel] += hits
            came = hits / ready if hits else 0.0
            start, end = start * per_ps - first, end * per_ps - first
            per_bin, low = 1 / (end - start) if end > start else 0.0, math.floor(start)
            place = low if 0 <= low < n_bins else low % n_bins
            for each in range(low, math.floor(end) + 1):
                overlap = min(end, each + 1) - max(start, each)
                share = overlap * per_bin if per_bin else 1.0
                counts[pixel, place] += hits * share
                photons[pixel, place] += came * share
                live[pixel, place] += watching * overlap
                place = place + 1 if place + 1 < n_bins else 0
    return timed


def _derive(r: xr.Dataset) -> xr.Dataset:
    occupancy = (r.frames_fired / r.n_frames).clip(max=1)
    share_of_shutter = (r.period_s / r.shutter_s.where(r.shutter_s > 0)).clip(max=1)
    r = r.assign(pile_up=-np.expm1(np.log1p(-occupancy) * share_of_shutter))
    if r.frames_fired.isnull().any():
        return explained(r, "gate", GATE_IS_LOST)
    if n_unknown := int(r.photons.isel(time=0).isnull().sum()):
        cause = "fired in every frame. Dim the light"
        if not (r.shutter_s > 0 and r.clock_period_s > 0):
            cause = "are too bright to do without the shutter and the clock. State both"
        return explained(r, "pile_up", f"photons is NaN in {n_unknown:,} pixels, which {cause}.")
    return r


def _from_version_1(old: xr.Dataset) -> xr.Dataset:
    """Only the bins were stored, so pile-up is corrected on those."""
    hits = old.counts_uncorrected.transpose(*MAP, "time")
    counts, n_bins, n_frames = (
        hits.values.reshape(-1, hits.sizes["time"]),
        hits.sizes["time"],
        old.n_frames.values.ravel(),
    )
    shutter_s, period_s = (float(old[name]) if old[name] > 0 else None for name in ("shutter_s", "period_s"))
    exposure, fired = Exposure(shutter_s, period_s), counts.sum(axis=1) + old.outside.values.ravel()
    weights = _to_even_exposure(n_bins, shutter_s, period_s)
    weights = np.ones(n_bins) if weights is None else weights
    phase = (np.arange(n_bins)[:, None] + 0.5) / n_bins
    chance = survival(counts.T, fired, n_frames, phase, exposure.periods).T
    if Provenance.of(old).gates:
        chance, fired = np.nan * chance, np.nan * fired
    known = np.where(exposure.is_correctable(fired, n_frames), 1, np.nan)[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        new = {
            "counts": counts * weights,
            "photons": known * np.where(counts > 0, counts * weights / chance, 0),
            "live_frames": n_frames[:, None] * chance / weights * (exposure.periods > phase.T),
        }
        result = old.assign({name: hits.copy(data=each.reshape(hits.shape)) for name, each in new.items()})
        return _derive(result.assign(frames_fired=(MAP, fired.reshape(hits.shape[:2]))))


_BINS = (*MAP, "time")
ARRIVAL_HISTOGRAM = register(
    Kind(
        name="arrival_histogram",
        rank=35,
        fields={
            "counts": Field("float64", _BINS, "hits", adds=True),
            "photons": Field("float64", _BINS, "photons, with those that earlier ones hid", adds=True),
            "counts_uncorrected": Field(
                "float64", _BINS, "hits at the shutter's uneven exposure", optional="uneven", adds=True
            ),
            "live_frames": Field("float64", _BINS, "frames in which the pixel could record", adds=True),
            "frames_fired": Field("float64", MAP, "frames with a hit, also outside a gate", adds=True),
            "outside": Field("int64", MAP, "hits without a time", adds=True),
            "n_frames": HITS["n_frames"],
            "pile_up": Field("float64", MAP, "share lost to earlier photons of the same period"),
            "time": coordinate(
                "float64", ("time",), "arrival time", "ps", attrs={"convention": "bin centre"}
            ),
            "bin_s": parameter("float64", "bin width", "s"),
            "period_s": parameter("float64", "period onto which times are folded", "s"),
        }
        | PIXELS
        | CALIBRATION_USED
        | PROVENANCE,
        relations={
            "counts are not negative": lambda r: (r.counts >= 0).all(),
            "a pixel has at most one hit a frame": lambda r: (
                r.get("counts_uncorrected", r.counts).sum("time") + r.outside <= r.n_frames * (1 + 1e-9)
            ).all(),
        },
        migration=Migration(renamed={"counts": "counts_uncorrected"}, derive=_from_version_1),
        computation=Computation(version=2, plan=_plan, derive=_derive),
        choice=Choice(suits=has_timestamps),
        display=Display(
            lighting="lit",
            views={
                "histogram": View(views.arrivals, "Arrival times"),
                "peak_time": View(views.peak_time_map, "Time of each pixel's peak"),
            },
        ),
    )
)
