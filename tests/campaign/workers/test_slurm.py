"""A real Slurm, on one node."""

import dask
import pytest

from tests.campaign.workers.batch import cluster_flags, queued_jobs, stalling
from tests.campaigns import PAIR_FLAGS, assert_same_results

pytestmark = [pytest.mark.usefixtures("slurm"), pytest.mark.slow]


def test_slurm_gives_the_same_results_in_a_folder_of_any_name(cli, campaign, tmp_path):
    out = tmp_path / "it's $(touch oops) here"
    done = cli("reprocess", campaign[0], "--out", out, *PAIR_FLAGS, *cluster_flags(tmp_path, jobs=2))
    assert done.exit_code == 0, done.stderr
    assert_same_results(out, campaign[1])
    assert any("Registered to" in log.read_text() for log in (out / "logs").iterdir())
    assert queued_jobs() == []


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
    assert "worker-lifetime-reached" in first.read_text()
    assert later
    assert queued_jobs() == []
