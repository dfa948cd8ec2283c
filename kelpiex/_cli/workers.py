"""Defines the flags that say where a command's tasks run."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import click

from kelpiex._cli.options import Seconds
from kelpiex._cli.table import printable
from kelpiex._parallel.choice import MAX_JOBS, MAX_WORKERS, SYSTEMS

_FLAGS = {
    "workers": {"type": click.IntRange(1, MAX_WORKERS), "metavar": "N", "help": "Use N local processes."},
    "scheduler": {"metavar": "ADDRESS", "help": "Use a running Dask scheduler, as tls://HOST:PORT."},
    "cluster": {"type": click.Choice(SYSTEMS, False), "help": "Submit workers to a batch system."},
    "jobs": {"type": click.IntRange(1, MAX_JOBS), "metavar": "N", "help": "How many jobs --cluster submits."},
    "wait": {"type": Seconds(), "help": "How long to do without workers: 60s, or 1800s with --cluster."},
}


def worker_options(command: Callable[..., Any]) -> Callable[..., Any]:
    details: Any
    for name, details in reversed(_FLAGS.items()):
        command = click.option(f"--{name}", **details)(command)
    return command


def as_flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def say(text: str) -> None:
    """On stderr, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(printable(text), sys.stderr)


def use_thread_lock_for_bars() -> None:
    """tqdm's own lock is a semaphore, which Python warns of after a signal."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())
