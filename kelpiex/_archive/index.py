"""Reads and checks an archive's tables, with which its large datasets can be read without HDF5."""

import os
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property
from math import prod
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
    TABLES_OF_VERSION_1,
)
from kelpiex._archive.recovery import Chunks, Tables, read_recovery
from kelpiex._camera.frame import FRAME_BYTES, PIXELS
from kelpiex._camera.programs import COUNT_PROGRAMS
from kelpiex._camera.settings import Options
from kelpiex._hdf5.encoding import stored_dtype
from kelpiex._hdf5.reader import open_file
from kelpiex._schema.spec import Field, Layout
from kelpiex._util.errors import KelpieError
from kelpiex._util.permissions import Access

_WIDTHS = {"head_byte": HEAD_BYTES, "frame_byte": FRAME_BYTES, "part": len(PARTS)}
_LONGEST_TEXT = 1000
_REMEMBERED_BYTES = 100_000_000
_TIME_STEP_NS = 2_000_000_000  # the coarsest of file times


def damaged(path: str, cause: str) -> KelpieError:
    return KelpieError(
        f"{path} is damaged or was edited: {cause}. Copy it again, or archive the run again. "
        "`kelpiex restore` and salvage=True (--salvage) give what is still sound."
    )


def unreadable(path: str, error: OSError) -> KelpieError:
    return KelpieError(
        f"Cannot read {path}: {error.strerror}. Check that it is there, and that every worker sees it "
        "under this path."
    )


def table_checksum(tables: Tables) -> int:
    digest = xxh3_64()
    for values in (tables[name] for name in TABLES if name in tables):
        stored = values.item() if values.dtype == object else values.tobytes()
        digest.update(stored.encode() if isinstance(stored, str) else stored)
    return digest.intdigest()


def edges_of(tables: Tables) -> dict[str, NDArray[np.int64]]:
    """Returns, for each large dataset, the row at which each block starts, and the end of the last."""
    kind = tables["block_kind"]
    frames = tables["block_size"] // FRAME_BYTES * (kind <= BRIGHT)
    frame, hit, bright = (_starts(n) for n in (frames, tables["block_hits"], frames * (kind == BRIGHT)))
    edges = frame, hit, hit, frame, bright, bright, tables["rest_offsets"]
    return dict(zip(PARTS, edges, strict=True))


def _starts(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths)])


def row_bytes(name: str) -> int:
    """Returns the size of one row of a large dataset."""
    field = PARTS[name].fields[name]
    return _WIDTHS.get(field.dims[-1], 1) * field.dtype.itemsize


class Part(NamedTuple):
    """One large dataset. It lies in the file in stretches, between those of the others."""

    starts: list[int]  # the byte of the dataset at which each stretch starts, and the end of the last
    positions: list[int]  # of each stretch in the file
    dtype: np.dtype[Any]
    row_bytes: int
    edges: NDArray[np.int64]
    checksums: NDArray[np.uint64]


def _part(name: str, chunks: Chunks, edges: NDArray[np.int64], checksums: NDArray[np.uint64]) -> Part:
    positions = np.array(chunks.positions, np.int64)
    firsts = np.flatnonzero(np.diff(positions, prepend=positions[:1]) != chunks.size)
    starts = [*(firsts * chunks.size).tolist(), len(positions) * chunks.size]
    dtype = PARTS[name].fields[name].dtype
    return Part(starts, positions[firsts].tolist(), dtype, row_bytes(name), edges, checksums.copy())


def chunks_of(dataset: h5py.Dataset) -> Chunks:
    if not dataset.chunks:
        position = dataset.id.get_offset() if dataset.size else None
        return Chunks(dataset.nbytes, [] if position is None else [position])
    found: list[Any] = []
    dataset.id.chunk_iter(found.append)
    return Chunks(prod(dataset.chunks) * dataset.dtype.itemsize, [chunk.byte_offset for chunk in found])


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
    """Holds the tables of one archive.

    The tables come from HDF5, or from the recovery record if that fails. `damage` then says why.
    """

    def __init__(self, path: str) -> None:
        self.path, self.damage = path, ""
        try:
            status = os.stat(path)
        except OSError as error:
            raise unreadable(path, error) from error
        self.stamp, self.changed_ns, self.read_ns = stamp_of(status), status.st_ctime_ns, time.time_ns()
        try:
            self._set_up(*self._read_with_hdf5())
        except KelpieError as error:
            if (recovery := read_recovery(path)) is None:
                raise
            self.damage = str(error)
            self._set_up(recovery.tables, recovery.chunks)

    @cached_property
    def spares(self) -> Mapping[tuple[str, int], bytes]:
        """Copies of the blocks' small shares. They are read only once damage is met."""
        recovery = read_recovery(self.path)
        return recovery.spares if recovery else {}

    @cached_property
    def held(self) -> dict[str, Member]:
        return {name: member for name, member in self.members.items() if member.held}

    def access_of(self, name: str) -> Access:
        """Returns who could read and write the file when it was archived. Version 1 does not say."""
        number = self.members[name].number
        if not self.has_recovery:
            return Access()
        return Access.of(self._modes.item(number), self._groups.item(number))

    def _set_up(self, tables: Tables, chunks: Mapping[str, Chunks]) -> None:
        self._require(_blocks_fit(tables), "its tables do not fit together")
        self.parts, self.chunks = {}, chunks
        for column, (name, edges) in enumerate(edges_of(tables).items()):
            part = self.parts[name] = _part(name, chunks[name], edges, tables["block_checksum"][:, column])
            needed = (edges[-1] + (name == "offsets")) * part.row_bytes
            self._require(
                0 <= part.starts[-1] - needed < max(chunks[name].size, 1), f"{name} has the wrong length"
            )
        names = [decoded_name(row.tobytes()) for row in tables["name"]]
        self.given, self.program = _options_in(tables), tables["program"].item().decode()
        self.counts, self.has_recovery = self.program in COUNT_PROGRAMS, "mode" in tables
        self.kinds, self.heads = tables["block_kind"], tables["head"]
        self._modes, self._groups = (tables.get(name, np.empty(0)) for name in ("mode", "group"))
        self.byte_edges, self.idle_edges = _starts(tables["block_size"]), _starts(tables["block_idle"])
        self.members = dict(zip(names, self._members(tables), strict=True))
        self._require(len(self.members) == len(names) and all(map(_is_plain, names)), "a name is unusable")
        self.nbytes = sum(table.nbytes for table in tables.values())

    def _require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise damaged(self.path, otherwise)

    def _read_with_hdf5(self) -> tuple[Tables, dict[str, Chunks]]:
        with open_file(self.path, ARCHIVE) as (file, _):
            kinds = TABLES_OF_VERSION_1 if file.attrs["version"] == 1 else TABLES
            tables = {name: self._table(file, kind, name) for name, kind in kinds.items()}
            matches = table_checksum(tables) == self._table(file, FILES, "table_checksum")
            self._require(matches, "its tables and settings do not match their checksum")
            return tables, {name: self._chunks(self._dataset(file, PARTS[name], name)) for name in PARTS}

    def _dataset(self, file: h5py.File, kind: Layout, name: str) -> h5py.Dataset:
        field = kind.fields[name]
        path = f"{kind.name}/{field.path(name)}"
        dataset = file.get(path)
        self._require(isinstance(dataset, h5py.Dataset), f"{path} is missing")
        self._require(_has_type(dataset, field), f"{path} has the wrong type or shape")
        return dataset

    def _table(self, file: h5py.File, kind: Layout, name: str) -> NDArray[Any]:
        dataset = self._dataset(file, kind, name)
        self._require(dataset.nbytes <= self.stamp[0], f"{dataset.name} is larger than the file")
        if dataset.dtype == object and (position := dataset.id.get_offset()):
            # A text starts with its length, for which HDF5 would clear gigabytes before it saw the damage.
            length = np.fromfile(self.path, "<u4", 1, offset=position)
            self._require((length <= _LONGEST_TEXT).all(), f"{dataset.name} is too long")
        return np.asarray(dataset[()], dataset.dtype)

    def _chunks(self, dataset: h5py.Dataset) -> Chunks:
        whole_rows = not dataset.chunks or dataset.chunks[1:] == dataset.shape[1:]
        is_plain = whole_rows and not dataset.id.get_create_plist().get_nfilters()
        self._require(is_plain, f"{dataset.name} was rewritten in chunks or compressed")
        return chunks_of(dataset)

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


def _has_type(dataset: h5py.Dataset, field: Field) -> bool:
    shape = dataset.shape
    if shape is None or len(shape) != len(field.dims) or dataset.dtype != stored_dtype(field):
        return False
    return all(_WIDTHS.get(dim, n) == n for dim, n in zip(field.dims, shape, strict=True))


def _blocks_fit(tables: Tables) -> bool:
    """Tests that the tables fit together.

    A checksum shows accidents. This keeps the kernels safe from a file that was made to match it.
    """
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
    """Encodes a file's name as UTF-8. A name that is not valid Unicode keeps its bytes."""
    return name.encode("utf-8", sys.getfilesystemencodeerrors())


def decoded_name(stored: bytes) -> str:
    return stored.rstrip(b"\0").decode("utf-8", "surrogateescape")


def _is_plain(name: str) -> bool:
    """Tests that a name has no folder in it, so that restoring stays inside its own."""
    return name == os.path.basename(name) and name not in ("", os.curdir, os.pardir) and "\0" not in name


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


_remembered: OrderedDict[str, Index] = OrderedDict()
_lock = threading.Lock()


def _is_current(index: Index) -> bool:
    try:
        status = os.stat(index.path)
    except OSError:
        return False
    # A file that was new when it was read could have been written again without a change of its times.
    was_settled = index.read_ns - max(status.st_mtime_ns, status.st_ctime_ns) > _TIME_STEP_NS
    return was_settled and (index.stamp, index.changed_ns) == (stamp_of(status), status.st_ctime_ns)


def index_of(path: str, stamp: tuple[int, int, int] | None = None, *, fresh: bool = False) -> Index:
    """Returns the index of an archive.

    A process reads each version of a file once, unless `fresh`. `stamp` is that of an open file.
    """
    index = None if fresh else _remembered.get(path)
    if index is None or not (index.stamp == stamp if stamp else _is_current(index)):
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
