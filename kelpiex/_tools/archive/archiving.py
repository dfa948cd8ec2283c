"""Makes archives on the workers: packs each file, joins the pieces, verifies the result and publishes it."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from dask.delayed import Delayed

from kelpiex._archive.index import Index, index_of, stored_options
from kelpiex._camera.names import ARCHIVE_ENDING
from kelpiex._camera.programs import COUNT_PROGRAMS
from kelpiex._camera.settings import Options
from kelpiex._campaign.output import locked
from kelpiex._hdf5.publish import DiskFull, publishing
from kelpiex._parallel.workers import TICK_S, StartWorkers, started
from kelpiex._runs.archived_folder import checksum_of
from kelpiex._runs.identity import digest
from kelpiex._runs.listing import Listing
from kelpiex._runs.source import find_listings
from kelpiex._tools.archive.other_files import LeftOut, changed_files, late_files
from kelpiex._tools.archive.pieces import PIECES_ENDING, piece_name, summary_of, write_piece
from kelpiex._tools.archive.plan import Plan, holds_exactly, keeping_all_of, plan_all
from kelpiex._tools.archive.verify import difference_from_source, file_problem, structure_problems
from kelpiex._tools.archive.writer import join_pieces
from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import Background, stop_if_asked
from kelpiex._util.limits import readable_size
from kelpiex._util.paths import absolute, shortened
from kelpiex._util.permissions import Access, access_of, mirror_folders
from kelpiex._util.progress import progress_bar

_MAX_SIDE_BY_SIDE = 16
_LONGEST_STEM = 200  # bytes


class Outcome(NamedTuple):
    target: Path
    status: str  # "done", "skipped" or "failed"
    notes: list[str]
    error: BaseException | None


def archive_source(
    source: Path, out: Path, options: Options, start: StartWorkers, say: Callable[[str], None]
) -> tuple[list[tuple[Path, str, int, str, str]], list[LeftOut]]:
    """Archives all that is at `source`, and returns the files that are left out after a row for each archive.

    A row has the archive's path, its status, its number of files, and the sizes before and after.
    """

    def find_runs() -> list[Listing]:
        found = find_listings(str(source), replace(options, raw_only=True))
        mirror_folders(source if source.is_dir() else found[0].folder, out)  # before the lock makes it
        return found

    with locked(out, find_runs, say) as listings:
        planned = plan_all(source, out, listings, replace(options, raw_only=True))
        statuses = dict.fromkeys(planned.sizes, "failed")
        for note in (note for plan in planned.plans for note in plan.notes):
            say(f"Warning: {note}")
        for error in planned.errors:
            say(f"Error: {error}")
        for target, status, notes, failure in archive_all(planned.plans, start) if planned.plans else ():
            for note in notes:
                say(f"Warning: {note}")
            if failure:
                say(f"Error: {failure if isinstance(failure, KelpieError) else repr(failure)}")
            statuses[target] = status
        held = (
            item.file for plan in planned.plans if statuses[plan.target] != "failed" for item in plan.held
        )
        left_out = [*planned.left_out, *changed_files(held)]
        left_out += late_files(absolute(source), out, planned.known) if source.is_dir() else []
    rows = []
    for target, sizes in planned.sizes.items():
        archived = "" if statuses[target] == "failed" else readable_size(target.stat().st_size)
        rows.append((target, statuses[target], len(sizes), readable_size(sum(sizes)), archived))
    return rows, left_out


def archive_all(plans: Sequence[Plan], start: StartWorkers) -> Iterator[Outcome]:
    """Yields the outcome of each plan as it ends. A full disk or a lost cluster ends them all."""
    samples = {os.path.dirname(path): path for path in (plan.items[0].file.path for plan in plans)}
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
                yield Outcome(work.plan.target, "failed" if error else future.result(), work.notes, error)
            if not bar.disable:
                under_way = sum(work.n_done + len(pool.workers.done_among(work.keys)) for work in running)
                bar.update(max(0, n_done + under_way - bar.n))


def _existing(path: Path) -> Path:
    return next(folder for folder in path.parents if folder.exists())


class _Work:
    def __init__(self, plan: Plan, background: Background) -> None:
        self.plan, self._background = plan, background
        stem = plan.target.name.removesuffix(ARCHIVE_ENDING)
        if len(os.fsencode(stem)) > _LONGEST_STEM:
            stem = shortened(stem, _LONGEST_STEM) + digest(stem)[:8]
        self._folder = plan.target.absolute().with_name(f".{stem}{PIECES_ENDING}")
        self.n_done, self.keys, self.notes = 0, list[Any](), list[str]()

    def make(self) -> str:
        plan, access = self.plan, self.plan.access
        if os.path.lexists(plan.target):
            index = index_of(str(plan.target.absolute()), fresh=True)
            checksums = self._checksums(index)
            plan = keeping_all_of(index, plan, checksums)
            self.notes += plan.notes[len(self.plan.notes) :]
            access = plan.access & access_of([plan.target], plan.target.parent)
            access.restrict(plan.target)
            if holds_exactly(index, plan, checksums) and self._is_sound(index):
                shutil.rmtree(self._folder, ignore_errors=True)
                return "skipped"
        self._write(plan, access)
        return "done"

    def _checksums(self, index: Index) -> dict[str, int]:
        """Reads the checksums of the raw files.

        Names, sizes and times cannot tell that they are the archived ones.
        """
        held = index.held
        items = [
            item for item in self.plan.held if item.name in held and item.file.size >= held[item.name].size
        ]
        checksums = self._compute([partial(checksum_of, item.file, held[item.name].size) for item in items])
        return dict(zip((item.name for item in items), checksums, strict=True))

    def _is_sound(self, index: Index) -> bool:
        calls: list[Callable[[], Any]] = [partial(file_problem, index.path, n) for n in index.held]
        if structure_problems(index) or any(self._compute(calls)):
            self.notes.append(f"{index.path} was damaged, and is made again.")
            return False
        return True

    def _write(self, plan: Plan, access: Access) -> None:
        counts = plan.settings["program"] in COUNT_PROGRAMS
        paths = {item.name: self._folder / piece_name(item.file, counts) for item in plan.held}
        with publishing(plan.target, overwrite=True) as unverified:
            access.make_folder(self._folder)
            for stale in set(self._folder.iterdir()) - set(paths.values()):
                stale.unlink()
            missing = [item for item in plan.held if summary_of(paths[item.name]) is None]
            self.n_done = len(paths) - len(missing)
            self._compute([partial(write_piece, e.file, counts, paths[e.name], access) for e in missing])
            try:
                access.create(unverified)
                self._join_and_verify(plan, unverified.absolute(), paths)
            except _Unsound as error:
                shutil.rmtree(self._folder, ignore_errors=True)
                raise KelpieError(
                    f"{error} {plan.target} was not written. Check the disks, and run the command again."
                ) from error
        shutil.rmtree(self._folder, ignore_errors=True)

    def _join_and_verify(self, plan: Plan, path: Path, paths: dict[str, Path]) -> None:
        pieces = {name: (piece, summary) for name, piece in paths.items() if (summary := summary_of(piece))}
        if len(pieces) < len(paths):
            raise _Unsound(f"What the workers wrote to {self._folder} is not all there.")
        join_pieces(path, plan.items, pieces, plan.settings | stored_options(plan.given), plan.source)
        if problems := structure_problems(index_of(str(path))):
            raise _Unsound(" ".join(problems))
        for difference in self._compute([partial(difference_from_source, str(path), e) for e in plan.held]):
            if difference:
                raise _Unsound(difference)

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
