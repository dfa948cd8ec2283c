from collections import Counter

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import kelpiex as kx
from kelpiex._engine.frames import frames_of
from kelpiex._physics.imaging.pixel_pairs import pair_number, pair_pixels
from tests.support import beams
from tests.support.timing_data import reloaded, run_of, true_times

A = [(8, 8), (8, 9), (9, 8), (9, 9)]
B = [(21, 21), (21, 22), (22, 21), (22, 22)]


def listed(found):
    ends = zip(*(found[name].values.tolist() for name in ("row_a", "col_a", "row_b", "col_b")), strict=True)
    return [((row_a, col_a), (row_b, col_b)) for row_a, col_a, row_b, col_b in ends]


def naive_counts(ds, time, window, max_lag, skipped=()):
    """(shifted, lower pixel, higher pixel) -> coincidences, with pixels as flat positions."""
    codes = ds.time_series.transpose("frame", "row", "col").values.reshape(ds.sizes["frame"], -1)
    hits = {
        label: [(p, time(p, int(frame[p]))) for p in np.flatnonzero(frame > 0).tolist() if p not in skipped]
        for label, frame in zip(
            zip(ds.file_id.values, ds.frame_in_file.values, strict=True), codes, strict=True
        )
    }
    counts = Counter()
    for (file, frame), own in hits.items():
        for lag in range(max_lag + 1):
            for b, time_b in hits.get((file, frame + lag), ()):
                for a, time_a in own:
                    if (a != b if lag else a < b) and abs(time_a - time_b) <= window:
                        counts[min(lag, 1), min(a, b), max(a, b)] += 1
    return counts


def as_counter(sums):
    shifted, number = np.nonzero(sums.close_counts.values)
    low, high = np.tril_indices(1024, -1)[::-1]
    return Counter(
        dict(
            zip(
                zip(shifted, low[number], high[number], strict=True),
                sums.close_counts.values[shifted, number],
                strict=True,
            )
        )
    )


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    truth = kx.simulate(
        folder, nframes=300, light=0.02, pairs_per_frame=1, efficiency=0.7, spot_a=A[:1], spot_b=B[:1]
    )
    return kx.open_run(folder), truth


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    light = {"pairs_per_frame": 1.5, "spot_a": A, "spot_b": B, "light": 0.005, "neighbour_crosstalk": 0.01}
    kx.simulate(folder, tail=False, hot_fraction=0.01, **light)
    return kx.find_pairs(kx.open_run(folder))


def test_pair_numbers_are_those_of_the_lower_triangle():
    high, low = np.tril_indices(1024, -1)
    np.testing.assert_array_equal(pair_number(high, low), np.arange(523_776))
    np.testing.assert_array_equal(pair_pixels(np.arange(523_776)), (low, high))


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [False, True])
def test_fold_xarray_and_naive_sums_agree(small, tmp_path, calibrated):
    ds, truth = small
    widths = truth.tap_width.values.reshape(-1, 8).copy()
    widths[7] = np.nan
    np.save(tmp_path / "taps.npy", widths.reshape(32, 32, 8))
    calibration = kx.load_calibration(tmp_path / "taps.npy") if calibrated else None
    fast, general = (
        kx.find_pairs(each, calibration=calibration, window_s=3e-9, max_lag=3)
        for each in (kx.mask_pixels(ds, [(1, 8)]), kx.mask_pixels(ds.compute(), [(1, 8)]))
    )
    xr.testing.assert_equal(fast, general)
    assert fast.pair_frames.values[:, 0].tolist() == [600, 2 * 2 * (299 + 298 + 297)]
    if calibrated:
        table = np.rint([true_times(ring, 1450) for ring in widths])
        assert as_counter(fast) == naive_counts(ds, lambda p, code: table[p, code], 3000, 3, {40})
    else:
        assert as_counter(fast) == naive_counts(ds, lambda p, code: code, 40, 3, {40})


def test_the_result_is_the_same_on_both_paths(small):
    ds = kx.mask_pixels(small[0], [(3, 3)])
    assert frames_of(ds).is_compiled
    fast = kx.find_pairs(ds)
    assert listed(fast) == [(A[0], B[0])]
    xr.testing.assert_equal(kx.find_pairs(ds.chunk(frame=170)), fast)
    mirrored = kx.find_pairs(ds.isel(row=slice(None, None, -1)))
    xr.testing.assert_allclose(mirrored.sortby("row").drop_dims("any_pair"), fast.drop_dims("any_pair"))
    assert not kx.find_pairs(kx.mask_pixels(ds, A[:1])).sizes["pair"]


def test_selections_and_nan_are_honoured(small):
    ds = small[0].isel(row=[8, 21], col=[8, 9, 21], frame=np.flatnonzero(np.arange(600) % 7)).load()
    ds = ds.where((ds.row != 8) | (ds.frame_in_file % 5 > 0)).chunk(frame=100)
    # So wide a window holds most accidentals, which therefore come from shifted frames.
    found = kx.find_pairs(ds, max_lag=2, window_s=80e-9)
    assert listed(found) == [(A[0], B[0])]
    counts = naive_counts(ds, lambda p, code: code, 1068, 2)
    labels = set(zip(ds.file_id.values, ds.frame_in_file.values, strict=True))
    seen_a = [(file, frame) for file, frame in labels if frame % 5]
    shifted = sum((file, frame + lag) in labels for file, frame in seen_a for lag in (-2, -1, 1, 2))
    on, off, ratio = counts[0, 0, 5], counts[1, 0, 5], len(seen_a) / shifted
    assert found.counts.item() == on
    assert found.close_counts.values[:, 10].tolist() == [on, off]
    assert found.pair_frames.values[:, 10].tolist() == [len(seen_a), shifted]
    chance = stats.binom.sf(on - 1, on + off, ratio / (1 + ratio))
    assert found.significance.item() == pytest.approx(stats.norm.isf(15 * chance))
    assert found.n_frames.values[:, 0].tolist() == [len(seen_a), len(labels)]


def test_planted_pairs_are_found_and_told_from_crosstalk(planted, tmp_path):
    assert sorted(listed(planted)) == [(a, b) for a in A for b in B]
    assert (np.diff(planted.significance) <= 0).all()
    assert planted.n_tested == 523_776
    assert planted.n_crosstalk_pairs > 0
    loaded = reloaded(planted, tmp_path)
    xr.testing.assert_identical(loaded.to_dataset(), planted)
    assert kx.pair_groups(loaded) == (A, B)


def test_crosstalk_by_offset_is_free_of_accidentals(planted):
    distance = abs(planted.row_offset) + abs(planted.col_offset)
    pulls = (planted.crosstalk - 0.01 * (distance == 1)) / planted.crosstalk_error
    assert abs(pulls.where(distance == 1)).max() < 4
    assert planted.crosstalk_error.max() < 3e-4
    assert abs(pulls.where(distance > 2).mean()) < 0.3
    assert 0.8 < pulls.where(distance > 2).std() < 1.25
    assert np.isnan(planted.crosstalk.sel(row_offset=0, col_offset=0))


@pytest.mark.slow
@pytest.mark.parametrize(("light", "median_dcr"), [(0, 117), (0.02, 600)])
def test_uncorrelated_data_with_hot_pixels_has_no_pairs(tmp_path, light, median_dcr):
    kx.simulate(tmp_path, n_files=1, light=light, median_dcr=median_dcr, tail=False)
    found = kx.find_pairs(kx.open_run(tmp_path), crosstalk_radius=0)
    assert found.hits.max() > 1500
    assert found.sizes["pair"] == 0
    assert "No pair" in found.notes
    with pytest.raises(kx.KelpieError, match="no significant pair"):
        kx.pair_groups(reloaded(found, tmp_path))


def test_groups_of_separate_pairs_face_one_way_and_drop_faint_pixels():
    rng = np.random.default_rng(0)
    codes = np.zeros((10, 20, 3000), int)
    links = [((4, 1), (5, 18), 600), ((6, 2), (3, 17), 400), ((4, 1), (9, 18), 25)]
    for number, (a, b, n) in enumerate(links):
        frames = 1000 * number + np.arange(n)
        codes[*a, frames] = codes[*b, frames] = rng.integers(1, 1336, n)
    found = kx.find_pairs(run_of(codes))
    assert kx.pair_groups(found, min_share=0.1) == ([(4, 1), (6, 2)], [(3, 17), (5, 18)])
    assert (9, 18) in kx.pair_groups(found)[1]


def test_spots_that_are_too_faint_for_any_one_pair_are_found_whole():
    beam = beams.record("spots", side=16, n_frames=6000, pairs=0.3, stray=1, width=1.3)
    found = kx.find_pairs(beam.ds)
    assert not found.sizes["pair"]
    a, b = ([16 * row + col for row, col in group] for group in kx.pair_groups(found))
    assert (np.isin(beam.pair_pixels[0], a) & np.isin(beam.pair_pixels[1], b)).mean() > 0.9


def test_bad_input_is_refused(small):
    ds = small[0]
    for options in ({"max_lag": 0}, {"window_s": 2}, {"min_significance": -1}, {"crosstalk_radius": 0.5}):
        with pytest.raises(kx.KelpieError, match=next(iter(options))):
            kx.find_pairs(ds, **options)
    with pytest.raises(kx.KelpieError, match="two pixels"):
        kx.find_pairs(ds.isel(row=0, col=0))
    with pytest.raises(kx.KelpieError, match="consecutive"):
        kx.find_pairs(ds.isel(frame=slice(0, None, 10)))
    with pytest.raises(kx.KelpieError, match="needs timestamps"):
        kx.find_pairs(ds.rename(time_series="photon_counts").assign_coords(program="S0C"))
