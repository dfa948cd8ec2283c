"""Runs a campaign on Dask distributed, and notices when its workers cannot do the work."""

import logging
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed import Client, LocalCluster

from kelpiex._parallel.probe import probe
from kelpiex._parallel.workers import Workers
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.interrupts import prepare_for_child_processes, uninterrupted
from kelpiex._util.version import __version__

LOOPBACK = "127.0.0.1"
# A scheduler opens an HTTP port even without a dashboard, by default on every interface.
NO_DASHBOARD = {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
# Ctrl-C reaches every process of the terminal. This one stops the workers, which would print tracebacks.
_IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
_CONNECT_S = 10.0
_POLL_S = 0.5


@dataclass(frozen=True)
class Source:
    """Where workers come from."""

    name: str
    open: Callable[[], AbstractContextManager[Any]]  # gives what a Client connects to
    remedy: str  # for workers that do not come
    wait_s: float = 60.0
    tend: Callable[[], None] = lambda: None  # called often while it is open
    hopeless: Callable[[], str | None] = lambda: None  # why none will come any more


def local_processes(n_workers: int) -> Source:
    def cluster() -> LocalCluster:
        prepare_for_child_processes()
        return LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            host=LOOPBACK,
            dashboard_address=NO_DASHBOARD["dashboard_address"],
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
            preload=[_IGNORE_CTRL_C],
            memory_limit=None,  # an equal share would starve the one that holds a large result
        )

    @contextmanager
    def start() -> Iterator[LocalCluster]:
        with ExitStack() as stack:
            # A cluster that is half started cannot be stopped cleanly, and starting takes only seconds.
            with uninterrupted():
                started = stack.enter_context(cluster())
            yield started

    return Source("the local processes", start, "Try fewer --workers, or none.")


def running_scheduler(address: str) -> Source:
    @contextmanager
    def given() -> Iterator[str]:
        yield address

    return Source(f"the scheduler at {address}", given, f"Start some with `dask worker {address}`.")


@contextmanager
def connected(
    source: Source, samples: list[str], *, wait_s: float, say: Callable[[str], None]
) -> Iterator[Workers]:
    """Waits for the first worker. On the way out, it stops whatever it started."""
    with ExitStack() as stack:
        # Dask logs tracebacks for what it then recovers from, or for what we report ourselves.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        try:
            target = stack.enter_context(source.open())
            timeout_s = max(1.0, min(wait_s, _CONNECT_S)) if isinstance(target, str) else _CONNECT_S * 6
            client = stack.enter_context(Client(target, timeout=timeout_s))
        except (OSError, ValueError, RuntimeError) as error:
            raise KelpieError(
                f"Cannot connect to {source.name}: {error}. Check the address, and that it is running."
            ) from error
        workers = _Cluster(client, source, samples, wait_s, say)
        while not workers.n_threads:
            workers.check()
            time.sleep(0 if workers.n_threads else _POLL_S)
        yield workers


class _Cluster:
    def __init__(
        self, client: Client, source: Source, samples: list[str], wait_s: float, say: Callable[[str], None]
    ) -> None:
        self._client, self._source, self._samples = client, source, samples
        self._wait_s, self._say = wait_s, say
        self._examined: set[str] = set()
        self._last_seen = time.monotonic()
        self._said_waiting = False
        self.n_threads = 0

    @property
    def runs_at_once(self) -> int:
        # While one run is sent, fetched or written, another keeps the thread busy.
        return 2 * self.n_threads

    def done_among(self, keys: Collection[Key]) -> set[Key]:
        with self._answering():
            return set(self._client.run_on_scheduler(_done_among, set(keys)))

    def check(self) -> None:
        with self._answering():
            threads = self._client.nthreads()
            if new := list(threads.keys() - self._examined):
                self._examine(new)
        self._source.tend()
        self.n_threads = sum(threads.values())
        if self.n_threads:
            self._last_seen, self._said_waiting = time.monotonic(), False
            return
        waited_s = time.monotonic() - self._last_seen
        if cause := self._source.hopeless():
            raise KelpieError(cause)
        if waited_s > self._wait_s:
            raise KelpieError(
                f"No workers have come from {self._source.name} for {self._wait_s:g} s. "
                f"{self._source.remedy} --wait sets how long to wait."
            )
        if waited_s > 2 and not self._said_waiting:
            self._said_waiting = True
            self._say(f"Waiting up to {self._wait_s:g} s for workers from {self._source.name}.")

    @contextmanager
    def _answering(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise OSError("the connection closed")
            yield
        except (OSError, AttributeError) as error:  # a Client that closes meanwhile drops its `scheduler`
            raise KelpieError(
                f"Lost {self._source.name}: {error}. Finished runs are kept; run the command again."
            ) from error

    def _examine(self, workers: list[str]) -> None:
        # A file that is gone here too is the fault of its run.
        samples = [path for path in self._samples if os.access(path, os.R_OK)]
        for worker, answer in self._client.run(probe, samples, workers=workers, on_error="return").items():
            if isinstance(answer, OSError):
                continue  # it has left again
            version, unseen = (f"none ({answer})", []) if isinstance(answer, Exception) else answer
            if version != __version__:
                raise KelpieError(
                    f"The worker {worker} needs kelpiex {__version__}, and has {version}. "
                    "Start the workers in the same environment as this command."
                )
            if unseen:
                raise KelpieError(
                    f"The worker {worker} cannot see {first_few(unseen, 3)}. Every worker must read the "
                    "data under the same path: put it on a shared file system."
                )
            self._examined.add(worker)


def _done_among(keys: set[Key], dask_scheduler: Any) -> set[Key]:
    tasks = dask_scheduler.tasks
    return {key for key in keys if key in tasks and tasks[key].state in ("memory", "released")}
