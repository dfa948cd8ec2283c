from pathlib import Path
from typing import Any

import click

from kelpiex._cli.options import run_options, salvage_option, usage_errors
from kelpiex._cli.table import print_table
from kelpiex._cli.workers import say
from kelpiex._util.errors import warn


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
    from kelpiex._tools.convert import DAPKEL_WARNING, convert_all, require_separate

    with usage_errors():
        options = Options.of(**keywords)
        require_separate(src, out)
    rows = convert_all(src, out, options, run_number, say)
    print_table(("run", "status", "files written", "already there"), rows)
    if any(row[2] for row in rows):
        warn(DAPKEL_WARNING)
    raise SystemExit(int(any(row[1] == "failed" for row in rows)))
