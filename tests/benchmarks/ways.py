"""Every way in beside `open_run`, a user's sum beside a built-in one, and memory in the worst cases."""

import time
from pathlib import Path
from statistics import median

import numpy as np
import xarray as xr

import kelpiex as kx
from tests.benchmarks.data import (
    CLOCK_PERIOD_S,
    GROUP_A,
    GROUP_B,
    NFRAMES,
    SHUTTER_S,
    files_of,
    link_run,
    open_run,
)
from tests.benchmarks.process import in_fresh_process
from tests.benchmarks.speed import make_runs

MOST_TIMES_OPEN_RUN, MOST_TIMES_BUILT_IN, MOST_MB = 1.5, 2, 800
_XARRAY = {"engine": "kelpie", "nframes": NFRAMES, "shutter_s": SHUTTER_S, "clock_period_s": CLOCK_PERIOD_S}


def _halves_joined(folder):
    files = files_of(folder)
    return xr.concat([open_run(files[: len(files) // 2]), open_run(files[len(files) // 2 :])], "frame")


def _labels_loaded(folder):
    run = open_run(folder)
    for label in ("idle", "valid", "file_id", "frame_in_file"):
        run[label].load()
    return run


WAYS = {
    "`open_run`": open_run,
    "`xr.open_dataset`": lambda folder: xr.open_dataset(folder, **_XARRAY),
    "with `chunks={}`": lambda folder: xr.open_dataset(folder, chunks={}, **_XARRAY),
    "`open_mfdataset`": lambda folder: xr.open_mfdataset(
        files_of(folder), combine="nested", concat_dim="frame", **_XARRAY
    ),
    "a slice of frames": lambda folder: open_run(folder).isel(frame=slice(123, -456)),
    "a region": lambda folder: open_run(folder).isel(row=slice(4, 28), col=slice(4, 28)),
    "`concat`": _halves_joined,
    '`drop_vars("idle")`': lambda folder: open_run(folder).drop_vars("idle"),
    "labels loaded": _labels_loaded,
}
ANALYSES = {"hitmap": kx.hitmap, "coincidences": lambda ds: kx.coincidences(ds, GROUP_A, GROUP_B)}


def codes(ds):
    return kx.sum_tiles(
        ds, lambda tile: np.bincount(tile.value, minlength=8192), coords={"code": range(8192)}
    )


def seconds(work, rounds, clock=time.perf_counter):
    """Each piece in turn, so that a busy moment falls on all alike. The first round loads the kernels."""
    series = {key: [] for key in work}
    for _ in range(rounds + 1):
        for key, (analysis, ds) in work.items():
            start = clock()
            analysis(ds).compute()
            series[key].append(clock() - start)
    return {key: median(each[1:]) for key, each in series.items()}


def ways_in(folder, rounds, **options):
    """From the opened Dataset to the computed result."""
    opened = {way: open_as(folder) for way, open_as in WAYS.items()}
    for name, analysis in ANALYSES.items():
        found = seconds({way: (analysis, ds) for way, ds in opened.items()}, rounds, **options)
        for way, taken in found.items():
            ratio = taken / found["`open_run`"]
            yield f"{name}, {way}", f"{1e3 * taken:.0f} ms ({ratio:.2f} times)", ratio <= MOST_TIMES_OPEN_RUN


def own_sum(folder, rounds, **options):
    ds = open_run(folder)
    own, built_in = seconds(
        {each: (each, ds) for each in (codes, kx.code_histogram)}, rounds, **options
    ).values()
    text = f"{1e3 * own:.0f} ms; {1e3 * built_in:.0f} ms ({own / built_in:.2f} times)"
    yield "`sum_tiles` with a `bincount`; the code histogram", text, own <= MOST_TIMES_BUILT_IN * built_in


def memory(data, source):
    glaring = data / "glaring"
    if not glaring.exists():
        kx.simulate(glaring, n_files=1, light=-np.log(1 - 0.9), median_dcr=0, metadata=False)
    groups = "*([(r, c) for r in rows for c in range(32)] for rows in (range(5), range(5, 10)))"
    cases = {"25,600 pairs at 90 % occupancy": f"data.open_run({str(glaring)!r}), {groups}, window_s=1.5e-9"}
    for n_files in (100, 1000):
        run = f"data.open_run({str(link_run(data / f'links{n_files}', source, n_files))!r})"
        cases[f"200 lags of {n_files:,} sliced files"] = (
            f"{run}.isel(frame=slice(123, None)), data.GROUP_A[:4], data.GROUP_B[:4], max_lag=200"
        )
    for label, arguments in cases.items():
        each = in_fresh_process(
            f"assert kx.coincidences({arguments}).compute().counts.values.flags.writeable"
        )
        yield f"coincidences, {label}", f"{each.peak_mb:.0f} MB", each.peak_mb < MOST_MB


def report(data: Path, n_files, rounds):
    source = make_runs(data, n_files)["times"]
    print("| work | measured |\n|---|---|")
    all_met = True
    for part in (ways_in(source, rounds + 2), own_sum(source, rounds + 2), memory(data, source)):
        for label, text, met in part:
            print(f"| {label} | {text}{'' if met else ' MISSED'} |", flush=True)
            all_met &= met
    return all_met
