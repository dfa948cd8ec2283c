"""Arrival times."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from kelpiex._style.maps import draw_map
from kelpiex._style.style import (
    BLUE,
    PS_PER_NS,
    Caption,
    finish_chart,
    log_y,
    number,
    say,
    short,
    variable,
    with_dims,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NOTABLE_PILE_UP = 0.02


def _calibrated(result: xr.Dataset) -> str:
    return "calibrated" if "calibration_id" in result and result["calibration_id"].item() else "uncalibrated"


def arrivals(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
    each = with_dims(variable(result, "counts"), "time")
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
    finish_chart(ax, "arrival time [ns]", f"hits in {short(number(result, 'bin_s') * 1e12)} ps")
    summary = f"{float(counts.sum()):,.0f} hits, {_calibrated(result)}"
    if "pile_up" in result and (pile_up := float(result["pile_up"].max())) > _NOTABLE_PILE_UP:
        summary += f"; pile-up lowers late times by up to {pile_up:.0%}"
    return Caption("Arrival times", summary)


def peak_time_map(ax: Axes, result: xr.Dataset) -> Caption:
    counts = with_dims(variable(result, "counts"), "row", "col", "time")
    peak = counts.fillna(0).idxmax("time").where(counts.sum("time") > 0) / PS_PER_NS
    draw_map(ax, peak.assign_attrs(long_name="time of the fullest bin", units="ns"), log=False, clip=True)
    return Caption("Peak time", _calibrated(result))
