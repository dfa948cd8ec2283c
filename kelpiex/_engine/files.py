"""Which frames of which files a Dataset holds, found without decoding any."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from kelpiex._backend.arrays import RunIndex
from kelpiex._backend.dataset import origin_of
from kelpiex._client import active_client
from kelpiex._raw.run import Run


@dataclass(frozen=True, eq=False)
class FileTable:
    """One entry a file, in order of appearance."""

    ids: NDArray[np.int64]
    frames: NDArray[np.int64]
    first: NDArray[np.int64]
    last: NDArray[np.int64]
    interleaved: bool = False  # whether two chunks hold overlapping stretches of one file

    @cached_property
    def _origins(self) -> list[tuple[Run, str] | None]:
        return [origin_of(file_id) for file_id in self.ids.tolist()]

    @cached_property
    def runs(self) -> list[Run]:
        return list(dict.fromkeys(origin[0] for origin in self._origins if origin))

    @cached_property
    def coords(self) -> dict[str, Any]:
        return {
            "file": np.arange(len(self.ids)),
            "file_path": [origin[1] if origin else "" for origin in self._origins],
            "file_frames": self.frames,
            "file_first_frame": self.first,
            "file_last_frame": self.last,
        }


def table_of_run(index: RunIndex) -> FileTable:
    frames = np.diff(index.starts)
    return FileTable(index.file_ids, frames, np.zeros_like(frames), frames - 1)


def table_of_chunks(ds: xr.Dataset) -> FileTable:
    ids, frames = ds.variables["file_id"].data, ds.variables["frame_in_file"].data
    lazy = da.blockwise(
        _spans, "fc", ids, "f", frames, "f", new_axes={"c": 4}, meta=np.empty((0, 0), np.int64)
    )
    # Labels are cheap to make here; only persisted ones live on a cluster.
    rows = lazy.compute(scheduler=None if active_client() else "synchronous")
    spans = pd.DataFrame(rows, columns=["id", "frames", "first", "last"])
    ordered = spans.sort_values(["id", "first"])
    interleaved = ((ordered["id"].diff() == 0) & (ordered["first"] <= ordered["last"].shift())).any()
    files = (
        spans.groupby("id", sort=False).agg({"frames": "sum", "first": "min", "last": "max"}).reset_index()
    )
    ids, counts, first, last = (files[column].to_numpy() for column in spans.columns)
    return FileTable(ids, counts, first, last, bool(interleaved))


def _spans(file_id: NDArray[np.int64], frame_in_file: NDArray[np.int64]) -> NDArray[np.int64]:
    rows = []
    for each in pd.unique(file_id):
        frames = frame_in_file[file_id == each]
        rows.append((each, len(frames), frames.min(), frames.max()))
    return np.array(rows, np.int64).reshape(-1, 4)
