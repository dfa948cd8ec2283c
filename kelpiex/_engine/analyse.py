"""Runs several measurements in one read of the frames."""

from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any

import xarray as xr

from kelpiex._engine import registry
from kelpiex._engine.frames import Frames, frames_of
from kelpiex._engine.kind import Kind
from kelpiex._engine.measurement import Analysis, execute, read_later, read_now, require_needs
from kelpiex._util.errors import KelpieError

Options = Mapping[str, Any]


def analyse(
    ds: xr.Dataset,
    analyses: Sequence[str] | None = None,
    *,
    options: Mapping[str, Options] | None = None,
    **keywords: Any,
) -> xr.DataTree:
    """Run several analyses in one read of the files.

    Args:
        ds: A run.
        analyses: The names of the measurements' functions, such as `"dcr"` or `"find_pairs"`; `"drift"`,
            the hitmap by file; and `"quality"`, the verdicts of `kelpiex check`. By default, those of
            hitmap, DCR, cross-talk, code histogram, coincidences and quality that the run and the
            other arguments allow.
        options: Options for one analysis alone, as in `{"find_pairs": {"max_lag": 2}}`.
        **keywords: Each goes to all the analyses that take it, such as the pixel groups `a` and `b` for
            coincidences, or `either`, the partner of a "both" run, for cross-talk.

    Returns:
        A lazy DataTree with one result for each analysis. Its `compute()` is the one read. With an
        analysis that is never lazy, such as `"find_pairs"`, the tree is computed at once.

    Examples:
        >>> run = kx.open_run("demo/raw/dark", program="S0C")
        >>> list(kx.analyse(run).compute())
        ['hitmap', 'dcr', 'quality']
    """
    frames, known = frames_of(ds), registry.analyses()
    own = {name: dict(its) for name, its in (options or {}).items()}
    _require_known("analyse", keywords, [key for kind in known.values() for key in kind.options])
    keywords = {key: value for key, value in keywords.items() if not _is_unset(key, value, known)}
    for name, its in own.items():
        _require_known("options", [name], list(known))
        _require_known(name, its, list(known[name].options))
    given = {name: _shared_with(kind, keywords) | own.get(name, {}) for name, kind in known.items()}
    if analyses is None:
        analyses = _by_default(frames, given, keywords, own)
    names = list(dict.fromkeys([analyses] if isinstance(analyses, str) else analyses))
    if not names or not all(isinstance(name, str) and name in known for name in names):
        raise KelpieError(f"analyses is {names}. Choose from {', '.join(known)}.")

    kinds: dict[str, Kind] = {}
    for name in names:
        step: str | None = name
        while step:
            kinds[step] = known[step]
            step = known[step].follows
    for name, kind in kinds.items():
        require_needs(kind, frames, given[name])
    totals = read_later if all(kind.computation.lazy for kind in kinds.values()) else read_now
    results = execute(frames, {name: Analysis(kind, given[name]) for name, kind in kinds.items()}, totals)
    return xr.DataTree.from_dict({name: results[name] for name in names})


def _require_known(taker: str, names: Any, known: list[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise KelpieError(f"{taker} takes no {unknown[0]!r}. Choose from {', '.join(dict.fromkeys(known))}.")


def _is_unset(keyword: str, value: Any, kinds: Mapping[str, Kind]) -> bool:
    """Tests whether a keyword is to be ignored.

    None leaves an option out, except where an analysis gives None a meaning other than its default.
    """
    defaults = [kind.options[keyword] for kind in kinds.values() if keyword in kind.options]
    return value is None and all(each is None or each is Parameter.empty for each in defaults)


def _shared_with(kind: Kind, keywords: Options) -> dict[str, Any]:
    """Returns the keywords that go to this analysis.

    The window of a histogram is not that of the fit which follows it.
    """
    taken = registry.analyses()[kind.follows].options if kind.follows else {}
    return {key: value for key, value in keywords.items() if key in kind.options and key not in taken}


def _by_default(frames: Frames, given: Mapping[str, Options], keywords: Options, own: Options) -> list[str]:
    names = []
    for name, kind in registry.analyses().items():
        run = frames.situation(given[name], named=False)
        if name in own or (kind.choice.by_default(run) and not kind.computation.needs(run)):
            names.append(name)
    if unused := [key for key in keywords if not any(key in given[name] for name in names)]:
        takers = [kind for kind in registry.analyses().values() if unused[0] in kind.options]
        require_needs(takers[0], frames, given[takers[0].analysis])
        raise KelpieError(
            f"{frames.name}: no analysis that runs by default takes {unused[0]}. "
            f"Name {' or '.join(kind.analysis for kind in takers)} in analyses."
        )
    return names
