"""Opens one of our files, and reads its groups as Datasets."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import h5py
import xarray as xr

from kelpiex._compat.xarray_internals import dataset_of
from kelpiex._hdf5.encoding import decode
from kelpiex._hdf5.nodes import Array, Group, Node
from kelpiex._hdf5.streams import HeapCheckingReader
from kelpiex._schema.attributes import OF_THE_FORMAT, restored_attrs
from kelpiex._schema.described import NUMBERS, as_described, described_layout
from kelpiex._schema.shared import FILES, SETTINGS
from kelpiex._schema.spec import DESCRIPTION, Field, Format, Layout, Type
from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import awaited, uninterrupted


@contextmanager
def open_file(path: str | os.PathLike[str], *formats: Format) -> Iterator[tuple[h5py.File, Format]]:
    """Open a file of one of `formats`. Its `format` and `version` are checked before anything is read."""
    try:
        with (
            uninterrupted(),  # Ctrl-C can leave h5py's file open, and HDF5 then crashes as Python exits
            awaited(),
            HeapCheckingReader(os.path.expanduser(path)) as stream,
            h5py.File(stream, "r") as file,
        ):
            yield file, _format_of(file, path, formats)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise KelpieError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        # h5py answers damage with any of these, depending on where it lies.
        raise KelpieError(
            f"{path} is damaged or is no HDF5 file ({error}). Make or copy it again."
        ) from error


def _format_of(file: h5py.File, path: object, formats: tuple[Format, ...]) -> Format:
    root = Node(file["/"].id)
    name, version = root.text("format"), root.attr("version")
    format = next((each for each in formats if each.name == name), None)
    if format is None and str(name).startswith("kelpiex-"):
        expected = " or ".join(each.name.removeprefix("kelpiex-") for each in formats)
        raise KelpieError(
            f"{path} is no {expected}: its format is {name}. "
            "kx.load reads results, kx.load_catalog a catalogue, and kx.open_run an archive."
        )
    if format is None:
        raise KelpieError(f"{path} is not a kelpiex file: its format is {name!r}. Open it with its own tool.")
    if not isinstance(version, int) or not 1 <= version <= format.version:
        raise KelpieError(
            f"{path} has the unknown version {version} of {name}; this kelpiex reads up to version "
            f"{format.version}. Upgrade kelpiex."
        )
    return format


def text_attrs(node: h5py.Group | h5py.Dataset) -> dict[str, str]:
    return {key: value for key, value in attrs_of(Node(node.id)).items() if isinstance(value, str)}


def attrs_of(node: Node, but: Collection[str] = ()) -> dict[str, Any]:
    """The stored attributes, without those that only serve the format."""
    return {key: node.attr(key) for key in node.attr_names if key not in OF_THE_FORMAT and key not in but}


def kind_in(group: Group, name: str, format: Format) -> Layout | None:
    """None for a user's own group, and for a kind that a later release has added."""
    if DESCRIPTION in group.attr_names:
        return None
    analysis = group.text("analysis")
    return format.kinds.get(name if analysis is None else analysis)


def dims_of(field: Field, array: Array) -> tuple[str, ...]:
    has_leading = field.leading and len(array.shape) > len(field.dims)
    return (str(field.leading), *field.dims) if has_leading else field.dims


def read_variables(
    group: Group, kind: Layout, head: Mapping[str, int] | None = None
) -> dict[str, xr.Variable]:
    """The values, without labels. `head` says how many first entries of each dimension to read."""
    variables = {}
    for name, field in kind.fields.items():
        if (array := group.arrays.get(field.path(name))) is not None:
            dims = dims_of(field, array)
            values = decode(field, array, tuple(head[dim] for dim in dims) if head else ())
            # The fast path keeps pandas from turning text into its own string type.
            variables[name] = xr.Variable(dims, values, fastpath=True)
    return variables


def read_group(group: Group, kind: Layout) -> xr.Dataset:
    """A valid group of a known kind. Its labels are the layout's, unless a user has changed them."""
    variables = read_variables(group, kind)
    for name, each in variables.items():
        field = kind.fields[name]
        labels = field.labels
        each.attrs = labels | restored_attrs(attrs_of(group.arrays[field.path(name)], but=labels))
    coordinates = {name for name, field in kind.fields.items() if field.role != "data"}
    return dataset_of(variables, coordinates, {"analysis": kind.name} | restored_attrs(attrs_of(group)))


def read_other(group: Group, layout: Layout) -> xr.Dataset:
    """A group of no known kind, with the layout that `layout_in` found."""
    variables = read_variables(group, layout)
    for name, each in variables.items():
        each.attrs = attrs_of(group.arrays[layout.fields[name].path(name)])
    coordinates = {name for name, field in layout.fields.items() if field.role != "data"}
    return as_described(dataset_of(variables, coordinates, attrs_of(group)))


def layout_in(group: Group) -> Layout:
    """The layout that the group states, or else that of its datasets which keep our conventions."""
    if DESCRIPTION in group.attr_names:
        return described_layout(group.attr(DESCRIPTION))
    arrays = {path: array for path, array in group.arrays.items() if array.has_values}
    named = ((array.text("coordinates") or "").split() for array in arrays.values())
    coordinates = {*FILES, "nan_reason", *(name for names in named for name in names)}
    fields: dict[str, Field] = {}
    sizes: dict[str, int] = {}
    for path, array in arrays.items():
        name, type, dims = path.rpartition("/")[2], _type_of(array), _stated_dims(array)
        if type is None or dims is None or name in fields:
            continue
        if all(sizes.setdefault(dim, size) == size for dim, size in zip(dims, array.shape, strict=True)):
            role: Any = "coordinate" if name in coordinates or dims == (name,) else "data"
            if name != path:
                role = "parameter"
                if type == "text" and name in SETTINGS and SETTINGS[name].type == "time":
                    type = "time"
            fields[name] = Field(type, dims, "", array.text("units"), role)
    return Layout("", fields)


def _type_of(array: Array) -> Type | None:
    if labels := h5py.check_enum_dtype(array.dtype):
        return tuple(label for label in sorted(labels, key=labels.get) if labels[label] >= 0)
    if h5py.check_string_dtype(array.dtype):
        return "text"
    if array.text("dtype") == "bool":
        return "bool"
    return array.dtype.name if array.dtype.name in NUMBERS else None


def _stated_dims(array: Array) -> tuple[str, ...] | None:
    """The names of its dimension scales, if every axis has one."""
    if not array.shape:
        return array.shape if array.shape is None else ()
    dataset = h5py.Dataset(array.id)
    scales = [dataset] if dataset.is_scale else [axis[0] for axis in dataset.dims if len(axis)]
    return tuple(scale.name.rpartition("/")[2] for scale in scales) if len(scales) == dataset.ndim else None
