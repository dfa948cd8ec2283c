"""Garbage frames: how they are known, and a run without them."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import PIXELS, SATURATED, TAPS
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._dataset.filters import filtered
from kelpiex._engine.frames import frames_of
from kelpiex._tiles.hits import Hits
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import whole_number

SAME_CODE_HITS = 24
_FLANK_SHARE = 0.1  # a laser pulse has over half as many hits beside its fullest code as in it


def drop_bursts(ds: xr.Dataset, *, max_hits: int | None = None) -> xr.Dataset:
    """Leave out garbage frames, such as those that the `bursts` check names.

    A frame of timestamps is garbage if most of its hits, and at least 24, have the very same code.
    Light cannot do that, since its hits jitter into the codes nearby.

    Args:
        ds: A run. Call this before selecting pixels, since it judges a frame by those that are left.
        max_hits: Also leaves out the frames with more hits, or counts, than this. Where a run needs
            it, the check suggests a value. Count programs always need it.

    Returns:
        The lazy run, in which those frames are NaN. Analyses keep their compiled path, their `n_frames`
        is lower by the frames left out, and their `notes` state the rule.

    Examples:
        >>> _ = kx.simulate("bursts", n_files=1, nframes=500, tail=False, bursts=3)
        >>> int(kx.hitmap(kx.drop_bursts(kx.open_run("bursts"))).n_frames.max())
        497
    """
    frames = frames_of(ds)
    if max_hits is not None:
        max_hits = whole_number("max_hits", max_hits, 0, PIXELS * SATURATED)
    elif not frames.is_timestamps:
        raise KelpieError(
            f"{frames.name} holds counts, so a burst is known by its size alone. Give max_hits; "
            "kelpiex check suggests a value."
        )
    unmasked = np.zeros(PIXELS, bool)
    unmasked[frames.sensor_pixels()] = ~frames.masked.values.ravel()
    by = _NoBursts(not frames.is_timestamps, max_hits, None if unmasked.all() else unmasked)
    return filtered(frames.ds, frames.field, by)


@dataclass(frozen=True, eq=False)
class _NoBursts:
    counts: bool
    max_hits: int | None
    judged: NDArray[np.bool_] | None  # by pixel; raw files would also show those that are not selected
    drops_frames = True

    @property
    def description(self) -> str:
        rules = [] if self.counts else [f"most hits, and at least {SAME_CODE_HITS}, have one code"]
        rules += [] if self.max_hits is None else [f"there are more than {self.max_hits:,} hits"]
        return f"Bursts are left out: the frames in which {', or '.join(rules)}."

    def keep(self, hits: Hits) -> NDArray[np.bool_]:
        if self.judged is not None:
            hits = hits.where(self.judged[hits.pixel])
        kept = np.ones(len(hits.starts) - 1, bool) if self.counts else ~has_one_code(hits.starts, hits.value)
        return kept if self.max_hits is None else kept & (sizes(hits, counts=self.counts) <= self.max_hits)


def sizes(hits: Hits, *, counts: bool) -> NDArray[np.int64]:
    """Each frame's hits, or its summed counts."""
    return _sums(hits.starts, hits.value) if counts else np.diff(hits.starts)


@kernel
def _sums(starts: Array, value: Array) -> Array:
    sums = np.zeros(len(starts) - 1, np.int64)
    for frame in range(len(sums)):
        sums[frame] = value[starts[frame] : starts[frame + 1]].sum()
    return sums


@kernel
def has_one_code(starts: Array, code: Array) -> Array:
    """For each frame, whatever the order of its hits."""
    found = np.zeros(len(starts) - 1, np.bool_)
    for frame in range(len(found)):
        own = code[starts[frame] : starts[frame + 1]]
        if len(own) < SAME_CODE_HITS:
            continue
        # Boyer and Moore's vote: if one code has a majority, it leads at the end.
        leader, lead = own[0], 0
        for each in own:
            leader = each if lead == 0 else leader
            lead += 1 if each == leader else -1
        same = near = 0
        for each in own:
            same += each == leader
            near += abs(each - leader) < TAPS
        found[frame] = same >= SAME_CODE_HITS and 2 * same > len(own) and near - same < _FLANK_SHARE * same
    return found
