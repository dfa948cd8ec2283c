"""An archive opens as its raw files do, and gives the naive sums."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._archive.reader import Blocks
from kelpiex._engine.frames import frames_of
from tests import naive
from tests.support import campaigns
from tests.support.archives import archived, assert_opens_alike, noisy, opened, write_small_run

NFRAMES = 2100  # two blocks and a bit


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    data = write_small_run(folder / "raw")
    return folder / "raw", archived(folder / "raw", folder / "archive"), data


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """Of each program a listed file with idle frames in two blocks, and one that turns bright."""
    folder, data = tmp_path_factory.mktemp("long"), {}
    (folder / "raw").mkdir()
    for program in ("ORT", "ORC"):
        dim = noisy(naive.random_frames(NFRAMES, 0.05, max_coarse=1024), counts=program == "ORC")
        files = [dim, dim[2048 * 52 :] + naive.random_frames(52, 1.0)]
        for number, frames in enumerate(files, start=1):
            (folder / "raw" / f"x_{program}{number}.bin").write_bytes(frames)
        decode = naive.codes_of if program == "ORT" else naive.counts_of
        words = np.frombuffer(b"".join(files), ">u4").reshape(-1, 512)
        idle = (words == 0).all(axis=1) | (words == 0x00038007).all(axis=1)
        data[program] = decode(words.tobytes()).astype(np.int16), idle
    return archived(folder / "raw", folder / "archive", "--nframes", str(NFRAMES), "--clock", "612ns"), data


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"raw_fields": True, "shutter_s": 1e-6},
        {"read_as": "ORC"},
        {"nframes": 7},
        {"nframes": 14},
        {"nframes": 14, "errors": "salvage"},
        {"header": False},
    ],
    ids=str,
)
def test_the_same_dataset_and_sums_under_any_options(small, options):
    raw, archive, _ = small
    if (ds := assert_opens_alike(raw, archive, **options)) is not None:
        expected = ds.photon_counts if "read_as" in options else ds.time_series > 0
        assert frames_of(ds).is_compiled
        np.testing.assert_array_equal(kx.hitmap(ds).hits, expected.sum("frame"))


def test_every_way_in(small):
    _, archive, data = small
    path = archive / "x_ORT.kelpie.h5"
    (row,) = kx.find_runs(archive).itertuples()
    ways = [kx.open_run(each) for each in (path, archive, archive / "*.h5", [path], row, list(row.paths))]
    ways += [xr.open_dataset(path, engine="kelpie"), xr.open_dataset(archive, engine="kelpie", chunks={})]
    for ds in [*ways, pickle.loads(pickle.dumps(ways[0]))]:
        assert frames_of(ds).is_compiled
        np.testing.assert_array_equal(ds.time_series, naive.codes_of(data))
    assert kx.open_run(row.paths[1:]).sizes["frame"] == 24
    with pytest.raises(kx.KelpieError, match=r"does not hold x_ORT9\.bin"):
        kx.open_run([path / "x_ORT9.bin"])


@pytest.mark.slow
def test_notes_and_errors_are_those_of_the_raw_folder(tmp_path):
    raw = tmp_path / "raw"
    naive.write_run(raw, "gap_ORT", (1, 2, 5))
    naive.write_run(raw, "two_ORT", range(1, 7))
    naive.write_run(raw, "again_ORT", range(1, 7))
    naive.write_run(raw, "cut_S0C", (1, 2, 3))
    naive.write_run(raw, "data", (1,))
    os.truncate(raw / "cut_S0C2.bin", 5000)
    os.truncate(raw / "cut_S0C3.bin", 0)
    shutil.copy(raw / "gap_ORT1.bin", raw / "gap_ORT1 - Copy.bin")
    shutil.copy(raw / "gap_ORT1.bin", raw / "._gone_ORT1.bin")
    rerun = naive.record("again", "ORT", 2, 40, start=3, shutter_s=1e-6, status="aborted")
    two = [naive.record("two", "ORT", 3, 40, start=start, shutter_s=start * 1e-6) for start in (1, 4)]
    untagged = naive.record("data", None, 1, 40)
    naive.write_metadata(raw, *two, naive.record("again", "ORT", 6, 40), rerun, untagged, {"nframes": "many"})
    archive = archived(raw, tmp_path / "archive")
    for options in (
        {"prefix": "gap"},
        {"prefix": "cut"},
        {"prefix": "cut", "errors": "salvage"},
        {"prefix": "data"},
    ):
        assert_opens_alike(raw, archive, **options)
    # This setting makes one run of two archives.
    assert (
        assert_opens_alike(raw, archive, prefix="two", shutter_s=2e-6, frame_period_s=9e-6).sizes["frame"]
        == 240
    )
    rows = [kx.find_runs(folder).itertuples() for folder in (raw, archive)]
    for raw_row, row in zip(*rows, strict=True):
        (expected, said), (found, says) = (opened(each, raw, archive) for each in (raw_row, row))
        assert (says, row.n_frames, row.size_bytes) == (said, raw_row.n_frames, raw_row.size_bytes)
        assert found is expected is None or found.attrs == expected.attrs


def test_the_options_of_archiving_are_remembered(tmp_path):
    raw = tmp_path / "raw"
    naive.write_run(raw, "data")
    naive.write_run(raw, "x_ORT")
    for folder, flags in (
        ("a", "--prefix data --program ORC --nframes 30 --shutter 1us"),
        ("b", "--prefix x --read-as S0C --nframes 40 --no-header"),
    ):
        archived(raw, tmp_path / folder, *flags.split(), exit_code=1)  # the other run is left out
    for folder, options in (
        ("a", {"prefix": "data", "program": "ORC", "nframes": 30, "shutter_s": 1e-6}),
        ("b", {"prefix": "x", "read_as": "S0C", "nframes": 40}),
    ):
        (expected, _), (found, says) = (
            opened(raw, raw, **options),
            opened(tmp_path / folder, tmp_path / folder),
        )
        xr.testing.assert_identical(found.drop_vars("file_id"), expected.drop_vars("file_id"))
        assert not says
        assert kx.find_runs(tmp_path / folder).program.tolist() == [found.program.item()]
    assert kx.open_run(tmp_path / "a", shutter_s=2e-6).shutter_s == 2e-6


def test_an_archive_of_part_of_a_run_says_so(small, tmp_path):
    archived(small[0] / "x_ORT2.bin", tmp_path)
    with pytest.warns(kx.KelpieWarning, match=r"does not hold x_ORT1\.bin, x_ORT3\.bin"):
        assert kx.open_run(tmp_path).sizes["frame"] == 12


@pytest.mark.slow
def test_nframes_is_found_from_an_archived_tail_and_confirmed_in_each_file(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    frames = naive.random_frames(8300)
    (raw / "x_ORT1.bin").write_bytes(naive.with_tail(frames))
    (raw / "x_ORT2.bin").write_bytes(naive.with_tail(frames[: 2048 * 8250]))
    archive = archived(raw, tmp_path / "archive")
    ds = kx.open_run([archive / "x_ORT.kelpie.h5" / "x_ORT1.bin"])
    assert (ds.nframes, ds.nframes_source) == (8300, "replay")
    assert kx.hitmap(ds).hits.sum() == (naive.codes_of(frames) > 0).sum()
    for source in (raw, archive):
        with pytest.raises(kx.KelpieError, match=r"x_ORT2\.bin holds 8,250 frames, fewer than 8,300"):
            kx.hitmap(kx.open_run(source)).compute()


@settings(max_examples=12)
@given(
    program=st.sampled_from(["ORT", "ORC"]),
    start=st.sampled_from([0, 1, 1023, 1024, 2050]),
    stop=st.sampled_from([2051, NFRAMES, None]),
    step=st.sampled_from([1, 1, 3, 500]),
    mask=st.booleans(),
)
def test_sums_are_the_naive_ones(long, program, start, stop, step, mask):
    chosen = slice(start, stop, step)
    values, idle = (array[..., chosen] for array in long[1][program])
    ds = kx.open_run(long[0], program=program).isel(frame=chosen)
    if mask:
        ds, values = kx.mask_pixels(ds, [(0, 0), (20, 21)]), values.copy()
        values[0, 0] = values[20, 21] = 0
    hitmap = kx.hitmap(ds).compute()
    np.testing.assert_array_equal(hitmap.hits, (values > 0 if program == "ORT" else values).sum(-1))
    assert hitmap.idle_frames + hitmap.idle_frames_left_out == idle.sum()
    if program == "ORC":
        np.testing.assert_array_equal(hitmap.saturated_frames, (values == 511).sum(-1))
        return
    a, b = [(3, 4), (31, 31)], [(20, 20)]
    found = kx.coincidences(ds, a, b, max_lag=3, bin_s=1001 * 74.9e-12).compute()
    frames = [divmod(frame, NFRAMES) for frame in range(2 * NFRAMES)[chosen]]
    pairs, half = [(p, q) for p in a for q in b], found.sizes["delta"] // 2
    np.testing.assert_array_equal(
        found.counts, naive.coincidences(values, frames, pairs, 3, half, width=1001)[0]
    )


def test_an_analysis_reads_only_what_it_needs(tmp_path, monkeypatch):
    codes = naive.codes_of(naive.write_run(tmp_path / "raw", occupancy=0.02))
    ds = kx.open_run(archived(tmp_path / "raw", tmp_path / "archive", "--nframes", "40"))
    read, part = set(), Blocks.part
    monkeypatch.setattr(Blocks, "part", lambda self, name, *more: read.add(name) or part(self, name, *more))
    kx.hitmap(ds).compute()
    assert read == {"pixel", "offsets"}  # the frames' sizes show that none is garbage
    counts = kx.code_histogram(ds).code_counts.sum(["row", "col"]).values
    assert read == {"pixel", "offsets", "value"}
    np.testing.assert_array_equal(np.trim_zeros(counts), np.trim_zeros(np.bincount(codes[codes > 0])))


@pytest.mark.parametrize("out", ["raw", "elsewhere"])
def test_a_run_in_both_forms_counts_once(cli, tmp_path, out):
    raw = tmp_path / "raw"
    write_small_run(raw)
    archived(raw, tmp_path / out)
    assert kx.find_runs(tmp_path).paths.tolist() == [tuple(str(path) for path in sorted(raw.glob("*.bin")))]
    assert kx.open_run(raw).sizes["frame"] == 36
    (report,) = json.loads(cli("check", tmp_path, "--json").stdout)
    assert [row["verdict"] for row in report["checks"] if row["check"] == "archive"] == ["pass"]

    os.utime(raw / "x_ORT3.bin")  # as after a copy that lost the times
    (raw / "x_ORT1.bin").unlink()
    runs = kx.find_runs(tmp_path)
    assert (runs.n_frames.tolist(), runs.notes.tolist()) == ([36], [""])

    shutil.copy(raw / "x_ORT2.bin", raw / "x_ORT4.bin")
    naive.write_metadata(raw, naive.record("x", "ORT", 4, 12))
    assert ["share some files" in notes for notes in kx.find_runs(tmp_path).notes] == [True, True]


def test_other_data_under_the_same_names_is_another_run(tmp_path):
    naive.write_run(tmp_path / "first")
    archived(tmp_path / "first", tmp_path / "both", "--nframes", "40")
    shutil.rmtree(tmp_path / "first")
    data = naive.write_run(tmp_path / "both", seed=1)
    naive.write_metadata(
        tmp_path / "both", naive.record("SPDC", "ORT", 2, 40, shutter_s=None, firmware_version=None)
    )
    same = [
        np.array_equal(kx.open_run(row).time_series, naive.codes_of(data))
        for row in kx.find_runs(tmp_path).itertuples()
    ]
    assert same == [True, False]


@pytest.mark.slow
def test_the_commands_take_archives_as_raw_data(cli, tmp_path):
    raw = tmp_path / "raw"
    campaigns.add_run(raw / "pairs", "SPDC_ORT", (1, 2))
    campaigns.add_run(raw / "dark", "DCR_S0C", (1, 2))
    archive = archived(raw, tmp_path / "archive")
    assert cli("ls", archive).output == cli("ls", raw).output
    ours, theirs = (json.loads(cli("check", each, "--json").stdout) for each in (archive, raw))
    for found, expected in zip(ours, theirs, strict=True):
        assert found["checks"].pop()["check"] == "archive"
        assert found["checks"] == expected["checks"]

    for source in (raw, archive):
        result = cli("reprocess", source, "--out", tmp_path / f"of {source.name}", *campaigns.PAIR_FLAGS)
        assert result.exit_code == 0, result.output
    names = campaigns.results_in(tmp_path / "of archive")
    assert names == ["dark/DCR_S0C.h5", "pairs/SPDC_ORT.h5"]
    for name in names:
        found, expected = (kx.load(tmp_path / out / name) for out in ("of archive", "of raw"))
        assert set(found.children) == set(expected.children)
        for group in expected.children:
            xr.testing.assert_equal(
                *(t[group].to_dataset().drop_vars("file_path") for t in (found, expected))
            )
    again = cli("reprocess", archive, "--out", tmp_path / "of archive", *campaigns.PAIR_FLAGS)
    assert list(campaigns.statuses(again.stdout).values()) == ["skipped"] * 2
    assert "are gone" not in again.stderr
