"""Streams a run's hits into a file for other programs."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xarray as xr

from kelpiex._engine.frames import frames_of
from kelpiex._events.columns import table_of
from kelpiex._events.parquet import write_parquet
from kelpiex._events.photon_hdf5 import write_photon_hdf5
from kelpiex._events.stream import Stream
from kelpiex._hdf5.publish import publishing
from kelpiex._schema.provenance import built_on
from kelpiex._tiles.tile import Tile
from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import stop_if_asked

_BATCH_HITS = 2**20
_STEP_FRAMES = 2**17
_WRITERS = {".parquet": write_parquet, ".h5": write_photon_hdf5, ".hdf5": write_photon_hdf5}


def writer_for(out: Path) -> Callable[..., int]:
    if out.name.lower().endswith(".kelpie.h5"):
        raise KelpieError(f"{out} is the name of an archive. Choose another, such as photons.h5.")
    if out.suffix.lower() not in _WRITERS:
        raise KelpieError(f"{out} names no format. End it in .parquet, or in .h5 or .hdf5 for Photon-HDF5.")
    return _WRITERS[out.suffix.lower()]


def export_run(
    ds: xr.Dataset,
    out: Path,
    *,
    calibration: xr.Dataset | None = None,
    overwrite: bool = False,
    compress: bool = False,
    on_frames: Callable[[int], Any] = lambda n_frames: None,
) -> int:
    """`ds` is an opened run, perhaps masked. Returns the number of rows written."""
    write, frames = writer_for(out), frames_of(ds)
    table, reading = table_of(frames, calibration), frames.reading

    def tiles() -> Iterator[Tile]:
        # In this thread and in order: writing takes far longer than reading.
        for part in reading.source.split(0, _STEP_FRAMES).parts:
            for tile in part.tiles(reading.grid):
                stop_if_asked()
                yield tile
                on_frames(tile.n_own)

    stream = Stream(frames, table, table.batches(tiles(), _BATCH_HITS), built_on(ds, calibration=calibration))
    with publishing(out, overwrite=overwrite) as partial:
        return write(partial, stream, compress=compress)
