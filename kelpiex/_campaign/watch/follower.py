"""Makes the live section in a process of its own, so that no long result holds it up."""

import multiprocessing
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import dask

from kelpiex._camera.frame import FRAME_BYTES
from kelpiex._camera.settings import Options
from kelpiex._campaign.inputs import Inputs
from kelpiex._campaign.job import Job
from kelpiex._campaign.plan import plan
from kelpiex._campaign.recipes.choices import Choices, Recipe
from kelpiex._campaign.watch.live import RELOAD_S, NewestRun
from kelpiex._campaign.watch.results import written_ns
from kelpiex._campaign.watch.samples import Groups
from kelpiex._campaign.watch.tree import Tree
from kelpiex._report.page import Live
from kelpiex._util.errors import KelpieError, KelpieWarning
from kelpiex._util.interrupts import blocked, prepare_for_child_processes
from kelpiex._util.paths import absolute

_ROUND_S = 1.0  # drawing more often would only take time from the results


class Watched(NamedTuple):
    """The arguments of `plan`."""

    root: Path
    recipe: Recipe
    flags: Choices
    wanted: Options


@contextmanager
def follower(watched: Watched) -> Iterator[Connection]:
    """Starts the process. It sends each new `Live`, and is sent the groups of pixels found for each run."""
    prepare_for_child_processes()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_follow, args=(watched, theirs), daemon=True)
    # Ctrl-C reaches every process of a terminal, and would make this one print a traceback as it starts.
    with theirs, blocked("SIGINT"):
        process.start()
    try:
        yield ours
    finally:
        process.kill()  # it writes no file
        process.join()


def _follow(watched: Watched, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore", KelpieWarning)  # they stand on the page
    dask.config.set(scheduler="synchronous")
    tree, inputs, newest = Tree(absolute(watched.root)), Inputs(), NewestRun()
    found_groups: dict[str, Groups] = {}
    sent = Live("")
    if not Tree(absolute(watched.root)).changed():
        _warm_up()
    with suppress(EOFError, OSError):  # the command has ended
        while True:
            looked_s = time.time()
            is_due = bool(tree.next_change(0 if newest.is_behind else _ROUND_S)) or newest.is_behind
            while parent.poll():
                found_groups |= parent.recv()
                is_due = True
            start, live = time.monotonic(), None
            try:
                if is_due and (job := _newest_job(watched, tree, inputs)):
                    live = newest.section(job, found_groups)
            except Exception as error:  # the next file may well be better
                newest = NewestRun()
                cause = error if isinstance(error, KelpieError) else f"{type(error).__name__}: {error}"
                live = Live("", [f"The newest run cannot be shown: {cause}"], reload_s=RELOAD_S)
            latest = (live or sent)._replace(looked_s=looked_s)
            if live or latest.stopped != sent.stopped:
                parent.send(sent := latest)
            if is_due:
                time.sleep(max(0, start + (_ROUND_S if live else _ROUND_S / 10) - time.monotonic()))


def _warm_up() -> None:
    """Loading the kernels and the fonts would hold the first file up for seconds."""
    with TemporaryDirectory() as folder:
        Path(folder, "empty_ORT1.bin").write_bytes(bytes(FRAME_BYTES))
        (job,) = plan(Path(folder), Recipe(), Choices(a=[(0, 0)], b=[(1, 1)]), Options())
        NewestRun().section(job, {})


def _newest_job(watched: Watched, tree: Tree, inputs: Inputs) -> Job | None:
    for folder in tree.newest_first():
        if jobs := plan(*watched, inputs, folder=folder):
            return max(jobs, key=written_ns)
    return None
