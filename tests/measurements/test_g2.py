"""g2 and multiplicity: their counts against plain loops, and their errors against known light."""

import itertools

import numpy as np
import pytest

import kelpiex as kx
from tests.support.photons import Antibunched, Flickering, Pulsed, SinglePhotons, Steady, Thermal, record

A, B = [(0, 0), (0, 2), (1, 1)], [(1, 2), (0, 1), (1, 0)]
GROUPS = {
    "all": ({"a": A, "b": B}, list(itertools.product(A, B))),
    "within": ({"a": A}, list(itertools.permutations(A, 2))),
    "one_to_one": (
        {"a": A, "b": [*A[1:], B[0]], "pairing": "one_to_one"},
        [(A[0], A[1]), (A[1], A[2]), (A[2], B[0])],
    ),
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("g2")
    made = record(
        Pulsed(25e-9, decay_s=2e-9), shape=(2, 3), photons=0.5, n_frames=600, n_files=2, uneven_taps=True
    )
    run = kx.open_run(made.write(folder / "raw"), clock_period_s=100e-9, nframes=300)
    return made, run, kx.load_calibration(made.write_taps(folder / "taps.npy"))


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("pairing", GROUPS)
def test_counts_and_expected_are_those_of_plain_loops(small, pairing, calibrated):
    made, run, calibration = small
    groups, pairs = GROUPS[pairing]
    codes = made.ds.time_series.values.astype(int)
    times, width = codes * 74.9, 5 * 74.9
    if calibrated:
        width = 125
        times = 25 * np.rint(np.take_along_axis(calibration.code_time.values[:2, :3], codes, 2) / 25)
    times = np.where(codes > 0, times, np.nan).reshape(2, 3, 2, 300)
    half = int(30_000 / width)
    edges = width * (np.arange(-half, half + 2) - 0.5)

    def histogram(differences):
        return np.histogram(differences[np.isfinite(differences)], edges)[0]

    counts = [sum(histogram(times[b][:, k:] - times[a][:, : 300 - k]) for a, b in pairs) for k in range(3)]
    expected = sum(histogram(np.subtract.outer(times[b], times[a])) for a, b in pairs) / 600
    near = sum(histogram(times[b] - times[a]) for a, b in pairs if abs(np.subtract(a, b)).max() == 1)
    options = {"calibration": calibration if calibrated else None, "bin_s": width / 1e12, "window_s": 30e-9}
    for ds in (run, made.ds.chunk(frame=170)):
        result = kx.g2(ds, **groups, **options, max_lag=2, crosstalk_radius=1).compute()
        np.testing.assert_array_equal(result.counts, counts)
        np.testing.assert_array_equal(result.block_neighbours.sum("block"), near)
        np.testing.assert_allclose(result.expected, expected, atol=1e-9)
        np.testing.assert_array_equal(result.n_frames, [600, 598, 596])
        np.testing.assert_allclose(
            result.g2_by_lag_uncorrected, np.sum(counts, 1) / expected.sum() * 600 / [600, 598, 596]
        )
    assert result.shutter_periods == pytest.approx(8)


def test_half_the_sensor_against_the_other_half(small):
    made, run, _ = small
    left, right = (
        [(row, col) for row in range(32) for col in cols] for cols in ([0, *range(17, 32)], range(1, 17))
    )
    result = kx.g2(kx.mask_pixels(run, [(1, 1)]), left, right, max_lag=0).compute()
    fired = made.ds.time_series.values > 0
    fired[1, 1] = False
    assert result.counts.sum() == fired[:, 0].sum(0) @ fired[:, 1:].sum((0, 1))
    assert "cross-talk" in result.notes


@pytest.mark.parametrize("pairing", GROUPS)
def test_pooled_files_give_the_result_of_their_run(small, pairing):
    ds, options = small[0].ds, GROUPS[pairing][0] | {"bin_s": 13 * 74.9e-12}
    parts = [kx.g2(ds.isel(frame=frames), **options) for frames in (slice(300), slice(300, None))]
    whole, pooled = kx.g2(ds, **options).compute(), kx.pool(parts)
    for name in whole:
        np.testing.assert_allclose(pooled[name], whole[name], err_msg=name)


def test_results_of_other_pixels_do_not_pool(small):
    with pytest.raises(kx.KelpieError, match="differ in member"):
        kx.pool([kx.g2(small[0].ds, a, B) for a in (A, A[:2])])


def test_frames_that_are_nan_are_not_taken_for_dark_ones():
    ds = record(photons=0.3, n_frames=4000).ds
    result = kx.g2(
        ds.where(ds.frame_in_file % 4 > 0), [(0, 0)], [(0, 1)], max_lag=1, crosstalk_radius=0
    ).compute()
    np.testing.assert_array_equal(result.n_frames, [3000, 2000])
    assert (abs(result.g2_by_lag - 1) < 3 * result.g2_by_lag_error).all()


def in_bin(shape, width_ns=25 * 0.0749):
    """The mean of g2 - 1 over the bin at zero, in a shutter of 100 ns. Two jitters of 60 ps blur it."""
    rng = np.random.default_rng(0)
    delta = rng.uniform(-width_ns / 2, width_ns / 2, 10**5) + rng.normal(0, 0.09, 10**5)
    return float(np.mean(shape(abs(delta))))


ONE_PERIOD = {"shutter_s": 100e-9}
# The light, the keywords of its recording, the bin in codes, and the true g2 at zero and over the window.
LIGHTS = {
    "steady": (Steady(), {}, 25, 1, 1),
    "flickering": (Flickering(0.5, frames=4), {}, 25, 1.25, 1.25),
    "thermal": (Thermal(10e-9), ONE_PERIOD, 25, 1 + in_bin(lambda t: 1 - t / 10), 1 + 0.1 - 0.01 / 3),
    "thermal in 8 periods": (Thermal(10e-9), {}, 25, 1 + in_bin(lambda t: 1 - t / 10) / 8, 1.0125),
    "locked": (Pulsed(12.5e-9), {}, 25, 1, 1),
    "free-running": (Pulsed(12.5e-9, locked=False), {}, 25, 12.5 / 1.8725 / (1 - 1.8725 / 400), 1),
    "single photons": (SinglePhotons(12.5e-9), {"shutter_s": 200e-9}, 25, 1 - 1 / 2, 1 - 1 / 16),
    "antibunched": (
        Antibunched(3e-9),
        ONE_PERIOD,
        25,
        1 - in_bin(lambda t: np.exp(-t / 3)),
        1 - 0.06 + 0.0018,
    ),
}


def pulls_of(light, n_runs):
    """Of 2 photons a frame on 256 pixels, so that few are lost. A dip needs 4 to hold some counts."""
    source, options, codes, at_zero, in_window = LIGHTS[light]
    top, bottom = ([(row, col) for row in rows for col in range(16)] for rows in (range(8), range(8, 16)))
    pulls, options = [], {"photons": (4 if at_zero < 1 else 2) / 256} | options
    for seed in range(n_runs):
        ds = record(source, shape=(16, 16), n_frames=1500, seed=seed, **options).ds
        r = kx.g2(ds, top, bottom, bin_s=codes * 74.9e-12, window_s=102e-9, max_lag=0).compute(
            scheduler="sync"
        )
        pulls.append(
            [(r.g2_zero - at_zero) / r.g2_zero_error, (r.g2_by_lag[0] - in_window) / r.g2_by_lag_error[0]]
        )
    return np.array(pulls)


@pytest.mark.parametrize("light", LIGHTS)
def test_g2_is_that_of_the_light(light):
    assert abs(pulls_of(light, 1)).max() < 3.5


@pytest.mark.slow
@pytest.mark.parametrize("light", [light for light in LIGHTS if light != "thermal in 8 periods"])
def test_pulls(light):
    pulls = pulls_of(light, 100)
    print(f"| {light} | {pulls.mean(axis=0).round(2)} | {pulls.std(axis=0).round(2)} |")
    assert (abs(pulls.mean(axis=0)) < 0.3).all()
    assert ((pulls.std(axis=0) > 0.8) & (pulls.std(axis=0) < 1.25)).all()


def test_slow_flicker_shows_between_frames_and_leaves_g2_whole():
    ds = record(Flickering(0.5, frames=10), shape=(4, 8), photons=0.02, n_frames=20_000).ds
    result = kx.g2(ds, [(row, col) for row in range(4) for col in range(8)], max_lag=12).compute()
    true = 1 + 0.25 * (1 - result.lag / 10).clip(0)
    assert (abs(result.g2_by_lag - true) < 3 * result.g2_by_lag_error + 0.005).all()
    assert result.g2_by_lag_error.max() < 0.03


@pytest.mark.parametrize(
    ("a", "b", "options", "cause"),
    [
        (A, A, {}, "in both a and b"),
        (A, A, {"pairing": "one_to_one"}, "in both a and b"),
        (A, B[:2], {"pairing": "one_to_one"}, "as many"),
        (A + A, B, {}, "twice"),
        (A[:1], None, {}, "no pair"),
        (A, [], {}, "no pair"),
        (A, [(9, 9)], {}, "does not hold"),
        (A, B, {"pairing": "some"}, "pairing is"),
        (A, B, {"bin_s": 5}, "seconds"),
    ],
)
def test_what_cannot_be_meant_is_refused(small, a, b, options, cause):
    with pytest.raises(kx.KelpieError, match=cause):
        kx.g2(small[0].ds, a, b, **options)


def halves(side):
    return [
        [(row, col + first) for row in range(side) for col in range(side // 2)] for first in (0, side // 2)
    ]


def is_near(result, name, truth, share):
    """Within three errors, which are small enough for that to mean something."""
    value, error = (result[each].values.ravel()[0] for each in (name, f"{name}_error"))
    return abs(value - truth) < 3 * error < share * truth


@pytest.mark.parametrize("within", [False, True])
def test_crosstalk_is_no_bunching(within):
    ds, (a, b) = record(shape=(8, 8), photons=0.05, crosstalk=0.02, n_frames=10_000).ds, halves(8)
    result = kx.g2(ds, *([a + b] if within else [a, b]), bin_s=1e-9, max_lag=0).compute()
    assert result.g2_zero_uncorrected > 1.5
    assert is_near(result, "g2_zero", 1, 0.35)
    assert is_near(result, "g2_by_lag", 1, 0.03)


def test_neighbours_alone_give_a_bound():
    result = kx.g2(
        record(photons=0.1, crosstalk=0.02, n_frames=4000).ds, [(0, 0)], [(0, 1)], max_lag=1
    ).compute()
    assert result.g2.isnull().all()
    assert result.g2_zero_upper == result.g2_zero_uncorrected > 10
    assert result.nan_reason.item().startswith("crosstalk")
    assert abs(result.g2_by_lag[1] - 1) < 3 * result.g2_by_lag_error[1]


@pytest.mark.parametrize("gated", [False, True])
def test_photons_that_an_earlier_one_hid_do_not_lower_g2(tmp_path, gated):
    made = record(Flickering(1, frames=2), shape=(8, 8), photons=0.25, n_frames=8000)
    run = kx.gate(kx.open_run(made.write(tmp_path), clock_period_s=1e-7), 0, 40e-9) if gated else made.ds
    result = kx.g2(run, *halves(8), bin_s=5e-9, max_lag=1).compute()
    assert result.g2_by_lag_uncorrected[0] < 1.75
    assert is_near(result, "g2_by_lag", 2, 0.08)
    assert is_near(result, "g2_zero", 2, 0.1)
    assert is_near(result.isel(lag=1), "g2_by_lag", 1.5, 0.08)


def test_pairs_do_not_lower_g2_beside_their_peak():
    made = record(shape=(1, 4), b=[(0, 3)], pairs=0.5, efficiency=(0.3, 0.3), n_frames=200_000)
    result = kx.g2(made.ds, made.a, made.b, bin_s=1e-9, max_lag=0).compute().sel(delta=slice(5e3, 60e3))
    assert result.g2_uncorrected.mean() < 0.8
    assert result.g2.mean() == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("light", ["flickering", "single photons"])
def test_a_dark_run_gives_the_g2_of_the_light(light):
    source, options, codes, at_zero, _ = LIGHTS[light]
    sensor = {"shape": (16, 16), "n_frames": 8000, "dark": 0.02, **options}
    lit, dark = record(source, photons=4 / 256, **sensor).ds, record(seed=1, **sensor).ds
    found, diluted = (
        kx.g2(lit, *halves(16), bin_s=codes * 74.9e-12, max_lag=0, dark=each).compute()
        for each in (dark, None)
    )
    assert is_near(found, "g2_zero", at_zero, 0.4)
    assert not is_near(diluted, "g2_zero", at_zero, 1)
    assert kx.g2(dark, *halves(16), dark=dark).nan_reason.compute().item().startswith("dark")


def test_runs_with_different_masks_pool():
    runs = [
        record(shape=(8, 8), photons=0.1, crosstalk=0.01, n_frames=5000, seed=seed).ds for seed in range(2)
    ]
    runs[1] = kx.mask_pixels(
        runs[1].assign_coords(file_id=runs[1].file_id + 1), [(r, c) for r in range(4) for c in range(8)]
    )
    a, b = halves(8)
    for groups in ({"a": a, "b": b}, {"a": a + b}, {"a": a, "b": b, "pairing": "one_to_one"}):
        assert is_near(kx.pool([kx.g2(run, **groups, max_lag=0) for run in runs]), "g2_by_lag", 1, 0.09)
    each = [kx.multiplicity(run).compute() for run in runs]
    pooled, weights = kx.pool(each), [float(one.mean_hits) for one in each]
    for name in ("fano", "fano_expected"):
        assert pooled[name] == pytest.approx(
            np.average([one[name] for one in each], weights=weights), abs=0.01
        )


def test_multiplicity_counts_frames_and_knows_independent_pixels(small):
    made, run, _ = small
    fired = np.array([made.ds.time_series.values[pixel] > 0 for pixel in A])
    result = kx.multiplicity(run, A).compute()
    np.testing.assert_array_equal(result.frames, np.bincount(fired.sum(0), minlength=4))
    expected = np.zeros(4)
    for outcome in itertools.product([0, 1], repeat=3):
        expected[sum(outcome)] += 600 * np.where(outcome, fired.mean(1), 1 - fired.mean(1)).prod()
    np.testing.assert_allclose(result.expected, expected)
    assert result.fano == pytest.approx(fired.sum(0).var() / fired.sum(0).mean())
    with pytest.raises(kx.KelpieError, match="not masked"):
        kx.multiplicity(kx.mask_pixels(run, A), A)


def test_the_fano_factor_of_steady_light_is_that_of_bernoulli_trials():
    results = [
        kx.multiplicity(record(shape=(4, 4), photons=0.1, n_frames=500, seed=seed).ds) for seed in range(30)
    ]
    pulls = [float((r.fano - np.exp(-0.1)) / r.fano_error) for r in (each.compute() for each in results)]
    assert abs(np.mean(pulls)) < 0.5
    assert 0.7 < np.std(pulls) < 1.3
    assert float(results[0].fano_expected) == pytest.approx(np.exp(-0.1), abs=0.01)
