"""A campaign of many runs of 10 files, with hitmap, DCR, code histogram and 64 pairs. Linux only.

There are ten runs for each of `--files`, and each result takes 29 MB. With `--against`, this part
compares CPU times over at most 60 runs with that checkout's command, and does nothing else.
"""

import contextlib
import io
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import click
import dask
from dask.system import CPU_COUNT

from kelpiex._camera.reader import SlotReader
from kelpiex._campaign import result_file, stored_sums, work
from kelpiex._campaign.campaign import opened
from kelpiex._campaign.reprocess import Reprocessing
from kelpiex._hdf5 import writer
from tests import naive
from tests.benchmarks import peers
from tests.benchmarks.data import GROUP_A, GROUP_B, NFRAMES, files_of, make_run

FILES_A_RUN, COMPARED_RUNS, PROFILED_RUNS = 10, 60, 10
TIMES_DAPKEL, MOST_OWN_MS, MOST_OF_OTHER = 50, 20, 1 / 3
A, B = GROUP_A[:8], GROUP_B[:8]
ANALYSES = "hitmap,dcr,code_histogram,coincidences"
FLAGS = ["--clock", "10MHz", "--analyses", ANALYSES, "--a", "7-8,7-10", "--b", "20-21,20-23"]
_PROGRAM = """
import atexit, time
from kelpiex._cli import main
atexit.register(lambda: print(time.process_time()))
main()
"""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float  # with the workers'
    own_cpu_s: float


def link_runs(source, root, n_runs):
    """Ten distinct files, which stay in the page cache."""
    for run in range(n_runs):
        (folder := root / f"run{run:04}").mkdir(parents=True)
        for path in files_of(source):
            os.link(path, folder / Path(path).name)
        naive.write_metadata(folder, naive.record("SIM", "ORT", FILES_A_RUN, NFRAMES))
    return root


def command(root, *flags, python=sys.executable):
    """From launch to exit."""
    out, before, start = root.with_name("results"), _children_cpu_s(), time.perf_counter()
    arguments = [python, "-c", _PROGRAM, "reprocess", root, "--out", out, *FLAGS, *map(str, flags)]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True, cwd=root)
    cost = Cost(time.perf_counter() - start, _children_cpu_s() - before, float(done.stdout.splitlines()[-1]))
    assert f"{len(os.listdir(root))} done" in done.stdout
    shutil.rmtree(out)
    return cost


def _children_cpu_s():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def dapkel_s(folder):
    start = time.perf_counter()
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch.multiple(peers, GROUP_A=A, GROUP_B=B),
    ):
        for analysis in (peers.hitmap, peers.dcr, peers.code_histogram, peers.coincidences):
            analysis(folder)
    return time.perf_counter() - start


def bare_read_s(folder):
    start = time.perf_counter()
    peers.bare_read(folder)
    return time.perf_counter() - start


def shares(root):
    """The CPU seconds a run of each step, in one thread. A step within another counts only for itself."""
    steps = [
        ("read", SlotReader, "read_into"),
        ("sums", stored_sums.StoredSums, "_read"),
        ("derive", work, "execute"),
        ("write", work, "write_partial"),
        ("write", stored_sums, "_write"),
        ("validate", writer, "problems_of"),
        ("validate", result_file, "_checksum"),
    ]
    seconds, stack = Counter(), ["open, plan and catalogue"]

    def timed(step, function):
        def call(*arguments, **options):
            stack.append(step)
            start = time.process_time()
            try:
                return function(*arguments, **options)
            finally:
                taken = time.process_time() - start
                seconds[stack.pop()] += taken
                seconds[stack[-1]] -= taken

        return call

    def reprocess(source, out):
        asked = Reprocessing(source, print, str, out=out, clock="10MHz", analyses=ANALYSES, a=A, b=B)
        out.mkdir()
        with opened(out, jobs := asked.jobs(), lambda text: None) as campaign:
            campaign.short = jobs
            assert {campaign.update(job).status for job in jobs} == {"done"}
        shutil.rmtree(out)

    with contextlib.ExitStack() as patches, dask.config.set(scheduler="synchronous"):
        reprocess(root / "run0000", root.with_name("results"))  # loads the kernels
        for step, owner, name in steps:
            patches.enter_context(mock.patch.object(owner, name, timed(step, getattr(owner, name))))
        start = time.process_time()
        reprocess(root, root.with_name("results"))
        seconds[stack[0]] += time.process_time() - start
    return {step: taken / len(os.listdir(root)) for step, taken in seconds.most_common()}


def beside_dapkel(source, scratch, n_runs):
    one = link_runs(source, scratch / "one", 1)
    start_up = command(one, "--workers", CPU_COUNT)
    cost = command(link_runs(source, scratch / "all", n_runs), "--workers", CPU_COUNT)
    loop_s = n_runs * dapkel_s(one / "run0000")
    read_s = n_runs * min(bare_read_s(one / "run0000") for _ in range(5))
    own_ms = 1e3 * (cost.own_cpu_s - start_up.own_cpu_s) / (n_runs - 1)
    runs = f"{n_runs:,} runs of {FILES_A_RUN} files"
    yield f"{runs}, {CPU_COUNT} workers", f"{cost.wall_s:.0f} s, {cost.cpu_s / n_runs:.2f} CPU-s a run", True
    times = loop_s / cost.wall_s
    yield "a loop over dapkel, from one run", f"{loop_s:,.0f} s ({times:.0f} times)", times >= TIMES_DAPKEL
    yield "the bare read", f"{read_s:.1f} s", True
    yield "the command's own share, after its start", f"{own_ms:.1f} CPU-ms a run", own_ms <= MOST_OWN_MS
    found = shares(link_runs(source, scratch / "few", min(n_runs, PROFILED_RUNS)))
    for step, taken in found.items():
        text = f"{1e3 * taken:.0f} CPU-ms a run ({taken / sum(found.values()):.0%})"
        yield step, text, step != "read" or taken == max(found.values())


def beside_checkout(source, scratch, n_runs, checkout):
    pythons = (sys.executable, checkout.absolute() / ".venv" / "bin" / "python")
    one, root = link_runs(source, scratch / "one", 1), link_runs(source, scratch / "all", n_runs)
    for python in pythons:
        command(one, python=python)  # compiles the kernels
    ours, theirs = (command(root, python=python).cpu_s / n_runs for python in pythons)
    text = f"{ours:.2f} CPU-s a run; {theirs:.2f} ({ours / theirs:.2f} of it)"
    yield f"{n_runs} runs, from launch to exit; {checkout}", text, ours <= MOST_OF_OTHER * theirs


def report(data, n_files, rounds):
    source, n_runs = make_run(data / "short", "ORT", 0.02, FILES_A_RUN), 10 * n_files
    checkout = click.get_current_context().params["against"]
    print("| work | measured |\n|---|---|")
    all_met = True
    with tempfile.TemporaryDirectory(dir=data) as scratch:
        if checkout:
            rows = beside_checkout(source, Path(scratch), min(n_runs, COMPARED_RUNS), checkout)
        else:
            rows = beside_dapkel(source, Path(scratch), n_runs)
        for label, text, met in rows:
            print(f"| {label} | {text}{'' if met else ' MISSED'} |", flush=True)
            all_met &= met
    return all_met
