"""Lists and reads the files of a folder. An archive shows its own through the same few methods."""

import os
import time
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from kelpiex._camera.header import WRITTEN_LENGTH
from kelpiex._camera.reader import RawFile
from kelpiex._util.paths import unlistable


class Folder:
    """The files of one folder on disk. Its methods raise OSError."""

    def __init__(self, path: str, filenames: list[str]) -> None:
        self.path, self.filenames = path, filenames

    @staticmethod
    def on_disk(path: str) -> "Folder":
        try:
            with os.scandir(path) as found:
                return Folder(path, [item.name for item in found if not item.is_dir()])
        except OSError as error:
            raise unlistable(error) from error

    def path_of(self, filename: str) -> str:
        return os.path.join(self.path, filename)

    def file(self, filename: str) -> RawFile:
        """Returns a file's size and time without opening it."""
        status = os.stat(path := self.path_of(filename))
        return RawFile(path, status.st_size, status.st_mtime_ns)

    def head(self, filename: str) -> tuple[RawFile, bytes]:
        """Returns a file's size and time, and enough of its first bytes to read a header."""
        with open(path := self.path_of(filename), "rb", buffering=0) as stream:
            status = os.fstat(stream.fileno())
            return RawFile(path, status.st_size, status.st_mtime_ns), stream.read(WRITTEN_LENGTH)

    def content(self, filename: str) -> bytes:
        """Returns a file's bytes.

        On Windows the acquisition cannot replace a file that is open, so each version is read once.
        """
        status = os.stat(path := self.path_of(filename))
        # A file that is this new could be written again without a change of its time.
        settled = abs(time.time_ns() - status.st_mtime_ns) > 50_000_000
        read = _read_once if settled else _read_once.__wrapped__
        return read(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_alias(self, filename: str, among: Collection[str]) -> bool:
        """Tests whether a name, such as `latest.bin`, is a link to one of the files beside it."""
        if not os.path.islink(path := self.path_of(filename)):
            return False
        folder, target = os.path.split(os.path.realpath(path))
        return folder == os.path.realpath(self.path) and target != filename and target in among


@lru_cache(maxsize=16)
def _read_once(path: str, *version: int) -> bytes:
    return Path(path).read_bytes()
