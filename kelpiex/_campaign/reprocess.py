"""Analyses every run below a folder: skips what is up to date, and computes the rest side by side.

With workers, a run is short up to 131,072 frames, and up to 4 million if it is a small part of a worker's
share. One worker then makes its whole result, and the calling process only gives that file its name and its
row. So a worker that outlives a killed command cannot replace a result. Other runs are split into reads of
up to 1 GB, and the calling process writes the result. It also does so if the workers cannot write to the
output folder, or if a result needs more than 600 MB. Users' measurements stay with it if the workers have
another current folder, or do not see the files that options name.
"""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import fields
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

from kelpiex._camera.names import on_disk
from kelpiex._camera.settings import Options
from kelpiex._campaign.campaign import Campaign, Say, opened
from kelpiex._campaign.fits import write_fits
from kelpiex._campaign.job import Job
from kelpiex._campaign.outcomes import PLAN_COLUMNS, Messages, Outcome, Step, failure, plan_cells
from kelpiex._campaign.output import locked
from kelpiex._campaign.plan import plan
from kelpiex._campaign.recipes.recipe import choices_of_flags, recipe_of
from kelpiex._campaign.remote import session
from kelpiex._campaign.stored_sums import Batch
from kelpiex._campaign.work import Written
from kelpiex._parallel.choice import Where
from kelpiex._parallel.workers import StartWorkers, Workers, started
from kelpiex._results.catalog import load_catalog, require_own_csv, write_csv
from kelpiex._results.catalog_layout import FILENAME
from kelpiex._util.errors import KelpieError, first_few, warn
from kelpiex._util.progress import progress_bar

MAX_SIDE_BY_SIDE = 256
ALWAYS_SHORT_FRAMES, NEVER_SHORT_FRAMES = 2**17, 2**22  # 270 MB and 8.6 GB
_RUNS_A_SHARE = 8
_Path = str | os.PathLike[str]


def reprocess(
    source: _Path,
    *,
    out: _Path,
    recipe: _Path | Mapping[str, Any] | None = None,
    force: bool = False,
    dry_run: bool = False,
    watch: bool = False,
    **flags: Any,
) -> pd.DataFrame:
    """Analyse every run below a folder, and redo only what has changed.

    Each run gets one HDF5 file in `out`, and a row in the catalogue there. The work goes to a Dask
    client if one is running, and otherwise to threads. After an interruption, finished runs are kept
    and the same call goes on from there. Each run's warnings are printed as it finishes. A run that
    fails does not stop the others: its row has the `error`, and a `KelpieWarning` names it.

    Args:
        source: The folder of raw files or archives, with all the folders below it.
        out: The folder for the results.
        recipe: The path of a TOML file, or a dict with the same tables: `defaults`, `runs`, `fits`
            and `cluster`.
        force: Redo runs that are up to date too.
        dry_run: Write nothing, and return the plan in place of the catalogue.
        watch: Follow an acquisition on `out/report.html`, until you interrupt it.
        **flags: The other flags of `kelpiex reprocess`, such as `find_pairs=True`, `clock="10MHz"`,
            `a=[(8, 8)]`, `workers=4` or `csv="runs.csv"`, and any key of a recipe's `defaults`. They
            override the recipe. Times are seconds, or text with a unit. `analyses` may hold your own
            measurements themselves, beside names.

    Returns:
        The catalogue of `out`, as `load_catalog` gives it.

    Examples:
        >>> runs = kx.reprocess("demo/raw/dark", out="dark_results", analyses=["dcr"])
        >>> runs.status.unique().tolist()
        ['done']
    """
    campaign = Reprocessing(
        source, _print, str, out=out, recipe=recipe, force=force, dry_run=dry_run, watch=watch, **flags
    )
    if dry_run:
        return pd.DataFrame(map(plan_cells, campaign.steps()), columns=PLAN_COLUMNS)
    if watch:
        with suppress(KeyboardInterrupt):  # the only way to end it
            campaign.watch(lower_priority=False)
        return load_catalog(campaign.out) if (campaign.out / FILENAME).exists() else pd.DataFrame()
    outcomes = campaign.run()
    campaign.export()
    for cause in campaign.failed_fits:
        warn(cause)
    if failed := [failure(each) for each in outcomes if each.status == "failed"]:
        listed = first_few(failed, 5, "\n")
        warn(f"{len(failed)} of {len(outcomes)} runs failed, and the next call tries them again:\n{listed}")
    return load_catalog(campaign.out)


def _print(text: str) -> None:
    from tqdm import tqdm

    tqdm.write(text, sys.stderr)


class Reprocessing:
    """The checked arguments of `kx.reprocess` or the command, and the things to do with them."""

    def __init__(
        self,
        source: _Path,
        say: Say,
        spelt: Callable[[str], str],
        /,
        *,
        out: _Path,
        recipe: Any = None,
        force: bool = False,
        dry_run: bool = False,
        watch: bool = False,
        csv: _Path | None = None,
        program: str | None = None,
        prefix: str | None = None,
        **flags: Any,
    ) -> None:
        """`say` prints a warning. `spelt` gives the name of a keyword as the user writes it."""
        root, self.out = Path(source).expanduser(), Path(out).expanduser()
        if not root.is_dir():
            raise KelpieError(f"{root} is no folder. Give the folder that holds the runs.")
        where = Where(**{each.name: flags.pop(each.name, None) for each in fields(Where)})
        if watch and (dry_run or where.n_chosen):
            others = "{}, {}, {} or {}".format(*map(spelt, ("dry_run", "workers", "scheduler", "cluster")))
            raise KelpieError(f"{spelt('watch')} does not go with {others}. Leave it out.")
        wanted = Options.of(program=program, prefix=prefix, growing=watch)
        document = recipe_of(recipe)
        self._start = where.start(document.cluster, self.out, say, spelt)
        self._to_plan = root, document, choices_of_flags(flags, recipe, spelt), wanted
        self._say, self._force, self._csv = say, force, Path(csv).expanduser() if csv else None
        self.failed_fits: list[str] = []  # the cause of each, after `run`
        if self._csv:
            require_own_csv(self._csv)

    def jobs(self) -> list[Job]:
        return plan(*self._to_plan)

    def steps(self) -> list[Step]:
        """What `run` would do. Nothing is written."""
        jobs, messages = self.jobs(), Messages(self._say)
        campaign = Campaign(self.out, self._say, force=self._force)
        steps = []
        for job in jobs:
            notes = []
            try:
                reason, result = ("up to date", True) if campaign.stamped(job) else campaign.examine(job)
                notes = [note.text for note in job.run.notes] + job.skipped
                steps.append(Step(job, "skip" if result else "compute", reason))
            except KelpieError as error:
                steps.append(Step(job, "fail", str(error)))
            for note in notes + job.scan_notes:
                messages.tell(job.result, note)
        messages.close()
        return steps

    def run(self) -> list[Outcome]:
        """The outcome of each job. The workers are started only if there is something to compute."""
        with (
            locked(self.out, self.jobs, self._say, lambda job: job.folder) as jobs,
            opened(self.out, jobs, self._say, force=self._force) as campaign,
        ):
            with progress_bar("Comparing", len(jobs), "run", iterable=jobs) as each:
                outcomes = {job: outcome for job in each if (outcome := campaign.settled(job))}
            if to_do := [job for job in jobs if job not in outcomes]:
                outcomes |= _computed(campaign, to_do, self._start)
            campaign.catalog.write()
            self.failed_fits = write_fits(self._to_plan[1].fits, self.out, self._say)
        return [outcomes[job] for job in jobs]

    def export(self) -> None:
        if self._csv:
            write_csv(self._csv, load_catalog(self.out))

    def watch(self, *, lower_priority: bool) -> NoReturn:
        from kelpiex._campaign.watch.follower import Watched
        from kelpiex._campaign.watch.watch import watch_tree

        options: dict[str, Any] = {"force": self._force, "csv": self._csv, "lower_priority": lower_priority}
        watch_tree(Watched(*self._to_plan), self.out, say=self._say, **options)


def _computed(campaign: Campaign, jobs: list[Job], start: StartWorkers) -> dict[Job, Outcome]:
    samples = {job.listing.folder: on_disk(job.run.files[0].path) for job in jobs}
    total = sum(job.run.n_frames for job in jobs)
    outcomes: dict[Job, Outcome] = {}
    with ExitStack() as stack:
        pool = stack.enter_context(started(start, samples.values()))
        bar = stack.enter_context(progress_bar("Reprocessing", total, "frame", unit_scale=True, miniters=0))
        groups = _in_two_rounds(jobs)
        campaign.short = short = _short_runs(groups, pool.workers.n_threads)
        call = pool.workers.call
        shared = stack.enter_context(session(campaign.out, jobs[0].inputs)) if call else None

        def on_a_worker(job: Job) -> Written | None:
            return call(shared.task(job)) if call and shared and job in short else None

        write, frames_done = partial(campaign.write, elsewhere=on_a_worker), 0
        for ended, running in chain(*(pool.side_by_side(write, each, MAX_SIDE_BY_SIDE) for each in groups)):
            for job, future in ended.items():
                frames_done += job.run.n_frames
                outcomes[job] = campaign.record(job, future.result)
            campaign.catalog.write(only_if_due=True)
            if not bar.disable:
                under_way = _frames_read([campaign.sums_of(job).batch for job in running], pool.workers)
                bar.update(max(0, frames_done + under_way - bar.n))
    return outcomes


def _in_two_rounds(jobs: list[Job]) -> tuple[list[Job], list[Job]]:
    """The first job to take another run stores that run's sums, which the later ones then need not read."""
    first = {other.job.result: job for job in reversed(jobs) for other in job.others}
    leading = set(first.values())
    return [job for job in jobs if job in leading], [job for job in jobs if job not in leading]


def _short_runs(rounds: tuple[list[Job], list[Job]], n_threads: int) -> set[Job]:
    """Those that one worker does alone: they are short, or a small part of that worker's share."""
    first, later = rounds
    frames = {job: sum(each.run.n_frames for each in {job, *(o.job for o in job.others)}) for job in first}
    frames |= {job: job.run.n_frames for job in later}
    short = set()
    for jobs in rounds:
        share = sum(frames[job] for job in jobs) / n_threads
        limit = min(max(share / _RUNS_A_SHARE, ALWAYS_SHORT_FRAMES), NEVER_SHORT_FRAMES)
        short |= {job for job in jobs if frames[job] <= limit}
    return short


def _frames_read(batches: list[Batch], workers: Workers) -> int:
    keys = [key for batch in batches for key in batch.tasks]
    done = workers.done_among(keys) if keys else set()
    return sum(
        before + frames * len(done.intersection(tasks)) // max(len(tasks), 1)
        for before, frames, tasks in batches
    )
