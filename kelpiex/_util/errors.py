"""Defines the errors and warnings of kelpiex."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar


class KelpieError(Exception):
    """Bad input. The message names the file, the cause and the remedy."""


class TooLarge(KelpieError):
    """The work does not fit in this process's memory. It may fit in another's."""


class KelpieWarning(UserWarning):
    """Something was skipped, dropped or assumed. The result's `notes` say so too."""


_muted = ContextVar("muted", default=False)


def warn(message: str) -> None:
    if not _muted.get():
        warnings.warn(message, KelpieWarning, stacklevel=3)


@contextmanager
def without_warnings() -> Iterator[None]:
    """Drops our warnings in this thread. Python's own filters are shared by all threads."""
    before = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(before)


def first_few(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """Keeps a message about 10,000 files readable."""
    shown = separator.join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit} more"
