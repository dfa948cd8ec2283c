"""The figures of a running acquisition. They are drawn every second, so they are plain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._style.maps import draw_map
from kelpiex._style.style import BLUE, GREEN, ORANGE, PS_PER_NS, RED, SKY, finish_chart, headroom, whole_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# For each file's number: a count, its error and the frames.
Curve = Mapping[int, tuple[float, float, int]]


def hitmap(ax: Axes, hitmaps: Sequence[xr.Dataset], groups: Sequence[Sequence[tuple[int, int]]]) -> None:
    hits, n_frames = (
        np.sum([each[name].transpose("row", "col").values for each in hitmaps], axis=0)
        for name in ("hits", "n_frames")
    )
    pixels = {dim: hitmaps[0][dim].values for dim in ("row", "col")}
    per_frame = hits / np.where(n_frames > 0, n_frames, np.nan)
    draw_map(ax, xr.DataArray(per_frame, pixels, tuple(pixels), attrs={"long_name": "hits per frame"}))
    for name, group in zip("AB", groups, strict=False):
        (bottom, left), (top, right) = np.min(group, axis=0) - 0.5, np.max(group, axis=0) + 0.5
        outline = [left, right, right, left, left], [bottom, bottom, top, top, bottom]
        ax.plot(*outline, color="white", linewidth=1, scalex=False, scaley=False)
        ax.text(right + 0.3, top, name, color="white", va="top", clip_on=True)


def peak(
    ax: Axes,
    delta_ps: NDArray[Any],
    counts: NDArray[Any],
    accidentals: NDArray[Any],
    counted: NDArray[np.bool_],
) -> None:
    delta_ns = delta_ps / PS_PER_NS
    ax.axvspan(delta_ns[counted][0], delta_ns[counted][-1], color=ORANGE, alpha=0.15, linewidth=0)
    ax.plot(delta_ns, counts, drawstyle="steps-mid", color=BLUE, linewidth=1.2, label="same frame")
    ax.plot(delta_ns, accidentals, color=GREEN, linewidth=1.5, label="accidentals")
    ax.set_ylim(0, max(1, ax.get_ylim()[1]))
    headroom(ax, 0.12)
    ax.margins(x=0)
    finish_chart(ax, "time difference B - A [ns]", "counts in a bin", ncols=2, borderaxespad=0)


def against_file(ax: Axes, singles: Mapping[str, Curve], pairs: Curve | None) -> None:
    for (label, curve), colour in zip(singles.items(), (BLUE, SKY), strict=False):
        _draw_curve(ax, curve, colour, label)
    finish_chart(ax, "file", "hits in 1,000 frames", loc="upper left", ncols=2, borderaxespad=0)
    whole_ticks(ax.xaxis)
    if pairs:
        right = ax.twinx()
        _draw_curve(right, pairs, RED, "pairs")
        headroom(right, 0.6)  # keeps it below the singles
        right.set_ylabel("pairs in 1,000 frames", color=RED)
        right.tick_params(axis="y", colors=RED)
        right.spines["top"].set_visible(False)


def _draw_curve(ax: Axes, curve: Curve, colour: str, label: str) -> None:
    counts, errors, n_frames = np.array(list(curve.values()), float).T
    scale = 1000 / np.where(n_frames > 0, n_frames, np.nan)
    ax.plot(list(curve), scale * counts, ".-", color=colour, linewidth=1, markersize=4, label=label)
    band = scale * (counts - errors), scale * (counts + errors)
    ax.fill_between(list(curve), *band, color=colour, alpha=0.2, linewidth=0)
    ax.set_ylim(min(0, ax.dataLim.ymin), 1.25 * max(ax.dataLim.ymax, 1e-9))
