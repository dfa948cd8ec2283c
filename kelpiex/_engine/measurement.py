"""Executes measurements: exact sums over frames, then labelled arithmetic on their totals.

`execute` is behind a single call such as `kx.dcr`, behind `kx.analyse` and behind a campaign.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import dask
import numpy as np
import xarray as xr
from dask.delayed import Delayed

from kelpiex._compat.xarray_internals import dataset_of
from kelpiex._engine.checks import Checks, Used
from kelpiex._engine.frames import Frames, frames_of
from kelpiex._engine.graph import Request, array_in, lazy_totals, requests_in, task, with_totals
from kelpiex._engine.kind import Kind
from kelpiex._engine.registry import KINDS
from kelpiex._engine.tally import Sum, Totals, as_dataset
from kelpiex._schema.labelled import labelled, variable
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import faults_of, withheld
from kelpiex._schema.shared import CHECKED, FILES
from kelpiex._schema.spec import Field
from kelpiex._util.errors import KelpieError

_COPIES = 3  # beside a result there are the sums that it is made of, and a copy for the file
_SEARCH_BYTES = 300_000_000  # for a result whose size depends on the data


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
    # The pixels whose codes it takes for times, and those whose counters must not saturate. If the read
    # shows that they cannot be relied on, the derived values are NaN, and `nan_reason` says why.
    timed: Used = None
    counted: Used = None
    on_fault: Mapping[str, Any] = field(default_factory=dict)  # for verdicts, which cannot become NaN


class Analysis(NamedTuple):
    """A measurement with its options."""

    kind: Kind
    options: Mapping[str, Any]
    # For each analysis whose result gives further options: the function from that result to those options.
    options_from: Mapping[str, Callable[[xr.Dataset], Mapping[str, Any]]] = {}

    @property
    def after(self) -> list[str]:
        """The analyses whose results it needs."""
        return [*filter(None, [self.kind.follows]), *self.options_from]


# Where totals come from. It takes the sums that each analysis asks for, so that they can share a read, and
# returns a function from an analysis's name to its totals. Those are all `Delayed` or all computed. For a sum
# that is in a result's graph already it may give None, which leaves the read to that graph.
TotalsSource = Callable[[Mapping[str, Sequence[Request]]], Callable[[str], Sequence[Any]]]


def read_later(asked: Mapping[str, Sequence[Request]]) -> Callable[[str], Sequence[Delayed | None]]:
    """Supplies lazy totals. They share one read of the frames when they are computed."""
    totals = iter(lazy_totals([each for its in asked.values() for each in its if not each.is_in_graph]))
    found = {
        name: [None if each.is_in_graph else next(totals) for each in its] for name, its in asked.items()
    }
    return found.__getitem__


def read_now(
    asked: Mapping[str, Sequence[Request]], **scheduling: Any
) -> Callable[[str], Sequence[Totals | None]]:
    """Supplies computed totals, from one read of the frames at once. `dask.compute` gets the keywords."""
    lazy = read_later(asked)
    wanted = (each for name in asked for each in lazy(name) if each is not None)
    totals = iter(dask.compute(*wanted, **scheduling))
    return {
        name: [None if each is None else next(totals) for each in lazy(name)] for name in asked
    }.__getitem__


def execute(
    frames: Frames,
    analyses: Mapping[str, Analysis],
    totals: TotalsSource,
    *,
    attempt: Callable[[str], AbstractContextManager[Any]] = nullcontext,
    reserve: Callable[[int], None] = lambda n_bytes: None,
) -> dict[str, xr.Dataset]:
    """Executes the analyses. All those that wait for no other result share one read.

    Args:
        frames: The run.
        analyses: They are done in this order, as far as they do not depend on each other.
        totals: Where the totals of their sums come from. The results are lazy if those are.
        attempt: Surrounds each step of the analysis that it is given the name of. If it suppresses
            an error, that analysis has no result, nor have those that follow it.
        reserve: Is told, before each read, how much memory all the results so far will take.
    """
    order = TopologicalSorter({name: each.after for name, each in analyses.items()})
    order.prepare()
    results: dict[str, xr.Dataset] = {}
    n_bytes = 0
    while ready := order.get_ready():
        steps = {}
        for name, analysis in analyses.items():
            if name in ready and analysis.kind.follows in (None, *results):
                with attempt(name):
                    steps[name] = _prepared(frames, analysis, results)
        if more := sum(step.n_bytes for step in steps.values()):
            reserve(n_bytes := n_bytes + more)
        totals_of = totals({name: step.requests for name, step in steps.items()})
        for name, step in steps.items():
            with attempt(name):
                results[name] = step.finish(totals_of(name))
        order.done(*ready)
    return results


def measure(kind: Kind, ds: xr.Dataset, **options: Any) -> xr.Dataset:
    """Returns the result of one measurement. It is lazy, unless its shape depends on the data."""
    totals = read_later if kind.computation.lazy else read_now
    return execute(frames_of(ds), {kind.analysis: Analysis(kind, options)}, totals)[kind.analysis]


class _Step(NamedTuple):
    """An analysis that lacks only the totals of its sums."""

    requests: Sequence[Request]
    finish: Callable[[Sequence[Any]], xr.Dataset]
    n_bytes: int = 0


def _prepared(frames: Frames, analysis: Analysis, results: Mapping[str, xr.Dataset]) -> _Step:
    kind, options = analysis.kind, analysis.kind.parsed(analysis.options)
    for name, options_in in analysis.options_from.items():
        if name not in results:
            raise KelpieError(f"it needs the result of {name}.")
        options |= options_in(results[name])
    make = kind.computation.make
    if kind.computation.plan or not make:
        plan = planned(kind, frames, options)
        requests = [Request.of(frames.reading, each) for each in plan.sums]
        return _Step(requests, partial(_from_totals, kind, frames, plan), _n_bytes(kind, frames, plan))
    if kind.follows:
        result = make(results[kind.follows], **options)
        result = result.assign_attrs(Provenance.of(result).using(results[kind.follows], **options).attrs())
    else:
        result = make(frames.ds, **options)
    # The function is called once. The graph of its result says which sums it still needs, of any run.
    return _Step(requests_in(result), partial(with_totals, result))


def planned(kind: Kind, frames: Frames, options: Mapping[str, Any]) -> Plan:
    """Returns the plan of a measurement, with its checks and all the attributes of its result."""
    require_needs(kind, frames, options)
    assert kind.computation.plan
    plan: Plan = kind.computation.plan(frames, **options)
    attrs = {**frames.attrs, **plan.attrs, "notes": "\n".join([frames.attrs["notes"], *plan.notes])}
    checks = Checks.of(frames, {**frames.settings, **plan.coords}, plan.timed, plan.counted)
    return replace(
        plan,
        sums=[*plan.sums, *checks.sums],
        collect=partial(_with_checks, plan.collect, checks, plan.on_fault),
        attrs=Provenance.of(attrs).using(frames.ds, **options).attrs(attrs),
    )


def _with_checks(
    collect: Callable[..., Any], checks: Checks, on_fault: Mapping[str, Any], *totals: xr.Dataset
) -> dict[Any, Any]:
    n_own = len(totals) - len(checks.sums)
    values, found = dict(collect(*totals[:n_own])), checks.found(*totals[n_own:])
    if found["nan_reason"]:
        values |= on_fault
    reasons = [found["nan_reason"], variable(CHECKED["nan_reason"], values.get("nan_reason")).values.item()]
    return values | found | {"nan_reason": "\n".join(filter(None, reasons))}


def require_needs(kind: Kind, frames: Frames, options: Collection[str]) -> None:
    if lack := kind.computation.needs(frames.situation(options, named=True)):
        raise KelpieError(f"{frames.name}: {lack}")


def _n_bytes(kind: Kind, frames: Frames, plan: Plan) -> int:
    axes = {**frames.files.coords, **plan.coords}
    n_cells = 0
    for spec in kind.fields.values():
        dims = [*spec.dims, *([plan.leading] if plan.leading and spec.leading else [])]
        n_cells += math.prod(len(axes.get(dim, ())) for dim in dims)
    return _COPIES * 8 * n_cells + _SEARCH_BYTES * (not kind.computation.lazy)


def _from_totals(kind: Kind, frames: Frames, plan: Plan, totals: Sequence[Any]) -> xr.Dataset:
    of_run = frames.settings | frames.files.coords
    if any(isinstance(each, Delayed) for each in totals):
        return lazy_result(kind, plan, totals, of_run, plan.attrs)
    coords = {**of_run, **plan.coords}
    found = _finish(kind.name, plan.collect, _without_files(coords), *totals)
    if kind.computation.lazy:  # the same result as if it had been computed later
        found = Derived({name: found.values[name] for name in _data_fields(kind, plan)}, "")
    return with_notes(kind, found, coords, plan.attrs)


def lazy_result(
    kind: Kind, plan: Plan, inputs: Sequence[Delayed], of_run: Mapping[str, Any], attrs: Mapping[str, str]
) -> xr.Dataset:
    """Returns a result that one task derives from `inputs`, which give `Totals` or Datasets of sums.

    `of_run` has the settings and files. As separate Dask operations, the derivation would cost more than
    reading a short run.
    """
    values = {**of_run, **plan.coords}
    known = _without_files(values)
    arrays = task(kind.name, partial(_arrays, kind.name, plan.collect, known), inputs, (plan.collect, known))
    for name, spec in _data_fields(kind, plan).items():
        dims = (spec.leading, *spec.dims) if spec.leading and spec.leading == plan.leading else spec.dims
        shape = tuple({"reason": 1, **plan.sizes}.get(dim) or len(values[dim]) for dim in dims)
        values[name] = array_in(arrays, name, shape, spec.dtype)
    return labelled(kind, values, attrs)


def _without_files(coords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in coords.items() if name not in FILES}


def _data_fields(kind: Kind, plan: Plan) -> dict[str, Field]:
    """Returns the fields whose values only the frames can give."""
    data = {name: spec for name, spec in kind.fields.items() if spec.role == "data"}
    return {name: spec for name, spec in data.items() if spec.optional in (None, *plan.optional)} | CHECKED


class Derived(NamedTuple):
    """The variables that `derive` gives, and its notes on what it found."""

    values: dict[Any, xr.Variable]
    notes: str


def _arrays(kind: str, collect: Callable[..., Any], known: dict[str, Any], *totals: Totals) -> dict[Any, Any]:
    return {name: each.values for name, each in _finish(kind, collect, known, *totals).values.items()}


def _finish(kind: str, collect: Callable[..., Any], known: dict[str, Any], *totals: Totals) -> Derived:
    # A pixel without frames divides by zero, and rightly becomes NaN.
    with np.errstate(divide="ignore", invalid="ignore"):
        sums = (each if isinstance(each, xr.Dataset) else as_dataset(each) for each in totals)
        return derived(KINDS[kind], known | dict(collect(*sums)))


def derived(kind: Kind, values: Mapping[Any, Any]) -> Derived:
    """Runs a kind's `derive` on sums and parameters, and gives its variables their stored types."""
    # Only the axes are coordinates here, since arithmetic compares coordinates at each step.
    result = dataset_of({name: variable(kind.fields[name], value) for name, value in values.items()}, (), {})
    checked: dict[Any, xr.Variable] = {name: result.variables[name] for name in CHECKED if name in result}
    faults = faults_of(result)
    if kind.computation.derive:
        result = kind.computation.derive(result)
    if faults:
        exact = [name for name, spec in kind.fields.items() if spec.adds or spec.role != "data"]
        result = withheld(result, faults, keep=exact)
    variables: dict[Any, xr.Variable] = {}
    held: list[np.ndarray[Any, Any]] = []
    for name, found in (checked | dict(result.variables)).items():
        spec = kind.fields.get(str(name))
        if spec and spec.role == "data":
            array = np.asarray(variable(spec, found).data, spec.dtype)
            # Scaling one variable must not change another.
            held.append(array.copy() if any(np.may_share_memory(array, other) for other in held) else array)
            variables[name] = variable(spec, held[-1])
        elif spec:
            variables[name] = found
            held.append(found.values)
    return Derived(variables, result.attrs.get("notes", ""))


def with_notes(kind: Kind, found: Derived, coords: Mapping[str, Any], attrs: Mapping[str, str]) -> xr.Dataset:
    """Returns the labelled result, with the notes of the derivation among its own."""
    record = Provenance.of(attrs).noting(found.notes, kind="derived")
    return labelled(kind, {**coords, **found.values}, record.attrs(attrs))
