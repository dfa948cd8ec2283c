"""Cross-talk by direction inside a macropixel, and by offset between macropixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from scipy import special

from kelpiex._style.maps import draw_map, in_percent
from kelpiex._style.style import (
    BLUE,
    Caption,
    finish_chart,
    headroom,
    literal,
    number,
    run_name,
    variable,
    with_dims,
    with_error,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DIRECTIONS = {"coincS0S1": "horizontal\nS0S1", "coincS0S3": "vertical\nS0S3", "coincS0S2": "diagonal\nS0S2"}
_CERTAIN_SIGMAS = 3
_LEAST_REACH = 3
_LARGEST_LABELLED_SIDE = 9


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
    ax.bar(places, np.nan_to_num(values), 0.6, color=BLUE, alpha=0.85)
    ax.errorbar(places, values, errors, fmt="none", color="black", capsize=4)
    for place, value, error in zip(places, values, errors, strict=True):
        text, top = (with_error(value, error), value + error) if value >= 0 else ("no data", 0)
        ax.annotate(text, (place, top), (0, 4), textcoords="offset points", ha="center", fontsize="small")
    ax.set_xticks(places, labels)
    ax.set_ylim(bottom=0)
    headroom(ax, 0.08)
    finish_chart(ax, "", "cross-talk probability [%]")
    return Caption("Cross-talk by direction", "pooled without hot pixels; includes accidentals")


def by_offset(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
    values, errors = (
        in_percent(with_dims(variable(result, name), "row_offset", "col_offset"))
        .reset_coords(drop=True)
        .rename(row_offset="row", col_offset="col")
        for name in ("crosstalk", "crosstalk_error")
    )
    # An offset and its mirror image are one measurement.
    n_offsets = max(1, int(values.count()) // 2)
    certain = values > -special.ndtri(special.ndtr(-_CERTAIN_SIGMAS) / n_offsets) * errors
    # Far offsets at which there is nothing would leave no room for the numbers.
    distance = abs(values["row"]).clip(min=abs(values["col"]))
    farthest = int(distance.where(certain, 0).max())
    reach = max(_LEAST_REACH, int(distance.min()), farthest + 1)
    values = values.isel({dim: (abs(values[dim]) <= reach).values for dim in ("row", "col")})
    draw_map(ax, values.assign_attrs(long_name="cross-talk probability"), log=bool(log))
    ax.set(xlabel="column offset [pixel]", ylabel="row offset [pixel]")
    if max(values.shape) > _LARGEST_LABELLED_SIDE:
        return Caption("Cross-talk by offset", "free of accidentals")
    low, high = ax.images[-1].get_clim()
    for (row, col), value in values.where(certain).to_series().dropna().items():
        colour = "black" if value > low + 0.6 * (high - low) else "white"
        ax.text(col, row, f"{value:.2g}", ha="center", va="center", color=colour, fontsize="x-small")
    summary = f"labelled above {_CERTAIN_SIGMAS} sigma, allowing for {n_offsets} offsets"
    if not certain.any():
        summary = f"none of {n_offsets} offsets is significant: this is noise"
    return Caption("Cross-talk by offset", summary)
