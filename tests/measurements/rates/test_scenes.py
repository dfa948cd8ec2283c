"""By default, every rate of a drawn scene is within its errors of the truth, or NaN with a cause.

The checks are quiet wherever all the rates are right.
"""

import numpy as np
import pytest

import kelpiex as kx
from tests.support import recordings
from tests.support.marks import slow

PERIOD_S, REAL_FRAME_S = 1e-7, 9.72e-6


def sensor(rng, median):
    """Each pixel's mean a frame: log-normal, with hot pixels of 10 to 290 times the median."""
    hot = rng.random(1024) < 0.044
    return median * np.where(hot, 10 * 29 ** rng.random(1024), rng.lognormal(0, 0.5, 1024))


def with_no_data(rng, values, value):
    """Adds garbage frames, and idle or unwritten frames at the ends."""
    n_leading, n_trailing = rng.choice([0, 152, 700], 2)
    garbage = recordings.spoil(rng, values[:3].copy(), range(3), value)[: rng.integers(0, 4)]
    values = np.insert(values, rng.integers(0, len(values), len(garbage)), garbage, axis=0)
    return np.pad(values, [(n_leading, n_trailing), (0, 0)])


def holds(result, name, truth, sigmas=4):
    value, error = float(result[name]), float(result[f"{name}_error"])
    if not np.isnan(value):
        return abs(value - truth) <= sigmas * error
    lower, upper = (float(result.get(f"{name}_{end}", np.nan)) for end in ("lower", "upper"))
    return bool(result.nan_reason.item()) and not lower > 1.02 * truth and not upper < truth


@pytest.mark.parametrize("seed", [*range(4), *slow(*range(4, 40))])
def test_dark_count_rates(tmp_path, seed):
    rng, n = np.random.default_rng(seed), 1500
    program, shutter_s = ("S0C", "S0T")[seed % 2], rng.choice([1e-7, 2.5e-7, 8e-6])
    mean = sensor(rng, rng.choice([1e-4, 1e-3, 0.01])) + rng.choice([0, 0, 0.1, 0.7])
    frame, pixel = recordings.photons(rng, n, mean)
    time_s = rng.uniform(0, shutter_s, len(frame))
    if program == "S0T":
        values = recordings.first_codes(n, frame, pixel, time_s)
    else:
        values = np.bincount(1024 * frame + pixel, minlength=1024 * n).reshape(n, 1024)
    folder = recordings.write(tmp_path, program, with_no_data(rng, values, 77), shutter_s=shutter_s)
    masked = rng.random(1024) < rng.choice([0, 0.2])
    run = kx.mask_pixels(kx.open_run(folder, clock_period_s=PERIOD_S), masked.reshape(32, 32))
    hitmap = kx.hitmap(run).compute()
    recorded = (values > 0 if program == "S0T" else values).sum(axis=0)
    np.testing.assert_array_equal(hitmap.hits.values.ravel(), recorded * ~masked)
    off = abs(hitmap.rate.values.ravel() - recorded / n / REAL_FRAME_S)
    assert (off <= hitmap.rate_error.values.ravel())[~masked].all()

    truth = mean[~masked] / shutter_s
    if program == "S0T" and seed % 4 == 1:
        run, truth = kx.gate(run, 60e-9, 90e-9), truth * 0.3
    results = kx.analyse(run, ["dcr", "quality"]).compute()
    result, verdicts = results["dcr"].to_dataset(), results["quality"].verdict.to_series()
    assert "fail" not in verdicts.values
    assert set(verdicts.index[verdicts == "warn"]) <= ({"pile_up"} if result.nan_reason.item() else set())
    if np.median(truth) * shutter_s * n > 1:  # with fewer hits, a hot pixel may have too few to be called so
        assert holds(result, "hot_fraction", (truth > 10 * np.median(truth)).mean(), sigmas=2)
    assert holds(result, "median_dcr", np.median(truth))
    assert holds(result, "mean_dcr", truth.mean())
    is_ordinary = np.median(truth) * shutter_s * n > 0.3 and mean.max() < 4
    if is_ordinary:
        assert result.nan_reason.item() == ""
        assert np.isfinite([result.median_dcr, result.mean_dcr, result.hot_fraction]).all()
    lower, upper = (result[name].values.ravel()[~masked] for name in ("dcr_lower", "dcr_upper"))
    assert ((lower <= truth) & ~(upper < truth)).mean() > 0.62


@pytest.mark.parametrize("seed", [0, *slow(*range(1, 12))])
def test_on_chip_crosstalk(tmp_path, seed):
    rng, n, runs = np.random.default_rng(seed), 1500, {}
    chance, window = rng.choice([0.002, 0.01, 0.05]), rng.choice([0, 0.3, 1])  # in shutters
    light, masked = rng.choice([0, 0.02]), rng.random((32, 32)) < rng.choice([0, 0.2])
    first, second = (sensor(rng, 1e-3) + light for _ in range(2))
    for role, program, shutter in (("both", "coincS0S1", rng.choice([1, 0.5])), ("either", "ORS0S1", 1)):
        one, other = (recordings.counts(rng, n, each * shutter) for each in (first, second))
        values = one + other
        if role == "both":
            values = rng.binomial(values, chance) + rng.binomial(one * other, window)
        folder = recordings.write(
            tmp_path / role, program, with_no_data(rng, values, 77), shutter_s=8e-6 * shutter
        )
        runs[role] = kx.mask_pixels(kx.open_run(folder), masked if role == "both" else masked.T)
    result = kx.crosstalk(**runs).compute()
    assert result.nan_reason.item() == ""
    assert holds(result, "pooled_crosstalk", chance, sigmas=3)


def test_a_stated_frame_period_is_taken_as_it_is(tmp_path):
    recordings.write(tmp_path / "short", "S0C", np.ones((20, 1024)))
    recordings.write(
        tmp_path / "long", "S0C", np.ones((20, 1024)), shutter_s=5e-5, firmware_version="long_exposure"
    )
    for folder, stated, real in (("short", None, 9.735e-6), ("short", 9e-6, 9e-6), ("long", None, 59.735e-6)):
        result = kx.hitmap(kx.open_run(tmp_path / folder, frame_period_s=stated))
        np.testing.assert_allclose(result.rate, 1 / real)


def test_a_pixel_that_always_fired_has_only_a_bound(tmp_path):
    mean = np.r_[30, np.full(1023, 0.1)]
    run = kx.open_run(
        recordings.write(tmp_path, "S0T", recordings.codes(np.random.default_rng(0), 200, mean))
    )
    result = kx.dcr(run).compute()
    assert np.isnan(result.dcr[0, 0])
    assert 4 < result.dcr_lower[0, 0] * 8e-6 < 30
    assert np.isnan(result.mean_dcr)
    assert result.nan_reason.item().startswith("pile_up: Every frame has a hit in (0, 0)")
    assert holds(result, "median_dcr", 0.1 / 8e-6)


def test_gated_rates_pool_and_need_the_photons_before_the_gate(tmp_path):
    codes = recordings.codes(np.random.default_rng(0), 600, 0.5, shutter_s=1e-7)
    run = kx.open_run(recordings.write(tmp_path, "S0T", codes, shutter_s=1e-7), clock_period_s=PERIOD_S)
    gated = kx.gate(run, 80e-9, 100e-9)
    pooled = kx.pool([kx.dcr(gated.isel(frame=frames)) for frames in (slice(300), slice(300, None))])
    assert float(pooled.mean_dcr) == pytest.approx(1e6, rel=0.02)
    lost = kx.dcr(gated.compute()).compute()
    assert np.isnan(lost.mean_dcr)
    assert lost.mean_dcr_lower < 1e6
    assert lost.nan_reason.item().startswith("gate")
