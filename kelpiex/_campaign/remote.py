"""Has a worker take a whole run from its files to a validated file beside the result's path.

Only the command, which holds the folder's lock, gives that file its name. So a worker that outlives a
killed command, or a task that Dask runs twice, can never replace a result.
"""

import hashlib
import io
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
from dask.local import get_sync

from kelpiex._campaign.inputs import Inputs
from kelpiex._campaign.job import Job
from kelpiex._campaign.output import WORKING
from kelpiex._campaign.stored_sums import StoredSums, totals_path
from kelpiex._campaign.work import MEMORY_BUDGET, Work, Written
from kelpiex._engine.kind import Kind
from kelpiex._engine.snapshot import Snapshot
from kelpiex._hdf5.publish import partial_file
from kelpiex._util.errors import TooLarge, without_warnings


class Session(NamedTuple):
    """What the tasks of one command share. Its file holds the `Inputs`, and is gone once the command is."""

    out: Path
    file: Path
    sha256: str  # others may be able to write to the folder, and a pickle runs code
    cwd: str

    def task(self, job: Job) -> "partial[Written | None]":
        """The task gives None if its worker cannot do the run as the command would."""
        _JobPickler(stream := io.BytesIO(), self, job.inputs).dump(job)
        return partial(_whole_run, self, stream.getvalue(), job.code_identities)


@contextmanager
def session(out: Path, inputs: Inputs) -> Iterator[Session]:
    out, pickled = out.absolute(), cloudpickle.dumps(inputs)
    with partial_file(out / WORKING / "inputs.pickle") as file:
        file.write_bytes(pickled)
    try:
        yield Session(out, file, hashlib.sha256(pickled).hexdigest(), os.getcwd())
    finally:
        with suppress(OSError):
            file.unlink()


class _JobPickler(cloudpickle.Pickler):
    """Leaves out what the session's file holds."""

    def __init__(self, stream: Any, session: Session, inputs: Inputs) -> None:
        super().__init__(stream)
        self._session, self._inputs = session, inputs

    def reducer_override(self, obj: Any) -> Any:
        if obj is self._inputs:
            return _inputs_of, (self._session,)
        if isinstance(obj, Kind):
            return _kind_in, (self._inputs, obj.analysis)
        if isinstance(obj, Snapshot):
            return Snapshot, (obj.identity, b"")
        return super().reducer_override(obj)


@lru_cache(1)
def _inputs_of(session: Session) -> Inputs:
    pickled = session.file.read_bytes()
    if hashlib.sha256(pickled).hexdigest() != session.sha256:
        raise OSError(f"{session.file} was changed")
    return pickle.loads(pickled)


def _kind_in(inputs: Inputs, analysis: str) -> Kind:
    return inputs.kinds[analysis]


def _whole_run(session: Session, pickled: bytes, code: dict[str, list[str]]) -> Written | None:
    try:
        session.file.open("r+b").close()  # it may not see the folder, or be another user's process
        job: Job = pickle.loads(pickled)
        # A user's function may open files by relative paths.
        if code and (os.getcwd() != session.cwd or job.code_identities != code):
            return None
    except OSError:
        return None
    sums: dict[str, StoredSums] = {}

    def sums_of(run: Job) -> StoredSums:
        path = totals_path(session.out, run.result)
        return sums.setdefault(run.result, StoredSums(path, split=False, scheduler=get_sync))

    def reserve(n_bytes: int) -> None:
        if n_bytes > MEMORY_BUDGET and not code:  # a user's function has been called by now
            raise TooLarge

    try:
        with without_warnings():
            written = Work(job, job.wanted, sums_of).written(session.out, reserve, whole_or_none=True)
    except TooLarge:
        return None
    if not session.file.exists():  # nobody is left to publish it
        written.partial.unlink(missing_ok=True)
        return None
    for path in (written.partial, *(each.path for each in sums.values())):
        with suppress(OSError):  # the command's umask counts, not the worker's
            shutil.copymode(session.file, path)
    return written
