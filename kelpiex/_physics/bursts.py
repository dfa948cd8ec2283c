"""Tells garbage frames from frames of light."""

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import TAPS
from kelpiex._compat.numba_internals import Array, kernel

SAME_CODE_HITS = 24
_FLANK_SHARE = 0.1  # a laser pulse has over half as many hits beside its fullest code as in it


def frame_sizes(starts: Array, value: Array, *, counts: bool) -> NDArray[np.int64]:
    """Each frame's hits, or its summed counts."""
    return _sums(starts, value) if counts else np.diff(starts)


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
