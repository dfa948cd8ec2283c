"""Draws and lists the causes of a peak's width."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._style.style import (
    BLUE,
    COLOURS,
    GREY,
    PS_PER_NS,
    Caption,
    capitalised,
    finish_chart,
    headroom,
    number,
    say,
    short,
    variable,
    with_dims,
    with_error,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NAMES = {
    "laps": "unequal laps",
    "code_order": "code order",
    "delays": "pixel delays",
    "drift": "drift",
    "quantisation": "width of a code",
    "jitter": "jitter",
    "undecided": "undecided",
}


def _by_cause(result: xr.Dataset, name: str) -> pd.Series:
    return with_dims(variable(result, name), "cause").to_series()


def _floor(result: xr.Dataset) -> str:
    floor, upper = number(result, "floor"), number(result, "floor_upper")
    if np.isfinite(floor):
        return with_error(floor, number(result, "floor_error"))
    return f"at most {short(upper)}" if np.isfinite(upper) else "NaN"


def _main_cause(result: xr.Dataset) -> str:
    return str(variable(result, "main_cause").values.flat[0])


def _caption(result: xr.Dataset) -> Caption:
    if np.isnan(number(result, "sigma")):
        return Caption("Why the peak is wide", "no peak")
    main = NAMES.get(_main_cause(result), "undecided")
    return Caption(
        "Why the peak is wide",
        f"sigma {short(number(result, 'sigma'))} ps, floor {_floor(result)} ps; main cause: {main}",
    )


def narrowing(ax: Axes, result: xr.Dataset) -> Caption:
    counts, widening = with_dims(variable(result, "counts"), "stage", "delta"), _by_cause(result, "widening")
    colours, time = dict(zip(NAMES, COLOURS, strict=False)), counts["delta"] / PS_PER_NS
    if np.isnan(number(result, "sigma")):
        say(ax, "no peak")
    else:
        for cause, each in zip(np.atleast_1d(result["removed"].values), counts.values, strict=True):
            if not cause:
                ax.fill_between(time, each, step="mid", color=GREY, alpha=0.15, linewidth=0)
                ax.plot(time, each, drawstyle="steps-mid", color=GREY, linewidth=1, label="as measured")
            elif widening.get(cause, 0) > 0:
                label = f"less {NAMES[cause]} ({short(widening[cause])} ps)"
                ax.plot(time, each, drawstyle="steps-mid", color=colours[cause], linewidth=1.2, label=label)
        ax.set_ylim(bottom=0)
        headroom(ax, 0.1)
    ax.margins(x=0)
    step = f" in {short(float(np.diff(counts['delta'])[0]))} ps" if counts.sizes["delta"] > 1 else ""
    finish_chart(ax, "time difference from the centre [ns]", f"coincidences{step}")
    return _caption(result)


def causes(ax: Axes, result: xr.Dataset) -> Caption:
    sizes, errors = (_by_cause(result, name) for name in ("widening", "widening_error"))
    sizes["jitter"], errors["jitter"] = number(result, "floor"), number(result, "floor_error")
    places = np.arange(len(sizes))
    ax.bar(places, sizes.fillna(0), color=[GREY if cause == "jitter" else BLUE for cause in sizes.index])
    ax.errorbar(places, sizes, [np.minimum(errors, sizes), errors], fmt="none", color="black", linewidth=1)
    ax.set_xticks(places, ["\n".join(NAMES[cause].split(" ", 1)) for cause in sizes.index])
    if sizes.isna().all():
        say(ax, "no peak")
    finish_chart(ax, "", "sigma added in quadrature [ps]")
    return _caption(result)


def table(result: xr.Dataset) -> pd.DataFrame:
    """Each cause, with the advice beside the main one."""
    columns = zip(*(_by_cause(result, f"widening{end}") for end in ("", "_error", "_upper")), strict=True)
    texts = [
        with_error(size, error) if size else f"not found; at most {short(upper)}"
        for size, error, upper in columns
    ]
    rows = dict(zip(result["cause"].values, texts, strict=True)) | {"jitter": _floor(result)}
    main, advice = _main_cause(result), result["advice"].item()
    rows = (rows if np.isfinite(number(result, "sigma")) else {}) | (
        {} if main != "undecided" else {main: ""}
    )
    return pd.DataFrame(
        [(capitalised(NAMES[cause]), text, advice if cause == main else "") for cause, text in rows.items()],
        columns=["Cause", "Sigma [ps]", "What to do"],
    )
