"""Which Datasets are proved to be selections. tests/engine/test_chains.py holds both paths to NumPy."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._compat import dask_internals
from kelpiex._engine.frames import frames_of
from tests import naive

SETTINGS = {"nframes": 14, "shutter_s": 1e-6}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, naive.codes_of(naive.write_run(folder, numbers=[1, 2, 3], n_frames=14, occupancy=0.3))


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize(
    "labels", [["idle"], ["file_id"], ["frame_in_file"], ["idle", "file_id", "frame_in_file", "row", "col"]]
)
def test_a_selection_without_some_labels_is_still_read_from_its_files(written, chunks, labels):
    folder, codes = written
    run = xr.open_dataset(folder, engine="kelpie", chunks=chunks, **SETTINGS)
    ds = run.isel(frame=slice(3, None), row=slice(4, 9)).drop_vars(labels)
    assert frames_of(ds).is_compiled
    result = kx.hitmap(ds).compute()
    np.testing.assert_array_equal(result.hits, (codes[4:9, :, 3:] > 0).sum(-1))
    assert result.file_frames.values.tolist() == [11, 14, 14]


@pytest.mark.parametrize("chunks", [None, {}])
def test_labels_that_were_loaded_keep_the_compiled_path_until_they_are_changed(written, chunks):
    folder, codes = written
    run = xr.open_dataset(folder, engine="kelpie", chunks=chunks, **SETTINGS).isel(frame=slice(3, None))
    unread = run.assign_coords(valid=("frame", np.zeros(39, bool)))
    assert not frames_of(unread).is_compiled
    for label in ("idle", "valid", "file_id", "frame_in_file"):
        run[label].load()
    assert frames_of(run).is_compiled
    assert frames_of(run.isel(frame=slice(None, None, 2))).is_compiled
    changed = run.assign_coords(valid=("frame", np.arange(39) != 5))
    assert not frames_of(changed).is_compiled
    np.testing.assert_array_equal(kx.hitmap(changed).hits, (np.delete(codes[..., 3:], 5, -1) > 0).sum(-1))


@pytest.mark.parametrize(
    "change",
    [
        abs,
        np.sort,
        lambda data: data.astype("int32"),
        lambda data: data.real.round(),
        lambda data: data.conj(),
        lambda data: data.view("uint16") % 99,
        lambda data: data.cumsum(-1) % 99,
        lambda data: data.reshape(1024, -1).reshape(data.shape),
        lambda data: da.flip(data, 0) & 7,
        lambda data: da.stack([data, data]).max(0),
        lambda data: da.nan_to_num(data),
        lambda data: da.ma.filled(da.ma.masked_less(data, 5), 0),
        lambda data: da.einsum("rcf,r->rcf", data, np.ones(32, int)),
        lambda data: da.isin(data, [1, 2]) * 1,
        lambda data: da.map_overlap(np.flipud, data, depth=1, boundary="reflect"),
        lambda data: data.map_blocks(np.ascontiguousarray),
        lambda data: da.concatenate([data[..., :14].persist(), data[..., 14:]], -1),
    ],
)
@pytest.mark.filterwarnings("ignore:The `numpy.sort`:FutureWarning")
def test_other_work_is_refused_by_the_stand_in_and_done_by_dask(written, change):
    run = kx.open_run(written[0], **SETTINGS)
    changed = run.assign(time_series=run.time_series.copy(data=change(run.time_series.data)))
    np.testing.assert_array_equal(kx.hitmap(changed).hits, (changed.time_series.values > 0).sum(-1))


def test_a_change_in_dask_is_not_taken_for_a_change_of_the_frames(written, monkeypatch):
    monkeypatch.delattr(dask_internals, "GraphNode")
    with pytest.raises(NameError):
        kx.hitmap(kx.open_run(written[0], **SETTINGS).isel(frame=slice(3, None)))
