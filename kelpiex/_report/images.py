"""Chooses the figures of a results file, and draws them as small images for the page."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from kelpiex._engine.kind import Kind
from kelpiex._engine.registry import analyses
from kelpiex._plot.plot import plot
from kelpiex._results.layout import kind_of
from kelpiex._schema.provenance import Provenance

WIDTH, WIDE, HEIGHT = 528, 748, 429
_DPI = 110


class Picture(NamedTuple):
    caption: str
    uri: str
    width: int = WIDTH
    remark: str = ""  # under the figure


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
    for caption, result, view in _chosen(groups):
        try:
            pictures.append(picture(caption, result, view=view))
        except Exception as error:  # a valid file may hold any numbers, and the rest of the page is needed
            notes.append(f"The figure {caption!r} cannot be drawn. {error}")
    return pictures, notes


def _chosen(groups: Sequence[Group]) -> Iterator[tuple[str, xr.Dataset, str | None]]:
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
        yield group.captioned(view.caption), group.result, name
    for name, kind, result, _ in groups:
        if kind is None and any(values.ndim for values in result.data_vars.values()):
            yield name, result, None


def picture(caption: str, result: Any, *, width: int = WIDTH, **options: Any) -> Picture:
    return drawn(caption, lambda ax: plot(result, ax=ax, title="", **options), width=width)


@style.context("default")  # the sizes here are fixed, so a user's large fonts would not fit
def drawn(caption: str, draw: Callable[[Axes], object], *, width: int = WIDTH) -> Picture:
    """Without pyplot, so that no window opens and no figure is kept."""
    figure = Figure((width / _DPI, HEIGHT / _DPI), _DPI, facecolor="white")
    canvas = FigureCanvasAgg(figure)
    draw(figure.add_subplot())
    _fit_margins(figure, canvas.get_renderer())
    stream = io.BytesIO()
    # Lossless WebP is half the size of PNG.
    canvas.print_webp(stream, pil_kwargs={"lossless": True, "method": 1, "quality": 20})
    return Picture(caption, f"data:image/webp;base64,{base64.b64encode(stream.getvalue()).decode()}", width)


def _fit_margins(figure: Figure, renderer: Any) -> None:
    """Makes room for the labels. A layout engine would measure them twice and draw the figure twice."""
    outer = figure.get_tightbbox(renderer).transformed(figure.dpi_scale_trans - figure.transFigure)
    inner, pad = Bbox.union([ax.get_position() for ax in figure.axes]), 0.015
    (left, bottom), (right, top) = np.minimum(pad + abs(outer.get_points() - inner.get_points()), 0.49)
    figure.subplots_adjust(left, bottom, 1 - right, 1 - top)
