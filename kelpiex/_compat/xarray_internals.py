"""Holds the private names of xarray that kelpiex uses, for lazy indexing, quick Datasets and arithmetic.

If one of them changes, the tests of the compiled path or of results' arithmetic fail.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.computation.ops import inplace_to_noninplace_op
from xarray.core import indexing
from xarray.core.indexes import create_default_index_implicit


class OuterIndexed(BackendArray):
    """Shows xarray an array whose indexers each act on their own axis."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self.array.__getitem__)


# Each of these stands for its `array` as it is. Loading or assigning replaces that by NumPy's.
_WRAPPERS = (
    indexing.ImplicitToExplicitIndexingAdapter,
    indexing.MemoryCachedArray,
    indexing.CopyOnWriteArray,
    OuterIndexed,
)


def lazy_index(data: Any) -> tuple[Any, list[tuple[Any, ...]]]:
    """Returns what lies behind xarray's lazy indexing, and the outer indexers applied to it in turn."""
    keys: list[tuple[Any, ...]] = []
    while type(data) in (indexing.LazilyIndexedArray, *_WRAPPERS):
        if type(data) is indexing.LazilyIndexedArray:
            keys.insert(0, data.key.tuple)
        data = data.array
    return data, keys


class BackendVariable(xr.Variable):
    """What `xr.open_dataset` gets. It mends two things that xarray does to any lazy array."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        """Checks bounds, which xarray does not: an index past the end of a slice would give a frame beyond
        it.
        """
        for positions, size in zip(self._broadcast_indexes(key)[1].tuple, self.shape, strict=True):
            if not isinstance(positions, slice) and not self._in_memory:
                np.broadcast_to(0, size)[positions]  # raises IndexError
        return super().__getitem__(key)

    def chunk(self, *arguments: Any, **keywords: Any) -> Any:
        """Names the chunks after the run.

        xarray would name them after the path as typed and its time of change.

        The runs of `open_groups` share those, as may equal folders across a `chdir`, and Dask would take
        one run's frames for another's.
        """
        options = keywords.get("from_array_kwargs") or {}
        if options.get("name") and (own := getattr(lazy_index(self._data)[0], "dask_name", None)):
            keywords["from_array_kwargs"] = options | {"name": f"{options['name']}-{own}"}
        return self.to_base_variable().chunk(*arguments, **keywords)


def lazily_indexed(dims: tuple[str, ...], array: Any, *labels: Any) -> xr.Variable:
    return BackendVariable(dims, indexing.LazilyIndexedArray(OuterIndexed(array)), *labels)


def read_once(dims: tuple[str, ...], array: Any, attrs: dict[Any, Any]) -> xr.Variable:
    """Returns a variable that, like those of `xr.open_dataset`, is indexed lazily and keeps what it reads."""
    lazy: Any = indexing.LazilyIndexedArray(OuterIndexed(array))
    return xr.Variable(dims, indexing.MemoryCachedArray(indexing.CopyOnWriteArray(lazy)), attrs)


def unloaded(variable: xr.Variable) -> Any:
    """Returns a variable's data as it is. `variable.data` would read the frames of an unchunked variable."""
    return variable._data


def is_loaded(variable: xr.Variable) -> bool:
    return bool(variable._in_memory)


def dataset_of(
    variables: Mapping[Any, xr.Variable], coordinates: Collection[Any], attrs: Mapping[Any, Any]
) -> xr.Dataset:
    """Builds a Dataset without aligning or copying the variables. Sizes that differ raise ValueError."""
    indexed, indexes = dict(variables), dict[Any, Any]()
    for name, each in variables.items():
        if each.dims == (name,):
            index, axes = create_default_index_implicit(each)
            indexed |= axes
            indexes |= dict.fromkeys(axes, index)
    names = {name for name in variables if name in coordinates or name in indexes}
    return xr.Dataset._construct_direct(indexed, names, attrs=dict(attrs), indexes=indexes)


def assigned(ds: xr.Dataset, **values: Any) -> xr.Dataset:
    """Like `ds.assign`, for scalars and (dims, array) along the dimensions that it has."""
    return ds._replace({**ds.variables, **{name: xr.as_variable(each) for name, each in values.items()}})


def unindexed(variables: Mapping[Any, xr.Variable], attrs: Mapping[Any, Any]) -> xr.Dataset:
    """Returns a Dataset without coordinates, so that its arithmetic has nothing to align."""
    return xr.Dataset._construct_direct(dict(variables), set(), attrs=dict(attrs))


def override_arithmetic(applies: Callable[..., bool], combine: Callable[..., xr.Dataset]) -> None:
    """Lets `combine(left, right, operator)` do each operation of two Datasets for which `applies` is true.

    xarray has no public hook for this, and a subclass would be lost in every DataTree and opened file.
    All other arithmetic is passed on untouched.
    """
    binary, in_place = xr.Dataset._binary_op, xr.Dataset._inplace_binary_op

    def binary_op(self: Any, other: Any, f: Any, reflexive: bool = False, *more: Any, **named: Any) -> Any:
        operands = (other, self) if reflexive else (self, other)
        if isinstance(other, xr.Dataset) and applies(*operands, f):
            return combine(*operands, f)
        return binary(self, other, f, reflexive, *more, **named)

    def inplace_binary_op(self: Any, other: Any, f: Any) -> Any:
        if isinstance(other, xr.Dataset) and applies(self, other, inplace_to_noninplace_op(f)):
            return NotImplemented  # Python then takes a -= b for a = a - b
        return in_place(self, other, f)

    xr.Dataset._binary_op = binary_op  # type: ignore[method-assign]
    xr.Dataset._inplace_binary_op = inplace_binary_op  # type: ignore[method-assign]
