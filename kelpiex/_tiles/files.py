"""Reads tiles on the compiled path, on which each task reads its selection of the files for itself."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from kelpiex._archive.reader import ArchivedFile
from kelpiex._tiles.archive import ArchiveReader
from kelpiex._tiles.raw import RawReader
from kelpiex._tiles.screening import FileScreen
from kelpiex._tiles.tile import Flags, FrameNumbers, Grid, Part, Parts, Stretch, Tile, cuts


class Reader(Protocol):
    """Reads one type of file, for one task."""

    @property
    def length(self) -> int:
        """The own frames of a tile."""

    def opened(self, file: Any) -> AbstractContextManager[Callable[[int, int], Stretch]]:
        """Gives a function from the first frame and the number of frames to their stretch."""

    def close(self) -> None: ...


def reader_for(file: Any, *, counts: bool, lookahead: int) -> Reader:
    return (ArchiveReader if isinstance(file, ArchivedFile) else RawReader)(counts, lookahead)


class Span(NamedTuple):
    """The selected frames of one file."""

    file: Any
    number: int  # among the Dataset's files
    frames: FrameNumbers
    sibling: Any = None  # another file of its run, which tells an unwritten file from a dark one


@dataclass(frozen=True, eq=False)
class FileSource:
    spans: tuple[Span, ...]

    @cached_property
    def token(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for file, number, frames, sibling in self.spans:
            digest.update(ascii((tuple(file), number, sibling)).encode())
            digest.update(ascii(frames).encode() if isinstance(frames, range) else frames.tobytes())
        return digest.hexdigest()

    @cached_property
    def n_frames(self) -> int:
        return sum(len(span.frames) for span in self.spans)

    def of_files(self, numbers: Collection[int]) -> "FileSource":
        """Returns the source of only these files.

        Lags never cross files, so the totals of any split of the files add up to those of all.
        """
        return FileSource(tuple(span for span in self.spans if span.number in numbers))

    def split(self, lookahead: int, frames_per_task: int) -> Parts:
        # Each task carries its own files only.
        pieces = _pieces(self.spans, lookahead, frames_per_task)
        return Parts([Part(partial(_tiles, its, lookahead)) for its in pieces])


def _pieces(spans: tuple[Span, ...], lookahead: int, per_task: int) -> Iterator[list[tuple[Span, int]]]:
    """Yields each task's spans, which reach into the look-ahead, with the number of their own frames."""
    pieces: list[tuple[Span, int]] = []
    room = per_task
    for span in spans:
        start = 0
        while start < len(span.frames):
            n_own = min(len(span.frames) - start, room)
            frames = span.frames[start : start + n_own + lookahead]
            pieces.append((span._replace(frames=frames), n_own))
            room, start = room - n_own, start + n_own
            if not room:
                yield pieces
                pieces, room = [], per_task
    if pieces:
        yield pieces


def _tiles(pieces: list[tuple[Span, int]], lookahead: int, grid: Grid) -> Iterator[Tile]:
    readers: dict[type, Reader] = {}
    with ExitStack() as stack:
        for span, n_own in pieces:
            if (kind := type(span.file)) not in readers:
                readers[kind] = reader_for(span.file, counts=grid.counts, lookahead=lookahead)
                stack.callback(readers[kind].close)
            yield from _tiles_of_span(readers[kind], span, n_own, lookahead, grid)


def _tiles_of_span(reader: Reader, span: Span, n_own: int, lookahead: int, grid: Grid) -> Iterator[Tile]:
    screen = FileScreen(span.file, span.sibling, counts=grid.counts) if grid.screened else None
    with reader.opened(span.file) as read:
        for cut in cuts(span.frames, n_own, reader.length, lookahead):
            stretch = read(cut.first, cut.n_frames)
            no_data = screen.no_data(stretch, cut.first, cut.n_frames, counts=grid.counts) if screen else None
            yield Tile(stretch, grid, span.number, *cut, no_data)


def sibling_of(file: Any, files: Sequence[Any]) -> Any:
    """Returns the first other file of its run."""
    return next((other for other in files if other.path != file.path), None)


def are_valid(file: Any, sibling: Any, start: int, stop: int, *, counts: bool) -> Flags:
    """Returns for each of these frames whether it is data, and not idle or garbage."""
    reader, screen = reader_for(file, counts=counts, lookahead=0), FileScreen(file, sibling, counts=counts)
    valid = np.ones(stop - start, bool)
    with closing(reader), reader.opened(file) as read:
        for first, n_frames, *_ in cuts(range(start, stop), stop - start, reader.length, 0):
            if no_data := screen.no_data(read(first, n_frames), first, n_frames, counts=counts):
                valid[first - start :][:n_frames] = ~(no_data.idle | no_data.garbage)
    return valid
