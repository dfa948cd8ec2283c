"""Proves that a Dataset is a pure selection of runs, so that tasks can read its files directly.

Its Dask graph is run on stand-ins for the arrays. A `StandIn` records how it is indexed and joined, and
raises `NotASelection` on anything else.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from kelpiex._compat import dask_internals
from kelpiex._compat.xarray_internals import is_loaded, lazy_index, unloaded
from kelpiex._dataset.arrays import DIMS, FRAME_LABELS, RunArray, RunIndex
from kelpiex._tiles.tile import Filter, as_array

Numbers = range | NDArray[np.int64]


class NotASelection(BaseException):
    """A stand-in was asked for more than indexing.

    It is no Exception, so that code which catches any error cannot pass for a selection.
    """


class Piece(NamedTuple):
    run_index: RunIndex
    frames: Numbers  # counted through the run


def same(one: Numbers, other: Numbers) -> bool:
    if isinstance(one, range) and isinstance(other, range):
        return one == other
    return np.array_equal(as_array(one), as_array(other))


def _compact(numbers: NDArray[np.int64]) -> Numbers:
    step = int(numbers[1] - numbers[0]) if len(numbers) > 1 else 1
    if len(numbers) and step and (np.diff(numbers) == step).all():
        return range(int(numbers[0]), int(numbers[-1]) + step, step)
    return numbers


def _indexed(numbers: Numbers, key: Any) -> Numbers:
    if isinstance(key, slice):
        return numbers[key]
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return range(numbers[key], numbers[key] + 1)
    if (
        not isinstance(key, np.ndarray | list)
        or (key := np.asarray(key)).ndim != 1
        or key.dtype.kind not in "iu"
    ):
        raise NotASelection
    key = np.asarray(key, np.int64)
    if len(key) and not -len(numbers) <= key.min() <= key.max() < len(numbers):
        raise NotASelection
    if isinstance(numbers, range):
        return _compact(numbers.start + numbers.step * (key % max(len(numbers), 1)))
    return _compact(numbers[key])


def _indexed_pieces(pieces: Sequence[Piece], key: Any) -> list[Piece]:
    if len(pieces) == 1:
        return [Piece(pieces[0].run_index, _indexed(pieces[0].frames, key))]
    starts = np.cumsum([0, *(len(piece.frames) for piece in pieces)])
    positions = as_array(_indexed(range(starts[-1]), key))
    which = np.searchsorted(starts, positions, "right") - 1
    frames = np.concatenate([as_array(piece.frames) for piece in pieces])[positions]
    # Frames of one run stay one piece, however they are shuffled.
    runs = np.unique([id(piece.run_index) for piece in pieces], return_inverse=True)[1][which]
    edges = [0, *(np.flatnonzero(np.diff(runs)) + 1), len(positions)]
    return [
        Piece(pieces[which[start]].run_index, _compact(frames[start:stop]))
        for start, stop in zip(edges, edges[1:], strict=False)  # noqa: RUF007
        if stop > start
    ]


class StandIn(NDArrayOperatorsMixin):
    __slots__ = ("axes", "cols", "filters", "name", "pieces", "rows", "shape")
    dtype = np.dtype(object)  # Dask takes for an array what has a type and a shape

    def __init__(
        self,
        name: str,
        axes: tuple[str, ...],
        rows: Numbers,
        cols: Numbers,
        pieces: Sequence[Piece],
        filters: tuple[Filter, ...] = (),
    ) -> None:
        self.name, self.axes, self.rows, self.cols = name, axes, rows, cols
        self.pieces, self.filters = pieces, filters
        sizes = {"row": len(rows), "col": len(cols), "frame": sum([len(piece.frames) for piece in pieces])}
        self.shape = tuple([sizes[axis] for axis in axes])

    @classmethod
    def of(cls, array: RunArray, frames: range | None = None) -> "StandIn":
        rows, cols = map(range, array.shape[:-1] or (0, 0))
        pieces = [Piece(array.index, range(array.shape[-1]) if frames is None else frames)]
        return cls(array.name, DIMS[-array.ndim :], rows, cols, pieces)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    def _with(self, **changes: Any) -> "StandIn":
        return StandIn(**{name: getattr(self, name) for name in self.__slots__ if name != "shape"} | changes)

    def outer(self, key: tuple[Any, ...]) -> "StandIn":
        """Indexes the stand-in, with each indexer acting on its own axis."""
        if len(key) > self.ndim:
            raise NotASelection
        if all(
            type(each) is slice and each.indices(size) == (0, size, 1)
            for each, size in zip(key, self.shape, strict=False)
        ):  # as Dask asks for each file of `open_mfdataset`
            return self
        rows, cols, pieces, axes = self.rows, self.cols, self.pieces, self.axes
        for axis, its_key in zip(self.axes, key, strict=False):
            if axis == "frame":
                pieces = _indexed_pieces(pieces, its_key)
            elif axis == "row":
                rows = _indexed(rows, its_key)
            else:
                cols = _indexed(cols, its_key)
            if isinstance(its_key, int | np.integer):
                axes = tuple(each for each in axes if each != axis)
        return StandIn(self.name, axes, rows, cols, pieces, self.filters)

    def __getitem__(self, key: Any) -> "StandIn":
        key = key if isinstance(key, tuple) else (key,)
        others = [each for each in key if type(each) is not slice]
        # NumPy pairs several such indexers up, and may move their axis.
        if len(others) > 1 and not all(isinstance(each, int | np.integer) for each in others):
            raise NotASelection
        return self.outer(key)

    def filtered(self, by: Filter, rows: NDArray[np.int64], cols: NDArray[np.int64]) -> "StandIn":
        """Records a filter.

        The filter was made for these pixels, so they must be the ones that the data is of.
        """
        if self.axes != DIMS or not same(self.rows, rows) or not same(self.cols, cols):
            raise NotASelection
        return self._with(filters=(*self.filters, by))

    def copy(self, *args: Any, **kwargs: Any) -> "StandIn":
        return self

    def transpose(self, axes: Sequence[int]) -> "StandIn":
        return self._with(axes=tuple(self.axes[axis] for axis in axes))

    def take(self, indices: Any, axis: int) -> "StandIn":
        return self.outer((slice(None),) * (axis % self.ndim) + (indices,))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "StandIn":
        if not kwargs.keys() <= {"axis", "axes"}:
            raise NotASelection
        if function is np.concatenate:
            return joined(*args, **kwargs)
        if function in (np.transpose, np.take) and args[0] is self:
            result: StandIn = getattr(self, function.__name__)(*args[1:], **kwargs)
            return result
        raise NotASelection

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotASelection

    def __getattr__(self, name: str) -> NoReturn:
        """Refuses all other methods of an array. Dask only probes for `flags` and private names."""
        is_work = hasattr(np.ndarray, name) and name != "flags" and not name.startswith("_")
        raise NotASelection if is_work else AttributeError(name)

    # The operators, which the base class gives, all end in __array_ufunc__.
    __array__ = __array_ufunc__ = __bool__ = __iter__ = __len__ = __setitem__ = _refuse
    __hash__ = object.__hash__


def same_pieces(one: Sequence[Piece], other: Sequence[Piece]) -> bool:
    """Tests whether two lists hold the same frames.

    It may miss that for lists that are cut differently, which only costs speed.
    """
    one, other = _merged(one), _merged(other)
    return len(one) == len(other) and all(
        (a.run_index is b.run_index or a.run_index.token == b.run_index.token) and same(a.frames, b.frames)
        for a, b in zip(one, other, strict=True)
    )


def _merged(pieces: Sequence[Piece]) -> list[Piece]:
    """Joins ranges that go on from each other."""
    merged: list[Piece] = []
    for index, frames in pieces:
        if not len(frames):
            continue
        if merged and merged[-1].run_index is index:
            last = merged[-1].frames
            if isinstance(last, range) and isinstance(frames, range):
                step = frames[0] - last[-1]
                if step and all(len(each) == 1 or each.step == step for each in (last, frames)):
                    merged[-1] = Piece(index, range(last[0], frames[-1] + step, step))
                    continue
        merged.append(Piece(index, frames))
    return merged


def joined(blocks: Sequence[Any], axis: int = 0) -> StandIn:
    if not all(isinstance(block, StandIn) for block in blocks):
        raise NotASelection
    first: StandIn = blocks[0]
    along, token = first.axes[axis], cache(tokenize)
    for block in blocks[1:]:
        if (
            (block.name, block.axes) != (first.name, first.axes)
            or list(map(token, block.filters)) != list(map(token, first.filters))
            or (along != "row" and not same(block.rows, first.rows))
            or (along != "col" and not same(block.cols, first.cols))
            or (along != "frame" and not same_pieces(block.pieces, first.pieces))
        ):
            raise NotASelection
    if along == "frame":
        return first._with(pieces=_merged([piece for block in blocks for piece in block.pieces]))
    numbers = np.concatenate([as_array(getattr(block, f"{along}s")) for block in blocks])
    return first._with(**{f"{along}s": _compact(numbers)})


def selection_of(ds: xr.Dataset, field: str) -> StandIn | None:
    """Returns the selection that `field` holds. It is None unless that is proved and the labels fit it."""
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
    """Runs a variable's graph on stand-ins.

    Swapping the names of two dimensions or variables changes no graph, so those are compared too.
    """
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
    """Yields the objects that a graph starts from, with their keys. Each is a layer of its own."""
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
            if name in self._known:
                continue
            cuts = [cut for cut in dask_internals.cuts_of(layer) if cut[1] in self._values]
            self._values.update({key: self._values[source][slices] for key, source, slices in cuts})
            self._tasks.update(dict.fromkeys(key for key, *_ in cuts) or layer.items())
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
