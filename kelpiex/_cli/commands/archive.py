"""`kelpiex archive`."""

from pathlib import Path
from typing import Any

import click

from kelpiex._cli.options import run_options, usage_errors
from kelpiex._cli.table import print_table
from kelpiex._cli.workers import as_flag, say, use_thread_lock_for_bars, worker_options


@click.command()
@click.argument("src", type=click.Path(exists=True, path_type=Path))
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="For archives.")
@run_options
@click.option(
    "--recipe", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="For its [cluster] table."
)
@worker_options
def archive(src: Path, out: Path, recipe: Path | None, **flags: Any) -> None:
    """Pack each run at SRC into one HDF5 file, which loses nothing and is quicker to analyse.

    Each archive is compared with its raw files before it appears. Small files, such as notes and
    masks, are held too, and all else is named. SRC is never changed. Run the command again to go on
    after an interruption, or to mend a damaged archive. `kelpiex restore` gives the files back.
    Settings that you give are kept in the archives, and need not be given again.

    The exit status is 1 if an archive fails, or if raw data is left out, also by --prefix or --program.

    \b
    Example:
      kelpiex archive demo/raw --out archive
    """
    from dataclasses import fields

    from kelpiex._camera.settings import Options
    from kelpiex._campaign.recipes.recipe import recipe_of
    from kelpiex._parallel.choice import Where
    from kelpiex._tools.archive.archiving import archive_source

    out = out.expanduser()
    use_thread_lock_for_bars()
    with usage_errors():
        where = Where(**{each.name: flags.pop(each.name) for each in fields(Where)})
        start = where.start(recipe_of(recipe).cluster, out, say, as_flag)
        options = Options.of(**flags)
    rows, left_out = archive_source(src, out, options, start, say)
    print_table(("archive", "status", "files", "raw", "archived"), rows)
    for path, reason, may_be_raw_data in left_out:
        say(f"{'Error' if may_be_raw_data else 'Warning'}: {path} is not archived: {reason}.")
    has_failed = any(row[1] == "failed" for row in rows)
    raise SystemExit(int(has_failed or any(each.may_be_raw_data for each in left_out)))
