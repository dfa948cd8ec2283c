"""What the page says about one results file. Only text, single numbers and images are kept."""

import gc
import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from kelpiex._plot.fits import is_fit, parameter_table, scan_views
from kelpiex._report.images import Group, Picture, groups_of, pictures_of, python_line
from kelpiex._results.catalog import Row
from kelpiex._results.catalog_layout import COLUMNS, original_name, superseded_note
from kelpiex._results.results import read_results
from kelpiex._results.summary import Summary, summarise
from kelpiex._schema.provenance import Provenance
from kelpiex._util.errors import KelpieWarning

NOT_PROCESSED = "not processed"
SUPERSEDED = "superseded"
UNCHECKED = "unchecked"
_LARGE_BYTES = 10_000_000


class Listing(NamedTuple):
    caption: str
    headings: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Entry:
    key: str  # the file's path within the folder
    summary: Summary = field(default_factory=Summary)
    scan: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None  # why the run could not be processed
    remarks: tuple[str, ...] = ()  # the report's own, beside the notes of the results
    pictures: tuple[Picture, ...] = ()
    listings: tuple[Listing, ...] = ()
    together: tuple[tuple[str, str], ...] = ()  # the kind and group of what is drawn beside other runs'
    of_reprocess: bool = False
    fit_title: str = ""  # of a file that holds only scans and their fits, and so is no run
    # These are added after the cache, so that it outlasts a move of the folder.
    path: str = ""
    content: str = ""  # a digest of the file
    stamp: Any = None  # of the file that had this content
    catalog: str = ""  # the catalogue that has its figures

    @property
    def verdict(self) -> str:
        if original_name(self.key):
            return SUPERSEDED
        return (self.summary.verdict or UNCHECKED) if self.error is None else NOT_PROCESSED

    @property
    def notes(self) -> list[str]:
        reasons = (line.partition(": ")[2] or line for line in self.summary.reasons)
        return [*self.remarks, *(note.text for note in self.summary.notes), *reasons]

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[0] or self.key

    @property
    def anchor(self) -> str:
        """It stays the same when runs are added."""
        return hashlib.sha256(ascii(self.key).encode()).hexdigest()[:10]


def read_entry(path: Path, key: str) -> Entry:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", KelpieWarning)
        attrs, results = read_results(path)
    entry, is_large = _entry(key, attrs, results), sum(ds.nbytes for ds in results.values()) > _LARGE_BYTES
    del results
    if is_large:
        gc.collect()  # figures are cycles of references, and Python does not weigh their arrays
    # On the page they outlast the read, which the cache spares the next time.
    left_out = (str(each.message) for each in caught if each.category is KelpieWarning)
    return replace(entry, remarks=(*left_out, *entry.remarks))


def located(entry: Entry, path: str, content: str, stamp: object) -> Entry:
    """With the file's place, and the line of Python for each figure."""
    pictures = (
        each._replace(code=python_line(f"kx.load({path!r})[{group!r}]", view=view))
        for each in entry.pictures
        for group, view in [each.source or ("", None)]
    )
    return replace(entry, path=path, content=content, stamp=stamp, pictures=tuple(pictures))


def _entry(key: str, attrs: Mapping[Any, Any], results: Mapping[str, xr.Dataset]) -> Entry:
    if results and all(map(scan_views, results.values())):
        return _of_fits(key, groups_of(results))
    scan = _scan(attrs.get("scan", ""))
    summary = summarise(results, scan)
    if original_name(key):
        return Entry(key, Summary(summary.runs, summary.settings), scan, remarks=(superseded_note(key),))
    shown = [group for group in groups_of(results) if group.name not in summary.not_dark]
    values = {
        name: each
        for name, each in summary.values.items()
        # The rate of a lit run answers no question about the sensor.
        if each.is_worth_showing and not (each.needs_dark and summary.darkness == "lit")
    }
    pictures, undrawn = pictures_of(shown)
    return Entry(
        key,
        replace(summary, values=values),
        scan,
        remarks=tuple(undrawn),
        pictures=tuple(pictures),
        listings=_listings(shown),
        together=tuple((kind.name, name) for name, kind, *_ in shown if kind and kind.display.together),
        of_reprocess="fingerprint" in attrs,
    )


def _of_fits(key: str, groups: Sequence[Group]) -> Entry:
    results = [group.result for group in groups]
    pictures, undrawn = pictures_of(groups)
    return Entry(
        key,
        Summary(notes=Provenance.joined(map(Provenance.of, results)).notes),
        remarks=tuple(undrawn),
        pictures=tuple(pictures),
        listings=_listings(groups),
        fit_title="; ".join(dict.fromkeys(map(_title, results))),
    )


def _title(result: xr.Dataset) -> str:
    if not is_fit(result):
        return "Scan"
    model = result.attrs.get("fit_model") or result.attrs.get("fit_function")
    return f"Fit of {model} to {result.attrs['variable']} against {result.attrs['along']}"


def _listings(groups: Sequence[Group]) -> tuple[Listing, ...]:
    tables: dict[str, pd.DataFrame] = {}
    for group in groups:
        for caption, listing in (group.kind.display.listings if group.kind else {}).items():
            tables[group.captioned(caption)] = listing(group.result)
        if is_fit(group.result) and "reduced_chi2" in group.result:
            tables[f"Parameters of {group.name}"] = parameter_table(group.result)
    return tuple(
        Listing(
            caption, list(map(str, table)), [list(map(str, row)) for row in table.itertuples(index=False)]
        )
        for caption, table in tables.items()
        if not table.empty
    )


def _scan(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):  # only `reprocess` writes it
        return {}


def with_catalogs(
    read: Mapping[str, Entry], catalogs: Mapping[str, Sequence[Row]]
) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries with what the catalogues add, and the results that these list in vain."""
    rows = {
        str(PurePosixPath(path).parent / row["result"]): (path, row)
        for path, its in catalogs.items()
        for row in its
    }
    entries, missing = dict(read), {}
    for key, (catalog, row) in rows.items():
        if row["status"] == "failed":
            entries[key] = _not_processed(read.get(key, Entry(key)), row)
        elif key in read:
            values = read[key].summary.values.items()
            is_current = all(row[name] == each.value for name, each in values if each.number is not None)
            entries[key] = replace(read[key], scan=row.scan, catalog=catalog * is_current)
        else:
            missing[key] = f"The catalogue lists {key}, but it is not there. Run kelpiex reprocess again."
    for key, entry in read.items():
        if catalogs and entry.of_reprocess and key not in rows:
            note = "The catalogue does not list this result, so it may be out of date."
            entries[key] = replace(entry, remarks=(note, *entry.remarks))
    return entries, missing


def _not_processed(earlier: Entry, row: Row) -> Entry:
    given = {name: row[name] for name, field in COLUMNS.items() if row[name] != field.not_given}
    # A row that names analyses is that of a result in which only some have failed.
    is_earlier = bool(earlier.pictures) and not row["analyses"]
    note = ("The checks and figures here are those of an earlier result.",) * is_earlier
    return replace(
        earlier,
        error=row["error"],
        summary=replace(
            earlier.summary, settings={n: each for n, each in given.items() if pd.notna(each)}, values={}
        ),
        scan=row.scan,
        together=(),
        remarks=note + earlier.remarks,
    )
