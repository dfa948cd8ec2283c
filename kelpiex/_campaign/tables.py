"""The closing table and the plan, as text cells."""

import math
from collections import Counter
from collections.abc import Sequence

from kelpiex._camera.programs import SPAD_OF
from kelpiex._campaign.campaign import Outcome
from kelpiex._campaign.reprocess import Step
from kelpiex._engine.kind import Kind
from kelpiex._engine.registry import analyses
from kelpiex._results.catalog import Row
from kelpiex._util.limits import readable_size

OUTCOME_COLUMNS = ("result", "status", "checks", "files", "frames", "found")
PLAN_COLUMNS = ("result", "action", "why", "files", "size", "analyses", "scan")
_MOST_FIGURES = 4


def outcome_cells(outcome: Outcome) -> list[str]:
    row = outcome.row
    frames = "" if row["status"] == "failed" else f"{row['n_frames']:,}"
    return [row["result"], outcome.status, row["verdict"], f"{row['n_files']:,}", frames, _found(outcome)]


def _found(outcome: Outcome) -> str:
    row = outcome.row
    if row["status"] == "failed":
        return str(row["error"].splitlines()[0])
    kinds = [
        kind
        for name, kind in analyses().items()
        if name in row["analyses"].split() and kind.display.headlines
    ]
    # A run with other figures is no dark run.
    is_dark = row["program"] in SPAD_OF and row.scan.get("is_dark") != "no"
    kinds = [kind for kind in kinds if kind.display.lighting != "dark"] or kinds * is_dark
    figures = list(dict.fromkeys(figure for kind in kinds for figure in _figures(kind, row)))
    missing = [f"no {name}" for name in outcome.skipped] + [f"{name} failed" for name in outcome.failed]
    return ", ".join((figures[:_MOST_FIGURES] or [f"{row['hits']:,} hits"]) + missing)


def _figures(kind: Kind, row: Row) -> list[str]:
    """Its first headline, and those that scans are drawn of."""
    chosen = [
        item for number, item in enumerate(kind.display.headlines.items()) if not number or item[1].scanned
    ]
    figures = []
    for name, headline in chosen:
        if math.isfinite(value := row[name]):
            number = format(value, ".2%" if headline.percent else ",.0f" if abs(value) >= 100 else ".3g")
            units = (kind.fields[headline.variable].units or "").removeprefix("1")
            figures.append(f"{headline.heading} {number} {units}".strip())
    return figures or [f"{chosen[0][1].heading} not found"]


def tally(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    return f"{counts['done']} done, {counts['skipped']} skipped as up to date, {counts['failed']} failed."


def plan_cells(step: Step) -> list[str]:
    job = step.job
    names = [] if step.action == "fail" else job.analyses
    return [
        job.result,
        step.action,
        step.reason.splitlines()[0],
        f"{len(job.paths):,}",
        readable_size(sum(entry.file.size for entry in job.listing.entries)),
        " ".join(names),
        " ".join(f"{k}={v}" if isinstance(v, str) else f"{k}={v:g}" for k, v in job.scan.items()),
    ]
