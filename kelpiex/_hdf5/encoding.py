"""How each type of a layout is held in HDF5."""

from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from kelpiex._schema.spec import Field, storable_text

# netCDF's name for a dimension scale that has no values of its own.
BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."


def stored_dtype(field: Field) -> np.dtype[Any]:
    if isinstance(field.type, tuple):
        codes = {"not_given": -1} | {label: code for code, label in enumerate(field.type)}
        return np.dtype(h5py.enum_dtype(codes, basetype="i1"))
    if field.type in ("text", "time"):
        return np.dtype(h5py.string_dtype())
    return np.dtype("i1" if field.type == "bool" else field.type)


def fill_value(field: Field) -> Any:
    if isinstance(field.type, tuple):
        return -1
    return field.not_given if field.dtype.kind in "if" else None


def stored_attrs(field: Field) -> dict[str, Any]:
    attrs: dict[str, Any] = dict(field.labels)
    if field.type == "bool":
        attrs["dtype"] = "bool"  # xarray's own mark, by which it restores the type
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
        return np.array(codes, "i1").reshape(values.shape)
    if field.type == "time":
        is_whole = (values.astype("datetime64[s]") == values) | np.isnat(values)
        texts = np.datetime_as_string(values, "s" if is_whole.all() else "ns", "UTC")
        values = np.where(np.isnat(values), "", texts)
    if field.type in ("text", "time"):
        return np.array([storable_text(text) for text in values.ravel().tolist()], object).reshape(
            values.shape
        )
    return values.astype(field.dtype, casting="safe", copy=False).astype(stored_dtype(field), copy=False)


def decode(field: Field, dataset: h5py.Dataset, selection: tuple[slice, ...] = ()) -> NDArray[Any]:
    if field.type not in ("text", "time"):
        values = np.asarray(dataset[selection])
        if not isinstance(field.type, tuple):
            return values.astype(field.dtype, copy=False)
        labels = {code: label for label, code in h5py.check_enum_dtype(dataset.dtype).items()} | {-1: ""}
        return np.array([labels[code] for code in values.ravel().tolist()], object).reshape(values.shape)
    texts = np.asarray(dataset.asstr()[selection], object)
    if field.type == "text":
        return texts
    return np.array([text.removesuffix("Z") or "NaT" for text in texts.ravel()], field.dtype).reshape(
        texts.shape
    )
