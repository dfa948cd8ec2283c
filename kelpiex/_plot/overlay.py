"""Overlays the curves of several results. Each is drawn by its own view first, and then copied."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from kelpiex._style.style import COLOURS, GREY, Caption, finish_chart, headroom, literal, log_y

_DASHES = ("-", "--", ":", "-.")
_S_PER_NS = 1e-9


def overlaid(
    drawings: Mapping[str, Callable[..., Caption]], *, rebins: bool
) -> Callable[..., Caption] | None:
    """A view that draws all curves in one axes, or None unless they are curves of the same quantities.

    Args:
        drawings: For each label of the legend, a function that draws its result into given axes.
        rebins: Whether they take `bin_s`. Histograms that chose different bins then all get the widest.
    """
    drafts, captions = _drafts(drawings)
    if not all(_curves(ax) and not (ax.images or ax.patches or _has_points(ax)) for ax in drafts):
        return None
    if rebins and len({ax.get_ylabel() for ax in drafts}) > 1:
        widest_ns = max(np.diff(_curves(ax)[0].get_xdata()).max(initial=0) for ax in drafts)
        drafts, captions = _drafts(drawings, bin_s=widest_ns * _S_PER_NS)
    if len({_quantities(ax) for ax in drafts}) > 1:
        return None
    title = " and ".join(dict.fromkeys(caption.title for caption in captions))
    return partial(_draw, drafts=dict(zip(drawings, drafts, strict=True)), title=title)


def _drafts(
    drawings: Mapping[str, Callable[..., Caption]], **options: Any
) -> tuple[list[Axes], list[Caption]]:
    # Axes outside a grid have no room for the panels of residuals that some views add below.
    drafts = [Figure().add_axes((0, 0, 1, 1)) for _ in drawings]
    return drafts, [draw(ax, **options) for draw, ax in zip(drawings.values(), drafts, strict=True)]


def _curves(ax: Axes) -> list[Line2D]:
    """Without rules, such as a line at zero, and the caps of error bars."""
    caps = [cap for each in _error_bars(ax) for cap in each.lines[1]]
    return [line for line in ax.lines if line.get_transform() == ax.transData and line not in caps]


def _error_bars(ax: Axes) -> list[ErrorbarContainer]:
    return [each for each in ax.containers if isinstance(each, ErrorbarContainer)]


def _has_points(ax: Axes) -> bool:
    """A scatter plot or a mesh. Shading and error bars only accompany a curve."""
    return any(type(each).__name__ in ("PathCollection", "QuadMesh") for each in ax.collections)


def _quantities(ax: Axes) -> tuple[Any, ...]:
    """What the axes stand for, with the names along one that has names in place of numbers."""
    from matplotlib.ticker import FixedLocator

    named = [axis for axis in (ax.xaxis, ax.yaxis) if isinstance(axis.get_major_locator(), FixedLocator)]
    return (
        ax.get_xlabel(),
        ax.get_ylabel(),
        *(text.get_text() for axis in named for text in axis.get_ticklabels()),
    )


def _draw(ax: Axes, _: None, *, drafts: dict[str, Axes], title: str) -> Caption:
    """A colour for each result, and a kind of dash for each of the curves that one result has."""
    dashes: dict[str, Any] = {}
    legend: list[tuple[Line2D, str]] = []
    for (label, draft), colour in zip(drafts.items(), cycle(COLOURS)):
        bars = {each.lines[0]: each for each in _error_bars(draft)}
        for number, line in enumerate(_curves(draft)):
            role = str((bars.get(line) or line).get_label())
            looks = {key: getattr(line, f"get_{key}")() for key in ("drawstyle", "marker", "markersize")}
            looks |= {"linestyle": "none", "linewidth": 1.2}
            if line.get_linestyle() != "None":
                name = "" if role.startswith("_") else role
                looks["linestyle"] = dashes.setdefault(name, _DASHES[len(dashes) % len(_DASHES)])
            (copy,) = ax.plot(
                *line.get_data(), color=colour, label=f"{label}: {role}" if number else label, **looks
            )
            if not number:
                legend.append((copy, literal(label, 40)))
            for each in bars[line].lines[2] if line in bars else ():
                ax.add_collection(type(each)(each.get_segments(), color=colour, linewidth=0.8))
    if len(dashes) > 1:
        legend += [
            (Line2D([], [], color=GREY, linestyle=dash), role) for role, dash in dashes.items() if role
        ]

    first = next(iter(drafts.values()))
    if len(_quantities(first)) > 2:
        ax.set_xticks(first.get_xticks(), [text.get_text() for text in first.get_xticklabels()])
    ax.set_xscale(first.get_xscale())
    ends = [end for draft in drafts.values() for end in draft.get_xlim()]
    ax.set_xlim(min(ends), max(ends))
    if logarithmic := [draft.get_ylim() for draft in drafts.values() if draft.get_yscale() == "log"]:
        ax.set_ylim(np.min(logarithmic), max(2 * ax.dataLim.ymax, np.max(logarithmic)))
        log_y(ax)
    else:
        ax.autoscale_view(scalex=False)
        headroom(ax, 0.1)
    finish_chart(ax, first.get_xlabel(), first.get_ylabel(), legend=False)
    handles, labels = zip(*legend, strict=True)
    box = ax.legend(handles, [""] * len(labels), frameon=False, fontsize="small")
    for text, label in zip(box.texts, labels, strict=True):
        text.set_text(label)  # Matplotlib 3.9 would drop one that starts with an underscore
    return Caption(title)
