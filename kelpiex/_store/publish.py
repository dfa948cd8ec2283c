"""Makes a file appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from kelpiex._errors import KelpieError
from kelpiex._raw.names import is_raw_name


def refuse_existing(path: str | os.PathLike[str], *, overwrite: bool) -> None:
    final = Path(path).expanduser()
    if os.path.lexists(final) and (not overwrite or is_raw_name(final.name)):
        raise _exists(final)


@contextmanager
def publishing(path: str | os.PathLike[str], *, overwrite: bool) -> Iterator[Path]:
    """Gives a path of this writer's own, and moves that file to `path` when the block succeeds."""
    final = Path(path).expanduser()
    refuse_existing(final, overwrite=overwrite)
    partial = final.with_name(f"{final.name[:200]}.{uuid4().hex[:12]}.partial")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with open(partial, "r+b") as stream:
            os.fsync(stream.fileno())
        if overwrite:
            os.replace(partial, final)
        else:
            _claim(partial, final)
    except OSError as error:
        raise KelpieError(
            f"Cannot write {final}: {os.strerror(error.errno) if error.errno else error}. Nothing there "
            "has changed. Check the folder's free space and permissions."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _claim(partial: Path, final: Path) -> None:
    try:
        os.link(partial, final)  # unlike a rename, this fails if another writer came first
    except OSError:
        if os.path.lexists(final):
            raise _exists(final) from None
        os.rename(partial, final)  # FAT and some network drives have no links


def _exists(path: Path) -> KelpieError:
    remedy = "raw files are never overwritten" if is_raw_name(path.name) else "or pass overwrite=True"
    return KelpieError(f"{path} exists. Choose another path, {remedy}.")
