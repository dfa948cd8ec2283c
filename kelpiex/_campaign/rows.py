"""The catalogue's row for a run."""

from typing import Any

import numpy as np

from kelpiex._campaign.job import Job
from kelpiex._campaign.result_file import Groups
from kelpiex._layout.shared import SETTINGS
from kelpiex._measurements.quality.checks import DATA_CHECKS
from kelpiex._measurements.quality.quality import worst
from kelpiex._raw.programs import EITHER_OF_BOTH
from kelpiex._store.catalog import Row

# For each column: the group and the variable that it comes from.
_HEADLINES = {
    "median_dcr": ("dcr", "median_dcr"),
    "mean_dcr": ("dcr", "mean_dcr"),
    "hot_fraction": ("dcr", "hot_fraction"),
    "crosstalk": ("crosstalk", "pooled_crosstalk"),
    "crosstalk_error": ("crosstalk", "pooled_crosstalk_error"),
    "n_coincidences": ("fit_peak", "n_coincidences"),
    "peak_sigma": ("fit_peak", "sigma"),
    "car": ("fit_peak", "car"),
}
_CROSSTALK_PROGRAMS = {*EITHER_OF_BOTH, *EITHER_OF_BOTH.values()}
_RESOLVED_HITS = 5


def done_row(job: Job, groups: Groups, finished_s: float) -> Row:
    hitmap, quality = groups["hitmap"], groups["quality"]
    # What the checks on the files warn of is among the notes already.
    findings = [
        f"The check {check} {'failed' if verdict == 'fail' else 'warns'}: {line}"
        for check, verdict, message in zip(
            quality.check.values, quality.verdict.values, quality.message.values, strict=True
        )
        if verdict == "fail" or (verdict == "warn" and check in DATA_CHECKS)
        for line in message.splitlines()
    ]
    notes = [line for result in groups.values() for line in result.attrs.get("notes", "").splitlines()]
    unsaid = [note for note in notes if not any(line.endswith(note) for line in findings)]
    columns = _identity(job, finished_s) | {
        "status": "done",
        "verdict": worst(quality.verdict.values),
        "analyses": " ".join(sorted(groups)),
        "notes": "\n".join(
            dict.fromkeys(sorted(unsaid) + job.scan_notes + _coarse_median(job, groups) + findings)
        ),
        **{name: hitmap[name].values[()] for name in SETTINGS},
        "n_files": hitmap.sizes["file"],
        "n_frames": int(hitmap.file_frames.sum()),
        "hits": int(hitmap.hits.sum()),
        **{key: float(groups[group][name]) for key, (group, name) in _HEADLINES.items() if group in groups},
    }
    hot = np.argwhere(groups["dcr"].hot.values).tolist() if "dcr" in groups else []
    return Row(columns, hitmap.file_path.values.tolist(), [(row, col) for row, col in hot], job.scan)


def _coarse_median(job: Job, groups: Groups) -> list[str]:
    if "dcr" not in groups or "coincidences" in groups or job.program in _CROSSTALK_PROGRAMS:
        return []
    dcr = groups["dcr"]
    hits = dcr.hits.values[dcr.n_frames.values > 0]
    if not hits.any() or np.median(hits) >= _RESOLVED_HITS:
        return []
    step = 1 / float(dcr.n_frames.max() * dcr.shutter_s)
    return [
        f"The median pixel has {np.median(hits):g} hits, so median_dcr is coarse: one hit is {step:,.3g} /s. "
        "Use mean_dcr, or take more frames."
    ]


def failed_row(job: Job, error: str, finished_s: float) -> Row:
    settings = {name: value for name, value in job.listing.settings.given().items() if name in SETTINGS}
    columns = {"status": "failed", "error": error, "program": job.program, "n_files": len(job.paths)}
    return Row(_identity(job, finished_s) | settings | columns, job.paths, [], job.scan)


def _identity(job: Job, finished_s: float) -> dict[str, Any]:
    return {
        "result": job.result,
        "folder": job.folder.as_posix(),
        "prefix": job.listing.prefix,
        "finished": np.datetime64(int(finished_s), "s"),
    }
