"""Delays of the whole sensor, from a laser and from cross-talk, on photons of tests/photons.py."""

import numpy as np
import pytest

import kelpiex as kx
from tests.support.marks import slow
from tests.support.photons import Pulsed, record

SENSOR = {"uneven_taps": True, "delay_s": 300e-12}


@pytest.fixture(scope="module")
def taps(tmp_path_factory):
    path = tmp_path_factory.mktemp("taps") / "taps.npy"
    return kx.load_calibration(record(n_frames=1, **SENSOR).write_taps(path))


def misses(calibration, run):
    """Against the truth, in ps and in errors."""
    found = calibration.isel(row=slice(run.delay_ps.shape[0]), col=slice(run.delay_ps.shape[1]))
    miss = found.delay - run.delay_ps
    return float(miss.std()), float(((miss - miss.mean()) / found.delay_error).std())


@pytest.mark.parametrize(
    ("laser", "shape", "n_frames"),
    [
        (Pulsed(), (32, 32), 2000),
        (Pulsed(phase_s=0), (10, 10), 2000),
        (Pulsed(12.5e-9), (10, 10), 2000),
        (Pulsed(40e-9, decay_s=1e-9), (8, 8), 50_000),
    ],
    ids=str,
)
def test_laser_delays_are_within_15_ps(taps, laser, shape, n_frames):
    run = record(laser, shape=shape, photons=0.1, dark=0.02, n_frames=n_frames, **SENSOR)
    calibration = kx.calibrate_delays(kx.arrival_histogram(run.ds, calibration=taps), taps)
    rms_ps, pull_width = misses(calibration, run)
    print(f"{rms_ps:.1f} ps rms, pull width {pull_width:.2f}")
    assert calibration.delay.count() == run.delay_ps.size
    assert rms_ps < 15
    assert abs(calibration.rms_delay - run.delay_ps.std()) < 4 * calibration.rms_delay_error < 10
    assert 0.75 < pull_width < 1.3


def test_a_pixel_that_the_laser_misses_gets_no_delay_and_a_second_round_changes_little(taps):
    lit = np.full((4, 4), 0.2)
    lit[1, 2] = 0
    run = record(Pulsed(), shape=(4, 4), photons=lit, dark=0.02, n_frames=5000, **SENSOR)
    first = kx.calibrate_delays(kx.arrival_histogram(run.ds, calibration=taps), taps)
    assert first.delay.count() == 15
    assert first.delay_group[1, 2] == -1
    assert "no delay for (1, 2)" in kx.coincidences(run.ds, [(0, 0)], [(1, 2)], calibration=first).notes
    assert "elay" not in kx.coincidences(run.ds, [(0, 0)], [(1, 1)], calibration=first).notes
    second = kx.calibrate_delays(kx.arrival_histogram(run.ds, calibration=first), first)
    np.testing.assert_allclose(second.delay, first.delay, atol=3)


@pytest.mark.parametrize("side", [10, *slow(32)])
def test_crosstalk_delays_narrow_the_peak_of_another_run_under_100_ps(taps, side):
    sensor = {"shape": (side, side), "jitter_s": 50e-12, **SENSOR}
    flat = record(photons=0.05, crosstalk=0.005, n_frames=30_000, **sensor)
    calibration = kx.calibrate_delays(flat.ds, taps)
    rms_ps, pull_width = misses(calibration, flat)
    assert calibration.delay.count() == side**2
    assert 0.6 < pull_width < 1.5

    a, b = ([(row + first, col + first) for row in range(2) for col in range(2)] for first in (0, side - 2))
    pairs = record(pairs=2, efficiency=(0.5, 0.5), a=a, b=b, n_frames=5000, seed=1, **sensor)
    before, after = (
        float(kx.fit_peak(kx.coincidences(pairs.ds, a, b, window_s=5e-9, calibration=each)).sigma)
        for each in (taps, calibration)
    )
    print(f"{rms_ps:.1f} ps rms, pull width {pull_width:.2f}; sigma from {before:.0f} to {after:.0f} ps")
    assert after < 100 < 200 < before


def test_steady_light_without_crosstalk_gives_no_delays(taps):
    run = record(shape=(4, 4), photons=0.1, n_frames=20_000, **SENSOR)
    with pytest.raises(kx.KelpieError, match="no pulse"):
        kx.calibrate_delays(kx.arrival_histogram(run.ds, calibration=taps), taps)
    with pytest.raises(kx.KelpieError, match="cross-talk"):
        kx.calibrate_delays(run.ds, taps)


def test_what_cannot_give_delays_is_refused(taps):
    run = record(Pulsed(), shape=(2, 2), photons=0.1, n_frames=2000, **SENSOR)
    refused = {
        "not made with this calibration": kx.arrival_histogram(run.ds),
        "need the clock": kx.arrival_histogram(run.ds.drop_vars("clock_period_s"), calibration=taps),
        "whole period": kx.arrival_histogram(run.ds, calibration=taps).isel(time=slice(500)),
        "needs timestamps": run.ds.rename(time_series="photon_counts").assign_coords(program="S0C"),
        "no neighbouring": run.ds.isel(row=[0], col=[0]),
    }
    for message, data in refused.items():
        with pytest.raises(kx.KelpieError, match=message):
            kx.calibrate_delays(data, taps)


def test_dim_decays_give_delays_with_honest_errors(taps):
    run = record(Pulsed(decay_s=2.5e-9), shape=(12, 12), photons=0.1, n_frames=7000, **SENSOR)
    rms_ps, pull_width = misses(
        kx.calibrate_delays(kx.arrival_histogram(run.ds, calibration=taps), taps), run
    )
    print(f"{rms_ps:.1f} ps rms, pull width {pull_width:.2f}")
    assert rms_ps < 25
    assert 0.8 < pull_width < 1.2
