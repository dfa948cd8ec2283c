"""Writes groups by walking a layout."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr
from h5py import h5ds

from kelpiex._hdf5.encoding import encode, fill_value, stored_attrs, stored_dtype
from kelpiex._hdf5.nodes import BARE_DIMENSION, TEXT, write_attrs, write_small
from kelpiex._hdf5.publish import publishing
from kelpiex._hdf5.streams import fill, new_hdf5
from kelpiex._hdf5.validator import problems_of
from kelpiex._schema.attributes import storable_attrs
from kelpiex._schema.described import as_json, describe
from kelpiex._schema.spec import (
    DESCRIPTION,
    GROUP_VERSION,
    PARAMETER_VALUES,
    PARAMETERS,
    Field,
    Format,
    Layout,
    storable_text,
)
from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import stop_if_asked
from kelpiex._util.version import __version__

StoredForms = Mapping[str, tuple[Layout, xr.Dataset]]
_APPEND_ROWS = 256
_SMALL_BYTES = 2**22  # a larger dataset is written in slabs, between which Ctrl-C is heard
_AS_OWN = "To save it as a Dataset of your own, remove its attribute analysis: ds.drop_attrs(deep=False)."


def write_file(
    path: str | os.PathLike[str],
    format: Format,
    groups: Mapping[str, xr.Dataset],
    *,
    overwrite: bool,
    compress: bool = False,
    attrs: Mapping[str, Any] | None = None,
) -> None:
    """The `analysis` attribute of each Dataset names its kind. Any other Dataset describes itself."""
    with publishing(path, overwrite=overwrite) as partial:
        write_valid(partial, path, format, stored_forms(format, groups, path), compress, attrs or {})


def stored_forms(format: Format, groups: Mapping[str, xr.Dataset], path: object) -> StoredForms:
    return {name: stored_form(format, ds, f"Cannot save {name} to {path}") for name, ds in groups.items()}


def write_valid(
    partial: Path, path: object, format: Format, groups: StoredForms, compress: bool, attrs: Mapping[str, Any]
) -> None:
    """Writes and validates the file that is to become `path`."""
    with new_hdf5(partial, track_order=True) as file:
        write_attrs(file["/"].id, root_attrs(format, attrs))
        for name, (kind, stored) in groups.items():
            group = file.create_group(name, track_order=not kind.fields)
            _write_group(group, kind, stored, compress, f"Cannot save {name} to {path}")
            if DESCRIPTION not in kind.attrs:
                write_attrs(group.id, {GROUP_VERSION: format.version})
    if problems := problems_of(partial, format):
        raise KelpieError(f"Cannot save {path}: {'; '.join(problems)}. Save results as they were returned.")


def root_attrs(format: Format, more: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **{key: storable_text(each) if isinstance(each, str) else each for key, each in more.items()},
        "format": format.name,
        "version": format.version,
        "kelpiex_version": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def stored_form(format: Format, ds: xr.Dataset, failure: str) -> tuple[Layout, xr.Dataset]:
    """The variables to write, and their layout with all the attributes that are to be stored."""
    try:
        kind = format.kind_of(ds.attrs)
        return (_with_attrs_of(ds, kind), ds) if kind else describe(ds)
    except ValueError as error:
        raise KelpieError(f"{failure}: {error}.") from None


def _with_attrs_of(ds: xr.Dataset, kind: Layout) -> Layout:
    fields = dict(kind.fields)
    for name, field in kind.fields.items():
        if name in ds.variables:
            labels = field.labels
            added = {
                key: value
                for key, value in ds.variables[name].attrs.items()
                if not (isinstance(value, str) and labels.get(key) == value)
            }
            if added:
                fields[name] = replace(field, attrs={**field.attrs, **storable_attrs(added, name, labels)})
    attrs = {**storable_attrs(ds.attrs, "the result"), **kind.attrs}
    return Layout(kind.name, fields, appended=kind.appended, attrs=attrs)


def _write_group(group: h5py.Group, kind: Layout, ds: xr.Dataset, compress: bool, failure: str) -> None:
    if unknown := [str(name) for name in ds.variables if name not in kind.fields]:
        raise KelpieError(f"{failure}: the layout has no {', '.join(unknown)}. Drop them. {_AS_OWN}")
    write_attrs(group.id, kind.attrs)
    fields = {name: field for name, field in kind.fields.items() if name in ds.variables}
    coordinates = {
        name: set(ds.variables[name].dims)
        for name in sorted(fields)
        if fields[name].role == "coordinate" and name not in ds.sizes and name.split() == [name]
    }
    if any(field.role == "parameter" for field in fields.values()):
        group.create_group(PARAMETERS)
    parameters, axes = [], {}
    for name, field in fields.items():
        found = _fitted(ds.variables[name], name, field, failure)
        try:
            values = encode(field, found.values)
        except (TypeError, ValueError) as error:
            raise KelpieError(
                f"{failure}: {name} is not of type {field.type} ({error}). Convert it back. {_AS_OWN}"
            ) from None
        id = _write_dataset(group, name, field, values, kind.appended, compress)
        axes[name] = id, found.dims
        labels = [key for key, dims in coordinates.items() if dims <= set(found.dims)]
        if labels and field.role == "data":
            write_attrs(id, {"coordinates": " ".join(labels)})
        if field.role == "parameter" and not values.ndim:
            value = values if field.type == "time" else found.values.astype(field.dtype)
            parameters.append(f"{name} = {as_json(value)}")
    if parameters:
        write_attrs(group.id, {PARAMETER_VALUES: np.array(parameters, TEXT)})
    _attach_scales(group, ds.sizes, axes, kind.appended)


def _fitted(found: xr.Variable, name: str, field: Field, failure: str) -> xr.Variable:
    """The variable with its dimensions in the field's order, if it has those and the field's units."""
    if set(found.dims) - {field.leading} != set(field.dims):
        raise KelpieError(
            f"{failure}: {name} has dims {found.dims}, not {field.dims}. Select with slices. {_AS_OWN}"
        )
    if found.attrs.get("units", field.units) != field.units:
        raise KelpieError(
            f"{failure}: {name} is in {found.attrs['units']}, not {field.units}. Convert it back. {_AS_OWN}"
        )
    if found.dims == field.dims:
        return found
    return found.transpose(field.leading, *field.dims, missing_dims="ignore")


def name_dimensions(
    group: h5py.Group, kind: Layout, sizes: Mapping[Any, int], dims: Mapping[str, Sequence[Any]]
) -> None:
    """Attach a dimension scale to each axis of the datasets in `dims`."""
    axes = {name: (group[kind.fields[name].path(name)].id, its) for name, its in dims.items()}
    _attach_scales(group, sizes, axes, kind.appended)


def _attach_scales(
    group: h5py.Group, sizes: Mapping[Any, int], axes: Mapping[str, tuple[Any, Sequence[Any]]], appended: bool
) -> None:
    """`axes` has the identifier and the dimensions of each dataset."""
    scales = {}
    for dim, size in sizes.items():
        if dim in axes:
            scales[dim], label = axes[dim][0], dim
        else:
            unlimited = {"maxshape": (None,), "chunks": (_APPEND_ROWS,)} if appended else {}
            scales[dim] = group.create_dataset(dim, (size,), "f4", **unlimited).id
            label = f"{BARE_DIMENSION}{size:10}"
        h5ds.set_scale(scales[dim], label.encode())
    for name, (id, dims) in axes.items():
        for axis, dim in enumerate(() if name in scales else dims):
            h5ds.attach_scale(id, scales[dim], axis)


def create_dataset(
    group: h5py.Group, name: str, field: Field, shape: tuple[int, ...], **options: Any
) -> h5py.Dataset:
    path, dtype = field.path(name), stored_dtype(field)
    if isinstance(field.type, tuple):  # netCDF readers need an enum's type to have a name
        group[f"{path}_enum"] = dtype
        dtype = group[f"{path}_enum"]
    dataset = group.create_dataset(path, shape, dtype, fillvalue=fill_value(field), **options)
    write_attrs(dataset.id, stored_attrs(field))
    return dataset


def _write_dataset(
    group: h5py.Group, name: str, field: Field, values: Any, appended: bool, compress: bool
) -> Any:
    """Returns the dataset's identifier."""
    options: dict[str, Any] = {}
    if appended and values.ndim:
        options |= {"maxshape": (None, *values.shape[1:]), "chunks": (_APPEND_ROWS, *values.shape[1:])}
    if compress and values.size > 1 and values.dtype != object:
        options |= {"compression": "gzip", "compression_opts": 1, "shuffle": True}
    if options or values.nbytes > _SMALL_BYTES:
        dataset = create_dataset(group, name, field, values.shape, **options)
        fill(dataset, values)
        return dataset.id
    stop_if_asked()
    id = write_small(group, field.path(name), values, fill_value(field))
    write_attrs(id, stored_attrs(field))
    return id
