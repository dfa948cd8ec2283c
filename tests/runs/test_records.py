"""What a record says beyond its frames and shutter, and the files that are no run."""

import json
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import kelpiex as kx
from tests import naive


def two_records(folder, first, second):
    naive.write_run(folder, numbers=[1, 2])
    records = (naive.record("SPDC", "ORT", 1, 40, start=n) | more for n, more in ((1, first), (2, second)))
    naive.write_metadata(folder, *records)


@pytest.mark.parametrize(
    "said",
    [
        {"chip_config": 258},
        {"chip_config": 258, "frame_acq_time_s": 9e-6, "firmware_version": "long_exposure"},
        {"chip_config_bits": {"external_frame_trigger": True}},
    ],
)
def test_a_triggered_run_has_no_frame_period_until_it_is_given(tmp_path, said):
    two_records(tmp_path, said, said)
    for options in ({}, {"shutter_s": 1e-6}):
        result = kx.hitmap(kx.open_run(tmp_path, **options))
        assert result.rate.isnull().all()
        assert "external trigger" in result.attrs["notes"]
    given = kx.hitmap(kx.open_run(tmp_path, frame_period_s=1e-3))
    np.testing.assert_allclose(given.rate, given.hits / 0.08)
    assert given.attrs["notes"] == ""


@pytest.mark.parametrize(
    ("config", "verdict"), [(2, "pass"), (6, "fail"), (3, "warn"), (18, "warn"), (130, "warn")]
)
def test_synthetic_readout_fails_and_test_modes_warn(tmp_path, cli, config, verdict):
    two_records(tmp_path, {"chip_config": config}, {"chip_config": config})
    checks = json.loads(cli("check", tmp_path, "--json").stdout)[0]["checks"]
    assert {check["check"]: check["verdict"] for check in checks}["metadata"] == verdict


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ({}, {"firmware_name": "gated"}, "gated"),
        ({"firmware_bitfile_sha256": "ab" * 32}, {"firmware_bitfile_sha256": "cd" * 32}, "cdcd"),
        ({"chip_config": 2}, {"chip_config": 10}, "chip_config"),
    ],
)
def test_another_setup_is_another_run_and_is_listed_as_such(tmp_path, cli, first, second, shown):
    two_records(tmp_path, first, second)
    with pytest.raises(kx.KelpieError, match=f"(?s)2 runs.*{shown}"):
        kx.open_run(tmp_path)
    assert shown in cli("ls", tmp_path).stdout


@pytest.mark.parametrize(
    ("key", "first", "second"),
    [
        ("open_shutter_time_s", 200e-9, 200 * 1e-9),
        ("open_shutter_time_s", 200e-9, float(np.float32(200e-9))),
        ("frame_acq_time_s", 9.7e-6, 9e-6 + 0.7 * 1e-6 + 1e-20),
        ("bias_voltage_v", 19.3, 19.1 + 0.1 + 0.1),
        ("chip_config", None, 2),
    ],
)
def test_two_spellings_of_one_value_are_one_run(tmp_path, key, first, second):
    assert first != second
    two_records(tmp_path, {key: first}, {key: second})
    assert kx.open_run(tmp_path).sizes["frame"] == 80


def test_a_prefix_keeps_its_spaces(tmp_path):
    shutters = {"dark": 1e-6, "dark ": 2e-6, " dark": 3e-6, "lit ": 4e-6}
    for prefix in shutters:
        naive.write_run(tmp_path, f"{prefix}_S0C")
    naive.write_metadata(tmp_path, *(naive.record(p, "S0C", 2, 40, shutter_s=s) for p, s in shutters.items()))
    for prefix, shutter_s in (shutters | {"lit": 4e-6}).items():
        assert kx.open_run(tmp_path, prefix=prefix).shutter_s == shutter_s


def test_the_live_views_scratch_files_are_no_runs(tmp_path, cli):
    raw = tmp_path / "raw"
    data = naive.write_run(raw / "run", "live_S0C")
    naive.write_metadata(raw / "run", naive.record("live", "S0C", 2, 40))
    for folder in (raw, raw / "run"):
        (folder / "live.bin").touch()
        (folder / "Live_S0C.bin").write_bytes(data[:4096])
    assert kx.find_runs(raw).n_frames.tolist() == [80]
    assert cli("reprocess", raw, "--out", tmp_path / "out").exit_code == 0
    for source in (raw / "run", raw / "run/*.bin"):
        assert kx.open_run(source).sizes["frame"] == 80
    with pytest.warns(kx.KelpieWarning, match="scratch file"):
        assert kx.open_run(raw / "Live_S0C.bin", nframes=2).sizes["frame"] == 2


def test_another_program_is_another_run(tmp_path, cli):
    two_records(tmp_path / "raw", {"program_sha256": "ab" * 32}, {"program_sha256": "cd" * 32})
    assert kx.find_runs(tmp_path / "raw")[["n_files", "firmware"]].values.tolist() == [[1, ""], [1, ""]]
    cli("convert", tmp_path / "raw", "--out", tmp_path / "converted")
    assert len(kx.find_runs(tmp_path / "converted")) == 2


LEGACY = {"firmware_bitfile_source": "legacy fallback", "firmware_version": "long_exposure"}


@pytest.mark.parametrize(
    "said", [LEGACY | {"frame_acq_time_s": 109e-6}, {"firmware_version": "short_exposure"}]
)
def test_a_shutter_that_the_firmware_cannot_have_had_gives_no_dcr(tmp_path, said):
    two_records(tmp_path, *[said | {"open_shutter_time_s": 100e-6}] * 2)
    with pytest.warns(kx.KelpieWarning, match="longer than the frames of the firmware"):
        run = kx.open_run(tmp_path)
    with pytest.raises(kx.KelpieError, match="shutter"):
        kx.dcr(run)
    assert kx.open_run(tmp_path, shutter_s=8e-6).frame_period_s < 10e-6


def test_the_legacy_firmware_keeps_a_short_shutter(tmp_path):
    two_records(tmp_path, *[LEGACY | {"open_shutter_time_s": 8e-6, "frame_acq_time_s": 17e-6}] * 2)
    run = kx.open_run(tmp_path)
    assert run.shutter_s == 8e-6
    assert run.frame_period_s < 10e-6


@pytest.mark.parametrize("tag", ["gate2", "ORT2", "v1.10", "test_", "2"])
def test_a_custom_tag_is_read_as_its_record_gives_it(tmp_path, tag):
    naive.write_run(tmp_path, f"lab_{tag}", range(1, 13), 4)
    naive.write_metadata(tmp_path, naive.record("lab", tag, 12, 4))
    (run,) = kx.find_runs(tmp_path).itertuples()
    assert (run.first_index, run.n_files, run.program, run.shutter_s, run.notes) == (1, 12, "", 8e-6, "")


def test_a_custom_tag_takes_no_file_of_another_record(tmp_path):
    naive.write_run(tmp_path, "lab_ORT", [24, 25], 4)
    naive.write_run(tmp_path, "lab_ORT2", [1, 2], 4)
    naive.write_metadata(
        tmp_path, naive.record("lab", "ORT", 2, 4, start=24), naive.record("lab", "ORT2", 2, 4)
    )
    found = kx.find_runs(tmp_path)[["prefix", "program", "first_index", "n_files"]].values.tolist()
    assert found == [["lab", "ORT", 24, 2], ["lab_ORT2", "", 1, 2]]


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (np.timedelta64(8, "ns"), 8e-9),
        (np.timedelta64(500, "ps"), 5e-10),
        (pd.Timedelta(200, "ns"), 2e-7),
        (timedelta(microseconds=8), 8e-6),
        ("200 ns", 2e-7),
    ],
)
def test_a_time_keeps_its_unit(tmp_path, given, seconds):
    naive.write_run(tmp_path)
    assert kx.open_run(tmp_path, nframes=40, shutter_s=given).shutter_s == seconds


@pytest.mark.parametrize(
    "wrong",
    [
        {"shutter_s": np.timedelta64("NaT", "ns")},
        {"shutter_s": "10MHz"},
        {"nframes": np.timedelta64(40, "ns")},
    ],
)
def test_what_is_no_time_or_no_count_is_refused_by_name(tmp_path, wrong):
    with pytest.raises(kx.KelpieError, match=next(iter(wrong))):
        kx.open_run(tmp_path, **wrong)
