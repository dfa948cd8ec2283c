import os
import subprocess
import sys

import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._tools import convert
from tests import naive


@pytest.mark.slow
def test_every_analysis_gives_the_same_integers_on_the_copy(tmp_path, cli):
    raw, out = tmp_path / "raw", tmp_path / "out"
    kx.simulate(raw / "pairs", light=0.01, pairs_per_frame=1, metadata=False)
    for program in ("coincS0S1", "ORS0S1"):
        kx.simulate(raw / "ct", program=program, nframes=500, light=0.1)
    assert (
        cli(
            "convert", raw, "--out", out, "--shutter", "8us", "--clock", "10MHz", "--run-number", 12
        ).exit_code
        == 0
    )
    assert (out / "pairs/SIM_ORT1.bin").stat().st_size == 128 + 10_000 * 2048

    def results(root, **options):
        pairs = kx.open_run(root / "pairs", **options)
        both, either = (kx.open_run(root / "ct", program=name, **options) for name in ("coincS0S1", "ORS0S1"))
        trees = kx.analyse(pairs, a=[(8, 8)], b=[(21, 21), (22, 22)]), kx.analyse(both, either=either)
        return [node.to_dataset() for tree in trees for node in tree.compute().children.values()] + [
            kx.find_pairs(pairs)
        ]

    for original, copy in zip(results(raw, shutter_s=8e-6, clock_period_s=1e-7), results(out), strict=True):
        assert copy.run_number == 12
        xr.testing.assert_equal(*(each.drop_vars(["file_path", "run_number"]) for each in (original, copy)))


@pytest.fixture
def raw(tmp_path):
    naive.write_run(tmp_path / "raw")
    record = naive.record(
        "SPDC", "ORT", 2, 30, run_id="r-1", started_utc="2026-01-02T03:04:05Z", bias_voltage_v=21
    )
    naive.write_metadata(tmp_path / "raw", record)
    return tmp_path / "raw"


def test_the_copy_carries_the_settings_and_a_second_run_changes_nothing(raw, tmp_path, cli):
    assert cli("convert", raw, "--out", tmp_path / "out").exit_code == 0
    original, copy = kx.open_run(raw), kx.open_run(tmp_path / "out")
    xr.testing.assert_equal(original.drop_vars("file_id"), copy.drop_vars("file_id"))
    assert (copy.attrs["run_id"], copy.attrs["shutter_s_source"]) == ("r-1", "header")
    assert cli("convert", raw, "--out", tmp_path / "out").stdout.split()[-3:] == ["done", "0", "2"]
    changed = cli("convert", raw, "--out", tmp_path / "out", "--shutter", "1us")
    assert changed.exit_code == 1
    assert "exists and differs" in changed.stderr
    assert kx.open_run(tmp_path / "out").shutter_s == 8e-6


def test_a_flag_that_overrules_the_record_is_said(raw, tmp_path, cli):
    result = cli("convert", raw, "--out", tmp_path / "out", "--shutter", "1us")
    assert "although its metadata.json says 8e-06" in result.stderr


def test_runs_under_one_name_stay_apart(raw, tmp_path, cli):
    naive.write_run(raw, numbers=[3])
    cli("convert", raw, "--out", tmp_path / "out", "--nframes", 30)
    assert kx.find_runs(tmp_path / "out").shutter_s.isna().tolist() == [False, True]


def test_frames_that_a_copy_leaves_out_are_said(tmp_path, cli):
    kx.simulate(tmp_path / "raw", n_files=1, light=0.02, metadata=False)
    result = cli("convert", tmp_path / "raw", "--out", tmp_path / "out", "--nframes", 9000)
    assert "holds 10,000 frames, more than 9,000" in result.stderr


def test_never_in_place(raw, tmp_path, cli):
    alias = raw / ".." / raw.name.upper() if sys.platform == "win32" else tmp_path / "link"
    if sys.platform != "win32":  # where a link needs privileges
        alias.symlink_to(raw)
    for source, out in (
        (raw, raw),
        (raw, raw / "copies"),
        (raw, alias),
        (raw / "SPDC_ORT1.bin", raw),
    ):
        assert cli("convert", source, "--out", out).exit_code == 2
    assert len(list(raw.iterdir())) == 3


def test_a_copy_that_reads_back_wrong_is_not_published(raw, tmp_path, cli, monkeypatch):
    is_copy = convert._is_copy

    def on_a_bad_disk(path, *rest):
        path.write_bytes(path.read_bytes()[:-1] + b"\x55")
        return is_copy(path, *rest)

    monkeypatch.setattr(convert, "_is_copy", on_a_bad_disk)
    result = cli("convert", raw, "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert "reads back wrong" in result.stderr
    assert list((tmp_path / "out").iterdir()) == []


def test_a_doubtful_nframes_stays_doubtful_and_costs_no_frames(raw, tmp_path, cli):
    os.remove(raw / "metadata.json")
    assert "keep every slot" in cli("convert", raw, "--out", tmp_path / "out").stderr
    with pytest.warns(kx.KelpieWarning, match="from the file size"):
        assert kx.open_run(tmp_path / "out").sizes["frame"] == 80


def test_check_finds_a_flipped_bit_by_the_checksum(raw, tmp_path, cli):
    cli("convert", raw, "--out", tmp_path / "out")
    assert cli("check", tmp_path / "out").exit_code == 0
    with open(tmp_path / "out/SPDC_ORT2.bin", "r+b") as stream:
        stream.seek(5000)
        stream.write(b"\x01\x02")
    assert "SPDC_ORT2.bin does not match its checksum" in cli("check", tmp_path / "out").stdout
    assert cli("convert", tmp_path / "out", "--out", tmp_path / "again").exit_code == 1


def test_the_command_warns_that_dapkel_misreads_the_copies(raw, tmp_path, cli):
    assert "dapkel" in cli("convert", raw, "--out", tmp_path / "out").stderr


@pytest.mark.slow
def test_a_killed_convert_does_not_look_like_a_shorter_run(raw, tmp_path, cli):
    out = tmp_path / "out"
    killed = (
        "import os, sys; from kelpiex._tools import convert; from kelpiex._camera import settings\n"
        "from kelpiex._runs import source\n"
        "options = settings.Options()\n"
        "for _ in convert.convert_run(source.find_listing(sys.argv[1], options), options, "
        "os.path.realpath(sys.argv[1]), convert.Path(sys.argv[2]), None): os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", killed, raw, out], check=False).returncode == 9
    with pytest.raises(kx.KelpieError, match="copy that was not finished"):
        kx.open_run(out)
    assert cli("ls", out).exit_code == cli("check", out).exit_code == 1
    with pytest.warns(kx.KelpieWarning, match="not finished"):
        assert kx.open_run(out, errors="salvage").sizes["frame"] == 30
    assert cli("convert", raw, "--out", out).exit_code == 0
    assert sorted(os.listdir(out)) == ["SPDC_ORT1.bin", "SPDC_ORT2.bin"]


def test_a_convert_that_fails_part_way_says_so_too(raw, tmp_path, cli):
    naive.write_run(tmp_path / "out", numbers=[2])
    assert cli("convert", raw, "--out", tmp_path / "out").exit_code == 1
    with pytest.raises(kx.KelpieError, match="not finished"):
        kx.open_run(tmp_path / "out")


def test_the_copy_keeps_the_chip_setup_and_the_firmware(raw, tmp_path, cli):
    records = [
        naive.record("SPDC", "ORT", 1, 30, start=n, chip_config=6, firmware_name=f"v{n}") for n in (1, 2)
    ]
    naive.write_metadata(raw, *records)
    assert cli("convert", raw, "--out", tmp_path / "out").exit_code == 0
    assert kx.find_runs(tmp_path / "out").chip_config.tolist() == [6, 6]
    assert "synthetic" in cli("check", tmp_path / "out").stdout
