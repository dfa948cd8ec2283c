"""Figures as small images inside the page."""

import base64
import io
from typing import Any, NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from kelpiex._plot.plot import plot

WIDTH, HEIGHT = 528, 429
_DPI = 110
# A layout engine would draw each figure twice.
_MARGINS = {"left": 0.16, "right": 0.84, "bottom": 0.13, "top": 0.9}
_CHART_RIGHT = 0.96


class Picture(NamedTuple):
    caption: str
    uri: str


def picture(caption: str, result: Any, **options: Any) -> Picture:
    """Without pyplot, so that no window opens and no figure is kept."""
    figure = Figure((WIDTH / _DPI, HEIGHT / _DPI), _DPI, facecolor="white", layout="none")
    canvas = FigureCanvasAgg(figure)
    ax = figure.add_subplot(figure.add_gridspec(1, 1, **_MARGINS)[0])  # type: ignore[arg-type]
    plot(result, ax=ax, title="", **options)
    if not ax.images:
        ax.get_subplotspec().get_topmost_subplotspec().get_gridspec().update(right=_CHART_RIGHT)  # type: ignore[union-attr,attr-defined]
        for each in figure.axes:
            each.set_subplotspec(each.get_subplotspec())  # type: ignore[arg-type]
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    figure.clear()
    stream = io.BytesIO()
    # A palette makes it a third of the size.
    image.quantize(256, Image.Quantize.FASTOCTREE).save(stream, "png")
    return Picture(caption, f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}")
