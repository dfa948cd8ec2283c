"""The closing table and the plan, as text cells."""

import math
from collections import Counter
from collections.abc import Sequence

from kelpiex._campaign.reprocess import Outcome, Step
from kelpiex._limits import readable_size
from kelpiex._store.catalog import Row

OUTCOME_COLUMNS = ("result", "status", "checks", "files", "frames", "found")
PLAN_COLUMNS = ("result", "action", "why", "files", "size", "analyses", "scan")
_FIGURES = {
    "crosstalk": "cross-talk {:.2%}",
    "n_coincidences": "{:,.0f} coincidences",
    "peak_sigma": "sigma {:,.0f} ps",
}


def outcome_cells(outcome: Outcome) -> list[str]:
    status, row = outcome
    frames = "" if status == "failed" else f"{row['n_frames']:,}"
    return [row["result"], status, row["verdict"], f"{row['n_files']:,}", frames, _found(row)]


def _found(row: Row) -> str:
    if row["status"] == "failed":
        return str(row["error"].splitlines()[0])
    figures = [text.format(row[name]) for name, text in _FIGURES.items() if math.isfinite(row[name])]
    if "fit_peak" in row["analyses"] and not math.isfinite(row["peak_sigma"]):
        figures.append("no peak")
    if not figures and math.isfinite(row["median_dcr"]):  # a run with other figures is no dark run
        figures.append(f"median DCR {row['median_dcr']:,.0f} /s")
    groups = ("dcr", "crosstalk", "drift", "coincidences", "fit_peak")
    missing = [f"no {name}" for name in groups if f"Skipped {name}:" in row["notes"]]
    return ", ".join((figures or [f"{row['hits']:,} hits"]) + missing)


def tally(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    return f"{counts['done']} done, {counts['skipped']} skipped as up to date, {counts['failed']} failed."


def plan_cells(step: Step) -> list[str]:
    job = step.job
    analyses = [] if step.action == "fail" else job.analyses + ["find_pairs"] * job.finds_pairs
    return [
        job.result,
        step.action,
        step.reason.splitlines()[0],
        f"{len(job.paths):,}",
        readable_size(sum(entry.file.size for entry in job.listing.entries)),
        " ".join(analyses),
        " ".join(f"{k}={v}" if isinstance(v, str) else f"{k}={v:g}" for k, v in job.scan.items()),
    ]
