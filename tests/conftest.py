import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Importing dask-jobqueue writes a file there.
os.environ.setdefault("DASK_CONFIG", tempfile.mkdtemp(prefix="kelpiex-dask-"))
os.environ.setdefault("MPLBACKEND", "agg")
# Idle BLAS threads spin, and would take the core of another test.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_code_density():
    """The one real measurement. It is not part of the project, so its tests are skipped without it."""
    default = Path(__file__).parents[2] / "shared" / "code_density_D0_M0_S0.npz"
    path = Path(os.environ.get("KELPIEX_CODE_DENSITY", default))
    if not path.exists():
        pytest.skip("the real code density measurement is not here")
    return path


@pytest.fixture(autouse=True)
def default_style():
    """Importing dapkel changes Matplotlib's."""
    from matplotlib import style

    with style.context("default"):
        yield


@pytest.fixture
def cli():
    """Runs a command in this process; the result has exit_code, stdout and stderr."""
    from click.testing import CliRunner

    from kelpiex._cli import main

    return lambda *arguments: CliRunner().invoke(
        main, [str(each) for each in arguments], catch_exceptions=False
    )
