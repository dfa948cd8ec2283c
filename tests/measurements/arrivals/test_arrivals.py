"""Arrival times and gates, against the generator's lasers and naive sums."""

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._engine.frames import frames_of
from tests.support.photons import Pulsed, Steady, record

SENSOR = {"shape": (2, 3), "uneven_taps": True}
LASER = Pulsed(25e-9, phase_s=7e-9, decay_s=1e-9)


@pytest.fixture(scope="module")
def laser(tmp_path_factory):
    """The recording, its run from raw files, and its true calibration."""
    folder = tmp_path_factory.mktemp("laser")
    made = record(LASER, photons=0.3, dark=0.002, n_frames=6000, n_files=2, **SENSOR)
    run = kx.open_run(made.write(folder / "raw"), clock_period_s=100e-9, nframes=3000)
    return made, run, kx.load_calibration(made.write_taps(folder / "taps.npy"))


def true_edges(made, row, col):
    """Code k lasts from edge k - 1 to edge k."""
    return np.append(0, np.resize(np.roll(made.tap_widths_ps[row, col], -1), 1600).cumsum())


def test_a_code_is_shared_between_the_bins_that_it_overlaps(laser):
    made, run, calibration = laser
    result = kx.arrival_histogram(run.isel(row=slice(2), col=slice(3)), calibration=calibration).compute()
    codes = made.ds.time_series.values[1, 2]
    so_far = np.append(0, np.bincount(codes[codes > 0], minlength=1601)[1:].cumsum())
    edges = true_edges(made, 1, 2).clip(max=100_000)
    expected = np.diff(np.interp(np.linspace(0, 100_000, 2001) - 1e-9, edges, so_far))
    np.testing.assert_allclose(result.counts[1, 2], expected, atol=1e-6)
    np.testing.assert_allclose(result.time[:2], [25, 75])
    np.testing.assert_allclose(result.counts.sum("time"), (made.ds.time_series > 0).sum("frame"))


def test_folding_gives_the_pulse_and_its_lifetime(laser):
    made, _, calibration = laser
    result = kx.arrival_histogram(made.ds, calibration=calibration, period_s=25e-9).compute()
    pulse = result.counts.sum(["row", "col"]).sel(time=slice(6500, 16_000))
    assert result.sizes["time"] == 500
    assert float((pulse * pulse.time).sum() / pulse.sum()) == pytest.approx(8000, abs=40)
    assert float(result.pile_up.mean()) == pytest.approx(1 - np.exp(-0.302 * 25 / 800), rel=0.05)


@pytest.mark.parametrize("order", ["reference", "linear"])
def test_the_light_of_a_dense_calibration_is_flat_in_it(order):
    rng = np.random.default_rng(0)
    widths = np.resize([76, 83, 69, 76, 75, 75, 76, 69], 1336)
    counts = np.pad(rng.poisson(20 * widths, (1, 2, 1336)), [(0, 0), (0, 0), (1, 0)])
    histogram = kx.code_histogram(record(n_frames=10).ds).compute()
    histogram.code_counts[..., :1337] = counts
    histogram["n_frames"] += 10**12
    calibration = kx.calibrate_tdc(histogram, model="dense", order=order)
    result = kx.arrival_histogram(histogram, calibration=calibration, bin_s=20e-12).compute()
    np.testing.assert_allclose(result.counts / result.counts.mean("time"), 1, atol=1e-5)


def test_a_saved_code_histogram_gives_what_its_run_gives(laser, tmp_path):
    _, run, calibration = laser
    run = run.isel(row=slice(2), col=slice(3))
    kx.save(tmp_path / "codes.h5", kx.code_histogram(run))
    direct, later = (
        kx.arrival_histogram(data, calibration=calibration, bin_s=1e-9)
        for data in (run, kx.load(tmp_path / "codes.h5")["code_histogram"])
    )
    assert later.counts.chunks
    xr.testing.assert_equal(direct.compute(), later.compute())


def test_without_a_clock_or_a_calibration_the_result_says_so(laser):
    result = kx.arrival_histogram(laser[0].ds.drop_vars("clock_period_s"), bin_s=1e-9).compute()
    assert "clock is not stated" in result.notes
    assert "Without a calibration" in result.notes
    assert result.counts.sum() == pytest.approx(int((laser[0].ds.time_series > 0).sum()))


@pytest.mark.parametrize(
    ("start_ns", "stop_ns", "period_ns"), [(6.5, 8, None), (-19, 8, None), (7, 9, 25), (24, 33, 25)]
)
def test_a_gate_keeps_the_codes_whose_middle_it_holds(laser, start_ns, stop_ns, period_ns):
    made, run, calibration = laser
    edges, codes = true_edges(made, 1, 2), made.ds.time_series.values[1, 2]
    middle_ns = (edges[codes] + edges[codes - 1]) / 2000
    expected = codes * ((middle_ns - start_ns) % (period_ns or 100) < stop_ns - start_ns)
    options = {"calibration": calibration, "period_s": period_ns and period_ns * 1e-9}
    gated, in_memory = (kx.gate(each, start_ns * 1e-9, stop_ns * 1e-9, **options) for each in (run, made.ds))
    np.testing.assert_array_equal(gated.time_series[1, 2].clip(0), expected)
    np.testing.assert_array_equal(in_memory.time_series[1, 2], expected)
    assert frames_of(gated.isel(frame=slice(5, None))).is_compiled
    image = kx.hitmap(gated).compute()
    assert (image.hits[1, 2], image.n_frames[1, 2]) == ((expected > 0).sum(), 6000)
    assert f"from {start_ns} ns to {stop_ns} ns" in image.notes


def test_a_gate_is_not_taken_for_a_faster_clock():
    gated = kx.gate(record(Steady(), photons=0.1).ds, 0, 30e-9)
    assert kx.coincidences(gated, [(0, 0)], [(0, 1)], wrap=True).compute().counts.sum() > 0
    assert kx.arrival_histogram(gated).compute().counts.sel(time=slice(31_000, None)).sum() == 0
    assert not (kx.analyse(gated, ["quality"])["quality"].verdict.compute() == "fail").any()


def test_results_of_different_gates_do_not_pool():
    runs = [kx.gate(record(photons=0.1, n_frames=50, seed=n).ds, 0, n * 1e-8) for n in (1, 2)]
    with pytest.raises(kx.KelpieError, match="gated"):
        kx.pool([kx.hitmap(run) for run in runs])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda ds: kx.arrival_histogram(ds, period_s=13e-9), "does not divide"),
        (lambda ds: kx.arrival_histogram(ds, bin_s=50), "seconds"),
        (lambda ds: kx.arrival_histogram(kx.hitmap(ds)), "code_histogram"),
        (lambda ds: kx.arrival_histogram(kx.code_histogram(ds).isel(code=slice(9, None))), "code axis"),
        (lambda ds: kx.arrival_histogram(ds.assign_coords(clock_period_s=2e-8)).compute(), "contradicts"),
        (lambda ds: kx.gate(ds, 5e-9, 2e-9), "is empty"),
        (lambda ds: kx.gate(ds, 200e-9, 205e-9), "does not fit the period"),
        (lambda ds: kx.gate(ds, 2, 5), "seconds"),
        (lambda ds: kx.gate(ds.drop_vars("clock_period_s"), 1e-12, 2e-12), "no code lies"),
    ],
)
def test_what_cannot_be_meant_is_refused(laser, call, cause):
    with pytest.raises(kx.KelpieError, match=cause):
        call(laser[0].ds)


@pytest.mark.parametrize(
    "call", [kx.arrival_histogram, lambda ds: kx.gate(ds, 0, 1e-9), lambda ds: kx.g2(ds, [(0, 0), (0, 1)])]
)
def test_counts_hold_no_times(laser, call):
    counts = laser[0].ds.rename(time_series="photon_counts").clip(max=3).assign_coords(program="ORC")
    with pytest.raises(kx.KelpieError, match=r"holds photon counts, and .* needs timestamps"):
        call(counts)


def summed(result, name):
    return result[name].sum(["row", "col"], skipna=False).values


@pytest.mark.parametrize(
    ("shutter_ns", "period_ns"),
    [(100, 1e3 / 76), (60, 1e3 / 76), (100, None), (250, None), (110, 25), (800, 25)],
)
def test_steady_light_is_flat_whatever_the_shutter_and_the_pile_up(shutter_ns, period_ns):
    options = {"period_s": period_ns and period_ns * 1e-9, "bin_s": (period_ns or 100) * 1e-10}
    for photons, name in ((0.01, "counts"), (1.5, "photons")):
        n_frames = 200_000 if name == "counts" else 3000
        run = record(
            shape=(4, 4), photons=photons, shutter_s=shutter_ns * 1e-9, n_frames=n_frames, jitter_s=0
        )
        each = summed(kx.arrival_histogram(run.ds, **options).compute(), name)
        np.testing.assert_allclose(each, 16 * n_frames * photons / 10, rtol=0.06)


def test_uneven_exposure_keeps_the_bare_hits():
    run = record(photons=0.05, shutter_s=150e-9).ds
    result = kx.arrival_histogram(run, bin_s=50e-9).compute()
    hits = [
        int(((run.time_series > low) & (run.time_series <= high)).sum())
        for low, high in ((0, 668), (668, 1400))
    ]
    np.testing.assert_allclose(summed(result, "counts_uncorrected"), hits, atol=3)
    np.testing.assert_allclose(summed(result, "counts"), summed(result, "counts_uncorrected") * [0.75, 1.5])


@pytest.mark.parametrize("shutter_ns", [100, 250, 800])
def test_photons_in_a_gate_include_those_that_the_others_hid(tmp_path, shutter_ns):
    made = record(shape=(6, 6), photons=1.0, shutter_s=shutter_ns * 1e-9, n_frames=3000)
    run = kx.open_run(made.write(tmp_path), clock_period_s=100e-9).isel(row=slice(6), col=slice(6))
    whole, gated = (
        kx.arrival_histogram(each, bin_s=10e-9).compute() for each in (run, kx.gate(run, 70e-9, 90e-9))
    )
    np.testing.assert_allclose(summed(gated, "photons")[7:9], 36 * 3000 / 10, rtol=0.04)
    assert summed(gated, "photons")[:6].sum() == 0
    np.testing.assert_allclose(gated.pile_up, whole.pile_up)


def test_a_loaded_gated_run_has_no_corrected_photons(laser):
    result = kx.arrival_histogram(
        kx.gate(laser[1], 0, 50e-9).isel(frame=slice(200)).compute(), bin_s=1e-9
    ).compute()
    assert result.counts.sum() > 0
    assert result.photons.count() == result.pile_up.count() == 0
    assert "Gate the lazy run" in result.nan_reason.item()


def test_all_gates_are_open_equally_often():
    """7.6 laser periods in the shutter would open an early gate 8 times, and a late one 7."""
    run = record(shape=(8, 8), photons=0.02, shutter_s=100e-9, n_frames=100_000).ds
    early, late = (
        int((kx.gate(run, start, start + 4e-9, period_s=1 / 76e6).time_series > 0).sum())
        for start in (0, 9e-9)
    )
    assert early / late == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("analysis", [kx.code_histogram, kx.arrival_histogram])
def test_runs_with_different_masks_pool(laser, analysis):
    run = laser[1].isel(row=slice(2), col=slice(3))
    first, second = run.isel(frame=slice(3000)), run.isel(frame=slice(3000, None))
    pooled = kx.pool([analysis(kx.mask_pixels(first, [(0, 1)])), analysis(kx.mask_pixels(second, [(1, 1)]))])
    np.testing.assert_array_equal(pooled.n_frames, [[6000, 3000, 6000]] * 2)
    for name in {"code_counts", "counts", "photons", "live_frames"} & set(pooled):
        np.testing.assert_allclose(pooled[name][0, 1], analysis(second)[name][0, 1])


def test_events_gates_and_histograms_tell_one_time(laser):
    run = laser[1].isel(row=slice(2), col=slice(3))
    for calibration in (None, laser[2]):
        times = kx.events(run, calibration).time_ps.compute()
        profile = kx.arrival_histogram(run, calibration=calibration).counts.sum(["row", "col"]).compute()
        profile = profile.sel(time=slice(3000, 28_000))
        mean = float((profile * profile.time).sum() / profile.sum())
        assert times[times.between(3000, 28_000)].mean() == pytest.approx(mean, abs=3)
        gated = kx.gate(run, 7.05e-9, 8.05e-9, calibration=calibration)
        assert len(kx.events(gated)) == times.between(7050, 8050).sum()
