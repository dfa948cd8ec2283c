"""Reads the groups that no kind describes: users' own, and the kinds of later releases."""

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
import xarray as xr

from kelpiex._hdf5.encoding import BARE_DIMENSION, decode
from kelpiex._hdf5.reader import text_attrs
from kelpiex._schema.described import DESCRIPTION, NUMBERS, as_described, described_layout
from kelpiex._schema.shared import FILES, SETTINGS
from kelpiex._schema.spec import PARAMETER_VALUES, PARAMETERS, Field, Layout, Type

_OF_THE_FORMAT = {
    *("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", PARAMETER_VALUES),
    *("coordinates", "dtype", "flag_values", "flag_meanings"),
}


def layout_in(group: h5py.Group) -> Layout:
    """As the group states it, or else of the datasets that keep our conventions."""
    if DESCRIPTION in group.attrs:
        return described_layout(group.attrs[DESCRIPTION])
    datasets = dict(datasets_in(group))
    named = (text_attrs(dataset).get("coordinates", "").split() for dataset in datasets.values())
    coordinates = {*FILES, *(name for names in named for name in names)}
    fields: dict[str, Field] = {}
    sizes: dict[str, int] = {}
    for path, dataset in datasets.items():
        name, type, dims = path.rpartition("/")[2], _type_of(dataset), _dims_of(dataset)
        if type is None or dims is None or name in fields:
            continue
        if all(sizes.setdefault(dim, size) == size for dim, size in zip(dims, dataset.shape, strict=True)):
            role: Any = "coordinate" if name in coordinates or dataset.is_scale else "data"
            if name != path:
                role = "parameter"
                type = (
                    "time" if type == "text" and name in SETTINGS and SETTINGS[name].type == "time" else type
                )
            fields[name] = Field(type, dims, "", text_attrs(dataset).get("units"), role)
    return Layout("", fields)


def read_other(group: h5py.Group, layout: Layout) -> xr.Dataset:
    variables = {}
    for name, field in layout.fields.items():
        dataset = group[field.path(name)]
        variables[name] = xr.Variable(field.dims, decode(field, dataset), attrs_of(dataset), fastpath=True)
    data = {name: variables.pop(name) for name, field in layout.fields.items() if field.role == "data"}
    return as_described(xr.Dataset(data, variables, attrs_of(group)))


def datasets_in(group: h5py.Group) -> Iterator[tuple[str, h5py.Dataset]]:
    """Those that hold values, with the parameters, by their paths."""
    for name, node in group.items():
        if isinstance(node, h5py.Dataset):
            if not text_attrs(node).get("NAME", "").startswith(BARE_DIMENSION):
                yield name, node
        elif name == PARAMETERS and isinstance(node, h5py.Group) and group.name != "/":
            yield from (
                (f"{name}/{key}", each) for key, each in node.items() if isinstance(each, h5py.Dataset)
            )


def attrs_of(node: h5py.Group | h5py.Dataset) -> dict[str, Any]:
    attrs = {key: node.attrs[key] for key in node.attrs if key not in _OF_THE_FORMAT}
    plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in attrs.items()}
    return plain | {key: text for key, text in text_attrs(node).items() if key in attrs}


def _type_of(dataset: h5py.Dataset) -> Type | None:
    if labels := h5py.check_enum_dtype(dataset.dtype):
        return tuple(label for label in sorted(labels, key=labels.get) if labels[label] >= 0)
    if h5py.check_string_dtype(dataset.dtype):
        return "text"
    if text_attrs(dataset).get("dtype") == "bool":
        return "bool"
    return dataset.dtype.name if dataset.dtype.name in NUMBERS else None


def _dims_of(dataset: h5py.Dataset) -> tuple[str, ...] | None:
    if dataset.shape is None:
        return None
    scales = [dataset] if dataset.is_scale else [axis[0] for axis in dataset.dims if len(axis)]
    return tuple(scale.name.rpartition("/")[2] for scale in scales) if len(scales) == dataset.ndim else None
