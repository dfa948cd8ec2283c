"""Wherever an archive of full-length files is damaged, it loses few files, names them, and gives the rest."""

import os
import shutil
import warnings
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import example, given, settings
from hypothesis import strategies as st

import kelpiex as kx
from kelpiex._archive.index import index_of
from kelpiex._archive.reader import archived_file
from kelpiex._tools.archive.verify import problems_in
from tests import naive
from tests.support.archives import archived, contents, write_small_run

NAME, SECTOR, N_FILES, NFRAMES = "x_ORT.kelpie.h5", 4096, 5, 8192
FILES = [f"x_ORT{number}.bin" for number in range(1, N_FILES + 1)]


class Run(NamedTuple):
    archive: bytes
    files: dict
    hits: dict


@pytest.fixture(scope="module", params=[0.02, 2e-5], ids=["lit", "dark"])
def run(request, tmp_path_factory):
    """In the dark run, one sector has room for the hits of all files. So it has for their headers."""
    (raw := tmp_path_factory.mktemp("run") / "raw").mkdir()
    hits = {}
    for seed, name in enumerate(FILES):
        frames = naive.random_frames(NFRAMES // 8, request.param * (1 + seed / 20), seed=seed)
        (raw / name).write_bytes(naive.header() + 8 * frames)
        hits[name] = 8 * int((naive.codes_of(frames) > 0).sum())
    naive.write_metadata(raw, naive.record("x", "ORT", N_FILES, NFRAMES))
    return Run((archived(raw, raw.with_name("out")) / NAME).read_bytes(), contents(raw), hits)


def with_sector(archive, number, how):
    start = number * SECTOR
    size = len(archive[start : start + SECTOR])
    new = bytes(size) if how == "zeroed" else np.random.default_rng(number).bytes(size)
    return archive[:start] + new + archive[start + size :]


def salvaged(source):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kx.KelpieWarning)
        return kx.open_run(source, salvage=True)


@pytest.mark.slow
@settings(max_examples=10, derandomize=True, deadline=None)
@given(how=st.sampled_from(["zeroed", "garbled", "cut", "flipped"]), place=st.integers(0, 10**6))
@example(how="zeroed", place=0)
@example(how="garbled", place=10**6)
@example(how="cut", place=10**6)
@example(how="cut", place=500_000)
@example(how="cut", place=800_000)
def test_damage_anywhere_stays_within_the_bounds(run, cli, tmp_path_factory, how, place):
    if place % 100_000:  # Hypothesis prefers small numbers
        place = int(np.random.default_rng(place).integers(10**6))
    position = place * (len(run.archive) - 1) // 10**6
    if how == "cut":
        content = run.archive[:position]
        most_lost = N_FILES - int(N_FILES * position / len(run.archive)) + (1 if place < 10**6 else 0)
    elif how == "flipped":
        content, most_lost = bytearray(run.archive), 2
        content[position] ^= 1 << place % 8
    else:
        content, most_lost = with_sector(run.archive, position // SECTOR, how), 2
    folder = tmp_path_factory.mktemp("damaged")
    (folder / NAME).write_bytes(content)

    result = cli("restore", folder / NAME, "--out", folder / "back")
    back = contents(folder / "back")
    shutil.rmtree(folder / "back", ignore_errors=True)
    lost = [name for name in FILES if name not in back]
    assert len(lost) <= most_lost
    assert result.exit_code == bool(lost)
    assert back.pop("x_ORT1.bin.unfinished", None) is None or lost
    assert all(run.files[name] == each for name, each in back.items())
    if lost == FILES:
        assert NAME in result.stderr
        return
    assert "metadata.json" in back
    assert all(name in result.stderr for name in lost)
    assert how != "cut" or lost == FILES[N_FILES - len(lost) :]
    assert not lost or problems_in(str(folder / NAME))

    ds = salvaged(folder)
    assert kx.hitmap(ds).hits.sum() == sum(run.hits[name] for name in FILES if name not in lost)
    assert ds.shutter_s == 8e-6
    assert all(f"{name} is lost" in ds.notes for name in lost)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["zeroed", "garbled"])
def test_no_sector_costs_more_than_two_files(run, tmp_path, how):
    """Every sector of the dark run, and of the lit one both ends and a sample."""
    n_sectors = -(-len(run.archive) // SECTOR)
    for number in sorted(
        {*range(20), *range(0, n_sectors, 1 + n_sectors // 150 * 5), *range(n_sectors)[-8:]}
    ):
        (path := tmp_path / f"{number}.kelpie.h5").write_bytes(with_sector(run.archive, number, how))
        index = index_of(str(path))
        lost = [name for name in run.files if archived_file(index, name).damage()]
        assert len(lost) <= 2, number
        assert "metadata.json" not in lost, number
        path.unlink()


@pytest.mark.slow
def test_plain_h5py_reads_the_chunks_and_they_lie_file_after_file(run, tmp_path):
    (tmp_path / NAME).write_bytes(run.archive)
    with h5py.File(tmp_path / NAME) as file:
        offsets = file["photons/offsets"][:]
        assert np.diff(offsets[::NFRAMES]).tolist() == list(run.hits.values())
        first = naive.codes_of(run.files[FILES[0]][0][-NFRAMES * 2048 :][: 1024 * 2048])
        assert file["photons/value"][: offsets[1024]].sum(dtype=int) == first.clip(0).sum()
    assert 20 * len(run.archive) < N_FILES * NFRAMES * 2048 * 1.1  # the later files are up to 20 % brighter
    with xr.open_datatree(tmp_path / NAME, engine="h5netcdf") as tree:
        assert tree["photons"].offsets[-1] == offsets[-1]


@pytest.fixture
def small(tmp_path):
    codes = naive.codes_of(write_small_run(tmp_path / "raw"))
    return archived(tmp_path / "raw", tmp_path / "out") / NAME, codes


def flip(path, dataset, byte=0):
    with h5py.File(path) as file:
        position = file[dataset].id.get_offset() + byte
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_a_damaged_table_is_an_error_that_salvage_and_restore_get_past(cli, small, tmp_path):
    path, codes = small
    flip(path, "files/modified")
    with pytest.raises(kx.KelpieError, match=r"is damaged.*salvage=True"):
        kx.open_run(path)
    with pytest.warns(kx.KelpieWarning, match="second copy of its tables is used"):
        np.testing.assert_array_equal(kx.open_run(path, salvage=True).time_series, codes)
    result = cli("restore", path, "--out", tmp_path / "back")
    assert (result.exit_code, contents(tmp_path / "back")) == (0, contents(tmp_path / "raw"))
    assert "is damaged, but all its files are restored" in result.stderr
    assert cli("check", path).exit_code == 1


def test_every_way_to_salvage_leaves_out_the_lost_file(cli, small, tmp_path):
    path, codes = small
    flip(path, "photons/value")
    for opening in (kx.open_run, lambda *path, **more: xr.open_dataset(*path, engine="kelpie", **more)):
        with pytest.warns(kx.KelpieWarning, match=r"x_ORT1\.bin is lost"):
            np.testing.assert_array_equal(opening(path, salvage=True).time_series, codes[..., 12:])
    flags = ("--out", tmp_path / "results", "--analyses", "hitmap", "--salvage")
    assert cli("reprocess", path.parent, *flags).exit_code == 0
    assert kx.load_catalog(tmp_path / "results").hits.tolist() == [(codes[..., 12:] > 0).sum()]
    assert "from 24 frames" in cli("export", path, "--out", tmp_path / "hits.parquet", "--salvage").stdout
    assert cli("convert", path, "--out", tmp_path / "copies", "--salvage").exit_code == 0
    assert sorted(os.listdir(tmp_path / "copies")) == ["x_ORT2.bin", "x_ORT3.bin"]


@pytest.mark.parametrize("dataset", ["photons/value", "files/modified", "files/recovery", "files/rest"])
def test_archiving_again_mends_any_damage(cli, small, tmp_path, dataset):
    path, _ = small
    flip(path, dataset)
    assert problems_in(str(path))
    result = cli("archive", tmp_path / "raw", "--out", path.parent)
    assert (result.exit_code, problems_in(str(path))) == (0, [])
    assert "was damaged, and is made again" in result.stderr
