"""Finding and confirming nframes from the replayed tail."""

import os
import re

import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from tests import naive


def write(folder, number, n_frames, occupancy=0.02):
    data = naive.random_frames(n_frames, occupancy, seed=number, counts=True)
    (folder / f"DCR_S0C{number}.bin").write_bytes(naive.with_tail(data))
    return naive.counts_of(data).sum(-1)


@pytest.mark.parametrize(
    ("n_frames", "occupancy"), [(10_000, 0.02), (10_000, 0.003), (8193, 0.02), (16_383, 0.02)]
)
def test_the_tail_is_left_out_without_nframes_or_metadata(tmp_path, n_frames, occupancy):
    hits = sum(write(tmp_path, number, n_frames, occupancy) for number in (1, 2))
    ds = kx.open_run(tmp_path)
    assert (ds.sizes["frame"], ds.attrs["nframes_source"]) == (2 * n_frames, "replay")
    np.testing.assert_array_equal(kx.hitmap(ds).hits, hits)


def test_whole_blocks_have_no_tail(tmp_path):
    write(tmp_path, 1, 16_384)
    assert kx.open_run(tmp_path).sizes["frame"] == 16_384


def test_dark_data_gives_a_range_that_holds_the_truth(tmp_path):
    for number in (1, 2, 3):
        write(tmp_path, number, 10_000, 1e-5)
    with pytest.warns(kx.KelpieWarning, match="too dark") as caught:
        result = kx.hitmap(kx.open_run(tmp_path)).compute()
    low, high = map(int, re.search(r"between (\d+) and (\d+)", str(caught[0].message)).groups())
    assert 9800 < low <= 10_000 <= high < 10_300
    assert str(caught[0].message) in result.attrs["notes"]


@pytest.mark.parametrize("occupancy", [0, 1e-6, 4e-5])
def test_a_dark_file_of_two_whole_blocks_keeps_all_its_frames(tmp_path, occupancy):
    write(tmp_path, 1, 16_384, occupancy)
    with pytest.warns(kx.KelpieWarning, match="and 16384; 16384 is used"):
        assert kx.hitmap(kx.open_run(tmp_path)).n_frames.max().compute() == 16_384


def test_a_stuck_pixel_is_no_evidence_of_a_replay(tmp_path):
    (tmp_path / "a_S0C1.bin").write_bytes((bytes.fromhex("00003FE0") + bytes(2044)) * 16_384)
    with pytest.warns(kx.KelpieWarning, match="too dark"):
        assert kx.open_run(tmp_path).sizes["frame"] == 16_384


@pytest.mark.filterwarnings("ignore:.*too dark")
@pytest.mark.parametrize(
    ("first", "second", "occupancy"),
    [
        (9000, 10_000, 0.02),
        (10_000, 9000, 0.02),
        (10_000, 9999, 0.02),
        (16_384, 10_000, 0.02),
        (10_000, 9000, 4e-5),
    ],
)
def test_files_of_different_lengths_under_one_name_are_never_miscounted(tmp_path, first, second, occupancy):
    write(tmp_path, 1, first, occupancy)
    write(tmp_path, 2, second, occupancy)
    ds = kx.open_run(tmp_path)
    for lazy in (
        kx.hitmap(ds),
        ds.photon_counts.sum(),
        xr.open_dataset(tmp_path, engine="kelpie").photon_counts,
    ):
        with pytest.raises(kx.KelpieError, match=r"DCR_S0C2.bin holds [\d,]+ frames, (more|fewer) than"):
            lazy.compute()


def test_one_block_cannot_tell_and_says_so(tmp_path):
    (tmp_path / "a_S0C1.bin").write_bytes(naive.random_frames(800).ljust(8192 * 2048, b"\0"))
    with pytest.warns(kx.KelpieWarning, match="from the file size as 8,192"):
        kx.open_run(tmp_path)
    naive.write_metadata(tmp_path, naive.record("a", "S0C", 1, 800))
    assert kx.open_run(tmp_path).sizes["frame"] == 800


def test_a_stated_nframes_that_takes_in_the_replay_is_warned_about(tmp_path):
    write(tmp_path, 1, 10_000)
    with pytest.warns(kx.KelpieWarning, match="holds 10,000 frames, fewer than 16,384.*count twice"):
        kx.open_run(tmp_path, nframes=16_384)


def test_a_recorded_nframes_that_takes_in_the_replay_is_corrected(tmp_path):
    hits = write(tmp_path, 1, 10_000)
    naive.write_metadata(tmp_path, naive.record("DCR", "S0C", 1, 16_384))
    with pytest.warns(kx.KelpieWarning, match="holds 10,000 frames, fewer than 16,384.*left out"):
        np.testing.assert_array_equal(kx.hitmap(kx.open_run(tmp_path)).hits, hits)


def test_too_small_an_nframes_is_noted_and_from_a_record_warned_about(tmp_path):
    write(tmp_path, 1, 10_000)
    ds = kx.open_run(tmp_path, nframes=9000)
    assert kx.hitmap(ds).n_frames.max().compute() == 9000
    assert "later frames are left out" in ds.attrs["notes"]
    naive.write_metadata(tmp_path, naive.record("DCR", "S0C", 1, 9000))
    with pytest.warns(kx.KelpieWarning, match="holds 10,000 frames, more than 9,000"):
        kx.open_run(tmp_path)


def test_a_stated_nframes_is_confirmed_on_every_file(tmp_path):
    write(tmp_path, 1, 10_000)
    write(tmp_path, 2, 9000)
    with pytest.raises(kx.KelpieError, match=r"DCR_S0C2.bin holds 9,000 frames, fewer than 10,000"):
        kx.hitmap(kx.open_run(tmp_path, nframes=10_000)).compute()


def test_a_file_cut_in_its_second_block_is_salvaged(tmp_path):
    hits = write(tmp_path, 1, 10_000)
    write(tmp_path, 2, 10_000)
    os.truncate(tmp_path / "DCR_S0C2.bin", 9000 * 2048)
    hits += naive.counts_of((tmp_path / "DCR_S0C2.bin").read_bytes()).sum(-1)
    with pytest.warns(kx.KelpieWarning, match="DCR_S0C2.bin"):
        np.testing.assert_array_equal(kx.hitmap(kx.open_run(tmp_path, errors="salvage")).hits, hits)


def test_a_file_cut_in_its_tail_loses_nothing(tmp_path):
    hits = write(tmp_path, 1, 10_000) + write(tmp_path, 2, 10_000)
    with open(tmp_path / "DCR_S0C2.bin", "r+b") as stream:
        stream.truncate(12_000 * 2048 + 5)
    with pytest.warns(kx.KelpieWarning, match="DCR_S0C2.bin ends 5 bytes into a slot"):
        np.testing.assert_array_equal(kx.hitmap(kx.open_run(tmp_path)).hits, hits)
