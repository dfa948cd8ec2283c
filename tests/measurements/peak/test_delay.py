"""A delay between the arms: after a gate, over whole clock periods, and as the time scale gives it."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from tests.measurements.peak.scenes import A, B, Scene
from tests.measurements.peak.test_scenes import assert_right, measured
from tests.support.photons import Pulsed, record
from tests.support.timing_data import reloaded

GATED = Scene(pairs=3, dark=0.02, n_frames=8192)


@pytest.mark.parametrize(
    ("changes", "precision"),
    [
        ({"gate": (20e3, 60e3), "delay": -20e3}, 0.08),
        ({"gate": (0, 35e3), "delay": 10e3, "light": Pulsed(25e-9)}, 0.1),
        ({"gate": (0, 15.13e3), "delay": 10e3, "jitter": 300, "light": Pulsed(100e-9), "pairs": 1}, 0.08),
        ({"gate": (0, 40e3), "periods": 1.5, "pairs": 1}, 0.07),
    ],
    ids=["steady", "one_of_two_pulses", "half_a_pulse", "part_of_a_period"],
)
def test_a_gate_leaves_the_efficiencies(tmp_path, changes, precision):
    _, source, pulls = measured(replace(GATED, **changes), tmp_path)
    del pulls["fwhm"]  # the gate cuts the peak
    assert_right(pulls)
    assert source.efficiency_a_error < precision * 0.3
    assert source.efficiency_b_error < precision * 0.4


def test_a_gate_that_parts_all_pairs_gives_no_efficiency(tmp_path):
    _, source, _ = measured(replace(GATED, gate=(0, 20e3), delay=40e3, n_frames=2000), tmp_path)
    assert np.isnan([source.efficiency_a, source.efficiency_b]).all()
    assert source.efficiency_a_lower < 0.3
    assert "outside the gate" in source.nan_reason.item()


def test_the_overlap_follows_calibration_direction_and_pooling(tmp_path):
    """B's pixel is late, and the codes run backwards."""
    options = {"n_frames": 8192, "uneven_taps": True, "time_reversed": True, "efficiency": (0.3, 0.4)}
    lit, dark = (record(pairs=pairs, delay_s=8e-9, dark=0.01, sensor_seed=3, **options) for pairs in (2, 0))
    assert 10e3 < abs(np.diff(lit.delay_ps).item()) < 25e3
    taps = kx.load_calibration(lit.write_taps(tmp_path / "taps.npy"))
    gated = [
        kx.gate(kx.open_run(folder, clock_period_s=1e-7, time_reversed=True), 30e-9, 70e-9, calibration=taps)
        for folder in (lit.write(tmp_path / "lit"), dark.write(tmp_path / "dark"))
    ]
    halves = [gated[0].isel(frame=half) for half in (slice(4096), slice(4096, None))]
    each = [kx.pair_statistics(half, lit.a, lit.b, dark=gated[1], calibration=taps) for half in halves]
    source = kx.pool([reloaded(one, tmp_path) for one in each])
    assert abs(source.efficiency_b - 0.4) < 3 * source.efficiency_b_error < 0.09
    histograms = [kx.coincidences(half, lit.a, lit.b, calibration=taps) for half in halves]
    fit = kx.fit_peak(kx.rebin(reloaded(kx.pool(histograms), tmp_path), bin_s=50e-12))
    assert float(fit.assumed_delay) == pytest.approx(np.diff(lit.delay_ps).item(), abs=30)


@pytest.mark.parametrize("delay", [70e3, -80e3, 40e3])
def test_the_image_tells_a_delay_from_one_a_period_shorter(delay):
    run, truth = Scene(delay=delay, periods=2).record()
    source = kx.pair_statistics(run, A, B)
    assert float(source.assumed_delay) == pytest.approx(delay, abs=50)
    assert abs(source.pair_rate - truth["pair_rate"]) < 3 * source.pair_rate_error < 0.1 * source.pair_rate


@pytest.mark.parametrize(
    ("scene", "options"),
    [(Scene(delay=55e3, periods=2), {"wrap": True}), (Scene(delay=130e3, periods=2), {})],
    ids=["wrapped", "image_is_missing"],
)
def test_the_error_covers_a_delay_that_the_data_leaves_open(scene, options):
    run, truth = scene.record()
    fit = kx.fit_peak(kx.coincidences(run, A, B, **options))
    missed = truth["n_coincidences_corrected"] - fit.n_coincidences_corrected
    assert 0 < missed < 2 * fit.n_coincidences_corrected_error


def test_a_stated_delay_gives_the_whole_periods():
    run, truth = Scene(delay=230e3).record()
    source = kx.pair_statistics(run, A, B, delay_s="210ns")
    assert abs(source.pair_rate - truth["pair_rate"]) < 3 * source.pair_rate_error < 0.1 * source.pair_rate
    assert float(source.assumed_delay) == pytest.approx(230e3, abs=50)
    assert "delay_s" in source.notes
    with pytest.raises(kx.KelpieError, match="no shutter of 800 ns holds both"):
        kx.pair_statistics(run, A, B, delay_s=1e-6)


def test_a_recipe_states_the_delay_and_repeats_share_the_time_scale(tmp_path):
    for seed in range(2):
        made = record(n_frames=2000, pairs=1, efficiency=(0.4, 0.4), seed=seed)
        made.write(tmp_path / "raw" / f"run{seed}")
    defaults = {"a": [[0, 0]], "b": [[0, 1]], "clock": "10MHz", "delay": "-90ns", "scan": {"power_mw": 1}}
    recipe = {"defaults": defaults | {"analyses": ["coincidences"]}}
    kx.reprocess(tmp_path / "raw", out=tmp_path / "out", recipe=recipe)
    fit, source = (kx.load_scan(tmp_path / "out", x, by="power_mw") for x in ("fit_peak", "pair_statistics"))
    np.testing.assert_allclose([fit.assumed_delay, source.assumed_delay], -100e3, atol=50)
    assert fit.n_runs == 2
    np.testing.assert_allclose(fit.centre_error, 0.0117 * 50e3 * np.sqrt(2), rtol=0.1)


def ring_pair(seed, **options):
    sizes = {"n_frames": 4000, "pairs": 1, "efficiency": (0.4, 0.4), "dark": 0.01}
    return record(uneven_taps=True, seed=seed, sensor_seed=seed, **sizes | options)


@pytest.mark.parametrize(
    ("options", "time_ps"),
    [
        ({}, 50e3),
        ({"light": Pulsed(phase_s=90e-9)}, 90e3),
        ({"light": Pulsed(phase_s=90e-9), "time_reversed": True}, 10e3),
    ],
    ids=["steady", "late_pulse", "reversed"],
)
def test_unequal_laps_move_the_centre_by_the_time_since_the_rings_started(options, time_ps):
    """Seed 2 also has its late pulse at the very end of the box that stands highest."""
    made = ring_pair(2, **options)
    run = made.ds.assign_coords(time_reversed="time_reversed" in options)
    fit = kx.fit_peak(kx.coincidences(run, made.a, made.b))
    fast_a, fast_b = 8 * 74.9 / made.tap_widths_ps[0, :2].sum(axis=1)
    assert abs(float(fit.centre)) == pytest.approx(abs(fast_b - fast_a) * time_ps, rel=0.15)
    assert float(fit.centre_error) == pytest.approx(0.0117 * time_ps * np.sqrt(2), rel=0.1)
    assert abs(fit.n_coincidences - made.pairs_recorded) < 4 * fit.n_coincidences_error


def test_a_nominal_table_is_no_measurement_of_the_laps(tmp_path):
    made = ring_pair(2, jitter_s=70e-12)
    np.save(tmp_path / "nominal.npy", np.full((32, 32, 8), 74.9))
    nominal, true = (
        kx.fit_peak(reloaded(kx.coincidences(made.ds, made.a, made.b, calibration=table), tmp_path))
        for table in map(kx.load_calibration, (tmp_path / "nominal.npy", made.write_taps(tmp_path / "a.npy")))
    )
    assert np.isnan(nominal.jitter_per_detector)
    assert nominal.jitter_per_detector_upper > 70
    assert 100 < abs(nominal.centre) < 3 * nominal.centre_error
    assert float(true.jitter_per_detector) == pytest.approx(np.hypot(70, 74.9 / np.sqrt(12)), rel=0.15)
    assert abs(true.centre) < 3 * true.centre_error < 30
    assert "centre_systematic" not in true


@pytest.mark.slow
@pytest.mark.parametrize("model", ["taps", "dense"])
def test_the_error_of_the_centre_covers_the_calibrations_noise(model):
    pulls = []
    for seed in range(12):
        lamp = record(n_frames=50_000, photons=0.3, uneven_taps=True, seed=100 + seed, sensor_seed=seed)
        counts = [[np.bincount(x[x > 0], minlength=1500) for x in lamp.ds.time_series.values[0]]]
        histogram = xr.Dataset({"code_counts": (("row", "col", "code"), counts)}, {"shutter_s": 800e-9})
        histogram["n_frames"] = 50_000
        calibration = kx.calibrate_tdc(histogram, clock_period_s=1e-7, model=model, order="reference")
        made = ring_pair(seed)
        fit = kx.fit_peak(kx.coincidences(made.ds, made.a, made.b, calibration=calibration, bin_s=50e-12))
        pulls.append(float(fit.centre / fit.centre_error))
    assert 0.6 < np.sqrt(np.mean(np.square(pulls))) < 1.45
    delays = kx.calibrate_delays(
        kx.coincidences(made.ds, made.a, made.b, calibration=calibration), calibration
    )
    assert delays.delay_error.max() < fit.centre_systematic / 4
