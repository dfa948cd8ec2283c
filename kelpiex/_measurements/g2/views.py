"""Draws g2 against the time difference and against the lag."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from kelpiex._style.style import (
    BLUE,
    GREY,
    PS_PER_NS,
    Caption,
    finish_chart,
    number,
    say,
    short,
    variable,
    whole_ticks,
    with_dims,
    with_error,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ENOUGH_PAIRS = 25  # in a drawn bin, for an error of 20 %
_FEWEST_BINS = 41
_MOST_BARS = 150


def periods_of(result: xr.Dataset) -> str:
    periods = number(result, "shutter_periods")
    folded = f"M = {short(periods)}" if periods > 0 else "M unknown"
    return folded if "dark_counts" in result else f"{folded}, with dark counts"


def g2_by_delta(ax: Axes, result: xr.Dataset) -> Caption:
    ratio, error, expected = (
        with_dims(variable(result, name), "delta").sortby("delta") for name in ("g2", "g2_error", "expected")
    )
    # Bins with few pairs are drawn together: an odd number of them, so that zero stays in a middle.
    typical = float((expected**2).sum() / expected.sum()) if expected.sum() > 0 else np.inf
    joined = 2 * int(min(_ENOUGH_PAIRS / typical, len(expected) / _FEWEST_BINS) // 2) + 1
    delta = expected["delta"].values
    group = (np.arange(len(delta)) - abs(delta).argmin() + joined // 2) // joined

    def summed(values: xr.DataArray | np.ndarray) -> np.ndarray:
        return np.bincount(group - group[0], np.nan_to_num(np.asarray(values, float)))

    weight = summed(expected)
    weight[(weight < min(1, weight.max() / 10)) | (weight == 0)] = np.nan  # as between a laser's teeth
    x = summed(delta) / summed(np.ones(len(delta))) / PS_PER_NS
    y, spread = summed(ratio * expected) / weight, np.sqrt(summed((error * expected) ** 2)) / weight
    bars = np.isfinite(y).sum() <= _MOST_BARS
    ax.errorbar(
        x, y, spread, fmt="o", color=BLUE, markersize=3 if bars else 1.2, elinewidth=1 if bars else 0.15
    )
    ax.axhline(1, color=GREY, linestyle="--", linewidth=1)
    if np.isfinite(y).any():  # the wide bars of the sparse bins at the ends need not fit
        low, high = min(np.nanmin(y), 1), max(np.nanmax(y), 1)
        margin = 0.05 * (high - low) + 1.2 * np.nanmedian(np.nan_to_num(spread[np.isfinite(y)])) + 1e-6
        ax.set_ylim(low - margin, high + margin)
    else:
        say(ax, "no pairs")
    finish_chart(ax, "time difference [ns]", "g2")
    width_ps = number(result, "bin_s") * 1e12
    zero = with_error(number(result, "g2_zero"), number(result, "g2_zero_error"))
    drawn = f", drawn in {short(joined * width_ps)} ps" if joined > 1 else ""
    return Caption("g2", f"{zero} in {short(width_ps)} ps at zero{drawn}; {periods_of(result)}")


def g2_by_lag(ax: Axes, result: xr.Dataset) -> Caption:
    ratio, error = (with_dims(variable(result, name), "lag") for name in ("g2_by_lag", "g2_by_lag_error"))
    ax.errorbar(ratio["lag"], ratio, error, fmt="o", color=BLUE, capsize=3)
    ax.axhline(1, color=GREY, linestyle="--", linewidth=1)
    whole_ticks(ax.xaxis)
    finish_chart(ax, "lag [frames]", "g2 over the window")
    return Caption("g2 between frames", periods_of(result))
