"""The headline values of results: the single numbers that the catalogue and the report show."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._engine.kind import Kind
from kelpiex._results.catalog_layout import COLUMNS, RESERVED, RUN
from kelpiex._results.layout import RESULTS, kind_of
from kelpiex._schema.spec import Field, Type, storable_text
from kelpiex._style.style import capitalised, short, with_error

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

    @property
    def of_error(self) -> "Column":
        return Column(f"error of the {self.long_name}", self.units, f"{self.heading} error", self.percent)

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> "Column":
        labels = attrs.get("long_name", ""), attrs.get("units"), attrs["heading"]
        return cls(*labels, "percent" in attrs, "scanned" in attrs, attrs["type"])


class Value(NamedTuple):
    """A headline value, with all that must be said beside it."""

    value: Any
    column: Column
    group: str = ""  # of the results file
    error: float | None = None  # None where the result has no such variable
    topic: str = ""  # the heading under which the report's summary shows it
    meaning: str = ""
    qualifier: str = ""
    calibrated: bool = False
    needs_dark: bool = False

    @property
    def is_known(self) -> bool:
        return bool(pd.notna(self.value) and self.value != "")

    @property
    def number(self) -> float | None:
        """In the units shown. None for text, dates and what is not known."""
        is_number = isinstance(self.value, float) and self.is_known
        return self.value * self._factor if is_number else None

    @property
    def units(self) -> str:
        return "%" if self.column.percent else self.column.units or ""

    @property
    def text(self) -> str:
        if self.number is None:
            return str(self.value)
        if self.error and self.error > 0:
            return with_error(self.number, self.error * self._factor)
        is_count = self.number.is_integer() and abs(self.number) < 1e15
        return f"{self.number:,.0f}" if is_count else short(self.number)

    @property
    def text_with_units(self) -> str:
        return f"{self.text} {self.units.removeprefix('1') if self.units[:2] == '1/' else self.units}".strip()

    @property
    def _factor(self) -> int:
        return 100 if self.column.percent else 1


def headlines(groups: Mapping[str, xr.Dataset]) -> dict[str, Value]:
    """The values of a file's groups, by the name of their column.

    A built-in result gives the `headlines` of its kind, and any other all its scalars. A value is left
    out if two groups differ on it, since a file of `kx.save` may hold several runs.
    """
    found: dict[str, list[Value]] = {}
    for group, result in groups.items():
        if kind := kind_of(result):
            offered = _of_kind(group, result, kind)
        else:
            taken = {name + suffix for name in (*built_in_columns(), *found) for suffix in ("", "_error")}
            offered = _of_own(group, result, RESERVED | taken)
        for name, value in offered:
            found.setdefault(name, []).append(value)
    known = {name: [each for each in values if each.is_known] for name, values in found.items()}
    return {
        name: (values or found[name])[-1]
        for name, values in known.items()
        if len({each.value for each in values}) <= 1
    }


def as_columns(values: Mapping[str, Value]) -> tuple[dict[str, Any], dict[str, Column]]:
    """The cells of a catalogue's row, and their labels. An error has a column of its own."""
    cells, columns = {}, {}
    for name, value in values.items():
        cells[name], columns[name] = value.value, value.column
        if value.error is not None:
            cells[f"{name}_error"], columns[f"{name}_error"] = value.error, value.column.of_error
    return cells, columns


def built_in_columns() -> dict[str, Column]:
    """Of every kind, in the order of the kinds."""
    kinds = (kind for kind in RESULTS.kinds.values() if isinstance(kind, Kind))
    return {name: _column(kind, name) for kind in kinds for name in kind.display.headlines}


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


def _column(kind: Kind, name: str) -> Column:
    headline = kind.display.headlines[name]
    field = kind.fields[headline.variable]
    long_name = COLUMNS.get(name, field).long_name
    return Column(long_name, field.units, headline.heading, headline.percent, headline.scanned)


def _of_kind(group: str, result: xr.Dataset, kind: Kind) -> Iterator[tuple[str, Value]]:
    for name, headline in kind.display.headlines.items():
        if headline.suits(result) and (number := _scalar(result, headline.variable)) is not None:
            value = Value(
                number,
                _column(kind, name),
                group,
                error=_scalar(result, f"{headline.variable}_error"),
                topic=kind.display.title or capitalised(kind.name.replace("_", " ")),
                meaning=headline.meaning,
                qualifier=headline.qualifier(result),
                calibrated=bool(_scalar(result, "calibration_id")),
                needs_dark=kind.display.lighting == "dark",
            )
            yield name, value


def _of_own(group: str, result: xr.Dataset, taken: Collection[str]) -> Iterator[tuple[str, Value]]:
    scalars = {
        f"{group}_{name}".replace("/", "_"): values
        for name, values in result.data_vars.items()
        if not values.ndim and values.dtype.kind in _TYPES
    }
    columns = {name: _own_column(name, values) for name, values in scalars.items()}
    errors = {
        name: _plain(scalars[f"{name}_error"].values)
        for name, column in columns.items()
        if (error := columns.get(f"{name}_error")) and error.type == column.type == "float64"
        if error.units in (None, column.units)
    }
    names = free_names(scalars, taken)
    for name, values in scalars.items():
        if not (name.endswith("_error") and name.removesuffix("_error") in errors):
            yield (
                names[name],
                Value(_plain(values.values), columns[name], group, errors.get(name), topic=group),
            )


def _own_column(name: str, values: xr.DataArray) -> Column:
    type = _TYPES[values.dtype.kind]
    units = "s" if values.dtype.kind == "m" else storable_text(values.attrs.get("units", "")) or None
    long_name = storable_text(values.attrs.get("long_name", name))
    return Column(long_name, units, name, scanned=type == "float64", type=type)


def _scalar(result: xr.Dataset, name: str) -> Any:
    """None if the result has no such single value."""
    found = result.variables.get(name)
    return None if found is None or found.ndim else _plain(found.values)


def _plain(value: Any) -> Any:
    if value.dtype.kind == "m":
        return float(value / np.timedelta64(1, "s"))
    if value.dtype.kind == "M":
        return value[()]
    return float(value) if value.dtype.kind in "biuf" else str(value.item())
