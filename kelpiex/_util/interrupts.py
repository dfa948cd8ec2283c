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
_REPEAT_S = 0.1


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
    """Makes each of the signals that ask a program to stop end the block with KeyboardInterrupt.

    Python drops an exception that is raised in a finaliser, and a library may swallow one. So once a signal
    has come, it is repeated until the block has ended. It raises nothing while the program is tidying up,
    which only another Ctrl-C cuts short.
    """
    has_come, has_ended = False, threading.Event()

    def interrupt(number: int, frame: Any) -> None:
        nonlocal has_come
        has_come = True
        if signal.Signals(number).name == "SIGHUP":
            # It comes again, perhaps while Python exits, or while a child process cancels the jobs.
            signal.signal(number, signal.SIG_IGN)
        if not has_ended.is_set() and (number == signal.SIGINT or not _is_tidying_up()):
            raise KeyboardInterrupt

    def repeat() -> None:
        while not has_ended.wait(_REPEAT_S):
            if has_come and callable(signal.getsignal(signal.SIGTERM)):
                _signal_main_thread(signal.SIGTERM)

    def report(dropped: Any, before: Callable[[Any], object] = sys.unraisablehook) -> None:
        if not isinstance(dropped.exc_value, KeyboardInterrupt):
            before(dropped)

    # What `nohup` ignores stays ignored.
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    numbers = [each for each in (signal.SIGINT, *_LIKE_CTRL_C) if signal.getsignal(each) in defaults]
    repeater = threading.Thread(target=repeat, daemon=True)
    repeater.start()
    with ExitStack() as stack:
        stack.enter_context(_handling(numbers, interrupt))
        stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        stack.callback(repeater.join)  # before the handlers go
        stack.callback(has_ended.set)
        sys.unraisablehook = report
        try:
            yield
        except Exception:  # an import or a C library may turn the interrupt into an error of its own
            if not has_come:
                raise
    if has_come:
        raise KeyboardInterrupt


def _is_tidying_up() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, KeyboardInterrupt | GeneratorExit):
        error = error.__context__
    return error is not None


def _signal_main_thread(number: signal.Signals) -> None:
    if sys.platform == "win32":
        signal.raise_signal(number)
    else:  # this also wakes it from a wait
        signal.pthread_kill(threading.main_thread().ident or 0, number)


@contextmanager
def blocked(name: str) -> Iterator[None]:
    """Keeps a signal from the child processes that start in the block. This process still gets it."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.Signals[name]})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def prepare_for_child_processes() -> None:
    """Starts Python's resource tracker with SIGHUP blocked, or a hang-up would make it print tracebacks."""
    if sys.platform != "win32":
        with blocked("SIGHUP"):
            resource_tracker.ensure_running()


@contextmanager
def uninterrupted() -> Iterator[list[BaseException]]:
    """Holds Ctrl-C, and any error added to the list, back until `stop_if_asked` or the block's end."""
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
    """Raises if the work should stop. Call it between the steps of long work on a file."""
    if _this.pending:
        raise _this.pending[0]
    if _this.background and _this.background.abandoned:
        raise CancelledError


@contextmanager
def awaited() -> Iterator[None]:
    """Keeps a command from ending while one of its background threads is in this block.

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

        threading.Thread(target=run, name="kelpiex-run", daemon=True).start()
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
