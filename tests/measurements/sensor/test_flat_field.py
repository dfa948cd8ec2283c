import numpy as np
import pytest

import kelpiex as kx
from tests.support import sensors
from tests.support.sensors import as_run, assert_unit_pulls, pulls


def gains(rng, spread, n_pixels=1024):
    gain = rng.normal(1, spread, n_pixels)
    return gain / gain.mean()


def dark_means(rng, n_pixels=1024):
    """Of a sensor with 117 counts a second and some hot pixels, in a shutter of 8 us."""
    hot = np.where(rng.random(n_pixels) < 0.044, np.exp(rng.uniform(np.log(10), np.log(290), n_pixels)), 1)
    return 1e-3 * rng.lognormal(0, 0.5, n_pixels) * hot


def measured(rng, lit, dark=None, n_frames=1000, timestamps=False, **options):
    runs = [
        None
        if mean is None
        else as_run(sensors.counts(rng, mean, n_frames, **options), timestamps=timestamps)
        for mean in (lit, dark)
    ]
    return kx.flat_field(runs[0], dark=runs[1]).compute()


@pytest.mark.parametrize("timestamps", [False, True])
def test_gains_are_free_of_dark_counts_pile_up_and_shot_noise(timestamps):
    rng = np.random.default_rng(0)
    gain, dark = gains(rng, 0.05), dark_means(rng)
    result = measured(rng, 0.7 * gain + dark, dark, timestamps=timestamps)
    assert float(result.gain.mean()) == pytest.approx(1)
    assert_unit_pulls(pulls(result, "gain", gain.reshape(32, 32)))
    assert float(result.gain.std()) > 0.06
    assert abs(pulls(result, "prnu", gain.std())) < 3
    assert result.prnu_error < 0.003


@pytest.mark.slow
@pytest.mark.parametrize(("timestamps", "in_frame"), [(False, 0), (False, 0.15), (True, 0)])
def test_the_spread_has_unit_pulls(timestamps, in_frame):
    rng, found = np.random.default_rng(1), []
    for _ in range(40):
        gain, dark = gains(rng, 0.08, 256), dark_means(rng, 256)
        result = measured(rng, 0.5 * gain + dark, dark, 500, timestamps, in_frame=in_frame)
        found.append(pulls(result, "prnu", gain.std()))
    assert_unit_pulls(np.concatenate(found))


def test_a_pixel_without_a_count_has_the_error_of_one():
    result = measured(np.random.default_rng(2), np.append(0, np.full(255, 0.2)))
    assert float(result.gain[0, 0]) == 0
    assert float(result.gain_error[0, 0]) == pytest.approx(1 / 200, rel=0.03)


def test_equal_pixels_have_no_spread():
    result = measured(np.random.default_rng(2), np.full(1024, 0.2), in_frame=0.1)
    assert result.prnu < 2 * result.prnu_error < 0.05


def test_without_a_dark_run_hot_pixels_do_not_pass_for_gain():
    rng = np.random.default_rng(3)
    gain, dark = gains(rng, 0.03), dark_means(rng)
    result = measured(rng, 0.3 * gain + dark, n_frames=6000)
    assert abs(pulls(result, "prnu", 0.03)) < 2.5
    assert result.gain.isnull().values.ravel()[dark > 0.1].all()
    assert "dark=" in result.nan_reason.item()


def test_a_dark_run_is_no_flat_field():
    rng = np.random.default_rng(4)
    result = measured(rng, 30 * dark_means(rng), n_frames=3000)
    assert np.isnan(result.prnu)
    assert result.prnu_upper > 0
    dark = dark_means(rng)
    assert "Too few pixels are lit" in measured(rng, dark, dark).nan_reason.item()


def test_the_error_covers_a_slope_of_the_light():
    rng = np.random.default_rng(5)
    gain, slope = gains(rng, 0.04), np.repeat(np.linspace(0.9, 1.1, 32), 32)
    result = measured(rng, gain * slope, n_frames=2000)
    assert float(result.shading) == pytest.approx(slope.std(), rel=0.1)
    assert abs(pulls(result, "prnu", 0.04)) < 1.3


def test_a_dark_run_at_another_bias_is_refused():
    lit, dark = (as_run(np.ones((10, 4)), bias_voltage_v=volts) for volts in (22.0, 20.0))
    with pytest.raises(kx.KelpieError, match="same bias"):
        kx.flat_field(lit, dark=dark)


def test_a_warmer_sensor_does_not_pass_for_gain():
    rng = np.random.default_rng(6)
    gain, dark = gains(rng, 0.03), 50 * dark_means(rng)
    result = measured(rng, 0.5 * gain + 1.1 * dark, dark, n_frames=2000)
    assert abs(pulls(result, "prnu", gain.std())) < 3
    assert abs(pulls(result, "gain", gain.reshape(32, 32))).max() < 5
