"""People delete their raw data after archiving, and archive one folder day after day."""

import errno
import json
import os
import shutil
import sys

import pytest

import kelpiex as kx
from kelpiex._camera import metadata
from kelpiex._runs import listing
from kelpiex._tools.archive import archiving, other_files
from tests import naive
from tests.support.archives import LONG_AGO, archived, contents

OTHERS = "other-files.kelpie.h5"


@pytest.fixture
def raw(tmp_path):
    acquire(tmp_path / "raw", "a")
    return tmp_path / "raw"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def acquire(folder, prefix, numbers=(1, 2), *, day=0, earlier=(), **more):
    """Returns the record. The times of the files depend only on the day."""
    naive.write_run(folder, f"{prefix}_ORT", numbers, 12, seed=more.pop("seed", day))
    record = naive.record(prefix, "ORT", len(numbers), 12, start=numbers[0], **more)
    naive.write_metadata(folder, *earlier, record)
    for name in [*(f"{prefix}_ORT{number}.bin" for number in numbers), "metadata.json"]:
        os.utime(folder / name, (LONG_AGO + 86400 * day,) * 2)
    return record


def restored(cli, out):
    result = cli("restore", out, "--out", out.with_name("back"))
    assert result.exit_code == 0, result.output
    return contents(out.with_name("back"))


def shutters(folder):
    return [(row.prefix, row.first_index, row.shutter_s) for row in kx.find_runs(folder).itertuples()]


def test_notes_masks_and_odd_raw_files_come_back(cli, raw, out):
    frames = naive.random_frames(3)
    extra = {"notes.txt": b"405 nm", ".hidden": b"", "masks/hot.json": b"[]", "masks/metadata.json": b"{}"}
    for name, data in (extra | {"renamed/DCR_ORT (1).bin": frames, "live.bin": frames}).items():
        (raw / name).parent.mkdir(exist_ok=True)
        (raw / name).write_bytes(data)
    assert restored(cli, archived(raw, out)) == contents(raw)
    assert kx.find_runs(out).prefix.tolist() == ["a"]
    assert cli("archive", raw, "--out", out).stdout.count("skipped") == 4

    assert cli("check", out / OTHERS).exit_code == 0
    os.truncate(out / OTHERS, (out / OTHERS).stat().st_size - 1)
    verdicts = {each["name"]: each["verdict"] for each in json.loads(cli("check", out, "--json").stdout)}
    assert (verdicts[str(out / OTHERS)], verdicts[str(out / "masks" / OTHERS)]) == ("fail", "pass")


def test_what_is_too_large_or_hidden_is_named(cli, raw, out, monkeypatch):
    monkeypatch.setattr(other_files, "MAX_FILE_BYTES", 100)
    monkeypatch.setattr(other_files, "MAX_FOLDER_BYTES", 150)
    (raw / ".git").mkdir()
    for name, size in {"movie.avi": 101, "small.txt": 60, "medium.txt": 100, ".git/HEAD": 1}.items():
        (raw / name).write_bytes(bytes(size))
    result = cli("archive", raw, "--out", out)
    assert result.exit_code == 0
    assert "movie.avi is not archived: it is no raw file, and larger than" in result.stderr
    assert "medium.txt is not archived: the smaller files" in result.stderr
    assert "HEAD" in result.stderr
    assert contents(raw).keys() - restored(cli, out).keys() == {"movie.avi", "medium.txt", ".git/HEAD"}

    naive.write_run(raw / ".trash" / "old", "b_ORT")
    result = cli("archive", raw, "--out", out)
    assert result.exit_code == 1
    assert "b_ORT2.bin" in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="it makes links")
def test_links_are_named_and_a_broken_one_to_raw_data_fails(cli, raw, out):
    (raw / "latest.bin").symlink_to("a_ORT2.bin")
    result = cli("archive", raw, "--out", out)
    assert result.exit_code == 0
    assert "latest.bin is not archived: it is a link to a_ORT2.bin" in result.stderr
    (raw / "b_ORT1 (1).bin").symlink_to("gone")
    assert cli("archive", raw, "--out", out).exit_code == 1


def test_a_file_that_the_camera_writes_meanwhile_is_named(cli, raw, out, monkeypatch):
    join = archiving.join_pieces
    monkeypatch.setattr(archiving, "join_pieces", lambda *e: (naive.write_run(raw, "a_ORT", (3,)), join(*e)))
    result = cli("archive", raw, "--out", out)
    assert result.exit_code == 1
    assert "a_ORT3.bin is not archived: it appeared while the command ran" in result.stderr


@pytest.mark.parametrize("name", ["a_ORT1.bin", "metadata.json"])
def test_a_file_that_is_written_again_after_it_was_verified_is_named(cli, raw, out, monkeypatch, name):
    archive_all = archiving.archive_all

    def with_a_rerun(*arguments):
        yield from archive_all(*arguments)
        (raw / name).write_bytes((raw / name).read_bytes()[::-1])

    monkeypatch.setattr(archiving, "archive_all", with_a_rerun)
    result = cli("archive", raw, "--out", out)
    assert result.exit_code == 1
    assert f"{name} is not archived: it changed while the command ran" in result.stderr


@pytest.mark.parametrize("to", ["out", "."])
def test_an_archive_in_the_source_is_raw_data_that_is_left_out(cli, raw, tmp_path, to):
    acquire(tmp_path / "earlier", "b")
    archived(tmp_path / "earlier", raw)
    result = cli("archive", raw, "--out", tmp_path / to)
    assert result.exit_code == 1
    assert "b_ORT.kelpie.h5 is not archived: it is an archive already" in result.stderr


def test_runs_that_were_not_chosen_are_named_and_the_output_is_not(cli, raw):
    naive.write_run(raw, "b_ORT", (1,))
    for _ in range(2):
        result = cli("archive", raw, "--out", raw / "packed", "--prefix", "a")
        assert result.exit_code == 1
        (line,) = (line for line in result.stderr.splitlines() if "not archived" in line)
        assert "b_ORT1.bin" in line
    assert sorted(path.name for path in raw.rglob("*.h5")) == ["a_ORT.kelpie.h5"]


def test_notes_that_were_changed_or_removed_stay_in_the_archive(cli, raw, out):
    for name, text in {"notes.txt": "day 1", "log.txt": "one", "gone.txt": "kept"}.items():
        (raw / name).write_text(text)
        os.utime(raw / name, (LONG_AGO,) * 2)
    archived(raw, out)
    (raw / "gone.txt").unlink()
    (raw / "log.txt").write_text("one, two")
    for text in ("day 2", "day 3"):
        (raw / "notes.txt").write_text(text)
        os.utime(raw / "notes.txt", (LONG_AGO,) * 2)
        archived(raw, out)
    assert "done" not in cli("archive", raw, "--out", out).stdout.split()
    assert {name: data for name, (data, _) in restored(cli, out).items() if name.endswith(".txt")} == {
        "gone.txt": b"kept",
        "log.txt": b"one, two",
        "notes (2023-11-14 221320).txt": b"day 1",
        "notes (2023-11-14 221320, 2).txt": b"day 2",
        "notes.txt": b"day 3",
    }


def test_other_data_with_the_same_names_sizes_and_times_is_not_skipped(cli, raw, out):
    before = contents(archived(raw, out))
    with open(path := raw / "a_ORT2.bin", "r+b") as stream:
        stream.seek(-1, os.SEEK_END)
        stream.write(b"\xff")
    os.utime(path, (LONG_AGO,) * 2)
    result = cli("archive", raw, "--out", out)
    assert result.exit_code == 1
    assert "holds a_ORT2.bin, since changed" in result.stderr
    assert contents(out)["a_ORT.kelpie.h5"] == before["a_ORT.kelpie.h5"]


def test_a_file_that_was_archived_cut_short_is_replaced_by_the_whole_one(cli, raw, out):
    whole = (raw / "a_ORT2.bin").read_bytes()
    os.truncate(raw / "a_ORT2.bin", 5000)
    archived(raw, out)
    (raw / "a_ORT2.bin").write_bytes(whole)
    assert restored(cli, archived(raw, out)) == contents(raw)


@pytest.mark.parametrize("change", ["other settings", "another run's record is gone"])
def test_a_record_that_metadata_json_has_lost_is_kept(cli, raw, out, change):
    acquire(raw, "a", earlier=[] if change == "other settings" else [naive.record("z", "ORT", 1, 12)])
    before = (raw / "metadata.json").read_bytes()
    archived(raw, out)
    naive.write_metadata(
        raw, naive.record("a", "ORT", 2, 12, shutter_s=1e-6 if change == "other settings" else 8e-6)
    )
    back = restored(cli, archived(raw, out))
    assert back.pop("metadata (2023-11-14 221320).json")[0] == before
    assert back == contents(raw)


@pytest.mark.parametrize("one_by_one", [False, True])
def test_each_day_keeps_its_settings(cli, tmp_path, out, one_by_one):
    raw, back = tmp_path / "raw", tmp_path / "back"
    days = [("a", (1, 2), 1e-6), ("b", (1,), 2e-6), ("a", (3, 4), 3e-6), ("c", (1,), 4e-6)]
    originals = set()
    for day, (prefix, numbers, shutter_s) in enumerate(days):
        # The last day also has a record of files that were never archived, under the second day's names.
        earlier = [naive.record("b", "ORT", 1, 12, shutter_s=5e-6)] * (prefix == "c")
        acquire(raw, prefix, numbers, day=day, shutter_s=shutter_s, earlier=earlier)
        originals.add((raw / "metadata.json").read_bytes())
        archived(raw, out)
        shutil.rmtree(raw)
    expected = sorted((prefix, numbers[0], shutter_s) for prefix, numbers, shutter_s in days)
    for _ in range(2):
        for source in sorted(out.glob("*.h5")) if one_by_one else [out]:
            assert cli("restore", source, "--out", back).exit_code == 0
        assert shutters(back) == shutters(out) == expected
        assert originals <= {path.read_bytes() for path in back.glob("*.json")}


def test_a_removed_metadata_json_costs_no_record_and_restoring_puts_it_back(cli, raw, out):
    archived(raw, out)
    acquire(raw, "b", day=1, shutter_s=1e-6)  # into a new metadata.json
    result = cli("archive", raw, "--out", out)
    assert result.exit_code == 1
    assert "Put the run's record back with `kelpiex restore`" in result.stderr
    assert shutters(out) == [("a", 1, 8e-6), ("b", 1, 1e-6)]
    assert cli("restore", out, "--out", raw).exit_code == 0
    assert shutters(raw) == shutters(archived(raw, out)) == [("a", 1, 8e-6), ("b", 1, 1e-6)]


def test_restoring_again_leaves_a_corrected_record_alone(cli, raw, out):
    restored(cli, archived(raw, out))
    naive.write_metadata(out.with_name("back"), naive.record("a", "ORT", 2, 12, shutter_s=1e-6))
    restored(cli, out)
    assert shutters(out.with_name("back")) == [("a", 1, 1e-6)]


def test_what_a_killed_restore_left_is_removed(cli, raw, out):
    (back := out.with_name("back")).mkdir()
    shutil.copy2(raw / "a_ORT1.bin", back)
    for name in ("a_ORT1.bin", "a_ORT2.bin", "a_ORT1.bin.unfinished", "metadata.json", "mine.bin"):
        (back / f"{name}.0123456789ab.partial").touch()
    (back / "a_ORT1.bin.unfinished").touch()
    found = restored(cli, archived(raw, out))
    assert found.pop("mine.bin.0123456789ab.partial")
    assert found == contents(raw)


def test_a_disk_that_refuses_to_set_times(cli, raw, out, monkeypatch):
    def refuse(*arguments, **keywords):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    archived(raw, out)
    monkeypatch.setattr(os, "utime", refuse)
    result = cli("restore", out, "--out", back := out.with_name("back"))
    assert (result.exit_code, result.stderr.count("refuses to set times")) == (0, 1)
    assert {name: each[0] for name, each in contents(back).items()} == {
        name: each[0] for name, each in contents(raw).items()
    }


def test_listing_reads_each_record_and_looks_at_each_file_once(tmp_path, out, monkeypatch):
    raw, records, calls = tmp_path / "raw", [], []
    for prefix in "abcdef":
        records.append(acquire(raw, prefix, earlier=records))
    archived(raw, out)
    validate, inspect = metadata.Record.model_validate, listing.inspect
    monkeypatch.setattr(
        metadata.Record, "model_validate", lambda *each: calls.append("record") or validate(*each)
    )
    monkeypatch.setattr(listing, "inspect", lambda *each: calls.append("file") or inspect(*each))
    assert kx.find_runs(out).shutter_s.tolist() == [8e-6] * 6
    assert (calls.count("record"), calls.count("file")) == (6, 12)
