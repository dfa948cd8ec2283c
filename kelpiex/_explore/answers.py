"""Computes what the explorer shows, first from a few frames and then from more. Nothing here draws.

Each answer is that of the public measurements on the first frames of the selection. So it is corrected and
screened like any result, and a script can repeat it exactly.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._engine import registry
from kelpiex._engine.frames import frames_of
from kelpiex._engine.measurement import Analysis, execute, read_now
from kelpiex._measurements.common.gates import gate
from kelpiex._measurements.pairs.pair_groups import pair_groups
from kelpiex._util.errors import KelpieError

QUICK_FRAMES = 20_000  # 41 MB, which the system's file cache keeps in memory between drags
_GROWTH = 4  # all steps together then read a third more than the last
_MOST_FILES_AT_ONCE, _MOST_FRAMES_AT_ONCE = 64, 500_000  # of the rate against file
_ARRIVAL_BINS = 400
# A histogram takes 450 kB for each pair of pixels, or 190 kB with two lags.
_MOST_PAIRS_WITH_ALL_LAGS, MOST_PAIRS = 200, 2500

Group = tuple[tuple[int, int], ...]
Topic = Literal["pairs", "map", "arrivals", "files", "search"]


class Question(NamedTuple):
    """All that one panel depends on."""

    topic: Topic
    frames: range
    gate: tuple[float, float] | None = None
    a: Group = ()
    b: Group = ()


@dataclass(frozen=True)
class Answer:
    question: Question
    n_frames: int  # it covers the first of the question's frames
    results: Mapping[str, Any] = field(default_factory=dict)  # by analysis
    problem: str = ""  # why a result is missing
    is_final: bool = True


class _Cancelled(BaseException):
    """Not an Exception, so that nothing on the way takes it for a fault."""


def pixel_rates(hitmap: xr.Dataset) -> xr.DataArray:
    """Hits a frame where the frame period is unknown. A saturated pixel has its lower bound."""
    if not hitmap["frame_period_s"] > 0:
        return hitmap["hits_per_frame"]
    rate = hitmap["rate"]
    return (
        rate.copy(data=np.fmax(rate.values, hitmap["rate_lower"].values)) if "rate_lower" in hitmap else rate
    )


class Subject:
    """A run, and the options that hold for all questions about it."""

    def __init__(self, run: xr.Dataset, calibration: xr.Dataset | None, period_s: float | None) -> None:
        self.run, self.calibration, self.period_s = run, calibration, period_s
        self.start = frames_of(run.isel(frame=slice(QUICK_FRAMES)))
        self.n_frames: int = run.sizes["frame"]

    @cached_property
    def file_starts(self) -> NDArray[np.int64]:
        """The first frame of each file, and then the number of frames."""
        return np.cumsum([0, *frames_of(self.run).files.frames])

    @cached_property
    def _file_rates(self) -> NDArray[np.float32]:
        """(file, row, col), filled from the start as the files are read."""
        return np.empty((len(self.file_starts) - 1, *self.start.masked.shape), np.float32)

    def selected(self, frames: range, times: tuple[float, float] | None) -> xr.Dataset:
        part = self.run.isel(frame=slice(frames.start, frames.stop))
        return gate(part, *times, calibration=self.calibration, period_s=self.period_s) if times else part

    def analyses(self, question: Question) -> dict[str, dict[str, Any]]:
        """The analyses that answer a question, with their options."""
        timed = {} if self.calibration is None else {"calibration": self.calibration}
        if question.topic == "pairs":
            n_pairs = len(question.a) * len(question.b)
            if n_pairs > MOST_PAIRS:
                raise KelpieError(
                    f"A and B make {n_pairs:,} pairs of pixels, and the explorer takes {MOST_PAIRS:,}. "
                    "Choose smaller regions, or use kx.joint_distribution for wide beams."
                )
            lags = {"max_lag": 2} if n_pairs > _MOST_PAIRS_WITH_ALL_LAGS else {}
            histogram = {"a": list(question.a), "b": list(question.b)} | lags | timed
            return {"coincidences": histogram, "fit_peak": {}, "pair_statistics": {}}
        if question.topic == "arrivals":
            period_s = self.period_s or self.start.settings["clock_period_s"] or 200e-9
            bins = {"bin_s": max(50e-12, float(f"{period_s / _ARRIVAL_BINS:.3g}"))}
            return {"arrival_histogram": bins | timed | ({"period_s": period_s} if self.period_s else {})}
        if question.topic == "search":
            return {"find_pairs": timed}
        return {"hitmap": {"by_file": True} if question.topic == "files" else {}}

    def labels_of(self, question: Question) -> dict[str, list[int]]:
        """The rows and columns that are enough to answer it, if not all are needed."""
        pixels = question.a + question.b if question.topic == "arrivals" else ()
        return {dim: sorted({each[n] for each in pixels}) for n, dim in enumerate(("row", "col")) if pixels}

    def answer(self, question: Question, before: Answer | None, n_first: int, **scheduling: Any) -> Answer:
        """The next answer after `before`. The first one covers `n_first` frames."""
        n_before = before.n_frames if before else 0
        n_frames = min(len(question.frames), max(n_first, _GROWTH * n_before))
        try:
            if question.topic == "files":
                return self._more_files(question, n_before, **scheduling)
            results, problem = self._measure(question, question.frames[:n_frames], **scheduling)
        except (KelpieError, OSError) as error:
            # What was found before a damaged file stays on show.
            return Answer(question, n_before, before.results if before else {}, str(error))
        is_final = n_frames == len(question.frames)
        if "find_pairs" in results:
            try:
                results, is_final = {"groups": pair_groups(results["find_pairs"])}, True
            except KelpieError as error:
                results, problem = {}, str(error)
        return Answer(question, n_frames, results, problem, is_final)

    def _measure(self, question: Question, frames: range, **scheduling: Any) -> tuple[dict[str, Any], str]:
        """The first analysis must succeed. Of those that follow it, the first failure is returned."""
        part = frames_of(self.selected(frames, question.gate).sel(self.labels_of(question)))
        kinds, problems = registry.analyses(), []
        analyses = {name: Analysis(kinds[name], its) for name, its in self.analyses(question).items()}

        @contextmanager
        def attempt(name: str) -> Iterator[None]:
            try:
                yield
            except KelpieError as error:
                if not kinds[name].follows:
                    raise
                problems.append(str(error))

        for name in [name for name in analyses if kinds[name].follows]:
            if lack := kinds[name].obstacle(part.situation((), named=True)):
                problems.append(lack)
                del analyses[name]
        results = execute(part, analyses, partial(read_now, **scheduling), attempt=attempt)
        return results, problems[0] if problems else ""

    def _more_files(self, question: Question, n_before: int, **scheduling: Any) -> Answer:
        starts = self.file_starts
        first = int(np.searchsorted(starts, n_before))
        most_frames = min(_MOST_FRAMES_AT_ONCE, max(_GROWTH * n_before, _GROWTH * QUICK_FRAMES))
        stop = int(np.searchsorted(starts, n_before + most_frames, "right")) - 1
        stop = min(max(stop, first + 1), first + _MOST_FILES_AT_ONCE)
        hitmap = self._measure(question, range(n_before, starts[stop]), **scheduling)[0]["hitmap"]
        if hitmap.sizes["file"] != stop - first:
            raise KelpieError("The frames of the files are mixed. Select them in their order.")
        self._file_rates[first:stop] = pixel_rates(hitmap).transpose("file", "row", "col").values
        results = {"rates": self._file_rates[:stop]}
        return Answer(question, int(starts[stop]), results, is_final=stop == len(starts) - 1)


class Answers:
    """The latest answer to each open question, and the threads that improve them.

    One thread gives first answers. The other reads on, and rests while the first has work. Both end when
    there is nothing left to do.
    """

    def __init__(self, subject: Subject, *, in_background: bool) -> None:
        self._subject, self._in_background = subject, in_background
        # Without a second picture to come, the first is worth a longer read.
        self._n_first = QUICK_FRAMES if in_background else 5 * QUICK_FRAMES
        self._latest: dict[Question, Answer | None] = {}
        self._threads: dict[bool, threading.Thread] = {}  # by whether it gives first answers
        self._changed = threading.Condition()
        self._failure: Exception | None = None

    def ask(self, *questions: Question, at_once: bool = False) -> None:
        """These replace the open questions. Work on the others stops after its current task."""
        with self._changed:
            self._latest = {each: self._latest.get(each) for each in questions}
            self._changed.notify_all()
        if at_once or not self._in_background:
            while question := self._next(lambda each: not self._latest[each] or each.topic == "search"):
                self._improve(question)
            return
        with self._changed:
            for quick in {True, False} - self._threads.keys():
                thread = threading.Thread(
                    target=self._work, args=[quick], name="kelpiex-explore", daemon=True
                )
                self._threads[quick] = thread
                thread.start()

    def latest(self) -> dict[Question, Answer | None]:
        """An unexpected error of a thread is raised here, once."""
        with self._changed:
            failure, self._failure = self._failure, None
            if failure:
                raise failure
            return dict(self._latest)

    def wait(self, *, for_all_frames: bool) -> None:
        while for_all_frames and not self._in_background and (question := self._next(lambda each: True)):
            self._improve(question)
        with self._changed:
            while self._threads and self._next(lambda each: for_all_frames or self._is_quick(each)):
                self._changed.wait(0.1)  # with a timeout, Ctrl-C works on Windows too

    def close(self) -> None:
        with self._changed:
            self._latest, threads = {}, list(self._threads.values())
            self._changed.notify_all()
        for thread in threads:
            thread.join()

    def _is_quick(self, question: Question) -> bool:
        return question.topic not in ("files", "search") and not self._latest[question]

    def _next(self, suits: Callable[[Question], bool]) -> Question | None:
        """The search that the user waits for, and else the question of which least has been read."""
        with self._changed:
            unfinished = {
                question: (question.topic != "search", answer.n_frames if answer else 0)
                for question, answer in self._latest.items()
                if not (answer and answer.is_final) and suits(question)
            }
        return min(unfinished, key=unfinished.__getitem__, default=None)

    def _work(self, quick: bool) -> None:
        while True:
            with self._changed:
                if not (question := self._next(lambda each: self._is_quick(each) == quick)):
                    if quick or not self._next(self._is_quick):
                        del self._threads[quick]
                        self._changed.notify_all()
                        return
                    self._changed.wait()
                    continue
            try:
                self._improve(question, rests=not quick)
            except Exception as error:
                with self._changed:
                    self._failure = error
                self._keep(Answer(question, 0, problem=f"{type(error).__name__}: {error}"))

    def _improve(self, question: Question, *, rests: bool = False) -> None:
        def before_task(*details: Any) -> None:
            with self._changed:
                self._changed.wait_for(lambda: not (rests and self._next(self._is_quick)))
                if question not in self._latest:
                    raise _Cancelled

        # Callbacks that are passed in belong to this computation alone. They are (start, start_state,
        # pretask, posttask, finish).
        scheduling = {"scheduler": "synchronous", "callbacks": [(None, None, before_task, None, None)]}
        n_first = max(self._n_first, 5 * QUICK_FRAMES * (question.topic == "search"))
        try:
            before_task()
            self._keep(self._subject.answer(question, self._latest.get(question), n_first, **scheduling))
        except _Cancelled:
            return

    def _keep(self, answer: Answer) -> None:
        with self._changed:
            if answer.question in self._latest:
                self._latest[answer.question] = answer
            self._changed.notify_all()
