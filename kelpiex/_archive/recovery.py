"""Writes and reads the recovery record, a second copy of an archive's tables that needs no HDF5.

It lies before the photons, in sectors of its own. So it outlasts a cut, and whichever sector is
damaged, either the record or HDF5's own copy is whole.
"""

import io
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kelpiex._archive.layout import PARTS, SECTOR, TABLES

Tables = Mapping[str, NDArray[Any]]
_SIGNATURE = b"kelpiex-archive-2-record"
_HEAD = struct.Struct(f"<{len(_SIGNATURE)}sQQ")  # then the length and the checksum of what follows
_SEARCHED_BYTES = 2**20


class Chunks(NamedTuple):
    """Where a large dataset lies in the file. One that is not chunked counts as one chunk."""

    size: int
    positions: list[int]


class Recovery(NamedTuple):
    tables: Tables
    chunks: Mapping[str, Chunks]
    spares: Mapping[tuple[str, int], bytes]  # copies of small shares, by dataset and block

    def packed(self) -> bytes:
        """Returns the record as bytes.

        Its length is a whole number of sectors, and depends on no checksum or position.
        """
        columns = list(PARTS)
        shares = [(columns.index(name), block, len(data)) for (name, block), data in self.spares.items()]
        arrays = [_plain(self.tables[name]) for name in TABLES]
        arrays += [np.array([self.chunks[name].size, *self.chunks[name].positions], "<i8") for name in PARTS]
        arrays += [
            np.array(shares, "<i8").reshape(-1, 3),
            np.frombuffer(b"".join(self.spares.values()), "u1"),
        ]
        stream = io.BytesIO()
        for array in arrays:
            np.save(stream, array)
        body = stream.getvalue()
        body += bytes(-(_HEAD.size + len(body)) % SECTOR)
        return _HEAD.pack(_SIGNATURE, len(body), xxh3_64_intdigest(body)) + body


def _plain(table: NDArray[Any]) -> NDArray[Any]:
    if table.dtype == object:
        text = table.item()
        return np.array(text.encode() if isinstance(text, str) else text)
    return table.view(table.dtype.str)  # without the labels of an enum


def read_recovery(path: str) -> Recovery | None:
    """Returns the file's recovery record, or None if it has none that matches its checksum."""
    try:
        with open(path, "rb") as stream:
            start = stream.read(_SEARCHED_BYTES).index(_SIGNATURE)
            size = stream.seek(0, io.SEEK_END)
            stream.seek(start)
            _, length, checksum = _HEAD.unpack(stream.read(_HEAD.size))
            body = stream.read(min(length, size))
        return _unpacked(io.BytesIO(body)) if xxh3_64_intdigest(body) == checksum else None
    except (OSError, ValueError, EOFError, IndexError, struct.error):
        return None


def _unpacked(stream: io.BytesIO) -> Recovery:
    tables = {name: np.load(stream) for name in TABLES}
    tables |= {name: np.array(text.item(), object) for name, text in tables.items() if text.dtype.kind == "S"}
    places = {name: np.load(stream).tolist() for name in PARTS}
    shares, data, columns = np.load(stream).tolist(), io.BytesIO(np.load(stream).tobytes()), list(PARTS)
    return Recovery(
        tables,
        {name: Chunks(numbers[0], numbers[1:]) for name, numbers in places.items()},
        {(columns[column], block): data.read(length) for column, block, length in shares},
    )
