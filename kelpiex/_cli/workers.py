"""Defines the flags that say where a command's tasks run."""

import re
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kelpiex._cli.options import Seconds
from kelpiex._cli.table import printable

if TYPE_CHECKING:
    from kelpiex._parallel.batch_jobs import BatchJobs
    from kelpiex._parallel.workers import StartWorkers

SYSTEMS = ("slurm", "pbs", "sge", "lsf")
_FLAGS = {
    "workers": {"type": click.IntRange(1, 1024), "metavar": "N", "help": "Use N local processes."},
    "scheduler": {"metavar": "ADDRESS", "help": "Use a running Dask scheduler, as tls://HOST:PORT."},
    "cluster": {"type": click.Choice(SYSTEMS, False), "help": "Submit workers to a batch system."},
    "jobs": {"type": click.IntRange(1, 10_000), "metavar": "N", "help": "How many jobs --cluster submits."},
    "wait": {"type": Seconds(), "help": "How long to do without workers: 60s, or 1800s with --cluster."},
}


def worker_options(command: Callable[..., Any]) -> Callable[..., Any]:
    details: Any
    for name, details in reversed(_FLAGS.items()):
        command = click.option(f"--{name}", **details)(command)
    return command


def workers_of(batch: "BatchJobs", out: Path, flags: dict[str, Any]) -> "StartWorkers":
    """Takes the flags of `worker_options` out of `flags`."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which Python warns of after a signal
    workers, scheduler, cluster, jobs, wait = (flags.pop(name) for name in _FLAGS)
    if sum(each is not None for each in (workers, scheduler, cluster)) > 1:
        raise click.UsageError("Give only one of --workers, --scheduler and --cluster.")
    if scheduler is not None and not re.fullmatch(r"(\w+://)?\S+:[0-9]{1,5}", scheduler):
        raise click.UsageError(f"--scheduler is {scheduler!r}. Give an address such as tls://HOST:8786.")
    if jobs and not cluster:
        raise click.UsageError("--jobs counts the jobs of --cluster. For local processes, use --workers.")
    if workers is None and scheduler is None and cluster is None:
        from kelpiex._parallel.workers import threads

        return lambda samples: threads()

    from kelpiex._parallel import batch_system, clusters

    if cluster:
        batch = batch.model_copy(update={"jobs": jobs or batch.jobs})
        chosen = batch_system.batch_system(cluster, batch, out / "logs")
    else:
        chosen = clusters.local_processes(workers) if workers else clusters.running_scheduler(str(scheduler))
    return partial(clusters.connected, chosen, wait_s=chosen.wait_s if wait is None else wait, say=say)


def say(text: str) -> None:
    """On stderr, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(printable(text), sys.stderr)
