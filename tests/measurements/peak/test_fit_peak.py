import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from tests.support.stored import version_1
from tests.support.timing_data import reloaded, run_of

CODE_PS = 74.9


def run_with(n_true, *, sigmas=(8,), centre=20, occupancy=0.2, n_frames=100_000, seed=0):
    """Pixels (0, 0) and (0, 1) share `n_true` pairs; (0, 2) shares none. Lengths are in codes."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(1, 1336, (1, 3, n_frames)) * (rng.random((1, 3, n_frames)) < occupancy)
    frames = rng.choice(n_frames, n_true, replace=False)
    codes[0, 0, frames] = rng.integers(1, 1336, n_true)
    delta = np.rint(rng.normal(centre, rng.choice(sigmas, n_true))).astype(int)
    codes[0, 1, frames] = (codes[0, 0, frames] + delta - 1) % 1335 + 1
    return run_of(codes)


def histogram(run, b=((0, 1),), **options):
    return kx.coincidences(run, [(0, 0)], b, **options).compute()


def assert_near(fit, **truth):
    for name, value in truth.items():
        # These rings are ideal, so the counting noise alone must cover the truth.
        error = np.sqrt(float(fit[f"{name}_error"] ** 2 - fit.get(f"{name}_systematic", 0) ** 2))
        assert abs(float(fit[name]) - value) < 4 * error < 0.5 * abs(value), name


@pytest.fixture(scope="module")
def run():
    return run_with(2000)


@pytest.mark.parametrize("background", ["measured", "triangle"])
@pytest.mark.parametrize(
    "options", [{}, {"wrap": True}, {"bin_s": 5 * 74.9e-12}, {"window_s": 15e-9, "max_lag": 1}]
)
def test_the_planted_peak_is_recovered(run, background, options):
    fit = kx.fit_peak(histogram(run, **options), background=background)
    sigma = 8 * CODE_PS
    assert_near(fit, centre=20 * CODE_PS, sigma=sigma, fwhm=2.355 * sigma, area=2000, n_coincidences=2000)
    assert fit.peak_found
    assert fit.p_value > 1e-3
    assert fit.notes == histogram(run.isel(frame=slice(9)), **options).notes
    assert float((fit.model - fit.background).sum()) == pytest.approx(float(fit.area))


def test_the_background_scale_shows_displaced_accidentals():
    fit = kx.fit_peak(histogram(run_with(20_000), wrap=True))
    assert_near(fit, background_scale=0.8 * 0.2**2 / 0.36**2, n_coincidences=20_000)


def test_counts_in_a_stated_window_need_no_peak_model(run):
    result = histogram(run, wrap=True)
    fit = kx.fit_peak(result, window_s=3e-9, centre_s=1.5e-9)
    inside = abs(result.delta - 1500) <= 3000
    accidentals = 98_000 * 0.2**2 * int(inside.sum()) / 1335
    assert_near(
        fit, car=2000 / accidentals, n_coincidences=int(result.counts[0, 0][inside].sum()) - accidentals
    )
    assert float(fit.window_stop - fit.window_start) == pytest.approx(int(inside.sum()) * CODE_PS)

    nothing = kx.fit_peak(histogram(run, [(0, 2)]), window_s=3e-9)
    assert not nothing.peak_found
    assert abs(nothing.n_coincidences) < 4 * nothing.n_coincidences_error


def test_two_gaussians_describe_tails_that_one_cannot(run):
    result = histogram(run_with(10_000, sigmas=(4, 4, 4, 20)))
    gaussian = kx.fit_peak(result, tails=False)
    assert gaussian.p_value < 1e-4
    fit = kx.fit_peak(result, n_gaussians=2)
    assert_near(fit, sigma=4 * CODE_PS, sigma_wide=20 * CODE_PS, wide_share=0.25, n_coincidences=10_000)
    x = np.linspace(0, 30, 30_001)
    shape = 0.75 / 4 * np.exp(-(x**2) / 32) + 0.25 / 20 * np.exp(-(x**2) / 800)
    for each in (fit, gaussian, kx.fit_peak(result)):
        assert_near(each, fwhm=2 * CODE_PS * x[shape >= shape[0] / 2].max(), n_coincidences=10_000)
    assert fit.fwhm_uncorrected > 1.1 * fit.fwhm
    assert fit.p_value > 1e-3

    single = kx.fit_peak(histogram(run), n_gaussians=2)
    assert np.isnan(single.sigma_wide)
    assert "no second Gaussian" in single.nan_reason.item()


@pytest.mark.slow
@pytest.mark.parametrize("occupancy", [0, 0.005, 0.05, 0.6])
def test_without_a_peak_it_says_so(occupancy):
    for seed in range(5):
        fit = kx.fit_peak(histogram(run_with(0, occupancy=occupancy, n_frames=40_000, seed=seed)))
        assert not fit.peak_found
        assert fit[["centre", "sigma", "fwhm"]].to_dataarray().isnull().all()
        assert abs(fit.n_coincidences) < 3.5 * fit.n_coincidences_error
        assert "No peak" in fit.nan_reason.item()


@pytest.mark.parametrize("occupancy", [0.15, 0.5, 0.9])
def test_the_comb_of_equal_rings_is_no_peak(tmp_path, occupancy):
    np.save(tmp_path / "equal.npy", np.full((32, 32, 8), CODE_PS))
    result = histogram(
        run_with(0, occupancy=occupancy), calibration=kx.load_calibration(tmp_path / "equal.npy")
    )
    assert not kx.fit_peak(result).peak_found


@pytest.mark.parametrize("bin_s", [2e-12, 10e-12])
def test_the_fit_does_not_settle_on_one_tooth_of_a_comb(tmp_path, bin_s):
    np.save(tmp_path / "equal.npy", np.full((32, 32, 8), CODE_PS))
    options = {"calibration": kx.load_calibration(tmp_path / "equal.npy"), "bin_s": bin_s, "window_s": 20e-9}
    fit = kx.fit_peak(histogram(run_with(400, sigmas=(0.8,), occupancy=0.1), **options))
    assert_near(fit, sigma=np.sqrt(0.8**2 + 1 / 12) * CODE_PS, n_coincidences=400)


@pytest.mark.parametrize("window_s", [50e-9, None])  # the whole period adds pairs across a clock edge
def test_a_peak_without_accidentals_is_fitted(window_s):
    fit = kx.fit_peak(histogram(run_with(150, occupancy=0), window_s=window_s))
    assert_near(fit, centre=20 * CODE_PS, sigma=8 * CODE_PS, n_coincidences=150)


def test_a_peak_that_the_bins_or_the_window_hide_gets_no_width(run):
    narrow = kx.fit_peak(histogram(run_with(2000, sigmas=(0,))))
    assert float(narrow.centre) == pytest.approx(20 * CODE_PS, abs=CODE_PS / 2)
    assert np.isnan(narrow.sigma)
    assert "narrower than the bins" in narrow.nan_reason.item()
    cut = kx.fit_peak(histogram(run, window_s=1.6e-9))
    assert not cut.peak_found
    assert np.isnan(cut.n_coincidences)
    assert "Widen" in cut.nan_reason.item()


def test_per_pair_fits_go_on_past_empty_and_masked_pairs(run, tmp_path):
    wider = xr.concat([run, run.isel(col=[1]).assign_coords(col=[3])], "col")
    result = histogram(kx.mask_pixels(wider, [(0, 3)]), [(0, 1), (0, 2), (0, 3)])
    fit = kx.fit_peak(reloaded(result, tmp_path), per_pair=True, n_gaussians=2)
    assert fit.peak_found.values.tolist() == [True, False, False]
    assert fit.sigma[0] == kx.fit_peak(result.isel(pair=0)).sigma
    np.testing.assert_array_equal(fit.counts, result.counts[0])
    pooled = kx.fit_peak(result)
    assert "1 of 3 pairs have no frames" in pooled.notes
    for each in (fit, pooled):
        xr.testing.assert_identical(reloaded(each, tmp_path).to_dataset(), each)


def test_without_lags_only_the_triangle_serves(run):
    result = histogram(run, max_lag=0)
    with pytest.raises(kx.KelpieError, match="triangle"):
        kx.fit_peak(result)
    assert_near(kx.fit_peak(result, background="triangle"), sigma=8 * CODE_PS, n_coincidences=2000)
    with pytest.raises(kx.KelpieError, match="needs the clock"):
        kx.fit_peak(histogram(run.drop_vars("clock_period_s")), background="triangle")


@pytest.mark.parametrize("background", ["measured", "triangle"])
def test_a_wrong_clock_gives_no_fit(background):
    fit = kx.fit_peak(histogram(run_with(2000).assign_coords(clock_period_s=500e-9)), background=background)
    assert np.isnan([fit.sigma, fit.n_coincidences, fit.car]).all()
    assert "Correct clock_period_s" in fit.nan_reason.item()


def test_the_triangle_of_a_wrong_shutter_is_refused():
    with pytest.raises(kx.KelpieError, match="shutter_s"):
        kx.fit_peak(histogram(run_with(0).assign_coords(shutter_s=20e-9)), background="triangle")


def test_bad_input_is_refused(run):
    result = histogram(run)
    for options in (
        {"n_gaussians": 3},
        {"background": "flat"},
        {"window_s": 3},
        {"min_significance": np.nan},
    ):
        with pytest.raises(kx.KelpieError, match=next(iter(options))):
            kx.fit_peak(result, **options)
    for cut in ({"lag": slice(1, None)}, {"delta": slice(0, None, 2)}, {"lag": 0}, {"delta": slice(3)}):
        with pytest.raises(kx.KelpieError, match=r"lost|bins"):
            kx.fit_peak(result.isel(cut))
    with pytest.raises(kx.KelpieError, match="result of coincidences"):
        kx.fit_peak(run)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize(("codes", "window_s"), [(1, 5e-9), (3, 20e-9), (7, 0), (11, 49e-9)])
def test_rebinning_equals_binning_afresh(run, tmp_path, wrap, codes, window_s):
    options = {"bin_s": codes * 74.9e-12, "window_s": window_s}
    rebinned = reloaded(kx.rebin(histogram(run, wrap=wrap), **options), tmp_path)
    xr.testing.assert_allclose(rebinned.to_dataset(), histogram(run, wrap=wrap, **options))


def test_rebinning_keeps_a_whole_wrapped_period(run):
    options = {"bin_s": 13 * 74.9e-12}
    xr.testing.assert_allclose(
        kx.rebin(histogram(run, wrap=True), **options), histogram(run, wrap=True, **options)
    )


def test_rebinning_splits_no_bin_and_invents_no_window(run):
    result = histogram(run, window_s=10e-9)
    rebinned = kx.rebin(result, bin_s=320e-12)
    assert "nearest odd number of old bins, 5" in rebinned.notes
    np.testing.assert_array_equal(
        rebinned.counts.sum("delta") + rebinned.outside, result.counts.sum("delta") + result.outside
    )
    for options, message in (
        ({"bin_s": 1e-11}, "split"),
        ({"window_s": 2e-8}, "grow"),
        ({"bin_s": 1e-6}, "no whole bin"),
    ):
        with pytest.raises(kx.KelpieError, match=message):
            kx.rebin(result, **options)


@pytest.mark.slow
def test_fits_of_version_1_agree_with_a_fresh_one(tmp_path):
    old = kx.load(version_1(tmp_path) / "campaign-v1/pairs/SPDC_ORT.h5")
    fresh, fit, source = kx.fit_peak(old["coincidences"]), old["fit_peak"], old["pair_statistics"]
    for name in ("centre", "fwhm", "n_coincidences", "n_coincidences_corrected", "car"):
        assert abs(fit[name] - fresh[name]) < fresh[f"{name}_error"], name
    assert np.isnan([fit.jitter_per_detector, source.efficiency_a]).all()
    # Version 1 stopped iterating its first-photon correction 1e-4 short of the solution.
    assert source.efficiency_a_lower == pytest.approx(float(source.efficiency_a_uncorrected), rel=2e-4)
    assert source.pair_rate == pytest.approx(float(source.pair_rate_uncorrected), rel=2e-4)
    assert source.pair_rate_error > source.pair_rate_error_uncorrected
