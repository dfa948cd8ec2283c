"""A signal stops the workers, of whatever kind."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

import kelpiex as kx
from tests.parallel.batch import cluster_flags, queued_jobs
from tests.support.campaigns import add_long_run, add_run, process, results_in, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs signals")]


def has_ended(child):
    with suppress(psutil.NoSuchProcess):
        return child.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("workers", "name"),
    [
        ("threads", "SIGINT"),
        ("processes", "SIGINT"),
        ("processes", "SIGHUP"),
        ("slurm", "SIGINT"),
        ("slurm", "SIGHUP"),
    ],
)
def test_a_signal_stops_everything_and_keeps_finished_runs(request, tmp_path, workers, name):
    if workers == "slurm":
        request.getfixturevalue("slurm")
    raw, out = tmp_path / "raw", tmp_path / "out"
    add_run(raw / "a", "SHORT_S0C")
    add_long_run(raw / "b", "ENDLESS_S0C", 1000, 2**20)  # 2 TB
    # The node has room for one of these jobs, so the others wait in the queue.
    jobs = (*cluster_flags(tmp_path, directives=["--exclusive"]), "--jobs", 3)
    flags = {"threads": (), "processes": ("--workers", 1), "slurm": jobs}[workers]
    with process("reprocess", raw, "--out", out, *flags) as command:
        wait_until(lambda: (out / "catalog.h5").exists() or command.poll() is not None)
        family = [psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)]
        sockets = [each for member in family for each in member.net_connections()]
        assert {each.laddr.ip for each in sockets} == (set() if workers == "threads" else {"127.0.0.1"})
        assert workers != "slurm" or len(queued_jobs()) == 3

        os.killpg(command.pid, signal.Signals[name])
        # A hang-up comes from the shell, and again from the system at any moment.
        deadline = time.monotonic() + 30
        while name == "SIGHUP" and command.poll() is None and time.monotonic() < deadline:
            os.killpg(command.pid, signal.SIGHUP)
            time.sleep(0.01)
        _, stderr = command.communicate(timeout=60)
        assert command.returncode == 130
        assert "Traceback" not in stderr
        wait_until(lambda: all(map(has_ended, family)), 30)
    assert workers != "slurm" or queued_jobs() == []
    assert results_in(out) == kx.load_catalog(out).result.tolist() == ["a/SHORT_S0C.h5"]
