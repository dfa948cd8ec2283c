"""Computes what the explorer shows, first from a few frames and then from more. Nothing here draws.

Each answer is that of the public measurements on the first frames of the selection. So it is corrected and
screened like any result, and a script can repeat it exactly.
"""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._engine import registry
from kelpiex._engine.frames import frames_of
from kelpiex._engine.graph import Request
from kelpiex._engine.measurement import Analysis, execute, read_now
from kelpiex._measurements.common.gates import gate
from kelpiex._measurements.pairs.pair_groups import pair_groups
from kelpiex._util.errors import KelpieError

QUICK_FRAMES = 20_000  # 41 MB, which the system's file cache keeps in memory between drags
_GROWTH = 4  # all steps together then read a third more than the last
_MOST_FILES_AT_ONCE, _MOST_FRAMES_AT_ONCE = 64, 500_000  # of the rate against file
_ARRIVAL_BINS = 400
_REST_S = 0.3  # after a first answer, in which nothing competes with its drawing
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


class _Finished(BaseException):
    """Ends the thread of a question that is answered or no longer asked. No handler of faults catches it."""


@dataclass(frozen=True)
class _Checkpoint:
    """A sum of nothing. It is called for each tile of a read, and so can hold or end that read."""

    reached: Callable[[], None]
    lookahead: int = 0

    def start(self, grid: Any, n_files: int) -> None:
        return None

    def add(self, state: None, tile: Any) -> None:
        self.reached()

    def totals(self, state: None) -> dict[str, Any]:
        return {}


def _read(checkpoint: _Checkpoint, asked: Mapping[str, Sequence[Request]]) -> Any:
    """Read on this thread, and without Dask's global callbacks, which two threads cannot share."""
    first = [request for requests in asked.values() for request in requests][:1]
    held = {"checkpoint": [Request(each.reading, checkpoint, "checkpoint") for each in first]}
    return read_now({**asked, **held}, scheduler="synchronous", callbacks=())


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

    def answer(
        self, question: Question, before: Answer | None, n_first: int, checkpoint: _Checkpoint
    ) -> Answer:
        """The next answer after `before`. The first one covers `n_first` frames."""
        n_before = before.n_frames if before else 0
        n_frames = min(len(question.frames), max(n_first, _GROWTH * n_before))
        try:
            if question.topic == "files":
                return self._more_files(question, n_before, checkpoint)
            results, problem = self._measure(question, question.frames[:n_frames], checkpoint)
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

    def _measure(
        self, question: Question, frames: range, checkpoint: _Checkpoint
    ) -> tuple[dict[str, Any], str]:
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
        results = execute(part, analyses, partial(_read, checkpoint), attempt=attempt)
        return results, problems[0] if problems else ""

    def _more_files(self, question: Question, n_before: int, checkpoint: _Checkpoint) -> Answer:
        starts = self.file_starts
        first = int(np.searchsorted(starts, n_before))
        most_frames = min(_MOST_FRAMES_AT_ONCE, max(_GROWTH * n_before, _GROWTH * QUICK_FRAMES))
        stop = int(np.searchsorted(starts, n_before + most_frames, "right")) - 1
        stop = min(max(stop, first + 1), first + _MOST_FILES_AT_ONCE)
        hitmap = self._measure(question, range(n_before, starts[stop]), checkpoint)[0]["hitmap"]
        if hitmap.sizes["file"] != stop - first:
            raise KelpieError("The frames of the files are mixed. Select them in their order.")
        self._file_rates[first:stop] = pixel_rates(hitmap).transpose("file", "row", "col").values
        results = {"rates": self._file_rates[:stop]}
        return Answer(question, int(starts[stop]), results, is_final=stop == len(starts) - 1)


class Answers:
    """The latest answer to each open question, and the threads that improve them.

    Each question has a thread until its answer is final. They take turns: only the most urgent one reads,
    and the others wait in the middle of their reads.
    """

    def __init__(self, subject: Subject, *, in_background: bool) -> None:
        self._subject, self._in_background = subject, in_background
        # Without a second picture to come, the first is worth a longer read.
        self._n_first = QUICK_FRAMES if in_background else 5 * QUICK_FRAMES
        self._latest: dict[Question, Answer | None] = {}
        self._threads: dict[Question, threading.Thread] = {}
        self._leaving: list[threading.Thread] = []
        self._changed = threading.Condition()
        self._rest_until = 0.0
        self._failure: Exception | None = None

    def ask(self, *questions: Question, at_once: bool = False) -> None:
        """These replace the open questions. Work on the others stops at its next tile."""
        with self._changed:
            self._latest = {each: self._latest.get(each) for each in questions}
            self._rest_until = time.monotonic() + _REST_S
            self._changed.notify_all()
            if self._in_background and not at_once:
                for question in set(self._unfinished()) - self._threads.keys():
                    thread = threading.Thread(None, self._work, "kelpiex-explore", [question], daemon=True)
                    self._threads[question] = thread
                    thread.start()
                return
        while due := [
            each for each in self._unfinished() if not self._latest[each] or each.topic == "search"
        ]:
            self._improve(due[0], lambda: None)

    def latest(self) -> dict[Question, Answer | None]:
        """An unexpected error of a thread is raised here, once."""
        with self._changed:
            failure, self._failure = self._failure, None
            if failure:
                raise failure
            return dict(self._latest)

    def wait(self, *, for_all_frames: bool) -> None:
        while for_all_frames and not self._in_background and (due := self._unfinished()):
            self._improve(due[0], lambda: None)
        with self._changed:
            while self._threads and any(for_all_frames or self._is_new(each) for each in self._unfinished()):
                self._changed.wait(0.1)  # with a timeout, Ctrl-C works on Windows too

    def close(self) -> None:
        with self._changed:
            self._latest, threads = {}, [*self._threads.values(), *self._leaving]
            self._changed.notify_all()
        for thread in threads:
            thread.join()

    def _is_new(self, question: Question) -> bool:
        """Whether it still lacks the quick answer that a drag waits for."""
        return question.topic not in ("files", "search") and not self._latest[question]

    def _unfinished(self) -> list[Question]:
        """The most urgent first: new questions, then a search, then those of which least has been read."""
        with self._changed:
            urgency = {
                question: (
                    not self._is_new(question),
                    question.topic != "search",
                    answer.n_frames if answer else 0,
                )
                for question, answer in self._latest.items()
                if not (answer and answer.is_final)
            }
        return sorted(urgency, key=urgency.__getitem__)

    def _await_turn(self, question: Question) -> None:
        with self._changed:
            while question in (unfinished := self._unfinished()):
                rest_s = 0 if self._is_new(question) else self._rest_until - time.monotonic()
                if question == unfinished[0] and rest_s <= 0:
                    return
                self._changed.wait(rest_s if rest_s > 0 else None)
            self._leaving = [self._threads.pop(question), *filter(threading.Thread.is_alive, self._leaving)]
        raise _Finished

    def _work(self, question: Question) -> None:
        with suppress(_Finished):
            while True:
                self._await_turn(question)
                try:
                    self._improve(question, partial(self._await_turn, question))
                except Exception as error:
                    self._failure = error
                    self._keep(Answer(question, 0, problem=f"{type(error).__name__}: {error}"))

    def _improve(self, question: Question, at_each_tile: Callable[[], None]) -> None:
        n_first = max(self._n_first, 5 * QUICK_FRAMES * (question.topic == "search"))
        before = self._latest.get(question)
        self._keep(self._subject.answer(question, before, n_first, _Checkpoint(at_each_tile)))

    def _keep(self, answer: Answer) -> None:
        with self._changed:
            if answer.question in self._latest:
                if self._is_new(answer.question):
                    self._rest_until = time.monotonic() + _REST_S
                self._latest[answer.question] = answer
            self._changed.notify_all()
