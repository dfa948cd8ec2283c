"""Recognises a raw file wherever it lies."""

import hashlib
import json
import os
from functools import lru_cache
from typing import Any

import numpy as np

from kelpiex._camera.reader import RawFile, open_slots
from kelpiex._util.errors import KelpieError

_SAMPLE_BYTES = 8192


def digest(parts: Any, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:length]


@lru_cache(maxsize=2**16, typed=True)
def mark_of(file: RawFile) -> str:
    """Covers the name, the size, the time and a few frames: two cameras can write at the same time."""
    frames = np.empty(min(file.size, _SAMPLE_BYTES), np.uint8)
    with open_slots(file) as reader:
        reader.fill(frames, min(file.size // 2, file.size - len(frames)))
    sample = hashlib.sha256(frames.data).hexdigest()
    # Network drives and Windows keep no nanoseconds.
    return digest([os.path.basename(file.path), file.size, file.mtime_ns // 1000, sample])


def mark_at(path: str) -> str | None:
    """Of the file that is there now, if any."""
    try:
        status = os.stat(path)
        return mark_of(RawFile(path, status.st_size, status.st_mtime_ns))
    except (OSError, KelpieError):
        return None
