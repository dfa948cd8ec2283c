"""Makes a file appear whole or not at all."""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep
from uuid import uuid4

from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import awaited, stop_if_asked
from kelpiex._util.paths import RAW_ENDING, shortened

IN_USE_PATIENCE_S = 2.0
_PARTIAL = re.compile(r"(.*)\.[0-9a-f]{12}\.partial", re.DOTALL)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DiskFull(KelpieError):
    """The next file would fail too, so a command stops at the first."""


class FileInUse(KelpieError):
    """This may pass, so a command goes on with its other work."""


def refuse_existing(path: str | os.PathLike[str], *, overwrite: bool) -> None:
    final = Path(path).expanduser()
    if os.path.lexists(final) and (not overwrite or _is_raw(final)):
        raise _exists(final)


@contextmanager
def publishing(path: str | os.PathLike[str], *, overwrite: bool) -> Iterator[Path]:
    """Gives a path of this writer's own, and moves that file to `path` when the block succeeds."""
    refuse_existing(path, overwrite=overwrite)
    with awaited():
        with partial_file(path) as partial:
            yield partial
        publish(partial, path, overwrite=overwrite)


@contextmanager
def partial_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a path of this writer's own beside `path`. If the block succeeds, that file is on the disk."""
    final = Path(path).expanduser()
    partial = final.with_name(f"{_start_of_partial(final.name)}.{uuid4().hex[:12]}.partial")
    with awaited(), _removed_on_failure(partial, final):
        final.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        stop_if_asked()
        with open(partial, "r+b") as stream:
            os.fsync(stream.fileno())


def publish(partial: Path, path: str | os.PathLike[str], *, overwrite: bool) -> None:
    """Gives the file from `partial_file` its name. Another process may have written it."""
    final = Path(path).expanduser()
    with _removed_on_failure(partial, final):
        _move(partial, final, os.replace if overwrite else _claim)
        with suppress(OSError):
            partial.unlink()


@contextmanager
def _removed_on_failure(partial: Path, final: Path) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if not isinstance(error, OSError):
            raise
        cause = os.strerror(error.errno) if error.errno else error
        message = f"Cannot write {final}: {cause}. Nothing there has changed."
        if error.errno in _FULL:
            raise DiskFull(f"{message} Make free space on the disk, or choose another.") from error
        raise KelpieError(f"{message} Check the folder's name and permissions.") from error


def _start_of_partial(name: str) -> str:
    return shortened(Path(name).stem, 200) + shortened(Path(name).suffix, 20)


def remove_partials(folder: Path, names: Collection[str]) -> None:
    """Delete what a killed command left of the files with these names."""
    with suppress(OSError):
        partials = [each for each in os.listdir(folder) if each.endswith(".partial") and each not in names]
        starts = set(map(_start_of_partial, names if partials else ()))
        for each in partials:
            if (match := _PARTIAL.fullmatch(each)) and match[1] in starts:
                (folder / each).unlink()


def _move(partial: Path, final: Path, move: Callable[[Path, Path], None]) -> None:
    """Windows, and a share that it serves, refuse while a viewer or a virus scanner has either file open."""
    deadline = monotonic() + IN_USE_PATIENCE_S
    while True:
        try:
            return move(partial, final)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EBUSY):
                raise
            if monotonic() > deadline:
                raise FileInUse(
                    f"Cannot replace {final}: it is open in another program, or read-only. "
                    "Close it there, and try again."
                ) from error
        stop_if_asked()
        sleep(0.05)


def _claim(partial: Path, final: Path) -> None:
    try:
        os.link(partial, final)  # unlike a rename, this fails if another writer came first
    except OSError:
        if os.path.lexists(final):
            raise _exists(final) from None
        os.rename(partial, final)  # FAT and some network drives have no links


def _is_raw(path: Path) -> bool:
    return path.name.lower().endswith(RAW_ENDING)


def _exists(path: Path) -> KelpieError:
    remedy = "raw files are never overwritten" if _is_raw(path) else "or pass overwrite=True"
    return KelpieError(f"{path} exists. Choose another path, {remedy}.")
