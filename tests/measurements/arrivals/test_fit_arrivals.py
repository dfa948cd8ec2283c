"""The fit of arrival times, against the generator's truth and against phasorpy."""

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from tests.support.marks import slow
from tests.support.photons import Pulsed, Steady, record
from tests.support.timing_data import reloaded

SENSOR = {"uneven_taps": True, "delay_s": 300e-12, "jitter_s": 70e-12}
FWHM_PS = 2.3548 * np.hypot(70, 20)  # with the laser's width


@pytest.fixture(scope="module")
def taps(tmp_path_factory):
    path = tmp_path_factory.mktemp("taps") / "taps.npy"
    return kx.load_calibration(record(n_frames=1, **SENSOR).write_taps(path))


def fitted(light, calibration, model="pulse", *, photons=0.1, n_frames=2000, side=6, bin_s=None, **more):
    run = record(light, shape=(side, side), photons=photons, n_frames=n_frames, **SENSOR | more)
    return kx.fit_arrivals(
        kx.arrival_histogram(run.ds, calibration=calibration, bin_s=bin_s), model=model
    ), run


def pulls(fit, name, truth):
    return ((fit[name] - truth) / fit[f"{name}_error"]).values


def assert_within(fit, name, truth, sigmas=3.5):
    assert abs(pulls(fit, name, truth)).max() < sigmas, (name, fit[name].values, truth)


@pytest.mark.parametrize(
    "light", [Pulsed(), *slow(Pulsed(decay_s=2.5e-9), Pulsed(12.5e-9, decay_s=2.5e-9))], ids=str
)
def test_pulls_have_unit_width_at_100_photons_a_pixel(taps, light):
    model = "decay" if light.decay_s else "pulse"
    fit, run = fitted(light, taps, model, n_frames=1000, side=24, dark=0.01)
    truths = {"centre": 5000 + run.delay_ps}
    truths |= {"lifetime": 2500} if model == "decay" else {"fwhm": FWHM_PS, "signal": 100}
    for name, truth in truths.items():
        each = pulls(fit, name, truth)
        print(f"{name}: mean pull {np.nanmean(each):.2f}, width {np.nanstd(each):.2f}")
        assert np.isfinite(each).mean() > 0.98
        assert abs(np.nanmean(each)) < 0.35
        assert 0.85 < np.nanstd(each) < 1.17
    assert_within(fit, "mean_fwhm", FWHM_PS)
    assert_within(fit, "delay_spread", run.delay_ps.std())
    assert fit.period_s == pytest.approx(light.period_s)
    assert fit.common_width.all() == (model == "decay")


def test_an_uncalibrated_pulse_on_the_clocks_edge_keeps_its_place():
    """The edge leaves the last code an eighth of its width."""
    light, more = Pulsed(phase_s=99.95e-9), {"uneven_taps": False, "delay_s": 0}
    fit, _ = fitted(light, None, photons=0.3, n_frames=10_000, side=4, **more)
    assert_within(fit, "centre", 99_950)
    assert_within(fit, "fwhm", FWHM_PS)


def test_a_pulse_with_a_tail_has_its_own_width(taps):
    rng = np.random.default_rng(0)
    times = rng.normal(0, np.hypot(70, 20), 4 * 10**6) + rng.exponential(150, 4 * 10**6)
    counts, edges = np.histogram(times, np.arange(-400, 1000, 4))
    width = np.ptp(edges[:-1][counts > counts.max() / 2]) + 4
    fit, _ = fitted(Pulsed(), taps, tail_s=150e-12, photons=0.3, n_frames=5000)
    assert float(fit.mean_fwhm) == pytest.approx(width, rel=0.025)


def test_pile_up_does_not_shorten_a_decay(taps):
    """Nearly four frames in five have a hit, and the shutter is one period."""
    fit, _ = fitted(Pulsed(decay_s=4e-9), taps, "decay", photons=1.5, shutter_s=100e-9, n_frames=5000, side=4)
    assert_within(fit, "mean_lifetime", 4000)
    assert fit.mean_lifetime_error < 30


def test_lifetimes_are_those_of_phasorpy(taps):
    phasor, lifetime = (pytest.importorskip(f"phasorpy.{name}") for name in ("phasor", "lifetime"))
    camera = {"shape": (3, 3), "photons": 0.5, "n_frames": 20_000, **SENSOR}
    response, decay = (
        kx.arrival_histogram(
            record(light, seed=seed, **camera).ds, calibration=taps, period_s=25e-9
        ).compute()
        for seed, light in enumerate([Pulsed(25e-9), Pulsed(25e-9, decay_s=3e-9)])
    )
    reference, sample = (
        np.dot([1, 1j], np.reshape(phasor.phasor_from_signal(each.photons.values, axis=-1)[1:], (2, -1)))
        for each in (response, decay)
    )
    ratio = sample / reference
    by_phase, _ = lifetime.phasor_to_apparent_lifetime(ratio.real, ratio.imag, 40.0)
    ours = kx.fit_arrivals(decay, model="decay").lifetime.values.ravel()
    np.testing.assert_allclose(ours, 1000 * by_phase, rtol=0.025)
    assert ours.mean() == pytest.approx(1000 * by_phase.mean(), rel=0.008)


def test_two_lifetimes_give_an_error_that_reaches_towards_both(taps):
    runs = [record(Pulsed(decay_s=tau), shape=(3, 3), photons=0.1, **SENSOR) for tau in (1e-9, 4e-9)]
    mixed = kx.arrival_histogram(
        xr.concat([runs[0].ds, runs[1].ds.assign_coords(file_id=runs[1].ds.file_id + 1)], "frame"),
        calibration=taps,
    )
    fit = kx.fit_arrivals(mixed, model="decay")
    assert 1000 < fit.mean_lifetime < 4000
    assert fit.mean_lifetime_error > 400
    assert "misses the histograms' shape" in fit.notes


def test_pulses_that_are_not_evenly_spaced_give_no_numbers(taps):
    fit, _ = fitted(Pulsed(1 / 36e6), taps, shutter_s=100e-9, n_frames=4000)
    assert fit.centre.isnull().all()
    assert "period_s" in fit.nan_reason.item()


def test_steady_light_has_no_pulse_and_can_be_saved_and_drawn(taps, tmp_path):
    fit, _ = fitted(Steady(), taps, "decay", side=12)
    assert fit.centre.count() == fit.mean_lifetime.count() == 0
    assert "144 pixels show no decay" in fit.nan_reason.item()
    xr.testing.assert_identical(reloaded(fit, tmp_path).to_dataset(), fit)
    assert "no pulse" in [text.get_text() for text in kx.plot(fit, view="fit").axes[0].texts]


def test_a_stuck_pixel_is_no_pulse(taps):
    run = record(Pulsed(), shape=(4, 4), photons=0.1, n_frames=2000, **SENSOR).ds.copy(deep=True)
    run.time_series[1, 2] = 700 * (run.time_series[1, 2] > 0)
    fit = kx.fit_arrivals(kx.arrival_histogram(run, calibration=taps))
    assert np.argwhere(fit.centre.isnull().values).tolist() == [[1, 2]]


@pytest.mark.parametrize("has_nominal_table", [False, True])
def test_unequal_laps_are_not_taken_for_jitter(tmp_path, has_nominal_table):
    np.save(tmp_path / "nominal.npy", np.full((32, 32, 8), 74.9))
    table = kx.load_calibration(tmp_path / "nominal.npy") if has_nominal_table else None
    fit, _ = fitted(Pulsed(25e-9), table, photons=0.3)
    assert fit.mean_fwhm.isnull()
    assert fit.fwhm_upper.median() > FWHM_PS
    assert "calibration" in fit.nan_reason.item()
    even, _ = fitted(Pulsed(25e-9), table, photons=0.3, uneven_taps=False)
    assert_within(even, "mean_fwhm", FWHM_PS)


def test_bins_wider_than_the_pulse_give_a_bound(taps):
    fit, run = fitted(Pulsed(), taps, bin_s=1e-9)
    assert fit.fwhm.count() == 0
    assert (fit.fwhm_upper > FWHM_PS).all()
    assert_within(fit, "centre", 5000 + run.delay_ps)


def test_without_the_shutter_the_error_covers_any_pile_up(taps):
    for shutter_s in (100e-9, 8e-6):
        run = record(Pulsed(decay_s=4e-9), shape=(3, 3), photons=0.5, shutter_s=shutter_s, **SENSOR)
        arrivals = kx.arrival_histogram(run.ds.drop_vars("shutter_s"), calibration=taps).compute()
        assert arrivals.photons.count() == 0
        assert "shutter" in arrivals.nan_reason.item()
        assert_within(kx.fit_arrivals(arrivals, model="decay"), "mean_lifetime", 4000, sigmas=1.5)


def test_what_cannot_be_fitted_is_refused(taps):
    run = record(Pulsed(decay_s=2e-9), shape=(3, 3), photons=0.1, n_frames=3000, time_reversed=True).ds
    arrivals = kx.arrival_histogram(run).compute()
    refused = {
        "time_reversed=True": arrivals,
        "whole period": arrivals.isel(time=slice(500)),
        "need the clock": kx.arrival_histogram(run.drop_vars("clock_period_s"), bin_s=1e-9),
        "Expected a result": kx.hitmap(run),
        "loaded or changed": kx.arrival_histogram(kx.gate(run, 0, 99e-9)),
    }
    for message, data in refused.items():
        with pytest.raises(kx.KelpieError, match=message):
            kx.fit_arrivals(data, model="decay")
    with pytest.raises(kx.KelpieError, match="model is"):
        kx.fit_arrivals(arrivals, model="dip")


@pytest.mark.parametrize("seed", [0, 1, *slow(*range(2, 14))])
def test_the_defaults_are_right_in_any_scene(taps, tmp_path, seed):
    """Light, occupancy, shutter, mask, gate and direction are drawn together."""
    rng = np.random.default_rng(seed)
    period_s, photons = rng.choice([100e-9, 25e-9, 20e-9]), rng.choice([0.08, 0.3, 1.2])
    decay_s = rng.uniform(1e-9, 3.5e-9) * (seed % 3 > 0)
    settings = {"clock_period_s": 100e-9, "time_reversed": bool(rng.random() < 0.3)}
    camera = {"shape": (5, 5), "shutter_s": rng.choice([100e-9, 150e-9, 260e-9, 8e-6]), "n_frames": 4000}
    dark = photons * rng.choice([0, 0.05, 0.4])
    made = record(
        Pulsed(period_s, decay_s=decay_s), photons=photons, dark=dark, seed=seed, **camera | settings | SENSOR
    )
    run = kx.open_run(made.write(tmp_path / "raw"), **settings).isel(row=slice(5), col=slice(5))
    lit = np.ones((5, 5), bool)
    if rng.random() < 0.5:
        run, lit[1, 3] = kx.mask_pixels(run, [(1, 3)]), False
    opens_s = [None, 2e-9, 7e-9 if decay_s else 3e-9][rng.integers(3)]
    if opens_s:
        run = kx.gate(run, opens_s, 19e-9, calibration=taps, period_s=period_s)
    arrivals = kx.arrival_histogram(run, calibration=taps, period_s=[None, period_s][rng.integers(2)])
    fit = kx.fit_arrivals(arrivals, model="decay" if decay_s else "pulse")

    if decay_s:
        assert_within(fit, "mean_lifetime", decay_s * 1e12)
        assert fit.mean_lifetime_error < 0.1 * fit.mean_lifetime
    if opens_s == 7e-9:
        assert fit.mean_fwhm.isnull()
        assert "hides the rise" in fit.nan_reason.item()
        return
    assert_within(fit, "mean_fwhm", FWHM_PS)
    assert_within(fit, "delay_spread", made.delay_ps[lit].std(ddof=1))
    assert abs(pulls(fit, "centre", 5000 + made.delay_ps)[lit]).max() < 4.5
    assert abs(pulls(fit, "signal", 4000 * photons)[lit].mean()) < 1
