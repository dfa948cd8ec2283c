"""Works on several runs at once, each in a thread of its own whose Dask tasks go to one engine."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import dask

from kelpiex._parallel.engine import Engine
from kelpiex._util.interrupts import Background

TICK_S = 0.25

# Takes a few paths, which its workers must be able to see.
StartEngine = Callable[[list[str]], AbstractContextManager[Engine]]
_Run = TypeVar("_Run")


class Crew(NamedTuple):
    engine: Engine
    background: Background

    def side_by_side(
        self, work: Callable[[_Run], Any], runs: Iterable[_Run], most: int
    ) -> Iterator[tuple[dict[_Run, Future[Any]], list[_Run]]]:
        """Yields, a few times a second, the runs that have just ended and those that are under way."""
        waiting, running = deque(runs), dict[Future[Any], _Run]()
        while waiting or running:
            while waiting and len(running) < min(self.engine.side_by_side, most):
                run = waiting.popleft()
                running[self.background.submit(partial(work, run))] = run
            finished, _ = wait(running, TICK_S, FIRST_COMPLETED)
            self.engine.check()  # first, since a lost cluster is no fault of a run
            yield {running.pop(future): future for future in finished}, list(running.values())


@contextmanager
def started(start: StartEngine, samples: Iterable[str]) -> Iterator[Crew]:
    # Once the engine has stopped, Dask would give a run that is under way to its own threads.
    with dask.config.set(scheduler=_refuse), Background() as background, start(list(samples)) as engine:
        yield Crew(engine, background)


def _refuse(*graph: Any, **options: Any) -> None:
    raise CancelledError
