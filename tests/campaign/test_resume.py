"""`kelpiex reprocess` redoes what changed, and nothing else."""

import os
import shutil
import signal
import sys

import h5py
import numpy as np
import pytest
from filelock import FileLock

import kelpiex as kx
from kelpiex._campaign.output import LOCK
from tests import naive
from tests.support.campaigns import (
    N_FRAMES,
    PAIR_FLAGS,
    add_long_run,
    add_run,
    assert_same_results,
    identities,
    process,
    results_in,
    statuses,
    wait_until,
)
from tests.support.marks import slow

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and process groups")


@pytest.fixture
def redone(cli, raw, out):
    """Reprocesses, and gives the results that were written."""

    def run(*flags):
        before = identities(out)
        done = cli("reprocess", raw, "--out", out, *flags)
        assert done.exit_code == 0, done.stderr
        return {name.removesuffix(".h5") for name, now in identities(out).items() if before.get(name) != now}

    return run


@pytest.mark.slow
def test_changed_files_redo_their_run_and_its_partner(raw, redone):
    for stem in ("DCR_S0C", "CT_coincS0S1", "CT_ORS0S1"):
        add_run(raw, stem)
    assert len(redone()) == 3
    assert redone() == set()
    (raw / "CT_ORS0S11.bin").write_bytes(naive.random_frames(N_FRAMES, seed=9, counts=True))
    assert {name.partition("-")[0] for name in redone()} == {"CT_ORS0S1", "CT_ORS0S1.earlier", "CT_coincS0S1"}
    add_run(raw, "DCR_S0C", (2,))
    assert redone() == {"DCR_S0C"}


@pytest.mark.slow
def test_changed_settings_and_masks_redo_a_run(raw, redone, tmp_path):
    add_run(raw, "DCR_S0C")
    redone()
    assert redone("--shutter", "8us") == set()
    assert redone("--force") == redone("--shutter", "4us") == redone() == {"DCR_S0C"}
    mask = tmp_path / "mask.json"
    kx.save_mask(mask, [(1, 2)])
    assert redone("--mask", mask) == {"DCR_S0C"}
    kx.save_mask(mask, [(1, 2)], overwrite=True)
    assert redone("--mask", mask) == set()
    kx.save_mask(mask, [(1, 3)], overwrite=True)
    assert redone("--mask", mask) == {"DCR_S0C"}


@pytest.mark.slow
def test_a_changed_calibration_redoes_only_the_runs_that_use_it(raw, out, redone, tmp_path):
    add_run(raw, "DCR_S0C")
    add_run(raw, "SPDC_ORT")
    flags = (*PAIR_FLAGS, "--calibration", tmp_path / "taps.npy")
    np.save(tmp_path / "taps.npy", np.full((32, 32, 8), 75.0))
    redone(*flags)
    assert kx.load(out / "SPDC_ORT.h5")["coincidences"].calibration_model == "taps"
    assert redone(*flags) == set()
    np.save(tmp_path / "taps.npy", np.full((32, 32, 8), 74.0))
    assert redone(*flags) == {"SPDC_ORT"}


def test_new_scan_variables_need_no_read_of_the_frames(cli, raw, out, tmp_path):
    add_run(raw, "DCR_S0C")
    cli("reprocess", raw, "--out", out)
    (tmp_path / "recipe.toml").write_text("[defaults]\nscan = { temperature_c = -20 }")
    done = cli("reprocess", raw, "--out", out, "--recipe", tmp_path / "recipe.toml")
    assert statuses(done.stdout) == {"DCR_S0C.h5": "skipped"}
    assert kx.load_catalog(out).temperature_c.tolist() == [-20]
    assert "-20" in kx.load(out / "DCR_S0C.h5").attrs["scan"]


def _alter_a_number(path):
    with h5py.File(path, "r+") as file:
        file["dcr/dcr_error"][3, 3] += 1


def _drop_a_group(path):
    with h5py.File(path, "r+") as file:
        del file["dcr"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, path.stat().st_size // 2),
        _alter_a_number,
        *slow(
            lambda path: os.truncate(path, 100),
            lambda path: path.write_bytes(b""),
            lambda path: path.write_bytes(bytes(path.stat().st_size)),
            lambda path: path.write_bytes(b"x" * 512 + path.read_bytes()[512:]),
            _drop_a_group,
        ),
    ],
)
def test_a_damaged_result_is_made_again(cli, raw, out, tmp_path, damage):
    add_run(raw, "DCR_S0C")
    for folder in (out, tmp_path / "clean"):
        cli("reprocess", raw, "--out", folder)
    damage(out / "DCR_S0C.h5")
    done = cli("reprocess", raw, "--out", out)
    assert (done.exit_code, statuses(done.stdout)) == (0, {"DCR_S0C.h5": "done"})
    assert "damaged" in done.stderr
    assert_same_results(out, tmp_path / "clean")


def _others_hdf5(path):
    with h5py.File(path, "w") as file:
        file["thesis"] = [1, 2, 3]


@pytest.mark.parametrize("name", ["A_S0C.h5", "catalog.h5"])
@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("my notes"),
        _others_hdf5,
        lambda path: kx.save(path, kx.hitmap(kx.open_run(path.parents[1] / "raw"))),
    ],
)
def test_a_file_that_reprocess_did_not_write_is_never_overwritten(cli, raw, out, name, write):
    add_run(raw, "A_S0C")
    cli("reprocess", raw, "--out", out)
    (out / name).unlink()
    write(out / name)
    before = (out / name).read_bytes()
    done = cli("reprocess", raw, "--out", out, "--force")
    assert done.exit_code == 1
    assert f"{out / name} was not written by kelpiex reprocess" in done.stderr
    assert (out / name).read_bytes() == before


def test_the_result_of_a_run_that_now_fails_is_kept_and_named(cli, raw, out):
    add_run(raw, "A_S0C")
    cli("reprocess", raw, "--out", out)
    os.truncate(raw / "A_S0C1.bin", 4096)
    assert "may be out of date" in cli("reprocess", raw, "--out", out).stderr
    assert results_in(out) == ["A_S0C.h5"]
    assert kx.load_catalog(out).status.tolist() == ["failed"]


def test_partial_files_of_a_killed_command_are_removed_and_no_others(cli, raw, out):
    add_run(raw / "dark", "A_S0C")
    (out / "dark").mkdir(parents=True)
    for name in ("dark/A_S0C.h5.0123456789ab.partial", "catalog.h5.0123456789ab.partial", "movie.partial"):
        (out / name).write_text("half")
    cli("reprocess", raw, "--out", out)
    assert [path.name for path in out.rglob("*.partial")] == ["movie.partial"]


@posix
@pytest.mark.slow
def test_a_killed_command_resumes_where_it_stopped(cli, raw, out, tmp_path):
    add_run(raw / "a", "SHORT_S0C")
    add_long_run(raw / "b", "LONG_S0C", 100, 2**20)  # 200 GB, so that the kill surely comes first
    with process("reprocess", raw, "--out", out) as command:
        wait_until(lambda: results_in(out) or command.poll() is not None)
        command.send_signal(signal.SIGKILL)
        command.wait()
    finished = identities(out)
    assert list(finished) == ["a/SHORT_S0C.h5"]
    shutil.rmtree(raw / "b")
    add_run(raw / "b", "LONG_S0C", (1, 2))  # and now short enough to wait for

    done = cli("reprocess", raw, "--out", out)
    assert statuses(done.stdout) == {"a/SHORT_S0C.h5": "skipped", "b/LONG_S0C.h5": "done"}
    assert finished.items() <= identities(out).items()
    cli("reprocess", raw, "--out", tmp_path / "clean")
    assert_same_results(out, tmp_path / "clean")


@posix
@pytest.mark.slow
def test_two_commands_at_once_do_each_run_once(cli, raw, out, tmp_path):
    for number in range(3):
        add_run(raw, f"R{number}_S0C", seed=number)
    out.mkdir()
    arguments = ("reprocess", raw, "--out", out)
    # Both are held at the door, so that they truly start together.
    with FileLock(out / LOCK) as door, process(*arguments) as one, process(*arguments) as other:
        assert all("Waiting" in command.stderr.readline() for command in (one, other))
        door.release()
        tables = [command.communicate(timeout=180)[0] for command in (one, other)]
    assert (one.returncode, other.returncode) == (0, 0)
    assert sorted(table.splitlines()[-1][:17] for table in tables) == [
        "0 done, 3 skipped",
        "3 done, 0 skipped",
    ]
    cli("reprocess", raw, "--out", tmp_path / "clean")
    assert_same_results(out, tmp_path / "clean")
