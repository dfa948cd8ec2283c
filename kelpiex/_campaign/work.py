"""Computes the result of one job from stored sums and a read. Each analysis stands or falls alone."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from kelpiex._campaign.catalog import done_row
from kelpiex._campaign.job import Job
from kelpiex._campaign.recipes.analyses import Other, Wanted
from kelpiex._campaign.recipes.modules import described
from kelpiex._campaign.result_file import Result, write_partial
from kelpiex._campaign.stored_sums import Needed, StoredSums, is_whole
from kelpiex._compat.xarray_internals import is_loaded
from kelpiex._engine.frames import frames_of
from kelpiex._engine.graph import Request
from kelpiex._engine.measurement import Analysis, execute, planned
from kelpiex._engine.sum_tiles import UsersSum
from kelpiex._engine.tally import Totals
from kelpiex._hdf5.publish import DiskFull
from kelpiex._hdf5.writer import stored_form
from kelpiex._results.catalog import Row
from kelpiex._results.layout import RESULTS
from kelpiex._runs.identity import digest
from kelpiex._schema.provenance import Provenance, attrs_from
from kelpiex._util.errors import KelpieError, TooLarge

_CODE_SUMS_BYTES = 70_000_000  # the checks of any timestamp run count its codes
MEMORY_BUDGET = 600_000_000
# The pixel groups of `groups_from`, by the identity of their search. A process does each search once.
_FOUND_GROUPS: dict[str, dict[str, Any]] = {}
_SEARCHING = threading.Lock()


class MemoryBudget:
    """Holds a run back until its result fits in memory beside the others. A larger one runs alone."""

    def __init__(self, n_bytes: int = MEMORY_BUDGET) -> None:
        self._total = self._free = n_bytes
        self._closed = False
        self._changed = threading.Condition()

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """The share of one run. Its function waits until there is room for so many bytes in all."""
        held = 0

        def resize(n_bytes: int) -> None:
            nonlocal held
            n_bytes = min(n_bytes, self._total)
            with self._changed:
                # Two runs that kept their shares while they waited for more could wait for ever.
                self._free, held = self._free + held, 0
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._closed or self._free >= n_bytes)
                if self._closed and n_bytes:
                    raise CancelledError
                self._free, held = self._free - n_bytes, n_bytes

        try:
            yield resize
        finally:
            resize(0)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


class _ReadFailed(Exception):
    """Unlike a refusal of the analysis, this may pass, so the analysis is tried again next time."""


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (CancelledError, DiskFull):
        raise
    except Exception as error:
        raise _ReadFailed from error


class Written(NamedTuple):
    """A result that is validated and on the disk, and lacks only its name."""

    partial: Path
    row: Row
    skipped: Sequence[str]
    failed: Mapping[str, str]
    provided: dict[str, Any]
    counts: dict[str, Any]  # the hits and frames of each pixel


class Work:
    """Hands the analyses of one run to `execute`, with the stored sums as the source of their totals."""

    def __init__(self, job: Job, wanted: dict[str, Wanted], sums_of: Callable[[Job], StoredSums]) -> None:
        self._job, self._wanted, self._sums_of = job, wanted, sums_of
        self._frames = frames_of(job.dataset())
        self._skipped = {name: each.obstacle for name, each in wanted.items() if each.obstacle}
        self._failed: dict[str, str] = {}
        self._code = {name: self._code_identity(name) for name in wanted}
        self._whole_or_none = False
        self._for_later: Sequence[Needed] = ()  # sums that join the first read
        self.provided: dict[str, Any] = {}  # the options that analyses have given to others

    def written(self, out: Path, reserve: Callable[[int], None], *, whole_or_none: bool = False) -> Written:
        """Computes and writes the result. `reserve` is told how much memory that will take.

        With `whole_or_none`, an analysis that does not fit in memory raises, and is not skipped.
        """
        job, self._whole_or_none = self._job, whole_or_none
        groups = self._groups(lambda n: reserve(n + self._frames.is_timestamps * _CODE_SUMS_BYTES))
        if not job.is_input:
            self._sums_of(job).forget_unused()
        result = Result(groups, job.scan, list(self._skipped), self._failed)
        counts = {name: groups["hitmap"].variables[name].values for name in ("hits", "n_frames")}
        path = write_partial(out / job.result, job, result)
        row = done_row(job.result, result, path.stat().st_mtime, job)  # as a rebuilt catalogue has it
        return Written(path, row, result.skipped, result.failed, self.provided, counts)

    def _groups(self, reserve: Callable[[int], None] = lambda n_bytes: None) -> dict[str, xr.Dataset]:
        analyses = self._analyses(list(self._wanted))
        results = execute(self._frames, analyses, self._totals, attempt=self._attempt, reserve=reserve)
        groups = {}
        for name in [name for name in self._job.inputs.kinds if name in results]:
            with self._attempt(name):
                result = results.pop(name)
                if not all(map(is_loaded, result.variables.values())):
                    result = result.compute(scheduler=self._sums_of(self._job).scheduler)
                if self._job.inputs.is_own(name):
                    result = result.compute()  # it may hold arrays of a file that the function opened
                    stored_form(RESULTS, result, "its result cannot be saved")
                    if self._code[name] != self._code_identity(name):
                        raise KelpieError("a file that its options name was changed while it ran.")
                groups[name] = result
        for group in groups.values():
            group.attrs = group.attrs | Provenance.of(group).checked_by(groups["quality"]).attrs()
        notes = [f"Skipped {name}: {cause}" for name, cause in self._skipped.items()]
        notes += [f"The analysis {name} failed: {cause}" for name, cause in self._failed.items()]
        groups["hitmap"].attrs = attrs_from(groups["hitmap"], *notes)
        return groups

    def _code_identity(self, name: str) -> list[str]:
        return self._job.inputs.code_identity(self._wanted[name].kind, self._wanted[name].options)

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        """A built-in analysis that refuses is skipped. Whatever else raises has failed."""
        try:
            yield
        except (CancelledError, DiskFull):
            raise
        except (Exception, SystemExit) as error:
            cause = error.__cause__ if isinstance(error, _ReadFailed) and error.__cause__ else error
            if self._wanted[name].kind.choice.required or (
                self._whole_or_none and isinstance(cause, TooLarge)
            ):
                raise cause from None
            text = " ".join((str(cause) if isinstance(cause, KelpieError) else described(cause)).splitlines())
            is_refusal = isinstance(error, KelpieError) and not self._job.inputs.is_own(name)
            (self._skipped if is_refusal else self._failed)[name] = text

    def _analyses(self, names: Sequence[str]) -> dict[str, Analysis]:
        """Those that can be done, with calibrations and other runs in place of their names."""
        analyses = {}
        for name in sorted(names, key=lambda name: not self._wanted[name].kind.choice.required):
            wanted, own = self._wanted[name], self._job.inputs.own.get(name)
            if name not in self._skipped:
                with self._attempt(name):
                    analyses[name] = Analysis(
                        # Each run gets its own copy of a user's code, which may change its globals.
                        own.copy().kind if own else wanted.kind,
                        {key: self._resolved(value) for key, value in wanted.options.items()},
                        {wanted.provider: partial(self._provide, wanted.provider)} if wanted.provider else {},
                    )
        return analyses

    def _provide(self, name: str, result: xr.Dataset) -> dict[str, Any]:
        provides = self._wanted[name].kind.choice.provides
        assert provides
        keywords, values_in = provides
        if not self.provided.keys() >= set(keywords):
            self.provided |= zip(keywords, values_in(result), strict=True)
        return {keyword: self.provided[keyword] for keyword in keywords}

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, Path):
            return self._job.inputs.calibration(value)[0]
        if not isinstance(value, Other):
            return value
        return self._found_in(value)[value.keyword] if value.keyword else self._result_of(value)

    def _found_in(self, other: Other) -> dict[str, Any]:
        provides = other.wanted[str(other.analysis)].kind.choice.provides
        assert provides
        with _SEARCHING:
            if (key := str(self._job.identity_of(other))) not in _FOUND_GROUPS:
                found = provides[1](self._result_of(other))
                _FOUND_GROUPS[key] = dict(zip(provides[0], found, strict=True))
        self.provided |= _FOUND_GROUPS[key]
        return _FOUND_GROUPS[key]

    def _result_of(self, value: Other) -> xr.Dataset:
        work = Work(value.job, value.wanted, self._sums_of)
        with _reading():
            work._for_later = self._all_sums_of(value.job)
            groups = work._groups()
        if value.analysis is None:
            ds = work._frames.ds
            return ds.assign_attrs(Provenance.of(ds).checked_by(groups["quality"]).attrs())
        if value.analysis not in groups:
            cause = next(iter((work._failed | work._skipped).values()))
            raise KelpieError(f"{value.job.name} gives no {value.analysis}: {cause}")
        return groups[value.analysis]

    def _all_sums_of(self, other: Job) -> list[Needed]:
        """The built-in sums of an input run, also for its own result, which then costs no second read."""
        purposes = [each.wanted for each in self._job.others if each.job is other]
        needed = []
        for wanted in purposes if other.choices.skip else [*purposes, other.wanted]:
            work = Work(other, wanted, self._sums_of)
            names = [n for n, each in wanted.items() if each.kind.reads_frames and not each.others]
            for name, (kind, options, options_from) in work._analyses(names).items():
                with work._attempt(name):
                    sums = () if options_from else planned(kind, work._frames, options).sums
                    needed += [Needed(Request.of(work._frames.reading, each)) for each in sums]
        return needed

    def _totals(self, asked: Mapping[str, Sequence[Request]]) -> Callable[[str], list[Totals | None]]:
        """The source of totals for `execute`. It tries one read for all the analyses first.

        If that fails, each analysis reads for itself, which shows whose fault it is.
        """
        needed = {name: [self._needed(name, each) for each in its] for name, its in asked.items()}
        of_this_run = [each for its in needed.values() for job, each in its if job is self._job]
        ours = [each for each in of_this_run if not each.owner]
        everything, self._for_later = [*of_this_run, *self._for_later], ()
        for together in [everything] if len(ours) == len(everything) else [everything, ours]:
            try:
                with _reading():
                    self._sums_of(self._job).totals(self._job, together)
                break
            except _ReadFailed:
                continue

        def totals_of(name: str) -> list[Totals | None]:
            found: dict[int, Totals] = {}
            for job in {job for job, _ in needed[name] if job}:
                its = {place: each for place, (of, each) in enumerate(needed[name]) if of is job}
                with _reading():
                    found |= zip(its, self._sums_of(job).totals(job, list(its.values())), strict=True)
            return [found.get(place) for place in range(len(needed[name]))]

        return totals_of

    def _needed(self, name: str, request: Request) -> tuple[Job | None, Needed]:
        """With the job that stores this sum. A sum over a selection of the frames is not stored."""
        jobs = self._job, *(other.job for other in self._wanted[name].others)
        owner = digest(self._code[name]) if isinstance(request.sum, UsersSum) else ""
        return next((job for job in jobs if is_whole(request.reading, job)), None), Needed(request, owner)
