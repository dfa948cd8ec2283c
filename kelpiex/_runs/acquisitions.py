"""Decides which acquisition wrote each file of one name, and which files the camera has finished.

An acquisition writes its files in order, over any of the same name. So one that stops early leaves
an earlier one's files behind its own, and a crashed one's record does not say where they begin.
The records decide where they can, then the files' times, and then the frames themselves.
"""

import os
import time
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from kelpiex._camera.frame import SIDE, decode
from kelpiex._camera.metadata import Record
from kelpiex._camera.reader import RawFile, open_slots
from kelpiex._camera.replay import BLOCK
from kelpiex._camera.settings import Note
from kelpiex._runs.entry import Entry
from kelpiex._util.errors import KelpieError, first_few

_TIME_STEP_S = 2.0  # of file times on FAT
_SLOWEST_FILE_S = 60.0
_SAMPLE_FRAMES = 512


class NoteOnFiles(NamedTuple):
    """A note for each run that holds one of these files."""

    paths: frozenset[str]
    note: Note


def with_records(
    entries: list[Entry], records: Sequence[Record], recorded_s: float, *, growing: bool
) -> tuple[list[Entry], list[NoteOnFiles]]:
    """Gives each file its record and its number of `reruns_since`.

    `entries` are in numeric order, and `recorded_s` is metadata.json's time. With `growing`, only the
    finished files of the latest acquisitions are kept.
    """
    owned: list[Entry] = []
    notes: list[NoteOnFiles] = []
    left, reruns_since = entries, 0
    for position, record in reversed(list(enumerate(records))):
        if not left:
            break
        earlier = records[:position]
        own, unsure = _files_of(record, left, earlier, recorded_s, growing=growing)
        taken = {entry.file.path for entry in own}
        left = [entry for entry in left if entry.file.path not in taken]
        if unsure:
            notes.append(_unsettled(unsure, record, earlier))
        owned += [entry._replace(record=record, reruns_since=reruns_since) for entry in own]
        if not growing and (rewritten := _rewritten(own, record, recorded_s)):
            text = "written again after metadata.json was, so its settings may be those of an earlier run"
            notes.append(_note(rewritten, f"{text}. Check them, or leave such files out."))
        reruns_since += any(_overlap(other, record) for other in earlier)
    if any(record.running and entry.name.number in record.numbers for record in records for entry in left):
        left = [entry._replace(reruns_since=reruns_since + 1) for entry in left]

    entries = sorted(owned + left, key=lambda entry: (entry.name.number, entry.file.path))
    latest = [entry for entry in entries if not entry.reruns_since]
    if n_new := _n_of_unrecorded_rerun(latest, recorded_s, growing=growing):
        # The record, if there is one, is that of the files that were overwritten.
        new = {entry.file.path for entry in latest[:n_new]}
        entries = [
            entry._replace(record=None)
            if entry.file.path in new
            else entry._replace(reruns_since=entry.reruns_since + 1)
            for entry in entries
        ]
        notes = [each for each in notes if not each.paths & new]
    if growing:
        return finished([entry for entry in entries if not entry.reruns_since], recorded_s), []
    return entries, notes


def with_reruns_by_header(entries: list[Entry]) -> list[Entry]:
    """Marks a file as left over if its header states an earlier start than that of the file before it."""
    starts = [entry.header and entry.header.start_time for entry in entries]
    steps = (bool(before and start and start < before) for before, start in pairwise([None, *starts]))
    return [
        entry._replace(reruns_since=max(entry.reruns_since, n)) if n else entry
        for entry, n in zip(entries, accumulate(steps), strict=True)
    ]


def _n_of_unrecorded_rerun(entries: list[Entry], recorded_s: float, *, growing: bool) -> int:
    """Returns how many of the first files a rerun has written that has no record, or none yet.

    They are newer than all the others. So are first files that were merely copied again.
    """
    times = [entry.written_s for entry in entries]
    n_new = next((n for n, (a, b) in enumerate(pairwise(times), start=1) if b < a), 0)
    if not n_new or times[0] <= max(times[n_new:]):
        return 0
    record, gap_s = entries[n_new].record, times[0] - max(times[n_new:])
    if record and times[0] <= recorded_s:
        return 0
    is_being_written = growing and seconds_unchanged(entries[n_new - 1]) < QUIET_S
    if is_being_written and not (record and record.running):
        return n_new
    if not record and n_new > 1 and gap_s > (QUIET_S if growing else _SLOWEST_FILE_S):
        return n_new
    # A run whose light changed shows a step too, but not exactly where the times step back.
    return n_new if gap_s > _TIME_STEP_S and _differ(entries[n_new - 1], entries[n_new]) else 0


def _differ(first: Entry, second: Entry) -> bool:
    """Returns whether a sample of the frames shows other light or other settings, beyond noise and drift."""
    sums = []
    for entry in (first, second):
        said = entry.header or entry.record
        n_frames = min(entry.file.slots, (said and said.settings.nframes) or BLOCK)
        # The first frames of a file may be idle.
        start, stop = n_frames // 2, min(n_frames, n_frames // 2 + _SAMPLE_FRAMES)
        if stop - start < 2:
            return False
        counts = np.empty((stop - start, SIDE, SIDE), np.int16)
        try:
            with open_slots(entry.file) as reader:
                # In a timestamp program these bits are the coarse time, whose sum grows with the hits too.
                decode(reader.read(start, stop), "photon_counts", counts)
        except KelpieError:
            return False  # reading the run will say why
        sums.append(counts.sum((1, 2)))
    means, error = [each.mean() for each in sums], np.sqrt(sum(each.var(ddof=1) / len(each) for each in sums))
    return bool(abs(means[0] - means[1]) > max(6 * error, 0.1 * max(means)))


def _files_of(
    record: Record, entries: list[Entry], earlier: Sequence[Record], recorded_s: float, *, growing: bool
) -> tuple[list[Entry], list[Entry]]:
    """Returns the files that a record gets, and those of which it is not known whether it wrote them."""
    counted, reach = record.counted, record.reach
    sure = [entry for entry in entries if entry.name.number in counted]
    if counted == reach:
        return sure, []
    later = [entry for entry in entries if entry.name.number >= counted.stop]
    n_new = _n_written_since(record, sure, later, recorded_s, growing=growing)
    new = [entry for entry in later[:n_new] if entry.name.number in reach]
    contested = [entry for entry in new if any(entry.name.number in other.reach for other in earlier)]
    if n_new is None and sure and record.running:
        step = next((n for n, pair in enumerate(pairwise(sure[-1:] + contested)) if _differ(*pair)), None)
        if step is not None:
            return sure + new[: new.index(contested[step])], []
    if record.running:
        return sure + new, contested if n_new is None else []
    # The file at which an acquisition broke off was never counted.
    in_part = [entry for entry in new if entry._replace(record=record).is_short]
    if n_new is not None:
        return sure + (contested or in_part), []
    return sure + in_part, contested


def _n_written_since(
    record: Record, sure: list[Entry], later: list[Entry], recorded_s: float, *, growing: bool
) -> int | None:
    """Returns how many of the later files came after the record's own. None where their times cannot tell.

    Copying gives every file a time after the start. One from before it shows that the times were kept.
    """
    start = record.started_s
    if not growing and not (start and any(entry.written_s < start for entry in sure + later)):
        return None
    # Files are compared with files, since a memory stick or a file server can shift all their times.
    # The first file or metadata.json may have been copied again, which only makes it look newer.
    evidence: list[float] = [sure[0].written_s, recorded_s] if sure else [start or 0]
    if start and later and 0 <= later[0].written_s - start < 2 * _SLOWEST_FILE_S:
        evidence.append(later[0].written_s)
    first_old = next((i for i, entry in enumerate(later) if entry.written_s < min(evidence)), None)
    return len(later) if growing and first_old is None else first_old


def _overlap(record: Record, later: Record) -> bool:
    ours, theirs = record.counted, later.counted
    return max(ours.start, theirs.start) < min(ours.stop, theirs.stop)


def _rewritten(own: list[Entry], record: Record, recorded_s: float) -> list[Entry]:
    """Returns the first files of a closed record, if an acquisition that left no record may have replaced
    them.
    """
    if record.running or not record.start_time or not own:
        return []
    n_files = len(record.counted if record.states_its_files else own)  # the user may have chosen a few
    end_s = min(recorded_s + _TIME_STEP_S, record.start_time + n_files * _SLOWEST_FILE_S)
    late = [entry for entry in own if entry.written_s > recorded_s + _TIME_STEP_S]
    if late != own[: len(late)]:
        return []
    # In a copy that lost its times, neither a file nor metadata.json is as old as the record says.
    if len(late) < len(own):
        return late if own[-1].written_s <= end_s else []
    return late if recorded_s <= end_s and own[0].written_s > recorded_s + _SLOWEST_FILE_S else []


def _unsettled(entries: list[Entry], record: Record, earlier: Sequence[Record]) -> NoteOnFiles:
    rivals = [other for other in earlier if any(entry.name.number in other.reach for entry in entries)]
    differ = any(
        not other.settings.close_to(record.settings) or other.setup != record.setup for other in rivals
    )
    text = (
        f"may be left over from an earlier run{' with other settings' if differ else ''}, or be those of the "
        f"rerun that stopped early ({record.status!r}); file times cannot tell. "
        "Copy the folder with its times, or open the files that you are sure of as a list."
    )
    return _note(entries, text, fails=differ)


def named(entries: Sequence[Entry]) -> str:
    paths = [entry.file.path for entry in entries]
    return first_few([paths[0], *map(os.path.basename, paths[1:])], 3)


def _note(entries: list[Entry], text: str, *, fails: bool = False) -> NoteOnFiles:
    paths = frozenset(entry.file.path for entry in entries)
    return NoteOnFiles(paths, Note("metadata", f"{named(entries)}: {text}", fails=fails))


# A last file that no record vouches for counts as finished once it has been left alone this long.
QUIET_S = 10.0


class _Sighting(NamedTuple):
    """The last look at a run's newest file. Its times are those of `time.monotonic`."""

    file: RawFile
    changed_at: float
    seen_at: float


_sightings: dict[tuple[str, str], _Sighting] = {}


def seconds_unchanged(entry: Entry) -> float:
    """Returns how long a file has not changed.

    Our own observations go before the file's time, since the camera PC's clock may differ from ours.
    """
    key, now = (os.path.dirname(entry.file.path), entry.name.stem), time.monotonic()
    last = _sightings.get(key)
    age_s = abs(time.time() - entry.written_s)
    if last and last.file == entry.file:
        age_s = now - last.changed_at
    elif last and last.file.mtime_ns <= entry.file.mtime_ns:
        age_s = min(age_s, now - last.seen_at)
    _sightings[key] = _Sighting(entry.file, now - age_s, now)
    return age_s


def finished(entries: list[Entry], recorded_s: float) -> list[Entry]:
    """Returns the files that the camera has finished.

    Files are written one after another, so only the last can be open, or one that is copied again.
    """
    if not entries:
        return []
    *done, last = entries
    newest = max(reversed(entries), key=lambda entry: entry.file.mtime_ns)
    if newest is not last and newest.is_short:
        done.remove(newest)
    is_smaller = bool(done) and last.record is None and last.file.size < done[-1].file.size
    return [*done, last] if not is_smaller and _is_finished(last, recorded_s) else done


def _is_finished(last: Entry, recorded_s: float) -> bool:
    record, number = last.record, last.name.number
    is_quiet = seconds_unchanged(last) > QUIET_S
    if last.is_short:
        return False
    if record is None:
        return is_quiet
    if number in record.counted and last.written_s <= recorded_s:
        return True
    if record.unfinished:
        return False
    # A first file that is newer than its record is the start of a rerun.
    return is_quiet or (number in record.counted and record.counted[0] < number == record.counted[-1])
