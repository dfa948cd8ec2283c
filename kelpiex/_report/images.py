"""Figures as small images inside the page."""

import base64
import io
from typing import Any, NamedTuple

from matplotlib import style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from kelpiex._plot.plot import plot

WIDTH, HEIGHT = 528, 429
_DPI = 110
# A layout engine would draw each figure twice.
_MAP_MARGINS = {"left": 0.11, "right": 0.81, "bottom": 0.12, "top": 0.93}
_CHART_MARGINS = {"left": 0.19, "right": 0.96, "bottom": 0.16, "top": 0.93}


class Picture(NamedTuple):
    caption: str
    uri: str


@style.context("default")  # the sizes here are fixed, so a user's large fonts would not fit
def picture(caption: str, result: Any, **options: Any) -> Picture:
    """Without pyplot, so that no window opens and no figure is kept."""
    figure = Figure((WIDTH / _DPI, HEIGHT / _DPI), _DPI, facecolor="white")
    figure.set_layout_engine("none")
    ax = figure.add_subplot()
    plot(result, ax=ax, title="", **options)
    figure.subplots_adjust(**(_MAP_MARGINS if ax.images else _CHART_MARGINS))
    stream = io.BytesIO()
    # Lossless WebP is half the size of PNG.
    FigureCanvasAgg(figure).print_webp(stream, pil_kwargs={"lossless": True, "method": 1, "quality": 20})
    return Picture(caption, f"data:image/webp;base64,{base64.b64encode(stream.getvalue()).decode()}")
