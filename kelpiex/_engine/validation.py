"""Checks that a Dataset holds single exposures of distinct pixels, with one value of each setting.

It also takes out the arrays that the general path reads.
"""

from collections.abc import Iterable, Sequence
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.settings import is_close
from kelpiex._dataset.arrays import CHUNK_FRAMES, DIMS, RunIndex, settings_digest
from kelpiex._dataset.dataset import settings_of
from kelpiex._engine.files import FileTable
from kelpiex._schema.shared import SETTINGS
from kelpiex._tiles.arrays import Arrays
from kelpiex._util.errors import KelpieError, first_few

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
    """Returns the arrays of an `ArraySource`, in chunks of whole frames, and notes on what is assumed."""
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


# These tell runs apart without changing a result, so a mix of them is not refused.
_IDENTITY = ("run_number", "start_time")


def unlike(values: Iterable[Any]) -> list[Any]:
    """Returns the first of each set of values that differ only by rounding."""
    found: list[Any] = []
    for value in values:
        if not any(is_close(value, other) for other in found):
            found.append(value)
    return found


def stated_settings(ds: xr.Dataset, name: str) -> dict[str, Any]:
    """Returns the one value of each setting, or None where it is not given."""
    return {setting: _single_value(ds, setting, name) for setting in SETTINGS}


def _single_value(ds: xr.Dataset, setting: str, name: str) -> Any:
    if setting not in ds.variables:
        return None
    values = pd.unique(ds.variables[setting].values.ravel())
    if len(values) > 1 and setting in _IDENTITY:
        return pd.Series(values).min() if setting == "start_time" else None
    if len(values) > 1 and not all(is_close(values[0], value) for value in values):
        raise _mixed(name, setting, values.tolist())
    if not len(values) or pd.isna(values[0]) or values[0] == SETTINGS[setting].not_given:
        return None
    if SETTINGS[setting].units == "s" and not (values.dtype.kind in "iuf" and 0 <= values[0] < 1e9):
        raise KelpieError(f"{name}: {setting} is {values[0]}. Give it as a number of seconds, such as 8e-6.")
    return values[0]


def _mixed(name: str, setting: str, values: list[Any]) -> KelpieError:
    return KelpieError(
        f"{name} joins frames with mixed settings: {setting} is {first_few(values, 5, ' and ')}. "
        "Analyse each run by itself, or open them with the same setting."
    )


def hidden_mix(
    files: FileTable, joined: Sequence[RunIndex], settings: dict[str, Any], name: str
) -> list[str]:
    """Refuses frames of mixed settings that state only one value.

    `concat` with compat="override" keeps the first run's settings, also once its frames are sliced off.

    That is refused. A value that none of the `joined` runs was opened with is the user's own, and holds
    for all; the notes that are returned say so.
    """
    opened_with = {run: settings_of(run) for run in (*(index.run for index in joined), *files.runs)}
    notes = []
    for setting, stated in settings.items():
        if setting in _IDENTITY:
            continue
        if any(is_close(stated, each[setting]) for each in opened_with.values()):
            values = unlike([stated, *(opened_with[run][setting] for run in files.runs)])
            if len(values) > 1:
                raise _mixed(name, setting, values)
        elif stated is not None and len(opened_with) > 1:
            notes.append(f"{setting} was assigned by hand, and {stated} is taken for all the joined runs.")
    if files.n_of_lost_origin:
        stated = settings_digest(settings["program"], settings)
        known = files.settings_digests | {settings_digest(s["program"], s) for s in opened_with.values()}
        if stated in known and files.settings_digests != {stated}:
            raise KelpieError(
                f"{name} joins frames with mixed settings, and states those of one run for all. Analyse each "
                "run by itself, or open them with the same settings."
            )
    if files.holds_a_file_twice:
        raise KelpieError(
            f"{name} holds a file twice, opened with different settings. Open it once, with the right ones."
        )
    return notes
