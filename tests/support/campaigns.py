"""Small campaigns, and comparisons of what `kelpiex reprocess` makes of them."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import xarray as xr

import kelpiex as kx
from tests import naive

N_FRAMES = 40
PAIR_FLAGS = ("--clock", "10MHz", "--a", "3,4", "--b", "20-21,20", "--window", "20ns")


def add_run(folder, stem, numbers=(1,), *, seed=0, **stated):
    """A run with its record in metadata.json. Returns the bytes of its frames."""
    data = naive.write_run(folder, stem, numbers, N_FRAMES, seed=seed)
    path = folder / "metadata.json"
    records = json.loads(path.read_text("utf-8"))["runs"] if path.exists() else []
    prefix, _, tag = stem.rpartition("_")
    record = naive.record(prefix, tag, len(numbers), N_FRAMES, start=numbers[0], **stated)
    naive.write_metadata(folder, *records, record)
    return data


def add_long_run(folder, stem, n_files, nframes):
    """Links to one file, most of which is a hole: slow to read, and no burden on the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    first = folder / f"{stem}1.bin"
    first.write_bytes(naive.random_frames(N_FRAMES, counts=True))
    os.truncate(first, nframes * 2048)
    for number in range(2, n_files + 1):
        os.link(first, folder / f"{stem}{number}.bin")
    prefix, _, tag = stem.rpartition("_")
    naive.write_metadata(folder, naive.record(prefix, tag, n_files, nframes))


def results_in(out):
    return sorted(path.relative_to(out).as_posix() for path in out.rglob("*.h5") if path.name != "catalog.h5")


def identities(out):
    """Changes whenever a result is written again."""
    return {name: ((out / name).stat().st_ino, (out / name).stat().st_mtime_ns) for name in results_in(out)}


def statuses(stdout):
    """From the closing table, for names without spaces."""
    return dict(line.split()[:2] for line in stdout.splitlines() if line.split()[0].endswith(".h5"))


def assert_same_results(out, reference):
    assert results_in(out) == results_in(reference) != []
    for name in results_in(out):
        ours, theirs = kx.load(out / name), kx.load(reference / name)
        assert set(ours.children) == set(theirs.children)
        for group in ours.children:
            xr.testing.assert_identical(ours[group].to_dataset(), theirs[group].to_dataset())
    ours, theirs = kx.load_catalog(out), kx.load_catalog(reference)
    assert (ours.status == "done").all()
    assert np.array_equal(ours[["result", "hits"]], theirs[["result", "hits"]])


@contextmanager
def process(*arguments, module=None, **options):
    """`kelpiex ARGUMENTS`, or a module, in a process group of its own, which does not outlive the test."""
    start = ["-m", module] if module else ["-c", "from kelpiex._cli import main; main()"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [sys.executable, *start, *map(str, arguments)]
    # A test runner in the background would pass on that it ignores these.
    numbers = [number for number in signal.Signals if number.name in ("SIGINT", "SIGHUP")]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    with subprocess.Popen(command, encoding="utf-8", start_new_session=True, **pipes) as child:
        for number, handler in before.items():
            signal.signal(number, handler)
        try:
            yield child
        finally:
            with suppress(ProcessLookupError, PermissionError):
                child.kill() if sys.platform == "win32" else os.killpg(child.pid, signal.SIGKILL)


@contextmanager
def held_open(path):
    """As by a viewer on Windows, where the file then cannot be replaced. Elsewhere that refusal is mocked."""

    def replace(source, target, real=os.replace):
        if sys.platform != "win32" and not stream.closed and os.fspath(target) == os.fspath(path):
            raise PermissionError(errno.EACCES, "Access is denied")
        real(source, target)

    with open(path, "rb") as stream, mock.patch("os.replace", replace):
        yield


def wait_until(condition, patience_s=180):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
