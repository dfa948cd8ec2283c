"""The catalogue's row for a run. A results file holds all that its row needs."""

import os
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from kelpiex._camera.names import parse_name
from kelpiex._campaign.job import Job
from kelpiex._campaign.result_file import Result
from kelpiex._results.catalog import Row
from kelpiex._results.catalog_layout import original_name, superseded_note
from kelpiex._results.headlines import as_columns
from kelpiex._results.summary import summarise
from kelpiex._schema.shared import SETTINGS


def done_row(name: str, result: Result, finished_s: float, job: Job | None = None) -> Row:
    """`job` knows where the raw files lie today."""
    groups = result.groups
    summary = summarise(groups, result.scan)
    paths = groups["hitmap"].file_path.values.tolist()
    notes = [*summary.warnings, *(job.scan_notes if job else ())]
    if original_name(name):
        summary, notes = replace(summary, values={}), [superseded_note(name), *notes]
    values, described = as_columns(summary.values)
    prefix = job.listing.prefix if job else parse_name(os.path.basename(paths[0])).prefix
    columns = _identity(name, prefix, finished_s) | {
        "status": "done",
        "verdict": summary.verdict,
        "analyses": " ".join(sorted(groups)),
        "notes": "\n".join(dict.fromkeys(notes)),
        **summary.settings,
    }
    hot = np.argwhere(groups["dcr"].hot.values).tolist() if "hot_fraction" in summary.values else []
    row = Row(columns | values, paths, [(row, col) for row, col in hot], result.scan, described)
    return at_todays_paths(row, job) if job else row


def at_todays_paths(row: Row, job: Job) -> Row:
    return replace(row, files=[file.path for file in job.run.files])


def failed_row(job: Job, error: str, finished_s: float) -> Row:
    settings = {name: value for name, value in job.listing.settings.given().items() if name in SETTINGS}
    columns = {"status": "failed", "error": error, "program": job.program, "n_files": len(job.paths)}
    return Row(
        _identity(job.result, job.listing.prefix, finished_s) | settings | columns, job.paths, [], job.scan
    )


def _identity(name: str, prefix: str, finished_s: float) -> dict[str, Any]:
    return {
        "result": name,
        "folder": PurePosixPath(name).parent.as_posix(),
        "prefix": prefix,
        "finished": np.datetime64(int(finished_s), "s"),
    }
