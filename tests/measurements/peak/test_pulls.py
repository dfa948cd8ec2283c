"""Errors mean what they say: over 100 seeds, (measured - true) / error has mean 0 and width 1."""

import numpy as np
import pytest

import kelpiex as kx
from tests.support.timing_data import pair_run, run_of, true_calibration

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


def pull(result, name, truth):
    return ((result[name] - truth) / result[f"{name}_error"]).values.ravel()


def counts_of_seeds(stream, mean):
    """Each seed makes one pixel of (10, 10, frame), so that one analysis serves them all."""
    return np.reshape(
        [np.random.default_rng([seed, stream]).poisson(mean, 4000) for seed in SEEDS], (10, 10, -1)
    )


def counts_run(counts, program):
    return run_of(counts, program=program).rename(time_series="photon_counts")


def test_dcr_and_crosstalk_pulls():
    photons = counts_of_seeds(0, 0.4)
    runs = {
        "both": counts_run(counts_of_seeds(1, 0.2), "coincS0S1"),
        "either": counts_run(counts_of_seeds(2, 2), "ORS0S1"),
    }
    timestamps = kx.dcr(run_of(100 * (photons > 0))).compute()
    assert_standard(
        {
            "dcr of counts": pull(kx.dcr(counts_run(photons, "S0C")).compute(), "dcr", 0.4 / 8e-6),
            "dcr of timestamps": pull(timestamps, "dcr", 0.4 / 8e-6),
            "crosstalk": pull(kx.crosstalk(**runs).compute(), "crosstalk", 0.1),
        }
    )


@pytest.mark.slow
def test_pooled_crosstalk_pulls():
    both, either = (
        kx.hitmap(counts_run(np.zeros((4, 4, 2000), int), program)).compute()
        for program in ("coincS0S1", "ORS0S1")
    )
    pulls = []
    for rng in map(np.random.default_rng, SEEDS):
        result = kx.crosstalk(
            both=both.assign(hits=both.hits + rng.poisson(400, (4, 4))),
            either=either.assign(hits=either.hits + rng.poisson(4000, (4, 4))),
        )
        pulls.extend(pull(result.compute(scheduler="synchronous"), "pooled_crosstalk", 0.1))
    assert_standard({"pooled_crosstalk": pulls})
