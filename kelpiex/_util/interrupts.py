"""Stops work cleanly: on a signal, and in the threads that a command leaves behind."""

import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import Any, Self, TypeVar

_T = TypeVar("_T")
# `kill` or `scancel`, a dropped SSH connection, and Ctrl-Break on Windows.
_LIKE_CTRL_C = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class _ThisThread(threading.local):
    background: "Background | None" = None
    pending: list[BaseException] | None = None


_this = _ThisThread()


@contextmanager
def _handling(numbers: list[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(_restore, number, signal.signal(number, handler))
        yield


def _restore(number: int, handler: Any) -> None:
    if signal.getsignal(number) != signal.SIG_IGN:
        signal.signal(number, handler)


@contextmanager
def signals_as_ctrl_c() -> Iterator[None]:
    """The first raises KeyboardInterrupt. Later ones must not cut the tidying short."""
    seen: list[int] = []

    def interrupt(number: int, frame: Any) -> None:
        seen.append(number)
        if signal.Signals(number).name == "SIGHUP":
            # It comes again, perhaps while Python exits, or while a child process cancels the jobs.
            signal.signal(number, signal.SIG_IGN)
        if len(seen) == 1:
            raise KeyboardInterrupt

    # What `nohup` ignores stays ignored.
    with _handling([each for each in _LIKE_CTRL_C if signal.getsignal(each) == signal.SIG_DFL], interrupt):
        yield


def prepare_for_child_processes() -> None:
    """Python's resource tracker ignores Ctrl-C but not a hang-up, after which it would print tracebacks."""
    if sys.platform != "win32":
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
        try:
            resource_tracker.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def uninterrupted() -> Iterator[list[BaseException]]:
    """Holds Ctrl-C back until `stop_if_asked` or the block's end. So are errors added to the list."""
    if _this.pending is not None:
        yield _this.pending
        return
    pending: list[BaseException] = []
    handlers: dict[int, Any] = {each: signal.getsignal(each) for each in (signal.SIGINT, *_LIKE_CTRL_C)}

    def hold(number: int, frame: Any) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            pending.append(error)

    try:
        _this.pending = pending
        with _handling([number for number, handler in handlers.items() if callable(handler)], hold):
            yield pending
    finally:
        _this.pending = None
        if pending:
            raise pending[0]


def stop_if_asked() -> None:
    """Call it between the steps of long work on a file."""
    if _this.pending:
        raise _this.pending[0]
    if _this.background and _this.background.abandoned:
        raise CancelledError


@contextmanager
def awaited() -> Iterator[None]:
    """A command does not end while one of its background threads is in this block.

    Python would kill the thread there, which leaves a partial file, or h5py's lock held for ever.
    """
    with _this.background.awaiting() if _this.background else ExitStack():
        yield


class Background:
    """Threads that, unlike a pool's, cannot keep an interrupted command waiting for a lost cluster."""

    def __init__(self) -> None:
        self.abandoned = False
        self._awaited: list[threading.Thread] = []
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with uninterrupted():
            with self._lock:
                self.abandoned = True
            # To their very end, since h5py takes its lock again to free each object.
            for thread in self._awaited:
                thread.join()

    def submit(self, work: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()

        def run() -> None:
            _this.background = self
            try:
                future.set_result(work())
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # they hold the run's arrays
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    @contextmanager
    def awaiting(self) -> Iterator[None]:
        self._unless_abandoned(self._awaited.append)
        try:
            yield
        finally:
            self._unless_abandoned(self._awaited.remove)

    def _unless_abandoned(self, note: Callable[[threading.Thread], None]) -> None:
        with self._lock:
            if self.abandoned:
                raise CancelledError
            note(threading.current_thread())
