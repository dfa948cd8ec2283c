"""Draws hits, dark counts and on-chip cross-talk, over the pixels and over the files of a run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from kelpiex._camera.names import NO_INDEX, parse_name
from kelpiex._physics.sensor.rates import RESOLVED_HITS
from kelpiex._style.maps import draw_map, in_percent, observed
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
    literal,
    log_y,
    number,
    run_name,
    say,
    short,
    variable,
    whole_ticks,
    with_dims,
    with_error,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKERS = 100
_FILES_AT_ONCE = 128
_DIRECTIONS = {"coincS0S1": "horizontal\nS0S1", "coincS0S3": "vertical\nS0S3", "coincS0S2": "diagonal\nS0S2"}


def _blocks_of_files(result: xr.Dataset) -> list[xr.Dataset]:
    """Arithmetic on all files of a long run at once would need its memory several times over."""
    starts = range(0, result.sizes.get("file", 0), _FILES_AT_ONCE)
    return [result.isel(file=slice(start, start + _FILES_AT_ONCE)) for start in starts] or [result]


def _total_hits(result: xr.Dataset) -> xr.DataArray:
    if "file" not in variable(result, "hits").dims:
        return observed(result, "hits")
    summed = partial(xr.DataArray.sum, dim="file", min_count=1, keep_attrs=True)
    sums = [summed(observed(block, "hits")) for block in _blocks_of_files(result)]
    return summed(xr.concat(sums, "file", coords="minimal", compat="override", join="exact"))


def hit_map(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
    hits = _total_hits(result)
    draw_map(ax, hits, log=log)
    frames = variable(result, "n_frames")
    frames = (frames.sum("file") if "file" in frames.dims else frames).fillna(0)
    return Caption("Hitmap", f"{float(hits.sum()):,.0f} hits in {float(frames.max()):,.0f} frames")


def _dcr_caption(result: xr.Dataset, rates: xr.DataArray) -> str:
    """Of the pixels that are drawn, which after a selection are not those of `median_dcr`."""
    seen = np.isfinite(rates)
    if not seen.any():
        return ""
    share = float((flags(result, "hot") & seen).sum() / seen.sum())
    figures = {"median": _resolved_median(rates, result), "mean": float(rates.mean())}
    if "dcr_lower" in result and (~seen & (observed(result, "dcr_lower") > 0)).any():
        figures["mean"] = np.nan  # the brightest pixels have only a bound
    known = [f"{name} {short(value)} /s" for name, value in figures.items() if not np.isnan(value)]
    return ", ".join([*known, f"{share:.1%} hot"])


def _resolved_median(rates: xr.DataArray, result: xr.Dataset) -> float:
    """NaN where the median pixel has too few hits to show the median rate."""
    median = float(rates.median())
    noise = "dcr_statistical_error" if "dcr_statistical_error" in result else "dcr_error"
    error = float(observed(result, noise).median()) if noise in result else 0.0
    return median if median > 0 and median**2 >= RESOLVED_HITS * error**2 else np.nan


def dcr_map(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
    rates = observed(result, "dcr")
    draw_map(ax, rates, log=log is not False)
    return Caption("Dark count rate", _dcr_caption(result, rates) if "hot" in result else "")


def _is_mostly_noise(result: xr.Dataset) -> bool:
    """Whether the errors explain over half of the variance between the pixels that are not hot."""
    if "crosstalk_error" not in result:
        return False
    values, errors = (observed(result, name) for name in ("crosstalk", "crosstalk_error"))
    used = np.isfinite(values + errors)
    if "hot" in result:
        used = used & ~flags(result, "hot")
    return int(used.sum()) > 1 and bool((errors.where(used) ** 2).mean() > values.where(used).var() / 2)


def crosstalk_map(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
    draw_map(ax, in_percent(observed(result, "crosstalk")), log=bool(log), clip=True)
    if _is_mostly_noise(result):
        counts = float(observed(result, "both_hits").median()) if "both_hits" in result else np.nan
        say(
            ax,
            "This pattern is mostly counting noise"
            + f"\n(median count of a pixel: {short(counts)})" * (counts >= 0),
        )
    pooled, error = (100 * number(result, name) for name in ("pooled_crosstalk", "pooled_crosstalk_error"))
    return Caption("Cross-talk", f"{with_error(pooled, error)} % without hot pixels" if pooled >= 0 else "")


def by_direction(ax: Axes, results: Sequence[xr.Dataset]) -> Caption:
    programs = [str(variable(result, "program").item()) for result in results]
    order = sorted(range(len(results)), key=lambda i: [*_DIRECTIONS, programs[i]].index(programs[i]))
    labels = [_DIRECTIONS.get(programs[i], "unknown") for i in order]
    if len(set(labels)) < len(labels):
        labels = [
            f"{label}\n{literal(run_name(results[i]), 20)}" for label, i in zip(labels, order, strict=True)
        ]
    values, errors = (
        np.array([100 * number(results[i], name) for i in order])
        for name in ("pooled_crosstalk", "pooled_crosstalk_error")
    )
    places = np.arange(len(results))
    ax.bar(places, values, 0.6, color=BLUE, alpha=0.85)
    ax.set_xlim(-0.5, len(results) - 0.5)
    ax.errorbar(places, values, errors, fmt="none", color="black", capsize=4)
    for place, value, error in zip(places, values, errors, strict=True):
        text, top = (with_error(value, error), value + error) if value >= 0 else ("no data", 0)
        ax.annotate(text, (place, top), (0, 4), textcoords="offset points", ha="center", fontsize="small")
    ax.set_xticks(places, labels)
    ax.set_ylim(bottom=0)
    headroom(ax, 0.08)
    finish_chart(ax, "", "cross-talk probability [%]")
    return Caption("Cross-talk by direction", "pooled without hot pixels")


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
    elif (median := _resolved_median(rates, result)) > 0:
        ax.axhline(median, color=GREY, linestyle="--", linewidth=1, label="median")
    if log:
        log_y(ax)
        if n_dark := int((values == 0).sum()):
            ax.axvspan(0, 100 * n_dark / len(values), color=GREY, alpha=0.15, linewidth=0, label="no counts")
    ax.set_xlim(-1, 101)
    finish_chart(ax, "share of pixels at or below [%]", label_of(rates), loc="upper left")
    return Caption("Dark count rate", _dcr_caption(result, rates))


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
    blocks = map(_hits_and_frames, _blocks_of_files(result))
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
