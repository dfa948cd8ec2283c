"""The shape of every measurement: exact sums over frames, then labelled arithmetic on them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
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
from kelpiex._engine.frames import Frames, frames_of
from kelpiex._engine.graph import add_tree, fold
from kelpiex._engine.kind import Kind
from kelpiex._engine.registry import KINDS
from kelpiex._engine.tally import Totals, as_dataset, merge, packed
from kelpiex._errors import KelpieError
from kelpiex._layout.labelled import labelled, variable
from kelpiex._layout.shared import FILES
from kelpiex._layout.spec import Field

READ_ONLY_BYTES = 200_000_000


class FrameSum(NamedTuple):
    """`expression` is the definition; `accumulator` gives the same integers faster on a whole run."""

    expression: Callable[[], Delayed]
    accumulator: Accumulator


@dataclass(frozen=True)
class Plan:
    """How one result comes from the frames."""

    sums: Sequence[FrameSum]
    coords: Mapping[str, Any]  # with the parameters
    # From one Dataset of totals for each sum to the variables that `derive` starts from.
    collect: Callable[..., Mapping[Any, Any]] = lambda totals: totals
    optional: Collection[str] = ()  # the labels of the layout's optional fields that it gives
    leading: str | None = None
    notes: Sequence[str] = ()


def measure(kind: Kind, ds: xr.Dataset, **options: Any) -> xr.Dataset:
    frames = frames_of(ds)
    return evaluate(frames, [(kind, planned(kind, frames, options))])[0]


def planned(kind: Kind, frames: Frames, options: Mapping[str, Any]) -> Plan:
    require_needs(kind, frames, options)
    assert kind.plan
    plan: Plan = kind.plan(frames, **options)
    return plan


def require_needs(kind: Kind, frames: Frames, options: Collection[str]) -> None:
    if lack := kind.needs(frames.situation(options, named=True)):
        raise KelpieError(f"{frames.name}: {lack}")


def derived(kind: Kind, values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Only the axes are coordinates for `derive`, since arithmetic compares coordinates at each step."""
    if kind.derive is None:
        return dict(values)
    variables = {name: variable(kind.fields[name], value) for name, value in values.items()}
    return dict(kind.derive(xr.Dataset(variables)).variables)


def totals_of(frames: Frames, sums: Sequence[FrameSum]) -> list[Delayed]:
    if frames.whole_run:
        return fold(frames.whole_run.run, [each.accumulator for each in sums])
    return [each.expression() for each in sums]


def evaluate(frames: Frames, plans: Sequence[tuple[Kind, Plan]]) -> list[xr.Dataset]:
    """The lazy results. Equal sums are made once, and on a whole run all come from one read."""
    tokens = [[tokenize(each.accumulator) for each in plan.sums] for _, plan in plans]
    distinct = {
        token: each
        for (_, plan), its_tokens in zip(plans, tokens, strict=True)
        for token, each in zip(its_tokens, plan.sums, strict=True)
    }
    total_of = dict(zip(distinct, totals_of(frames, list(distinct.values())), strict=True))

    results = []
    for (kind, plan), its_tokens in zip(plans, tokens, strict=True):
        notes = "\n".join(filter(None, [frames.attrs["notes"], *plan.notes]))
        provenance = frames.settings | frames.files.coords
        inputs = [total_of[token] for token in its_tokens]
        results.append(lazy_result(kind, plan, inputs, provenance, frames.attrs | {"notes": notes}))
    return results


def lazy_result(
    kind: Kind, plan: Plan, inputs: Sequence[Delayed], provenance: Mapping[str, Any], attrs: Mapping[str, str]
) -> xr.Dataset:
    """Derives in one task: as separate Dask operations it would cost more than a short run."""
    coords = {**provenance, **plan.coords}
    fields = {
        name: spec
        for name, spec in kind.fields.items()
        if spec.role == "data" and spec.optional in (None, *plan.optional)
    }
    known = {name: value for name, value in coords.items() if name not in FILES}
    finished = _task(kind.name, partial(_finish, kind.name, plan.collect, known, fields), inputs)
    variables = {}
    for name, spec in fields.items():
        dims = (spec.leading, *spec.dims) if spec.leading and spec.leading == plan.leading else spec.dims
        chunks = tuple((len(coords[dim]),) for dim in dims)
        label = f"{name}-{finished.key}"
        graph = _graph(label, {(label, *(0,) * len(dims)): (getitem, finished.key, name)}, [finished])
        variables[name] = da.Array(graph, label, chunks, meta=np.empty((0,) * len(dims), spec.dtype))
    return labelled(kind, variables | coords, attrs)


def _finish(
    kind: str, collect: Callable[..., Any], known: dict[str, Any], fields: Mapping[str, Field], *sums: Any
) -> Any:
    # A pixel without frames divides by zero, and rightly becomes NaN.
    with np.errstate(divide="ignore", invalid="ignore"):
        values = derived(KINDS[kind], known | dict(collect(*sums)))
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
