"""`kelpiex archive`."""

from pathlib import Path
from typing import Any

import click

from kelpiex._cli.options import run_options, usage_errors
from kelpiex._cli.table import print_table
from kelpiex._cli.workers import say, worker_options, workers_of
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

    Each archive is compared with its raw files before it appears. SRC is never changed. Run the
    command again to go on after an interruption. `kelpiex restore` gives the files back.
    Settings that you give are kept in the archives, and need not be given again.

    \b
    Example:
      kelpiex archive demo/raw --out archive
    """
    from dataclasses import replace

    from kelpiex._camera.settings import Options
    from kelpiex._campaign.output import locked
    from kelpiex._campaign.recipes.choices import Recipe
    from kelpiex._campaign.recipes.recipe import read_recipe
    from kelpiex._runs.source import find_listings
    from kelpiex._tools.archive.archiving import archive_all
    from kelpiex._tools.archive.plan import is_up_to_date, plan, targets_of
    from kelpiex._util.paths import absolute

    out = out.expanduser()
    with usage_errors():
        start = workers_of((read_recipe(recipe) if recipe else Recipe()).cluster, out, flags)
        options = replace(Options.of(**flags), raw_only=True)
    statuses, to_do = {}, []
    with locked(out, lambda: find_listings(str(src), options), say) as listings:
        targets = targets_of(listings, absolute(src) if src.is_dir() else listings[0].folder, out)
        for listing, target in zip(listings, targets, strict=True):
            try:
                planned = plan(listing, options, target)
                for note in planned.notes:
                    say(f"Warning: {note}")
                statuses[target] = "skipped"
                to_do += [] if is_up_to_date(planned) else [planned]
            except KelpieError as error:
                say(f"Error: {error}")
                statuses[target] = "failed"
        for planned, failure in archive_all(to_do, start) if to_do else ():
            if failure:
                say(f"Error: {failure if isinstance(failure, KelpieError) else repr(failure)}")
            statuses[planned.target] = "failed" if failure else "done"

    sizes = [[entry.file.size for entry in listing.entries] for listing in listings]
    print_table(
        ("archive", "status", "files", "raw", "archived"), map(_row, targets, statuses.values(), sizes)
    )
    raise SystemExit(int("failed" in statuses.values()))


def _row(target: Path, status: str, sizes: list[int]) -> tuple[object, ...]:
    from kelpiex._util.limits import readable_size

    archived = "" if status == "failed" else readable_size(target.stat().st_size)
    return target, status, len(sizes), readable_size(sum(sizes)), archived
