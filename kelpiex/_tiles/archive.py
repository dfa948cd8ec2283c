"""Reads tiles from an archive's list of hits, without rebuilding the frames."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from numpy import uint16, uint32, uint64
from numpy.typing import NDArray

from kelpiex._archive.index import Member
from kelpiex._archive.reader import ArchivedFile, Blocks, Bytes, open_blocks
from kelpiex._camera.blocks import TILE
from kelpiex._camera.frame import PIXELS
from kelpiex._camera.replay import open_frames
from kelpiex._compat.numba_internals import Array, brief_kernel, count_bits, kernel, trailing_zeros
from kelpiex._physics.sensor.bursts import FEWEST_EQUAL, suspects_in
from kelpiex._tiles.hits import Hits, Pixels
from kelpiex._tiles.raw import RawReader
from kelpiex._tiles.tile import Flags, PixelSums, Stretch

# A tile of this many hits stays in the processor's cache.
_TILE_HITS = 2**18
_LONGEST_TILE = 16 * TILE


class ArchiveReader:
    def __init__(self, counts: bool, lookahead: int) -> None:
        self.length, self.counts, self._lookahead = TILE, counts, lookahead
        self._raw: RawReader | None = None
        self._rooms: dict[object, Bytes] = {}
        self._archive, self._blocks = ExitStack(), dict[str, Blocks]()

    def _blocks_of(self, path: str) -> Blocks:
        """The last archive stays open, since it holds the next file too."""
        if path not in self._blocks:
            self.close()
            self._blocks[path] = self._archive.enter_context(open_blocks(path))
        return self._blocks[path]

    def close(self) -> None:
        self._blocks.clear()
        self._archive.close()

    @contextmanager
    def opened(self, file: ArchivedFile) -> Iterator[Callable[[int, int], Stretch]]:
        blocks = self._blocks_of(file.stored_in)
        member = file.member_of(blocks.index)
        same_frames = file.offset == member.frames_offset and file.nframes <= member.n_frames
        if member.all_listed and same_frames and blocks.index.counts == self.counts:
            _confirm_tail(file, member)
            n_tiles = _TILE_HITS * member.n_frames // (TILE * member.n_hits + 1)
            self.length = min(max(n_tiles, 1) * TILE, _LONGEST_TILE)
            yield lambda first, n: _Listed(blocks, member.first_frame + first, n, self)
            return
        # Bright frames have no list, and other options than those of archiving can mean other hits.
        self._raw = self._raw or RawReader(self.counts, self._lookahead)
        self.length = self._raw.length
        with self._raw.opened(file) as read:
            yield read

    def room(self, purpose: object, size: int) -> Bytes:
        """Returns memory that all stretches use in turn, since fresh pages are slow."""
        if purpose not in self._rooms or len(self._rooms[purpose]) < size:
            self._rooms[purpose] = np.empty(size + size // 4, np.uint8)
        return self._rooms[purpose][:size]


def _confirm_tail(file: ArchivedFile, member: Member) -> None:
    if file.replay_from is not None and not (member.tail_confirmed and file.nframes == member.n_frames):
        with open_frames(file):
            pass


class _Listed(Stretch):
    """A stretch of an archive. It reads whole blocks, and of those only the datasets that are asked for."""

    def __init__(self, blocks: Blocks, first: int, n_frames: int, reader: ArchiveReader) -> None:
        self._blocks, self._reader, self._n_frames = blocks, reader, n_frames
        parts = blocks.index.parts
        frame_edges, hit_edges = parts["offsets"].edges, parts["pixel"].edges
        low = int(frame_edges.searchsorted(first, "right")) - 1
        high = int(frame_edges.searchsorted(first + n_frames))
        self._span = low, high
        self._skipped = first - frame_edges.item(low)
        self._n_read = frame_edges.item(high) - frame_edges.item(low)
        n_hits = hit_edges.item(high) - hit_edges.item(low)
        self._pixel = blocks.part("pixel", low, high, reader.room("pixel", 2 * n_hits))
        self._offsets: NDArray[np.int64] | None = None
        self._all: Hits | None = None
        self._n_lists = 0

    def hits(self, pixels: Pixels | None = None) -> Hits:
        hits = self._all = self._all or self._read()
        if pixels is None:
            return hits
        self._n_lists += 1
        room = self._reader.room(self._n_lists, 4 * len(hits.pixel))
        starts, (pixel, value) = np.empty_like(hits.starts), room.view(np.int16).reshape(2, -1)
        n = _select(hits.starts, hits.pixel.view(np.uint16), hits.value, pixels, starts, pixel, value)
        return Hits(starts, pixel[:n], value[:n])

    def suspects(self) -> tuple[Flags | None, NDArray[np.int64]]:
        idle_edges, (low, high) = self._blocks.index.idle_edges, self._span
        starts = self._read_offsets()[self._skipped : self._skipped + self._n_frames + 1]
        idle = None
        if idle_edges.item(high) > idle_edges.item(low):
            idle = self._blocks.part("idle", low, high)[self._skipped :][: self._n_frames] != 0
        if _most_hits(starts) < FEWEST_EQUAL:  # the values need not be read
            return idle, starts[:0]
        return idle, suspects_in(*self.hits(), counts=self._reader.counts)

    def _read_offsets(self) -> NDArray[np.int64]:
        if self._offsets is None:
            room = self._reader.room("offsets", 8 * self._n_read + 8)
            self._offsets = self._blocks.part("offsets", *self._span, room)
        return self._offsets

    def _read(self) -> Hits:
        blocks, room, pixel = self._blocks, self._reader.room, self._pixel
        starts = blocks.starts(*self._span, pixel, self._read_offsets())
        value = blocks.values(*self._span, room("value", pixel.nbytes))
        if self._n_read == self._n_frames:
            return Hits(starts, pixel, value)
        starts = starts[self._skipped : self._skipped + self._n_frames + 1]
        own = slice(starts[0], starts[-1])
        return Hits(starts - starts[0], pixel[own], value[own])

    def pixel_sums(self, frames: NDArray[np.int64]) -> PixelSums:
        idle_edges, (low, high) = self._blocks.index.idle_edges, self._span
        n_idle = idle_edges.item(high) - idle_edges.item(low)
        if len(frames) == self._n_read and not self._reader.counts:
            hits = np.empty(PIXELS, np.int64)
            if _count(self._pixel.view(np.uint16), hits):  # if not, `hits()` below says what is wrong
                return PixelSums(hits, np.zeros(PIXELS, np.int64), n_idle)
        if n_idle and len(frames) < self._n_read:
            n_idle = int(np.count_nonzero(self._blocks.part("idle", low, high)[self._skipped + frames]))
        return PixelSums(*self.hits().pixel_sums(frames, PIXELS, counts=self._reader.counts), n_idle)


@brief_kernel
def _most_hits(starts: Array) -> int:
    most = 0
    for frame in range(len(starts) - 1):
        most = max(most, starts[frame + 1] - starts[frame])
    return most


@kernel
def _count(pixel: Array, hits: Array) -> bool:
    """Counts each pixel, unless one is out of range."""
    bits = uint16(0)
    for hit in range(len(pixel)):
        bits = uint16(bits | pixel[hit])
    if bits >= PIXELS:
        return False
    counted = np.zeros(PIXELS, uint32)
    for hit in range(len(pixel)):
        counted[pixel[hit]] += uint32(1)
    for each in range(PIXELS):
        hits[each] = counted[each]
    return True


@kernel
def _select(
    starts: Array,
    pixel: Array,
    value: Array,
    wanted: Array,
    new_starts: Array,
    new_pixel: Array,
    new_value: Array,
) -> int:
    """Does the work of `Hits.of_pixels` faster.

    It flags 64 hits at a time, and never walks through a frame's hits.
    """
    position, flag = np.empty(PIXELS, np.int16), np.zeros(PIXELS, uint64)
    for place, each in enumerate(wanted):
        if each >= 0:
            position[each], flag[each] = place, 1
    n_groups = len(pixel) // 64 + 1
    flags, before = np.zeros(n_groups, uint64), np.empty(n_groups, np.int64)
    for group in range(n_groups - 1):
        own, bits = pixel[64 * group : 64 * group + 64], uint64(0)
        for bit in range(64):
            bits |= flag[own[bit]] << uint64(bit)
        flags[group] = bits
    for bit, each in enumerate(pixel[64 * (n_groups - 1) :]):
        flags[-1] |= flag[each] << uint64(bit)
    n = 0
    for group in range(n_groups):
        before[group], bits = n, flags[group]
        while bits:
            hit = uint64(64 * group) + uint64(trailing_zeros(bits))
            bits &= bits - uint64(1)
            new_pixel[uint64(n)], new_value[uint64(n)] = position[pixel[hit]], value[hit]
            n += 1
    for frame in range(len(starts)):
        start = uint64(starts[frame])
        earlier = flags[start >> uint64(6)] & ((uint64(1) << (start & uint64(63))) - uint64(1))
        new_starts[frame] = before[start >> uint64(6)] + count_bits(earlier)
    return n
