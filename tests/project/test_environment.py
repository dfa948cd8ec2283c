"""What depends on where kelpiex runs: a terminal or a log, and a cache that cannot be written."""

import contextlib
import io
import subprocess
import sys

import dask.array as da
import pytest

import kelpiex as kx
from tests import naive

HITMAP = "import sys, kelpiex as kx; print(int(kx.hitmap(kx.open_run(sys.argv[1], nframes=40)).hits.sum()))"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("stream", "shown"), [(Terminal, True), (io.StringIO, False)])
def test_progress_shows_in_a_terminal_and_not_in_a_log(tmp_path, monkeypatch, stream, shown):
    naive.write_run(tmp_path, n_frames=5000)
    ds = kx.open_run(tmp_path, nframes=5000)
    monkeypatch.setattr("kelpiex._util.progress.DELAY_S", 0)
    for lazy, ours in (
        (kx.hitmap(ds), True),
        (ds.time_series.max(), True),
        (da.ones(9, chunks=1).sum(), False),
    ):
        with contextlib.redirect_stderr(stream()) as stderr:
            lazy.compute()
        assert ("Reading" in stderr.getvalue()) == bool(stderr.getvalue()) == (shown and ours)


@pytest.mark.slow
def test_it_works_where_no_cache_folder_is_writable(tmp_path):
    hits = (naive.codes_of(naive.write_run(tmp_path)) > 0).sum()
    # Permissions do not bind root, so the test that Numba makes of a folder is made to fail instead.
    read_only = (
        "import numba.core.caching as caching\n"
        "def refuse(self): raise PermissionError\n"
        "caching._CacheLocator.ensure_cache_path = refuse\n"
        "from kelpiex._tiles.raw import sum_fired\n"
        "assert isinstance(sum_fired._cache, caching.NullCache)\n"
    )
    assert int(subprocess.check_output([sys.executable, "-c", read_only + HITMAP, tmp_path])) == hits
