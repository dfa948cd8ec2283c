"""Decides which results of a watched tree to bring up to date, and when."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from kelpiex._campaign.campaign import Campaign
from kelpiex._campaign.job import Job
from kelpiex._campaign.watch.samples import Groups

_ROUND_S = 10.0  # after this long with older runs, the newest has its turn again
_FIRST_RETRY_S = 5.0


class _Attempt(NamedTuple):
    state: int
    again_at: float = math.inf
    pause_s: float = _FIRST_RETRY_S / 2


class Results:
    """Remembers the last attempt at each result, so that only changed or failed runs are tried again."""

    def __init__(self, campaign: Campaign) -> None:
        self._campaign = campaign
        self._attempts: dict[str, _Attempt] = {}
        self._names: set[str] = set()
        self._groups: dict[str, Groups] = {}
        self._is_behind = False

    @property
    def is_due(self) -> bool:
        """Whether there is work even if no file has changed."""
        return self._is_behind or any(each.again_at <= time.monotonic() for each in self._attempts.values())

    def update(self, jobs: Sequence[Job]) -> dict[str, Groups]:
        """Updates the newest runs first. Returns the groups of pixels that were newly found for them."""
        if self._names != (names := {job.result for job in jobs}):
            for gone in self._names - names:
                self._campaign.release(gone)
            self._campaign.review(jobs)
            self._names, self._attempts = (
                names,
                {name: self._attempts[name] for name in names & self._attempts.keys()},
            )
        start, found = time.monotonic(), {}
        self._is_behind, n_updated = False, 0
        jobs = sorted(jobs, key=written_ns, reverse=True)
        for job in jobs:
            state, before = _state_of(job), self._attempts.get(job.result)
            if before and before.state == state and before.again_at > start:
                continue
            if n_updated > 1 and time.monotonic() > start + _ROUND_S:
                self._is_behind = True
                break
            self._attempts[job.result] = _Attempt(state)
            n_updated += 1
            if self._campaign.update(job).status == "failed":
                # The cause may pass, as when a viewer has the result open.
                pause_s = 2 * (before if before and before.state == state else _Attempt(state)).pause_s
                self._attempts[job.result] = _Attempt(state, time.monotonic() + pause_s, pause_s)
            for other in jobs[1:]:  # only the newest run keeps its totals in memory
                self._campaign.release(other.result)
            if (groups := self._groups_of(job)) and groups != self._groups.get(job.name):
                found[job.name] = self._groups[job.name] = groups
        return found

    def _groups_of(self, job: Job) -> Groups | None:
        found = self._campaign.provided.get(job.result, {})
        return (found["a"], found["b"]) if {"a", "b"} <= found.keys() else None


def written_ns(job: Job) -> int:
    return max(entry.file.mtime_ns for entry in job.listing.entries)


def _state_of(job: Job) -> int:
    """Changes with the files and the records of a run, and with those of the runs that it takes."""
    listings = [each.listing for found in ([job], *job.candidates.values()) for each in found]
    files = (
        (entry.file, entry.record and entry.record.status) for each in listings for entry in each.entries
    )
    return hash((*files, *((each.settings, *each.notes) for each in listings)))
