"""Chooses the figures of a results file, and draws them as small images for the page."""

import base64
import gc
import io
import json
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox
from PIL import Image

from kelpiex._engine.kind import Kind
from kelpiex._engine.registry import analyses
from kelpiex._plot.plot import plot
from kelpiex._report.figure_data import panels_of
from kelpiex._results.layout import kind_of
from kelpiex._schema.provenance import Provenance

# In pixels: the axes, and the room for labels and legends to their left, below, to their right and above.
WIDTH, WIDE, _HEIGHT = 420, 620, 330
_MARGINS = np.array([160, 190, 300, 100])
_PAD = 6
_DPI = 110
_WHITE = 0xFFFFFFFF
# Matplotlib remembers the size of each text for as long as its renderer lives.
_canvas, _drawing = FigureCanvasAgg(), threading.Lock()


class Picture(NamedTuple):
    caption: str
    uri: str
    size: tuple[int, int] = (WIDTH, _HEIGHT)
    numbers: str = ""  # its `panels_of`, as JSON, deflated, in base64
    remark: str = ""  # under the figure
    source: tuple[str, str | None] | None = None  # the group and the view, if it is of one results file
    code: str = ""  # a line of Python that loads its data and draws it


class Group(NamedTuple):
    name: str
    kind: Kind | None  # None for a user's own
    result: xr.Dataset
    has_usual_name: bool  # so that its captions need not say it

    @property
    def run(self) -> str:
        return Provenance.of(self.result).run

    def captioned(self, caption: str) -> str:
        return caption if self.has_usual_name else f"{caption}: {self.name}"


def groups_of(results: Mapping[str, xr.Dataset]) -> list[Group]:
    groups = []
    for name, result in results.items():
        kind = kind_of(result)
        # A second analysis of a kind, as the drift is of the hitmap, goes with the group of the first.
        is_usual = kind is not None and kind.name in results and (name == kind.name or name in analyses())
        groups.append(Group(name, kind, result, is_usual))
    return groups


def pictures_of(groups: Sequence[Group]) -> tuple[list[Picture], list[str]]:
    """Every view that has a caption, once, and a note on each that cannot be drawn."""
    pictures, notes = [], []
    for caption, group, view in _chosen(groups):
        try:
            pictures.append(picture(caption, group.result, view=view)._replace(source=(group.name, view)))
        except Exception as error:  # a valid file may hold any numbers, and the rest of the page is needed
            notes.append(f"The figure {caption!r} cannot be drawn. {error}")
    return pictures, notes


def _chosen(groups: Sequence[Group]) -> Iterator[tuple[str, Group, str | None]]:
    offered = [
        (group, (group.kind.name, name), view)
        for group in sorted(groups, key=lambda group: group.kind.rank if group.kind else 0)
        if group.kind
        for name, view in group.kind.display.views.items()
        if view.caption and view.suits(group.result)
    ]
    there = {(group.run, which) for group, which, _ in offered}
    # Where two analyses of a run draw the same, the later one stays: a fit shows its histogram too.
    distinct = {
        (view.draw, group.run, group.has_usual_name or group.name): (group, name, view)
        for group, (_, name), view in offered
        if (group.run, view.unless) not in there
    }
    for group, name, view in distinct.values():
        yield group.captioned(view.caption), group, name
    for group in groups:
        if group.kind is None and any(values.ndim for values in group.result.data_vars.values()):
            yield group.name, group, None


def python_line(data: str, **options: str | None) -> str:
    """`data` is an expression, in which the caller has written every text with `repr`."""
    keywords = "".join(f", {name}={value!r}" for name, value in options.items() if value)
    return f"import kelpiex as kx; data = {data}; kx.plot(data{keywords})"


def picture(caption: str, result: Any, *, width: int = WIDTH, **options: Any) -> Picture:
    return drawn(caption, lambda ax: plot(result, ax=ax, title="", **options), width=width)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A figure that lives through garbage collections brings on full ones, which take longer than it does."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def drawn(caption: str, draw: Callable[[Axes], object], *, width: int = WIDTH) -> Picture:
    """Draws on a large sheet and cuts it to the ink, since measuring labels costs as much as drawing."""
    # The sizes here are fixed, so a user's large fonts would not fit. Hinting is slow, and lost in scaling.
    with _drawing, style.context(["default", {"text.hinting": "no_hinting"}]):
        for margins in (_MARGINS, 3 * _MARGINS):
            figure, pixels = _rendered(draw, width, margins)
            ink = pixels.view(np.uint32)[..., 0] != _WHITE
            rows, cols = np.flatnonzero(ink.any(axis=1)), np.flatnonzero(ink.any(axis=0))
            top, left = rows.min(initial=ink.shape[0] // 2) - _PAD, cols.min(initial=ink.shape[1] // 2) - _PAD
            bottom, right = rows.max(initial=top) + 1 + _PAD, cols.max(initial=left) + 1 + _PAD
            # A text may cross the edge in the gap between two words.
            if min(top, left, ink.shape[0] - bottom, ink.shape[1] - right) > _PAD:
                break
        top, left = max(top, 0), max(left, 0)
        image = Image.fromarray(pixels[top:bottom, left:right, :3])
        panels = panels_of(figure, Bbox.from_bounds(left, len(pixels) - top - image.height, *image.size))
    # Lossless WebP is half the size of PNG.
    image.save(stream := io.BytesIO(), "webp", lossless=True, method=1, quality=0)
    numbers = zlib.compress(json.dumps(panels, separators=(",", ":")).encode()) if panels else b""
    return Picture(
        caption, f"data:image/webp;base64,{_base64(stream.getvalue())}", image.size, _base64(numbers)
    )


def _rendered(draw: Callable[[Axes], object], width: int, margins: Any) -> tuple[Figure, Any]:
    """Without pyplot, so that no window opens and no figure is kept."""
    start = margins[:2]
    sheet = start + np.array([WIDE, _HEIGHT]) + margins[2:]
    figure, blank = Figure(sheet / _DPI, _DPI, facecolor="white"), _canvas.figure
    figure.subplots_adjust(*start / sheet, *(start + np.array([width, _HEIGHT])) / sheet)
    figure.set_canvas(_canvas)
    _canvas.figure = figure
    try:
        draw(figure.add_subplot())
        _canvas.draw()
        return figure, np.asarray(_canvas.buffer_rgba())
    finally:
        _canvas.figure = blank


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
