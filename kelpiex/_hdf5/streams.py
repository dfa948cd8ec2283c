"""Streams for HDF5, with which a full disk, Ctrl-C or damage ends in an exception, not a crash or a hang."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from kelpiex._util.interrupts import stop_if_asked, uninterrupted

_SLAB_BYTES = 2**24
_HEAP_START = b"GCOL\1"
_HEAP_OBJECT = struct.Struct("<H6xQ")  # its number and size; the heap's own header has its size there too


@contextmanager
def new_hdf5(path: Path, **options: Any) -> Iterator[h5py.File]:
    """A failed write or Ctrl-C is raised by the next `stop_if_asked()`, or once the file is closed."""
    # Through a Python file, HDF5 takes no lock, which some network drives would refuse.
    with (
        uninterrupted() as errors,
        open(path, "w+b", buffering=0) as stream,
        h5py.File(_NeverFailing(stream, errors), "w", **options) as file,
    ):
        yield file


def fill(dataset: h5py.Dataset, values: Any) -> None:
    """`dataset[...] = values`, in slabs of whole chunks, between which it can stop."""
    values = np.asarray(values)
    if values.nbytes <= _SLAB_BYTES:
        slabs: Any = [...] if values.size else []
    elif dataset.chunks:
        slabs = dataset.iter_chunks()
    else:
        step = max(1, _SLAB_BYTES * len(values) // values.nbytes)
        slabs = (slice(start, start + step) for start in range(0, len(values), step))
    for slab in slabs:
        stop_if_asked()
        dataset[slab] = np.asarray(values[slab], order="C")


class HeapCheckingReader(io.BufferedReader):
    """HDF5 keeps text in heaps that have no checksum, and loops for ever in one that has a run of zeros.

    Such a heap is handed over without its signature, which HDF5 reports as an error.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(io.FileIO(path))

    def readinto(self, buffer: Any) -> int:
        n_read, into = super().readinto(buffer), memoryview(buffer).cast("B")
        if n_read >= _HEAP_OBJECT.size and into[: len(_HEAP_START)] == _HEAP_START:
            size = min(_HEAP_OBJECT.unpack_from(into)[1], os.fstat(self.fileno()).st_size)
            self.seek(-n_read, os.SEEK_CUR)
            if not _can_be_walked(self.read(size)):
                into[0] = 0
        return n_read


def _can_be_walked(heap: bytes) -> bool:
    position = _HEAP_OBJECT.size
    while position + _HEAP_OBJECT.size <= len(heap):
        number, size = _HEAP_OBJECT.unpack_from(heap, position)
        step = _HEAP_OBJECT.size + size + -size % 8 if number else size  # number 0 is the free space
        if not 0 < step <= len(heap) - position:
            return False
        position += step
    return True


class _NeverFailing(io.RawIOBase):
    """An exception in a callback corrupts HDF5's state.

    So the first is put aside, and later writes are kept in memory, where HDF5 can read them back.
    """

    def __init__(self, stream: io.FileIO, errors: list[BaseException]) -> None:
        self._stream, self._errors = stream, errors
        self._failed = False
        self._unwritten: list[tuple[int, bytes]] = []
        self._position = self._size = 0

    def _put_aside(self, error: OSError) -> None:
        self._failed = True
        self._errors.append(error.with_traceback(None))  # its frames point into HDF5's buffers

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        try:
            self._stream.truncate(self._size)
        except OSError as error:
            self._put_aside(error)
        return self._size

    def write(self, buffer: Any) -> int:
        data = rest = memoryview(buffer).cast("B")
        try:
            self._stream.seek(self._position)
            while rest and not self._failed:
                rest = rest[self._stream.write(rest) :]
        except OSError as error:
            self._put_aside(error)
        if self._failed:
            self._unwritten.append((self._position, bytes(data)))
        self._position += len(data)
        self._size = max(self._size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        into, start = memoryview(buffer).cast("B"), self._position
        stored = b""
        try:
            self._stream.seek(start)
            stored = self._stream.read(len(into))
        except OSError as error:
            self._put_aside(error)
        into[:] = stored.ljust(len(into), b"\0")
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(start + len(into), offset + len(data))
            if low < high:
                into[low - start : high - start] = data[low - offset : high - offset]
        self._position += len(into)
        return len(into)
