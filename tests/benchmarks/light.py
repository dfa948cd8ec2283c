"""What gates, checks, g2 and the sensor's figures cost, beside the code histogram."""

from functools import partial
from statistics import median

import dask
import numpy as np

import kelpiex as kx
from tests.benchmarks.data import GROUP_A, GROUP_B, make_run, open_run
from tests.benchmarks.scale import timed

LEFT, RIGHT = ([(row, col + first) for row in range(32) for col in range(16)] for first in (0, 16))
GATE_S = (20e-9, 70e-9)


def report(data, n_files, rounds):
    """At 2 % occupancy, from cached raw files. Each time includes setting the analysis up."""
    run = open_run(make_run(data / "times", "ORT", -np.log(1 - 0.02), n_files))
    counts = open_run(make_run(data / "counts", "ORC", -np.log(1 - 0.02), n_files))
    # Copies of a file repeat its noise, which would pass for blinking.
    steady = open_run(make_run(data / "steady", "ORT", -np.log(1 - 0.02), n_files, n_distinct=n_files))
    np.save(data / "taps.npy", np.random.default_rng(0).normal(74.9, 3.2, (32, 32, 8)))
    calibration = kx.load_calibration(data / "taps.npy")

    def seconds(lazy):
        lazy().compute()
        return median(timed(lambda: lazy().compute()) for _ in range(max(rounds, 5)))

    histogram_s = seconds(lambda: kx.code_histogram(run))
    works = {
        "gated hitmap": (lambda: kx.hitmap(kx.gate(run, *GATE_S)), 2),
        "gated hitmap, calibrated": (lambda: kx.hitmap(kx.gate(run, *GATE_S, calibration=calibration)), 2),
        "arrival histogram, calibrated": (lambda: kx.arrival_histogram(run, calibration=calibration), None),
        "hitmap without bursts": (lambda: kx.hitmap(kx.drop_bursts(run)), None),
        "quality checks": (lambda: kx.analyse(run, ["quality"]), None),
        "afterpulsing": (lambda: kx.afterpulsing(run), 2),
        "afterpulsing, counts": (lambda: kx.afterpulsing(counts), 2),
        "blinking": (lambda: kx.blinking(steady), 2),
        "flat field": (lambda: kx.flat_field(run), 2),
        "flat field, counts": (lambda: kx.flat_field(counts), 2),
        "multiplicity": (lambda: kx.multiplicity(run), None),
        "g2 of two halves, lag 0": (lambda: kx.g2(run, LEFT, RIGHT, max_lag=0), None),
        "g2 of two halves, 8 lags": (lambda: kx.g2(run, LEFT, RIGHT), None),
    }
    print(f"| {n_files} files | time | over the code histogram | target |\n|---|---|---|---|")
    print(f"| code histogram | {histogram_s:.2f} s | 1 | |")
    met = True
    for name, (lazy, most) in works.items():
        ratio = seconds(lazy) / histogram_s
        met &= not most or ratio <= most
        target = f"{most} at most: {'met' if ratio <= most else 'missed'}" if most else ""
        print(f"| {name} | {ratio * histogram_s:.2f} s | {ratio:.2f} | {target} |")
    with dask.config.set(num_workers=1):
        rate = int(kx.hitmap(run).hits.sum()) / seconds(works["g2 of two halves, lag 0"][0])
    print(f"\nOn one thread, g2 at lag 0 takes {rate / 1e6:.0f} million photons a second from raw files.\n")
    return _explain_peak(data, n_files, seconds) and met


def _explain_peak(data, n_files, seconds):
    """The sum is timed on light without pairs, which leaves nothing to fit. The fit's cost is bounded.

    Its files all differ, since the noise of copies adds up to false peaks.
    """
    spots = {"pairs_per_frame": 1, "spot_a": GROUP_A, "spot_b": GROUP_B}
    print("| explain_peak | time | over the coincidences | target |\n|---|---|---|---|")
    met = True
    for name, folder, source, most in (("its sum", "steady", {}, 2), ("with the fit", "pairs", spots, None)):
        run = open_run(make_run(data / folder, "ORT", -np.log(1 - 0.02), n_files, **source))
        plain_s, own_s = (
            seconds(partial(work, run, GROUP_A, GROUP_B)) for work in (kx.coincidences, kx.explain_peak)
        )
        met &= not most or own_s <= most * plain_s
        target = f"{most} at most: {'met' if met else 'missed'}" if most else ""
        print(f"| {name} | {own_s:.2f} s | {own_s / plain_s:.2f} | {target} |")
    return met
