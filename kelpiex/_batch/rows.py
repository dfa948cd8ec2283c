"""The catalogue's row for a run."""

from typing import Any

import numpy as np

from kelpiex._analysis.quality import worst
from kelpiex._batch.job import Job
from kelpiex._batch.result_file import Groups
from kelpiex._layout.results import SETTINGS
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


def done_row(job: Job, groups: Groups, finished_s: float) -> Row:
    hitmap, quality = groups["hitmap"], groups["quality"]
    failed_checks = [
        f"The check {check} failed: {line}"
        for check, verdict, message in zip(
            quality.check.values, quality.verdict.values, quality.message.values, strict=True
        )
        if verdict == "fail"
        for line in message.splitlines()
    ]
    notes = [line for result in groups.values() for line in result.attrs.get("notes", "").splitlines()]
    unsaid = [note for note in notes if not any(line.endswith(note) for line in failed_checks)]
    columns = _identity(job, finished_s) | {
        "status": "done",
        "verdict": worst(quality.verdict.values),
        "analyses": " ".join(sorted(groups)),
        "notes": "\n".join(dict.fromkeys(sorted(unsaid) + job.scan_notes + failed_checks)),
        **{name: hitmap[name].values[()] for name in SETTINGS},
        "n_files": hitmap.sizes["file"],
        "n_frames": int(hitmap.file_frames.sum()),
        "hits": int(hitmap.hits.sum()),
        **{key: float(groups[group][name]) for key, (group, name) in _HEADLINES.items() if group in groups},
    }
    hot = np.argwhere(groups["dcr"].hot.values).tolist() if "dcr" in groups else []
    return Row(columns, hitmap.file_path.values.tolist(), [(row, col) for row, col in hot], job.scan)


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
