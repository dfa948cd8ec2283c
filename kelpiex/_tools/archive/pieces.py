"""Packs one raw file into a piece. Pieces outlast an interrupted command, and are joined into the archive."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import zstandard
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_128_hexdigest

from kelpiex._archive import kernels
from kelpiex._archive.layout import BRIGHT, LISTED, MAX_BLOCK_BYTES, OTHER, REPLAY
from kelpiex._archive.reader import REPLAY_DISTANCE, Bytes
from kelpiex._camera.frame import FRAME_BYTES, PIXELS, WIRE_WORD, WORDS, is_idle
from kelpiex._camera.names import ARCHIVE_ENDING
from kelpiex._camera.reader import RawFile, SlotReader, open_slots, word_buffer
from kelpiex._camera.replay import contradiction
from kelpiex._tiles.raw import PIXEL_AT, SPARE, list_hits
from kelpiex._util.permissions import Access
from kelpiex._util.version import __version__

PIECES_ENDING = f"{ARCHIVE_ENDING}.pieces"  # of the hidden folder beside an archive that is being made
# Past this share of the frames' size, a list saves little and is much slower to sum.
_LIST_SHARE = 0.75
_HIT_BYTES = 4
_BLOCK_FRAMES = MAX_BLOCK_BYTES // FRAME_BYTES
_ROW = np.dtype([(name, "<i8") for name in ("kind", "size", "hits", "idle", "rest")])
_END = np.dtype([(name, "<u8") for name in ("n_blocks", "checksum", "tail_confirmed")])
_NO_HITS = np.empty(0, np.int16)


class Block(NamedTuple):
    kind: int
    size: int
    ends: NDArray[np.int64] = np.empty(0, np.int64)  # of each frame's hits
    pixel: NDArray[np.int16] = _NO_HITS
    value: NDArray[np.int16] = _NO_HITS
    idle: NDArray[np.bool_] = np.empty(0, bool)
    bright_bytes: Bytes = np.empty(0, np.uint8)
    rest: Bytes = np.empty(0, np.uint8)


class Summary(NamedTuple):
    blocks: NDArray[Any]  # a row of _ROW each
    checksum: int
    tail_confirmed: bool


def piece_name(file: RawFile, counts: bool) -> str:
    return xxh3_128_hexdigest(ascii((__version__, file[:5], counts)).encode())


def write_piece(file: RawFile, counts: bool, path: Path, access: Access) -> None:
    """Packs any file. Its first `nframes` frames are listed, and all its other bytes are compressed."""
    partial = path.with_name(f"{path.name}.{uuid4().hex[:12]}")
    packer, rows = _Packer(counts), []
    access.create(partial)
    with open(partial, "wb") as stream:
        for block in packer.blocks(file):
            stream.writelines(array.data for array in block[2:])
            rows.append((block.kind, block.size, len(block.pixel), block.idle.sum(), len(block.rest)))
        stream.write(np.array(rows, _ROW).tobytes())
        stream.write(np.array((len(rows), packer.digest.intdigest(), packer.tail_confirmed), _END).tobytes())
    os.replace(partial, path)


def summary_of(path: Path) -> Summary | None:
    """Returns a piece's summary, or None unless the piece is there and whole.

    Its content is tested when the archive is verified.
    """
    try:
        with open(path, "rb") as stream:
            size = stream.seek(-_END.itemsize, os.SEEK_END)
            n_blocks, checksum, confirmed = np.frombuffer(stream.read(), _END)[0].tolist()
            payload = stream.seek(size - n_blocks * _ROW.itemsize)
            rows = np.frombuffer(stream.read(n_blocks * _ROW.itemsize), _ROW)
    except (OSError, ValueError, OverflowError):
        return None
    whole = payload == sum(_lengths(row) @ _ITEM_BYTES for row in rows.tolist())
    return Summary(rows, checksum, bool(confirmed)) if whole else None


_DTYPES = [array.dtype for array in Block(OTHER, 0)[2:]]
_ITEM_BYTES = np.array([dtype.itemsize for dtype in _DTYPES])


def _lengths(row: tuple[int, ...]) -> Any:
    kind, size, hits, _, rest = row
    frames = size // FRAME_BYTES * (kind <= BRIGHT)
    return frames, hits, hits, frames, size * (kind == BRIGHT), rest


def read_piece(path: Path, summary: Summary) -> Iterator[Block]:
    with open(path, "rb") as stream:
        for row in summary.blocks.tolist():
            sizes = zip(_lengths(row), _DTYPES, strict=True)
            yield Block(*row[:2], *(np.frombuffer(stream.read(n * t.itemsize), t) for n, t in sizes))


class _Packer:
    def __init__(self, counts: bool) -> None:
        self.digest, self.tail_confirmed, self._counts = xxh3_64(), False, counts
        self._room, self._spare = word_buffer(2 * _BLOCK_FRAMES).view(np.uint8).reshape(2, -1)
        self._hits = np.empty((2, _BLOCK_FRAMES * PIXELS + SPARE), np.int16)
        self._compressor = zstandard.ZstdCompressor(level=1)

    def blocks(self, file: RawFile) -> Iterator[Block]:
        """Yields the file's blocks. They share buffers, so each must be used before the next is taken."""
        end = file.offset + file.nframes * FRAME_BYTES
        with open_slots(file) as reader:
            confirmed = contradiction(reader, file.nframes) is None
            yield from (self._other(data) for _, data in self._chunks(reader, 0, file.offset))
            yield from (self._frames(data) for _, data in self._chunks(reader, file.offset, end))
            for start, data in self._chunks(reader, end, file.size):
                origin = start - REPLAY_DISTANCE
                in_frames = file.offset <= origin <= end - len(data)
                if in_frames and same_bytes(reader.fill(self._spare[: len(data)], origin), data):
                    yield Block(REPLAY, len(data))
                else:
                    confirmed = False
                    yield self._other(data)
        self.tail_confirmed = confirmed

    def _chunks(self, reader: SlotReader, start: int, stop: int) -> Iterator[tuple[int, Bytes]]:
        for position in range(start, stop, MAX_BLOCK_BYTES):
            data = reader.fill(self._room[: stop - position], position)
            self.digest.update(data.data)
            yield position, data

    def _compressed(self, data: Bytes) -> Bytes:
        return np.frombuffer(self._compressor.compress(data.data), np.uint8)

    def _other(self, data: Bytes) -> Block:
        return Block(OTHER, len(data), rest=self._compressed(data))

    def _frames(self, data: Bytes) -> Block:
        words = data.view(np.uint32).reshape(-1, WORDS)
        starts = np.empty(len(words) + 1, np.int64)
        n_hits = list_hits(words, self._counts, PIXEL_AT, starts, *self._hits)
        empty, idle = starts[1:] == starts[:-1], np.zeros(len(words), bool)
        idle[empty] = is_idle(words[empty].view(WIRE_WORD))
        room = _LIST_SHARE * len(data) - _HIT_BYTES * n_hits
        if room > 0:
            pixel, value = self._hits[:, :n_hits]
            block = Block(LISTED, len(data), starts[1:], pixel, value, idle)
            kernels.toggle_hits(words, starts, pixel, value, self._counts)
            if not np.bitwise_or.reduce(data.view(np.uint64)):
                return block
            kernels.split_planes(words.ravel(), self._spare[: len(data)].reshape(4, -1))
            if len(rest := self._compressed(self._spare[: len(data)])) < room:
                return block._replace(rest=rest)
            kernels.toggle_hits(words, starts, pixel, value, self._counts)
        return Block(BRIGHT, len(data), np.zeros(len(words), np.int64), idle=idle, bright_bytes=data)


def same_bytes(first: Bytes, second: Bytes) -> bool:
    wide = np.uint8 if len(first) % 8 else np.uint64
    return np.array_equal(first.view(wide), second.view(wide))
