"""`reprocess --watch` on one core: how soon a finished file is on the page, and its memory. Linux only."""

import os
import re
import shutil
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

import kelpiex as kx
from tests.benchmarks.data import GROUP_A, GROUP_B, NFRAMES, files_of
from tests.support.camera import Acquisition
from tests.support.campaigns import process, wait_until

FILE_PERIOD_S = 0.65
N_PACED = 40
N_MANY, SMALL_NFRAMES = 1000, 200
DRAWING_SAMPLES = 200
FLAGS = ("--clock", "10MHz", "--a", "7-10,7-10", "--b", "20-23,20-23")


def simulated(folder, **options):
    if not folder.exists():
        spots = {"spot_a": GROUP_A[5:7], "spot_b": GROUP_B[5:7]}
        kx.simulate(folder, n_files=2, light=0.02, pairs_per_frame=1, metadata=False, **spots, **options)
    return [Path(path).read_bytes() for path in files_of(folder)]


class Watcher:
    def __init__(self, child, out):
        self._child, self._out = child, out

    def n_shown(self):
        assert self._child.poll() is None, self._child.communicate()[1]
        with suppress(FileNotFoundError), open(self._out / "report.html", encoding="utf-8") as page:
            found = re.search(r"([\d,]+) finished file", page.read(100_000))
            return int(found[1].replace(",", "")) if found else 0
        return 0

    def n_in_result(self):
        with suppress(kx.KelpieError):
            return int(kx.load_catalog(self._out).n_files.max())
        return 0

    def megabytes(self):
        parent = psutil.Process(self._child.pid)
        return sum(each.memory_info().rss for each in (parent, *parent.children())) / 1e6


@contextmanager
def watching(data, nframes, first_file):
    """On one core. It has compiled its kernels for the first file when the block starts."""
    folder, core = Path(tempfile.mkdtemp(dir=data)), {max(os.sched_getaffinity(0))}
    camera = Acquisition(folder / "raw", nframes, 10_000)
    camera.write(first_file)
    command = ("reprocess", folder / "raw", "--out", folder / "out", "--watch", *FLAGS)
    try:
        with process(*command, preexec_fn=lambda: os.sched_setaffinity(0, core)) as child:
            watcher = Watcher(child, folder / "out")
            wait_until(lambda: watcher.n_shown() and watcher.n_in_result())
            yield camera, watcher
    finally:
        shutil.rmtree(folder)


def at_the_cameras_pace(data):
    files = simulated(data / "watch", nframes=NFRAMES)
    with watching(data, NFRAMES, files[0]) as (camera, watcher):
        finished, delays, start = [], [], time.monotonic()
        while len(delays) < N_PACED:
            if len(finished) < N_PACED and time.monotonic() >= start + len(finished) * FILE_PERIOD_S:
                camera.write(files[camera.n_written % 2])
                finished.append(time.monotonic())
                if len(finished) < N_PACED:
                    camera.next_path.touch()
                else:
                    camera.close()
            delays += [time.monotonic() - at for at in finished[len(delays) : watcher.n_shown() - 1]]
            time.sleep(0.02)
        wait_until(lambda: time.sleep(0.2) or watcher.n_in_result() == camera.n_written)
        behind_s = time.monotonic() - finished[-1]
    text = f"median {median(delays):.1f} s, longest {max(delays):.1f} s"
    yield f"from a finished file to the page, a file every {FILE_PERIOD_S} s", text, max(delays) < 3
    yield "from the last file to its result and catalogue row", f"{behind_s:.1f} s", behind_s < 30


def over_many_files(data):
    """Small files, written some 20 times as fast."""
    files = simulated(data / "watch-small", nframes=SMALL_NFRAMES, tail=False)
    with watching(data, SMALL_NFRAMES, files[0]) as (camera, watcher):
        peaks = []
        for stop in range(N_MANY // 4, N_MANY + 1, N_MANY // 4):
            seen = []
            while camera.n_written < stop:
                camera.write(files[camera.n_written % 2])
                seen.append(watcher.megabytes())
            camera.close("running" if stop < N_MANY else "completed")
            # Memory peaks while the result and its figures are made, so each quarter waits for that.
            while watcher.n_in_result() < stop - (stop < N_MANY):
                seen.append(watcher.megabytes())
                time.sleep(0.02)
            seen += [time.sleep(0.02) or watcher.megabytes() for _ in range(DRAWING_SAMPLES)]
            peaks.append(max(seen))
    text = ", ".join(f"{each:.0f}" for each in peaks) + " MB"
    yield (
        f"peak memory of its processes in each quarter of {N_MANY:,} files",
        text,
        peaks[-1] < 1.15 * peaks[0],
    )


def report(data: Path, n_files, rounds):
    data.mkdir(parents=True, exist_ok=True)
    print("| watching, on one core | measured |\n|---|---|")
    all_met = True
    for part in (at_the_cameras_pace(data), over_many_files(data)):
        for label, text, met in part:
            print(f"| {label} | {text}{'' if met else ' MISSED'} |", flush=True)
            all_met &= met
    return all_met
