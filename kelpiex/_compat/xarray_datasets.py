"""Builds a Dataset without xarray's alignment and copying, which cost more than reading a small result."""

from collections.abc import Collection, Mapping
from typing import Any

import xarray as xr


def dataset_of(
    variables: Mapping[Any, xr.Variable], coordinates: Collection[Any], attrs: Mapping[Any, Any]
) -> xr.Dataset:
    """Like `xr.Dataset(...)`, but it takes the variables as they are. Sizes that differ raise ValueError."""
    axes = xr.Coordinates({name: each for name, each in variables.items() if each.dims == (name,)})
    return xr.Dataset._construct_direct(
        {**variables, **axes.variables},
        {name for name in variables if name in coordinates or name in axes},
        attrs=dict(attrs),
        indexes=dict(axes.xindexes),
    )


def unindexed(variables: Mapping[Any, xr.Variable], attrs: Mapping[Any, Any]) -> xr.Dataset:
    """A Dataset without coordinates, so that its arithmetic has nothing to align."""
    return xr.Dataset._construct_direct(dict(variables), set(), attrs=dict(attrs))
