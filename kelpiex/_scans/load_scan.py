"""Joins one result of many runs into a lazy Dataset, with a dimension for each scanned variable."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.settings import is_close
from kelpiex._compat.xarray_internals import dataset_of, read_once
from kelpiex._engine.kind import Kind
from kelpiex._engine.pool import pool
from kelpiex._results.layout import kind_of
from kelpiex._scans.runs import Run, Selection, Source, select_runs
from kelpiex._scans.stored import Positions, StoredResult
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import reasons_of
from kelpiex._schema.shared import FILES, PAIRS, SETTINGS
from kelpiex._schema.spec import storable_text
from kelpiex._util.errors import KelpieError, first_few, warn
from kelpiex._util.limits import require_memory

SCAN = "scan"
MOST_POINTS = 1_000_000
_MOST_NOTES = 20
_KEPT_BYTES = 2**27  # of pooled results, so that a further variable need not pool them again
_NO_RUN = "run: No run was taken at this point."
# By the last word of a scan variable's name.
_UNITS = {"c": "°C", "k": "K", "v": "V", "deg": "deg", "rad": "rad", "w": "W", "mw": "mW", "uw": "µW"}
_UNITS |= {"um": "µm", "us": "µs"} | {each: each for each in ("s", "ms", "ns", "ps", "fs", "mm", "nm")}
Place = tuple[int, ...]


def load_scan(
    source: Source,
    result: str,
    *,
    by: str | Sequence[str],
    match: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] = (),
) -> xr.Dataset:
    """Open one result of many runs as one Dataset. Values are read when they are used.

    Results that `reprocess` has set aside as `.earlier-` files are left out.

    Args:
        source: The output folder of `reprocess`, or a folder of files from `kx.save`. Rows of the
            table from `load_catalog` do too, with any columns that you have added.
        result: The name of the result in each file, such as `"dcr"`, or that of your own measurement.
        by: What was scanned: scan variables of the recipe, or settings such as `"bias_voltage_v"`.
            Each becomes a sorted dimension. Runs without a value of each are left out.
        match: Takes only the runs of this name, as a recipe's `match` does, or of any of these names.
        ignore: What may differ between the runs although it was not scanned, such as a serial number.

    Returns:
        The result's variables, with the dimensions of `by` before their own. A point is NaN if it has
        no run, or if its run failed a check, and `nan_reason` says why. Repeats of a point are pooled;
        results that `kx.pool` does not take are averaged. `n_runs`, `run_frames` and `result_file` tell
        what each point rests on.

    Raises:
        KelpieError: The runs differ in something that `by` does not name. The message names it.

    Examples:
        >>> scan = kx.load_scan("demo/results", "dcr", by="bias_voltage_v", match="bias_scan/*")
        >>> scan.dcr.dims, scan.bias_voltage_v.values.tolist()
        (('bias_voltage_v', 'row', 'col'), [19.0, 20.0, 21.0, 22.0, 23.0])
    """
    names, patterns, ignored = _words("by", by), _words("match", match or ()), _words("ignore", ignore)
    if not names or not isinstance(result, str) or not result.strip("./"):
        raise KelpieError('Name a result and what was scanned, as in load_scan(folder, "dcr", by="bias_v").')
    chosen = select_runs(source, result, names, patterns, ignored)
    axes, at = _grid(chosen, names)
    example, shape = chosen.examples[0], tuple(map(len, axes.values()))
    kind = kind_of(example)
    if taken := set(names) & {*example.dims, *example.data_vars}:
        raise KelpieError(
            f"{result} has a variable {taken.pop()} itself. Give the scan variable another name."
        )

    usable = {
        place: [run.stored for run in runs if run.stored and not run.problems] for place, runs in at.items()
    }
    points = _Points({place: its for place, its in usable.items() if its}, shape, kind, example.nbytes)
    stored = [run.stored for run in chosen.runs if run.stored]
    uneven = _uneven_dims(chosen, kind, points.has_repeats)
    variables: dict[Any, xr.Variable] = {n: xr.Variable(n, values, _labels(n)) for n, values in axes.items()}
    dropped = []
    for name, found in example.variables.items():
        if name in (*names, "nan_reason", "reason") or name in FILES:
            continue
        forms = [each.variables[name] for each in chosen.examples if name in each.variables]
        if uneven & set(found.dims) or [each.dims for each in forms] != [found.dims] * len(chosen.examples):
            dropped += [str(name)] * (name in example.data_vars)
        elif name in example.dims or name in PAIRS:
            variables[name] = found.to_base_variable()
        elif name in stored[0].parameters:
            variables[name] = _parameter(str(name), found, at, names, shape)
        else:
            stack = _Stack(
                points, str(name), found.shape, np.result_type(*(np.asarray(each).dtype for each in forms))
            )
            variables[name] = read_once((*names, *map(str, found.dims)), stack, dict(found.attrs))
    record = {name: each for name, each in _record(at, points, names, shape) if name not in variables}

    cautions = list(_cautions(chosen, at, points, dropped))
    remarks = chosen.notes + [f"The runs may differ in {name}, as was asked." for name in ignored]
    if points.has_repeats and not points.can_pool:
        remarks.append(f"Repeats are averaged by their frames, since {result} is no sum.")
    for line in cautions + (chosen.notes if patterns else []):
        warn(f"{chosen.folder}: {line}")
    joined = (
        Provenance.joined(each.provenance for its in points.stored.values() for each in its)
        if points.stored
        else Provenance()
    )
    provenance = replace(
        joined, run=", ".join(patterns) or chosen.folder.name, run_ids=(), notes=joined.notes[:_MOST_NOTES]
    )
    attrs = provenance.noting(*cautions).noting(*remarks, kind="method").attrs()
    attrs |= {
        "analysis": SCAN,
        "scan_of": result,
        "scan_kind": kind.name if kind else "",
        "by": "\n".join(names),
    }
    return dataset_of(variables | record, {*names, *example.coords, *record} - set(example.data_vars), attrs)


def _words(option: str, given: Any) -> list[str]:
    words = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(word, str) for word in words):
        raise KelpieError(f"{option} is {given!r}. Give a name, or a list of names.")
    return list(dict.fromkeys(words))


def _labels(name: str) -> dict[str, Any]:
    if name in SETTINGS:
        return SETTINGS[name].labels
    stem, _, ending = name.rpartition("_")
    if stem and ending.lower() in _UNITS:
        return {"long_name": stem.replace("_", " "), "units": _UNITS[ending.lower()]}
    return {}


def _grid(chosen: Selection, by: Sequence[str]) -> tuple[dict[str, NDArray[Any]], dict[Place, list[Run]]]:
    """The sorted values of each scanned variable, and the runs at each place."""
    axes, positions = {}, []
    for name in by:
        values = [run.value(name) for run in chosen.runs]
        is_ordered = any(all(isinstance(each, type) for each in values) for type in (Real, np.datetime64))
        if not is_ordered:
            values = [f"{each:g}" if isinstance(each, float) else str(each) for each in values]
        labels: list[Any] = []
        position = {}
        for value in sorted(set(values)):
            if not labels or not is_close(labels[-1], value):
                labels.append(value)
            position[value] = len(labels) - 1
        axes[name] = np.array(labels, None if is_ordered else object)
        positions.append([position[value] for value in values])
    if (n_points := math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise KelpieError(
            f"{chosen.folder}: {' and '.join(by)} span {n_points:,} points for {len(chosen.runs):,} runs, "
            f"and a scan has at most {MOST_POINTS:,}. Name in by what was set, and the others in ignore."
        )
    at = defaultdict(list)
    for run, place in zip(chosen.runs, zip(*positions, strict=True), strict=True):
        at[place].append(run)
    return axes, dict(at)


def _uneven_dims(chosen: Selection, kind: Kind | None, has_repeats: bool) -> set[str]:
    """The dimensions that the data chose, and that the runs do not share. Others must be the same."""
    first, *others = (run.stored for run in chosen.runs if run.stored)
    fields = kind.fields.values() if kind else ()
    given = {dim for each in fields if kind and (each.adds or kind.computation.lazy) for dim in each.dims}
    # Pairs of pixels are the user's choice, except in the analysis that searches for them.
    given = given - {"file"} | (set() if kind and kind.choice.provides else set(PAIRS))
    uneven = set(first.axes) - given if has_repeats and kind and kind.computation.derive else set()
    for other in others:
        for name, values in first.axes.items():
            if name in other.axes and not _are_equal(values, other.axes[name]):
                if name in given:
                    remedy = (
                        "the same pixel groups, as by a and b or groups_from"
                        if name in PAIRS
                        else "the same options"
                    )
                    raise KelpieError(
                        f"{first.path} and {other.path} are not one scan: they differ in {name}. "
                        f"Analyse all runs with {remedy}, or choose runs with match."
                    )
                uneven.add("pair" if name in PAIRS else name)
    return uneven


def _are_equal(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return np.array_equal(first, second, equal_nan=first.dtype.kind == second.dtype.kind == "f")


def _parameter(
    name: str, example: xr.Variable, at: Mapping[Place, list[Run]], by: Sequence[str], shape: Place
) -> xr.Variable:
    """A scalar if the runs agree on it, or else that of each point's first run."""
    values = {
        place: run.stored.parameters.get(name)
        for place, runs in at.items()
        for run in runs[::-1]
        if run.stored
    }
    if len(set(map(str, values.values()))) == 1:
        return example
    spread = _blank(shape, example.dtype)
    for place, value in values.items():
        if value is not None:
            spread[place] = (value.removesuffix("Z") or "NaT") if example.dtype.kind == "M" else value
    return xr.Variable(by, spread, example.attrs, fastpath=True)


def _blank(shape: Place, dtype: np.dtype[Any]) -> NDArray[Any]:
    missing = {"b": False, "i": -1, "u": 0, "f": np.nan, "c": np.nan, "M": "NaT", "m": "NaT"}
    return np.full(shape, np.array(missing.get(dtype.kind, ""), dtype), dtype)


def _record(
    at: Mapping[Place, list[Run]], points: "_Points", by: Sequence[str], shape: Place
) -> Iterator[tuple[str, xr.Variable]]:
    """The coordinates that tell what each point rests on."""
    n_runs, n_frames = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    files, reasons = np.full(shape, "", object), np.full(shape, _NO_RUN, object)
    for place, runs in at.items():
        stored = points.stored.get(place, [])
        n_runs[place], frames = len(stored), np.array([each.n_frames for each in stored])
        n_frames[place] = frames.sum() if points.can_pool or not stored else round(_shares(stored) @ frames)
        files[place] = storable_text("\n".join(run.name for run in runs if run.stored in stored))
        lines = [line for each in stored for line in each.reasons]
        if lines and len(stored) > 1 and points.can_pool:
            lines = reasons_of(points.whole(place))  # more frames may have lifted them
        problems = [] if stored else [line for run in runs for line in run.problems]
        reasons[place] = storable_text("\n".join(dict.fromkeys(lines + problems)))
    for name, values, long_name in (
        ("n_runs", n_runs, "runs at this point"),
        ("run_frames", n_frames, "frames behind a sum at this point"),
        ("result_file", files, "results files of this point"),
        ("nan_reason", reasons, "why a value is NaN or only a bound"),
    ):
        yield name, xr.Variable(by, values, {"long_name": long_name}, fastpath=True)


def _cautions(
    chosen: Selection, at: Mapping[Place, list[Run]], points: "_Points", dropped: list[str]
) -> Iterator[str]:
    """What the values themselves do not show."""
    if beside := [run for place in points.stored for run in at[place] if run.problems]:
        cause = beside[0].problems[0].partition(" ")[2]
        yield f"{first_few([run.name for run in beside], 3)}: left out, and the repeats are used. {cause}"
    if dropped:
        yield f"{first_few(dropped)}: left out, since not all runs have them with the same axes."


def _shares(stored: Sequence[StoredResult]) -> NDArray[np.float64]:
    frames = np.array([max(each.n_frames, 1) for each in stored])
    return frames / frames.sum()


class _Points:
    """The stored results at each place of the grid that has any."""

    def __init__(
        self, stored: Mapping[Place, list[StoredResult]], shape: Place, kind: Kind | None, n_bytes: int
    ) -> None:
        self.stored, self.shape = stored, shape
        self.can_pool = bool(kind and kind.computation.derive)
        self.has_repeats = any(len(each) > 1 for each in stored.values())
        self._kept: dict[Place, xr.Dataset] = {}
        self._most_kept = _KEPT_BYTES // max(n_bytes, 1)

    def whole(self, place: Place) -> xr.Dataset:
        if place in self._kept:
            return self._kept[place]
        results = [each.whole() for each in self.stored[place]]
        whole = pool(results) if len(results) > 1 else results[0]
        if len(self._kept) < self._most_kept:
            self._kept[place] = whole
        return whole

    def read(self, place: Place, name: str, positions: Positions, *, is_plain: bool) -> NDArray[Any]:
        stored = self.stored[place]
        if len(stored) > 1 and self.can_pool:
            return np.asarray(self.whole(place).variables[name].values[np.ix_(*positions)])
        parts = []
        for each in stored:
            part = each.read(name, positions) if is_plain else None
            if part is None:
                whole = self.whole(place) if len(stored) == 1 else each.whole()
                part = np.asarray(whole.variables[name].values)[np.ix_(*positions)]
            parts.append(np.asarray(part))
        if len(parts) == 1 or not is_plain:
            return parts[0]
        # Weights from the runs' own errors would favour those that fell low.
        # An error that has a systematic part is shared by the repeats, and does not shrink.
        if name.endswith("_error") and name.replace("_error", "_systematic") not in stored[0].form[1]:
            return np.sqrt(np.tensordot(_shares(stored) ** 2, np.square(parts, dtype=float), 1))
        return np.tensordot(_shares(stored), parts, 1)


class _Stack:
    """One variable at all points, as an array that reads the entries for which it is indexed."""

    def __init__(self, points: _Points, name: str, shape: Place, dtype: np.dtype[Any]) -> None:
        self._points, self._name, self.shape = points, name, points.shape + shape
        has_gaps = len(points.stored) < math.prod(points.shape)
        needs_floats = dtype.kind in "iu" and (has_gaps or (points.has_repeats and not points.can_pool))
        self.dtype = np.dtype(float if needs_floats else object if dtype.kind in "SUT" else dtype)

    def __deepcopy__(self, memo: Any) -> "_Stack":
        return self

    def __getitem__(self, key: tuple[Any, ...]) -> NDArray[Any]:
        picked = [np.arange(size)[each] for size, each in zip(self.shape, key, strict=True)]
        positions = tuple(map(np.atleast_1d, picked))
        shape, n_by = tuple(map(len, positions)), len(self._points.shape)
        remedy = "Select the points or pixels first."
        require_memory(math.prod(shape) * self.dtype.itemsize, f"Reading {self._name} of the scan", remedy)
        values = _blank(shape, self.dtype)
        for index in np.ndindex(shape[:n_by]) if values.size else ():
            place = tuple(int(each[i]) for each, i in zip(positions, index, strict=False))
            if place in self._points.stored:
                is_plain = self.dtype.kind in "biufc"
                values[(*index, ...)] = self._points.read(
                    place, self._name, positions[n_by:], is_plain=is_plain
                )
        return values.reshape([len(each) for each in picked if each.ndim])
