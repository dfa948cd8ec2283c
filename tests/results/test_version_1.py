"""Results that were stored in format version 1 open whole, and work wherever today's do.

The release ea1a4b8 made `version-1.tar.xz` from simulated runs. `results-v1-all.h5` in it has every group,
optional dataset and kind of user's own result that this release could write, and `campaign-v1` is an
output folder of its `reprocess`. The other two files are those of the release 0d69530.
"""

import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import kelpiex as kx
from kelpiex._engine import registry
from kelpiex._plot.plot import named_views
from kelpiex._results.layout import kind_of
from kelpiex._schema.labelled import as_dataset
from kelpiex._schema.spec import Field, Migration
from tests.report.pages import runs_of
from tests.support.campaigns import statuses
from tests.support.marks import slow
from tests.support.stored import FORMATS, version_1

ALL = "results-v1-all.h5"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = version_1(tmp_path_factory.mktemp("version_1"))
    for name in ("results-v1.h5", "numbers-0d69530.h5"):
        shutil.copy(FORMATS / name, folder)
    return folder


@pytest.fixture(scope="module")
def loaded(old):
    return {name: node.to_dataset() for name, node in kx.load(old / ALL).children.items()}


def stored_values(group):
    """Read with h5py alone."""
    for name, dataset in [*group.items(), *group["parameters"].items()]:
        if isinstance(dataset, h5py.Dataset) and "long_name" in dataset.attrs:
            values = dataset.asstr()[()] if dataset.dtype == object else dataset[()]
            if labels := h5py.check_enum_dtype(dataset.dtype):
                by_code = {code: label for label, code in labels.items()} | {-1: ""}
                values = np.vectorize(by_code.get, [object])(values)
            elif name == "start_time":
                values = np.datetime64(values.removesuffix("Z"), "ns")
            yield name, values


@pytest.mark.parametrize("file", [ALL, "results-v1.h5", "numbers-0d69530.h5"])
def test_every_stored_value_is_still_there(old, loaded, file):
    groups = loaded if file == ALL else kx.load(old / file).children
    with h5py.File(old / file) as stored:
        assert (stored.attrs["version"], list(groups)) == (1, list(stored))
        for group, result in groups.items():
            kind = kind_of(result)
            for name, values in stored_values(stored[group]) if kind else ():
                now = kind.migration.renamed.get(name, name)
                assert "corrected" in name or now.replace("_uncorrected", "") == name, f"{group}/{name}"
                np.testing.assert_array_equal(result[now], values, err_msg=f"{group}/{name}")


def test_users_own_results_are_not_migrated(old, loaded):
    glow, mine = loaded["glow"], loaded["mine"]
    np.testing.assert_array_equal(glow.dcr, loaded["hitmap"].hits.sum("col"))
    assert (glow.attrs["measurement_version"], glow.total.units, glow.program) == ("2", "1/s", "ORT")
    assert mine.attrs == {"no": None, "sample": "D0"}
    assert mine.y.attrs == {"units": "seconds", "scale_factor": 3, "list": [1, "a"]}
    assert (mine.wait[1], mine.wait.units) == (np.timedelta64(2, "s"), "slow")


@pytest.mark.slow
def test_they_are_saved_again_in_todays_version(loaded, tmp_path):
    kx.save(tmp_path / "again.h5", loaded)
    again = kx.load(tmp_path / "again.h5")
    for name, result in loaded.items():
        xr.testing.assert_identical(again[name].to_dataset(), result)


@pytest.mark.slow
def test_plain_xarray_gives_our_functions_the_same(old, loaded):
    with xr.open_datatree(old / ALL, engine="h5netcdf") as tree:
        for name, result in loaded.items():
            xr.testing.assert_identical(as_dataset(tree[name].to_dataset()), result)


@pytest.mark.slow
def test_each_is_drawn(loaded):
    for result in loaded.values():
        for view in named_views(result) or [None]:
            kx.plot(result, view=view, ax=Figure().add_subplot())


@pytest.mark.slow
def test_each_that_adds_up_is_pooled(loaded):
    for name, result in loaded.items():
        if (kind := kind_of(result)) and kind.computation.derive:
            pooled = kx.pool([result])
            for key, field in kind.fields.items():
                if field.adds and key in result:
                    np.testing.assert_array_equal(pooled[key], result[key], err_msg=f"{name}/{key}")


@pytest.mark.slow
def test_they_serve_as_inputs(loaded, tmp_path):
    kx.simulate(tmp_path, nframes=50, n_files=1, light=0.5, clock_period_s=20e-9, tail=False)
    run = kx.open_run(tmp_path, clock_period_s=20e-9).isel(row=slice(4, 12), col=slice(4, 12))
    for name in ("calibrate_tdc", "calibration_with_delays", "calibration_averaged", "calibration_of_taps"):
        assert kx.coincidences(run, [(5, 5)], [(9, 10)], calibration=loaded[name]).counts.sum() > 0
    assert float(kx.fit_peak(loaded["coincidences"]).centre) == pytest.approx(
        float(loaded["fit_peak"].centre), abs=3 * float(loaded["fit_peak"].centre_error)
    )
    assert float(kx.project(loaded["joint_distribution"], "sum").width_row) > 0
    assert kx.conditional_image(loaded["joint_distribution"], [(14, 14)]).excess.sum() > 0
    assert kx.full_sensor([loaded["crosstalk"]]).sizes["row"] == 64


@pytest.mark.parametrize("way", [kx.load, *slow(lambda path: xr.open_datatree(path, engine="h5netcdf"))])
def test_a_migration_renames_derives_and_fills(old, monkeypatch, way):
    hitmap, path = registry.KINDS["hitmap"], old / "campaign-v1/lamp/a_S0C.h5"
    new = {name: Field("float64", ("row", "col"), name) for name in ("was", "twice", "unknown")}
    migration = Migration(
        renamed={"hits_per_frame": "was"}, derive=lambda r: {"twice": 2 * r.was, "hits": 0 * r.hits}
    )
    changed = replace(hitmap, fields={**hitmap.fields, **new}, migration=migration, relations={})
    monkeypatch.setitem(registry._registered, "hitmap", changed)
    with way(path) as tree, h5py.File(path) as file:
        result = as_dataset(tree["hitmap"])
        np.testing.assert_array_equal(result.twice, 2 * file["hitmap/hits_per_frame"][()])
        np.testing.assert_array_equal(result.hits, file["hitmap/hits"])
    assert result.unknown.shape == (32, 32)
    assert np.isnan([result.unknown, result.hits_per_frame]).all()
    assert (result.was.long_name, "do not give" in result.nan_reason.item()) == ("was", True)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: f.pop("hitmap/hits"), "hits"),
        (lambda f: f.pop("dcr/n_frames"), "n_frames"),
        (lambda f: f["dcr/dcr"].attrs.modify("units", "kHz"), "units kHz"),
        (lambda f: f["dcr/hits"].write_direct(np.ones((32, 32), "i8")), "breaks the rule"),
    ],
)
def test_damage_is_still_rejected(old, tmp_path, damage, cause):
    path = shutil.copy(old / "campaign-v1/lamp/a_S0C.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        damage(file)
    for read in (kx.validate, kx.load):
        with pytest.raises(kx.KelpieError, match=f"damaged.*{cause}"):
            read(path)


def test_the_checksum_is_that_of_the_stored_numbers(old, cli):
    assert cli("check", old / "campaign-v1/pairs/SPDC_ORT.h5").exit_code == 0


def test_the_catalogue_keeps_every_figure_under_a_true_name(old):
    runs = kx.load_catalog(old / "campaign-v1")
    with h5py.File(old / "campaign-v1/catalog.h5") as file:
        assert file["runs/result"].asstr()[:].tolist() == runs.result.tolist()
        stored = {name: each[()] for name, each in file["runs"].items() if each.dtype == float}
    for name, values in stored.items():
        for number, value in enumerate(values if not name.startswith("scan_") else ()):
            figure, error = name.removesuffix("_error"), "_error" * name.endswith("_error")
            figure = figure if runs.folder[number] == "dark" else figure.replace("dcr", "rate")
            now = [runs.iloc[number].get(figure + suffix + error) for suffix in ("", "_uncorrected")]
            assert np.isnan(value) or value in now, name
    assert runs[runs.folder != "dark"].filter(like="dcr").isna().all(axis=None)


@pytest.mark.slow
def test_the_report_is_made(old, tmp_path):
    page = kx.report(old / "campaign-v1", out=tmp_path / "report.html")
    assert "cannot be drawn" not in page.read_text("utf-8")
    assert [name for name, row in runs_of(page).items() if row["Median DCR [1/s]"]] == [
        "dark/a_S0C",
        "dark/a_S0T",
    ]


@pytest.mark.slow
def test_a_campaign_redoes_them_once_and_lists_the_others_anew(old, cli, tmp_path):
    out = shutil.copytree(old / "campaign-v1", tmp_path / "out")
    kx.simulate(
        tmp_path / "raw/dark", program="S0C", prefix="a", median_dcr=5000, n_files=1, nframes=300, tail=False
    )
    for status in ("done", "skipped"):
        assert statuses(cli("reprocess", tmp_path / "raw", "--out", out).stdout) == {"dark/a_S0C.h5": status}
    assert kx.load(out / "dark/a_S0C.h5").attrs["version"] == 2
    runs = kx.load_catalog(out).set_index("result")
    assert len(runs) == 4
    assert runs.median_dcr["dark/a_S0T.h5"] == kx.load(out / "dark/a_S0T.h5")["dcr"].median_dcr
