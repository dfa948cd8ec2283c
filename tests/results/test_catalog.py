"""The catalogue of a campaign."""

import csv
import os
import shutil
import warnings

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import kelpiex as kx
from tests import naive
from tests.support.campaigns import N_FRAMES, add_run


@pytest.fixture
def campaign(cli, tmp_path):
    """A run with a hot pixel, a run without, and one that fails."""
    raw, out = tmp_path / "raw", tmp_path / "out"
    add_run(raw, "A_S0C", (1, 2), bias_voltage_v=21.0)
    pixels = np.zeros((32, 32, N_FRAMES), np.int64)
    pixels[7, 9] = 5 * 32
    for number in (1, 2):
        (raw / f"A_S0C{number}.bin").write_bytes(naive.bytes_of(pixels))
    add_run(raw, "B_S0C")
    add_run(raw, "C_S0C")
    os.truncate(raw / "C_S0C1.bin", 0)
    cli("reprocess", raw, "--out", out)
    return raw, out


def test_one_row_a_run_with_its_settings_figures_files_and_hot_pixels(campaign):
    raw, out = campaign
    runs = kx.load_catalog(out)
    pd.testing.assert_frame_equal(runs, kx.load_catalog(out / "catalog.h5"))
    assert runs.status.tolist() == ["done", "done", "failed"]
    hot, _, failed = runs.itertuples()
    assert (hot.bias_voltage_v, hot.n_frames, hot.hits) == (21, 2 * N_FRAMES, 10 * N_FRAMES)
    assert hot.mean_rate == pytest.approx(5 / 8e-6 / 1024)
    assert hot.files == [str(raw / "A_S0C1.bin"), str(raw / "A_S0C2.bin")]
    assert runs.hot_pixels.tolist() == [[(7, 9)], [], []]
    assert "C_S0C1.bin is empty" in failed.error
    assert pd.isna([failed.hits, failed.median_rate, failed.verdict]).all()


def test_the_file_keeps_the_conventions(campaign):
    path = campaign[1] / "catalog.h5"
    with h5py.File(path) as file:
        assert file.attrs["format"] == "kelpiex-catalog"
        assert {"done", "failed"} <= h5py.check_enum_dtype(file["runs/status"].dtype).keys()
        assert file["runs/file_offsets"][:].tolist() == [0, 2, 3, 4]
        assert file["runs/hits"].maxshape == (None,)
    with warnings.catch_warnings(action="error"), xr.open_datatree(path, engine="h5netcdf") as tree:
        assert tree["runs"].sizes["run"] == 3
    with h5py.File(path, "r+") as file:
        file["runs/file_offsets"][1] = 9
    with pytest.raises(kx.KelpieError, match="offsets"):
        kx.load_catalog(path)


@pytest.mark.parametrize("lose", [os.remove, lambda path: os.truncate(path, path.stat().st_size // 2)])
def test_a_lost_catalogue_comes_back_from_the_results(cli, campaign, lose):
    raw, out = campaign
    before = kx.load_catalog(out)
    lose(out / "catalog.h5")
    assert "0 done, 2 skipped" in cli("reprocess", raw, "--out", out).stdout
    pd.testing.assert_frame_equal(kx.load_catalog(out)[:2], before[:2])


def test_rows_of_other_runs_stay_until_nothing_is_left_of_them(cli, campaign):
    raw, out = campaign
    cli("reprocess", raw, "--out", out, "--prefix", "A")
    assert len(kx.load_catalog(out)) == 3
    (out / "B_S0C.h5").unlink()
    (raw / "C_S0C1.bin").unlink()
    cli("reprocess", raw, "--out", out, "--prefix", "A")
    assert kx.load_catalog(out).prefix.tolist() == ["A"]


@pytest.mark.slow
def test_a_run_that_changes_its_name_is_not_listed_twice(cli, campaign):
    raw, out = campaign
    add_run(raw, "B_S0C", (5,), shutter_s=1e-6)
    assert "B_S0C.h5 is out of date" in cli("reprocess", raw, "--out", out).stderr
    assert kx.load_catalog(out).result.tolist() == ["A_S0C.h5", "B_S0C_1.h5", "B_S0C_5.h5", "C_S0C.h5"]
    cli("report", out)
    assert (out / "report.html").read_text("utf-8").count("The catalogue does not list this result") == 1


def test_results_of_renamed_files_are_named(cli, campaign):
    raw, out = campaign
    (raw / "B_S0C1.bin").rename(raw / "D_S0C1.bin")
    assert "the raw files of B_S0C.h5 are gone" in cli("reprocess", raw, "--out", out).stderr


@pytest.mark.slow
def test_a_lost_catalogue_comes_back_for_every_root(cli, campaign, tmp_path):
    raw, out = campaign
    add_run(tmp_path / "day2" / "dark", "DCR_19V_S0C")
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('[defaults]\nscan_from_name = "{bias_v}V"')
    cli("reprocess", tmp_path / "day2", "--out", out, "--recipe", recipe)
    shutil.rmtree(tmp_path / "day2")
    kx.save(out / "mine.h5", kx.hitmap(kx.open_run(raw, prefix="A")))
    before = kx.load_catalog(out).query("status == 'done'").reset_index(drop=True)
    shutil.copytree(out, tmp_path / "copy")
    (tmp_path / "copy").rename(out / "another_campaign")
    (out / "catalog.h5").unlink()
    cli("reprocess", raw, "--out", out, "--prefix", "B")
    assert before.bias_v.tolist()[2] == 19
    pd.testing.assert_frame_equal(kx.load_catalog(out), before)


def test_other_paths_are_refused_by_name(campaign):
    raw, out = campaign
    with pytest.raises(kx.KelpieError, match="not a catalogue"):
        kx.load_catalog(out / "A_S0C.h5")
    with pytest.raises(kx.KelpieError, match=r"catalog\.h5"):
        kx.load_catalog(raw)


def test_names_stay_text_in_a_csv_and_no_other_file_is_replaced(cli, tmp_path):
    add_run(tmp_path / "raw", "=1+1_S0C", bias_voltage_v=-22.0)
    arguments = ("reprocess", tmp_path / "raw", "--out", tmp_path / "out", "--csv")
    assert [cli(*arguments, tmp_path / "runs.csv").exit_code for _ in range(2)] == [0, 0]
    with open(tmp_path / "runs.csv", encoding="utf-8-sig", newline="") as stream:
        (row,) = csv.DictReader(stream)
    assert (row["prefix"], row["bias_voltage_v"], row["run_number"]) == ("'=1+1", "-22.0", "")

    theirs = shutil.copy(tmp_path / "raw" / "metadata.json", tmp_path / "theirs.csv")
    assert cli(*arguments, theirs).exit_code == 2
    assert theirs.read_bytes() == (tmp_path / "raw" / "metadata.json").read_bytes()
