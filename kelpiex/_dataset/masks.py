"""Marks bad pixels without touching the frames."""

import os
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import SIDE
from kelpiex._camera.masks import pixel_list, read_mask
from kelpiex._dataset.dataset import run_in
from kelpiex._dataset.joined_runs import joined_masks, with_mask_recorded
from kelpiex._schema.labelled import variable
from kelpiex._schema.provenance import attrs_from
from kelpiex._schema.shared import PIXELS
from kelpiex._util.errors import KelpieError, warn
from kelpiex._util.units import names_pixels


def mask_pixels(ds: xr.Dataset, bad: Any) -> xr.Dataset:
    """Mark pixels that every analysis and statistic then leaves out.

    The frames stay as they are, so the run keeps its fast path; the boolean coordinate `masked`
    holds the marks. Masks add up. In plain xarray, use `ds.where(~ds.masked)`.

    Args:
        ds: A run.
        bad: The path of the acquisition program's JSON mask, a list of (row, col), text such as
            `"3,20 7-8,25"`, or a boolean 32 x 32 array in which True is bad, such as the `hot` of a DCR
            result.

    Returns:
        The run with the pixels marked.

    Examples:
        >>> run = kx.mask_pixels(kx.open_run("demo/raw/dark", program="S0C"), [(3, 20), (7, 25)])
        >>> int(kx.dcr(run).dcr.isnull().sum())
        2
    """
    if (run := run_in(ds)) is not None:
        ds = run
    if not isinstance(ds, xr.Dataset) or "analysis" in ds.attrs or not {"row", "col"} <= set(ds.dims):
        raise KelpieError(
            "mask_pixels needs a run with the dims row and col. Mask first, then select or analyse."
        )
    if not all(np.isin(ds[dim].values, np.arange(SIDE)).all() for dim in ("row", "col")):
        raise KelpieError(
            f"mask_pixels needs rows and columns from 0 to {SIDE - 1}. Select or renumber them."
        )
    sensor, notes = sensor_mask(bad)
    for note in notes:
        warn(note)
    if "masked" in ds.coords:  # `concat` may have kept only the first of several
        sensor = np.logical_or.reduce([sensor, *joined_masks(ds)])
    masked = variable(PIXELS["masked"], sensor[np.ix_(ds["row"].values, ds["col"].values)])
    if "masked" in ds.coords:
        before = ds.variables["masked"]  # concat gives different masks a frame dimension
        masked = (masked | before.any(set(before.dims) - {"row", "col"}).compute()).copy()
        masked.attrs = PIXELS["masked"].labels
    return with_mask_recorded(ds, sensor).assign_coords(masked=masked).assign_attrs(attrs_from(ds, *notes))


def sensor_mask(bad: Any) -> tuple[NDArray[np.bool_], list[str]]:
    """Converts a mask in any form to a boolean 32 x 32 array. It also returns notes on what it ignores."""
    sensor = np.zeros((SIDE, SIDE), bool)
    notes = []
    if isinstance(bad, os.PathLike) or (isinstance(bad, str) and not names_pixels(bad)):
        pixels, n_ignored = read_mask(bad)
        if n_ignored:
            notes.append(
                f"The {n_ignored} entries of the 64x64 list in {bad} are not used; its 32x32 list is."
            )
    else:
        pixels = pixel_list("The mask", bad)
    sensor[*pixels.T] = True
    return sensor, notes
