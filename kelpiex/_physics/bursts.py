"""Tells the frames that are no data from frames of light: idle stretches at a file's ends, and garbage."""

import math

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import SATURATED, SIDE, TAPS
from kelpiex._compat.numba_internals import Array, kernel

FEWEST_EQUAL = 48  # hits of one value that can make a frame garbage
SAME_CODE_HITS = 24  # so few are likely garbage too, but are left out only on request
EQUAL_SHARE = 0.6  # of the frame's hits
# So many of them must lie in rows 4 and 5 of every 8. A glance at that quarter then clears most frames.
FEWEST_WATCHED = 10
_FLANK_SHARE = 0.1  # a laser pulse has over half as many hits beside its fullest code as in it
_REFERENCE_FRAMES = 15
_ABOVE_USUAL = 8
_GAPS = 256
_CHANCE = 1e-6


def surplus_idle(idle: NDArray[np.bool_], *, complete: bool = True) -> int | None:
    """Count the idle frames at the start of `idle` that the rate of hits cannot explain.

    A truly dark frame may look idle. Under steady light, the L idle frames before the first frame with
    data are then one more gap like the k gaps that follow, which hold m idle frames in all. Given their sum,
    all divisions of it are equally likely, so the first gap is as long as L with the chance

        P = C(m + k, k) / C(L + m + k, k).

    The stretch is no data if P is below one in a million and no later gap is as long, or if none of 256
    further frames is idle. One mean gap of it stays, as so many frames were truly dark on average.

    Unless the flags are `complete`, the answer is None where more of them could change it.
    """
    with_data = np.flatnonzero(~idle)[: _GAPS + 1]
    if not len(with_data):
        return 0 if complete else None
    leading, gaps = int(with_data[0]), np.diff(with_data) - 1
    is_final = complete or len(gaps) == _GAPS
    m, k = int(gaps.sum()), len(gaps) if is_final else _GAPS
    log_chance = math.lgamma(m + k + 1) - math.lgamma(m + 1)
    log_chance -= math.lgamma(leading + m + k + 1) - math.lgamma(leading + m + 1)
    if leading <= gaps.max(initial=0) or (log_chance > math.log(_CHANCE) and (m, k) != (0, _GAPS)):
        return 0
    return leading - round(m / k) if is_final else None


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
def of_one_value(
    starts: Array, pixel: Array, value: Array, counts: bool, fewest: int, fewest_watched: int
) -> Array:
    """Find the frames in which most hits, and at least `fewest`, have the very same code or count.

    Light cannot do that, since codes jitter and counts scatter into the values nearby. There are two
    exceptions, which are not reported: a short pulse gives each pixel one count, and a flash saturates
    counters. Returns a row for each frame, with its position, the value, and the hits that have it.
    """
    found, n_found = np.empty((len(starts) - 1, 3), np.int64), 0
    for frame in range(len(starts) - 1):
        if starts[frame + 1] - starts[frame] < fewest:
            continue
        own = value[starts[frame] : starts[frame + 1]]
        # If one value has a majority, each of its bits has one too.
        leader = 0
        for bit in range(13):
            ones = 0
            for hit in range(len(own)):
                ones += (own[hit] >> bit) & 1
            if max(ones, len(own) - ones) < EQUAL_SHARE * len(own):
                leader = 0
                break
            leader |= (2 * ones > len(own)) << bit
        if leader == 0 or (counts and leader in (1, SATURATED)):
            continue
        same = near = watched = 0
        for hit, each in enumerate(own):
            same += each == leader
            watched += each == leader and pixel[starts[frame] + hit] // (2 * SIDE) % 4 == 2
            near += abs(each - leader) < (2 if counts else TAPS)
        is_most = same >= max(fewest, EQUAL_SHARE * len(own)) and watched >= fewest_watched
        if is_most and near - same < _FLANK_SHARE * same:
            found[n_found] = frame, leader, same
            n_found += 1
    return found[:n_found]


def reference_frames(start: int, stop: int) -> NDArray[np.int64]:
    """A few frames, spread evenly over this range, which show what is usual in it."""
    return np.unique(np.linspace(start, stop - 1, _REFERENCE_FRAMES * (stop > start)).astype(np.int64))


def garbage(suspects: Array, reference: Array) -> NDArray[np.int64]:
    """The positions of those frames of `of_one_value` that are garbage, given the reference (frame, pixel).

    Garbage is rare. A value that the median frame has an eighth as often belongs to the run, as the code of
    a stuck TDC does, and is left for the checks to judge.
    """
    values, which = np.unique(suspects[:, 1], return_inverse=True)
    usual = np.array([np.median((reference == each).sum(axis=1)) if len(reference) else 0 for each in values])
    return np.asarray(suspects[suspects[:, 2] > _ABOVE_USUAL * usual[which], 0])
