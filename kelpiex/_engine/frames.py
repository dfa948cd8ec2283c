"""What every measurement needs to know about the Dataset that it was given."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._backend.arrays import CHUNK_FRAMES, FRAME_LABELS, RunIndex
from kelpiex._backend.dataset import DIMS, settings_of
from kelpiex._backend.open_run import untouched_index
from kelpiex._engine.files import FileTable, table_of_chunks, table_of_run
from kelpiex._engine.kind import Situation
from kelpiex._errors import KelpieError, first_few
from kelpiex._layout.labelled import notes_with
from kelpiex._layout.shared import SETTINGS
from kelpiex._raw.programs import field_of, require_program

_FIELDS = ("time_series", "photon_counts")
# These tell runs apart without changing a result, so a mix of them is not refused.
_IDENTITY = ("run_number", "start_time")


@dataclass(frozen=True, eq=False)
class Frames:
    ds: xr.Dataset  # chunked, with all three dimensions and the labels of its frames
    field: str
    whole_run: RunIndex | None  # given where fold may read the files instead
    files: FileTable
    settings: dict[str, Any]  # None where not given
    attrs: dict[str, str]

    @property
    def name(self) -> str:
        return self.attrs.get("run", "The Dataset")

    @property
    def is_timestamps(self) -> bool:
        return self.field == "time_series"

    @cached_property
    def data(self) -> xr.DataArray:
        """Whole numbers (row, col, frame) in chunks of whole frames; NaN where not observed."""
        data = self.ds.variables[self.field].transpose(*DIMS).chunk({"row": -1, "col": -1})
        array = xr.DataArray(data)
        if data.dtype.kind == "f":
            return xr.apply_ufunc(_whole_numbers, array, dask="parallelized", output_dtypes=[data.dtype])
        return array

    @cached_property
    def masked(self) -> xr.DataArray:
        shape = (self.ds.sizes["row"], self.ds.sizes["col"])
        if "masked" not in self.ds.variables:
            return xr.DataArray(np.zeros(shape, bool), dims=DIMS[:2])
        masked = self.ds.variables["masked"]
        if "frame" in masked.dims:
            raise KelpieError(f"{self.name} joins runs with different masks. Call mask_pixels after concat.")
        return xr.DataArray(masked.set_dims(dict(zip(DIMS[:2], shape, strict=True))).astype(bool).compute())

    @property
    def pixels(self) -> dict[str, Any]:
        """The coordinates of a result that is a map."""
        return {"row": self.ds["row"].values, "col": self.ds["col"].values, "masked": self.masked}

    def situation(self, given: Collection[str], *, named: bool) -> Situation:
        program, n_files = self.settings["program"], len(self.files.ids)
        return Situation(program, self.is_timestamps, self.settings, n_files, given, named)

    def require_timestamps(self, what: str) -> None:
        if not self.is_timestamps:
            raise KelpieError(
                f"{self.name} holds photon counts, and {what} needs timestamps. Use a run of a timestamp "
                "program such as ORT, or open this one with read_as= if its tag is wrong."
            )


def frames_of(ds: xr.Dataset | xr.DataArray) -> Frames:
    if isinstance(ds, xr.DataArray) and ds.name in _FIELDS:
        ds = ds.to_dataset()
    if not isinstance(ds, xr.Dataset) or not any(name in ds for name in _FIELDS):
        raise KelpieError(
            "Expected a run: a Dataset with time_series or photon_counts, as kx.open_run gives."
        )
    name = str(ds.attrs.get("run", "The Dataset"))
    settings = {setting: _single_value(ds, setting, name) for setting in SETTINGS}
    field = _field(ds, settings["program"], name)

    # The one place that lets fold stand in for the xarray expressions.
    whole_run = untouched_index(ds, [field, *FRAME_LABELS])
    if whole_run is None:
        ds = _chunked(_with_all_dims(ds, field, name), field)
    labelled_as = whole_run or untouched_index(ds, ["file_id", "frame_in_file"])
    files = table_of_run(labelled_as) if labelled_as else table_of_chunks(ds)
    if not files.frames.sum():
        raise KelpieError(f"{name}: the selection holds no frames. Select at least one.")

    attrs = {
        key: text for key, text in ds.attrs.items() if key.endswith("_source") or key in ("run", "run_id")
    }
    notes = []
    if len(files.runs) > 1:
        _refuse_hidden_mix(files, settings, name)
        notes = [note.text for run in files.runs for note in run.notes]
        attrs["run_id"] = " ".join(dict.fromkeys(run.run_id for run in files.runs if run.run_id))
    return Frames(ds, field, whole_run, files, settings, attrs | {"notes": notes_with(ds, *notes)})


def _single_value(ds: xr.Dataset, setting: str, name: str) -> Any:
    if setting not in ds.variables:
        return None
    values = pd.unique(ds.variables[setting].values.ravel())
    if len(values) > 1:
        if setting in _IDENTITY:
            return pd.Series(values).min() if setting == "start_time" else None
        raise _mixed(name, setting, values.tolist())
    if not len(values) or pd.isna(values[0]) or values[0] == SETTINGS[setting].not_given:
        return None
    return values[0]


def _mixed(name: str, setting: str, values: list[Any]) -> KelpieError:
    return KelpieError(
        f"{name} joins frames with mixed settings: {setting} is {first_few(values, 5, ' and ')}. "
        "Analyse each run by itself, or open them with the same setting."
    )


def _refuse_hidden_mix(files: FileTable, settings: dict[str, Any], name: str) -> None:
    """`concat` with compat="override" keeps the first run's settings for all frames."""
    opened_with = [settings_of(run) for run in files.runs]
    for setting in settings.keys() - _IDENTITY:
        values = list(dict.fromkeys(each[setting] for each in opened_with))
        if len(values) > 1 and settings[setting] in values:
            raise _mixed(name, setting, values)


def _field(ds: xr.Dataset, program: str | None, name: str) -> str:
    present = [field for field in _FIELDS if field in ds]
    if program is None:
        if len(present) > 1:
            raise KelpieError(
                f"{name}: the file names do not say whether they hold counts or timestamps. "
                "Open the run with program=, such as program='S0C' or program='ORT' (--program)."
            )
        return present[0]
    field = field_of(require_program("program", program))
    if field not in present:
        raise KelpieError(f"{name} is a run of {program}, but has no {field}. Keep that variable.")
    return field


def _with_all_dims(ds: xr.Dataset, field: str, name: str) -> xr.Dataset:
    """Restores what `isel` with a single number dropped, and labels frames that have no labels."""
    data = ds.variables[field]
    if not set(data.dims) <= set(DIMS) or not all(dim in data.dims or dim in ds.coords for dim in DIMS[:2]):
        raise KelpieError(
            f"{name}: {field} has dims {data.dims}. An analysis needs {DIMS}; select with isel."
        )
    sizes = {dim: data.sizes.get(dim, 1) for dim in DIMS}
    coords = {key: ds.variables[key] for key in ("masked",) if key in ds.variables}
    for dim in DIMS[:2]:
        coords[dim] = xr.Variable(dim, np.atleast_1d(ds[dim].values))
    for label in FRAME_LABELS.keys() & ds.variables.keys():
        found = ds.variables[label]
        coords[label] = found if found.dims == ("frame",) else found.set_dims({"frame": sizes["frame"]})
    attrs = dict(ds.attrs)
    if not {"file_id", "frame_in_file"} <= coords.keys():
        coords["file_id"] = xr.Variable("frame", np.zeros(sizes["frame"], np.int64))
        coords["frame_in_file"] = xr.Variable("frame", np.arange(sizes["frame"]))
        attrs["notes"] = notes_with(
            ds, "Without file_id and frame_in_file, the frames are taken as one file."
        )
    return xr.Dataset({field: data if data.ndim == len(DIMS) else data.set_dims(sizes)}, coords, attrs)


def _chunked(ds: xr.Dataset, field: str) -> xr.Dataset:
    """Gives the data and its labels the same chunks along `frame`."""

    def chunk(variable: xr.Variable, frames: Any) -> xr.Variable:
        # A random name spares hashing data that is already in memory.
        return variable.chunk({"frame": frames}, name=f"frames-{uuid4().hex}")

    data = ds.variables[field]
    if data.chunks is None:
        data = chunk(data, CHUNK_FRAMES)
    frames = data.chunksizes["frame"]
    labels = {label: chunk(ds.variables[label], frames) for label in FRAME_LABELS if label in ds.variables}
    return ds.drop_vars([field, *labels]).assign({field: data}).assign_coords(labels)


def _whole_numbers(values: np.ndarray) -> np.ndarray:
    if np.isinf(values).any() or (np.floor(values) < values).any():
        raise KelpieError(
            "The frames hold fractions, but analyses count whole numbers. Scale the result instead."
        )
    return values
