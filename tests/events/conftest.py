import numpy as np
import pytest

import kelpiex as kx
from tests import naive
from tests.events.naive_events import N_FRAMES


@pytest.fixture(scope="package")
def raw(tmp_path_factory):
    """A folder with three files each of timestamps and of counts, and their values (row, col, frame)."""
    folder = tmp_path_factory.mktemp("měření")
    codes = naive.codes_of(naive.write_run(folder, "A_ORT", (1, 2, 3), N_FRAMES))
    counts = naive.counts_of(naive.write_run(folder, "A_S0C", (1, 2, 3), N_FRAMES, 0.3))
    naive.write_metadata(folder, *(naive.record("A", tag, 3, N_FRAMES) for tag in ("ORT", "S0C")))
    return folder, {"ORT": codes, "S0C": counts}


@pytest.fixture(scope="package")
def calibration(tmp_path_factory):
    """Its path, and its times (row, col, code). Pixel (3, 4) has none, and some are below zero."""
    folder, rng = tmp_path_factory.mktemp("calibration"), np.random.default_rng(1)
    times = np.arange(1340) * 74.9 * rng.uniform(0.999, 1.001, (32, 32, 1))
    np.save(folder / "table.npy", times)
    table = kx.load_calibration(folder / "table.npy")
    times = times - rng.uniform(0, 900, (32, 32, 1))
    times[3, 4] = np.nan
    table["code_time"].values[:] = times
    table["dead"].values[3, 4] = True
    kx.save(folder / "calibration.h5", table)
    return folder / "calibration.h5", times
