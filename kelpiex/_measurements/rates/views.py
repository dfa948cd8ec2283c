"""Rates over the pixels, and over the files of a run."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from kelpiex._camera.names import NO_INDEX, parse_name
from kelpiex._style.maps import blocks_of_files, dcr_summary, observed
from kelpiex._style.style import (
    BLUE,
    COLOURS,
    GREY,
    RED,
    Caption,
    finish_chart,
    flags,
    headroom,
    label_of,
    log_y,
    say,
    variable,
    whole_ticks,
    with_dims,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKERS = 100


def dcr_distribution(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
    """Sorted rates need no bins, which at a few counts a pixel would show as a comb."""
    rates = observed(result, "dcr")
    hot = flags(result, "hot").broadcast_like(rates).transpose(*rates.dims)
    values = rates.values.ravel()
    order = np.argsort(values)[: np.isfinite(values).sum()]
    values, is_hot = values[order], hot.values.ravel()[order]
    percent = 100 * (np.arange(len(values)) + 0.5) / max(len(values), 1)
    log = log is not False and bool((values > 0).any())
    for chosen, colour, label in ((~is_hot, BLUE, "pixels"), (is_hot, RED, "hot pixels")):
        shown = chosen & (values > 0) if log else chosen
        if shown.any():
            ax.plot(percent[shown], values[shown], ".", color=colour, markersize=4, label=label)
    if not len(values):
        say(ax, "no data")
    elif (median := np.median(values)) > 0:
        ax.axhline(median, color=GREY, linestyle="--", linewidth=1, label="median")
    if log:
        log_y(ax)
        if n_dark := int((values == 0).sum()):
            ax.axvspan(0, 100 * n_dark / len(values), color=GREY, alpha=0.15, linewidth=0, label="no counts")
    ax.set_xlim(-1, 101)
    finish_chart(ax, "share of pixels at or below [%]", label_of(rates), loc="upper left")
    return Caption("Dark count rate", dcr_summary(rates, hot))


def _hits_and_frames(result: xr.Dataset) -> list[xr.DataArray]:
    both = observed(result, "hits"), variable(result, "n_frames")
    return [with_dims(each, "file", "row", "col") for each in both]


def _numbered(result: xr.Dataset, *by_file: xr.DataArray) -> tuple[list[xr.DataArray], str]:
    """Along the numbers in the files' names, if these differ. With the label of that axis."""
    paths: list[str] = result["file_path"].values.ravel().tolist() if "file_path" in result.coords else []
    numbers, label = (
        [parse_name(PureWindowsPath(path).name).number for path in paths],
        "number in the file's name",
    )
    if len(set(numbers) - {NO_INDEX}) != by_file[0].sizes["file"]:
        numbers, label = by_file[0]["file"].values + 1, "file, counted from 1"
    return [each.assign_coords(file=numbers).sortby("file") for each in by_file], label


def _per_frame(result: xr.Dataset, power: int) -> xr.DataArray:
    """Over all pixels: with power 1 the hits per frame, and with 2 their variance."""
    blocks = map(_hits_and_frames, blocks_of_files(result))
    sums = [(hits / frames**power).sum(["row", "col"], min_count=1) for hits, frames in blocks]
    return xr.concat(sums, "file", coords="minimal", compat="override", join="exact")


def drift(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
    (per_frame, error), x_label = _numbered(result, _per_frame(result, 1), _per_frame(result, 2) ** 0.5)
    files, summary = per_frame["file"].values, ""
    if len(files) <= _MOST_MARKERS:
        ax.errorbar(files, per_frame.values, error.values, fmt="o", color=BLUE, markersize=4, label="file")
    else:
        ax.plot(files, per_frame.values, color=BLUE, linewidth=0.8, label="file")
    if not per_frame.notnull().any():
        say(ax, "no data")
    elif (mean := float(per_frame.mean())) > 0:
        ax.axhline(mean, color=GREY, linestyle="--", linewidth=1, label="mean")
        if per_frame.count() > 1:
            spread, expected = float(per_frame.std(ddof=1)), float(np.sqrt((error**2).mean()))
            summary = f"spread {spread / mean:.2%} rms; Poisson counts give {expected / mean:.2%}"
    if log:
        log_y(ax)
    else:
        ax.ticklabel_format(axis="y", style="plain", useOffset=False)
        headroom(ax, 0.15)
    whole_ticks(ax.xaxis)
    finish_chart(ax, x_label, "hits per frame, all pixels", ncols=2)
    return Caption("Drift", summary)


def blinking(ax: Axes, result: xr.Dataset) -> Caption:
    """The pixels whose hits differ most from file to file, beyond counting noise and common drift."""
    (hits, frames), x_label = _numbered(result, *_hits_and_frames(result))
    rate = hits / frames
    common = (rate / rate.mean("file")).mean(["row", "col"])
    exposure = (frames * common).where(hits.notnull())
    expected = exposure * hits.sum("file") / exposure.sum("file")
    unrest = ((hits - expected) ** 2 / (expected + 1)).sum("file", min_count=1).to_series().dropna()
    for (row, col), colour in zip(unrest.nlargest(5).index, COLOURS, strict=False):
        each = rate.sel(row=row, col=col)
        style: dict[str, Any] = {
            "color": colour,
            "marker": "o" if each.size <= _MOST_MARKERS else "",
            "markersize": 3,
        }
        ax.plot(each["file"], each / each.mean(), linewidth=1, label=f"({row}, {col})", **style)
    if unrest.empty:
        say(ax, "no hits")
    ax.set_ylim(bottom=0)
    headroom(ax, 0.2)
    whole_ticks(ax.xaxis)
    finish_chart(ax, x_label, "hit rate over the pixel's mean", ncols=3)
    return Caption("Least steady pixels", "as (row, column)")
