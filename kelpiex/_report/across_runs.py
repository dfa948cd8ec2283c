"""The figures that compare runs: scans, and results side by side."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pandas as pd

from kelpiex._engine.registry import KINDS
from kelpiex._plot.scan import curves_of, scanned
from kelpiex._report.cache import Cache
from kelpiex._report.entries import Entry
from kelpiex._report.images import WIDE, Picture, picture, python_line
from kelpiex._report.table import headlines_of
from kelpiex._results.catalog_layout import COLUMNS
from kelpiex._results.headlines import Value
from kelpiex._results.results import read_results
from kelpiex._results.summary import IS_DARK
from kelpiex._style.style import capitalised

MOST_PICTURES = 24  # of each sort
_MOST_SIDE_BY_SIDE = 4
_CALIBRATED = "calibrated:"  # no recipe can name it


class _Wanted(NamedTuple):
    caption: str
    entries: list[Entry]
    key: Any  # all that the figure depends on
    draw: Callable[[], Picture]
    code: str
    remark: str = ""


def across_runs(entries: Sequence[Entry], folder: Path, cache: Cache) -> tuple[list[Picture], int]:
    """The figures, and the number of those for which there is no room."""
    scans, sets = list(_scans(entries, folder)), list(_side_by_side(entries))
    pictures = []
    for each in scans[:MOST_PICTURES] + sets[:MOST_PICTURES]:
        sources = {Path(entry.path): entry.stamp for entry in each.entries}
        drawn = cache.get([each.caption, each.key], sources, Picture, each.draw)
        pictures.append(drawn._replace(code=each.code, remark=each.remark))
    return pictures, len(scans) + len(sets) - len(pictures)


def _scans(entries: Sequence[Entry], folder: Path) -> Iterator[_Wanted]:
    """Each scanned headline against each setting that varies along a curve. No run is left out."""
    for y, headline in headlines_of(entries).items():
        if not headline.column.scanned:
            continue
        shown = [
            (entry, value)
            for entry in entries
            if (value := entry.summary.values.get(y))
            and value.number is not None
            and value.units == headline.units
        ]
        runs = pd.DataFrame(
            # A calibration changes what is measured, so its runs have a curve of their own.
            {_CALIBRATED: "yes" if value.calibrated else "no"}
            | {name: each for name, each in entry.scan.items() if name not in (IS_DARK, y, f"{y}_error")}
            | {**entry.summary.settings, "verdict": entry.verdict}
            | {y: value.value, f"{y}_error": value.error or math.nan}
            for entry, value in shown
        )
        runs.attrs["headlines"] = dict.fromkeys((y, f"{y}_error"), headline.column._asdict())
        settings = [name for name in scanned(runs) if name != _CALIBRATED]
        # Boards and such name the curves, unless no number varies.
        numeric = [name for name in settings if pd.api.types.is_numeric_dtype(runs[name])]
        drawn: list[str] = []
        for x in sorted(numeric or settings, key=lambda name: -runs[name].count()):
            given = runs[runs[x].notna()]
            # The bias is often there twice: from the metadata, and from the names.
            if any(given[x].equals(given[other]) for other in drawn):
                continue
            if any(curve.runs[x].nunique() > 1 for curve in curves_of(given, x, y)):
                drawn.append(x)
                against = COLUMNS[x].long_name if x in COLUMNS else x
                qualifiers = Counter(filter(None, (shown[row][1].qualifier for row in given.index)))
                remarks = [
                    f'{n:,} of {len(given):,} values are marked "{word}".' for word, n in qualifiers.items()
                ]
                caption = f"{capitalised(headline.column.long_name)} against {against}"
                yield _Wanted(
                    caption,
                    [entry for entry, _ in shown],
                    [runs.to_csv(), runs.attrs, x],
                    partial(picture, caption, runs, width=WIDE, x=x, y=y),
                    _scan_code(shown, folder, x, y, entries),
                    " ".join(filter(None, [headline.meaning, *remarks])),
                )


def _scan_code(
    shown: list[tuple[Entry, Value]], folder: Path, x: str, y: str, entries: Sequence[Entry]
) -> str:
    """From the catalogue if it has these runs and no others. Files of `kx.save` are in none."""
    catalog = shown[0][0].catalog
    n_listed = sum(entry.catalog == catalog and y in entry.summary.values for entry in entries)
    if catalog and n_listed == len(shown) and all(entry.catalog == catalog for entry, _ in shown):
        rows = f"kx.load_catalog({str(folder / catalog)!r}).query(\"status == 'done'\")"
        return python_line(f"{rows}.dropna(subset=[{y!r}])", x=x, y=y)
    groups = [(entry.path, value.group) for entry, value in shown]
    return f"import kelpiex as kx; data = [kx.load(path)[group] for path, group in {groups!r}]"


def _side_by_side(entries: Sequence[Entry]) -> Iterator[_Wanted]:
    sets: dict[tuple[str, str], list[tuple[Entry, str]]] = defaultdict(list)
    for entry in entries:
        for kind, group in entry.together if entry.verdict != "fail" else ():
            sets[kind, str(PurePosixPath(entry.key).parent)].append((entry, group))
    for (kind, folder), members in sets.items():
        if 1 < len(members) <= _MOST_SIDE_BY_SIDE and (view := KINDS[kind].display.together):
            caption = view.caption + (f": {folder}" if folder != "." else "")
            groups = [(entry.path, group) for entry, group in members]
            yield _Wanted(
                caption,
                [entry for entry, _ in members],
                [(entry.content, group) for entry, group in members],
                partial(_together, caption, groups),
                python_line(f"[kx.load(path)[group] for path, group in {groups!r}]"),
            )


def _together(caption: str, groups: list[tuple[str, str]]) -> Picture:
    return picture(caption, [read_results(path)[1][group] for path, group in groups], width=WIDE)
