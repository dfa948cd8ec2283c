"""What the search over all pixel pairs found."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from kelpiex._style.maps import draw_map, observed
from kelpiex._style.style import RED, Caption, variable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def on_hitmap(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
    from matplotlib.collections import LineCollection

    draw_map(ax, observed(result, "hits"), log=log)
    a, b = (
        np.column_stack([np.ravel(variable(result, f"{dim}_{side}")) for dim in ("col", "row")])
        for side in "ab"
    )
    if not len(a):
        return Caption("Pixel pairs", "no significant pair")
    ax.set_autoscale_on(False)
    lines = list(np.stack([a, b], axis=1))
    ax.add_collection(LineCollection(lines, colors="white", linewidths=0.9, alpha=max(0.25, len(a) ** -0.3)))
    for pixels, colour, marker, label in ((a, "black", "o", "A"), (b, RED, "s", "B")):
        x, y = np.unique(pixels, axis=0).T
        ax.scatter(x, y, 22, colour, marker=marker, edgecolors="white", linewidths=0.6, zorder=3, label=label)
    ax.legend(fontsize="small", ncols=2, handletextpad=0, columnspacing=0.6, borderpad=0.25, loc="best")
    return Caption("Pixel pairs", f"{len(a):,} significant pair{'s' * (len(a) > 1)}, on the hitmap")
