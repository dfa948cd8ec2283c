"""Processes and a running scheduler: the same integers, and clear failures. All on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster, SchedulerPlugin, WorkerPlugin

import kelpiex as kx
from tests.campaign.own_module import assert_workers_run_the_module
from tests.support.campaigns import (
    PAIR_FLAGS,
    add_run,
    assert_same_results,
    process,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and process groups")
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """The address of a scheduler and two workers, each started by its own command."""
    folder = tmp_path_factory.mktemp("scheduler")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": folder, "module": "dask"}
    quiet["env"] = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    contact = ("--scheduler-file", folder / "scheduler.json")
    with ExitStack() as stack:
        stack.enter_context(process("scheduler", *contact, *LOOPBACK, "--port", 0, **quiet))
        for _ in range(2):
            stack.enter_context(
                process("worker", *contact, *LOOPBACK, "--nthreads", 1, "--no-nanny", **quiet)
            )
        with Client(scheduler_file=str(contact[1]), set_as_default=False, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads(contact[1].read_text("utf-8"))["address"]


@pytest.mark.slow
def test_local_processes_give_the_same_results(cli, campaign, tmp_path):
    assert cli("reprocess", campaign[0], "--out", tmp_path, *PAIR_FLAGS, "--workers", 2).exit_code == 0
    assert_same_results(tmp_path, campaign[1])


@pytest.mark.slow
def test_a_running_scheduler_gives_the_same_results(cli, campaign, scheduler, tmp_path):
    assert (
        cli("reprocess", campaign[0], "--out", tmp_path, *PAIR_FLAGS, "--scheduler", scheduler).exit_code == 0
    )
    assert_same_results(tmp_path, campaign[1])


@pytest.mark.slow
def test_a_running_scheduler_runs_a_users_module(cli, scheduler, tmp_path):
    assert_workers_run_the_module(cli, tmp_path, "--scheduler", scheduler)


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs a path that differs by process")
@pytest.mark.slow
def test_workers_that_cannot_see_the_data_give_a_clear_error(cli, campaign, scheduler, tmp_path, monkeypatch):
    monkeypatch.chdir(campaign[0].parent)
    done = cli("reprocess", "/proc/self/cwd/raw", "--out", tmp_path, "--scheduler", scheduler)
    assert done.exit_code == 1
    assert "cannot see /proc/self/cwd/raw/" in done.stderr
    assert "shared file system" in done.stderr


class DiesWhileReading(WorkerPlugin):
    """The first worker to finish a read is killed, and takes its sums with it."""

    def __init__(self, grave):
        self.grave = grave

    def transition(self, key, start, finish, **details):
        if finish == "memory" and isinstance(key, tuple) and key[0].startswith("sum-") and key[1] > 0:
            with suppress(FileExistsError):
                self.grave.mkdir()
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_worker_killed_mid_run_changes_nothing(cli, campaign, scheduler, tmp_path, monkeypatch):
    monkeypatch.setattr("kelpiex._campaign.reprocess.NEVER_SHORT_FRAMES", 0)
    with Client(scheduler, set_as_default=False) as client:
        client.register_plugin(DiesWhileReading(tmp_path / "grave"))
        done = cli("reprocess", campaign[0], "--out", tmp_path / "out", *PAIR_FLAGS, "--scheduler", scheduler)
        assert len(client.nthreads()) == 1
    assert done.exit_code == 0
    assert_same_results(tmp_path / "out", campaign[1])


DIES_ONCE = """
import os
from pathlib import Path
import xarray as xr
import kelpiex as kx

@kx.measurement
def process_id(ds):
    if not Path("grave").exists():
        Path("grave").mkdir()
        Path("out/A_S0C.h5.0123456789ab.partial").write_text("half")
        os._exit(1)
    return xr.Dataset({"pid": os.getpid(), "hits": int(kx.hitmap(ds).hits.sum())})
"""


@pytest.mark.slow
def test_a_short_run_whose_worker_dies_is_done_by_the_next_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_run(tmp_path / "raw", "A_S0C")
    Path("mylab.py").write_text(DIES_ONCE, "utf-8")
    with process(
        "reprocess", "raw", "--out", "out", "--analyses", "mylab:process_id", "--workers", 1
    ) as command:
        _, stderr = command.communicate(timeout=300)
    assert command.returncode == 0, stderr
    assert Path("grave").exists()
    assert kx.load_catalog("out").process_id_pid.item() != command.pid
    assert list(tmp_path.rglob("*.partial")) == []


@pytest.mark.slow
def test_workers_that_never_arrive_give_a_clear_error(cli, campaign, tmp_path):
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as empty:
        flags = ("--scheduler", empty.scheduler_address, "--wait", "500ms")
        done = cli("reprocess", campaign[0], "--out", tmp_path, *flags)
        assert done.exit_code == 1
        assert "No workers have come" in done.stderr
        # With nothing to do, it needs none.
        assert cli("reprocess", campaign[0], "--out", campaign[1], *PAIR_FLAGS, *flags).exit_code == 0


def test_a_scheduler_that_is_not_running_gives_a_clear_error(cli, campaign, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        done = cli("reprocess", campaign[0], "--out", tmp_path, "--scheduler", address, "--wait", "1s")
    assert done.exit_code == 1
    assert f"Cannot connect to the scheduler at {address}" in done.stderr


def test_a_scheduler_lost_mid_run_gives_a_clear_error_and_blames_no_run(cli, tmp_path):
    add_run(tmp_path / "raw", "DCR_S0C")
    local = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    impatient = dask.config.set({"distributed.comm.timeouts.connect": "2s"})
    with impatient, LocalCluster(n_workers=1, **local) as cluster:
        cluster.scheduler.add_plugin(ClosesOnWork())
        flags = ("--scheduler", cluster.scheduler_address, "--wait", "1s")
        done = cli("reprocess", tmp_path / "raw", "--out", tmp_path / "out", *flags)
    assert done.exit_code == 1
    assert "Lost the scheduler" in done.stderr
    assert "DCR_S0C" not in done.stderr


class ClosesOnWork(SchedulerPlugin):
    def update_graph(self, scheduler, **details):
        scheduler.loop.add_callback(scheduler.close)
