import numpy as np
import pytest

import kelpiex as kx
from tests.support import sensors
from tests.support.sensors import FRAME_S, SHUTTER_S, as_run, assert_unit_pulls, pulls

N = 40_000


def sensor(rng, n_pixels=256):
    """Dim pixels, and hot ones in the last rows."""
    return np.append(rng.lognormal(np.log(0.01), 0.5, n_pixels - 32), np.geomspace(0.1, 1, 32))


def with_blinking(rng, mean, dwells, low, *, n=N, drift=0.0, **options):
    states = np.ones((n, len(mean)), np.int8)
    for pixel, dwell in dwells.items():
        states[:, pixel] = sensors.telegraph(rng, n, dwell)
    return sensors.counts(
        rng,
        mean * (1 + drift / 2),
        n,
        factor=lambda f, p: (low + (1 - low) * states[f, p]) * (1 + drift * (f / n - 0.5)) / (1 + drift / 2),
        **options,
    )


def found(result):
    return np.flatnonzero(result.blinks).tolist()


@pytest.mark.parametrize(("timestamps", "n_files"), [(False, 1), (True, 4)])
def test_it_finds_quick_and_slow_blinking_under_a_drift(timestamps, n_files):
    rng = np.random.default_rng(0)
    dwells, mean = {3: 8000, 230: 2000, 245: 400, 255: 80}, sensor(rng)
    mean[3] = 0.05
    run = as_run(with_blinking(rng, mean, dwells, 0.25, drift=0.4), timestamps=timestamps, n_files=n_files)
    result = kx.blinking(run).compute()
    assert found(result) == list(dwells)
    truth = mean.reshape(16, 16) / SHUTTER_S
    assert abs(np.append(pulls(result, "high", truth), pulls(result, "low", truth / 4))).max() < 3.5
    assert float(result.dwell[15, 5]) == pytest.approx(400 * FRAME_S * 1e12, rel=0.3)
    assert int(kx.mask_pixels(run, result.blinks).masked.sum()) == 4


@pytest.mark.parametrize(
    "scene",
    [
        *("drift", "step", "own drift", "spot steps", "spot wanders", "afterpulses", "flicker"),
        *("faint spot steps", "hot pixels step"),
    ],
)
def test_it_is_not_fooled(scene):
    rng = np.random.default_rng(1)
    steps, flicker = 0.5 + 0.5 * sensors.telegraph(rng, N, 4000), rng.uniform(0.2, 1, N)
    walk, slopes = np.cumsum(rng.normal(size=N)), rng.uniform(0, 0.5, 256)
    walk = 0.5 + 0.5 * (walk - walk.min()) / np.ptp(walk)
    factor = {
        "drift": lambda f, p: 0.8 + 0.2 * np.sin(f / 3000),
        "step": lambda f, p: steps[f],
        "own drift": lambda f, p: 1 - slopes[p] * f / N,
        "spot steps": lambda f, p: np.where(p >= 240, steps[f], 1),
        "spot wanders": lambda f, p: np.where(p >= 240, walk[f], 1),
        "faint spot steps": lambda f, p: np.where(p < 48, steps[f], 1),
        "hot pixels step": lambda f, p: np.where(p % 34 == 0, steps[f], 1),
        "flicker": lambda f, p: np.where(p >= 240, flicker[f], 1),
    }.get(scene)
    chance = rng.uniform(0, 0.4, 256) * (scene == "afterpulses")
    mean = np.where(np.arange(256) % 34, 0.01, 0.3) if scene == "hot pixels step" else sensor(rng)
    result = kx.blinking(as_run(sensors.counts(rng, mean, N, factor=factor, in_frame=chance))).compute()
    assert found(result) == []
    assert float(result.blinking_fraction) == 0


def test_pixels_that_jump_between_the_same_files_are_found():
    rng, pixels = np.random.default_rng(2), [17, 60, 100, 150, 200]
    values = rng.poisson(0.1, (8000, 256))
    values[:, pixels] = rng.poisson(np.repeat([0.1, 0.4, 0.1, 0.4], 2000)[:, None], (8000, 5))
    assert found(kx.blinking(as_run(values, n_files=4)).compute()) == pixels


def test_one_jump_bounds_the_dwell():
    rng = np.random.default_rng(2)
    values = sensors.counts(rng, sensor(rng), N, factor=lambda f, p: 1 - 0.5 * (p == 240) * (f > 25_000))
    result = kx.blinking(as_run(values, n_files=4)).compute()
    assert found(result) == [240]
    assert np.isnan(result.dwell[15, 0])
    assert 0 < float(result.dwell_lower[15, 0]) < N * FRAME_S * 1e12
    assert "too seldom" in result.nan_reason.item()


def test_a_few_pixels_cannot_show_the_drift():
    result = kx.blinking(as_run(np.random.default_rng(3).poisson(0.5, (2000, 4)))).compute()
    assert np.isnan(result.blinking_fraction)
    assert "whole sensor" in result.nan_reason.item()


@pytest.mark.slow
@pytest.mark.parametrize(("timestamps", "dwell"), [(False, 500), (True, 500), (False, 150)])
def test_rates_and_dwell_have_unit_pulls(timestamps, dwell):
    rng = np.random.default_rng(4)
    mean, dwells = (
        np.append(np.full(300, 0.03), rng.uniform(0.4, 1, 100)),
        dict.fromkeys(range(300, 400), dwell),
    )
    values = with_blinking(rng, mean, dwells, 0.3, drift=0.3)
    result = kx.blinking(as_run(values, timestamps=timestamps)).compute()
    assert found(result) == list(dwells)
    high = mean.reshape(20, 20) / SHUTTER_S
    for name, truth in {"low": 0.3 * high, "high": high, "dwell": dwell * FRAME_S * 1e12}.items():
        assert_unit_pulls(pulls(result, name, truth))


@pytest.mark.slow
def test_under_one_steady_run_in_a_hundred_has_a_finding():
    """On the blocks' counts, of which so many runs are quickly drawn."""
    from kelpiex._physics.sensor.telegraph import Series, blinking_pixels

    rng, frames = np.random.default_rng(5), np.full((256, 1024), 256.0)
    drift = np.linspace(0.8, 1.2, 256)[:, None]
    runs = (rng.poisson(frames * drift * sensor(rng, 1024)) * 1.0 for _ in range(300))
    alone = np.eye(frames.shape[1], dtype=bool)
    with np.errstate(all="ignore"):
        assert (
            sum(
                bool(blinking_pixels([Series(each, frames, 256)], alone, first_photon=False)) for each in runs
            )
            <= 3
        )


@pytest.mark.slow
def test_a_campaign_puts_a_late_first_file_in_its_place(tmp_path):
    scene = {"program": "S0C", "median_dcr": 2e4, "blinking_fraction": 0.005, "hot_fraction": 0}
    truth = kx.simulate(tmp_path / "raw", n_files=3, nframes=1500, tail=False, metadata=False, **scene)
    options = {"out": tmp_path / "out", "analyses": ["blinking"], "nframes": 1500, "shutter": "8us"}
    late = (tmp_path / "raw/SIM_S0C1.bin").rename(tmp_path / "late")
    kx.reprocess(tmp_path / "raw", **options)
    late.rename(tmp_path / "raw/SIM_S0C1.bin")
    kx.reprocess(tmp_path / "raw", **options)
    stored = kx.load(tmp_path / "out/SIM_S0C.h5")["blinking"]
    fresh = kx.blinking(kx.open_run(tmp_path / "raw", nframes=1500, shutter_s=8e-6))
    np.testing.assert_array_equal(stored.trace_rate, fresh.trace_rate)
    np.testing.assert_array_equal(stored.blinks, truth.blinks)
