"""A run never overwrites the only result of other data."""

import os
import shutil

import h5py
import numpy as np
import pytest

import kelpiex as kx
from tests import naive
from tests.support.archives import archived
from tests.support.campaigns import N_FRAMES, add_run, results_in, statuses
from tests.support.marks import slow


def hits_in(out):
    """Of each row, and checked against its file."""
    runs = kx.load_catalog(out).query("status == 'done'")
    assert runs.result.tolist() == results_in(out)
    assert runs.hits.tolist() == [kx.load(out / name)["hitmap"].hits.sum() for name in runs.result]
    return runs.hits.tolist()


def total(data):
    return naive.counts_of(data).sum()


def as_the_first_release_wrote_it(path):
    with h5py.File(path, "r+") as file:
        file.attrs["fingerprint"] = "kelpiex-reprocess:" + "0" * 32
        for name in ("file_identities", "skipped", "failed"):
            del file.attrs[name]


@pytest.mark.parametrize("released", [False, *slow(True)])
@pytest.mark.parametrize("second", [*slow("day1"), "day2"])
def test_the_result_of_deleted_data_is_kept_with_its_row(cli, tmp_path, out, second, released):
    one = add_run(tmp_path / "day1", "DCR_S0C")
    cli("reprocess", tmp_path / "day1", "--out", out)
    if released:
        as_the_first_release_wrote_it(out / "DCR_S0C.h5")
        with h5py.File(out / "DCR_S0C.h5", "r+") as file:
            file.attrs["created"] = "2020-01-01T00:00:00+00:00"
    shutil.rmtree(tmp_path / "day1")
    two = add_run(tmp_path / second, "DCR_S0C", seed=5)
    done = cli("reprocess", tmp_path / second, "--out", out)

    kept = results_in(out)[0]
    assert (done.exit_code, kept[:16]) == (0, "DCR_S0C.earlier-")
    assert f"kept as {kept}" in done.stderr
    assert hits_in(out) == [total(one), total(two)]
    assert "other data" in kx.load_catalog(out).notes[0]
    assert kept not in cli("reprocess", tmp_path / second, "--out", out).stderr
    (out / "catalog.h5").unlink()
    cli("reprocess", tmp_path / second, "--out", out)
    assert hits_in(out) == [total(one), total(two)]


@pytest.mark.slow
def test_two_roots_take_turns_without_a_third_result(cli, tmp_path, out):
    data = {day: add_run(tmp_path / day, "DCR_S0C", seed=seed) for seed, day in enumerate(("day1", "day2"))}
    for day in ("day1", "day2", "day1"):
        done = cli("reprocess", tmp_path / day, "--out", out)
    assert statuses(done.stdout) == {"DCR_S0C.h5": "skipped"}
    assert hits_in(out) == [total(data["day2"]), total(data["day1"])]


def test_a_run_that_fails_does_not_take_the_row_of_other_data(cli, tmp_path, out):
    one = add_run(tmp_path / "day1", "DCR_S0C")
    cli("reprocess", tmp_path / "day1", "--out", out)
    add_run(tmp_path / "day2", "DCR_S0C", seed=5)
    os.truncate(tmp_path / "day2" / "DCR_S0C1.bin", 4096)
    assert cli("reprocess", tmp_path / "day2", "--out", out).exit_code == 1
    assert hits_in(out) == [total(one)]


@pytest.mark.slow
def test_a_rerun_that_overwrites_file_after_file_keeps_one_result(cli, raw, out):
    old, new = add_run(raw, "DCR_S0C", (1, 2, 3)), b""
    for number in (1, 2, 3):
        cli("reprocess", raw, "--out", out)
        new += naive.write_run(raw, "DCR_S0C", (number,), N_FRAMES, seed=10 + number)
    cli("reprocess", raw, "--out", out)
    assert hits_in(out) == [total(old), total(new)]


@pytest.mark.slow
def test_a_result_under_an_old_name_stays_listed_if_its_files_were_overwritten(cli, raw, out):
    old = add_run(raw, "DCR_S0C", (1, 2))
    cli("reprocess", raw, "--out", out)
    add_run(raw, "DCR_S0C", (1,), seed=8, shutter_s=1e-6)
    assert "Delete it" not in cli("reprocess", raw, "--out", out).stderr
    assert total(old) in hits_in(out)


@pytest.mark.slow
@pytest.mark.parametrize("released", [False, True])
def test_the_same_data_is_not_kept_twice(cli, raw, out, tmp_path, released):
    data = add_run(raw, "DCR_S0C")
    cli("reprocess", raw, "--out", out)
    if released:
        as_the_first_release_wrote_it(out / "DCR_S0C.h5")
    cli("reprocess", raw, "--out", out, "--shutter", "1us")
    copy = shutil.copytree(raw, tmp_path / "copy", copy_function=shutil.copyfile)
    assert statuses(cli("reprocess", copy, "--out", out).stdout) == {"DCR_S0C.h5": "done"}
    assert np.array_equal(hits_in(out), [total(data)])


@pytest.mark.slow
def test_a_clean_result_is_kept_though_an_earlier_one_holds_its_files(cli, tmp_path, out):
    day1 = tmp_path / "day1"
    whole = add_run(day1, "DCR_S0C", (1, 2, 3))
    cli("reprocess", day1, "--out", out)
    (day1 / "DCR_S0C3.bin").unlink()  # a bad file
    cli("reprocess", day1, "--out", out)
    shutil.rmtree(day1)
    other = add_run(tmp_path / "day2", "DCR_S0C", seed=5)
    cli("reprocess", tmp_path / "day2", "--out", out)
    assert sorted(hits_in(out)) == sorted(map(total, (whole, whole[: 2 * N_FRAMES * 2048], other)))


@pytest.mark.slow
def test_a_folder_is_renamed_and_other_data_takes_its_name(cli, raw, out):
    old = add_run(raw / "today", "DCR_S0C")
    cli("reprocess", raw, "--out", out)
    (raw / "today").rename(raw / "tuesday")
    new = add_run(raw / "today", "DCR_S0C", seed=5)
    done = cli("reprocess", raw, "--out", out)
    assert statuses(done.stdout) == {"today/DCR_S0C.h5": "done", "tuesday/DCR_S0C.h5": "skipped"}
    assert hits_in(out) == [total(new), total(old)]


@pytest.mark.slow
def test_a_run_has_one_row_whichever_of_its_forms_is_there(cli, raw, out, tmp_path):
    data = add_run(tmp_path / "files", "DCR_S0C")
    archived(tmp_path / "files", raw / "archives")
    cli("reprocess", raw, "--out", out)
    (tmp_path / "files").rename(raw / "files")
    assert statuses(cli("reprocess", raw, "--out", out).stdout) == {"files/DCR_S0C.h5": "skipped"}
    assert hits_in(out) == [total(data)]
    shutil.rmtree(raw / "files")
    assert statuses(cli("reprocess", raw, "--out", out).stdout) == {"archives/DCR_S0C.h5": "skipped"}
    assert hits_in(out) == [total(data)]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["raw", "archives"])
def test_a_run_whose_result_changes_its_name_has_one_row(cli, raw, out, tmp_path, form):
    data = []
    for number, shutter_s in ((1, 8e-6), (2, 1e-6)):
        data.append(add_run(raw, "DCR_S0C", (number,), seed=number, shutter_s=shutter_s))
        cli("reprocess", raw if form == "raw" else archived(raw, tmp_path / form), "--out", out)
    assert kx.load_catalog(out).hits.tolist() == list(map(total, data))
