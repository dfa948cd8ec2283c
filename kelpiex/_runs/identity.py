"""Tells whether two files, or two things made of files, are the same data.

A file stays the same when it is moved, archived, or copied to a disk that rounds its time. It is another
once it has been written again.
"""

import json
import os
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from kelpiex._camera.reader import RawFile, open_slots
from kelpiex._util.errors import KelpieError

_SAMPLE_BYTES = 8192
# FAT and zip files; HFS+ and tar; exFAT; network drives and Windows. Some round up, and some down.
_TIME_STEPS_NS = (2_000_000_000, 1_000_000_000, 10_000_000, 1_000_000, 1000, 100)


def digest(parts: Any) -> str:
    """Returns a hash of anything that JSON can hold. It is the same in every process."""
    return xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def is_same_time(first_ns: int, second_ns: int) -> bool:
    """Returns whether two file times are equal, or one is the other as a coarser disk keeps it."""
    return first_ns == second_ns or any(
        abs(first_ns - second_ns) < step and not (first_ns % step and second_ns % step)
        for step in _TIME_STEPS_NS
    )


@dataclass(frozen=True, eq=False)
class Identity:
    """A hash of some data, with the times of its files.

    The times are not hashed, so that `==` can allow for a disk that rounds them.
    """

    digest: str
    times_ns: tuple[int, ...] = ()

    @classmethod
    def of(cls, description: Any, *parts: "Identity") -> "Identity":
        """Returns the identity of something that is made of these parts, such as a run or a result."""
        times_ns = tuple(time for part in parts for time in part.times_ns)
        return cls(digest([description, [part.digest for part in parts]]), times_ns)

    @classmethod
    def parse(cls, text: str) -> "Identity":
        """Reads the text that `str` gives. Any other text gives an identity that no data has."""
        head, *times = text.split("@")
        try:
            return cls(head, tuple(map(int, times)))
        except ValueError:
            return cls(text)

    def __str__(self) -> str:
        return "@".join([self.digest, *map(str, self.times_ns)])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Identity)
            and (self.digest, len(self.times_ns)) == (other.digest, len(other.times_ns))
            and all(map(is_same_time, self.times_ns, other.times_ns))
        )

    def __hash__(self) -> int:
        return hash(self.digest)


@lru_cache(maxsize=2**16, typed=True)
def identity_of(file: RawFile) -> Identity:
    """Covers the name, the size, the time and a few frames: two cameras can write at the same time."""
    sample, samples = np.empty(min(file.size, _SAMPLE_BYTES), np.uint8), []
    with open_slots(file) as reader:
        # A short acquisition fills only the start of its file, and the very first frames may be idle.
        for position in (file.size // 32, file.size // 2):
            reader.fill(sample, min(position, file.size - len(sample)))
            samples.append(xxh3_64_intdigest(sample.data))
    return Identity(digest([os.path.basename(file.path), file.size, samples]), (file.mtime_ns,))


def identity_at(path: str) -> Identity | None:
    """Returns the identity of the raw file that is at this path now, or None."""
    try:
        status = os.stat(path)
        return identity_of(RawFile(path, status.st_size, status.st_mtime_ns))
    except (OSError, KelpieError):
        return None


def place_of(file: RawFile) -> int:
    """Returns a number for this version of the file at this path.

    It needs no read, so it names lazy arrays.
    """
    return xxh3_64_intdigest(ascii((file.path, file.size, file.mtime_ns, file.offset)).encode())
