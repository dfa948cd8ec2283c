"""Gives back the files that an archive holds, and tests them against their checksums."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from dask.system import CPU_COUNT

from kelpiex._archive.index import Index, index_of
from kelpiex._archive.reader import Original, open_blocks
from kelpiex._camera.metadata import FILENAMES
from kelpiex._camera.names import ARCHIVE_ENDING, UNFINISHED, is_raw_name, parse_name
from kelpiex._camera.reader import RawFile
from kelpiex._hdf5.publish import DiskFull, publishing
from kelpiex._hdf5.validator import problems_of
from kelpiex._runs.archived_folder import checksum_of
from kelpiex._runs.unfinished import unfinished_until_done
from kelpiex._util.errors import KelpieError, first_few, warn
from kelpiex._util.interrupts import stop_if_asked


def held_names(index: Index) -> list[str]:
    return [name for name, member in index.members.items() if member.held]


def metadata_time(index: Index) -> int:
    """Of the archives of one folder, that with the newest metadata.json is restored first."""
    return max(
        (each.mtime_ns for name, each in index.members.items() if name.lower() in FILENAMES), default=0
    )


def restore(index: Index, folder: Path) -> Iterator[bool]:
    """Yields for each file whether it was written. Damage costs only the files that it lies in."""
    names = held_names(index)
    marks = [name for name in names if name.endswith(UNFINISHED)]
    run = [folder / name for name in names if is_raw_name(name) and not parse_name(name).stray]
    problems = []
    with unfinished_until_done(run) if run else nullcontext():
        for name in sorted(set(names) - set(marks), key=lambda name: index.members[name].number):
            try:
                yield _restore_file(index, name, folder)
            except DiskFull:
                raise
            except KelpieError as error:
                problems.append(f"{name} is not restored. {error}")
        if problems:
            raise KelpieError(first_few(problems, 5, "\n"))
    for name in marks:
        yield _restore_file(index, name, folder)


def _restore_file(index: Index, name: str, folder: Path) -> bool:
    member, target = index.members[name], folder / name
    if name.lower() in FILENAMES and os.path.lexists(target) and not _is_restored(index, name, target):
        stem = os.path.basename(index.path)[: -len(ARCHIVE_ENDING)]
        target = target.with_stem(f"{target.stem} ({stem})")
        warn(f"{folder / name} differs from the one in {index.path}, which is restored as {target.name}.")
    if os.path.lexists(target):
        if _is_restored(index, name, target):
            return False
        raise KelpieError(f"{target} exists and differs, and is never overwritten. Choose another --out.")
    with publishing(target, overwrite=False) as partial, open_blocks(index.path) as blocks:
        with open(partial, "xb") as stream:
            for chunk in Original(blocks, member).checked_chunks():
                stop_if_asked()
                stream.write(chunk.data)
        os.utime(partial, ns=(member.mtime_ns, member.mtime_ns))
    return True


def _is_restored(index: Index, name: str, target: Path) -> bool:
    member = index.members[name]
    if not target.is_file() or (status := target.stat()).st_size != member.size:
        return False
    return checksum_of(RawFile(str(target), status.st_size, status.st_mtime_ns)) == member.checksum


def problems_in(path: str) -> list[str]:
    """Restores every file in memory, which tests the layout, all checksums and all that they cover."""
    try:
        index = index_of(path)
        if problems := problems_of(path):
            return [f"{path} is damaged or was edited: {problem}." for problem in problems]
    except KelpieError as error:
        return [str(error)]
    pool = ThreadPoolExecutor(CPU_COUNT)
    try:
        return [problem for problem in pool.map(partial(_problem_of, index), held_names(index)) if problem]
    finally:
        pool.shutdown(cancel_futures=True)


def _problem_of(index: Index, name: str) -> str | None:
    try:
        with open_blocks(index.path) as blocks:
            deque(Original(blocks, index.members[name]).checked_chunks(), maxlen=0)
    except KelpieError as error:
        return f"{name}: {error}"
    return None
