"""Adds up the results of runs that were taken alike, and refuses those that share frames."""

import filecmp
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import FRAME_BYTES
from kelpiex._engine.finished import (
    computed,
    joint_attrs,
    joint_provenance,
    listed,
    names_of,
    require_same,
    variables_of,
)
from kelpiex._engine.measurement import derived, with_notes
from kelpiex._engine.registry import KINDS
from kelpiex._runs.identity import Identity, identity_at
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import faults_of
from kelpiex._util.errors import KelpieError

_MAY_DIFFER = ("run_number", "start_time")


def pool(results: Sequence[xr.Dataset] | Mapping[str, xr.Dataset]) -> xr.Dataset:
    """Add up the counts and frames of several results, and derive rates and errors from the sums.

    Overlapping stretches of one file are refused, even if they took alternate frames. So are results with
    the very same counts, as from a copied folder. Run number and start time may differ.

    Args:
        results: Fresh or loaded results of one analysis that counts, such as `dcr`, `coincidences` or
            `g2`, with the same settings, options and axes. Hitmaps by file are joined along `file`.

    Returns:
        A computed result of the same analysis, as if the runs had been one. A pixel that only some
        results mask keeps the frames of the others.

    Raises:
        KelpieError: The results differ in a setting, an option or an axis, or share frames.

    Examples:
        >>> run = kx.open_run("demo/raw/dark", program="S0C")
        >>> parts = [kx.dcr(run.isel(frame=frames)) for frames in (slice(100), slice(100, 300))]
        >>> int(kx.pool(parts).n_frames.max())
        300
    """
    each = listed(results, "pool", *(name for name, kind in KINDS.items() if kind.computation.derive))
    kind = KINDS[each[0].attrs["analysis"]]
    fields = kind.fields
    # A result of an earlier release lacks what has been added since.
    added_since = [name for name in fields if fields[name].optional and not all(name in one for one in each)]
    added_since = [name for name in added_since if name != "nan_reason"]
    each = [one.drop_vars(added_since, errors="ignore") for one in each]
    first = each[0]
    _require_alike(each, kind.name)
    notes = require_other_frames(each)
    each = computed(each)
    added = [name for name, field in fields.items() if field.adds and name in first]
    require_other_counts(each, added)

    values: dict[str, Any] = variables_of(first, _given(kind.name))
    values |= joint_provenance(each) | {name: _added(each, name) for name in added}
    values["nan_reason"] = "\n".join(faults_of(*each))
    if "masked" in fields:
        n_masked = _added(each, "masked")
        values["masked"] = xr.DataArray(n_masked == len(each))
        if partly := int(((n_masked > 0) & (n_masked < len(each))).sum()):
            notes.append(f"{partly} pixels are masked in some results, and have the frames of the others.")
    # A pixel without frames divides by zero, and rightly becomes NaN.
    with np.errstate(divide="ignore", invalid="ignore"):
        found = derived(kind, values)
    kept = {name: value for name, value in found.values.items() if name in (*first.variables, "nan_reason")}
    attrs = joint_attrs([_without_derived_notes(result) for result in each], *notes)
    return with_notes(kind, found._replace(values=kept), {}, attrs)


def _given(kind: str) -> list[str]:
    """Returns the parameters and axes. Where the shape depends on the data, only the axes of what adds up."""
    fields = KINDS[kind].fields
    given = [field for field in fields.values() if field.adds or KINDS[kind].computation.lazy]
    dims = {dim for field in given for dim in field.dims} - {"file"}
    return [name for name, field in fields.items() if field.role != "data" and set(field.dims) <= dims]


def _without_derived_notes(result: xr.Dataset) -> xr.Dataset:
    attrs = Provenance.of(result).without_derived_notes().attrs(result.attrs)
    return result.drop_attrs(deep=False).assign_attrs(attrs)


def _added(results: list[xr.Dataset], name: str) -> xr.Variable:
    parts = [result.variables[name] for result in results]
    if "file" in parts[0].dims:
        return xr.Variable.concat(parts, "file")
    return sum(parts[1:], parts[0].astype(np.result_type(parts[0].dtype, np.int64)))


def _require_alike(results: list[xr.Dataset], kind: str) -> None:
    first, fields = results[0], KINDS[kind].fields
    parameters = [
        name for name, field in fields.items() if field.role == "parameter" and name not in _MAY_DIFFER
    ]
    parameters = [name for name in parameters if all(name in result.variables for result in results)]
    require_same(results, parameters, "Pool runs that were taken and analysed alike.")
    if len({Provenance.of(result).filters for result in results}) > 1:
        raise KelpieError(
            f"{names_of(results)} do not go together: their frames were gated or filtered in different ways. "
            "Pool runs that were analysed alike."
        )
    for name, field in fields.items():
        is_axis = field.role == "coordinate" and name in _given(kind) and name != "masked" and name in first
        for other in results[1:] if name != "nan_reason" else ():
            if (
                (name in first) != (name in other)
                or (name in first and set(first[name].dims) != set(other[name].dims))
                or (is_axis and not np.array_equal(first[name], other[name]))
            ):
                raise KelpieError(
                    f"{names_of([first, other])} do not go together: they differ in {name}. "
                    "Analyse them with the same pixels and options."
                )


_NO_ACCIDENT = 30  # two runs with this many occupied cells are not equal by chance
_BLANK_PATTERNS = 4  # a file without hits has idle and empty frames, and perhaps a header and a tail


class _Stretch(NamedTuple):
    """The frames of one file that a result was made of."""

    result: int
    path: str
    first: int
    last: int
    run_ids: tuple[str, ...]
    start_time: np.datetime64

    @property
    def name(self) -> str:
        return re.split(r"[\\/]", self.path)[-1]  # the result may come from another system


def require_other_frames(results: Sequence[xr.Dataset]) -> list[str]:
    """Refuses results that share a frame, under any path. Returns notes on what could not be compared."""
    stretches = list(_stretches(results))
    notes = []
    if not all(each.path for each in stretches):
        notes.append("Some results name no files, so frames that they share would count twice.")
    stretches = [each for each in stretches if each.path]
    for one, other in _overlapping(stretches, [each.path for each in stretches]):
        raise _shared(one, other)

    uses = Counter(each.name for each in stretches)
    stretches = [each for each in stretches if uses[each.name] > 1]
    found = {each.path: identity_at(each.path) for each in stretches}
    present = [each for each in stretches if found[each.path]]
    for one, other in _overlapping(present, [hash(found[each.path]) for each in present]):
        if _is_copy(one.path, other.path, found):
            raise _shared(one, other)
    if len(present) < len(stretches):  # moved, archived or deleted, so only the records can tell
        unknown: list[str] = []
        for one, other in _overlapping(stretches, [(each.name, each.run_ids) for each in stretches]):
            if not (found[one.path] and found[other.path]):
                if one.run_ids and one.start_time == other.start_time:
                    raise _shared(one, other)
                unknown = unknown or [one.name]
        notes += [
            f"Several results are of a file called {name}, and not all of these files are there to be "
            "compared. If they are the same, its frames count twice."
            for name in unknown
        ]
    return notes


def _stretches(results: Sequence[xr.Dataset]) -> Iterator[_Stretch]:
    for number, result in enumerate(results):
        run: tuple[Any, Any] = Provenance.of(result).run_ids, result["start_time"].values[()]
        columns = ("file_path", "file_first_frame", "file_last_frame")
        for path, first, last in zip(*(result[name].values.tolist() for name in columns), strict=True):
            yield _Stretch(number, path, first, last, *run)


def _overlapping(stretches: list[_Stretch], keys: Sequence[Hashable]) -> Iterator[tuple[_Stretch, _Stretch]]:
    """Yields the pairs from two results that have the same key and a frame number in common."""
    seen: dict[Hashable, list[_Stretch]] = defaultdict(list)
    for key, one in zip(keys, stretches, strict=True):
        for other in seen[key]:
            if other.result != one.result and one.first <= other.last and other.first <= one.last:
                yield other, one
        seen[key].append(one)


def _is_copy(path: str, other: str, identities: dict[str, Identity | None]) -> bool:
    """Tests whether two files are one recording.

    A copy may have lost its time. Then its bytes decide, unless it is blank, as two dark files can be.
    """
    if identities[path] == identities[other]:
        return True
    if not filecmp.cmp(path, other, shallow=False):
        return False
    patterns = set()
    with open(path, "rb") as stream:
        for frame in iter(partial(stream.read, FRAME_BYTES), b""):
            patterns.add(frame)
            if len(patterns) > _BLANK_PATTERNS:
                return True
    return False


def _shared(one: _Stretch, other: _Stretch) -> KelpieError:
    copy = "" if one.path == other.path else f", of which {other.path} is a copy"
    return KelpieError(
        f"Two results draw on frames {max(one.first, other.first)} to {min(one.last, other.last)} of "
        f"{one.path}{copy}, so some may count twice. Pool each stretch of a file once."
    )


def require_other_counts(results: Sequence[xr.Dataset], names: Sequence[str]) -> None:
    """Refuses computed results whose sums are equal in every cell, as those of a renamed file are."""
    seen: dict[bytes, xr.Dataset] = {}
    for result in results:
        sums = [np.ascontiguousarray(result[name].transpose(*results[0][name].dims)) for name in names]
        # Numbers of frames are one value in nearly all cells, and tell nothing.
        if max(_n_telling(counts) for counts in sums) < _NO_ACCIDENT:
            continue
        if (key := b"".join(hashlib.sha256(counts.data).digest() for counts in sums)) in seen:
            raise KelpieError(
                f"{names_of([seen[key], result])} have the very same counts, so one is a copy of the other "
                "and would count twice. Pool it once."
            )
        seen[key] = result


def _n_telling(counts: NDArray[np.int64]) -> int:
    """Counts the cells that are occupied, or those that differ from the next, whichever are fewer."""
    flat = counts.ravel()
    return int(min(np.count_nonzero(flat), np.count_nonzero(flat[1:] != flat[:-1])))
