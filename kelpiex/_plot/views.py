"""The views that a result has. docs/plots.md lists them, and a test compares the two."""

from collections.abc import Callable
from functools import partial

import xarray as xr

from kelpiex._engine.registry import KINDS
from kelpiex._plot.maps import any_map
from kelpiex._plot.style import Caption

Draw = Callable[..., Caption]


def named_views(result: xr.Dataset) -> dict[str, Draw]:
    """Those of its kind that suit this result, the default first."""
    kind = KINDS.get(result.attrs["analysis"])
    return {name: view.draw for name, view in kind.views.items() if view.suits(result)} if kind else {}


def views_of(result: xr.Dataset) -> dict[str, Draw]:
    """The named views, and a map of each variable that is one."""
    views = named_views(result)
    return views | {
        str(name): partial(any_map, name=str(name))
        for name, values in result.variables.items()
        if set(values.dims) == {"row", "col"} and name not in views
    }
