"""Tells the frames that are no data from frames of light: idle stretches, and garbage."""

import math

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, SATURATED, TAPS
from kelpiex._compat.numba_internals import Array, kernel

FEWEST_EQUAL = 48  # hits of one value that can make a frame garbage
SAME_CODE_HITS = 24  # so few are likely garbage too, but are left out only on request
EQUAL_SHARE = 0.6  # of the frame's hits
FEWEST_RANDOM, FEWEST_HIGHEST = (
    96,
    4,
)  # random values above the lowest eighth of the range, and in the highest
_RANDOM = -1  # in place of a suspect's one value
_UNEVEN = 40  # a chi-squared of six degrees of freedom, which chance passes once in two million
_ROUGH = 0.22  # of the range; two random values differ by 0.29 on average
_FLANK_SHARE = 0.1  # a laser pulse has over half as many hits beside its fullest code as in it
_REFERENCE_FRAMES = 15
_ABOVE_USUAL = 8
_GAPS = 256
_CHANCE = 1e-6
_SHORTEST_DROPOUT, _MOST_DROPOUTS, _ABOVE_OTHER_GAPS = 32, 3, 4
_ALIKE = 0.8  # the ratio of two gaps that may be off phases of one chopper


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
    log_chance = _log_chance(leading, m, k)
    if leading <= gaps.max(initial=0) or (log_chance > math.log(_CHANCE) and (m, k) != (0, _GAPS)):
        return 0
    return leading - round(m / k) if is_final else None


def _log_chance(length: int, m: int, k: int) -> float:
    """Of a gap as long as this, beside k gaps that hold m idle frames."""
    return (
        math.lgamma(m + k + 1)
        - math.lgamma(m + 1)
        - math.lgamma(length + m + k + 1)
        + math.lgamma(length + m + 1)
    )


def dropouts(idle: NDArray[np.bool_]) -> list[range]:
    """Find the idle stretches inside a file that are no data.

    Dark counts go on while a light is off, and break its off phases into many gaps. A chopper also repeats
    itself. So a file has at most three dropouts, of unlike lengths. Each has 32 frames or more, is over four
    times as long as any other gap, and fails the test of `surplus_idle`. One mean gap of it stays.
    """
    with_data = np.flatnonzero(~idle)
    gaps = np.diff(with_data) - 1
    longest = np.argsort(-gaps)[: _MOST_DROPOUTS + 1]
    lengths = gaps[longest].tolist()
    for n in range(len(lengths) - 1, 0, -1):
        m, k, shortest = int(gaps.sum()) - sum(lengths[:n]), len(gaps) - n, lengths[n - 1]
        if shortest < shortest_dropout(lengths[n]) or _log_chance(shortest, m, k) > math.log(_CHANCE / k):
            continue
        if all(lengths[i] < _ALIKE * lengths[i - 1] for i in range(1, n)):
            return [range(with_data[i] + 1 + round(m / k), with_data[i + 1]) for i in longest[:n]]
    return []


def shortest_dropout(live_gap: int) -> int:
    """In a file that has a gap of this length which is no dropout."""
    return max(_SHORTEST_DROPOUT, _ABOVE_OTHER_GAPS * live_gap + 1)


@kernel
def gap_lengths(idle: Array) -> tuple[int, int, int, int]:
    """The idle frames at the start and the end, the longest gap of all, and the longest inner one that
    cannot be a dropout, since too many are as long.
    """
    inner, head, length = np.zeros(_MOST_DROPOUTS + 1, np.int64), len(idle), 0
    for frame in range(len(idle)):
        if idle[frame]:
            length += 1
            continue
        if length == frame:
            head = length
        elif length > inner[0]:
            inner[0] = length
            for i in range(_MOST_DROPOUTS):
                inner[i], inner[i + 1] = min(inner[i], inner[i + 1]), max(inner[i], inner[i + 1])
        length = 0
    return head, length, max(head, length, inner[-1]), inner[0]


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
def of_one_value(starts: Array, value: Array, counts: bool, fewest: int) -> Array:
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
        same = near = 0
        for each in own:
            same += each == leader
            near += abs(each - leader) < (2 if counts else TAPS)
        if same >= max(fewest, EQUAL_SHARE * len(own)) and near - same < _FLANK_SHARE * same:
            found[n_found] = frame, leader, same
            n_found += 1
    return found[:n_found]


@kernel
def _of_random_bits(starts: Array, pixel: Array, value: Array, counts: bool) -> Array:
    """Find the frames whose values fill the field's whole range evenly, with no likeness between neighbours.

    A flash that bright gives neighbours like counts, or as speckle mostly low ones, and its codes end with
    the clock's period. The lowest eighth of the range is not judged, as real hits may share the frame. The
    rows are those of `of_one_value`, with the hits in the upper half of the range.
    """
    found, n_found, shift = np.empty((len(starts) - 1, 3), np.int64), 0, 6 if counts else 10
    for frame in range(len(starts) - 1):
        if starts[frame + 1] - starts[frame] < FEWEST_RANDOM:
            continue
        own, n_highest = value[starts[frame] : starts[frame + 1]], 0
        for hit in range(len(own)):
            n_highest += own[hit] >> shift == 7
        if n_highest < FEWEST_HIGHEST:
            continue
        places = pixel[starts[frame] : starts[frame + 1]]
        eighths, image = np.zeros(8, np.int64), np.zeros(max(places) + 1, np.int64)
        for hit in range(len(own)):
            if 0 < own[hit] >> shift < 8 and places[hit] >= 0:
                eighths[own[hit] >> shift] += 1
                image[places[hit]] = own[hit]
        n = squares = n_steps = steps = 0
        for each in eighths:
            n, squares = n + int(each), squares + int(each * each)
        for place in range(1, len(image)):
            if image[place] and image[place - 1]:
                n_steps, steps = n_steps + 1, steps + abs(image[place] - image[place - 1])
        is_even = n >= FEWEST_RANDOM and 7 * squares - n * n < _UNEVEN * n
        if is_even and 4 * n_steps > n and steps > _ROUGH * (8 << shift) * n_steps:
            found[n_found, 0], found[n_found, 1] = frame, _RANDOM
            found[n_found, 2] = eighths[4] + eighths[5] + eighths[6] + eighths[7]
            n_found += 1
    return found[:n_found]


def suspects_in(starts: Array, pixel: Array, value: Array, *, counts: bool) -> NDArray[np.int64]:
    """The frames of one value or of random bits, in the rows of `of_one_value`."""
    equal, random = (
        of_one_value(starts, value, counts, FEWEST_EQUAL),
        _of_random_bits(starts, pixel, value, counts),
    )
    return np.asarray(np.concatenate([equal, random]) if len(random) else equal)


def reference_frames(start: int, stop: int) -> NDArray[np.int64]:
    """A few frames, spread evenly over this range, which show what is usual in it."""
    return np.unique(np.linspace(start, stop - 1, _REFERENCE_FRAMES * (stop > start)).astype(np.int64))


def _in_ordinary_frames(high: Array) -> bool:
    """Whether a reference frame has high values, and too few to be random bits itself."""
    n_high = high.sum(axis=1)
    return bool(((n_high > 0) & (n_high < FEWEST_RANDOM // 3)).any())


def garbage(suspects: Array, reference: Array, *, counts: bool) -> NDArray[np.int64]:
    """The positions of those frames of `suspects_in` that are garbage, given the reference (frame, pixel).

    Garbage is rare. A value that the median frame has an eighth as often belongs to the run, as the code of
    a stuck TDC does, and is left for the checks to judge. A single high code shows a clock so slow that a
    flash could fill the range.
    """
    values, which = np.unique(suspects[:, 1], return_inverse=True)
    usual = np.zeros(len(values))
    for number, each in enumerate(values if len(reference) else ()):
        alike = reference > (SATURATED if counts else MAX_CODE) // 2 if each == _RANDOM else reference == each
        is_slow_clock = each == _RANDOM and not counts and _in_ordinary_frames(alike)
        usual[number] = np.inf if is_slow_clock else np.median(alike.sum(axis=1))
    return np.asarray(suspects[suspects[:, 2] > _ABOVE_USUAL * usual[which], 0])
