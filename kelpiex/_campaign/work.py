"""Computes the result of one job. Each analysis stands or falls alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import xarray as xr
from dask.base import tokenize
from dask.delayed import Delayed

from kelpiex._campaign.job import Job
from kelpiex._campaign.memory import MemoryBudget
from kelpiex._campaign.recipes.analyses import Other, Wanted
from kelpiex._campaign.recipes.modules import described
from kelpiex._campaign.result_file import Result
from kelpiex._campaign.resume.ledger import Ledger, Request, is_whole
from kelpiex._campaign.resume.marks import digest
from kelpiex._engine.frames import frames_of
from kelpiex._engine.graph import TOTALS_OF, Reading
from kelpiex._engine.measurement import Plan, from_totals, planned
from kelpiex._engine.sums import Sum
from kelpiex._engine.tally import Totals
from kelpiex._hdf5.publish import DiskFull
from kelpiex._hdf5.writer import stored_form
from kelpiex._results.layout import RESULTS
from kelpiex._schema.labelled import notes_with
from kelpiex._schema.provenance import as_attribute, built_on, doubt_of, inputs_of
from kelpiex._util.errors import KelpieError

# Beside a result there are the sums that it is made of, and a copy for the file.
_COPIES = 3
_CODE_SUMS_BYTES = 70_000_000
_SEARCH_BYTES = 300_000_000  # for a result whose size depends on the data

LedgerOf = Callable[[Job], Ledger]


class _Unread(Exception):
    """A read failed. Unlike a refusal of the analysis, this may pass."""


class _NotYet(Exception):
    """A user's measurement looked at a sum while its sums were only being listed."""


class Work:
    def __init__(self, job: Job, wanted: dict[str, Wanted], ledger_of: LedgerOf) -> None:
        self._job, self._wanted, self._ledger_of = job, wanted, ledger_of
        self._ds = job.dataset()
        self._frames = frames_of(self._ds)
        self._options: dict[str, dict[str, Any]] = {}
        self._plans: dict[str, Plan] = {}
        self._requests: dict[str, list[Request]] = {}
        self._lazy: dict[str, xr.Dataset] = {}
        self._groups: dict[str, xr.Dataset] = {}
        self._skipped = {name: each.obstacle for name, each in wanted.items() if each.obstacle}
        self._failed: dict[str, str] = {}
        self.provided: dict[str, dict[str, Any]] = {}  # the keywords that each provider has given

    @contextmanager
    def computed(self, budget: MemoryBudget) -> Iterator[Result]:
        """The result lasts until the block ends, and so does its share of the budget."""
        providers = {each.provider for each in self._wanted.values()} - {""}
        self._prepare([name for name, each in self._wanted.items() if each.provider not in providers])
        if providers:
            with budget.room_for(self._n_bytes(providers)):
                self._read_together()
                self._finish(sorted(providers))
            self._prepare(list(self._wanted))
        with budget.room_for(self._n_bytes(self._plans.keys() - providers)):
            self._read_together()
            self._finish(list(self._wanted))
            groups = self._with_doubt_and_notes()
            try:
                yield Result(groups, self._job.scan, list(self._skipped), self._failed)
            finally:
                groups.clear()
                self._groups.clear()

    def _left(self, names: Sequence[str]) -> Iterator[str]:
        return (n for n in names if not (n in self._groups or n in self._skipped or n in self._failed))

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        """A built-in analysis that refuses is skipped. Whatever else raises has failed."""
        is_own, required = self._job.inputs.is_own(name), self._wanted[name].kind.choice.required
        try:
            with self._summing(name, self._served):
                yield
        except (CancelledError, DiskFull):
            raise
        except (Exception, SystemExit) as error:
            cause = error.__cause__ if isinstance(error, _Unread) and error.__cause__ else error
            if required:
                raise cause from None
            text = " ".join((str(cause) if isinstance(cause, KelpieError) else described(cause)).splitlines())
            is_refusal = isinstance(error, KelpieError) and not is_own
            (self._skipped if is_refusal else self._failed)[name] = text

    def _prepare(self, names: Sequence[str]) -> None:
        """Finds out which sums each analysis needs, so that they can share a read."""
        for name in self._left([name for name in names if name not in self._options]):
            wanted = self._wanted[name]
            with self._attempt(name):
                options = {key: self._resolved(value) for key, value in wanted.options.items()}
                if wanted.provider:
                    options |= self._provided_by(wanted.provider)
                self._options[name] = options
                if wanted.kind.computation.plan:
                    self._plans[name] = plan = planned(wanted.kind, self._frames, options)
                    self._requests[name] = [Request(self._frames.reading, s, tokenize(s)) for s in plan.sums]
                elif not wanted.kind.computation.follows:
                    self._list_sums(name)

    def _list_sums(self, name: str) -> None:
        """A function tells its sums only by asking for them. It is called again with their totals."""
        make, requests = self._wanted[name].kind.computation.make, self._requests.setdefault(name, [])
        assert make
        asked_any = False

        def listed(job: Job, asked: list[Request]) -> list[Callable[[], Totals]]:
            nonlocal asked_any
            asked_any = True
            requests.extend(asked if job is self._job else ())
            return [_not_yet] * len(asked)

        with self._summing(name, listed), suppress(_NotYet):
            result = make(self._ds, **self._options[name])
            if not asked_any:
                self._lazy[name] = result

    def _provided_by(self, name: str) -> dict[str, Any]:
        if name not in self.provided:
            provides = self._wanted[name].kind.choice.provides
            if name not in self._groups or not provides:
                raise KelpieError(f"it needs the result of {name}.")
            self.provided[name] = dict(zip(provides[0], provides[1](self._groups[name]), strict=True))
        return self.provided[name]

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, Path):
            return self._job.inputs.calibration(value)[0]
        if not isinstance(value, Other):
            return value
        work = Work(value.job, value.wanted, self._ledger_of)
        work._prepare(list(value.wanted))
        try:
            work._read_together(also=self._sums_of(value.job))
            work._finish(list(value.wanted))
        except (CancelledError, DiskFull):
            raise
        except Exception as error:
            raise _Unread from error
        groups = work._with_doubt_and_notes()
        if value.analysis is None:
            return work._ds.assign_attrs(as_attribute(doubt_of(groups["quality"])))
        if value.analysis not in groups:
            cause = next(iter((work._failed | work._skipped).values()))
            raise KelpieError(f"{value.job.name} gives no {value.analysis}: {cause}")
        return groups[value.analysis]

    def _sums_of(self, other: Job) -> list[Request]:
        """All that an input is needed for, its own result included, which then costs no second read."""
        purposes = [each.wanted for each in self._job.others if each.job is other]
        requests = []
        for wanted in purposes if other.choices.skip else [*purposes, other.wanted]:
            work = Work(other, wanted, self._ledger_of)
            work._prepare([name for name, each in wanted.items() if not each.provider and not each.others])
            requests += [request for its in work._requests.values() for request in its]
        return requests

    def _read_together(self, also: Sequence[Request] = ()) -> None:
        """If that fails, each analysis reads for itself later, which shows whose fault it is."""
        ledger, names = self._ledger_of(self._job), list(self._left(list(self._requests)))
        ours = [name for name in names if not self._job.inputs.is_own(name)]
        for chosen, more in [(names, also)] + [(ours, ())] * bool(ours != names or also):
            try:
                ledger.totals(self._job, [*(r for name in chosen for r in self._requests[name]), *more])
                return
            except (CancelledError, DiskFull):
                raise
            except Exception:
                continue

    def _finish(self, names: Sequence[str]) -> None:
        for name in self._left(sorted(names, key=lambda name: not self._wanted[name].kind.choice.required)):
            kind, options = self._wanted[name].kind, self._options[name]
            if kind.computation.follows and kind.computation.follows not in self._groups:
                continue  # what is said of that one explains it
            with self._attempt(name):
                start = [self._groups[kind.computation.follows]] if kind.computation.follows else []
                if name in self._lazy:
                    result = self._lazy.pop(name).compute()
                elif kind.computation.make and not kind.computation.plan:
                    result = kind.computation.make(*(start or [self._ds]), **options).compute()
                else:
                    totals = self._totals(self._job, self._requests[name])
                    result = from_totals(kind, self._frames, self._plans[name], totals)
                if self._job.inputs.is_own(name):
                    stored_form(RESULTS, result, "its result cannot be saved")
                self._groups[name] = result.assign_attrs(built_on(result, *start, **options))

    def _totals(self, job: Job, requests: list[Request]) -> list[Totals]:
        try:
            return self._ledger_of(job).totals(job, requests)
        except (CancelledError, DiskFull):
            raise
        except Exception as error:
            raise _Unread from error

    def _served(self, job: Job, requests: list[Request]) -> list[Callable[[], Totals]]:
        return [partial(dict, totals) for totals in self._totals(job, requests)]

    @contextmanager
    def _summing(self, name: str, answer: Callable[[Job, list[Request]], list[Any]]) -> Iterator[None]:
        """Every sum over the whole of this run or of an input goes to `answer`."""
        wanted, inputs = self._wanted[name], self._job.inputs
        owner = ""
        if inputs.is_own(name):
            owner = digest([name, inputs.modules.digest, self._job.described(wanted)])

        def totals_of(reading: Reading, sums: Sequence[Sum], tokens: Sequence[str]) -> list[Delayed]:
            for job in (self._job, *(other.job for other in wanted.others)):
                if is_whole(reading, job):
                    asked = [Request(reading, *each, owner) for each in zip(sums, tokens, strict=True)]
                    tasks = {f"totals-{uuid4().hex}": (each,) for each in answer(job, asked)}
                    return [Delayed(key, {key: task}) for key, task in tasks.items()]
            return reading.totals(sums, tokens)

        before = TOTALS_OF.set(totals_of)
        try:
            yield
        finally:
            TOTALS_OF.reset(before)

    def _n_bytes(self, names: Any) -> int:
        total = self._frames.is_timestamps * _CODE_SUMS_BYTES
        for name in self._left([name for name in names if name in self._plans]):
            kind, plan = self._wanted[name].kind, self._plans[name]
            axes = {**self._frames.files.coords, **plan.coords}
            for field in kind.fields.values():
                dims = [*field.dims, *([plan.leading] if plan.leading and field.leading else [])]
                total += _COPIES * 8 * math.prod(len(axes.get(dim, ())) for dim in dims)
            total += _SEARCH_BYTES * (not kind.computation.lazy)
        return total

    def _with_doubt_and_notes(self) -> dict[str, xr.Dataset]:
        doubt = doubt_of(self._groups["quality"])
        groups = {
            name: group.assign_attrs(as_attribute(doubt + inputs_of(group)))
            for name in self._job.inputs.kinds
            if (group := self._groups.get(name)) is not None
        }
        notes = [f"Skipped {name}: {cause}" for name, cause in self._skipped.items()]
        notes += [f"The analysis {name} failed: {cause}" for name, cause in self._failed.items()]
        if notes:
            groups["hitmap"].attrs["notes"] = notes_with(groups["hitmap"], *notes)
        return groups


def _not_yet() -> Totals:
    raise _NotYet
