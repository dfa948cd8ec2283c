"""The headline values of results: the single numbers that the catalogue and the report show."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from kelpiex._engine.kind import Kind
from kelpiex._results.catalog_layout import COLUMNS, RESERVED, RUN
from kelpiex._results.layout import RESULTS, kind_of
from kelpiex._schema.reasons import reasons_of
from kelpiex._schema.shared import CHECKED
from kelpiex._schema.spec import Field, Type, storable_text
from kelpiex._style.style import capitalised, short, with_error

_TYPES: dict[str, Type] = {**dict.fromkeys("biufm", "float64"), **dict.fromkeys("OUT", "text"), "M": "time"}
_COMPANIONS = {"error": "error", "lower": "lower bound", "upper": "upper bound"}
# What a dark count rate is called where the run is not known to be dark: its column, heading and long name.
PLAIN_RATES = {
    "median_dcr": ("median_rate", "Median rate", "median count rate"),
    "mean_dcr": ("mean_rate", "Mean rate", "mean count rate"),
}


class Column(NamedTuple):
    """How a headline value is labelled. Its error and bounds are `<name>_error`, `_lower` and `_upper`."""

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

    def companion(self, suffix: str) -> "Column":
        """The labels of its error or of a bound."""
        what = _COMPANIONS[suffix]
        return Column(f"{what} of the {self.long_name}", self.units, f"{self.heading} {what}", self.percent)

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
    # These three belong to a value that is NaN.
    lower: float = math.nan
    upper: float = math.nan
    reasons: tuple[str, ...] = ()  # lines of the result's `nan_reason`

    @property
    def is_known(self) -> bool:
        return bool(pd.notna(self.value) and self.value != "")

    @property
    def is_bound(self) -> bool:
        return math.isfinite(self.lower) or math.isfinite(self.upper)

    @property
    def is_worth_showing(self) -> bool:
        """A NaN without a bound or a cause is a value that does not apply."""
        return self.is_known or self.is_bound or bool(self.reasons)

    @property
    def remark(self) -> str:
        """The few words that stand beside it: its qualifier, or the topics of the causes of a NaN."""
        if self.is_known:
            return self.qualifier
        topics = (line.partition(":")[0].replace("_", " ") for line in self.reasons)
        return ", ".join(dict.fromkeys(f"cause: {topic}" for topic in topics))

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
        if not self.is_known:
            lower, upper = (short(each * self._factor) for each in (self.lower, self.upper))
            if math.isfinite(self.lower):
                return f"{lower} to {upper}" if math.isfinite(self.upper) else f"at least {lower}"
            return f"at most {upper}" if math.isfinite(self.upper) else "NaN"
        if self.number is None:
            return str(self.value)
        if self.error and self.error > 0:
            return with_error(self.number, self.error * self._factor)
        is_count = self.number.is_integer() and abs(self.number) < 1e15
        return f"{self.number:,.0f}" if is_count else short(self.number)

    @property
    def text_with_units(self) -> str:
        if not (self.is_known or self.is_bound):
            return self.text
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
            names = {*built_in_columns(), *found}
            companions = {f"{name}_{suffix}" for name in names for suffix in _COMPANIONS}
            offered = _of_own(group, result, RESERVED | names | companions)
        for name, value in offered:
            found.setdefault(name, []).append(value)
    known = {name: [each for each in values if each.is_known] for name, values in found.items()}
    return {
        name: (values or found[name])[-1]
        for name, values in known.items()
        if len({each.value for each in values}) <= 1
    }


def as_plain_rate(name: str, column: Column) -> tuple[str, Column]:
    """The name and labels of one of the `PLAIN_RATES`, without the claim that the run was dark."""
    plain_name, heading, long_name = PLAIN_RATES[name]
    return plain_name, column._replace(heading=heading, long_name=long_name)


def as_columns(values: Mapping[str, Value]) -> tuple[dict[str, Any], dict[str, Column]]:
    """The cells of a catalogue's row, and their labels. `from_columns` is the way back."""
    cells, columns = {}, {}
    explained: dict[str, list[str]] = {}
    for name, value in values.items():
        cells[name], columns[name] = value.value, value.column
        companions = {"error": value.error} | {
            side: bound for side in ("lower", "upper") if math.isfinite(bound := getattr(value, side))
        }
        for suffix, number in companions.items():
            if number is not None:
                cells[f"{name}_{suffix}"], columns[f"{name}_{suffix}"] = (
                    number,
                    value.column.companion(suffix),
                )
        for reason in value.reasons:
            explained.setdefault(reason, []).append(name)
    lines = (f"{', '.join(names)}: {reason}" for reason, names in explained.items())
    return cells | {"nan_reason": "\n".join(lines)}, columns


def from_columns(cells: Mapping[str, Any], name: str, column: Column) -> Value:
    """One value of a catalogue's row, with its error, its bounds and the causes of a NaN."""
    error, lower, upper = (float(cells.get(f"{name}_{suffix}", math.nan)) for suffix in _COMPANIONS)
    lines = (line.partition(": ") for line in cells.get("nan_reason", "").splitlines())
    reasons = tuple(reason for names, _, reason in lines if name in names.split(", "))
    return Value(cells.get(name, math.nan), column, error=error, lower=lower, upper=upper, reasons=reasons)


def built_in_columns() -> dict[str, Column]:
    """Of every kind, in the order of the kinds."""
    kinds = (kind for kind in RESULTS.kinds.values() if isinstance(kind, Kind))
    columns = {name: _column(kind, name) for kind in kinds for name in kind.display.headlines}
    return columns | dict(as_plain_rate(name, columns[name]) for name in PLAIN_RATES)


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
    type = "text" if field.type == "text" or isinstance(field.type, tuple) else "float64"
    return Column(long_name, field.units, headline.heading, headline.percent, headline.scanned, type)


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
            yield name, value if value.is_known else _with_cause(value, result, headline.variable)


def _with_cause(value: Value, result: xr.Dataset, variable: str) -> Value:
    """Of the result's reasons, those that name the variable count, or else all."""
    reasons = reasons_of(result)
    naming = [line for line in reasons if re.search(rf"\b{variable}\b", line)]
    lower, upper = (_scalar(result, f"{variable}_{side}") for side in ("lower", "upper"))
    return value._replace(
        lower=math.nan if lower is None else lower,
        upper=math.nan if upper is None else upper,
        reasons=tuple(naming or reasons),
    )


def _of_own(group: str, result: xr.Dataset, taken: Collection[str]) -> Iterator[tuple[str, Value]]:
    scalars = {
        f"{group}_{name}".replace("/", "_"): values
        for name, values in result.data_vars.items()
        if not values.ndim and values.dtype.kind in _TYPES and name not in CHECKED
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
            value = Value(_plain(values.values), columns[name], group, errors.get(name), topic=group)
            yield names[name], value if value.is_known else value._replace(reasons=tuple(reasons_of(result)))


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
