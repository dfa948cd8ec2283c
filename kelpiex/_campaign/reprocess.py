"""Drives a campaign: skips what is up to date, and computes the rest side by side."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kelpiex._camera.names import on_disk
from kelpiex._campaign.campaign import Campaign, Outcome, Say, opened
from kelpiex._campaign.job import Job
from kelpiex._campaign.output import locked
from kelpiex._parallel.workers import RunPool, StartWorkers, started
from kelpiex._util.errors import KelpieError
from kelpiex._util.progress import progress_bar

MAX_SIDE_BY_SIDE = 64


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


def reprocess(
    plan: Callable[[], list[Job]], out: Path, start: StartWorkers, *, force: bool, say: Say
) -> list[Outcome]:
    """The outcome of each job. The workers are started only if there is something to compute."""
    with (
        locked(out, plan, say, lambda job: job.folder) as jobs,
        opened(out, jobs, say, force=force) as campaign,
    ):
        with progress_bar("Comparing", len(jobs), "run", iterable=jobs) as each:
            outcomes = {job: outcome for job in each if (outcome := campaign.settled(job))}
        if to_do := [job for job in jobs if job not in outcomes]:
            outcomes |= _computed(campaign, to_do, start)
    return [outcomes[job] for job in jobs]


def _computed(campaign: Campaign, jobs: list[Job], start: StartWorkers) -> dict[Job, Outcome]:
    samples = {job.listing.folder: on_disk(job.run.files[0].path) for job in jobs}
    total = sum(job.run.n_frames for job in jobs)
    with (
        started(start, samples.values()) as pool,
        progress_bar("Reprocessing", total, "frame", unit_scale=True, miniters=0) as bar,
    ):
        return _drive(campaign, jobs, pool, bar)


def _drive(campaign: Campaign, jobs: list[Job], pool: RunPool, bar: Any) -> dict[Job, Outcome]:
    outcomes: dict[Job, Outcome] = {}
    frames_done = 0
    for ended, running in pool.side_by_side(campaign.make, jobs, MAX_SIDE_BY_SIDE):
        for job, future in ended.items():
            frames_done += job.run.n_frames
            outcomes[job] = campaign.record(job, future.result)
        campaign.catalog.write(only_if_due=True)
        if not bar.disable:
            batches = [campaign.sums_of(job).batch for job in running]
            done = pool.workers.done_among([key for batch in batches for key in batch.tasks])
            under_way = sum(
                before + frames * len(done.intersection(tasks)) // max(len(tasks), 1)
                for before, frames, tasks in batches
            )
            bar.update(max(0, frames_done + under_way - bar.n))
    return outcomes
