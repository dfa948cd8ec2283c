"""Finds the results of a folder, and publishes the page."""

import base64
import hashlib
import os
import re
from collections import Counter
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path, PurePosixPath

import jinja2
import pandas as pd

from kelpiex._errors import KelpieError, warn
from kelpiex._layout.catalog import CATALOG
from kelpiex._layout.spec import storable_text
from kelpiex._progress import progress_bar
from kelpiex._report.campaign import add_catalog, direction_pictures, scan_pictures
from kelpiex._report.entries import Entry, entry_name, read_entry
from kelpiex._report.images import HEIGHT, WIDTH, Picture
from kelpiex._report.table import columns_of
from kelpiex._store.catalog import load_catalog
from kelpiex._store.publish import publishing
from kelpiex._store.reader import open_file
from kelpiex._version import __version__

REPORT_NAME = "report.html"
# How page.html starts, and so how we know a page that we may replace.
_OUR_START = b'<!DOCTYPE html><html lang="en"><head><meta name="generator" content="kelpiex report">'


def write_report(results_dir: Path, *, out: Path | None = None) -> Path:
    """Writes `out`, by default report.html in the folder. Each file that is left out gives a warning."""
    folder = Path(results_dir).expanduser()
    path = folder / REPORT_NAME if out is None else Path(out).expanduser()
    _is_ours(path)  # before the long work
    paths, problems = _find(folder)
    entries: dict[str, Entry] = {}
    catalogs: dict[str, pd.DataFrame] = {}
    with progress_bar("Drawing", len(paths), "file") as bar:
        for each in paths:
            relative = storable_text(each.relative_to(folder).as_posix())  # as the catalogue spells it
            try:
                with open_file(each) as (_, format):
                    is_catalog = format is CATALOG
                if is_catalog:
                    catalogs[relative] = load_catalog(each)
                else:
                    entries[relative] = read_entry(each, entry_name(relative))
            except KelpieError as error:
                problems[relative] = str(error)
            bar.update()
    scans: list[Picture] = []
    for relative, runs in catalogs.items():
        add_catalog(runs, PurePosixPath(relative).parent, entries, problems)
        scans += scan_pictures(runs)
    scans += direction_pictures(entries)
    for entry in entries.values():
        if catalogs and entry.unlisted:
            entry.notes.insert(0, "The catalogue does not list this result, so it may be out of date.")

    for problem in problems.values():
        warn(f"Left out of the report: {problem}")
    _publish(path, folder, [entries[key] for key in sorted(entries, key=_in_natural_order)], scans, problems)
    return path


def _find(folder: Path) -> tuple[list[Path], dict[str, str]]:
    if not folder.is_dir():
        raise KelpieError(
            f"{folder} is no folder. Name the one that holds the results, the --out of reprocess."
        )
    errors: list[OSError] = []
    paths = [
        Path(parent, name)
        for parent, _, names in os.walk(folder, onerror=errors.append)
        for name in names
        if name.lower().endswith((".h5", ".hdf5")) and not name.startswith("._")
    ]
    if not paths:
        raise KelpieError(
            f"{folder} holds no .h5 file. Make results with `kelpiex reprocess` or kx.save first."
        )
    return sorted(paths), {
        os.path.relpath(error.filename, folder): f"Cannot read {error.filename}: {error.strerror}."
        for error in errors
    }


def _in_natural_order(name: str) -> list[str | int]:
    """9V before 10V."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


def _is_ours(path: Path) -> bool:
    """False where there is no file yet; anyone else's is refused."""
    if not os.path.lexists(path):
        return False
    if path.is_file() and os.access(path, os.R_OK):
        with open(path, "rb") as stream:
            if stream.read(len(_OUR_START)) == _OUR_START:
                return True
    raise KelpieError(
        f"{path} is not a kelpiex report, and is left alone. Move it, or choose a path with --out."
    )


def _publish(
    path: Path, folder: Path, entries: list[Entry], scans: list[Picture], problems: dict[str, str]
) -> None:
    template, style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(template).stream(
        title="/".join(folder.resolve().parts[1:][-2:]),
        created=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        version=__version__,
        entries=entries,
        columns=columns_of(entries),
        verdicts=Counter(entry.verdict or "unchecked" for entry in entries),
        scans=scans,
        problems=problems,
        image_size=(WIDTH, HEIGHT),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with publishing(path, overwrite=_is_ours(path)) as partial:
        # A file's name need not be valid Unicode.
        page.dump(str(partial), "utf-8", "backslashreplace")
