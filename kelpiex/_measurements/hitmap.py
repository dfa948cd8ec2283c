"""Hits in each pixel."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.delayed import Delayed
from numpy.typing import NDArray

from kelpiex._engine.accumulators import Hits
from kelpiex._engine.frames import Frames, frames_of
from kelpiex._engine.measurement import FrameSum, Measurement, evaluate, gathered, sum_blocks
from kelpiex._engine.tally import Tally, Totals
from kelpiex._errors import KelpieError
from kelpiex._raw.frame import SATURATED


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
    """
    frames = frames_of(ds)
    return evaluate(frames, [plan_hitmap(frames, by_file=by_file, drop_idle=drop_idle)])[0]


def plan_hitmap(frames: Frames, *, by_file: bool = False, drop_idle: bool = False) -> Measurement:
    period = frames.settings["frame_period_s"]
    return Measurement(
        "hitmap",
        [hit_sum(frames, by_file=by_file, drop_idle=drop_idle)],
        partial(finish_hitmap, masked=frames.masked, frame_period_s=period or np.nan),
        frames.pixels | {"drop_idle": drop_idle},
        optional=["timestamps" if frames.is_timestamps else "counts"],
        leading="file" if by_file else None,
        notes=[] if period else ["frame_period_s is unknown, so rate is NaN."],
    )


def finish_hitmap(sums: xr.Dataset, *, masked: xr.DataArray, frame_period_s: float) -> dict[str, Any]:
    values = without_masked(sums, masked)
    per_frame = values["hits"] / values["n_frames"]
    return values | {"hits_per_frame": per_frame, "occupancy": per_frame, "rate": per_frame / frame_period_s}


def without_masked(sums: xr.Dataset, masked: xr.DataArray) -> dict[str, xr.Variable]:
    """A masked pixel has no hits and no frames, so all that is derived from them is NaN."""
    values = {str(name): sums.variables[name] for name in sums.data_vars}
    if not masked.values.any():
        return values
    return {
        name: value * ~masked.variable if "row" in value.dims else value for name, value in values.items()
    }


def hit_sum(frames: Frames, *, by_file: bool = False, drop_idle: bool = False) -> FrameSum:
    if drop_idle and "idle" not in frames.ds.variables:
        raise KelpieError(f"{frames.name} has lost its `idle` coordinate, which drop_idle needs. Keep it.")
    accumulator = Hits(not frames.is_timestamps, drop_idle, len(frames.files.ids) if by_file else None)
    return FrameSum(partial(_hit_expression, frames, by_file, drop_idle), accumulator)


def _hit_expression(frames: Frames, by_file: bool, drop_idle: bool) -> Delayed:
    ds, data = frames.ds, frames.data
    idle = xr.DataArray(
        ds.variables["idle"] if "idle" in ds.variables else xr.zeros_like(ds.variables["file_id"], bool)
    )
    if drop_idle:
        data = data.where(~idle)
    per_frame = {"hits": data > 0 if frames.is_timestamps else data.fillna(0), "idle_frames": idle}
    if not frames.is_timestamps:
        per_frame["saturated_frames"] = data == SATURATED
    if by_file or data.dtype.kind == "f":
        per_frame["n_frames"] = data.notnull()

    if by_file:
        kernel = partial(_sum_by_file, pd.Index(frames.files.ids), list(per_frame))
        return sum_blocks(
            kernel, [ds.variables["file_id"].data, *(array.data for array in per_frame.values())]
        )
    all_frames = xr.DataArray(np.full(data.shape[:2], data.sizes["frame"]), dims=data.dims[:2])
    sums = {name: array.sum("frame", dtype=np.int64, skipna=False) for name, array in per_frame.items()}
    return gathered({"n_frames": all_frames} | sums)


def _sum_by_file(
    files: pd.Index, names: list[str], file_id: NDArray[np.int64], *blocks: NDArray[Any]
) -> Totals:
    totals = {}
    for name, block in zip(names, blocks, strict=True):
        totals[name] = Tally({"file": len(files)} | dict(zip(("row", "col"), block.shape[:-1], strict=False)))
        for each in pd.unique(file_id):
            sums = np.asarray(block.sum(axis=-1, dtype=np.int64, where=file_id == each))
            totals[name].add(sums, files.get_loc(each) * sums.size)
    return totals
