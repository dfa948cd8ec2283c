"""The shape of every measurement: exact sums over frames, then labelled arithmetic on them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import call, getitem
from typing import Any, NamedTuple
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from kelpiex._engine.accumulators import Accumulator
from kelpiex._engine.frames import Frames
from kelpiex._engine.graph import add_tree, fold
from kelpiex._engine.tally import Totals, as_dataset, merge, packed
from kelpiex._layout.labelled import labelled, variable
from kelpiex._layout.results import RESULTS
from kelpiex._layout.spec import Field

READ_ONLY_BYTES = 200_000_000


class FrameSum(NamedTuple):
    """`expression` is the definition; `accumulator` gives the same integers faster on a whole run."""

    expression: Callable[[], Delayed]
    accumulator: Accumulator


@dataclass(frozen=True)
class Measurement:
    kind: str
    sums: Sequence[FrameSum]
    # Takes one computed Dataset for each sum, and gives the result's variables.
    finish: Callable[..., Mapping[str, Any]]
    coords: Mapping[str, Any]  # with the parameters
    optional: Collection[str] = ()  # the labels of the layout's optional fields that it gives
    leading: str | None = None
    notes: Sequence[str] = field(default_factory=tuple)


def totals_of(frames: Frames, sums: Sequence[FrameSum]) -> list[Delayed]:
    if frames.whole_run:
        return fold(frames.whole_run.run, [each.accumulator for each in sums])
    return [each.expression() for each in sums]


def evaluate(frames: Frames, measurements: Sequence[Measurement]) -> list[xr.Dataset]:
    """The lazy results. Equal sums are made once, and on a whole run all come from one read."""
    tokens = [[tokenize(each.accumulator) for each in measurement.sums] for measurement in measurements]
    distinct = {
        token: each
        for measurement, its_tokens in zip(measurements, tokens, strict=True)
        for token, each in zip(its_tokens, measurement.sums, strict=True)
    }
    total_of = dict(zip(distinct, totals_of(frames, list(distinct.values())), strict=True))

    results = []
    for measurement, its_tokens in zip(measurements, tokens, strict=True):
        notes = "\n".join(filter(None, [frames.attrs["notes"], *measurement.notes]))
        provenance = frames.settings | frames.files.coords
        inputs = [total_of[token] for token in its_tokens]
        results.append(lazy_result(measurement, inputs, provenance, frames.attrs | {"notes": notes}))
    return results


def lazy_result(
    measurement: Measurement,
    inputs: Sequence[Delayed],
    provenance: Mapping[str, Any],
    attrs: Mapping[str, str],
) -> xr.Dataset:
    """Runs `finish` in one task: as separate Dask operations it would cost more than a short run."""
    coords = {**provenance, **measurement.coords}
    fields = {
        name: spec
        for name, spec in RESULTS.kinds[measurement.kind].fields.items()
        if spec.role == "data" and spec.optional in (None, *measurement.optional)
    }
    finished = _task(measurement.kind, partial(_finish, measurement.finish, fields), inputs)
    variables = {}
    for name, spec in fields.items():
        dims = (
            (spec.leading, *spec.dims) if spec.leading and spec.leading == measurement.leading else spec.dims
        )
        chunks = tuple((len(coords[dim]),) for dim in dims)
        label = f"{name}-{finished.key}"
        graph = _graph(label, {(label, *(0,) * len(dims)): (getitem, finished.key, name)}, [finished])
        variables[name] = da.Array(graph, label, chunks, meta=np.empty((0,) * len(dims), spec.dtype))
    return labelled(measurement.kind, variables | coords, attrs)


def _finish(finish: Callable[..., Mapping[str, Any]], fields: Mapping[str, Field], *sums: xr.Dataset) -> Any:
    # A pixel without frames divides by zero, and rightly becomes NaN.
    with np.errstate(divide="ignore", invalid="ignore"):
        values = finish(*sums)
    arrays = {
        name: np.asarray(variable(spec, values[name]).data, spec.dtype) for name, spec in fields.items()
    }
    if sum(array.nbytes for array in arrays.values()) <= READ_ONLY_BYTES:
        return arrays
    return {name: _ReadOnly.of(array) for name, array in arrays.items()}


class _ReadOnly(np.ndarray):
    """Dask copies a computed chunk in case someone writes to it. This one is shared instead.

    For a calibrated histogram of 256 pairs, the copy would take the process past 1 GB.
    """

    @classmethod
    def of(cls, array: NDArray[Any]) -> "_ReadOnly":
        view = array.view(cls)
        view.flags.writeable = False
        return view

    def copy(self, order: Any = "C") -> Any:
        return np.array(self, order=order, copy=True if self.flags.writeable else None)


def _graph(name: str, layer: dict[Any, Any], inputs: Sequence[Any]) -> HighLevelGraph:
    return HighLevelGraph.from_collections(name, layer, inputs)


def _task(name: str, function: Callable[..., Any], inputs: Sequence[Delayed]) -> Delayed:
    key = f"{name}-{uuid4().hex}"
    # As a second input, the function keeps Dask from fusing this with the sum and holding its parts.
    layer = {f"step-{key}": function, key: (call, f"step-{key}", *(each.key for each in inputs))}
    return Delayed(key, _graph(key, layer, inputs))


def gathered(variables: Mapping[str, xr.DataArray]) -> Delayed:
    """Reduced arrays as one delayed Dataset."""
    inputs = [
        da.asarray(array.data).rechunk(-1).to_delayed(optimize_graph=False).item()
        for array in variables.values()
    ]
    return _task("gather", partial(_gather, {name: array.dims for name, array in variables.items()}), inputs)


def _gather(dims: Mapping[str, Any], *arrays: Any) -> xr.Dataset:
    return xr.Dataset(
        {name: (its_dims, array) for (name, its_dims), array in zip(dims.items(), arrays, strict=True)}
    )


def sum_blocks(
    kernel: Callable[..., Totals],
    arrays: Sequence[da.Array],
    across: tuple[Callable[..., Any], Callable[[list[Any]], Totals]] | None = None,
) -> Delayed:
    """Adds up `kernel` over the blocks of arrays that are chunked alike, along their last axis only.

    `across` counts what spans blocks: its first function picks from each block, and its second
    sees all that was picked.
    """
    name = f"sum-blocks-{uuid4().hex}"
    blocks = [[(a.name, *(0,) * (a.ndim - 1), i) for a in arrays] for i in range(arrays[0].numblocks[-1])]
    layer: dict[Any, Any] = {(name, i): (partial(_packed, kernel), *keys) for i, keys in enumerate(blocks)}
    keys = [add_tree(layer, f"merge-{name}", list(layer), merge)]
    if across:
        picked = {(f"edges-{name}", i): (across[0], *keys) for i, keys in enumerate(blocks)}
        layer |= picked | {f"across-{name}": (partial(_packed, across[1]), list(picked))}
        keys.append(f"across-{name}")
    layer[f"total-{name}"] = (as_dataset, keys)
    return Delayed(f"total-{name}", _graph(name, layer, arrays), layer=name)


def _packed(kernel: Callable[..., Totals], *blocks: Any) -> Totals:
    return packed(kernel(*blocks))
