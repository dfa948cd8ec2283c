"""`kelpiex reprocess`."""

from pathlib import Path
from typing import Any

import click

from kelpiex._cli.options import (
    Seconds,
    direction_option,
    parse_pixels,
    run_options,
    salvage_option,
    usage_errors,
)
from kelpiex._cli.table import print_table
from kelpiex._cli.workers import as_flag, say, use_thread_lock_for_bars, worker_options

_FILE = click.Path(exists=True, dir_okay=False)


def _names(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[str] | None:
    return " ".join(texts).replace(",", " ").split() if texts else None


@click.command()
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="For results.")
@click.option("--recipe", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="In TOML.")
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@click.option("--watch", is_flag=True, help="Follow an acquisition on OUT/report.html, until Ctrl-C.")
@click.option("--force", is_flag=True, help="Redo runs that are up to date too.")
@click.option("--csv", type=click.Path(dir_okay=False, path_type=Path), help="Export the catalogue here.")
@click.option("--compress", is_flag=True, help="Compress the results; histograms shrink a great deal.")
@run_options
@direction_option
@salvage_option
@click.option("--drop-idle", is_flag=True, help="Leave idle frames out of the live time.")
@click.option("--mask", type=_FILE, multiple=True, help="The acquisition program's JSON mask. Masks add up.")
@click.option(
    "--analyses",
    multiple=True,
    callback=_names,
    metavar="NAMES",
    help="Such as dcr,drift, or your own mylab:brightness. Default: the usual ones that suit.",
)
@click.option("--a", multiple=True, callback=parse_pixels, metavar="PIXELS", help='Group A, as "8,8 8,9".')
@click.option(
    "--b", multiple=True, callback=parse_pixels, metavar="PIXELS", help="Group B; 21-23,21-23 is a block."
)
@click.option("--find-pairs", is_flag=True, help="Search all pixel pairs for the two groups.")
@click.option("--calibration", type=_FILE, help="A TDC calibration, for coincidences.")
@click.option("--window", type=Seconds(), help="The largest time difference to keep, such as 20ns.")
@click.option("--bin", type=Seconds(), help="The width of a bin of time differences.")
@click.option("--wrap", is_flag=True, help="Take time differences modulo the clock period.")
@worker_options
def reprocess(root: Path, dry_run: bool, errors: str, **flags: Any) -> None:
    """Analyse every run below ROOT, and redo only what changed.

    Each run gets one HDF5 file in the output folder, and a row in its catalog.h5. Flags override
    the recipe, which overrides file headers and metadata.json.

    \b
    Examples:
      kelpiex reprocess raw --out results
      kelpiex reprocess raw --out results --clock 10MHz --a 8-9,8-9 --b 21-23,21-23
      kelpiex reprocess raw --out results --clock 10MHz --find-pairs --watch
      kelpiex reprocess raw --out results --recipe recipe.toml --cluster slurm --jobs 10
    """
    from kelpiex._campaign.outcomes import OUTCOME_COLUMNS, PLAN_COLUMNS, outcome_cells, plan_cells, tally
    from kelpiex._campaign.plan import RecipeError
    from kelpiex._campaign.reprocess import Reprocessing

    use_thread_lock_for_bars()
    flags |= {"salvage": errors == "salvage", "mask": list(flags["mask"]) or None}
    given = {key: value for key, value in flags.items() if value is not False or key == "header"}
    with usage_errors():
        campaign = Reprocessing(root, say, as_flag, dry_run=dry_run, **given)
    try:
        if flags["watch"]:
            campaign.watch(lower_priority=True)
        if dry_run:
            steps = campaign.steps()
            print_table(PLAN_COLUMNS, map(plan_cells, steps))
            has_failed = any(step.action == "fail" for step in steps)
        else:
            outcomes = campaign.run()
            print_table(OUTCOME_COLUMNS, map(outcome_cells, outcomes))
            click.echo(f"{tally(outcomes)} Results are in {click.format_filename(campaign.out)}.")
            campaign.export()
            for cause in campaign.failed_fits:
                say(f"Error: {cause}")
            has_failed = bool(campaign.failed_fits) or any(each.status == "failed" for each in outcomes)
    except RecipeError as error:
        raise click.UsageError(str(error)) from error
    if has_failed:
        click.get_current_context().exit(1)
