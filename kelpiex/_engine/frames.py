"""Checks the Dataset that a measurement is given, and chooses the compiled or the general path for it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import PIXELS, SIDE
from kelpiex._camera.programs import field_of, require_program
from kelpiex._compat.dask_internals import require_task_graphs
from kelpiex._compat.xarray_internals import is_loaded
from kelpiex._dataset.dataset import FIELDS, run_in
from kelpiex._dataset.joined_runs import joined_masks, runs_in
from kelpiex._dataset.selection import selection_of
from kelpiex._engine import files as file_tables
from kelpiex._engine.files import FileTable
from kelpiex._engine.graph import Reading
from kelpiex._engine.kind import Situation
from kelpiex._engine.validation import (
    block_arrays,
    hidden_mix,
    pixel_labels,
    require_exposures,
    stated_settings,
)
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.shared import MAP
from kelpiex._tiles.files import FileSource
from kelpiex._tiles.tile import Grid, Source, as_array
from kelpiex._util.errors import KelpieError, first_few

DERIVED = (
    "The frames were derived or loaded, so what was done to them is unknown. They are taken as single "
    "exposures with the stated settings."
)
ALL_VALID = "valid is True for all frames, so no idle or garbage frame is left out."


@dataclass(frozen=True, eq=False)
class Frames:
    """A checked run, with its files, settings and mask.

    A sum's pixels are flat positions in `rows` and `cols`.
    """

    ds: xr.Dataset
    field: str
    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    masked: xr.DataArray
    reading: Reading
    files: FileTable
    settings: dict[str, Any]  # None where not given
    provenance: Provenance
    sources: dict[str, str]  # where each setting came from, by the name of the attribute that says so

    @property
    def attrs(self) -> dict[str, str]:
        """The attributes with which a result of these frames starts."""
        return self.provenance.attrs(self.sources)

    @property
    def name(self) -> str:
        return self.provenance.run or "The Dataset"

    @property
    def is_timestamps(self) -> bool:
        return self.field == "time_series"

    @property
    def is_compiled(self) -> bool:
        return isinstance(self.reading.source, FileSource)

    @property
    def pixels(self) -> dict[str, Any]:
        """The coordinates of a result that is a map."""
        return {"row": self.rows, "col": self.cols, "masked": self.masked}

    def sensor_pixels(self) -> NDArray[np.int64]:
        """Returns 32 * row + col of each position."""
        if not np.isin(np.concatenate([self.rows, self.cols]), np.arange(SIDE)).all():
            raise KelpieError(
                f"{self.name}: row and col must lie from 0 to {SIDE - 1}. Keep the sensor's numbers."
            )
        return np.asarray(SIDE * self.rows[:, None] + self.cols).ravel()

    def positions(self, pixels: NDArray[np.int64]) -> NDArray[np.int64]:
        """Converts (row, col) on the sensor to flat positions in the selection."""
        rows, cols = (
            pd.Index(labels).get_indexer(pixels[:, axis])
            for axis, labels in enumerate((self.rows, self.cols))
        )
        if (absent := (rows < 0) | (cols < 0)).any():
            names = first_few([tuple(pixel) for pixel in np.unique(pixels[absent], axis=0).tolist()])
            raise KelpieError(
                f"{self.name}: the selection does not hold {names}. Select those rows and columns."
            )
        return np.asarray(rows * len(self.cols) + cols, np.int64)

    def situation(self, given: Collection[str], *, named: bool) -> Situation:
        program, n_files = self.settings["program"], len(self.files.ids)
        return Situation(program, self.is_timestamps, self.settings, n_files, given, named)

    def require_timestamps(self, what: str) -> None:
        if not self.is_timestamps:
            raise KelpieError(
                f"{self.name} holds photon counts, and {what} needs timestamps. Use a run of a timestamp "
                "program such as ORT, or open this one with read_as= if its tag is wrong."
            )


def frames_of(ds: xr.Dataset | xr.DataArray | xr.DataTree) -> Frames:
    require_task_graphs()
    if (run := run_in(ds)) is None:
        raise KelpieError(
            "Expected a run: a Dataset with time_series or photon_counts, as kx.open_run gives, or one "
            "run of a tree."
        )
    ds = run
    record = Provenance.of(ds)
    name = record.run or "The Dataset"
    settings = stated_settings(ds, name)
    field = _field(ds, settings["program"], name)

    require_exposures(ds, field, name)
    rows, cols = pixel_labels(ds, field, name)
    masked, joined = _masked(ds, rows, cols, name), runs_in(ds)

    # The one place that chooses the compiled path. Whatever is not proved goes the general way.
    source: Source
    notes, places = [], np.arange(masked.size)
    sources = {key: text for key, text in ds.attrs.items() if str(key).endswith("_source")}
    all_valid = (
        "valid" in ds and not ds["valid"].ndim and is_loaded(ds.variables["valid"]) and bool(ds["valid"])
    )
    if (selection := selection_of(ds.drop_vars("valid") if all_valid else ds, field)) is not None:
        source, files = file_tables.of_selection(selection.pieces, name)
        places = (SIDE * as_array(selection.rows)[:, None] + as_array(selection.cols)).ravel()
        n_source_pixels, filters = PIXELS, selection.filters
    else:
        arrays, assumed = block_arrays(ds, field)
        source, files = file_tables.of_blocks(arrays, joined, name)
        notes, n_source_pixels, filters = [DERIVED, *assumed], masked.size, ()
    places = np.where(masked.values.ravel(), -1, places)
    whole = np.array_equal(places, np.arange(n_source_pixels))
    shape, counts = (len(rows), len(cols)), field == "photon_counts"
    grid = Grid(shape, counts, n_source_pixels, None if whole else places, filters, screened=not all_valid)

    notes += [ALL_VALID] * all_valid
    notes += hidden_mix(files, joined, settings, name)
    if files.runs and len({*files.runs, *(index.run for index in joined)}) > 1:  # attrs are the first run's
        notes += [note.text for run in files.runs for note in run.notes]
        if name not in (run.name for run in files.runs) and name in (index.run.name for index in joined):
            record = replace(record, run=files.runs[0].name)
        record = replace(record, run_ids=tuple(dict.fromkeys(run.run_id for run in files.runs if run.run_id)))
    if files.n_of_lost_origin:
        notes.append(
            f"The paths, notes and masks of {files.n_of_lost_origin:,} files are unknown, since their frames "
            "were loaded before they were joined, or stored elsewhere. Join runs while they are lazy."
        )
    if filters:  # attributes can be dropped
        notes += [each.description for each in filters]
        record = replace(record, filters=tuple(each.description for each in filters))
    reading = Reading(source, grid, len(files.ids))
    return Frames(ds, field, rows, cols, masked, reading, files, settings, record.noting(*notes), sources)


def _masked(ds: xr.Dataset, rows: NDArray[np.int64], cols: NDArray[np.int64], name: str) -> xr.DataArray:
    sizes = {"row": len(rows), "col": len(cols)}
    if "masked" not in ds.variables:
        return xr.DataArray(np.zeros(tuple(sizes.values()), bool), dims=MAP)
    found = ds.variables["masked"]
    different = KelpieError(f"{name} joins runs with different masks. Call mask_pixels after concat.")
    if not set(found.dims) <= set(MAP):
        raise different
    masked = xr.DataArray(found.set_dims(sizes).values.astype(bool), dims=MAP)
    on_sensor = np.isin(np.concatenate([rows, cols]), np.arange(SIDE)).all()
    if on_sensor and any((each[np.ix_(rows, cols)] & ~masked.values).any() for each in joined_masks(ds)):
        raise different
    return masked


def _field(ds: xr.Dataset, program: str | None, name: str) -> str:
    present = [field for field in FIELDS if field in ds]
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
