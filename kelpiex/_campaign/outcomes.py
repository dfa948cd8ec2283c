"""What became of each run, and how that is told: warnings, the closing table and the plan."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kelpiex._campaign.job import Job
from kelpiex._engine.registry import analyses
from kelpiex._results.catalog import Row
from kelpiex._results.headlines import PLAIN_RATES, Value, built_in_columns, from_columns
from kelpiex._util.errors import first_few
from kelpiex._util.limits import readable_size

# A number, or a list of numbers or pixels such as "(1, 15), (2, 3), and 60 more".
_NUMBERS = re.compile(r"\(?-?[0-9](?:[-0-9.,() ]|e[-+]?[0-9]|and [0-9,]+ more)*")
OUTCOME_COLUMNS = ("result", "status", "checks", "files", "frames", "found")
PLAN_COLUMNS = ("result", "action", "why", "files", "size", "analyses", "scan")
_MOST_FIGURES = 4


class Outcome(NamedTuple):
    status: str  # "done", "skipped" or "failed"
    row: Row
    skipped: Sequence[str] = ()  # the analyses that cannot be done
    failed: Sequence[str] = ()  # those that raised, while the others have their result


class Step(NamedTuple):
    """What a dry run says of a job."""

    job: Job
    action: str  # "compute", "skip" or "fail"
    reason: str


class Messages:
    """The runs of a scan share their warnings. So each is printed for the first run that has it.

    `close` names the other runs. Two warnings are the same if they differ only in their numbers, and two
    errors if they are equal.
    """

    def __init__(self, say: Callable[[str], None], *, for_each_run: bool = False) -> None:
        self._say, self._for_each_run = say, for_each_run
        self._runs: dict[tuple[str, ...], str] = {}  # the first run of each message
        self._printed: set[tuple[str, str]] = set()
        self._alike: dict[tuple[str, str], dict[str, None]] = {}  # by the level and the first run

    def tell(self, result: str, text: str, *, is_error: bool = False) -> None:
        run, level = result.removesuffix(".h5"), "Error" if is_error else "Warning"
        key = (level, text if is_error else _NUMBERS.sub("#", text), run if self._for_each_run else "")
        if (first := self._runs.setdefault(key, run)) != run:
            self._alike.setdefault((level, first), {})[run] = None
        elif (run, text) not in self._printed:
            self._printed.add((run, text))
            self._say(f"{level}: {run}: {text}")

    def close(self) -> None:
        for (level, first), runs in self._alike.items():
            what = "the same error as" if level == "Error" else "warnings like those of"
            self._say(f"{level}: {first_few(list(runs))}: {what} {first}. The catalogue has each run's own.")
        self._alike.clear()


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
