"""Proves that a Dataset is a pure selection of runs, by running its graph on stand-ins."""

from collections.abc import Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from kelpiex._compat import dask_internals
from kelpiex._compat.xarray_internals import is_loaded, lazy_index, unloaded
from kelpiex._dataset.arrays import FRAME_LABELS, RunArray
from kelpiex._dataset.stand_in import NotASelection, Piece, StandIn, joined, same, same_pieces
from kelpiex._tiles.source import as_array


def selection_of(ds: xr.Dataset, field: str) -> StandIn | None:
    """What `field` holds, if that is proved, and the labels that it still has are its own."""
    data = traced(ds.variables[field], field)
    if data is None:
        return None
    for axis, numbers in (("row", data.rows), ("col", data.cols)):
        if axis in ds.variables and not same(np.atleast_1d(ds.variables[axis].values), numbers):
            return None
        if len(np.unique(as_array(numbers))) < len(numbers):
            return None
    kept = [name for name in FRAME_LABELS if name in ds.variables]
    return data if all(_labels(ds.variables[name], name, data.pieces) for name in kept) else None


def _labels(variable: xr.Variable, name: Any, pieces: Sequence[Piece]) -> bool:
    if is_loaded(variable):  # labels that someone has looked at stay in memory
        expected = [RunArray(index, name).known(as_array(frames)) for index, frames in pieces]
        return bool(expected) and np.array_equal(np.atleast_1d(variable.values), np.concatenate(expected))
    label = traced(variable, name)
    return label is not None and same_pieces(label.pieces, pieces)


def traced(variable: xr.Variable, name: str) -> StandIn | None:
    """Swapping the names of two dimensions, or of two variables, changes no graph: so compare those."""
    data = unloaded(variable)
    try:
        found = _Trace(data).whole() if isinstance(data, da.Array) else _stand_in_for(data)
    except NotASelection:
        return None
    return (
        found
        if found is not None
        and (found.name, found.axes, found.shape) == (name, variable.dims, variable.shape)
        else None
    )


def _stand_in_for(data: Any) -> StandIn | None:
    array, keys = lazy_index(data)
    if not isinstance(array, RunArray):
        return None
    stand_in = StandIn.of(array)
    for key in keys:
        stand_in = stand_in.outer(key)
    return stand_in


def graph_data(array: da.Array) -> Iterator[tuple[Any, Any]]:
    """The objects that a graph starts from, with their keys. Each is a layer of its own."""
    graph: Any = array.__dask_graph__()
    for name, layer in getattr(graph, "layers", {}).items():
        if not graph.dependencies[name] and layer.is_materialized() and len(layer) == 1:
            yield from ((key, dask_internals.value_of(entry)) for key, entry in layer.items())


class _Trace:
    def __init__(self, array: da.Array) -> None:
        self._array = array
        sources = {key: (value, _stand_in_for(value)) for key, value in graph_data(array)}
        self._values: dict[Any, Any] = {key: each for key, (_, each) in sources.items() if each is not None}
        if not self._values:
            raise NotASelection
        # `open_run` made these Dask arrays itself, so their blocks are known without their tasks.
        self._known = {value.dask_name: value for value, _ in sources.values() if isinstance(value, RunArray)}
        self._tasks = _Tasks(self._known)

    def whole(self) -> StandIn:
        if self._array.name in self._known:
            return StandIn.of(self._known[self._array.name])
        graph: Any = self._array.__dask_graph__()
        for name, layer in graph.layers.items():
            if name not in self._known:
                self._tasks.update(layer.items())
        keys = self._array.__dask_keys__()
        return self._joined(keys, 0) if self._array.ndim else _checked(self._value(keys[0]))

    def _joined(self, keys: Any, axis: int) -> StandIn:
        if not isinstance(keys, list):
            return _checked(self._value(keys))
        blocks = [self._joined(inner, axis + 1) for inner in keys]
        return blocks[0] if len(blocks) == 1 else joined(blocks, axis)

    def _value(self, key: Any) -> Any:
        if key in self._values:
            return self._values[key]
        if key not in self._tasks:  # it was persisted on a cluster
            raise NotASelection
        if source := self._tasks.source_of(key):
            return StandIn.of(source, source.index.block(key[-1]))
        node = dask_internals.node_of(key, self._tasks)
        if key in node.dependencies:  # the same, where the graph holds its future
            raise NotASelection
        inputs = {each: self._value(each) for each in node.dependencies}
        # Other work, such as the condition of a `where`, is not started.
        is_work = not dask_internals.is_data(node)
        if is_work and (
            not any(map(_holds_stand_in, inputs.values())) or dask_internals.runs_foreign_code(node)
        ):
            raise NotASelection
        self._values[key] = node(inputs)
        return self._values[key]


class _Tasks(dict[Any, Any]):
    """A graph's tasks. The blocks of whole runs count as in it without being listed, since they are many."""

    def __init__(self, runs: dict[str, RunArray]) -> None:
        self._runs = runs

    def source_of(self, key: Any) -> RunArray | None:
        return self._runs.get(key[0]) if type(key) is tuple and key and type(key[0]) is str else None

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or self.source_of(key) is not None


def _holds_stand_in(value: Any) -> bool:
    return isinstance(value, StandIn)


def _checked(value: Any) -> StandIn:
    if not isinstance(value, StandIn):
        raise NotASelection
    return value
