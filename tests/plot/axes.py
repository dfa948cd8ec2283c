"""Draws without pyplot, and reads the axes."""

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import kelpiex as kx


def drawn(result, **options):
    """The axes after rendering, which is when Matplotlib finds fault with a scale or a text."""
    figure = Figure(dpi=40)
    FigureCanvasAgg(figure)
    ax = figure.add_subplot()
    assert kx.plot(result, ax=ax, **options) is figure
    figure.canvas.draw()
    return ax


def line(ax, label):
    return next(each for each in ax.lines if each.get_label() == label).get_xydata().T
