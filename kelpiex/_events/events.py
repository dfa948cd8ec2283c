"""Turns tiles into columns with a row for each hit, as a lazy table or as a stream for an export."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy import uint64
from numpy.typing import NDArray

from kelpiex._camera.frame import PIXELS, SATURATED, SIDE
from kelpiex._compat.numba_internals import Array, kernel, trailing_zeros
from kelpiex._engine.frames import Frames, frames_of
from kelpiex._measurements.common.code_times import code_times
from kelpiex._schema.provenance import Provenance
from kelpiex._tiles.tile import Tile
from kelpiex._util.errors import first_few, warn
from kelpiex._util.version import __version__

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


Columns = dict[str, NDArray[Any]]


class _Listed(NamedTuple):
    """A tile's own hits, in arrays that outlast it."""

    file: int
    first: int
    starts: NDArray[np.int64]
    pixel: NDArray[np.int16]  # 32 * row + col
    value: NDArray[np.int16]


@dataclass(frozen=True, eq=False)
class Table:
    """What a task needs to make the rows of its tiles."""

    pixels: NDArray[np.int64]  # on the sensor, of each position
    times: NDArray[np.float64] | None  # (table, code) in ps; None for counts
    table_of: NDArray[np.int64]  # for each pixel of the sensor
    calibration: dict[str, Any]  # what identifies it; empty without one
    notes: tuple[str, ...] = ()

    def columns(self, tiles: Iterable[Tile]) -> Columns:
        return self._joined([self._listed(tile) for tile in tiles])

    def batches(self, tiles: Iterable[Tile], n_hits: int) -> Iterator[Columns]:
        """Yields columns of about this many hits each, so that memory does not depend on the light."""
        waiting: list[_Listed] = []
        room = n_hits
        for tile in tiles:
            if len((listed := self._listed(tile)).pixel):
                waiting.append(listed)
                room -= len(listed.pixel) + tile.n_own
            if room <= 0:
                yield self._joined(waiting)
                waiting, room = [], n_hits
        if waiting:
            yield self._joined(waiting)

    def _listed(self, tile: Tile) -> _Listed:
        starts, position, value = tile.hits()
        starts = starts[: tile.n_own + 1].copy()
        ordered = np.empty((2, starts[-1]), np.int16)
        _by_pixel(starts, position, value, self.pixels, *ordered)
        return _Listed(tile.file, tile.first, starts, *ordered)

    def _joined(self, tiles: list[_Listed]) -> Columns:
        n_hits = sum(len(each.pixel) for each in tiles)
        # Narrower integers would overflow in everyday arithmetic, such as 75 * code.
        names = ("file", "frame", "row", "col", "count" if self.times is None else "code")
        integers = [np.empty(n_hits, np.int32) for _ in names]
        time_ps = np.empty(0 if self.times is None else n_hits)
        start = 0
        for each in tiles:
            rows = slice(start, start + len(each.pixel))
            _spread(*each, *(column[rows] for column in integers))
            if self.times is not None:
                _look_up(each.pixel, each.value, self.table_of, self.times, time_ps[rows])
            start = rows.stop
        return dict(zip(names, integers, strict=True)) | ({} if self.times is None else {"time_ps": time_ps})


def table_of(frames: Frames, calibration: xr.Dataset | None) -> Table:
    pixels, tables = frames.sensor_pixels(), np.zeros(PIXELS, np.int64)
    if calibration is not None:
        frames.require_timestamps("a calibration")
    if not frames.is_timestamps:
        return Table(pixels, None, tables, {})
    times = code_times(calibration, frames)
    used = np.flatnonzero(~frames.masked.values.ravel())
    if not times.calibrated:
        return Table(pixels, times.centres_ps(used), tables, {})
    tables[pixels[used]] = np.arange(len(used))
    known, notes = times.centres_ps(used), times.notes
    if dead := [divmod(pixel, SIDE) for pixel in pixels[used][np.isnan(known).all(axis=1)].tolist()]:
        notes = (*notes, f"The calibration has no times for {first_few(dead)}, so their hits have none.")
        warn(notes[-1])
    return Table(pixels, known, tables, times.parameters, notes)


@kernel
def _by_pixel(
    starts: Array, position: Array, value: Array, pixels: Array, pixel: Array, ordered: Array
) -> None:
    """Sorts each frame's hits by pixel. A bit for each pixel does that, since none fires twice."""
    fired, value_of = np.zeros(16, np.uint64), np.empty(1024, np.int16)
    for frame in range(len(starts) - 1):
        words, n = uint64(0), uint64(starts[frame])
        for hit in range(n, uint64(starts[frame + 1])):
            own = uint64(pixels[uint64(position[hit])])
            value_of[own] = value[hit]
            fired[own >> uint64(6)] |= uint64(1) << (own & uint64(63))
            words |= uint64(1) << (own >> uint64(6))
        while words:
            word = uint64(trailing_zeros(words))
            bits, fired[word] = fired[word], 0
            while bits:
                own = uint64(64) * word + uint64(trailing_zeros(bits))
                pixel[n], ordered[n] = own, value_of[own]
                n += uint64(1)
                bits &= bits - uint64(1)
            words &= words - uint64(1)


@kernel
def _spread(
    number: int,
    first: int,
    starts: Array,
    pixel: Array,
    value: Array,
    file: Array,
    frame: Array,
    row: Array,
    col: Array,
    wide_value: Array,
) -> None:
    for each in range(len(starts) - 1):
        for hit in range(uint64(starts[each]), uint64(starts[each + 1])):
            frame[hit] = first + each
    for hit in range(len(pixel)):
        file[hit], row[hit], col[hit], wide_value[hit] = number, pixel[hit] >> 5, pixel[hit] & 31, value[hit]


@kernel
def _look_up(pixel: Array, code: Array, table_of: Array, times: Array, time_ps: Array) -> None:
    for hit in range(len(pixel)):
        time_ps[hit] = times[uint64(table_of[uint64(pixel[hit])]), uint64(code[hit])]


_PHASE = (
    "A time is a phase within one period of the reference clock, not the time since the frame began. "
    "A pixel records only its first photon in a frame."
)
_COUNTS = f"Photons are counted in each frame, and have no time within it. A count stops at {SATURATED}."
_GAPS = "Files are not contiguous: an unknown time passes between one file and the next."


class Stream(NamedTuple):
    frames: Frames
    table: Table
    batches: Iterator[Columns]
    provenance: Provenance

    @property
    def pixels(self) -> NDArray[np.int64]:
        """The exported pixels, as 32 * row + col, in rising order."""
        return np.sort(self.table.pixels[~self.frames.masked.values.ravel()])

    @property
    def description(self) -> str:
        meaning = _PHASE if self.frames.is_timestamps else _COUNTS
        return f"Hits of the Kelpie SPAD camera in the run {self.frames.name}. {meaning} {_GAPS}"

    def about(self, *notes: str) -> dict[str, Any]:
        """Returns the record of the run that the file carries as JSON."""
        frames, files = self.frames, self.frames.files.coords
        return {
            "kelpiex_version": __version__,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            **self.provenance.noting(*self.table.notes, *notes).attrs(frames.attrs),
            "description": self.description,
            "settings": frames.settings,
            "calibration": self.table.calibration or None,
            "pixels": np.stack(np.divmod(self.pixels, SIDE), axis=1),
            "file_path": files["file_path"],
            "file_frames": files["file_frames"],
        }
