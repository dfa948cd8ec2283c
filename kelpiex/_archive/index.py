"""The tables of an archive, checked once. With them its large datasets are read without HDF5's lock."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from kelpiex._archive.layout import (
    ARCHIVE,
    BRIGHT,
    FILES,
    GIVEN,
    HEAD_BYTES,
    LISTED,
    MAX_BLOCK_BYTES,
    OTHER,
    PARTS,
    TABLES,
)
from kelpiex._camera.frame import FRAME_BYTES, PIXELS
from kelpiex._camera.programs import COUNT_PROGRAMS
from kelpiex._camera.settings import Options
from kelpiex._hdf5.encoding import stored_dtype
from kelpiex._hdf5.reader import open_file
from kelpiex._schema.spec import Field, Layout
from kelpiex._util.errors import KelpieError

Tables = Mapping[str, NDArray[Any]]
_WIDTHS = {"head_byte": HEAD_BYTES, "frame_byte": FRAME_BYTES, "part": len(PARTS)}
_LONGEST_TEXT = 1000
_REMEMBERED_BYTES = 100_000_000


def damaged(path: str, cause: str) -> KelpieError:
    return KelpieError(
        f"{path} is damaged or was edited: {cause}. Copy it again, or move it away and archive the run again."
    )


def table_checksum(tables: Tables) -> int:
    digest = xxh3_64()
    for name in TABLES:
        values = tables[name]
        stored = values.item() if values.dtype == object else values.tobytes()
        digest.update(stored.encode() if isinstance(stored, str) else stored)
    return digest.intdigest()


def edges_of(tables: Tables) -> dict[str, NDArray[np.int64]]:
    """For each large dataset, the row at which each block's share starts, and the end of the last."""
    kind = tables["block_kind"]
    frames = tables["block_size"] // FRAME_BYTES * (kind <= BRIGHT)
    frame, hit, bright = (_starts(n) for n in (frames, tables["block_hits"], frames * (kind == BRIGHT)))
    edges = frame, hit, hit, frame, bright, bright, tables["rest_offsets"]
    return dict(zip(PARTS, edges, strict=True))


def _starts(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths)])


class Part(NamedTuple):
    """One large dataset."""

    position: int  # in the HDF5 file
    dtype: np.dtype[Any]
    width: int  # values in a row
    edges: NDArray[np.int64]
    checksums: NDArray[np.uint64]


class Member(NamedTuple):
    """One file that an archive holds or describes."""

    number: int
    size: int
    mtime_ns: int
    held: bool
    n_frames: int
    checksum: int
    tail_confirmed: bool
    first_block: int
    stop_block: int
    first_frame: int  # among the archive's frames
    frames_offset: int  # the byte of the file at which its frames start
    n_hits: int
    all_listed: bool  # it has no bright block


class Index:
    def __init__(self, path: str) -> None:
        self.path = path
        with open_file(path) as (file, format):
            self.stamp = stamp_of(os.stat(path))
            if format is not ARCHIVE:
                raise KelpieError(f"{path} is no archive: its format is {format.name}. Open it with kx.load.")
            tables = {name: self._table(file, kind, name) for name, kind in TABLES.items()}
            if table_checksum(tables) != self._table(file, FILES, "table_checksum"):
                raise damaged(path, "its tables and settings do not match their checksum")
            self._require(_blocks_fit(tables), "its tables do not fit together")
            self.parts = {
                name: self._part(file, name, edges, tables["block_checksum"][:, column])
                for column, (name, edges) in enumerate(edges_of(tables).items())
            }
            program = tables["program"].item().decode()
            self.given = _options_in(tables)
            names = [decoded_name(row.tobytes()) for row in tables["name"]]
        self.program, self.counts = program, program in COUNT_PROGRAMS
        self.kinds, self.heads = tables["block_kind"], tables["head"]
        self.byte_edges, self.idle_edges = _starts(tables["block_size"]), _starts(tables["block_idle"])
        self.members = dict(zip(names, self._members(tables), strict=True))
        self._require(len(self.members) == len(names) and all(map(_is_plain, names)), "a name is unusable")
        self.nbytes = sum(table.nbytes for table in tables.values())

    def _require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise damaged(self.path, otherwise)

    def _dataset(self, file: h5py.File, kind: Layout, name: str) -> tuple[h5py.Dataset, Field]:
        field = kind.fields[name]
        path = f"{kind.name}/{field.path(name)}"
        dataset = file.get(path)
        self._require(isinstance(dataset, h5py.Dataset), f"{path} is missing")
        shape = dataset.shape
        fits = shape is not None and len(shape) == len(field.dims) and dataset.dtype == stored_dtype(field)
        fits = fits and all(_WIDTHS.get(dim, n) == n for dim, n in zip(field.dims, shape, strict=True))
        self._require(fits, f"{path} has the wrong type or shape")
        return dataset, field

    def _table(self, file: h5py.File, kind: Layout, name: str) -> NDArray[Any]:
        dataset, _ = self._dataset(file, kind, name)
        self._require(dataset.nbytes <= self.stamp[0], f"{dataset.name} is larger than the file")
        if dataset.dtype == object and (position := dataset.id.get_offset()):
            # A text starts with its length, for which HDF5 would clear gigabytes before it saw the damage.
            length = np.fromfile(self.path, "<u4", 1, offset=position)
            self._require((length <= _LONGEST_TEXT).all(), f"{dataset.name} is too long")
        return np.asarray(dataset[()], dataset.dtype)

    def _part(self, file: h5py.File, name: str, edges: NDArray[np.int64], checksums: Any) -> Part:
        dataset, field = self._dataset(file, PARTS[name], name)
        self._require(len(dataset) == edges[-1] + (name == "offsets"), f"{dataset.name} has the wrong length")
        position = dataset.id.get_offset() if dataset.size else 0
        self._require(position is not None, f"{dataset.name} was rewritten in chunks or compressed")
        self._require(position + dataset.nbytes <= self.stamp[0], "it is cut short")
        return Part(position, field.dtype, _WIDTHS.get(field.dims[-1], 1), edges, checksums.copy())

    def _members(self, tables: Tables) -> list[Member]:
        blocks, frame_edges = tables["block_offsets"], self.parts["offsets"].edges
        first_frame, bytes_before = frame_edges[blocks], self.byte_edges[blocks]
        n_frames = tables["n_frames"]
        # The blocks that hold a file's first frame, and that follow its last.
        first = np.searchsorted(frame_edges, first_frame[:-1], "right") - 1
        stop = np.searchsorted(frame_edges, first_frame[1:])
        self._require(
            np.array_equal(np.diff(bytes_before), tables["size"] * tables["held"])
            and np.array_equal(np.diff(first_frame), n_frames)
            and (
                (self.byte_edges[stop] - self.byte_edges[first] == n_frames * FRAME_BYTES) | (n_frames == 0)
            ).all(),
            "its blocks do not make up its files",
        )
        stated = (
            tables[name] for name in ("size", "modified", "held", "n_frames", "checksum", "tail_confirmed")
        )
        derived = blocks[:-1], blocks[1:], first_frame[:-1], self.byte_edges[first] - bytes_before[:-1]
        hits, bright = (np.diff(self.parts[name].edges[blocks]) for name in ("pixel", "bright_frame"))
        columns = (each.tolist() for each in (np.arange(len(n_frames)), *stated, *derived, hits, bright == 0))
        return list(map(Member._make, zip(*columns, strict=True)))


def stored_options(options: Options) -> dict[str, Any]:
    values = vars(options) | options.settings._asdict()
    return {f"given_{name}": values[name] for name in GIVEN}


def _options_in(tables: Tables) -> Options:
    values = {name: tables[f"given_{name}"].item() for name in GIVEN}
    texts: dict[str, Any] = {
        name: value.decode() for name, value in values.items() if isinstance(value, bytes) and value
    }
    numbers = {name: value for name, value in values.items() if not isinstance(value, bytes) and value >= 0}
    return Options.of(**numbers | texts)


def _blocks_fit(tables: Tables) -> bool:
    """A checksum shows accidents. This keeps the kernels safe from a file that was made to match it."""
    sizes = {"file": len(tables["size"]), "block": len(tables["block_size"])}
    sizes |= {f"{dim}_edge": n + 1 for dim, n in sizes.items()}
    for name, table in tables.items():
        field = TABLES[name].fields[name]
        if field.dims and len(table) != sizes[field.dims[0]]:
            return False
        if field.offsets and (table[0] != 0 or (table[1:] < table[:-1]).any()):
            return False
    kind, size, hits, idle = (tables[f"block_{name}"] for name in ("kind", "size", "hits", "idle"))
    frames = size // FRAME_BYTES * (kind <= BRIGHT)
    fits = (kind >= LISTED) & (kind <= OTHER) & (size > 0) & (size <= MAX_BLOCK_BYTES)
    fits &= (kind > BRIGHT) | (size % FRAME_BYTES == 0)
    fits &= (hits >= 0) & (hits <= frames * PIXELS * (kind == LISTED)) & (idle >= 0) & (idle <= frames)
    fits &= np.diff(tables["rest_offsets"]) <= 2 * MAX_BLOCK_BYTES
    return bool(fits.all() and tables["block_offsets"][-1] == sizes["block"] and (tables["size"] >= 0).all())


def encoded_name(name: str) -> bytes:
    """A name that is not valid Unicode keeps its bytes."""
    return name.encode("utf-8", sys.getfilesystemencodeerrors())


def decoded_name(stored: bytes) -> str:
    return stored.rstrip(b"\0").decode("utf-8", "surrogateescape")


def _is_plain(name: str) -> bool:
    """Restoring must stay inside its folder."""
    return name == os.path.basename(name) and name not in ("", os.curdir, os.pardir) and "\0" not in name


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


_remembered: OrderedDict[str, Index] = OrderedDict()
_lock = threading.Lock()


def index_of(path: str, stamp: tuple[int, int, int] | None = None) -> Index:
    """Reads the tables again, unless this process has those of the file with this `stamp`."""
    index = _remembered.get(path)
    if index is None or index.stamp != stamp:
        index = Index(path)
        with _lock:
            _remembered.pop(path, None)
            _remembered[path] = index
            # Each costs some memory beside its tables, which bounds their number too.
            while sum(each.nbytes + 100_000 for each in _remembered.values()) > max(
                _REMEMBERED_BYTES, 2 * index.nbytes
            ):
                _remembered.popitem(last=False)
    return index
