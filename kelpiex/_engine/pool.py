"""Adds up the results of runs that were taken alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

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
from kelpiex._engine.overlap import require_other_counts, require_other_frames
from kelpiex._engine.registry import KINDS
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import faults_of
from kelpiex._util.errors import KelpieError

_MAY_DIFFER = ("run_number", "start_time")


def pool(results: Sequence[xr.Dataset] | Mapping[str, xr.Dataset]) -> xr.Dataset:
    """Add up the counts and frames of several results, and derive rates and errors from the sums.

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
    """The parameters and axes. Where the shape depends on the data, only the axes of what adds up."""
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
