"""Streams a run's hits into a Parquet or Photon-HDF5 file, for `kelpiex export`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.names import ARCHIVE_ENDING, on_disk
from kelpiex._dataset.masks import mask_pixels
from kelpiex._dataset.open_run import open_run
from kelpiex._engine.frames import frames_of
from kelpiex._events.events import Stream, table_of
from kelpiex._events.photon_hdf5 import write_photon_hdf5
from kelpiex._hdf5.publish import publishing
from kelpiex._results.load_calibration import load_calibration
from kelpiex._schema.described import as_json
from kelpiex._tiles.files import FileSource
from kelpiex._tiles.tile import Tile
from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import stop_if_asked
from kelpiex._util.permissions import access_of, mirror_folders
from kelpiex._util.progress import progress_bar

_BATCH_HITS = 2**20
_STEP_FRAMES = 2**17


def _write_parquet(path: Path, stream: Stream, *, compress: bool) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.table(stream.table.columns(())).schema.with_metadata({"kelpiex": as_json(stream.about())})
    n_rows = 0
    with (
        open(path, "wb") as file,
        pq.ParquetWriter(file, schema, compression="zstd" if compress else "none") as writer,
    ):
        for columns in stream.batches:
            batch = pa.table(columns, schema)
            writer.write_table(batch, row_group_size=len(batch))
            n_rows += len(batch)
    return n_rows


_WRITERS = {".parquet": _write_parquet, ".h5": write_photon_hdf5, ".hdf5": write_photon_hdf5}


def writer_for(out: Path) -> Callable[..., int]:
    if out.name.lower().endswith(ARCHIVE_ENDING):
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
    """Writes the hits of an opened run, which may be masked, and returns the number of rows."""
    write, frames = writer_for(out), frames_of(ds)
    table, reading = table_of(frames, calibration), frames.reading

    def tiles() -> Iterator[Tile]:
        # In this thread and in order: writing takes far longer than reading.
        for part in reading.source.split(0, _STEP_FRAMES).parts:
            for tile in part.tiles(reading.grid):
                stop_if_asked()
                yield tile
                on_frames(tile.n_own)

    stream = Stream(
        frames, table, table.batches(tiles(), _BATCH_HITS), frames.provenance.using(calibration=calibration)
    )
    assert isinstance(reading.source, FileSource), "an opened run"
    sources, out = [on_disk(span.file.path) for span in reading.source.spans], out.expanduser()
    mirror_folders(os.path.dirname(sources[0]), out.parent)
    with publishing(out, overwrite=overwrite) as partial:
        access_of(sources, out.parent).create(partial)
        return write(partial, stream, compress=compress)


class NoPixels(KelpieError):
    """The chosen pixels are all masked. That is a mistake of usage, and not one in the data."""


def require_target(out: Path, inputs: Iterable[Path | None], *, overwrite: bool) -> None:
    writer_for(out)
    if out.exists() and not overwrite:
        raise KelpieError(f"{out} exists. Choose another --out, or pass --overwrite.")
    if out.exists() and any(each and out.samefile(each) for each in inputs):
        raise KelpieError(f"{out} is an input of this command, and is left alone. Choose another --out.")


def export_source(
    src: Path,
    out: Path,
    opening: Mapping[str, Any],
    chosen: NDArray[np.bool_] | None,
    masks: Sequence[Path],
    calibration: Path | None,
    **writing: bool,
) -> tuple[int, int]:
    """Exports the `chosen` pixels that no mask holds. Returns the numbers of rows and of frames."""
    ds, left_out = open_run(src, **opening), [*masks, *([] if chosen is None else [~chosen])]
    for each in left_out:
        ds = mask_pixels(ds, each)
    if left_out and ds.masked.all():
        raise NoPixels("No pixel is left to export. Choose other --pixels, or another --mask.")
    times = load_calibration(calibration) if calibration else None
    with progress_bar("Exporting", ds.sizes["frame"], "frame", unit_scale=True) as bar:
        return export_run(ds, out, calibration=times, on_frames=bar.update, **writing), ds.sizes["frame"]
