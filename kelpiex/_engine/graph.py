"""Dask tasks that read many files each, and the tree that adds up their totals."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT

from kelpiex._client import active_client
from kelpiex._engine.accumulators import Accumulator, Tile
from kelpiex._engine.tally import Totals, as_dataset, merge, packed
from kelpiex._raw.blocks import TILE, tiles
from kelpiex._raw.frame import PIXELS
from kelpiex._raw.reader import RawFile, word_buffer
from kelpiex._raw.run import Run

# At most 1 GB a task, so that progress shows, Ctrl-C is prompt and a lost worker costs little.
MIN_TASK_FRAMES, MAX_TASK_FRAMES = 8192, 2**19
TASKS_PER_THREAD = 2
FAN_IN = 4


class Segment(NamedTuple):
    file: RawFile
    number: int
    start: int
    stop: int


class _Plan:
    """Keeps Dask from looking inside the accumulators, which it sends once to each worker."""

    def __init__(self, accumulators: Sequence[Accumulator]) -> None:
        self.accumulators = accumulators


def fold(run: Run, accumulators: Sequence[Accumulator]) -> list[Delayed]:
    """Each accumulator's sums as a delayed Dataset, all from one read."""
    per_task = _frames_per_task(run.n_frames)
    name = f"fold-{tokenize(run.token, list(accumulators), per_task, TILE)}"
    layer: dict[Any, Any] = {f"plan-{name}": _Plan(accumulators)}
    keys = []
    for number, segments in enumerate(_split(run.files, per_task)):
        keys.append((name, number))
        # Each task carries its own files only.
        layer[keys[-1]] = (partial(_sum_segments, segments), f"plan-{name}")
    root = add_tree(layer, f"merge-{name}", keys, _merge_each)
    for position in range(len(accumulators)):
        # With a second input Dask does not fuse it with the last merge, whose parts would stay in memory.
        layer[f"total-{position}-{name}"] = (partial(_total, position), root, f"plan-{name}")
    graph = HighLevelGraph.from_collections(name, layer)
    return [Delayed(f"total-{position}-{name}", graph, layer=name) for position in range(len(accumulators))]


def add_tree(layer: dict[Any, Any], name: str, keys: list[Any], combine: Callable[..., Any]) -> Any:
    """Adds tasks that combine `keys`, a few at a time, and returns the key of the last."""
    level = 0
    while len(keys) > 1:
        groups = [keys[start : start + FAN_IN] for start in range(0, len(keys), FAN_IN)]
        keys = [(name, level, number) for number in range(len(groups))]
        layer.update((key, (combine, *group)) for key, group in zip(keys, groups, strict=True))
        level += 1
    return keys[0]


def _frames_per_task(n_frames: int) -> int:
    client = active_client()
    threads = sum(client.nthreads().values()) if client else dask.config.get("num_workers", None) or CPU_COUNT
    threads = max(threads, 1)
    rounds = max(TASKS_PER_THREAD, math.ceil(n_frames / (threads * MAX_TASK_FRAMES)))
    return max(MIN_TASK_FRAMES, math.ceil(n_frames / (threads * rounds)))


def _split(files: Sequence[RawFile], per_task: int) -> Iterator[list[Segment]]:
    segments: list[Segment] = []
    room = per_task
    for number, file in enumerate(files):
        start = 0
        while start < file.nframes:
            stop = min(file.nframes, start + room)
            segments.append(Segment(file, number, start, stop))
            room -= stop - start
            start = stop
            if not room:
                yield segments
                segments, room = [], per_task
    if segments:
        yield segments


def _sum_segments(segments: list[Segment], plan: _Plan) -> list[Totals]:
    lookahead = max(accumulator.lookahead for accumulator in plan.accumulators)
    sums = [accumulator.summing() for accumulator in plan.accumulators]
    for summing in sums:
        next(summing)
    # Once for all files: a Dask worker returns freed memory to the system, and fresh pages are slow.
    buffer = word_buffer(TILE + lookahead)
    room = np.empty((2, len(buffer) * PIXELS), np.int16)
    for file, number, start, stop in segments:
        for first, words in tiles(file, start, stop, lookahead=lookahead, buffer=buffer):
            tile = Tile(words.view(np.uint32), min(TILE, stop - first), number, room)
            for summing in sums:
                summing.send(tile)
    return [packed(summing.send(None) or {}) for summing in sums]


def _merge_each(*parts: list[Totals]) -> list[Totals]:
    return [merge(*totals) for totals in zip(*parts, strict=True)]


def _total(position: int, totals: list[Totals], _: _Plan) -> Any:
    return as_dataset([totals[position]])
