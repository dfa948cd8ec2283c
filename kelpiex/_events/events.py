"""The lazy table of a run's hits."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from kelpiex._engine.frames import frames_of
from kelpiex._events.columns import Table, table_of
from kelpiex._tiles.tile import Tile

if TYPE_CHECKING:
    import dask.dataframe as dd

# A partition takes 9 MB at 2 % occupancy, and 470 MB if every pixel fires in every frame.
_PARTITION_FRAMES = 2**14


def events(ds: xr.Dataset, calibration: xr.Dataset | None = None) -> dd.DataFrame:
    """List the hits of a run, one row each, without ever holding its empty pixels.

    Args:
        ds: A run, or any selection of one. Masked pixels have no hits.
        calibration: A TDC calibration, for `time_ps`. Without one, each code is 74.9 ps wide.

    Returns:
        A lazy Dask DataFrame with the columns `file` (its number in `ds`, from 0), `frame` (its number
        in that file), `row` and `col`, and then `code` and `time_ps` for a timestamp program, or
        `count` for a count program. A time is the middle of its code, within one period of the reference
        clock. It is NaN where the calibration has none. Within a frame, the rows are sorted by `row`
        and `col`.

    Examples:
        >>> run = kx.open_run("demo/raw/pairs")
        >>> hits = kx.events(run.isel(frame=slice(100))).compute()
        >>> list(hits.columns)
        ['file', 'frame', 'row', 'col', 'code', 'time_ps']
    """
    import dask.dataframe as dd  # it loads pyarrow, which takes a while

    frames = frames_of(ds)
    table = table_of(frames, calibration)
    token = table.pixels, table.calibration
    tasks = frames.reading.tasks(
        "events", partial(_partition, table), token, frames_per_task=_PARTITION_FRAMES
    )
    empty = _partition(table, ())
    return dd.from_delayed(tasks, empty, verify_meta=False) if tasks else dd.from_pandas(empty)


def _partition(table: Table, tiles: Iterable[Tile]) -> pd.DataFrame:
    return pd.DataFrame(table.columns(tiles), copy=False)
