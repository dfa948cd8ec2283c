"""Joins the pieces of a run into its archive, laid out so that damage costs few files.

The recovery record comes first. The large datasets follow in chunks, file after file, so that a cut
spares the earlier files. Each chunk starts on a sector, so that a sector holds one stretch of one dataset.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kelpiex._archive.index import chunks_of, edges_of, encoded_name, row_bytes, table_checksum
from kelpiex._archive.layout import ARCHIVE, BLOCK_KINDS, BRIGHT, HEAD_BYTES, PARTS, SECTOR, TABLES
from kelpiex._archive.recovery import Chunks, Recovery, Tables
from kelpiex._camera.frame import FRAME_BYTES
from kelpiex._camera.metadata import FILENAMES
from kelpiex._camera.reader import RawFile
from kelpiex._camera.replay import BLOCK
from kelpiex._hdf5.encoding import encode
from kelpiex._hdf5.streams import new_hdf5
from kelpiex._hdf5.writer import create_dataset, name_dimensions, root_attrs
from kelpiex._schema.labelled import variable
from kelpiex._tools.archive.pieces import Summary, read_piece
from kelpiex._util.interrupts import stop_if_asked
from kelpiex._util.permissions import Access

_CHUNK_FRAMES = BLOCK // 2
_SMALLEST_CHUNK, _LARGEST_CHUNK = 2**15, 2**20
_BUFFERED_BYTES = 2**23


class Item(NamedTuple):
    """A file that an archive holds or describes."""

    name: str
    file: RawFile  # its `nframes` are listed
    head: bytes
    held: bool = True
    access: Access = Access()


def join_pieces(
    path: Path,
    items: Sequence[Item],
    pieces: Mapping[str, tuple[Path, Summary]],
    settings: Mapping[str, Any],
    source: str,
) -> None:
    """Writes the archive at `path`. `pieces` has one for the name of each item that is held."""
    tables = _tables(items, [pieces[item.name][1] if item.held else None for item in items])
    for name in settings.keys() & TABLES.keys():
        field = TABLES[name].fields[name]
        tables[name] = encode(field, variable(field, settings[name]).values)
    tables["block_checksum"] = np.zeros((len(tables["block_size"]), len(PARTS)), np.uint64)
    rows = {name: int(edges[-1]) + (name == "offsets") for name, edges in edges_of(tables).items()}
    chunks = {name: _planned_chunks(n * row_bytes(name), rows["idle"]) for name, n in rows.items()}
    spares = _planned_spares(items, tables)
    draft = Recovery(tables, chunks, spares).packed()
    shapes = {name: table.shape for name, table in tables.items()} | {"table_checksum": ()}
    shapes |= {name: (n, FRAME_BYTES) if name == "bright_bytes" else (n,) for name, n in rows.items()}

    # From v110 on, HDF5's own structures have checksums. Without a cache, chunks lie in the order of writing.
    options = {"alignment_threshold": SECTOR, "alignment_interval": SECTOR, "rdcc_nbytes": 0}
    with new_hdf5(path, libver=("v110", "v110"), track_order=True, **options) as file:
        file.attrs.update(root_attrs(ARCHIVE, {"source": source}))
        datasets = _create_datasets(file, shapes | {"recovery": (len(draft),)}, chunks)
        datasets["recovery"][:] = np.zeros(len(draft), np.uint8)  # which gives it its place
        held = [pieces[item.name] for item in items if item.held]
        _copy_blocks(held, datasets, tables["block_checksum"], spares)
        for name, values in (
            tables | {"table_checksum": np.array(table_checksum(tables), np.uint64)}
        ).items():
            if values.size:
                datasets[name][()] = values
        record = Recovery(tables, {name: chunks_of(datasets[name]) for name in PARTS}, spares)
        datasets["recovery"][:] = np.frombuffer(record.packed(), np.uint8)


def _tables(items: Sequence[Item], summaries: Sequence[Summary | None]) -> dict[str, NDArray[Any]]:
    blocks = np.concatenate([summary.blocks for summary in summaries if summary])
    names = np.array([encoded_name(item.name) for item in items])
    heads = np.array([item.head[:HEAD_BYTES] for item in items], f"S{HEAD_BYTES}")
    values = {
        "name": names.view(np.uint8).reshape(len(items), -1),
        "size": [item.file.size for item in items],
        "modified": [item.file.mtime_ns for item in items],
        "held": [item.held for item in items],
        "n_frames": [item.file.nframes for item in items],
        "checksum": [summary.checksum if summary else 0 for summary in summaries],
        "head": heads.view(np.uint8).reshape(len(items), -1),
        "tail_confirmed": [bool(summary and summary.tail_confirmed) for summary in summaries],
        "block_offsets": np.cumsum([0, *(len(summary.blocks) if summary else 0 for summary in summaries)]),
        "block_kind": np.array(BLOCK_KINDS, object)[blocks["kind"]],
        **{f"block_{name}": blocks[name] for name in ("size", "hits", "idle")},
        "mode": [item.access.mode for item in items],
        "group": [item.access.group for item in items],
        "rest_offsets": np.concatenate([[0], np.cumsum(blocks["rest"])]),
    }
    fields = {name: TABLES[name].fields[name] for name in values}
    return {name: encode(field, np.asarray(values[name], field.dtype)) for name, field in fields.items()}


def _planned_chunks(size: int, n_frames: int) -> Chunks:
    """Plans chunks of about half the shortest file that the camera writes.

    Their positions are not known yet.
    """
    n_chunks = max(min(n_frames // _CHUNK_FRAMES, size // _SMALLEST_CHUNK), -(-size // _LARGEST_CHUNK))
    if n_chunks <= 1:
        return Chunks(size, [0] * bool(size))
    chunk_size = -(-size // (n_chunks * SECTOR)) * SECTOR
    return Chunks(chunk_size, [0] * -(-size // chunk_size))


def _planned_spares(items: Sequence[Item], tables: Tables) -> dict[tuple[str, int], bytes]:
    """Reserves room for a second copy of each file's shares that are smaller than a sector.

    Otherwise one sector could cost many files of a dark run. Runs of files shorter than the camera's
    get none, since the copies could double their archives. metadata.json always does: all files need it.
    """
    blocks, spares = tables["block_offsets"], {}
    is_metadata = np.array([item.name.lower() in FILENAMES for item in items])
    wanted = not tables["n_frames"].any() or (tables["size"] * tables["held"]).max() >= BLOCK * FRAME_BYTES
    for name, edges in edges_of(tables).items():
        row, is_small = row_bytes(name), np.diff(edges[blocks]) * row_bytes(name) < SECTOR
        copied = np.repeat(is_metadata | (is_small & wanted), np.diff(blocks))
        for block in np.flatnonzero(copied & (np.diff(edges) > 0)).tolist():
            spares[name, block] = bytes((edges[block + 1] - edges[block] + (name == "offsets")) * row)
    return spares


def _create_datasets(
    file: h5py.File, shapes: Mapping[str, tuple[int, ...]], chunks: Mapping[str, Chunks]
) -> dict[str, h5py.Dataset]:
    datasets = {}
    for kind in ARCHIVE.kinds.values():
        group, sizes = file.create_group(kind.name), dict[str, int]()
        group.attrs["analysis"] = kind.name
        for name, field in kind.fields.items():
            options: dict[str, Any] = {"fill_time": "never"} if field.dims else {}
            if name in chunks and len(chunks[name].positions) > 1:
                options["chunks"] = (chunks[name].size // row_bytes(name), *shapes[name][1:])
            datasets[name] = create_dataset(group, name, field, shapes[name], **options)
            sizes |= zip(field.dims, shapes[name], strict=True)
        name_dimensions(group, kind, sizes, {name: field.dims for name, field in kind.fields.items()})
    return datasets


def _copy_blocks(
    pieces: Sequence[tuple[Path, Summary]],
    datasets: Mapping[str, h5py.Dataset],
    checksums: NDArray[np.uint64],
    spares: dict[tuple[str, int], bytes],
) -> None:
    """Fills the large datasets, and on the way `checksums` and `spares`."""
    appender = _Appender({name: datasets[name] for name in PARTS})
    appender.append({"offsets": np.zeros(1, np.int64)})
    number = n_frames = n_hits = 0
    for piece in pieces:
        for block in read_piece(*piece):
            shares = block._asdict()
            shares["offsets"] = np.concatenate([[0], block.ends]) + n_hits
            shares["bright_frame"] = np.arange(n_frames, n_frames + len(block.ends) * (block.kind == BRIGHT))
            checksums[number] = [xxh3_64_intdigest(shares[name]) for name in PARTS]
            spares |= {(name, number): shares[name].tobytes() for name in PARTS if (name, number) in spares}
            appender.append({name: shares[name] for name in PARTS} | {"offsets": shares["offsets"][1:]})
            number, n_frames, n_hits = number + 1, n_frames + len(block.ends), n_hits + len(block.pixel)
        appender.flush()


class _Appender:
    """Fills datasets from their starts, in few writes."""

    def __init__(self, datasets: Mapping[str, h5py.Dataset]) -> None:
        self._datasets, self._n_rows = datasets, dict.fromkeys(datasets, 0)
        self._waiting: dict[str, list[NDArray[Any]]] = {}
        self._n_bytes = 0

    def append(self, shares: Mapping[str, NDArray[Any]]) -> None:
        for name, values in shares.items():
            if values.size:
                self._waiting.setdefault(name, []).append(values)
                self._n_bytes += values.nbytes
        if self._n_bytes >= _BUFFERED_BYTES:
            self.flush()

    def flush(self) -> None:
        for name, waiting in self._waiting.items():
            stop_if_asked()
            dataset, start = self._datasets[name], self._n_rows[name]
            rows = np.concatenate(waiting).astype(dataset.dtype, copy=False).reshape(-1, *dataset.shape[1:])
            dataset[start : start + len(rows)] = rows
            self._n_rows[name] += len(rows)
        self._waiting, self._n_bytes = {}, 0
