"""An archive beside its raw files, dapkel and tttrlib. The long run has ten times `--files`."""

import contextlib
import io
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import dask
import numpy as np
import tttrlib

import kelpiex as kx
from tests import naive
from tests.benchmarks import ours, peers
from tests.benchmarks.data import NFRAMES, files_of, link_run, make_run, open_run
from tests.benchmarks.process import in_fresh_process
from tests.support.archives import archived

CAMERA_S = 0.65  # for one file
FRAMES_BYTES = NFRAMES * 2048
TIMES_RAW = {"hitmap": 5, "dcr": 5, "code_histogram": 4, "coincidences": 4}
LABELS = {"dcr": "DCR", "code_histogram": "code histogram", "coincidences": "coincidences of 256 pairs"}
LEFT, RIGHT = ([(row, col + half) for row in range(32) for col in range(16)] for half in (0, 16))


def timed(work, *arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        start = time.perf_counter()
        result = work(*arguments)
        return time.perf_counter() - start, result


def times_smaller(archive, n_files):
    return n_files * FRAMES_BYTES / sum(path.stat().st_size for path in archive.glob("*.h5"))


def with_random_low_bits(source, folder):
    """All four fine bits of each empty pixel, which leaves it empty."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for path in map(Path, files_of(source)[:4]):
        words = np.fromfile(path, ">u4", NFRAMES * 512)
        for shift in (0, 14):
            words |= (rng.integers(0, 16, len(words), np.uint32) * ((words >> shift) % 2**14 == 0)) << shift
        (folder / path.name).write_bytes(naive.with_tail(words.tobytes()))
    return folder


def other_sizes(dim, scratch):
    kx.simulate(scratch / "bright", n_files=1, light=-np.log(1 - 0.5), median_dcr=0)
    kx.simulate(scratch / "dark", program="S0C", n_files=4)
    runs = {
        "empty pixels with four random bits": with_random_low_bits(dim, scratch / "noisy"),
        "50 % occupancy": scratch / "bright",
        "a dark count run": scratch / "dark",
    }
    timed(archived, scratch / "noisy", scratch / "compiling")
    for label, folder in runs.items():
        seconds, out = timed(archived, folder, scratch / f"{folder.name}-archive", "--nframes", str(NFRAMES))
        n_files = len(files_of(folder))
        speed = f"archived {CAMERA_S * n_files / seconds:.0f} times as fast as the camera writes"
        yield f"size, {label}", f"{times_smaller(out, n_files):.2f} times smaller; {speed}", "", True


def analyses(raw, archive, few, n_files, rounds):
    for name, target in TIMES_RAW.items():
        work = getattr(ours, name)
        dapkel_ms = 1e3 * timed(getattr(peers, name), few)[0] / len(files_of(few))
        np.testing.assert_array_equal(work(archive), work(raw))  # which also compiles
        pairs = [
            (timed(work, raw)[0], median(timed(work, archive)[0] for _ in range(3))) for _ in range(rounds)
        ]
        raw_ms, ms = 1e3 * np.median(pairs, axis=0) / n_files
        measured = (
            f"{ms:.3f} ms a file: {raw_ms / ms:.1f} times the raw path ({raw_ms:.2f} ms), "
            f"{dapkel_ms / ms:,.0f} times dapkel ({dapkel_ms:.0f} ms)"
        )
        yield LABELS.get(name, name), measured, f"{target} times the raw path", raw_ms / ms >= target


def g2(source):
    with dask.config.set(scheduler="synchronous", num_workers=1):
        return kx.g2(open_run(source), LEFT, RIGHT, max_lag=0).compute().counts.values[0]


def correlated(first, second, half):
    """Both signs. tttrlib leaves the bin at zero empty."""
    sides = []
    for early, late in ((second, first), (first, second)):
        correlator = tttrlib.Correlator(n_bins=half, n_casc=1)
        correlator.method = "wahl"
        correlator.set_events(*early, *late)
        sides.append(correlator.get_corr()[1:])
    return np.concatenate([sides[0][::-1], sides[1]])


def beside_tttrlib(archive, few, rounds):
    """tttrlib is given sorted times in memory, and frames so far apart that none pairs with the next."""
    counts = g2(few)
    half = len(counts) // 2
    events = kx.events(open_run(few)).compute()
    times = ((events.file.astype("int64") * NFRAMES + events.frame) * 2**14 + events.code).to_numpy(np.uint64)
    arms = [np.sort(times[side]) for side in (events.col.to_numpy() < 16, events.col.to_numpy() >= 16)]
    runs = [timed(correlated, *((arm, np.ones(len(arm))) for arm in arms), half) for _ in range(3 * rounds)]
    np.testing.assert_array_equal(runs[0][1], np.delete(counts, half))
    theirs = len(times) / median(seconds for seconds, _ in runs)
    mine = ours.hitmap(archive).sum() / median(timed(g2, archive)[0] for _ in range(rounds))
    measured = (
        f"{mine / 1e6:.0f} million photons a second: {mine / theirs:.1f} times tttrlib ({theirs / 1e6:.0f})"
    )
    return "`g2` of two halves, one thread", measured, "5 times tttrlib", mine >= 5 * theirs


def archiving(raw, few, scratch):
    """In a fresh process, after a few files have compiled the kernels."""
    setup = f"from tests.support.archives import archived; archived({str(few)!r}, {str(scratch / 'first')!r})"
    return in_fresh_process(f"archived({str(raw)!r}, {str(scratch / 'archive')!r})", setup)


def report(data, n_files, rounds):
    dim, n_files = make_run(data / "times", "ORT", -np.log(1 - 0.02), 4), 10 * n_files
    with tempfile.TemporaryDirectory(dir=data) as temporary:
        scratch = Path(temporary)
        raw, few, archive = link_run(scratch / "raw", dim, n_files), scratch / "few", scratch / "archive"
        few.mkdir()
        for path in files_of(dim)[:4]:
            shutil.copy(path, few)
        made = archiving(raw, few, scratch)
        smaller, faster = times_smaller(archive, n_files), CAMERA_S * n_files / made.seconds
        speed = f"{1e3 * made.seconds / n_files:.1f} ms a file in {made.peak_mb:.0f} MB: {faster:.0f} times"
        rows = [
            ("size, against the frames alone", f"{smaller:.1f} times smaller", "20 times", smaller >= 20),
            *other_sizes(dim, scratch),
            *analyses(raw, archive, few, n_files, rounds),
            beside_tttrlib(archive, few, rounds),
            ("archiving, with its verification", f"{speed} as fast as the camera", "10 times", faster >= 10),
        ]
    print(f"From the archive of {n_files:,} cached files of 10,000 frames, at 2 % occupancy.\n")
    print("| from the archive | measured | target |\n|---|---|---|")
    for label, measured, target, met in rows:
        print(f"| {label} | {measured} | {target}{'' if met else ' MISSED'} |")
    print()
    return all(met for *_, met in rows)
