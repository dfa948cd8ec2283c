"""Long runs, one huge file, worker processes, start-up and cold files."""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

from distributed import Client, LocalCluster

import kelpiex as kx
from tests.benchmarks import ours, peers
from tests.benchmarks.data import NFRAMES, files_of, link_run, open_run
from tests.benchmarks.process import in_fresh_process
from tests.benchmarks.speed import make_runs


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def long_runs(short, long, rounds):
    opening = in_fresh_process(f"kx.open_run({str(long)!r})", setup="import dask.array; kx.open_run")
    yield (
        "open 10,000 files, finding nframes",
        f"{opening.seconds:.2f} s, {opening.added_mb:.0f} MB",
        (opening.seconds < 2 and opening.added_mb < 100),
    )
    ds = open_run(long)
    frames = range(5, ds.sizes["frame"], ds.sizes["frame"] // 20)
    one = median(timed(lambda frame: ds.isel(frame=frame).compute(), frame) for frame in frames)
    yield "one frame of 10,000 files", f"{1e3 * one:.0f} ms", one < 0.05

    warm_up = f"ours.hitmap(data.files_of(Path({str(short)!r}))[:2])"
    measured = [
        [in_fresh_process(f"ours.hitmap({str(run)!r})", warm_up) for run in (short, long)]
        for _ in range(rounds)
    ]
    (few_s, few_mb), (many_s, many_mb) = (
        (median(each.seconds for each in series), max(each.peak_mb for each in series))
        for series in zip(*measured, strict=True)
    )
    text = f"{few_s:.2f} s in {few_mb:.0f} MB; {many_s:.2f} s in {many_mb:.0f} MB"
    yield "hitmap of 1,000; of 10,000 files", text, many_s <= 11 * few_s and many_mb < 1.15 * few_mb
    for work in ("four_together", "calibrated_coincidences"):
        each = in_fresh_process(f"ours.{work}({str(long)!r})")
        yield (
            f"{work.replace('_', ' ')}, 10,000 files",
            f"{each.seconds:.0f} s in {each.peak_mb:.0f} MB",
            each.peak_mb < 1000,
        )


def huge_file(data, source, rounds):
    path = data / "huge" / "SIM_ORT1.bin"
    if not path.exists():
        kx.simulate(path.parent, n_files=1, nframes=2**20, light=0.02, median_dcr=0)
    run = f"kx.open_run({str(path)!r}, clock_period_s=1e-7)"
    setup = f"kx.hitmap({run}).compute(); ours.four_together({files_of(source)[0]!r})"
    for label, work in (
        ("hitmap", f"kx.hitmap({run})"),
        ("all analyses", f"kx.analyse({run}, a=data.GROUP_A, b=data.GROUP_B)"),
    ):
        series = [in_fresh_process(f"{work}.compute()", setup) for _ in range(rounds)]
        seconds, cores = median(each.seconds for each in series), median(each.cores for each in series)
        peak_mb = max(each.peak_mb for each in series)
        text = f"{seconds:.2f} s on {cores:.1f} cores, {peak_mb:.0f} MB"
        yield f"{label} of one 2.1 GB file", text, peak_mb < 1000 and cores > 1.5


def workers(run, rounds):
    series = {1: [], 2: []}
    for n_workers in [*series] * rounds:
        cluster = LocalCluster(
            n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )
        with cluster, Client(cluster):
            ours.hitmap(files_of(run)[:200])  # each worker loads the kernels
            series[n_workers].append(timed(ours.hitmap, run))
    seconds = {n_workers: median(each) for n_workers, each in series.items()}
    ratio = seconds[1] / seconds[2]
    yield (
        "hitmap of 10,000 files on 1; on 2 worker processes",
        f"{seconds[1]:.1f} s; {seconds[2]:.1f} s ({ratio:.2f} times)",
        ratio >= 1.7,
    )


def start_up(source):
    work = f"ours.four_together({files_of(source)[0]!r})"
    with tempfile.TemporaryDirectory() as cache:
        first, second = (in_fresh_process(work, env={"NUMBA_CACHE_DIR": cache}) for _ in range(2))
    yield (
        "compiling the kernels of the four analyses, once",
        f"{first.since_launch_s - second.since_launch_s:.1f} s",
        True,
    )
    launch = median(
        in_fresh_process(f"ours.hitmap({files_of(source)[0]!r})").since_launch_s for _ in range(3)
    )
    yield "a second process: from launch to the hitmap of one file", f"{launch:.2f} s", launch < 2


def cold(folder):
    def uncached(work):
        for path in files_of(folder):
            with open(path, "rb") as stream:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(work, folder) / len(files_of(folder))

    ours.hitmap(folder)
    read, hitmap = (
        median(series)
        for series in zip(
            *([uncached(peers.bare_read), uncached(ours.hitmap)] for _ in range(3)), strict=True
        )
    )
    speed = NFRAMES * 2048 / hitmap / 1e9
    text = f"{1e3 * hitmap:.1f} ms a file ({speed:.1f} GB/s); bare read {1e3 * read:.1f} ms"
    yield "hitmap of files not in the page cache", text, True


def report(data: Path, n_files, rounds):
    source = make_runs(data, n_files)["times"]
    short, long = (link_run(data / f"links{n}", source, n) for n in (1000, 10_000))
    print("| work | measured |\n|---|---|")
    all_met = True
    for part in (
        long_runs(short, long, rounds),
        huge_file(data, source, rounds),
        workers(long, rounds),
        start_up(source),
        cold(source),
    ):
        for label, text, met in part:
            print(f"| {label} | {text}{'' if met else ' MISSED'} |", flush=True)
            all_met &= met
    return all_met
