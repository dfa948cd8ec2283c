"""Reads the slots of one file, and only if it is still the file that was opened."""

import mmap
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import FRAME_BYTES, WIRE_WORD, WORDS
from kelpiex._util.errors import KelpieError


class RawFile(NamedTuple):
    path: str
    size: int
    mtime_ns: int
    offset: int = 0  # where the frames start
    nframes: int = 0
    # The slot from which the file must be a replay; None where its tail is not to be confirmed.
    replay_from: int | None = None

    @property
    def slots(self) -> int:
        return (self.size - self.offset) // FRAME_BYTES

    def damage(self) -> str:
        """Returns why the file is lost, if it is. Only a file in an archive has the checksums to tell."""
        return ""

    @contextmanager
    def opened(self) -> Iterator["SlotReader"]:
        """Opens the file, and raises if it has changed. `ArchivedFile` overrides this."""
        try:
            with open(self.path, "rb") as stream:
                _require_unchanged(self, stream, "after the run was opened")
                yield SlotReader(self, stream)
                _require_unchanged(self, stream, "while it was being read")
        except OSError as error:
            raise KelpieError(
                f"Cannot read {self.path}: {error.strerror}. It was there when the run was opened. "
                "Check that it still is, and that every worker sees it under this path."
            ) from error


def word_buffer(n_frames: int) -> NDArray[np.uint32]:
    """Starts on a page, where the system copies from its cache much faster."""
    memory = np.empty(n_frames * FRAME_BYTES + mmap.PAGESIZE, np.uint8)
    start = -memory.ctypes.data % mmap.PAGESIZE
    return memory[start : start + n_frames * FRAME_BYTES].view(WIRE_WORD).reshape(n_frames, WORDS)


class SlotReader:
    def __init__(self, file: RawFile, stream: BufferedReader) -> None:
        self.file, self._stream, self._position = file, stream, 0

    def fill(self, into: NDArray[Any], position: int) -> NDArray[Any]:
        """Fills an array with the file's bytes from `position` on."""
        if position != self._position:  # each call of the system hands the GIL to another thread
            self._stream.seek(position)
        if self._stream.readinto(into.data) != into.nbytes:
            raise KelpieError(f"{self.file.path} shrank while it was being read. Open the run again.")
        self._position = position + into.nbytes
        return into

    def read_into(self, words: NDArray[np.uint32], start: int) -> NDArray[np.uint32]:
        return self.fill(words, self.file.offset + start * FRAME_BYTES)

    def read(self, start: int, stop: int) -> NDArray[np.uint32]:
        return self.read_into(np.empty((stop - start, WORDS), WIRE_WORD), start)


def _require_unchanged(file: RawFile, stream: BufferedReader, when: str) -> None:
    status = os.fstat(stream.fileno())
    if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
        change = f"from {file.size:,} to {status.st_size:,} bytes"
        raise KelpieError(
            f"{file.path} changed {when} "
            f"({change if status.st_size != file.size else 'it was written again'}). "
            "Open the run again once nothing writes to it, or with growing=True."
        )


def open_slots(file: RawFile) -> AbstractContextManager[SlotReader]:
    return file.opened()
