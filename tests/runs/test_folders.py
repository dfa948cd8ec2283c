"""Folders as labs have them: the right answer, or a message that names the cause."""

import json
import os
import sys

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._camera.names import parse_name
from tests import naive


def assert_hits(ds, data):
    np.testing.assert_array_equal(kx.hitmap(ds).hits, (naive.codes_of(data) > 0).sum(-1))


def opened(source, **options):
    return kx.open_run(source, **({"nframes": 40} | options))


@pytest.mark.parametrize(
    ("filename", "expected"),
    [
        ("SPDC_ORT100.bin", ("SPDC", "ORT", 100)),
        ("DCR_19V_S0C1.bin", ("DCR_19V", "S0C", 1)),
        ("SPDC_10MHz_S0T101.bin", ("SPDC_10MHz", "S0T", 101)),
        ("SPDC_ORT_0.bin", ("SPDC", "ORT", 0)),
        ("live_S0C.bin", ("live", "S0C", -1)),
        ("data1.bin", ("data", None, 1)),
        ("CT_coincS0S11.bin", ("CT", "coincS0S1", 1)),
        ("ct_ors0s312.BIN", ("ct", "ORS0S3", 12)),
        ("SORTED1.bin", ("SORTED", None, 1)),
        ("REPORT1.bin", ("REPORT", None, 1)),
        ("after ORT_S0C test_S1C2.bin", ("after ORT_S0C test", "S1C", 2)),
        ("run 1 - laser_ORT2.bin", ("run 1 - laser", "ORT", 2)),
    ],
)
def test_names(filename, expected):
    assert parse_name(filename) == (*expected, False)


def test_letter_case_on_some_files_of_a_run(tmp_path):
    data = naive.write_run(tmp_path, numbers=[1, 2, 3])
    naive.write_metadata(tmp_path, naive.record("SPDC", "ORT", 3, 40), name="Metadata.JSON")
    (tmp_path / "SPDC_ORT2.bin").rename(tmp_path / "SPDC_ORT2.BIN")
    (tmp_path / "SPDC_ORT3.bin").rename(tmp_path / "spdc_ort3.bin")
    for source in (tmp_path, tmp_path / "*.bin"):
        assert_hits(kx.open_run(source, program="ort", prefix="Spdc"), data)


def test_spaces_accents_and_brackets_in_folder_names(tmp_path):
    names = ("run[1]", "run1", "měření 22 V")
    data = {name: naive.write_run(tmp_path / name, seed=seed) for seed, name in enumerate(names)}
    for name in names:
        for source in (
            tmp_path / name,
            str(tmp_path / name / "*.bin"),
            str(tmp_path / name / "SPDC_ORT[12].bin"),
        ):
            assert_hits(opened(source), data[name])
    with pytest.raises(kx.KelpieError, match="does not exist"):
        opened(tmp_path / "ru[n]1")


def test_a_folder_of_two_runs_names_a_pattern_that_opens_one(tmp_path):
    """A pattern is the only remedy that `kelpiex calibrate --laser` takes."""
    for stem, n_files in (("FLAT_ORT", 2), ("LASER_ORT", 1)):
        naive.write_run(tmp_path, stem, range(1, n_files + 1), 3)
    with pytest.raises(kx.KelpieError, match="a pattern such as") as error:
        opened(tmp_path, nframes=3)
    assert opened(str(error.value).split('"')[1], nframes=3).sizes["frame"] == 6


def test_three_directions_and_trial_batches_in_one_folder(tmp_path):
    stems = [
        f"{prefix}_{kind}S0S{n}" for prefix in ("CT", "CT01") for kind in ("coinc", "OR") for n in (1, 2, 3)
    ]
    data = {stem: naive.write_run(tmp_path, stem, range(1, 13), 3, seed=i) for i, stem in enumerate(stems)}
    assert kx.find_runs(tmp_path).n_files.tolist() == [12] * 12
    with pytest.raises(kx.KelpieError, match=r"(?s)holds 2 runs.*'CT'.*'CT01'|(?s:.*)'CT01'(?s:.*)'CT'"):
        opened(tmp_path, program="coincS0S1")
    for stem, frames in data.items():
        prefix, program = stem.split("_")
        ds = opened(tmp_path, prefix=f"{prefix}_", program=program, nframes=3)
        np.testing.assert_array_equal(ds.photon_counts, naive.counts_of(frames))


@pytest.mark.parametrize(
    "stray",
    [
        "SPDC_ORT1 - Copy.bin",
        "SPDC_ORT1 - Kopie (2).bin",
        "SPDC_ORT1 copy.bin",
        "SPDC_ORT2 (1).bin",
        "._SPDC_ORT1.bin",
    ],
)
def test_copies_are_never_pooled_unnoticed(tmp_path, stray):
    data = naive.write_run(tmp_path)
    (tmp_path / stray).write_bytes(data[: 40 * 2048])
    for source in (tmp_path, sorted(tmp_path.iterdir()), kx.find_runs(tmp_path).iloc[0]):
        with pytest.warns(kx.KelpieWarning, match="Skipped"):
            ds = opened(source)
        assert_hits(ds, data)
        assert stray in kx.hitmap(ds).attrs["notes"]
    with pytest.warns(kx.KelpieWarning, match="named like a copy"):
        assert opened(tmp_path / stray).sizes["frame"] == 40


def test_a_running_record_that_lists_one_file(tmp_path):
    naive.write_run(tmp_path, numbers=[1, 2, 3])
    naive.write_metadata(tmp_path, naive.record("SPDC", "ORT", 1, 30, status="running", nacq_requested=100))
    with pytest.warns(kx.KelpieWarning, match="says 'running'"):
        ds = kx.open_run(tmp_path)
    assert (ds.sizes["frame"], ds.shutter_s) == (90, 8e-6)


def test_two_records_with_different_shutters_under_one_prefix(tmp_path):
    naive.write_run(tmp_path, numbers=[1, 2])
    later = naive.write_run(tmp_path, numbers=[3, 4])
    first = naive.record("SPDC", "ORT", 4, 40, shutter_s=1e-6)
    naive.write_metadata(tmp_path, first, naive.record("SPDC", "ORT", 2, 40, start=3, shutter_s=2e-6))
    with pytest.raises(kx.KelpieError, match=r"(?s)2 runs.*shutter_s=1e-06.*shutter_s=2e-06"):
        kx.open_run(tmp_path)
    runs = kx.find_runs(tmp_path)
    assert runs[["first_index", "shutter_s", "shutter_s_source"]].values.tolist() == [
        [1, 1e-6, "metadata.json"],
        [3, 2e-6, "metadata.json"],
    ]
    assert [kx.open_run(row).shutter_s for row in runs.itertuples()] == [1e-6, 2e-6]
    assert_hits(kx.open_run(runs.iloc[1]), later)


def test_files_that_no_record_names_do_not_borrow_its_shutter(tmp_path):
    naive.write_run(tmp_path, numbers=[1, 2, 3])
    naive.write_metadata(tmp_path, naive.record("SPDC", "ORT", 2, 40))
    assert kx.find_runs(tmp_path).shutter_s.isna().tolist() == [False, True]


def test_the_file_at_which_an_acquisition_broke_off_belongs_to_its_run(tmp_path):
    data = naive.write_run(tmp_path, numbers=[1, 2, 3])
    os.truncate(tmp_path / "SPDC_ORT3.bin", 10 * 2048)
    naive.write_metadata(tmp_path, naive.record("SPDC", "ORT", 2, 40, status="aborted", nacq_requested=9))
    with pytest.raises(kx.KelpieError, match=r"SPDC_ORT3\.bin"):
        kx.open_run(tmp_path)
    with pytest.warns(kx.KelpieWarning):
        assert_hits(kx.open_run(tmp_path, errors="salvage"), data[: 90 * 2048])


def test_an_empty_last_file_is_no_run_of_its_own(tmp_path):
    naive.write_run(tmp_path)
    (tmp_path / "SPDC_ORT3.bin").touch()
    naive.write_metadata(tmp_path, naive.record("SPDC", "ORT", 2, 40))
    with pytest.raises(kx.KelpieError, match=r"SPDC_ORT3\.bin is empty"):
        kx.open_run(tmp_path)


def test_a_record_without_a_tag_is_not_passed_over_in_silence(tmp_path):
    naive.write_run(tmp_path)
    naive.write_metadata(tmp_path, naive.record("SPDC", None, 2, 40))
    with pytest.warns(kx.KelpieWarning, match="has no tag"):
        assert np.isnan(opened(tmp_path).shutter_s)


def test_a_corrected_shutter_moves_the_period_of_long_exposures_only(tmp_path):
    naive.write_run(tmp_path)
    naive.write_metadata(tmp_path, naive.record("SPDC", "ORT", 2, 40, firmware_version="long_exposure"))
    ds = kx.open_run(tmp_path, shutter_s=100e-6)
    assert ds.frame_period_s.item() == pytest.approx(109e-6)
    assert "although its metadata.json says 8e-06" in ds.attrs["notes"]
    naive.write_metadata(tmp_path, naive.record("SPDC", "ORT", 2, 40))
    with pytest.warns(kx.KelpieWarning, match="longer than the frame_period_s"):
        ds = kx.open_run(tmp_path, shutter_s=100e-6)
    assert np.isnan([ds.shutter_s, ds.frame_period_s]).all()
    assert kx.open_run(tmp_path, shutter_s=100e-6, frame_period_s=110e-6).shutter_s == 100e-6


def test_another_tools_metadata(tmp_path):
    naive.write_run(tmp_path)
    (tmp_path / "metadata.json").write_text('{"instrument": "laser", "nframes": 7, "runs": [1]}')
    assert np.isnan(opened(tmp_path).shutter_s)
    naive.write_metadata(tmp_path, naive.record("SPDC", "ORT", 2, 40), name="metadata_dapkel_rtp.json")
    assert kx.open_run(tmp_path).shutter_s == 8e-6


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_with_a_byte_order_mark(tmp_path, encoding):
    naive.write_run(tmp_path)
    record = naive.record(
        "SPDC", "ORT", 2, 40, firmware_version="long_exposure", started_utc="2026-03-01T12:00:00+01:00"
    )
    naive.write_metadata(tmp_path, record, encoding=encoding)
    ds = kx.open_run(tmp_path)
    assert ds.frame_period_s.item() == pytest.approx(17e-6)
    assert ds.start_time == np.datetime64("2026-03-01T11:00")


def test_metadata_cut_short(tmp_path):
    data = naive.write_run(tmp_path)
    (tmp_path / "metadata.json").write_text(json.dumps({"schema_version": 1, "runs": [{"tag": "ORT"}]})[:-5])
    with pytest.warns(kx.KelpieWarning, match="metadata.json is damaged or cut short"):
        ds = opened(tmp_path)
    assert_hits(ds, data)
    with pytest.raises(kx.KelpieError, match="shutter_s"):
        kx.dcr(ds)


def test_an_unusable_value_costs_only_its_key(tmp_path):
    naive.write_run(tmp_path)
    naive.write_metadata(tmp_path, naive.record("SPDC", "ORT", 2, 40, shutter_s="8 us", bias_voltage_v=None))
    with pytest.warns(kx.KelpieWarning, match="Record 1 .* unusable open_shutter_time_s"):
        ds = kx.open_run(tmp_path)
    assert np.isnan(ds.shutter_s)
    assert ds.attrs["nframes_source"] == "metadata.json"


def test_a_read_only_folder_is_read_and_nothing_is_written_there(tmp_path, cli):
    raw = tmp_path / "raw"
    data = naive.write_run(raw)
    naive.write_metadata(raw, naive.record("SPDC", "ORT", 2, 40))

    def state():  # root may write anywhere, so the permissions alone would prove nothing
        return {path: path.stat().st_mtime_ns for path in [raw, *raw.rglob("*")]}

    for path in state():
        path.chmod(0o555)
    before = state()
    assert_hits(kx.open_run(raw), data)
    for command in ("reprocess", "convert"):
        assert cli(command, raw, "--out", tmp_path / command).exit_code == 0
    assert cli("ls", raw).exit_code == cli("check", raw).exit_code == 0
    assert state() == before
    raw.chmod(0o755)


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [(lambda path: os.truncate(path, 2048), "changed .* to 2,048 bytes"), (os.remove, ".*No such file")],
)
def test_a_file_that_shrinks_or_vanishes_before_compute(tmp_path, mishap, cause):
    naive.write_run(tmp_path)
    ds = opened(tmp_path)
    mishap(tmp_path / "SPDC_ORT2.bin")
    for lazy in (kx.hitmap(ds), ds.time_series.max()):
        with pytest.raises(kx.KelpieError, match=rf"SPDC_ORT2.bin.? {cause}"):
            lazy.compute()


def test_more_nframes_than_a_file_holds(tmp_path):
    naive.write_run(tmp_path)
    with pytest.raises(
        kx.KelpieError, match=r"SPDC_ORT1.bin.*holds 40 whole frames, and nframes is 41 \(argument\)"
    ):
        kx.open_run(tmp_path, nframes=41)


def test_salvage_keeps_whole_frames_and_records_what_it_did(tmp_path):
    data = naive.write_run(tmp_path, numbers=[1, 2])
    os.truncate(tmp_path / "SPDC_ORT2.bin", 25 * 2048 + 100)
    (tmp_path / "SPDC_ORT3.bin").touch()
    with pytest.raises(kx.KelpieError, match=r"(?s)ORT3.bin is empty.*ORT2.bin is cut short.*salvage"):
        opened(tmp_path)
    with pytest.warns(kx.KelpieWarning):
        ds = opened(tmp_path, errors="salvage")
    assert_hits(ds, data[: 65 * 2048])
    kx.save(tmp_path / "out.h5", kx.dcr(ds.assign_coords(shutter_s=1e-6)))
    stored = kx.load(tmp_path / "out.h5")["dcr"]
    assert stored.file_frames.values.tolist() == [40, 25]
    assert all(word in stored.attrs["notes"] for word in ("ORT3.bin is empty", "ORT2.bin is cut short"))


def test_duplicates_are_refused_and_gaps_named(tmp_path):
    naive.write_run(tmp_path, numbers=[1, 3])
    naive.write_metadata(tmp_path, naive.record("SPDC", "ORT", 6, 40))
    with pytest.warns(kx.KelpieWarning, match="Missing: 2, 4 to 6"):
        kx.open_run(tmp_path)
    naive.write_run(tmp_path, "SPDC_ORT_", numbers=[3])
    with pytest.raises(kx.KelpieError, match="duplicate"):
        kx.open_run(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shutter_s": 200}, "200 ns is 200e-9"),
        ({"clock_period_s": 10e6}, "clock_period_s"),
        ({"nframes": 0}, "nframes"),
        ({"nframes": 1.5}, "whole number"),
        ({"program": "timestamp"}, "no program"),
        ({"program": "S0C"}, "read_as"),
        ({"errors": "ignore"}, "salvage"),
    ],
)
def test_options_that_cannot_be_meant(tmp_path, options, cause):
    naive.write_run(tmp_path)
    with pytest.raises(kx.KelpieError, match=cause):
        kx.open_run(tmp_path, **options)


def test_nothing_to_open(tmp_path):
    assert kx.find_runs(tmp_path).empty
    for source, cause in (
        (tmp_path, "no raw"),
        ([], "no raw"),
        (tmp_path / "x", "not exist"),
        (3, "Cannot open"),
    ):
        with pytest.raises(kx.KelpieError, match=cause):
            kx.open_run(source)
    with pytest.raises(kx.KelpieError, match="Cannot list"):
        kx.find_runs(tmp_path / "x")


def test_a_folder_that_cannot_be_listed_is_named_and_stops_no_other(tmp_path, monkeypatch):
    for name in ("open", "private"):
        naive.write_run(tmp_path / name)
    scandir = os.scandir

    def as_another_user(path):
        if path == str(tmp_path / "private"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", as_another_user)
    with pytest.warns(kx.KelpieWarning, match="private: Permission denied"):
        assert kx.find_runs(tmp_path).folder.tolist() == [str(tmp_path / "open")]


@pytest.mark.skipif(sys.platform == "win32", reason="its names are Unicode")
def test_a_name_that_is_not_utf_8(tmp_path, cli):
    folder = tmp_path / os.fsdecode("měření".encode("cp1250"))
    data = naive.write_run(folder)
    assert_hits(opened(folder), data)
    kx.save(tmp_path / "out.h5", kx.analyse(opened(folder)))
    assert "m\\udcec" in kx.load(tmp_path / "out.h5")["hitmap"].file_path.values[0]
    assert cli("ls", tmp_path).exit_code == cli("check", tmp_path).exit_code == 0


def test_ls_shows_each_setting_with_its_source(tmp_path, cli):
    naive.write_run(tmp_path / "[bold]day", "DCR_19V_S0C")
    naive.write_metadata(tmp_path / "[bold]day", naive.record("DCR_19V", "S0C", 2, 40, shutter_s=2e-7))
    result = cli("ls", tmp_path)
    assert result.exit_code == 0
    assert " ".join(result.stdout.splitlines()[1].split()) == (
        "[bold]day DCR_19V S0C (file name) 2 80 0.2 MB "
        "nframes 40, shutter 200 ns, frame period 9 us (metadata.json)"
    )
    assert json.loads(cli("ls", tmp_path, "--json").stdout)[0]["shutter_s"] == 2e-7
    (tmp_path / "crash_ORT1.bin").touch()
    result = cli("ls", tmp_path)
    assert result.exit_code == 1
    assert "DCR_19V" in result.stdout
    assert "crash_ORT1.bin is empty" in result.stderr
