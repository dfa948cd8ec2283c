"""Shows a returned figure once in a notebook."""

from functools import partial
from typing import Any

import matplotlib
from matplotlib.figure import Figure


def show_once(figure: Figure) -> None:
    """The inline backend shows a cell's value, and then each figure that pyplot still holds."""
    if figure.canvas.manager is not None and "inline" in matplotlib.get_backend():
        # IPython calls this whenever it shows the figure. A partial can be pickled with it.
        figure._repr_mimebundle_ = partial(_leave_pyplot, figure)  # type: ignore[attr-defined]


def _leave_pyplot(figure: Figure, **options: Any) -> None:
    from matplotlib import pyplot

    pyplot.close(figure)
