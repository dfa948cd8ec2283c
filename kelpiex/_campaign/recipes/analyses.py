"""Decides which analyses a run gets, and with which options, from the recipe and each kind's `Choice`."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, Any

from kelpiex._campaign.inputs import Inputs
from kelpiex._campaign.recipes.choices import Choices
from kelpiex._engine.kind import Kind
from kelpiex._util.errors import KelpieError, first_few

if TYPE_CHECKING:
    from kelpiex._campaign.job import Job

# These keywords mean the same in every analysis that has them.
_COMMON_KEYS = ("calibration", "drop_idle")
GROUPS_FROM = ("", "groups_from")  # among a job's `candidates`, where it belongs to no one analysis


@dataclass(frozen=True)
class Wanted:
    """One analysis of one run. A calibration among its options is a path, and another run an `Other`."""

    kind: Kind
    options: dict[str, Any]
    provider: str = ""  # the analysis whose result gives further keywords
    obstacle: str = ""  # why it cannot be done

    @property
    def others(self) -> list["Other"]:
        return [value for value in self.options.values() if isinstance(value, Other)]


@dataclass(frozen=True)
class Other:
    """Another run of the campaign as an input: the run itself, or its result of `analysis`."""

    job: "Job"
    analysis: str | None
    wanted: dict[str, Wanted]  # for that result, and for the checks whose verdict comes with it
    keyword: str = ""  # if only this is wanted, of the keywords that the result provides


def wanted_for(job: "Job") -> dict[str, Wanted]:
    """The analyses that were asked for or suit the run."""
    kinds, listed = job.inputs.kinds, job.choices.analyses is not None
    named = {each.analysis for kind in job.inputs.named(job.choices) for each in _chain(kind, kinds)}
    wanted: dict[str, Wanted] = {}
    for name, kind in _in_order(kinds):
        options = _options(kind, job.choices)
        search = _search_elsewhere(job, kind, options)
        provider, provided = ("", _provided_by(search)) if search else _provider(kind, options, wanted)
        partner = [kind.choice.partner[0]] if kind.choice.partner else []
        run = job.situation([*options, *provided, *partner], named=name in named)
        followed = wanted.get(kind.follows or "")
        if not kind.choice.suits(run) or (kind.follows and not followed):
            continue
        # A fit comes with the histogram that was asked for. What every run has brings nothing along.
        comes_unasked = not listed or (followed and not followed.kind.choice.required)
        if run.named or kind.choice.required or (comes_unasked and kind.choice.by_default(run)):
            if followed and followed.obstacle:
                if run.named:
                    wanted[name] = Wanted(kind, {}, obstacle=followed.obstacle)
                continue
            try:
                options = _with_others(job, kind, options) | (_groups_from(job, search) if search else {})
                run = run._replace(given=[*options, *provided])
                wanted[name] = Wanted(
                    kind, options, provider, kind.obstacle(run) or _lacking(kind, run.given)
                )
            except KelpieError as error:
                wanted[name] = Wanted(kind, {}, obstacle=" ".join(str(error).splitlines()))
    return {name: wanted[name] for name in kinds if name in wanted}


def _chain(kind: Kind, kinds: dict[str, Kind]) -> list[Kind]:
    """The kind, after all those that it follows."""
    return [*_chain(kinds[kind.follows], kinds), kind] if kind.follows else [kind]


def _in_order(kinds: dict[str, Kind]) -> Iterator[tuple[str, Kind]]:
    """Each comes after the analysis that it follows, and after those that can give it options."""
    order: TopologicalSorter[str] = TopologicalSorter()
    for name, kind in kinds.items():
        providers = (other for other, its in kinds.items() if _can_provide(its, kind))
        order.add(name, *filter(None, [kind.follows]), *providers)
    return ((name, kinds[name]) for name in order.static_order())


def _can_provide(provider: Kind, kind: Kind) -> bool:
    keywords = _provided_by(provider)
    return bool(keywords) and set(keywords) <= kind.choice.recipe_keys.keys()


def _provided_by(kind: Kind) -> tuple[str, ...]:
    return kind.choice.provides[0] if kind.choice.provides else ()


def _options(kind: Kind, choices: Choices) -> dict[str, Any]:
    """The options that the recipe gives an analysis. Its own table overrides the shared keys."""
    keys = {key: key for key in _COMMON_KEYS if key in kind.options} | dict(kind.choice.recipe_keys)
    shared = {word: getattr(choices, key) for word, key in keys.items() if key in choices.model_fields_set}
    options = kind.parsed(shared | choices.options.get(kind.analysis, {}))
    return {
        keyword: value
        for keyword, value in options.items()
        if value is not None and (value or not takes_run(kind, keyword))
    }


def _provider(kind: Kind, options: dict[str, Any], earlier: dict[str, Wanted]) -> tuple[str, tuple[str, ...]]:
    for name, each in earlier.items():
        keywords = _provided_by(each.kind)
        if _can_provide(each.kind, kind) and not each.obstacle and options.keys().isdisjoint(keywords):
            return name, keywords
    return "", ()


def _search_elsewhere(job: "Job", kind: Kind, options: dict[str, Any]) -> Kind | None:
    """The analysis that finds this kind's pixel groups in the run that `groups_from` names."""
    searches = job.inputs.kinds.values() if job.choices.groups_from else ()
    suited = (each for each in searches if _can_provide(each, kind))
    return next((each for each in suited if options.keys().isdisjoint(_provided_by(each))), None)


def _groups_from(job: "Job", search: Kind) -> dict[str, Other]:
    """The search has the options of the run that is searched, so that every taker gets the same groups."""
    found, named = job.candidates[GROUPS_FROM], job.choices.groups_from
    if not found:
        raise KelpieError(f"there is no run {named!r} for groups_from.")
    if len(found) > 1:
        names = first_few([each.result for each in found])
        raise KelpieError(f"groups_from = {named!r} could be any of {names}. Name one of them.")
    other = _other(found[0], found[0], search.analysis)
    return {keyword: replace(other, keyword=keyword) for keyword in _provided_by(search)}


def _lacking(kind: Kind, given: Any) -> str:
    required = [key for key, default in kind.options.items() if default is inspect.Parameter.empty]
    lacking = " and ".join(key for key in required if key not in given)
    return (
        lacking and f"it needs {lacking}. Give that under [defaults.options.{kind.analysis}] in the recipe."
    )


def _with_others(job: "Job", kind: Kind, options: dict[str, Any]) -> dict[str, Any]:
    options = _without_runs(kind, options)
    for (name, keyword), found in job.candidates.items():
        # A dark run that the defaults name for all runs is not its own dark run.
        if name != kind.analysis or any(each.result == job.result for each in found):
            continue
        if not found and (named := job.choices.options.get(name, {}).get(keyword)):
            raise KelpieError(f"there is no run {named!r} for {keyword}.")
        if not found and kind.choice.partner:
            program = kind.choice.partner[1][str(job.program)]
            raise KelpieError(f"the folder holds no {program} run with the same prefix.")
        if len(found) > 1:
            raise KelpieError(
                f"the run for {keyword} could be any of {first_few([each.result for each in found])}. Give "
                f"each its own prefix or folder, and name one as {keyword} under [runs.options.{name}]."
            )
        options[keyword] = _other(job, found[0], kind.choice.takes.get(keyword))
    return options


def _other(job: "Job", other: "Job", analysis: str | None) -> Other:
    """An input run. Its result is made with the options of the run that takes it, so that the two fit."""
    assert other.data_identity  # raises what is wrong with that run
    kinds = job.inputs.kinds
    wanted = {
        name: Wanted(kind, _options(kind, other.choices))
        for name, kind in kinds.items()
        if kind.choice.required
    }
    for kind in _chain(kinds[analysis], kinds) if analysis else ():
        options = _without_runs(kind, _options(kind, job.choices))
        if "drop_idle" in kind.options:  # most frames of a dark run may look idle
            options["drop_idle"] = _options(kind, other.choices).get("drop_idle", False)
        each = Wanted(kind, options)
        wanted[kind.analysis] = replace(each, obstacle=_lacking(kind, each.options))
    return Other(other, analysis, wanted)


def _without_runs(kind: Kind, options: dict[str, Any]) -> dict[str, Any]:
    return {keyword: value for keyword, value in options.items() if not takes_run(kind, keyword)}


@cache
def takes_run(kind: Kind, keyword: str) -> bool:
    """Whether a recipe gives this keyword as the name of a run."""
    parameter = kind.keywords.get(keyword)
    is_dataset = parameter is not None and "Dataset" in str(parameter.annotation)
    return keyword != "calibration" and (is_dataset or keyword in kind.choice.takes)


def option_problems(table: Choices, inputs: Inputs) -> Iterator[str]:
    for name, options in table.options.items():
        if name not in inputs.kinds:
            yield f"[options.{name}]: no such analysis. {_choose(name, list(inputs.kinds))}"
            continue
        kind = inputs.kinds[name]
        for keyword, value in options.items():
            place = f"[options.{name}], {keyword}"
            if keyword not in kind.options:
                yield f"{place}: unknown keyword. {_choose(keyword, list(kind.options))}"
            elif takes_run(kind, keyword) and not isinstance(value, str):
                yield f'{place}: give the name of a run in quotes, such as "dark/DCR_ORT".'
            elif isinstance(kind.options[keyword], bool) and not isinstance(value, bool):
                yield f"{place}: give true or false, not {value!r}."
            else:
                try:
                    kind.parsed({keyword: value})
                except KelpieError as error:
                    yield f"[options.{name}], {error}"


def _choose(word: str, known: list[str]) -> str:
    if close := get_close_matches(word.lower(), known, 1):
        return f"Did you mean {close[0]}?"
    return f"Use {', '.join(known)}." if known else "It has none."
