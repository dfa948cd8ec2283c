"""Builds a result whose types, labels and units are those of its layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._errors import KelpieError
from kelpiex._layout.spec import Field, Layout, storable_text


def variable(field: Field, value: Any) -> xr.Variable:
    """`value` is labelled, or a plain array in the field's order. None means not given."""
    if isinstance(value, xr.DataArray | xr.Variable):
        value = value.transpose(field.leading, *field.dims, missing_dims="ignore").data
    elif value is None:
        value = field.not_given
    data = value if hasattr(value, "dask") else np.asarray(value, field.dtype)
    if field.type == "text" and isinstance(data, np.ndarray):
        data = np.array([storable_text(text) for text in data.flat], object).reshape(data.shape)
    dims = (field.leading, *field.dims) if data.ndim > len(field.dims) else field.dims
    # The fast path keeps pandas from turning text into its own string type.
    return xr.Variable(dims, data, field.labels, fastpath=True)


def labelled(kind: Layout, values: Mapping[str, Any], attrs: Mapping[str, str]) -> xr.Dataset:
    """Required parameters that `values` leaves out are marked as not given."""
    fields = kind.fields
    unstated = {name: None for name, f in fields.items() if f.role == "parameter" and not f.optional}
    variables = {name: variable(fields[name], value) for name, value in (unstated | dict(values)).items()}
    return xr.Dataset(
        {name: value for name, value in variables.items() if fields[name].role == "data"},
        {name: value for name, value in variables.items() if fields[name].role != "data"},
        {**attrs, "analysis": kind.name},
    )


def as_result(result: object, *kinds: str) -> xr.Dataset:
    """A fresh or loaded result as a Dataset, if it is one of `kinds` (any, when none is named)."""
    if isinstance(result, xr.DataTree):
        children = [
            child for child in result.children.values() if not kinds or child.attrs.get("analysis") in kinds
        ]
        result = (children[0] if len(children) == 1 else result).to_dataset()
    found = result.attrs.get("analysis") if isinstance(result, xr.Dataset) else None
    if not isinstance(result, xr.Dataset) or not found or (kinds and found not in kinds):
        raise KelpieError(
            f"Expected a result of {' or '.join(kinds) or 'a kelpiex analysis'}, but got "
            f"{f'one of {found}' if found else f'a plain {type(result).__name__}'}. "
            "Of a loaded file, pass one group, such as tree['hitmap']."
        )
    return result


def notes_with(result: xr.Dataset, *more: str) -> str:
    """The `notes` attribute: one line for each thing skipped, dropped or assumed."""
    lines = [line for text in (result.attrs.get("notes", ""), *more) for line in text.splitlines()]
    return "\n".join(dict.fromkeys(lines))
