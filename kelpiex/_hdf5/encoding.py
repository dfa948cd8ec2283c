"""How each type of a layout is held in HDF5."""

from functools import lru_cache
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from kelpiex._hdf5.nodes import TEXT, Array
from kelpiex._schema.spec import Field, Type, storable_text


def stored_dtype(field: Field) -> np.dtype[Any]:
    return _stored_dtype(field.type)


@lru_cache(256)
def _stored_dtype(type: Type) -> np.dtype[Any]:
    if isinstance(type, tuple):
        codes = {"not_given": -1} | {label: code for code, label in enumerate(type)}
        return np.dtype(h5py.enum_dtype(codes, basetype="i1"))
    if type in ("text", "time"):
        return TEXT
    return np.dtype("i1" if type == "bool" else type)


def fill_value(field: Field) -> Any:
    if isinstance(field.type, tuple):
        return -1
    return field.not_given if field.dtype.kind in "if" else None


def stored_attrs(field: Field) -> dict[str, Any]:
    attrs: dict[str, Any] = dict(field.labels)
    if field.type == "bool":
        attrs["dtype"] = "bool"  # xarray restores the type by this attribute
    if isinstance(field.type, tuple):  # xarray does not show an enum's labels
        attrs |= {
            "flag_values": np.arange(len(field.type), dtype="i1"),
            "flag_meanings": " ".join(field.type),
        }
    return attrs


def encode(field: Field, values: NDArray[Any]) -> NDArray[Any]:
    """Raises ValueError or TypeError where the values are not of the field's type."""
    if isinstance(field.type, tuple):
        codes = [field.type.index(label) if label else -1 for label in values.ravel().tolist()]
        return np.array(codes, stored_dtype(field)).reshape(values.shape)
    if field.type == "time":
        is_whole = (values.astype("datetime64[s]") == values) | np.isnat(values)
        texts = np.datetime_as_string(values, "s" if is_whole.all() else "ns", "UTC")
        values = np.where(np.isnat(values), "", texts)
    if field.type in ("text", "time"):
        return np.array([storable_text(text) for text in values.ravel().tolist()], object).reshape(
            values.shape
        )
    return values.astype(field.dtype, casting="safe", copy=False).astype(stored_dtype(field), copy=False)


def decode(field: Field, array: Array, head: tuple[int, ...] = ()) -> NDArray[Any]:
    values = array.read(head)
    if isinstance(field.type, tuple):
        labels = {code: label for label, code in h5py.check_enum_dtype(array.dtype).items()} | {-1: ""}
        items = [labels[code] for code in values.ravel().tolist()]
    elif field.type == "text":
        items = [text.decode() for text in values.flat]
    elif field.type == "time":
        items = [text.decode().removesuffix("Z") or "NaT" for text in values.flat]
    else:
        return values.astype(field.dtype, copy=False)
    return np.array(items, field.dtype).reshape(values.shape)
