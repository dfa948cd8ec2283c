"""Reads tiles on the general path: from the blocks of any Dask array, with the labels of their frames."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize
from numpy.typing import NDArray

from kelpiex._camera import blocks
from kelpiex._camera.frame import MAX_CODE, PIXELS, SATURATED
from kelpiex._physics.sensor.bursts import FEWEST_EQUAL, dropouts, reference_frames, surplus_idle, suspects_in
from kelpiex._tiles.hits import Hits, Pixels
from kelpiex._tiles.screening import Screen
from kelpiex._tiles.tile import Flags, Grid, NoData, Part, Parts, PixelSums, Stretch, Tile, cuts
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import require_memory

_END_FRAMES = 2**14  # of a file whose frames have no `valid` label, so many at each end are looked at


class Arrays(NamedTuple):
    """The frames (row, col, frame) and their labels, chunked alike. None is a label that they lack."""

    data: da.Array
    file_id: da.Array
    frame_in_file: da.Array
    idle: da.Array | None
    valid: da.Array | None

    @property
    def present(self) -> list[da.Array]:
        return [array for array in self if array is not None]


class BlockSpan(NamedTuple):
    """The frames that one block holds of one file."""

    block: int
    file_id: int
    number: int  # among the Dataset's files
    first: int
    last: int


@dataclass(frozen=True, eq=False)
class ArraySource:
    name: str  # of the run, for messages
    arrays: Arrays
    spans: tuple[BlockSpan, ...]
    interleaved: bool  # whether two blocks hold overlapping stretches of one file

    @cached_property
    def token(self) -> str:
        return tokenize(*(None if array is None else array.name for array in self.arrays))

    @property
    def n_frames(self) -> int:
        return int(self.arrays[0].shape[-1])

    def split(self, lookahead: int, frames_per_task: int) -> Parts:
        """Makes a task of each block. It gets its look-ahead from the blocks that go on with its files."""
        if self.interleaved and lookahead:
            return self._in_one_block().split(lookahead, frames_per_task)
        by_block, by_file = defaultdict(list), defaultdict(list)
        for span in sorted(self.spans, key=lambda span: span.first):
            by_block[span.block].append(span)
            by_file[span.file_id].append(span)
        layer: dict[Any, Any] = {}
        parts = []
        screens = {} if self.arrays.valid is not None else self._screens(by_file, layer)
        for block, spans in sorted(by_block.items()):
            heads = []
            for span in spans if lookahead else ():
                for later in by_file[span.file_id]:
                    if span.last < later.first <= span.last + lookahead:
                        heads.append((f"head-{lookahead}-{self.token}", later.block, later.number))
                        layer[heads[-1]] = (partial(_head, later, lookahead), *self._keys(later.block))
            its_screens = [screens[span.file_id] for span in spans if screens]
            parts.append(Part(partial(_tiles, spans, lookahead), [heads, its_screens, *self._keys(block)]))
        return Parts(parts, layer, self.arrays.present)

    def _screens(self, by_file: dict[int, list[BlockSpan]], layer: dict[Any, Any]) -> dict[int, Any]:
        """Adds the tasks that judge each file by its ends, for frames that have no label to say it."""
        screens = {}
        for file_id, spans in by_file.items():
            frames, ends = range(spans[0].first, max(span.last for span in spans) + 1), []
            for span in spans:
                if span.first in frames[:_END_FRAMES] or span.last in frames[-_END_FRAMES:]:
                    ends.append((f"end-{self.token}", span.block, span.number))
                    layer[ends[-1]] = (partial(_end, file_id, frames), *self._keys(span.block)[:4])
            screens[file_id] = (f"screen-{self.token}", spans[0].number)
            layer[screens[file_id]] = (_screen, ends)
        return screens

    def _keys(self, block: int) -> list[Any]:
        return [None if a is None else (a.name, *(0,) * (a.ndim - 1), block) for a in self.arrays]

    def _in_one_block(self) -> "ArraySource":
        what = f"Pairing the shuffled frames of {self.name}"
        require_memory(3 * int(self.arrays[0].nbytes), what, "Select them in order.")
        spans = {span.file_id: span._replace(block=0) for span in self.spans}
        arrays = Arrays._make(None if array is None else array.rechunk(-1) for array in self.arrays)
        return ArraySource(self.name, arrays, tuple(spans.values()), False)


class _Head(NamedTuple):
    file_id: int
    frames: NDArray[np.int64]
    values: NDArray[Any]  # (frame, pixel)
    valid: Flags


def by_frame(block: NDArray[Any]) -> NDArray[Any]:
    """Reshapes a block to (frame, pixel).

    Decoded blocks lie in memory that way, so for them this is a view.
    """
    return np.moveaxis(block, -1, 0).reshape(block.shape[-1], block.shape[0] * block.shape[1])


def _head(span: BlockSpan, lookahead: int, *arrays: Any) -> _Head:
    data, file_id, frame_in_file, _, valid = arrays
    near = (file_id == span.file_id) & (frame_in_file < span.first + lookahead)
    is_valid = near if valid is None else valid
    return _Head(span.file_id, frame_in_file[near], by_frame(data[..., near]), is_valid[near])


def _end(own_id: int, frames: range, *arrays: Any) -> tuple[NDArray[np.int64], Flags, NDArray[Any]]:
    """Returns what one block holds of a file's ends: frames, their idle flags, and the reference frames'
    values.
    """
    data, file_id, frame_in_file, idle = arrays
    own, values = file_id == own_id, by_frame(np.asarray(data))
    if idle is None:  # a few pixels without a hit say nothing about the camera
        idle = (values <= 0).all(axis=1) if values.shape[1] == PIXELS else np.zeros(len(values), bool)
    first, last = frames[:_END_FRAMES], frames[-_END_FRAMES:]
    near = own & ((frame_in_file < first.stop) | (frame_in_file >= last.start))
    is_reference = own & np.isin(frame_in_file, reference_frames(first.start, first.stop))
    return frame_in_file[near], idle[near], values[is_reference]


class _Judged(Screen):
    def __init__(self, live: range, inside: list[range], reference: NDArray[Any]) -> None:
        self._live, self._inside, self._reference = live, inside, reference

    def live(self) -> range:
        return self._live

    def dropouts(self, stretch: Stretch, idle: Flags | None, frames: range) -> list[range]:
        return self._inside

    def reference(self) -> NDArray[Any]:
        return self._reference


def _screen(ends: list[tuple[NDArray[np.int64], Flags, NDArray[Any]]]) -> Screen:
    frames, idle, reference = map(np.concatenate, zip(*ends, strict=True))
    frames, idle = np.sort(frames), idle[np.argsort(frames)]
    leading, trailing = surplus_idle(idle) or 0, surplus_idle(idle[::-1]) or 0
    inside = [range(frames[each.start], frames[each.stop - 1] + 1) for each in dropouts(idle)]
    # Nothing is known of frames that were not seen.
    inside = [each for each in inside if np.isin(each, frames).all()]
    return _Judged(range(frames[leading], frames[-1 - trailing] + 1), inside, reference)


def _tiles(
    spans: list[BlockSpan], lookahead: int, grid: Grid, heads: list[_Head], screens: list[Any], *arrays: Any
) -> Iterator[Tile]:
    data, file_id, frame_in_file, idle, valid = arrays
    values = by_frame(np.asarray(data))
    for span in sorted(spans, key=lambda span: span.number):
        own = np.flatnonzero(file_id == span.file_id)
        own = own[np.argsort(frame_in_file[own], kind="stable")]
        later = [head for head in heads if head.file_id == span.file_id]
        ahead_frames = np.concatenate([own[:0], *(head.frames for head in later)])
        order = np.argsort(ahead_frames)
        ahead = np.concatenate([values[:0], *(head.values for head in later)])[order]
        frames = np.concatenate([frame_in_file[own], ahead_frames[order]], dtype=np.int64)
        if valid is not None:
            ahead_valid = np.concatenate([valid[:0], *(head.valid for head in later)])[order]
            is_valid = np.concatenate([valid[own], ahead_valid])
        for cut in cuts(frames, len(own), blocks.TILE, lookahead):
            start, stop = np.searchsorted(frames, [cut.first, cut.first + cut.n_frames])
            rows, at = own[start:stop], frames[start:stop] - cut.first
            if len(rows) == cut.n_frames and (np.diff(rows) == 1).all():
                tile = values[rows[0] : rows[-1] + 1]
            else:
                tile = np.zeros((cut.n_frames, values.shape[1]), values.dtype)
                tile[at] = np.concatenate([values[rows], ahead[: len(at) - len(rows)]])
            is_idle = np.zeros(cut.n_frames, bool)
            is_idle[at[: len(rows)]] = False if idle is None else idle[rows]
            stretch, no_data = Values(tile, grid.counts, is_idle), None
            if valid is None:
                no_data = screens[spans.index(span)].no_data(
                    stretch, cut.first, cut.n_frames, counts=grid.counts
                )
            elif not is_valid[start:stop].all():
                invalid = np.zeros(cut.n_frames, bool)
                invalid[at] = ~is_valid[start:stop]
                empty = ~(tile > 0).any(axis=1) if idle is None else is_idle
                no_data = NoData(invalid & empty, invalid & ~empty)
            yield Tile(stretch, grid, span.number, *cut, no_data)


class Values(Stretch):
    """Counts or codes (frame, pixel), of any type of number."""

    def __init__(self, values: NDArray[Any], counts: bool, idle: Flags | None = None) -> None:
        self._counts, self.idle = counts, idle
        if values.dtype.kind == "f":
            if (missing := np.isnan(values)).any():
                self.unobserved, values = missing, np.where(missing, 0, values)
            if np.isinf(values).any() or (np.floor(values) < values).any():
                raise KelpieError(
                    "The frames hold fractions, but analyses count whole numbers. Scale the result instead."
                )
        largest = values.max(initial=0)
        if counts and (largest > SATURATED or values.min(initial=0) < 0):
            raise KelpieError(
                f"photon_counts holds {largest if largest > SATURATED else values.min():g}, and one frame "
                f"counts from 0 to {SATURATED}. Pass single frames as recorded, and scale the result."
            )
        if largest > MAX_CODE:
            raise KelpieError(
                f"time_series holds {largest:g}, above the largest code, {MAX_CODE}. Pass TDC codes."
            )
        self._values = values

    def hits(self, pixels: Pixels | None = None) -> Hits:
        values = self._values if pixels is None else self._values.take(pixels, axis=1) * (pixels >= 0)
        frame, pixel = np.divmod(np.flatnonzero(values > 0), values.shape[1])
        starts = np.searchsorted(frame, np.arange(len(values) + 1))
        return Hits(starts, pixel.astype(np.int16), values[frame, pixel].astype(np.int16))

    def suspects(self) -> tuple[Flags | None, NDArray[np.int64]]:
        busy = np.flatnonzero(np.count_nonzero(self._values > 0, axis=1) >= FEWEST_EQUAL)
        hits = Values(self._values[busy], self._counts).hits()
        found = suspects_in(*hits, counts=self._counts)
        found[:, 0] = busy[found[:, 0]]
        return np.ones(len(self._values), bool), found

    def pixel_sums(self, frames: NDArray[np.int64]) -> PixelSums:
        whole = len(frames) and frames[-1] == len(frames) - 1
        values = xr.Variable(
            ("frame", "pixel"), self._values[: len(frames)] if whole else self._values[frames]
        )

        def summed(per_frame: xr.Variable) -> NDArray[np.int64]:
            return per_frame.sum("frame", dtype=np.int32, skipna=False).values.astype(np.int64)

        if self._counts:
            return PixelSums(summed(values), summed(values == SATURATED), 0)
        return PixelSums(summed(values > 0), np.zeros(values.sizes["pixel"], np.int64), 0)
