"""Workers as the jobs of Slurm or another batch system, through dask-jobqueue."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

import dask
from distributed import Status

from kelpiex._campaign.workers.batch_jobs import BatchJobs
from kelpiex._campaign.workers.clusters import LOOPBACK, NO_DASHBOARD, Source
from kelpiex._errors import KelpieError

QUEUE_WAIT_S = 1800.0
MEMORY_PER_CORE = "2GB"
_ASK_QUEUE_EVERY_S = 5.0


def batch_system(system: str, batch: BatchJobs, logs: Path) -> Source:
    """Checks what it can. Nothing is submitted until the source is opened."""
    jobs = _Jobs(system, batch, logs.absolute())
    remedy = "Check the queue, and that its nodes can reach this machine (interface under [cluster])."
    return Source(system, jobs.submitted, remedy, QUEUE_WAIT_S, jobs.hopeless)


def _import_jobqueue() -> ModuleType:
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    try:
        return import_module("dask_jobqueue")
    except ImportError:
        raise KelpieError("--cluster needs dask-jobqueue. Install it: pip install dask-jobqueue") from None
    finally:
        # The import makes Ctrl-C exit with status 0, as if the campaign were done.
        signal.signal(signal.SIGINT, on_ctrl_c)


class _Jobs:
    def __init__(self, system: str, batch: BatchJobs, logs: Path) -> None:
        self._cluster_class = getattr(_import_jobqueue(), f"{system.upper()}Cluster")
        submit = self._cluster_class.job_cls.submit_command
        if not shutil.which(submit):
            raise KelpieError(f"--cluster {system} needs {submit}, which is not here. Run on a login node.")
        if batch.cores % batch.processes or (batch.host and batch.interface):
            raise KelpieError("Under [cluster], processes must divide cores, and host excludes interface.")
        self._system, self._batch, self._logs = system, batch, logs
        self._name = f"kelpiex-{uuid4().hex[:6]}"
        self._refusals: list[str] = []
        self._n_submitted = 0
        self._asked = time.monotonic()

    @contextmanager
    def submitted(self) -> Iterator[Any]:
        if self._system == "slurm":
            self._logs.mkdir(exist_ok=True)
        with self._cluster_class(job_cls=self._job_class(), **self._options()) as cluster:
            cluster.scale(jobs=self._batch.jobs)
            yield cluster

    def _configured(self, key: str) -> Any:
        return dask.config.get(f"jobqueue.{self._system}.{key}", None)

    def _options(self) -> dict[str, Any]:
        batch = self._batch
        worker_flags = [*self._configured("worker-extra-args"), "--no-dashboard"]
        worker_flags += ["--dashboard-address", f"{LOOPBACK}:0"]
        if batch.host in (LOOPBACK, "localhost"):
            worker_flags += ["--host", LOOPBACK]
        scheduler = NO_DASHBOARD | self._configured("scheduler-options")
        options = {
            "job_name": self._name,
            "cores": batch.cores,
            "processes": batch.processes,
            "memory": batch.memory or batch.cores * dask.utils.parse_bytes(MEMORY_PER_CORE),
            "walltime": batch.walltime,
            "queue": batch.queue,
            "account" if self._system in ("slurm", "pbs") else "project": batch.account,
            "interface": batch.interface,
            "job_extra_directives": batch.directives,
            "job_script_prologue": batch.prologue,
            "python": self._configured("python") or shlex.quote(sys.executable),
            "worker_extra_args": worker_flags,
            "scheduler_options": scheduler | ({"host": batch.host} if batch.host else {}),
            "silence_logs": logging.CRITICAL,
        }
        return {key: value for key, value in options.items() if value is not None}

    def _job_class(self) -> type:
        jobs, base = self, self._cluster_class.job_cls

        class Job(base):  # type: ignore[misc, valid-type]
            # As an argument, the folder's name needs no place in the script. Slurm logs where a job starts.
            if jobs._system == "slurm":
                submit_command = shlex.join([base.submit_command, f"--chdir={jobs._logs}"])

            async def start(self) -> None:
                """Dask would only log a refused job, and wait for it."""
                try:
                    await super().start()
                    jobs._n_submitted += 1
                except (RuntimeError, ValueError, OSError) as error:
                    jobs._refusals.append(" ".join(str(error).rpartition("stderr:")[2].split()))
                    self.status = Status.running

        return Job

    def hopeless(self) -> str | None:
        if len(self._refusals) >= self._batch.jobs:
            return f"{self._system} refused the jobs: {self._refusals[0]}. Correct [cluster] in the recipe."
        if self._system == "slurm" and self._n_submitted and not self._any_in_queue():
            return (
                "No workers are left: their Slurm jobs have ended. Finished runs are kept. If the jobs "
                f"ran out of time, run the command again; otherwise see their logs in {self._logs}."
            )
        return None

    def _any_in_queue(self) -> bool:
        if time.monotonic() - self._asked < _ASK_QUEUE_EVERY_S or not shutil.which("squeue"):
            return True
        self._asked = time.monotonic()
        # The user's SQUEUE_ variables could hide jobs.
        plain = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
        command = ["squeue", "--all", "--noheader", f"--name={self._name}"]
        answer = subprocess.run(command, capture_output=True, env=plain, check=False)
        return bool(answer.returncode or answer.stdout.strip())
