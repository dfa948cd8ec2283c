"""Takes the mean of the shifted frames off each pair's histogram."""

import numpy as np
import xarray as xr

from kelpiex._compat.numba_internals import Array, kernel


def subtract_background(sums: xr.Dataset) -> xr.Dataset:
    n_frames = sums.n_frames.transpose("lag", "pair").values
    counts = np.ascontiguousarray(sums.counts.transpose("lag", "pair", "delta").values)
    # A lag without frames, as after taking every second frame, is no estimate of the background.
    usable = n_frames[1:] > 0
    weight = np.where(usable, n_frames[0] / n_frames[1:] / usable.sum(axis=0), 0)
    derived = {name: np.empty(counts.shape[1:]) for name in ("background", "residual", "residual_error")}
    _subtract(
        counts, np.ascontiguousarray(weight), np.where(usable.any(axis=0), 0, np.nan), *derived.values()
    )
    return sums.assign({name: (("pair", "delta"), values) for name, values in derived.items()})


@kernel
def _subtract(
    counts: Array, weight: Array, start: Array, background: Array, residual: Array, error: Array
) -> None:
    """Pair by pair, each histogram is read once and no second array of all counts is needed."""
    for pair in range(counts.shape[1]):
        mean, variance = background[pair], error[pair]
        mean[:] = variance[:] = start[pair]
        for lag in range(1, len(counts)):
            shifted, scale = counts[lag, pair], weight[lag - 1, pair]
            for delta in range(len(mean)):
                mean[delta] += scale * shifted[delta]
                variance[delta] += scale * scale * shifted[delta]
        same_frame, rest = counts[0, pair], residual[pair]
        for delta in range(len(mean)):
            rest[delta] = same_frame[delta] - mean[delta]
            variance[delta] = np.sqrt(same_frame[delta] + variance[delta])
