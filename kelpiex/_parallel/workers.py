"""Works on several runs at once, and sends all their Dask tasks to one set of workers.

The default workers are threads of this process. `clusters` has those of Dask distributed.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import dask
from dask.system import CPU_COUNT
from dask.typing import Key

from kelpiex._util.interrupts import Background

TICK_S = 0.25
_Run = TypeVar("_Run")


class Workers(Protocol):
    """What computes Dask's tasks. While its context is open, every computation goes to it."""

    n_threads: int

    @property
    def call(self) -> Callable[[Callable[[], Any]], Any] | None:
        """For workers in other processes: runs a function on one, or gives None if it keeps killing them."""

    @property
    def runs_at_once(self) -> int:
        """How many runs keep the workers busy."""

    def done_among(self, keys: Collection[Key]) -> set[Key]:
        """Returns those of these tasks that are finished, in the computations that are under way."""

    def check(self) -> None:
        """Raises KelpieError once the workers can do no more work."""


# Takes a few paths, which the workers must be able to see.
StartWorkers = Callable[[list[str]], AbstractContextManager[Workers]]


class _OfThisProcess(partial[Any]):
    """A new or restarted worker process inherits Dask's configuration, and is to compute by itself."""

    def __reduce__(self) -> Any:
        return str, ("synchronous",)

    def __deepcopy__(self, memo: Any) -> "_OfThisProcess":
        return self


def computing_with(get: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Makes `get` the scheduler of every computation in this process."""
    return dask.config.set(scheduler=_OfThisProcess(get))


class _Threads(ThreadPoolExecutor):
    """One pool for all runs. Dask would give each its own, with a core's worth of memory a thread."""

    call = None

    def __init__(self, n_threads: int) -> None:
        super().__init__(n_threads, "kelpiex-task")
        self.n_threads, self.runs_at_once = n_threads, n_threads + 1
        self._states: dict[object, Any] = {}

    def get(self, graph: Any, keys: Any, **options: Any) -> Any:
        call = object()
        follow = (None, lambda dsk, state: self._states.update({call: state}), None, None, None)
        try:
            return dask.threaded.get(graph, keys, **options | {"pool": self, "callbacks": [follow]})
        finally:
            self._states.pop(call, None)

    def done_among(self, keys: Collection[Key]) -> set[Key]:
        return {key for state in list(self._states.values()) for key in state["finished"].intersection(keys)}

    def check(self) -> None:
        """Does nothing, since threads do not get lost."""


@contextmanager
def threads() -> Iterator[Workers]:
    """Computes in this process, with one thread for each core unless Dask is configured otherwise."""
    pool = _Threads(dask.config.get("num_workers", None) or CPU_COUNT)
    with computing_with(pool.get):
        try:
            yield pool
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class RunPool(NamedTuple):
    """Gives each run a thread of its own, which builds the run's tasks and waits for the workers."""

    workers: Workers
    background: Background

    def side_by_side(
        self, work: Callable[[_Run], Any], runs: Iterable[_Run], most: int
    ) -> Iterator[tuple[dict[_Run, Future[Any]], list[_Run]]]:
        """Yields, a few times a second, the runs that have just ended and those that are under way."""
        waiting, running = deque(runs), dict[Future[Any], _Run]()
        while waiting or running:
            while waiting and len(running) < min(self.workers.runs_at_once, most):
                run = waiting.popleft()
                running[self.background.submit(partial(work, run))] = run
            finished, _ = wait(running, TICK_S, FIRST_COMPLETED)
            self.workers.check()  # first, since a lost cluster is no fault of a run
            yield {running.pop(future): future for future in finished}, list(running.values())


@contextmanager
def started(start: StartWorkers, samples: Iterable[str]) -> Iterator[RunPool]:
    """Starts the workers, and stops them and the runs' threads when the block ends."""
    # Once the workers have stopped, Dask would give a run that is under way to its own threads.
    with computing_with(_refuse), Background() as background, start(list(samples)) as workers:
        yield RunPool(workers, background)


def _refuse(*graph: Any, **options: Any) -> None:
    raise CancelledError
