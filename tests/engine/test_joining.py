"""Settings, masks and notes survive joining, slicing, loading and pickling, or the analysis refuses."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._engine.frames import frames_of
from tests import naive
from tests.engine.operations import MINIMAL
from tests.support.archives import archived

N = 10
JOINS = {"default": {}, "minimal": MINIMAL}
JOURNEYS = {
    "lazy": lambda ds: ds,
    "pickled": lambda ds: pickle.loads(pickle.dumps(ds)),
    "derived": lambda ds: ds.where(ds.photon_counts >= 0),
    "loaded": lambda ds: ds.compute(),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("joining")
    data = [naive.write_run(root / name, f"{name}_S0C", [1], N, 0.5, seed) for seed, name in enumerate("ab")]

    def opened(name, shutter_s=200e-9, **options):
        return kx.open_run(root / name, nframes=N, shutter_s=shutter_s, **options)

    return opened, naive.counts_of(b"".join(data))


@pytest.mark.parametrize("journey", JOURNEYS)
@pytest.mark.parametrize("join", JOINS)
def test_mixed_settings_are_refused_and_nearly_equal_ones_are_not(runs, join, journey):
    opened, counts = runs

    def dcr(**second):
        return kx.dcr(
            JOURNEYS[journey](xr.concat([opened("a"), opened("b", **second)], "frame", **JOINS[join]))
        )

    for other in ({"shutter_s": 8e-6}, {"shutter_s": None}, {"frame_period_s": 9e-6}):
        with pytest.raises(kx.KelpieError, match="mixed settings"):
            dcr(**other)
    np.testing.assert_allclose(dcr(shutter_s=float(np.float32(200 * 1e-9))).dcr, counts.mean(-1) / 200e-9)


@pytest.mark.parametrize("journey", JOURNEYS)
def test_frames_do_not_get_the_settings_of_a_run_that_is_sliced_off(runs, journey):
    opened, counts = runs
    parts = [opened("a"), opened("b", 8e-6)]
    hidden, kept = (
        JOURNEYS[journey](xr.concat(parts, "frame", **options)).isel(frame=slice(N, None))
        for options in (MINIMAL, {"coords": "different", "compat": "equals"})
    )
    with pytest.raises(kx.KelpieError, match="mixed settings"):
        kx.dcr(hidden)
    result = kx.dcr(kept)
    np.testing.assert_allclose(result.dcr, counts[..., N:].mean(-1) / 8e-6)
    assert result.run == parts[1].run or "are unknown" in result.notes


def test_a_setting_of_the_users_own_holds_for_all_frames(runs):
    opened, counts = runs
    joined = xr.concat([opened("a"), opened("b", 8e-6)], "frame", **MINIMAL)
    np.testing.assert_allclose(kx.dcr(joined.assign_coords(shutter_s=1e-6)).dcr, counts.mean(-1) / 1e-6)
    assert "1e-06 is taken for all the joined runs" in kx.dcr(joined.assign_coords(shutter_s=1e-6)).notes
    assert not kx.dcr(opened("a").assign_coords(shutter_s=1e-6)).notes
    for wrong in ("8us", -1e-6, np.inf, np.timedelta64(8, "us")):
        with pytest.raises(kx.KelpieError, match="number of seconds"):
            kx.dcr(joined.assign_coords(shutter_s=wrong))


def test_files_may_be_labelled_by_their_times(runs):
    times_ns = 1_800_000_000 * 10**9 + np.arange(N) // 5
    assert kx.dcr(runs[0]("a").assign_coords(file_id=("frame", times_ns))).file_frames.values.tolist() == [
        5,
        5,
    ]


def test_a_file_does_not_count_twice_under_two_settings(runs):
    twice = xr.concat([runs[0]("a"), runs[0]("a", 8e-6)], "frame", **MINIMAL).assign_coords(shutter_s=1e-6)
    with pytest.raises(kx.KelpieError, match="a file twice"):
        kx.dcr(twice)


@pytest.mark.parametrize("journey", ["lazy", "pickled", "derived"])
@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("masked_twice", [False, True])
def test_no_mask_is_lost_in_a_join(runs, join, journey, masked_twice):
    opened, counts = runs
    second = kx.mask_pixels(opened("b"), [(1, 2)]) if masked_twice else opened("b")
    parts = [kx.mask_pixels(opened("a"), [(1, 2)]), kx.mask_pixels(second, [(3, 4)])]
    joined = JOURNEYS[journey](xr.concat(parts, "frame", **JOINS[join]))
    with pytest.raises(kx.KelpieError, match="different masks"):
        kx.dcr(joined)
    expected = counts.sum(-1)
    expected[[1, 3], [2, 4]] = 0
    np.testing.assert_array_equal(kx.hitmap(kx.mask_pixels(joined, [])).hits, expected)


def test_the_mask_of_a_lazy_run_is_not_lost_behind_a_loaded_one(runs):
    first, second = (kx.mask_pixels(runs[0](name), [pixel]) for name, pixel in (("a", (1, 2)), ("b", (3, 4))))
    joined = xr.concat([first.compute(), second], "frame", **MINIMAL)
    with pytest.raises(kx.KelpieError, match="different masks"):
        kx.hitmap(joined)
    assert np.argwhere(kx.hitmap(kx.mask_pixels(joined, [])).masked.values).tolist() == [[1, 2], [3, 4]]


def test_masks_that_loading_may_have_lost_are_noted(runs):
    parts = [
        kx.mask_pixels(runs[0](name), [pixel]).compute() for name, pixel in (("a", (1, 2)), ("b", (3, 4)))
    ]
    assert "masks of 1 files are unknown" in kx.hitmap(xr.concat(parts, "frame", **MINIMAL)).notes


def test_nearly_equal_settings_pool(runs):
    opened, counts = runs
    pooled = kx.pool([kx.dcr(opened("a")), kx.dcr(opened("b", 200 * 1e-9))])
    assert 200 * 1e-9 != 200e-9 == pooled.shutter_s
    np.testing.assert_allclose(pooled.dcr, counts.mean(-1) / 200e-9)


@pytest.mark.slow
def test_another_process_knows_the_origin_and_makes_the_same_keys(runs):
    a, b = runs[0]("a"), runs[0]("b", 8e-6)
    sliced = kx.mask_pixels(a, [(1, 2)]).isel(frame=[1, 2, 5], row=slice(9))
    code = (
        "import pickle, sys, pytest, kelpiex as kx\n"
        "sliced, mixed = pickle.load(sys.stdin.buffer)\n"
        "pytest.raises(kx.KelpieError, kx.dcr, mixed)\n"
        "result = kx.dcr(sliced)\n"
        "print(result.file_path.item(), result.dcr.data.name, sep='\\n')"
    )
    sent = pickle.dumps((sliced, xr.concat([a, b], "frame", **MINIMAL)))
    path, key = subprocess.check_output([sys.executable, "-c", code], input=sent).decode().splitlines()
    assert path.endswith("a_S0C1.bin")
    assert key == kx.dcr(sliced).dcr.data.name


def test_keys_are_equal_for_equal_work_and_differ_otherwise(runs):
    def keys():
        a, b = runs[0]("a"), runs[0]("b")
        selections = [a, b, a.isel(frame=slice(5)), a.isel(frame=[0, 1, 3]), a.isel(frame=[0, 2, 3])]
        selections += [a.isel(row=[1, 2]), a.isel(row=[1, 3]), a.assign_coords(shutter_s=1e-6), a + 1, a + 2]
        selections += [kx.mask_pixels(a, [pixel]) for pixel in ((0, 0), (0, 1))]
        return [each.dcr.data.name for each in (*map(kx.dcr, selections), kx.dcr(a, drop_idle=True))]

    first = keys()
    assert first == keys()
    assert len(set(first)) == len(first)


def test_cross_talk_partners_may_differ_in_bias_by_rounding_alone(tmp_path):
    for program in ("coincS0S1", "ORS0S1"):
        naive.write_run(tmp_path, f"x_{program}", [1], N)
    both, either = (kx.open_run(tmp_path, program=each, nframes=N) for each in ("coincS0S1", "ORS0S1"))
    both = both.assign_coords(bias_voltage_v=21.9)
    assert (
        kx.crosstalk(both=both, either=either.assign_coords(bias_voltage_v=np.float32(21.9))).pooled_crosstalk
        > 0
    )
    with pytest.raises(kx.KelpieError, match="different bias"):
        kx.crosstalk(both=both, either=either.assign_coords(bias_voltage_v=22.0))


@pytest.mark.parametrize("apart", [0, 100])
def test_runs_that_are_filtered_alike_keep_the_compiled_path(runs, apart):
    opened, counts = runs
    median = int(np.median(counts.sum((0, 1))))
    limits = {"a": median, "b": median + apart}
    joined = xr.concat([kx.drop_bursts(opened(name), max_hits=n) for name, n in limits.items()], "frame")
    assert frames_of(joined).is_compiled == (not apart)
    kept = counts.sum((0, 1)) <= np.repeat(list(limits.values()), N)
    np.testing.assert_array_equal(kx.hitmap(joined).hits, counts[..., kept].sum(-1))


def test_a_node_of_a_tree_is_a_run_wherever_one_is_taken(tmp_path):
    for program in ("coincS0S1", "ORS0S1", "ORT"):
        naive.write_run(tmp_path, f"x_{program}", [1], 400, 0.9)
    tree = xr.open_datatree(tmp_path, engine="kelpie", nframes=400, shutter_s=1e-6, chunks={})
    for call in (
        lambda of: kx.crosstalk(both=of("coincS0S1"), either=of("ORS0S1")),
        lambda of: kx.hitmap(kx.mask_pixels(of("ORT"), [(1, 2)])),
        lambda of: kx.arrival_histogram(of("ORT")),
        lambda of: kx.hitmap(kx.gate(of("ORT"), 0, 20e-9)),
        lambda of: kx.pair_statistics(of("ORT"), [(0, 0)], [(9, 9)], dark=of("ORT")),
    ):
        xr.testing.assert_identical(
            call(lambda name: tree[f"x_{name}"]).compute(),
            call(lambda name: tree[f"x_{name}"].to_dataset()).compute(),
        )


def test_cross_talk_refuses_a_hitmap_that_has_lost_its_files(tmp_path):
    for program in ("coincS0S1", "ORS0S1"):
        naive.write_run(tmp_path, f"x_{program}", [1, 2], N)
    both, either = (kx.open_run(tmp_path, program=each, nframes=N) for each in ("coincS0S1", "ORS0S1"))
    by_file = kx.hitmap(both, by_file=True)
    for part in (by_file, by_file.isel(file=0), by_file.sum("file", keep_attrs=True)):
        with pytest.raises(kx.KelpieError, match=r"Pass"):
            kx.crosstalk(both=part, either=either)


@pytest.mark.parametrize("copy", [shutil.copytree, archived])
def test_a_run_is_not_joined_with_its_copy(tmp_path, copy):
    naive.write_run(tmp_path / "here", "a_S0C", [1], N)
    naive.write_metadata(tmp_path / "here", naive.record("a", "S0C", 1, N))
    here, there = kx.open_run(tmp_path / "here"), kx.open_run(copy(tmp_path / "here", tmp_path / "there"))
    with pytest.raises(kx.KelpieError, match=r"of its copy .*there"):
        kx.hitmap(xr.concat([here, there], "frame"))
    halves = [here.isel(frame=slice(4)), there.isel(frame=slice(4, None))]
    np.testing.assert_array_equal(kx.hitmap(xr.concat(halves, "frame")).hits, kx.hitmap(here).hits)
