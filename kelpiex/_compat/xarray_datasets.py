"""Builds Datasets without xarray's costly alignment and copying, and takes over the arithmetic of some."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import xarray as xr
from xarray.computation.ops import inplace_to_noninplace_op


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


def assigned(ds: xr.Dataset, **values: Any) -> xr.Dataset:
    """Like `ds.assign`, for scalars and (dims, array) along the dimensions that it has."""
    return ds._replace({**ds.variables, **{name: xr.as_variable(each) for name, each in values.items()}})


def unindexed(variables: Mapping[Any, xr.Variable], attrs: Mapping[Any, Any]) -> xr.Dataset:
    """A Dataset without coordinates, so that its arithmetic has nothing to align."""
    return xr.Dataset._construct_direct(dict(variables), set(), attrs=dict(attrs))


def override_arithmetic(applies: Callable[..., bool], combine: Callable[..., xr.Dataset]) -> None:
    """Let `combine(left, right, operator)` do each operation of two Datasets for which `applies` is true.

    xarray has no public hook for this, and a subclass would be lost in every DataTree and opened file.
    All other arithmetic is passed on untouched.
    """
    binary, in_place = xr.Dataset._binary_op, xr.Dataset._inplace_binary_op

    def binary_op(self: Any, other: Any, f: Any, reflexive: bool = False, join: Any = None) -> Any:
        operands = (other, self) if reflexive else (self, other)
        if isinstance(other, xr.Dataset) and applies(*operands, f):
            return combine(*operands, f)
        return binary(self, other, f, reflexive, join)

    def inplace_binary_op(self: Any, other: Any, f: Any) -> Any:
        if isinstance(other, xr.Dataset) and applies(self, other, inplace_to_noninplace_op(f)):
            return NotImplemented  # Python then takes a -= b for a = a - b
        return in_place(self, other, f)

    xr.Dataset._binary_op = binary_op  # type: ignore[method-assign]
    xr.Dataset._inplace_binary_op = inplace_binary_op  # type: ignore[method-assign]
