"""Chooses the runs of a scan, and refuses those that were not taken and analysed alike."""

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from numbers import Real
from pathlib import Path, PurePosixPath
from textwrap import shorten
from typing import Any, TypeAlias

import pandas as pd
import xarray as xr

from kelpiex._camera.names import matches
from kelpiex._camera.settings import is_close
from kelpiex._results.catalog import load_catalog, scan_variables
from kelpiex._results.catalog_layout import FILENAME, LIST_COLUMNS, original_name
from kelpiex._scans.stored import NoSuchResult, StoredResult
from kelpiex._schema.provenance import OWN_RUN
from kelpiex._schema.reasons import FAULTS
from kelpiex._schema.shared import SETTINGS
from kelpiex._schema.spec import MEASUREMENT_VERSION
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.progress import progress_bar

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
# These tell runs apart without changing a result.
_MAY_DIFFER = ("run_number", "start_time")
_WITH_THE_SHUTTER = ("frame_period_s", "frame_overhead_s")
_NAME_OF_A_RUN = re.compile("<[^<>]*>")  # as the options of a user's measurement show it


@dataclass(eq=False)
class Run:
    name: str  # of its results file, within the folder
    columns: dict[str, Any]  # those of its row in the catalogue that have a value
    conditions: dict[str, Any]  # all that must be the same along a scan, unless `by` names it
    stored: StoredResult | None = None
    problems: list[str] = field(default_factory=list)  # why it gives no values, as lines of `nan_reason`

    def value(self, name: str) -> Any:
        """None if it is not given."""
        return self.columns.get(name, self.conditions.get(name))


@dataclass
class Selection:
    folder: Path
    runs: list[Run]
    examples: list[xr.Dataset]  # a whole result for each set of datasets that occurs
    notes: list[str]


def select_runs(
    source: Source, result: str, by: Sequence[str], match: Sequence[str], ignore: Collection[str]
) -> Selection:
    folder, runs = _listed(source)
    everything = [run.name.removesuffix(".h5") for run in runs]
    for pattern in match:
        if not any(_is_matched(run, pattern) for run in runs):
            like = first_few(get_close_matches(pattern, everything, 3, 0))
            raise KelpieError(f"{folder}: match={pattern!r} matches no run. Runs have names like {like}.")
    runs = [run for run in runs if not match or any(_is_matched(run, pattern) for pattern in match)]

    notes = []
    if replaced := [run for run in runs if original_name(run.name)]:
        notes.append(f"{_names(replaced)}: left out, since a later run has taken its name.")
        runs = [run for run in runs if run not in replaced]
    # A name that the catalogue lacks may be a parameter, which only the files tell.
    listed = [name for name in by if any(name in run.columns for run in runs)]
    opened = [run for run in runs if all(name in run.columns for name in listed)]
    examples = _open(opened, folder, result, by)
    placed = [run for run in opened if all(run.value(name) is not None for name in by)]
    if not any(run.stored for run in placed):
        known = sorted({name for run in runs for name, value in run.conditions.items() if value is not None})
        lacking = [name for name in by if name not in (*listed, *known)] or by
        raise KelpieError(
            f"{folder}: no run with a result {result} has a value of {' and '.join(lacking)}. Choose from "
            f"{first_few(known, 20)}, or give the runs scan variables in the recipe."
        )
    if unplaced := set(runs) - set(placed):
        names = _names([run for run in runs if run in unplaced])
        notes.append(f"{names}: left out, for want of a value of {' or '.join(by)}.")

    found = [run for run in placed if run.stored]
    # The frame period follows the shutter.
    same = _require_alike(folder, found, by, [*ignore, *_WITH_THE_SHUTTER * ("shutter_s" in (*by, *ignore))])
    # A run without the result is a gap in this scan if nothing tells that it belongs to another.
    gaps = [
        run
        for run in placed
        if not run.stored
        and all(is_close(same.get(k, v), v) for k, v in run.conditions.items() if v is not None)
    ]
    forms = dict.fromkeys(run.stored.form for run in found if run.stored)
    return Selection(folder, found + gaps, [examples[form] for form in forms], notes)


def _names(runs: Sequence[Run]) -> str:
    return first_few([run.name for run in runs], 3)


def _is_matched(run: Run, pattern: str) -> bool:
    """As a recipe names the run, or by its results file, whose name may end in the first file's number."""
    stem = "_".join(run.columns[key] for key in ("prefix", "program") if key in run.columns)
    names = run.name, run.name.removesuffix(".h5"), str(PurePosixPath(run.name).parent / stem)
    return any(matches(pattern, name) for name in names)


def _listed(source: Source) -> tuple[Path, list[Run]]:
    if isinstance(source, pd.DataFrame):
        if "folder" not in source.attrs or "result" not in source:
            raise KelpieError(
                "This table does not tell where its results are. Pass their folder, or rows of the table "
                'from kx.load_catalog. After a merge, set table.attrs["folder"] again.'
            )
        folder, table = Path(source.attrs["folder"]), source
    else:
        path = Path(source).expanduser().absolute()
        folder = path if path.is_dir() else path.parent
        if path.is_dir() and not (path / FILENAME).exists():
            names = [each.relative_to(path).as_posix() for each in sorted(path.rglob("[!.]*.h5"))]
            return _some(folder, [Run(name, {}, {}) for name in names])
        table = load_catalog(path)
    own = [name for name in scan_variables(table) if not str(name).endswith("_error")]
    runs = []
    for row in table.drop(columns=list(LIST_COLUMNS), errors="ignore").to_dict("records"):
        columns = {name: value for name, each in row.items() if (value := _given(each)) is not None}
        runs.append(Run(row["result"], columns, {name: columns.get(name) for name in (*own, *SETTINGS)}))
    return _some(folder, runs)


def _some(folder: Path, runs: list[Run]) -> tuple[Path, list[Run]]:
    if not runs:
        raise KelpieError(f"No results of {folder} are given. Name the output folder of reprocess.")
    return folder, runs


def _given(value: Any) -> Any:
    if isinstance(value, pd.Timestamp):
        return value.to_datetime64()
    if pd.api.types.is_list_like(value):
        return str(value)
    return None if pd.isna(value) or value == "" else value


def _open(runs: Sequence[Run], folder: Path, result: str, by: Sequence[str]) -> dict[Any, xr.Dataset]:
    examples: dict[Any, xr.Dataset] = {}
    others: dict[str, None] = {}
    with progress_bar("Opening", len(runs), "run", iterable=runs) as each:
        for run in each:
            if run.columns.get("status") == "failed":
                run.problems = [f"run: {run.name} was not processed. {_line(run.columns.get('error', ''))}"]
                continue
            try:
                may_fail = run.columns.get("verdict", "fail") == "fail"
                run.stored = stored = StoredResult(folder / run.name, result, examples, may_fail=may_fail)
            except KelpieError as error:
                is_absent = isinstance(error, NoSuchResult)
                others |= dict.fromkeys(error.names if isinstance(error, NoSuchResult) else ())
                run.problems = [f"run: {run.name} has no result {result}." if is_absent else f"file: {error}"]
                continue
            run.conditions = (run.conditions or stored.scan) | dict(_conditions(stored))
            run.problems = [f"checks: {run.name}: {line}" for line in stored.failures]
            run.problems += [line for line in stored.reasons if line.partition(":")[0] in FAULTS]
    if runs and not examples:
        cause = (
            f"They hold {first_few(list(others), 20)}." if others else runs[0].problems[0].partition(" ")[2]
        )
        raise KelpieError(f"{folder}: no run with {' and '.join(by)} has a result {result!r}. {cause}")
    return examples


def _line(text: str) -> str:
    return " ".join(text.split())


def _conditions(stored: StoredResult) -> Iterator[tuple[str, Any]]:
    record, attrs = stored.provenance, stored.attrs
    yield from ((name, _given(value)) for name, value in stored.parameters.items())
    yield "analysis", attrs.get("analysis")
    yield "mask", " ".join(f"{row},{col}" for row, col in stored.masked) or None
    yield "filters", " ".join(record.filters) or None
    yield "inputs", " and ".join(sorted({each.role for each in record.inputs} - {OWN_RUN})) or None
    if MEASUREMENT_VERSION in attrs:
        yield MEASUREMENT_VERSION, attrs[MEASUREMENT_VERSION]
        yield "options", _NAME_OF_A_RUN.sub("<a run>", str(attrs.get("options", "")))


def _require_alike(
    folder: Path, runs: Sequence[Run], by: Sequence[str], ignore: Collection[str]
) -> Mapping[str, Any]:
    """Returns the conditions that the runs share."""
    first, same, differences = runs[0], {}, {}
    for name in dict.fromkeys(name for run in runs for name in run.conditions):
        values = [run.conditions.get(name) for run in runs]
        other = next((n for n, value in enumerate(values) if not is_close(values[0], value)), None)
        if name in (*by, *ignore, *_MAY_DIFFER):
            continue
        if other is None:
            same[name] = values[0]
        elif not any(_is_same_quantity(values, [run.value(each) for run in runs]) for each in by):
            shown = ["not given" if each is None else _shown(each) for each in (values[0], values[other])]
            differences[name] = f"{name} is {shown[0]} in {first.name} and {shown[1]} in {runs[other].name}"
    if differences:
        raise KelpieError(
            f"{folder}: these runs are not one scan: {first_few(list(differences.values()), 4, '; ')}. Add "
            f"what was scanned to by, or choose runs with match. If {next(iter(differences))} does not "
            "matter, name it in ignore."
        )
    return same


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else shorten(repr(value), 100, placeholder=" …")


def _is_same_quantity(values: Sequence[Any], others: Sequence[Any]) -> bool:
    """The bias is often there twice, from the metadata and from the names. The units may differ."""
    both = [(a, b) for a, b in zip(values, others, strict=True) if a is not None]
    if not all(isinstance(each, Real) for pair in both for each in pair):
        return False
    ratio = next((abs(a / b) for a, b in both if a and b), 1)
    factor = 1000.0 ** round(math.log10(ratio) / 3)
    return len(both) > 1 and all(is_close(float(a), factor * b) for a, b in both)
