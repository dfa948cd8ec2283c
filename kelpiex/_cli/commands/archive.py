"""`kelpiex archive`."""

from pathlib import Path
from typing import Any

import click

from kelpiex._cli.options import run_options, usage_errors
from kelpiex._cli.table import print_table
from kelpiex._cli.workers import as_flag, say, use_thread_lock_for_bars, worker_options
from kelpiex._util.errors import KelpieError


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

    The exit status is 1 if an archive fails, or if a .bin file is left out.

    \b
    Example:
      kelpiex archive demo/raw --out archive
    """
    from dataclasses import fields, replace

    from kelpiex._camera.settings import Options
    from kelpiex._campaign.output import locked
    from kelpiex._campaign.recipes.recipe import recipe_of
    from kelpiex._parallel.choice import Where
    from kelpiex._runs.source import find_listings
    from kelpiex._tools.archive.archiving import archive_all
    from kelpiex._tools.archive.other_files import late_files
    from kelpiex._tools.archive.plan import plan_all
    from kelpiex._util.limits import readable_size
    from kelpiex._util.paths import absolute
    from kelpiex._util.permissions import mirror_folders

    out = out.expanduser()
    use_thread_lock_for_bars()
    with usage_errors():
        where = Where(**{each.name: flags.pop(each.name) for each in fields(Where)})
        start = where.start(recipe_of(recipe).cluster, out, say, as_flag)
        options = replace(Options.of(**flags), raw_only=True)

    def find_runs() -> list[Any]:
        found = find_listings(str(src), options)
        mirror_folders(src if src.is_dir() else found[0].folder, out)  # before the lock makes it
        return found

    with locked(out, find_runs, say) as listings:
        planned = plan_all(src, out, listings, options)
        statuses = dict.fromkeys(planned.sizes, "failed")
        for note in (note for plan in planned.plans for note in plan.notes):
            say(f"Warning: {note}")
        for error in planned.errors:
            say(f"Error: {error}")
        for target, status, notes, failure in archive_all(planned.plans, start) if planned.plans else ():
            for note in notes:
                say(f"Warning: {note}")
            if failure:
                say(f"Error: {failure if isinstance(failure, KelpieError) else repr(failure)}")
            statuses[target] = status
        left_out = planned.left_out + (late_files(absolute(src), out, planned.known) if src.is_dir() else [])

    rows = []
    for target, sizes in planned.sizes.items():
        archived = "" if statuses[target] == "failed" else readable_size(target.stat().st_size)
        rows.append((target, statuses[target], len(sizes), readable_size(sum(sizes)), archived))
    print_table(("archive", "status", "files", "raw", "archived"), rows)
    for path, reason, may_be_raw_data in left_out:
        say(f"{'Error' if may_be_raw_data else 'Warning'}: {path} is not archived: {reason}.")
    raise SystemExit(int("failed" in statuses.values() or any(each.may_be_raw_data for each in left_out)))
