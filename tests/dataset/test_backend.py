import os
import pickle
import subprocess
import sys

import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._camera.reader import SlotReader
from kelpiex._dataset.entrypoint import KelpieBackend
from tests import naive


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    data = naive.write_run(folder, numbers=[1, 2, 10], n_frames=40)
    naive.write_metadata(
        folder, *(naive.record("SPDC", "ORT", n, 40, start=start) for start, n in ((1, 2), (10, 1)))
    )
    with pytest.warns(kx.KelpieWarning, match="Missing: 3 to 9"):
        kx.open_run(folder)
    return sorted(folder.glob("*.bin"), key=lambda path: len(path.name)), naive.codes_of(data)


@pytest.fixture
def slots_read(monkeypatch):
    read, original = [], SlotReader.read_into
    monkeypatch.setattr(
        SlotReader, "read_into", lambda self, w, s: read.append(len(w)) or original(self, w, s)
    )
    return read


def test_files_come_in_numeric_order_whatever_the_source(run):
    paths, codes = run
    for source in (paths[::-1], str(paths[0].parent / "spdc_*.BIN")):
        ds = kx.open_run(source)
        assert ds.time_series.dims == ("row", "col", "frame")
        assert ds.time_series.dtype == np.int16
        np.testing.assert_array_equal(ds.time_series, codes)
        np.testing.assert_array_equal(ds.frame_in_file, np.tile(np.arange(40), 3))
        assert np.unique(ds.file_id).size == 3


def test_open_mfdataset_equals_open_run(run):
    paths = sorted(run[0], key=lambda path: (len(path.name), path.name))
    joined = xr.open_mfdataset(paths, combine="nested", concat_dim="frame")
    np.testing.assert_array_equal(joined.time_series, run[1])
    groups = [(1, 1)], [(2, 2), (3, 3)]
    xr.testing.assert_equal(kx.coincidences(joined, *groups), kx.coincidences(kx.open_run(paths), *groups))


def indexers(size):
    position = st.integers(-size, size - 1)
    return (
        position
        | st.slices(size).filter(lambda s: len(range(size)[s]))
        | st.lists(position, min_size=1, max_size=6)
    )


@settings(max_examples=60)
@given(row=indexers(32), col=indexers(32), frame=indexers(80))
def test_any_indexing_of_the_lazy_array(tmp_path_factory, row, col, frame):
    folder = tmp_path_factory.getbasetemp() / "indexing"
    expected = xr.DataArray(naive.codes_of(naive.write_run(folder)), dims=("row", "col", "frame"))
    ds = xr.open_dataset(folder, engine="kelpie", nframes=40).isel(row=row, col=col, frame=frame)
    np.testing.assert_array_equal(ds.time_series, expected.isel(row=row, col=col, frame=frame))
    np.testing.assert_array_equal(ds.frame_in_file, (np.arange(80) % 40)[frame])


@settings(max_examples=60)
@given(data=st.data())
def test_selections_that_dask_fuses_into_the_read(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "fused"
    expected = xr.DataArray(naive.codes_of(naive.write_run(folder)), dims=("row", "col", "frame"))
    array = kx.open_run(folder, nframes=40).time_series
    for _ in range(2):
        selection = {dim: data.draw(indexers(size)) for dim, size in expected.sizes.items() if size}
        array, expected = array.isel(selection), expected.isel(selection)
    assert np.array_equal(array.values, expected.values)


def test_two_far_frames_read_two_slots(run, slots_read):
    assert xr.open_dataset(run[0][0]).time_series.isel(frame=[0, 11]).values.shape == (32, 32, 2)
    assert sum(slots_read) == 2


@pytest.mark.parametrize(
    ("stem", "options", "variables"),
    [
        ("a_ORT", {}, {"time_series"}),
        ("a_S2C", {}, {"photon_counts"}),
        ("a_coincS0S2", {}, {"photon_counts"}),
        ("a_S2C", {"read_as": "s2t"}, {"time_series"}),
        ("a_C3T", {"raw_fields": True}, {"time_series", "coarse", "fine"}),
        ("data", {}, {"time_series", "photon_counts"}),
        ("data", {"program": "ORC"}, {"photon_counts"}),
    ],
)
def test_the_variable_fits_the_program(tmp_path, stem, options, variables):
    naive.write_run(tmp_path, stem, n_frames=3)
    assert set(kx.open_run(tmp_path, nframes=3, **options).data_vars) == variables


def test_analyses_ask_for_an_unknown_program(tmp_path):
    naive.write_run(tmp_path, "SORTED", n_frames=3)
    with pytest.raises(kx.KelpieError, match=r"SORTED.*program="):
        kx.hitmap(kx.open_run(tmp_path, nframes=3))


def test_opening_repr_and_building_read_no_frames(run, slots_read):
    for ds in (kx.open_run(run[0]), kx.open_run(run[0]).isel(frame=slice(5, 90)), xr.open_dataset(run[0][0])):
        results = kx.analyse(ds, a=[(0, 0)], b=[(1, 1)])
        assert "time_series" in repr(ds) + ds._repr_html_()
        assert "dask" in repr(results) + repr(kx.hitmap(ds, by_file=True))
    assert slots_read == []


def test_analyse_reads_each_frame_once(run, slots_read):
    kx.analyse(kx.open_run(run[0]), a=[(0, 0)], b=[(1, 1)]).compute()
    assert sum(slots_read) == 120


def test_the_look_for_nframes_is_bounded(tmp_path, slots_read):
    (tmp_path / "a_ORT1.bin").write_bytes(naive.with_tail(naive.random_frames(10_000)))
    for number in range(2, 200):
        os.link(tmp_path / "a_ORT1.bin", tmp_path / f"a_ORT{number}.bin")
    assert kx.open_run(tmp_path).sizes["frame"] == 199 * 10_000
    assert sum(slots_read) < 16_384


def test_runs_with_equal_names_keep_their_own_data_in_one_graph(tmp_path, monkeypatch):
    opened, expected = [], []
    for seed in (1, 2):
        expected.append((naive.codes_of(naive.write_run(tmp_path / str(seed), seed=seed)) > 0).sum(-1))
        for path in (tmp_path / str(seed)).iterdir():
            os.utime(path, ns=(0, 0))
        monkeypatch.chdir(tmp_path / str(seed))
        opened.append(kx.open_run(".", nframes=40))
    lazy = [kx.hitmap(ds).hits for ds in opened] + [(ds.time_series > 0).sum("frame") for ds in opened]
    np.testing.assert_array_equal(dask.compute(*lazy), expected * 2)
    assert not set(opened[0].file_id.values) & set(opened[1].file_id.values)


def test_a_rewritten_file_gives_its_new_data_and_stops_the_old_dataset(tmp_path):
    naive.write_run(tmp_path, seed=1)
    os.utime(tmp_path / "SPDC_ORT1.bin", ns=(0, 0))
    before = kx.open_run(tmp_path, nframes=40)
    codes = naive.codes_of(naive.write_run(tmp_path, seed=2))
    after = kx.open_run(tmp_path, nframes=40)
    assert before.time_series.data.name != after.time_series.data.name
    np.testing.assert_array_equal(after.time_series, codes)
    with pytest.raises(kx.KelpieError, match=r"SPDC_ORT\d.bin changed after the run was opened"):
        kx.hitmap(before).compute()


def test_drop_variables_decoder_keywords_close_and_pickle(run):
    with xr.open_dataset(run[0][0], raw_fields=True, drop_variables="fine", decode_cf=False, chunks={}) as ds:
        assert set(ds.data_vars) == {"time_series", "coarse"}
        xr.testing.assert_identical(pickle.loads(pickle.dumps(ds)).compute(), ds.compute())


def test_open_dataset_refuses_a_glob(run):
    with pytest.raises(kx.KelpieError, match="open_run"):
        xr.open_dataset(str(run[0][0].parent / "*.bin"), engine="kelpie")


def test_guess_can_open_needs_more_than_the_suffix(tmp_path):
    contents = {
        "a_ORT1.bin": bytes(2048),
        "b.bin": naive.header() + bytes(2048),
        "firmware.bin": bytes(2048),
        "a_ORT2.bin": bytes(100),
        "a_ORT3.bin": b"\xef\xff",
    }
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    guess = KelpieBackend().guess_can_open
    assert [guess(tmp_path / name) for name in contents] == [True, True, False, False, False]
    assert not any(
        guess(odd) for odd in (None, 3, b"\0.bin", "a\0.bin", tmp_path, "missing_ORT1.bin", object())
    )


def test_the_entry_point_imports_nothing_heavy():
    code = (
        "import sys, importlib.metadata as m; m.entry_points(group='xarray.backends')['kelpie'].load()();"
        "print(sorted({'numba', 'dask', 'matplotlib'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "[]"
