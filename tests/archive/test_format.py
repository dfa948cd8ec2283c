"""The documented layout is the real one, plain h5py reads it, and archives of each version keep opening.

Run as a module, this rewrites the tables of docs/archive-format.md.
"""

import hashlib
import re
import shutil
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

import kelpiex as kx
from kelpiex._archive.layout import ARCHIVE, PARTS, TABLES
from tests import naive
from tests.results.test_formats import RELEASED, table
from tests.support.archives import LONG_AGO, archived, contents, write_small_run

PAGE = Path(__file__).parents[2] / "docs" / "archive-format.md"
MARK = "<!-- The tables below are written by `python -m tests.archive.test_format`. -->\n"
each_version = pytest.mark.parametrize("version", [1, 2])


def tables():
    return "".join(table(f"The group `{name}`", kind.fields) for name, kind in ARCHIVE.kinds.items())


def test_the_page_lists_the_layout():
    assert PAGE.read_text(encoding="utf-8").partition(MARK)[2] == tables()
    fields = [name for kind in ARCHIVE.kinds.values() for name in kind.fields]
    assert [name for name in fields if name not in PARTS] == [*TABLES, "table_checksum", "recovery"]


@pytest.mark.parametrize(("flags", "decode"), [((), naive.codes_of), (("--read-as", "ORC"), naive.counts_of)])
def test_the_documented_function_reads_the_photons(tmp_path, flags, decode):
    values = decode(write_small_run(tmp_path / "raw")).reshape(1024, -1).clip(0)
    path = archived(tmp_path / "raw", tmp_path, *flags) / "x_ORT.kelpie.h5"
    namespace = {}
    exec(
        re.search(r"```python\n(.*?)\nframe, pixel", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1],
        namespace,
    )
    for start, stop in ((0, 36), (3, 9), (20, 30)):
        frame, pixel, value = namespace["read_hits"](path, start, stop)
        found = np.zeros_like(values)
        np.add.at(found, (pixel, frame), value)
        np.testing.assert_array_equal(found, values * np.isin(range(36), range(start, stop)))


@each_version
@pytest.mark.parametrize("name", ["v1_ORT.kelpie.h5", "v1_S0C.kelpie.h5"])
def test_it_keeps_the_conventions_of_every_file(version, name):
    kx.validate(path := RELEASED / f"archive-v{version}" / name)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            assert (tree.attrs["format"], tree.attrs["version"]) == ("kelpiex-archive", version)
            assert (tree["photons"].pixel.dims, tree["files"].block_checksum.dims) == (
                ("hit",),
                ("block", "part"),
            )
            assert tree["photons/parameters"].clock_period_s == 1e-7


@each_version
def test_it_restores_and_opens_whole(cli, tmp_path, version):
    frozen = RELEASED / f"archive-v{version}"
    assert cli("restore", frozen, "--out", tmp_path).exit_code == 0
    restored = contents(tmp_path)
    assert version == 1 or restored.pop("notes.txt")[0] == b"laser at 405 nm\n"
    assert {
        name: (hashlib.sha256(data).hexdigest()[:32], time_ns // 10**9 - LONG_AGO)
        for name, (data, time_ns) in restored.items()
    } == {
        "metadata.json": ("9248a97d6077682ed901c147f66e5811", 2),
        "v1_ORT1.bin": ("2597481d1232f4cdd239db5898514b29", 1),
        "v1_S0C1.bin": ("bf3eea725d6a8bfc6a50105aff450abd", 0),
    }
    times = kx.open_run(frozen, program="ORT")
    assert (times.nframes, times.run_number, times.shutter_s, times.clock_period_s) == (8195, 7, 8e-6, 1e-7)
    codes = naive.codes_of(restored["v1_ORT1.bin"][0][13:][: 8195 * 2048])
    np.testing.assert_array_equal(kx.hitmap(times).hits, (codes > 0).sum(-1))
    with pytest.warns(kx.KelpieWarning, match="ends 3 bytes into a slot"):
        counts = kx.open_run(frozen, program="S0C")
    expected = naive.counts_of(restored["v1_S0C1.bin"][0][: 8 * 2048])
    np.testing.assert_array_equal(kx.hitmap(counts).hits, expected.sum(-1))


def test_version_2_is_read_from_its_recovery_record(cli, tmp_path):
    sound = RELEASED / "archive-v2" / "v1_ORT.kelpie.h5"
    (tmp_path / sound.name).write_bytes(bytes(4096) + sound.read_bytes()[4096:])
    for source, out in ((sound, "expected"), (tmp_path / sound.name, "found")):
        assert cli("restore", source, "--out", tmp_path / out).exit_code == 0
    assert contents(tmp_path / "found") == contents(tmp_path / "expected")


def test_archiving_again_raises_version_1_and_keeps_its_options(cli, tmp_path):
    out = shutil.copytree(RELEASED / "archive-v1", tmp_path / "out")
    cli("restore", out, "--out", tmp_path / "raw")
    with h5py.File(archived(tmp_path / "raw", out) / "v1_ORT.kelpie.h5") as file:
        assert (file.attrs["version"], file["photons/parameters/clock_period_s"][()]) == (2, 1e-7)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables(), encoding="utf-8")
