"""One function that draws any result."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask
import matplotlib
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kelpiex._dataset.dataset import run_in
from kelpiex._measurements.rates.hitmap import hitmap
from kelpiex._measurements.rates.views import by_direction
from kelpiex._plot.fits import scan_views
from kelpiex._plot.overlay import overlaid
from kelpiex._plot.scan import scan
from kelpiex._plot.variables import MOST_VALUES, is_drawable, variable_views, without_large
from kelpiex._results.layout import kind_of
from kelpiex._schema.labelled import as_dataset, as_result
from kelpiex._schema.opened import results_in
from kelpiex._style.maps import any_map, array_map, share_scale
from kelpiex._style.style import GREY, Caption, literal, run_name
from kelpiex._util.errors import KelpieError

Draw = Callable[..., Caption]
_PANEL_INCHES = (5.4, 4.2)
_PAD_INCHES = 0.08
_MOST_PANELS = 24
_MOST_FRAMES = 100_000  # of a run; they are read in a fraction of a second
_MAP = {"row", "col"}


class _Panel(NamedTuple):
    view: str
    draw: Draw
    data: Any
    label: str | None = None  # the user's, in place of the run's name


def plot(
    result: xr.Dataset | xr.DataTree | xr.DataArray | Mapping[Any, Any] | Sequence[xr.Dataset] | pd.DataFrame,
    *,
    view: str | None = None,
    ax: Axes | None = None,
    title: str | None = None,
    log: bool | None = None,
    window_s: float | str | None = None,
    bin_s: float | str | None = None,
    x: str | None = None,
    y: str | None = None,
    by: str | None = None,
) -> Figure:
    """Draw a result. A lazy one is computed in each call, so compute it first for several views.

    An arrow on a colour bar marks values beyond it. In a plot of the catalogue, the line passes through the
    mean of repeated runs. A variable of your own may have up to two dimensions and four million values.

    Args:
        result: A fresh, loaded or sliced result; a run, which gives the hitmap of its first 100,000
            frames; a dict of results, whose curves are overlaid and whose maps share one scale; a
            DataTree, which gives a panel for each of its results; a list of cross-talk results, which
            gives cross-talk by direction; a Dataset or DataArray of your own; or the catalogue's
            DataFrame, which gives a scan.
        view: What to draw instead of the default, such as `"distribution"` for DCR or `"inl"` for a
            calibration. The name of any (row, col) variable gives its map, and in a Dataset of your
            own each variable is a view. A wrong name is answered with the list.
        ax: The axes to draw into. By default a new figure is made.
        title: Replaces the title. It is plain text; `""` leaves it out.
        log: Whether the colours or the y axis are logarithmic. By default the view chooses.
        window_s: For time differences, the largest one shown. By default the peak's surroundings.
        bin_s: For time differences, the bin width shown: the nearest odd number of the result's bins.
        x: For a scan, the column along x. By default a setting that varies.
        y: For a scan, the column along y. By default the first headline figure, as a rule `median_dcr`.
        by: For a scan, the column that separates the series. By default `program`.

    Returns:
        The Matplotlib figure.

    Raises:
        KelpieError: It is no result, or has no such view, or the view takes no such option.

    Examples:
        >>> hits = kx.load("demo/results/pairs/SPDC_ORT.h5")["hitmap"].hits
        >>> kx.plot(hits.sum("col"), title="Hits in each row").axes[0].get_xlabel()
        'row [pixel]'
    """
    given = {"log": log, "window_s": window_s, "bin_s": bin_s, "x": x, "y": y, "by": by}
    options = {name: value for name, value in given.items() if value is not None}
    panels = _panels(result, view)
    if unused := [name for name in options if not any(_takes(panel, name) for panel in panels)]:
        names = " or ".join(repr(panel.view) for panel in panels)
        raise KelpieError(f"The view {names} takes no {' or '.join(unused)}. Leave it out.")
    data = _computed([panel.data for panel in panels])
    is_comparison = len(panels) > 1 and all(panel.label is not None for panel in panels)
    if is_comparison:
        drawings = {
            str(panel.label): partial(_draw, panel._replace(data=its), **options)
            for panel, its in zip(panels, data, strict=True)
        }
        if draw := overlaid(drawings, rebins="bin_s" not in options and _takes(panels[0], "bin_s")):
            panels, data, options = [_Panel(panels[0].view, draw, None)], [None], {}
    if ax is not None and (not isinstance(ax, Axes) or len(panels) > 1):
        raise KelpieError("ax takes one Matplotlib Axes, for one result. Call plot once for each.")

    axes = _new_axes(len(panels), any(_is_wide(p.data, p.view) for p in panels)) if ax is None else [ax]
    figure = axes[0].figure.figure  # of a subfigure too
    try:
        for panel, its_data, its_ax in zip(panels, data, axes, strict=True):
            caption = _draw(panel._replace(data=its_data), its_ax, **options)
            name = run_name(its_data) if panel.label is None else panel.label
            write_caption(its_ax, caption, name, title if len(panels) == 1 else None)
        if is_comparison:
            _share_scales(figure)
    except BaseException:
        if ax is None:
            _pyplot().close(figure)
        raise
    if title and len(panels) > 1:
        figure.suptitle(literal(title))
    _show_once(figure)
    return figure


def _draw(panel: _Panel, ax: Axes, /, **options: Any) -> Caption:
    return panel.draw(ax, panel.data, **{key: each for key, each in options.items() if _takes(panel, key)})


def _share_scales(figure: Figure) -> None:
    """Among the images whose colour bars have the same label."""
    by_quantity: dict[str, list[Any]] = {}
    for image in (each for ax in figure.axes for each in (*ax.images, *ax.collections)):
        if image.colorbar:
            by_quantity.setdefault(image.colorbar.ax.get_ylabel(), []).append(image)
    for images in by_quantity.values():
        if len(images) > 1:
            share_scale(images)


def named_views(result: xr.Dataset) -> dict[str, Draw]:
    """Those of its kind that suit this result, the default first."""
    views = kind.display.views if (kind := kind_of(result)) else {}
    return {name: view.draw for name, view in views.items() if view.suits(result)}


def views_of(result: xr.Dataset) -> dict[str, Draw]:
    """The named views, and a map of each variable that is one. Without named views, each variable has one."""
    views = named_views(result)
    if not views:
        return scan_views(result) or variable_views(result)
    return views | {
        str(name): partial(any_map, name=str(name))
        for name, values in result.variables.items()
        if set(values.dims) == {"row", "col"} and name not in views
    }


def _is_wide(result: object, view: str) -> bool:
    kind = kind_of(result) if isinstance(result, xr.Dataset) else None
    return kind is not None and view in kind.display.views and kind.display.views[view].wide


def _panels(result: Any, view: str | None) -> list[_Panel]:
    views: dict[str, Draw]
    if isinstance(result, xr.DataTree) and results_in(result):
        leaves = _leaves(result)
        if (view is not None and len(leaves) > 1) or len(leaves) > _MOST_PANELS:
            raise KelpieError(
                f"The tree holds {len(leaves)} results, and view= or more than {_MOST_PANELS} need "
                f"a choice. Pass one, such as tree[{leaves[0].relative_to(result)!r}]."
            )
        return [panel for leaf in leaves for panel in _panels(as_dataset(leaf), view)]
    if isinstance(result, Mapping) and not isinstance(result, xr.Dataset | xr.DataTree):
        return _labelled_panels(result, view)
    if (run := run_in(result)) is not None and any({"frame", *_MAP} <= set(run[n].dims) for n in run):
        return [_first_frames(run, view)]
    if isinstance(result, pd.DataFrame):
        views = {"scan": scan}
    elif isinstance(result, xr.DataArray) and _is_on_sensor(result):
        _require_entries(result)
        views = {"map": array_map}
    elif isinstance(result, xr.DataArray) and result.ndim and not is_drawable(result):
        raise KelpieError(
            f"The array has the dims {result.dims} and the type {result.dtype}, and plot draws at most "
            f"{MOST_VALUES:,} numbers on two dims. Select or sum over the others, or use its own .plot()."
        )
    elif isinstance(result, list | tuple) and result:
        result, views = [as_result(each, "crosstalk") for each in result], {"direction": by_direction}
    else:
        result = as_dataset(result)
        if named_views(result):
            _require_entries(result)
        elif not scan_views(result):  # a scan reads only what its view draws
            result = without_large(result)
        views = views_of(result)
    view = next(iter(views)) if view is None else view
    if not isinstance(view, str) or view not in views:
        raise KelpieError(f"This result has no view {view!r}. Choose from {', '.join(views)}.")
    return [_Panel(view, views[view], result)]


def _labelled_panels(results: Mapping[Any, Any], view: str | None) -> list[_Panel]:
    if not 0 < len(results) <= _MOST_PANELS:
        raise KelpieError(f"The dict holds {len(results)} results. Give from 1 to {_MOST_PANELS}.")
    panels = []
    for label, result in results.items():
        first, *others = _panels(result, view)
        if others or first.label is not None:
            raise KelpieError(f"{label!r} is a tree or a dict of results. Give one result for each label.")
        panels.append(first._replace(label=str(label)))
    return panels


def _first_frames(run: xr.Dataset, view: str | None) -> _Panel:
    """The hitmap of a run, or of its start if it is long."""
    n_frames = run.sizes["frame"]
    (panel,) = _panels(hitmap(run.isel(frame=slice(_MOST_FRAMES))), view)

    def draw(ax: Axes, result: xr.Dataset, *, log: bool | None = None) -> Caption:
        caption = _draw(panel._replace(data=result), ax, log=log)
        part = f"only the first {_MOST_FRAMES:,} of {n_frames:,} frames; kx.hitmap reads all"
        return Caption(caption.title, f"{caption.summary}\n{part}".strip())

    return panel._replace(draw=draw) if n_frames > _MOST_FRAMES else panel


def _is_on_sensor(values: xr.DataArray) -> bool:
    """Also one row or one pixel of it. After `coarsen`, the labels are fractions and it is a plain image."""
    return set(values.dims) <= _MAP <= {*values.dims, *values.coords} and all(
        values[dim].dtype.kind in "iu" for dim in _MAP
    )


def _leaves(tree: xr.DataTree) -> list[xr.DataTree]:
    below = [leaf for child in results_in(tree).values() for leaf in _leaves(child)]
    return [tree, *below] if tree.data_vars or not below else below


def _require_entries(result: xr.Dataset | xr.DataArray) -> None:
    # No pair is a finding of the search; no pixel or no bin is a slip.
    may_be_empty = {"file", "pair"} if result.attrs.get("analysis") == "find_pairs" else set()
    drawn = result.data_vars.values() if isinstance(result, xr.Dataset) else [result]
    if empty := {dim for each in drawn for dim, size in each.sizes.items() if not size} - may_be_empty:
        raise KelpieError(f"The selection holds no {empty.pop()}. Select at least one.")


def _takes(panel: _Panel, option: str) -> bool:
    return option in inspect.signature(panel.draw).parameters


def _computed(data: list[Any]) -> list[Any]:
    """All in one graph, so that results of one read stay one read."""
    return list(dask.compute(*data))


def _pyplot() -> Any:
    from matplotlib import pyplot  # only now, since a caller with axes of their own may have no display

    return pyplot


def _new_axes(n_panels: int, wide: bool) -> list[Axes]:
    n_cols = n_panels if n_panels < 3 else 2 if n_panels < 5 else 3
    n_rows = math.ceil(n_panels / n_cols)
    pyplot = _pyplot()
    # The figure grows with the user's font. Importing dapkel, for one, triples it.
    inches = np.multiply(_PANEL_INCHES, (n_cols * (1 + wide), n_rows)) * max(
        1, pyplot.rcParams["font.size"] / 10
    )
    figure = pyplot.figure(figsize=inches, layout="constrained")
    figure.get_layout_engine().set(w_pad=_PAD_INCHES, h_pad=_PAD_INCHES)
    if n_panels == 1:
        return [figure.add_subplot()]
    # In one grid, a panel's long labels would narrow the others of its column.
    return [part.add_subplot() for part in figure.subfigures(n_rows, n_cols).ravel()[:n_panels]]


def write_caption(ax: Axes, caption: Caption, run: str, title: str | None) -> None:
    if title is None:
        gap = "\n" if len(caption.title) + len(run[:32]) > 50 else " "
        text = f"{caption.title}:{gap}{literal(run, 32)}" if run else caption.title
    else:
        text = literal(title)
    if caption.summary:
        place: dict[str, Any] = {
            "xycoords": "axes fraction",
            "textcoords": "offset points",
            "ha": "center",
            "va": "bottom",
        }
        ax.annotate(caption.summary, (0.5, 1), (0, 4), fontsize="small", color=GREY, **place)
    # The summary's lines grow with the font.
    lines = len(caption.summary.splitlines())
    ax.set_title(text, y=1, pad=ax.title.get_fontsize() * (0.5 + 1.1 * lines))  # type: ignore[operator]


def _show_once(figure: Figure) -> None:
    """The inline backend shows a cell's value, and then each figure that pyplot still holds."""
    if figure.canvas.manager is not None and "inline" in matplotlib.get_backend():
        # IPython calls this whenever it shows the figure. A partial can be pickled with it.
        figure._repr_mimebundle_ = partial(_leave_pyplot, figure)  # type: ignore[attr-defined]


def _leave_pyplot(figure: Figure, **options: Any) -> None:
    _pyplot().close(figure)
