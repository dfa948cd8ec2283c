"""Whether a Dataset can still be single exposures of distinct pixels, and its arrays for the general path."""

from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._dataset.arrays import CHUNK_FRAMES, DIMS
from kelpiex._tiles.arrays import Arrays
from kelpiex._util.errors import KelpieError

MAX_PIXELS = 2**15 - 1
_WHICH_FRAME = ("file_id", "frame_in_file")
_ANALYSE_FIRST = "Analyse the frames as they were recorded, and combine the results."


def require_exposures(ds: xr.Dataset, field: str, name: str) -> None:
    data = ds.variables[field]
    if not set(data.dims) <= set(DIMS) or not all(dim in data.dims or dim in ds.coords for dim in DIMS[:2]):
        raise KelpieError(
            f"{name}: {field} has dims {data.dims}. An analysis needs {DIMS}; select with isel."
        )
    if data.dtype.kind not in "iuf":
        raise KelpieError(f"{name}: {field} holds {data.dtype}, not counts or codes. {_ANALYSE_FIRST}")
    if not data.size:
        empty = next(dim for dim, size in data.sizes.items() if not size)
        raise KelpieError(f"{name}: the selection holds no {empty}s. Select at least one.")
    labels = [ds.variables[label] for label in _WHICH_FRAME if label in ds.variables]
    if "valid" in ds.variables and (ds["valid"].dtype != bool or not set(ds["valid"].dims) <= {"frame"}):
        raise KelpieError(
            f"{name}: valid must be True or False for each frame, or True for all. Assign it so, or drop it."
        )
    if "frame" not in data.dims and (not labels or any(label.ndim for label in labels)):
        raise KelpieError(
            f"{name}: {field} has no frame dimension and does not say which frame it is, as after a sum or "
            f"a mean over frames. It is no single exposure. {_ANALYSE_FIRST}"
        )
    if any(label.dtype.kind not in "iu" or not set(label.dims) <= {"frame"} for label in labels):
        raise KelpieError(
            f"{name}: file_id and frame_in_file are not one whole number for each frame, as after coarsen, "
            f"pad or interp. These are no single exposures. {_ANALYSE_FIRST}"
        )


def pixel_labels(ds: xr.Dataset, field: str, name: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    labels = []
    for dim in DIMS[:2]:
        values = np.atleast_1d(ds.variables[dim].values if dim in ds.variables else np.arange(ds.sizes[dim]))
        if (
            values.dtype.kind not in "iuf"
            or values.shape != (ds.variables[field].sizes.get(dim, 1),)
            or (values % 1 != 0).any()
        ):
            raise KelpieError(
                f"{name}: {dim} does not number single pixels, as after coarsen. {_ANALYSE_FIRST}"
            )
        if len(np.unique(values)) < len(values):
            raise KelpieError(
                f"{name} holds a {dim} twice, whose pixels would count twice. Select each once."
            )
        labels.append(values.astype(np.int64))
    if len(labels[0]) * len(labels[1]) > MAX_PIXELS:
        raise KelpieError(f"{name} has over {MAX_PIXELS:,} pixels, and the sensor has 1,024. Select fewer.")
    return labels[0], labels[1]


def block_arrays(ds: xr.Dataset, field: str) -> tuple[Arrays, list[str]]:
    """The arrays of an `ArraySource`, in chunks of whole frames, and notes on what is assumed."""
    data = ds.variables[field]
    sizes = {dim: data.sizes.get(dim, 1) for dim in DIMS}
    if data.chunks is None:
        data = _chunked(data, {"frame": CHUNK_FRAMES} if "frame" in data.dims else {})
    data = (data.transpose(*DIMS) if data.ndim == len(DIMS) else data.set_dims(sizes)).chunk(
        {"row": -1, "col": -1}
    )
    chunks = (data.chunksizes["frame"],)
    labelled = all(label in ds.variables for label in _WHICH_FRAME)

    def label(name: str, dtype: type) -> Any:
        if name not in ds.variables:
            return None
        found = ds.variables[name]
        found = found if found.dims == ("frame",) else found.set_dims({"frame": sizes["frame"]})
        return _chunked(found, {"frame": chunks[0]}).data.astype(dtype)

    if labelled:
        file_id, frame_in_file = (label(name, np.int64) for name in _WHICH_FRAME)
    else:
        file_id = da.zeros(sizes["frame"], dtype=np.int64, chunks=chunks)
        frame_in_file = da.arange(sizes["frame"], dtype=np.int64, chunks=chunks)
    arrays = Arrays(data.data, file_id, frame_in_file, label("idle", bool), label("valid", bool))
    return arrays, [] if labelled else [
        "Without file_id and frame_in_file, the frames are taken as one file."
    ]


def _chunked(variable: xr.Variable, chunks: dict[str, Any]) -> xr.Variable:
    # A random name spares hashing what is in memory, which would take longer than analysing it.
    return variable.to_base_variable().chunk(chunks, name=f"frames-{uuid4().hex}")
