"""Sums the hits of each pixel."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._camera.frame import SATURATED
from kelpiex._camera.metadata import OVERHEAD_ERROR_S, frame_overhead_s
from kelpiex._compat.xarray_internals import assigned
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Kind, Situation, View, always
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.common.hit_sum import hit_sum
from kelpiex._measurements.rates import views as rates
from kelpiex._physics.sensor.rates import explained_idle_frames
from kelpiex._schema.reasons import explained
from kelpiex._schema.shared import (
    HITS,
    MAP,
    PIXELS,
    PROVENANCE,
)
from kelpiex._schema.spec import Counting, Field, Migration, close, parameter
from kelpiex._util.errors import first_few

MAX_DRIFT_FILES = 1000  # 64 kB each


def hitmap(ds: xr.Dataset, *, by_file: bool = False, drop_idle: bool = False) -> xr.Dataset:
    """Sum each pixel's photon counts, or count the frames in which it fired.

    Args:
        ds: A run, or any selection of one.
        by_file: Keeps a `file` dimension, which shows drift and blinking pixels.
        drop_idle: Leaves every frame that looks idle out of `n_frames`, though a truly dark frame may
            look so too. The idle frames that are no data are left out in any case.

    Returns:
        A lazy result with `hits`, `n_frames`, `hits_per_frame`, `idle_frames`, and `rate` with its
        `rate_error`. The rate is per second of camera time, and NaN without `frame_period_s`. Timestamps
        add `occupancy`. Counts add `saturated_frames`; a pixel that has any gets only `rate_lower`.

    Examples:
        >>> result = kx.hitmap(kx.open_run("demo/raw/dark", program="S0C")).compute()
        >>> print(result.hits.shape, int(result.n_frames.max()))
        (32, 32) 8192
    """
    return measure(HITMAP, ds, by_file=by_file, drop_idle=drop_idle)


def _plan(frames: Frames, *, by_file: bool = False, drop_idle: bool = False) -> Plan:
    settings, source = frames.settings, frames.attrs.get("frame_period_s_source")
    overhead_s = frame_overhead_s(settings["frame_period_s"], settings["shutter_s"], source)
    return Plan(
        [hit_sum(frames, by_file=by_file, drop_idle=drop_idle)],
        frames.pixels | {"drop_idle": drop_idle, "frame_overhead_s": overhead_s},
        optional=["timestamps" if frames.is_timestamps else "counts"],
        leading="file" if by_file else None,
    )


def _derive(r: xr.Dataset) -> xr.Dataset:
    dims, stored = r.variables["hits"].dims, r.variables
    hits, n_frames = (stored[name].transpose(*dims).values for name in ("hits", "n_frames"))
    stated_s, overhead_s = float(stored["frame_period_s"]), float(stored["frame_overhead_s"])
    per_frame, period_s = hits / n_frames, stated_s + overhead_s
    variance = per_frame if "saturated_frames" in r else per_frame * (1 - per_frame)
    of_period = per_frame * (OVERHEAD_ERROR_S / period_s if overhead_s else 0)
    rate, error = per_frame / period_s, np.sqrt(variance / n_frames + of_period**2) / period_s
    maps = {"hits_per_frame": per_frame, "occupancy": per_frame, "rate_uncorrected": per_frame / stated_s}
    if np.isnan(period_s):
        r = explained(r, "frame_period", "rate needs frame_period_s, which is unknown. Open the run with it.")
    if "saturated_frames" in r:
        saturated = stored["saturated_frames"].transpose(*dims).values > 0
        r, maps["rate_lower"] = with_saturation_explained(r, "rate"), np.where(saturated, rate, np.nan)
        rate[saturated] = error[saturated] = np.nan
    maps |= {"rate": rate, "rate_error": error}
    return assigned(r, **{name: (dims, values) for name, values in maps.items()})


def named_pixels(r: xr.Dataset, flagged: Any) -> str:
    """The first few of the pixels that are flagged in a map (row, col)."""
    rows, cols = np.nonzero(flagged)
    return first_few(list(zip(r["row"].values[rows].tolist(), r["col"].values[cols].tolist(), strict=True)))


def with_saturation_explained(r: xr.Dataset, withheld: str) -> xr.Dataset:
    saturated = r.variables["saturated_frames"].transpose(..., *MAP).values > 0
    if not saturated.any():
        return r
    names = named_pixels(r, saturated.reshape(-1, *saturated.shape[-2:]).any(axis=0))
    cause = f"The counter reached {SATURATED} in {names}, which leaves no more than a bound on {withheld}."
    return explained(r, "saturated_pixels", f"{cause} Shorten the shutter, or mask those pixels.")


def counted_idle_frames_as_live(old: xr.Dataset) -> bool:
    """Whether a result of format 1 has more idle frames in its live time than its hits explain."""
    hits, n_frames, idle = (old[name].variable for name in ("hits", "n_frames", "idle_frames"))
    if "file" in hits.dims:
        hits, n_frames, idle = (each.sum("file") for each in (hits, n_frames, idle))
    return not bool(old.drop_idle) and int(idle) > explained_idle_frames(hits.values, n_frames.values)[1]


def stored_overhead_s(old: xr.Dataset) -> float:
    source = old.attrs.get("frame_period_s_source")
    return frame_overhead_s(float(old.frame_period_s), float(old.shutter_s), source)


def _from_version_1(old: xr.Dataset) -> xr.Dataset:
    old = old.assign(frame_overhead_s=stored_overhead_s(old))
    return old if counted_idle_frames_as_live(old) else _derive(old)


def _counting(r: xr.Dataset) -> Counting:
    if "saturated_frames" in r:
        return Counting(1 / r.n_frames, per_open_second=(1 / r.shutter_s).where(r.saturated_frames == 0))
    return Counting((1 - r.hits_per_frame) / r.n_frames)


def _counting_rate(r: xr.Dataset) -> Counting:
    """The error of the frame period is common to all points of a scan, so it is no part of their noise."""
    frame, period_s = _counting(r), r.frame_period_s + r.frame_overhead_s
    return Counting(frame.step / period_s, per_open_second=frame.per_open_second * period_s)


def _by_file(fields: dict[str, Field]) -> dict[str, Field]:
    return {name: replace(f, leading="file") if f.role == "data" else f for name, f in fields.items()}


def _is_by_file(result: xr.Dataset) -> bool:
    return "hits" in result and "file" in result["hits"].dims


def _plan_drift(frames: Frames, *, drop_idle: bool = False) -> Plan:
    return _plan(frames, by_file=True, drop_idle=drop_idle)


def _too_long_for_drift(run: Situation) -> str | None:
    too_long = run.n_files > MAX_DRIFT_FILES and not run.named
    return f"the run has over {MAX_DRIFT_FILES:,} files. Name it in analyses to get it." if too_long else None


HITMAP = register(
    Kind(
        name="hitmap",
        rank=0,
        fields=_by_file(
            HITS
            | {
                "rate": Field("float64", MAP, "hit rate in camera time", "1/s", counting=_counting_rate),
                "rate_error": Field("float64", MAP, "error of the hit rate", "1/s"),
                "rate_lower": Field(
                    "float64", MAP, "lower bound on the rate of a saturated pixel", "1/s", optional="counts"
                ),
                "rate_uncorrected": Field("float64", MAP, "hit rate by the stated frame period", "1/s"),
                "frame_overhead_s": parameter("float64", "time that a frame takes beyond its period", "s"),
                "hits_per_frame": Field("float64", MAP, "hits per frame", counting=_counting),
                "occupancy": Field("float64", MAP, "occupancy", optional="timestamps", counting=_counting),
            }
        )
        | PIXELS
        | PROVENANCE,
        relations={
            "hits and n_frames are not negative": lambda r: (r.hits >= 0).all() and (r.n_frames >= 0).all(),
            "hits_per_frame is hits / n_frames": lambda r: close(r.hits_per_frame, r.hits / r.n_frames),
            "rate_uncorrected is hits / (n_frames * frame_period_s)": lambda r: close(
                r.rate_uncorrected, r.hits / (r.n_frames * r.frame_period_s)
            ),
        },
        computation=Computation(version=2, plan=_plan, derive=_derive),
        migration=Migration(renamed={"rate": "rate_uncorrected"}, derive=_from_version_1),
        choice=Choice(by_default=always, required=True, recipe_keys={"drop_idle": "drop_idle"}),
        display=Display(
            views={
                "drift": View(rates.drift, "Drift", _is_by_file),
                "map": View(rates.hit_map, "Hitmap", unless=("dcr", "map")),
                "blinking": View(rates.blinking, suits=_is_by_file),
            }
        ),
    )
)


register(
    replace(
        HITMAP,
        alias="drift",
        rank=50,
        computation=replace(HITMAP.computation, plan=_plan_drift, needs=_too_long_for_drift),
        choice=replace(
            HITMAP.choice, required=False, by_default=lambda run: run.campaign and run.n_files > 1
        ),
    )
)
