"""Stores the attributes of a Dataset or variable, so that each comes back with its value and type.

Text and plain numbers are HDF5 attributes. All others stand together in the JSON attribute
`kelpiex_attrs`, where a type that JSON lacks is written as `{"kelpiex_type": name, "value": ...}`.
"""

import json
import os
from collections.abc import Callable, Collection, Mapping
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kelpiex._schema.spec import DESCRIPTION, GROUP_VERSION, PARAMETER_VALUES, is_name, storable_text

OTHER_ATTRS = "kelpiex_attrs"
# These belong to HDF5, to xarray or to our format, and are no part of a result in memory.
OF_THE_FORMAT = {
    *("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", PARAMETER_VALUES, GROUP_VERSION),
    *("coordinates", "dtype", "flag_values", "flag_meanings"),
}
# A reader would act on these, and so change the values that it gets.
_ACTED_ON = {
    *OF_THE_FORMAT,
    *("DIMENSION_LABELS", DESCRIPTION, OTHER_ATTRS, "scale_factor", "add_offset", "missing_value"),
}
_SYMBOLS = {"days": "d", "hours": "h", "minutes": "min", "seconds": "s"} | {
    f"{word}seconds": f"{letter}s" for word, letter in (("milli", "m"), ("micro", "u"), ("nano", "n"))
}
_MOST_NUMBERS = 1024
_TYPE = "kelpiex_type"


def _array_as_json(array: Any) -> list[Any]:
    if array.dtype.kind not in "biufcmMOSU":
        raise TypeError(array.dtype)
    values = array.astype(np.int64) if array.dtype.kind in "mM" else array
    return [array.dtype.str, list(array.shape), values.ravel().tolist()]


def _array_from_json(parts: list[Any]) -> Any:
    dtype, shape, values = parts
    array = np.empty(len(values), np.int64 if np.dtype(dtype).kind in "mM" else dtype)
    array[:] = values
    return array.astype(dtype).reshape(shape)


# For each name: the type, the way to JSON, and the way back. A subclass stands before its base.
_TYPES: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "array": (np.ndarray, _array_as_json, _array_from_json),
    "scalar": (np.generic, _array_as_json, lambda parts: _array_from_json(parts)[()]),
    "timestamp": (pd.Timestamp, pd.Timestamp.isoformat, pd.Timestamp),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "pandas_timedelta": (pd.Timedelta, lambda span: span.value, pd.Timedelta),
    "timedelta": (timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda parts: timedelta(*parts)),
    "path": (os.PathLike, os.fsdecode, Path),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "complex": (complex, lambda number: [number.real, number.imag], lambda parts: complex(*parts)),
    "range": (range, lambda each: [each.start, each.stop, each.step], lambda parts: range(*parts)),
    "slice": (slice, lambda each: [each.start, each.stop, each.step], lambda parts: slice(*parts)),
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "dict": (Mapping, lambda mapping: [list(item) for item in mapping.items()], dict),
}


def storable_attrs(attrs: Mapping[Any, Any], owner: str, taken: Collection[str] = ()) -> dict[str, Any]:
    """The attributes as HDF5 holds them. The names in `taken` stay free for the format's own use.

    Raises:
        ValueError: A value has a type that cannot be stored. The message names it and its `owner`.
    """
    plain, others = {}, {}
    for key, value in attrs.items():
        if key in taken:
            others[key] = value
        elif key == "units" and (not isinstance(value, str) or value in _SYMBOLS or "since" in value):
            # xarray would turn the numbers into times, or fail to.
            plain[key], others[key] = _SYMBOLS.get(str(value), "unspecified"), value
        elif is_name(key) and key[0] != "_" and key not in _ACTED_ON and _is_plain(value):
            plain[key] = storable_text(value) if isinstance(value, str) else value
        else:
            others[key] = value
    for key, value in others.items():
        try:
            _tagged([key, value])
        except (TypeError, RecursionError):
            raise ValueError(
                f"the attribute {key} of {owner} is a {type(value).__name__} that cannot be stored. "
                "Make it text, numbers, dates, or lists and dicts of them"
            ) from None
    return plain | ({OTHER_ATTRS: json.dumps(_tagged(others))} if others else {})


def restored_attrs(stored: Mapping[Any, Any]) -> dict[Any, Any]:
    """What was given to `storable_attrs`."""
    attrs = {key: value.item() if isinstance(value, np.number) else value for key, value in stored.items()}
    others: dict[Any, Any] = json.loads(attrs.pop(OTHER_ATTRS, "{}"), object_hook=_untagged)
    return attrs | others


def _is_plain(value: Any) -> bool:
    if isinstance(value, int | float | np.number) or type(value) is np.ndarray:
        array = np.asarray(value)
        # xarray reads an array of one number as a scalar.
        is_list = array.ndim == 1 and 1 < array.size <= _MOST_NUMBERS
        return (array.ndim == 0 or is_list) and array.dtype.kind in "iuf"
    return isinstance(value, str)


def _tagged(value: Any) -> Any:
    if isinstance(value, dict) and all(isinstance(key, str) and key != _TYPE for key in value):
        return {key: _tagged(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_tagged(each) for each in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if not isinstance(value, np.ma.MaskedArray | np.longdouble | np.clongdouble):
        for name, (its_type, as_json, _) in _TYPES.items():
            if isinstance(value, its_type):
                return {_TYPE: name, "value": _tagged(as_json(value))}
    raise TypeError(type(value).__name__)


def _untagged(found: dict[str, Any]) -> Any:
    return _TYPES[found[_TYPE]][2](found["value"]) if _TYPE in found else found
