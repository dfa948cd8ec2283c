"""Values on the sensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._style.style import (
    NO_DATA,
    Caption,
    capitalised,
    flags,
    label_log_axis,
    label_of,
    say,
    variable,
    whole_ticks,
    with_dims,
)
from kelpiex._util.errors import KelpieError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Normalize
    from matplotlib.image import AxesImage

_LARGEST_SIDE = 1024
_TRUE_VALUES = "true_values"
# Beyond this many times the median, a linear scale would show the hot pixels and nothing else.
_LINEAR_RANGE = 10
_EXTEND = {(False, False): "neither", (True, False): "min", (False, True): "max", (True, True): "both"}


def draw_map(ax: Axes, values: xr.DataArray, *, log: bool | None = None, clip: bool = False) -> None:
    """`log=None` chooses by the range. `clip` ends a linear scale at the 1st and 99th percentile."""
    grid = on_grid(values)
    data = np.where(np.isfinite(grid.values), grid.values, np.nan)
    rows, cols = grid["row"].values, grid["col"].values
    image = ax.imshow(
        data,
        origin="lower",
        interpolation="nearest",
        aspect="equal" if 1 / 4 <= len(rows) / len(cols) <= 4 else "auto",
        extent=(cols[0] - 0.5, cols[-1] + 0.5, rows[0] - 0.5, rows[-1] + 0.5),
    )
    _colour(image, data, _scale(data[np.isfinite(data)], log, clip), label_of(values))
    ax.set(xlabel="column [pixel]", ylabel="row [pixel]")
    ax.grid(False)
    whole_ticks(ax.xaxis)
    whole_ticks(ax.yaxis)
    if np.isnan(data).all():
        say(ax, "no data")


def _colour(image: AxesImage, data: NDArray[np.float64], norm: Normalize, label: str) -> None:
    """Give the image its values, its scale and its colour bar."""
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm

    low, high = float(norm.vmin or 0), float(norm.vmax or 0)
    extend = _EXTEND[bool((data < low).any()), bool((data > high).any())]
    colours = colormaps["viridis"].with_extremes(bad=NO_DATA)
    if isinstance(norm, LogNorm):
        # On a log scale zero would pass for "not observed".
        vars(image)[_TRUE_VALUES], data = data, np.where(data <= 0, low / 2, data)
        colours = colours.with_extremes(under="black")
    if image.colorbar:
        image.colorbar.remove()
    image.set(data=data, cmap=colours, norm=norm)
    ax: Any = image.axes
    bar = ax.figure.colorbar(image, ax=ax, label=label, extend=extend, fraction=0.046, pad=0.04)
    if isinstance(norm, LogNorm):
        label_log_axis(bar.ax.yaxis, low, high)


def values_of(image: Any) -> NDArray[np.float64]:
    """What an image or a mesh stands for, with the zeros that a log scale draws as small numbers."""
    return np.ma.filled(vars(image).get(_TRUE_VALUES, image.get_array()).astype(float), np.nan)


def share_scale(images: Sequence[Any]) -> None:
    """Put images of one quantity on one colour scale, which spans their own scales."""
    from matplotlib.colors import LogNorm, Normalize
    from matplotlib.image import AxesImage

    maps = [values_of(image) for image in images]
    values = np.concatenate([data[np.isfinite(data)] for data in maps])
    ends = [image.get_clim() for image, data in zip(images, maps, strict=True) if np.isfinite(data).any()]
    if any(isinstance(image.norm, LogNorm) for image in images) and values.min() >= 0:
        norm = _scale(values, log=True, clip=False)
    else:
        norm = Normalize(np.min(ends), np.max(ends)) if ends else Normalize(0, 1)
    for data, image in zip(maps, images, strict=True):
        if isinstance(image, AxesImage) and image.get_cmap().name == "viridis":
            _colour(image, data, norm, image.colorbar.ax.get_ylabel())  # type: ignore[union-attr]
        else:
            image.set_norm(norm)


def on_grid(values: xr.DataArray) -> xr.DataArray:
    """(row, col) in the sensor's order, with NaN for the pixels that a selection skipped."""
    values = with_dims(values, "row", "col")
    name = values.name or "The array"
    if values.ndim > 2 or values.dtype.kind not in "biuf":
        raise KelpieError(
            f"{name} has the dims {values.dims} and the type {values.dtype}, and a map needs one number for "
            "each (row, col). Select or sum over the other dims."
        )
    spans = {}
    for dim in ("row", "col"):
        labels = values[dim].values
        if labels.dtype.kind not in "iu" or np.ptp(labels) >= _LARGEST_SIDE:
            raise KelpieError(f"The {dim} of {name} holds no pixel numbers. Use xarray's own .plot().")
        values, spans[dim] = values.assign_coords({dim: labels}), np.arange(labels.min(), labels.max() + 1)
    return values.reset_coords(drop=True).astype(float).drop_duplicates(["row", "col"]).reindex(spans)


def _scale(observed: NDArray[np.float64], log: bool | None, clip: bool) -> Normalize:
    from matplotlib.colors import LogNorm, Normalize

    positive = observed[observed > 0]
    if log is None:
        log = bool(
            positive.size and observed.min() >= 0 and positive.max() > _LINEAR_RANGE * np.median(positive)
        )
    if log and positive.size:
        return LogNorm(positive.min(), max(positive.max(), 2 * positive.min()))
    if not observed.size:
        return Normalize(0, 1)
    low, high = np.percentile(observed, [1, 99]) if clip else (0, 0)
    if low == high:
        low, high = observed.min(), observed.max()
    if low == high:
        low, high = min(low, 0), max(high, 0) or float(low == 0)
    return Normalize(low, high)


def observed(result: xr.Dataset, name: str) -> xr.DataArray:
    """A masked pixel's count is stored as 0, and must not look like a dark pixel."""
    values = variable(result, name)
    if "masked" in result.variables and name != "masked":
        values = values.where(~flags(result, "masked"))
    if "n_frames" in result and name != "n_frames" and set(result["n_frames"].dims) <= set(values.dims):
        values = values.where(variable(result, "n_frames") > 0)
    return values.rename(name).assign_attrs(result[name].attrs)


def any_map(ax: Axes, result: xr.Dataset, name: str, *, log: bool | None = None) -> Caption:
    return array_map(ax, observed(result, name), log=log)


def array_map(ax: Axes, values: xr.DataArray, *, log: bool | None = None) -> Caption:
    draw_map(ax, values, log=log)
    return Caption(capitalised(label_of(values).partition(" [")[0]))


def in_percent(values: xr.DataArray) -> xr.DataArray:
    return (100 * values).rename(values.name).assign_attrs(values.attrs, units="%")
