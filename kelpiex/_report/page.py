"""Finds the results of a folder, and publishes the page."""

import base64
import hashlib
import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2

from kelpiex._hdf5.publish import publishing
from kelpiex._hdf5.reader import open_file
from kelpiex._report.across_runs import across_runs
from kelpiex._report.cache import Cache, content_of, stamp_of
from kelpiex._report.entries import (
    NOT_PROCESSED,
    SUPERSEDED,
    UNCHECKED,
    Entry,
    located,
    read_entry,
    with_catalogs,
)
from kelpiex._report.images import Picture
from kelpiex._report.table import columns_of, conditions_of, headlines_of
from kelpiex._report.topics import topics_of
from kelpiex._results.catalog import Row, read_catalog
from kelpiex._results.catalog_layout import CATALOG
from kelpiex._results.layout import FORMATS
from kelpiex._schema.spec import storable_text
from kelpiex._util.errors import KelpieError, warn
from kelpiex._util.paths import absolute
from kelpiex._util.permissions import Access, access_of
from kelpiex._util.progress import progress_bar
from kelpiex._util.version import __version__

REPORT_NAME = "report.html"
ABOUT_NAME = "about.txt"
HEARTBEAT_S = 5  # a live page is written at least this often, so that a browser can tell when it is not
_MOST_ABOUT_BYTES = 10_000
_MOST_UNFOLDED = 30
_FIRST_ROWS = 60  # more than a screen holds
# How page.html starts, and so how we know a page that we may replace.
_OUR_START = b'<!DOCTYPE html><html lang="en"><head><meta name="generator" content="kelpiex report">'


class Live(NamedTuple):
    """The section that leads the page of a running acquisition. With it, the page reloads itself."""

    run: str
    lines: Sequence[str] = ()
    pictures: Sequence[Picture] = ()
    reload_s: float = 2
    last_file_s: float | None = None  # when it was written, since 1970
    looked_s: float = 0  # when there was no newer file. On a busy computer this is long before the page
    patience_s: float = 60  # without a further file for so long, the camera has stopped
    ending: str = ""  # what the camera has said of its end

    @property
    def stopped(self) -> str:
        """How it is known that the camera has stopped, or "" while it may be running."""
        if self.last_file_s is None or self.ending:
            return self.ending
        return "No file has come for longer than usual." * (
            self.looked_s - self.last_file_s > self.patience_s
        )


def report(results: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None) -> Path:
    """Write one HTML page on a folder of results. The page needs no network and no other file.

    What it draws is kept in a folder `.kelpiex` beside the page, and the next call draws only the runs whose
    files have changed. Both can be read only by those who can read the results.

    Args:
        results: The folder. Every results file below it is shown, those of `save` too. A file that
            cannot be read is named on the page and in a warning.
        out: The page to write, by default `report.html` in the folder. Only an earlier report is replaced.

    Returns:
        The path of the page.

    Examples:
        >>> kx.report("demo/results").name
        'report.html'
    """
    page = Report(Path(results), out=None if out is None else Path(out))
    if not _find(page.folder)[0]:
        raise KelpieError(
            f"{page.folder} holds no .h5 file. Make results with `kelpiex reprocess` or kx.save first."
        )
    for problem in page.refresh(progress=True).values():
        warn(f"Left out of the report: {problem}")
    return page.write()


class Report:
    """The page on a folder. `refresh` reads and draws what has changed, and `write` fills in the text."""

    def __init__(self, results_dir: Path, *, out: Path | None = None) -> None:
        self.folder = Path(results_dir).expanduser()
        self.path = self.folder / REPORT_NAME if out is None else Path(out).expanduser()
        _is_ours(self.path)  # before the long work
        self._read: dict[str, tuple[object, Entry | list[Row]]] = {}
        self._content = self._content_of([], {}, Cache(self.path))
        self._access = Access()

    def refresh(self, *, progress: bool = False) -> dict[str, str]:
        """Returns why each file that is left out could not be read."""
        paths, problems = _find(self.folder)
        earlier, self._read, cache = self._read, {}, Cache(self.path)
        with progress_bar("Drawing", len(paths), "file") if progress else nullcontext() as bar:
            for path in paths:
                key = storable_text(path.relative_to(self.folder).as_posix())  # as the catalogue spells it
                stamp = stamp_of(path)
                try:
                    is_known = key in earlier and earlier[key][0] == stamp
                    self._read[key] = earlier[key] if is_known else (stamp, _read(path, key, cache))
                    if isinstance(entry := self._read[key][1], Entry):
                        cache.keep([key, entry.content])
                except KelpieError as error:
                    problems[key] = str(error)
                if bar is not None:
                    bar.update()
        entries, missing = with_catalogs(
            {key: each for key, (_, each) in self._read.items() if isinstance(each, Entry)},
            {key: each for key, (_, each) in self._read.items() if isinstance(each, list)},
        )
        problems = missing | problems
        ordered = [entries[key] for key in sorted(entries, key=_in_natural_order)]
        content = self._content_of(ordered, problems, cache)
        shown = [path for path in (*paths, self.folder / ABOUT_NAME) if os.access(path, os.R_OK)]
        self._access, self._content = access_of(shown, self.path.parent), content
        cache.remove_unused()
        return problems

    def _content_of(self, files: list[Entry], problems: dict[str, str], cache: Cache) -> dict[str, object]:
        entries = [entry for entry in files if not entry.fit_title]
        across, n_undrawn = across_runs(entries, Path(absolute(self.folder)), cache)
        verdicts = Counter(entry.verdict for entry in entries)
        return {
            "about": _about(self.folder / ABOUT_NAME),
            "entries": entries,
            "is_folded": len(entries) > _MOST_UNFOLDED,
            "first_rows": _FIRST_ROWS,
            "fits": [entry for entry in files if entry.fit_title],
            "topics": topics_of(entries),
            "columns": columns_of(entries),
            "meanings": dict.fromkeys(
                each.meaning for each in headlines_of(entries).values() if each.meaning
            ),
            "verdicts": {
                name: verdicts[name]
                for name in (NOT_PROCESSED, "fail", "warn", "pass", UNCHECKED, SUPERSEDED)
                if verdicts[name]
            },
            "across": across,
            "n_undrawn": n_undrawn,
            "problems": problems,
        }

    def write(self, live: Live | None = None) -> Path:
        page = _template().stream(
            self._content,
            live=live,
            now_s=time.time(),
            title="/".join(self.folder.resolve().parts[1:][-2:]),
            created=datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC" if live else "%Y-%m-%d %H:%M UTC"),
        )
        with publishing(self.path, overwrite=_is_ours(self.path)) as unfinished:
            self._access.create(unfinished)
            # A file's name need not be valid Unicode.
            page.dump(str(unfinished), "utf-8", "backslashreplace")
        return self.path


def _read(path: Path, key: str, cache: Cache) -> Entry | list[Row]:
    stamp, content = stamp_of(path), content_of(path)
    entry = cache.get([key, content], {path: stamp}, Entry | None, partial(_read_unless_catalog, path, key))
    return read_catalog(path) if entry is None else located(entry, absolute(path), content, stamp)


def _read_unless_catalog(path: Path, key: str) -> Entry | None:
    with open_file(path, *FORMATS) as (_, format):
        is_catalog = format is CATALOG
    return None if is_catalog else read_entry(path, key)


def _about(path: Path) -> str:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return ""
    with open(path, "rb") as stream:
        start, is_longer = stream.read(_MOST_ABOUT_BYTES), bool(stream.read(1))
    return start.decode("utf-8-sig", "replace").strip() + f" … (the rest is in {path.name})" * is_longer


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
        f"{path} is not a kelpiex report, and is left alone. Move it, or choose another with out= or --out."
    )


@cache
def _template() -> jinja2.Template:
    page, style, *scripts = (
        files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.html", "page.css", "figures.js", "page.js")
    )
    script = "".join(scripts)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    constants = {
        "version": __version__,
        "heartbeat_s": HEARTBEAT_S,
        "conditions_of": conditions_of,
        "style": style,
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return environment.from_string(page, constants)
