"""Builds the Dask graph of a result: the tasks that read tiles, add up their totals and finish it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import call, getitem
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.system import CPU_COUNT

from kelpiex._compat.dask_internals import item_task
from kelpiex._engine.tally import Sum, Totals, merge, packed
from kelpiex._parallel.client import active_client
from kelpiex._tiles.tile import Grid, Source, Tile

# At most 1 GB a task, so that progress shows, Ctrl-C is prompt and a lost worker costs little.
MIN_TASK_FRAMES, MAX_TASK_FRAMES = 8192, 2**19
TASKS_PER_THREAD = 2
FAN_IN = 4
_graph_with: Any = HighLevelGraph.from_collections  # Dask's annotations take no Delayed for a collection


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
        """A hash of the grid. With a sum's token and the frames of the source, it decides the totals."""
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
        """Makes the tasks that call `work` on their tiles, in the order of the files.

        `token` stands for `work` in their keys.
        """
        per_task = frames_per_task or _frames_per_task(self.source.n_frames)
        name = (
            f"{name}-{tokenize(self.source.token, self.grid_token, self.n_files, token, lookahead, per_task)}"
        )
        parts, inputs, arrays = self.source.split(lookahead, per_task)
        layer = {**inputs, f"work-{name}": _Shared(work, self.grid)}
        for number, part in enumerate(parts):
            layer[name, number] = (partial(_work_on, part.tiles), f"work-{name}", *part.inputs)
        graph = _graph_with(name, layer, arrays)
        return [Delayed((name, number), graph, layer=name) for number in range(len(parts))]

    def sum_tasks(
        self, sums: Sequence[Sum], tokens: Sequence[str], frames_per_task: int | None = None
    ) -> list[Delayed]:
        """Makes the tasks that each list the totals of every sum over their share of the frames."""
        work = partial(_add_up, sums, self.grid, self.n_files)
        lookahead = max(each.lookahead for each in sums)
        return self.tasks("sum", work, list(tokens), lookahead=lookahead, frames_per_task=frames_per_task)


class Request(NamedTuple):
    """One sum over the frames of a Dataset."""

    reading: Reading
    sum: Sum
    token: str  # equal sums have equal tokens
    is_in_graph: bool = False  # a lazy result has a read for it already

    @classmethod
    def of(cls, reading: Reading, counted: Sum) -> "Request":
        return cls(reading, counted, tokenize(counted))


def lazy_totals(requests: Sequence[Request]) -> list[Delayed]:
    """Returns the `Totals` of sums over the same frames, from one read. Equal sums are made once."""
    if not requests:
        return []
    distinct = {request.token: request for request in requests}
    tasks = requests[0].reading.sum_tasks([each.sum for each in distinct.values()], list(distinct))
    totals = dict(zip(distinct, added_up(tasks, list(distinct.values())), strict=True))
    return [totals[request.token] for request in requests]


def added_up(tasks: list[Delayed], requests: Sequence[Request]) -> list[Delayed]:
    """Merges the results of `sum_tasks`, a few at a time, into the totals of each request."""
    keys, name = [task.key for task in tasks], f"merge-{tasks[0].key[0]}"
    merges: dict[Any, Any] = {}
    while len(keys) > 1:
        groups = [keys[start : start + FAN_IN] for start in range(0, len(keys), FAN_IN)]
        keys = [(name, len(merges) + number) for number in range(len(groups))]
        merges.update((key, (_merge_each, *group)) for key, group in zip(keys, groups, strict=True))
    totals = {f"total-{position}-{name}": (getitem, keys[0], position) for position in range(len(requests))}
    layer = _TotalsLayer(merges | totals)
    layer.requests = dict(zip(totals, requests, strict=True))
    graph = _graph_with(name, layer, tasks[:1])
    return [Delayed(key, graph, layer=name) for key in totals]


class _TotalsLayer(MaterializedLayer):
    """The last layer of a read. It says which sum each of its totals is."""

    requests: dict[str, Request]

    def __reduce__(self) -> Any:
        return MaterializedLayer, (self.mapping, self.annotations)  # a scheduler needs only the tasks


def _totals_layers(result: xr.Dataset) -> dict[str, _TotalsLayer]:
    layers = getattr(result.__dask_graph__(), "layers", {})
    return {name: layer for name, layer in layers.items() if isinstance(layer, _TotalsLayer)}


def requests_in(result: xr.Dataset) -> list[Request]:
    """Returns the sums that a lazy result would read when it is computed."""
    layers = _totals_layers(result).values()
    return [request._replace(is_in_graph=True) for layer in layers for request in layer.requests.values()]


def with_totals(result: xr.Dataset, totals: Sequence[Totals | None]) -> xr.Dataset:
    """Returns the lazy result, with the totals of `requests_in` in place of their reads.

    None keeps a read.
    """
    remaining = iter(totals)
    given: dict[str, Any] = {}
    for name, layer in _totals_layers(result).items():
        its = {key: next(remaining) for key in layer.requests}
        if None not in its.values():
            given[name] = {key: (partial(dict, each),) for key, each in its.items()}
    if not given:
        return result
    result = result.copy()
    for variable in result.variables.values():
        if variable.chunks is not None and isinstance(graph := variable.data.dask, HighLevelGraph):
            array, names = variable.data, given.keys() & graph.layers.keys()
            graph = HighLevelGraph(
                {**graph.layers, **{name: given[name] for name in names}},
                {**graph.dependencies, **{name: set() for name in names}},
            )
            variable.data = da.Array(graph.cull_layers([array.name]), array.name, array.chunks, meta=array)
    return result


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


LARGE_BYTES = 1_000_000


def task(name: str, function: Callable[..., Any], inputs: Sequence[Delayed], token: object) -> Delayed:
    """Makes one task that calls `function` on `inputs`. Its key is made from `token` and theirs."""
    key = f"{name}-{tokenize(token, [each.key for each in inputs])}"
    # As a second input, the function keeps Dask from fusing this with the last merge and holding its parts.
    layer = {f"step-{key}": function, key: (call, f"step-{key}", *(each.key for each in inputs))}
    return Delayed(key, _graph_with(key, layer, inputs))


def array_in(arrays: Delayed, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> da.Array:
    """Takes one lazy array out of a task that returns a dict of newly made arrays."""
    label = f"{name}-{arrays.key}"
    key = (label, *(0,) * len(shape))
    layer: dict[Any, Any] = {key: item_task(key, arrays.key, name)}
    before: Any = arrays.dask  # `from_collections` would take as long as all the rest
    graph = HighLevelGraph({**before.layers, label: layer}, {**before.dependencies, label: {arrays.key}})
    array = da.Array(graph, label, tuple((size,) for size in shape), meta=np.empty((0,) * len(shape), dtype))
    if array.nbytes > LARGE_BYTES:
        # Dask copies a computed chunk in case its graph holds it, but here each computation makes its own.
        # For a calibrated histogram of 256 pairs, the copy would take the process past 1 GB. What is
        # made from this array, by `persist` too, copies as usual. xarray would refuse a subclass.
        array.__dask_postcompute__ = lambda: (_only_chunk, ())  # type: ignore[method-assign]
    return array


def _only_chunk(chunks: Any) -> Any:
    while isinstance(chunks, list | tuple):
        (chunks,) = chunks
    return chunks if chunks.flags.writeable else chunks.copy()
