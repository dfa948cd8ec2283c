"""Applies a filter to a run's frames in a way that the compiled path can follow."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from dask.base import tokenize
from numpy.typing import NDArray

from kelpiex._camera.frame import SIDE
from kelpiex._dataset.arrays import CHUNK_FRAMES, DIMS, FRAME_LABELS
from kelpiex._dataset.selection import StandIn
from kelpiex._schema.provenance import Provenance
from kelpiex._tiles.arrays import Values, by_frame
from kelpiex._tiles.tile import Filter
from kelpiex._util.errors import KelpieError


def filtered(ds: xr.Dataset, field: str, by: Filter) -> xr.Dataset:
    """Applies a filter lazily.

    Hits that are left out become 0, and frames NaN. The attribute `filters` says what was done.
    """
    if set(ds.variables[field].dims) != set(DIMS) or not all(
        dim in ds.coords and np.isin(ds[dim].values, np.arange(SIDE)).all() for dim in DIMS[:2]
    ):
        raise KelpieError(
            f"{ds.attrs.get('run', 'The Dataset')}: this needs the dims {DIMS}, with rows and columns from 0 "
            f"to {SIDE - 1}. Call it before selecting."
        )
    original = ds.variables[field]
    if original.chunks is None:
        lazy = [name for name in (field, *FRAME_LABELS) if name in ds.variables]
        chunked = ds[lazy].chunk(frame=CHUNK_FRAMES)
        ds = ds.assign_coords(chunked.coords).assign({field: chunked.variables[field]})
    data = ds.variables[field].transpose(*DIMS).chunk({"row": -1, "col": -1}).data
    dtype = np.result_type(data.dtype, np.float32) if by.drops_frames else data.dtype
    apply = _Applied(by, ds["row"].values, ds["col"].values, field == "photon_counts", dtype)
    name = f"filtered-{tokenize(data.name, apply)}"
    values = data.map_blocks(apply, name=name, meta=np.empty((0, 0, 0), dtype))
    result = ds.assign({field: xr.Variable(DIMS, values, original.attrs)})
    return result.assign_attrs(Provenance.of(ds).filtered(by.description).attrs())


@dataclass(frozen=True, eq=False)
class _Applied:
    by: Filter
    rows: NDArray[np.int64]
    cols: NDArray[np.int64]
    counts: bool
    dtype: np.dtype[Any]

    def __call__(self, block: Any) -> Any:
        if isinstance(block, StandIn):
            return block.filtered(self.by, self.rows, self.cols)
        values = by_frame(block).astype(self.dtype)
        hits = Values(values, self.counts).hits()
        on_sensor = (SIDE * self.rows[:, None] + self.cols).ravel().astype(np.int16)
        dropped = ~self.by.keep(hits._replace(pixel=on_sensor[hits.pixel]))
        if self.by.drops_frames:
            values[dropped] = np.nan
        else:
            frame = np.arange(len(values)).repeat(np.diff(hits.starts))
            values[frame[dropped], hits.pixel[dropped]] = 0
        return np.moveaxis(values.reshape(len(values), *block.shape[:2]), 0, -1)
