"""Resolves paths as the system does, and walks a tree so that each folder is seen under one name."""

import heapq
import os
import re
from collections.abc import Iterator
from pathlib import PurePath

from kelpiex._util.errors import KelpieError, warn

RAW_ENDING = ".bin"  # a file with this ending is never overwritten
# Deleted files and snapshots, as operating systems and file servers (Synology, QNAP, NetApp) keep them.
_OF_THE_SYSTEM = re.compile(
    r"\..*|\$recycle\.bin|recycler|[#@]recycle|network trash folder|system volume information|lost\+found"
    r"|__macosx|@eadir|[#~@]snapshots?|@recently-snapshot|@gmt-[0-9.-]+",
    re.IGNORECASE | re.DOTALL,
)


def is_system_folder(name: str) -> bool:
    """Tests for a hidden folder, recycle bin or snapshot. It is not searched unless the user names it."""
    return bool(_OF_THE_SYSTEM.fullmatch(name))


def shortened(name: str, n_bytes: int) -> str:
    """Cuts a name to a number of bytes.

    File systems limit a name to 255 bytes, and a character can take four.
    """
    while len(os.fsencode(name)) > n_bytes:
        name = name[:-1]
    return name


def absolute(path: str | os.PathLike[str]) -> str:
    """Keeps the user's spelling where it can. `link/..` is the parent of the link's target."""
    path = os.path.expanduser(path)
    return os.path.realpath(path) if os.pardir in PurePath(path).parts else os.path.abspath(path)


def unlistable(error: OSError) -> KelpieError:
    return KelpieError(f"Cannot list {error.filename}: {error.strerror}. Check the path and its permissions.")


def folders_under(root: str) -> list[tuple[str, list[str]]]:
    """Returns each folder once, with the names of its files.

    Links wait until the real folders have been seen, so a link names only what lies outside `root`.
    Of several links, one to an outer folder goes first, and then one that is named like its target.
    """
    found: dict[str, tuple[str, list[str]]] = {}
    starts = [(0, False, root)]
    while starts:
        for link in _walk(heapq.heappop(starts)[-1], root, found):
            target = PurePath(os.path.realpath(link))
            heapq.heappush(starts, (len(target.parts), target.name != os.path.basename(link), link))
    return sorted(found.values(), key=lambda each: each[0].split(os.sep))


def _walk(start: str, root: str, found: dict[str, tuple[str, list[str]]]) -> Iterator[str]:
    """Adds the folders to `found`, by their real paths, and yields the links that it passes."""

    def pass_over(error: OSError) -> None:
        if error.filename == root:
            raise unlistable(error)
        warn(f"{unlistable(error)} Any runs in it are left out.")

    for folder, subfolders, filenames in os.walk(start, onerror=pass_over):
        names = [name for name in subfolders if not is_system_folder(name)]
        subfolders.clear()
        if (real := os.path.realpath(folder)) in found:
            continue
        found[real] = folder, filenames
        for name in names:
            # Unlike islink, this also knows the junctions of Windows.
            if os.path.realpath(path := os.path.join(real, name)) == path:
                subfolders.append(name)
            else:
                yield os.path.join(folder, name)
