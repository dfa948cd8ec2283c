"""Draws arrival times and their fits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from kelpiex._style.maps import draw_map
from kelpiex._style.style import (
    BLUE,
    ORANGE,
    PS_PER_NS,
    Caption,
    finish_chart,
    log_y,
    number,
    say,
    short,
    variable,
    with_dims,
    with_error,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NOTABLE_PILE_UP = 0.02
_FAINT = 1e-3  # of the fitted pulse's height; the plot ends where it is fainter


def _calibrated(result: xr.Dataset) -> str:
    return "calibrated" if "calibration_id" in result and result["calibration_id"].item() else "uncalibrated"


def arrivals(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
    corrected = "photons" in result and bool(result["photons"].count() >= variable(result, "counts").count())
    each, what = (
        with_dims(variable(result, "photons" if corrected else "counts"), "time"),
        "photons" if corrected else "hits",
    )
    counts = each.sum(each.dims[:-1]).sortby("time")
    if not number(result, "period_s") > 0:  # the axis runs to the largest code that there could be
        counts = counts[: int(1.04 * np.flatnonzero(counts.values).max(initial=len(counts) // 10)) + 2]
    ax.plot(counts["time"] / PS_PER_NS, counts, drawstyle="steps-mid", color=BLUE, linewidth=0.9)
    if not counts.any():
        say(ax, "no hits")
    elif log or (log is None and counts.max() > 30 * counts.median() > 0):
        ax.set_ylim(
            max(0.8 * float(counts.min()), min(0.5, float(counts.max()) / 10)), 1.5 * float(counts.max())
        )
        log_y(ax)
    ax.margins(x=0)
    finish_chart(ax, "arrival time [ns]", f"{what} in {short(number(result, 'bin_s') * 1e12)} ps")
    summary = f"{float(counts.sum()):,.0f} {what}, {_calibrated(result)}"
    if "pile_up" in result and (pile_up := float(result["pile_up"].max())) > _NOTABLE_PILE_UP:
        summary += f"; pile-up of up to {pile_up:.0%} is {'' if corrected else 'not '}corrected"
    return Caption("Arrival times", summary)


def peak_time_map(ax: Axes, result: xr.Dataset) -> Caption:
    counts = with_dims(variable(result, "counts"), "row", "col", "time")
    peak = counts.fillna(0).idxmax("time").where(counts.sum("time") > 0) / PS_PER_NS
    draw_map(ax, peak.assign_attrs(long_name="time of the fullest bin", units="ns"), log=False, clip=True)
    return Caption("Peak time", _calibrated(result))


def _fitted_map(ax: Axes, result: xr.Dataset, name: str, figure: str, words: str) -> str:
    """Draws a map of the fit, and returns the figure that sums it up."""
    draw_map(ax, variable(result, name), log=False, clip=True)
    value, error = number(result, figure), number(result, f"{figure}_error")
    summary = f"{words} {with_error(value, error)} ps, " if np.isfinite(value) else ""
    return f"{summary}{int(result[name].count()):,} pixels, {_calibrated(result)}"


def lifetime_map(ax: Axes, result: xr.Dataset) -> Caption:
    return Caption("Lifetime", _fitted_map(ax, result, "lifetime", "mean_lifetime", "mean"))


def centre_map(ax: Axes, result: xr.Dataset) -> Caption:
    return Caption("Time of the pulse", _fitted_map(ax, result, "centre", "delay_spread", "rms"))


def fwhm_map(ax: Axes, result: xr.Dataset) -> Caption:
    return Caption("Width of the response", _fitted_map(ax, result, "fwhm", "mean_fwhm", "mean"))


def pooled_fit(ax: Axes, result: xr.Dataset) -> Caption:
    counts, model = (variable(result, name) for name in ("pooled_counts", "pooled_model"))
    # Selecting pixels with `where` spreads these over the map.
    counts, model = (with_dims(each, "time") for each in (counts, model))
    counts, model = (each.max(each.dims[:-1]) if each.size else each for each in (counts, model))
    if (model > 0).any():
        above = np.flatnonzero((model - model.min() >= _FAINT * (model.max() - model.min())).values)
        margin = 5 + (above[-1] - above[0]) // 3
        shown = slice(max(above[0] - margin, 0), above[-1] + margin)
        time = counts["time"][shown] / PS_PER_NS
        ax.plot(time, counts[shown], drawstyle="steps-mid", color=BLUE, linewidth=0.9, label="all pixels")
        ax.plot(time, model[shown], color=ORANGE, label="fit")
        ax.set_ylim(max(0.5 * float(model.min()), float(model.max()) * _FAINT / 10), 2 * float(model.max()))
        log_y(ax)
    else:
        say(ax, "no pulse")
    ax.margins(x=0)
    finish_chart(ax, "time after the pulse [ns]", f"hits in {short(number(result, 'bin_s') * 1e12)} ps")
    return Caption("Arrival times and their fit", "each pixel is aligned on its own pulse")
