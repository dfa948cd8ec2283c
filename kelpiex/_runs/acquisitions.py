"""Which acquisition wrote each file of one name, and which files it has finished.

An acquisition writes its files in order, over any of the same name. So one that stops early leaves
an earlier one's files behind its own, and a crashed one's record does not say where they begin.
"""

import os
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from kelpiex._camera.frame import FRAME_BYTES
from kelpiex._camera.metadata import Record
from kelpiex._camera.settings import Note
from kelpiex._runs.entry import Entry
from kelpiex._util.errors import first_few

# A last file that no record vouches for counts as finished once it has been left alone this long.
QUIET_S = 10.0
_TIME_STEP_S = 2.0  # of file times on FAT
_SLOWEST_FILE_S = 60.0


class Doubt(NamedTuple):
    """A note for each run that holds one of these files."""

    paths: frozenset[str]
    note: Note
    harmless_alone: bool = False

    def note_for(self, paths: set[str]) -> Note:
        if self.harmless_alone and paths <= self.paths:
            return self.note._replace(topic="left_over", asked_for=True)
        return self.note


def with_records(
    entries: list[Entry], records: Sequence[Record], recorded_s: float, *, growing: bool
) -> tuple[list[Entry], list[Doubt]]:
    """Gives each file its record. `entries` are in numeric order, and `recorded_s` is metadata.json's time.

    With `growing`, only the finished files of acquisitions that nothing has overwritten are kept.
    """
    owned: list[Entry] = []
    doubts: list[Doubt] = []
    left = entries
    for position, record in reversed(list(enumerate(records))):
        if not left:
            break
        earlier = records[:position]
        own, unsure = _files_of(record, left, earlier, growing=growing)
        taken = {entry.file.path for entry in own}
        left = [entry for entry in left if entry.file.path not in taken]
        if unsure:
            doubts.append(_unsettled(unsure, record, earlier))
        if own and any(_overlap(record, later) for later in records[position + 1 :]):
            if growing:
                continue
            doubts.append(_left_over(own))
        if not growing and (rewritten := _rewritten(own, record, recorded_s)):
            text = "written again after metadata.json was, so its settings may be those of an earlier run"
            doubts.append(_doubt(rewritten, f"{text}. Check them, or leave such files out."))
        owned += [entry._replace(record=record) for entry in own]

    stale = [e for e in left if any(record.running and e.name.number in record.numbers for record in records)]
    if stale and growing:
        stale_paths = {entry.file.path for entry in stale}
        left = [entry for entry in left if entry.file.path not in stale_paths]
    elif stale:
        doubts.append(_left_over(stale))
    elif behind := _behind_a_rerun(left, _SLOWEST_FILE_S):
        doubts.append(
            _doubt(behind, "older than the files before them, and so may be left over from an earlier run.")
        )
    owned = sorted(owned + left, key=lambda entry: (entry.name.number, entry.file.path))
    if not (growing and owned):
        return owned, doubts
    # During its first file a rerun has no record yet, and some acquisition programs write none.
    is_fresh = time.time() - owned[0].written_s < QUIET_S
    n_behind = len(_behind_a_rerun(owned, 0 if is_fresh else QUIET_S))
    return _finished(owned[: len(owned) - n_behind], recorded_s), []


def _behind_a_rerun(entries: list[Entry], gap_s: float) -> list[Entry]:
    """The last files, if all were written more than `gap_s` before the first."""
    for position, (before, entry) in enumerate(pairwise(entries), start=1):
        if entry.written_s < before.written_s:
            times = [each.written_s for each in entries[position:]]
            return entries[position:] if max(times) + gap_s < entries[0].written_s else []
    return []


def _files_of(
    record: Record, entries: list[Entry], earlier: Sequence[Record], *, growing: bool
) -> tuple[list[Entry], list[Entry]]:
    """The files that a record gets, and those of which it is not known whether it wrote them."""
    counted, reach = record.counted, record.reach
    sure = [entry for entry in entries if entry.name.number in counted]
    if counted == reach:
        return sure, []
    later = [entry for entry in entries if entry.name.number >= counted.stop]
    n_new = _n_written_since(record, sure, later, growing=growing)
    new = [entry for entry in later[:n_new] if entry.name.number in reach]
    contested = [entry for entry in new if any(entry.name.number in other.reach for other in earlier)]
    if record.running:
        return sure + new, contested if n_new is None else []
    # The file at which an acquisition broke off was never counted.
    in_part = [entry for entry in new if _is_short(entry, record)]
    if n_new is not None:
        return sure + (contested or in_part), []
    return sure + in_part, contested


def _n_written_since(record: Record, sure: list[Entry], later: list[Entry], *, growing: bool) -> int | None:
    """How many of the later files came after the record's own. None where their times cannot tell.

    Copying gives every file a time after the start. One from before it shows that the times were kept.
    """
    start = record.start_time
    if not growing and not (start and any(entry.written_s < start for entry in sure + later)):
        return None
    # The file's time goes first, since a memory stick or a zip file can shift all times by hours.
    since = sure[0].written_s if sure else start or 0
    first_old = next((i for i, entry in enumerate(later) if entry.written_s < since), None)
    return len(later) if growing and first_old is None else first_old


def _is_short(entry: Entry, record: Record | None) -> bool:
    return entry.file.size < max((record and record.nframes) or 0, 1) * FRAME_BYTES


def _overlap(record: Record, later: Record) -> bool:
    ours, theirs = record.counted, later.counted
    return max(ours.start, theirs.start) < min(ours.stop, theirs.stop)


def _rewritten(own: list[Entry], record: Record, recorded_s: float) -> list[Entry]:
    """The first files of a closed record, if an acquisition that left no record has replaced them."""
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


def _finished(entries: list[Entry], recorded_s: float) -> list[Entry]:
    """Files are written one after another, so only the newest can be open."""
    newest = max(reversed(entries), key=lambda entry: entry.file.mtime_ns)
    record, number = newest.record, newest.name.number
    counted = record is not None and number in record.counted
    if _is_short(newest, record):
        done = False
    elif counted and newest.written_s <= recorded_s:
        done = True
    elif record and record.unfinished:
        done = False
    else:
        # A first file that is newer than its record is the start of a rerun.
        is_last = record is not None and counted and record.counted[0] < number == record.counted[-1]
        done = is_last or time.time() - newest.written_s > QUIET_S
    return entries if done else [entry for entry in entries if entry is not newest]


def _unsettled(entries: list[Entry], record: Record, earlier: Sequence[Record]) -> Doubt:
    rivals = [other for other in earlier if any(entry.name.number in other.reach for entry in entries)]
    differ = any(
        not other.settings.close_to(record.settings) or other.setup != record.setup for other in rivals
    )
    text = (
        f"may be left over from an earlier run{' with other settings' if differ else ''}, or be those of the "
        f"rerun that stopped early ({record.status!r}); file times cannot tell. "
        "Copy the folder with its times, or open the files that you are sure of as a list."
    )
    return _doubt(entries, text, fails=differ)


def _left_over(entries: list[Entry]) -> Doubt:
    text = "left over from an earlier run, of which a rerun has overwritten other files."
    return _doubt(entries, text)._replace(harmless_alone=True)


def _doubt(entries: list[Entry], text: str, *, fails: bool = False) -> Doubt:
    paths = [entry.file.path for entry in entries]
    names = first_few([paths[0], *map(os.path.basename, paths[1:])], 3)
    return Doubt(frozenset(paths), Note("metadata", f"{names}: {text}", fails=fails))
