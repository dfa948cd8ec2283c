"""A camera whose codes count the time to the clock's next edge gives the same times, once that is stated."""

import h5py
import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from tests.support.photons import Pulsed, record

CAMERA = {"shape": (2, 2), "delay_s": 1e-9, "time_reversed": True, "n_frames": 3000}
STATED = {"clock_period_s": 100e-9, "time_reversed": True}
A, B = [(0, 0)], [(1, 1)]


def opened(made, folder):
    run = kx.open_run(made.write(folder / "raw"), **STATED).isel(row=slice(2), col=slice(2))
    return run, kx.load_calibration(made.write_taps(folder / "taps.npy"))


@pytest.fixture(scope="module")
def laser(tmp_path_factory):
    made, folder = record(Pulsed(phase_s=20e-9), photons=0.2, **CAMERA), tmp_path_factory.mktemp("laser")
    return made, *opened(made, folder), folder / "raw"


@pytest.mark.parametrize("calibrated", [False, True])
def test_times_are_the_true_ones(laser, calibrated):
    made, run, taps, _ = laser
    calibration = taps if calibrated else None
    means = kx.events(run, calibration).compute().groupby(["row", "col"]).time_ps.mean()
    np.testing.assert_allclose(means, 20_000 + made.delay_ps.ravel(), atol=12)
    fit = kx.fit_arrivals(kx.arrival_histogram(run, calibration=calibration))
    np.testing.assert_allclose(fit.centre, 20_000 + made.delay_ps, atol=12)
    assert len(kx.events(kx.gate(run, 15e-9, 25e-9, calibration=calibration))) == len(kx.events(run))
    assert fit.time_reversed


@pytest.mark.parametrize("calibrated", [False, True])
def test_differences_have_the_true_sign(tmp_path, calibrated):
    made = record(pairs=0.5, efficiency=(0.6, 0.6), a=A, b=B, **CAMERA)
    run, taps = opened(made, tmp_path)
    options, delta = {"calibration": taps if calibrated else None}, made.delay_ps[1, 1] - made.delay_ps[0, 0]
    assert abs(delta) > 300
    assert float(kx.fit_peak(kx.coincidences(run, A, B, **options)).centre) == pytest.approx(delta, abs=20)
    options["crosstalk_radius"] = 0
    g2 = kx.g2(run, A, B, bin_s=225e-12, window_s=5e-9, **options).compute()
    assert float(g2.g2.idxmax()) == pytest.approx(delta, abs=230)
    assert kx.pair_groups(kx.find_pairs(run, window_s=5e-9, **options)) == (A, B)


def test_delays_have_the_true_sign_and_align_the_pixels_either_way(laser):
    made, run, taps, _ = laser
    calibration = kx.calibrate_delays(kx.arrival_histogram(run, calibration=taps), taps)
    np.testing.assert_allclose(calibration.delay[:2, :2], made.delay_ps - made.delay_ps.mean(), atol=12)
    assert calibration.time_reversed
    for each in (run, made.ds):
        assert kx.events(each, calibration).time_ps.std().compute() < 80
    again = kx.calibrate_delays(kx.arrival_histogram(made.ds, calibration=calibration), calibration)
    np.testing.assert_allclose(again.delay, -calibration.delay, atol=2)


def test_the_two_directions_do_not_mix(laser):
    _, run, _, folder = laser
    forward = kx.open_run(folder, clock_period_s=100e-9).isel(row=slice(2), col=slice(2))
    parts = run.isel(frame=slice(100)), forward.isel(frame=slice(100, 200))
    with pytest.raises(kx.KelpieError, match="time_reversed"):
        kx.pool([kx.arrival_histogram(each) for each in parts])
    with pytest.raises(kx.KelpieError, match="time_reversed"):
        kx.arrival_histogram(xr.concat(parts, "frame", coords="minimal", compat="override"))
    with pytest.raises(kx.KelpieError, match="Use True"):
        kx.open_run(folder, time_reversed="no")


@pytest.mark.slow
def test_flags_and_recipes_state_it(cli, laser, tmp_path):
    made, _, _, folder = laser
    recipe = '[defaults]\nclock = "10MHz"\nanalyses = ["fit_arrivals"]\n'
    for name, key, flags in (("key", "time_reversed = true", ()), ("flag", "", ("--time-reversed",))):
        (tmp_path / "recipe.toml").write_text(recipe + key, encoding="utf-8")
        done = cli(
            "reprocess", folder, "--out", tmp_path / name, "--recipe", tmp_path / "recipe.toml", *flags
        )
        assert done.exit_code == 0, done.output
        fit = kx.load(tmp_path / name / "run_ORT.h5")["fit_arrivals"]
        np.testing.assert_allclose(fit["centre"][:2, :2], 20_000 + made.delay_ps, atol=12)
        assert kx.load_catalog(tmp_path / name).time_reversed.item()
    flags = ("--clock", "10MHz", "--time-reversed", "--pixels", "0,0")
    assert cli("export", folder, "--out", tmp_path / "photons.h5", *flags).exit_code == 0
    with h5py.File(tmp_path / "photons.h5") as file:
        time_ps = file["user/kelpiex/nanotime_zero_ps"][()] + 74.9 * file["photon_data/nanotimes"][:].mean()
    assert time_ps == pytest.approx(20_000 + made.delay_ps[0, 0], abs=12)
