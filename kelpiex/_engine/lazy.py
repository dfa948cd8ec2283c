"""Builds the Dask task that finishes a result, and the lazy arrays that come out of it."""

from collections.abc import Callable, Sequence
from operator import call, getitem
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

LARGE_BYTES = 1_000_000


def graph_with(name: str, layer: Any, inputs: Sequence[Any]) -> HighLevelGraph:
    """The graph of these Dask collections, with one more layer whose tasks use them."""
    return HighLevelGraph.from_collections(name, layer, inputs)


def task(name: str, function: Callable[..., Any], inputs: Sequence[Delayed], token: object) -> Delayed:
    """One task that calls `function` on `inputs`. Its key is made from `token` and theirs."""
    key = f"{name}-{tokenize(token, [each.key for each in inputs])}"
    # As a second input, the function keeps Dask from fusing this with the last merge and holding its parts.
    layer = {f"step-{key}": function, key: (call, f"step-{key}", *(each.key for each in inputs))}
    return Delayed(key, graph_with(key, layer, inputs))


def array_in(arrays: Delayed, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> da.Array:
    """One lazy array out of a task that returns a dict of newly made arrays."""
    label = f"{name}-{arrays.key}"
    layer = {(label, *(0,) * len(shape)): (getitem, arrays.key, name)}
    graph = graph_with(label, layer, [arrays])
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
