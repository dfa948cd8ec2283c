"""Each model, from simulated files through reprocess, load_scan and fit_scan. The pixels are the ensemble."""

import numpy as np
import pytest

import kelpiex as kx

pytestmark = pytest.mark.slow

RUN = {"program": "S0C", "n_files": 1, "nframes": 200, "tail": False, "shutter_s": 1e-4}
LIT = {"median_dcr": 0}


def saturation(x, top=1.0, half=1.0):
    return top * x / (x + half)


# The model, the result and its variable, the scanned values, the simulator's keywords at each, the truth.
CASES = {
    # The coldest pixels have no count, and the timestamps of the hottest pile up.
    "arrhenius": (
        ("arrhenius", "dcr", "dcr", range(-30, 41, 10)),
        lambda x: {"temperature_c": x, "median_dcr": 1600, "program": "S0T", "hot_fraction": 0},
        {"activation_energy": None},
    ),
    "breakdown": (
        ("breakdown", "dcr", "dcr", range(17, 25)),
        lambda x: {"bias_voltage_v": x, "breakdown_voltage_v": 18.5, "median_dcr": 6000, "hot_fraction": 0},
        {"breakdown_voltage": None},
    ),
    "fringe": (
        ("fringe", "hitmap", "rate", range(0, 200, 20)),
        lambda x: LIT | {"light": 0.8 * (1 + 0.9 * np.cos(2 * np.pi * (x - 50) / 180))},
        {"visibility": 0.9, "phase": 50, "period": 180},
    ),
    "dip": (
        ("dip", "hitmap", "rate", range(-5, 6)),
        lambda x: LIT | {"light": 0.8 * (1 - 0.9 * np.exp(-((x - 0.3) ** 2) / 2 / 1.4**2))},
        {"visibility": 0.9, "centre": 0.3, "width": 1.4},
    ),
    "dead_time": (
        ("dead_time", "hitmap", "rate", (1, 2, 4, 8, 16, 32)),
        lambda x: LIT | {"light": x, "nframes": 50, "shutter_s": 2e-6, "dead_time_s": 50e-9},
        {"dead_time": 50_000},
    ),
    "function": (
        (saturation, "hitmap", "hits_per_frame", (0, 1, 2, 4, 8, 16)),
        lambda x: LIT | {"light": saturation(x, 1.5, 3)},
        {"top": 1.5, "half": 3},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_pulls_have_unit_width_and_no_bias(tmp_path, case):
    (model, result, variable, places), options_at, parameters = CASES[case]
    for x in places:
        truth = kx.simulate(tmp_path / "raw", prefix=f"X{x}", **RUN | options_at(x))
    kx.reprocess(tmp_path / "raw", out=tmp_path / "out", scan_from_name="X{x_c}", analyses=[result])
    scan = kx.load_scan(tmp_path / "out", result, by="x_c")
    assert (scan.n_runs == 1).sum() >= len(places) - 2  # a run without any hit fails its checks
    fit = kx.fit_scan(scan, variable, model, along="x_c")
    for name, value in parameters.items():
        pulls = (fit[name] - (truth[name] if value is None else value)) / fit[f"{name}_error"]
        assert pulls.count() > 1000
        assert abs(pulls.mean()) < 0.15, name
        assert float(pulls.std()) == pytest.approx(1, abs=0.1), name
