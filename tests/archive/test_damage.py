"""A cut, damaged, edited or forged archive gives a clear error or the right counts, and nothing else."""

import json
import os
import shutil
from contextlib import suppress
from itertools import pairwise

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

import kelpiex as kx
from kelpiex._archive.layout import ARCHIVE, PARTS, TABLES
from kelpiex._tools.archive.verify import problems_in
from tests import naive
from tests.support.archives import archived, contents, write_small_run

NAME = "x_ORT.kelpie.h5"
PATHS = {
    name: f"{kind.name}/{field.path(name)}"
    for kind in ARCHIVE.kinds.values()
    for name, field in kind.fields.items()
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    codes = naive.codes_of(write_small_run(folder / "raw"))
    return archived(folder / "raw", folder / "archive") / NAME, codes, contents(folder / "raw")


@pytest.fixture
def path(sound, tmp_path):
    (tmp_path / "archive").mkdir()
    return shutil.copyfile(sound[0], tmp_path / "archive" / NAME)


def n_right(path, codes):
    """How many of three ways to read it work. Each must be right, or name the archive in its error."""
    ways = (
        (lambda ds: kx.hitmap(ds).hits, (codes > 0).sum(-1)),
        (lambda ds: kx.hitmap(kx.gate(ds, 0, 1e-9)).hits, ((codes > 0) & (codes <= 13)).sum(-1)),
        (lambda ds: ds.time_series, codes),
    )
    n = 0
    try:
        ds = kx.open_run(path)
        for read, expected in ways:
            np.testing.assert_array_equal(read(ds).compute(scheduler="synchronous"), expected)
            n += 1
    except kx.KelpieError as error:
        assert NAME in str(error)  # noqa: PT017
    return n


def reseal(file):
    """Makes the checksums match again, as docs/archive-format.md defines them."""
    stored = {name: np.asarray(file[path][()]) for name, path in PATHS.items()}
    frames = stored["block_size"] // 2048 * (stored["block_kind"] <= 1)
    rows = dict.fromkeys(("offsets", "idle"), frames) | dict.fromkeys(
        ("pixel", "value"), stored["block_hits"]
    )
    rows |= dict.fromkeys(("bright_frame", "bright_bytes"), frames * (stored["block_kind"] == 1))
    rows["rest"] = np.diff(stored["rest_offsets"])
    for column, name in enumerate(PARTS):
        for block, (start, stop) in enumerate(pairwise([0, *np.cumsum(rows[name])])):
            share = stored[name][start : stop + (name == "offsets")]
            stored["block_checksum"][block, column] = xxh3_64_intdigest(share.tobytes())
    file[PATHS["block_checksum"]][...] = stored["block_checksum"]
    tables = (
        stored[name].item() if stored[name].dtype.kind == "S" else stored[name].tobytes() for name in TABLES
    )
    file[PATHS["table_checksum"]][()] = xxh3_64_intdigest(b"".join(tables))


def test_the_checksums_are_the_documented_ones(path, sound):
    with h5py.File(path, "r+") as file:
        file[PATHS["block_checksum"]][...] = file[PATHS["table_checksum"]][()] = 0
        reseal(file)
        file["photons/added_later"], file.attrs["comment"] = [1, 2], "what a reader does not know is ignored"
    assert (n_right(path, sound[1]), problems_in(str(path))) == (3, [])


@pytest.mark.slow
@pytest.mark.parametrize("name", PATHS)
def test_an_edit_of_any_dataset_is_noticed(path, sound, name):
    with h5py.File(path, "r+") as file:
        dataset = file[PATHS[name]]
        first = (0,) * dataset.ndim
        dataset[first] = "ORC" if dataset.dtype == object else int(dataset[first] != 1)
    assert n_right(path, sound[1]) < 3 or name in ("idle", "bright_frame", "rest", "recovery")
    assert "damaged or was edited" in problems_in(str(path))[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (None, "photons/pixel is missing"),
        ({"dtype": "int32"}, "wrong type"),
        ({"dtype": ">i2"}, "wrong type"),
        ({"data": np.zeros(3, np.int16)}, "wrong length"),
        ({"compression": "gzip"}, "rewritten in chunks or compressed"),
    ],
)
def test_a_dataset_that_was_replaced(path, options, cause):
    with h5py.File(path, "r+") as file:
        values = file["photons"].pop("pixel")[()]
        if options:
            file["photons"].create_dataset("pixel", **{"data": values} | options)
    with pytest.raises(kx.KelpieError, match=f"{NAME} is damaged or was edited: .*{cause}"):
        kx.open_run(path)


@pytest.mark.parametrize(
    ("name", "position", "value"),
    [
        ("pixel", 5, 1024),
        ("pixel", 5, -1),
        ("pixel", slice(0, 2), 7),
        ("value", 5, 0),
        ("value", 5, 8181),
        ("value", 5, -32768),
        ("offsets", 0, -1),
        ("offsets", 3, 2**40),
        ("offsets", 12, 0),
        ("block_hits", 1, -1),
        ("block_kind", 1, 2),
        ("block_kind", 0, 2),
        ("block_kind", 0, 9),
        ("block_size", 1, 2**62),
        ("block_idle", 1, 13),
        ("block_offsets", 1, 2**40),
        ("n_frames", 0, 13),
        ("rest", slice(0, 9), 255),
        ("name", (0, slice(0, 3)), list(b"../")),
        ("name", (0, 5), ord("2")),
    ],
)
def test_matching_checksums_let_no_impossible_value_through(path, sound, name, position, value):
    with h5py.File(path, "r+") as file:
        file[PATHS[name]][position] = value
        reseal(file)
    with suppress(kx.KelpieError):  # what only restoring reads need not stop an analysis
        kx.code_histogram(kx.open_run(path)).compute()
        assert name in ("rest", "block_kind")
    assert "damaged" in problems_in(str(path))[0]


@pytest.mark.slow
@settings(max_examples=100)
@given(data=st.data())
def test_fuzzing_the_bytes(sound, tmp_path_factory, data):
    content = bytearray(sound[0].read_bytes())
    start = data.draw(st.randoms(use_true_random=True)).randrange(len(content))
    if data.draw(st.integers(0, 9)):
        garbage = data.draw(st.binary(min_size=1, max_size=8) | st.just(bytes(512)))
        content[start : start + len(garbage)] = garbage
    else:
        del content[start:]
    (path := tmp_path_factory.mktemp("fuzz") / NAME).write_bytes(content)
    assert n_right(path, sound[1]) == 3 or problems_in(str(path))


@pytest.mark.parametrize("start", [16, 600])
def test_zeros_among_the_texts_do_not_hang_hdf5(path, start):
    content = bytearray(path.read_bytes())
    start += content.index(b"GCOL")
    content[start : start + 512] = bytes(512)
    path.write_bytes(content)
    with pytest.raises(kx.KelpieError, match=f"{NAME} is damaged"):
        kx.open_run(path)


def test_a_text_of_gigabytes_is_refused_unread(path):
    with h5py.File(path) as file:
        position = file[PATHS["program"]].id.get_offset()
    content = bytearray(path.read_bytes())
    content[position + 3] = 0xFF
    path.write_bytes(content)
    with pytest.raises(kx.KelpieError, match="program is too long"):
        kx.open_run(path)


@pytest.mark.slow
def test_a_cut_archive_fails_alone_in_every_command(cli, path, sound, tmp_path):
    shutil.copy(sound[0], path.with_name("y_ORT.kelpie.h5"))
    os.truncate(path, path.stat().st_size - 1)
    assert kx.find_runs(tmp_path).error.tolist() == [""]  # of two copies, the sound one counts
    assert cli("check", path.parent).exit_code == 1
    os.truncate(path, 5000)
    assert [bool(error) for error in kx.find_runs(tmp_path).error] == [True, False]
    for arguments in (["ls"], ["check"], ["restore", "--out", tmp_path / "restored"]):
        result = cli(*arguments, path.parent)
        assert result.exit_code == 1
        assert f"{path} is damaged" in result.output
    assert contents(tmp_path / "restored") == sound[2]


def test_damage_costs_only_the_file_that_it_lies_in(cli, path, sound, tmp_path):
    with h5py.File(path, "r+") as file:
        file["photons/value"][-1] += 1
    (report,) = json.loads(cli("check", path, "--json").stdout)
    assert report["checks"][-1]["verdict"] == "fail"
    assert report["checks"][-1]["message"].startswith("x_ORT2.bin: ")

    result = cli("restore", path, "--out", tmp_path / "restored")
    assert result.exit_code == 1
    assert "x_ORT2.bin is not restored" in result.stderr
    restored = contents(tmp_path / "restored")
    assert restored.pop("x_ORT1.bin.unfinished")
    assert restored == {name: each for name, each in sound[2].items() if name != "x_ORT2.bin"}


def test_an_archive_that_changes_after_it_was_opened(path, tmp_path):
    ds = kx.open_run(path)
    naive.write_run(tmp_path / "other", "x_ORT", (1, 2, 3))
    os.replace(archived(tmp_path / "other", tmp_path / "its") / NAME, path)
    with pytest.raises(kx.KelpieError, match="changed after the run was opened"):
        kx.hitmap(ds).compute()
    path.unlink()
    with pytest.raises(kx.KelpieError, match=f"Cannot read .*{NAME}"):
        kx.hitmap(ds).compute()


def test_other_versions_and_formats_are_refused_by_name(path, tmp_path):
    kx.save(tmp_path / "result.kelpie.h5", kx.hitmap(kx.open_run(path)))
    with pytest.raises(kx.KelpieError, match="is no archive: its format is kelpiex-results"):
        kx.open_run(tmp_path / "result.kelpie.h5")
    with pytest.raises(kx.KelpieError, match="kelpiex-archive"):
        kx.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 3
    with pytest.raises(kx.KelpieError, match="unknown version 3 of kelpiex-archive"):
        kx.open_run(path)
