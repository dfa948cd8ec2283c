import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs the limit that Slurm sets on a job")
@pytest.mark.parametrize("limit", ["RLIMIT_RSS", "RLIMIT_AS"])
def test_the_memory_guard_knows_the_limit_of_a_job(limit):
    code = (
        f"import resource; resource.setrlimit(resource.{limit}, (10**9, 10**9))\n"
        "from kelpiex._util.limits import require_memory\n"
        "require_memory(400_000_000, 'Small', ''); require_memory(600_000_000, 'Large', '')"
    )
    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # each maps buffers of its own
    message = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=one_thread
    ).stderr
    assert "Large needs 600.0 MB, more than half of the memory at hand (500.0 MB)" in message
