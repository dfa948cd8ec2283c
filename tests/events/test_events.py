"""The table of hits equals the naive list, for any selection."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client
from hypothesis import given, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._engine.frames import frames_of
from tests.events.naive_events import naive_events
from tests.support.archives import archived


def same(lazy, expected, *, sort=False):
    table = lazy.compute()
    assert dict(lazy.dtypes) == dict(table.dtypes)
    table = table.sort_values(["file", "frame", "row", "col"]) if sort else table
    pd.testing.assert_frame_equal(table.reset_index(drop=True), expected, rtol=1e-12)


def indexers(size):
    ends = st.integers(0, size)
    slices = st.builds(slice, ends, ends, st.sampled_from([1, 1, 2, 97, -1, -3]))
    lists = st.lists(st.integers(0, size - 1), min_size=1, max_size=12, unique=True)
    return st.one_of(st.just(slice(None)), slices.filter(lambda each: len(range(size)[each])), lists)


@settings(max_examples=30)
@given(indexers(32), indexers(32), indexers(900), st.sampled_from(["ORT", "S0C"]), st.booleans())
def test_any_selection_on_either_path(raw, rows, cols, frames, program, derived):
    folder, values = raw
    ds = kx.open_run(folder, program=program).isel(row=rows, col=cols, frame=frames)
    ds = ds.map(lambda each: each + 0, keep_attrs=True) if derived else ds
    assert frames_of(ds).is_compiled != derived
    chosen = {"rows": np.arange(32)[rows], "cols": np.arange(32)[cols], "frames": np.arange(900)[frames]}
    expected = naive_events(values[program], "code" if program == "ORT" else "count", **chosen)
    same(kx.events(ds), expected, sort=derived)


def test_partitions_masks_the_front_door_and_where(raw, monkeypatch):
    folder, values = raw
    monkeypatch.setattr("kelpiex._events.events._PARTITION_FRAMES", 170)
    ds = xr.open_dataset(folder, engine="kelpie", program="ORT")
    expected = naive_events(values["ORT"])
    assert kx.events(ds).npartitions == 6
    same(kx.events(ds), expected)
    unmasked = expected[(expected.row != 1) | (expected.col != 2)].reset_index(drop=True)
    same(kx.events(kx.mask_pixels(ds, [(1, 2)])), unmasked)
    same(kx.events(ds.where(ds.time_series > 500)), expected[expected.code > 500].reset_index(drop=True))


@pytest.mark.slow
def test_on_a_cluster(raw):
    with Client(processes=False, n_workers=1, protocol="tcp://", host="127.0.0.1", dashboard_address=None):
        same(kx.events(kx.open_run(raw[0], program="ORT")), naive_events(raw[1]["ORT"]))


def test_a_gated_run_and_an_archive(raw, cli, tmp_path):
    expected = naive_events(raw[1]["ORT"])
    gated = kx.gate(kx.open_run(raw[0], program="ORT"), 20.01e-9, 40.01e-9)
    same(kx.events(gated), expected[expected.time_ps.between(20_010, 40_010)].reset_index(drop=True))
    archive = archived(raw[0], tmp_path / "archive", "--program", "ORT", exit_code=1)
    same(kx.events(kx.open_run(archive)), expected)
    assert cli("export", archive, "--out", tmp_path / "hits.parquet").exit_code == 0
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "hits.parquet"), expected)


def test_a_frame_in_which_every_pixel_fires_and_frames_in_which_none_does(raw):
    ds = kx.open_run(raw[0], program="ORT").isel(frame=slice(3)).load()
    codes = np.zeros((32, 32, 3), np.int16)
    ds["time_series"].values[:] = codes
    assert len(kx.events(ds).compute()) == 0
    codes[..., 1] = np.arange(8180 - 1023, 8181).reshape(32, 32)
    ds["time_series"].values[:] = codes
    same(kx.events(ds), naive_events(codes))


def test_calibrated_times_are_those_of_each_pixel(raw, calibration):
    folder, values = raw
    path, times = calibration
    ds = kx.open_run(folder, program="ORT").isel(row=[9, 3, 1], col=slice(2, None))
    with pytest.warns(kx.KelpieWarning, match=r"no times for \(3, 4\)"):
        calibrated = kx.events(ds, kx.load_calibration(path))
    same(calibrated, naive_events(values["ORT"], rows=[1, 3, 9], cols=range(2, 32), times=times))
    assert calibrated.time_ps.max().compute() != kx.events(ds).time_ps.max().compute()
    with pytest.raises(kx.KelpieError, match="a calibration needs timestamps"):
        kx.events(kx.open_run(folder, program="S0C"), kx.load_calibration(path))
