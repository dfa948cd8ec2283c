"""`fit_peak` in light that is not steady. The truth is that of tests/support/photons.py."""

from itertools import combinations

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from tests.support.marks import slow
from tests.support.photons import Flickering, Pulsed, SinglePhotons, Steady, Thermal, record
from tests.support.timing_data import reloaded

FREE = Pulsed(12.5e-9, locked=False)
SPOTS = {"shape": (2, 12), "a": [(0, n) for n in range(12)], "b": [(1, n) for n in range(12)]}


def histogram(run, **options):
    return kx.coincidences(run.ds, run.a, run.b, **options).compute(scheduler="synchronous")


def assert_near(fit, **truth):
    for name, value in truth.items():
        assert abs(float(fit[name]) - value) < 3.5 * float(fit[f"{name}_error"]) < 0.5 * abs(value), name


def taps_of(run, folder):
    return kx.load_calibration(run.write_taps(folder / "taps.npy"))


@pytest.mark.parametrize("options", [{}, {"wrap": True}, {"window_s": 20e-9}])
@pytest.mark.parametrize(
    ("light", "name", "n_teeth"),
    [(Pulsed(), "pulsed", 1), (Pulsed(12.5e-9), "pulsed", 8), (FREE, "free_running", 8)],
)
def test_the_tooth_under_the_peak_is_no_pairs(light, name, n_teeth, options):
    run = record(light, pairs=0.5, n_frames=100_000)
    fit = kx.fit_peak(histogram(run, **options))
    both = (run.ds.time_series > 0).all(["row", "col"]).sum().item()
    accidentals = (both - run.pairs_recorded) / n_teeth
    assert_near(fit, n_coincidences=run.pairs_recorded, car=run.pairs_recorded / accidentals)
    assert_near(fit, area=run.pairs_recorded, n_coincidences_corrected=100_000 * 0.5 * 0.2**2)
    assert fit.light == name
    assert fit.shutter_periods == pytest.approx(8)
    assert ("No other tooth" in fit.notes) == (n_teeth == 1)


@pytest.mark.parametrize("calibrated", [False, *slow(True)])
@pytest.mark.parametrize(
    ("light", "name"),
    [
        (Pulsed(), "pulsed"),
        (Pulsed(25e-9, decay_s=2e-9), "pulsed"),
        (SinglePhotons(25e-9), "pulsed"),
        (FREE, "free_running"),
        (Pulsed(1 / 76e6, locked=False), "free_running"),
        (Pulsed(37.3e-9, locked=False, decay_s=1e-9), "free_running"),
        (SinglePhotons(25e-9, locked=False), "free_running"),
        (Flickering(), "flickering"),
        (Thermal(), "flickering"),
    ],
    ids=str,
)
def test_light_without_pairs_has_no_peak_and_is_named(tmp_path, light, name, calibrated):
    run = record(light, photons=0.3, dark=0.01, n_frames=50_000, uneven_taps=True, delay_s=100e-12)
    result = histogram(run, calibration=taps_of(run, tmp_path) if calibrated else None)
    fit = kx.fit_peak(result, window_s=1e-9)
    assert not fit.peak_found
    assert fit.n_coincidences < 3.5 * fit.n_coincidences_error
    assert fit.light == name


def test_large_groups_get_wider_default_bins(tmp_path):
    run = record(shape=(2, 32), n_frames=10)
    a, b = ([(row, col) for col in range(32)] for row in range(2))
    widths = [kx.coincidences(run.ds, a[:n], b, calibration=taps_of(run, tmp_path)).bin_s for n in (8, 32)]
    assert widths == [10e-12, 30e-12]


def test_a_laser_without_pairs_gives_no_delays(tmp_path):
    run = record(Pulsed(), photons=0.2, delay_s=300e-12, shape=(2, 2), a=[(0, 0), (0, 1)], b=[(1, 0), (1, 1)])
    taps = taps_of(run, tmp_path)
    result = histogram(run, calibration=taps)
    assert not kx.fit_peak(result, per_pair=True).peak_found.any()
    with pytest.raises(kx.KelpieError, match="arrival_histogram"):
        kx.calibrate_delays(result, taps)
    with pytest.raises(kx.KelpieError, match="background='measured'"):
        kx.fit_peak(result, background="triangle")


def test_pulsed_pairs_give_delays(tmp_path):
    groups = {"a": [(0, 0), (0, 1)], "b": [(1, 0), (1, 1)]}
    run = record(Pulsed(12.5e-9), pairs=1, efficiency=(0.4, 0.4), delay_s=300e-12, shape=(2, 2), **groups)
    taps = taps_of(run, tmp_path)
    found = kx.calibrate_delays(histogram(run, calibration=taps), taps)
    np.testing.assert_allclose(found.delay[:2, :2], run.delay_ps - run.delay_ps.mean(), atol=15)


@pytest.mark.parametrize(("light", "options"), [(Pulsed(99.99e-9, False), {}), (FREE, {"window_s": 5e-9})])
def test_a_free_running_tooth_is_named_where_no_side_tooth_shows(light, options):
    fit = kx.fit_peak(histogram(record(light, photons=0.3, n_frames=50_000), **options))
    assert not fit.peak_found
    assert np.isnan(fit.n_coincidences)
    assert fit.light == "free_running"


def test_at_most_one_pair_a_frame_is_still_pairs():
    run = record(SinglePhotons(800e-9, locked=False), pairs=0.2, efficiency=(1, 1), dark=0.001, **SPOTS)
    fit = kx.fit_peak(histogram(run, window_s=10e-9))
    assert_near(fit, n_coincidences=run.pairs_recorded)


def test_thermal_bunching_is_named_and_weak_pairs_are_not():
    thermal = kx.fit_peak(histogram(record(Thermal(3e-9), photons=0.3, shutter_s=100e-9, n_frames=200_000)))
    assert thermal.peak_found
    assert thermal.light == "bunched"
    assert "no proof of pairs" in thermal.notes
    weak = kx.fit_peak(histogram(record(pairs=0.1, photons=0.5, n_frames=50_000)))
    assert weak.peak_found
    assert weak.light == "steady"


def test_peaks_of_pixels_with_different_delays_are_no_comb():
    groups = {"a": [(0, n) for n in range(4)], "b": [(1, n) for n in range(4)]}
    for sensor_seed in range(3):
        run = record(pairs=1, delay_s=2e-9, shape=(2, 4), sensor_seed=sensor_seed, **groups)
        fit = kx.fit_peak(histogram(run), window_s=12e-9, centre_s=0)
        assert fit.light == "steady"
        assert_near(fit, n_coincidences=run.pairs_recorded)


def test_singles_and_neighbours_are_those_of_the_frames():
    groups = {"a": [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)], "b": [(0, 2), (0, 3), (1, 3)]}
    run = record(photons=0.3, crosstalk=0.1, n_frames=500, n_files=2, shape=(2, 4), **groups)
    codes = run.ds.time_series.where(np.random.default_rng(0).random(run.ds.time_series.shape) > 0.1)
    result = kx.coincidences(run.ds.assign(time_series=codes), run.a, run.b, window_s=1e-9).compute()
    a, b = codes.values[*np.transpose(run.a)][:, None], codes.values[*np.transpose(run.b)][None]
    np.testing.assert_array_equal(result.hits_a, ((a > 0) & (b >= 0)).sum(axis=-1).ravel())
    np.testing.assert_array_equal(result.hits_b, ((a >= 0) & (b > 0)).sum(axis=-1).ravel())

    expected = np.zeros((5, 2), int)
    fired = codes.where(codes > 0).values.reshape(2, 4, 2, 250)
    for one, other in (pair for group in groups.values() for pair in combinations(group, 2)):
        if (contact := (np.subtract(one, other) ** 2).sum()) <= 2:
            same = 74.9 * abs(fired[one] - fired[other])
            later = 74.9 * abs(fired[one][:, :-1] - fired[other][:, 1:])
            found = [fired[one] > 0, same <= 3000, same > 3000, later <= 3000, later > 3000]
            expected[:, contact - 1] += [each.sum() for each in found]
            expected[0, contact - 1] += (fired[other] > 0).sum()
    names = ("hits", "prompt", "other", "prompt_shifted", "other_shifted")
    np.testing.assert_array_equal([result[f"neighbour_{name}"] for name in names], expected)


def test_exponential_tails_are_fitted_unasked(tmp_path):
    run = record(pairs=1, efficiency=(0.5, 0.5), jitter_s=150e-12, tail_s=500e-12, n_frames=50_000)
    result = histogram(run, wrap=True)
    fit = kx.fit_peak(result)
    jitter = np.hypot(150, 74.9 / np.sqrt(12))
    assert_near(fit, tail=500, n_coincidences=run.pairs_recorded, area=run.pairs_recorded)
    assert abs(fit.sigma / 2**0.5 - jitter) < 3 * fit.sigma_error / 2**0.5 < jitter
    assert 1 - fit.tail_share < 3 * fit.tail_share_error < 0.5
    assert fit.p_value > 1e-3
    x = np.arange(-5000.0, 5001)
    shape = np.convolve(np.exp(-abs(x) / 500), np.exp(-(x**2) / (4 * jitter**2)), "same")
    assert_near(fit, fwhm=(shape >= shape.max() / 2).sum())
    xr.testing.assert_identical(reloaded(fit, tmp_path).to_dataset(), fit)
    with pytest.raises(kx.KelpieError, match="Choose one"):
        kx.fit_peak(result, tails=True, n_gaussians=2)


def test_the_jitter_of_one_detector_holds_neither_laps_nor_delays(tmp_path):
    groups = {"a": [(0, n) for n in range(3)], "b": [(2, n) for n in range(3)], "shape": (3, 3)}
    run = record(
        pairs=2, efficiency=(0.5, 0.5), jitter_s=150e-12, delay_s=250e-12, uneven_taps=True, **groups
    )
    raw, calibrated = (
        kx.fit_peak(histogram(run, calibration=each)) for each in (None, taps_of(run, tmp_path))
    )
    assert np.isnan(raw.jitter_per_detector)
    assert raw.jitter_per_detector_upper > 150
    assert raw.jitter_per_detector_upper > (raw.sigma + raw.sigma_error) / np.sqrt(2)
    assert "calibration=" in raw.nan_reason.item()
    assert calibrated.jitter_per_detector_uncorrected > 170
    assert_near(calibrated, jitter_per_detector=np.hypot(150, 74.9 / np.sqrt(12)))


def test_the_control_sum_is_zero_in_steady_light_and_shows_flicker():
    steady, flickering = (
        kx.fit_peak(histogram(record(light, pairs=0.02, photons=0.2, n_frames=100_000), wrap=True))
        for light in (Steady(), Flickering(0.5))
    )
    assert abs(steady.control) < 3 * steady.control_error
    empty = [(1 + 0.25 * n * 0.204) ** -4 for n in (1, 2)]  # of one pixel and of both, in gamma light
    assert_near(flickering, control=100_000 * (empty[1] - empty[0] ** 2))


def test_results_without_singles_still_fit_rebin_and_pool():
    runs = [record(Pulsed(), pairs=0.5, n_frames=50_000, seed=seed) for seed in range(2)]
    new = histogram(runs[0])
    old = histogram(runs[1]).drop_dims("contact").drop_vars(["hits_a", "hits_b"])
    fit = kx.fit_peak(kx.rebin(kx.pool([new, old]), window_s=30e-9))
    assert_near(fit, n_coincidences=sum(run.pairs_recorded for run in runs))
    assert np.isnan(fit.n_coincidences_corrected)
