"""Reads the numbers that a drawn figure shows, for the page to give under the pointer and as CSV.

They come from Matplotlib's artists, so a new view needs no code here.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates
from matplotlib.collections import PathCollection, PolyCollection, QuadMesh
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.markers import CARETDOWN, CARETUP
from matplotlib.patches import StepPatch
from matplotlib.ticker import FixedLocator
from matplotlib.transforms import Bbox

from kelpiex._style.maps import values_of

MOST_NUMBERS = 100_000  # of one figure
_STOPS = 129  # between these, the page interpolates along an axis that is not linear
_OFF_THE_SCALE = (CARETUP, CARETDOWN)  # such a marker points to its value, and does not stand at it


class _Series(NamedTuple):
    label: str
    x: Any
    y: Any
    further: dict[str, Any]  # such as the error, by the heading of its column
    colour: Any = None


def panels_of(figure: Figure, shown: Bbox) -> list[dict[str, Any]]:
    """What each axes shows, as plain data. It is empty if that is more than `MOST_NUMBERS`.

    A panel has its `box` (left, top, right and bottom, as shares of `shown`), the axes `x` and `y`, a list
    of `series`, and perhaps a `map`, whose `values` run along x first.
    """
    axes = [each for ax in figure.axes for each in (ax, *ax.child_axes)]
    bars = {each.colorbar.ax for ax in axes for each in (*ax.images, *ax.collections) if each.colorbar}
    panels, n_numbers = [], 0
    for ax in (ax for ax in axes if ax.axison and ax not in bars):
        grid = _grid(ax)
        # On a map, a line without a label is an outline or an arrow.
        series = [each for each in _distinct(_series(ax)) if each.label or not grid]
        n_numbers += sum(2 * len(each.x) for each in series) + (grid[2].size if grid else 0)
        if n_numbers > MOST_NUMBERS:
            return []
        if series or grid:
            panels.append(_panel(ax, series, grid, shown))
    return panels


def _panel(ax: Any, series: list[_Series], grid: Any, shown: Bbox) -> dict[str, Any]:
    (left, bottom), (right, top) = (ax.bbox.get_points() - shown.p0) / shown.size
    panel: dict[str, Any] = {"box": _numbers(np.round([left, 1 - top, right, 1 - bottom], 4))}
    for name, axis in (("x", ax.xaxis), ("y", ax.yaxis)):
        panel[name] = _axis(axis, [getattr(each, name) for each in series])
    panel["series"] = [
        {"label": _as_typed(each.label or _stand_in(each, series[:number]))}
        | {"x": _numbers(each.x), "y": _numbers(each.y)}
        | {"further": {name: _numbers(values) for name, values in each.further.items()}}
        for number, each in enumerate(series)
    ]
    if grid:
        x_edges, y_edges, values, label = grid
        panel["map"] = {"label": label, "values": _numbers(values)}
        for name, axis, edges in (("x", ax.xaxis, x_edges), ("y", ax.yaxis, y_edges)):
            panel["map"][name] = {"edges": _numbers(edges), "cells": _cells(axis, edges)}
    return panel


def _stand_in(unlabelled: _Series, earlier: list[_Series]) -> str:
    """A line in the colour of labelled points is their fit, or joins their means."""
    alike = [each.label for each in earlier if each.label and str(each.colour) == str(unlabelled.colour)]
    if len(alike) == 1 and unlabelled.colour is not None:
        return f"line of {alike[0]}"
    return f"curve {len(earlier) + 1}" if earlier else ""


def _axis(axis: Any, places: list[Any]) -> dict[str, Any]:
    """`stops` are its values at even steps from end to end. `names` pairs places with their words."""
    sharing = getattr(axis.axes, f"get_shared_{axis.axis_name}_axes")().get_siblings(axis.axes)
    labels = [getattr(each, f"{axis.axis_name}axis").get_label_text() for each in (axis.axes, *sharing)]
    scale, n_stops = axis.get_transform(), 2 if axis.get_scale() == "linear" else _STOPS
    start, end = scale.transform(axis.get_view_interval())
    stops = scale.inverted().transform(np.linspace(start, end, n_stops))
    names = _names(axis, np.concatenate([[], *places]))
    return {
        "label": _as_typed(next(filter(None, labels), axis.axis_name)),
        "stops": _numbers(stops),
        "names": list(zip(_numbers(list(names)), names.values(), strict=True)),
    }


def _names(axis: Any, places: Any) -> dict[float, str]:
    """Of an axis of dates or words."""
    if isinstance(axis.get_major_locator(), dates.DateLocator):
        known = np.unique(places[np.isfinite(places)])
        return {each: dates.num2date(each).replace(tzinfo=None).isoformat(" ") for each in known}
    if axis.units is not None or isinstance(axis.get_major_locator(), FixedLocator):
        ticks = axis.get_majorticklocs()
        return dict(zip(ticks, map(_as_typed, axis.get_major_formatter().format_ticks(ticks)), strict=True))
    return {}


def _cells(axis: Any, edges: Any) -> list[Any]:
    """Where cells differ in size, their middles are not the places that the data gave."""
    centres = (edges[1:] + edges[:-1]) / 2
    if np.allclose(np.diff(edges), edges[1] - edges[0], atol=0):
        names = _names(axis, centres)
        return [names.get(each, number) for each, number in zip(centres, _numbers(centres), strict=True)]
    names = _names(axis, edges)
    return [" to ".join(names.get(each, f"{each:.10g}") for each in pair) for pair in pairwise(edges)]


def _grid(ax: Any) -> tuple[Any, Any, Any, str] | None:
    """The edges along x and y, the values, and their label."""
    for image in (*ax.images, *(each for each in ax.collections if isinstance(each, QuadMesh))):
        values = values_of(image)
        if isinstance(image, QuadMesh):
            corners = np.asarray(image.get_coordinates())
            x, y = corners[0, :, 0], corners[:, 0, 1]
        elif values.ndim == 2:
            left, right, bottom, top = image.get_extent()
            x = np.linspace(left, right, values.shape[1] + 1)
            y = np.linspace(bottom, top, values.shape[0] + 1)[:: 1 if image.origin == "lower" else -1]
        else:
            continue
        return x, y, values, _colour_label(image)
    return None


def _colour_label(artist: Any) -> str:
    bar = artist.colorbar
    return _as_typed((bar and (bar.ax.get_ylabel() or bar.ax.get_xlabel())) or "value")


def _series(ax: Any) -> Iterator[_Series]:
    with_errors = [each for each in ax.containers if isinstance(each, ErrorbarContainer)]
    yield from map(_error_bars, with_errors)
    parts = {part for each in with_errors for part in each.get_children()}
    # A rule across the axes is not in the data's coordinates.
    lines = [
        line
        for line in ax.lines
        if line.get_transform() == ax.transData and line.get_marker() not in _OFF_THE_SCALE
    ]
    for line in (line for line in lines if line not in parts):
        x, y = _floats(line.get_xydata()).T
        yield _Series(_label(line), x, y, {}, line.get_color())
    for bars in (each for each in ax.containers if isinstance(each, BarContainer)):
        if bars.orientation == "vertical":
            x, y = [bar.get_x() + bar.get_width() / 2 for bar in bars], bars.datavalues
        else:
            x, y = bars.datavalues, [bar.get_y() + bar.get_height() / 2 for bar in bars]
        yield _Series(_label(bars), _floats(x), _floats(y), {})
    for steps in (each for each in ax.patches if isinstance(each, StepPatch)):
        values, edges, _ = steps.get_data()
        yield _Series(_label(steps), (edges[1:] + edges[:-1]) / 2, _floats(values), {})
    for each in ax.collections:
        if isinstance(each, PathCollection):
            colours = {} if each.get_array() is None else {_colour_label(each): _floats(each.get_array())}
            x, y = _floats(each.get_offsets()).T
            yield _Series(_label(each), x, y, colours)
        elif isinstance(each, PolyCollection) and lines and each.get_transform() == ax.transData:
            yield from _band(each, np.unique(np.concatenate([line.get_xydata()[:, 0] for line in lines])))


def _error_bars(container: Any) -> _Series:
    line, _, collections = container.lines
    points = None if line is None else _floats(line.get_xydata())
    further: dict[str, Any] = {}
    for collection, axis in zip(
        collections, [0] * container.has_xerr + [1] * container.has_yerr, strict=True
    ):
        ends = _floats([path.vertices for path in collection.get_paths()]).reshape(-1, 2, 2)
        points = ends.mean(axis=1) if points is None else points
        if len(ends) == len(points):
            below, above = abs(ends[..., axis] - points[:, [axis]]).T
            name = "error" if axis == 1 or not container.has_yerr else "error along x"
            is_even = np.allclose(below, above, atol=0, equal_nan=True)
            further |= {name: above} if is_even else {f"{name} below": below, f"{name} above": above}
    x, y = np.empty((2, 0)) if points is None else points.T
    return _Series(_label(container), x, y, further, line and line.get_color())


def _band(band: Any, places: Any) -> Iterator[_Series]:
    """The edges of a `fill_between`, at the places of the curves. The shade under a curve has none."""
    edges = np.full((2, len(places)), np.nan)
    for path in band.get_paths():
        # A polygon starts with one corner, runs along one edge, turns, and runs back along the other.
        n = (len(path.vertices) - 3) // 2
        for found, edge in zip(
            edges, (path.vertices[1 : n + 1], path.vertices[-2 : n + 1 : -1]), strict=True
        ):
            if len(edge):
                x, y = edge[np.argsort(edge[:, 0], kind="stable")].T
                inside = (places >= x[0]) & (places <= x[-1])
                found[inside] = np.interp(places[inside], x, y)
    known = ~np.isnan(edges).any(axis=0)
    if edges[:, known].any(axis=1).all():
        for side, edge in zip(("lower", "upper"), np.sort(edges[:, known], axis=0), strict=True):
            yield _Series(f"{_label(band) or 'band'}, {side} edge", places[known], edge, {})


def _distinct(series: Iterator[_Series]) -> Iterator[_Series]:
    """Without those unlabelled ones that only join or mark the points of an earlier one."""
    earlier: list[Any] = []
    for each in series:
        points = np.asarray(_numbers(each.x), float) + 1j * np.asarray(_numbers(each.y), float)
        points = points[~np.isnan(points)]
        if len(points) and (each.label or not any(np.isin(points, other).all() for other in earlier)):
            earlier.append(points)
            yield each


def _label(artist: Any) -> str:
    label = artist.get_label() or ""
    return "" if label.startswith("_") else label


def _as_typed(text: str) -> str:
    """The way back from `literal`."""
    return " ".join(text.replace(r"\$", "$").split())


def _floats(values: Any) -> Any:
    return np.ma.filled(np.ma.asarray(values, float), np.nan)


def _numbers(values: Any) -> list[Any]:
    """Whole numbers exactly, others to 12 digits, and None for what JSON cannot hold."""
    distinct, places = np.unique(_floats(values).ravel(), return_inverse=True)
    rounded = [
        (int(each) if each.is_integer() else float(f"{each:.12g}")) if math.isfinite(each) else None
        for each in distinct.tolist()
    ]
    return [rounded[place] for place in places.tolist()]
