"""The private names of xarray's that kelpiex uses. If one changes, the tests of the compiled path fail."""

from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing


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
    """What lies behind xarray's lazy indexing, and the outer indexers that are applied to it in turn."""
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
        """xarray checks no bounds, so an index past the end of a slice would give a frame beyond it."""
        for positions, size in zip(self._broadcast_indexes(key)[1].tuple, self.shape, strict=True):
            if not isinstance(positions, slice) and not self._in_memory:
                np.broadcast_to(0, size)[positions]  # raises IndexError
        return super().__getitem__(key)

    def chunk(self, *arguments: Any, **keywords: Any) -> Any:
        """xarray names chunks after the path as typed and its time of change.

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
    """A variable as `xr.open_dataset` gives it: indexing is lazy, and values that were read are kept."""
    lazy = indexing.CopyOnWriteArray(indexing.LazilyIndexedArray(OuterIndexed(array)))
    return xr.Variable(dims, indexing.MemoryCachedArray(lazy), attrs)


def unloaded(variable: xr.Variable) -> Any:
    """`variable.data` would read the frames of an unchunked variable."""
    return variable._data


def is_loaded(variable: xr.Variable) -> bool:
    return bool(variable._in_memory)
