"""When each pixel's photons arrive within a period of the clock or of a laser."""

import math
from collections.abc import Mapping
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
from kelpiex._engine.tally import Tally, Totals, packed
from kelpiex._measurements.calibration.code_histogram import CodeSum, last_code
from kelpiex._measurements.common.code_times import (
    UNCALIBRATED,
    Sensor,
    code_times,
    edges_ps,
    folding_period_s,
)
from kelpiex._measurements.light import views as light
from kelpiex._physics.clock import require_codes_fit_clock
from kelpiex._schema.labelled import as_result, notes_with
from kelpiex._schema.provenance import built_on
from kelpiex._schema.shared import CALIBRATION_USED, FILES, HITS, MAP, PIXELS, PROVENANCE, SETTINGS
from kelpiex._schema.spec import Field, coordinate, parameter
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
        A lazy result with `counts` (row, col, time), where `time` is each bin's centre in ps, and
        `n_frames`. `outside` counts the hits that have no time. `pile_up` is the share by which
        earlier photons lower a pixel's counts from the start of a period to its end; it is NaN
        unless the shutter and a period are known.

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
    plan = _on_sensor(sensor, variables_of(codes, PIXELS), **options)
    sums = codes.transpose("code", *MAP, ...)
    totals = dask.delayed(_totals_in, pure=True)(sums.code_counts.data, sums.outside.data, sums.n_frames.data)
    attrs = codes.attrs | built_on(codes, calibration=calibration) | {"notes": notes_with(codes, *plan.notes)}
    return lazy_result(ARRIVAL_HISTOGRAM, plan, [totals], settings | variables_of(codes, FILES), attrs)


class _OfResult(NamedTuple):
    name: str
    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    settings: dict[str, Any]
    attrs: dict[str, str]


def _totals_in(code_counts: Array, outside: Array, n_frames: Array) -> Totals:
    maps = {"outside": Tally.of(outside, *MAP), "n_frames": Tally.of(n_frames, *MAP)}
    return packed(maps | {"code_counts": Tally.of(code_counts, "code", *MAP)})


def _plan(
    frames: Frames,
    *,
    calibration: xr.Dataset | None = None,
    bin_s: float | None = None,
    period_s: float | None = None,
) -> Plan:
    frames.require_timestamps("an arrival histogram")
    return _on_sensor(frames, frames.pixels, calibration, bin_s, period_s)


def _on_sensor(
    sensor: Sensor,
    pixels: Mapping[str, Any],
    calibration: xr.Dataset | None,
    bin_s: float | None,
    period_s: float | None,
) -> Plan:
    times = code_times(calibration, sensor)
    n_pixels = len(sensor.rows) * len(sensor.cols)
    notes = times.notes_on(np.arange(n_pixels)) if times.calibrated else [UNCALIBRATED]
    edges = edges_ps(times, calibration, last_code(times.clock_period_s) + 1)
    width_ps = seconds("bin_s", DEFAULT_BIN_S if bin_s is None else bin_s, 1e-12, 1e-3) * 1e12
    if period_s := folding_period_s(period_s, times):
        first, n_bins = 0, max(1, round(period_s * 1e12 / width_ps))
        asked_ps, width_ps = width_ps, round(period_s * 1e12 / n_bins, 9)
        if bin_s and not math.isclose(asked_ps, width_ps, rel_tol=1e-6):
            notes.append(f"bin_s is {width_ps:g} ps, so that {n_bins:,} bins fill the period.")
    else:
        known = edges[..., 1:][np.isfinite(edges[..., 1:])]
        first = math.floor(known.min(initial=0) / width_ps)
        n_bins = math.floor(known.max(initial=0) / width_ps) + 1 - first
        notes.append("The clock is not stated, so a pulse on its edge stays split between the two ends.")
    require_memory(
        16 * n_pixels * n_bins,
        f"A histogram of {n_pixels:,} pixels and {n_bins:,} bins",
        "Use a wider bin_s, or state the clock.",
    )
    coords = {"time": (first + np.arange(n_bins) + 0.5) * width_ps, "bin_s": width_ps / 1e12}
    collect = partial(
        _collect,
        edges=edges / width_ps - first,
        n_bins=n_bins,
        name=sensor.name,
        clock=times.clock_to_confirm(wrap=True),
        shutter_s=sensor.settings["shutter_s"],
    )
    coords |= {**pixels, **times.parameters, "period_s": period_s}
    return Plan([CodeSum()], coords, collect, notes=notes)


def _collect(
    sums: xr.Dataset,
    *,
    edges: Array,
    n_bins: int,
    name: str,
    clock: tuple[float, str] | None,
    shutter_s: float | None,
) -> dict[str, Any]:
    shape = sums.n_frames.shape
    codes = sums.code_counts.values.reshape(sums.sizes["code"], -1)
    beyond = sums["outside"].values if "outside" in sums else np.zeros(shape, np.int64)
    if clock:
        # What a code histogram left out lies somewhere past its last code.
        pooled = np.append(codes.sum(axis=1), beyond.sum())[: MAX_CODE + 1]
        require_codes_fit_clock(pooled, *clock, name=name, shutter_s=shutter_s)
    counts = np.zeros((codes.shape[1], n_bins))
    timed = _share(codes[: edges.shape[-1]], edges[0], edges[1], counts)
    outside = beyond + (codes.sum(axis=0) - timed).reshape(shape)
    return {"counts": counts.reshape(*shape, n_bins), "outside": outside, "n_frames": sums.n_frames}


@kernel
def _share(codes: Array, starts: Array, ends: Array, counts: Array) -> Array:
    """Edges are in bins, and wrap. Returns the hits of each pixel that had a time."""
    n_pixels, n_bins = counts.shape
    timed = np.zeros(n_pixels, np.int64)
    for pixel in range(n_pixels):
        own = min(pixel, len(starts) - 1)
        for code in range(1, len(codes)):
            start, end, hits = starts[own, code], ends[own, code], codes[code, pixel]
            if not hits or not end >= start:  # also the NaN of a code with no time
                continue
            timed[pixel] += hits
            for each in range(math.floor(start), math.floor(end) + 1):
                share = (min(end, each + 1) - max(start, each)) / (end - start) if end > start else 1.0
                counts[pixel, each % n_bins] += hits * share
    return timed


def _derive(r: xr.Dataset) -> xr.Dataset:
    occupancy = ((r.counts.sum("time", skipna=False) + r.outside) / r.n_frames).clip(max=1)
    share_of_shutter = (r.period_s / r.shutter_s.where(r.shutter_s > 0)).clip(max=1)
    return r.assign(pile_up=-np.expm1(np.log1p(-occupancy) * share_of_shutter))


ARRIVAL_HISTOGRAM = register(
    Kind(
        name="arrival_histogram",
        rank=35,
        fields={
            "counts": Field("float64", (*MAP, "time"), "hits", adds=True),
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
                r.counts.sum("time") + r.outside <= r.n_frames * (1 + 1e-9)
            ).all(),
        },
        computation=Computation(plan=_plan, derive=_derive),
        choice=Choice(suits=has_timestamps),
        display=Display(
            lighting="lit",
            views={
                "histogram": View(light.arrivals, "Arrival times"),
                "peak_time": View(light.peak_time_map, "Time of each pixel's peak"),
            },
        ),
    )
)
