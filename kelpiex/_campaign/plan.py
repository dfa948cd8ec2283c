"""From a folder, a recipe and flags to one job for each run. No frames are analysed here."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, reduce
from operator import attrgetter
from pathlib import Path

from kelpiex._camera.names import NO_INDEX, Name, fold_case, matches
from kelpiex._camera.settings import Options, is_close
from kelpiex._campaign.inputs import Inputs
from kelpiex._campaign.job import Job
from kelpiex._campaign.recipes.analyses import GROUPS_FROM, option_problems, takes_run
from kelpiex._campaign.recipes.choices import Choices, Recipe
from kelpiex._campaign.recipes.patterns import scan_in
from kelpiex._results.catalog_layout import FILENAME
from kelpiex._runs.listing import Listing, list_folder, list_tree
from kelpiex._runs.source import pick
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.paths import absolute


class RecipeError(KelpieError):
    """The recipe or the flags do not fit the campaign: a mistake of usage, not one in the data."""


def plan(
    root: Path,
    recipe: Recipe,
    flags: Choices,
    wanted: Options,
    inputs: Inputs | None = None,
    folder: str | None = None,
) -> list[Job]:
    """`wanted` picks runs by program and prefix. Names and partners do not depend on it.

    Whoever plans again and again passes the same `inputs`, which are then read once, and may ask for
    one `folder` of the tree. While runs are `growing`, the recipe may speak of some that are yet to come.
    """
    root, inputs = Path(absolute(root)), inputs or Inputs()
    try:
        for choices in (recipe.defaults, *recipe.runs, flags):
            inputs.read(recipe.defaults.overridden_by(choices))
    except KelpieError as error:
        raise RecipeError(str(error)) from error
    _refuse([line for table in (recipe.defaults, *recipe.runs) for line in option_problems(table, inputs)])

    jobs = [
        Job(name, listing, choices, replace(choices.opening(wanted.program), growing=wanted.growing), inputs)
        for name, listing, choices in _runs(root, folder, recipe, flags, wanted)
    ]
    if not jobs and not wanted.growing:
        raise KelpieError(f"{root} holds no raw .bin files, nor do the folders below it. Check the path.")
    if not wanted.growing:
        _require_fit(recipe, jobs)
    _require_groups(jobs)
    _name_results(jobs)
    _find_named_runs(jobs, growing=wanted.growing)
    jobs = [job for job in jobs if not job.choices.skip]
    _find_partners(jobs, inputs)
    for other in {other for job in jobs for found in job.candidates.values() for other in found}:
        other.is_input = True
    if not wanted.growing:
        _require_options_used(recipe, flags, jobs, inputs)

    picked = [job for job in jobs if pick([job.listing], wanted)]
    if not picked and not wanted.growing:
        raise RecipeError(f"--program, --prefix and skip leave none of the runs in {root}. See kelpiex ls.")
    return picked


def _runs(
    root: Path, folder: str | None, recipe: Recipe, flags: Choices, wanted: Options
) -> Iterator[tuple[str, Listing, Choices]]:
    """Settings decide which files are one run, so a folder is listed again under those of a rule."""
    general = _grouping(recipe.defaults.overridden_by(flags), wanted)
    listed_with = cache(list_folder)
    taken: set[str] = set()
    for first in list_folder(folder, general) if folder else list_tree(str(root), general):
        name = Path(os.path.relpath(first.folder, root), first.stem or "run").as_posix()
        rules = [rule for rule in recipe.runs if matches(rule.match, name)]
        choices = reduce(Choices.overridden_by, [*rules, flags], recipe.defaults)
        own = _grouping(choices, wanted)
        paths = {entry.file.path for entry in first.entries}
        for listing in [first] if own == general else listed_with(first.folder, own):
            if any(e.file.path in paths and e.file.path not in taken for e in listing.entries):
                taken.update(entry.file.path for entry in listing.entries)
                yield name, listing, choices


def _grouping(choices: Choices, wanted: Options) -> Options:
    return replace(choices.opening(), read_as=None, salvage=False, growing=wanted.growing)


def _require_fit(recipe: Recipe, jobs: list[Job]) -> None:
    names = list(dict.fromkeys(job.name for job in jobs))
    problems = []
    for table in (recipe.defaults, *recipe.runs):
        pattern = getattr(table, "match", "*")
        matched = [name for name in names if matches(pattern, name)]
        if not matched:
            like = first_few(get_close_matches(pattern, names, 3, 0))
            problems.append(f"The recipe's match = {pattern!r} matches no run. Runs have names like {like}.")
        elif table.scan_from_name and not any(scan_in(name, table.scan_from_name)[0] for name in matched):
            problems.append(
                f"The recipe's scan_from_name = {table.scan_from_name!r} fits none of "
                f"{first_few(matched, 3)}. {scan_in(matched[0], table.scan_from_name)[1][0]}"
            )
    _refuse(problems)


def _require_groups(jobs: list[Job]) -> None:
    problems = []
    for job in jobs:
        a, b = job.choices.a, job.choices.b
        if job.choices.groups_from and (a or b):
            problems.append("The pixel groups are given twice. Give either a and b, or groups_from.")
        elif (a is None) != (b is None):
            problems.append("Coincidences need both groups of pixels. Give a and b (--a and --b).")
        elif a and b and job.choices.pairing == "all" and (shared := set(a) & set(b)):
            problems.append(f"Both a and b hold {first_few(sorted(shared))}. Leave each out of one group.")
        elif a and b and job.choices.pairing == "one_to_one" and len(a) != len(b):
            problems.append(f"a has {len(a)} pixels and b has {len(b)}. one_to_one needs as many in each.")
    _refuse(problems)


def _refuse(problems: list[str]) -> None:
    if problems:
        raise RecipeError("\n".join(dict.fromkeys(problems)))


def _name_results(jobs: list[Job]) -> None:
    """Names stay distinct on a file system that ignores case."""
    stems = [
        (job.folder / Name(job.listing.prefix, job.listing.program or job.program, NO_INDEX).stem).as_posix()
        if job.listing.stem or job.program
        else job.name
        for job in jobs
    ]
    sharing = Counter(map(fold_case, stems))
    used = Counter([FILENAME.removesuffix(".h5")])
    for job, stem in zip(jobs, stems, strict=True):
        if sharing[fold_case(stem)] > 1 and job.listing.first_index != NO_INDEX:
            stem += f"_{job.listing.first_index}"
        used[fold_case(stem)] += 1
        count = used[fold_case(stem)]
        job.result = f"{stem}.h5" if count == 1 else f"{stem}-{count}.h5"


def _find_partners(jobs: list[Job], inputs: Inputs) -> None:
    by_name = defaultdict(list)
    for job in jobs:
        by_name[job.listing.folder, fold_case(job.listing.prefix), job.program].append(job)
    for name, kind in inputs.kinds.items():
        keyword, programs = kind.choice.partner or ("", {})
        for job in jobs:
            if job.program in programs:
                found = by_name[job.listing.folder, fold_case(job.listing.prefix), programs[str(job.program)]]
                for setting in ("bias_voltage_v", "shutter_s"):
                    own = getattr(job.listing.settings, setting)
                    found = [e for e in found if is_close(getattr(e.listing.settings, setting), own)] or found
                for trait in map(attrgetter, ("setup.chip_config", "firmware", "is_left_over")):
                    found = [each for each in found if trait(each.listing) == trait(job.listing)] or found
                job.candidates.setdefault((name, keyword), found)


def _find_named_runs(jobs: list[Job], *, growing: bool) -> None:
    """Of several runs that a name matches, those in the job's own folder count."""
    matching = cache(lambda pattern: [job for job in jobs if matches(pattern, job.name)])
    for job in jobs:
        named = {GROUPS_FROM: job.choices.groups_from} | {
            (name, keyword): pattern
            for name, options in job.choices.options.items()
            for keyword, pattern in options.items()
            if takes_run(job.inputs.kinds[name], keyword)
        }
        for (name, keyword), pattern in named.items():
            if not pattern:
                continue
            if not (found := matching(pattern)) and not growing:
                like = first_few(get_close_matches(pattern, [each.name for each in jobs], 3, 0))
                place = f"[options.{name}], {keyword}" if name else keyword
                raise RecipeError(f"{place}: {pattern!r} matches no run. Runs have names like {like}.")
            beside = [each for each in found if each.folder == job.folder]
            job.candidates[name, keyword] = beside or found


def _require_options_used(recipe: Recipe, flags: Choices, jobs: list[Job], inputs: Inputs) -> None:
    """Options do not switch an analysis on. `--analyses` may well leave some unused."""
    unused = {name for table in (recipe.defaults, *recipe.runs) for name in table.options}
    unused -= {kind.analysis for table in (recipe.defaults, *recipe.runs) for kind in inputs.named(table)}
    for job in jobs:
        if not unused or flags.analyses is not None:
            return
        try:
            unused -= job.wanted.keys() | {other.analysis for other in job.others}
        except KelpieError:
            return  # a run that cannot be opened may be the one that they are for
    if unused and jobs:
        name = min(unused)
        raise RecipeError(f"The recipe has options for {name}, but no run gets it. Name {name} in analyses.")
