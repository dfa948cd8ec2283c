"""The figures that compare runs: scans, and results side by side."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import pandas as pd
import xarray as xr

from kelpiex._engine.kind import View
from kelpiex._plot.scan import curves_of, scanned
from kelpiex._report.entries import Entry
from kelpiex._report.images import WIDE, Picture, picture
from kelpiex._report.table import headlines_of
from kelpiex._results.catalog_layout import COLUMNS
from kelpiex._results.summary import IS_DARK
from kelpiex._style.style import capitalised

MOST_PICTURES = 24  # of each sort
_MOST_SIDE_BY_SIDE = 4


class AcrossRuns:
    """Draws the figures that compare runs. A scan is drawn again only when its points have changed."""

    def __init__(self) -> None:
        self._drawn: dict[str, Picture] = {}

    def pictures(self, entries: Sequence[Entry]) -> tuple[list[Picture], int]:
        """With the number of those for which there is no room."""
        scans, sets = list(_scans(entries)), list(_side_by_side(entries))
        earlier, self._drawn = self._drawn, {}
        for caption, remark, runs, x, y in scans[:MOST_PICTURES]:
            key = caption + runs.to_csv()
            scan = earlier.get(key) or picture(caption, runs, width=WIDE, x=x, y=y)
            self._drawn[key] = scan._replace(remark=remark)
        for caption, results in sets[:MOST_PICTURES]:
            key = caption + repr([result.to_dict() for result in results])
            self._drawn[key] = earlier.get(key) or picture(caption, results, width=WIDE)
        return list(self._drawn.values()), len(scans[MOST_PICTURES:] + sets[MOST_PICTURES:])


def _scans(entries: Sequence[Entry]) -> Iterator[tuple[str, str, pd.DataFrame, str, str]]:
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
            {name: each for name, each in entry.scan.items() if name not in (IS_DARK, y, f"{y}_error")}
            | {**entry.summary.settings, "verdict": entry.verdict}
            | {y: value.value, f"{y}_error": value.error or math.nan}
            for entry, value in shown
        )
        qualifiers = Counter(value.qualifier for _, value in shown if value.qualifier)
        remarks = [f'{n:,} of {len(shown):,} values are marked "{word}".' for word, n in qualifiers.items()]
        runs.attrs["headlines"] = dict.fromkeys((y, f"{y}_error"), headline.column._asdict())
        settings = scanned(runs)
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
                yield (
                    f"{capitalised(headline.column.long_name)} against {against}",
                    " ".join(filter(None, [headline.meaning, *remarks])),
                    runs,
                    x,
                    y,
                )


def _side_by_side(entries: Sequence[Entry]) -> Iterator[tuple[str, list[xr.Dataset]]]:
    sets: dict[tuple[View, str], list[xr.Dataset]] = defaultdict(list)
    for entry in entries:
        for kind, result in entry.scalars:
            if kind.display.together and entry.verdict != "fail":
                sets[kind.display.together, str(PurePosixPath(entry.key).parent)].append(result)
    for (view, folder), results in sets.items():
        if 1 < len(results) <= _MOST_SIDE_BY_SIDE:
            yield view.caption + (f": {folder}" if folder != "." else ""), results
