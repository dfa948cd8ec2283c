"""Figures as small images inside the page."""

import base64
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from kelpiex._plot.plot import plot

WIDTH, WIDE, HEIGHT = 528, 748, 429
_DPI = 110


class Picture(NamedTuple):
    caption: str
    uri: str
    width: int = WIDTH
    remark: str = ""  # under the figure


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
