"""kelpiex, dapkel and a bare read, interleaved on the same cached files."""

import contextlib
import io
import sys
import time
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from tests.benchmarks import ours, peers
from tests.benchmarks.data import make_run
from tests.benchmarks.process import in_fresh_process

OUR_REPEATS = 3


def equal(mine, theirs):
    np.testing.assert_allclose(mine, theirs, rtol=1e-12)


def equal_codes(mine, theirs):
    equal(mine[..., : theirs.shape[-1]], theirs)
    assert mine.sum() == theirs.sum()


def equal_about_zero(mine, theirs):
    """dapkel takes a code for 71.58 ps, so its window holds a few more codes than ours."""
    spare = (theirs.shape[-1] - mine.shape[-1]) // 2
    for lag in range(len(mine)):
        np.testing.assert_array_equal(mine[lag], theirs[lag, :, spare : theirs.shape[-1] - spare])


class Row(NamedTuple):
    label: str
    run: str
    ours: str
    dapkel: str
    times_dapkel: float
    agree: object = equal
    of_bare_read: float = 0


ROWS = [
    Row("hitmap, timestamps", "times", "hitmap", "hitmap", 100, of_bare_read=0.5),
    Row("DCR, timestamps", "times", "dcr", "dcr", 100, of_bare_read=0.5),
    Row("hitmap, counts", "counts", "hitmap", "hitmap", 100, of_bare_read=0.5),
    Row("DCR, counts", "counts", "dcr", "dcr", 100, of_bare_read=0.5),
    Row("code histogram", "times", "code_histogram", "code_histogram", 80, equal_codes),
    Row("coincidences, raw", "times", "coincidences", "coincidences", 80, equal_about_zero),
    Row(
        "coincidences, calibrated",
        "times",
        "calibrated_coincidences",
        "calibrated_coincidences",
        80,
        equal_about_zero,
    ),
    Row("coincidences, 50 % occupancy", "bright", "coincidences", "coincidences", 8, equal_about_zero),
    Row("find_pairs, against dapkel's 256 pairs", "times", "find_pairs", "coincidences", 5, None),
    Row('plain xarray `sum("frame")`', "counts", "plain_sum", "hitmap", 10),
    Row("`kx.unpack`", "times", "unpack", "unpack", 3),
    Row("hitmap, sliced run", "times", "hitmap_of_slice", "hitmap", 10),
    Row("hitmap, `xr.open_dataset`", "times", "hitmap_through_xarray", "hitmap", 10),
    Row(
        "coincidences, `xr.open_dataset`",
        "times",
        "coincidences_through_xarray",
        "coincidences",
        10,
        equal_about_zero,
    ),
]
FOUR = ("hitmap", "dcr", "code_histogram", "coincidences")


def make_runs(data, n_files):
    dim, bright = -np.log(1 - 0.02), -np.log(1 - 0.5)
    runs = {"times": ("ORT", dim), "counts": ("ORC", dim), "bright": ("ORT", bright)}
    return {name: make_run(data / name, program, light, n_files) for name, (program, light) in runs.items()}


def report(data, n_files, rounds):
    runs = make_runs(data, n_files)
    seconds = defaultdict(list)

    def timed(key, work, *arguments):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            start = time.perf_counter()
            result = work(*arguments)
            seconds[key].append(time.perf_counter() - start)
        return result

    for row in ROWS:  # fills the page cache and compiles
        timed("warm-up", getattr(ours, row.ours), runs[row.run])
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        expected = {}
        for row in ROWS:
            folder, key = runs[row.run], (row.run, row.dapkel)
            if key not in expected:
                expected[key] = timed(key, getattr(peers, row.dapkel), folder)
            for _ in range(OUR_REPEATS):
                timed((row.label, "read"), peers.bare_read, folder)
                mine = timed(row.label, getattr(ours, row.ours), folder)
            if row.agree:
                row.agree(mine, expected[key])
        for _ in range(OUR_REPEATS):
            for names in (FOUR, *((name,) for name in FOUR)):
                timed(names, ours.reprocess, runs["times"], names)

    def ms(key):
        return 1e3 * median(seconds[key]) / n_files

    print(f"Median ms a file, on {n_files} cached files of 10,000 frames. The results agree with dapkel's.\n")
    print("| work | dapkel | kelpiex | bare read | times dapkel | target | peak memory |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    all_met = True
    for row in ROWS:
        theirs, mine, read = ms((row.run, row.dapkel)), ms(row.label), ms((row.label, "read"))
        peak_mb = in_fresh_process(f"ours.{row.ours}(Path({str(runs[row.run])!r}))").peak_mb
        met = theirs / mine >= row.times_dapkel and read / mine >= row.of_bare_read and peak_mb < 1000
        target = (
            f"{row.times_dapkel}{', half the read' if row.of_bare_read else ''}{'' if met else ' MISSED'}"
        )
        print(
            f"| {row.label} | {theirs:.0f} | {mine:.2f} | {read:.2f} | {theirs / mine:.1f} "
            f"| {target} | {peak_mb:.0f} MB |"
        )
        all_met &= met
    together, apart = ms(FOUR), sum(ms((name,)) for name in FOUR)
    print(
        f"\nreprocess: the four together {together:.2f} ms a file, apart {apart:.2f}"
        f"{'' if together < apart else ' MISSED'}\n"
    )
    return all_met and together < apart
