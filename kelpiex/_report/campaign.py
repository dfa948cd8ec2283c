"""What the page says across runs: failures and scans from the catalogue, and cross-talk by direction."""

from collections import defaultdict
from pathlib import PurePosixPath

import pandas as pd
import xarray as xr

from kelpiex._layout.catalog import COLUMNS, LIST_COLUMNS
from kelpiex._plot.scan import FIGURES, scanned
from kelpiex._plot.style import capitalised
from kelpiex._report.entries import Entry, entry_name
from kelpiex._report.images import Picture, picture

_MOST_PICTURES = 12  # of each sort
_MOST_BARS = 4


def add_catalog(
    runs: pd.DataFrame, folder: PurePosixPath, entries: dict[str, Entry], problems: dict[str, str]
) -> None:
    """`folder` is the catalogue's. It and the keys are relative to the folder of the report."""
    variables = [name for name in runs if name not in COLUMNS and name not in LIST_COLUMNS]
    for row in runs.drop(columns=list(LIST_COLUMNS)).to_dict("records"):
        key = str(folder / row["result"])
        given = {str(name): value for name, value in row.items() if pd.notna(value) and value != ""}
        if row["status"] == "failed":
            entry = entries.setdefault(key, Entry(entry_name(key)))
            if entry.pictures:
                entry.notes.insert(0, "The checks and figures here are those of an earlier result.")
            entry.verdict, entry.error, entry.values = "failed", row["error"], given
        elif key not in entries:
            problems.setdefault(
                key, f"The catalogue lists {key}, but it is not there. Run kelpiex reprocess again."
            )
            continue
        entries[key].scan = {name: given[name] for name in variables if name in given}
        entries[key].unlisted = False


def scan_pictures(runs: pd.DataFrame) -> list[Picture]:
    """Each headline figure against each setting that varies among runs of one program."""
    pictures: list[Picture] = []
    for y in FIGURES:
        drawn: list[pd.Series] = []
        for x in sorted(scanned(runs), key=lambda name: name not in COLUMNS):
            chosen = runs[runs[x].notna() & runs[y].notna()]
            # Where folders hold whole scans, the other folders' runs are not part of them.
            for keys in (["program", "folder"], ["program"]):
                if (varies := chosen.groupby(keys)[x].transform("nunique") > 1).any():
                    break
            chosen = chosen[varies]
            # The bias is often there twice: from the metadata, and from the names.
            if (
                chosen.empty
                or any(chosen[x].equals(each) for each in drawn)
                or len(pictures) == _MOST_PICTURES
            ):
                continue
            drawn.append(chosen[x])
            caption = (
                f"{capitalised(COLUMNS[y].long_name)} against {COLUMNS[x].long_name if x in COLUMNS else x}"
            )
            pictures.append(picture(caption, chosen, x=x, y=y))
    return pictures


def direction_pictures(entries: dict[str, Entry]) -> list[Picture]:
    by_folder: dict[str, list[xr.Dataset]] = defaultdict(list)
    for key, entry in entries.items():
        if entry.verdict != "failed":
            by_folder[str(PurePosixPath(key).parent)] += entry.crosstalk
    sets = [(folder, results) for folder, results in by_folder.items() if 1 < len(results) <= _MOST_BARS]
    return [
        picture("Cross-talk by direction" + (f": {folder}" if folder != "." else ""), results)
        for folder, results in sets[:_MOST_PICTURES]
    ]
