"""The answers with which the page opens: for each topic, the run that speaks best for the campaign."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kelpiex._report.entries import Entry
from kelpiex._report.table import conditions_of, headlines_of
from kelpiex._results.headlines import Value

_MOST_OTHERS = 3


class Answer(NamedTuple):
    entry: Entry
    values: list[Value]  # the main one first

    @property
    def reasons(self) -> list[str]:
        """Why some of its values are NaN or bounds."""
        return list(dict.fromkeys(line.partition(": ")[2] for value in self.values for line in value.reasons))

    @property
    def conditions(self) -> list[str]:
        return conditions_of(self.entry) + ["dark"] * (
            self.values[0].needs_dark and self.entry.summary.darkness == "dark"
        )


class Topic(NamedTuple):
    title: str
    best: Answer
    others: list[Answer]  # of other programs, or with another qualifier
    n_runs: int


def topics_of(entries: Sequence[Entry]) -> list[Topic]:
    by_topic: dict[str, dict[str, Answer]] = {}
    for name in headlines_of(entries):
        for entry in entries:
            if value := entry.summary.values.get(name):
                by_topic.setdefault(value.topic, {}).setdefault(entry.key, Answer(entry, [])).values.append(
                    value
                )
    biases = Counter(entry.summary.settings.get("bias_voltage_v") for entry in entries)

    def merit(answer: Answer) -> tuple[object, ...]:
        entry, main = answer.entry, answer.values[0]
        return (
            entry.verdict != "fail",
            main.is_known,
            main.is_bound,
            main.column.scanned,
            main.calibrated,
            entry.verdict != "warn",
            biases[entry.summary.settings.get("bias_voltage_v")],
            abs(main.value) / main.error if main.number is not None and main.error and main.error > 0 else 0,
            entry.summary.settings.get("n_frames", 0),
        )

    topics = []
    for title, by_run in by_topic.items():
        answers = list(by_run.values())
        for answer in answers:
            answer.values.sort(key=lambda value: (not value.is_known, not value.column.scanned))
        distinct: dict[object, Answer] = {}
        for answer in sorted(answers, key=merit, reverse=True):
            distinct.setdefault(
                (answer.entry.summary.settings.get("program"), answer.values[0].qualifier), answer
            )
        best, *others = distinct.values()
        others = [
            each
            for each in others
            if each.entry.verdict != "fail" and each.values[0].column == best.values[0].column
        ]
        topics.append(
            Topic(title, best, sorted(others[:_MOST_OTHERS], key=lambda each: each.entry.key), len(answers))
        )
    return topics
