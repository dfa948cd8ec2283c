"""Reads an archive's blocks, each against its checksum, and makes the original bytes of them."""

import os
import sys
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from kelpiex._archive import kernels
from kelpiex._archive.index import Index, Member, Part, damaged, index_of, stamp_of, unreadable
from kelpiex._archive.layout import BRIGHT, LISTED, MAX_BLOCK_BYTES, REPLAY
from kelpiex._camera.frame import FRAME_BYTES, MAX_CODE, SATURATED, WIRE_WORD, WORDS, is_idle
from kelpiex._camera.reader import RawFile, SlotReader
from kelpiex._camera.replay import BLOCK
from kelpiex._util.errors import KelpieError

Bytes = NDArray[np.uint8]
REPLAY_DISTANCE = BLOCK * FRAME_BYTES
_KEPT_BLOCKS = 3  # comparing a tail with its original goes to and fro


class ArchivedFile(RawFile):
    """A raw file in an archive. Its path is the archive's, followed by its name."""

    __slots__ = ()

    @property
    def stored_in(self) -> str:
        return self.path.rpartition(os.sep)[0]

    def member_of(self, index: Index) -> Member:
        member = index.members.get(self.path.rpartition(os.sep)[2])
        if member is None or (member.size, member.mtime_ns, member.held) != (self.size, self.mtime_ns, True):
            raise KelpieError(f"{self.path} changed after the run was opened. Open the run again.")
        return member

    @contextmanager
    def opened(self) -> Iterator[SlotReader]:
        with open_blocks(self.stored_in) as blocks:
            yield SlotReader(self, Original(blocks, self.member_of(blocks.index)))  # type: ignore[arg-type]

    def damage(self) -> str:
        """Reads all of the file's blocks, and says why one of them is lost, if one is."""
        try:
            with open_blocks(self.stored_in) as blocks:
                blocks.require_sound(self.member_of(blocks.index))
        except KelpieError as error:
            return f"{self.path} is lost. {error}"
        return ""


def archived_file(index: Index, name: str) -> ArchivedFile:
    member = index.members[name]
    return ArchivedFile(f"{index.path}{os.sep}{name}", member.size, member.mtime_ns)


def content_of(file: RawFile) -> bytes:
    """Returns the bytes of a small file, which may lie in an archive."""
    with file.opened() as reader:
        return reader.fill(np.empty(file.size, np.uint8), 0).tobytes()


@contextmanager
def open_blocks(path: str) -> Iterator["Blocks"]:
    try:
        stream = open(path, "rb", buffering=0)  # noqa: SIM115 (errors of the caller's block are not ours)
    except OSError as error:
        raise unreadable(path, error) from error
    with stream:
        yield Blocks(stream, index_of(path, stamp_of(os.fstat(stream.fileno()))))


class Blocks:
    """Reads blocks against their checksums. Only `starts` checks that the pixels of `part` are possible."""

    def __init__(self, stream: FileIO, index: Index) -> None:
        self._stream, self.index = stream, index
        self.used_spare = False

    def part(self, name: str, first: int, stop: int, room: Bytes | None = None) -> NDArray[Any]:
        """Returns the share of these blocks in one large dataset, flat, and in `room` if it fits."""
        part = self.index.parts[name]
        shared = part.row_bytes * (name == "offsets")  # a block's last offset is the next one's first
        start, *ends = (part.edges[first : stop + 1] * part.row_bytes).tolist()
        size = ends[-1] - start + shared
        data = room[:size] if room is not None and len(room) >= size else np.empty(size, np.uint8)
        view = data.data
        fault, low = self._fill(view, part, start), 0
        for block, (end, checksum) in enumerate(zip(ends, part.checksums[first:stop].tolist(), strict=True)):
            share = view[low : end - start + shared]
            if xxh3_64_intdigest(share) != checksum:
                spare = self.index.spares.get((name, first + block), b"")
                if len(spare) != len(share) or xxh3_64_intdigest(spare) != checksum:
                    cause = f"{name} does not match its checksum in block {first + block}"
                    raise fault or damaged(self.index.path, cause)
                share[:], self.used_spare = spare, True
            low = end - start
        return data.view(part.dtype)

    def _fill(self, view: memoryview, part: Part, start: int) -> KelpieError | None:
        """Reads a dataset's bytes from `start` on. What cannot be read is zeroed, and the cause returned."""
        try:
            while len(view):
                stretch = bisect_right(part.starts, start) - 1
                position = part.positions[stretch] + start - part.starts[stretch]
                if not (n_read := self._read_at(position, view[: part.starts[stretch + 1] - start])):
                    view[:] = bytes(len(view))
                    return damaged(self.index.path, "it is cut short")
                view, start = view[n_read:], start + n_read
        except OSError as error:
            view[:] = bytes(len(view))
            return unreadable(self.index.path, error)
        return None

    def _read_at(self, position: int, into: memoryview) -> int:
        if sys.platform != "win32":  # one call of the system, since each hands the GIL to another thread
            return os.preadv(self._stream.fileno(), [into], position)
        self._stream.seek(position)
        return self._stream.readinto(into)

    def require_sound(self, member: Member) -> None:
        """Tests the checksums of a file's blocks, which is several times quicker than restoring it."""
        room = np.empty(MAX_BLOCK_BYTES, np.uint8)
        for name, part in self.index.parts.items():
            shares = np.diff(part.edges[member.first_block : member.stop_block + 1])
            for block in (member.first_block + np.flatnonzero(shares)).tolist():
                self.part(name, block, block + 1, room)

    def starts(self, first: int, stop: int, pixel: NDArray[np.int16], offsets: Any = None) -> Any:
        """Returns where each frame's hits start in `pixel`, which is checked with them.

        The part `offsets` is used up, if it has been read already.
        """
        starts = self.part("offsets", first, stop) if offsets is None else offsets
        starts -= self.index.parts["pixel"].edges[first]
        if not kernels.hits_fit(starts, pixel.view(np.uint16)):
            raise damaged(self.index.path, f"offsets and pixel describe no frames from block {first} on")
        return starts

    def values(self, first: int, stop: int, room: Bytes | None = None) -> NDArray[np.int16]:
        values = self.part("value", first, stop, room)
        if not kernels.values_fit(values, SATURATED if self.index.counts else MAX_CODE):
            raise damaged(self.index.path, f"value is out of range from block {first} on")
        return values

    def rest(self, block: int, size: int) -> Bytes:
        packed = self.part("rest", block, block + 1).data
        try:
            if zstandard.frame_content_size(packed) == size:
                return np.frombuffer(zstandard.ZstdDecompressor().decompress(packed), np.uint8)
        except zstandard.ZstdError:
            pass
        raise damaged(self.index.path, f"the rest of block {block} cannot be unpacked")


class Original:
    """Rebuilds the bytes of one archived file, and gives them as a stream."""

    def __init__(self, blocks: Blocks, member: Member) -> None:
        self._blocks, self._member, self._index = blocks, member, blocks.index
        edges = self._index.byte_edges[member.first_block : member.stop_block + 1]
        self._edges = edges - edges[0]
        self._position = 0
        self._kept: dict[int, Bytes] = {}

    def seek(self, position: int) -> None:
        self._position = position

    def readinto(self, buffer: Any) -> int:
        into = np.frombuffer(buffer, np.uint8)[: max(0, self._member.size - self._position)]
        self._copy(into, self._position, replayed=False)
        self._position += len(into)
        return len(into)

    def checked_chunks(self) -> Iterator[Bytes]:
        """Yields the whole file and tests all that the archive says of it. Each chunk reuses one buffer."""
        digest, room = xxh3_64(), np.empty(MAX_BLOCK_BYTES, np.uint8)
        for own, block in enumerate(range(self._member.first_block, self._member.stop_block)):
            chunk = room[: self._edges[own + 1] - self._edges[own]]
            self._decode(block, chunk)
            if self._index.kinds[block] <= BRIGHT:
                self._require_labels(block, chunk.view(WIRE_WORD).reshape(-1, WORDS))
            digest.update(chunk.data)
            yield chunk
        if digest.intdigest() != self._member.checksum:
            raise damaged(
                self._index.path, f"its file number {self._member.number} does not match its checksum"
            )

    def _require_labels(self, block: int, words: NDArray[np.uint32]) -> None:
        index, span = self._index, (block, block + 1)
        idle = is_idle(words)
        fits = np.array_equal(self._blocks.part("idle", *span), idle)
        fits &= idle.sum() == index.idle_edges[block + 1] - index.idle_edges[block]
        if index.kinds[block] == BRIGHT:
            frames = np.arange(*index.parts["offsets"].edges[block : block + 2])
            fits &= np.array_equal(self._blocks.part("bright_frame", *span), frames)
            self._blocks.starts(*span, np.empty(0, np.int16))
        if not fits:
            raise damaged(index.path, f"the labels of block {block} do not fit its frames")

    def _copy(self, into: Bytes, position: int, *, replayed: bool) -> None:
        while len(into):
            own = int(self._edges.searchsorted(position, "right")) - 1
            start, stop = self._edges[own : own + 2].tolist()
            block, n = self._member.first_block + own, min(len(into), stop - position)
            if self._index.kinds[block] == REPLAY:
                if replayed or position < REPLAY_DISTANCE:
                    raise damaged(self._index.path, f"block {block} replays nothing")
                self._copy(into[:n], position - REPLAY_DISTANCE, replayed=True)
            elif n == stop - start and block not in self._kept and not into.ctypes.data % 4:
                self._decode(block, into[:n])
            else:
                into[:n] = self._keep(block, stop - start)[position - start :][:n]
            into, position = into[n:], position + n

    def _keep(self, block: int, size: int) -> Bytes:
        if block not in self._kept:
            spare = self._kept.pop(next(iter(self._kept))) if len(self._kept) == _KEPT_BLOCKS else None
            room = spare if spare is not None and len(spare) == size else np.empty(size, np.uint8)
            self._decode(block, room)
            self._kept[block] = room
        return self._kept[block]

    def _decode(self, block: int, into: Bytes) -> None:
        blocks, kind, span = self._blocks, self._index.kinds[block], (block, block + 1)
        if kind == LISTED:
            words = into.view(np.uint32)
            if np.ptp(self._index.parts["rest"].edges[block : block + 2]):
                kernels.join_planes(blocks.rest(block, len(into)).reshape(4, -1), words)
            else:
                into.fill(0)
            pixel = blocks.part("pixel", *span)
            hits = blocks.starts(*span, pixel), pixel, blocks.values(*span)
            kernels.toggle_hits(words.reshape(-1, WORDS), *hits, self._index.counts)
        elif kind == BRIGHT:
            blocks.part("bright_bytes", *span, into)
        elif kind == REPLAY:
            self._copy(into, int(self._edges[block - self._member.first_block]), replayed=False)
        else:
            into[:] = blocks.rest(block, len(into))
