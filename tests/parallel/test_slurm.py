"""A real Slurm, on one node."""

import dask
import numpy as np
import pytest

import kelpiex as kx
from tests import naive
from tests.campaign.own_module import assert_workers_run_the_module
from tests.parallel.batch import cluster_flags, queued_jobs, stalling
from tests.support.campaigns import N_FRAMES, PAIR_FLAGS, add_run, assert_same_results, process

pytestmark = [pytest.mark.usefixtures("slurm"), pytest.mark.slow]
MODULE = """
import os

import numpy as np
import xarray as xr

import kelpiex as kx


def count(tile):
    return np.array([tile.starts[tile.n_own], tile.n_own * ("SLURM_JOB_ID" in os.environ)])


@kx.measurement(version=1)
def lit(ds):
    sums = kx.sum_tiles(ds, count, coords={"n": range(2)}).drop_vars("n")
    return xr.Dataset({"pixels": sums[0], "frames_in_a_job": sums[1]})
"""


def test_slurm_gives_the_same_results_in_a_folder_of_any_name(cli, campaign, tmp_path):
    out = tmp_path / "it's $(touch oops) here"
    done = cli("reprocess", campaign[0], "--out", out, *PAIR_FLAGS, *cluster_flags(tmp_path, jobs=2))
    assert done.exit_code == 0, done.stderr
    assert_same_results(out, campaign[1])
    assert any("Registered to" in log.read_text("utf-8") for log in (out / "logs").iterdir())
    assert queued_jobs() == []


def test_slurm_runs_a_users_module(cli, tmp_path):
    assert_workers_run_the_module(
        cli, tmp_path, "--cluster", "slurm", cluster='[cluster]\nhost = "127.0.0.1"'
    )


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
    done = cli("reprocess", campaign[0], "--out", tmp_path, *cluster_flags(tmp_path, **table), "--wait", wait)
    assert done.exit_code == 1
    assert message in done.stderr
    assert queued_jobs() == []


def test_a_job_that_reaches_its_walltime_is_replaced(cli, campaign, tmp_path):
    only_the_first = f"mkdir {tmp_path}/first && {stalling(tmp_path)}"
    flags = cluster_flags(tmp_path, walltime="00:00:40", cores=2, processes=2, prologue=[only_the_first])
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1s"}):
        done = cli("reprocess", campaign[0], "--out", tmp_path / "out", *PAIR_FLAGS, *flags)
    assert done.exit_code == 0, done.stderr
    assert_same_results(tmp_path / "out", campaign[1])
    first, *later = sorted((tmp_path / "out" / "logs").iterdir(), key=lambda log: int(log.stem.split("-")[1]))
    assert "worker-lifetime-reached" in first.read_text("utf-8")
    assert later
    assert queued_jobs() == []


def test_jobs_run_a_module_that_lies_beside_the_recipe(tmp_path):
    data = add_run(tmp_path / "raw", "LED_S0C")
    (tmp_path / "onslurm.py").write_text(MODULE)
    flags = ("--analyses", "onslurm:lit", *cluster_flags(tmp_path))
    with process("reprocess", tmp_path / "raw", "--out", tmp_path / "out", *flags) as command:
        _, stderr = command.communicate(timeout=300)
    assert command.returncode == 0, stderr
    lit = kx.load(tmp_path / "out" / "LED_S0C.h5")["lit"]
    assert lit.pixels == np.count_nonzero(naive.counts_of(data))
    assert lit.frames_in_a_job == N_FRAMES
    assert kx.load_catalog(tmp_path / "out").lit_pixels.item() == lit.pixels
