"""Presents all the files of a run as one lazy array, for its frames and for each of their labels."""

import math
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.blocks import TILE, tiles
from kelpiex._camera.frame import FRAME_BYTES, SIDE, Field, decode, is_idle
from kelpiex._camera.programs import COUNT_PROGRAMS
from kelpiex._camera.reader import RawFile
from kelpiex._runs.identity import place_of
from kelpiex._runs.run import Run
from kelpiex._tiles.files import are_valid, sibling_of
from kelpiex._tiles.tile import as_array
from kelpiex._util.limits import require_memory

FrameLabel = Literal["file_id", "frame_in_file", "idle", "valid"]
Indexer = int | slice | NDArray[np.integer]

# xarray loads coordinates before data, and in this order. `idle` and `valid` cost a read of all the frames,
# so they stand first and are refused on their behalf.
READ_LABELS: dict[FrameLabel, str] = {"idle": "bool", "valid": "bool"}
FRAME_LABELS: dict[FrameLabel, str] = READ_LABELS | {"file_id": "int64", "frame_in_file": "int64"}
DIMS = ("row", "col", "frame")
ORIGIN = "kelpiex_run"  # the key of the RunIndex in the encoding of `file_id`
CHUNK_FRAMES = 16_384
SETTINGS_MASK = 2**16 - 1
LEAST_OWN_ID = 2**62  # ours are hashes with this bit set; a user's labels are smaller, even times in ns
_DECISIVE = ("shutter_s", "frame_period_s", "clock_period_s", "bias_voltage_v")
_SEEK_STEP = 128  # closer frames are quicker decoded together than fetched one by one


def settings_digest(program: object, settings: Mapping[str, Any]) -> int:
    """Hashes the settings into the low bits of a file's id.

    Those still show a mix of settings once the frames are loaded.
    """
    numbers = [f"{float(settings[name] or 0):.6g}" for name in _DECISIVE]
    numbers += ["reversed"] if settings.get("time_reversed") else []
    return zlib.crc32(ascii((str(program), numbers)).encode()) & SETTINGS_MASK


class RunIndex:
    """Maps each frame of a run to its file."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.starts = np.cumsum([0] + [file.nframes for file in run.files])
        places = np.array([place_of(file) for file in run.files], np.uint64).view(np.int64)
        digest = settings_digest(run.program, run.settings._asdict())
        self.file_ids = places & (2**63 - 1 - SETTINGS_MASK) | (LEAST_OWN_ID | digest)

    def __deepcopy__(self, memo: object) -> "RunIndex":
        return self  # it never changes, and xarray copies encodings deeply

    @property
    def token(self) -> str:
        return self.run.token

    @cached_property
    def chunk_frames(self) -> int:
        """The frames of a chunk: a file, or an even share of a large one.

        All chunks but the last are equal, as Zarr demands.
        """
        nframes = max(file.nframes for file in self.run.files)
        fewest = math.ceil(nframes / CHUNK_FRAMES)
        return next((nframes // n for n in range(fewest, 4 * fewest) if not nframes % n), CHUNK_FRAMES)

    def block(self, number: int) -> range:
        """Returns the frames of one chunk."""
        return range(self.run.n_frames)[number * self.chunk_frames :][: self.chunk_frames]

    def stretches(self, frames: range | NDArray[np.integer]) -> Iterator[tuple[int, int, int, int]]:
        """Splits `frames` into consecutive frames of one file.

        Yields for each the position in `frames`, the file, and the start and stop in it.
        """
        if isinstance(frames, range) and frames.step == 1:
            breaks = [0, len(frames)]
        else:
            frames = np.asarray(frames, np.int64)
            breaks = [0, *(np.flatnonzero(np.diff(frames) != 1) + 1).tolist(), len(frames)]
        for position, end in zip(breaks, breaks[1:], strict=False):  # noqa: RUF007
            while position < end:
                frame = int(frames[position])
                file = int(np.searchsorted(self.starts, frame, "right")) - 1
                start = frame - int(self.starts[file])
                length = min(end - position, self.run.files[file].nframes - start)
                yield position, file, start, start + length
                position += length


# What this process has read of each run's `idle` and `valid`: 0 for not yet, and else the flag plus 1.
_flags_read: WeakKeyDictionary[RunIndex, dict[str, NDArray[np.int8]]] = WeakKeyDictionary()


class RunArray:
    """Decodes what is indexed. Indexers are integers, slices or integer arrays, each on its own axis."""

    reads_frames = True  # for the progress bar

    def __init__(self, index: RunIndex, name: Field | FrameLabel) -> None:
        self.index = index
        self.name = name
        self.dask_name = f"{name}-{index.token}"  # of the whole array, as `open_run` chunks it
        self.dtype = np.dtype(FRAME_LABELS.get(name, "int16"))  # type: ignore[arg-type]
        self.shape = (index.run.n_frames,) if name in FRAME_LABELS else (SIDE, SIDE, index.run.n_frames)
        self.ndim = len(self.shape)

    def __getitem__(self, key: tuple[Indexer, ...]) -> NDArray[Any]:
        *pixels, frames = (
            range(size)[k] if isinstance(k, slice) else _within(np.atleast_1d(k), size)
            for k, size in zip(key, self.shape, strict=True)
        )
        if (
            isinstance(frames, range)
            and 1 < frames.step < _SEEK_STEP
            and 0 < len(frames) <= CHUNK_FRAMES // frames.step + 1
        ):
            return self[*key[:-1], slice(frames[0], frames[-1] + 1)][..., :: frames.step].copy("K")
        shape = (len(frames), *map(len, pixels))
        if len(frames) > CHUNK_FRAMES:
            require_memory(
                math.prod(shape) * (FRAME_BYTES if self.name in READ_LABELS else self.dtype.itemsize),
                f"Loading these frames of {self.index.run.name} at once",
                "Select fewer with isel, or reduce them in chunks: use kx.open_run or pass chunks={}.",
            )
        # Frame-major, as on the wire; the caller gets a transposed view.
        out = np.empty(shape, self.dtype)
        for position, file, start, stop in self.index.stretches(frames):
            part = out[position : position + stop - start]
            if self.name == "file_id":
                part[:] = self.index.file_ids[file]
            elif self.name == "frame_in_file":
                part[:] = np.arange(start, stop)
            elif self.name == "valid":
                part[:] = self._valid(self.index.run.files[file], start, stop)
            else:
                self._read(self.index.run.files[file], start, part, pixels)
        if self.name in READ_LABELS:
            self._flags_read()[as_array(frames)] = out + 1
        keep = tuple(slice(None) if isinstance(k, slice) or np.ndim(k) else 0 for k in key)
        return np.asarray(np.moveaxis(out, 0, -1)[keep])

    def known(self, frames: NDArray[np.int64]) -> NDArray[Any]:
        """Returns the labels of these frames without a read. A flag that has not been read yet is -1."""
        return self._flags_read()[frames] - 1 if self.name in READ_LABELS else self[(frames,)]

    def _flags_read(self) -> NDArray[np.int8]:
        flags = _flags_read.setdefault(self.index, {})
        if self.name not in flags:
            flags.setdefault(self.name, np.zeros(self.shape, np.int8))  # another thread may be first
        return flags[self.name]

    def _valid(self, file: RawFile, start: int, stop: int) -> NDArray[np.bool_]:
        run = self.index.run
        return are_valid(file, sibling_of(file, run.files), start, stop, counts=run.program in COUNT_PROGRAMS)

    def _read(self, file: RawFile, start: int, out: NDArray[Any], pixels: list[Any]) -> None:
        whole_frames = all(isinstance(axis, range) and axis == range(SIDE) for axis in pixels)
        scratch = np.empty((0 if whole_frames else min(TILE, len(out)), SIDE, SIDE), np.int16)
        field: Any = self.name
        for first, words in tiles(file, start, start + len(out)):
            tile = out[first - start : first - start + len(words)]
            if field == "idle":
                tile[:] = is_idle(words)
            elif whole_frames:
                decode(words, field, tile)
            else:
                decode(words, field, scratch[: len(words)])
                tile[:] = scratch[: len(words)].take(pixels[0], axis=1).take(pixels[1], axis=2)


def _within(positions: NDArray[np.integer], size: int) -> NDArray[np.integer]:
    if len(outside := positions[(positions < -size) | (positions >= size)]):
        raise IndexError(f"index {outside[0]} is out of bounds for an axis of size {size}")
    return positions % size
