"""The joint distribution, its projections and conditional images."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._engine.frames import frames_of
from kelpiex._physics.imaging.spot_fit import SpotFit
from tests import naive
from tests.support import beams
from tests.support.archives import archived
from tests.support.photons import Flickering, Pulsed, Steady, Thermal, record
from tests.support.timing_data import reloaded

ONTO = {"far": "sum", "near": "minus"}
SMALL = {"side": 16, "n_frames": 20_000, "pairs": 2, "stray": 7}
LIGHTS = {
    "steady": Steady(),
    "flickering": Flickering(0.7),
    "slowly flickering": Flickering(0.7, 50),
    "thermal": Thermal(30e-9),
    "locked at 80 MHz": Pulsed(12.5e-9),
    "locked at the clock": Pulsed(100e-9),
    "free-running": Pulsed(13.1e-9, locked=False),
}


def pulls(peak, n_pairs, width=0.8):
    truth = {"n_pairs": n_pairs, "width_row": width, "width_col": width}
    return np.array([(peak[name] - value) / peak[f"{name}_error"] for name, value in truth.items()])


@pytest.fixture(scope="module")
def dim_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imaging")
    values = {
        "ORT": naive.codes_of(naive.write_run(folder / "raw", "x_ORT", n_frames=60, occupancy=0.2)),
        "ORC": naive.counts_of(naive.write_run(folder / "raw", "x_ORC", n_frames=60, occupancy=0.2)),
    }
    return values, folder / "raw", archived(folder / "raw", folder / "archives", "--nframes", "60")


@settings(max_examples=12, phases=[Phase.generate])
@given(
    program=st.sampled_from(["ORT", "ORC"]),
    way=st.sampled_from(["raw", "archive", "loaded"]),
    rows=st.lists(st.integers(0, 31), min_size=2, max_size=5, unique=True),
    cols=st.sampled_from([slice(None), slice(3, 9), slice(None, None, -5)]),
    frames=st.sampled_from([slice(None), slice(7, 100), slice(None, None, 2), np.arange(120) % 7 > 0]),
    max_lag=st.integers(2, 5),
    window_s=st.sampled_from([1e-9, 20e-9, 60e-9]),
)
def test_counts_equal_naive_numpy(dim_runs, program, way, rows, cols, frames, max_lag, window_s):
    run = kx.open_run(dim_runs[1 + (way == "archive")], program=program, nframes=60, clock_period_s=100e-9)
    run = kx.mask_pixels(run, [(rows[0], 6)]).isel(row=rows, col=cols, frame=frames)
    run = run.compute() if way == "loaded" else run
    assert frames_of(run).is_compiled == (way != "loaded")
    joint = kx.joint_distribution(
        run, max_lag=max_lag, window_s=window_s if program == "ORT" else None
    ).compute()

    masked = run.masked.values.ravel()
    values = dim_runs[0][program][rows][:, cols].reshape(-1, 120) * ~masked[:, None]
    kept, period = np.arange(120)[frames], 100e3 / 74.9

    def pairs(earlier, later):
        a, b = values[:, None, earlier], values[None, :, later]
        close = abs((b - a + period / 2) % period - period / 2) <= window_s * 1e12 / 74.9
        each = a * b if program == "ORC" else (a > 0) & (b > 0) & close
        return each.sum(axis=-1) * ~np.eye(len(values), dtype=bool)

    np.testing.assert_array_equal(joint.counts.values.reshape(len(values), -1), pairs(kept, kept))
    lagged = [(i, j) for i in kept for j in kept if 0 < abs(i - j) <= max_lag and i // 60 == j // 60]
    lower = np.tril_indices(len(values), -1)
    np.testing.assert_array_equal(joint.close_counts[1], pairs(*np.transpose(lagged))[lower])
    if program == "ORT":
        fired = (values > 0).astype(int)
        same_frame = fired[:, kept] @ fired[:, kept].T
        np.testing.assert_array_equal(joint.far_counts, (same_frame - pairs(kept, kept))[lower])
        shifted = sum(np.outer(fired[:, i], fired[:, j]) for i, j in lagged)
        assert joint.shifted_hit_pairs == shifted[lower].sum()
    unobserved = np.eye(len(values), dtype=bool) | masked | masked[:, None]
    np.testing.assert_array_equal(joint.accidentals.isnull().values.reshape(unobserved.shape), unobserved)
    np.testing.assert_allclose(joint.excess_uncorrected, joint.counts - joint.accidentals, atol=1e-9)
    mirrored = joint.excess.transpose("row_b", "col_b", "row_a", "col_a")
    np.testing.assert_allclose(joint.excess, mirrored, atol=1e-9)


@pytest.mark.parametrize("rows", [slice(None), [31, 4, 0, 5, 30, 2]])
def test_prompt_coincidences_of_neighbours_equal_naive_numpy(dim_runs, rows):
    run = kx.open_run(dim_runs[1], program="ORT", nframes=60).isel(row=rows)
    found = kx.find_pairs(run, window_s=40e-9)
    codes = np.zeros((36, 36, 120))
    codes[2:-2, 2:-2][rows] = dim_runs[0]["ORT"][rows]
    earlier = [(down, right) for down in range(-2, 3) for right in range(-2, 3) if (down, right) < (0, 0)]
    for counts, offset in zip(found.prompt_counts.values, earlier, strict=True):
        other = np.roll(codes, offset, (0, 1))
        sizes = abs(codes - other)[(codes > 0) & (other > 0)]
        assert counts.tolist() == [(sizes <= 40e3 / 74.9 / 2**halving).sum() for halving in range(5)]


def test_a_calibration_allows_a_narrow_window(tmp_path):
    truth = kx.simulate(
        tmp_path, nframes=2000, tail=False, pairs_per_frame=4, delay_rms_s=0, pair_field="far"
    )
    np.save(tmp_path / "taps.npy", truth.tap_width.values)
    run = kx.open_run(tmp_path, clock_period_s=100e-9)
    narrow = {"window_s": 300e-12, "calibration": kx.load_calibration(tmp_path / "taps.npy")}
    assert kx.project(kx.joint_distribution(run, **narrow), "sum").n_pairs == pytest.approx(
        int(truth.pairs_recorded), rel=0.03
    )
    assert (
        kx.project(kx.joint_distribution(run, window_s=300e-12), "sum").n_pairs < 0.7 * truth.pairs_recorded
    )


@pytest.mark.slow
def test_pairs_and_widths_are_within_three_per_cent_once_crosstalk_is_out():
    sensor = {"n_frames": 40_000, "crosstalk": 0.01}
    dark = kx.joint_distribution(beams.record("far", pairs=0, dark=0.01, seed=9, **sensor).ds).compute()
    for field, onto in ONTO.items():
        beam = beams.record(field, **sensor)
        left_in, peak = (
            kx.project(kx.joint_distribution(beam.ds, crosstalk=each), onto) for each in (None, dark)
        )
        for each in (peak, left_in)[: 1 + (field == "far")]:  # a far field shows its own cross-talk
            assert each.n_pairs == pytest.approx(beam.pairs(), rel=0.03)
            assert [each.width_row, each.width_col] == pytest.approx([0.8, 0.8], rel=0.03)
            assert abs(pulls(each, beam.pairs())).max() < 3
        assert abs(peak.width_row_uncorrected - 0.8) > 3 * peak.width_row_error
        assert (
            np.isnan(left_in.width_row)
            == left_in.nan_reason.item().startswith("crosstalk")
            == (field == "near")
        )


@pytest.mark.slow
@pytest.mark.parametrize("field", ONTO)
def test_pulls_have_unit_width(field):
    sensor = {"side": 12, "n_frames": 6000, "crosstalk": 0.01, "beam": 2}
    found, recorded = [], []
    for seed in range(50):
        dark = kx.joint_distribution(beams.record(field, pairs=0, dark=0.02, seed=1000 + seed, **sensor).ds)
        beam = beams.record(field, pairs=0.5, stray=3, seed=seed, **sensor)
        found.append(kx.project(kx.joint_distribution(beam.ds, crosstalk=dark), ONTO[field]))
        recorded.append(beam)
    # The error of the number of pairs is that of a rate, so it is held against their mean.
    mean = np.mean([each.pairs() for each in recorded])
    found = [pulls(peak, mean) for peak in found]
    print(np.mean(found, axis=0), np.std(found, axis=0))
    assert abs(np.mean(found)) < 0.3
    assert 0.8 < np.std(found) < 1.25


@pytest.mark.slow
@pytest.mark.parametrize("light", LIGHTS)
def test_accidentals_are_right_in_every_light(light):
    beam = beams.record("far", LIGHTS[light], **SMALL)
    peak = kx.project(kx.joint_distribution(beam.ds), "sum")
    assert abs(pulls(peak, beam.pairs())).max() < 3
    assert abs(peak.centre_row - 15) < 3 * peak.centre_row_error < 0.1
    assert ("not locked to the clock" in peak.notes) == (light == "free-running")

    none = kx.joint_distribution(
        beams.record("far", LIGHTS[light], **SMALL | {"pairs": 0, "stray": 10}).ds
    ).compute()
    for onto in ONTO.values():
        empty = kx.project(none, onto)
        assert not empty.peak_found
        assert abs(empty.n_pairs) < 3 * empty.n_pairs_error
        cells = (empty.excess / empty.excess_error).where(empty.excess_error > 5)
        assert 0.75 < cells.std() < 1.2


@pytest.mark.slow
@pytest.mark.parametrize("light", ["steady", "flickering"])
@pytest.mark.parametrize("field", ONTO)
def test_count_runs_use_the_covariance(field, light):
    beam = beams.record(field, LIGHTS[light], counts=True, **SMALL | {"stray": 3})
    dark = kx.joint_distribution(beams.record(field, counts=True, side=16, pairs=0, dark=0.02, seed=1).ds)
    peak = kx.project(kx.joint_distribution(beam.ds, crosstalk=dark), ONTO[field])
    assert abs(pulls(peak, beam.pairs())).max() < 3
    assert ("fire together" in peak.notes) == (light == "flickering")
    with pytest.raises(kx.KelpieError, match="needs timestamps"):
        kx.joint_distribution(beam.ds, window_s=1e-9)


@pytest.mark.slow
def test_common_light_leaves_no_trace_in_count_runs():
    """It has 24 times as many coincidences as the pairs have."""
    scene, found = {"side": 16, "n_frames": 10_000, "pairs": 2, "stray": 10, "counts": True}, []
    for seed in range(24):
        beam = beams.record("far", Flickering(0.7), seed=seed, **scene)
        found.append(pulls(kx.project(kx.joint_distribution(beam.ds), "sum"), beam.pairs())[0])
    print(np.mean(found), np.std(found))
    assert abs(np.mean(found)) < 0.45
    assert 0.7 < np.std(found) < 1.3


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize("lasts", [1, 3, 50])
def test_speckle_is_no_near_field(counts, lasts):
    beam = beams.record("near", side=16, n_frames=5000, pairs=0, speckle=(8, lasts), counts=counts)
    peak = kx.project(kx.joint_distribution(beam.ds), "minus")
    assert not peak.peak_found
    assert not abs(peak.n_pairs) > 3 * peak.n_pairs_error


def test_noise_in_the_unfitted_half_of_the_minus_projection_is_no_peak():
    rng, axis = np.random.default_rng(0), np.arange(-31, 32)
    second_half = np.arange(63**2).reshape(63, 63) > 63**2 // 2
    for noise in rng.normal(0, 1000, (5, 63, 63)):
        assert SpotFit(axis, axis, noise, np.full((63, 63), 1e6), second_half, True).strongest()[0] < 5


def test_the_wings_of_a_wide_peak_are_no_common_light():
    beam = beams.record("far", side=24, n_frames=8000, pairs=4, beam=4.5, width=3)
    joint = kx.joint_distribution(beam.ds).compute()
    assert joint.common_light == 0
    assert abs(pulls(kx.project(joint, "sum"), beam.pairs(), 3)).max() < 3


def test_masked_rows_change_no_width():
    beam = beams.record("far", side=16, n_frames=30_000, pairs=3, beam=4, width=0.9)
    masked = np.zeros((16, 16), bool)
    masked[7:9] = True
    peak = kx.project(kx.joint_distribution(kx.mask_pixels(beam.ds, np.argwhere(masked).tolist())), "sum")
    assert abs(pulls(peak, beam.pairs(masked), 0.9)).max() < 3
    assert peak.width_row_uncorrected < 0.9 - 3 * peak.width_row_error


@pytest.mark.parametrize("window_s", [5e-9, 40e-9, 60e-9])
def test_the_excess_is_the_pairs_that_came_with_sidebands_or_without(window_s):
    spots = {
        "shape": (1, 4),
        "b": [(0, 3)],
        "pairs": 0.2,
        "efficiency": (1, 1),
        "dark": 0.1,
        "n_frames": 200_000,
    }
    joint = kx.joint_distribution(record(**spots).ds, window_s=window_s).compute()
    # A pair is recorded if no other photon came before it to either pixel: 0.4 of them in a whole frame.
    truth = 200_000 * 0.2 * -np.expm1(-0.4) / 0.4
    assert joint.excess_uncorrected[0, 0, 0, 3] == pytest.approx(truth, rel=0.03)
    assert joint.excess[0, 0, 0, 3] == pytest.approx(200_000 * 0.2, rel=0.03)


def test_crosstalk_is_out_of_pooled_runs_with_different_masks():
    sensor = {"side": 8, "n_frames": 40_000, "pairs": 0, "dark": 0.02, "hot_share": 0, "crosstalk": 0.02}
    dark, whole, holed = (beams.record("near", seed=seed, **sensor).ds for seed in range(3))
    dark = kx.joint_distribution(dark).compute()
    holed = kx.mask_pixels(holed.assign_coords(file_id=holed.file_id + 1), [(r, 3) for r in range(8)])
    pooled = kx.pool([kx.joint_distribution(each, crosstalk=dark) for each in (whole, holed)])
    beside = pooled.sel(col_a=3, col_b=[2, 4]).where(pooled.row_a == pooled.row_b)
    assert abs(beside.excess.sum()) < 0.15 * beside.counts.sum()


def test_two_spots_in_a_count_run_stay_pairs():
    rng, counts = np.random.default_rng(0), np.zeros((12, 12, 5000), int)
    for frame in rng.integers(0, 5000, 1000):
        for corner in (1, 9):
            counts[*(corner + rng.integers(0, 2, 2)), frame] += 1
    joint = kx.joint_distribution(xr.Dataset({"photon_counts": (("row", "col", "frame"), counts)})).compute()
    assert joint.excess.sum() / 2 == pytest.approx(1000, rel=0.1)
    assert kx.project(joint, "sum").n_pairs == pytest.approx(1000, rel=0.1)


@pytest.mark.parametrize("light", ["flickering", "free-running"])
def test_the_pair_search_sees_no_crosstalk_in_light_without_pairs(light):
    found = kx.find_pairs(beams.record("far", LIGHTS[light], **SMALL | {"pairs": 0, "stray": 20}).ds)
    sigmas = found.crosstalk / found.crosstalk_error
    assert not found.sizes["pair"]
    assert abs(sigmas.mean()) < 0.35
    assert 0.75 < sigmas.std() < 1.25


@pytest.fixture(scope="module")
def near():
    beam = beams.record("near", width=1.5, **SMALL)
    return beam, kx.joint_distribution(kx.mask_pixels(beam.ds, np.argwhere(beam.hot))).compute()


def test_projections_add_up_the_joint_distribution(near):
    _, joint = near
    for onto, sign in (("sum", 1), ("minus", -1)):
        peak = kx.project(joint, onto)
        for row, col in ((3, 2), (9, 0)):
            there = (joint.row_a + sign * joint.row_b == row) & (joint.col_a + sign * joint.col_b == col)
            assert peak.excess.sel(row=row, col=col) == pytest.approx(float(joint.excess.where(there).sum()))
    assert np.isnan(peak.excess.sel(row=0, col=0))
    assert abs(pulls(peak, 0, 1.5)[1:]).max() < 3


def test_displaced_images_peak_off_centre():
    rng, codes = np.random.default_rng(0), np.zeros((20, 20, 6000), int)
    a = rng.normal(6, 1.5, (2, 6000))
    b = a + np.array([[7], [4]]) + rng.normal(0, 0.7, a.shape)
    for place in (a, b):
        codes[*np.rint(place).astype(int).clip(0, 19), np.arange(6000)] = 1 + np.arange(6000) * 37 % 1330
    run = xr.Dataset({"time_series": (("row", "col", "frame"), codes)}, {"clock_period_s": 100e-9})
    peak = kx.project(kx.joint_distribution(run), "minus")
    assert [abs(peak.centre_row), abs(peak.centre_col)] == pytest.approx([7, 4], abs=0.05)
    assert [peak.width_row, peak.width_col, peak.n_pairs / 6000] == pytest.approx([0.7, 0.7, 1], rel=0.04)


def test_a_bucket_behind_a_mask_gives_its_ghost_image(tmp_path):
    transmission = np.ones((16, 16))
    transmission[:8, 5:8] = 0
    beam = beams.record("far", width=0.3, transmission=transmission, beam=4, **SMALL)
    joint = kx.joint_distribution(beam.ds).compute()
    image = kx.conditional_image(joint, [(row, col) for row in range(8) for col in range(16)])
    bucket = joint.sel(row_a=slice(7))
    np.testing.assert_allclose(image.excess, bucket.excess.sum(["row_a", "col_a"]), atol=1e-9)
    counted = (bucket.excess_error**2).sum(["row_a", "col_a"])  # the cross-talk's error comes on top
    np.testing.assert_allclose(image.excess_error**2, counted, rtol=0.05)
    upper = image.sel(row=slice(9, None)).sum("row")
    assert upper.excess[9] < 0.05 * upper.excess[6]
    assert upper.hits[9] > 0.5 * upper.hits[6]
    xr.testing.assert_identical(reloaded(image, tmp_path).to_dataset(), image)
    assert len([ax for ax in kx.plot(image).axes if ax.images]) == 2


def test_halves_of_a_run_pool_to_the_whole(near, tmp_path):
    beam, dark = near[0].ds.assign_coords(file_id=near[0].ds.frame_in_file // 10_000), near[1]
    whole = kx.joint_distribution(beam, crosstalk=dark).compute()
    halves = [
        kx.joint_distribution(beam.isel(frame=slice(n, n + 10_000)), crosstalk=dark) for n in (0, 10_000)
    ]
    pooled = kx.pool([reloaded(halves[0], tmp_path), halves[1]])
    xr.testing.assert_allclose(pooled.excess.variable, whole.excess.variable)
    with pytest.raises(kx.KelpieError, match="crosstalk_removed"):
        kx.pool([halves[0], kx.joint_distribution(beam.isel(frame=slice(10_000, None)))])


def test_what_cannot_be_served_is_refused(near):
    beam, joint = near
    for call, cause in (
        (lambda: kx.project(joint, "difference"), "onto"),
        (lambda: kx.project(kx.hitmap(beam.ds), "sum"), "joint_distribution"),
        (lambda: kx.project(joint.sel(row_a=slice(4)), "sum"), "whole"),
        (lambda: kx.conditional_image(joint, [(20, 20)]), "does not hold"),
        (lambda: kx.conditional_image(joint, []), "at least one"),
        (lambda: kx.joint_distribution(beam.ds, window_s=1e-9, crosstalk=joint), "time window"),
        (lambda: kx.joint_distribution(beam.ds, max_lag=0), "max_lag"),
    ):
        with pytest.raises(kx.KelpieError, match=cause):
            call()
    with pytest.raises(kx.KelpieError, match="their SPADs"):
        kx.joint_distribution(
            beam.ds.assign_coords(program="S0T"), crosstalk=joint.assign_coords(program="ORT")
        )
    wrong = kx.project(kx.joint_distribution(beam.ds.assign_coords(clock_period_s=20e-9)), "minus")
    assert np.isnan(wrong.n_pairs)
    assert wrong.nan_reason.item().startswith("clock")
    assert "clock is unknown" in kx.joint_distribution(beam.ds.drop_vars("clock_period_s")).notes


@pytest.mark.slow
def test_a_recipe_gives_projections_in_the_catalogue(tmp_path, cli):
    small = {"n_files": 1, "nframes": 3000, "tail": False, "neighbour_crosstalk": 0.01}
    truth = kx.simulate(tmp_path / "raw", prefix="far", pair_field="far", pairs_per_frame=10, **small)
    kx.simulate(tmp_path / "raw", prefix="flat", light=0.02, **small)
    (tmp_path / "recipe.toml").write_text(
        '[defaults]\nclock = "10MHz"\nanalyses = []\n[[runs]]\nmatch = "far_*"\n'
        'analyses = ["joint_distribution"]\noptions.joint_distribution.crosstalk = "flat_ORT"\n'
        "options.conditional_image.pixels = [[12, 12], [12, 13]]\n"
    )
    done = cli("reprocess", tmp_path / "raw", "--out", tmp_path / "out", "--recipe", tmp_path / "recipe.toml")
    assert done.exit_code == 0, done.stderr
    groups = kx.load(tmp_path / "out" / "far_ORT.h5")
    assert {"joint_distribution", "sum_projection", "minus_projection", "conditional_image"} <= set(groups)
    assert groups["sum_projection"].crosstalk_removed
    row = kx.load_catalog(tmp_path / "out").iloc[0]
    assert abs(row.sum_pairs - truth.pairs_recorded) < 3 * row.sum_pairs_error
    assert abs(row.sum_width_row - 0.8) < 3 * row.sum_width_row_error < 0.2
