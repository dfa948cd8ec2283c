"""Writes and reads the catalogue of a campaign: one row a run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kelpiex._errors import KelpieError
from kelpiex._layout.catalog import CATALOG, COLUMNS, FILENAME, RAGGED, RUNS
from kelpiex._layout.labelled import labelled
from kelpiex._store.publish import publishing
from kelpiex._store.reader import open_file, read_group
from kelpiex._store.validator import validate
from kelpiex._store.writer import write_file

Scan = dict[str, float | str]
_CSV_START = "\N{BYTE ORDER MARK}result,folder,prefix,status,".encode()


@dataclass
class Row:
    columns: dict[str, Any]  # what is left out, or None, is not given
    files: list[str] = field(default_factory=list)
    hot_pixels: list[tuple[int, int]] = field(default_factory=list)
    scan: Scan = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        value = self.columns.get(name)
        return COLUMNS[name].not_given if value is None else value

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
    write_file(path, CATALOG, {"runs": labelled(RUNS, values, {})}, overwrite=True)


def read_catalog(path: Path) -> list[Row]:
    validate(path)
    with open_file(path) as (file, format):
        if format is not CATALOG:
            raise KelpieError(f"{path} is a results file, not a catalogue. Read it with kx.load.")
        runs = read_group(file["runs"], "runs", CATALOG)

    def lists(dim: str) -> list[list[Any]]:
        entries = list(zip(*(runs[name].values.tolist() for name in RAGGED[dim]), strict=True))
        return [entries[start:stop] for start, stop in pairwise(runs[f"{dim}_offsets"].values)]

    columns = zip(*(runs[name].values for name in COLUMNS), strict=True)
    return [
        Row(
            dict(zip(COLUMNS, values, strict=True)),
            [path for (path,) in files],
            hot_pixels,
            {name: text if np.isnan(number) else number for name, number, text in scan},
        )
        for values, files, hot_pixels, scan in zip(columns, *map(lists, RAGGED), strict=True)
    ]


def load_catalog(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read the catalogue that `kelpiex reprocess` keeps.

    Args:
        path: The output folder, or the `catalog.h5` in it.

    Returns:
        One row a run, sorted by `result`, the path of its results file within the folder. It has
        the run's `status`, `error`, `verdict`, settings and headline figures, a column for each
        scan variable, and the lists `files` and `hot_pixels`. A number that is not given is missing.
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
    for name in dict.fromkeys(name for row in rows for name in row.scan):
        table[name] = [row.scan.get(name, np.nan) for row in rows]
    table["files"] = pd.Series([row.files for row in rows], dtype=object)
    table["hot_pixels"] = pd.Series([row.hot_pixels for row in rows], dtype=object)
    return pd.DataFrame(table)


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
