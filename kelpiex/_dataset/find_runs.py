"""Lists the runs below a folder as a table."""

import os
from typing import Any

import pandas as pd

from kelpiex._camera.settings import Options, Settings
from kelpiex._runs.listing import Listing, list_tree
from kelpiex._runs.run import resolve
from kelpiex._util.errors import KelpieError

_RECORDED = [name for name in Settings._fields if name != "time_reversed"]
_STATED = ("program", *_RECORDED)
_COLUMNS = (
    "folder",
    "prefix",
    "program",
    "first_index",
    "n_files",
    "n_frames",
    "size_bytes",
    *_RECORDED,
    "start_time",
    "run_id",
    *(f"{name}_source" for name in _STATED),
    "notes",
    "error",
    "paths",
    "chip_config",
    "firmware",
)


def find_runs(root: str | os.PathLike[str]) -> pd.DataFrame:
    """List every run in a folder and the folders below it.

    Args:
        root: The folder to search.

    Returns:
        One row a run, which `open_run` accepts: its `folder`, `prefix`, `program`, `n_files`,
        `n_frames` and `size_bytes`; each setting with its `..._source`; `notes` on what would be
        skipped or assumed; the `error` that opening it would raise, if any; its `paths`; and
        its `chip_config` and `firmware` where they are not the usual ones.

    Examples:
        >>> runs = kx.find_runs("demo/raw/dark")
        >>> runs.program.tolist()
        ['S0C', 'S1C', 'S2C', 'S3C']
    """
    rows = [_row(listing) for listing in list_tree(os.fspath(root), Options())]
    whole = dict.fromkeys(("n_frames", "nframes", "run_number", "chip_config"), "Int64")
    real = {name: "float64" for name in _RECORDED if name not in whole}
    table = pd.DataFrame(rows, columns=list(_COLUMNS), dtype=object)
    return table.astype(whole | real | dict.fromkeys(("first_index", "n_files", "size_bytes"), "int64"))


def _row(listing: Listing) -> dict[str, Any]:
    row: dict[str, Any] = dict.fromkeys(_COLUMNS, "") | listing.settings._asdict()
    row |= {
        "folder": listing.folder,
        "prefix": listing.prefix,
        "program": listing.program_under(Options()) or "",
        "first_index": listing.first_index,
        "n_files": len(listing.entries),
        "n_frames": None,
        "size_bytes": sum(entry.file.size for entry in listing.entries),
        "start_time": pd.NaT,
        "paths": tuple(entry.file.path for entry in listing.entries),
        "chip_config": listing.setup.chip_config if listing.setup.chip_changes else None,
        "firmware": listing.firmware,
    }
    try:
        run = resolve(listing, Options(salvage=True), test_archives=False)
    except KelpieError as error:
        return row | {"error": str(error)}
    return row | {
        "n_frames": run.n_frames,
        "nframes": run.settings.nframes,
        "start_time": pd.Timestamp(run.start_time, unit="s", tz="UTC") if run.start_time else pd.NaT,
        "run_id": run.run_id,
        **{f"{name}_source": source for name, source in run.sources.items()},
        "notes": "\n".join(note.text for note in run.notes if not note.damage),
        "error": "\n".join(note.damage for note in run.notes if note.damage),
    }
