"""The time of each analysis and way in, beside that in the checkout which `--against` names.

Each checkout has a process of its own. They take turns, so that a busy moment falls on both alike.
"""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import click
import numpy as np

from tests.benchmarks.data import files_of, link_run
from tests.benchmarks.speed import FOUR, ROWS, make_runs
from tests.benchmarks.ways import ANALYSES, WAYS

MOST_SLOWER, LEAST_SECONDS = 1.15, 3
_TIMER = """
import gc, io, subprocess, sys, time, traceback
from pathlib import Path
import kelpiex as kx
from tests.benchmarks import data, events, ours, ways
from tests.benchmarks.light import GATE_S, LEFT, RIGHT

def own_archive(raw):
    out = Path(f"{raw}-archived-by-{Path.cwd().name}")
    if not out.exists():
        command = [Path(sys.executable).with_name("kelpiex"), "archive", raw, "--out", out]
        subprocess.run([*command, "--nframes", str(data.NFRAMES)], check=True, capture_output=True)
    return out

answers, sys.stdout, sys.stderr = sys.stdout, io.StringIO(), io.StringIO()
sys.excepthook = lambda kind, error, trace: traceback.print_exception(error, file=sys.__stderr__)
for line in sys.stdin:
    setup, work = line.split("|")
    try:
        exec(setup)
    except KeyError:  # this checkout has no such way in
        print("nan", file=answers, flush=True)
        continue
    gc.collect()  # else what the setup left is swept at the cost of whichever turn comes next
    start = time.perf_counter()
    eval(work)
    print(time.perf_counter() - start, file=answers, flush=True)
"""
_OF_OPEN_RUN = {
    "gated hitmap": "kx.hitmap(kx.gate(run, *GATE_S))",
    "gated hitmap, calibrated": "kx.hitmap(kx.gate(run, *GATE_S, calibration=taps))",
    "arrival histogram, calibrated": "kx.arrival_histogram(run, calibration=taps)",
    "hitmap without bursts": "kx.hitmap(kx.drop_bursts(run))",
    "quality checks": "kx.analyse(run, ['quality'])",
    "multiplicity": "kx.multiplicity(run)",
    "g2 of two halves, lag 0": "kx.g2(run, LEFT, RIGHT, max_lag=0)",
    "g2 of two halves, 8 lags": "kx.g2(run, LEFT, RIGHT)",
    "`sum_tiles` with a `bincount`": "ways.codes(run)",
}


def rows(data, n_files):
    """Each row's label, its number of files, and the Python that sets it up and that is timed."""
    runs = {name: f"Path({str(path)!r})" for name, path in make_runs(data, n_files).items()}
    for row in ROWS:
        yield row.label, n_files, "", f"ours.{row.ours}({runs[row.run]})"
    yield "four analyses together", n_files, "", f"ours.four_together({runs['times']})"
    for way, name in ((way, name) for way in WAYS for name in ANALYSES):
        opening = f"run = ways.WAYS[{way!r}]({runs['times']})"
        yield f"{name}, {way}", n_files, opening, f"ways.ANALYSES[{name!r}](run).compute()"

    np.save(taps := data / "taps.npy", np.random.default_rng(0).normal(74.9, 3.2, (32, 32, 8)))
    opening = f"run, taps = data.open_run({runs['times']}), kx.load_calibration({str(taps)!r})"
    for label, lazy in _OF_OPEN_RUN.items():
        yield label, n_files, opening, f"{lazy}.compute()"
    yield "`kx.events`", n_files, opening, "events.n_hits(run)"
    joint = "kx.joint_distribution(data.open_run({})).compute()"
    yield "joint distribution, raw", n_files, "", joint.format(runs["times"])

    yield "`reprocess`", n_files, "", f"ours.reprocess({runs['times']}, {FOUR})"
    first = f"import kelpiex as kx; kx.hitmap(kx.open_run({files_of(data / 'times')[0]!r})).compute()"
    yield "from launch to a hitmap", 1, "", f"subprocess.run([sys.executable, '-c', {first!r}], check=True)"

    many = repr(str(link_run(data / f"links{10 * n_files}", data / "times", 10 * n_files)))
    yield "opening", 10 * n_files, "", f"kx.open_run({many})"
    of_archive = {name: f"ours.{name}(archive)" for name in FOUR} | {
        "g2 at lag 0": "kx.g2(data.open_run(archive), LEFT, RIGHT, max_lag=0).compute()",
        "joint distribution": joint.format("archive"),
    }
    for label, work in of_archive.items():
        yield f"archive: {label}", 10 * n_files, f"archive = own_archive({many})", work


def timer(python, checkout):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([python, "-c", _TIMER], cwd=checkout, text=True, **pipes)


def seconds(process, setup, work):
    print(f"{setup}|{work}", file=process.stdin, flush=True)
    return float(process.stdout.readline())


def turns(processes, rounds, *code):
    """The seconds of each process, in at least `rounds` turns. Quick work gets more."""
    for each in processes:  # this loads the kernels
        seconds(each, *code)
    found = []
    while len(found) < rounds or np.sum(found) < LEAST_SECONDS * len(processes):
        found.append([seconds(each, *code) for each in processes])
    return np.array(found)


def report(data, n_files, rounds):
    options = click.get_current_context().params
    checkouts = {Path(__file__).parents[2]: sys.executable}
    if against := options["against"]:
        checkouts[against] = against.absolute() / ".venv/bin/python"
    print(f"Median ms a file.\n\n| work | here | {against or ''} | ratio |\n|---|--:|--:|--:|")
    all_met = True
    with ExitStack() as stack:
        processes = [stack.enter_context(timer(python, folder)) for folder, python in checkouts.items()]
        for label, n, *code in rows(data, n_files):
            if options["rows"] and not any(word in label for word in options["rows"]):
                continue
            ms = 1e3 * turns(processes, rounds, *code).T / n
            ratio = median(ms[0] / ms[-1])
            all_met &= (met := not ratio > MOST_SLOWER)
            compared = f"{median(ms[-1]):.2f} | {ratio:.2f}{'' if met else ' MISSED'}" if against else "|"
            print(f"| {label} | {median(ms[0]):.2f} | {compared} |", flush=True)
    return all_met
