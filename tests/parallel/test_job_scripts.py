"""What each of the four batch systems is asked for. Their commands are stood in for by shell scripts."""

import os
import sys
from importlib.util import find_spec

import dask
import pytest

from tests.parallel.batch import cluster_flags, stalling
from tests.support.campaigns import PAIR_FLAGS, add_run, assert_same_results

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")
if not find_spec("dask_jobqueue"):
    pytest.skip("needs the cluster extra", allow_module_level=True)

TABLE = {
    "cores": 4,
    "processes": 2,
    "memory": "8GiB",
    "walltime": "02:00:00",
    "queue": "q",
    "account": "spad",
}
# From the manuals of sbatch, qsub and bsub. LSF counts memory in kB unless the site says otherwise.
EXPECTED = {
    "slurm": ("#SBATCH", ["-p q", "-A spad", "--cpus-per-task=4", "--mem=8G", "-t 02:00:00"]),
    "pbs": ("#PBS", ["-q q", "-A spad", "-l select=1:ncpus=4:mem=8192MB", "-l walltime=02:00:00"]),
    "sge": ("#$", ["-q q", "-P spad", "-pe smp 4", "-l mem_free=2048M", "-l h_rt=02:00:00"]),
    "lsf": ("#BSUB", ["-q q", '-P "spad"', "-n 4", "-M 8589935", "-W 2:00", "-o lsf-%J.out"]),
}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Its submit commands keep the script as `job.sh` in their working folder, and then do as told."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("LSF_ENVDIR", str(folder))

    def install(then, cancel='kill -- "-$1"'):
        commands = dict.fromkeys(("sbatch", "qsub", "bsub"), f'cat "$@" >job.sh\n{then}')
        commands |= dict.fromkeys(("scancel", "qdel", "bkill"), cancel)
        for name, text in commands.items():
            (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (folder / name).chmod(0o755)

    return install


@pytest.fixture
def script_for(cli, stand_in, tmp_path):
    """The lines of the script that a system is sent. It refuses them, and its reason must be passed on."""
    add_run(tmp_path / "raw", "DCR_S0C")
    stand_in("echo 'No such queue.' >&2; exit 255")

    def submit(system, **table):
        flags = cluster_flags(tmp_path, system, **table)
        done = cli("reprocess", tmp_path / "raw", "--out", tmp_path / "out", *flags)
        assert done.exit_code == 1
        assert f"{system} refused the jobs: No such queue. Correct" in done.stderr
        return (tmp_path / "out" / "logs" / "job.sh").read_text("utf-8").splitlines()

    return submit


@pytest.mark.parametrize("system", EXPECTED)
def test_a_job_asks_for_its_cores_memory_and_time(script_for, system):
    *lines, worker = script_for(system, **TABLE, prologue=["module load python"])
    prefix, directives = EXPECTED[system]
    assert {f"{prefix} {each}" for each in directives} | {"module load python"} <= set(lines)
    for flag in ("--nthreads 2", "--nworkers 2", "--memory-limit 4.00GiB", "--lifetime 6900s"):
        assert flag in worker


@pytest.mark.parametrize(
    ("system", "walltime", "line"),
    [
        ("slurm", "90", "#SBATCH -t 01:30:00"),
        ("slurm", "1-12", "#SBATCH -t 36:00:00"),
        ("slurm", "0", "#SBATCH -t 0"),
        ("pbs", "2:30", "#PBS -l walltime=00:02:30"),
        ("sge", "3600", "#$ -l h_rt=01:00:00"),
        ("lsf", "2:30", "#BSUB -W 2:30"),
        ("lsf", "00:10:01", "#BSUB -W 0:11"),
    ],
)
def test_a_short_walltime_means_what_it_does_to_that_system(script_for, system, walltime, line):
    lines = script_for(system, walltime=walltime)
    assert line in lines
    assert ("--lifetime" in lines[-1]) == (walltime != "0")


def test_sge_takes_the_sites_own_names_for_cores_and_memory(script_for):
    lines = script_for("sge", cores=4, directives=["-pe threads 4", "-l h_vmem=3G"])
    assert [line for line in lines if "-pe" in line or "mem_" in line] == ["#$ -pe threads 4"]


def test_host_is_for_the_scheduler_and_interface_for_the_workers(script_for):
    worker = script_for("slurm", host="127.0.0.1", interface="ib0")[-1]
    assert "tls://127.0.0.1:" in worker
    assert "--interface ib0" in worker
    assert "--host" not in worker


RUN_IT = "set -m; bash job.sh </dev/null >job-$$.out 2>&1 & echo $!"


@pytest.mark.slow
def test_the_script_of_another_system_brings_workers(cli, stand_in, campaign, tmp_path):
    stand_in(RUN_IT)
    done = cli(
        "reprocess", campaign[0], "--out", tmp_path / "out", *PAIR_FLAGS, *cluster_flags(tmp_path, "lsf")
    )
    assert done.exit_code == 0, done.stderr
    assert_same_results(tmp_path / "out", campaign[1])


@pytest.mark.slow
def test_jobs_too_short_to_finish_anything_are_not_replaced_for_ever(cli, stand_in, tmp_path):
    add_run(tmp_path / "raw", "DCR_S0C")
    stand_in(RUN_IT)
    flags = cluster_flags(tmp_path, "pbs", walltime="00:00:08", prologue=[stalling(tmp_path)])
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1s"}):
        done = cli("reprocess", tmp_path / "raw", "--out", tmp_path / "out", *flags)
    assert done.exit_code == 1
    assert "3 jobs in a row have ended with no work finished" in done.stderr


BANNER = "*** Maintenance on 12 March ***\n2027\n2027.03.12\nJob 4242 has used 90 % of your quota\n"


@pytest.mark.parametrize(
    ("system", "answer", "cancelled"),
    [
        ("slurm", f"{BANNER}Submitted batch job 77\n{BANNER}", "77"),
        ("slurm", "Submitted batch job 77 on cluster gpu2", "--clusters=gpu2 77"),
        ("slurm", "Down on 12 March\n77;gpu2", "--clusters=gpu2 77"),
        ("pbs", f"{BANNER}77.pbs-1.lab", "77.pbs-1.lab"),
        ("sge", f'{BANNER}Your job 77 ("kelpiex-1") has been submitted', "77"),
        ("lsf", f"{BANNER}Job <77> is submitted to default queue <normal>.", "77"),
        ("slurm", f"{BANNER}77", None),
        ("lsf", "Down on 12 March", None),
    ],
)
def test_only_the_job_that_was_submitted_is_cancelled(cli, stand_in, tmp_path, system, answer, cancelled):
    add_run(tmp_path / "raw", "DCR_S0C")
    stand_in(f"echo '{answer}'", cancel=f'echo "$@" >{tmp_path}/cancelled')
    flags = (*cluster_flags(tmp_path, system), "--wait", "400ms" if cancelled else "60s")
    done = cli("reprocess", tmp_path / "raw", "--out", tmp_path / "out", *flags)
    assert done.exit_code == 1
    assert [path.read_text().strip() for path in tmp_path.glob("cancelled")] == [cancelled] * bool(cancelled)
    assert cancelled or "names no single job" in done.stderr
    assert [path.name for path in (tmp_path / "out" / "logs").iterdir()] == ["job.sh"]  # and no key
