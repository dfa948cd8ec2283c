"""The scalars of a results file that stand in the catalogue and the report."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._engine.kind import Kind
from kelpiex._results.catalog_layout import COLUMNS, RESERVED, RUN
from kelpiex._results.layout import RESULTS
from kelpiex._schema.spec import Field, Type, storable_text

_TYPES: dict[str, Type] = {**dict.fromkeys("biufm", "float64"), **dict.fromkeys("OUT", "text"), "M": "time"}


class Column(NamedTuple):
    """How a headline value is labelled. Its error is a column of its own, named `<name>_error`."""

    long_name: str
    units: str | None
    heading: str  # short, and without the units
    percent: bool = False  # it is stored as a share, and shown in per cent
    scanned: bool = False  # the report draws it against the settings that vary
    type: Type = "float64"

    @property
    def field(self) -> Field:
        """As the catalogue stores it, so that it can be read without the code that made it."""
        flags = {name: "yes" for name in ("percent", "scanned") if getattr(self, name)}
        attrs = {"heading": self.heading, "type": str(self.type), **flags}
        return Field(self.type, RUN, self.long_name, self.units, optional="alone", attrs=attrs)

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> "Column":
        labels = attrs.get("long_name", ""), attrs.get("units"), attrs["heading"]
        return cls(*labels, "percent" in attrs, "scanned" in attrs, attrs["type"])


def headlines(groups: Mapping[str, xr.Dataset]) -> tuple[dict[str, Any], dict[str, Column]]:
    """The values of a file's groups, and their columns, both by the column's name.

    A built-in result gives the `headlines` of its kind, and any other all its scalars. A value is left
    out if it is not given, or if two groups differ on it: a file of `kx.save` may hold several runs.
    """
    columns: dict[str, Column] = {}
    found: dict[str, set[Any]] = {}
    for group, result in groups.items():
        kind = RESULTS.kind_of(result.attrs)
        if isinstance(kind, Kind):
            offered = list(_of_kind(kind, result))
        else:
            offered = list(_of_own(group, result, {*RESERVED, *built_in_columns(), *columns}))
        for name, variable, column in offered:
            if variable in result.variables and not result.variables[variable].ndim:
                columns[name] = column
                value = _plain(result.variables[variable].values)
                if pd.notna(value) and value != "":
                    found.setdefault(name, set()).add(value)
    return {name: values.pop() for name, values in found.items() if len(values) == 1}, columns


def built_in_columns() -> dict[str, Column]:
    """Of every kind, in the order of the kinds."""
    kinds = (kind for kind in RESULTS.kinds.values() if isinstance(kind, Kind))
    return {name: column for kind in kinds for name, _, column in _of_kind(kind)}


def free_names(names: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """A name that is taken gets `other_` in front. A value and its error keep matching names."""
    free: dict[str, str] = {}
    for name in sorted(names):
        if name not in free:
            together, prefix = [each for each in (name, f"{name}_error") if each in names], ""
            while any(prefix + each in taken or (prefix and prefix + each in names) for each in together):
                prefix += "other_"
            free |= {each: prefix + each for each in together}
    return free


def _of_kind(kind: Kind, result: xr.Dataset | None = None) -> Iterator[tuple[str, str, Column]]:
    for name, (variable, heading, percent, scanned, *_) in kind.display.headlines.items():
        if result is not None and not kind.display.headlines[name].suits(result):
            continue
        field = kind.fields[variable]
        long_name = COLUMNS.get(name, field).long_name
        yield name, variable, Column(long_name, field.units, heading, percent, scanned)
        if f"{variable}_error" in kind.fields:
            error = Column(f"error of the {long_name}", field.units, f"{heading} error", percent)
            yield f"{name}_error", f"{variable}_error", error


def _of_own(group: str, result: xr.Dataset, taken: Collection[str]) -> Iterator[tuple[str, str, Column]]:
    scalars = {
        f"{group}_{name}".replace("/", "_"): values
        for name, values in result.data_vars.items()
        if not values.ndim and values.dtype.kind in _TYPES
    }
    names = free_names(scalars, taken)
    for name, values in scalars.items():
        type = _TYPES[values.dtype.kind]
        units = "s" if values.dtype.kind == "m" else storable_text(values.attrs.get("units", "")) or None
        long_name = storable_text(values.attrs.get("long_name", name))
        is_error = name.endswith("_error") and name.removesuffix("_error") in scalars
        scanned = type == "float64" and not is_error
        yield names[name], str(values.name), Column(long_name, units, name, False, scanned, type)


def _plain(value: Any) -> Any:
    if value.dtype.kind == "m":
        return float(value / np.timedelta64(1, "s"))
    if value.dtype.kind == "M":
        return value[()]
    return float(value) if value.dtype.kind in "biuf" else str(value.item())
