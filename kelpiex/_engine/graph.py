"""The one graph builder: tasks that read tiles, and the tree that adds up their totals."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import getitem
from typing import Any

import dask
from dask.base import tokenize
from dask.delayed import Delayed
from dask.system import CPU_COUNT

from kelpiex._engine.lazy import graph_with
from kelpiex._engine.sums import Sum
from kelpiex._engine.tally import Totals, merge, packed
from kelpiex._parallel.client import active_client
from kelpiex._tiles.source import Source
from kelpiex._tiles.tile import Grid, Tile

# At most 1 GB a task, so that progress shows, Ctrl-C is prompt and a lost worker costs little.
MIN_TASK_FRAMES, MAX_TASK_FRAMES = 8192, 2**19
TASKS_PER_THREAD = 2
FAN_IN = 4


@dataclass(frozen=True, eq=False)
class Reading:
    """The frames of a Dataset, as tasks get at them."""

    source: Source
    grid: Grid
    n_files: int

    def of(self, source: Source) -> "Reading":
        return replace(self, source=source)

    @cached_property
    def grid_token(self) -> str:
        """With a sum's token and the frames of the source, it decides the totals."""
        return tokenize(self.grid)

    def tasks(
        self,
        name: str,
        work: Callable[[Iterator[Tile]], Any],
        token: object,
        *,
        lookahead: int = 0,
        frames_per_task: int | None = None,
    ) -> list[Delayed]:
        """`work` on the tiles of each task, in the order of the files. `token` stands for `work` in keys."""
        per_task = frames_per_task or _frames_per_task(self.source.n_frames)
        name = (
            f"{name}-{tokenize(self.source.token, self.grid_token, self.n_files, token, lookahead, per_task)}"
        )
        parts, inputs, arrays = self.source.split(lookahead, per_task)
        layer = {**inputs, f"work-{name}": _Shared(work, self.grid)}
        for number, part in enumerate(parts):
            layer[name, number] = (partial(_work_on, part.tiles), f"work-{name}", *part.inputs)
        graph = graph_with(name, layer, arrays)
        return [Delayed((name, number), graph, layer=name) for number in range(len(parts))]

    def sum_tasks(self, sums: Sequence[Sum], tokens: Sequence[str]) -> list[Delayed]:
        """Each gives a list with the totals of every sum over its share of the frames."""
        work = partial(_add_up, sums, self.grid, self.n_files)
        return self.tasks("sum", work, list(tokens), lookahead=max(each.lookahead for each in sums))

    def totals(self, sums: Sequence[Sum], tokens: Sequence[str]) -> list[Delayed]:
        """Each sum's `Totals`, all from one read."""
        return added_up(self.sum_tasks(sums, tokens), len(sums))


# A campaign sets its own, which knows totals from before and reads only the files that are new.
TOTALS_OF: ContextVar[Callable[[Reading, Sequence[Sum], Sequence[str]], list[Delayed]]] = ContextVar(
    "totals_of", default=Reading.totals
)


def added_up(tasks: list[Delayed], n_sums: int) -> list[Delayed]:
    """Merges the results of `sum_tasks`, a few at a time."""
    keys, name = [task.key for task in tasks], f"merge-{tasks[0].key[0]}"
    layer: dict[Any, Any] = {}
    while len(keys) > 1:
        groups = [keys[start : start + FAN_IN] for start in range(0, len(keys), FAN_IN)]
        keys = [(name, len(layer) + number) for number in range(len(groups))]
        layer.update((key, (_merge_each, *group)) for key, group in zip(keys, groups, strict=True))
    totals = {f"total-{position}-{name}": (getitem, keys[0], position) for position in range(n_sums)}
    graph = graph_with(name, layer | totals, tasks[:1])
    return [Delayed(key, graph, layer=name) for key in totals]


class _Shared:
    """Keeps Dask from looking inside the work, which it sends once to each worker."""

    reads_frames = True  # for the progress bar

    def __init__(self, work: Callable[[Iterator[Tile]], Any], grid: Grid) -> None:
        self.work, self.grid = work, grid


def _work_on(tiles: Callable[..., Iterator[Tile]], shared: _Shared, *inputs: Any) -> Any:
    return shared.work(tiles(shared.grid, *inputs))


def _frames_per_task(n_frames: int) -> int:
    client = active_client()
    threads = sum(client.nthreads().values()) if client else dask.config.get("num_workers", None) or CPU_COUNT
    threads = max(threads, 1)
    rounds = max(TASKS_PER_THREAD, math.ceil(n_frames / (threads * MAX_TASK_FRAMES)))
    return max(MIN_TASK_FRAMES, math.ceil(n_frames / (threads * rounds)))


def _add_up(sums: Sequence[Sum], grid: Grid, n_files: int, tiles: Iterator[Tile]) -> list[Totals]:
    states = [(each, each.start(grid, n_files)) for each in sums]
    for tile in tiles:
        for each, state in states:
            each.add(state, tile)
    return [packed(each.totals(state)) for each, state in states]


def _merge_each(*parts: list[Totals]) -> list[Totals]:
    return [merge(*totals) for totals in zip(*parts, strict=True)]
