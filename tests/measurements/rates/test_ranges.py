"""The errors of rates cover a live readout, a dead time and lost frames, and what runs share cancels."""

import numpy as np
import pytest
from scipy import constants

import kelpiex as kx
from kelpiex._measurements.rates.dcr import dark_rates
from kelpiex._physics.sensor.rates import GAP_LENGTHS, after_gaps, most_lost_frames
from tests.support import recordings

SHUTTER_S, READOUT_S = 30e-6, 9e-6
LONG = {"shutter_s": SHUTTER_S, "firmware_version": "long_exposure"}


def opened(folder, values, program="S0C", **recorded):
    return kx.open_run(recordings.write(folder, program, values, **recorded))


def pull(result, name, truth):
    return (result[name].values - truth) / result[f"{name}_error"].values


@pytest.mark.parametrize(
    ("program", "shutter_s", "period_s"), [("S0C", 30e-6, None), ("S0T", 4e-6, None), ("S0C", 4e-6, 13.72e-6)]
)
def test_the_errors_of_dcr_cover_a_live_readout(tmp_path, program, shutter_s, period_s):
    draw = recordings.counts if program == "S0C" else recordings.codes
    values = draw(np.random.default_rng(0), 400, 0.3)
    recordings.write(tmp_path, program, values, **LONG | {"shutter_s": shutter_s})
    result = kx.dcr(kx.open_run(tmp_path, frame_period_s=period_s)).compute()
    of_shutter, of_frame = 0.3 / shutter_s, 0.3 / (shutter_s + READOUT_S)
    assert abs(result.mean_dcr - of_shutter) < 3 * result.mean_dcr_statistical_error < 0.01 * of_shutter
    for each in (result, kx.full_sensor([result])):
        assert [pull(each, name, of_frame) for name in ("mean_dcr", "median_dcr")] == pytest.approx(
            [0.95, 0.95], abs=0.1
        )
    for truth in (of_shutter, of_frame):
        assert ((result.dcr_lower < truth) & (truth < result.dcr_upper)).mean() > 0.68


@pytest.mark.parametrize(
    ("shutter_s", "period_s"), [(9e-6, None), (2e-7, None), (7e-7, 9.72e-6), (8e-6, 1e-3)]
)
def test_the_short_firmware_has_no_such_range(tmp_path, shutter_s, period_s):
    recordings.write(
        tmp_path, "S0T", recordings.codes(np.random.default_rng(0), 50, 0.3), shutter_s=shutter_s
    )
    result = kx.dcr(kx.open_run(tmp_path, frame_period_s=period_s)).compute()
    assert result.mean_dcr_error == result.mean_dcr_statistical_error


def test_the_readout_cancels_between_runs_of_one_shutter(tmp_path):
    rng = np.random.default_rng(1)
    runs = [opened(tmp_path / str(mean), recordings.counts(rng, 400, mean), **LONG) for mean in (0.1, 0.2)]
    low, high = (kx.dcr(run).compute() for run in runs)
    assert pull(high / low, "dcr", 2).std() == pytest.approx(1, abs=0.15)
    assert abs(pull(high / low, "mean_dcr", 2)) < 3
    assert (high / low).mean_dcr_error < 0.02
    assert pull(high - low, "mean_dcr", 0.1 / (SHUTTER_S + READOUT_S)) == pytest.approx(0.95, abs=0.1)
    pooled = kx.pool([kx.dcr(runs[0].isel(frame=part)) for part in (slice(100), slice(100, None))])
    assert pooled.mean_dcr_error == low.mean_dcr_error
    # Dark counts of the same shutter need no live time.
    np.testing.assert_allclose(dark_rates(low, runs[1]).dcr_error, np.sqrt(low.hits) / 400 / SHUTTER_S)
    short = dark_rates(low, opened(tmp_path / "short", np.ones((2, 1024))))
    assert (short.dcr_error > low.dcr * READOUT_S / (SHUTTER_S + READOUT_S)).all()


def test_crosstalk_of_unlike_shutters_covers_a_live_readout(tmp_path):
    rng, runs = np.random.default_rng(2), {}
    for role, program, rate, shutter_s in (("both", "coincS0S1", 100, 1e-4), ("either", "ORS0S1", 500, 1e-5)):
        values = recordings.counts(rng, 500, rate * (shutter_s + READOUT_S))
        runs[role] = opened(tmp_path / role, values, program, **LONG | {"shutter_s": shutter_s})
    # Without accidentals, the truth lies at the ends of two ranges that add in quadrature.
    assert abs(pull(kx.crosstalk(**runs).compute(), "pooled_crosstalk", 0.2)) < np.sqrt(2)


def test_the_rates_of_a_blinking_pixel_cover_a_live_readout(tmp_path):
    rng = np.random.default_rng(9)
    values = recordings.counts(rng, 1000, 0.02)
    values[:, 500] = rng.poisson(np.where(np.arange(1000) // 130 % 2, 9, 3))
    result = kx.blinking(opened(tmp_path, values, **LONG)).compute().sel(row=15, col=20)
    for name, mean in (("low", 3), ("high", 9)):
        assert abs(result[name] - mean / SHUTTER_S) < 3 * result[f"{name}_statistical_error"]
        assert pull(result, name, mean / (SHUTTER_S + READOUT_S)) == pytest.approx(0.9, abs=0.25)


def test_an_activation_energy_does_not_feel_the_readout_and_its_prefactor_does(tmp_path):
    rng, celsius, energy = np.random.default_rng(3), np.array([-10, 0, 10, 20, 30]), 0.3
    inverse = constants.e / constants.k / (celsius + constants.zero_Celsius)
    log_prefactor = np.log(1e4) + energy * inverse[-1]
    for each, rate in zip(celsius, np.exp(log_prefactor - energy * inverse), strict=True):
        values = recordings.counts(rng, 600, rate * (SHUTTER_S + READOUT_S))
        run = opened(tmp_path / f"raw{each}", values, **LONG, bias_voltage_v=float(100 + each))
        kx.save(tmp_path / f"{each}.h5", kx.dcr(run))
    scan = kx.load_scan(tmp_path, "dcr", by="bias_voltage_v").assign_coords(t_c=("bias_voltage_v", celsius))
    fit = kx.fit_scan(scan, "dcr", "arrhenius", along="t_c")
    assert pull(fit, "activation_energy", energy).std() == pytest.approx(1, abs=0.07)
    assert fit.reduced_chi2.mean() == pytest.approx(1, abs=0.08)
    fit = kx.fit_scan(scan, "mean_dcr", "arrhenius", along="t_c")
    assert abs(pull(fit, "activation_energy", energy)) < 3
    assert fit.activation_energy_error < 1e-3
    assert 0.7 < pull(fit, "log_prefactor", log_prefactor) < 1.1


def test_the_errors_of_dcr_cover_a_dead_time(tmp_path):
    rate, dead_time_s = 2e6, 45e-9
    times = (np.random.default_rng(4).exponential(1 / rate, (1024, 2000)) + dead_time_s).cumsum(axis=1)
    values = np.array([np.bincount((each // 8e-6).astype(int))[:100] for each in times]).T
    result = kx.dcr(opened(tmp_path, values)).compute()
    assert [pull(result, name, rate) for name in ("mean_dcr", "median_dcr")] == pytest.approx(
        [-0.9] * 2, abs=0.05
    )
    assert (rate < result.dcr_upper).mean() > 0.84


def test_a_fitted_dead_time_covers_a_live_readout(tmp_path):
    rng, live_s, dead_time_s = np.random.default_rng(10), SHUTTER_S + READOUT_S, 40e-9
    for power in (1, 2, 4, 8):
        counts = live_s * 1e6 * power / (1 + 1e6 * power * dead_time_s)
        values = rng.poisson(counts, (20, 1024))
        run = opened(tmp_path / f"raw{power}", values, **LONG, bias_voltage_v=float(power))
        kx.save(tmp_path / f"{power}.h5", kx.dcr(run))
    scan = kx.load_scan(tmp_path, "dcr", by="bias_voltage_v")
    fit = kx.fit_scan(scan, "dcr", "dead_time", along="bias_voltage_v", fixed={"dark_rate": 0})
    assert fit.dead_time.count() > 1000
    assert np.nanmedian(pull(fit, "dead_time", dead_time_s * 1e12)) == pytest.approx(-0.9, abs=0.15)


def in_stretches(rng, n_frames, share, shortest, longest):
    lost, step = np.zeros(n_frames, bool), round((shortest + longest) / 2 / share)
    for start in range(1, n_frames - step, step):
        lost[start + rng.integers(step - longest) :][: rng.integers(shortest, longest + 1)] = True
    return lost


@pytest.mark.parametrize(
    ("hits", "stretches", "masked"),
    [
        (3, (0.1, 5, 30), 0),
        (3, (0.1, 5, 30), 900),
        (3, (0.1, 1, 1), 0),
        (1, (0.3, 3, 6), 0),
        (0.4, (0.15, 100, 100), 0),
        (13, (0.1, 5, 30), 0),
    ],
)
def test_the_errors_of_dcr_cover_repeated_idle_stretches(tmp_path, hits, stretches, masked):
    rng = np.random.default_rng(5)
    values = recordings.counts(rng, 3000, hits / 1024) * ~in_stretches(rng, 3000, *stretches)[:, None]
    run = kx.mask_pixels(opened(tmp_path, values), np.arange(1024).reshape(32, 32) < masked)
    result, truth = kx.dcr(run).compute(), hits / 1024 / 8e-6
    assert -1.05 < pull(result, "mean_dcr", truth) < -0.3
    assert result.nan_reason.item().count("unsteady") == 1


def test_idle_stretches_are_covered_in_loaded_frames_pools_and_the_full_sensor(tmp_path):
    rng = np.random.default_rng(5)
    run = opened(
        tmp_path, recordings.counts(rng, 1000, 1.5 / 1024) * ~in_stretches(rng, 1000, 0.3, 5, 30)[:, None]
    )
    pooled = kx.pool([kx.dcr(run.isel(frame=slice(500)).compute()), kx.dcr(run.isel(frame=slice(500, None)))])
    for each in (pooled, kx.full_sensor([pooled])):
        assert -1.05 < pull(each, "mean_dcr", 1.5 / 1024 / 8e-6) < -0.3
    check = kx.analyse(run, ["quality"])["quality"].sel(check="idle_frames").compute()
    assert check.verdict == "warn"
    assert "in stretches" in check.message.item()


def test_afterpulses_and_pairs_are_no_lost_frames(tmp_path):
    rng = np.random.default_rng(6)
    for name, hits, chance in (("afterpulses", 3, 0.08), ("pairs", 0.5, 1)):
        values = recordings.counts(rng, 2000, hits / 1024)
        result = kx.dcr(opened(tmp_path / name, values + rng.binomial(values, chance))).compute()
        assert "unsteady" not in result.nan_reason.item()


@pytest.mark.parametrize("empty", [0.001, 0.05, 0.5, 0.96, 0.999])
def test_chance_is_not_taken_for_lost_frames(empty):
    idle = np.random.default_rng(7).random((300, 10_000)) < empty
    assert not any(most_lost_frames(after_gaps(each)) for each in idle)


def test_the_frames_after_gaps_are_those_of_a_plain_loop():
    idle = np.repeat(np.arange(60) % 2 == 1, np.random.default_rng(8).integers(1, 80, 60))
    expected, gap = np.zeros((len(GAP_LENGTHS), 2), int), 0
    for is_idle in idle:
        expected[np.array(GAP_LENGTHS) <= gap] += 1, is_idle
        gap = (gap + 1) * is_idle
    np.testing.assert_array_equal(after_gaps(idle), expected)
