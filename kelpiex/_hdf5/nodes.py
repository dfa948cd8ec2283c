"""Reads and writes HDF5's groups, datasets and attributes through h5py's low-level interface.

A results file has some hundred small datasets. For each of them h5py's usual objects take several times
as long as HDF5 itself. So each is opened once here, and what was read of it is kept.
"""

from collections.abc import Mapping
from functools import cache, cached_property, lru_cache
from types import SimpleNamespace
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5g, h5o, h5p, h5s, h5t
from numpy.typing import NDArray

from kelpiex._schema.spec import PARAMETERS

# netCDF's name for a dimension scale that has no values of its own.
BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
TEXT = np.dtype(h5py.string_dtype())

_DEEPEST = 16
_IN_HEADER_BYTES = 1024
_TEXT_IN_FILE, _TEXT_IN_MEMORY = h5t.py_create(TEXT, logical=True), h5t.py_create(TEXT)
_SCALAR = h5s.create(h5s.SCALAR)
_UTF8_NAME = h5p.create(h5p.LINK_CREATE)
_UTF8_NAME.set_char_encoding(h5t.CSET_UTF8)


class Node:
    """A group or dataset of a file that is open for reading."""

    def __init__(self, id: Any) -> None:
        self.id = id
        self._attrs: dict[str, Any] = {}

    @cached_property
    def attr_names(self) -> list[str]:
        names: list[bytes] = []
        h5a.iterate(self.id, names.append)
        return [name.decode() for name in names]

    def attr(self, name: str) -> Any:
        """Text as a str and a single number as Python's, or None if it is absent."""
        if name not in self._attrs and h5a.exists(self.id, name.encode()):
            self._attrs[name] = self._read_attr(name)
        return self._attrs.get(name)

    def text(self, name: str) -> str | None:
        return value if isinstance(value := self.attr(name), str) else None

    def _read_attr(self, name: str) -> Any:
        attr = h5a.open(self.id, name.encode())
        if attr.get_type() == _TEXT_IN_FILE and attr.get_space().get_simple_extent_type() == h5s.SCALAR:
            value = np.empty((), TEXT)
            attr.read(value, mtype=_TEXT_IN_MEMORY)
        else:
            value = h5py.AttributeManager(self)[name]
        if isinstance(value, np.generic | np.ndarray) and not value.ndim:
            value = value.item()
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


class Array(Node):
    """A dataset."""

    def __init__(self, id: Any) -> None:
        super().__init__(id)
        self.shape: tuple[int, ...] = id.shape
        self.dtype: np.dtype[Any] = id.dtype

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape or 1, dtype=object)) * self.dtype.itemsize

    @property
    def has_values(self) -> bool:
        return not (self.text("NAME") or "").startswith(BARE_DIMENSION)

    def read(self, head: tuple[int, ...] = ()) -> NDArray[Any]:
        """`head` says how many first entries to read along each axis. Text comes as bytes."""
        if all(size <= most for size, most in zip(self.shape, head, strict=False)):
            return self._whole
        shape = (*map(min, self.shape, head), *self.shape[len(head) :])
        values, in_file = np.zeros(shape, self.dtype), self.id.get_space()
        if values.size:
            in_file.select_hyperslab((0,) * len(shape), shape)
            self.id.read(h5s.create_simple(shape), in_file, values, _type_in_memory(self.dtype))
        return values

    @cached_property
    def _whole(self) -> NDArray[Any]:
        values = np.zeros(self.shape, self.dtype)
        if values.size:
            self.id.read(h5s.ALL, h5s.ALL, values, _type_in_memory(self.dtype))
        return values


class Group(Node):
    """`arrays` holds its datasets by their paths, with those of its child group of parameters."""

    def __init__(self, id: Any, depth: int = 0) -> None:
        if depth > _DEEPEST:
            raise ValueError(f"its groups are nested more than {_DEEPEST} deep")
        super().__init__(id)
        self.arrays: dict[str, Array] = {}
        self.children: dict[str, Group] = {}
        names: list[bytes] = []
        is_ordered = id.get_create_plist().get_link_creation_order()
        id.links.iterate(names.append, idx_type=h5.INDEX_CRT_ORDER if is_ordered else h5.INDEX_NAME)
        for name in names:
            member = h5o.open(id, name)
            if isinstance(member, h5d.DatasetID):
                self.arrays[name.decode()] = Array(member)
            elif isinstance(member, h5g.GroupID):
                self.children[name.decode()] = Group(member, depth + 1)
        if depth and (parameters := self.children.pop(PARAMETERS, None)):
            self.arrays |= {f"{PARAMETERS}/{name}": each for name, each in parameters.arrays.items()}

    @classmethod
    def root_of(cls, file: h5py.File) -> "Group":
        return cls(h5o.open(file.id, b"/"))

    def descendants(self) -> dict[str, "Group"]:
        """By their paths, each before its own children."""
        groups = {}
        for name, child in self.children.items():
            groups[name] = child
            groups |= {f"{name}/{path}": each for path, each in child.descendants().items()}
        return groups


def _type_in_memory(dtype: np.dtype[Any]) -> Any:
    # Enums and text are told apart by their metadata, which a dtype's hash ignores.
    return h5t.py_create(dtype) if dtype.metadata else _plain_type(dtype)


_plain_type = cache(h5t.py_create)


@lru_cache(256)
def _space(shape: tuple[int, ...]) -> Any:
    return h5s.create_simple(shape) if shape else _SCALAR


def write_attrs(id: Any, attrs: Mapping[str, Any]) -> None:
    """The group or dataset must not have them yet."""
    for name, value in attrs.items():
        if isinstance(value, str):
            attr = h5a.create(id, name.encode(), _TEXT_IN_FILE, _SCALAR)
            attr.write(np.array(str(value), TEXT), mtype=_TEXT_IN_MEMORY)
        elif _is_plain(array := np.asarray(value, order="C")):
            stored = _plain_type(array.dtype)
            h5a.create(id, name.encode(), stored, _space(array.shape)).write(array, mtype=stored)
        else:
            h5py.AttributeManager(SimpleNamespace(id=id)).create(name, value)


def _is_plain(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "iuf" and not array.dtype.metadata and 0 < array.nbytes <= _IN_HEADER_BYTES


def write_small(group: h5py.Group, name: str, values: NDArray[Any], fill_value: Any) -> Any:
    """Write an unchunked dataset of numbers, an enum or text, and return its identifier."""
    is_text = values.dtype == object
    stored = in_memory = _TEXT_IN_MEMORY if is_text else _type_in_memory(values.dtype)
    if is_text:
        stored = _TEXT_IN_FILE
    elif h5py.check_enum_dtype(values.dtype):  # netCDF readers need an enum's type to have a name
        stored = in_memory = h5t.py_create(values.dtype, logical=True)
        stored.commit(group.id, f"{name}_enum".encode(), lcpl=_UTF8_NAME)
    properties = _creation_properties(values.dtype.str, fill_value, 0 < values.nbytes <= _IN_HEADER_BYTES)
    id = h5d.create(group.id, name.encode(), stored, _space(values.shape), dcpl=properties, lcpl=_UTF8_NAME)
    if values.size:
        id.write(h5s.ALL, h5s.ALL, np.asarray(values, order="C"), in_memory)
    return id


@cache
def _creation_properties(dtype: str, fill_value: Any, in_header: bool) -> Any:
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    if in_header:  # it then costs no write and no read of its own
        properties.set_layout(h5d.COMPACT)
    if fill_value is not None:
        properties.set_fill_value(np.array(fill_value, dtype))
    return properties
