"""Ordinary xarray operations on a small run. Each is also applied to a NumPy twin that kelpiex never made."""

import copy
import pickle

import numpy as np
import xarray as xr

import kelpiex as kx
from tests import naive

NFRAMES, N_FILES = 14, 3
SETTINGS = {"nframes": NFRAMES, "shutter_s": 1e-6, "clock_period_s": 100e-9}
DIMS = ("row", "col", "frame")
WAYS_IN = {
    "open_run": lambda folder: kx.open_run(folder, **SETTINGS),
    "open_dataset": lambda folder: xr.open_dataset(folder, engine="kelpie", **SETTINGS),
    "chunks": lambda folder: xr.open_dataset(folder, engine="kelpie", chunks={}, **SETTINGS),
    "small chunks": lambda folder: xr.open_dataset(
        folder, engine="kelpie", chunks={"frame": 9, "row": 20}, **SETTINGS
    ),
    "open_mfdataset": lambda folder: xr.open_mfdataset(
        sorted(folder.glob("*.bin")), engine="kelpie", combine="nested", concat_dim="frame", **SETTINGS
    ),
}


def write_twin(folder):
    codes = naive.codes_of(
        naive.write_run(folder, numbers=range(1, N_FILES + 1), n_frames=NFRAMES, occupancy=0.3)
    )
    file, number = np.divmod(np.arange(codes.shape[-1]), NFRAMES)
    coords = {
        "row": np.arange(32),
        "col": np.arange(32),
        "file_id": ("frame", file),
        "frame_in_file": ("frame", number),
    }
    return xr.Dataset({"time_series": (DIMS, codes.astype(np.int16))}, coords)


def shuffled(ds, dim):
    return ds.isel({dim: np.random.default_rng(0).permutation(ds.sizes[dim])[1:]})


def rejoined(ds, dim, **options):
    cut = ds.sizes[dim] // 3
    return xr.concat([ds.isel({dim: slice(cut, None)}), ds.isel({dim: slice(cut)})], dim, **options)


def masked(ds):
    pixel = int(ds.row.values.flat[0]), int(ds.col.values.flat[-1])
    if "program" in ds.coords:
        return kx.mask_pixels(ds, [pixel])
    return ds.assign_coords(
        masked=(ds.row == pixel[0]) & (ds.col == pixel[1]) | ds.coords.get("masked", False)
    )


def with_data(change):
    """Of the values alone, which keep their labels."""
    return lambda ds: ds.assign(time_series=ds.time_series.copy(data=change(ds.time_series.data)))


def assigned(ds):
    ds = ds.copy(deep=True)
    ds.time_series[(0,) * ds.time_series.ndim] = 77
    return ds


def reversed_blocks(ds):
    """A function of the user's that only indexes, which is not run to find that out."""
    data = ds.time_series.chunk(-1).data
    return ds.assign(time_series=ds.time_series.copy(data=data.map_blocks(lambda block: block[::-1])))


MINIMAL = {"coords": "minimal", "compat": "override", "data_vars": "minimal"}
SELECTIONS = {
    "frames": lambda ds: ds.isel(frame=slice(2, -1)),
    "steps": lambda ds: ds.isel(frame=slice(1, None, 2)),
    "backwards": lambda ds: ds.isel(frame=slice(None, None, -1)),
    "listed frames": lambda ds: shuffled(ds, "frame"),
    "flagged frames": lambda ds: ds.isel(frame=np.arange(ds.sizes["frame"]) % 5 != 1),
    "one frame": lambda ds: ds.isel(frame=-1),
    "region": lambda ds: ds.isel(row=slice(1, 9), col=slice(2, None, 3)),
    "listed rows": lambda ds: shuffled(ds, "row"),
    "listed pixels": lambda ds: shuffled(ds, "col").isel(row=[1, 0]),
    "one row": lambda ds: ds.isel(row=1),
    "sorted": lambda ds: ds.sortby("col", ascending=False),
    "mask": masked,
    "pickle": lambda ds: pickle.loads(pickle.dumps(ds)),
    "deep copy": copy.deepcopy,
    "chunk": lambda ds: ds.chunk(frame=5),
    "no idle": lambda ds: ds.drop_vars("idle", errors="ignore"),
    "no attrs": lambda ds: ds.drop_attrs(),
}
# Without chunks xarray loads the frames for these.
LAZY_SELECTIONS = {
    "concat": lambda ds: rejoined(ds, "frame"),
    "minimal concat": lambda ds: rejoined(ds, "frame", **MINIMAL),
    "concat of rows": lambda ds: rejoined(ds, "row", **MINIMAL),
    "transpose": lambda ds: ds.transpose(),
}
CHANGES = {
    "roll frames": lambda ds: ds.roll(frame=1),
    "roll columns": lambda ds: ds.roll(col=1),
    "shift": lambda ds: ds.shift(frame=1),
    "shift and fill": lambda ds: ds.shift(row=1, fill_value=0),
    "where": lambda ds: ds.where(ds.time_series % 3 > 0),
    "where frames": lambda ds: ds.where(ds.frame_in_file != 3),
    "gate": lambda ds: ds.where(ds.time_series < 600, 0),
    "clip": lambda ds: ds.clip(0, 500),
    "plus": lambda ds: ds + 1,
    "floats": lambda ds: ds.astype("float32") * 1,
    "assignment": assigned,
    "map_blocks": reversed_blocks,
    "data reversed": with_data(lambda data: data[..., ::-1]),
    "labels reversed": lambda ds: ds.assign_coords(col=ds.col.values[::-1]),
    "frames relabelled": lambda ds: ds.assign_coords(frame_in_file=ds.frame_in_file.variable * 2),
    "rows for columns": lambda ds: ds.rename(row="col", col="row"),
    "changed without labels": lambda ds: ds.drop_vars(["file_id", "frame_in_file"]) + 0,
    "indexed frames": lambda ds: ds.set_index(frame=["file_id", "frame_in_file"]) + 0,
    "rolling": lambda ds: ds.rolling(frame=2).max(),
    "load": lambda ds: ds.compute(),
}
NO_EXPOSURES = {
    "sum": lambda ds: ds.sum("frame"),
    "mean of rows": lambda ds: ds.mean("row"),
    "coarsen": lambda ds: ds.coarsen(frame=2, boundary="trim").sum(),
    "binned pixels": lambda ds: ds.coarsen(row=2, boundary="trim").sum(),
    "by file": lambda ds: ds.compute().groupby("file_id").sum(),
    "fractions": lambda ds: ds / 7,
    "flags": lambda ds: ds > 0,
    "frames twice": lambda ds: xr.concat([ds, ds.isel(frame=slice(1, None))], "frame"),
    "a frame twice": lambda ds: ds.isel(frame=[0, 1, 0]),
    "a row twice": lambda ds: ds.isel(row=[0, 0]),
    "no frames": lambda ds: ds.isel(frame=slice(0)),
    "pad": lambda ds: ds.pad(frame=1),
    "stack": lambda ds: ds.stack(pixel=("row", "col")),
    "a new dim": lambda ds: ds.expand_dims(run=2),
    "points": lambda ds: ds.isel(row=xr.DataArray([0, 1], dims="p"), col=xr.DataArray([1, 0], dims="p")),
}
OPERATIONS = SELECTIONS | LAZY_SELECTIONS | CHANGES | NO_EXPOSURES


def observed(twin):
    """The codes (row, col, frame) with NaN where masked, the pixels' labels, and each frame's name."""
    values = twin.time_series.astype(float)
    if "masked" in twin.coords:
        values = values.where(~twin.masked)
    values = values.compute()
    values = values.expand_dims([dim for dim in DIMS if dim not in values.dims]).transpose(*DIMS)
    n_frames = values.sizes["frame"]
    labels = (np.zeros(n_frames, int), np.arange(n_frames))
    if "file_id" in twin.coords:
        labels = (np.atleast_1d(twin[name].values) for name in ("file_id", "frame_in_file"))
    return (
        values.values,
        values.row.values.tolist(),
        values.col.values.tolist(),
        list(zip(*labels, strict=True)),
    )
