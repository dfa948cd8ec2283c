"""The TDC: how often each code came, and how far the codes are from even."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from kelpiex._style.maps import draw_map, observed
from kelpiex._style.style import (
    BLUE,
    GREY,
    Caption,
    finish_chart,
    headroom,
    label_of,
    log_y,
    say,
    short,
    variable,
    with_dims,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CODE = "TDC code"
_MOST_STEPS = 200  # more would run together, since neighbouring taps differ


def code_histogram(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
    each = with_dims(variable(result, "code_counts"), "row", "col", "code")
    counts = each.sum(each.dims[:-1]).sortby("code")
    # The axis runs to the largest code that there could be, which may be six times the last one seen.
    last = np.flatnonzero(counts.values).max(initial=-1)
    counts = counts[: int(1.04 * last) + 2] if last >= 0 else counts
    ax.plot(counts["code"], counts, drawstyle="steps-mid", color=BLUE, linewidth=0.6)
    ax.fill_between(counts["code"], counts, step="mid", color=BLUE, alpha=0.25, linewidth=0)
    if last < 0:
        say(ax, "no hits")
    if log and last >= 0:
        log_y(ax)
    else:
        ax.set_ylim(0, max(1, ax.get_ylim()[1]))
    ax.margins(x=0)
    finish_chart(ax, _CODE, "hits")
    summary = f"{float(counts.sum()):,.0f} hits in {_pixels(each)}"
    if outside := float(result["outside"].sum()) if "outside" in result else 0:
        summary += f"; {outside:,.0f} more above the last code"
    return Caption("Code histogram", summary)


def _pixels(values: xr.DataArray) -> str:
    n_pixels = values.sizes["row"] * values.sizes["col"]
    return (
        f"{n_pixels:,} pixels" if n_pixels > 1 else f"pixel ({values['row'].item()}, {values['col'].item()})"
    )


def _over_pixels(ax: Axes, values: xr.DataArray, ylabel: str) -> str:
    """One pixel's curve, or the mean of many inside the band that holds 90 % of them."""
    along = values.dims[-1]
    values = values.sortby(along)
    table = values.values.reshape(-1, values.sizes[along])
    seen = np.isfinite(table).any(axis=0)
    if not seen.any():
        say(ax, "no data")
        finish_chart(ax, _CODE, ylabel)
        return ""
    x, table = values[along].values[seen], table[:, seen]
    # Not the median: with few hits most codes of a pixel are empty, and it would be -1 throughout.
    mean, (low, high) = np.nanmean(table, axis=0), np.nanpercentile(table, [5, 95], axis=0)
    if len(table) > 1:
        ax.fill_between(x, low, high, step="mid", color=BLUE, alpha=0.3, linewidth=0, label="90 % of pixels")
    if len(x) > _MOST_STEPS:
        ax.plot(x, mean, ".", color=BLUE, markersize=2.5, label="mean")
    else:
        ax.plot(x, mean, drawstyle="steps-mid", color=BLUE, label="mean")
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.margins(x=0)
    headroom(ax, 0.1)
    finish_chart(ax, _CODE, ylabel, ncols=2, markerscale=3)
    return f"{short(np.sqrt(np.nanmean(table**2)))} codes rms in {_pixels(values)}"


def dnl(ax: Axes, result: xr.Dataset) -> Caption:
    values = with_dims(variable(result, "dnl"), "row", "col", "code")
    return Caption("Differential non-linearity", _over_pixels(ax, values, "DNL [codes]"))


def inl(ax: Axes, result: xr.Dataset) -> Caption:
    values = with_dims(variable(result, "inl"), "row", "col", "code")
    return Caption("Integral non-linearity", _over_pixels(ax, values, "INL [codes]"))


def taps(ax: Axes, result: xr.Dataset) -> Caption:
    widths = with_dims(variable(result, "tap_width"), "row", "col", "tap")
    table = widths.values.reshape(-1, widths.sizes["tap"])
    table = table[np.isfinite(table).all(axis=1)]
    if len(table):
        style: dict[str, Any] = {"fmt": "o", "color": BLUE, "capsize": 4}
        ax.errorbar(widths["tap"], table.mean(axis=0), table.std(axis=0), **style)
        ax.axhline(table.mean(), color=GREY, linestyle="--", linewidth=1)
    else:
        say(ax, "no data")
    ax.set_xticks(widths["tap"].values)
    finish_chart(ax, "code modulo 8", label_of(widths))
    return Caption("Tap widths", f"mean and rms over {len(table):,} pixels")


def lap_map(ax: Axes, result: xr.Dataset) -> Caption:
    laps = observed(result, "lap")
    draw_map(ax, laps, log=False)
    mean = float(laps.mean())
    return Caption("Lap time", f"mean {mean:.2f} ps, {float(laps.std()) / mean:.2%} rms" if mean > 0 else "")


def delay_map(ax: Axes, result: xr.Dataset) -> Caption:
    delays = variable(result, "delay")
    if "delay_group" in result:
        delays = delays.where(result["delay_group"] >= 0).assign_attrs(delays.attrs)
    draw_map(ax, delays, log=False)
    return Caption("Pixel delays", f"{int(delays.count()):,} pixels")


def code_times(ax: Axes, result: xr.Dataset) -> Caption:
    """For a table that came without its histogram, and so has no DNL."""
    times = with_dims(variable(result, "code_time"), "row", "col", "code")
    _over_pixels(ax, times, "time of the code [ps]")
    return Caption("Code times", _pixels(times))
