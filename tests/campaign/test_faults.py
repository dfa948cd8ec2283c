"""Signals, a full disk and files that another program holds open, in the middle of a campaign."""

import os
import signal
import sys
from contextlib import ExitStack, suppress

import pytest

import kelpiex as kx
from tests.support.campaigns import add_run, held_open, identities, process, results_in, wait_until

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and prlimit")


def is_being_written(out):
    with suppress(FileNotFoundError):
        return any(path.stat().st_size > 50_000 for path in out.glob("*_ORT.h5.*.partial"))


@linux
@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_while_a_large_result_is_compressed_leaves_nothing(tmp_path, name):
    raw, out = tmp_path / "raw", tmp_path / "out"
    add_run(raw, "SPDC_ORT")
    with process(
        "reprocess", raw, "--out", out, "--compress", "--a", "0-3,0-3", "--b", "8-11,8-11"
    ) as command:
        wait_until(lambda: is_being_written(out) or command.poll() is not None)
        command.send_signal(signal.Signals[name])
        _, stderr = command.communicate(timeout=60)
    assert (command.returncode, stderr.strip()) == (130, "Interrupted.")
    assert results_in(out) == list(out.rglob("*.partial")) == []


@linux
@pytest.mark.slow
@pytest.mark.parametrize("room", [2000, 500_000])
def test_a_full_disk_ends_a_campaign_with_one_message(cli, tmp_path, room):
    import resource

    raw, out = tmp_path / "raw", tmp_path / "out"
    add_run(raw, "EARLIER_S0C")
    assert cli("reprocess", raw, "--out", out).exit_code == 0
    before = identities(out)
    for prefix in "ABCD":
        add_run(raw, f"{prefix}_ORT")
    no_kernels_yet = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "numba")} if room == 2000 else None
    with process("reprocess", raw, "--out", out, env=no_kernels_yet) as command:
        resource.prlimit(command.pid, resource.RLIMIT_FSIZE, (room, room))
        _, stderr = command.communicate(timeout=180)
    (message,) = [line for line in stderr.splitlines() if not line.startswith("Warning: EARLIER")]
    assert command.returncode == 1
    assert "free space" in message
    assert identities(out) == before
    assert list(out.rglob("*.partial")) == []
    assert kx.load_catalog(out).result.tolist() == ["EARLIER_S0C.h5"]


@pytest.fixture
def grown(cli, tmp_path):
    """The command for a campaign that has gained two runs since it was last given."""
    add_run(tmp_path / "raw", "A_S0C")
    command = (
        "reprocess",
        tmp_path / "raw",
        "--out",
        tmp_path / "out",
        "--csv",
        tmp_path / "out" / "runs.csv",
    )
    assert cli(*command).exit_code == 0
    add_run(tmp_path / "raw", "B_S0C")
    add_run(tmp_path / "raw", "C_S0C")
    return command


@pytest.mark.parametrize("name", ["catalog.h5", "runs.csv", "A_S0C.h5"])
def test_a_file_that_stays_open_is_named_and_stops_no_other_run(cli, grown, tmp_path, monkeypatch, name):
    monkeypatch.setattr("kelpiex._hdf5.publish.IN_USE_PATIENCE_S", 0.1)
    out = tmp_path / "out"
    with held_open(out / name):
        done = cli(*grown, "--force")
    assert done.exit_code == 1
    assert f"{name}: it is open in another program" in done.stderr
    assert "free space" not in done.stderr
    assert results_in(out) == ["A_S0C.h5", "B_S0C.h5", "C_S0C.h5"]
    assert list(out.rglob("*.partial")) == []

    before = identities(out)
    assert cli(*grown).exit_code == 0
    assert identities(out) == before
    assert kx.load_catalog(out).status.tolist() == ["done"] * 3


def test_a_catalogue_that_is_closed_in_time_goes_unnoticed(cli, grown, tmp_path, monkeypatch):
    monkeypatch.setattr("kelpiex._hdf5.publish.IN_USE_PATIENCE_S", 60)
    with ExitStack() as viewer:
        viewer.enter_context(held_open(tmp_path / "out" / "catalog.h5"))
        # It is closed in the pause after the first refusal.
        monkeypatch.setattr("kelpiex._hdf5.publish.sleep", lambda seconds: viewer.close())
        done = cli(*grown)
    assert done.exit_code == 0
    assert "catalog" not in done.stderr
    assert len(kx.load_catalog(tmp_path / "out")) == 3
