"""Makes files and folders that are, from their creation on, no more open than those they are made from."""

import os
import stat
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

from kelpiex._util.errors import KelpieError

NO_GROUP = -1
_umask_lock = threading.Lock()


@dataclass(frozen=True)
class Access:
    """Who may read and write. The owner of a new file always may."""

    mode: int = 0o666
    group: int = NO_GROUP  # the group that `mode` allows more than others, if there is one

    @classmethod
    def of(cls, mode: int, group: int) -> "Access":
        members = mode >> 3 & 0o6
        others = mode & members
        return cls(0o600 | members << 3 | others, NO_GROUP if members == others else group)

    def __and__(self, other: "Access") -> "Access":
        both = Access.of(self.mode & other.mode, max(self.group, other.group))
        return both.without_group() if len({self.group, other.group} - {NO_GROUP}) > 1 else both

    def without_group(self) -> "Access":
        return Access(0o600 | (self.mode & 0o6) * 0o11)

    def create(self, path: Path) -> None:
        """Creates an empty file with these rights."""
        path.touch(self.without_group().mode, exist_ok=False)
        self._admit_group(path, self.mode)

    def make_folder(self, path: Path) -> None:
        """Creates a folder with these rights, unless it is there."""
        if not path.is_dir():
            path.mkdir(_enterable(self.without_group().mode), parents=True, exist_ok=True)
            self._admit_group(path, _enterable(self.mode))

    def _admit_group(self, path: Path, mode: int) -> None:
        """Gives the group its rights, once it is the source's group.

        The user may not belong to that group.
        """
        if self.group == NO_GROUP or sys.platform == "win32":
            return
        with suppress(OSError):
            if path.stat().st_gid != self.group:
                os.chown(path, -1, self.group)
            if (status := path.stat()).st_gid == self.group:  # some shares ignore chown
                path.chmod(mode & ~_umask() | status.st_mode & stat.S_ISGID)

    def restrict(self, path: Path) -> None:
        """Takes from an existing file the rights that this does not give."""
        with suppress(OSError):
            status = path.stat()
            allowed = self if status.st_gid == self.group else self.without_group()
            if excess := status.st_mode & 0o066 & ~allowed.mode:
                path.chmod(stat.S_IMODE(status.st_mode) & ~excess)


def _enterable(mode: int) -> int:
    return mode | (mode & 0o444) >> 2


def _umask() -> int:
    with _umask_lock:
        os.umask(mask := os.umask(0o077))
    return mask


def access_of(sources: Iterable[str | os.PathLike[str]], destination: Path) -> Access:
    """Returns the rights that all `sources` and their folders give. Those above `destination` are exempt."""
    real = {Path(os.path.realpath(source)) for source in sources}
    place = Path(os.path.realpath(destination))
    folders = {folder for parent in {path.parent for path in real} for folder in (parent, *parent.parents)}
    limits = [_limit_of(path, entered=False) for path in real]
    limits += [_limit_of(folder, entered=True) for folder in folders - {place, *place.parents}]
    return reduce(Access.__and__, limits, Access())


def _limit_of(path: Path, *, entered: bool) -> Access:
    """Returns the rights that a file or folder gives.

    A folder that is only `entered` passes on every right, or none.
    """
    try:
        status = path.stat()
    except OSError:
        return Access(0o600)
    access = Access.of((status.st_mode & 0o111) * 0o6 if entered else status.st_mode, status.st_gid)
    if access.group != NO_GROUP and sys.platform == "linux":
        with suppress(OSError):
            # With an access control list, the group's bits stand for all users that the list names.
            os.getxattr(path, "system.posix_acl_access")
            return access.without_group()
    return access


def mirror_folders(source: str | os.PathLike[str], out: Path, below: str | Path = "") -> None:
    """Creates `out` and the folders down to `out / below`, each with the rights of its counterpart in
    `source`.
    """
    for step in (*reversed(Path(below).parents), Path(below)):
        try:
            if not (out / step).is_dir():
                access_of([Path(source, step)], out / step).make_folder(out / step)
        except OSError as error:
            raise KelpieError(
                f"Cannot write to {out / step}: {error.strerror}. Choose another folder."
            ) from error
