"""The joint distribution of all pixel pairs, with `max_lag=4`. The long run has ten times `--files`."""

import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from tests.benchmarks.data import NFRAMES, files_of, link_run, make_run
from tests.benchmarks.process import in_fresh_process
from tests.support.archives import archived


def measured(source, warm_up):
    work = "kx.joint_distribution(data.open_run({!r})).compute()"
    return in_fresh_process(work.format(str(source)), work.format(str(warm_up)))


def report(data, n_files, rounds):
    few = make_run(data / "times", "ORT", -np.log(1 - 0.02), n_files)
    many, first = link_run(data / f"links{10 * n_files}", few, 10 * n_files), files_of(few)[0]
    print("| joint distribution at 2 % occupancy | measured | target |\n|---|---|---|")
    all_met = True
    with tempfile.TemporaryDirectory() as scratch:
        archive = archived(many, Path(scratch), "--nframes", str(NFRAMES))
        for label, count, series in (
            ("raw files", n_files, [measured(few, first) for _ in range(rounds)]),
            ("raw files", 10 * n_files, [measured(many, first)]),
            ("an archive", 10 * n_files, [measured(archive, first)]),
        ):
            seconds, peak_mb = median(each.seconds for each in series), max(each.peak_mb for each in series)
            met = 1e3 * seconds / count <= 10 and peak_mb < 600
            text = f"{seconds:.1f} s, {1e3 * seconds / count:.1f} ms a file, {peak_mb:.0f} MB"
            missed = "" if met else " MISSED"
            print(f"| {count * NFRAMES:,} frames from {label} | {text} | 10 ms, 600 MB{missed} |")
            all_met &= met
    return all_met
