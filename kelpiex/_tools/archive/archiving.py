"""Makes archives on the workers of a campaign: packs each file, joins the pieces, verifies, publishes."""

import glob
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from dask.delayed import Delayed

from kelpiex._archive.index import stored_options
from kelpiex._camera.programs import COUNT_PROGRAMS
from kelpiex._hdf5.publish import DiskFull, publishing
from kelpiex._hdf5.validator import problems_of
from kelpiex._parallel.workers import TICK_S, StartWorkers, started
from kelpiex._tools.archive.pieces import piece_name, summary_of, write_piece
from kelpiex._tools.archive.plan import Plan
from kelpiex._tools.archive.writer import Item, join_pieces, verify
from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import Background, stop_if_asked
from kelpiex._util.progress import progress_bar

_MAX_SIDE_BY_SIDE = 16


def archive_all(plans: Sequence[Plan], start: StartWorkers) -> Iterator[tuple[Plan, BaseException | None]]:
    """Yields each run as it ends, with its error. A full disk or a lost cluster ends them all."""
    samples = {os.path.dirname(plan.source): plan.items[0].file.path for plan in plans}
    n_steps, n_done = 2 * sum(len(plan.held) for plan in plans), 0
    with (
        started(start, [*samples.values(), str(_existing(plans[0].target.absolute()))]) as pool,
        progress_bar("Archiving", n_steps, "step", miniters=0) as bar,
    ):
        works = [_Work(plan, pool.background) for plan in plans]
        for ended, running in pool.side_by_side(_Work.make, works, _MAX_SIDE_BY_SIDE):
            for work, future in ended.items():
                error = future.exception()
                if error and (isinstance(error, DiskFull) or not isinstance(error, Exception)):
                    raise error
                n_done += 2 * len(work.plan.held)
                yield work.plan, error
            if not bar.disable:
                under_way = sum(work.n_done + len(pool.workers.done_among(work.keys)) for work in running)
                bar.update(max(0, n_done + under_way - bar.n))


def _existing(path: Path) -> Path:
    return next(folder for folder in path.parents if folder.exists())


def pieces_folder(target: Path) -> Path:
    return target.absolute().with_name(f".{target.name}.pieces")


class _Work:
    def __init__(self, plan: Plan, background: Background) -> None:
        self.plan, self._folder, self._background = plan, pieces_folder(plan.target), background
        self.n_done, self.keys = 0, list[Any]()

    def make(self) -> None:
        plan = self.plan
        counts = plan.settings["program"] in COUNT_PROGRAMS
        paths = {item.name: self._folder / piece_name(item.file, counts) for item in plan.held}
        with publishing(plan.target, overwrite=True) as unverified:
            self._folder.mkdir(exist_ok=True)
            # What a killed command left. This one holds the lock of the output folder.
            partials = plan.target.parent.glob(f"{glob.escape(plan.target.name)}.*.partial")
            for stale in {*self._folder.iterdir(), *partials} - set(paths.values()):
                stale.unlink()
            missing = [item for item in plan.held if summary_of(paths[item.name]) is None]
            self.n_done = len(paths) - len(missing)
            self._compute([partial(write_piece, item.file, counts, paths[item.name]) for item in missing])
            try:
                self._join_and_verify(unverified.absolute(), paths)
            except _Unsound as error:
                shutil.rmtree(self._folder, ignore_errors=True)
                raise KelpieError(
                    f"{error} {plan.target} was not written. Check the disks, and run the command again."
                ) from error
        shutil.rmtree(self._folder, ignore_errors=True)

    def _join_and_verify(self, path: Path, paths: dict[str, Path]) -> None:
        plan = self.plan
        pieces = {name: (piece, summary) for name, piece in paths.items() if (summary := summary_of(piece))}
        if len(pieces) < len(paths):
            raise _Unsound(f"What the workers wrote to {self._folder} is not all there.")
        join_pieces(path, plan.items, pieces, plan.settings | stored_options(plan.given), plan.source)
        if problems := problems_of(path):
            raise _Unsound(f"The new archive is not valid: {'; '.join(problems)}.")
        for fault in self._compute([partial(_fault_of, str(path), item) for item in plan.held]):
            if fault:
                raise _Unsound(fault)

    def _compute(self, calls: list[Callable[[], Any]]) -> list[Any]:
        name = f"archive-{uuid4().hex}"
        graph: dict[Any, Any] = {(name, number): (call,) for number, call in enumerate(calls)}
        self.keys = list(graph)
        everything = Delayed(name, graph | {name: (list, self.keys)})
        # The command waits for this thread to tidy up, so it must not itself wait for a lost cluster.
        future = self._background.submit(partial(everything.compute, optimize_graph=False))
        while not wait([future], TICK_S).done:
            stop_if_asked()
        self.n_done, self.keys = self.n_done + len(calls), []
        return list(future.result())


class _Unsound(KelpieError):
    """The pieces cannot be trusted, so none is kept for the next try."""


def _fault_of(path: str, item: Item) -> str:
    """It does not raise, since other tasks would still have the archive open, which Windows cannot delete."""
    try:
        verify(path, item)
    except KelpieError as error:
        return str(error)
    return ""
