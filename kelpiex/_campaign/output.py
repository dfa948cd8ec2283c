"""The output folder: its lock, its catalogue, and what a killed command left in it."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from kelpiex._campaign.job import Job
from kelpiex._campaign.result_file import require_ours
from kelpiex._errors import KelpieError, first_few
from kelpiex._layout.catalog import CATALOG, FILENAME
from kelpiex._layout.spec import storable_text
from kelpiex._store.catalog import Row, read_catalog, write_catalog
from kelpiex._store.publish import FileInUse

LOCK = ".kelpiex.lock"
_PARTIAL = re.compile(r".*\.h5\.[0-9a-f]{12}\.partial", re.DOTALL)
_WRITING_SHARE = 0.1


@contextmanager
def locked(out: Path, jobs: Sequence[Job], say: Callable[[str], None]) -> Iterator[None]:
    """A second command waits, and then finds the work done. The system frees a killed command's lock."""
    with ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            lock = FileLock(out / LOCK, mode=0o666)
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                say(f"Another kelpiex reprocess is writing to {out}. Waiting for it to finish.")
                stack.enter_context(lock.acquire(poll_interval=0.2))
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise KelpieError(
                    f"Cannot write to {out}: {error.strerror}. Choose another folder."
                ) from error
            say(f"Warning: the file system of {out} has no locks. Run one command at a time on it.")
        else:
            _remove_partials({out, *(out / job.folder for job in jobs)})
        yield


def _remove_partials(folders: set[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            for path in folder.glob("*.partial"):
                if _PARTIAL.fullmatch(path.name):
                    path.unlink()


class Catalog:
    """Rows are added as runs finish. The results hold the truth, so a lost row comes back from them."""

    def __init__(self, out: Path, say: Callable[[str], None]) -> None:
        self._out, self._say = out, say
        self._rows: dict[str, Row] = {}
        self._unwritten = False
        self._next_write = 0.0
        if require_ours(out / FILENAME, CATALOG.name):
            try:
                self._rows = {row["result"]: row for row in read_catalog(out / FILENAME)}
            except KelpieError:
                say(f"Warning: {out / FILENAME} cannot be read, and is made again from the results.")
        self._done_before = {name for name, row in self._rows.items() if row["status"] == "done"}

    def lists(self, job: Job) -> bool:
        return storable_text(job.result) in self._done_before

    def review(self, jobs: Sequence[Job]) -> None:
        """Rows of runs outside this command stay, unless they are gone or would count files twice."""
        by_result = {storable_text(job.result): job for job in jobs}
        paths = {storable_text(path) for job in jobs for path in job.paths}
        orphans = []
        for name, row in list(self._rows.items()):
            path = self._out / name
            has_result, has_raw = os.path.exists(path), any(map(os.path.exists, row.files))
            superseded = not paths.isdisjoint(row.files)
            if name in by_result:
                if has_result and has_raw and not superseded:
                    self._say(f"Warning: {path} held the result of {row.files[0]}, and is replaced.")
            elif superseded or not (has_result if row["status"] == "done" else has_raw):
                if superseded and has_result:
                    self._say(f"Warning: {path} is out of date: its run has another name. Delete it.")
                del self._rows[name]
                self._unwritten = True
            elif not has_raw:
                orphans.append(name)
        if orphans:
            self._say(
                f"Warning: the raw files of {first_few(sorted(orphans), 3)} are gone, and these results "
                "stay in the catalogue. If the files were only renamed, delete the results, or those runs "
                "are listed twice."
            )

    def add(self, row: Row) -> None:
        self._rows[storable_text(row["result"])] = row
        self._unwritten = True

    def write(self, *, only_if_due: bool = False) -> None:
        """A catalogue of a million files takes seconds, so it is due only a tenth of the time."""
        start = time.monotonic()
        if self._unwritten and (not only_if_due or start >= self._next_write):
            try:
                write_catalog(self._out / FILENAME, [self._rows[name] for name in sorted(self._rows)])
                self._unwritten = False
            except FileInUse as error:
                if not only_if_due:
                    raise FileInUse(f"{error} The results are kept, and will not be redone.") from error
            self._next_write = start + (time.monotonic() - start) / _WRITING_SHARE
