"""Makes the live section of the page, from the last few files of the newest run.

Its figures are drawn every second, so they are plain.
"""

import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.programs import TIMESTAMP_PROGRAMS
from kelpiex._camera.reader import RawFile
from kelpiex._campaign.job import Job
from kelpiex._campaign.watch.samples import PEAK_HALF_WIDTH_PS, Differences, Groups, Sample, sample_of
from kelpiex._report.images import drawn
from kelpiex._report.page import Live
from kelpiex._runs.entry import Entry
from kelpiex._style.maps import draw_map
from kelpiex._style.style import (
    BLUE,
    GREEN,
    ORANGE,
    PS_PER_NS,
    RED,
    SKY,
    finish_chart,
    headroom,
    short,
    whole_ticks,
    with_error,
)
from kelpiex._util.errors import KelpieError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# For each file's number: a count, its error and the frames.
Curve = Mapping[int, tuple[float, float, int]]

RELOAD_S = 1
LAST_FEW = 5
HISTORY = 200  # files in the curves
CATCH_UP = 50  # of the files that were written before a look, no more than these are read
_READING_S = 0.4  # after this long, older files wait for the next round
_MOST_NOTES = 3
_MISSED_FILES = 3
_LEAST_PATIENCE_S, _FIRST_PATIENCE_S = 10, 60


class NewestRun:
    """Reads each file once, the newest first, and keeps a few kB of it."""

    def __init__(self) -> None:
        self.is_behind = False
        self._subject: object = None
        self._ending = ""
        self._samples: dict[RawFile, Sample | str] = {}  # or why there is none
        self._hitmaps: dict[RawFile, xr.Dataset] = {}

    def section(self, job: Job, found_groups: Mapping[str, Groups]) -> Live | None:
        """Returns the live section, or None if it has not changed."""
        groups = _stated_groups(job) or found_groups.get(job.name)
        entries = job.listing.entries[-HISTORY:]
        subject = job.name, job.listing.settings, groups
        if subject != self._subject:
            self._subject, self._samples = subject, {}
        before = set(self._samples), self._ending
        self._read(job, entries, groups)
        self._ending = _ending(entries[-1])
        if (set(self._samples), self._ending) == before:
            return None
        live = Live(
            job.name,
            reload_s=RELOAD_S,
            last_file_s=entries[-1].written_s,
            patience_s=_patience_s(entries),
            ending=self._ending,
        )

        samples = {
            entry.name.number: each
            for entry in entries
            if isinstance(each := self._samples.get(entry.file), Sample)
        }
        last = [entry for entry in entries[-LAST_FEW:] if isinstance(self._samples.get(entry.file), Sample)]
        lines = [_progress(job), *self._notes(entries[-LAST_FEW:])]
        if not last:
            return live._replace(lines=lines)
        recent = [samples[entry.name.number] for entry in last]
        span = _span(last)
        hitmaps = [self._hitmaps[entry.file] for entry in last if entry.file in self._hitmaps]
        pictures = [drawn(f"Hitmap, {span}", partial(_draw_hitmap, hitmaps=hitmaps, groups=groups or ()))]
        numbers = [f"{name} {_per_1000(*_singles(recent, name))}" for name in recent[-1].singles]
        summary = f"In 1,000 frames of {span}: hits of {', '.join(numbers)}"
        curves = {f"hits of {name}": _singles_by_file(samples, name) for name in recent[-1].singles}
        pairs = None
        if histograms := [each.differences for each in recent if each.differences]:
            # All files place the peak, so that it stays put while a mirror is off.
            peak = Differences.total(
                [each.differences for each in samples.values() if each.differences]
            ).peak_bins()
            total = Differences.total(histograms)
            n_frames = sum(each.n_frames for each in recent if each.differences)
            summary += f"; pairs {_per_1000(*total.pairs_in(peak), n_frames)}"
            summary += f", within {short(PEAK_HALF_WIDTH_PS / 1000)} ns of the peak (shaded)"
            pairs = {
                number: (*each.differences.pairs_in(peak), each.n_frames)
                for number, each in samples.items()
                if each.differences
            }
            shown = partial(
                _draw_peak,
                delta_ps=total.delta_ps,
                counts=total.counts,
                accidentals=total.accidentals,
                counted=peak,
            )
            pictures.append(drawn(f"Coincidence peak, {span}", shown))
        elif not groups and job.program in TIMESTAMP_PROGRAMS:
            lines.append(_NOT_FOUND_YET if job.choices.find_pairs else _NO_GROUPS)
        caption = "Singles and pairs against file" if pairs else "Singles against file"
        pictures.append(drawn(caption, partial(_draw_against_file, singles=curves, pairs=pairs)))
        return live._replace(lines=[lines[0], f"{summary}.", *lines[1:]], pictures=pictures)

    def _read(self, job: Job, entries: list[Entry], groups: Groups | None) -> None:
        files, last_few = ({entry.file for entry in each} for each in (entries, entries[-LAST_FEW:]))
        self._samples = {file: each for file, each in self._samples.items() if file in files}
        self._hitmaps = {file: each for file, each in self._hitmaps.items() if file in last_few}
        unread = [entry for entry in entries[-CATCH_UP:] if entry.file not in self._samples]
        deadline = time.monotonic() + _READING_S
        while unread:
            entry = unread.pop()
            try:
                self._samples[entry.file], hitmap = sample_of(job, entry, groups)
                if entry.file in last_few:
                    self._hitmaps[entry.file] = hitmap
            except KelpieError as error:
                self._samples[entry.file] = str(error).splitlines()[0]
            if time.monotonic() > deadline and not (unread and unread[-1].file in last_few):
                break
        self.is_behind = bool(unread)

    def _notes(self, entries: list[Entry]) -> list[str]:
        samples = [self._samples[entry.file] for entry in entries if entry.file in self._samples]
        notes = [
            note
            for each in samples
            for note in ([f"Left out: {each}"] if isinstance(each, str) else each.notes)
        ]
        return list(dict.fromkeys(notes))[-_MOST_NOTES:]


_NO_GROUPS = "For the coincidence peak, give the two groups of pixels with --a and --b, or pass --find-pairs."
_NOT_FOUND_YET = "The coincidence peak follows once the search has found the two groups of pixels."


def _stated_groups(job: Job) -> Groups | None:
    own = job.choices.options.get("coincidences", {})
    a, b = own.get("a", job.choices.a), own.get("b", job.choices.b)
    return (a, b) if a and b else None


def _progress(job: Job) -> str:
    newest, n_files = job.listing.entries[-1], len(job.listing.entries)
    written = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(newest.written_s))
    name = os.path.basename(newest.file.path)
    return f"{n_files:,} finished file{'s' * (n_files != 1)}. The last is {name}, written at {written}."


def _ending(newest: Entry) -> str:
    record = newest.record
    return f"metadata.json says {record.status!r}." if record and record.status and not record.running else ""


def _patience_s(entries: list[Entry]) -> float:
    """How long a running camera may go without finishing a file, to judge by the last ones."""
    pauses = np.diff([entry.written_s for entry in entries[-LAST_FEW:]])
    return (
        max(_MISSED_FILES * float(np.median(pauses)), _LEAST_PATIENCE_S) if len(pauses) else _FIRST_PATIENCE_S
    )


def _span(entries: list[Entry]) -> str:
    first, last = entries[0].name.number, entries[-1].name.number
    return "the last file" if first == last else f"files {first} to {last}"


def _singles(samples: list[Sample], name: str) -> tuple[float, float, int]:
    hits = sum(each.singles[name] for each in samples)
    return hits, max(hits, 1) ** 0.5, sum(each.n_frames for each in samples)


def _singles_by_file(samples: dict[int, Sample], name: str) -> dict[int, tuple[float, float, int]]:
    return {number: _singles([each], name) for number, each in samples.items()}


def _per_1000(count: float, error: float, n_frames: int) -> str:
    return with_error(1000 * count / n_frames, 1000 * error / n_frames) if n_frames else "unknown"


def _draw_hitmap(
    ax: "Axes", hitmaps: Sequence[xr.Dataset], groups: Sequence[Sequence[tuple[int, int]]]
) -> None:
    hits, n_frames = (
        np.sum([each[name].transpose("row", "col").values for each in hitmaps], axis=0)
        for name in ("hits", "n_frames")
    )
    pixels = {dim: hitmaps[0][dim].values for dim in ("row", "col")}
    per_frame = hits / np.where(n_frames > 0, n_frames, np.nan)
    draw_map(ax, xr.DataArray(per_frame, pixels, tuple(pixels), attrs={"long_name": "hits per frame"}))
    for name, group in zip("AB", groups, strict=False):
        (bottom, left), (top, right) = np.min(group, axis=0) - 0.5, np.max(group, axis=0) + 0.5
        outline = [left, right, right, left, left], [bottom, bottom, top, top, bottom]
        ax.plot(*outline, color="white", linewidth=1, scalex=False, scaley=False)
        ax.text(right + 0.3, top, name, color="white", va="top", clip_on=True)


def _draw_peak(
    ax: "Axes",
    delta_ps: NDArray[Any],
    counts: NDArray[Any],
    accidentals: NDArray[Any],
    counted: NDArray[np.bool_],
) -> None:
    delta_ns = delta_ps / PS_PER_NS
    ax.axvspan(delta_ns[counted][0], delta_ns[counted][-1], color=ORANGE, alpha=0.15, linewidth=0)
    ax.plot(delta_ns, counts, drawstyle="steps-mid", color=BLUE, linewidth=1.2, label="same frame")
    ax.plot(delta_ns, accidentals, color=GREEN, linewidth=1.5, label="accidentals")
    ax.set_ylim(0, max(1, ax.get_ylim()[1]))
    headroom(ax, 0.12)
    ax.margins(x=0)
    finish_chart(ax, "time difference B - A [ns]", "counts in a bin", ncols=2, borderaxespad=0)


def _draw_against_file(ax: "Axes", singles: Mapping[str, Curve], pairs: Curve | None) -> None:
    for (label, curve), colour in zip(singles.items(), (BLUE, SKY), strict=False):
        _draw_curve(ax, curve, colour, label)
    finish_chart(ax, "file", "hits in 1,000 frames", loc="upper left", ncols=2, borderaxespad=0)
    whole_ticks(ax.xaxis)
    if pairs:
        right = ax.twinx()
        _draw_curve(right, pairs, RED, "pairs")
        headroom(right, 0.6)  # keeps it below the singles
        right.set_ylabel("pairs in 1,000 frames", color=RED)
        right.tick_params(axis="y", colors=RED)
        right.spines["top"].set_visible(False)


def _draw_curve(ax: "Axes", curve: Curve, colour: str, label: str) -> None:
    counts, errors, n_frames = np.array(list(curve.values()), float).T
    scale = 1000 / np.where(n_frames > 0, n_frames, np.nan)
    ax.plot(list(curve), scale * counts, ".-", color=colour, linewidth=1, markersize=4, label=label)
    band = scale * (counts - errors), scale * (counts + errors)
    ax.fill_between(list(curve), *band, color=colour, alpha=0.2, linewidth=0)
    ax.set_ylim(min(0, ax.dataLim.ymin), 1.25 * max(ax.dataLim.ymax, 1e-9))
