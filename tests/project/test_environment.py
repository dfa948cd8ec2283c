"""What depends on where kelpiex runs: a terminal or a log, the cache, limits and Dask's settings."""

import contextlib
import io
import os
import subprocess
import sys

import dask.array as da
import pytest

import kelpiex as kx
from tests import naive

COMMAND = "from kelpiex._cli import main; main()"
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


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.slow
def test_with_dasks_query_planning_the_command_works_and_python_refuses_by_name(tmp_path):
    hits = (naive.codes_of(naive.write_run(tmp_path)) > 0).sum()
    switched_on = {"DASK_ARRAY__QUERY_PLANNING": "True"}
    last_line = python(HITMAP, tmp_path, **switched_on).stderr.splitlines()[-1]
    assert "KelpieError: kelpiex does not work with Dask's array.query-planning" in last_line
    flags = ("--out", tmp_path / "out", "--nframes", 40, "--analyses", "hitmap")
    assert python(COMMAND, "reprocess", tmp_path, *flags, **switched_on).returncode == 0
    assert kx.load_catalog(tmp_path / "out").hits.item() == hits


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
@pytest.mark.parametrize("code", [COMMAND, HITMAP], ids=["command", "python"])
@pytest.mark.parametrize("limit", [200_000_000, 900_000_000])
def test_too_little_address_space_is_refused_with_what_is_needed(tmp_path, code, limit):
    limited = f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({limit}, {limit}))\n"
    done = python(limited + code, "check", tmp_path)
    assert done.returncode == 1
    assert "(ulimit -v), and kelpiex needs at least 1.3 GB" in done.stderr.splitlines()[-1]
