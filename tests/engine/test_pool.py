import shutil

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from tests import naive
from tests.support.timing_data import reloaded

RECORDED = {"run_id": "2026-08-07T10:00:00.000Z-0a1b2c3d", "started_utc": "2026-08-07T10:00:00Z"}

ANALYSES = {
    "hitmap": lambda open_as: kx.hitmap(open_as("ORT")),
    "counts": lambda open_as: kx.hitmap(open_as("ORS0S1")),
    "drift": lambda open_as: kx.hitmap(open_as("ORT"), by_file=True),
    "dcr": lambda open_as: kx.dcr(kx.mask_pixels(open_as("ORT"), [(1, 2)])),
    "crosstalk": lambda open_as: kx.crosstalk(both=open_as("coincS0S1"), either=open_as("ORS0S1")),
    "code_histogram": lambda open_as: kx.code_histogram(open_as("ORT"), max_code=100),
    "coincidences": lambda open_as: kx.coincidences(open_as("ORT"), [(8, 8), (8, 9)], [(21, 21)]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for program in ("ORT", "coincS0S1", "ORS0S1"):
        kx.simulate(folder, program=program, n_files=3, nframes=200, light=0.1, pairs_per_frame=3, tail=False)
    return folder


def files(folder, *numbers):
    return lambda program: kx.open_run([folder / f"SIM_{program}{number}.bin" for number in numbers])


@pytest.mark.slow
@pytest.mark.parametrize("name", ANALYSES)
def test_pooled_parts_equal_the_whole(folder, tmp_path, name):
    analysis = ANALYSES[name]
    pooled = kx.pool([reloaded(analysis(files(folder, 1)), tmp_path), analysis(files(folder, 2, 3))])
    whole = analysis(files(folder, 1, 2, 3)).compute()
    assert sorted(pooled.file_path.values) == sorted(whole.file_path.values)
    xr.testing.assert_allclose(pooled.drop_vars("file_path"), whole.drop_vars("file_path"))
    xr.testing.assert_identical(reloaded(pooled, tmp_path).to_dataset(), pooled)


def test_stretches_of_one_file_pool_and_masks_keep_the_other_frames(folder):
    run = files(folder, 1)("ORT")
    parts = [kx.mask_pixels(run, [(0, 0)]).isel(frame=slice(50)), run.isel(frame=slice(50, None))]
    pooled = kx.pool([kx.hitmap(part) for part in parts])
    assert pooled.n_frames.values[0, :2].tolist() == [150, 200]
    np.testing.assert_array_equal(pooled.hits[1:], (run.time_series > 0).sum("frame")[1:])
    assert "masked in some" in pooled.notes


def test_frames_are_not_counted_twice(folder, tmp_path):
    first = kx.hitmap(files(folder, 1, 2)("ORT"))
    with pytest.raises(kx.KelpieError, match=r"frames 0 to 199 of .*SIM_ORT2"):
        kx.pool([first, kx.hitmap(files(folder, 2, 3)("ORT"))])
    copy = shutil.copytree(folder, tmp_path / "copy")
    with pytest.raises(kx.KelpieError, match="a copy"):
        kx.pool([first, kx.hitmap(files(copy, 1, 2)("ORT"))])


def test_results_that_differ_are_refused(folder):
    one, two = files(folder, 1)("ORT"), files(folder, 2)("ORT")
    pairs = [(8, 8)], [(21, 21)]
    cases = {
        "shutter_s": (kx.dcr(one), kx.dcr(two.assign_coords(shutter_s=1e-6))),
        "program": (kx.hitmap(one), kx.hitmap(files(folder, 2)("ORS0S1"))),
        "one analysis": (kx.hitmap(one), kx.dcr(two)),
        "differ in row": (kx.hitmap(one), kx.hitmap(two.isel(row=slice(3)))),
        "differ in hits": (kx.hitmap(one), kx.hitmap(two, by_file=True)),
        "differ in col_b": (kx.coincidences(one, *pairs), kx.coincidences(two, [(8, 8)], [(21, 22)])),
        "window_s": (kx.coincidences(one, *pairs), kx.coincidences(two, *pairs, window_s=5e-9)),
    }
    for message, results in cases.items():
        with pytest.raises(kx.KelpieError, match=message):
            kx.pool(results)


def _copy_without_times(folder, to):
    shutil.copytree(folder, to, copy_function=shutil.copyfile)


@pytest.mark.parametrize("elsewhere", [None, shutil.copytree, _copy_without_times, shutil.move])
def test_two_results_that_share_exactly_one_frame_are_refused(tmp_path, elsewhere):
    here = there = tmp_path / "here"
    naive.write_run(here, "A_S0C", (1,), 40)
    naive.write_metadata(here, naive.record("A", "S0C", 1, 40) | RECORDED)
    first = kx.hitmap(kx.open_run(here).isel(frame=slice(21))).compute()
    if elsewhere:
        elsewhere(here, there := tmp_path / "there")
    sharing, following = (kx.hitmap(kx.open_run(there).isel(frame=slice(n, None))) for n in (20, 21))
    for results in ([first, sharing], [sharing, first]):
        with pytest.raises(kx.KelpieError, match="frames 20 to 20"):
            kx.pool(results)
    pooled = kx.pool([first, following])
    assert (pooled.n_frames.max(), "twice" in pooled.notes) == (40, False)


def test_other_files_of_the_same_name_pool_and_get_a_note_once_they_cannot_be_compared(tmp_path):
    for seed, day in enumerate(("monday", "tuesday")):
        naive.write_run(tmp_path / day, "A_S0C", (1,), 40, seed=seed)
    results = [kx.hitmap(kx.open_run(tmp_path / day, nframes=40)).compute() for day in ("monday", "tuesday")]
    assert "twice" not in kx.pool(results).notes
    shutil.rmtree(tmp_path / "monday")
    assert "A_S0C1.bin, and not all of these files are there" in kx.pool(results).notes
