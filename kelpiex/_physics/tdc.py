"""How the widths of a TDC's codes give their times, in either order of the codes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import TAPS

GROUP = TAPS // 2  # the two orders differ within each group of this many codes, from code 1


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
