import numpy as np
import pytest

import kelpiex as kx
from tests.support import sensors
from tests.support.sensors import as_run, assert_unit_pulls, pulls

DIM = np.geomspace(0.002, 0.3, 64)


def measured(values, **options):
    return kx.afterpulsing(as_run(values, **options)).compute()


def assert_agrees(result, name, truth, *, within):
    assert (abs(pulls(result, name, truth)) < 3.5).all(), result[name].values
    assert (result[f"{name}_error"] < within).all(), result[f"{name}_error"].values


def test_the_products_equal_naive_numpy_within_each_file():
    values = np.random.default_rng(0).poisson(0.4, (3000, 4))
    result = measured(values, n_files=2)
    files = values.reshape(2, -1, 4)
    for lag in range(1, 10):
        own = (files[:, :-lag] * files[:, lag:]).sum((0, 1))
        with_all = (files[:, :-lag] * files[:, lag:].sum(-1, keepdims=True)).sum((0, 1))
        at = result.sel(separation=lag)
        np.testing.assert_array_equal(at.own_products.values.ravel(), own)
        np.testing.assert_array_equal(at.products_with_others.values.ravel(), with_all - own)
        assert (at.frame_pairs == 3000 - 2 * lag).all()
    np.testing.assert_array_equal(result.own_products[0].values.ravel(), (values * (values - 1)).sum(0))


@pytest.mark.parametrize("scene", ["steady", "drift", "blinking", "flicker", "flickering spot"])
def test_only_afterpulses_count(scene):
    rng, n = np.random.default_rng(1), 60_000
    states, flicker = np.transpose([sensors.telegraph(rng, n, 200) for _ in DIM]), rng.uniform(0.3, 1, n)
    factor = {
        "steady": None,
        "drift": lambda frame, pixel: 1 - 0.6 * frame / n,
        "blinking": lambda frame, pixel: 0.2 + 0.8 * states[frame, pixel],
        "flicker": lambda frame, pixel: flicker[frame],
        "flickering spot": lambda frame, pixel: np.where(pixel >= 50, flicker[frame], 1),
    }[scene]
    result = measured(sensors.counts(rng, DIM, n, factor=factor, in_frame=0.02, later=[0.01]))
    assert_agrees(result, "pooled_probability", 0.02, within=0.005 if "flicker" in scene else 0.0012)
    assert_agrees(result, "by_lag", np.array([0.01, 0, 0]), within=0.002)


def test_each_pixel_has_unit_pulls_where_the_pixels_differ():
    rng = np.random.default_rng(2)
    truth = rng.uniform(0.02, 0.1, 256)
    values = sensors.counts(rng, rng.uniform(0.05, 0.5, 256), 20_000, in_frame=truth)
    assert_unit_pulls(pulls(measured(values, shutter_s=100e-6), "probability", truth.reshape(16, 16)))


@pytest.mark.slow
@pytest.mark.parametrize("timestamps", [False, True])
def test_the_sensors_figures_have_unit_pulls(timestamps):
    rng, later = np.random.default_rng(3), np.array([0.02, 0.005, 0])
    results = [
        measured(
            sensors.counts(rng, DIM, 6000, in_frame=0.03 * (not timestamps), later=later),
            timestamps=timestamps,
        )
        for _ in range(60)
    ]
    assert_unit_pulls(np.concatenate([pulls(each, "by_lag", later) for each in results]))
    if timestamps:
        assert results[0].probability.isnull().all()
        assert "count program" in results[0].nan_reason.item()
    else:
        assert_unit_pulls(np.concatenate([pulls(each, "pooled_probability", 0.03) for each in results]))


@pytest.mark.parametrize(("mean", "within"), [(np.geomspace(0.05, 2, 64), 0.002), (np.ones(64), 0.008)])
def test_a_dead_time_is_fitted_or_covered(mean, within):
    values = sensors.counts_with_dead_time(np.random.default_rng(4), mean, 30_000, 80e-9 / sensors.SHUTTER_S)
    assert (values.var(0) / values.mean(0))[-10:].mean() < 0.99
    assert_agrees(measured(values), "pooled_probability", 0, within=within)


def test_a_saturated_pixel_has_no_value_and_spoils_no_other():
    values = sensors.counts(np.random.default_rng(5), DIM, 20_000, in_frame=0.02)
    values[7, 63] = 511
    result = measured(values)
    assert np.isnan(result.probability[7, 7])
    assert "(7, 7)" in result.nan_reason.item()
    assert_agrees(result, "pooled_probability", 0.02, within=0.002)


def test_frames_that_do_not_follow_each_other_give_the_cause():
    run = as_run(sensors.counts(np.random.default_rng(6), DIM, 2000))
    result = kx.afterpulsing(run.isel(frame=slice(None, None, 20))).compute()
    assert np.isnan(result.pooled_probability)
    assert "follow each other" in result.nan_reason.item()
