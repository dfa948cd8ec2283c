"""Opens one of our files, and reads its groups by walking the layout."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
import xarray as xr

from kelpiex._hdf5.encoding import decode
from kelpiex._hdf5.streams import HeapCheckingReader
from kelpiex._results.layout import FORMATS
from kelpiex._schema.described import DESCRIPTION
from kelpiex._schema.labelled import labelled
from kelpiex._schema.spec import PARAMETERS, Field, Format
from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import awaited

_DEEPEST = 16


@contextmanager
def open_file(path: str | os.PathLike[str]) -> Iterator[tuple[h5py.File, Format]]:
    """Checks `format` and `version` before anything else is read."""
    try:
        with (
            awaited(),
            HeapCheckingReader(os.path.expanduser(path)) as stream,
            h5py.File(stream, "r") as file,
        ):
            yield file, _format_of(file, path)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise KelpieError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        # h5py answers damage with any of these, depending on where it lies.
        raise KelpieError(
            f"{path} is damaged or is no HDF5 file ({error}). Make or copy it again."
        ) from error


def _format_of(file: h5py.File, path: object) -> Format:
    name, version = text_attrs(file).get("format"), file.attrs.get("version")
    if name not in FORMATS:
        raise KelpieError(f"{path} is not a kelpiex file: its format is {name!r}. Open it with its own tool.")
    if not isinstance(version, np.integer) or version != FORMATS[name].version:
        raise KelpieError(
            f"{path} has the unknown version {version} of {name}; this kelpiex reads version "
            f"{FORMATS[name].version}. Upgrade kelpiex."
        )
    return FORMATS[name]


def text_attrs(node: h5py.Group | h5py.Dataset) -> dict[str, str]:
    values = {
        key: node.attrs[key] for key in node.attrs if key != "DIMENSION_LIST" and key != "REFERENCE_LIST"
    }
    return {
        key: v.decode() if isinstance(v, bytes) else v
        for key, v in values.items()
        if isinstance(v, str | bytes)
    }


def groups_in(parent: h5py.Group, depth: int = 0) -> dict[str, h5py.Group]:
    """By their paths, each before its own children. A result's parameters are part of it."""
    if depth > _DEEPEST:
        raise ValueError(f"its groups are nested more than {_DEEPEST} deep")
    groups = {}
    for name, node in parent.items():
        if isinstance(node, h5py.Group) and not (depth and name == PARAMETERS):
            groups[name] = node
            groups |= {f"{name}/{path}": each for path, each in groups_in(node, depth + 1).items()}
    return groups


def known_groups(groups: Mapping[str, h5py.Group], format: Format) -> dict[str, str]:
    """The kind of each group that the layout describes. Later releases may add others."""
    groups = {name: group for name, group in groups.items() if DESCRIPTION not in group.attrs}
    kinds = {name: text_attrs(group).get("analysis", name) for name, group in groups.items()}
    return {name: kind for name, kind in kinds.items() if kind in format.kinds}


def dims_of(field: Field, dataset: h5py.Dataset) -> tuple[str, ...]:
    return (field.leading, *field.dims) if field.leading and dataset.ndim > len(field.dims) else field.dims


def read_group(
    group: h5py.Group, kind: str, format: Format, head: Mapping[str, int] | None = None
) -> xr.Dataset:
    """`head` gives, for some dimensions, how many of their first entries to read."""
    values: dict[str, Any] = {}
    for name, field in format.kinds[kind].fields.items():
        if (dataset := group.get(field.path(name))) is not None:
            selection = tuple(slice((head or {}).get(dim)) for dim in dims_of(field, dataset))
            values[name] = decode(field, dataset, selection)
    return labelled(format.kinds[kind], values, text_attrs(group))
