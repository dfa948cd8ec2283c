"""What the report of 1,000 runs costs to draw and to draw again, and how soon a browser has it."""

import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import h5py

import kelpiex as kx
from kelpiex._report import page
from kelpiex._report.entries import read_entry
from tests.support.browsers import BROWSERS, started

N_RUNS, N_DRAWN = 1000, 10
OPEN_TARGET_S, FILTER_TARGET_S, REDRAW_TARGET_S = 2, 0.3, 10
_TIMES = """
return [performance.getEntriesByName("usable")[0].startTime,
        performance.getEntriesByType("navigation")[0].domComplete];
"""
_FILTER = """
const [text, done] = arguments, start = performance.now(), search = document.getElementById("search");
search.value = text;
search.dispatchEvent(new Event("input"));
requestAnimationFrame(() => setTimeout(() => done((performance.now() - start) / 1000)));
"""


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def drawing(scratch):
    """The page and its timings. To save five minutes, most runs are given the figures of the first."""
    kx.simulate(scratch / "raw", prefix="DCR", program="S0C", n_files=1, nframes=2000, tail=False)
    kx.save(first := scratch / "first.h5", kx.analyse(kx.open_run(scratch / "raw")))
    entry, out = read_entry(first, ""), scratch / "results"
    out.mkdir()
    for number in range(N_DRAWN):
        shutil.copy(first, out / f"run{number}.h5")
    per_run_s = cpu_seconds(lambda: kx.report(out)) / N_DRAWN
    for number in range(N_DRAWN, N_RUNS):
        shutil.copy(first, out / f"run{number}.h5")
    with patch.object(page, "read_entry", lambda path, key: replace(entry, key=key)):
        kx.report(out)
    with h5py.File(out / "run0.h5", "a") as file:
        file.attrs["scan"] = '{"board": "D0"}'
    return out / page.REPORT_NAME, [
        ("First drawing, CPU time of one run", per_run_s, None),
        (
            f"{N_RUNS:,} runs of which one has changed, CPU time",
            cpu_seconds(lambda: kx.report(out)),
            REDRAW_TARGET_S,
        ),
    ]


def browsing(name, path):
    with started(name, path.parent) as browser:
        browser.set_window_size(1280, 900)
        browser.get(path.as_uri())
        usable_ms, loaded_ms = browser.execute_script(_TIMES)
        filter_s = max(
            browser.execute_async_script(_FILTER, text) for text in ("r", "run7", "run77", "S0C", "")
        )
    return [
        (f"Until the table works in {name}", usable_ms / 1000, OPEN_TARGET_S),
        (f"Until all {path.stat().st_size / 1e6:.0f} MB are loaded in {name}", loaded_ms / 1000, None),
        (f"The slowest filter in {name}", filter_s, FILTER_TARGET_S),
    ]


def report(data, n_files, rounds):
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as scratch:
        path, rows = drawing(Path(scratch))
        rows += [row for name in BROWSERS for row in browsing(name, path)]
    print("| The report | Seconds | Target | Met |\n|---|---|---|---|")
    for what, seconds, target in rows:
        verdict = "" if target is None else "yes" if seconds <= target else "NO"
        print(f"| {what} | {seconds:.2f} | {target or ''} | {verdict} |")
    print()
    return all(target is None or seconds <= target for _, seconds, target in rows)
