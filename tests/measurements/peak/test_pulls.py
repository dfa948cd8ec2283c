"""Errors mean what they say: over 100 seeds, (measured - true) / error has mean 0 and width 1."""

import numpy as np
import pytest

import kelpiex as kx
from tests.support.timing_data import pair_run, true_calibration

SEEDS = range(100)


def assert_standard(pulls):
    for name, values in pulls.items():
        print(f"{name}: mean {np.mean(values):+.2f}, width {np.std(values):.2f}")
        assert abs(np.mean(values)) < 0.3, name
        assert 0.8 < np.std(values) < 1.25, name


@pytest.mark.slow
@pytest.mark.parametrize(("efficiency", "rate", "n_frames"), [(0.01, 50, 40_000), (0.2, 1, 10_000)])
def test_peak_pulls(tmp_path, efficiency, rate, n_frames):
    # A pair counts when no photon came before it in either pixel.
    hiding = rate * efficiency * (2 - efficiency)
    n_pairs = n_frames * rate * efficiency**2 * -np.expm1(-hiding) / hiding
    pulls = {"centre": [], "sigma": [], "n_coincidences": [], "area": []}
    for seed in SEEDS:
        run, sensor = pair_run(seed, n_frames, rate, efficiency)
        calibration = true_calibration(sensor, tmp_path).isel(row=[0], col=[0, 1])
        fit = kx.fit_peak(kx.coincidences(run, [(0, 0)], [(0, 1)], calibration=calibration, wrap=True))
        widths = sensor.tap_widths_ps[:2]
        rounding = ((widths**3).sum(axis=1) / widths.sum(axis=1) / 12).sum()
        truth = {"centre": sensor.delays_ps[1] - sensor.delays_ps[0], "sigma": np.sqrt(2 * 40**2 + rounding)}
        for name, values in pulls.items():
            values.append(float((fit[name] - truth.get(name, n_pairs)) / fit[f"{name}_error"]))
    assert_standard(pulls)
