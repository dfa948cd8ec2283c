"""Parses file names, `<prefix>_<program><index>.bin`, and those that Windows and macOS give to copies."""

import os
import re
import unicodedata
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from kelpiex._camera.programs import PROGRAMS, known_program
from kelpiex._util.paths import RAW_ENDING

NO_INDEX = -1
# While a run is being copied, an empty file is named like the run's first file with this ending.
UNFINISHED = ".unfinished"
ARCHIVE_ENDING = ".kelpie.h5"
_SCRATCH = frozenset(["live.bin", *(f"live_s{spad}c.bin" for spad in range(4))])

_INDEX = r"(?:_?(?P<index>[0-9]{1,9}))?"
_TAGGED = re.compile(
    rf"(?:(?P<prefix>.*)_)?(?P<program>{'|'.join(PROGRAMS)}){_INDEX}", re.IGNORECASE | re.ASCII | re.DOTALL
)
_UNTAGGED = re.compile(rf"(?P<prefix>.*?){_INDEX}", re.DOTALL)
# " - Copy", " - Kopie (2)", " copy 2", " (1)"
_COPY = re.compile(
    r"(?P<original>.+?)(?: - [^\W\d_]+(?: \(\d+\))?|[ _]copy(?: \d+)?| ?\(\d+\))", re.IGNORECASE
)


class Name(NamedTuple):
    prefix: str
    program: str | None
    number: int
    stray: bool = False  # a copy or a resource fork of the file that the other fields name

    @property
    def stem(self) -> str:
        return "_".join(part for part in (self.prefix, self.program) if part)


def fold_case(text: str) -> str:
    """Returns a name in the form in which names are compared.

    Windows ignores case, and macOS decomposes accents.
    """
    return unicodedata.normalize("NFC", text).casefold()


def is_raw_name(filename: str) -> bool:
    return filename.lower().endswith(RAW_ENDING)


def is_archive_name(filename: str) -> bool:
    """Tests for an archive's ending. The "._" files that macOS puts beside what it copies do not count."""
    return filename.lower().endswith(ARCHIVE_ENDING) and not os.path.basename(filename).startswith("._")


def on_disk(path: str) -> str:
    """Returns the file that holds a raw file: itself, or the archive that stands as its folder."""
    return folder if is_archive_name(folder := os.path.dirname(path)) and not os.path.isdir(folder) else path


def is_scratch(filename: str) -> bool:
    """Tests whether this is a file that the acquisition program's live view rewrites on every pass."""
    return filename.lower() in _SCRATCH


@lru_cache(2**14)  # a listing asks for each name several times
def parse_name(filename: str) -> Name:
    stem = filename[: -len(RAW_ENDING)] if is_raw_name(filename) else filename
    if stem.startswith("._"):
        return _parse_stem(stem[2:])._replace(stray=True)
    name = _parse_stem(stem)
    if name.program is None and (copy := _COPY.fullmatch(stem)):
        original = _parse_stem(copy["original"])
        if original.program or original.number != NO_INDEX:
            return original._replace(stray=True)
    return name


def _parse_stem(stem: str) -> Name:
    match = _TAGGED.fullmatch(stem) or _UNTAGGED.fullmatch(stem)
    assert match, "_UNTAGGED matches any text"
    program = known_program(match.groupdict().get("program", ""))
    return Name(match["prefix"] or "", program, int(match["index"] or NO_INDEX))


def matches(pattern: str, name: str) -> bool:
    """Returns whether the name of a run, such as `bias_scan/DCR_19V_S0C`, fits a pattern with * and ?.

    Brackets are literal and case is ignored. Without a slash, the run may lie in any folder.
    """
    pattern = fold_case(pattern).replace("\\", "/").replace("[", "[[]")
    subject = name if "/" in pattern else name.rpartition("/")[2]
    return fnmatchcase(fold_case(subject), pattern.removeprefix("./"))
