"""The closing table and the plan, as text cells."""

from collections import Counter
from collections.abc import Sequence

from kelpiex._campaign.campaign import Outcome, Step
from kelpiex._engine.registry import analyses
from kelpiex._results.headlines import PLAIN_RATES, Value, built_in_columns, from_columns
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
    kinds = [kind for name, kind in analyses().items() if name in row["analyses"].split()]
    labels = built_in_columns()

    def figures(names: Sequence[str]) -> list[str]:
        """The first of a kind's headlines, and those that scans are drawn of."""
        values = [from_columns(row.columns, name, labels[name]) for name in names]
        chosen = [value for number, value in enumerate(values) if not number or value.column.scanned]
        stated = [value for value in chosen if value.is_known or value.is_bound]
        return [_figure(value) for value in stated or [each for each in chosen if each.reasons][:1]]

    found: list[str] = []
    for kind in kinds:
        if kind.display.lighting != "dark" and (names := list(kind.display.headlines)):
            found += figures(names) or [f"{labels[names[0]].heading} not found"]
    # A run with other figures was not taken for its rate.
    found = found or figures(list(PLAIN_RATES)) or figures([name for name, _, _ in PLAIN_RATES.values()])
    missing = [f"no {name}" for name in outcome.skipped] + [f"{name} failed" for name in outcome.failed]
    return ", ".join((list(dict.fromkeys(found))[:_MOST_FIGURES] or [f"{row['hits']:,} hits"]) + missing)


def _figure(value: Value) -> str:
    remark = f" ({value.remark})" if value.remark and not value.is_bound else ""
    return f"{value.column.heading} {value._replace(error=None).text_with_units}{remark}"


def failure(outcome: Outcome) -> str:
    """The name of a run that failed, wholly or in some analyses, and the cause."""
    row = outcome.row
    causes = [line for line in row["notes"].splitlines() if line.startswith("The analysis ")]
    return f"{row['result'].removesuffix('.h5')}: {' '.join(causes) if outcome.failed else _found(outcome)}"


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
