"""The private names of xarray's that kelpiex uses. If one changes, the tests of the compiled path fail."""

from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from kelpiex._dataset.arrays import RunArray, within
from kelpiex._dataset.entrypoint import OuterIndexed

# Each of these stands for its `array` as it is. Loading or assigning replaces that by NumPy's.
_WRAPPERS = (
    indexing.ImplicitToExplicitIndexingAdapter,
    indexing.MemoryCachedArray,
    indexing.CopyOnWriteArray,
    OuterIndexed,
)


def lazy_index(data: Any) -> tuple[RunArray, list[tuple[Any, ...]]] | None:
    """The array behind xarray's lazy indexing, and the outer indexers that are applied to it in turn."""
    keys: list[tuple[Any, ...]] = []
    while not isinstance(data, RunArray):
        if type(data) is indexing.LazilyIndexedArray:
            keys.insert(0, data.key.tuple)
        elif type(data) not in _WRAPPERS:
            return None
        data = data.array
    return data, keys


class BackendVariable(xr.Variable):
    """What `xr.open_dataset` gets. It mends two things that xarray does to any lazy array."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        """xarray checks no bounds, so an index past the end of a slice would give a frame beyond it."""
        for positions, size in zip(self._broadcast_indexes(key)[1].tuple, self.shape, strict=True):
            if not isinstance(positions, slice) and not self._in_memory:
                within(np.atleast_1d(positions), size)
        return super().__getitem__(key)

    def chunk(self, *arguments: Any, **keywords: Any) -> Any:
        """xarray names chunks after the path as typed and its time of change.

        The runs of `open_groups` share those, as may equal folders across a `chdir`, and Dask would take
        one run's frames for another's.
        """
        options = keywords.get("from_array_kwargs") or {}
        if options.get("name") and (found := lazy_index(self._data)):
            keywords["from_array_kwargs"] = options | {"name": f"{options['name']}-{found[0].index.token}"}
        return self.to_base_variable().chunk(*arguments, **keywords)


def lazily_indexed(dims: tuple[str, ...], array: RunArray, *labels: Any) -> xr.Variable:
    return BackendVariable(dims, indexing.LazilyIndexedArray(OuterIndexed(array)), *labels)


def unloaded(variable: xr.Variable) -> Any:
    """`variable.data` would read the frames of an unchunked variable."""
    return variable._data


def is_loaded(variable: xr.Variable) -> bool:
    return bool(variable._in_memory)
