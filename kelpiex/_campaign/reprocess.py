"""Drives a campaign: skips what is up to date, computes the rest side by side, keeps the catalogue."""

import os
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask

from kelpiex._campaign.job import MARK, Job
from kelpiex._campaign.output import Catalog, locked
from kelpiex._campaign.result_file import Groups, examine, publish, require_ours
from kelpiex._campaign.rows import done_row, failed_row
from kelpiex._campaign.work import MemoryBudget, computed
from kelpiex._campaign.workers.engine import Engine
from kelpiex._errors import KelpieError, KelpieWarning
from kelpiex._interrupts import Background
from kelpiex._progress import progress_bar
from kelpiex._store.catalog import Row
from kelpiex._store.publish import DiskFull

MAX_SIDE_BY_SIDE = 64
_TICK_S = 0.25

Say = Callable[[str], None]
# Takes one raw file of each folder, which its workers must be able to see.
StartEngine = Callable[[list[str]], AbstractContextManager[Engine]]


class Outcome(NamedTuple):
    status: str  # "done", "skipped" or "failed"
    row: Row


class Step(NamedTuple):
    job: Job
    action: str  # "compute", "skip" or "fail"
    reason: str


def dry_run(jobs: Sequence[Job], out: Path, *, force: bool, say: Say) -> list[Step]:
    """What `reprocess` would do. Nothing is written."""
    catalog = Catalog(out, say)
    steps = []
    for job in jobs:
        try:
            reason, groups = _examine(job, out, catalog, force)
            steps.append(Step(job, "compute" if groups is None else "skip", reason))
        except KelpieError as error:
            steps.append(Step(job, "fail", str(error)))
    return steps


def _examine(job: Job, out: Path, catalog: Catalog, force: bool) -> tuple[str, Groups | None]:
    assert job.fingerprint  # raises what is wrong with the run itself
    if force and require_ours(out / job.result, MARK, listed=catalog.lists(job)):
        return "forced", None
    return examine(out / job.result, job, listed=catalog.lists(job))


def reprocess(jobs: Sequence[Job], out: Path, start: StartEngine, *, force: bool, say: Say) -> list[Outcome]:
    """The outcome of each job. The engine is started only if there is something to compute."""
    with locked(out, jobs, say), warnings.catch_warnings():
        warnings.simplefilter("ignore", KelpieWarning)  # each is a note too, which is said with its run
        campaign = _Campaign(out, Catalog(out, say), say)
        campaign.catalog.review(jobs)
        try:
            with progress_bar("Comparing", len(jobs), "run", iterable=jobs) as each:
                to_do = [job for job in each if not campaign.settled(job, force)]
            if to_do:
                campaign.compute(to_do, start)
        except BaseException:
            with suppress(KelpieError):  # the first cause is the one to tell
                campaign.catalog.write()
            raise
        campaign.catalog.write()
    return [campaign.outcomes[job] for job in jobs]


def _refuse(*graph: Any, **options: Any) -> None:
    raise CancelledError


class _Campaign:
    def __init__(self, out: Path, catalog: Catalog, say: Say) -> None:
        self.out, self.catalog, self.say = out, catalog, say
        self.outcomes: dict[Job, Outcome] = {}
        self._budget = MemoryBudget()
        self._running: dict[Future[Row], tuple[Job, Counter[str]]] = {}

    def settled(self, job: Job, force: bool) -> bool:
        """Whether the job has its outcome without a read of its frames."""
        path = self.out / job.result
        try:
            reason, groups = _examine(job, self.out, self.catalog, force)
            if reason == "damaged":
                self.say(f"Warning: {path} is damaged, and is made again.")
            if groups is None:
                return False
            if reason != "up to date":
                publish(path, job, groups, listed=True)
            self._record(job, "skipped", done_row(job, groups, path.stat().st_mtime))
        except KelpieError as error:
            self._fail(job, error)
        return True

    def compute(self, jobs: list[Job], start: StartEngine) -> None:
        samples = {job.listing.folder: job.run.files[0].path for job in jobs}
        total = sum(job.run.n_frames for job in jobs)
        # Once the engine has stopped, Dask would give a run that is under way to its own threads.
        with dask.config.set(scheduler=_refuse):
            try:
                with (
                    Background() as background,
                    start(list(samples.values())) as engine,
                    progress_bar("Reprocessing", total, "frame", unit_scale=True, miniters=0) as bar,
                ):
                    self._drive(deque(jobs), engine, background, bar)
            finally:
                self._budget.close()

    def _drive(self, waiting: deque[Job], engine: Engine, background: Background, bar: Any) -> None:
        frames_done = 0
        while waiting or self._running:
            while waiting and len(self._running) < min(engine.side_by_side, MAX_SIDE_BY_SIDE):
                job, reads = waiting.popleft(), Counter[str]()
                self._running[background.submit(partial(self._process, job, reads))] = job, reads
            finished, _ = wait(self._running, _TICK_S, FIRST_COMPLETED)
            engine.check()  # first, since a lost cluster is no fault of a run
            for future in finished:
                job, _ = self._running.pop(future)
                frames_done += job.run.n_frames
                try:
                    self._record(job, "done", future.result())
                except Exception as error:  # whatever it is, it does not stop the other runs
                    self._fail(job, error)
            self.catalog.write(only_if_due=True)
            if not bar.disable:
                bar.update(max(0, frames_done + self._frames_under_way(engine) - bar.n))

    def _frames_under_way(self, engine: Engine) -> int:
        done = engine.reads_done()
        return sum(
            job.run.n_frames * done.get(name, 0) // n_tasks
            for job, reads in self._running.values()
            for name, n_tasks in list(reads.items())
        )

    def _process(self, job: Job, reads: Counter[str]) -> Row:
        path = self.out / job.result
        with computed(job, self._budget, reads) as groups:
            publish(path, job, groups, listed=self.catalog.lists(job))
            return done_row(job, groups, path.stat().st_mtime)

    def _record(self, job: Job, status: str, row: Row) -> None:
        self.outcomes[job] = Outcome(status, row)
        self.catalog.add(row)
        for line in row["notes"].splitlines():
            self.say(f"Warning: {job.result.removesuffix('.h5')}: {line}")

    def _fail(self, job: Job, error: Exception) -> None:
        if isinstance(error, DiskFull):
            raise error
        text = str(error) if isinstance(error, KelpieError) else f"{type(error).__name__}: {error}"
        path = self.out / job.result
        if os.path.exists(path) and str(path) not in text:
            text += f"\n{path} is left from before, and may be out of date."
        self._record(job, "failed", failed_row(job, text, time.time()))
        self.say(f"Error: {job.result.removesuffix('.h5')}: {text}")
