"""Opens a run as a Dask-backed Dataset."""

from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from kelpiex._camera.settings import Options
from kelpiex._dataset.arrays import RunArray
from kelpiex._dataset.dataset import build_dataset, open_source
from kelpiex._runs.run import Run
from kelpiex._util.progress import READ_PROGRESS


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
    time_reversed: bool = False,
    header: bool | None = None,
    raw_fields: bool = False,
    errors: str = "raise",
    salvage: bool = False,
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
        time_reversed: True if a larger code is an earlier photon. Every time, delay and sign follows it.
        header: None detects a file header, True requires one, False reads the files as plain frames.
        raw_fields: Adds the variables `coarse` and `fine`.
        errors: `"salvage"` is the same as `salvage=True`.
        salvage: True keeps the whole frames of damaged files and the sound files of a damaged archive,
            and warns of what it skips. It reads an archive through once to find them.
        growing: True opens only the finished files of a run that the camera is still writing.

    Returns:
        A Dataset with int16 `time_series` (timestamp programs) or `photon_counts` (count programs).

    Raises:
        KelpieError: The source holds no run or several, or a file is damaged.

    Examples:
        >>> run = kx.open_run("demo/raw/dark", program="S0C")
        >>> run.photon_counts.shape
        (32, 32, 8192)
    """
    options = Options.of(
        program=program,
        prefix=prefix,
        read_as=read_as,
        nframes=nframes,
        shutter_s=shutter_s,
        frame_period_s=frame_period_s,
        clock_period_s=clock_period_s,
        time_reversed=time_reversed,
        header=header,
        errors=errors,
        salvage=salvage,
        growing=growing,
    )
    return chunked_dataset(open_source(source, options), raw_fields=raw_fields)


def chunked_dataset(run: Run, *, raw_fields: bool = False) -> xr.Dataset:
    READ_PROGRESS.register()
    return build_dataset(run, _chunked, raw_fields=raw_fields)


def _chunked(dims: tuple[str, ...], array: RunArray, *labels: Any) -> xr.Variable:
    data = da.from_array(
        array,
        chunks=(*array.shape[:-1], array.index.chunk_frames),
        name=array.dask_name,
        meta=np.empty((0,) * array.ndim, array.dtype),
        asarray=False,
    )
    return xr.Variable(dims, data, *labels)
