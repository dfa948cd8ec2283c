"""How fast hits are listed and exported, and in how much memory."""

import tempfile
from pathlib import Path
from statistics import median

import kelpiex as kx
from tests.benchmarks.data import files_of, link_run, open_run
from tests.benchmarks.ours import dapkel_calibration
from tests.benchmarks.process import in_fresh_process
from tests.benchmarks.scale import timed
from tests.benchmarks.speed import make_runs

TARGET = 20e6
EXPORT = "export_run(data.open_run({source!r}, frame_period_s=9.7e-6), Path({out!r}), overwrite=True)"
SETUP = "import warnings; warnings.simplefilter('ignore'); from kelpiex._events.export import export_run\n"


def n_hits(ds, calibration=None):
    """Every column of every partition is made."""
    return int(kx.events(ds, calibration).map_partitions(len).sum().compute())


def listing(source, rounds):
    ds = open_run(source)
    calibration = dapkel_calibration()
    hits = n_hits(ds)
    assert hits == kx.hitmap(ds).hits.sum()
    for name, its_calibration in (("`kx.events`", None), ("`kx.events`, calibrated", calibration)):
        rate = hits / median(timed(n_hits, ds, its_calibration) for _ in range(max(rounds, 3)))
        yield name, f"{rate / 1e6:.0f} million hits a second", None if its_calibration else rate >= TARGET


def exporting(data, source):
    runs = [link_run(data / f"links{n}", source, n) for n in (30, 300)]
    hits = n_hits(open_run(runs[1]))
    with tempfile.TemporaryDirectory(dir=data) as folder:
        for name, suffix in (("Parquet", ".parquet"), ("Photon-HDF5", ".h5")):
            out = str(Path(folder) / f"hits{suffix}")
            warm_up = SETUP + EXPORT.format(source=files_of(source)[0], out=out)
            few, many = (in_fresh_process(EXPORT.format(source=str(run), out=out), warm_up) for run in runs)
            text = f"{hits / many.seconds / 1e6:.0f} million hits a second; "
            text += f"{few.peak_mb:.0f} MB; {many.peak_mb:.0f} MB"
            yield f"export to {name}; memory for 30; for 300 files", text, many.peak_mb < 1.15 * few.peak_mb


def report(data, n_files, rounds):
    source = make_runs(data, n_files)["times"]
    rows = [*listing(source, rounds), *exporting(data, source)]
    print("| from raw files at 2 % occupancy | measured | target met |\n|---|---|---|")
    for name, text, met in rows:
        print(f"| {name} | {text} | {'' if met is None else 'yes' if met else 'NO'} |")
    print()
    return all(met for _, _, met in rows if met is not None)
