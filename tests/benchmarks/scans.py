"""What it costs to open a scan of 1,000 runs, and to fit every pixel of a scan."""

import shutil
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import xarray as xr

import kelpiex as kx
from kelpiex._results.catalog import read_catalog, write_catalog
from tests.benchmarks.process import in_fresh_process
from tests.benchmarks.scale import timed

X = np.linspace(1, 25, 25)
COUNTS = {
    "arrhenius": 300 * np.exp(-0.6 / 8.617e-5 * (1 / (X + 273.15) - 1 / 298.15)),
    "breakdown": 20 * np.maximum(X - 8.3, 0),
    "fringe": 150 * (1 + 0.95 * np.cos(X / 2)),
    "dip": 300 * (1 - 0.95 * np.exp(-((X - 12) ** 2) / 18)),
    "dead_time": 1e4 * X / (1 + X / 40),
}
OPEN_TARGET_S, FIT_TARGET_S, CURVE_TARGET_MB = 10, 2, 10


def thousand_runs(raw, out):
    """One run is computed, and its result is copied to 25 temperatures and 40 biases."""
    kx.simulate(raw, program="S0C", n_files=10, nframes=100, tail=False, shutter_s=1e-4)
    kx.reprocess(raw, out=out)
    (row,) = read_catalog(out / "catalog.h5")
    rows = []
    for celsius, volts in product(range(25), range(40)):
        name = f"{celsius}C_{volts}V.h5"
        shutil.copyfile(out / row["result"], out / name)
        scan = {"temperature_c": float(celsius), "level": float(volts)}
        rows.append(replace(row, columns=row.columns | {"result": name}, scan=scan))
    write_catalog(out / "catalog.h5", rows)


def report(data, n_files, rounds):
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as scratch:
        thousand_runs(Path(scratch, "raw"), out := Path(scratch, "results"))
        opening = f"scan = kx.load_scan({str(out)!r}, 'dcr', by=['temperature_c', 'level'])"
        opened = in_fresh_process(opening, "kx.load_scan")
        curve = in_fresh_process("scan.dcr.sel(row=8, col=8).values", opening)
    rows = [
        ("`load_scan` of 1,000 runs", opened.seconds, OPEN_TARGET_S, "s"),
        ("Memory that it adds", opened.added_mb, None, "MB"),
        ("One pixel's values in all of them", curve.seconds, None, "s"),
        ("Memory that those add", curve.added_mb, CURVE_TARGET_MB, "MB"),
    ]
    for model, mean in COUNTS.items():
        counts = np.random.default_rng(0).poisson(mean, (32, 32, len(X)))
        scan = xr.Dataset({"y": (("row", "col", "x_c"), counts)}, {"x_c": X})

        def fit(scan=scan, model=model):
            assert (kx.fit_scan(scan, "y", model, along="x_c").nan_reason == "").mean() > 0.99

        seconds = min(timed(fit) for _ in range(rounds))
        rows.append((f"`fit_scan` of 1,024 pixels at 25 points, {model}", seconds, FIT_TARGET_S, "s"))

    print("| Scans | Measured | Target | Met |\n|---|---|---|---|")
    for what, value, target, units in rows:
        verdict = f"{target} {units} | {'yes' if value <= target else 'NO'}" if target else " | "
        print(f"| {what} | {value:.2f} {units} | {verdict} |")
    print()
    return all(value <= target for _, value, target, _ in rows if target)
