"""Datasets of the user's own are saved, loaded, validated and plotted without the code that made them."""

import warnings
from itertools import combinations

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import kelpiex as kx
from kelpiex._campaign.result_file import _checksum, _has_checksum
from kelpiex._hdf5.writer import stored_forms
from kelpiex._plot.plot import views_of
from kelpiex._results.layout import RESULTS
from kelpiex._schema.labelled import as_dataset
from kelpiex._schema.shared import PROVENANCE

TIMES = np.array(["2026-01-02T03:04:05.000000006", "NaT", "1999-12-31"], "datetime64[ns]")
NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
GRID = xr.DataArray(np.arange(6.0).reshape(2, 3), {"a": [5, 7], "b": ["x", "$y$", "ž"]}, name="grid")
ATTRS = {"text": "ž", "n": 3, "x": 0.5, "no": None, "yes": True, "list": [1, "a"], "map": {"a": [1]}, "": ""}
CASES = {
    "numbers": xr.Dataset({f"v{np.dtype(each).name}": ("x", np.array([0, 1, 7], each)) for each in NUMBERS}),
    "scalars": xr.Dataset({"n": -1, "x": np.nan, "ok": True, "word": "dim", "when": TIMES[0], "big": 2**63}),
    "text": xr.Dataset(
        {
            "u": ("x", ["a", "", "žž"]),
            "o": ("x", np.array(["a", "b", ""], object)),
            "s": ("x", [b"a", b"\xff", b""]),
        }
    ),
    "times": xr.Dataset(
        {"when": ("t", TIMES), "wait": ("t", TIMES - TIMES[2]), "y": ("t", [1.0, 2, 3])},
        {"t": pd.date_range("2026-01-01", periods=3, freq="h")},
    ),
    "coordinates": GRID.to_dataset().assign_coords(
        {"on both": GRID.variable * 2, "one": 4, "alone": ("c", [1.5]), "program": ("a", ["S0C", "S1C"])}
    ),
    "stacked": GRID.stack(cell=("a", "b")).to_dataset(),
    "binned": xr.Dataset({"y": ("x", [1.0, 2, 4])}, {"x": [1, 2, 3]}).groupby_bins("x", [0, 2, 5]).mean(),
    "attrs": xr.Dataset({"y": ("x", [1, 2], ATTRS | {"edges": np.arange(3.0)})}, attrs=ATTRS),
    "attrs that readers act on": xr.Dataset(
        {
            "a": ("x", [1, 2], {"scale_factor": 10, "_FillValue": 1, "dtype": "bool", "units": "seconds"}),
            "b": ("x", [1, 2], {"units": "frames since the start", "coordinates": "a", "CLASS": "mine"}),
        }
    ),
    "empty": xr.Dataset(
        {"y": ("x", np.zeros(0)), "z": (("x", "w"), np.zeros((0, 2))), "t": ("x", np.zeros(0, "U1"))}
    ),
    "cube": xr.Dataset({"y": (("x", "w", "z"), np.ones((2, 3, 4)))}),
    "nothing": xr.Dataset(),
    "hitmap": xr.Dataset({"hits": (("row", "col"), np.eye(3))}),
    "dcr": xr.Dataset({"mine": 1.0}, attrs={"analysis": "dcr", "measurement_version": 2}),
}


def axes():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "own.h5"
    kx.save(path, CASES, compress=True)
    return path


def test_it_loads_as_it_was_and_saves_again(saved, tmp_path):
    kx.save(tmp_path / "again.h5", kx.load(saved))
    for tree in (kx.load(saved), kx.load(tmp_path / "again.h5")):
        assert list(tree) == list(CASES)
        for name, ds in CASES.items():
            loaded = tree[name].to_dataset()
            xr.testing.assert_identical(loaded, ds)
            assert dict(loaded.dtypes) == dict(ds.dtypes)
            assert not any(np.shares_memory(a.values, b.values) for a, b in combinations(loaded.values(), 2))


def test_plain_xarray_reads_the_same_numbers_without_a_warning(saved):
    with warnings.catch_warnings(action="error"), xr.open_datatree(saved, engine="h5netcdf") as tree:
        for name, ds in CASES.items():
            assert dict(tree[name].sizes) == dict(ds.sizes)
            for key, values in ds.data_vars.items():
                if values.dtype.kind in "biufc":
                    np.testing.assert_array_equal(tree[name][key].values, values.values, strict=True)
            xr.testing.assert_identical(as_dataset(tree[name]), ds)
        assert tree["times"].when.values[0] == "2026-01-02T03:04:05.000000006Z"
        assert tree["attrs that readers act on"].a.units == "s"


def test_each_view_of_each_can_be_drawn(saved):
    for name, node in kx.load(saved).children.items():
        for view in list(views_of(node.to_dataset()))[:: 6 if name == "numbers" else 1]:
            kx.plot(node, view=view, ax=axes())


def test_arrays_lazy_results_and_nested_trees(tmp_path):
    inner = xr.DataTree.from_dict(
        {"/": xr.Dataset(coords={"a": [5, 7]}, attrs={"k": 1}), "leaf": GRID.to_dataset()}
    )
    tree = xr.DataTree.from_dict({"/": xr.Dataset(attrs={"who": "me", "no": None}), "inner": inner})
    kx.save(tmp_path / "tree.h5", tree)
    loaded = kx.load(tmp_path / "tree.h5")
    assert (loaded.attrs["who"], loaded.attrs["no"], loaded["inner"].attrs) == ("me", None, {"k": 1})
    xr.testing.assert_identical(loaded["inner/leaf"].grid, GRID)
    assert kx.plot(loaded, ax=axes()).axes[0].get_title() == "Grid"

    kx.save(tmp_path / "map.h5", {"z": {"lazy": GRID.chunk(), "bare": GRID.rename(None)}})
    assert list(kx.load(tmp_path / "map.h5")["z"]) == ["lazy", "bare"]
    np.testing.assert_array_equal(kx.load(tmp_path / "map.h5")["z/bare/values"], GRID)
    kx.save(tmp_path / "one.h5", GRID)
    xr.testing.assert_identical(kx.load(tmp_path / "one.h5")["grid"]["grid"], GRID)


def test_a_measurement_keeps_its_provenance_as_built_in_results_do(tmp_path):
    kx.simulate(tmp_path, program="ORT", nframes=20, tail=False)
    run = kx.open_run(tmp_path)
    hitmap = kx.hitmap(run).compute()
    attrs = hitmap.attrs | {"analysis": "glow", "measurement_version": 1}
    mine = xr.Dataset({"total": hitmap.hits.sum()}, {name: hitmap[name] for name in PROVENANCE}, attrs)
    kx.save(tmp_path / "out.h5", {"glow": mine, "hitmap": hitmap, "rows": (run.time_series > 0).sum("col")})
    loaded = kx.load(tmp_path / "out.h5")
    xr.testing.assert_identical(loaded["glow"].to_dataset(), mine)
    np.testing.assert_array_equal(loaded["rows"].time_series.sum("frame"), hitmap.hits.sum("col"))
    with h5py.File(tmp_path / "out.h5") as file:
        for name, field in PROVENANCE.items():
            own, built_in = (file[group][field.path(name)] for group in ("glow", "hitmap"))
            np.testing.assert_array_equal(own[()], built_in[()], strict=True)
            assert own.attrs.get("units") == field.units


def test_pandas_types_are_stored_as_plain_ones_and_pass_a_campaigns_checksum(tmp_path):
    table = {"n": pd.array([1, None], "Int64"), "k": pd.Categorical([4, 4]), "word": ["a", None]}
    ds = pd.DataFrame(table | {"t": pd.date_range("2026", periods=2, tz="Etc/GMT-1")}).to_xarray()
    kx.save(tmp_path / "out.h5", ds)
    loaded = kx.load(tmp_path / "out.h5")["result"].to_dataset()
    np.testing.assert_array_equal([loaded.n, loaded.k], [[1, np.nan], [4, 4]])
    assert loaded.word.values.tolist() == ["a", ""]
    assert loaded.t.values[0] == np.datetime64("2025-12-31T23:00")
    assert _has_checksum({"own": loaded}, _checksum(stored_forms(RESULTS, {"own": ds}, "")))


def never(block):
    raise AssertionError("computed before it was refused")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (xr.Dataset({"y": ("x", [{}, {}])}), "y holds values of the type dict"),
        (xr.Dataset({"y": ("x", np.zeros(2, "i4,f4"))}), "y holds values"),
        (xr.Dataset({"a/b": 1}), "'a/b' is no variable"),
        (xr.Dataset({3: 1}), "3 is no variable"),
        (xr.Dataset({"parameters": 1}), "kept for the settings"),
        (xr.Dataset({"y": ((), 1, {"f": print})}), "attribute f of y"),
        (xr.Dataset({"x": (("x", "y"), np.eye(2))}), "each name once"),
        (xr.DataArray(da.zeros((10**9, 1024), chunks=(10**7, -1))), "Reduce it first"),
        (
            xr.DataTree.from_dict({"/": GRID.to_dataset(), "one": None, "two": None}),
            "children",
        ),
    ],
)
def test_what_cannot_be_stored_is_refused_before_any_computing(tmp_path, bad, cause):
    lazy = xr.DataArray(da.zeros(2).map_blocks(never, meta=np.zeros(0)))
    with pytest.raises(kx.KelpieError, match=cause):
        kx.save(tmp_path / "out.h5", {"lazy": lazy, "bad": bad})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda group: group.pop("grid"), "grid/grid is missing"),
        (lambda group: group["grid"].attrs.create("units", "V"), "units V"),
        (lambda group: (group.pop("a"), group.create_dataset("a", data=[1])), "shape"),
        (lambda group: group.attrs.modify("kelpiex_layout", "{"), "damaged"),
    ],
)
def test_damage_is_rejected(tmp_path, damage, cause):
    kx.save(tmp_path / "out.h5", GRID)
    with h5py.File(tmp_path / "out.h5", "r+") as file:
        damage(file["grid"])
    with pytest.raises(kx.KelpieError, match=cause):
        kx.validate(tmp_path / "out.h5")


def test_the_default_plot_shows_the_numbers_with_their_errors_and_units():
    ds = xr.Dataset(
        {
            "total": ((), 12.34, {"units": "1/s"}),
            "total_error": 0.5,
            "y_error": ("x", [0.5, 1.0]),
            "y": ("x", [3.0, 5.0], {"units": "V"}),
            "grid": GRID,
            "map": (("col", "row"), [[1, 2, 3], [4, 5, 6]]),
        },
        {"x": ("x", [10, 30], {"units": "ps"})},
    )
    ax = kx.plot(ds, ax=axes()).axes[0]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x [ps]", "y [V]")
    assert ax.lines[0].get_xydata().tolist() == [[10, 3], [30, 5]]
    assert [bar[:, 1].tolist() for bar in ax.collections[0].get_segments()] == [[2.5, 3.5], [4, 6]]
    assert kx.plot(xr.DataArray(np.bincount([20, 30], minlength=999)), ax=axes()).axes[0].get_xlim() == (
        18,
        32,
    )
    coarse = ds["map"].assign_coords(row=[0.5, 2.5, 4.5])
    assert kx.plot(coarse, ax=axes()).axes[0].get_xlim() == (-0.5, 5.5)
    figure = kx.plot(ds, view="grid", ax=axes())
    figure.draw_without_rendering()
    np.testing.assert_array_equal(figure.axes[0].collections[0].get_array(), GRID)
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()) == ("b", "a")
    np.testing.assert_array_equal(
        kx.plot(ds, view="map", ax=axes()).axes[0].images[0].get_array(), ds["map"].T
    )
    assert kx.plot(ds, view="total", ax=axes()).axes[0].texts[0].get_text() == "total = 12.34 ± 0.50 1/s"
