"""Workers as the jobs of Slurm or another batch system, through dask-jobqueue."""

import asyncio
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

import dask
from distributed import SchedulerPlugin, Status

from kelpiex._parallel.batch_jobs import BatchJobs
from kelpiex._parallel.clusters import Source
from kelpiex._parallel.job_script import cluster_options
from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import uninterrupted

QUEUE_WAIT_S = 1800.0
FRUITLESS_ROUNDS = 3
_ASK_QUEUE_EVERY_S = 5.0


def batch_system(system: str, batch: BatchJobs, logs: Path) -> Source:
    """Checks what it can. Nothing is submitted until the source is opened."""
    jobqueue = getattr(_import_jobqueue(), f"{system.upper()}Cluster")
    submit = jobqueue.job_cls.submit_command
    if not shutil.which(submit):
        raise KelpieError(f"--cluster {system} needs {submit}, which is not here. Run on a login node.")
    if batch.cores % batch.processes:
        raise KelpieError("Under [cluster], processes must divide cores.")
    jobs = _Jobs(jobqueue, system, batch, logs.absolute())
    remedy = "Check the queue, and that its nodes can reach this machine (interface under [cluster])."
    return Source(system, jobs.submitted, remedy, QUEUE_WAIT_S, jobs.replace_ended, jobs.hopeless)


def _import_jobqueue() -> ModuleType:
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    try:
        return import_module("dask_jobqueue")
    except ImportError:
        raise KelpieError("--cluster needs dask-jobqueue. Install it: pip install dask-jobqueue") from None
    finally:
        # The import makes Ctrl-C exit with status 0, as if the campaign were done.
        signal.signal(signal.SIGINT, on_ctrl_c)


class _Witness(SchedulerPlugin):
    def __init__(self) -> None:
        self.arrived: set[str] = set()  # a worker may come and go between two looks
        self.n_fruitless = 0  # jobs that have ended since work was last finished

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self.arrived.add(scheduler.workers[worker].name)

    def update_graph(self, *scheduler: Any, **graph: Any) -> None:
        self.n_fruitless = 0  # new work comes when earlier work is finished


class _Jobs:
    def __init__(self, cluster_class: Any, system: str, batch: BatchJobs, logs: Path) -> None:
        self._cluster_class, self._system, self._batch, self._logs = cluster_class, system, batch, logs
        self._name = f"kelpiex-{uuid4().hex[:6]}"

    @contextmanager
    def submitted(self) -> Iterator[Any]:
        self._answers: dict[str, str | None] = {}  # for each job, why it was refused
        self._last_seen: dict[str, float] = {}  # the jobs that have brought a worker
        self._witness = _Witness()
        self._asked = time.monotonic()
        self._logs.mkdir(exist_ok=True)
        options = cluster_options(self._system, self._batch, self._name)
        with ExitStack() as stack:
            with uninterrupted():
                self._cluster = stack.enter_context(self._cluster_class(job_cls=self._job_class(), **options))
                self._cluster.scheduler.add_plugin(self._witness)
                self._cluster.scale(jobs=self._batch.jobs)
            yield self._cluster

    def _job_class(self) -> type:
        jobs = self

        class Job(self._cluster_class.job_cls):  # type: ignore[name-defined]
            async def _submit_job(self, script: str) -> str:
                return await asyncio.to_thread(jobs._submit, self, Path(script))

            async def start(self) -> None:
                """Dask would only log a refused job, and wait for it."""
                try:
                    await super().start()
                    jobs._answers[self.name] = None
                except (ValueError, OSError) as error:
                    jobs._answers[self.name] = " ".join(str(error).split()).rstrip(".")
                    self.status = Status.running

        return Job

    def _submit(self, job: Any, script: Path) -> str:
        """A job logs in the folder that it is submitted from, whose name so needs no place in the script."""
        on_stdin = getattr(job, "use_stdin", False)
        answer = subprocess.run(
            [job.submit_command, *([] if on_stdin else [script])],
            input=script.read_text() if on_stdin else "",
            cwd=self._logs,
            capture_output=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C must not lose the id of a job that is to be cancelled
            check=False,
        )
        if answer.returncode:
            raise OSError(f"{answer.stderr} {answer.stdout}".strip() or f"exit status {answer.returncode}")
        return answer.stdout

    def replace_ended(self) -> None:
        """Only a job that has brought workers is replaced, so a faulty script is submitted once.

        Dask's `adapt` would follow the load, and cancel queued jobs in each pause between runs.
        """
        self._cluster.sync(self._replace_ended)
        if self._witness.n_fruitless >= FRUITLESS_ROUNDS * self._batch.jobs:
            raise KelpieError(
                f"{self._witness.n_fruitless} jobs in a row have ended with no work finished. "
                f"Raise walltime or memory under [cluster]; the logs are in {self._logs}."
            )

    async def _replace_ended(self) -> None:
        now, specs = time.monotonic(), self._cluster.worker_spec
        present = {worker.name for worker in self._cluster.scheduler.workers.values()} | self._witness.arrived
        self._witness.arrived.clear()
        for job, spec in specs.items():
            if any(job + suffix in present for suffix in spec.get("group", [""])):
                self._last_seen[job] = now
        # A job restarts a worker that has crashed, which is quicker than the queue.
        grace_s = dask.utils.parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        ended = [job for job, seen in self._last_seen.items() if now - seen > grace_s]
        for job in ended:
            del self._last_seen[job]
            specs.update(self._cluster.new_worker_spec())  # first, or it would get the old job's name
        if ended:
            self._witness.n_fruitless += len(ended)
            await self._cluster.scale_down(ended)

    def hopeless(self) -> str | None:
        jobs = list(self._cluster.worker_spec)
        if self._last_seen or self._witness.arrived or any(job not in self._answers for job in jobs):
            return None
        if all(refusals := [self._answers[job] for job in jobs]):
            return f"{self._system} refused the jobs: {refusals[0]}. Correct [cluster] in the recipe."
        if self._system == "slurm" and not self._any_in_queue():
            return (
                "No workers have come, and their Slurm jobs have ended. Finished runs are kept. "
                f"See the jobs' logs in {self._logs}."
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
