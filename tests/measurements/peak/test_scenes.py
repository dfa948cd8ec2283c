"""With the default options, each headline of a peak or a source is right, or NaN with a cause."""

from dataclasses import replace

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._measurements.peak.pair_statistics import PAIR_STATISTICS
from kelpiex._physics.peak.first_photon import unhide
from tests.measurements.peak.scenes import B_BESIDE_A, A, B, Scene, UnequalPulses
from tests.support.marks import slow
from tests.support.photons import Pulsed, SinglePhotons


def measured(scene, folder, seed=0, **options):
    """The fit, the source's figures, and each headline's pull."""
    (lit, truth), (dark, _) = scene.record(seed), replace(scene, pairs=0).record(seed + 1000)
    histogram = kx.coincidences(scene.opened(lit, folder / "lit"), A, scene.b, **options).compute()
    fit = kx.fit_peak(histogram)
    source = PAIR_STATISTICS.computation.make(histogram, dark=scene.opened(dark, folder / "dark"))
    np.testing.assert_allclose([source.car, source.car_error], [fit.car, fit.car_error], rtol=1e-9)
    of = {name: fit if name in fit else source for name in truth}
    return (
        fit,
        source,
        {name: float((of[name][name] - truth[name]) / of[name][f"{name}_error"]) for name in truth},
    )


def assert_right(pulls):
    assert all(abs(pull) < 4 for pull in pulls.values()), pulls


@pytest.mark.slow
def test_drawn_scenes(tmp_path):
    rates = []
    for seed in range(48):
        scene = Scene.draw(seed)
        fit, source, pulls = measured(scene, tmp_path, seed)
        if fit.light == "bunched":
            # With most of a pair in every pulse, thermal light would look the same.
            assert isinstance(scene.light, Pulsed), seed
            assert scene.pairs >= scene.periods, seed
            assert "upper bound" in source.nan_reason.item()
            pulls = {
                name: pull for name, pull in pulls.items() if not name.startswith(("pair", "efficiency"))
            }
        else:
            rates.append(pulls["pair_rate"])
        assert_right({f"scene {seed}": 0} | pulls)
    print(f"pair_rate: mean {np.mean(rates):+.2f}, width {np.std(rates):.2f} in {len(rates)} scenes")
    assert abs(np.mean(rates)) < 0.45
    assert 0.7 < np.std(rates) < 1.3


@pytest.mark.parametrize(
    "scene",
    [
        Scene(delay=40e3),
        Scene(delay=40e3, clock_is_stated=False),
        Scene(delay=70e3, periods=1),
        Scene(delay=5e3, period=20e3, periods=40),
        Scene(pixel_delays=12e3),
        *slow(
            Scene(pixel_delays=12e3, light=Pulsed(25e-9)),
            Scene(pixel_delays=12e3, light=Pulsed(12.5e-9, locked=False)),
            Scene(pairs=3, gate=(50e3, 95e3), periods=1, dark=0.05, n_frames=8192),
        ),
    ],
    ids=["delay", "no_clock", "one_period", "fast_clock", "pixels", "pixels_locked", "pixels_free", "gate"],
)
def test_pairs_count_wherever_they_lie(tmp_path, scene):
    fit, source, pulls = measured(scene, tmp_path)
    assert_right(pulls)
    assert source.pair_rate_error < 0.06 * source.pair_rate
    assert (fit.light == "steady") == (not isinstance(scene.light, Pulsed))
    assert np.ptp(fit["shift"].values) > scene.pixel_delays / 2 or not fit["shift"].any()
    if not scene.pixel_delays:
        assert abs(fit.centre - scene.delay) < 50
    assert float((fit.model - fit.background).sum()) == pytest.approx(float(fit.area), rel=1e-3)
    assert abs(fit.model.sum() - fit.counts.sum()) < 0.03 * fit.counts.sum()


@pytest.mark.slow
@pytest.mark.parametrize(("period_s", "periods"), [(37.3e-9, 1), (37.3e-9, 2), (45e-9, 4), (25e-9, 1)])
def test_a_free_running_laser_with_few_pulses_in_the_shutter(tmp_path, period_s, periods):
    """Its side teeth are lower than the one under the peak."""
    scene = Scene(light=Pulsed(period_s, locked=False), periods=periods, n_frames=60_000)
    fit, source, pulls = measured(scene, tmp_path)
    assert fit.light == "free_running"
    assert_right(pulls)
    assert source.pair_rate_error < 0.03 * source.pair_rate


@pytest.mark.slow
@pytest.mark.parametrize("crosstalk", [0, 0.01])
def test_pulses_of_unequal_energy_are_no_pairs(tmp_path, crosstalk):
    scene = Scene(light=UnequalPulses(), pairs=3, crosstalk=crosstalk, n_frames=60_000)
    fit, _, pulls = measured(scene, tmp_path)
    assert "energy varies" in fit.notes
    assert_right(pulls)


@pytest.mark.parametrize(
    "light",
    [Pulsed(100e-9, locked=False), *slow(Pulsed(1e-6, locked=False))],
    ids=["on_the_clock", "slow"],
)
def test_a_free_running_laser_without_side_teeth(tmp_path, light):
    """Its accidentals lie under the peak, where they look like the pairs of a source of single pairs."""
    _, source, pulls = measured(Scene(light=light, pairs=0.5, dark=0.002), tmp_path)
    assert_right(pulls)
    pooled = kx.pool([source, measured(Scene(light=light, pairs=0.5, dark=0.002), tmp_path / "2", 1)[1]])
    assert 0.75 * source.pair_rate_error < pooled.pair_rate_error < 0.4 * source.pair_rate


def test_neighbours_show_that_a_source_emits_single_pairs():
    run, truth = Scene(light=SinglePhotons(800e-9, locked=False), pairs=0.5, dark=0.002).record()
    source = kx.pair_statistics(run, A, B)
    assert abs(source.pair_rate - truth["pair_rate"]) < 3 * source.pair_rate_error < 0.15 * source.pair_rate


def test_a_bright_source_with_a_high_efficiency():
    n, events = np.array([1e6]), np.array([0.18, 0.18, 1.62])  # A alone, B alone, and pairs
    hits, neither = n * -np.expm1(-1.8), n * np.exp(-events.sum())
    recorded = (n - neither) * events[2] / events.sum()
    found = unhide(n, hits, hits, 2 * hits - n + neither, recorded)
    np.testing.assert_allclose([found.photons_a, found.gain * recorded / n], [[1.8], [1.62]], rtol=2e-3)


def test_a_gate_leaves_no_background_at_differences_that_it_rules_out(tmp_path):
    fit, _, _ = measured(Scene(pairs=3, gate=(20e3, 60e3), dark=0.02, n_frames=8000), tmp_path)
    assert fit.background.where(abs(fit.delta) > 45e3).sum() < 0.005 * fit.background.sum()


def test_the_groups_of_wide_spots_get_bins_that_fit_into_memory(tmp_path):
    kx.simulate(tmp_path, n_files=1, nframes=10, tail=False)
    a, b = ([(row, col) for row in range(first, first + 13) for col in range(13)] for first in (0, 16))
    histogram = kx.coincidences(kx.open_run(tmp_path, clock_period_s=100e-9), a, b)
    assert histogram.nbytes < 1e9
    assert histogram.bin_s < 0.7e-9


def test_a_narrow_core_is_resolved_between_long_tails(tmp_path):
    fit, _, pulls = measured(Scene(pixel_delays=8e3, jitter=60, tails=0.2), tmp_path)
    assert_right(pulls)
    assert fit.fwhm_error < 0.1 * fit.fwhm


def test_a_peak_on_the_end_of_a_wrapped_histogram_is_whole(tmp_path):
    assert_right(measured(Scene(delay=49.9e3), tmp_path, wrap=True)[2])


def test_a_peak_outside_the_histogram_is_no_count_of_zero(tmp_path):
    fit, source, _ = measured(Scene(delay=40e3), tmp_path, window_s=10e-9)
    assert np.isnan([fit.n_coincidences, source.pair_rate]).all()
    assert "outside the histogram" in fit.nan_reason.item()


@pytest.mark.slow
@pytest.mark.parametrize("b", [B, B_BESIDE_A], ids=["within", "between"])
def test_crosstalk_is_no_pairs(tmp_path, b):
    _, source, pulls = measured(Scene(crosstalk=0.02, dark=0.02, b=b, n_frames=100_000), tmp_path)
    assert_right(pulls)
    assert source.pair_rate_uncorrected - source.pair_rate > 4 * source.pair_rate_error


@pytest.mark.slow
def test_short_runs_average_to_the_long_one():
    run, _ = Scene(pairs=0.4, jitter=45, tails=0.3, dark=0.01, n_frames=20_000).record()
    parts = [kx.pair_statistics(run.isel(frame=slice(n, n + 500)), A, B) for n in range(0, 20_000, 500)]
    whole = kx.pair_statistics(run, A, B)
    assert np.mean([part.pair_rate for part in parts]) == pytest.approx(float(whole.pair_rate), rel=0.03)
    assert np.median([part.window for part in parts]) == pytest.approx(float(whole.window), rel=0.1)
