"""The records that describe a format: its kinds of group, and their datasets."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

# NumPy's name of a number or "bool"; "text"; "time", which is datetime64 in memory and ISO 8601 text in a
# file; or a tuple of labels, which is an HDF5 enum.
Type = str | tuple[str, ...]
PARAMETERS = "parameters"
# A group's attribute that repeats its parameters, for a reader who opens the group without its child.
PARAMETER_VALUES = "parameter_values"
# The attribute in which a Dataset of no known kind describes its variables.
DESCRIPTION = "kelpiex_layout"
# A group repeats its file's version in this attribute, for a reader who opens it alone. Version 1 did not.
GROUP_VERSION = "kelpiex_format_version"
# Only the results of users' measurements have this attribute.
MEASUREMENT_VERSION = "measurement_version"

_NOT_GIVEN = {"i": -1, "u": 0, "f": np.nan, "c": np.nan, "b": False, "M": np.datetime64("NaT", "ns"), "O": ""}


class Counting(NamedTuple):
    """How a variable rests on counts: it is `step * (n - background)`, and n has Poisson noise.

    A fit needs this to know the noise at a value that was not measured. Each entry is a number or a
    DataArray. Where the noise is not quite Poisson, `step` is the variance over the value.
    """

    step: Any
    background: Any = 0.0  # the counts that were taken off
    background_variance: Any = 0.0
    # The factor that makes the variable a counter's rate in the open shutter. NaN if there is none.
    per_open_second: Any = np.nan
    is_total: bool = False  # it grows with the length of a run


@dataclass(frozen=True)
class Field:
    """One dataset."""

    type: Type
    dims: tuple[str, ...]
    long_name: str
    units: str | None = None
    role: Literal["data", "coordinate", "parameter"] = "data"
    optional: str | None = None  # fields of one label are all there or all absent
    leading: str | None = None  # a dimension that may stand before `dims`
    offsets: tuple[str, str] | None = None  # the dimensions of the records and of their flat rows
    adds: bool = False  # over runs, so that pooling sums it
    # It gets a result, or a scan of results, so it must use labelled arithmetic.
    counting: Callable[[xr.Dataset], Counting] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_essential(self) -> bool:
        """Whether a group is useless without it, so that "not given" cannot stand in for it."""
        return not self.optional and (self.adds or self.role == "coordinate")

    @property
    def dtype(self) -> np.dtype[Any]:
        """In memory, where text and enum labels are Python strings."""
        if isinstance(self.type, tuple) or self.type == "text":
            return np.dtype(object)
        return np.dtype("datetime64[ns]" if self.type == "time" else self.type)

    @property
    def not_given(self) -> Any:
        return _NOT_GIVEN[self.dtype.kind]

    @property
    def labels(self) -> dict[str, Any]:
        stated = {"long_name": self.long_name, "units": self.units}
        return {key: text for key, text in stated.items() if text} | dict(self.attrs)

    def path(self, name: str) -> str:
        return f"{PARAMETERS}/{name}" if self.role == "parameter" else name


@dataclass(frozen=True, kw_only=True)
class Migration:
    """How a group that was stored in version 1 of its format becomes one of today's.

    The group is read as the file holds it, and then:

    1. Its variables are `renamed`, all at once. A stored value that is now corrected becomes
       `<name>_uncorrected`. A name that the group lacks is passed over.
    2. `derive` gets that Dataset and returns, by name, the variables that follow from it. It leaves the
       stored values alone. It may return a Dataset, whose attributes then count too.
    3. A variable that the layout requires and that is still absent is filled with "not given" (NaN).
    """

    renamed: Mapping[str, str] = field(default_factory=dict)
    derive: Callable[[xr.Dataset], Mapping[Any, Any]] | None = None


@dataclass(frozen=True, eq=False)
class Layout:
    """One sort of group, such as a hitmap.

    A relation is a statement and its test. The test gets the first entries of each variable in a Dataset
    without indexes, so it selects by position.
    """

    name: str
    fields: Mapping[str, Field]
    relations: Mapping[str, Callable[[xr.Dataset], Any]] = field(default_factory=dict)
    appended: bool = False
    attrs: Mapping[str, Any] = field(default_factory=dict)  # of the group
    migration: Migration = Migration()

    def in_version_1(self, paths: Collection[str]) -> "Layout":
        """The layout of an old group that holds these datasets: today's fields, under their stored names."""
        fields = {}
        for path in paths:
            parent, _, name = path.rpartition("/")
            if now := self.fields.get(self.migration.renamed.get(name, name)):
                role: Any = "parameter" if parent else "data" if now.role == "parameter" else now.role
                fields[name] = replace(now, role=role, optional=None)
        return Layout(self.name, fields)


# The kinds of result, by name. The measurements are a layer above this one, and their registry adds itself.
RESULT_KINDS: ChainMap[str, Any] = ChainMap()


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    kinds: Mapping[str, Layout]
    migrates: bool = False  # an old version is read by its kinds' migrations, and need not fit their fields

    def kind_of(self, attrs: Mapping[Any, Any]) -> Layout | None:
        """By a group's attributes. A user's measurement stays one if a later kind takes its name."""
        name = attrs.get("analysis")
        return self.kinds.get(name) if isinstance(name, str) and MEASUREMENT_VERSION not in attrs else None


def coordinate(
    type: Type, dims: tuple[str, ...], long_name: str, units: str | None = None, **more: Any
) -> Field:
    return Field(type, dims, long_name, units, role="coordinate", **more)


def parameter(type: Type, long_name: str, units: str | None = None, **more: Any) -> Field:
    return Field(type, (), long_name, units, role="parameter", **more)


def is_name(name: object) -> bool:
    """Whether HDF5 and netCDF accept it as the name of a group, dataset or attribute."""
    return isinstance(name, str) and name.strip(".") != "" and "/" not in name and name.isprintable()


def storable_text(text: object) -> str:
    """A file name need not be valid Unicode, which HDF5 and pandas demand, and HDF5 text ends at a zero."""
    return str(text).replace("\0", " ").encode(errors="backslashreplace").decode()


def close(stored: xr.DataArray, derived: xr.DataArray) -> bool:
    """Whether a stored value is the derived one, wherever that is finite."""
    sizes = {**stored.sizes, **derived.sizes}
    found, expected = (each.variable.set_dims(sizes).values for each in (stored, derived))
    return bool(((abs(found - expected) <= 1e-9 * abs(expected)) | ~np.isfinite(expected)).all())
