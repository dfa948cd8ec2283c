"""Finds the frames of a file that are no data, so that no sum sees them.

The verdict on a frame rests on the whole sensor and on its file, whatever is selected and however it is
cut. A clean stretch needs one quick look. The rest of the file is consulted only for a stretch that starts
or ends idle, or that holds a long gap or a suspect frame.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._archive.reader import ArchivedFile, open_blocks
from kelpiex._camera.frame import PIXELS, SIDE, decode, is_idle
from kelpiex._camera.reader import RawFile, open_slots
from kelpiex._physics.sensor.bursts import (
    dropouts,
    gap_lengths,
    garbage,
    reference_frames,
    shortest_dropout,
    surplus_idle,
)
from kelpiex._tiles.tile import Flags, NoData, Stretch

_FIRST_STEP, _LONGEST_STEP = 64, 2048


class Screen(ABC):
    """Tells which frames of one file are idle or garbage."""

    @abstractmethod
    def live(self) -> range:
        """Returns the frames between the idle stretches at its ends."""

    @abstractmethod
    def dropouts(self, stretch: Stretch, idle: Flags | None, frames: range) -> list[range]:
        """Returns the idle stretches inside it, or at least those that reach these frames.

        `idle` are their flags. The frames rise from call to call.
        """

    @abstractmethod
    def reference(self) -> NDArray[Any]:
        """Returns the values (frame, pixel) of its reference frames."""

    def no_data(self, stretch: Stretch, first: int, n_frames: int, *, counts: bool) -> NoData | None:
        """Flags the idle and garbage frames of a stretch. Returns None if it has none."""
        (idle, suspects), own = stretch.suspects(), range(first, first + n_frames)
        stretch.screened_idle = idle
        live = self.live() if idle is not None and (idle[0] or idle[-1]) else own
        inside = [
            each for each in self.dropouts(stretch, idle, own) if each.start < own.stop and first < each.stop
        ]
        if not len(suspects) and not inside and live.start <= first and own.stop <= live.stop:
            return None
        frames, is_garbage = np.arange(first, own.stop), np.zeros(n_frames, bool)
        is_idle = (frames < live.start) | (frames >= live.stop)
        for each in inside:
            is_idle |= (frames >= each.start) & (frames < each.stop)
        if len(suspects):
            is_garbage[garbage(suspects, self.reference(), counts=counts)] = True
        return NoData(is_idle, is_garbage)


class FileScreen(Screen):
    """Reads what it is asked for, once. `sibling` is another file of the same run."""

    def __init__(self, file: RawFile, sibling: RawFile | None, *, counts: bool) -> None:
        self._file, self._sibling, self._counts = file, sibling, counts
        self._live: range | None = None
        self._reference: NDArray[np.int16] | None = None
        self._dropouts: list[range] | None = None
        self._seen_to, self._live_gap = 0, 0

    def live(self) -> range:
        if self._live is None:
            n_frames = self._file.nframes
            leading, seen = _surplus_at_end(self._file, at_start=True)
            if not seen.all():
                self._live = range(leading, n_frames - _surplus_at_end(self._file, at_start=False)[0])
            elif self._sibling:
                # Only another file of the run can tell an unwritten file from a dark one.
                other = _idle_flags(self._sibling, 0, min(self._sibling.nframes, 8 * _LONGEST_STEP))
                is_unwritten = surplus_idle(np.append(seen, other[np.argmin(other) :]))
                self._live = range(0 if is_unwritten else n_frames)
            else:
                self._live = range(n_frames)
        return self._live

    def dropouts(self, stretch: Stretch, idle: Flags | None, frames: range) -> list[range]:
        follows, self._seen_to = frames.start <= self._seen_to, frames.stop
        if self._dropouts is None and idle is not None:
            head, tail, longest, live_gap = gap_lengths(idle)
            self._live_gap = max(self._live_gap, live_gap)
            enough = shortest_dropout(self._live_gap)
            # A gap that began in the stretch before was followed to its end then.
            before = self._idle_beyond(stretch, frames.start, -enough) if head and not follows else 0
            after = self._idle_beyond(stretch, frames.stop, enough) if tail else 0
            if max(longest, before + head + after * (head == len(idle)), tail + after) >= enough:
                self._dropouts = dropouts(_idle_flags(self._file, 0, self._file.nframes))
        return self._dropouts or []

    def _idle_beyond(self, stretch: Stretch, edge: int, reach: int) -> int:
        """Counts the idle frames in a row from an edge between frames, backwards if `reach` is negative."""
        n, most = 0, min(abs(reach), self._file.nframes - edge if reach > 0 else edge)
        flags = stretch.idle_in_file or partial(_idle_flags, self._file)
        while n < most:
            far = min(2 * n + 4, n + _LONGEST_STEP, most)
            ends = (edge + n, edge + far) if reach > 0 else (edge - far, edge - n)
            idle = flags(*ends)[:: 1 if reach > 0 else -1]
            if not idle.all():
                return n + int(idle.argmin())
            n = far
        return n

    def reference(self) -> NDArray[np.int16]:
        if self._reference is None:
            live = self.live()
            frames = reference_frames(live.start, live.stop).tolist()
            values = np.empty((len(frames), SIDE, SIDE), np.int16)
            with open_slots(self._file) as reader:
                for number, frame in enumerate(frames):
                    words, out = reader.read(frame, frame + 1), values[number : number + 1]
                    decode(words, "photon_counts" if self._counts else "time_series", out)
            self._reference = values.reshape(-1, PIXELS)
        return self._reference


def _surplus_at_end(file: RawFile, *, at_start: bool) -> tuple[int, Flags]:
    """Reads inwards from one end until the answer is known. Also gives the idle flags that it has seen."""
    seen, step, n_frames = np.empty(0, bool), _FIRST_STEP, file.nframes
    while (surplus := surplus_idle(seen, complete=len(seen) == n_frames)) is None:
        near, far = len(seen), min(len(seen) + step, n_frames)
        more = _idle_flags(file, *((near, far) if at_start else (n_frames - far, n_frames - near)))
        seen = np.append(seen, more if at_start else more[::-1])
        step = 2 * len(seen)
    return surplus, seen


def _idle_flags(file: RawFile, start: int, stop: int) -> Flags:
    if isinstance(file, ArchivedFile):
        with open_blocks(file.stored_in) as blocks:
            member, edges = file.member_of(blocks.index), blocks.index.parts["offsets"].edges
            if file.offset == member.frames_offset and stop <= member.n_frames:
                start, stop = member.first_frame + start, member.first_frame + stop
                low, high = int(edges.searchsorted(start, "right")) - 1, int(edges.searchsorted(stop))
                return blocks.part("idle", low, high)[start - edges[low] : stop - edges[low]] != 0
    with open_slots(file) as reader:
        steps = range(start, stop, _LONGEST_STEP)
        return np.concatenate([is_idle(reader.read(at, min(at + _LONGEST_STEP, stop))) for at in steps])
