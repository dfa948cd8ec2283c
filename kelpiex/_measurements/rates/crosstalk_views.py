"""Cross-talk by direction inside a macropixel, and by offset between macropixels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import xarray as xr
from scipy import special

from kelpiex._style.maps import draw_map, in_percent
from kelpiex._style.style import (
    Caption,
    variable,
    with_dims,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CERTAIN_SIGMAS = 3
_LEAST_REACH = 3
_LARGEST_LABELLED_SIDE = 9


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
