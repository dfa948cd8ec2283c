"""Computes on Dask distributed, and notices when its workers cannot do the work.

Whoever can connect to a scheduler or a worker can run code as the user. So those that kelpiex starts
accept only TLS connections, with credentials that are made for the one command.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import dask
from dask.core import flatten
from dask.local import get_sync
from dask.typing import Key
from distributed import Client, Future, KilledWorker, LocalCluster, get_worker

from kelpiex._parallel.probe import probe
from kelpiex._parallel.workers import Workers, computing_with
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.interrupts import prepare_for_child_processes, uninterrupted
from kelpiex._util.version import __version__

LOOPBACK = "127.0.0.1"
# Even without a dashboard, a scheduler or worker opens an HTTP port that asks for no credentials.
# It is opened on loopback, and closed before any work is sent.
NO_DASHBOARD = {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
# Ctrl-C reaches every process of the terminal. This one stops the workers, which would print tracebacks.
_IGNORE_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"
# Dask has glibc hand freed memory back at once. Getting it again would add a fifth to a short run.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**27), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# These serve the dashboard, and would cost the command more than its own work.
_NO_MONITORING = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "5s",
}
_CONNECT_S = 10.0
_POLL_S = 0.5
_CHECK_OURS = "Check this machine's network, and any host or interface under [cluster]."
_CHECK_THEIRS = (
    "Check the address, and that it is running. A tls:// address also needs ca-file, client.cert and "
    "client.key under distributed.comm.tls in Dask's configuration."
)


@dataclass(frozen=True)
class Cluster:
    """Describes how to get a Dask cluster, and what to say if its workers do not come."""

    name: str
    open: Callable[[], AbstractContextManager[Any]]  # gives what a Client connects to
    remedy: str  # for workers that do not come
    wait_s: float = 60.0
    maintain: Callable[[], None] = lambda: None  # called often while it is open
    failure: Callable[[], str | None] = lambda: None  # why no workers will come any more
    is_ours: bool = True  # started by this command


def local_processes(n_workers: int) -> Cluster:
    def local_cluster() -> LocalCluster:
        prepare_for_child_processes()
        return LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            host=LOOPBACK,
            security=True,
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
                started = stack.enter_context(local_cluster())
            yield started

    return Cluster("the local processes", start, "Try fewer --workers, or none.")


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def running_scheduler(address: str) -> Cluster:
    """Describes a scheduler that runs already.

    A `tls://` address is reached with the credentials in Dask's configuration.
    """
    remedy = f"Start some with `dask worker {address}`."
    return Cluster(f"the scheduler at {address}", lambda: nullcontext(address), remedy, is_ours=False)


def running_client(client: Client) -> Cluster:
    """Describes the user's own client, which stays open."""
    remedy = "Give its cluster some workers, or close the client."
    return Cluster("the running Dask client", lambda: nullcontext(client), remedy, is_ours=False)


@contextmanager
def connected(
    cluster: Cluster, samples: list[str], *, wait_s: float, say: Callable[[str], None]
) -> Iterator[Workers]:
    """Waits for the first worker. On the way out, it stops whatever it started."""
    with ExitStack() as stack:
        # Dask logs tracebacks for what it then recovers from, or for what we report ourselves.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        if cluster.is_ours:
            stack.callback(_set_environment, dict(os.environ))  # Dask sets the workers' variables here too
            os.environ.update(_KEEP_FREED_MEMORY | os.environ)
            stack.enter_context(dask.config.set(_NO_MONITORING))
        try:
            target = stack.enter_context(cluster.open())
            timeout_s = max(1.0, min(wait_s, _CONNECT_S)) if isinstance(target, str) else _CONNECT_S * 6
            if isinstance(target, str):
                # A default client that fails to connect lingers, and resets Dask's scheduler when collected.
                Client(target, timeout=timeout_s, set_as_default=False).close()
            is_open = isinstance(target, Client)
            client = target if is_open else stack.enter_context(Client(target, timeout=timeout_s))
            if cluster.is_ours:
                client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.http_server.stop())
        except (OSError, ValueError, RuntimeError, TypeError) as error:  # TypeError: TLS without credentials
            remedy = _CHECK_OURS if cluster.is_ours else _CHECK_THEIRS
            raise KelpieError(f"Cannot connect to {cluster.name}: {error}. {remedy}") from error
        workers = _ClusterWorkers(client, cluster, samples, wait_s, say)
        stack.callback(workers.cancel)
        stack.enter_context(computing_with(workers.get))
        while not workers.n_threads:
            workers.check()
            time.sleep(0 if workers.n_threads else _POLL_S)
        yield workers


class _ClusterWorkers:
    def __init__(
        self, client: Client, cluster: Cluster, samples: list[str], wait_s: float, say: Callable[[str], None]
    ) -> None:
        self._client, self._cluster, self._samples = client, cluster, samples
        self._wait_s, self._say = wait_s, say
        self._examined: set[str] = set()
        self._last_seen = time.monotonic()
        self._said_waiting = False
        self._next_check = 0.0
        self._under_way: dict[object, list[Future]] | None = {}  # None once all is cancelled
        self._lock = threading.Lock()
        self.n_threads = 0

    def get(self, graph: Any, keys: Any, **options: Any) -> Any:
        try:
            get_worker()
        except ValueError:
            pass
        else:  # a task of a worker in this process must not wait for a thread of that worker
            return get_sync(graph, keys, **options)
        return self._awaited(lambda: self._client.get(graph, keys, sync=False, **options))

    def call(self, function: Callable[[], Any]) -> Any:
        with suppress(KilledWorker):
            return self._awaited(lambda: self._client.submit(function, key=f"run-{uuid4().hex}"))
        return None

    def _awaited(self, submit: Callable[[], Any]) -> Any:
        with self._lock:
            if (under_way := self._under_way) is None:
                raise CancelledError
            futures = submit()
            under_way[call := object()] = list(flatten([futures]))
        try:
            return self._client.gather(futures)
        except BaseException:
            self._next_check = 0.0  # the cluster may be lost
            raise
        finally:
            del under_way[call]

    def cancel(self) -> None:
        """Cancels the tasks that are under way.

        A client that stays open must not go on with the work of an interrupted call.
        """
        with self._lock:
            under_way, self._under_way = self._under_way or {}, None
        futures = [each for its in list(under_way.values()) for each in its]
        if futures and not self._cluster.is_ours and self._client.status == "running":
            with suppress(OSError):
                self._client.cancel(futures)

    @property
    def runs_at_once(self) -> int:
        # While one run is sent, fetched or written, another keeps the thread busy.
        return 2 * self.n_threads

    def done_among(self, keys: Collection[Key]) -> set[Key]:
        with self._answering():
            return set(self._client.run_on_scheduler(_done_among, set(keys)))

    def check(self) -> None:
        if self.n_threads and time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + _POLL_S
        with self._answering():
            threads = self._client.nthreads()
            if new := list(threads.keys() - self._examined):
                self._examine(new)
        self._cluster.maintain()
        self.n_threads = sum(threads.values())
        if self.n_threads:
            self._last_seen, self._said_waiting = time.monotonic(), False
            return
        waited_s = time.monotonic() - self._last_seen
        if cause := self._cluster.failure():
            raise KelpieError(cause)
        if waited_s > self._wait_s:
            raise KelpieError(
                f"No workers have come from {self._cluster.name} for {self._wait_s:g} s. "
                f"{self._cluster.remedy} --wait sets how long to wait."
            )
        if waited_s > 2 and not self._said_waiting:
            self._said_waiting = True
            self._say(f"Waiting up to {self._wait_s:g} s for workers from {self._cluster.name}.")

    @contextmanager
    def _answering(self) -> Iterator[None]:
        try:
            if self._client.status != "running":
                raise OSError("the connection closed")
            yield
        except (OSError, AttributeError) as error:  # a Client that closes meanwhile drops its `scheduler`
            raise KelpieError(
                f"Lost {self._cluster.name}: {error}. Finished runs are kept; run the command again."
            ) from error

    def _examine(self, workers: list[str]) -> None:
        if self._cluster.is_ours:
            cwd = os.getcwd()

            def prepare(dask_worker: Any) -> None:  # sent by value, so that it needs no kelpiex there
                dask_worker.http_server.stop()
                # A user's function may compute, and open files by relative paths.
                dask.config.set(scheduler="synchronous")
                os.chdir(cwd)

            self._client.run(prepare, workers=workers, on_error="return")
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
