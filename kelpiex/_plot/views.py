"""The views that a result has. docs/plots.md lists them, and a test compares the two."""

from collections.abc import Callable
from functools import partial

import xarray as xr

from kelpiex._engine.kind import Kind
from kelpiex._plot.variables import variable_views
from kelpiex._results.layout import RESULTS
from kelpiex._style.maps import any_map
from kelpiex._style.style import Caption

Draw = Callable[..., Caption]


def named_views(result: xr.Dataset) -> dict[str, Draw]:
    """Those of its kind that suit this result, the default first."""
    kind = RESULTS.kind_of(result.attrs)
    if not isinstance(kind, Kind):
        return {}
    return {name: view.draw for name, view in kind.display.views.items() if view.suits(result)}


def views_of(result: xr.Dataset) -> dict[str, Draw]:
    """The named views, and a map of each variable that is one. Without named views, each variable has one."""
    views = named_views(result)
    if not views:
        return variable_views(result)
    return views | {
        str(name): partial(any_map, name=str(name))
        for name, values in result.variables.items()
        if set(values.dims) == {"row", "col"} and name not in views
    }


def is_wide(result: object, view: str) -> bool:
    kind = RESULTS.kind_of(result.attrs) if isinstance(result, xr.Dataset) else None
    return isinstance(kind, Kind) and view in kind.display.views and kind.display.views[view].wide
