"""Hits in each pixel."""

from dataclasses import replace

import xarray as xr

from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Kind, Situation, View, always
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.common.hit_sum import hit_sum
from kelpiex._measurements.rates import views as rates
from kelpiex._schema.shared import (
    HITS,
    MAP,
    PIXELS,
    PROVENANCE,
)
from kelpiex._schema.spec import Field, close
from kelpiex._style import maps

NO_RATE = "frame_period_s is unknown, so rate is NaN."
MAX_DRIFT_FILES = 1000  # 40 kB each


def hitmap(ds: xr.Dataset, *, by_file: bool = False, drop_idle: bool = False) -> xr.Dataset:
    """Sum each pixel's photon counts, or count the frames in which it fired.

    Args:
        ds: A run, or any selection of one.
        by_file: Keeps a `file` dimension, which shows drift and blinking pixels.
        drop_idle: Leaves idle frames out of `n_frames`. A truly dark frame may look idle too.

    Returns:
        A lazy result with `hits`, `n_frames`, `hits_per_frame`, `idle_frames` and `rate` (per
        second of camera time; NaN without `frame_period_s`). Timestamps add `occupancy`, and
        counts `saturated_frames`.

    Examples:
        >>> result = kx.hitmap(kx.open_run("demo/raw/dark", program="S0C")).compute()
        >>> print(result.hits.shape, int(result.n_frames.max()))
        (32, 32) 8192
    """
    return measure(HITMAP, ds, by_file=by_file, drop_idle=drop_idle)


def _plan(frames: Frames, *, by_file: bool = False, drop_idle: bool = False) -> Plan:
    return Plan(
        [hit_sum(frames, by_file=by_file, drop_idle=drop_idle)],
        frames.pixels | {"drop_idle": drop_idle},
        optional=["timestamps" if frames.is_timestamps else "counts"],
        leading="file" if by_file else None,
        notes=[] if frames.settings["frame_period_s"] else [NO_RATE],
    )


def _derive(r: xr.Dataset) -> xr.Dataset:
    per_frame = r.hits.variable / r.n_frames.variable
    return r.assign(hits_per_frame=per_frame, occupancy=per_frame, rate=per_frame / r.frame_period_s.variable)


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
                "rate": Field("float64", MAP, "hit rate in camera time", "1/s"),
                "hits_per_frame": Field("float64", MAP, "hits per frame"),
                "occupancy": Field("float64", MAP, "occupancy", optional="timestamps"),
            }
        )
        | PIXELS
        | PROVENANCE,
        relations={
            "hits and n_frames are not negative": lambda r: (r.hits >= 0).all() and (r.n_frames >= 0).all(),
            "hits_per_frame is hits / n_frames": lambda r: close(r.hits_per_frame, r.hits / r.n_frames),
            "rate is hits / (n_frames * frame_period_s)": lambda r: close(
                r.rate, r.hits / (r.n_frames * r.frame_period_s)
            ),
        },
        computation=Computation(plan=_plan, derive=_derive),
        choice=Choice(by_default=always, required=True, recipe_keys={"drop_idle": "drop_idle"}),
        display=Display(
            views={
                "drift": View(rates.drift, "Drift", _is_by_file),
                "map": View(maps.hitmap, "Hitmap", unless=("dcr", "map")),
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
