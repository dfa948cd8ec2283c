"""The catalogue's row for a run. A results file holds all that its row needs."""

import os
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from kelpiex._camera.names import parse_name
from kelpiex._campaign.job import Job
from kelpiex._campaign.result_file import Groups, Result
from kelpiex._campaign.resume.earlier import original_name
from kelpiex._engine.registry import KINDS
from kelpiex._measurements.quality.quality import FILE_CHECKS, worst
from kelpiex._measurements.rates.dcr import coarseness
from kelpiex._results.catalog import Row
from kelpiex._results.headlines import headlines
from kelpiex._schema.labelled import cautions_of
from kelpiex._schema.provenance import OWN_RUN, inputs_of
from kelpiex._schema.shared import SETTINGS


def done_row(name: str, result: Result, finished_s: float, job: Job | None = None) -> Row:
    """`job` knows where the raw files lie today."""
    groups = result.groups
    hitmap, quality = groups["hitmap"], groups["quality"]
    paths = hitmap.file_path.values.tolist()
    doubts = {
        f"{group} rests on {each}.": each.verdict
        for group, its in sorted(groups.items())
        for each in inputs_of(its)
        if each.verdict and each.role != OWN_RUN
    }
    kept = (
        [f"It is of other data than {now}, and was kept when that run took its name."]
        if (now := original_name(name))
        else []
    )
    notes = [*kept, *_notes(groups), *(job.scan_notes if job else ()), *_coarse_median(groups), *doubts]
    values, described = headlines(groups)
    prefix = job.listing.prefix if job else parse_name(os.path.basename(paths[0])).prefix
    columns = _identity(name, prefix, finished_s) | {
        "status": "done",
        "verdict": worst([*quality.verdict.values, *doubts.values()]),
        "analyses": " ".join(sorted(groups)),
        "notes": "\n".join(dict.fromkeys(notes)),
        **{name: hitmap[name].values[()] for name in SETTINGS if name in hitmap.coords},
        "n_files": hitmap.sizes["file"],
        "n_frames": int(hitmap.file_frames.sum()),
        "hits": int(hitmap.hits.sum()),
    }
    hot = np.argwhere(groups["dcr"].hot.values).tolist() if "dcr" in groups else []
    row = Row(columns | values, paths, [(row, col) for row, col in hot], result.scan, described)
    return at_todays_paths(row, job) if job else row


def at_todays_paths(row: Row, job: Job) -> Row:
    return replace(row, files=[file.path for file in job.run.files])


def _notes(groups: Groups) -> list[str]:
    quality = groups["quality"]
    # What the checks on the files warn of is among the notes already.
    findings = [
        f"The check {check} {'failed' if verdict == 'fail' else 'warns'}: {line}"
        for check, verdict, message in zip(
            quality.check.values, quality.verdict.values, quality.message.values, strict=True
        )
        if verdict == "fail" or (verdict == "warn" and check not in FILE_CHECKS)
        for line in message.splitlines()
    ]
    notes = [line for result in groups.values() for line in cautions_of(result)]
    return sorted(note for note in notes if not any(line.endswith(note) for line in findings)) + findings


def _coarse_median(groups: Groups) -> list[str]:
    """A run that was taken for another purpose is not judged as a dark run."""
    pairs = [kind.choice.partner[1] for kind in KINDS.values() if kind.choice.partner]
    is_lit = any(name in KINDS and KINDS[name].display.lighting == "lit" for name in groups)
    program = groups["hitmap"].program.item()
    if "dcr" not in groups or is_lit or any(program in (*each, *each.values()) for each in pairs):
        return []
    dcr = groups["dcr"]
    hits = dcr.hits.values[dcr.n_frames.values > 0]
    if not hits.any() or not coarseness(dcr):
        return []
    step = 1 / float(dcr.n_frames.max() * dcr.shutter_s)
    return [
        f"The median pixel has {np.median(hits):g} hits, so median_dcr is coarse: one hit is {step:,.3g} /s. "
        "Use mean_dcr, or take more frames."
    ]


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
