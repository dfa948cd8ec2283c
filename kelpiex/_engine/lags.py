"""Pairs frames of one file that lie a given lag apart, however they are selected and chunked."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from numpy.typing import NDArray

from kelpiex._engine.frames import Frames
from kelpiex._engine.measurement import sum_blocks
from kelpiex._engine.tally import Totals
from kelpiex._errors import KelpieError
from kelpiex._limits import require_memory

Positions = NDArray[np.intp]
# For each lag from 0, the positions of the earlier and of the later frames.
Partners = list[tuple[Positions, Positions]]
LagKernel = Callable[[NDArray[Any], Partners], Totals]

_JOIN_SIZE = 2**21


def sum_over_lags(frames: Frames, pixels: NDArray[np.int64], max_lag: int, kernel: LagKernel) -> Delayed:
    """Adds up `kernel`, which sees values (frame, pixel), so that each pair of frames counts once.

    `pixels` are flat positions. A chunk counts its own pairs of frames. The frames at the ends of
    its stretch of each file then meet in one task, which counts the pairs that span chunks.
    """
    data = frames.data.data
    meta = np.empty((0, 0), data.dtype)
    chosen = da.blockwise(partial(_choose, pixels), "pf", data, "rcf", new_axes={"p": len(pixels)}, meta=meta)
    arrays = [chosen, frames.ds.variables["file_id"].data, frames.ds.variables["frame_in_file"].data]
    if frames.files.interleaved:
        require_memory(
            4 * chosen.nbytes, f"Pairing the shuffled frames of {frames.name}", "Select them in order."
        )
        arrays = [array.rechunk(-1) for array in arrays]
    across = (partial(_ends, max_lag), partial(_across_chunks, kernel, max_lag))
    return sum_blocks(partial(_within_chunk, kernel, max_lag), arrays, across)


def _choose(pixels: NDArray[np.int64], blocks: list[list[NDArray[Any]]]) -> NDArray[Any]:
    ((block,),) = blocks  # letting Dask concatenate the one block would copy it
    by_frame = np.moveaxis(block, -1, 0).reshape(block.shape[-1], block.shape[0] * block.shape[1])
    return by_frame.take(pixels, axis=1).T


def _partners(file_id: NDArray[np.int64], frame_in_file: NDArray[np.int64], max_lag: int) -> Partners:
    # Files lie 2**32 apart on one axis, so no lag reaches the next file.
    place = (np.unique(file_id, return_inverse=True)[1].astype(np.int64) << 32) + frame_in_file
    order = np.argsort(place, kind="stable")
    place = place[order]
    if (np.diff(place) == 0).any():
        raise KelpieError(
            "The Dataset holds a frame twice, so lags are ambiguous. Select or concat each once."
        )
    partners = []
    for lag in range(max_lag + 1):
        later = np.minimum(np.searchsorted(place, place + lag), len(place) - 1)
        found = place[later] == place + lag
        partners.append((order[found], order[later[found]]))
    return partners


def _within_chunk(kernel: LagKernel, max_lag: int, values: Any, file_id: Any, frame_in_file: Any) -> Totals:
    return kernel(values.T, _partners(file_id, frame_in_file, max_lag))


def _ends(max_lag: int, values: Any, file_id: Any, frame_in_file: Any) -> tuple[Any, Any, Any]:
    near_end = np.zeros(len(file_id), bool)
    for each in np.unique(file_id):
        own = file_id == each
        frames = frame_in_file[own]
        near_end[own] = (frames < frames.min() + max_lag) | (frames > frames.max() - max_lag)
    return values.T[near_end], file_id[near_end], frame_in_file[near_end]


def _across_chunks(kernel: LagKernel, max_lag: int, ends: list[tuple[Any, Any, Any]]) -> Totals:
    values, file_id, frame_in_file = (np.concatenate(parts) for parts in zip(*ends, strict=True))
    chunk = np.repeat(np.arange(len(ends)), [len(part[0]) for part in ends])
    partners = _partners(file_id, frame_in_file, max_lag)
    return kernel(values, [(i[chunk[i] != chunk[j]], j[chunk[i] != chunk[j]]) for i, j in partners])


class HitList(NamedTuple):
    """The hits of values (frame, pixel); those of frame f are at starts[f] to starts[f + 1]."""

    starts: Positions
    pixel: Positions
    code: NDArray[np.int64]

    @classmethod
    def of(cls, values: NDArray[Any]) -> "HitList":
        frame, pixel = np.divmod(np.flatnonzero(values > 0), values.shape[1])
        return cls(
            np.searchsorted(frame, np.arange(len(values) + 1)), pixel, values[frame, pixel].astype(np.int64)
        )

    def join(
        self, other: "HitList", own_frames: Positions, other_frames: Positions
    ) -> Iterator[tuple[Any, Any]]:
        """Each of our hits with each of the other's in the partner frame, as positions, in batches."""
        n_other = np.diff(other.starts)[other_frames]
        sizes = np.diff(self.starts)[own_frames] * n_other
        busy = np.flatnonzero(sizes)
        batch_of = np.cumsum(sizes[busy]) // _JOIN_SIZE
        for batch in np.split(busy, np.flatnonzero(np.diff(batch_of)) + 1):
            which = np.repeat(batch, sizes[batch])
            within = np.arange(len(which)) - np.repeat(np.cumsum(sizes[batch]) - sizes[batch], sizes[batch])
            own, others = np.divmod(within, n_other[which])
            yield self.starts[own_frames[which]] + own, other.starts[other_frames[which]] + others


def frames_observed(
    a: NDArray[Any], b: NDArray[Any], earlier: Positions, later: Positions
) -> NDArray[np.int64]:
    """For each pixel of `a` and each of `b`, the pairs of frames in which neither is NaN."""
    if a.dtype.kind != "f":
        return np.full((a.shape[1], b.shape[1]), len(earlier))
    return np.asarray((~np.isnan(a[earlier])).T.astype(float) @ ~np.isnan(b[later])).astype(np.int64)
