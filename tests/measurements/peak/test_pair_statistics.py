from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._measurements.peak.pair_statistics import PAIR_STATISTICS
from tests.measurements.peak.scenes import A, B, Scene
from tests.support import photons
from tests.support.photons import Flickering, Pulsed, Steady, Thermal
from tests.support.timing_data import reloaded

SPOTS = {"shape": (2, 3), "a": [(0, 0), (0, 1)], "b": [(1, 0), (1, 1), (1, 2)]}


def record(*light, **options):
    """By default the two pixels are no neighbours, which could be talking."""
    return photons.record(*light, **{"shape": (1, 3), "b": [(0, 2)]} | options)


@pytest.fixture(scope="module")
def no_dark():
    return kx.dcr(record(n_frames=100_000).ds).compute()


def statistics(run, **options):
    return kx.pair_statistics(run.ds, run.a, run.b, **options)


def assert_true(result, run, within=0.02):
    truth = {"pair_rate": run.pair_rate, "efficiency_a": run.efficiency[0], "efficiency_b": run.efficiency[1]}
    for name, value in truth.items():
        assert float(result[name]) == pytest.approx(value, rel=within), name
        assert abs(result[name] - value) < 4 * result[f"{name}_error"] < 2 * within * value, name


@pytest.mark.slow
@pytest.mark.parametrize(
    "light", [Steady(), Pulsed(), Pulsed(12.5e-9), Pulsed(12.5e-9, False), Flickering(), Thermal()], ids=str
)
def test_rate_and_efficiencies_are_within_2_per_cent_at_30_per_cent_occupancy(light):
    camera = {"dark": 0.05, "n_frames": 400_000, "tail_s": 100e-12}
    run = record(light, pairs=0.7, efficiency=(0.35, 0.45), **camera)
    result = statistics(run, dark=record(seed=1, **camera).ds)
    assert (run.ds.time_series[0, 2] > 0).mean() > 0.26
    assert_true(result, run)
    assert float(result.singles_a) == pytest.approx(0.7 * 0.35 / 800e-9, rel=0.02)
    assert result.excess.sum() < 0.85 * run.pair_rate * 400_000 * 800e-9


@pytest.mark.slow
def test_groups_with_a_hot_pixel_and_a_masked_one(tmp_path):
    # A row lies between the groups, since the error would otherwise cover their unknown cross-talk.
    camera = SPOTS | {"shape": (3, 3), "b": [(2, 0), (2, 1), (2, 2)], "n_frames": 200_000}
    camera["dark"] = np.array([[0.01, 0.4, 0], [0, 0, 0], [0.02, 0.01, 0.01]])
    run = record(pairs=1.5, efficiency=(0.3, 0.45), **camera)
    dark = reloaded(kx.dcr(record(seed=1, **camera).ds), tmp_path)
    assert_true(result := statistics(run, dark=dark), run)
    xr.testing.assert_identical(reloaded(result, tmp_path).to_dataset(), result)
    bounded = statistics(run)
    assert bounded[["efficiency_a", "efficiency_b_error"]].to_dataarray().isnull().all()
    assert 0.27 < bounded.efficiency_a_lower < 0.3
    assert bounded.efficiency_b_lower < 0.3
    assert "dark=" in bounded.nan_reason.item()

    masked = kx.pair_statistics(kx.mask_pixels(run.ds, [(2, 2)]), run.a, run.b, dark=dark)
    assert float(masked.efficiency_a) == pytest.approx(0.3, rel=0.02)
    assert float(masked.efficiency_b) == pytest.approx(0.45 * 2 / 3, rel=0.02)
    assert "2 of 6 pairs" in masked.notes

    taps = run.tap_widths_ps.copy()
    taps[2, 2] = np.nan
    np.save(tmp_path / "taps.npy", taps)
    dead = statistics(run, dark=dark, calibration=kx.load_calibration(tmp_path / "taps.npy"))
    assert float(dead.efficiency_a) == pytest.approx(float(masked.efficiency_a), rel=0.005)


@pytest.mark.parametrize("light", [Steady(), Pulsed(25e-9)], ids=str)
@pytest.mark.parametrize("window_s", [None, 30e-9])
def test_pairs_across_a_clock_edge_are_not_lost_behind_a_long_cable(light, window_s):
    scene = Scene(light, pairs=0.5, efficiency=(0.5, 0.5), delay=-9e3, n_frames=50_000)
    run, truth = scene.record()
    result = kx.analyse(run, ["pair_statistics"], a=A, b=B, window_s=window_s)["pair_statistics"]
    if window_s and isinstance(light, Pulsed):
        assert np.isnan(result.pair_rate)
        assert "across a clock edge" in result.nan_reason.item()
    else:
        assert (
            abs(result.pair_rate - truth["pair_rate"])
            < 3 * result.pair_rate_error
            < 0.07 * truth["pair_rate"]
        )


def test_pooled_runs_give_the_figures_of_their_sum(no_dark):
    runs = [record(pairs=0.7, efficiency=(0.3, 0.4), n_frames=100_000, seed=seed) for seed in range(2)]
    parts = [statistics(run, dark=no_dark) for run in runs]
    pooled = kx.pool(parts)
    assert_true(pooled, runs[0])
    for name in ("pair_rate", "efficiency_a", "window"):
        assert float(pooled[name]) == pytest.approx(np.mean([float(part[name]) for part in parts]), rel=1e-3)
    assert float(pooled.pair_rate_error) == pytest.approx(float(parts[0].pair_rate_error) / 2**0.5, rel=0.03)


def test_runs_with_different_masks_pool():
    scene = Scene(dark=0.01, n_frames=10_000)
    (one, truth), (other, _) = scene.record(0), scene.record(1)
    dark = kx.dcr(replace(scene, pairs=0).record(2)[0]).compute()
    runs = [kx.mask_pixels(one, [A[0]]), kx.mask_pixels(other, [B[1]])]
    pooled = kx.pool([kx.pair_statistics(run, A, B, dark=dark) for run in runs])
    histogram = kx.pool([kx.coincidences(run, A, B) for run in runs])
    # No run sees the pair of both masked pixels, which is a sixteenth of the rate.
    for result in (pooled, PAIR_STATISTICS.computation.make(histogram, dark=dark)):
        assert abs(result.singles_a - truth["singles_a"]) < 3 * result.singles_a_error
        assert abs(result.pair_rate - truth["pair_rate"]) < 2 * result.pair_rate_error


def test_without_pairs_the_rate_is_near_zero():
    result = statistics(record(photons=0.1))
    assert abs(result.singles_a - 0.1 / 800e-9) < 3 * result.singles_a_error
    for name in ("pair_rate", "car"):
        assert abs(result[name]) < 3 * result[f"{name}_error"]
    assert "at least" in [text.get_text() for text in kx.plot(result).axes[0].texts][-1]


@pytest.mark.parametrize(
    "run",
    [
        lambda: record(Thermal(3e-9), photons=0.3, shutter_s=100e-9, n_frames=200_000),
        lambda: photons.record(photons=0.1, crosstalk=0.01),
    ],
    ids=["bunching", "crosstalk"],
)
def test_a_peak_that_needs_no_pairs_gives_only_an_upper_bound(run):
    result = statistics(run())
    assert np.isnan(result.pair_rate)
    assert result.pair_rate_upper > 0
    assert "upper bound" in result.nan_reason.item()


def test_what_gives_no_rate_is_refused():
    run = record(pairs=0.5, n_frames=500)
    counts = run.ds.rename(time_series="photon_counts").clip(max=1).assign_coords(program="S0C")
    refused = {
        "shutter_s is unknown": (run.ds.drop_vars("shutter_s"), {}),
        "needs timestamps": (counts, {}),
        "other SPADs": (run.ds, {"dark": counts}),
        r"no rate for \(0, 2\)": (run.ds, {"dark": kx.mask_pixels(run.ds, [(0, 2)])}),
        "same bias": (
            run.ds.assign_coords(bias_voltage_v=22),
            {"dark": run.ds.assign_coords(bias_voltage_v=20)},
        ),
        "same gate": (kx.gate(run.ds, 0, 20e-9), {"dark": run.ds}),
        "gated differently": (kx.gate(run.ds, 0, 20e-9), {"dark": kx.dcr(kx.gate(run.ds, 0, 30e-9))}),
        "result of dcr": (run.ds, {"dark": kx.hitmap(run.ds)}),
        "every frame": (record(photons=20, n_frames=500).ds, {}),
        "masked": (kx.mask_pixels(run.ds, [(0, 2)]), {}),
        "window_s": (run.ds, {"window_s": 5}),
    }
    for message, (ds, options) in refused.items():
        with pytest.raises(kx.KelpieError, match=message):
            kx.pair_statistics(ds, run.a, run.b, **options)


def test_a_gate_whose_dead_time_is_unknown_gives_no_rate():
    run = record(pairs=0.5, n_frames=2000)
    result = kx.pair_statistics(kx.gate(run.ds, 0, 50e-9).compute(), run.a, run.b)
    assert result[["pair_rate", "singles_a"]].to_dataarray().isnull().all()
    assert "before a gate" in result.nan_reason.item()


def test_the_errors_of_the_rates_cover_a_live_readout(no_dark):
    run = record(pairs=0.5, efficiency=(0.3, 0.3), n_frames=50_000, shutter_s=20e-6)
    result = statistics(run, dark=no_dark)
    for name, in_a_frame in {"pair_rate": 0.5 * 0.3**2, "singles_a": 0.5 * 0.3}.items():
        assert abs(result[name] - in_a_frame / 20e-6) < 3 * result[f"{name}_statistical_error"]
        assert (result[name] - in_a_frame / 29e-6) / result[f"{name}_error"] == pytest.approx(0.95, abs=0.15)
    assert result.efficiency_a_error < 0.01
