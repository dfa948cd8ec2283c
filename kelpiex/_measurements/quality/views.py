"""The verdicts of the checks."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import xarray as xr

from kelpiex._style.style import GREEN, GREY, ORANGE, RED, Caption, literal, variable, with_dims

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {"pass": GREEN, "warn": ORANGE, "fail": RED}


def verdicts(ax: Axes, result: xr.Dataset) -> Caption:
    verdict, message = (with_dims(variable(result, name), "check") for name in ("verdict", "message"))
    checks = verdict["check"].values.tolist()
    # The messages are cut to the room that there is; a letter is about half as wide as it is high.
    letters = max(20, int(ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi * 72 / 4.6))
    for line, (word, text) in enumerate(zip(verdict.values.ravel(), message.values.ravel(), strict=False)):
        colour = _COLOURS.get(word, GREY)
        place: dict[str, Any] = {
            "va": "center",
            "fontsize": "small",
            "textcoords": "offset points",
            "in_layout": False,
        }
        box = {"boxstyle": "round,pad=0.2", "facecolor": colour, "edgecolor": "none"}
        ax.annotate(
            literal(word), (0, line), (14, 0), ha="center", color="white", weight="bold", bbox=box, **place
        )
        text = textwrap.shorten(str(text), letters, placeholder=" …")
        ax.annotate(literal(text), (0, line), (34, 0), **place)
    ax.set_yticks(range(len(checks)), [literal(check) for check in checks], fontsize="small")
    ax.set(xticks=[], xlim=(0, 1), ylim=(len(checks) - 0.5, -0.5))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(False)
    counts = {word: int((verdict == word).sum()) for word in ("fail", "warn", "pass", "skip")}
    return Caption("Quality", ", ".join(f"{n} {word}" for word, n in counts.items() if n))
