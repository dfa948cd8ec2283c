"""Processes, a running scheduler and Slurm: the same integers, and clear failures. All on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import dask
import psutil
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster, SchedulerPlugin, WorkerPlugin

import kelpiex as kx
from kelpiex._cli import main
from tests.campaigns import (
    PAIR_FLAGS,
    add_long_run,
    add_run,
    assert_same_results,
    process,
    results_in,
    wait_until,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and process groups")
# Never a real cluster's Slurm, but the private one whose environment `.ci/slurm start` writes.
slurm = pytest.mark.skipif(not os.environ.get("KELPIEX_TEST_SLURM"), reason="no Slurm: see .ci/slurm")
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    """The raw folder, and its results on threads."""
    folder = tmp_path_factory.mktemp("campaign")
    raw = folder / "raw"
    kx.simulate(raw / "pairs", n_files=3, nframes=7000, tail=False, light=0.03)
    add_run(raw / "crosstalk", "CT_coincS0S1")
    add_run(raw / "crosstalk", "CT_ORS0S1", seed=1)
    done = CliRunner().invoke(main, ["reprocess", str(raw), "--out", str(folder / "threads"), *PAIR_FLAGS])
    assert done.exit_code == 0
    return raw, folder / "threads"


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
        yield json.loads(contact[1].read_text())["address"]


def test_local_processes_give_the_same_results(cli, campaign, tmp_path):
    assert cli("reprocess", campaign[0], "--out", tmp_path, *PAIR_FLAGS, "--workers", 2).exit_code == 0
    assert_same_results(tmp_path, campaign[1])


def test_a_running_scheduler_gives_the_same_results(cli, campaign, scheduler, tmp_path):
    assert (
        cli("reprocess", campaign[0], "--out", tmp_path, *PAIR_FLAGS, "--scheduler", scheduler).exit_code == 0
    )
    assert_same_results(tmp_path, campaign[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs a path that differs by process")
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


def test_a_worker_killed_mid_run_changes_nothing(cli, campaign, scheduler, tmp_path):
    with Client(scheduler, set_as_default=False) as client:
        client.register_plugin(DiesWhileReading(tmp_path / "grave"))
        done = cli("reprocess", campaign[0], "--out", tmp_path / "out", *PAIR_FLAGS, "--scheduler", scheduler)
        assert len(client.nthreads()) == 1
    assert done.exit_code == 0
    assert_same_results(tmp_path / "out", campaign[1])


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


def slurm_flags(folder, **table):
    lines = [f"{key} = {json.dumps(value)}" for key, value in ({"host": "127.0.0.1"} | table).items()]
    (folder / "recipe.toml").write_text("\n".join(["[cluster]", *lines]))
    return "--cluster", "slurm", "--recipe", folder / "recipe.toml"


def queued_jobs():
    command = ["squeue", "--noheader", "--states=PENDING,RUNNING"]
    return subprocess.run(command, capture_output=True, check=True).stdout.splitlines()


def has_ended(child):
    with suppress(psutil.NoSuchProcess):
        return child.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("engine", ["threads", "processes", pytest.param("slurm", marks=slurm)])
def test_ctrl_c_stops_everything_and_keeps_finished_runs(tmp_path, engine):
    raw, out = tmp_path / "raw", tmp_path / "out"
    add_run(raw / "a", "SHORT_S0C")
    add_long_run(raw / "b", "ENDLESS_S0C", 1000, 2**20)  # 2 TB
    # The node has room for one of these jobs, so the others wait in the queue.
    jobs = (*slurm_flags(tmp_path, directives=["--exclusive"]), "--jobs", 3)
    flags = {"threads": (), "processes": ("--workers", 1), "slurm": jobs}[engine]
    with process("reprocess", raw, "--out", out, *flags) as command:
        wait_until(lambda: (out / "catalog.h5").exists() or command.poll() is not None)
        family = [psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)]
        sockets = [each for member in family for each in member.net_connections()]
        assert {each.laddr.ip for each in sockets} == (set() if engine == "threads" else {"127.0.0.1"})
        assert engine != "slurm" or len(queued_jobs()) == 3

        os.killpg(command.pid, signal.SIGINT)
        _, stderr = command.communicate(timeout=60)
        assert command.returncode == 130
        assert "Traceback" not in stderr
        wait_until(lambda: all(map(has_ended, family)), 30)
    assert engine != "slurm" or queued_jobs() == []
    assert results_in(out) == kx.load_catalog(out).result.tolist() == ["a/SHORT_S0C.h5"]


@slurm
def test_slurm_gives_the_same_results_in_a_folder_of_any_name(cli, campaign, tmp_path):
    out = tmp_path / "it's $(touch oops) here"
    done = cli("reprocess", campaign[0], "--out", out, *PAIR_FLAGS, *slurm_flags(tmp_path, jobs=2))
    assert done.exit_code == 0, done.stderr
    assert_same_results(out, campaign[1])
    assert any("Registered to" in log.read_text() for log in (out / "logs").iterdir())
    assert queued_jobs() == []


@slurm
@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"queue": "nowhere"}, "invalid partition"),
        ({"prologue": ["exit 1"]}, "their Slurm jobs have ended"),
        ({"directives": ["--hold"]}, "No workers have come from slurm"),
    ],
)
def test_slurm_jobs_that_bring_no_workers_give_a_clear_error(cli, campaign, tmp_path, table, message):
    wait = "2s" if "directives" in table else "120s"
    done = cli("reprocess", campaign[0], "--out", tmp_path, *slurm_flags(tmp_path, **table), "--wait", wait)
    assert done.exit_code == 1
    assert message in done.stderr
    assert queued_jobs() == []
