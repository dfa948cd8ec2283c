"""Writes groups by walking a layout."""

import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import h5py
import xarray as xr

from kelpiex._hdf5.encoding import BARE_DIMENSION, encode, fill_value, stored_attrs, stored_dtype
from kelpiex._hdf5.publish import publishing
from kelpiex._hdf5.streams import fill, new_hdf5
from kelpiex._hdf5.validator import problems_of
from kelpiex._schema.described import as_json, describe
from kelpiex._schema.spec import PARAMETER_VALUES, Field, Format, Layout, storable_text
from kelpiex._util.errors import KelpieError
from kelpiex._util.version import __version__

_APPEND_ROWS = 256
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
        with new_hdf5(partial, track_order=True) as file:
            file.attrs.update(root_attrs(format, attrs or {}))
            for name, ds in groups.items():
                failure = f"Cannot save {name} to {path}"
                kind, stored = stored_form(format, ds, failure)
                group = file.create_group(name, track_order=not kind.fields)
                _write_group(group, kind, stored, compress, failure)
        if problems := problems_of(partial):
            raise KelpieError(
                f"Cannot save {path}: {'; '.join(problems)}. Save results as they were returned."
            )


def root_attrs(format: Format, more: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **{key: storable_text(each) if isinstance(each, str) else each for key, each in more.items()},
        "format": format.name,
        "version": format.version,
        "kelpiex_version": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def stored_form(format: Format, ds: xr.Dataset, failure: str) -> tuple[Layout, xr.Dataset]:
    if kind := format.kind_of(ds.attrs):
        return kind, ds
    try:
        return describe(ds)
    except ValueError as error:
        raise KelpieError(f"{failure}: {error}.") from None


def _write_group(group: h5py.Group, kind: Layout, ds: xr.Dataset, compress: bool, failure: str) -> None:
    if unknown := [str(name) for name in ds.variables if name not in kind.fields]:
        raise KelpieError(f"{failure}: the layout has no {', '.join(unknown)}. Drop them. {_AS_OWN}")
    group.attrs.update({key: storable_text(text) for key, text in ds.attrs.items() if isinstance(text, str)})
    group.attrs.update(kind.attrs)
    coordinates = {
        name
        for name, field in kind.fields.items()
        if field.role == "coordinate" and name not in ds.dims and name.split() == [name]
    }
    parameters = []

    for name, field in kind.fields.items():
        if name not in ds.variables:
            continue
        found = ds.variables[name]
        if set(found.dims) - {field.leading} != set(field.dims):
            raise KelpieError(
                f"{failure}: {name} has dims {found.dims}, not {field.dims}. Select with slices. {_AS_OWN}"
            )
        if found.attrs.get("units", field.units) != field.units:
            raise KelpieError(
                f"{failure}: {name} is in {found.attrs['units']}, not {field.units}. "
                f"Convert it back. {_AS_OWN}"
            )
        found = found.transpose(field.leading, *field.dims, missing_dims="ignore")
        try:
            values = encode(field, found.values)
        except (TypeError, ValueError) as error:
            raise KelpieError(
                f"{failure}: {name} is not of type {field.type} ({error}). Convert it back. {_AS_OWN}"
            ) from None
        dataset = _create(group, name, field, values, kind.appended, compress)
        labels = [
            c
            for c in sorted(coordinates & ds.variables.keys())
            if set(ds.variables[c].dims) <= set(found.dims)
        ]
        if labels and field.role == "data":
            dataset.attrs["coordinates"] = " ".join(labels)
        if field.role == "parameter" and not values.ndim:
            value = values if field.type == "time" else found.values.astype(field.dtype)
            parameters.append(f"{name} = {as_json(value)}")
    if parameters:
        group.attrs.create(PARAMETER_VALUES, parameters, dtype=h5py.string_dtype())

    dims = {
        name: [dim for dim in (field.leading, *field.dims) if dim in ds.variables[name].dims]
        for name, field in kind.fields.items()
        if name in ds.variables
    }
    name_dimensions(group, kind, ds.sizes, dims)


def name_dimensions(
    group: h5py.Group, kind: Layout, sizes: Mapping[Any, int], dims: Mapping[str, Sequence[Any]]
) -> None:
    """Attaches a dimension scale to each axis of the datasets in `dims`."""
    for dim, size in sizes.items():
        if dim in group:
            group[dim].make_scale(dim)
        else:
            unlimited = {"maxshape": (None,), "chunks": (_APPEND_ROWS,)} if kind.appended else {}
            group.create_dataset(dim, (size,), "f4", **unlimited).make_scale(f"{BARE_DIMENSION}{size:10}")
    for name in dims.keys() - sizes.keys():
        for axis, dim in enumerate(dims[name]):
            group[kind.fields[name].path(name)].dims[axis].attach_scale(group[dim])


def create_dataset(
    group: h5py.Group, name: str, field: Field, shape: tuple[int, ...], **options: Any
) -> h5py.Dataset:
    path, dtype = field.path(name), stored_dtype(field)
    if isinstance(field.type, tuple):  # netCDF readers need an enum's type to have a name
        group[f"{path}_enum"] = dtype
        dtype = group[f"{path}_enum"]
    dataset = group.create_dataset(path, shape, dtype, fillvalue=fill_value(field), **options)
    dataset.attrs.update(stored_attrs(field))
    return dataset


def _create(
    group: h5py.Group, name: str, field: Field, values: Any, appended: bool, compress: bool
) -> h5py.Dataset:
    options: dict[str, Any] = {}
    if appended and values.ndim:
        options |= {"maxshape": (None, *values.shape[1:]), "chunks": (_APPEND_ROWS, *values.shape[1:])}
    if compress and values.size > 1 and values.dtype != object:
        options |= {"compression": "gzip", "compression_opts": 1, "shuffle": True}
    dataset = create_dataset(group, name, field, values.shape, **options)
    fill(dataset, values)
    return dataset
