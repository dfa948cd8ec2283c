"""Submits workers as the jobs of Slurm or another batch system, through dask-jobqueue."""

import asyncio
import logging
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any
from uuid import uuid4

import dask
from distributed import SchedulerPlugin, Security, Status
from distributed.utils import get_ip

from kelpiex._parallel.batch_jobs import BatchJobs, configured, job_options
from kelpiex._parallel.clusters import LOOPBACK, NO_DASHBOARD, Cluster
from kelpiex._util.errors import KelpieError
from kelpiex._util.interrupts import uninterrupted

QUEUE_WAIT_S = 1800.0
_MOST_IDLE_ROUNDS = 3
_ASK_QUEUE_EVERY_S = 5.0
_KEYS = ".kelpiex-keys-"
# Given no interface, a nanny listens on the address through which it reaches the scheduler, but its worker
# on all. This script hands the address on. It is text, so that a node without kelpiex can still report.
_ONE_ADDRESS = (
    "def dask_setup(nanny): "
    'nanny.worker_kwargs["interface"] or nanny.worker_kwargs.update(host=nanny.address.rpartition(":")[0])'
)
# The line with which each system's submit command answers. Sites print banners before and after it.
_ANSWERS = {
    "slurm": r"Submitted batch job ([0-9]+)(?: on cluster (\S+))?",
    "pbs": r"([0-9]+(?:\[\])?\.[A-Za-z][\w.-]*)()",
    "sge": r"Your job(?:-array)? ([0-9]+)\S* \(.*\) has been submitted()",
    "lsf": r"Job <([0-9]+)> is submitted to .*()",
}
_TERSE_ANSWER = r"([0-9]+)(?:;(\S+))?"  # of sbatch --parsable, SGE's -terse, and a PBS that names no server


def batch_system(system: str, batch: BatchJobs, logs: Path) -> Cluster:
    """Checks what it can. Nothing is submitted until the cluster is opened."""
    jobqueue = getattr(_import_jobqueue(), f"{system.upper()}Cluster")
    submit = jobqueue.job_cls.submit_command
    if not shutil.which(submit):
        raise KelpieError(f"--cluster {system} needs {submit}, which is not here. Run on a login node.")
    if batch.cores % (batch.processes or 1):
        raise KelpieError("Under [cluster], processes must divide cores.")
    jobs = _Jobs(jobqueue, system, batch, logs.absolute())
    remedy = "Check the queue, and that its nodes can reach this machine (interface under [cluster])."
    return Cluster(system, jobs.submitted, remedy, QUEUE_WAIT_S, jobs.replace_ended, jobs.failure)


def _import_jobqueue() -> ModuleType:
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    try:
        return import_module("dask_jobqueue")
    except ImportError:
        raise KelpieError("--cluster needs dask-jobqueue. Install it: pip install dask-jobqueue") from None
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        # The import makes Ctrl-C exit with status 0, as if the campaign were done.
        signal.signal(signal.SIGINT, on_ctrl_c)


def job_in(answer: str, system: str) -> tuple[str, str]:
    """Finds the job's id, and its Slurm cluster if one is named, in what the submit command printed.

    It never guesses, since the job of that id is cancelled at the end.
    """
    lines = [line.strip() for line in answer.splitlines()]
    for pattern in (_ANSWERS[system], _TERSE_ANSWER):
        if jobs := {(job[1], job[2] or "") for line in lines if (job := re.fullmatch(pattern, line))}:
            break
    if len(jobs) != 1:
        raise ValueError(
            f"the answer {answer.strip()!r} names no single job, so one may be left in the queue"
        )
    return jobs.pop()


@contextmanager
def _credentials(system: str, logs: Path) -> Iterator[Security]:
    """Makes a key and a certificate, in a folder that the nodes can see and only the user can open.

    dask-jobqueue would write them to the current folder, and leave their removal to the garbage collector.
    """
    for left in logs.glob(f"{_KEYS}*"):  # by a killed command; this one holds the output folder's lock
        shutil.rmtree(left, ignore_errors=True)
    shared = configured(system, "shared-temp-directory")
    parent = os.path.abspath(os.path.expanduser(os.path.expandvars(shared))) if shared else logs
    with TemporaryDirectory(prefix=_KEYS, dir=parent, ignore_cleanup_errors=True) as folder:
        if os.stat(folder).st_mode & 0o077:
            raise KelpieError(
                f"The file system of {parent} cannot keep the workers' key private. Name a folder that "
                f"can, and that the nodes see, as jobqueue.{system}.shared-temp-directory in Dask's "
                "configuration."
            )
        made = Security.temporary().get_tls_config_for_role("worker")
        paths = {part: Path(folder, f"{part}.pem") for part in ("cert", "key")}
        for part, path in paths.items():
            path.touch(0o600)
            path.write_text(made[part], "ascii")
        roles = ("client", "scheduler", "worker")
        files = {f"tls_{role}_{part}": str(path) for role in roles for part, path in paths.items()}
        yield Security(require_encryption=True, tls_ca_file=str(paths["cert"]), **files)


def _scheduler_options(system: str, batch: BatchJobs, security: Security) -> dict[str, Any]:
    """Returns the options that make the scheduler listen on one address.

    Left to itself, it would listen on all.
    """
    options = dict(configured(system, "scheduler-options"))
    if batch.host:
        options |= {"host": batch.host, "interface": None}
    elif not (options.get("host") or options.get("interface")):
        interface = batch.interface or configured(system, "interface")
        options |= {"interface": interface, "host": None if interface else get_ip()}
    return options | NO_DASHBOARD | {"protocol": "tls", "security": security}


def _worker_flags(security: Security) -> list[str]:
    files = security.get_tls_config_for_role("worker")
    flags = ["--tls-ca-file", files["ca_file"], "--tls-cert", files["cert"], "--tls-key", files["key"]]
    flags += ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0", "--preload-nanny", _ONE_ADDRESS]
    return [shlex.quote(flag) for flag in flags]


class _Activity(SchedulerPlugin):
    """Records which workers have arrived, and whether work goes on."""

    def __init__(self) -> None:
        self.arrived: set[str] = set()  # a worker may come and go between two looks
        self.n_ended_idle = 0  # jobs that have ended since work was last finished

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self.arrived.add(scheduler.workers[worker].name)

    def update_graph(self, *scheduler: Any, **graph: Any) -> None:
        self.n_ended_idle = 0  # new work comes when earlier work is finished


class _Jobs:
    """The jobs of one command, from their submission until they are cancelled."""

    def __init__(self, cluster_class: Any, system: str, batch: BatchJobs, logs: Path) -> None:
        self._cluster_class, self._system, self._batch, self._logs = cluster_class, system, batch, logs
        self._name = f"kelpiex-{uuid4().hex[:6]}"

    @contextmanager
    def submitted(self) -> Iterator[Any]:
        self._answers: dict[str, str | None] = {}  # for each job, why it was refused
        self._last_seen: dict[str, float] = {}  # the jobs that have brought a worker
        self._activity = _Activity()
        self._asked = time.monotonic()
        self._logs.mkdir(exist_ok=True)
        options = job_options(self._system, self._batch, self._name)
        with ExitStack() as stack:
            with uninterrupted():
                security = stack.enter_context(_credentials(self._system, self._logs))
                options |= {
                    "security": security,
                    "scheduler_options": _scheduler_options(self._system, self._batch, security),
                    "worker_extra_args": options["worker_extra_args"] + _worker_flags(security),
                    "silence_logs": logging.CRITICAL,
                }
                self._cluster = stack.enter_context(self._cluster_class(job_cls=self._job_class(), **options))
                self._cluster.scheduler.add_plugin(self._activity)
                self._cluster.scale(jobs=self._batch.jobs)
            yield self._cluster

    def _job_class(self) -> type:
        jobs = self

        class Job(self._cluster_class.job_cls):  # type: ignore[name-defined]
            def __init__(self, *scheduler: Any, **options: Any) -> None:
                # dask-jobqueue would put the keys' paths into the script without quotes.
                super().__init__(*scheduler, **options | {"security": None, "protocol": None})

            async def start(self) -> None:
                """Dask would only log a refused job, and wait for it."""
                try:
                    with self.job_file() as script:
                        answer = await asyncio.to_thread(jobs._submit, self, Path(script))
                    self.job_id, slurm_cluster = job_in(answer, jobs._system)
                    if slurm_cluster:  # on the local one, the same id is another job's
                        self.cancel_command = shlex.join(["scancel", f"--clusters={slurm_cluster}"])
                    jobs._answers[self.name] = None
                except (ValueError, OSError) as error:
                    jobs._answers[self.name] = " ".join(str(error).split()).rstrip(".")
                self.status = Status.running

        return Job

    def _submit(self, job: Any, script: Path) -> str:
        """Submits a job from the folder of the logs, whose name then needs no place in the script."""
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
        """Replaces the ended jobs that had brought workers, so that a faulty script is submitted only once.

        Dask's `adapt` would follow the load, and cancel queued jobs in each pause between runs.
        """
        self._cluster.sync(self._replace_ended)
        if self._activity.n_ended_idle >= _MOST_IDLE_ROUNDS * self._batch.jobs:
            raise KelpieError(
                f"{self._activity.n_ended_idle} jobs in a row have ended with no work finished. "
                f"Raise walltime or memory under [cluster]; the logs are in {self._logs}."
            )

    async def _replace_ended(self) -> None:
        now, specs = time.monotonic(), self._cluster.worker_spec
        present = {
            worker.name for worker in self._cluster.scheduler.workers.values()
        } | self._activity.arrived
        self._activity.arrived.clear()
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
            self._activity.n_ended_idle += len(ended)
            await self._cluster.scale_down(ended)

    def failure(self) -> str | None:
        jobs = list(self._cluster.worker_spec)
        if self._last_seen or self._activity.arrived or any(job not in self._answers for job in jobs):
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
