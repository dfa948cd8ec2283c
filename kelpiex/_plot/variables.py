"""Views of any Dataset: one for each variable that can be drawn."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._schema.arithmetic import OPERATION
from kelpiex._style.maps import any_map
from kelpiex._style.style import (
    BLUE,
    NO_DATA,
    Caption,
    capitalised,
    finish_chart,
    label_of,
    literal,
    log_y,
    say,
    short,
    with_error,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_VALUES = 2**22
_MOST_POINTS = 100  # more are drawn as a line, with a band for the errors
_MOST_TICKS = 24
_MOST_LINES = 16
_LARGEST_SENSOR = 1024


def variable_views(result: xr.Dataset) -> dict[str, Callable[..., Caption]]:
    """Arrays come before scalars, and values before errors. The view `values` is always there."""
    arrays, scalars = {}, {}
    # Of a difference of results, the stated values matter more than the raw sums that stand before them.
    stated = {name for name in result.data_vars if OPERATION in result.attrs and f"{name}_error" in result}
    for name in sorted(result.data_vars, key=lambda name: (_is_error(result, name), name not in stated)):
        values = result[name]
        if not values.ndim:
            scalars[str(name)] = partial(_listing, names=[name])
        elif is_drawable(values):
            draw = any_map if _is_map(values) else _image if _squeezed(values).ndim == 2 else _curve
            arrays[str(name)] = partial(draw, name=name)  # type: ignore[arg-type]
    return arrays | {"values": _listing} | scalars | arrays


def is_drawable(values: xr.DataArray) -> bool:
    return values.dtype.kind in "biufcm" and _squeezed(values).ndim <= 2 and values.size <= MOST_VALUES


def without_large(result: xr.Dataset) -> xr.Dataset:
    """What no view draws need not be computed."""
    return result.drop_vars([name for name, each in result.variables.items() if each.size > MOST_VALUES])


def _is_error(result: xr.Dataset, name: Any) -> bool:
    value = str(name).removesuffix("_error").removesuffix("_statistical")
    return str(name).endswith("_error") and value in result.data_vars


def _error_of(result: xr.Dataset, name: Any) -> xr.DataArray | None:
    """Only if it is in the value's own units."""
    error, values = result.get(f"{name}_error"), result[name]
    if error is None or error.dims != values.dims or not {error.dtype.kind, values.dtype.kind} <= set("iuf"):
        return None
    units = values.attrs.get("units")
    return error if error.attrs.get("units", units) == units else None


def _squeezed(values: xr.DataArray) -> xr.DataArray:
    single = [dim for dim in values.dims if values.sizes[dim] == 1]
    return values.isel(dict.fromkeys(single[: values.ndim - 1], 0))


def _is_map(values: xr.DataArray) -> bool:
    if set(values.dims) != {"row", "col"} or values.dtype.kind not in "biuf" or not values.size:
        return False
    labels = [values[dim].values for dim in values.dims]
    return all(each.dtype.kind in "iu" and np.ptp(each) < _LARGEST_SENSOR for each in labels)


def _numbers(values: xr.DataArray) -> xr.DataArray:
    """Real and finite, or NaN."""
    data, attrs = values.values, dict(values.attrs)
    if data.dtype.kind == "m":
        data, attrs["units"] = data / np.timedelta64(1, "s"), "s"
    elif data.dtype.kind == "c":
        data, attrs["long_name"] = abs(data), f"magnitude of {attrs.get('long_name', values.name)}"
    data = data.astype(float)
    return xr.DataArray(np.where(np.isfinite(data), data, np.nan), None, values.dims, values.name, attrs)


def _places(axis: Any, values: xr.DataArray, dim: Any) -> Any:
    """Labels the axis, and gives each entry's place on it. Labels that do not run one way are counted."""
    labels = values[dim]
    index = values.get_index(dim)
    if isinstance(index, pd.IntervalIndex):
        index = index.mid
    if index.dtype.kind == "m":
        labels = _numbers(labels)
        index = pd.Index(labels.values)
    axis.set_label_text(label_of(labels))
    is_ordered = index.dtype.kind in "iufM" and (
        index.is_monotonic_increasing or index.is_monotonic_decreasing
    )
    if is_ordered and index.is_unique and np.isfinite(index.values).all():
        if index.dtype.kind == "M" and axis.axis_name == "x":
            axis.set_tick_params(labelrotation=30)
        return index.values
    ticks = range(0, len(index), max(1, -(-len(index) // _MOST_TICKS)))
    slant = {"rotation": 30, "ha": "right"} if axis.axis_name == "x" else {}
    axis.set_ticks(ticks, [literal(each, 24) for each in index[list(ticks)].tolist()], **slant)
    return np.arange(len(index))


def _curve(ax: Axes, result: xr.Dataset, name: Any, *, log: bool | None = None) -> Caption:
    values, error = _squeezed(result[name]), _error_of(result, name)
    x, y = _places(ax.xaxis, values, values.dims[0]), _numbers(values)
    spread = None if error is None else abs(_numbers(_squeezed(error)).values)
    is_count = values.dtype.kind in "biu"
    if len(x) > _MOST_POINTS or (is_count and spread is None and len(x) > 1):
        ax.plot(x, y.values, color=BLUE, linewidth=1, drawstyle="steps-mid" if is_count else "default")
        if spread is not None:
            ax.fill_between(x, y.values - spread, y.values + spread, color=BLUE, alpha=0.25, linewidth=0)
    else:
        ax.errorbar(x, y.values, spread, color=BLUE, marker="o", markersize=4, linewidth=1)
    # A histogram is often given room for far more values than occur.
    if is_count and len(x) > _MOST_POINTS and len(filled := np.flatnonzero(y.values)):
        ax.set_xlim(*sorted(x[np.clip([filled[0] - 2, filled[-1] + 2], 0, len(x) - 1)]))
    if log:
        log_y(ax)
    finish_chart(ax, ax.get_xlabel(), label_of(y))
    return _caption(ax, result, y)


def _image(ax: Axes, result: xr.Dataset, name: Any, *, log: bool | None = None) -> Caption:
    from matplotlib import colormaps

    values = _squeezed(result[name])
    y, x = _places(ax.yaxis, values, values.dims[0]), _places(ax.xaxis, values, values.dims[1])
    z = _numbers(values)
    if z.size:
        colours = colormaps["viridis"].with_extremes(bad=NO_DATA)
        norm = "log" if log and (z > 0).any() else "linear"
        mesh = ax.pcolormesh(x, y, z.values, shading="nearest", cmap=colours, norm=norm, rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label=label_of(z), fraction=0.046, pad=0.04)
    ax.grid(False)
    return _caption(ax, result, z)


def _caption(ax: Axes, result: xr.Dataset, drawn: xr.DataArray) -> Caption:
    if drawn.isnull().all():
        say(ax, "no data")
    scalars = [
        name for name, each in result.data_vars.items() if not each.ndim and not _is_error(result, name)
    ]
    summary = ", ".join(_line(result, name) for name in scalars[:2])
    return Caption(capitalised(label_of(drawn).partition(" [")[0]), literal(summary, 70))


def _listing(ax: Axes, result: xr.Dataset, names: list[Any] | None = None) -> Caption:
    names = names or [name for name in result.data_vars if not _is_error(result, name)]
    lines = [
        literal(_line(result, name), 60) for name in sorted(names, key=lambda name: result[name].ndim > 0)
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [f"and {len(lines) - _MOST_LINES + 1} more"]
    ax.text(0, 1, "\n".join(lines) or "no data", transform=ax.transAxes, va="top", linespacing=1.6)
    ax.set_axis_off()
    return Caption(capitalised(literal(result.attrs.get("analysis") or "values")))


def _line(result: xr.Dataset, name: Any) -> str:
    values, error = result[name], _error_of(result, name)
    if values.ndim:
        return f"{name}: an array over {', '.join(map(str, values.dims))}"
    if values.dtype.kind == "m":
        values = _numbers(values)
    if error is not None and np.isfinite(values):
        text = with_error(float(values), float(error))
    elif values.dtype.kind in "iuf":
        text = short(float(values)) if values.dtype.kind == "f" else f"{int(values):,}"
    else:
        text = str(values.values)
    return f"{name} = {text} {values.attrs.get('units', '')}".rstrip()
