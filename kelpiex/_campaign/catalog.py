"""The catalogue of an output folder while a command keeps it, and the row of each run."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from kelpiex._camera.names import on_disk, parse_name
from kelpiex._camera.reader import RawFile
from kelpiex._campaign.job import Job
from kelpiex._campaign.output import WORKING
from kelpiex._campaign.result_file import Result, raw_files_of, read_result, require_ours
from kelpiex._hdf5.publish import FileInUse, publishing
from kelpiex._results.catalog import Row, read_catalog, write_catalog
from kelpiex._results.catalog_layout import CATALOG, FILENAME, original_name, superseded_note
from kelpiex._results.headlines import as_columns
from kelpiex._results.summary import summarise
from kelpiex._runs.identity import digest, identity_at, identity_of
from kelpiex._schema.shared import SETTINGS
from kelpiex._schema.spec import storable_text
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.version import __version__

_STAMPS = f"{WORKING}/stamps.json"
_WRITING_SHARE = 0.02


class Catalog:
    """Rows are added as runs finish. The results hold the truth, so a lost row comes back from them.

    A stamp says that a result was found whole and up to date, and that its row is its own. While the
    file's size and time stay the same, nobody need open it again.
    """

    def __init__(self, out: Path, say: Callable[[str], None]) -> None:
        self._out, self._say = out, say
        self.rows: dict[str, Row] = {}
        self._stamps: dict[str, tuple[str, list[str]]] = {}  # with the analyses that were skipped
        self._unwritten = False
        self._next_write = 0.0
        if require_ours(out / FILENAME, CATALOG.name):
            try:
                self.rows = {row["result"]: row for row in read_catalog(out / FILENAME)}
            except KelpieError:
                say(f"Warning: {out / FILENAME} cannot be read, and is made again from the results.")
            with suppress(OSError, ValueError, LookupError, TypeError):
                stored = json.loads((out / _STAMPS).read_bytes())
                if stored["catalog"] == _status(out / FILENAME):
                    self._stamps = {
                        name: (stored["results"][name][0], list(stored["results"][name][1]))
                        for name in self.rows
                        if name in stored["results"]
                    }
        self._done_before = {name for name, row in self.rows.items() if row["status"] == "done"}

    def lists(self, job: Job) -> bool:
        return storable_text(job.result) in self._done_before

    def stamped(self, job: Job) -> tuple[Row, list[str]] | None:
        """The row and the skipped analyses, if the job's result is known to be up to date."""
        name = storable_text(job.result)
        stamp, skipped = self._stamps.get(name, ("", []))
        return (self.rows[name], skipped) if stamp == self._stamp(job) else None

    def _stamp(self, job: Job) -> str:
        # Another release may make another row of the same result.
        return digest(
            [__version__, job.fingerprint, job.scan, job.scan_notes, _status(self._out / job.result)]
        )

    def add(self, row: Row) -> None:
        name = storable_text(row["result"])
        self.rows[name] = row
        self._stamps.pop(name, None)
        self._unwritten = True

    def add_up_to_date(self, job: Job, row: Row, skipped: Sequence[str]) -> None:
        name, stamp = storable_text(job.result), (self._stamp(job), list(skipped))
        if self._stamps.get(name) != stamp or self.rows[name].files != row.files:
            self.add(row)
            self._stamps[name] = stamp

    def add_file(self, path: Path) -> None:
        """A result that no job of this command accounts for."""
        try:
            self.add(
                done_row(path.relative_to(self._out).as_posix(), read_result(path), path.stat().st_mtime)
            )
        except KelpieError as error:
            self._say(f"Warning: {path} gets no row in the catalogue. {error}")

    def remove(self, name: str) -> None:
        self._unwritten |= self.rows.pop(storable_text(name), None) is not None
        self._stamps.pop(storable_text(name), None)

    def others(self, jobs: Sequence[Job]) -> dict[str, Row]:
        own = {storable_text(job.result) for job in jobs}
        return {name: row for name, row in self.rows.items() if name not in own}

    def complete(self, jobs: Sequence[Job]) -> None:
        """Gives a row to every result in the folder that has none, or only that of an old catalogue."""
        known = {name for name, row in self.rows.items() if not (row.is_migrated and row["status"] == "done")}
        known |= {storable_text(job.result) for job in jobs}
        paths = _files_of(jobs)
        for path in _hdf5_files(self._out):
            name = storable_text(path.relative_to(self._out).as_posix())
            if name not in known and raw_files_of(path) and not _is_superseded(path, paths):
                self.add_file(path)

    def review(self, jobs: Sequence[Job]) -> None:
        """Rows of runs outside this command stay, unless they are gone or would count files twice."""
        paths = _files_of(jobs)
        orphans = []
        for name, row in self.others(jobs).items():
            path = self._out / name
            has_raw, shares_paths = has_raw_files(row), not paths.keys().isdisjoint(row.files)
            if row["status"] != "done":
                if shares_paths or not has_raw:
                    self.remove(name)
            elif not os.path.exists(path):
                self.remove(name)
            elif shares_paths and _is_superseded(path, paths, row.files):
                self._say(f"Warning: {path} is out of date: its run has another name. Delete it.")
                self.remove(name)
            elif not has_raw and not original_name(name):
                orphans.append(name)
        if orphans:
            self._say(
                f"Warning: the raw files of {first_few(sorted(orphans), 3)} are gone, and these results "
                "stay in the catalogue. If the files were only renamed, delete the results, or those runs "
                "are listed twice."
            )

    def write(self, *, only_if_due: bool = False) -> None:
        """A catalogue of a million files takes seconds, so writing gets a small share of the time."""
        start = time.monotonic()
        if self._unwritten and (not only_if_due or start >= self._next_write):
            try:
                write_catalog(self._out / FILENAME, [self.rows[name] for name in sorted(self.rows)])
                stamps = {"catalog": _status(self._out / FILENAME), "results": self._stamps}
                with publishing(self._out / _STAMPS, overwrite=True) as partial:
                    partial.write_text(json.dumps(stamps), encoding="ascii")
                self._unwritten = False
            except FileInUse as error:
                if not only_if_due:
                    raise FileInUse(f"{error} The results are kept, and will not be redone.") from error
            self._next_write = start + (time.monotonic() - start) / _WRITING_SHARE


def has_raw_files(row: Row) -> bool:
    return any(os.path.exists(on_disk(path)) for path in row.files)


def _status(path: Path) -> list[Any]:
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def _files_of(jobs: Sequence[Job]) -> dict[str, RawFile]:
    """By path, in every form in which they are there."""
    entries = (entry for job in jobs for entry in (*job.listing.entries, *job.listing.entries_of_twins))
    return {storable_text(entry.file.path): entry.file for entry in entries}


def _is_superseded(path: Path, in_jobs: dict[str, RawFile], files: Sequence[str] = ()) -> bool:
    """Whether all its raw files are still there as they were, and belong to a run of another name."""
    held = raw_files_of(path)
    if held is None:
        return True
    files = files or held.paths
    if in_jobs.keys().isdisjoint(files):
        return False
    try:  # a file in an archive has no path that the system knows
        return set(held.identities) <= {
            identity_of(in_jobs[f]) if f in in_jobs else identity_at(f) for f in files
        }
    except KelpieError:
        return False


def _hdf5_files(out: Path) -> Iterator[Path]:
    """A folder with a catalogue of its own is another campaign's."""
    for folder, subfolders, names in os.walk(out):
        if FILENAME in names and Path(folder) != out:
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".h5"))


def done_row(name: str, result: Result, finished_s: float, job: Job | None = None) -> Row:
    """`job` knows where the raw files lie today."""
    groups = result.groups
    summary = summarise(groups, result.scan)
    paths = groups["hitmap"].file_path.values.tolist()
    notes = [*summary.warnings, *(job.scan_notes if job else ())]
    if original_name(name):
        summary, notes = replace(summary, values={}), [superseded_note(name), *notes]
    values, described = as_columns(summary.values)
    prefix = job.listing.prefix if job else parse_name(os.path.basename(paths[0])).prefix
    columns = _identity(name, prefix, finished_s) | {
        "status": "done",
        "verdict": summary.verdict,
        "analyses": " ".join(sorted(groups)),
        "notes": "\n".join(dict.fromkeys(notes)),
        **summary.settings,
    }
    hot = np.argwhere(groups["dcr"].hot.values).tolist() if "hot_fraction" in summary.values else []
    row = Row(columns | values, paths, [(row, col) for row, col in hot], result.scan, described)
    return at_todays_paths(row, job) if job else row


def at_todays_paths(row: Row, job: Job) -> Row:
    return replace(row, files=[file.path for file in job.run.files])


def failed_row(job: Job, error: str, finished_s: float) -> Row:
    settings = {name: value for name, value in job.listing.settings.given().items() if name in SETTINGS}
    columns = {"status": "failed", "error": error, "program": job.program, "n_files": len(job.paths)}
    return Row(
        _identity(job.result, job.listing.prefix, finished_s) | settings | columns, job.paths, [], job.scan
    )


def _identity(name: str, prefix: str, finished_s: float) -> dict[str, Any]:
    return {
        "result": name,
        "folder": PurePosixPath(name).parent.as_posix(),
        "prefix": prefix,
        "finished": np.datetime64(int(finished_s), "s"),
    }
