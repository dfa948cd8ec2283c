import signal
import subprocess
import sys
import textwrap
import threading
import warnings
from contextlib import nullcontext
from datetime import UTC, date, datetime, timedelta
from itertools import product
from operator import itemgetter
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import kelpiex as kx
from kelpiex._hdf5 import writer
from kelpiex._results.catalog_layout import CATALOG, RUNS
from kelpiex._schema.labelled import as_dataset, labelled
from tests.support.marks import slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("měření")
    for program in ("ORT", "coincS0S1", "ORS0S1"):
        kx.simulate(folder, program=program, nframes=100, light=0.2, clock_period_s=5e-9, tail=False)
    ds = kx.mask_pixels(kx.open_run(folder, program="ORT", clock_period_s=5e-9), [(1, 2)])
    names = ["hitmap", "dcr", "code_histogram", "coincidences", "drift", "quality"]
    tree = kx.analyse(ds, names, a=[(8, 8)], b=[(9, 9), (1, 2)])
    both, either = (kx.open_run(folder, program=program) for program in ("coincS0S1", "ORS0S1"))
    tree["crosstalk"] = kx.crosstalk(both=both, either=either)
    return tree.compute()


@pytest.fixture(scope="module")
def saved_bytes(results, tmp_path_factory):
    kx.save(path := tmp_path_factory.mktemp("saved") / "out.h5", results)
    return path.read_bytes()


@pytest.fixture
def saved(saved_bytes, tmp_path):
    (tmp_path / "out.h5").write_bytes(saved_bytes)
    return tmp_path / "out.h5"


def test_results_load_as_they_were_and_save_again(results, saved, tmp_path):
    kx.save(tmp_path / "again.h5", kx.load(saved), compress=True)
    for loaded in (kx.load(saved), kx.load(tmp_path / "again.h5")):
        assert list(loaded) == list(results)
        for name in results:
            xr.testing.assert_identical(loaded[name].to_dataset(), results[name].to_dataset())
            assert dict(loaded[name].to_dataset().dtypes) == dict(results[name].to_dataset().dtypes)


NOTED = {
    **{"text": "ž", "empty": "", "whole": 3, "real": -20.5, "huge": 10**30, "no": None, "yes": True},
    **{"list": [1, "a", [2.5]], "tuple": (1, (2, 3)), "set": {1, 2}, "complex": 1j, "bytes": b"\xff"},
    **{"dict": {"a": (1,), "kelpiex_type": 2}, "numbered": {(3, 4): "hot"}, "slice": slice(2, None)},
    **{"when": datetime(2026, 1, 2, 3, tzinfo=UTC), "day": date(2026, 1, 2), "wait": timedelta(1, 2, 3)},
    **{"path": Path("a") / "b", "stamp": pd.Timestamp("2026-01-02T03:04:05.000000006"), "range": range(3)},
    **{"row": np.arange(3), "one": np.ones(1, "f4"), "map": np.eye(2, dtype=bool), "words": np.array(["a"])},
    **{"start": np.datetime64("2026-01-02"), "gate": np.timedelta64(8, "ns"), "flag": np.True_},
    **{"scale_factor": 10, "_FillValue": 0, "coordinates": "mine", "long_name": "my own label", 7: "seven"},
}


def test_attributes_that_a_user_adds_come_back_with_their_types(results, tmp_path):
    built_in = results["dcr"].to_dataset().copy(deep=True)
    groups = {"dcr": built_in, "own": built_in.drop_attrs(deep=False).copy(deep=True)}
    owners = (lambda ds: ds, *(itemgetter(name) for name in ("hits", "row", "shutter_s")))
    for ds, owner in product(groups.values(), owners):
        owner(ds).attrs.update(NOTED)
    kx.save(tmp_path / "out.h5", groups)
    with xr.open_datatree(tmp_path / "out.h5", engine="h5netcdf") as opened:
        np.testing.assert_array_equal(opened["dcr"].hits, built_in.hits)
        for tree, name, owner in product((kx.load(tmp_path / "out.h5"), opened), groups, owners):
            back = owner(as_dataset(tree[name])).attrs
            assert {key: repr(back[key]) for key in NOTED} == {key: repr(NOTED[key]) for key in NOTED}


def test_one_result_goes_under_the_name_of_its_function(results, tmp_path):
    kx.save(tmp_path / "new" / "one.h5", results["drift"])
    assert list(kx.load(tmp_path / "new" / "one.h5")) == ["hitmap"]


def test_the_conventions(saved):
    with h5py.File(saved) as file:
        assert (file.attrs["format"], file.attrs["version"]) == ("kelpiex-results", 2)
        assert file.attrs["kelpiex_version"] == kx.__version__
        assert datetime.fromisoformat(file.attrs["created"]).utcoffset().total_seconds() == 0
        assert file["dcr/dcr"].attrs["units"] == "1/s"
        assert "units" not in file["dcr/hits"].attrs
        assert file["dcr/hits"].compression is None
        assert "t_B - t_A" in file["coincidences/delta"].attrs["convention"]
        parameters = file["crosstalk/parameters"]
        assert (parameters["shutter_s"][()], parameters["shutter_s"].attrs["units"]) == (8e-6, "s")
        assert parameters["run_number"][()] == parameters["run_number"].fillvalue == -1
        assert np.isnan([parameters["clock_period_s"][()], parameters["clock_period_s"].fillvalue]).all()
        assert parameters["start_time"][()] == b""
        assert h5py.check_enum_dtype(file["quality/verdict"].dtype)["fail"] == 3
        assert [path.decode()[-12:] for path in file["hitmap/file_path"]] == ["SIM_ORT1.bin", "SIM_ORT2.bin"]
        assert file["hitmap/file_frames"][:].tolist() == [100, 100]


def test_plain_xarray_opens_it_without_a_warning(results, saved):
    with warnings.catch_warnings(action="error"), xr.open_datatree(saved, engine="h5netcdf") as tree:
        assert tree["coincidences"].counts.dims == ("lag", "pair", "delta")
        assert tree["hitmap"].hits.dtype == np.int64
        assert tree["dcr"].hot.dtype == bool
        assert not any("phony" in str(dim) for node in tree.subtree for dim in node.dims)
        np.testing.assert_array_equal(tree["drift"].hits, results["drift"].hits)


def replace(file, path, values):
    attrs = {key: value for key, value in file[path].attrs.items() if isinstance(value, str)}
    del file[path]
    file.create_dataset(path, data=values).attrs.update(attrs)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: f.pop("hitmap/hits"), "hitmap/hits is missing"),
        (lambda f: f.pop("dcr/parameters/shutter_s"), "shutter_s is missing"),
        (lambda f: f.pop("dcr/garbage_frames"), "garbage_frames is missing"),
        (lambda f: replace(f, "hitmap/hits", np.zeros((32, 32), "f8")), "dtype float64"),
        (lambda f: replace(f, "hitmap/hits", np.zeros((32, 32), "i4")), "dtype int32"),
        (lambda f: replace(f, "quality/verdict", f["quality/verdict"][:].astype("i8")), "not an enum"),
        (lambda f: replace(f, "hitmap/hits", np.zeros((32, 31), "i8")), r"shape \(32, 31\)"),
        (lambda f: replace(f, "dcr/hits", np.zeros(1024, "i8")), r"shape \(1024,\)"),
        (lambda f: replace(f, "hitmap/file_frames", np.zeros(3, "i8")), r"shape \(3,\), not \(2,\)"),
        (lambda f: f["dcr/dcr"].attrs.modify("units", "kHz"), "units kHz"),
        (lambda f: f["dcr/hits"].write_direct(np.zeros((32, 32), "i8")), "dcr_uncorrected is hits /"),
        (lambda f: f["coincidences/counts"].write_direct(-f["coincidences/counts"][:]), "not negative"),
        (lambda f: f.attrs.modify("version", 3), "unknown version 3"),
        (lambda f: f.attrs.modify("format", "other"), "not a kelpiex file"),
        (lambda f: f.attrs.pop("created"), "created is missing"),
        (lambda f: f.clear(), "no group"),
    ],
)
def test_damage_is_rejected(saved, damage, cause):
    with h5py.File(saved, "r+") as file:
        damage(file)
    for read in (kx.validate, kx.load):
        with pytest.raises(kx.KelpieError, match=rf"out.h5.*{cause}"):
            read(saved)


@pytest.mark.parametrize("offsets", [[1, 2, 3], [0, 2, 2], [0, 4, 3]])
def test_bad_offsets_are_rejected(tmp_path, offsets):
    sizes = {"run": 2, "run_edge": 3}
    values = {name: [field.not_given] * sizes.get(field.dims[0], 3) for name, field in RUNS.fields.items()}
    values |= {name: [0, 1, 3] for name, field in RUNS.fields.items() if field.offsets}
    writer.write_file(tmp_path / "c.h5", CATALOG, {"runs": labelled(RUNS, values, {})}, overwrite=False)
    with h5py.File(tmp_path / "c.h5", "r+") as file:
        file["runs/file_offsets"][:] = offsets
    with pytest.raises(kx.KelpieError, match="file_offsets has bad offsets"):
        kx.validate(tmp_path / "c.h5")


def test_unknown_extra_fields_are_accepted_and_named(results, saved):
    with h5py.File(saved, "r+") as file:
        file.attrs["shift"] = 3
        file["hitmap/later_addition"] = np.arange(5)
        file["hitmap/parameters/temperature"] = 21.0
        file.create_group("later_kind").attrs["analysis"] = "later_kind"
    with pytest.warns(kx.KelpieWarning, match="hitmap/later_addition, hitmap/parameters/temperature, which"):
        loaded = kx.load(saved)
    xr.testing.assert_identical(loaded["hitmap"].to_dataset(), results["hitmap"].to_dataset())


@pytest.mark.slow
def test_a_kind_of_a_later_release_loads_and_plots(results, saved, tmp_path):
    with h5py.File(saved, "r+") as file:
        for name in results:
            file[name].attrs["analysis"] = f"later_{name}"
    loaded = kx.load(saved)
    kx.save(tmp_path / "again.h5", loaded)
    for name in results:
        expected = results[name].to_dataset().assign_attrs(analysis=f"later_{name}")
        for tree in (loaded, kx.load(tmp_path / "again.h5")):
            xr.testing.assert_identical(tree[name].to_dataset(), expected)
    assert kx.plot(loaded["dcr"], view="dcr", ax=Figure().add_subplot()).axes[0].images


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda r: r.assign(mine=r.hits), "no mine"),
        (lambda r: r.isel(row=0), "dims"),
        (lambda r: r.assign(hits=r.hits / 2), "not of type int64"),
        (lambda r: r.drop_vars("rate"), "rate is missing"),
        (lambda r: r.assign_attrs(fit=[print]), "attribute fit of the result"),
        (lambda r: r.assign(hits=r.hits.assign_attrs(of=r.rate)), "attribute of of hits is a DataArray"),
        (lambda r: r.hits.values, "Expected a result"),
        (lambda r: {"a/b": r}, "no group name"),
    ],
)
def test_what_is_no_result_is_not_saved(results, tmp_path, change, cause):
    with pytest.raises(kx.KelpieError, match=cause):
        kx.save(tmp_path / "out.h5", change(results["hitmap"].to_dataset()))
    assert list(tmp_path.iterdir()) == []


def test_overwriting_is_on_request_and_spares_readers_and_raw_files(results, saved):
    with pytest.raises(kx.KelpieError, match="overwrite=True"):
        kx.save(saved, results["dcr"])
    refused = pytest.raises(kx.KelpieError, match="open in another program")
    with h5py.File(saved) as reader:
        with refused if sys.platform == "win32" else nullcontext():
            kx.save(saved, results["dcr"], overwrite=True)
        np.testing.assert_array_equal(reader["hitmap/hits"], results["hitmap"].hits)
    if sys.platform == "win32":
        kx.save(saved, results["dcr"], overwrite=True)
    assert list(kx.load(saved)) == ["dcr"]
    with pytest.raises(kx.KelpieError, match="raw files are never overwritten"):
        kx.save(results["hitmap"].file_path.values[0], results["dcr"], overwrite=True)


def save_again_in_a_process(saved, mishap):
    code = f"""
        import os, resource, signal, sys
        import kelpiex as kx
        from kelpiex._hdf5 import writer
        tree = kx.load(sys.argv[1])
        {mishap}
        try:
            kx.save(sys.argv[1], tree, overwrite=True)
        except kx.KelpieError as error:
            print(error)
    """
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), saved], capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_process_killed_while_writing_harms_nothing(saved):
    before = saved.read_bytes()
    kill = "os.kill(os.getpid(), signal.SIGKILL)"
    process = save_again_in_a_process(
        saved, f"w = writer._write_group; writer._write_group = lambda *a: (w(*a), {kill})"
    )
    assert process.returncode == -signal.SIGKILL
    assert saved.read_bytes() == before
    assert sorted(path.suffix for path in saved.parent.iterdir()) == [".h5", ".partial"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("share", [0.5, *slow(0.001, 0.999)])
def test_a_full_disk_harms_nothing(saved, share):
    before = saved.read_bytes()
    room = int(share * len(before))
    process = save_again_in_a_process(saved, f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))")
    assert (process.returncode, process.stderr) == (0, "")
    assert "Cannot write" in process.stdout
    assert "free space" in process.stdout
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("overwrite", [False, True])
def test_two_writers_at_once(results, tmp_path, monkeypatch, overwrite):
    both_written, problems_of = threading.Barrier(2, timeout=60), writer.problems_of
    monkeypatch.setattr(writer, "problems_of", lambda *file: (both_written.wait(), problems_of(*file))[1])
    won = []

    def write(name):
        try:
            kx.save(tmp_path / "out.h5", results[name], overwrite=overwrite)
            won.append(name)
        except kx.KelpieError:
            pass

    threads = [threading.Thread(target=write, args=[name]) for name in ("hitmap", "dcr")]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    (name,) = loaded = kx.load(tmp_path / "out.h5")
    assert name in won
    assert len(won) == 1 + overwrite
    xr.testing.assert_identical(loaded[name].to_dataset(), results[name].to_dataset())
    assert len(list(tmp_path.iterdir())) == 1
