"""What `kelpiex reprocess` costs when little or nothing is new."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kelpiex._camera.settings import Options
from kelpiex._campaign.campaign import opened
from kelpiex._campaign.catalog import done_row
from kelpiex._campaign.plan import plan
from kelpiex._campaign.recipes.choices import Choices, Recipe
from kelpiex._campaign.result_file import read_result
from tests import naive

N_RUNS, FILES_A_RUN, NFRAMES = 500, 10, 10_000
SKIP_TARGET_S = 10


def command(root, out):
    """Seconds from launch to exit, and the closing line."""
    start = time.perf_counter()
    program = [sys.executable, "-c", "from kelpiex._cli import main; main()"]
    done = subprocess.run(
        [*program, "reprocess", root, "--out", out], capture_output=True, text=True, check=True
    )
    return time.perf_counter() - start, done.stdout.splitlines()[-1]


def link_run(file, folder, n_files):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(1, n_files + 1):
        if not (folder / f"DCR_S0C{number}.bin").exists():
            os.link(file, folder / f"DCR_S0C{number}.bin")
    naive.write_metadata(folder, naive.record("DCR", "S0C", n_files, NFRAMES))


def up_to_date_campaign(file, root, out):
    """The runs are alike, so one is computed and its result is copied for the others."""
    link_run(file, root / "run000", FILES_A_RUN)
    command(root, out)
    first = out / "run000" / "DCR_S0C.h5"
    result = read_result(first)
    for number in range(1, N_RUNS):
        link_run(file, root / f"run{number:03}", FILES_A_RUN)
    jobs = plan(root, Recipe(), Choices(), Options.of())
    with opened(out, jobs, print) as campaign:
        for job in jobs[1:]:
            (out / job.folder).mkdir()
            path = shutil.copyfile(first, out / job.result)
            campaign.catalog.add_up_to_date(job, done_row(job.result, result, path.stat().st_mtime, job), [])


def report(data, n_files, rounds):
    data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as scratch:
        file, root, out = (Path(scratch, name) for name in ("frames", "raw", "results"))
        file.write_bytes(naive.with_tail(naive.random_frames(NFRAMES, counts=True)))
        up_to_date_campaign(file, root, out)
        in_place = min(command(root, out) for _ in range(rounds))
        moved = command(root.rename(root.with_name("moved")), out)

        link_run(file, root / "long", 10 * n_files)
        fresh_s, _ = command(root, out.with_name("long"))
        link_run(file, root / "long", 10 * n_files + 1)
        gained_s, _ = command(root, out.with_name("long"))

    print("| `reprocess`, from launch to exit | Seconds | Target | Met |\n|---|---|---|---|")
    met = []
    for what, (seconds, closing) in (("up to date", in_place), ("up to date, after a move", moved)):
        met.append(seconds <= SKIP_TARGET_S and f"{N_RUNS} skipped" in closing)
        verdict = "yes" if met[-1] else "NO"
        print(
            f"| {N_RUNS} runs of {FILES_A_RUN} files, {what} | {seconds:.1f} | {SKIP_TARGET_S} | {verdict} |"
        )
    print(f"| A new run of {10 * n_files:,} files | {fresh_s:.1f} | | |")
    print(f"| The same run with one more file | {gained_s:.1f} | | |\n")
    return all(met)
