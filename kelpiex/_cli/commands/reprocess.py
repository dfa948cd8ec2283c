"""`kelpiex reprocess`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from kelpiex._cli.workers import say, worker_options, workers_of

if TYPE_CHECKING:
    from kelpiex._campaign.job import Job
    from kelpiex._campaign.reprocess import StartWorkers

# The flags of `run_options` whose key in a recipe has another name.
_KEYS = {"shutter_s": "shutter", "frame_period_s": "frame_period", "clock_period_s": "clock"}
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
def reprocess(
    root: Path,
    out: Path,
    recipe: Path | None,
    dry_run: bool,
    watch: bool,
    force: bool,
    csv: Path | None,
    program: str | None,
    prefix: str | None,
    errors: str,
    **flags: Any,
) -> None:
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
    from kelpiex._camera.settings import Options
    from kelpiex._campaign.plan import RecipeError, plan
    from kelpiex._campaign.recipes.choices import Recipe
    from kelpiex._campaign.recipes.recipe import choices_of_flags, read_recipe
    from kelpiex._results.catalog import require_own_csv

    out, csv = out.expanduser(), csv and csv.expanduser()
    flags |= {"salvage": errors == "salvage", "mask": list(flags["mask"]) or None}
    if watch and (dry_run or flags["workers"] or flags["scheduler"] or flags["cluster"]):
        raise click.UsageError(
            "--watch does not go with --dry-run, --workers, --scheduler or --cluster. Leave it out."
        )
    with usage_errors():
        wanted = Options.of(program=program, prefix=prefix, growing=watch)
        document = read_recipe(recipe) if recipe else Recipe()
        start = workers_of(document.cluster, out, flags)
        given = {_KEYS.get(key, key): v for key, v in flags.items() if v is not False or key == "header"}
        choices = choices_of_flags(given, recipe)
        if csv:
            require_own_csv(csv)
    try:
        if watch:
            from kelpiex._campaign.watch.follower import Watched
            from kelpiex._campaign.watch.watch import watch_tree

            watch_tree(Watched(root, document, choices, wanted), out, force=force, csv=csv, say=say)
        jobs = partial(plan, root, document, choices, wanted)
        all_well = _print_plan(jobs(), out, force) if dry_run else _run(jobs, out, start, force, csv)
    except RecipeError as error:
        raise click.UsageError(str(error)) from error
    if not all_well:
        click.get_current_context().exit(1)


def _print_plan(jobs: "list[Job]", out: Path, force: bool) -> bool:
    from kelpiex._campaign.messages import Messages
    from kelpiex._campaign.reprocess import dry_run
    from kelpiex._campaign.tables import PLAN_COLUMNS, plan_cells

    steps = dry_run(jobs, out, force=force, say=say)
    messages = Messages(say)
    for job, action, _ in steps:
        notes = [] if action == "fail" else [note.text for note in job.run.notes] + job.skipped
        for note in notes + job.scan_notes:
            messages.tell(job.result, note)
    messages.close()
    print_table(PLAN_COLUMNS, map(plan_cells, steps))
    return all(step.action != "fail" for step in steps)


def _run(
    plan: "Callable[[], list[Job]]", out: Path, start: "StartWorkers", force: bool, csv: Path | None
) -> bool:
    from kelpiex._campaign import reprocess as campaign
    from kelpiex._campaign.tables import OUTCOME_COLUMNS, outcome_cells, tally
    from kelpiex._results.catalog import load_catalog, write_csv

    outcomes = campaign.reprocess(plan, out, start, force=force, say=say)
    print_table(OUTCOME_COLUMNS, map(outcome_cells, outcomes))
    click.echo(f"{tally(outcomes)} Results are in {click.format_filename(out)}.")
    if csv:
        write_csv(csv, load_catalog(out))
    return all(outcome.status != "failed" for outcome in outcomes)
