"""Makes a group that plain xarray opened into what `kx.load` gives."""

import json
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._schema.attributes import restored_attrs
from kelpiex._schema.described import as_described
from kelpiex._schema.shared import FILES, PAIRS, PIXELS, SETTINGS
from kelpiex._schema.spec import DESCRIPTION, GROUP_VERSION, PARAMETER_VALUES, PARAMETERS
from kelpiex._util.errors import KelpieError

# xarray knows a coordinate only by a variable that uses it.
_COORDINATES = {*FILES, *PIXELS, *PAIRS, "nan_reason"}


def results_in(tree: xr.DataTree) -> dict[str, xr.DataTree]:
    """The children, without a result's own group of parameters."""
    own = PARAMETERS if "analysis" in tree.attrs else None
    return {str(name): child for name, child in tree.children.items() if name != own}


def from_opened(group: xr.Dataset | xr.DataTree) -> xr.Dataset:
    """Any other Dataset is returned as it is. A built-in result keeps the version in which it was stored."""
    ds, parameters = group if isinstance(group, xr.Dataset) else group.to_dataset(), {}
    if isinstance(group, xr.DataTree) and len(results_in(group)) < len(group.children):
        parameters = dict(group.children[PARAMETERS].to_dataset(inherit=False).variables)
    elif PARAMETER_VALUES not in ds.attrs and DESCRIPTION not in ds.attrs:
        is_opened = any("source" in each.encoding for each in ds.variables.values())
        if not (is_opened and "analysis" in ds.attrs and "file_path" in ds.variables):
            return ds
        if "program" not in ds.variables:
            raise KelpieError(
                f"{ds.attrs.get('run', 'The result')}: this result has lost its settings, which are in the "
                f"child group {PARAMETERS}. Pass tree[name] without .to_dataset(), or read it with kx.load."
            )
    attrs = dict(ds.attrs)
    for line in np.atleast_1d(attrs.pop(PARAMETER_VALUES, [])):
        name, _, text = str(line).partition(" = ")
        labels = SETTINGS[name].labels if name in SETTINGS else {}
        parameters.setdefault(name, xr.Variable((), json.loads(text), labels))
    variables = {name: _decoded(name, each) for name, each in (parameters | dict(ds.variables)).items()}
    coords = {*ds.coords, *parameters, *SETTINGS, *_COORDINATES}
    if DESCRIPTION in attrs:
        coords = {*ds.coords, *parameters}
    ds = xr.Dataset(
        {name: each for name, each in variables.items() if name not in coords},
        {name: each for name, each in variables.items() if name in coords},
        attrs,
    )
    if DESCRIPTION in attrs:
        return as_described(ds)
    ds.attrs = {GROUP_VERSION: 1} | restored_attrs(ds.attrs)
    for each in ds.variables.values():
        each.attrs = restored_attrs(each.attrs)
    return ds


def _decoded(name: Any, found: xr.Variable) -> xr.Variable:
    """In memory, so that it outlives the open file, and shares nothing with xarray's copy."""
    values, attrs = np.array(found.values), dict(found.attrs)
    if "flag_meanings" in attrs and values.dtype.kind == "i":
        attrs.pop("flag_values", None)
        values = np.asarray(np.array([*attrs.pop("flag_meanings").split(), ""], object)[values], object)
    elif values.dtype.kind in "UT":
        values = values.astype(object)
    if name in SETTINGS and SETTINGS[name].type == "time" and values.dtype == object and not values.ndim:
        values = np.array(values.item().removesuffix("Z") or "NaT", SETTINGS[name].dtype)
    return xr.Variable(found.dims, values, attrs, fastpath=True)
