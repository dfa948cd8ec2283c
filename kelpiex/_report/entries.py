"""What the page says about one results file. Only text, single numbers and images are kept."""

import gc
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd
import xarray as xr

from kelpiex._engine.kind import Kind
from kelpiex._report.images import Picture, groups_of, pictures_of
from kelpiex._results.catalog import Row
from kelpiex._results.catalog_layout import COLUMNS, original_name, superseded_note
from kelpiex._results.results import read_results
from kelpiex._results.summary import Summary, summarise

NOT_PROCESSED = "not processed"
SUPERSEDED = "superseded"
UNCHECKED = "unchecked"
_LARGE_BYTES = 10_000_000


@dataclass(frozen=True)
class Entry:
    key: str  # the file's path within the folder
    summary: Summary = field(default_factory=Summary)
    scan: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None  # why the run could not be processed
    remarks: tuple[str, ...] = ()  # the report's own, beside the notes of the results
    pictures: tuple[Picture, ...] = ()
    listings: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    scalars: tuple[tuple[Kind, xr.Dataset], ...] = ()  # of the results that are drawn beside other runs'
    of_reprocess: bool = False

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
    attrs, results = read_results(path)
    entry, is_large = _entry(key, attrs, results), sum(ds.nbytes for ds in results.values()) > _LARGE_BYTES
    del results
    if is_large:
        gc.collect()  # figures are cycles of references, and Python does not weigh their arrays
    return entry


def _entry(key: str, attrs: Mapping[Any, Any], results: Mapping[str, xr.Dataset]) -> Entry:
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
        listings={
            group.captioned(caption): listing(group.result)
            for group in shown
            for caption, listing in (group.kind.display.listings if group.kind else {}).items()
        },
        scalars=tuple(
            (kind, result.drop_dims(list(result.dims)))
            for _, kind, result, _ in shown
            if kind and kind.display.together
        ),
        of_reprocess="fingerprint" in attrs,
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
        str(PurePosixPath(path).parent / row["result"]): row for path, its in catalogs.items() for row in its
    }
    entries, missing = dict(read), {}
    for key, row in rows.items():
        if row["status"] == "failed":
            entries[key] = _not_processed(read.get(key, Entry(key)), row)
        elif key in read:
            entries[key] = replace(read[key], scan=row.scan)
        else:
            missing[key] = f"The catalogue lists {key}, but it is not there. Run kelpiex reprocess again."
    for key, entry in read.items():
        if catalogs and entry.of_reprocess and key not in rows:
            note = "The catalogue does not list this result, so it may be out of date."
            entries[key] = replace(entry, remarks=(note, *entry.remarks))
    return entries, missing


def _not_processed(earlier: Entry, row: Row) -> Entry:
    given = {name: row[name] for name, field in COLUMNS.items() if row[name] != field.not_given}
    note = ("The checks and figures here are those of an earlier result.",) * bool(earlier.pictures)
    return replace(
        earlier,
        error=row["error"],
        summary=replace(
            earlier.summary, settings={n: each for n, each in given.items() if pd.notna(each)}, values={}
        ),
        scan=row.scan,
        scalars=(),
        remarks=note + earlier.remarks,
    )
