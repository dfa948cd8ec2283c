"""A run as a Dask-backed Dataset, and the proof that an array is still the one made here."""

from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize

from kelpiex._backend.arrays import RunArray, RunIndex
from kelpiex._backend.dataset import DIMS, build_dataset, open_source
from kelpiex._progress import READ_PROGRESS
from kelpiex._raw.run import Run
from kelpiex._raw.settings import Options


def open_run(
    source: Any,
    *,
    program: str | None = None,
    prefix: str | None = None,
    read_as: str | None = None,
    nframes: int | None = None,
    shutter_s: float | None = None,
    frame_period_s: float | None = None,
    clock_period_s: float | None = None,
    header: bool | None = None,
    raw_fields: bool = False,
    errors: str = "raise",
    growing: bool = False,
) -> xr.Dataset:
    """Open a run as a lazy Dataset with dims `(row, col, frame)`.

    A setting comes from the argument, else the file header, else `metadata.json`. `nframes` then
    comes from the replayed tail, else the file size. The attributes say which it was.

    Args:
        source: A file, folder, glob, list of files, or a row of `find_runs`.
        program: Picks the run of this program, such as `"ORT"`, or states what untagged files hold.
        prefix: Picks the run whose file names start with this prefix.
        read_as: The program that the files really hold, where their tag is wrong.
        nframes: Frames in each file.
        shutter_s: Open shutter time of a frame.
        frame_period_s: Time from one frame to the next.
        clock_period_s: Period of the TDC's reference clock.
        header: None detects a file header, True requires one, False reads the files as plain frames.
        raw_fields: Adds the variables `coarse` and `fine`.
        errors: `"salvage"` keeps the whole frames of damaged files, skips empty ones, and warns.
        growing: True opens only the finished files of a run that the camera is still writing.

    Returns:
        A Dataset with int16 `time_series` (timestamp programs) or `photon_counts` (count programs).

    Raises:
        KelpieError: The source holds no run or several, or a file is damaged.
    """
    options = Options.of(
        program=program,
        prefix=prefix,
        read_as=read_as,
        nframes=nframes,
        shutter_s=shutter_s,
        frame_period_s=frame_period_s,
        clock_period_s=clock_period_s,
        header=header,
        errors=errors,
        growing=growing,
    )
    return chunked_dataset(open_source(source, options), raw_fields=raw_fields)


def chunked_dataset(run: Run, *, raw_fields: bool = False) -> xr.Dataset:
    READ_PROGRESS.register()
    return build_dataset(run, _chunked, raw_fields=raw_fields)


def _chunked(array: RunArray) -> da.Array:
    run = array.index.run
    return da.from_array(
        array,
        chunks=(*array.shape[:-1], array.index.chunks),
        name=f"{array.name}-{tokenize(run.token, run.program, tuple(run.settings))}",
        meta=np.empty((0,) * array.ndim, array.dtype),
        asarray=False,
    )


def _source_of(array: da.Array) -> RunArray | None:
    key = f"original-{array.name}"
    source = getattr(array.dask, "layers", {}).get(key, {}).get(key)
    return source if isinstance(source, RunArray) else None


def untouched_index(ds: xr.Dataset, names: list[str]) -> RunIndex | None:
    """The run, if each named variable is provably the array that `open_run` made for that name.

    Any operation gives a Dask array a new name, and `persist` a new graph. Swapping the names of
    two dimensions, or of two variables, changes neither, so those are compared too.
    """
    sources = []
    for name in names:
        found = ds.variables.get(name)
        if found is None or found.chunks is None or not isinstance(found.data, da.Array):
            return None
        source = _source_of(found.data)
        if source is None:
            return None
        if (source.name, source.shape, DIMS[-source.ndim :]) != (name, found.shape, found.dims):
            return None
        sources.append(source.index)
    return sources[0] if all(index is sources[0] for index in sources) else None
