"""The output folder: its lock, and what a killed command left in it."""

import errno
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from kelpiex._campaign.job import Job
from kelpiex._util.errors import KelpieError

LOCK = ".kelpiex.lock"
WORKING = ".kelpiex"  # what only saves time, and may be deleted
_PARTIAL = re.compile(r".*\.(h5|npz|json)\.[0-9a-f]{12}\.partial", re.DOTALL)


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
                say(f"Another kelpiex command is writing to {out}. Waiting for it to finish.")
                stack.enter_context(lock.acquire(poll_interval=0.2))
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise KelpieError(
                    f"Cannot write to {out}: {error.strerror}. Choose another folder."
                ) from error
            say(f"Warning: the file system of {out} has no locks. Run one command at a time on it.")
        else:
            _remove_partials({out, out / WORKING, *(out / job.folder for job in jobs)})
        yield


def _remove_partials(folders: set[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            for path in folder.glob("*.partial"):
                if _PARTIAL.fullmatch(path.name):
                    path.unlink()
