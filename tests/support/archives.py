"""Folders as awkward as real ones, and comparisons of an archive with its raw files."""

import os
import re
import warnings

import numpy as np
import xarray as xr
from click.testing import CliRunner

import kelpiex as kx
from kelpiex._cli import main
from tests import naive

LONG_AGO = 1_700_000_000


def archived(source, out, *flags, exit_code=0):
    result = CliRunner().invoke(
        main, ["archive", str(source), "--out", str(out), *flags], catch_exceptions=False
    )
    assert result.exit_code == exit_code, result.output
    return out


def contents(folder):
    """The bytes and the time of each file."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): (path.read_bytes(), path.stat().st_mtime_ns) for path in files
    }


def noisy(data, seed=0, *, counts=False):
    """Fills what is no hit: low bits of empty pixels, unused bits, unusual fine values, idle frames."""
    rng = np.random.default_rng(seed)
    pixels = naive.pixels_of(data)
    pixels |= rng.integers(0, 32 if counts else 16, pixels.shape) * (
        (pixels == 0) | (rng.random(pixels.shape) < 0.1)
    )
    words = np.frombuffer(naive.bytes_of(pixels), ">u4").reshape(-1, 512).copy()
    words[:, 1::50] |= rng.integers(0, 16, words[:, 1::50].shape, np.uint32) << 28
    words[[0, -3]], words[1] = 0x00038007, 0
    return words.tobytes()


def write_small_run(folder):
    """Every kind of block but the replay, in 100 kB. Returns the bytes of its 3 x 12 frames."""
    folder.mkdir(parents=True)
    frames = [
        naive.random_frames(12, seed=1),
        noisy(naive.random_frames(12, seed=2)),
        naive.random_frames(12, 1.0),
    ]
    for number, data in enumerate(frames, start=1):
        path = folder / f"x_ORT{number}.bin"
        path.write_bytes(naive.header() + data + naive.random_frames(2, seed=number) * (number == 1))
        os.utime(path, (LONG_AGO + number,) * 2)
    naive.write_metadata(folder, naive.record("x", "ORT", 3, 12))
    os.utime(folder / "metadata.json", (LONG_AGO + 4,) * 2)
    return b"".join(frames)


def placeless(text, *folders):
    """A note or an error, without the folder and the archive in its paths."""
    for folder in folders:
        text = text.replace(str(folder), "")
    return re.sub(r"[\\/][^\\/]*\.kelpie\.h5", "", text)


def opened(source, *folders, **options):
    """The Dataset without what names its place, and the warnings; or the error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", kx.KelpieWarning)
        try:
            ds = kx.open_run(source, **options)
        except kx.KelpieError as error:
            return None, [placeless(str(error), *folders)]
    texts = {key: placeless(value, *folders) for key, value in ds.attrs.items() if isinstance(value, str)}
    said = [placeless(str(each.message), *folders) for each in caught if each.category is kx.KelpieWarning]
    return ds.assign_attrs(texts), said


def assert_opens_alike(raw, archive, **options):
    """Returns the archive's Dataset."""
    (expected, said), (found, says) = (opened(each, raw, archive, **options) for each in (raw, archive))
    assert says == said
    assert (found is None) == (expected is None)
    if found is not None:
        xr.testing.assert_identical(*(ds.drop_vars("file_id").compute() for ds in (found, expected)))
    return found
