"""Keeps what was read and drawn for a page in a folder beside it, so that only changed runs are redone."""

import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import matplotlib
import numpy as np
from pydantic import TypeAdapter
from xxhash import xxh3_128, xxh3_128_digest

from kelpiex._hdf5.publish import publishing
from kelpiex._results.catalog_layout import WORKING
from kelpiex._runs.identity import digest
from kelpiex._util.errors import KelpieError
from kelpiex._util.permissions import access_of

_Item = TypeVar("_Item")
_OURS = re.compile(r"[0-9a-f]{32}\.drawn")
_CHECKSUM_BYTES = 16
_CHUNK_BYTES = 2**20


class Cache:
    """A file holds a checksum and JSON. The checksum also covers the key and the code of kelpiex.

    So a file that is damaged, or was made from other data or by another release, is never used. It is not
    a pickle, which would let whoever can write to a shared folder run code.
    """

    def __init__(self, page: Path) -> None:
        self._folder = page.parent / WORKING / f"report-{digest(page.name)[:8]}"
        self._used: set[str] = set()

    def get(self, key: Any, sources: Mapping[Path, object], type: Any, make: Callable[[], _Item]) -> _Item:
        """What `make` gave for this key before, or gives now. Only readers of `sources` can read it.

        `sources` has the stamp that each file had before the key was made from it.
        """
        name, access = self.keep(key), access_of(sources, self._folder)
        path = self._folder / name
        with suppress(OSError, ValueError):
            stored = path.read_bytes()
            text = stored[_CHECKSUM_BYTES:]
            if stored[:_CHECKSUM_BYTES] == xxh3_128_digest(name.encode() + text):
                access.restrict(path)
                return _adapter(type).validate_python(json.loads(text))
        text = json.dumps(make(), default=_plain).encode()
        if all(stamp_of(source) == stamp for source, stamp in sources.items()):
            # A folder that is full or read-only only costs time.
            with suppress(KelpieError), publishing(path, overwrite=True) as partial:
                access.create(partial)
                partial.write_bytes(xxh3_128_digest(name.encode() + text) + text)
        return _adapter(type).validate_python(json.loads(text))

    def keep(self, key: Any) -> str:
        """Spare this key's file from `remove_unused`, and return its name."""
        self._used.add(name := f"{digest([key, _code()])}.drawn")
        return name

    def remove_unused(self) -> None:
        with suppress(OSError):
            for name in set(filter(_OURS.fullmatch, os.listdir(self._folder))) - self._used:
                (self._folder / name).unlink()


def stamp_of(path: Path) -> object:
    """It changes when the file is written or replaced, and costs no read."""
    try:
        status = path.stat()
    except OSError:
        return object()  # reading it will name the cause
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def content_of(path: Path) -> str:
    """A digest of its bytes. Sizes and times can be those of another file, and change in a copy."""
    content = xxh3_128()
    try:
        with open(path, "rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                content.update(chunk)
    except OSError as error:
        raise KelpieError(f"Cannot read {path}: {error.strerror}.") from error
    return content.hexdigest()


@cache
def _code() -> str:
    """An installation from git changes without a new version."""
    return digest([matplotlib.__version__, *map(content_of, sorted(Path(__file__).parents[1].rglob("*.py")))])


@cache
def _adapter(type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(type)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    return value.item() if isinstance(value, np.number | np.bool_) else str(value)
