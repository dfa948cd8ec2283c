"""Links, and other spellings of one path."""

import os

import numpy as np
import pytest

import kelpiex as kx
from tests import naive

pytestmark = pytest.mark.skipif(os.name == "nt", reason="links need privileges, and .. ignores them")


def run_in(folder, shutter_s=8e-6):
    naive.write_run(folder, "DCR_S0C")
    naive.write_metadata(folder, naive.record("DCR", "S0C", 2, 40, shutter_s=shutter_s))


def folders(root):
    return [os.path.relpath(folder, root) for folder in kx.find_runs(root).folder]


def test_a_run_is_listed_once_where_it_lies(tmp_path):
    raw = tmp_path / "raw"
    for name in ("raw/z/run2", "disk/day/run3", "disk/run4"):
        run_in(tmp_path / name)
    links = {
        "latest": "z/run2",
        "a": "z",
        "z/run2/loop": "../..",
        "best": "../disk/day/run3",
        "day": "../disk/day",
        "first": "../disk/run4",
        "run4": "../disk/run4",
        "broken": "nowhere",
    }
    for name, target in links.items():
        (raw / name).symlink_to(target)
    assert folders(raw) == ["day/run3", "run4", "z/run2"]


def test_a_link_does_not_hide_a_run_from_its_rule(tmp_path, cli):
    data = naive.write_run(tmp_path / "raw/run2_8us", "DCR_S0C")
    (tmp_path / "raw/latest").symlink_to("run2_8us")
    recipe = '[defaults]\nnframes = 40\nshutter = "200ns"\n[[runs]]\nmatch = "*8us/*"\nshutter = "8us"\n'
    (tmp_path / "recipe.toml").write_text(recipe)
    cli("reprocess", tmp_path / "raw", "--out", tmp_path / "out", "--recipe", tmp_path / "recipe.toml")
    dcr = kx.load(tmp_path / "out/run2_8us/DCR_S0C.h5")["dcr"]["dcr"]
    np.testing.assert_allclose(dcr, naive.counts_of(data).sum(-1) / (80 * 8e-6))


def test_the_parent_of_a_link_is_that_of_its_target(tmp_path, cli):
    run_in(tmp_path / "dark", shutter_s=1e-6)
    run_in(tmp_path / "day/dark", shutter_s=2e-6)
    (tmp_path / "day/lit").mkdir()
    (tmp_path / "latest").symlink_to("day/lit")
    path = tmp_path / "latest/../dark"
    for source in (path, path / "*.bin", path / "DCR_S0C1.bin", list(path.glob("*.bin"))):
        assert kx.open_run(source).shutter_s == 2e-6
    assert kx.find_runs(path).shutter_s.tolist() == [2e-6]
    assert cli("convert", path, "--out", tmp_path / "copy").exit_code == 0
    assert kx.open_run(tmp_path / "copy").shutter_s == 2e-6


def test_one_file_under_two_spellings_is_one_file(tmp_path):
    run_in(tmp_path / "run")
    (tmp_path / "latest").symlink_to("run")
    (tmp_path / "run/newest.bin").symlink_to("DCR_S0C2.bin")
    real = kx.open_run(tmp_path / "run")
    for source in ("latest", "*/*.bin", "latest/./", "run/../latest"):
        np.testing.assert_array_equal(kx.open_run(f"{tmp_path}/{source}").file_id, real.file_id)
    np.testing.assert_array_equal(kx.open_run(tmp_path / "run/newest.bin").file_id, real.file_id[40:])
    with pytest.raises(kx.KelpieError, match="duplicate"):
        kx.open_run([tmp_path / name / "DCR_S0C1.bin" for name in ("run", "latest")])


@pytest.mark.parametrize(
    "name",
    ["#recycle", "$Recycle.Bin", "@Recycle", "#snapshot", "~snapshot", ".zfs", "@GMT-2026.01.02-03.04.05"],
)
def test_deleted_files_and_snapshots_are_no_runs_unless_they_are_named(tmp_path, name):
    for folder in (tmp_path / "recycled snapshots", tmp_path / name / "old"):
        naive.write_run(folder, numbers=[1])
    assert [os.path.basename(each) for each in kx.find_runs(tmp_path).folder] == ["recycled snapshots"]
    assert len(kx.find_runs(tmp_path / name)) == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows limits the whole path")
def test_a_long_name_of_wide_characters_is_reprocessed_and_archived(tmp_path, cli):
    prefix = "測" * 78
    naive.write_run(tmp_path / "raw", f"{prefix}_ORT", [1])
    naive.write_metadata(tmp_path / "raw", naive.record(prefix, "ORT", 1, 40))
    for command, ending in (("reprocess", "h5"), ("archive", "kelpie.h5")):
        assert cli(command, tmp_path / "raw", "--out", tmp_path / command).exit_code == 0
        assert (tmp_path / command / f"{prefix}_ORT.{ending}").exists()
