"""Writes and reads the catalogue of a campaign: one row a run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd

from kelpiex._engine.registry import KINDS
from kelpiex._hdf5.encoding import decode
from kelpiex._hdf5.nodes import Group
from kelpiex._hdf5.publish import publishing
from kelpiex._hdf5.reader import attrs_of, open_file, read_variables
from kelpiex._hdf5.validator import valid_root
from kelpiex._hdf5.writer import write_file
from kelpiex._results.catalog_layout import CATALOG, COLUMNS, FILENAME, LIST_COLUMNS, RAGGED, RUNS
from kelpiex._results.headlines import PLAIN_RATES, Column, as_plain_rate, built_in_columns, free_names
from kelpiex._results.layout import FORMATS
from kelpiex._results.summary import IS_DARK, darkness_of
from kelpiex._schema.labelled import labelled
from kelpiex._util.errors import KelpieError

Scan = dict[str, float | str]
_CSV_START = "\N{BYTE ORDER MARK}result,folder,prefix,status,".encode()


@dataclass
class Row:
    columns: dict[str, Any]  # what is left out, or None, is not given
    files: list[str] = field(default_factory=list)
    hot_pixels: list[tuple[int, int]] = field(default_factory=list)
    scan: Scan = field(default_factory=dict)
    described: dict[str, Column] = field(default_factory=dict)  # the labels of the headline columns
    is_migrated: bool = False  # from an old catalogue, so its results file can give a better row

    def __getitem__(self, name: str) -> Any:
        value = self.columns.get(name)
        if value is not None:
            return value
        return COLUMNS[name].not_given if name in COLUMNS else np.nan

    def ragged(self) -> dict[str, Sequence[tuple[Any, ...]]]:
        """The entries of each list, in the order of its datasets in the layout."""
        return {
            "file": [(path,) for path in self.files],
            "hot_pixel": self.hot_pixels,
            "scan": [(k, np.nan, v) if isinstance(v, str) else (k, v, "") for k, v in self.scan.items()],
        }


def write_catalog(path: Path, rows: Sequence[Row]) -> None:
    """Replaces the whole file, so that no reader or crash meets half a row."""
    values: dict[str, Any] = {name: [row[name] for row in rows] for name in COLUMNS}
    lists = [row.ragged() for row in rows]
    for dim, fields in RAGGED.items():
        values[f"{dim}_offsets"] = np.cumsum([0] + [len(each[dim]) for each in lists])
        for position, name in enumerate(fields):
            values[name] = [entry[position] for each in lists for entry in each[dim]]
    further = _further_columns(rows)
    fields = {
        name: replace(column.field, attrs={**column.field.attrs, "column": own_name})
        for name, (own_name, column, _) in further.items()
    }
    values |= {name: its_values for name, (_, _, its_values) in further.items()}
    layout = replace(RUNS, fields={**RUNS.fields, **fields})
    format = replace(CATALOG, kinds={"runs": layout})
    write_file(path, format, {"runs": labelled(layout, values, {})}, overwrite=True)


def _further_columns(rows: Sequence[Row]) -> dict[str, tuple[str, Column, list[Any]]]:
    """The headlines that the layout does not list: the name in the rows, the labels and the values.

    Values in other units, as another version of a measurement may give, never share a column.
    """
    found: dict[tuple[Any, ...], tuple[str, Column, list[Any]]] = {}
    for number, row in enumerate(rows):
        for name, column in row.described.items():
            if name not in COLUMNS:
                if (key := (name, column.type, column.units)) not in found:
                    found[key] = name, column, [column.field.not_given] * len(rows)
                found[key][2][number] = row.columns.get(name, column.field.not_given)
    named: dict[str, tuple[str, Column, list[Any]]] = {}
    for each in sorted(found.values(), key=lambda each: each[0]):
        named[free_names([each[0]], named)[each[0]]] = each
    return named


def read_catalog(path: Path) -> list[Row]:
    with open_file(path, *FORMATS) as (file, format):
        if format is not CATALOG:
            raise KelpieError(f"{path} is a results file, not a catalogue. Read it with kx.load.")
        group = valid_root(file, format, path).children["runs"]
        runs = read_variables(group, RUNS)
        further = _read_further(group, len(runs["result"]))
        is_old = file.attrs["version"] < CATALOG.version

    def lists(dim: str) -> list[list[Any]]:
        entries = list(zip(*(runs[name].values.tolist() for name in RAGGED[dim]), strict=True))
        return [entries[start:stop] for start, stop in pairwise(runs[f"{dim}_offsets"].values)]

    names = [name for name in COLUMNS if name in runs]
    columns = zip(*(runs[name].values for name in names), strict=True)
    rows = [
        Row(
            dict(zip(names, values, strict=True)),
            [path for (path,) in files],
            hot_pixels,
            {name: text if np.isnan(number) else number for name, number, text in scan},
        )
        for values, files, hot_pixels, scan in zip(columns, *map(lists, RAGGED), strict=True)
    ]
    for name, column, its_values in further:
        for row, value in zip(rows, its_values, strict=True):
            if pd.notna(value) and value != "":
                row.columns[name], row.described[name] = value, column
    if is_old:
        labels = built_in_columns()
        for row in rows:
            _migrate(row, labels)
    return rows


def _migrate(row: Row, labels: dict[str, Column]) -> None:
    """Version 1 gave every run a dark count rate, and held figures that are now corrected."""
    row.is_migrated = True
    kinds = [KINDS[name] for name in row["analyses"].split() if name in KINDS]
    folder = PureWindowsPath(row.files[0] if row.files else "").parent.name
    is_lit = any(kind.display.lighting == "lit" for kind in kinds)
    darkness = darkness_of(
        f"{folder}/{row['prefix']}_", row["program"], row.scan.get(IS_DARK), analysed_for_light=is_lit
    )
    uncorrected = []
    for kind in KINDS.values():
        for stored, headline in kind.display.headlines.items():
            if pd.isna(row[stored]):
                continue
            name, column = stored, labels[stored]
            if darkness != "dark" and stored in PLAIN_RATES:
                name, column = as_plain_rate(stored, column)
            if headline.variable in kind.migration.renamed:
                uncorrected.append(name)
                name = f"{name}_uncorrected"
                column = column._replace(
                    long_name=f"uncorrected {column.long_name}", heading=f"{column.heading}, uncorrected"
                )
            for suffix, its in (("", column), ("_error", column.companion("error"))):
                if name != stored and stored + suffix in row.columns:
                    row.described.pop(stored + suffix, None)
                    row.columns[name + suffix] = row.columns.pop(stored + suffix)
                    row.described[name + suffix] = its
    if uncorrected:
        row.columns["nan_reason"] = (
            f"{', '.join(uncorrected)}: stored: An earlier release wrote this catalogue, which holds the "
            "uncorrected figures. Run kelpiex reprocess again."
        )


def _read_further(group: Group, n_runs: int) -> list[tuple[str, Column, Any]]:
    further = []
    for name, dataset in group.arrays.items():
        if "column" in dataset.attr_names:
            attrs = attrs_of(dataset)
            if dataset.shape != (n_runs,):
                raise ValueError(f"the column {name} does not have one value for each run")
            column = Column.from_attrs(attrs)
            further.append((attrs["column"], column, decode(column.field, dataset)))
    return further


def load_catalog(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read the catalogue that `kelpiex reprocess` keeps.

    Args:
        path: The output folder, or the `catalog.h5` in it.

    Returns:
        One row a run, sorted by `result`, the path of its results file within the folder. It has
        the run's `status`, `error`, `verdict`, settings and headline figures, a column for each
        scan variable, and the lists `files` and `hot_pixels`. A number that is not given is missing.
        Only a run that is known to be dark has `median_dcr` and `mean_dcr`; the others have `median_rate`
        and `mean_rate`. `nan_reason` says why a figure is NaN, and `<name>_lower` or `_upper` is its bound.
        Each scalar of your own measurements is a column `<measurement>_<variable>`.

    Examples:
        >>> runs = kx.load_catalog("demo/results")
        >>> print(runs.status.unique().tolist(), "median_dcr" in runs)
        ['done'] True
    """
    file = Path(path).expanduser()
    rows = sorted(read_catalog(file / FILENAME if file.is_dir() else file), key=lambda row: row["result"])
    table: dict[str, Any] = {}
    for name, spec in COLUMNS.items():
        values = np.array([row[name] for row in rows], spec.dtype)
        if isinstance(spec.type, tuple):
            table[name] = pd.Categorical([label or None for label in values], spec.type, ordered=True)
        elif spec.type == "int64":
            table[name] = pd.arrays.IntegerArray(values, values == spec.not_given)
        else:
            table[name] = pd.to_datetime(values, utc=True) if spec.type == "time" else values
    variables = dict.fromkeys(name for row in rows for name in row.scan)
    further, labels = _further_columns(rows), {}
    # A scan variable keeps its name, since the recipe may be older than the column.
    for stored, name in free_names(further, variables).items():
        _, column, its_values = further[stored]
        values = np.array(its_values, column.field.dtype)
        table[name] = pd.to_datetime(values, utc=True) if column.type == "time" else values
        labels[name] = column._asdict()
    for name in variables:
        table[name] = [row.scan.get(name, np.nan) for row in rows]
    table["files"] = pd.Series([row.files for row in rows], dtype=object)
    table["hot_pixels"] = pd.Series([row.hot_pixels for row in rows], dtype=object)
    runs = pd.DataFrame(table)
    runs.attrs = {"headlines": labels, "folder": str((file if file.is_dir() else file.parent).absolute())}
    return runs


def headline_columns(runs: pd.DataFrame) -> dict[str, Column]:
    """The labels of the headline columns in a table from `load_catalog`, errors included."""
    columns = {name: column for name, column in built_in_columns().items() if name in COLUMNS}
    columns |= {
        f"{name}_error": each.companion("error")
        for name, each in columns.items()
        if f"{name}_error" in COLUMNS
    }
    columns |= {name: Column(**labels) for name, labels in runs.attrs.get("headlines", {}).items()}
    return {name: column for name, column in columns.items() if name in runs}


def scan_variables(runs: pd.DataFrame) -> list[str]:
    """The columns that a recipe, or the user, added to such a table."""
    ours = {*COLUMNS, *LIST_COLUMNS, *runs.attrs.get("headlines", {})}
    return [name for name in runs if name not in ours]


def require_own_csv(path: Path) -> None:
    if not path.exists():
        return
    if path.is_file() and os.access(path, os.R_OK):
        with open(path, "rb") as stream:
            if stream.read(len(_CSV_START)) in (_CSV_START, b""):
                return
    raise KelpieError(f"{path} is no exported catalogue, and is left alone. Choose another --csv.")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """For spreadsheets: without the list of files, which outgrows a cell, and with no formulas."""
    require_own_csv(path)
    shown = table.drop(columns="files").astype(object).map(_as_text)
    with publishing(path, overwrite=True) as partial:
        shown.to_csv(partial, index=False, encoding="utf-8-sig")


def _as_text(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
