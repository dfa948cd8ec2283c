"""What xarray's users expect of any backend: bounds, chunks, Zarr and trees."""

import os

import dask
import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._dataset import arrays
from kelpiex._engine.frames import frames_of
from tests import naive


def hits_of(data):
    return (naive.codes_of(data) > 0).sum(-1)


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize(
    "steps",
    [
        [{"frame": 85}],
        [{"frame": 80}],
        [{"frame": -81}],
        [{"frame": [1, 85]}],
        [{"frame": [-81]}],
        [{"frame": slice(10, 20)}, {"frame": 10}],
        [{"frame": slice(10, 20)}, {"frame": -11}],
        [{"frame": slice(10, 20)}, {"frame": [3, 15]}],
        [{"frame": slice(10, 20)}, {"frame": [-15]}],
        [{"frame": slice(None, None, -2)}, {"frame": 40}],
        [{"frame": [1, 2]}, {"frame": 2}],
        [{"frame": xr.DataArray([[1, 85]], dims=("x", "y"))}],
        [{"frame": xr.DataArray([-85], dims="x"), "row": xr.DataArray([1], dims="x")}],
        [{"row": 32}],
    ],
    ids=lambda steps: "".join(str(steps).split())[:50],
)
def test_an_index_past_the_end_raises(tmp_path, chunks, steps):
    naive.write_run(tmp_path)

    def read(selected):
        for step in steps:
            selected = selected.isel(step)
        return selected.time_series.values

    with pytest.raises(IndexError):
        read(xr.open_dataset(tmp_path, engine="kelpie", nframes=40, chunks=chunks))


def test_automatic_chunks_are_analysed_right_and_can_be_unified(tmp_path):
    data = naive.write_run(tmp_path, numbers=range(1, 5))
    with dask.config.set({"array.chunk-size": "200kB"}):
        ds = xr.open_dataset(tmp_path, engine="kelpie", nframes=40, chunks="auto")
    assert ds.unify_chunks().chunks["frame"] == ds.time_series.variable.chunksizes["frame"] != (160,)
    assert frames_of(ds).is_compiled
    for each in (ds, ds.unify_chunks(), ds.where(ds.time_series > 0)):
        np.testing.assert_array_equal(kx.hitmap(each).hits, hits_of(data))


@pytest.mark.filterwarnings("ignore:.*Zarr")
@pytest.mark.parametrize("chunk_frames", [64, 16, 7])
def test_a_run_goes_to_zarr_and_is_analysed_from_there(tmp_path, monkeypatch, chunk_frames):
    pytest.importorskip("zarr")
    monkeypatch.setattr(arrays, "CHUNK_FRAMES", chunk_frames)
    data = naive.write_run(tmp_path / "raw", n_frames=41)
    kx.open_run(tmp_path / "raw", nframes=41, shutter_s=1e-6).to_zarr(tmp_path / "zarr", consolidated=False)
    result = kx.dcr(xr.open_zarr(tmp_path / "zarr", consolidated=False))
    np.testing.assert_allclose(result.dcr, -np.log1p(-hits_of(data) / 82) / 1e-6)
    assert result.file_frames.values.tolist() == [41, 41]


def assert_each_keeps_its_frames(opened, expected):
    assert all(frames_of(ds).is_compiled for ds in opened)
    lazy = [(ds.time_series > 0).sum("frame") for ds in opened] + [kx.hitmap(ds).hits for ds in opened]
    np.testing.assert_array_equal(dask.compute(*lazy), [*expected] * 2)


def test_equal_paths_across_a_change_of_folder_keep_their_own_frames(tmp_path, monkeypatch):
    opened, expected = [], []
    for seed in (1, 2):
        expected.append(hits_of(naive.write_run(tmp_path / str(seed) / "run", seed=seed)))
        monkeypatch.chdir(tmp_path / str(seed))
        os.utime("run", (1e9, 1e9))
        opened.append(xr.open_dataset("run", engine="kelpie", nframes=40, chunks={}))
    assert_each_keeps_its_frames(opened, expected)


def test_a_rewritten_file_gives_new_chunks(tmp_path):
    names = set()
    for seed in (1, 2):
        naive.write_run(tmp_path, seed=seed)
        os.utime(tmp_path / "SPDC_ORT1.bin", (1e9 + seed,) * 2)
        os.utime(tmp_path, (1e9, 1e9))
        names.add(xr.open_dataset(tmp_path, engine="kelpie", nframes=40, chunks={}).time_series.data.name)
    assert len(names) == 2


@pytest.mark.parametrize("chunks", [None, {}])
def test_a_folder_opens_as_a_tree_with_a_node_a_run(tmp_path, chunks):
    places = {
        "/a_ORT_1": (".", "a_ORT", [1]),  # a folder has its name
        "/a_ORT/a_ORT": ("a_ORT", "a_ORT", [1, 2]),
        "/day/one/b_ORT": ("day/one", "b_ORT", [1]),
        "/day/one/c_ORT_1": ("day/one", "c_ORT", [1]),
        "/day/one/c_ORT_2": ("day/one", "c_ORT", [2]),
    }
    expected = [
        hits_of(naive.write_run(tmp_path / folder, stem, numbers, seed=seed))
        for seed, (folder, stem, numbers) in enumerate(places.values())
    ]
    records = [naive.record("c", "ORT", 1, 40, start=n, shutter_s=n * 1e-6) for n in (1, 2)]
    naive.write_metadata(tmp_path / "day/one", *records)
    options = {"engine": "kelpie", "nframes": 40, "chunks": chunks, "decode_times": False}

    tree, groups = xr.open_datatree(tmp_path, **options), xr.open_groups(tmp_path, **options)
    assert {node.path for node in tree.leaves} == set(groups) == set(places)
    assert_each_keeps_its_frames([tree[path].to_dataset() for path in places], expected)
    assert_each_keeps_its_frames([groups[path] for path in places], expected)
    np.testing.assert_array_equal(kx.hitmap(tree["day/one/b_ORT"]).hits, expected[2])
    assert list(xr.open_datatree(tmp_path / "a_ORT1.bin", **options)) == ["a_ORT"]
    assert list(xr.open_groups(tmp_path, prefix="b", **options)) == ["/day/one/b_ORT"]
    with pytest.raises(kx.KelpieError, match="one run of a tree"):
        kx.hitmap(tree)


def test_a_tree_of_nothing_is_refused(tmp_path):
    for path, message in ((tmp_path, "no raw"), (tmp_path / "missing", "not an existing")):
        with pytest.raises(kx.KelpieError, match=message):
            xr.open_datatree(path, engine="kelpie")
