"""Colours, labels and axes that all views share. Nothing here touches `rcParams`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from kelpiex._schema.arithmetic import OPERATION, short_name
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.spec import storable_text
from kelpiex._util.errors import KelpieError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# These stay apart under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
)
GREY = "#666666"
NO_DATA = "#d4d4d4"
PS_PER_NS = 1000
_SLICED_DIMS = {
    "row",
    "col",
    "file",
    "code",
    "tap",
    "pair",
    "lag",
    "delta",
    "check",
    "row_offset",
    "col_offset",
}


@dataclass(frozen=True)
class Caption:
    """What a view says about itself. `plot` writes it above the axes."""

    title: str
    summary: str = ""


def literal(text: object, limit: int = 200) -> str:
    """A user's text as Matplotlib must get it: between two bare `$` it would be a formula."""
    line = " ".join(storable_text(text).split())
    if len(line) > limit:
        line = f"{line[: limit // 2 - 1]}…{line[-limit // 2 :]}"
    return line.replace("$", r"\$")


def run_name(result: object) -> str:
    """Without its folder."""
    attrs = result.attrs if isinstance(result, xr.Dataset) else {}
    if isinstance(result, xr.Dataset) and OPERATION in attrs:
        return short_name(result)
    name = (
        "full sensor"
        if attrs.get("analysis") == "full_sensor" or "interleaved" in attrs
        else Provenance.of(attrs).run
    )
    return PureWindowsPath(str(name)).name  # splits at both kinds of slash


def label_of(values: xr.DataArray) -> str:
    name = str(values.attrs.get("long_name", values.name or "value"))
    units = values.attrs.get("units")
    return literal(f"{name} [{units}]" if units else name)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def short(value: float) -> str:
    """Three digits, or all before the point, and no exponent where a person would write none."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e7 else f"{value:.3g}".replace("e+0", "e")


def with_error(value: float, error: float) -> str:
    """Rounded to two digits of the error."""
    if not (np.isfinite(error) and error > 0):
        return short(value)
    digits = 1 - int(np.floor(np.log10(float(f"{error:.1e}"))))
    return " ± ".join(f"{round(float(each), digits):,.{max(0, digits)}f}" for each in (value, error))


def variable(result: xr.Dataset, name: str) -> xr.DataArray:
    if name not in result.variables:
        raise KelpieError(
            f"{Provenance.of(result).name} has no {name}, which this view draws. "
            "Keep that variable, or choose another view."
        )
    # Arithmetic would compare the settings and the list of files at every step.
    values = result[name]
    return values.drop_vars(set(values.coords) - set(values.dims) - _SLICED_DIMS)


def number(result: xr.Dataset, name: str) -> float:
    """A scalar of the result, which `where` may have spread over a map. NaN if it is gone."""
    values = np.ravel(result[name].values).astype(float) if name in result.variables else np.empty(0)
    return float(next(iter(values[np.isfinite(values)]), np.nan))


def flags(result: xr.Dataset, name: str) -> xr.DataArray:
    """A boolean variable, which `where` may have turned into floats."""
    return variable(result, name) == 1


def with_dims(values: xr.DataArray, *dims: str) -> xr.DataArray:
    """Restores the dimensions that selecting with a single number dropped, and puts them last."""
    for dim in dims:
        if dim not in values.dims and dim in values.coords and not values[dim].ndim:
            values = values.expand_dims(dim)
        if dim not in values.dims:
            raise KelpieError(
                f"{values.name or 'The array'} has the dims {values.dims}, and this view needs {dims}. "
                "Select with isel or sel, or use xarray's own .plot()."
            )
    return values.transpose(..., *dims)


def label_log_axis(axis: Axis, low: float, high: float) -> None:
    """Plain numbers, and enough of them when the range is under a decade or two."""
    from matplotlib import ticker

    decades = np.log10(high / low)
    if decades < 1:
        axis.set_major_locator(ticker.MaxNLocator(5))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 2 else (1,), numticks=9))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, position: short(value)))


def log_y(ax: Axes) -> None:
    """After the drawing. Without a positive value the axis stays linear."""
    if np.isfinite(ax.dataLim.minposy):
        ax.set_yscale("log")
        label_log_axis(ax.yaxis, *sorted(ax.get_ylim()))


def whole_ticks(axis: Axis) -> None:
    from matplotlib import ticker

    axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def finish_chart(ax: Axes, xlabel: str, ylabel: str, *, legend: bool = True, **looks: Any) -> None:
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    if legend and len(ax.get_legend_handles_labels()[0]) > 1:
        ax.legend(**{"frameon": False, "fontsize": "small", "loc": "upper right"} | looks)


def headroom(ax: Axes, share: float = 0.25) -> None:
    """Room for a legend above the data, on a linear axis."""
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + share * (high - low))


def say(ax: Axes, text: str) -> None:
    """For axes with nothing to show."""
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8}
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", color=GREY, bbox=box)
