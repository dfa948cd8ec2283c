"""Projections of the joint distribution, and conditional images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from kelpiex._style.maps import draw_map, observed, on_grid
from kelpiex._style.style import (
    BLUE,
    ORANGE,
    RED,
    Caption,
    finish_chart,
    headroom,
    number,
    variable,
    with_dims,
    with_error,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN_WIDTHS = 8  # on each side of the peak


def _measured(result: xr.Dataset, name: str) -> str:
    return with_error(number(result, name), number(result, f"{name}_error"))


def _widths(result: xr.Dataset) -> str:
    if number(result, "peak_found") != 1:
        return "no significant peak"
    if np.isnan(number(result, "width_row") + number(result, "width_col")):
        return "a peak without a width"
    return f"width {_measured(result, 'width_row')} by {_measured(result, 'width_col')} pixels"


def _title(result: xr.Dataset) -> str:
    return f"{str(np.ravel(variable(result, 'onto'))[0]).capitalize()} projection"


def projection(ax: Axes, result: xr.Dataset) -> Caption:
    """The fit is drawn as the ellipse of two widths."""
    from matplotlib.patches import Ellipse

    draw_map(ax, variable(result, "excess"), log=False)
    sign = "+" if _title(result).startswith("Sum") else "\N{MINUS SIGN}"
    ax.set(xlabel=f"column A {sign} column B [pixel]", ylabel=f"row A {sign} row B [pixel]")
    centre, width = (
        np.array([number(result, f"{name}_{dim}") for dim in ("col", "row")]) for name in ("centre", "width")
    )
    if np.isfinite([centre, width]).all():
        ax.add_patch(Ellipse(tuple(centre), *4 * width, fill=False, color=RED, linewidth=1.2))
        reach = _SHOWN_WIDTHS * max(1, width.max())
        for limits, middle in ((ax.set_xlim, centre[0]), (ax.set_ylim, centre[1])):
            low, high = limits()
            limits(max(low, round(middle - reach) - 0.5), min(high, round(middle + reach) + 0.5))
    pairs = f"{_measured(result, 'n_pairs')} pairs"
    return Caption(_title(result), f"{_widths(result)}, {pairs}")


def profile(ax: Axes, result: xr.Dataset) -> Caption:
    """The observed cells of the projection and of its fit, added up along each axis."""
    excess, error, model = (
        with_dims(variable(result, name), "row", "col") for name in ("excess", "excess_error", "model")
    )
    reach = _SHOWN_WIDTHS * np.nanmax([1, number(result, "width_row"), number(result, "width_col")]) / 2 + 1
    centres = {dim: np.nan_to_num(number(result, f"centre_{dim}")) for dim in ("row", "col")}
    near = (abs(excess["row"] - centres["row"]) <= reach) & (abs(excess["col"] - centres["col"]) <= reach)
    for dim, across, colour, label in (("row", "col", BLUE, "rows"), ("col", "row", ORANGE, "columns")):
        seen, variance, fitted = (
            each.where(near).sum(across, min_count=1) for each in (excess, error**2, model)
        )
        ax.errorbar(
            seen[dim] - centres[dim], seen, variance**0.5, fmt="o", markersize=4, color=colour, label=label
        )
        ax.plot(fitted[dim] - centres[dim], fitted, color=colour, linewidth=1)
    headroom(ax, 0.1)
    finish_chart(ax, "distance from the centre [pixel]", "coincidences above accidentals")
    return Caption(_title(result), _widths(result))


def _halves(ax: Axes) -> list[Axes]:
    """`ax` stays as an unseen strip above them, to bear the title."""
    box = ax.get_position()
    edges = {"left": box.x0, "right": box.x1, "bottom": box.y0, "top": box.y1}
    room = ax.get_subplotspec() or ax.figure.add_gridspec(**edges)[0]
    parts = room.subgridspec(2, 2, height_ratios=(1, 1000))
    ax.set_subplotspec(parts[0, :])
    ax.set_axis_off()
    return [ax.figure.add_subplot(parts[1, side]) for side in range(2)]


def _subtitle(ax: Axes, text: str) -> None:
    ax.set_title(text, fontsize="small")


def projections(ax: Axes, results: Sequence[xr.Dataset]) -> Caption:
    for half, result in zip(_halves(ax), results, strict=True):
        caption = projection(half, result)
        _subtitle(half, f"{caption.title}\n{_widths(result)}")
    return Caption("Joint distribution")


def conditional(ax: Axes, result: xr.Dataset) -> Caption:
    draw_map(ax, observed(result, "excess"), log=False)
    return Caption("Conditional image", f"partners of {int(variable(result, 'chosen').sum()):,} pixels")


def beside_hitmap(ax: Axes, result: xr.Dataset) -> Caption:
    left, right = _halves(ax)
    draw_map(left, observed(result, "hits"))
    chosen: Any = on_grid(variable(result, "chosen")).fillna(0)
    rows, cols = np.nonzero(chosen.values)
    left.scatter(chosen["col"].values[cols], chosen["row"].values[rows], 14, RED, marker=".", linewidths=0)
    _subtitle(left, "Hitmap, with the chosen pixels")
    _subtitle(right, conditional(right, result).summary.capitalize())
    return Caption("Conditional image")
