"""Builds a result with the types, labels and units of its layout: from values, or from a stored group."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._compat.xarray_internals import dataset_of
from kelpiex._schema.arithmetic import OPERATION
from kelpiex._schema.opened import from_opened, results_in
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.spec import (
    GROUP_VERSION,
    MEASUREMENT_VERSION,
    RESULT_KINDS,
    Field,
    Layout,
    storable_text,
)
from kelpiex._util.errors import KelpieError, first_few


def variable(field: Field, value: Any) -> xr.Variable:
    """`value` is labelled, or a plain array in the field's order. None means not given."""
    if isinstance(value, xr.DataArray | xr.Variable):
        if value.dims != field.dims:
            value = value.transpose(field.leading, *field.dims, missing_dims="ignore")
        value = value.data
    elif value is None:
        value = field.not_given
    data = value if hasattr(value, "dask") else np.asarray(value, field.dtype)
    if field.type == "text" and isinstance(data, np.ndarray):
        data = np.array(data, ndmin=len(field.dims))  # one text stands for a list of one
        data = np.array([storable_text(text) for text in data.flat], object).reshape(data.shape)
    dims = (field.leading, *field.dims) if data.ndim > len(field.dims) else field.dims
    # The fast path keeps pandas from turning text into its own string type.
    return xr.Variable(dims, data, field.labels, fastpath=True)


def labelled(kind: Layout, values: Mapping[str, Any], attrs: Mapping[str, Any]) -> xr.Dataset:
    """Required parameters that `values` leaves out are marked as not given."""
    fields = kind.fields
    unstated = {name: None for name, f in fields.items() if f.role == "parameter" and not f.optional}
    variables = {name: variable(fields[name], value) for name, value in (unstated | dict(values)).items()}
    held: list[np.ndarray[Any, Any]] = []
    for name, each in variables.items():
        # Otherwise scaling one variable in place would change another.
        if each.ndim and isinstance(each.data, np.ndarray):
            if any(np.may_share_memory(each.data, other) for other in held):
                variables[name] = each.copy()
            held.append(variables[name].data)
    coordinates = {name for name in variables if fields[name].role != "data"}
    return dataset_of(variables, coordinates, {**attrs, "analysis": kind.name})


def migrated(kind: Layout, old: xr.Dataset) -> xr.Dataset:
    """Today's form of a group of version 1, by the steps that `Migration` describes.

    Raises:
        ValueError: The group lacks a sum or a dimension that is needed.
    """
    fields, migration = kind.fields, kind.migration
    variables = {}
    for stored_name, found in old.variables.items():
        name = migration.renamed.get(str(stored_name), str(stored_name))
        variables[name] = found.copy(deep=False)
        variables[name].attrs |= fields[name].labels if name in fields else {}
    for name, field in fields.items():
        if field.role == "parameter" and not field.optional:
            variables.setdefault(name, variable(field, None))
    coordinates = {name for name, f in fields.items() if f.role != "data"} | (set(old.coords) - set(fields))
    attrs = old.attrs
    if migration.derive:
        try:
            with np.errstate(all="ignore"):
                derived = migration.derive(dataset_of(variables, coordinates, attrs))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"its corrected values cannot be derived: {error}") from error
        for name, field in fields.items():
            if name not in variables and name in derived:
                variables[name] = variable(field, derived[name]).copy()
        attrs = attrs | (derived.attrs if isinstance(derived, xr.Dataset) else {})
    return dataset_of(_completed(kind, variables), coordinates, attrs)


def _completed(kind: Layout, variables: dict[str, xr.Variable]) -> dict[str, xr.Variable]:
    """With "not given" for each variable that is required, or whose optional set is begun."""
    sizes = {dim: size for each in variables.values() for dim, size in each.sizes.items()}
    begun = {None, *(field.optional for name, field in kind.fields.items() if name in variables)}
    leading = {
        f.leading
        for name, f in kind.fields.items()
        if name in variables and f.leading in variables[name].dims
    }
    added = {}
    for name, field in kind.fields.items():
        if name not in variables and field.optional in begun:
            if field.is_essential:
                raise ValueError(f"{name} is missing")
            dims = (field.leading, *field.dims) if field.leading in leading else field.dims
            added[name] = variable(field, np.full([sizes.get(dim, 0) for dim in dims], field.not_given))
    unknown = [name for name, each in added.items() if each.dtype.kind == "f" and not name.endswith("_error")]
    if unknown and "nan_reason" in kind.fields:
        earlier = variables["nan_reason"].values.item() if "nan_reason" in variables else ""
        reason = (
            f"stored: An earlier release stored this result, and its sums do not give {first_few(unknown)}. "
            "Analyse the run again."
        )
        added["nan_reason"] = variable(kind.fields["nan_reason"], f"{earlier}\n{reason}".strip())
    return variables | added


def as_dataset(result: object, *kinds: str) -> xr.Dataset:
    """Any result, ours or the user's, however it was made or opened. `kinds` choose among a tree's."""
    if isinstance(result, xr.DataArray):
        is_free = isinstance(result.name, str) and result.name not in (*result.coords, *result.dims)
        return result.to_dataset(name=result.name if is_free else "values")
    if isinstance(result, xr.DataTree):
        children = results_in(result).values()
        chosen = [child for child in children if not kinds or child.attrs.get("analysis") in kinds]
        result = chosen[0] if len(chosen) == 1 and not result.data_vars else result
    if not isinstance(result, xr.Dataset | xr.DataTree):
        is_path = isinstance(result, str | os.PathLike)
        raise _unexpected(f"a plain {type(result).__name__}", kinds, "Read a file with kx.load." * is_path)
    ds = _in_todays_form(from_opened(result))
    # What is made of a tree's group inherits the verdict of the checks beside it.
    if kinds and isinstance(result, xr.DataTree) and Provenance.of(result).inputs:
        return ds.assign_attrs(Provenance.of(result).attrs(ds.attrs))
    return ds


def _in_todays_form(ds: xr.Dataset) -> xr.Dataset:
    """Plain xarray opens a group as it was stored."""
    if GROUP_VERSION not in ds.attrs:
        return ds
    ds = ds.copy()
    version, kind = ds.attrs.pop(GROUP_VERSION), RESULT_KINDS.get(str(ds.attrs.get("analysis")))
    try:
        return migrated(kind, ds) if kind and version == 1 else ds
    except ValueError as error:
        raise KelpieError(
            f"{Provenance.of(ds).name}: an earlier release stored this result, and {error}. "
            "Read it with kx.load, and select from that."
        ) from error


def as_result(result: object, *kinds: str) -> xr.Dataset:
    """A fresh or loaded result as a Dataset, if it is one of `kinds` (any, when none is named)."""
    if isinstance(result, xr.DataArray):
        raise _unexpected("a plain DataArray", kinds, "Pass the whole result.")
    ds = as_dataset(result, *kinds)
    found = ds.attrs.get("analysis")
    if not found and isinstance(result, xr.DataTree) and (names := list(results_in(result))):
        got = f"a tree of {first_few(names, 10)}"
        raise _unexpected(got, kinds, f"Pass one group, such as tree[{names[0]!r}].")
    if not found and OPERATION in ds.attrs:
        got = f"the {ds.attrs[OPERATION]} of two results, which is no measurement"
        raise _unexpected(got, kinds, "Pass each by itself; kx.pool joins runs.")
    if not found:
        raise _unexpected("a plain Dataset", kinds)
    if kinds and (found not in kinds or MEASUREMENT_VERSION in ds.attrs):
        raise _unexpected(f"one of {'your own ' * (found in kinds)}{found}", kinds)
    return ds


def _unexpected(got: str, kinds: tuple[str, ...], remedy: str = "") -> KelpieError:
    remedy = (
        remedy or f"Pass what {f'kx.{kinds[0]}' if kinds else 'a measurement such as kx.hitmap'} returns."
    )
    expected = " or ".join(kinds) or "a kelpiex analysis"
    return KelpieError(f"Expected a result of {expected}, but got {got}. {remedy}")
