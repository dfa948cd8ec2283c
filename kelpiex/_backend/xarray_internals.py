"""The private names of xarray's that kelpiex uses. If one changes, the tests of the compiled path fail."""

from typing import Any

import xarray as xr
from xarray.core import indexing

from kelpiex._backend.arrays import RunArray
from kelpiex._backend.entrypoint import OuterIndexed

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


def unloaded(variable: xr.Variable) -> Any:
    """`variable.data` would read the frames of an unchunked variable."""
    return variable._data


def is_loaded(variable: xr.Variable) -> bool:
    return bool(variable._in_memory)
