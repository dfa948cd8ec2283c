"""Measures work in a process of its own, whose peak memory is then the work's. Linux only."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

_PROGRAM = """
import json, re, resource, time
from pathlib import Path
import kelpiex as kx
from tests.benchmarks import data, ours

def megabytes(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text("utf-8"))[1]) * 1024 / 1e6

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
{setup}
before, start, cpu = megabytes("VmRSS"), time.perf_counter(), time.process_time()
{work}
seconds = time.perf_counter() - start
cores, peak = (time.process_time() - cpu) / seconds, megabytes("VmHWM")
print(json.dumps([seconds, cores, peak, peak - before, time.time() - {launch}]))
"""


class Measured(NamedTuple):
    seconds: float
    cores: float
    peak_mb: float
    added_mb: float
    since_launch_s: float  # until the work is done


def in_fresh_process(work, setup="", env=None):
    """Runs under a limit of 256 open files."""
    output = subprocess.check_output(
        [sys.executable, "-c", _PROGRAM.format(setup=setup, work=work, launch=time.time())],
        cwd=Path(__file__).parents[2],
        env=os.environ | (env or {}),
    )
    return Measured(*json.loads(output.splitlines()[-1]))
