"""Locks an output folder, and removes what a killed command left in it."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath
from typing import TypeVar

from filelock import FileLock, Timeout

from kelpiex._results.catalog_layout import WORKING
from kelpiex._util.errors import KelpieError

LOCK = ".kelpiex.lock"
FITS = "fits"
_PARTIAL = re.compile(r".*\.(h5|npz|json|pickle)\.[0-9a-f]{12}\.partial", re.DOTALL)
# What `flock` answers on Lustre without its flock option, on NFS without a lock daemon, and on some shares.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_Item = TypeVar("_Item")


@contextmanager
def locked(
    out: Path,
    plan: Callable[[], list[_Item]],
    say: Callable[[str], None],
    folder_of: Callable[[_Item], PurePath] = lambda item: Path(),
) -> Iterator[list[_Item]]:
    """Holds the lock of `out`, and yields a plan that is newer than anything another command wrote there.

    An older plan could replace a result with one of fewer files. `plan` is also called before `out` is
    made and before a wait, so that a mistake shows at once. `folder_of` says where, below `out`, an item
    of the plan is written. The system frees the lock of a killed command.
    """
    items = None if os.path.isdir(out) else plan()
    with ExitStack() as stack:
        has_lock = _acquire(stack, out, say, before_waiting=plan)
        if items is None or set(os.listdir(out)) - {LOCK}:
            items = plan()
        if has_lock:
            _remove_partials({out, out / WORKING, out / FITS, *(out / folder_of(item) for item in items)})
        yield items


def _acquire(
    stack: ExitStack, out: Path, say: Callable[[str], None], before_waiting: Callable[[], object]
) -> bool:
    try:
        out.mkdir(parents=True, exist_ok=True)
        # The fallback is a marker file, which would outlive a killed command.
        lock = FileLock(out / LOCK, mode=0o666, fallback_to_soft=False)
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except Timeout:
            before_waiting()
            say(f"Another kelpiex command is writing to {out}. Waiting for it to finish.")
            stack.enter_context(lock.acquire(poll_interval=0.2))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise KelpieError(f"Cannot write to {out}: {error.strerror}. Choose another folder.") from error
        say(f"Warning: the file system of {out} has no locks. Run one command at a time on it.")
        return False
    return True


def _remove_partials(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            for path in folder.glob("*.partial"):
                if _PARTIAL.fullmatch(path.name):
                    path.unlink()
