"""Checks the options that say where tasks run, and chooses the workers. It is light, for `--help`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kelpiex._parallel.client import active_client
from kelpiex._util.errors import KelpieError

if TYPE_CHECKING:
    from kelpiex._parallel.batch_jobs import BatchJobs
    from kelpiex._parallel.workers import StartWorkers

SYSTEMS = ("slurm", "pbs", "sge", "lsf")
MAX_WORKERS, MAX_JOBS = 1024, 10_000


@dataclass(frozen=True)
class Where:
    """The flags of these names. With none, tasks go to a running Dask client, or else to threads."""

    workers: int | None = None
    scheduler: str | None = None
    cluster: str | None = None
    jobs: int | None = None
    wait: float | str | None = None

    @property
    def n_chosen(self) -> int:
        return sum(each is not None for each in (self.workers, self.scheduler, self.cluster))

    def start(
        self, batch: "BatchJobs", out: Path, say: Callable[[str], None], spelt: Callable[[str], str]
    ) -> "StartWorkers":
        """Returns the function that starts the chosen workers.

        Nothing is started until the result is called. Messages show each option's name `spelt`.
        """
        workers, scheduler, cluster, jobs = map(spelt, ("workers", "scheduler", "cluster", "jobs"))
        if self.n_chosen > 1:
            raise KelpieError(f"Give only one of {workers}, {scheduler} and {cluster}.")
        if self.jobs is not None and not self.cluster:
            raise KelpieError(f"{jobs} counts the jobs of {cluster}. For local processes, use {workers}.")
        client = active_client()
        if not self.n_chosen and client is None:
            from kelpiex._parallel.workers import threads

            return lambda samples: threads()

        from kelpiex._parallel import batch_system, clusters
        from kelpiex._util.limits import seconds, whole_number

        if self.cluster is not None:
            if (system := str(self.cluster).lower()) not in SYSTEMS:
                raise KelpieError(f"{cluster} is {self.cluster!r}. Use one of {', '.join(SYSTEMS)}.")
            if self.jobs is not None:
                batch = batch.model_copy(update={"jobs": whole_number(jobs, self.jobs, 1, MAX_JOBS)})
            chosen = batch_system.batch_system(system, batch, out / "logs")
        elif self.workers is not None:
            chosen = clusters.local_processes(whole_number(workers, self.workers, 1, MAX_WORKERS))
        elif self.scheduler is None:
            chosen = clusters.running_client(client)
        elif re.fullmatch(r"(\w+://)?\S+:[0-9]{1,5}", str(self.scheduler)):
            chosen = clusters.running_scheduler(self.scheduler)
        else:
            raise KelpieError(f"{scheduler} is {self.scheduler!r}. Give an address such as tls://HOST:8786.")
        wait_s = chosen.wait_s if self.wait is None else seconds(spelt("wait"), self.wait, 0, 1e9)
        return partial(clusters.connected, chosen, wait_s=wait_s, say=say)
