"""Checks and combines finished results, for `pool` and the measurements that start from a result."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr
from dask.base import tokenize

from kelpiex._engine.registry import KINDS
from kelpiex._engine.validation import unlike
from kelpiex._schema.labelled import as_result
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.shared import FILES, SETTINGS
from kelpiex._util.errors import KelpieError, first_few


def variables_of(result: xr.Dataset, *tables: Any) -> dict[str, xr.Variable]:
    """Returns the result's variables that these tables of the layout name."""
    return {name: result.variables[name] for table in tables for name in table if name in result.variables}


def listed(results: Any, function: str, *kinds: str) -> list[xr.Dataset]:
    """Returns the whole results of one kind in a list, mapping or DataTree. Anything else is refused."""
    if isinstance(results, xr.DataTree):
        results = results.children
    if isinstance(results, xr.Dataset | xr.DataArray | str) or not isinstance(results, Iterable):
        raise KelpieError(f"{function} needs a list of results, not one {type(results).__name__}.")
    found = [
        as_result(each, *kinds) for each in (results.values() if isinstance(results, Mapping) else results)
    ]
    analyses = list(dict.fromkeys(each.attrs["analysis"] for each in found))
    if len(analyses) != 1:
        raise KelpieError(
            f"{function} needs results of one analysis, and got {' and '.join(analyses) or 'none'}. "
            "Pass those of one."
        )
    fields = KINDS[analyses[0]].fields
    for each in found:
        for name, field in fields.items():
            dims = set(each.variables[name].dims) - {field.leading} if name in each.variables else None
            if dims != set(field.dims) and not (dims is None and field.optional):
                raise KelpieError(
                    f"{names_of([each])}: {name} is missing or has lost a dimension. "
                    f"Pass {function} whole results; select with slices."
                )
    return found


def computed(results: Sequence[xr.Dataset]) -> list[xr.Dataset]:
    """Computes the results together, so that lazy ones are read side by side."""
    return list(dask.compute(*results))


def names_of(results: Sequence[xr.Dataset]) -> str:
    return first_few([Provenance.of(each).run or "a result" for each in results])


def distinct(results: Sequence[xr.Dataset], parameter: str) -> list[Any]:
    values = pd.unique(np.concatenate([each[parameter].values.reshape(1) for each in results]))
    return unlike(values) if values.dtype.kind == "f" else list(values)


def require_same(results: Sequence[xr.Dataset], parameters: Iterable[str], remedy: str) -> None:
    for parameter in parameters:
        if len(values := distinct(results, parameter)) > 1:
            shown = first_few([value if value != "" else "not given" for value in values], separator=" and ")
            raise KelpieError(f"{names_of(results)} do not go together: {parameter} is {shown}. {remedy}")


def joint_provenance(results: Sequence[xr.Dataset]) -> dict[str, Any]:
    """Returns the files of all, the earliest start, and the settings on which they agree."""
    settings = {name: values[0] if len(values := distinct(results, name)) == 1 else None for name in SETTINGS}
    starts = [start for start in distinct(results, "start_time") if not np.isnat(start)]
    files = {name: np.concatenate([each[name].values for each in results]) for name in FILES}
    return settings | files | {"file": np.arange(len(files["file"])), "start_time": min(starts, default=None)}


def joint_attrs(results: Sequence[xr.Dataset], *notes: str) -> dict[str, Any]:
    """Returns the provenance of all, and the other attributes on which they agree.

    These may be of any type.
    """
    shared = {
        key: value
        for key, value in results[0].attrs.items()
        if all(key in each.attrs and tokenize(each.attrs[key]) == tokenize(value) for each in results[1:])
    }
    return Provenance.joined(map(Provenance.of, results)).noting(*notes).attrs(shared)
