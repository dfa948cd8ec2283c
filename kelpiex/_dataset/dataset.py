"""Builds a run's Dataset, with its coordinates and attributes, and names its node in a DataTree."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._camera.frame import SIDE, Field
from kelpiex._camera.programs import field_of
from kelpiex._camera.settings import Options
from kelpiex._dataset.arrays import DIMS, FRAME_LABELS, ORIGIN, RunArray, RunIndex
from kelpiex._runs.listing import Listing
from kelpiex._runs.run import Run, resolve
from kelpiex._runs.source import find_listing, find_listings
from kelpiex._schema.labelled import variable
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.shared import PIXELS, SETTINGS
from kelpiex._util.errors import warn
from kelpiex._util.paths import absolute

FIELDS: tuple[Field, ...] = ("time_series", "photon_counts")
_LONG_NAMES = {
    "time_series": "TDC code",
    "photon_counts": "photons in the frame",
    "coarse": "coarse time",
    "fine": "fine time",
    "file_id": "id of the file",
    "frame_in_file": "frame within its file",
    "idle": "idle frame",
    "valid": "frame that is data",
}
# Of many coordinates, xarray's repr shows the first six and the last six. A mask may displace the first.
_ALWAYS_SHOWN = ("start_time", "program", "shutter_s", "frame_period_s", "clock_period_s", "bias_voltage_v")


def run_in(data: object) -> xr.Dataset | None:
    """Returns a run, its node of a tree, or its frames alone as a Dataset, and None for anything else."""
    if isinstance(data, xr.DataTree) or (isinstance(data, xr.DataArray) and data.name in FIELDS):
        data = data.to_dataset()
    return data if isinstance(data, xr.Dataset) and any(name in data for name in FIELDS) else None


def open_source(source: Any, options: Options) -> Run:
    run = open_listing(find_listing(source, options), options)
    return replace(run, source=absolute(source)) if isinstance(source, str | os.PathLike) else run


def open_listing(listing: Listing, options: Options) -> Run:
    run = replace(resolve(listing, options), options=options)
    for note in run.notes:
        if not note.asked_for:
            warn(note.text)
    return run


def settings_of(run: Run) -> dict[str, Any]:
    """Returns the values of the scalar coordinates; None where not given."""
    known = run.settings._asdict() | {
        "program": run.program,
        "start_time": np.datetime64(run.start_time, "s") if run.start_time else None,
        "readout_mode": "full_frame",
    }
    return {name: known[name] for name in SETTINGS}


def build_dataset(run: Run, make_lazy: Callable[..., xr.Variable], *, raw_fields: bool = False) -> xr.Dataset:
    """Builds the Dataset of a run.

    `make_lazy` takes the arguments of a Variable, whose data is a `RunArray`.
    """
    index = RunIndex(run)

    def lazy(name: Any) -> xr.Variable:
        array = RunArray(index, name)
        encoding: dict[str, Any] = {"preferred_chunks": {"frame": index.chunk_frames}}
        if name == "file_id":
            encoding[ORIGIN] = index
        return make_lazy(DIMS[-array.ndim :], array, {"long_name": _LONG_NAMES[name]}, encoding)

    fields: list[Field] = [field_of(run.program)] if run.program else list(FIELDS)
    if raw_fields:
        fields += ["coarse", "fine"]
    coords = {name: variable(PIXELS[name], np.arange(SIDE)) for name in ("row", "col")}
    coords |= {name: lazy(name) for name in FRAME_LABELS}
    settings = settings_of(run)
    for name in [*(each for each in settings if each not in _ALWAYS_SHOWN), *_ALWAYS_SHOWN]:
        coords[name] = variable(SETTINGS[name], settings[name])
    record = Provenance(run=run.name, run_ids=(run.run_id,)).noting(*(note.text for note in run.notes))
    attrs = {"run": run.name, "opened": _opened(run), "notes": ""} | record.attrs()
    attrs |= {"nframes": run.settings.nframes}
    attrs |= {f"{name}_source": source for name, source in sorted(run.sources.items())}
    return xr.Dataset({name: lazy(name) for name in fields}, coords, attrs)


def _opened(run: Run) -> str:
    """Returns one line for the repr. It describes the files, and so stays true of a selection."""
    n_files = len(run.files)
    return f"{n_files:,} file{'s' * (n_files != 1)} with {run.n_frames:,} frames"


def listings_by_node(source: str | os.PathLike[str], options: Options) -> dict[str, Listing]:
    """Returns the runs below a folder, by the paths of their nodes in a DataTree.

    A run is a leaf, since xarray would make its children share its frames.
    """
    root = absolute(source)
    listings = find_listings(root, options)
    folders = [
        PurePath(each.folder).relative_to(root).parts if os.path.isdir(root) else () for each in listings
    ]
    plain = [(*folder, each.stem or "run") for folder, each in zip(folders, listings, strict=True)]
    taken = {folder[:depth] for folder in folders for depth in range(len(folder) + 1)}
    taken |= {path for path, n_runs in Counter(plain).items() if n_runs > 1}
    nodes = {}
    for path, listing in zip(plain, listings, strict=True):
        while path in taken:
            path = (*path[:-1], f"{path[-1]}_{listing.first_index}")
        taken.add(path)
        nodes["/" + "/".join(path)] = listing
    return nodes
