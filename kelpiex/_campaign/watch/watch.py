"""Keeps the results, the catalogue and the page of an output folder up to date, until Ctrl-C."""

import os
import re
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn, Self

from kelpiex._campaign.campaign import Campaign, Say, opened
from kelpiex._campaign.fits import write_fits
from kelpiex._campaign.inputs import Inputs
from kelpiex._campaign.output import locked
from kelpiex._campaign.plan import RecipeError, plan
from kelpiex._campaign.watch.follower import Watched, follower
from kelpiex._campaign.watch.live import RELOAD_S
from kelpiex._campaign.watch.results import Results
from kelpiex._campaign.watch.tree import Tree
from kelpiex._hdf5.publish import DiskFull, FileInUse
from kelpiex._parallel.workers import threads
from kelpiex._report.page import HEARTBEAT_S, Live, Report
from kelpiex._results.catalog import load_catalog, write_csv
from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import Background
from kelpiex._util.paths import absolute

_TICK_S = 0.5
_REST_OVER_WORK = 3
_LONGEST_REST_S = 10.0
_NICENESS = 5
_WAITING = Live("", ["Waiting for a finished file."], reload_s=RELOAD_S)


def watch_tree(
    watched: Watched, out: Path, *, force: bool, csv: Path | None, say: Say, lower_priority: bool
) -> NoReturn:
    """A lowered priority cannot be raised again, so it is only for a process that ends afterwards."""
    inputs, tree, say = Inputs(), Tree(absolute(watched.root)), _without_repeats(say)
    with (
        locked(out, partial(plan, *watched, inputs), say, lambda job: job.folder) as jobs,
        opened(out, jobs, say, force=force, keep_totals=True) as campaign,
        _Page(Report(out), say) as page,
        Background() as background,
        follower(watched) as connection,
    ):
        showing = background.submit(partial(page.follow, connection))
        say(f"Watching {watched.root}. Open {page.report.path} in a browser. Ctrl-C stops.")
        if lower_priority and sys.platform != "win32":
            os.nice(_NICENESS)  # the results can wait for the live section and the acquisition
        results, is_due, fits = Results(campaign), True, watched.recipe.fits
        with threads():
            while True:
                is_due = bool(tree.next_change(0 if is_due else _TICK_S)) or is_due or results.is_due
                if showing.done():
                    showing.result()
                if not is_due:
                    continue
                start = time.process_time()
                try:
                    if groups := results.update(plan(*watched, inputs)):
                        connection.send(groups)
                    problem = _write_tables(campaign, csv)
                    for cause in [] if problem or not campaign.catalog.rows else write_fits(fits, out, say):
                        say(f"Warning: {cause}")
                    page.refresh()
                except (DiskFull, RecipeError):
                    raise
                except KelpieError as error:  # such as a network drive that is away
                    problem = error
                if is_due := problem is not None:
                    say(f"Warning: {problem} Watching goes on.")
                # Resting spares the disk, and the processor where priorities cannot be set.
                if not results.is_due:
                    time.sleep(
                        min(max(_REST_OVER_WORK * (time.process_time() - start), _TICK_S), _LONGEST_REST_S)
                    )


def _write_tables(campaign: Campaign, csv: Path | None) -> KelpieError | None:
    """Writes the catalogue and the CSV file. Returns the error if a viewer has one of them open."""
    try:
        campaign.catalog.write()
        if csv and campaign.catalog.rows:
            write_csv(csv, load_catalog(campaign.out))
    except FileInUse as error:
        return error
    return None


def _without_repeats(say: Say) -> Say:
    """A run's warnings come again with each update, and only their numbers change."""
    said: set[tuple[str, ...]] = set()

    def say_once(text: str) -> None:
        *level_and_run, note = text.split(": ", 2)
        if (wording := (*level_and_run, re.sub(r"[0-9][0-9.,]*", "", note))) not in said:
            said.add(wording)
            say(text)

    return say_once


class _Page:
    """Writes the page, in a thread of its own, whenever the live section or the results have changed."""

    def __init__(self, report: Report, say: Say) -> None:
        self.report, self._say = report, say
        self.is_stale = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(KelpieError):
            self.report.write()  # without the live section, it stops reloading

    def refresh(self) -> None:
        self.report.refresh()
        self.is_stale.set()

    def follow(self, connection: Connection) -> None:
        live, due_at = _WAITING, time.monotonic()
        while True:
            if self.is_stale.is_set() or time.monotonic() >= due_at:
                self.is_stale.clear()
                due_at = time.monotonic() + HEARTBEAT_S
                try:
                    self.report.write(live)
                except DiskFull:
                    raise
                except KelpieError as error:
                    self._say(f"Warning: {error}")
                    self.is_stale.set()
            try:
                patience_s = _TICK_S
                while connection.poll(patience_s):
                    live, patience_s = connection.recv(), 0
                    self.is_stale.set()
            except (EOFError, OSError) as error:
                raise KelpieError(
                    "The process that draws the live section has ended, perhaps for lack of memory. "
                    "Start the command again."
                ) from error
