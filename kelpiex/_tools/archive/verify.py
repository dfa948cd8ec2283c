"""Tests archives against their own checksums, and against the raw files."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from dask.system import CPU_COUNT

from kelpiex._archive.index import Index, index_of
from kelpiex._archive.layout import ARCHIVE, HEAD_BYTES, MAX_BLOCK_BYTES
from kelpiex._archive.reader import Original, open_blocks
from kelpiex._archive.recovery import read_recovery
from kelpiex._camera.reader import open_slots
from kelpiex._hdf5.validator import problems_of
from kelpiex._tools.archive.pieces import same_bytes
from kelpiex._tools.archive.writer import Item
from kelpiex._util.errors import KelpieError


def problems_in(path: str) -> list[str]:
    """Restores every file in memory, which tests the layout, all checksums and all that they cover."""
    try:
        index = index_of(path, fresh=True)
    except KelpieError as error:
        return [str(error)]
    pool = ThreadPoolExecutor(CPU_COUNT)
    try:
        return structure_problems(index) + list(
            filter(None, pool.map(partial(file_problem, path), index.held))
        )
    finally:
        pool.shutdown(cancel_futures=True)


def structure_problems(index: Index) -> list[str]:
    """Returns what is wrong with HDF5's own structures, the tables or their second copy."""
    if index.damage:
        return [index.damage]
    try:
        problems = problems_of(index.path, ARCHIVE)
    except KelpieError as error:
        return [str(error)]
    if index.has_recovery and not (
        (recovery := read_recovery(index.path)) and recovery.chunks == index.chunks
    ):
        problems.append("the second copy of its tables is lost, or no longer fits it")
    return [f"{index.path} is damaged or was edited: {problem}." for problem in problems]


def file_problem(path: str, name: str) -> str:
    """Restores one file in memory, and says what was wrong, if anything."""
    try:
        with open_blocks(path) as blocks:
            deque(Original(blocks, blocks.index.members[name]).checked_chunks(), maxlen=0)
    except KelpieError as error:
        return f"{name}: {error}"
    mended = f"{name}: {path} is damaged or was edited, but has a second copy of what this file lost."
    return mended if blocks.used_spare else ""


def difference_from_source(path: str, item: Item) -> str:
    """Restores one file from the archive on disk, and compares every byte with the raw file read again.

    It does not raise, since other tasks would still have the archive open, which Windows cannot delete.
    """
    room, position = np.empty(MAX_BLOCK_BYTES, np.uint8), 0
    try:
        with open_blocks(path) as blocks, open_slots(item.file) as raw:
            member = blocks.index.members[item.name]
            head = raw.fill(room[: min(HEAD_BYTES, item.file.size)], 0)
            same = same_bytes(head, blocks.index.heads[member.number, : len(head)])
            for chunk in Original(blocks, member).checked_chunks():
                same = same and same_bytes(chunk, raw.fill(room[: len(chunk)], position))
                position += len(chunk)
    except KelpieError as error:
        return str(error)
    if not same or position != item.file.size or blocks.used_spare:
        return f"The archived {item.file.path} reads back wrong."
    return ""
