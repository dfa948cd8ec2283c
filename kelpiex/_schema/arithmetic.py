"""Sums, differences, products and ratios of two results.

Plain xarray would stop at a boolean flag, subtract errors from each other, and leave the outcome labelled as
a measurement. Importing this module makes these four operators, between results only, use `combined`.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from kelpiex._compat.xarray_internals import override_arithmetic
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.shared import CHECKED, FILES, error_of, shared_part, statistical_error_of
from kelpiex._util.errors import KelpieError

OPERATION, _OPERANDS = "operation", "operands"  # the attributes that stand in place of `analysis`
_LEFT_OUT = ("_error", "_lower", "_upper", "n_frames")  # where n_frames is 0, a pixel counts as unobserved
_SHARED_FRAMES = "Both results may hold the same frames, so their errors, not independent, are left out."


class _Operation(NamedTuple):
    name: str
    sign: str
    error: Callable[..., Any]  # of x, its error, y and its error, to first order


_OPERATIONS = {
    operator.add: _Operation("sum", "+", lambda x, dx, y, dy: np.hypot(dx, dy)),
    operator.sub: _Operation("difference", "-", lambda x, dx, y, dy: np.hypot(dx, dy)),
    operator.mul: _Operation("product", "*", lambda x, dx, y, dy: np.hypot(y * dx, x * dy)),
    operator.truediv: _Operation("ratio", "/", lambda x, dx, y, dy: np.hypot(dx / y, x * dy / y**2)),
}


def _applies(left: xr.Dataset, right: xr.Dataset, operation: Any) -> bool:
    return operation in _OPERATIONS and all(
        ("analysis" in each.attrs and "file_path" in each.variables)
        or {OPERATION, _OPERANDS} <= each.attrs.keys()
        for each in (left, right)
    )


def combined(left: xr.Dataset, right: xr.Dataset, operation: Any) -> xr.Dataset:
    """A plain Dataset of the numbers that both hold, with the errors of independent runs.

    Flags, bounds, `n_frames` and the settings that differ are left out. A pixel that either masks is NaN.
    """
    how, records = _OPERATIONS[operation], [Provenance.of(each) for each in (left, right)]
    names = [
        f"({r.run})" if OPERATION in ds.attrs else r.name
        for r, ds in zip(records, (left, right), strict=True)
    ]
    name = f" {how.sign} ".join(names)
    widths = [each["bin_s"].values for each in (left, right) if "bin_s" in each.variables]
    if len(widths) > 1 and not np.allclose(widths[0], widths[1], rtol=1e-6, atol=0, equal_nan=True):
        raise KelpieError(f"{name}: their bins differ in width. Make both with the same bin_s.")
    independent = not _share_frames(left, right)
    left, right = xr.align(left, right, join="inner", copy=False)

    values: dict[Any, xr.Variable] = {}
    for key in map(str, left.data_vars):
        if key.removesuffix("_uncorrected").endswith(_LEFT_OUT) or not (
            _is_number(left, key) and _is_number(right, key)
        ):
            continue
        x, y = _observed(left, key), _observed(right, key)
        with np.errstate(divide="ignore", invalid="ignore"):
            values[key] = operation(x, y)
            values[key].attrs = labels = _labels(key, left.variables[key].attrs, how)
            if independent and _is_number(left, error := error_of(key)) and _is_number(right, error):
                for its_name, found in _errors(left, right, key, operation).items():
                    values[its_name], found.attrs = (
                        found,
                        labels | {"long_name": f"error of the {labels['long_name']}"},
                    )

    dims = {dim for each in values.values() for dim in each.dims}
    coords = {
        key: each.variable
        for key, each in left.coords.items()
        if key in right.coords
        and key not in CHECKED
        and set(each.dims) <= dims
        and each.variable.equals(right.variables[key])
    }
    record = replace(Provenance.joined(records), run=name).without_derived_notes()
    record = record.noting(*[_SHARED_FRAMES] * (not independent))
    operands = "\n".join(dict.fromkeys([*_runs_behind(left), *_runs_behind(right)]))
    return xr.Dataset(values, coords, record.attrs({OPERATION: how.name, _OPERANDS: operands}))


def _errors(left: xr.Dataset, right: xr.Dataset, name: str, operation: Any) -> dict[str, xr.Variable]:
    """The part of the errors that all runs share moves both values, so it cancels in a ratio."""
    error, own, propagated = error_of(name), statistical_error_of(name), _OPERATIONS[operation].error
    x, dx, y, dy = (_observed(each, key) for each in (left, right) for key in (name, error))
    if not (_is_number(left, own) and _is_number(right, own)):
        return {error: propagated(x, dx, y, dy)}
    own_x, own_y = _observed(left, own), _observed(right, own)
    shift_x, shift_y = np.sign(x) * shared_part(dx, own_x), np.sign(y) * shared_part(dy, own_y)
    statistical, shift = propagated(x, own_x, y, own_y), operation(x + shift_x, y + shift_y) - operation(x, y)
    return {error: np.hypot(statistical, shift), own: statistical}


def short_name(result: xr.Dataset) -> str:
    """The formula of a combined result, without the runs' folders."""
    name = Provenance.of(result).run
    for run in sorted(_runs_behind(result), key=len, reverse=True):
        name = name.replace(run, PureWindowsPath(run).name)
    return name


def _runs_behind(result: xr.Dataset) -> list[str]:
    return str(result.attrs.get(_OPERANDS, Provenance.of(result).name)).splitlines()


def _is_number(result: xr.Dataset, name: str) -> bool:
    return name in result.data_vars and result.variables[name].dtype.kind in "iuf"


def _observed(result: xr.Dataset, name: str) -> xr.Variable:
    """A masked pixel's count is stored as 0."""
    values, masked = result.variables[name], result.variables.get("masked")
    values = values.astype(float) if values.dtype.kind == "u" else values
    if masked is None or not set(masked.dims) <= set(values.dims) or not masked.values.any():
        return values
    return values.where(masked == 0)


def _labels(name: str, attrs: dict[Any, Any], how: _Operation) -> dict[str, str]:
    labels = {"long_name": f"{how.name} of {attrs.get('long_name', name)}"}
    if (units := attrs.get("units")) and how.name != "ratio":
        labels["units"] = f"({units})^2" if how.name == "product" else units
    return labels


def _share_frames(left: xr.Dataset, right: xr.Dataset) -> bool:
    if not all(name in each.variables for each in (left, right) for name in FILES):
        return not set(_runs_behind(left)).isdisjoint(_runs_behind(right))
    keys = ("file_path", "file_first_frame", "file_last_frame")
    ours, theirs = (zip(*(each[key].values.flat for key in keys), strict=True) for each in (left, right))
    spans = {path: (first, last) for path, first, last in ours}
    return any(
        path in spans and first <= spans[path][1] and spans[path][0] <= last for path, first, last in theirs
    )


override_arithmetic(_applies, combined)
