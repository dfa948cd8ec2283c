"""Archiving goes on after an interruption, publishes nothing unverified, and destroys nothing."""

import errno
import os
import signal
import sys

import pytest

import kelpiex as kx
from kelpiex._tools.archive import archiving, pieces
from tests import naive
from tests.support import campaigns
from tests.support.archives import archived, contents, write_small_run

NAME = "x_ORT.kelpie.h5"


@pytest.fixture
def raw(tmp_path):
    write_small_run(tmp_path / "raw")
    return tmp_path / "raw"


@pytest.fixture
def packed(monkeypatch):
    """The names of the files that are read to be packed."""
    names = []

    def write_piece(file, *more):
        names.append(os.path.basename(file.path))
        pieces.write_piece(file, *more)

    monkeypatch.setattr(archiving, "write_piece", write_piece)
    return names


def left_in(out):
    return sorted(contents(out).keys() - {".kelpiex.lock"})


def assert_restores(cli, out, raw):
    assert cli("restore", out, "--out", out.with_name("restored")).exit_code == 0
    assert contents(out.with_name("restored")) == contents(raw)


def test_a_full_disk_stops_it_and_the_next_command_packs_only_what_is_missing(cli, raw, packed, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "full")

    out = raw.with_name("out")
    with monkeypatch.context() as patch:
        patch.setattr(archiving, "join_pieces", fail)
        result = cli("archive", raw, "--out", out)
    assert result.exit_code == 1
    assert "Make free space" in result.stderr
    assert kx.find_runs(out).empty
    lost, cut, *_ = sorted(out.glob(".*.pieces/*"))
    lost.unlink()
    os.truncate(cut, cut.stat().st_size - 8)
    (out / f"{NAME}.0123456789ab.partial").touch()

    packed.clear()
    assert left_in(archived(raw, out)) == [NAME]
    assert len(packed) == 2
    assert_restores(cli, out, raw)


@pytest.mark.parametrize("position", [104, -300])
def test_what_reads_back_wrong_is_not_published(cli, raw, monkeypatch, position):
    def write_piece(file, counts, path, access):
        pieces.write_piece(file, counts, path, access)
        if file.path.endswith("2.bin"):
            content = bytearray(path.read_bytes())
            content[position] ^= 1
            path.write_bytes(content)

    monkeypatch.setattr(archiving, "write_piece", write_piece)
    result = cli("archive", raw, "--out", raw.with_name("out"))
    assert result.exit_code == 1
    assert f"{NAME} was not written" in result.stderr
    assert left_in(raw.with_name("out")) == []


def test_the_raw_bytes_are_read_again_to_verify(cli, raw, monkeypatch):
    """A disk that gave a wrong byte once, and shows no change of time."""
    join, path = archiving.join_pieces, raw / "x_ORT3.bin"

    def change_and_join(*arguments):
        time_ns = path.stat().st_mtime_ns
        path.write_bytes(path.read_bytes()[:-1] + b"\xff")
        os.utime(path, ns=(time_ns, time_ns))
        join(*arguments)

    monkeypatch.setattr(archiving, "join_pieces", change_and_join)
    assert "x_ORT3.bin reads back wrong" in cli("archive", raw, "--out", raw.with_name("out")).stderr
    assert left_in(raw.with_name("out")) == []


def test_it_is_made_again_only_when_there_is_more_to_keep(cli, raw, packed):
    out = archived(raw, raw.with_name("out"))
    before = contents(out)[NAME]
    os.utime(raw / "x_ORT1.bin")
    packed.clear()
    assert "skipped" in cli("archive", raw, "--out", out).stdout
    assert (contents(out)[NAME], packed) == (before, [])

    assert kx.open_run(archived(raw, out, "--clock", "10MHz")).clock_period_s == 1e-7
    (raw / "x_ORT4.bin").write_bytes(naive.header() + naive.random_frames(12))
    naive.write_metadata(raw, naive.record("x", "ORT", 4, 12))
    assert_restores(cli, archived(raw, out), raw)


def test_stated_settings_hold_until_others_are_stated(cli, tmp_path):
    raw, out = tmp_path / "raw", tmp_path / "out"
    naive.write_run(raw, "x_ORT", (1,), 12)
    archived(raw, out, "--nframes", "10", "--shutter", "2us", "--clock", "10MHz")
    assert "skipped" in cli("archive", raw, "--out", out).stdout
    naive.write_run(raw, "x_ORT", (2,), 12, seed=1)
    run = kx.open_run(archived(raw, out, "--shutter", "4us"))
    assert (run.sizes["frame"], run.shutter_s, run.clock_period_s) == (20, 4e-6, 1e-7)


def test_an_archive_keeps_its_name_when_a_namesake_is_deleted(cli, tmp_path):
    raw, out = tmp_path / "raw", tmp_path / "out"
    campaigns.add_run(raw, "DCR_S0C", (1,))
    campaigns.add_run(raw, "DCR_S0C", (2,), seed=1, shutter_s=1e-6)
    before = contents(archived(raw, out))["DCR_S0C.kelpie.h5"]
    (raw / "DCR_S0C1.bin").unlink()
    assert left_in(archived(raw, out)) == ["DCR_S0C.kelpie.h5", "DCR_S0C_2.kelpie.h5"]
    assert contents(out)["DCR_S0C.kelpie.h5"] == before


@pytest.mark.parametrize("change", ["removed", "overwritten", "no metadata", "no record", "damaged archive"])
def test_an_archive_that_may_be_the_only_copy_is_kept(cli, raw, change):
    out = archived(raw, raw.with_name("out"))
    if change == "overwritten":
        (raw / "x_ORT2.bin").write_bytes(naive.header() + naive.random_frames(12, seed=9))
    elif change == "no record":
        naive.write_metadata(raw, naive.record("y", "ORT", 3, 12))
    elif change == "damaged archive":
        os.truncate(out / NAME, 5000)
    else:
        (raw / ("x_ORT3.bin" if change == "removed" else "metadata.json")).unlink()
    before = contents(out)[NAME]
    result = cli("archive", raw, "--out", out)
    assert result.exit_code == 1
    assert ("is damaged" if change == "damaged archive" else "It may be the only copy") in result.stderr
    assert contents(out)[NAME] == before


def test_a_folder_without_anything_to_do(cli, raw):
    out = archived(raw, raw.with_name("out"))
    assert "holds no raw .bin files" in cli("archive", out, "--out", raw.with_name("again")).stderr
    assert "holds no raw .bin files" in cli("archive", out / NAME, "--out", raw.with_name("again")).stderr
    assert "holds no archive" in cli("restore", raw, "--out", raw.with_name("again")).stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_worker_processes_are_stopped_and_go_on(cli, raw):
    campaigns.add_long_run(raw / "long", "DCR_S0C", 60, 8192)
    out = raw.with_name("out")
    with campaigns.process("archive", raw, "--out", out, "--workers", 1) as command:
        campaigns.wait_until(lambda: len(list(out.glob("long/.*.pieces/*"))) > 3)
        os.killpg(command.pid, signal.SIGINT)
        _, errors = command.communicate(timeout=120)
    assert (command.returncode, errors.strip()) == (130, "Interrupted.")
    assert not list(out.glob("long/DCR*"))

    with campaigns.process("archive", raw, "--out", out, "--workers", 1) as command:
        assert command.wait(timeout=300) == 0
    assert left_in(out) == ["long/DCR_S0C.kelpie.h5", NAME]
    hits = naive.counts_of((raw / "long" / "DCR_S0C1.bin").read_bytes()[: campaigns.N_FRAMES * 2048]).sum()
    with campaigns.process("reprocess", out / "long", "--out", out / "results", "--workers", 1) as command:
        assert command.wait(timeout=300) == 0
    assert kx.load_catalog(out / "results").hits.tolist() == [60 * hits]
