"""Reads what the name, the header and the record of one raw file say about it."""

import os
from functools import lru_cache
from typing import NamedTuple

from kelpiex._camera.folder import Folder
from kelpiex._camera.frame import FRAME_BYTES
from kelpiex._camera.header import Header, has_unused_bits_set, parse_header
from kelpiex._camera.metadata import Record
from kelpiex._camera.names import Name
from kelpiex._camera.reader import RawFile
from kelpiex._camera.settings import Options, Settings, Setup
from kelpiex._util.errors import KelpieError


class Entry(NamedTuple):
    """One file, with all that is said about it."""

    file: RawFile
    name: Name
    header: Header | None
    record: Record | None
    unreadable: str | None = None
    unused_bits_set: bool = False
    reruns_since: int = 0  # above 0, a later acquisition has overwritten other files of its run

    @property
    def program(self) -> str | None:
        return (self.header and self.header.program) or self.name.program

    @property
    def written_s(self) -> float:
        return self.file.mtime_ns / 1e9

    @property
    def is_short(self) -> bool:
        return self.file.size < max((self.record and self.record.nframes) or 0, 1) * FRAME_BYTES

    @property
    def setup(self) -> Setup:
        if self.header and any(self.header.setup):
            return self.header.setup
        return self.record.setup if self.record else Setup()

    @property
    def start_time(self) -> int | None:
        return next(
            (said.start_time for said in (self.header, self.record) if said and said.start_time), None
        )

    @property
    def run_id(self) -> str | None:
        return next((said.run_id for said in (self.header, self.record) if said and said.run_id), None)

    def statements(self, options: Options) -> dict[str, Settings]:
        """Returns the settings that each source states. The source that overrules the others comes first."""
        header = self.header.settings if self.header else Settings()
        shutter_s = options.settings.shutter_s or header.shutter_s
        return {
            "argument": options.settings,
            "header": header,
            "metadata.json": self.record.settings_under(shutter_s) if self.record else Settings(),
        }


def unopened(folder: Folder, filename: str, name: Name, header_option: bool | None) -> Entry:
    """Returns an entry with only the size and time, for a file that the camera may be writing."""
    try:
        return Entry(folder.file(filename), name, None, None)
    except OSError:
        return inspect(folder, filename, name, header_option)


def opened(entry: Entry, header_option: bool | None) -> Entry:
    """Completes an `unopened` entry. A growing run is listed again and again, and each file opened once."""
    found = _inspect_once(entry.file, entry.name, header_option)
    if found.unreadable:
        found = _inspect_on_disk(entry.file.path, entry.name, header_option)
    return found._replace(record=entry.record)


@lru_cache(maxsize=2**14)
def _inspect_once(file: RawFile, name: Name, header_option: bool | None) -> Entry:
    found = _inspect_on_disk(file.path, name, header_option)
    # If the file has changed since it was found finished, reading it must fail.
    return found._replace(file=file._replace(offset=found.file.offset))


def _inspect_on_disk(path: str, name: Name, header_option: bool | None) -> Entry:
    folder, filename = os.path.split(path)
    return inspect(Folder(folder, [filename]), filename, name, header_option)


def inspect(folder: Folder, filename: str, name: Name, header_option: bool | None) -> Entry:
    """Reads a file's size, time and header. Its record depends on the other files, and is added later."""
    try:
        file, start = folder.head(filename)
    except OSError as error:
        path = folder.path_of(filename)
        problem = f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        return Entry(RawFile(path, 0, 0), name, None, None, problem)
    try:
        header = parse_header(file.path, start, file.size, expected=header_option) if start else None
    except KelpieError as error:
        return Entry(file, name, None, None, str(error))
    if header:
        return Entry(file._replace(offset=header.length), name, header, None)
    return Entry(file, name, None, None, None, header_option is None and has_unused_bits_set(start))
