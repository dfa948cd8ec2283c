"""`kelpiex reprocess`."""

import re
import sys
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kelpiex._cli.options import Seconds, run_options, salvage_option, usage_errors
from kelpiex._cli.table import print_table
from kelpiex._interrupts import signals_as_ctrl_c

if TYPE_CHECKING:
    from kelpiex._campaign.job import Job
    from kelpiex._campaign.reprocess import StartEngine
    from kelpiex._campaign.workers.batch_jobs import BatchJobs

SYSTEMS = ("slurm", "pbs", "sge", "lsf")
_BLOCK = re.compile(r"([0-9]{1,2})(?:-([0-9]{1,2}))?,([0-9]{1,2})(?:-([0-9]{1,2}))?")
# The flags of `run_options` whose key in a recipe has another name.
_KEYS = {"shutter_s": "shutter", "frame_period_s": "frame_period", "clock_period_s": "clock"}
_FILE = click.Path(exists=True, dir_okay=False)


def _pixels(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> Any:
    pixels: list[tuple[int, int]] = []
    for word in re.findall(r"[^\s;]+", re.sub(r"\s*,\s*", ",", " ".join(texts))):
        ends = _BLOCK.fullmatch(word)
        spans = [range(int(ends[i]), int(ends[i + 1] or ends[i]) + 1) for i in (1, 3)] if ends else []
        if not spans or not all(spans):
            raise click.BadParameter(f"{word!r} is no pixel. Write ROW,COL as 8,9, or a block as 8-9,20-22.")
        pixels += product(spans[0], spans[1])
    return list(dict.fromkeys(pixels)) if texts else None


def _names(ctx: click.Context, param: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()


@click.command()
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="For results.")
@click.option("--recipe", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="In TOML.")
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@click.option("--force", is_flag=True, help="Redo runs that are up to date too.")
@click.option("--csv", type=click.Path(dir_okay=False, path_type=Path), help="Export the catalogue here.")
@click.option("--compress", is_flag=True, help="Compress the results; histograms shrink a great deal.")
@run_options
@salvage_option
@click.option("--drop-idle", is_flag=True, help="Leave idle frames out of the live time.")
@click.option("--mask", type=_FILE, help="The acquisition program's JSON mask.")
@click.option(
    "--analyses", callback=_names, metavar="NAMES", help="Such as dcr,drift. Default: all that suit."
)
@click.option("--a", multiple=True, callback=_pixels, metavar="PIXELS", help='Group A, as "8,8 8,9".')
@click.option(
    "--b", multiple=True, callback=_pixels, metavar="PIXELS", help="Group B; 21-23,21-23 is a block."
)
@click.option("--find-pairs", is_flag=True, help="Search all pixel pairs for the two groups.")
@click.option("--calibration", type=_FILE, help="A TDC calibration, for coincidences.")
@click.option("--window", type=Seconds(), help="The largest time difference to keep, such as 20ns.")
@click.option("--bin", type=Seconds(), help="The width of a bin of time differences.")
@click.option("--wrap", is_flag=True, help="Take time differences modulo the clock period.")
@click.option("--workers", type=click.IntRange(1, 1024), metavar="N", help="Use N local processes.")
@click.option("--scheduler", metavar="ADDRESS", help="Use a running Dask scheduler.")
@click.option("--cluster", type=click.Choice(SYSTEMS, False), help="Submit workers to a batch system.")
@click.option("--jobs", type=click.IntRange(1, 10_000), metavar="N", help="How many jobs --cluster submits.")
@click.option("--wait", type=Seconds(), help="How long to do without workers: 60s, or 1800s with --cluster.")
def reprocess(
    root: Path,
    out: Path,
    recipe: Path | None,
    dry_run: bool,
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
      kelpiex reprocess raw --out results --recipe recipe.toml --cluster slurm --jobs 10
    """
    from kelpiex._campaign.plan import RecipeError, plan
    from kelpiex._campaign.recipes.choices import Recipe
    from kelpiex._campaign.recipes.recipe import choices_of_flags, read_recipe
    from kelpiex._raw.settings import Options
    from kelpiex._store.catalog import require_own_csv

    out, csv = out.expanduser(), csv and csv.expanduser()
    where = {name: flags.pop(name) for name in ("workers", "scheduler", "cluster", "jobs", "wait")}
    flags["salvage"] = errors == "salvage"
    given = {_KEYS.get(key, key): v for key, v in flags.items() if v is not False or key == "header"}
    with usage_errors():
        wanted = Options.of(program=program, prefix=prefix)
        choices = choices_of_flags(given)
        document = read_recipe(recipe) if recipe else Recipe()
        start = _engine(document.cluster, out, **where)
        if csv:
            require_own_csv(csv)
    try:
        jobs = plan(root, document, choices, wanted)
    except RecipeError as error:
        raise click.UsageError(str(error)) from error
    all_well = _print_plan(jobs, out, force) if dry_run else _run(jobs, out, start, force, csv)
    if not all_well:
        click.get_current_context().exit(1)


def _engine(
    batch: "BatchJobs",
    out: Path,
    workers: int | None,
    scheduler: str | None,
    cluster: str | None,
    jobs: int | None,
    wait: float | None,
) -> "StartEngine":
    if sum(each is not None for each in (workers, scheduler, cluster)) > 1:
        raise click.UsageError("Give only one of --workers, --scheduler and --cluster.")
    if scheduler is not None and not re.fullmatch(r"(\w+://)?\S+:[0-9]{1,5}", scheduler):
        raise click.UsageError(f"--scheduler is {scheduler!r}. Give an address such as tcp://HOST:8786.")
    if jobs and not cluster:
        raise click.UsageError("--jobs counts the jobs of --cluster. For local processes, use --workers.")
    if workers is None and scheduler is None and cluster is None:
        from kelpiex._campaign.workers.engine import threads

        return lambda samples: threads()

    from kelpiex._campaign.workers import batch_system, clusters

    if cluster:
        batch = batch.model_copy(update={"jobs": jobs or batch.jobs})
        source = batch_system.batch_system(cluster, batch, out / "logs")
    else:
        source = clusters.local_processes(workers) if workers else clusters.running_scheduler(str(scheduler))
    return partial(clusters.connected, source, wait_s=source.wait_s if wait is None else wait, say=_say)


def _print_plan(jobs: "list[Job]", out: Path, force: bool) -> bool:
    from kelpiex._campaign.reprocess import dry_run
    from kelpiex._campaign.tables import PLAN_COLUMNS, plan_cells

    steps = dry_run(jobs, out, force=force, say=_say)
    for job, action, _ in steps:
        notes = [] if action == "fail" else [note.text for note in job.run.notes] + job.skipped
        for note in notes + job.scan_notes:
            _say(f"Warning: {job.result.removesuffix('.h5')}: {note}")
    print_table(PLAN_COLUMNS, map(plan_cells, steps))
    return all(step.action != "fail" for step in steps)


def _run(jobs: "list[Job]", out: Path, start: "StartEngine", force: bool, csv: Path | None) -> bool:
    from kelpiex._campaign import reprocess as campaign
    from kelpiex._campaign.tables import OUTCOME_COLUMNS, outcome_cells, tally
    from kelpiex._store.catalog import load_catalog, write_csv

    with signals_as_ctrl_c():
        outcomes = campaign.reprocess(jobs, out, start, force=force, say=_say)
    print_table(OUTCOME_COLUMNS, map(outcome_cells, outcomes))
    click.echo(f"{tally(outcomes)} Results are in {click.format_filename(out)}.")
    if csv:
        write_csv(csv, load_catalog(out))
    return all(outcome.status != "failed" for outcome in outcomes)


def _say(text: str) -> None:
    """On stderr, above any progress bar. A file's name is no escape code for the terminal."""
    from tqdm import tqdm

    tqdm.write("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text), sys.stderr)
