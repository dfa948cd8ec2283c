import os

import pytest
from click.testing import CliRunner
from filelock import FileLock

import kelpiex as kx
from kelpiex._cli import main
from tests.support.campaigns import PAIR_FLAGS, add_run


@pytest.fixture(scope="session")
def campaign(tmp_path_factory):
    """The raw folder, and its results on threads."""
    folder = tmp_path_factory.mktemp("campaign")
    raw = folder / "raw"
    kx.simulate(raw / "pairs", n_files=3, nframes=7000, tail=False, light=0.03)
    add_run(raw / "crosstalk", "CT_coincS0S1")
    add_run(raw / "crosstalk", "CT_ORS0S1", seed=1)
    done = CliRunner().invoke(main, ["reprocess", str(raw), "--out", str(folder / "threads"), *PAIR_FLAGS])
    assert done.exit_code == 0, done.stderr
    return raw, folder / "threads"


@pytest.fixture
def slurm():
    """Never a real cluster's, but the private one of `.ci/slurm start`. Tests take turns at its queue."""
    if not os.environ.get("KELPIEX_TEST_SLURM"):
        pytest.skip("no Slurm: see .ci/slurm")
    with FileLock(os.environ["SLURM_CONF"] + ".lock"):
        yield
