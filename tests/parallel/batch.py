"""What the tests of batch systems share."""

import json
import subprocess

# Preloaded, it keeps a worker's one thread busy until the worker retires.
STALL = """
import time
def dask_setup(worker):
    def stall():
        while worker.status.name in ("init", "running"):
            time.sleep(0.1)
    worker.executor.submit(stall)
"""


def cluster_flags(folder, system="slurm", **table):
    lines = [f"{key} = {json.dumps(value)}" for key, value in ({"host": "127.0.0.1"} | table).items()]
    (folder / "recipe.toml").write_text("\n".join(["[cluster]", *lines]))
    return "--cluster", system, "--recipe", folder / "recipe.toml"


def queued_jobs():
    command = ["squeue", "--noheader", "--states=PENDING,RUNNING"]
    return subprocess.run(command, capture_output=True, check=True).stdout.splitlines()


def stalling(folder):
    """A line of a job's script after which its workers do no work."""
    (folder / "stall.py").write_text(STALL)
    return f"export DASK_DISTRIBUTED__WORKER__PRELOAD=\"['{folder}/stall.py']\""
