"""How the widths of a TDC's codes give their times, in either order of the codes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import TAPS
from kelpiex._compat.numba_internals import Array, kernel

GROUP = TAPS // 2  # the two orders differ within each group of this many codes, from code 1
_ROUNDING_PS = 1.0
LAP_RMS = 0.0117  # by how much the laps of a real sensor's pixels differ


def in_time_order(n_codes: int, order: str) -> NDArray[np.int64]:
    """The codes from 0, up to the end of the last group."""
    groups = np.arange(1, n_codes + -(n_codes - 1) % GROUP).reshape(-1, GROUP)
    return np.append(0, groups if order == "reference" else groups[:, ::-1])


def running_sum(values: NDArray[Any], order: str) -> NDArray[Any]:
    """For each code of the last axis, the sum over it and the codes that come before it in time."""
    if order == "reference":
        return np.asarray(values.cumsum(axis=-1))
    n_codes = values.shape[-1]
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -(n_codes - 1) % GROUP)])
    in_time = in_time_order(n_codes, order)  # reversing each group is its own inverse
    return np.asarray(padded[..., in_time].cumsum(axis=-1)[..., in_time[:n_codes]])


def centres(widths: NDArray[Any], order: str) -> NDArray[np.float64]:
    """The middle of each code, when the codes of the last axis lie end to end."""
    return np.asarray(running_sum(widths, order) - widths / 2)


def widths_between(middles: NDArray[np.float64], order: str) -> NDArray[np.float64] | None:
    """The inverse of `centres`, for (pixel, code from 0); None if the times are not the codes' middles.

    Each code's end is the end of the one before it, mirrored in its middle.
    """
    codes = in_time_order(middles.shape[1], order)
    codes = codes[codes < middles.shape[1]]
    widths = np.full(middles.shape, np.nan)
    has_time = np.asarray(~np.isnan(middles).all(axis=0))
    _mirror_ends(middles, codes[has_time[codes]], widths)
    return None if (widths < -_ROUNDING_PS).any() else widths.clip(0, out=widths)


@kernel
def _mirror_ends(middles: Array, codes: Array, widths: Array) -> None:
    for pixel in range(len(middles)):
        end = middles[pixel, 0]
        for code in codes:
            widths[pixel, code] = width = 2 * (middles[pixel, code] - end)
            end += width
