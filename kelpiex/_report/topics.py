"""The data sheet with which the page opens: each figure, from the run that speaks best for the campaign."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kelpiex._report.entries import Entry
from kelpiex._report.table import conditions_of, headlines_of
from kelpiex._results.headlines import Column, Value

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
        n_frames = self.entry.summary.settings.get("n_frames")
        is_dark = self.entry.summary.darkness == "dark"
        return conditions_of(self.entry) + ["dark"] * is_dark + ([f"{n_frames:,} frames"] if n_frames else [])


class Topic(NamedTuple):
    title: str
    answers: list[Answer]  # the best run, and then those with figures that it lacks
    others: list[Answer]  # of other programs, or with another qualifier
    n_more: int  # runs that only the table has

    @property
    def meanings(self) -> list[str]:
        values = (value for answer in self.answers for value in answer.values)
        return list(dict.fromkeys(value.meaning for value in values if value.meaning))


def topics_of(entries: Sequence[Entry]) -> list[Topic]:
    by_topic: dict[str, dict[str, Answer]] = {}
    for name in headlines_of(entries):
        for entry in entries:
            if value := entry.summary.values.get(name):
                by_run = by_topic.setdefault(value.topic, {})
                by_run.setdefault(entry.key, Answer(entry, [])).values.append(value)
    biases = Counter(entry.summary.settings.get("bias_voltage_v") for entry in entries)
    settings = [pair for entry in entries for pair in entry.scan.items() if not isinstance(pair[1], str)]
    scans = {name: sorted({each for its, each in settings if its == name}) for name in dict(settings)}

    def merit(answer: Answer) -> tuple[object, ...]:
        entry, main = answer.entry, answer.values[0]
        # The end of a scan has the smallest error, and is the least typical.
        steps_from_middle = sum(
            abs(bisect_left(scans[name], each) - len(scans[name]) // 2)
            for name, each in entry.scan.items()
            if not isinstance(each, str)
        )
        return (
            *_quality(entry, main),
            main.column.scanned,
            main.calibrated,
            entry.verdict != "warn",
            biases[entry.summary.settings.get("bias_voltage_v")],
            -steps_from_middle,
            abs(main.value) / main.error if main.number is not None and main.error and main.error > 0 else 0,
            entry.summary.settings.get("n_frames", 0),
        )

    topics = []
    for title, by_run in by_topic.items():
        for answer in by_run.values():
            answer.values.sort(key=lambda value: (not value.is_known, not value.column.scanned))
        ranked = sorted(by_run.values(), key=merit, reverse=True)
        answers = _each_figure_once(ranked)
        others = _for_comparison(ranked, answers)
        topics.append(Topic(title, answers, others, len(ranked) - len(answers) - len(others)))
    return topics


def _quality(entry: Entry, value: Value) -> tuple[bool, ...]:
    return entry.verdict != "fail", value.is_known, value.is_bound


def _each_figure_once(ranked: Sequence[Answer]) -> list[Answer]:
    """A figure comes from the first run that has it as well as any: as a value, a bound or a NaN."""
    best: dict[Column, tuple[tuple[bool, ...], str]] = {}
    for entry, values in ranked:
        for value in values:
            if value.column not in best or _quality(entry, value) > best[value.column][0]:
                best[value.column] = _quality(entry, value), entry.key
    chosen = (
        Answer(entry, [value for value in values if best[value.column][1] == entry.key])
        for entry, values in ranked
    )
    return [answer for answer in chosen if answer.values]


def _for_comparison(ranked: Sequence[Answer], quoted: Sequence[Answer]) -> list[Answer]:
    distinct: dict[object, Answer] = {}
    for answer in ranked:
        distinct.setdefault(
            (answer.entry.summary.settings.get("program"), answer.values[0].qualifier), answer
        )
    others = [
        each
        for each in distinct.values()
        if each.entry.verdict != "fail" and each.values[0].column == quoted[0].values[0].column
        if each.entry.key not in {answer.entry.key for answer in quoted}
    ]
    return sorted(others[:_MOST_OTHERS], key=lambda each: each.entry.key)
