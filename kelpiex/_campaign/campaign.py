"""An output folder that a command holds, and the steps that bring one job up to date in it."""

import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kelpiex._campaign.catalog import Catalog, at_todays_paths, done_row, failed_row, has_raw_files
from kelpiex._campaign.job import SIGNATURE, Job
from kelpiex._campaign.outcomes import Messages, Outcome
from kelpiex._campaign.output import WORKING
from kelpiex._campaign.result_file import (
    Result,
    examine,
    is_of_other_data,
    move,
    raw_files_of,
    require_ours,
    set_aside,
    write_partial,
)
from kelpiex._campaign.stored_sums import StoredSums, totals_path
from kelpiex._campaign.work import MemoryBudget, Work, Written
from kelpiex._hdf5.publish import DiskFull, publish, remove_partials
from kelpiex._results.catalog import Row
from kelpiex._results.catalog_layout import original_name
from kelpiex._schema.spec import storable_text
from kelpiex._util.errors import KelpieError, KelpieWarning
from kelpiex._util.interrupts import uninterrupted

Say = Callable[[str], None]


@contextmanager
def opened(out: Path, jobs: Sequence[Job], say: Say, **options: Any) -> Iterator["Campaign"]:
    """The caller holds the folder's lock. However the block ends, the catalogue and totals are written."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", KelpieWarning)  # each is a note too, which is said with its run
        campaign = Campaign(out, say, **options)
        try:
            campaign.review(jobs)
            yield campaign
        except BaseException:
            with suppress(KelpieError):  # the first cause is the one to tell
                campaign.close()
            raise
        campaign.close()


class Campaign:
    """`write` may run in many threads at once. The other methods belong to one."""

    def __init__(self, out: Path, say: Say, *, force: bool = False, keep_totals: bool = False) -> None:
        """With `keep_totals`, a run's totals stay in memory until `release`."""
        self.out, self.say, self.catalog = out, say, Catalog(out, say)
        self._force, self._keep_totals = force, keep_totals
        # Whoever watches an acquisition needs the warnings of each run as it comes.
        self._messages = Messages(say, for_each_run=keep_totals)
        self.short: Collection[Job] = ()  # those that are not split between workers
        self._budget = MemoryBudget()
        self._sums: dict[str, StoredSums] = {}
        self.provided: dict[str, dict[str, Any]] = {}  # by result: keywords that analyses gave others
        self._begun: dict[Path, set[str]] = defaultdict(set)  # the names of files being written, by folder
        self._lock = threading.Lock()

    def review(self, jobs: Sequence[Job]) -> None:
        """Makes the catalogue list the results that are there, and renames those whose run was renamed."""
        self.catalog.complete(jobs)
        by_first_file = defaultdict(list)
        for name in self._unclaimed(jobs):
            if held := raw_files_of(self.out / name):
                by_first_file[held.identities[0]].append(name)
        for job in jobs if by_first_file else ():
            with suppress(KelpieError):  # the job will tell what is wrong with it
                for name in [n for file in job.file_identities for n in by_first_file.get(file, ())]:
                    self._take_back(job, name)
        self.catalog.review(jobs)

    def _unclaimed(self, jobs: Sequence[Job]) -> Iterator[str]:
        """The results that may belong to a run which now has another name."""
        paths = {storable_text(entry.file.path) for job in jobs for entry in job.listing.entries_of_twins}
        for name, row in self.catalog.others(jobs).items():
            is_loose = original_name(name) or not has_raw_files(row) or not paths.isdisjoint(row.files)
            if row["status"] == "done" and is_loose:
                yield name
        # A folder was renamed, and other data has taken its old name.
        for job in () if all(map(self.catalog.lists, jobs)) else filter(self.catalog.lists, jobs):
            with suppress(KelpieError):
                held = None if self.catalog.stamped(job) else raw_files_of(self.out / job.result)
                if held and set(held.identities).isdisjoint(job.file_identities):
                    yield job.result

    def _take_back(self, job: Job, name: str) -> None:
        """A result under another name may be this run's: its folder was renamed, or it was set aside."""
        path, held = self.out / job.result, raw_files_of(self.out / name)
        if held is None or not set(held.identities) <= set(job.file_identities):
            return
        if os.path.lexists(path):
            if not is_of_other_data(path, job.listing.folder, job.file_identities):
                return
            self._keep(job, set_aside(path))
        move(self.out / name, path)
        with suppress(OSError):
            totals_path(self.out, name).replace(totals_path(self.out, job.result))
        self.catalog.remove(name)

    def _keep(self, job: Job, kept: Path) -> None:
        self.say(
            f"Warning: {self.out / job.result} held the result of other data, which is kept as {kept.name}."
        )
        self.catalog.remove(job.result)
        self.catalog.add_file(kept)

    def update(self, job: Job) -> Outcome:
        """All the steps for one job, in this thread. Call `catalog.write` when the rows should show."""
        return self.settled(job) or self.record(job, lambda: self.write(job))

    def stamped(self, job: Job) -> tuple[Row, list[str]] | None:
        return None if self._force else self.catalog.stamped(job)

    def examine(self, job: Job) -> tuple[str, Result | None]:
        assert job.fingerprint  # raises what is wrong with the run itself
        path, listed = self.out / job.result, self.catalog.lists(job)
        if self._force and require_ours(path, SIGNATURE, listed=listed):
            return "forced", None
        return examine(path, job, listed=listed)

    def settled(self, job: Job) -> Outcome | None:
        """The job's outcome, if it has one without a read of its frames."""
        path = self.out / job.result
        try:
            if known := self.stamped(job):
                return self._up_to_date("skipped", job, at_todays_paths(known[0], job), known[1])
            reason, result = self.examine(job)
            if reason == "damaged":
                self.say(f"Warning: {path} is damaged, and is made again.")
            if result is None:
                return None
            if result.scan != job.scan:
                result = result._replace(scan=job.scan)
                self._note_begun(job)
                publish(write_partial(path, job, result), path, overwrite=True)
            row = done_row(job.result, result, path.stat().st_mtime, job)
            return self._up_to_date("skipped", job, row, result.skipped)
        except KelpieError as error:
            return self._failed(job, error)

    def sums_of(self, job: Job) -> StoredSums:
        with self._lock:
            if job.result not in self._sums:
                path, split = totals_path(self.out, job.result), job not in self.short
                if self._force:
                    path.unlink(missing_ok=True)
                self._sums[job.result] = StoredSums(path, in_memory=self._keep_totals, split=split)
            return self._sums[job.result]

    def write(self, job: Job, elsewhere: Callable[[Job], Written | None] | None = None) -> Written:
        """Writes the result, in this thread unless `elsewhere` does it. `record` then publishes it."""
        sums = [self.sums_of(each) for each in (job, *(other.job for other in job.others))]
        self._note_begun(job)
        if elsewhere and (written := elsewhere(job)):
            return written
        try:
            with self._budget.share() as reserve:
                return Work(job, job.wanted, self.sums_of).written(self.out, reserve)
        finally:
            for each in () if self._keep_totals else sums:
                each.release()

    def _note_begun(self, job: Job) -> None:
        path = self.out / job.result
        with self._lock:
            self._begun[path.parent].add(path.name)

    def _publish(self, job: Job, written: Written) -> None:
        path = self.out / job.result
        try:
            if is_of_other_data(path, job.listing.folder, job.file_identities, written.counts):
                self._keep(job, set_aside(path))
            # Asked again, since hours may have passed.
            is_there = require_ours(path, SIGNATURE, listed=self.catalog.lists(job))
            publish(written.partial, path, overwrite=is_there)
        finally:
            written.partial.unlink(missing_ok=True)
        self.provided[job.result] = written.provided

    def record(self, job: Job, written: Callable[[], Written]) -> Outcome:
        """Gives the job's result its name and its row, or else notes why there is none."""
        try:
            found = written()
            with uninterrupted():
                self._publish(job, found)
                self.catalog.add(found.row)
        except Exception as error:  # whatever it is, it does not stop the other runs
            return self._failed(job, error)
        row, skipped, failed = found.row, found.skipped, found.failed
        if not failed:
            return self._up_to_date("done", job, row, skipped)
        errors = [f"The analysis {name} failed: {cause}" for name, cause in failed.items()]
        for line in row["notes"].splitlines():
            self._messages.tell(job.result, line, is_error=line in errors)
        return Outcome("failed", row, skipped, list(failed))

    def _up_to_date(self, status: str, job: Job, row: Row, skipped: Sequence[str]) -> Outcome:
        self.catalog.add_up_to_date(job, row, skipped)
        for line in row["notes"].splitlines():
            self._messages.tell(job.result, line)
        return Outcome(status, row, skipped)

    def _failed(self, job: Job, error: Exception) -> Outcome:
        if isinstance(error, DiskFull):
            raise error
        text = str(error) if isinstance(error, KelpieError) else f"{type(error).__name__}: {error}"
        path = self.out / job.result
        # The failure takes the row, which the result of another folder's run must not lose.
        before, paths = self.catalog.rows.get(storable_text(job.result)), set(map(storable_text, job.paths))
        if before and paths.isdisjoint(before.files) and is_of_other_data(path, job.listing.folder, ()):
            with suppress(KelpieError):
                self._keep(job, set_aside(path))
        if os.path.exists(path) and str(path) not in text:
            text += f"\n{path} is left from before, and may be out of date."
        self.catalog.add(row := failed_row(job, text, time.time()))
        self._messages.tell(job.result, text, is_error=True)
        return Outcome("failed", row)

    def release(self, result: str) -> None:
        """Frees the memory of the totals that belong to the result of this name."""
        if sums := self._sums.get(result):
            sums.release()

    def close(self) -> None:
        self._messages.close()
        self._budget.close()
        # A worker that was stopped or killed leaves its files half written.
        remove_partials(self.out / WORKING, {each.path.name for each in self._sums.values()})
        for folder, names in self._begun.items():
            remove_partials(folder, names)
        self.catalog.write()
        for result in list(self._sums) if self._keep_totals else ():
            self.release(result)
