"""Drives a campaign: skips what is up to date, and computes the rest side by side."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask

from kelpiex._campaign.campaign import Campaign, Made, Outcome, Say, opened
from kelpiex._campaign.job import Job
from kelpiex._campaign.recipes.modules import hide_local_modules
from kelpiex._campaign.workers.engine import Engine
from kelpiex._client import active_client
from kelpiex._errors import KelpieError
from kelpiex._interrupts import Background
from kelpiex._progress import progress_bar
from kelpiex._raw.names import on_disk

MAX_SIDE_BY_SIDE = 64
_TICK_S = 0.25

# Takes one raw file of each folder, which its workers must be able to see.
StartEngine = Callable[[list[str]], AbstractContextManager[Engine]]


class Step(NamedTuple):
    job: Job
    action: str  # "compute", "skip" or "fail"
    reason: str


def dry_run(jobs: Sequence[Job], out: Path, *, force: bool, say: Say) -> list[Step]:
    """What `reprocess` would do. Nothing is written."""
    campaign = Campaign(out, say, force=force)
    steps = []
    for job in jobs:
        try:
            reason, result = ("up to date", True) if campaign.stamped(job) else campaign.examine(job)
            steps.append(Step(job, "skip" if result else "compute", reason))
        except KelpieError as error:
            steps.append(Step(job, "fail", str(error)))
    return steps


def reprocess(jobs: Sequence[Job], out: Path, start: StartEngine, *, force: bool, say: Say) -> list[Outcome]:
    """The outcome of each job. The engine is started only if there is something to compute."""
    with opened(out, jobs, say, force=force) as campaign:
        with progress_bar("Comparing", len(jobs), "run", iterable=jobs) as each:
            outcomes = {job: outcome for job in each if (outcome := campaign.settled(job))}
        if to_do := [job for job in jobs if job not in outcomes]:
            outcomes |= _computed(campaign, to_do, start)
    return [outcomes[job] for job in jobs]


def _refuse(*graph: Any, **options: Any) -> None:
    raise CancelledError


def _computed(campaign: Campaign, jobs: list[Job], start: StartEngine) -> dict[Job, Outcome]:
    samples = {job.listing.folder: on_disk(job.run.files[0].path) for job in jobs}
    total = sum(job.run.n_frames for job in jobs)
    # Once the engine has stopped, Dask would give a run that is under way to its own threads.
    with (
        dask.config.set(scheduler=_refuse),
        Background() as background,
        start(list(samples.values())) as engine,
        progress_bar("Reprocessing", total, "frame", unit_scale=True, miniters=0) as bar,
    ):
        if active_client():
            hide_local_modules()
        return _drive(campaign, deque(jobs), engine, background, bar)


def _drive(
    campaign: Campaign, waiting: deque[Job], engine: Engine, background: Background, bar: Any
) -> dict[Job, Outcome]:
    outcomes: dict[Job, Outcome] = {}
    running: dict[Future[Made], Job] = {}
    frames_done = 0
    while waiting or running:
        while waiting and len(running) < min(engine.side_by_side, MAX_SIDE_BY_SIDE):
            job = waiting.popleft()
            running[background.submit(partial(campaign.make, job))] = job
        finished, _ = wait(running, _TICK_S, FIRST_COMPLETED)
        engine.check()  # first, since a lost cluster is no fault of a run
        for future in finished:
            job = running.pop(future)
            frames_done += job.run.n_frames
            outcomes[job] = campaign.record(job, future.result)
        campaign.catalog.write(only_if_due=True)
        if not bar.disable:
            batches = [campaign.ledger_of(job).batch for job in running.values()]
            done = engine.done_among([key for batch in batches for key in batch.tasks])
            under_way = sum(
                before + frames * len(done.intersection(tasks)) // max(len(tasks), 1)
                for before, frames, tasks in batches
            )
            bar.update(max(0, frames_done + under_way - bar.n))
    return outcomes
