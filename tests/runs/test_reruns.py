"""An acquisition over an earlier one's files, and one that is still under way."""

import os
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kelpiex as kx
from kelpiex._camera.blocks import tiles
from kelpiex._camera.settings import Options
from kelpiex._runs.run import resolve
from kelpiex._runs.source import find_listing
from tests import naive

OLD, NEW, COPIED = 1_700_000_000, 1_700_000_600, 1_700_900_000


def write(folder, numbers, start, *, n_frames=40):
    """A file a second, from `start` on."""
    data = naive.write_run(folder, "data_S0C", numbers, n_frames, seed=int(start) % 997)
    for number in numbers:
        os.utime(folder / f"data_S0C{number}.bin", (start + number, start + number))
    return data


def record(start, n_files, **more):
    started = datetime.fromtimestamp(start, UTC).isoformat()
    return naive.record("data", "S0C", n_files, 40, **{"started_utc": started, "nacq_requested": 5} | more)


def describe(folder, at, *records):
    naive.write_metadata(folder, *records)
    os.utime(folder / "metadata.json", (at, at))


def rerun(folder, n_written, *, old_shutter_s=2e-7, **said):
    write(folder, range(1, 6), OLD)
    data = write(folder, range(1, n_written + 1), NEW)
    describe(folder, NEW + 1, record(OLD, 5, shutter_s=old_shutter_s), record(NEW, **said))
    return data


def runs_of(folder):
    return kx.find_runs(folder)[["first_index", "n_files", "shutter_s"]].fillna(0).values.tolist()


@pytest.mark.parametrize("shift_s", [0, -7200, 300])
@pytest.mark.parametrize(
    "said",
    [{"n_files": 1, "status": "running"}, {"n_files": 2, "status": "aborted"}, {"n_files": 2}],
    ids=["crashed", "aborted", "shorter"],
)
def test_an_earlier_runs_files_keep_their_own_settings(tmp_path, said, shift_s):
    data = rerun(tmp_path, 2, **said)
    for path in tmp_path.iterdir():
        os.utime(path, (path.stat().st_mtime + shift_s,) * 2)
    assert runs_of(tmp_path) == [[1, 2, 8e-6], [3, 3, 2e-7]]
    runs = kx.find_runs(tmp_path)
    assert "left over from an earlier run, of which" in runs.notes[1]
    with pytest.warns(kx.KelpieWarning) if "status" in said else np.errstate():
        dcr = kx.dcr(kx.open_run(runs.iloc[0])).dcr
    np.testing.assert_allclose(dcr, naive.counts_of(data).sum(-1) / (80 * 8e-6))


def test_the_uncounted_file_of_an_aborted_rerun_is_not_the_earlier_runs(tmp_path):
    rerun(tmp_path, 3, n_files=2, status="aborted")
    assert runs_of(tmp_path) == [[1, 3, 8e-6], [4, 2, 2e-7]]


def test_a_smaller_file_of_the_earlier_run_is_not_taken_for_a_part_written_one(tmp_path):
    write(tmp_path, range(1, 6), OLD, n_frames=20)
    write(tmp_path, [1, 2], NEW)
    earlier = record(OLD, 5, shutter_s=2e-7) | {"nframes": 20}
    describe(tmp_path, NEW + 3, earlier, record(NEW, 2, status="failed"))
    assert runs_of(tmp_path) == [[1, 2, 8e-6], [3, 3, 2e-7]]


def test_a_crash_over_files_without_a_record(tmp_path):
    rerun(tmp_path, 2, n_files=1)
    describe(tmp_path, NEW + 1, record(NEW, 1, status="running"))
    assert runs_of(tmp_path) == [[1, 2, 8e-6], [3, 3, 0]]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("said", [{"n_files": 1, "status": "running"}, {"n_files": 2, "status": "aborted"}])
def test_a_copy_that_lost_its_times_fails_its_check(tmp_path, cli, said, order):
    rerun(tmp_path / "raw", 2, **said)
    for position, path in enumerate(sorted((tmp_path / "raw").iterdir())[::order]):
        os.utime(path, (COPIED + 9 * position,) * 2)
    assert "may be left over from an earlier run with other settings" in "".join(kx.find_runs(tmp_path).notes)
    assert cli("check", tmp_path / "raw").exit_code == 1
    assert "what is in doubt" in cli("convert", tmp_path / "raw", "--out", tmp_path / "out").stderr


def test_left_over_files_with_the_same_settings_are_a_run_of_their_own(tmp_path, cli):
    data = rerun(tmp_path / "raw", 2, old_shutter_s=8e-6, n_files=2)
    with pytest.warns(kx.KelpieWarning, match=r"S0C3\.bin, data_S0C4\.bin, data_S0C5\.bin: left over"):
        np.testing.assert_array_equal(kx.open_run(tmp_path / "raw").photon_counts, naive.counts_of(data))
    assert runs_of(tmp_path / "raw") == [[1, 2, 8e-6], [3, 3, 8e-6]]
    assert kx.open_run(kx.find_runs(tmp_path / "raw").iloc[1]).sizes["frame"] == 120
    for command in ("convert", "archive"):
        assert cli(command, tmp_path / "raw", "--out", tmp_path / command).exit_code == 0
        assert runs_of(tmp_path / command) == [[1, 2, 8e-6], [3, 3, 8e-6]]


def test_an_acquisition_at_the_next_index_continues_the_run_that_was_last(tmp_path):
    write(tmp_path, range(1, 8), OLD)
    first, second = record(OLD, 5), record(OLD + 5, 2) | {"start_index": 6}
    describe(tmp_path, OLD + 8, first, second)
    assert runs_of(tmp_path) == [[1, 7, 8e-6]]
    write(tmp_path, [1, 2], NEW)
    describe(tmp_path, NEW + 3, first, second, record(NEW, 2))
    assert runs_of(tmp_path) == [[1, 2, 8e-6], [3, 5, 8e-6]]


def darken(folder, numbers):
    for path in (folder / f"data_S0C{number}.bin" for number in numbers):
        status, words = path.stat(), np.fromfile(path, ">u4").reshape(40, 512)
        words[:, 20:] = 0
        words.tofile(path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_the_frames_show_where_a_crashed_rerun_ended_if_the_times_are_lost(tmp_path):
    rerun(tmp_path, 3, old_shutter_s=8e-6, n_files=1, status="running")
    darken(tmp_path, [1, 2, 3])
    for path in tmp_path.iterdir():
        os.utime(path, (COPIED, COPIED))
    assert runs_of(tmp_path) == [[1, 3, 8e-6], [4, 2, 8e-6]]


@pytest.mark.parametrize("n_written", [1, 3])
def test_the_frames_show_a_rerun_that_left_no_record(tmp_path, n_written):
    write(tmp_path, range(1, 6), OLD)
    describe(tmp_path, OLD + 5, record(OLD, 5))
    write(tmp_path, range(1, n_written + 1), NEW)
    darken(tmp_path, range(1, n_written + 1))
    assert runs_of(tmp_path) == [[1, n_written, 0], [n_written + 1, 5 - n_written, 8e-6]]


@pytest.mark.parametrize("n_written", [1, 5])
def test_a_rerun_that_left_no_record(tmp_path, n_written):
    write(tmp_path, range(1, 6), OLD)
    describe(tmp_path, OLD + 5, record(OLD, 5))
    assert kx.find_runs(tmp_path).notes[0] == ""
    write(tmp_path, range(1, n_written + 1), NEW)
    with pytest.warns(kx.KelpieWarning, match=r"S0C1\.bin.*written again after metadata"):
        kx.open_run(tmp_path)


def test_such_a_rerun_is_seen_in_one_chosen_file(tmp_path):
    write(tmp_path, range(1, 6), OLD)
    describe(tmp_path, OLD + 200, record(OLD, 5))
    write(tmp_path, [1], NEW)
    with pytest.warns(kx.KelpieWarning, match="written again after metadata"):
        kx.open_run(tmp_path / "data_S0C1.bin")


@pytest.mark.parametrize("order", [1, -1])
def test_a_plain_copy_and_a_whole_rerun_are_quiet(tmp_path, order):
    rerun(tmp_path, 5, n_files=5)
    for position, path in enumerate(sorted(tmp_path.iterdir())[::order]):
        os.utime(path, (COPIED + 99 * position,) * 2)
    assert kx.find_runs(tmp_path).notes.tolist() == [""]


def finished(folder):
    return kx.open_run(folder, growing=True).sizes["frame"] // 40


@pytest.mark.parametrize("over_an_earlier_run", [False, True])
def test_growing_opens_the_finished_files_at_each_step(tmp_path, over_an_earlier_run):
    now, earlier = time.time() - 4, []
    if over_an_earlier_run:
        write(tmp_path, range(1, 9), OLD)
        earlier = [record(OLD, 8, shutter_s=2e-7)]
        describe(tmp_path, OLD + 8, *earlier)
    write(tmp_path, [1], now)
    with pytest.raises(kx.KelpieError, match="no finished raw file yet"):
        finished(tmp_path)
    describe(tmp_path, now + 1.1, *earlier, record(now, 1, status="running"))
    assert finished(tmp_path) == 1
    write(tmp_path, [2], now)  # it has its full size, and perhaps not its data
    assert finished(tmp_path) == 1
    write(tmp_path, [3], now, n_frames=0)
    assert finished(tmp_path) == 2
    data = write(tmp_path, [1, 2, 3], now)
    describe(tmp_path, now + 3.1, *earlier, record(now, 3))
    ds = kx.open_run(tmp_path, growing=True)
    np.testing.assert_array_equal(ds.photon_counts, naive.counts_of(data))
    assert ds.shutter_s == 8e-6


def test_without_a_record_the_last_file_is_finished_once_it_is_left_alone(tmp_path):
    for age_s, expected in ((3, 40), (60, 80)):
        write(tmp_path, [1, 2], time.time() - age_s)
        assert kx.open_run(tmp_path, nframes=40, growing=True).sizes["frame"] == expected


@pytest.mark.parametrize(
    ("status", "copied_ago_s", "n_finished"),
    [("running", 0, 4), ("running", 30, 4), ("completed", 30, 5), (None, 30, 5)],
)
@pytest.mark.parametrize("again", [["data_S0C1.bin"], ["data_S0C1.bin", "metadata.json"]])
def test_a_first_file_that_is_copied_again_costs_no_other(tmp_path, status, copied_ago_s, n_finished, again):
    start = time.time() - 600
    write(tmp_path, range(1, 6), start)
    if status:
        is_running = status == "running"
        describe(
            tmp_path,
            start + (1.1 if is_running else 5.1),
            record(start, 1 if is_running else 5, status=status),
        )
    for name in again[: 2 if status else 1]:
        os.utime(tmp_path / name, (time.time() - copied_ago_s,) * 2)
    assert kx.open_run(tmp_path, nframes=40, growing=True).sizes["frame"] == 40 * n_finished


@pytest.mark.parametrize("ahead_s", [-3600, 3600])
def test_the_cameras_clock_may_differ_from_ours(tmp_path, monkeypatch, ahead_s):
    def n_finished():
        return kx.open_run(tmp_path, nframes=40, growing=True).sizes["frame"] // 40

    start = time.time() + ahead_s
    write(tmp_path, [1, 2], start)
    assert n_finished() == 2
    write(tmp_path, [3], start)
    assert n_finished() == 2  # it came a moment ago, whatever its time says
    later = time.monotonic() + 11
    monkeypatch.setattr(
        "kelpiex._runs.acquisitions.time", SimpleNamespace(time=time.time, monotonic=lambda: later)
    )
    assert n_finished() == 3


def test_a_shorter_rerun_where_nothing_writes_records(tmp_path):
    write(tmp_path, range(1, 6), OLD)
    data = write(tmp_path, [1, 2], NEW)
    with pytest.warns(kx.KelpieWarning, match=r"S0C3\.bin.*left over"):
        np.testing.assert_array_equal(kx.open_run(tmp_path, nframes=40).photon_counts, naive.counts_of(data))
    growing = kx.open_run(tmp_path, nframes=40, growing=True)
    np.testing.assert_array_equal(growing.photon_counts, naive.counts_of(data))


def test_a_file_that_is_rewritten_during_its_read(tmp_path):
    write(tmp_path, [1], OLD)
    options = Options.of(nframes=40)
    (file,) = resolve(find_listing(tmp_path, options), options).files
    reading = tiles(file, 0, 40, buffer=np.empty((10, 512), ">u4"))
    next(reading)
    write(tmp_path, [1], NEW)
    with pytest.raises(kx.KelpieError, match="changed while it was being read"):
        list(reading)


def test_following_a_run_opens_each_finished_file_once_and_no_other(tmp_path, monkeypatch):
    write(tmp_path, [1, 2, 3], NEW)
    describe(tmp_path, NEW + 1, record(NEW, 1, status="running"))
    names = []

    def noting(real):
        return lambda path, *more, **options: (
            names.append(os.path.basename(path)) or real(path, *more, **options)
        )

    monkeypatch.setattr("builtins.open", noting(open))
    monkeypatch.setattr(Path, "read_bytes", noting(Path.read_bytes))
    for _ in range(3):
        find_listing(tmp_path, Options(growing=True))
    assert sorted(names) == ["data_S0C1.bin", "data_S0C2.bin", "metadata.json"]
