import sys
from pathlib import Path
from typing import Any

import click

from kelpiex._cli.options import run_options, salvage_option, usage_errors
from kelpiex._cli.table import print_table
from kelpiex._util.errors import KelpieError, warn


@click.command()
@click.argument("src", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="Folder for the copies."
)
@run_options
@salvage_option
@click.option("--run-number", type=click.IntRange(1, 65_535), help="A run number to put in the headers.")
def convert(src: Path, out: Path, run_number: int | None, **keywords: Any) -> None:
    """Copy the runs at SRC with headers that carry their settings, and without the replayed tail.

    Each copy is compared with its source before it appears. SRC is never changed.
    dapkel misreads the copies, two rows off, so keep the originals for it.

    \b
    Example:
      kelpiex convert demo/raw/pairs --out converted --clock 10MHz
    """
    from kelpiex._camera.settings import Options
    from kelpiex._runs.source import find_listings
    from kelpiex._tools.convert import DAPKEL_WARNING, convert_run, require_separate
    from kelpiex._util.paths import absolute
    from kelpiex._util.progress import progress_bar

    with usage_errors():
        options = Options.of(**keywords)
        require_separate(src, out)
    listings = find_listings(str(src), options)
    root = absolute(src) if src.is_dir() else listings[0].folder
    rows = []
    with progress_bar("Converting", sum(len(listing.entries) for listing in listings), "file") as bar:
        for listing in listings:
            relative = Path(listing.folder).relative_to(root)
            written, status = [], "done"
            try:
                for is_new in convert_run(listing, options, root, out, run_number):
                    written.append(is_new)
                    bar.update()
            except KelpieError as error:
                bar.write(f"Error: {error}", file=sys.stderr)
                status = "failed"
            rows.append((out / relative / listing.stem, status, sum(written), len(written) - sum(written)))
    print_table(("run", "status", "files written", "already there"), rows)
    if any(row[2] for row in rows):
        warn(DAPKEL_WARNING)
    raise SystemExit(int(any(row[1] == "failed" for row in rows)))
