from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from tests.support.photons import record
from tests.support.timing_data import PERIOD_S, code_density, reloaded, run_of, true_times


def calibrate(histogram, **options):
    return kx.calibrate_tdc(histogram, **{"clock_period_s": PERIOD_S} | options)


@pytest.fixture(scope="module")
def real(real_code_density):
    return xr.Dataset({"code_counts": (("row", "col", "code"), np.load(real_code_density)["counts"])})


@pytest.fixture(scope="module")
def shipped_table():
    dapkel = pytest.importorskip("dapkel")
    return Path(dapkel.__file__).parent / "params" / "calibration_data" / "D0_M0_TDC_LUT_SPAD0_S0.npy"


@pytest.fixture(scope="module")
def flat():
    return code_density(30_000)


def test_dense_model_of_real_data_equals_dapkels_table(real, shipped_table):
    np.testing.assert_allclose(
        calibrate(real, model="dense", order="reference").code_time, np.load(shipped_table), rtol=0, atol=1e-6
    )


def test_tap_model_of_real_data(real):
    calibration = calibrate(real)
    assert float(calibration.lap.mean()) == pytest.approx(599.35, abs=0.3)
    assert float(calibration.lap.std() / calibration.lap.mean()) == pytest.approx(0.0117, abs=5e-5)
    widths = [75.7, 82.6, 68.8, 76.4, 74.9, 74.8, 76.5, 69.5]
    np.testing.assert_allclose(calibration.tap_width.mean(["row", "col"]), widths, atol=0.1)
    assert calibration.favoured_order == "linear"
    assert calibration.order == "linear"
    assert "favours linear" in calibrate(real, order="reference").notes
    assert not calibration.dead.any()


def test_dapkels_table_reordered_equals_the_linear_dense_model(real, shipped_table):
    loaded = kx.load_calibration(shipped_table, order="linear")
    assert loaded.clock_period_s == PERIOD_S
    assert loaded.favoured_order == "linear"
    np.testing.assert_allclose(
        loaded.code_time, calibrate(real, model="dense", order="linear").code_time, atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("order", ["reference", "linear"])
@pytest.mark.parametrize("period_s", [20e-9, 100e-9, 500e-9])
def test_taps_recover_the_true_times_and_order(order, period_s):
    histogram, widths = code_density(int(period_s * 4e11), order=order, period_s=period_s)
    calibration = calibrate(histogram, clock_period_s=period_s)
    n_codes = calibration.sizes["code"]
    errors = calibration.code_time.values.reshape(36, -1) - [
        true_times(w, n_codes, order) for w in widths.reshape(-1, 8)
    ]
    assert np.sqrt((errors**2).mean()) < 25
    assert abs(errors.mean()) < 8
    assert calibration.favoured_order == calibration.order == order
    assert calibration.notes == ""


def test_order_is_undecided_when_the_edge_cannot_tell():
    counts = np.zeros((4, 4, 1400), int)
    counts[..., 1:1337] = np.random.default_rng(0).poisson(500, (4, 4, 1336))  # ends with a group of four
    bare = xr.Dataset({"code_counts": (("row", "col", "code"), counts)})
    assert calibrate(bare).favoured_order == "undecided"
    with pytest.warns(kx.KelpieWarning, match="full up to the last code"):
        assert calibrate(bare.isel(code=slice(1335))).favoured_order == "undecided"
    with pytest.warns(kx.KelpieWarning, match="full up to the last code"):
        cut = calibrate(bare.isel(code=slice(1310)))
    assert (abs(cut.code_time - calibrate(bare).code_time).max("code") < 1.1 * cut.code_time_error).all()
    assert calibrate(code_density(150, side=2, order="linear")[0]).favoured_order == "undecided"


@pytest.mark.parametrize("hits", [2000, 30_000])
def test_the_figures_for_a_data_sheet_hold_no_counting_noise(hits):
    histogram, widths = code_density(hits, side=12)
    calibration, code_ps = calibrate(histogram), widths.mean(axis=-1)
    truths = {
        "mean_code_width": code_ps.mean(),
        "lap_spread": code_ps.std() / code_ps.mean(),
        "rms_dnl": np.std(widths / code_ps[..., None]),
    }
    for name, truth in truths.items():
        assert abs(calibration[name] - truth) < 3 * calibration[f"{name}_error"] < 0.1 * truth, name


def test_a_code_axis_cut_before_the_edge_gives_no_times(flat):
    with pytest.raises(kx.KelpieError, match="code axis is cut"):
        calibrate(flat[0].isel(code=slice(1320)))
    whole, cut = calibrate(flat[0]), calibrate(flat[0].isel(code=slice(1350)))
    assert "are dead: the code axis is cut" in cut.notes
    xr.testing.assert_allclose(cut.lap, whole.lap.where(~cut.dead))


@pytest.mark.parametrize("order", ["reference", "linear"])
def test_a_simulated_run_names_its_order(tmp_path, order):
    truth = kx.simulate(tmp_path, n_files=1, nframes=4000, light=0.25, order=order, tail=False)
    calibration = calibrate(kx.open_run(tmp_path))
    assert calibration.favoured_order == order
    assert not calibration.dead.any()
    assert float((calibration.lap / truth.tap_width.sum("tap")).std()) < 0.003
    assert "Take more frames" in calibration.notes
    assert calibration.file_frames.values.tolist() == [4000]


def test_dense_times_dnl_and_inl_follow_their_formulas(flat):
    calibration = calibrate(flat[0], model="dense").isel(row=1, col=2)
    counts = flat[0].code_counts.values[1, 2]
    for code in (1, 2, 700, 1250):
        assert float(calibration.code_time[code]) == pytest.approx(
            1e5 * (counts[:code].sum() + counts[code] / 2) / counts.sum()
        )
    n = int(calibration.dnl.count())
    assert 0 < np.flatnonzero(counts).max() - n < 26
    dnl = counts[1 : n + 1] / counts[1 : n + 1].mean() - 1
    np.testing.assert_allclose(calibration.dnl_uncorrected[1 : n + 1], dnl, atol=1e-12)
    np.testing.assert_allclose(calibration.inl_uncorrected[1 : n + 1], dnl.cumsum(), atol=1e-9)


def test_bad_pixels_are_dead_and_named(flat):
    histogram = flat[0].copy(deep=True)
    counts = histogram.code_counts.values
    counts[0, :2] = 0
    counts[0, 1, 40] = 10**7
    counts[0, 2, :600] *= 2
    counts[0, 3, 700:] = 0
    calibration = calibrate(histogram)
    assert np.argwhere(calibration.dead.values).tolist() == [[0, 0], [0, 1], [0, 2], [0, 3]]
    assert calibration.code_time[0, :4].isnull().all()
    for cause in ("under 100 hits", "never stopped", "not flat", "do not span"):
        assert cause in calibration.notes


def test_stray_hits_far_past_the_edge_change_no_lap(flat):
    histogram = flat[0].pad(code=(0, 3000), constant_values=0)
    histogram.code_counts[..., 4000] = 100
    np.testing.assert_allclose(calibrate(histogram).lap, calibrate(flat[0]).lap, rtol=1e-4)


@pytest.mark.parametrize("model", ["taps", "dense"])
@pytest.mark.parametrize(
    ("phases", "cause"),
    [
        (lambda rng, n: rng.uniform(0, 1.5, n) % 1, "a step"),
        (lambda rng, n: rng.uniform(0, 10.3, n) % 1, "a step"),
        (lambda rng, n: rng.exponential(10, n) % 1, "pile-up"),
        (lambda rng, n: rng.exponential(0.3, n) % 1, "pile-up"),
        (
            lambda rng, n: np.where(rng.random(n) < 0.2, rng.normal(0.5, 0.01, n), rng.random(n)),
            "follows the clock",
        ),
    ],
)
def test_a_histogram_that_is_not_flat_is_refused(model, phases, cause):
    with pytest.raises(kx.KelpieError, match=f"not flat.*{cause}"):
        calibrate(code_density(30_000, side=4, phases=phases)[0], model=model)


def test_taps_correct_a_slight_step_that_dense_refuses():
    histogram, widths = code_density(150_000, phases=lambda rng, n: rng.uniform(0, 60.5, n) % 1)
    calibration = calibrate(histogram)
    assert "a step" in calibration.notes
    np.testing.assert_allclose(calibration.lap, widths.sum(axis=-1), rtol=5e-4)
    with pytest.raises(kx.KelpieError, match="model='taps'"):
        calibrate(histogram, model="dense")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"clock_period_s": 500e-9}, "contradicts"),
        (None, {"clock_period_s": 20e-9}, "contradicts"),
        (None, {"clock_period_s": None}, "needs the clock.*reach about"),
        (None, {"clock_period_s": 100}, "seconds"),
        (None, {"model": "spline"}, "model is"),
        (None, {"order": "gray"}, "order is"),
        (lambda h: h * 0, {}, "no pixel has"),
        (lambda h: h / 7, {}, "whole numbers"),
        (lambda h: h.isel(row=0), {}, "dims"),
        (lambda h: h.assign_coords(code=h.code).isel(code=slice(0, None, 2)), {}, "code axis"),
        (lambda h: h.assign_coords(shutter_s=50e-9), {}, "shutter is shorter"),
        (lambda h: 100 * h.where(h.code == 9, 0), {}, "never stopped"),
        (lambda h: h.rename(code_counts="other"), {}, "needs a run"),
    ],
)
def test_bad_input_is_refused(flat, change, options, message):
    with pytest.raises(kx.KelpieError, match=message):
        calibrate(change(flat[0]) if change else flat[0], **options)


def test_empty_frames_at_code_0_are_left_out(flat):
    calibration = calibrate(flat[0].where(flat[0].code > 0, 10**6), model="dense")
    xr.testing.assert_equal(calibration.code_time, calibrate(flat[0], model="dense").code_time)
    assert "code 0" in calibration.notes


def test_the_stated_clock_replaces_that_of_the_run():
    run = run_of(np.random.default_rng(0).integers(1, 1336, (2, 2, 5000)), clock_period_s=20e-9)
    assert float(calibrate(run).lap.mean()) == pytest.approx(8e5 / 1335, abs=1)
    with pytest.raises(kx.KelpieError, match="clock that was used"):
        kx.calibrate_tdc(run)


def test_a_histogram_cut_by_max_code_is_refused():
    run = run_of(np.random.default_rng(0).integers(1, 1336, (2, 2, 5000)))
    with pytest.raises(kx.KelpieError, match="max_code"):
        kx.calibrate_tdc(kx.code_histogram(run, max_code=1290))


@pytest.mark.parametrize("model", ["taps", "dense"])
def test_calibrations_survive_saving(tmp_path, model):
    histogram = kx.code_histogram(run_of(np.random.default_rng(0).integers(1, 1336, (2, 2, 5000))))
    calibration = kx.calibrate_tdc(histogram, model=model)
    xr.testing.assert_identical(kx.calibrate_tdc(reloaded(histogram, tmp_path), model=model), calibration)
    kx.save(tmp_path / "tdc.h5", calibration)
    xr.testing.assert_identical(kx.load_calibration(tmp_path / "tdc.h5"), calibration)
    with pytest.raises(kx.KelpieError, match="0 calibrations"):
        kx.load_calibration(tmp_path / "saved0.h5")
    with pytest.raises(kx.KelpieError, match="reference order"):
        kx.load_calibration(tmp_path / "tdc.h5", order="linear")


def test_dense_fits_one_clock_and_taps_any(tmp_path, flat):
    histogram, widths = flat
    codes = np.zeros((1, 2, 2), int)
    codes[0, :, 0] = 1500, 6000
    slow = run_of(codes, clock_period_s=500e-9)
    result = kx.coincidences(slow, [(0, 0)], [(0, 1)], calibration=calibrate(histogram), max_lag=0)
    expected = true_times(widths[0, 1], 6001)[6000] - true_times(widths[0, 0], 6001)[1500]
    assert float(result.counts[0, 0].compute().idxmax()) == pytest.approx(expected, rel=1e-3)
    dense = calibrate(histogram, model="dense")
    with pytest.raises(kx.KelpieError, match="fits 100 ns only"):
        kx.coincidences(slow, [(0, 0)], [(0, 1)], calibration=dense)
    kx.save(tmp_path / "dense.h5", dense)
    with pytest.raises(kx.KelpieError, match="not 500 ns"):
        kx.load_calibration(tmp_path / "dense.h5", clock_period_s=500e-9)


@pytest.mark.parametrize("order", ["reference", "linear"])
def test_a_table_of_tap_widths_loads(tmp_path, order):
    widths = np.random.default_rng(0).normal(75, 4, (32, 32, 8))
    widths[3, 4] = 0
    np.save(tmp_path / "taps.npy", widths)
    calibration = reloaded(kx.load_calibration(tmp_path / "taps.npy", order=order), tmp_path)
    np.testing.assert_allclose(calibration["code_time"][5, 6, :100], true_times(widths[5, 6], 100, order))
    assert np.argwhere(calibration["dead"].values).tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.array([{"a": 1}], object), "no array of numbers"),
        (np.ones((32, 32)), "shape"),
        (np.full((32, 32, 8), 0.075), "in ps"),
        (np.zeros((32, 32, 100)), "no times"),
        (np.broadcast_to(np.arange(300.0)[::-1], (32, 32, 300)), "must rise"),
        (np.broadcast_to(np.linspace(0, 1e5, 270), (32, 32, 270)), "wrong clock"),
    ],
)
def test_bad_tables_are_refused(tmp_path, table, message):
    np.save(tmp_path / "table.npy", table)
    with pytest.raises(kx.KelpieError, match=f"table.npy.*{message}"):
        kx.load_calibration(tmp_path / "table.npy")


@pytest.mark.parametrize("name", ["table.npy", "table.h5"])
def test_missing_and_damaged_files_are_refused(tmp_path, name):
    with pytest.raises(kx.KelpieError, match="Cannot read"):
        kx.load_calibration(tmp_path / name)
    np.save(tmp_path / "whole.npy", np.full((32, 32, 8), 75.0))
    for size in (0, 20, 1000):
        (tmp_path / name).write_bytes((tmp_path / "whole.npy").read_bytes()[:size])
        with pytest.raises(kx.KelpieError, match="damaged"):
            kx.load_calibration(tmp_path / name)


@pytest.mark.parametrize("model", ["taps", "dense"])
def test_average_is_the_mean_of_the_living(tmp_path, flat, model):
    other = code_density(30_000, seed=1)[0].isel(code=slice(1450))
    other.code_counts[0, 0] = 0
    one, two = calibrate(flat[0], model=model), calibrate(other, model=model)
    mean = reloaded(kx.average_calibrations([one, reloaded(two, tmp_path)]), tmp_path)
    np.testing.assert_allclose(mean["code_time"][1:, :, :1450], ((one.code_time + two.code_time) / 2)[1:])
    np.testing.assert_allclose(mean["code_time"][0, 0], one.code_time[0, 0])
    of_mean = np.hypot(one.code_time_error, two.code_time_error) / 2
    np.testing.assert_allclose(mean["code_time_error"], of_mean.fillna(one.code_time_error))
    assert "1 pixels are dead in some" in mean.attrs["notes"]
    with pytest.raises(kx.KelpieError, match="order is"):
        kx.average_calibrations([one, calibrate(other, model=model, order="linear")])


@pytest.mark.parametrize("model", ["taps", "dense"])
def test_dnl_and_inl_are_those_of_the_taps_and_not_of_the_counting(model):
    histogram, widths = code_density(10_000)
    calibration = calibrate(histogram, model=model).sel(code=slice(1, 1200))
    true = (widths / widths.mean(axis=-1, keepdims=True) - 1)[..., np.arange(1, 1201) % 8]
    assert 0.8 < float(((calibration.dnl - true) / calibration.dnl_error).std()) < 1.2
    assert float(calibration.dnl.std()) == pytest.approx(true.std(), rel=0.1)
    assert float(calibration.inl.std()) == pytest.approx(true.cumsum(axis=-1).std(), rel=0.1)
    assert calibration.inl_uncorrected.std() > 3


def test_a_code_that_is_truly_wide_shows_in_the_dnl(flat):
    histogram = flat[0].copy(deep=True)
    histogram.code_counts[2, 2, 500] += 70
    assert calibrate(histogram).dnl[2, 2, 500] > 2.5


def lamp(shutter_s, photons, time_reversed=False):
    camera = {"shape": (3, 3), "uneven_taps": True, "clock_period_s": 20e-9, "n_frames": 60_000}
    made = record(photons=photons, shutter_s=shutter_s, time_reversed=time_reversed, **camera)
    return kx.code_histogram(made.ds).compute(), made.tap_widths_ps[:3, :3].reshape(-1, 8)


@pytest.mark.parametrize("model", ["taps", "dense"])
@pytest.mark.parametrize(("shutter_s", "photons"), [(20e-9, 1.0), (30e-9, 0.5), (86e-9, 1.5)])
def test_pile_up_and_the_shutters_step_are_corrected(model, shutter_s, photons):
    histogram, widths = lamp(shutter_s, photons)
    calibration = kx.calibrate_tdc(histogram, model=model, order="reference")
    misses = calibration.code_time.values.reshape(9, -1)[:, :255] - [true_times(w, 255) for w in widths]
    assert abs(misses.mean()) < 60  # uncorrected, a dense table misses by 500 ps and more
    assert calibration.code_time_error.max() < 100
    assert (abs(misses).max(axis=1) < 3 * calibration.code_time_error.values.ravel()).all()


def test_pile_up_shows_the_direction_of_the_codes():
    histogram, widths = lamp(20e-9, 1.0, time_reversed=True)
    with pytest.warns(kx.KelpieWarning, match="time_reversed=True"):
        calibration = kx.calibrate_tdc(histogram)
    np.testing.assert_allclose(calibration.lap.values.ravel(), widths.sum(axis=1), rtol=3e-3)
    stated = kx.calibrate_tdc(histogram.assign_coords(time_reversed=True))
    xr.testing.assert_allclose(stated.lap.variable, calibration.lap.variable)
    assert "time_reversed" not in stated.notes
