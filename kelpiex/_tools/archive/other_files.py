"""Accounts for every file below a source that belongs to no archived run: it is held, or it is named."""

import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kelpiex._camera.folder import Folder
from kelpiex._camera.metadata import FILENAMES
from kelpiex._camera.names import is_archive_name, is_raw_name
from kelpiex._camera.reader import RawFile
from kelpiex._campaign.output import LOCK
from kelpiex._tools.archive.pieces import PIECES_ENDING
from kelpiex._util.errors import KelpieWarning, first_few
from kelpiex._util.limits import readable_size
from kelpiex._util.paths import folders_under

MAX_FILE_BYTES = 20_000_000
MAX_FOLDER_BYTES = 200_000_000
_NAMED_IN_A_FOLDER = 100


class LeftOut(NamedTuple):
    path: str
    reason: str
    may_be_raw_data: bool = False


class OtherFiles(NamedTuple):
    held: dict[str, list[RawFile]]  # by folder
    left_out: list[LeftOut]


def other_files(root: str, out: Path, in_runs: Collection[str], *, all_runs: bool) -> OtherFiles:
    """Sorts the files that belong to no run into those to hold and those to name.

    `in_runs` has the paths that runs account for. Unless `all_runs`, the user has chosen among them.
    """
    result, folders = OtherFiles({}, []), folders_under(root)
    searched = {os.path.realpath(folder) for folder, _ in folders}
    for path, filenames in folders:
        folder, small = Folder(path, filenames), []
        for name in _unaccounted(folder, root, out, in_runs):
            if left_out := _why_not(folder, name, all_runs=all_runs):
                result.left_out.append(left_out)
            else:
                small.append(folder.file(name))
        room = MAX_FOLDER_BYTES
        for file in sorted(small, key=lambda file: file.size):
            room -= 0 if is_raw_name(file.path) else file.size
            if room >= 0 or is_raw_name(file.path):
                result.held.setdefault(path, []).append(file)
            else:
                reason = f"the smaller files of its folder fill the {readable_size(MAX_FOLDER_BYTES)} allowed"
                result.left_out.append(LeftOut(file.path, reason))
        with os.scandir(path) as found:
            below = [each.path for each in found if each.is_dir() and not each.name.endswith(PIECES_ENDING)]
        for each in sorted(below):
            if os.path.realpath(each) not in searched:
                result.left_out.extend(_unsearched(each))
    return result


def late_files(root: str, out: Path, known: Collection[str]) -> list[LeftOut]:
    """Returns the files that have appeared since the plan was made, as when the camera is still writing."""
    with warnings.catch_warnings(action="ignore", category=KelpieWarning):  # planning has given them
        folders = [Folder(*each) for each in folders_under(root)]
    reason = "it appeared while the command ran. Run the command again"
    return [
        LeftOut(folder.path_of(name), reason, is_raw_name(name))
        for folder in folders
        for name in _unaccounted(folder, root, out, known)
    ]


def changed_files(files: Iterable[RawFile]) -> Iterator[LeftOut]:
    """Yields the files that have been written again since the plan was made, as by a rerun."""
    reason = "it changed while the command ran. Run the command again"
    for path, size, mtime_ns in dict.fromkeys(file[:3] for file in files):
        with suppress(OSError):  # a file that is gone can lose nothing more
            status = os.stat(path)
            if (status.st_size, status.st_mtime_ns) != (size, mtime_ns):
                yield LeftOut(path, reason, is_raw_name(path) or os.path.basename(path).lower() in FILENAMES)


def _unaccounted(folder: Folder, root: str, out: Path, known: Collection[str]) -> list[str]:
    """Returns the names of the files that are neither `known` nor the command's own output."""
    here, source, out = Path(folder.path).resolve(), Path(root).resolve(), out.resolve()
    # Where the source lies inside the output folder, the archives in it are not this command's.
    is_output = here.is_relative_to(out) and (out.is_relative_to(source) or not here.is_relative_to(source))
    names = (name for name in sorted(folder.filenames) if folder.path_of(name) not in known)
    return [name for name in names if not (is_output and (is_archive_name(name) or name == LOCK))]


def _why_not(folder: Folder, name: str, *, all_runs: bool) -> LeftOut | None:
    path, is_raw = folder.path_of(name), is_raw_name(name)
    if not os.path.isfile(path):
        return LeftOut(path, "it is a broken link, or no ordinary file", is_raw)
    if is_raw and folder.is_alias(name, folder.filenames):
        return LeftOut(path, f"it is a link to {os.path.basename(os.path.realpath(path))} beside it")
    if is_raw and not all_runs:
        return LeftOut(path, "--prefix or --program did not choose it", True)
    if is_archive_name(name):
        return LeftOut(path, "it is an archive already, which you can copy as it is", True)
    try:
        size = folder.head(name)[0].size
    except OSError as error:
        return LeftOut(path, f"it cannot be read ({error.strerror})", is_raw)
    if size > MAX_FILE_BYTES and not is_raw:
        return LeftOut(path, f"it is no raw file, and larger than {readable_size(MAX_FILE_BYTES)}")
    return None


def _unsearched(folder: str) -> Iterator[LeftOut]:
    """Names the files of a folder that is hidden, belongs to the system or cannot be listed.

    A snapshot can be huge, so it stops early.
    """
    errors: list[OSError] = []
    names: list[str] = []
    has_raw = False
    for path, _, filenames in os.walk(folder, onerror=errors.append):
        names += [os.path.relpath(os.path.join(path, name), folder) for name in filenames]
        has_raw = has_raw or any(map(is_raw_name, filenames))
        if has_raw and len(names) > _NAMED_IN_A_FOLDER:
            break
    for error in errors:
        yield LeftOut(error.filename, f"the folder cannot be listed ({error.strerror})", True)
    if names:
        shown = first_few(sorted(names, key=lambda name: not is_raw_name(name)), _NAMED_IN_A_FOLDER)
        yield LeftOut(
            folder, f"the folder is hidden or belongs to the system. Among its files are {shown}", has_raw
        )
