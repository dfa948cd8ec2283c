"""Stores the totals of a run's sums, and reads only the files that they lack.

On disk they are a zip archive of arrays, which has checksums and holds no pickles.
"""

import json
import math
import threading
import time
import zipfile
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

import dask
import numpy as np
import zstandard

from kelpiex._campaign.job import Job
from kelpiex._campaign.output import WORKING
from kelpiex._engine import registry
from kelpiex._engine.graph import MAX_TASK_FRAMES, Reading, Request, added_up
from kelpiex._engine.tally import Tally, Totals, merge
from kelpiex._hdf5.publish import FileInUse, publishing
from kelpiex._runs.identity import Identity, digest, identity_of
from kelpiex._tiles.files import FileSource
from kelpiex._util.interrupts import stop_if_asked
from kelpiex._util.version import __version__

CHECKPOINT_S = 30.0
FIRST_BATCH_FRAMES = 2**20  # 2 GB. Later batches grow or shrink until one takes CHECKPOINT_S.
_GROWTH = 16
_INDEX = "index.json"


class Needed(NamedTuple):
    """One sum over all the frames of a run."""

    request: Request
    owner: str = ""  # for a user's sum, the identity of its measurement and of the files that options name

    @property
    def key(self) -> str:
        return f"{self.request.token}-{self.request.reading.grid_token}-{self.owner}"


class Entry(NamedTuple):
    """One sum over some of a run's files."""

    files: frozenset[int]  # their numbers in the run
    totals: Totals
    by_number: bool  # it may depend on those numbers in any way, as a user's sum or a time series does


class Batch(NamedTuple):
    """The read that is under way, for a progress bar."""

    frames_before: int
    frames: int = 0
    tasks: Sequence[Any] = ()  # the keys of those that read


def totals_path(out: Path, result: str) -> Path:
    return out / WORKING / f"{digest(result)}.npz"


def is_whole(reading: Reading, job: Job) -> bool:
    """Whether a read covers all the frames of this run and no others."""
    source, files = reading.source, job.run.files
    return (
        isinstance(source, FileSource)
        and len(source.spans) == len(files)
        and all(
            (span.file, span.number, len(span.frames)) == (file, number, file.nframes)
            for number, (span, file) in enumerate(zip(source.spans, files, strict=True))
        )
    )


class StoredSums:
    """The totals of one run. They are loaded from their file when they are first needed."""

    def __init__(
        self, path: Path, *, in_memory: bool = False, split: bool = True, scheduler: Any = None
    ) -> None:
        """Totals that stay `in_memory` are written only now and then. Without `split`, tasks are few."""
        self.path, self.scheduler, self._in_memory = path, scheduler, in_memory
        self._frames_per_task = None if split else MAX_TASK_FRAMES
        self._lock = threading.Lock()  # a run's own job and one that takes it as an input may meet
        self._loaded = False
        self._parts: list[Identity] = []  # the frames that count of each file
        self._entries: dict[str, Entry] = {}
        self._used: set[str] = set()
        self._unsaved, self._saved_at = False, time.monotonic()
        self.batch = Batch(0)

    def totals(self, job: Job, requests: Sequence[Needed]) -> list[Totals]:
        with self._lock:
            self._match_files(job)
            distinct = {request.key: request for request in requests}
            self._used |= distinct.keys()
            for grid in dict.fromkeys(each.request.reading.grid_token for each in requests):
                self._complete(
                    job, [each for each in distinct.values() if each.request.reading.grid_token == grid]
                )
            return [self._entries[request.key].totals for request in requests]

    def forget_unused(self) -> None:
        """Forgets the sums that nobody has asked for since the last time."""
        with self._lock:
            self._unsaved |= not self._entries.keys() <= self._used
            self._entries = {key: entry for key, entry in self._entries.items() if key in self._used}
            self._used = set()
            self._save_if_due()

    def release(self) -> None:
        """Leaves the totals on disk, and frees their memory."""
        with self._lock:
            self._save()
            self._parts, self._entries, self._loaded = [], {}, False

    def _match_files(self, job: Job) -> None:
        """A sum cannot give a file back, so it is dropped if one of its files has changed or gone."""
        if not self._loaded:
            self._parts, self._entries = _load(self.path, _made_by())
            self._loaded = True
        parts = [Identity.of([f.offset, f.nframes, f.replay_from], identity_of(f)) for f in job.run.files]
        if self._parts == parts:
            return
        now = {part: number for number, part in enumerate(parts)}
        moved = {number: now[part] for number, part in enumerate(self._parts) if part in now}
        kept = {
            key: _renumbered(entry, moved, len(self._parts), len(now)) for key, entry in self._entries.items()
        }
        self._parts, self._entries = parts, {key: entry for key, entry in kept.items() if entry}

    def _complete(self, job: Job, requests: list[Needed]) -> None:
        frames = [file.nframes for file in job.run.files]
        covered = [self._entries[r.key].files if r.key in self._entries else frozenset() for r in requests]
        lacking = {n: tuple(n not in files for files in covered) for n in range(len(frames))}
        to_read = sorted((n for n in lacking if any(lacking[n])), key=lambda n: lacking[n])
        done, size = sum(frames) - sum(frames[n] for n in to_read), float(FIRST_BATCH_FRAMES)
        for which, numbers in groupby(to_read, lacking.get):
            chosen = [request for request, lacks in zip(requests, which or (), strict=True) if lacks]
            waiting = list(numbers)
            while waiting:
                count = max(1, bisect(list(accumulate(frames[n] for n in waiting)), size))
                batch, waiting = waiting[:count], waiting[count:]
                start, n_frames = time.monotonic(), sum(frames[n] for n in batch)
                self._read(chosen, batch, Batch(done, n_frames))
                size = n_frames * min(_GROWTH, CHECKPOINT_S / max(time.monotonic() - start, 1e-3))
                done += n_frames
                self._save_if_due()

    def _read(self, requests: list[Needed], numbers: list[int], batch: Batch) -> None:
        reading, files = requests[0].request.reading, frozenset(numbers)
        assert isinstance(reading.source, FileSource)
        sums, keys = [each.request.sum for each in requests], [request.key for request in requests]
        tasks = reading.of(reading.source.of_files(files)).sum_tasks(sums, keys, self._frames_per_task)
        self.batch = batch._replace(tasks=[task.key for task in tasks])
        # Fusing would rename the tasks that the progress bar follows.
        lazy = added_up(tasks, [each.request for each in requests])
        stop_if_asked()
        found = dask.compute(*lazy, optimize_graph=False, scheduler=self.scheduler)
        self.batch = Batch(batch.frames_before + batch.frames)
        for request, totals in zip(requests, found, strict=True):
            by_number = bool(request.owner) or getattr(request.request.sum, "in_file_order", False)
            self._add(request.key, Entry(files, totals, by_number))

    def _add(self, key: str, entry: Entry) -> None:
        if before := self._entries.get(key):
            entry = Entry(before.files | entry.files, merge(before.totals, entry.totals), entry.by_number)
        self._entries[key], self._unsaved = entry, True

    def _save_if_due(self) -> None:
        if not self._in_memory or time.monotonic() - self._saved_at > CHECKPOINT_S:
            self._save()

    def _save(self) -> None:
        if self._unsaved:
            with suppress(FileInUse):  # the next checkpoint tries again
                _write(self.path, _made_by(), self._parts, self._entries)
                self._unsaved, self._saved_at = False, time.monotonic()


def _made_by() -> str:
    """The versions of the code. A measurement that was corrected may have been wrong in its sums."""
    return digest([__version__, {name: kind.version for name, kind in registry.analyses().items()}])


def _renumbered(entry: Entry, moved: dict[int, int], n_before: int, n_files: int) -> Entry | None:
    """The entry under the new numbers of its files: those copied by name arrive as 1, 10, 11, 2."""
    if not entry.files <= moved.keys():
        return None
    if entry.by_number:
        return entry if all(moved[number] == number for number in entry.files) else None
    place = np.array([moved.get(number, 0) for number in range(n_before)])
    totals = dict(entry.totals)
    for name, tally in entry.totals.items():
        if "file" not in tally.sizes:
            continue
        first, *others = tally.sizes
        if first != "file":
            return None
        per_file, (is_dense, values) = math.prod(tally.sizes[dim] for dim in others), tally.flat()
        # A list of frames has room for any number of files.
        totals[name] = new = Tally(
            tally.sizes | ({"file": n_files} if tally.sizes["file"] == n_before else {})
        )
        if is_dense:
            for number in entry.files:
                new.add(values[number * per_file : (number + 1) * per_file], moved[number] * per_file)
        else:
            numbers, cells = np.divmod(values.astype(np.int64), per_file)
            new.count(place[numbers] * per_file + cells)
        new.packed()
    return Entry(frozenset(moved[number] for number in entry.files), totals, False)


def _write(path: Path, made_by: str, parts: list[Identity], entries: dict[str, Entry]) -> None:
    sums, compressor = {}, zstandard.ZstdCompressor(level=1)  # zip's own takes longer than the read
    with (
        publishing(path, overwrite=True) as partial,
        zipfile.ZipFile(partial, "w") as archive,
    ):
        for number, (key, entry) in enumerate(entries.items()):
            tallies: dict[str, list[Any]] = {}
            for name, tally in entry.totals.items():
                stop_if_asked()
                is_dense, values = tally.flat()
                tallies[name] = [list(tally.sizes.items()), is_dense, f"{number}-{len(tallies)}.npy.zst"]
                with (
                    archive.open(tallies[name][-1], "w", force_zip64=True) as member,
                    compressor.stream_writer(member, closefd=False) as stream,
                ):
                    np.save(stream, values, allow_pickle=False)
            sums[key] = {"files": sorted(entry.files), "by_number": entry.by_number, "tallies": tallies}
        archive.writestr(
            _INDEX, json.dumps({"made_by": made_by, "parts": list(map(str, parts)), "sums": sums})
        )


def _load(path: Path, made_by: str) -> tuple[list[Identity], dict[str, Entry]]:
    """Gives nothing if the file is missing, damaged or of another version, so the frames are read again."""
    try:
        with zipfile.ZipFile(path) as archive:
            index = json.loads(archive.read(_INDEX))
            if index["made_by"] != made_by:
                return [], {}
            entries = {}
            for key, stored in index["sums"].items():
                totals = {}
                for name, (sizes, is_dense, member) in stored["tallies"].items():
                    with zstandard.ZstdDecompressor().stream_reader(archive.read(member)) as stream:
                        values = np.lib.format.read_array(stream, allow_pickle=False)
                    totals[name] = Tally.of_flat(dict(sizes), is_dense, values)
                entries[key] = Entry(frozenset(stored["files"]), totals, stored["by_number"])
            return list(map(Identity.parse, index["parts"])), entries
    except (
        OSError,
        EOFError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
        zipfile.BadZipFile,
        zstandard.ZstdError,
    ):
        return [], {}
