"""Stores a user's own Dataset together with a description of its variables.

The group's attribute `kelpiex_layout` is JSON. It lists each variable with its type, dims, units and
role, and says how to restore those types of NumPy and pandas that HDF5 lacks.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._schema.attributes import restored_attrs, storable_attrs
from kelpiex._schema.shared import CALIBRATION_USED, SETTINGS
from kelpiex._schema.spec import DESCRIPTION, PARAMETERS, Field, Layout, is_name

NUMBERS = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_SIDES = ("left", "right")


def describe(ds: xr.Dataset) -> tuple[Layout, xr.Dataset]:
    """The layout, and the variables as it stores them. Raises ValueError with the cause and the remedy."""
    _require_names(ds)
    entries: dict[str, dict[str, Any]] = {str(name): {} for name in ds.variables}
    for dim, index in ds.indexes.items():
        if isinstance(index, pd.MultiIndex) and dim in ds.dims:
            entries[str(dim)]["levels"] = list(index.names)
            ds = ds.reset_index(dim).assign_coords({dim: np.arange(len(index))})
    fields, variables = {}, {}
    for name, entry in list(entries.items()):
        found = ds.variables[name]
        role: Any = "coordinate" if name in ds.coords else "data"
        attrs = storable_attrs(found.attrs, name, ["units"] if found.dtype.kind == "m" else [])
        if role == "coordinate" and (setting := _setting(name, found)):
            parts = {name: found.data}
            fields[name] = replace(setting, attrs=attrs)
        else:
            parts = _stored_values(name, found, entry)
            if found.dtype.kind == "m":
                attrs["units"] = np.datetime_data(np.dtype(entry["dtype"]))[0]
            for part, values in parts.items():
                if part != name and part in entries:
                    raise ValueError(f"the edges of {name} need the name {part}. Rename that variable")
                type = "text" if values.dtype == object else values.dtype.name
                fields[part] = Field(
                    type, tuple(map(str, found.dims)), "", attrs.get("units"), role, attrs=attrs
                )
        for part, values in parts.items():
            field = fields[part]
            variables[part] = xr.Variable(found.dims, values, fastpath=True)
            stated = {"type": field.type, "dims": field.dims, "units": field.units, "role": field.role}
            entries[part] = stated | {key: value for key, value in entries.get(part, {}).items() if value}
    attrs = storable_attrs(
        ds.attrs, "the Dataset", [] if isinstance(ds.attrs.get("analysis"), str) else ["analysis"]
    )
    # Without an `analysis`, a reader would take the group's name for its kind.
    attrs = {"analysis": "", **attrs, DESCRIPTION: as_json({"variables": entries})}
    return Layout(attrs["analysis"], fields, attrs=attrs), xr.Dataset(coords=xr.Coordinates(variables, {}))


def described_layout(description: str) -> Layout:
    fields = {}
    for name, entry in json.loads(description)["variables"].items():
        type = entry["type"] if isinstance(entry["type"], str) else tuple(entry["type"])
        fields[name] = Field(type, tuple(entry["dims"]), "", entry["units"], entry["role"])
    return Layout("", fields)


def as_described(ds: xr.Dataset) -> xr.Dataset:
    """What was given to `describe`, from the variables and attributes of its group."""
    attrs = {key: value for key, value in ds.attrs.items() if key != "analysis" or value != ""}
    description = json.loads(attrs.pop(DESCRIPTION, "{}"))
    entries = {
        name: entry for name, entry in description.get("variables", {}).items() if name in ds.variables
    }
    variables: dict[Any, Any] = dict(ds.variables)
    for name, entry in entries.items():
        if name in variables:
            variables[name] = _restored(name, entry, variables)
    coords = {*ds.coords, *(name for name, entry in entries.items() if entry["role"] != "data")}
    ds = xr.Dataset(
        {name: each for name, each in variables.items() if name not in coords},
        {name: each for name, each in variables.items() if name in coords},
        _all_attrs(attrs, description),
    )
    for dim, entry in entries.items():
        if "levels" in entry and dim in ds.dims and set(entry["levels"]) <= set(ds.coords):
            ds = ds.drop_vars(dim).set_index({dim: entry["levels"]})
    return ds


def _all_attrs(stored: Mapping[Any, Any], entry: Mapping[str, Any]) -> dict[Any, Any]:
    """Older files keep some attributes in the description."""
    return {**restored_attrs(stored), **entry.get("attrs", {})}


def as_json(value: Any) -> str:
    return json.dumps(value, default=_for_json)


def _for_json(value: Any) -> Any:
    if isinstance(value, os.PathLike | date | np.datetime64 | np.timedelta64):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    raise TypeError(type(value).__name__)


def require_name(name: object, what: str) -> None:
    if not is_name(name):
        raise ValueError(f"{name!r} is no {what} name. Use a word without a slash")


def _require_names(ds: xr.Dataset) -> None:
    for name in (*ds.variables, *ds.dims):
        require_name(name, "variable or dimension")
        if name == PARAMETERS:
            raise ValueError(f"the name {PARAMETERS} is kept for the settings. Rename that variable")
    for name, each in ds.variables.items():
        if len(set(each.dims)) < each.ndim or (name in ds.dims and each.dims != (name,)):
            raise ValueError(f"{name} has the dims {each.dims}, and HDF5 needs each name once. Rename one")


def _setting(name: str, found: xr.Variable) -> Field | None:
    """The field of a scalar coordinate that is a setting as kelpiex gives it."""
    field = (SETTINGS | CALIBRATION_USED).get(name)
    if field is None or found.ndim or found.attrs.get("units", field.units) != field.units:
        return None
    if field.dtype != object:
        return field if found.dtype == field.dtype else None
    value = found.values.item()
    return field if isinstance(value, str) and (field.type == "text" or value in ("", *field.type)) else None


def _stored_values(name: str, found: xr.Variable, entry: dict[str, Any]) -> dict[str, Any]:
    """Numbers or text, with what restores them noted in `entry`. Intervals take three datasets."""
    if isinstance(found.dtype, np.dtype) and found.dtype.name in NUMBERS:
        return {name: found.data}
    values = np.asarray(found.values)
    if values.dtype.kind in "OT":
        values = values.astype(object)
        content = pd.api.types.infer_dtype(values.ravel())
        if content == "interval" and values.ndim == 1:
            bins = pd.IntervalIndex(values)
            if bins.left.dtype.name in NUMBERS:
                entry["closed"] = bins.closed
                return {name: bins.mid.values} | {
                    f"{name}_{side}": getattr(bins, side).values for side in _SIDES
                }
        if content in ("string", "empty") or pd.isna(values).all():
            return {name: np.where(pd.isna(values), "", values)}
        if content in ("datetime", "date"):
            values = pd.to_datetime(values.ravel(), utc=True).tz_localize(None).values.reshape(values.shape)
        elif content in ("integer", "floating", "mixed-integer-float", "boolean", "bytes"):
            values = np.array([np.nan if pd.isna(each) else each for each in values.flat]).reshape(
                values.shape
            )
    if values.dtype.name in NUMBERS:
        return {name: values}
    entry["dtype"] = values.dtype.str
    match values.dtype.kind:
        case "m":
            return {name: values.astype(np.int64)}
        case "M":
            texts = np.where(np.isnat(values), "", np.datetime_as_string(values, timezone="UTC"))
        case "S":
            texts = np.char.decode(values, "latin-1")
        case "U":
            texts = values
        case _:
            held = type(values.flat[0]).__name__ if values.dtype == object else values.dtype
            raise ValueError(f"{name} holds values of the type {held}. Convert it to numbers, text or times")
    return {name: np.asarray(texts, object)}


def _restored(name: str, entry: Mapping[str, Any], variables: dict[Any, Any]) -> xr.Variable:
    found = variables[name]
    values, attrs = found.values, dict(found.attrs)
    if "closed" in entry and values.ndim and all(f"{name}_{side}" in variables for side in _SIDES):
        left, right = (variables.pop(f"{name}_{side}").values for side in _SIDES)
        bins = pd.IntervalIndex.from_arrays(left, right, entry["closed"])
        return xr.Variable(found.dims, bins, _all_attrs(attrs, entry))
    if "dtype" in entry:
        dtype = np.dtype(entry["dtype"])
        if dtype.kind == "M":
            values = np.char.rstrip(values.astype(str), "Z")
        elif dtype.kind == "S":
            values = np.char.encode(values.astype(str), "latin-1")
        elif dtype.kind == "m":
            attrs.pop("units", None)
        values = np.asarray(values).astype(dtype.kind if dtype.kind in "SU" else dtype)
    return xr.Variable(found.dims, values, _all_attrs(attrs, entry), fastpath=True)
