"""Headline values, and the columns that a catalogue gains by them."""

import shutil
import warnings
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._results.catalog import Row, headline_columns, read_catalog, scan_variables, write_catalog
from kelpiex._results.headlines import as_columns, headlines

RELEASED = Path(__file__).parents[1] / "formats"


def own(rate=-1, units="1/s", **more):
    variables = {"rate": ((), rate, {"units": units}), "rate_error": ((), 0.5, {"units": units})}
    return xr.Dataset(variables | {"curve": ("n", [1, 2])} | more, attrs={"analysis": "glow"})


def row(name, groups, **scan):
    values, columns = as_columns(headlines(groups))
    return Row({"result": name, "status": "done"} | values, scan=scan, described=columns)


def catalogue(folder, *rows):
    write_catalog(folder / "catalog.h5", rows)
    return kx.load_catalog(folder)


def test_each_headline_is_its_own_variable_with_its_error():
    groups = {name: node.to_dataset() for name, node in kx.load(RELEASED / "results-v1.h5").children.items()}
    fit = next(each for each in groups.values() if each.attrs["analysis"] == "fit_peak")
    fit = fit.drop_vars(["sigma", "sigma_error", "car", "car_error"])
    fit = fit.assign(sigma=70.0, sigma_error=2.0, car=9.0, car_error=np.nan)
    values, columns = as_columns(headlines({"dcr": groups["dcr"], "fit": fit}))
    assert (values["peak_sigma"], values["peak_sigma_error"], values["car"]) == (70, 2, 9)
    assert values["median_dcr"] == groups["dcr"].median_dcr
    assert np.isnan(values["car_error"])
    assert (columns["peak_sigma_error"].units, columns["hot_fraction"].percent) == ("ps", True)
    assert "car" not in headlines({"one": fit, "two": fit.assign(car=8.0)})


def test_users_scalars_are_columns_that_survive_a_rewrite(tmp_path):
    path = shutil.copy(RELEASED / "catalog-v1.h5", tmp_path / "catalog.h5")
    before = kx.load_catalog(path)
    mine = own(good=True, word="dim", when=np.datetime64("2026-01-02T03:04:05", "ns"))
    runs = catalogue(tmp_path, *read_catalog(path), row("zz.h5", {"glow": mine}))
    pd.testing.assert_frame_equal(runs[before.columns][:2], before)
    assert runs.glow_rate.isna().tolist() == [True, True, False]
    last = runs.iloc[-1]
    assert (last.glow_rate, last.glow_rate_error, last.glow_good, last.glow_word) == (-1, 0.5, 1, "dim")
    assert last.glow_when == pd.Timestamp("2026-01-02T03:04:05Z")
    assert "glow_curve" not in runs
    assert scan_variables(runs) == ["board", "bias_v"]
    again = catalogue(tmp_path, *read_catalog(path))
    pd.testing.assert_frame_equal(again, runs)
    assert headline_columns(again[again.status == "done"])["glow_rate"].units == "1/s"
    with warnings.catch_warnings(action="error"), xr.open_datatree(path, engine="h5netcdf") as tree:
        assert tree["runs"].glow_rate.dims == ("run",)

    with h5py.File(path, "r+") as file:
        file["runs/glow_rate"].resize((2,))
    with pytest.raises(kx.KelpieError, match=r"damaged.*glow_rate"):
        kx.load_catalog(path)


def test_a_catalogue_keeps_every_dataset_that_the_first_release_requires(tmp_path):
    catalogue(tmp_path, row("a", {"glow": own()}))
    with h5py.File(RELEASED / "catalog-v1.h5") as old, h5py.File(tmp_path / "catalog.h5") as new:
        for name, was in old["runs"].items():
            now = new["runs"][name]
            assert (now.dtype, now.attrs.get("units")) == (was.dtype, was.attrs.get("units"))


def test_no_two_quantities_share_a_column(tmp_path):
    runs = catalogue(tmp_path, row("a", {"glow": own(3)}, glow_rate=7.0))
    assert (runs.glow_rate[0], runs.other_glow_rate[0], runs.other_glow_rate_error[0]) == (7, 3, 0.5)
    assert scan_variables(runs) == ["glow_rate"]

    runs = catalogue(tmp_path, row("a", {"peak": own(sigma=4.0), "n": own(files=5)}))
    assert (runs.other_peak_sigma[0], runs.other_n_files[0]) == (4, 5)
    assert pd.isna([runs.peak_sigma[0], runs.n_files[0]]).all()

    runs = catalogue(tmp_path, row("a", {"glow": own(3000)}), row("b", {"glow": own(3, "kHz")}))
    np.testing.assert_array_equal(runs[["glow_rate", "other_glow_rate"]], [[3000, np.nan], [np.nan, 3]])
    assert headline_columns(runs)["other_glow_rate"].units == "kHz"
    assert catalogue(tmp_path, read_catalog(tmp_path / "catalog.h5")[1]).glow_rate[0] == 3
