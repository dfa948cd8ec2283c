"""Finds which runs and masks went into a Dataset. They travel with `file_id`, which lies along `frame`.

xarray's `concat` keeps only the first attributes, and may keep only the first scalar coordinates
and the first mask. But a Dask graph holds all that it is made of. Loaded frames have no graph, and
keep the first run in the `encoding` of their `file_id`.
"""

from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from kelpiex._compat.xarray_internals import lazy_index, unloaded
from kelpiex._dataset.arrays import ORIGIN, RunArray, RunIndex
from kelpiex._dataset.selection import graph_data


@dataclass(frozen=True, eq=False)
class _Mask:
    key: str
    sensor: NDArray[np.bool_]
    after: tuple[str, ...]  # the masks that the Dataset had been given before
    n_runs: int  # that it was given to


def _in_graph(ds: xr.Dataset) -> list[object]:
    data = unloaded(ds.variables["file_id"]) if "file_id" in ds.variables else None
    return [value for _, value in graph_data(data)] if isinstance(data, da.Array) else []


def runs_in(ds: xr.Dataset) -> list[RunIndex]:
    """Returns every run that is known to have gone in, also those of which no frame is left."""
    found = [array.index for array, _ in map(lazy_index, _in_graph(ds)) if isinstance(array, RunArray)]
    if "file_id" in ds.variables and ORIGIN in ds.variables["file_id"].encoding:
        found.append(ds.variables["file_id"].encoding[ORIGIN])
    return list(dict.fromkeys(found))


def joined_masks(ds: xr.Dataset) -> list[NDArray[np.bool_]]:
    """Returns the masks of the runs that were joined, unless one mask was given to all of them."""
    masks = [value for value in _in_graph(ds) if isinstance(value, _Mask)]
    last = {mask.key for mask in masks} - {key for mask in masks for key in mask.after}
    is_partial = len(last) > 1 or any(mask.n_runs < len(runs_in(ds)) for mask in masks if mask.key in last)
    return [mask.sensor for mask in masks] if is_partial else []


def with_mask_recorded(ds: xr.Dataset, sensor: NDArray[np.bool_]) -> xr.Dataset:
    """Adds the mask to the graph of `file_id`.

    No task uses the mask, so the labels keep their name and their values.
    """
    ids = unloaded(ds.variables["file_id"]) if "file_id" in ds.variables else None
    if not isinstance(ids, da.Array):
        return ds
    after = tuple(sorted(value.key for value in _in_graph(ds) if isinstance(value, _Mask)))
    key = f"mask-{tokenize(sensor, after, ids.name)}"
    graph = HighLevelGraph.merge(
        ids.dask, HighLevelGraph({key: {key: _Mask(key, sensor, after, len(runs_in(ds)))}}, {key: set()})
    )
    recorded: Any = da.Array(graph, ids.name, ids.chunks, meta=ids)
    return ds.assign_coords(file_id=ds.variables["file_id"].copy(deep=False, data=recorded))
