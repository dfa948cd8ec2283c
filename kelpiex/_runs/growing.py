"""Tells which files the camera has finished, while it is still writing a run."""

import os
import time
from typing import NamedTuple

from kelpiex._camera.reader import RawFile
from kelpiex._runs.entry import Entry

# A last file that no record vouches for counts as finished once it has been left alone this long.
QUIET_S = 10.0


class _Sighting(NamedTuple):
    """The last look at a run's newest file. Its times are those of `time.monotonic`."""

    file: RawFile
    changed_at: float
    seen_at: float


_sightings: dict[tuple[str, str], _Sighting] = {}


def seconds_unchanged(entry: Entry) -> float:
    """The file's time is from the camera PC's clock, which may differ from ours. What we saw goes first."""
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
    """Files are written one after another, so only the last can be open, or one that is copied again."""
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
