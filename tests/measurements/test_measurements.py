"""The arithmetic on top of the sums, against formulas and the simulator's truth."""

import dask
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import kelpiex as kx
from tests import naive

A, B = [(8, 8), (8, 9)], [(21, 21), (22, 22), (23, 23)]


def simulated(folder, **options):
    options = {"nframes": 2000, "tail": False} | options
    truth = kx.simulate(folder, **options)
    return kx.open_run(folder, program=options.get("program"), prefix=options.get("prefix")), truth


def test_hitmap_rate_is_per_second_of_camera_time(tmp_path):
    ds, truth = simulated(tmp_path, light=0.05)
    result = kx.hitmap(kx.open_run(tmp_path, frame_period_s=9.7e-6))
    np.testing.assert_array_equal(result.hits, truth.hits)
    np.testing.assert_allclose(result.occupancy, truth.hits / 4000)
    np.testing.assert_allclose(result.rate, truth.hits / (4000 * 9.7e-6))
    unknown = kx.hitmap(ds.assign_coords(frame_period_s=np.nan))
    assert unknown.rate.isnull().all()
    assert "frame_period_s, which is unknown" in unknown.nan_reason.values.item()


@pytest.mark.parametrize("shutter_s", [None, 0])
def test_dcr_needs_a_shutter(tmp_path, shutter_s):
    naive.write_run(tmp_path, "DCR_S0C")
    naive.write_metadata(tmp_path, naive.record("DCR", "S0C", 2, 40, shutter_s=0))
    with pytest.raises(kx.KelpieError, match=r"DCR_S0C.*shutter_s"):
        kx.dcr(kx.open_run(tmp_path, shutter_s=shutter_s))


def test_dcr_of_counts(tmp_path):
    ds, truth = simulated(tmp_path, program="S1C", nframes=20_000)
    result = kx.dcr(ds).compute()
    live_s, hits = 40_000 * 8e-6, truth.hits.values
    np.testing.assert_allclose(result.dcr, hits / live_s)
    np.testing.assert_allclose(result.dcr_statistical_error, np.sqrt(hits) / live_s)
    # A counter with a dead time of 50 ns would record the true rate r as r / (1 + r 50 ns).
    most = hits / (live_s - hits * 50e-9)
    np.testing.assert_allclose(result.dcr_error, np.hypot(np.sqrt(hits) / live_s, most - hits / live_s))
    recorded = result.dcr_upper / (1 + result.dcr_upper * 50e-9)
    np.testing.assert_allclose(stats.poisson.cdf(hits, recorded * live_s), stats.norm.cdf(-1))
    np.testing.assert_allclose(stats.poisson.sf(hits - 1, result.dcr_lower * live_s), stats.norm.cdf(-1))
    np.testing.assert_array_equal(result.hot, hits > 10 * np.median(hits))
    assert result.median_dcr == pytest.approx(117, rel=0.06)
    assert result.hot_fraction == pytest.approx(0.044, abs=0.015)


def test_dcr_of_timestamps_is_corrected_for_pile_up(tmp_path):
    ds, truth = simulated(tmp_path, program="S0T", light=0.7, nframes=500)
    result = kx.dcr(ds).compute()
    assert (result.dcr_uncorrected / truth.rate).mean() < 0.75
    pulls = (result.dcr - truth.rate) / result.dcr_error
    assert abs(pulls.mean()) < 0.15
    assert pulls.std() == pytest.approx(1, abs=0.1)
    interval = stats.binomtest(int(truth.hits[0, 0]), 1000).proportion_ci(1 - 2 * stats.norm.cdf(-1))
    ends = [float(each[0, 0]) * 8e-6 for each in (result.dcr_lower, result.dcr_upper)]
    assert ends == pytest.approx(-np.log(1 - np.array(interval)))


def test_the_interval_of_timestamps_is_clopper_and_pearsons_at_any_count():
    hits = np.array([0, 1, 30, 999, 1000, 5000, 10_000, 19_000, 19_001, 20_000])
    fired = (np.arange(20_000) < hits[:, None]).astype(np.int16)
    result = kx.dcr(xr.Dataset({"time_series": (("row", "col", "frame"), fired[None])}, {"shutter_s": 1.0}))
    exact = np.array([stats.binomtest(k, 20_000).proportion_ci(1 - 2 * stats.norm.cdf(-1)) for k in hits])
    ours = 1 - np.exp(-np.stack([result.dcr_lower[0], result.dcr_upper[0].fillna(np.inf)], axis=1))
    assert (abs(ours - exact) < 0.001 * np.diff(exact) / 2).all()


@pytest.mark.parametrize("program", ["S0C", "S0T"])
def test_the_interval_holds_at_zero_counts_and_few_counts_are_not_hot(tmp_path, program):
    ds, truth = simulated(tmp_path, program=program, shutter_s=100e-9, hot_fraction=0)
    result = kx.dcr(ds).compute()
    empty = truth.hits.values == 0
    assert 0.5 < empty.mean() < 1
    assert (result.dcr_lower.values[empty] == 0).all()
    np.testing.assert_allclose(result.dcr_upper.values[empty], 1.841 / (4000 * 100e-9), rtol=1e-3)
    assert not result.hot.any()


def test_where_leaves_frames_out_and_does_not_bias_the_rate(tmp_path):
    ds, _ = simulated(tmp_path, program="S0C", light=0.1)
    some = kx.dcr(ds.where(ds.frame_in_file < 500))
    assert (some.n_frames == 1000).all()
    assert float(some.mean_dcr) == pytest.approx(float(kx.dcr(ds).mean_dcr), rel=0.02)


def test_leading_idle_frames_are_no_live_time_unless_all_frames_are_called_valid(tmp_path):
    ds, truth = simulated(tmp_path, program="S0C", nframes=800, idle_frames=152, light=0.1)
    everything = ds.assign_coords(valid=True)
    default, kept, dropped = dask.compute(kx.dcr(ds), kx.dcr(everything), kx.dcr(everything, drop_idle=True))
    assert default.idle_frames_left_out == kept.idle_frames == dropped.idle_frames == 304
    np.testing.assert_allclose(kept.dcr, truth.hits / (1600 * 8e-6))
    for result in (default, dropped):
        np.testing.assert_allclose(result.dcr, truth.hits / (1296 * 8e-6))
    assert dropped.drop_idle
    assert not kept.drop_idle


@pytest.mark.parametrize("options", [{}, {"coords": "minimal", "compat": "override"}])
def test_mixed_settings_are_refused(tmp_path, options):
    runs = [simulated(tmp_path, prefix=f"s{us}", shutter_s=us * 1e-6, nframes=10)[0] for us in (1, 2)]
    with pytest.raises(kx.KelpieError, match="mixed settings: shutter_s"):
        kx.dcr(xr.concat(runs, "frame", **({"coords": "different", "compat": "equals"} | options)))


def test_fractions_are_refused(tmp_path):
    ds, _ = simulated(tmp_path, program="S0C", nframes=50)
    with pytest.raises(kx.KelpieError, match="fractions"):
        kx.hitmap(ds.assign(photon_counts=ds.photon_counts / 2)).compute()


@pytest.fixture(scope="module")
def crosstalk_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crosstalk")
    both = simulated(folder, program="coincS0S3", crosstalk=0.05, nframes=9000, shutter_s=4e-6)
    return (
        both,
        simulated(folder, program="ORS0S3", nframes=3000),
        simulated(folder, program="ORS0S1", nframes=9),
    )


def test_crosstalk_normalises_each_run_by_its_own_exposure(crosstalk_runs):
    (both, both_truth), (either, either_truth), _ = crosstalk_runs
    result = kx.crosstalk(both=both, either=either).compute()
    exposures = (6000 * 8e-6) / (18_000 * 4e-6)
    expected = both_truth.hits / either_truth.hits.where(either_truth.hits > 0) * exposures
    np.testing.assert_allclose(result.crosstalk_uncorrected, expected)
    good = either_truth.hits <= 10 * either_truth.hits.median()
    pooled = both_truth.hits.where(good).sum() / either_truth.hits.where(good).sum() * exposures
    assert float(result.pooled_crosstalk_uncorrected) == pytest.approx(float(pooled))
    assert abs(result.pooled_crosstalk - 0.05) < 3 * result.pooled_crosstalk_error
    assert result.sizes["file"] == 4


def test_crosstalk_without_shutters_uses_frames_and_says_so(crosstalk_runs):
    (both, _), (either, _), _ = crosstalk_runs
    result = kx.crosstalk(both=both.assign_coords(shutter_s=np.nan), either=either.assign_coords(shutter_s=0))
    known = kx.crosstalk(both=both, either=either)
    np.testing.assert_allclose(result.crosstalk_uncorrected * 2, known.crosstalk_uncorrected)
    assert "Neither shutter" in result.attrs["notes"]


def test_crosstalk_refuses_runs_that_are_no_pair(crosstalk_runs):
    (both, _), (either, _), (other_direction, _) = crosstalk_runs
    for top, bottom, cause in (
        (either, both, "no cross-talk pair"),
        (both, other_direction, "no cross-talk pair"),
        (both, either.assign_coords(shutter_s=np.nan), "only one"),
        (both, either.assign_coords(bias_voltage_v=19), "bias"),
        (both, either.isel(row=slice(4)), "different pixels"),
    ):
        with pytest.raises(kx.KelpieError, match=cause):
            kx.crosstalk(both=top, either=bottom)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return simulated(tmp_path_factory.mktemp("pairs"), light=0.1, pairs_per_frame=2, nframes=300)[0]


def test_code_axis_never_depends_on_the_data(pairs):
    assert kx.code_histogram(pairs).sizes["code"] == 8181
    assert 1400 < kx.code_histogram(pairs.assign_coords(clock_period_s=1e-7)).sizes["code"] < 1500
    for ds in (pairs, pairs.compute()):
        cut = kx.code_histogram(ds, max_code=700)
        np.testing.assert_array_equal(cut.outside, (pairs.time_series > 700).sum("frame"))


def test_background_and_residual_follow_their_formulas(pairs):
    result = kx.coincidences(pairs, A, B, max_lag=5, bin_s=5e-9).compute()
    counts = result.counts.values
    scale = (600 / (600 - 2 * np.arange(1, 6)))[:, None, None]
    np.testing.assert_allclose(result.residual, counts[0] - (scale * counts[1:]).mean(axis=0), atol=1e-12)
    np.testing.assert_allclose(result.residual_error**2, counts[0] + (scale**2 * counts[1:]).sum(axis=0) / 25)


def test_a_huge_histogram_is_writable_and_changes_nothing_else(pairs, monkeypatch):
    expected = kx.coincidences(pairs, A, B).compute()
    monkeypatch.setattr("kelpiex._engine.graph.LARGE_BYTES", 1000)
    for lazy in (kx.coincidences(pairs, A, B), kx.coincidences(pairs, A, B).persist()):
        for _ in range(2):
            result = lazy.compute()
            xr.testing.assert_identical(result, expected)
            result.counts.values[0] = 7


def test_lags_without_frames_do_not_dilute_the_background(pairs):
    result = kx.coincidences(pairs.isel(frame=slice(None, None, 2)), A, B, max_lag=2, bin_s=5e-9).compute()
    np.testing.assert_allclose(result.background, result.counts.sel(lag=2) * 300 / 298)
    assert kx.coincidences(pairs, A, B, max_lag=0).residual.isnull().all()


def test_bins_hold_an_odd_number_of_codes_with_zero_at_a_centre(pairs):
    default = kx.coincidences(pairs, A, B)
    np.testing.assert_allclose(default.delta, 74.9 * np.arange(-1335, 1336))
    wide = kx.coincidences(pairs, A, B, bin_s=200e-12, window_s=1e-9)
    np.testing.assert_allclose(wide.delta, 3 * 74.9 * np.arange(-4, 5))
    assert "224.7 ps" in wide.attrs["notes"]


@pytest.mark.parametrize(
    ("a", "b", "options", "cause"),
    [
        ([(0, 32)], B, {}, r"\(0, 32\), which is no pixel"),
        ([(-1, 3)], B, {}, "no pixel"),
        ((1, 2), B, {}, "not a list of pixels"),
        ([], B, {}, "at least one"),
        (A, A, {}, "in both a and b"),
        (A + A, B, {}, "twice"),
        (A, B, {"pairing": "one_to_one"}, "as many"),
        (A, B, {"pairing": "1v1"}, "one_to_one"),
        (A, B, {"wrap": True}, "clock_period_s"),
        (A, B, {"window_s": 100}, "seconds"),
        (A, B, {"max_lag": -1}, "max_lag"),
    ],
)
def test_coincidences_refuse_what_cannot_be_meant(pairs, a, b, options, cause):
    with pytest.raises(kx.KelpieError, match=cause):
        kx.coincidences(pairs, a, b, **options)


def test_wrapping_at_a_clock_that_the_codes_contradict_is_refused(pairs):
    with pytest.raises(
        kx.KelpieError, match=r"contradicts its clock_period_s: the codes reach about 10\d ns"
    ):
        kx.coincidences(pairs.assign_coords(clock_period_s=20e-9), A, B, wrap=True).compute()


def test_a_frame_held_twice_is_refused(pairs):
    with pytest.raises(kx.KelpieError, match="twice"):
        kx.coincidences(xr.concat([pairs, pairs], "frame"), A, B).compute()


def test_timing_analyses_refuse_counts(crosstalk_runs):
    with pytest.raises(kx.KelpieError, match="needs timestamps"):
        kx.code_histogram(crosstalk_runs[0][0])


def test_analyse_picks_what_suits_and_equals_the_single_calls(pairs):
    results = kx.analyse(pairs, a=A, b=B, max_lag=2).compute()
    assert list(results) == ["hitmap", "dcr", "code_histogram", "coincidences", "quality"]
    xr.testing.assert_identical(results["dcr"].to_dataset(), kx.dcr(pairs).compute())
    xr.testing.assert_identical(
        results["coincidences"].to_dataset(), kx.coincidences(pairs, A, B, max_lag=2).compute()
    )
    assert "dcr" not in kx.analyse(pairs.assign_coords(shutter_s=np.nan))


def test_requests_that_cannot_fit_are_refused_at_once(pairs, tmp_path):
    sensor = [(row, col) for row in range(32) for col in range(32)]
    with pytest.raises(kx.KelpieError, match=r"1,048,576 pairs.*needs [\d,.]+ GB.*window_s"):
        kx.coincidences(pairs, sensor, sensor, window_s=600e-9)
    with open(tmp_path / "big_S0C1.bin", "wb") as stream:
        stream.truncate(2048 * 2**20)  # sparse
    for number in range(2, 2001):
        (tmp_path / f"big_S0C{number}.bin").symlink_to(tmp_path / "big_S0C1.bin")
    ds = xr.open_dataset(tmp_path, engine="kelpie", nframes=2**20)
    for load in (ds.load, ds.photon_counts.load, ds.photon_counts.sum):
        with pytest.raises(kx.KelpieError, match=r"big_S0C.*needs 4,295.0 GB.*chunks"):
            load()
