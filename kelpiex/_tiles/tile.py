"""Defines the tile, which is what a sum sees of the frames, and the sources that cut frames into tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kelpiex._tiles.hits import Hits, Pixels

Flags = NDArray[np.bool_]
# Made once: NumPy hands the GIL to another thread whenever it fills an array, which is slow.
_POSITIONS = np.arange(2**14)


class PixelSums(NamedTuple):
    hits: NDArray[np.int64]  # or summed counts
    saturated: NDArray[np.int64]
    n_idle: int


class NoData(NamedTuple):
    """A flag for each frame of a stretch."""

    idle: Flags  # it lies in an idle stretch that is no live time
    garbage: Flags


class Stretch(ABC):
    """Consecutive frames of one file, and all their pixels. This is what a source implements."""

    # Only an arbitrary array has these: its NaN (frame, pixel), and an idle label apart from its values.
    unobserved: Flags | None = None
    idle: Flags | None = None
    screened_idle: Flags | None = None  # what `suspects` told the screen
    # An open raw file has this quick way to the idle flags of a few other frames, from start to stop.
    idle_in_file: Callable[[int, int], Flags] | None = None

    @abstractmethod
    def hits(self, pixels: Pixels | None = None) -> Hits:
        """Lists the hits of all pixels, or as `Hits.of_pixels` would leave them.

        They last until the next stretch.
        """

    def first_hits(self, n_frames: int, pixels: Pixels | None) -> Hits:
        """Lists the hits of the first frames only."""
        starts, pixel, value = self.hits(pixels)
        return Hits(starts[: n_frames + 1], pixel[: starts[n_frames]], value[: starts[n_frames]])

    @abstractmethod
    def pixel_sums(self, frames: NDArray[np.int64]) -> PixelSums:
        """Sums each pixel over the frames at these positions, which rise."""

    @abstractmethod
    def suspects(self) -> tuple[Flags | None, NDArray[np.int64]]:
        """Returns which frames may be idle, or None if none is, and the frames that `suspects_in` finds."""


class Filter(Hashable, Protocol):
    """Leaves out some hits or some frames. It is a frozen dataclass, and sees pixels as 32 * row + col."""

    @property
    def drops_frames(self) -> bool:
        """Whether it judges frames, which then count as not observed, or single hits."""

    @property
    def description(self) -> str:
        """A sentence for the notes. Results pool only if theirs are equal."""

    def keep(self, hits: Hits) -> Flags:
        """Returns a flag for each frame, or for each hit. It may depend on that frame alone."""


@dataclass(frozen=True, eq=False)
class Grid:
    """How a Dataset sees the pixels of its source. A sum's pixels are flat positions in `shape`."""

    shape: tuple[int, int]
    counts: bool  # the values are photon counts, not codes
    n_source_pixels: int
    places: Pixels | None = None  # each position's pixel in the source, or -1 if masked; None if the same
    filters: tuple[Filter, ...] = ()
    screened: bool = True  # the frames that are no data are left out

    @property
    def sizes(self) -> dict[str, int]:
        return {"row": self.shape[0], "col": self.shape[1]}

    @property
    def n_pixels(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def unmasked(self) -> Flags:
        return np.ones(self.n_pixels, bool) if self.places is None else self.places >= 0


@lru_cache(64)
def _reach(n_own: int, n_frames: int, max_lag: int) -> NDArray[np.int64]:
    """Counts, for each lag, the own frames that have a frame that much later.

    Most tiles share one such array.
    """
    reach = np.minimum(n_own, np.maximum(n_frames - np.arange(max_lag + 1), 0))
    reach.flags.writeable = False
    return np.asarray(reach)


class Tile:
    """Consecutive frames of one file: `n_own` to sum, then those that lags look ahead to.

    Frames that are no data, or that the selection skips or a filter drops, keep their place, so that frame
    f + k is k later. They have no hits, and must not be counted: see `own`, `kept` and `frame_pairs`.
    """

    def __init__(
        self,
        stretch: Stretch,
        grid: Grid,
        file: int,
        first: int,
        n_own: int,
        n_frames: int,
        kept: Flags | None,
        no_data: NoData | None = None,
    ) -> None:
        self.grid = grid
        self.file = file  # its number among the Dataset's files
        self.first = first  # the `frame_in_file` of frame 0
        self.n_own, self.n_frames = n_own, n_frames
        self.kept = kept  # None where all are
        self.n_left_out: tuple[int, ...] = (0, 0)  # of the selected own frames, as `NoData` has them
        if no_data:
            selected = True if kept is None else kept
            self.n_left_out = tuple(int((flags & selected)[:n_own].sum()) for flags in no_data)
            self.kept = selected & ~(no_data.idle | no_data.garbage)
        self._stretch = stretch
        self._filtered: Hits | None = None
        self._all: Hits | None = None  # Python 3.11's cached_property would let one thread in at a time
        for each in grid.filters:
            hits = self._filtered or stretch.hits()
            if each.drops_frames:
                self.kept = each.keep(hits) & (True if self.kept is None else self.kept)
            self._filtered = hits if each.drops_frames else hits.where(each.keep(hits))

    @property
    def own(self) -> NDArray[np.int64]:
        """The positions of the own frames that count. Do not change them."""
        if self.kept is not None:
            return np.flatnonzero(self.kept[: self.n_own])
        return _POSITIONS[: self.n_own] if self.n_own <= len(_POSITIONS) else np.arange(self.n_own)

    @property
    def unobserved(self) -> Flags | None:
        """Where an array holds NaN, as (frame, pixel). Such a pixel has neither a hit nor that frame."""
        return self._stretch.unobserved

    @property
    def idle(self) -> Flags | None:
        """Which frames look idle on the whole sensor, or None if none does. It needs a screened grid."""
        return self._stretch.screened_idle if self._stretch.idle is None else self._stretch.idle

    def hits(self, pixels: Pixels | None = None, *, ungated: bool = False) -> Hits:
        """Lists the hits of all frames, look-ahead included.

        With `pixels`, each hit's pixel is its position in these.

        `ungated` gives them as they were recorded, before any filter of single hits.

        The arrays are shared with other sums and with the next tile: neither change nor keep them.
        """
        places = self.grid.places
        filtered = None if ungated else self._filtered
        if pixels is not None:
            return self._listed(filtered, pixels if places is None else places[pixels])
        if filtered is not self._filtered:
            return self._listed(filtered, places)
        if self._all is None:
            self._all = self._listed(filtered, places)
        return self._all

    def first_values(self, n_frames: int) -> NDArray[np.int16]:
        """Returns the codes or counts of at most so many own frames, before any filter of single hits."""
        n_frames = min(n_frames, self.n_own)
        hits = self._stretch.first_hits(n_frames, self.grid.places)
        return (hits if self.kept is None else hits.in_frames(self.kept[:n_frames])).value

    def _listed(self, filtered: Hits | None, places: Pixels | None) -> Hits:
        hits = filtered or self._stretch.hits(places)
        if filtered and places is not None:
            hits = hits.of_pixels(places, self.grid.n_source_pixels)
        return hits if self.kept is None else hits.in_frames(self.kept)

    def pixel_sums(self, *, drop_idle: bool = False) -> tuple[PixelSums, int | NDArray[np.int64]]:
        """Returns the sums of the own frames, and the frames that each pixel which is not masked has
        observed.
        """
        stretch, grid, frames = self._stretch, self.grid, self.own
        if stretch.idle is None and not (grid.screened and self._filtered):
            sums = stretch.pixel_sums(frames)
            n_idle = sums.n_idle
        else:  # the flags are at hand, and a filtered list needs no pass over the frames
            flags, sums = self.idle, None
            n_idle = 0 if flags is None else int(np.count_nonzero(flags[frames]))
        n_frames = len(frames) - drop_idle * n_idle
        if drop_idle and stretch.idle is not None:
            frames = frames[~stretch.idle[frames]]
        if self._filtered:
            sums = PixelSums(
                *self._filtered.pixel_sums(frames, grid.n_source_pixels, counts=grid.counts), n_idle
            )
        sums = sums or stretch.pixel_sums(frames)._replace(n_idle=n_idle)
        if grid.places is not None:
            used = grid.places >= 0
            sums = PixelSums(sums.hits[grid.places] * used, sums.saturated[grid.places] * used, sums.n_idle)
        return sums, n_frames if self.unobserved is None else n_frames - self.unobserved[frames].sum(axis=0)

    def frames_observed(self) -> int | NDArray[np.int64]:
        """Counts the own frames that each pixel has observed, if it is not masked."""
        own = self.own
        return len(own) if self.unobserved is None else len(own) - self.unobserved[own].sum(axis=0)

    def frame_pairs(self, max_lag: int) -> NDArray[np.int64]:
        """Counts, for each lag from 0, the own frames that are kept and whose frame that much later is kept
        too.
        """
        reach = _reach(self.n_own, self.n_frames, max_lag)
        if self.kept is None:
            return reach
        return np.array(
            [np.count_nonzero(self.kept[:n] & self.kept[lag : lag + n]) for lag, n in enumerate(reach)]
        )

    def frame_pairs_lost(self, lag: int, a: Pixels, b: Pixels) -> NDArray[np.int64]:
        """Counts those of `frame_pairs` at this lag in which A or the later B is `unobserved`, as (a, b)."""
        assert self.unobserved is not None
        earlier = self.own[self.own + lag < self.n_frames]
        earlier = earlier if self.kept is None else earlier[self.kept[earlier + lag]]
        seen_a, seen_b = (
            ~self.unobserved[np.ix_(frames, pixels)] for frames, pixels in ((earlier, a), (earlier + lag, b))
        )
        return len(earlier) - (seen_a.T.astype(np.float32) @ seen_b.astype(np.float32)).astype(np.int64)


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
    """Cuts frames into tiles of at most `length` own frames. Those past the first `n_own` are look-ahead."""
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


def as_array(numbers: range | NDArray[Any]) -> NDArray[np.int64]:
    return np.arange(numbers.start, numbers.stop, numbers.step) if isinstance(numbers, range) else numbers
