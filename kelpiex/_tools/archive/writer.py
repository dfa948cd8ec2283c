"""Joins the pieces of a run into its archive, and compares that with the raw files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kelpiex._archive.index import edges_of, encoded_name, table_checksum
from kelpiex._archive.layout import ARCHIVE, BLOCK_KINDS, BRIGHT, HEAD_BYTES, MAX_BLOCK_BYTES, PARTS, TABLES
from kelpiex._archive.reader import Original, open_blocks
from kelpiex._camera.frame import FRAME_BYTES
from kelpiex._camera.reader import RawFile, open_slots
from kelpiex._hdf5.encoding import encode
from kelpiex._hdf5.streaming import Appender, streamed_file
from kelpiex._schema.labelled import variable
from kelpiex._tools.archive.pieces import Summary, read_piece, same_bytes
from kelpiex._util.errors import KelpieError


class Item(NamedTuple):
    """A file of the run's folder."""

    name: str
    file: RawFile  # its `nframes` are listed
    head: bytes
    held: bool = True


def join_pieces(
    path: Path,
    items: Sequence[Item],
    pieces: Mapping[str, tuple[Path, Summary]],
    settings: Mapping[str, Any],
    source: str,
) -> None:
    """`pieces` has one for the name of each item that is held."""
    tables = _tables(items, [pieces[item.name][1] if item.held else None for item in items])
    for name in settings.keys() & TABLES.keys():
        field = TABLES[name].fields[name]
        tables[name] = encode(field, variable(field, settings[name]).values)
    edges = edges_of(tables)
    n_frames, n_blocks = edges["offsets"][-1], len(tables["block_size"])
    sizes = {
        "photons": {"frame": n_frames, "frame_edge": n_frames + 1, "hit": edges["pixel"][-1]}
        | {"bright": edges["bright_frame"][-1], "frame_byte": FRAME_BYTES},
        "files": {"file": len(items), "file_edge": len(items) + 1, "name_byte": tables["name"].shape[1]}
        | {"block": n_blocks, "block_edge": n_blocks + 1, "rest_byte": edges["rest"][-1]}
        | {"head_byte": HEAD_BYTES, "part": len(PARTS)},
    }
    with streamed_file(path, ARCHIVE, sizes, {"source": source}) as datasets:
        held = [pieces[item.name] for item in items if item.held]
        tables["block_checksum"] = _copy_blocks(held, datasets, n_blocks)
        for name, values in tables.items():
            datasets[name].append(values)
        datasets["table_checksum"].append(np.array(table_checksum(tables), np.uint64))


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
        "rest_offsets": np.concatenate([[0], np.cumsum(blocks["rest"])]),
    }
    fields = {name: TABLES[name].fields[name] for name in values}
    return {name: encode(field, np.asarray(values[name], field.dtype)) for name, field in fields.items()}


def _copy_blocks(
    pieces: Sequence[tuple[Path, Summary]], datasets: Mapping[str, Appender], n_blocks: int
) -> NDArray[np.uint64]:
    """Returns the checksums of the blocks."""
    checksums = np.empty((n_blocks, len(PARTS)), np.uint64)
    n_frames = n_hits = 0
    datasets["offsets"].append(np.zeros(1, np.int64))
    for number, block in enumerate(block for piece in pieces for block in read_piece(*piece)):
        shares = block._asdict()
        shares["offsets"] = np.concatenate([[0], block.ends]) + n_hits
        shares["bright_frame"] = np.arange(n_frames, n_frames + len(block.ends) * (block.kind == BRIGHT))
        checksums[number] = [xxh3_64_intdigest(shares[name]) for name in PARTS]
        shares["offsets"] = shares["offsets"][1:]
        for name in PARTS:
            datasets[name].append(shares[name])
        n_frames, n_hits = n_frames + len(block.ends), n_hits + len(block.pixel)
    return checksums


def verify(path: str, item: Item) -> None:
    """Restores one file from the archive on disk, and compares every byte with the raw file read again."""
    room, position = np.empty(MAX_BLOCK_BYTES, np.uint8), 0
    with open_blocks(path) as blocks, open_slots(item.file) as raw:
        member = blocks.index.members[item.name]
        head = raw.fill(room[: min(HEAD_BYTES, item.file.size)], 0)
        same = same_bytes(head, blocks.index.heads[member.number, : len(head)])
        for chunk in Original(blocks, member).checked_chunks():
            same = same and same_bytes(chunk, raw.fill(room[: len(chunk)], position))
            position += len(chunk)
    if not same or position != item.file.size:
        raise KelpieError(f"The archived {item.file.path} reads back wrong.")
