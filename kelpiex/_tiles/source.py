"""What the engine asks of a source, and how any set of a file's frames is cut into tiles."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kelpiex._tiles.tile import Flags

# Frames within one file, in rising order.
FrameNumbers = range | NDArray[np.int64]
_NARROW_GAP = 64  # closer frames are quicker read together than one by one


class Part(NamedTuple):
    """The work of one task."""

    tiles: Callable[..., Iterator[Any]]  # takes the Grid, then the value of each input
    inputs: Sequence[Any] = ()  # Dask keys


class Parts(NamedTuple):
    parts: list[Part]
    layer: Mapping[Any, Any] = {}  # tasks that make inputs
    arrays: Sequence[Any] = ()  # the Dask arrays that inputs come from


class Source(Protocol):
    @property
    def token(self) -> str:
        """Differs whenever the frames could."""

    @property
    def n_frames(self) -> int: ...

    def split(self, lookahead: int, frames_per_task: int) -> Parts: ...


class Cut(NamedTuple):
    """One tile: `n_frames` consecutive frames from `first`."""

    first: int
    n_own: int
    n_frames: int
    kept: Flags | None


def cuts(frames: FrameNumbers, n_own: int, length: int, lookahead: int) -> Iterator[Cut]:
    """Tiles of at most `length` own frames. Of `frames`, those past the first `n_own` are look-ahead."""
    if isinstance(frames, range) and frames.step == 1:
        for first in frames[:n_own:length]:
            own = min(length, frames.start + n_own - first)
            yield Cut(first, own, min(own + lookahead, frames.stop - first), None)
        return
    frames = as_array(frames)
    gaps = np.append(np.flatnonzero(np.diff(frames[:n_own]) > _NARROW_GAP) + 1, n_own)
    start = 0
    while start < n_own:
        first = int(frames[start])
        stop = min(
            int(np.searchsorted(frames, first + length)), int(gaps[np.searchsorted(gaps, start, "right")])
        )
        last = int(frames[stop - 1])
        held = frames[start : np.searchsorted(frames, last + lookahead, "right")] - first
        kept = np.zeros(held[-1] + 1, bool)
        kept[held] = True
        yield Cut(first, last + 1 - first, len(kept), None if len(held) == len(kept) else kept)
        start = stop


def as_array(numbers: range | NDArray[np.int64]) -> NDArray[np.int64]:
    return np.arange(numbers.start, numbers.stop, numbers.step) if isinstance(numbers, range) else numbers
