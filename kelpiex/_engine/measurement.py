"""The shape of every measurement: exact sums over frames, then labelled arithmetic on them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
import xarray as xr
from dask.base import tokenize
from dask.delayed import Delayed

from kelpiex._engine.frames import Frames, frames_of
from kelpiex._engine.graph import TOTALS_OF
from kelpiex._engine.kind import Kind
from kelpiex._engine.lazy import array_in, task
from kelpiex._engine.registry import KINDS
from kelpiex._engine.sums import Sum
from kelpiex._engine.tally import Totals, as_dataset
from kelpiex._schema.labelled import labelled, variable
from kelpiex._schema.provenance import built_on
from kelpiex._schema.shared import FILES
from kelpiex._schema.spec import Field
from kelpiex._util.errors import KelpieError

DERIVED_NOTES = "derived_notes"  # the attribute with those notes that pooling replaces


@dataclass(frozen=True)
class Plan:
    """How one result comes from the frames."""

    sums: Sequence[Sum]
    coords: Mapping[str, Any]  # with the parameters
    # From one Dataset of totals for each sum to the variables that `derive` starts from.
    collect: Callable[..., Mapping[Any, Any]] = dict
    optional: Collection[str] = ()  # the labels of the layout's optional fields that it gives
    leading: str | None = None
    notes: Sequence[str] = ()
    attrs: Mapping[str, str] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)  # of dimensions that have no coordinate


def measure(kind: Kind, ds: xr.Dataset, **options: Any) -> xr.Dataset:
    frames = frames_of(ds)
    return evaluate(frames, [(kind, planned(kind, frames, options))])[0]


def planned(kind: Kind, frames: Frames, options: Mapping[str, Any]) -> Plan:
    require_needs(kind, frames, options)
    assert kind.computation.plan
    plan: Plan = kind.computation.plan(frames, **options)
    return replace(plan, attrs={**built_on(frames.ds, **options), **plan.attrs})


def require_needs(kind: Kind, frames: Frames, options: Collection[str]) -> None:
    if lack := kind.computation.needs(frames.situation(options, named=True)):
        raise KelpieError(f"{frames.name}: {lack}")


class Derived(NamedTuple):
    values: dict[Any, xr.Variable]
    notes: str  # of a kind that is not lazy, on what it found


def derived(kind: Kind, values: Mapping[Any, Any]) -> Derived:
    """Only the axes are coordinates for `derive`, since arithmetic compares coordinates at each step."""
    result = xr.Dataset({name: variable(kind.fields[name], value) for name, value in values.items()})
    if kind.computation.derive:
        result = kind.computation.derive(result)
    variables: dict[Any, xr.Variable] = {}
    for name, found in result.variables.items():
        spec = kind.fields.get(str(name))
        if spec and spec.role == "data":
            array = np.asarray(variable(spec, found).data, spec.dtype)
            # Scaling one variable must not change another.
            shared = any(np.may_share_memory(array, other.values) for other in variables.values())
            variables[name] = variable(spec, array.copy() if shared else array)
        elif spec:
            variables[name] = found
    return Derived(variables, result.attrs.get("notes", ""))


def with_notes(kind: Kind, found: Derived, coords: Mapping[str, Any], attrs: Mapping[str, str]) -> xr.Dataset:
    notes = "\n".join(filter(None, [attrs["notes"], found.notes]))
    own = {DERIVED_NOTES: found.notes} if found.notes else {}
    return labelled(kind, {**coords, **found.values}, {**attrs, "notes": notes, **own})


def totals_of(frames: Frames, sums: Sequence[Sum]) -> list[Delayed]:
    """Each sum's `Totals`, from one read. Equal sums are made once."""
    tokens = [tokenize(each) for each in sums]
    distinct = dict(zip(tokens, sums, strict=True))
    totals = TOTALS_OF.get()(frames.reading, list(distinct.values()), list(distinct))
    return [totals[list(distinct).index(token)] for token in tokens]


def evaluate(frames: Frames, plans: Sequence[tuple[Kind, Plan]]) -> list[xr.Dataset]:
    """The results, from one read. They are lazy if all can be."""
    totals = iter(totals_of(frames, [each for _, plan in plans for each in plan.sums]))
    provenance = frames.settings | frames.files.coords
    results: list[Any] = []
    for kind, plan in plans:
        inputs = [next(totals) for _ in plan.sums]
        attrs = _attrs(frames, plan)
        results.append(
            (lazy_result if kind.computation.lazy else _Pending)(kind, plan, inputs, provenance, attrs)
        )
    if all(kind.computation.lazy for kind, _ in plans):
        return results
    done = dask.compute(*(each.finished() if isinstance(each, _Pending) else each for each in results))
    return [
        with_notes(each.kind, Derived(*found), {**each.provenance, **each.plan.coords}, each.attrs)
        if isinstance(each, _Pending)
        else found
        for each, found in zip(results, done, strict=True)
    ]


def from_totals(kind: Kind, frames: Frames, plan: Plan, totals: Sequence[Totals]) -> xr.Dataset:
    """The computed result, in this thread, of sums that have been read."""
    coords = {**frames.settings, **frames.files.coords, **plan.coords}
    known = {name: value for name, value in coords.items() if name not in FILES}
    values, notes = _finish(kind.name, plan.collect, known, tuple, *totals)
    if kind.computation.lazy:
        values, notes = {name: values[name] for name in _data_fields(kind, plan)}, ""
    return with_notes(kind, Derived(values, notes), coords, _attrs(frames, plan))


def _attrs(frames: Frames, plan: Plan) -> dict[str, str]:
    notes = "\n".join(filter(None, [frames.attrs["notes"], *plan.notes]))
    return {**frames.attrs, **plan.attrs, "notes": notes}


def _data_fields(kind: Kind, plan: Plan) -> dict[str, Field]:
    given = (None, *plan.optional)
    return {
        name: spec for name, spec in kind.fields.items() if spec.role == "data" and spec.optional in given
    }


class _Pending(NamedTuple):
    kind: Kind
    plan: Plan
    inputs: Sequence[Delayed]
    provenance: Mapping[str, Any]
    attrs: Mapping[str, str]

    def finished(self, then: Callable[[Derived], Any] = tuple) -> Delayed:
        """Derives in one task: as separate Dask operations it would cost more than a short run."""
        known = {name: v for name, v in {**self.provenance, **self.plan.coords}.items() if name not in FILES}
        finish = partial(_finish, self.kind.name, self.plan.collect, known, then)
        return task(self.kind.name, finish, self.inputs, (self.plan.collect, known))


def lazy_result(
    kind: Kind, plan: Plan, inputs: Sequence[Delayed], provenance: Mapping[str, Any], attrs: Mapping[str, str]
) -> xr.Dataset:
    """`inputs` give `Totals`."""
    finished = _Pending(kind, plan, inputs, provenance, attrs).finished(_arrays)
    values = {**provenance, **plan.coords}
    for name, spec in _data_fields(kind, plan).items():
        dims = (spec.leading, *spec.dims) if spec.leading and spec.leading == plan.leading else spec.dims
        values[name] = array_in(
            finished, name, tuple(plan.sizes.get(dim) or len(values[dim]) for dim in dims), spec.dtype
        )
    return labelled(kind, values, attrs)


def _finish(
    kind: str, collect: Callable[..., Any], known: dict[str, Any], then: Callable[..., Any], *totals: Totals
) -> Any:
    # A pixel without frames divides by zero, and rightly becomes NaN.
    with np.errstate(divide="ignore", invalid="ignore"):
        return then(derived(KINDS[kind], known | dict(collect(*map(as_dataset, totals)))))


def _arrays(found: Derived) -> dict[Any, Any]:
    return {name: each.values for name, each in found.values.items()}
