"""What code histograms say about light that is locked to the clock, and how it differs from a stuck TDC.

Both put most hits into a few codes. A pulse has flanks, since every hit jitters, and it stands on a floor
of dark counts. A stuck TDC has neither.

A free-running laser leaves no trace in single pixels' codes. It shows only in the differences within a frame,
where `side_teeth.find_comb` looks for it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from kelpiex._camera.frame import NOMINAL_CODE_PS, TAPS
from kelpiex._compat.numba_internals import Array, brief_kernel

MIN_HITS = 200
PIXEL_HITS = 30  # fewer say nothing about one pixel
LAP_S = TAPS * NOMINAL_CODE_PS * 1e-12
FEWEST_LAPS = 25  # 15 ns: no clock is this fast, so a floor reaches at least so far
_HANDFUL_SHARE, _REACHED_SHARE = 0.9, 0.98
_NEARBY = (TAPS, 40)  # codes: one pixel's pulse, and the 3 ns within which other pixels see it
_FLANK = 0.45  # of the tallest code; flanks are below this, or beyond a handful of codes
_TALL = 2.5  # times the median; a step or pile-up gives 2 at most
_SIGMAS = 5


class Pulses(NamedTuple):
    share: float  # of all hits
    time_s: float  # of the tallest, by nominal codes
    period_s: float | None  # where four or more are evenly spaced


def in_laps(code_counts: NDArray[np.integer]) -> NDArray[np.int64]:
    """A lap's sum feels neither the widths nor the order of the codes."""
    counts = code_counts[1:]
    length = max(-(-len(counts) // TAPS), FEWEST_LAPS) * TAPS
    return np.asarray(np.pad(counts, (0, length - len(counts))).reshape(-1, TAPS).sum(axis=1, dtype=np.int64))


def reach(counts: NDArray[Any]) -> float:
    """How far along its axis a flat histogram goes, without its stray hits."""
    return int(np.searchsorted(np.cumsum(counts), _REACHED_SHARE * counts.sum())) / _REACHED_SHARE


def locked_pulses(code_counts: NDArray[np.integer]) -> Pulses | None:
    """The pulses in a histogram over codes from 0, pooled over pixels; None if there are none to be seen."""
    if code_counts.sum() < MIN_HITS:
        return None
    laps = in_laps(code_counts)
    level = np.median(laps[: max(int(reach(laps)) + 1, FEWEST_LAPS)])
    tall = laps > _TALL * level + _SIGMAS * np.sqrt(level + 1)
    tallest = int(code_counts.argmax())
    if not tall.any() or not has_flanks(code_counts, tallest):
        return None
    where = np.flatnonzero(tall)
    teeth = np.split(where, np.flatnonzero(np.diff(where) > 2) + 1)
    areas = np.array([(laps[tooth] - level).sum() for tooth in teeth])
    centres = np.array([np.average(tooth, weights=laps[tooth]) for tooth in teeth])
    gaps = np.diff(centres[areas > areas.max() / 5])[1:]  # the clock's edge may cut the first tooth
    even = len(gaps) >= 2 and np.ptp(gaps) <= 2 + 0.1 * gaps.mean()
    period_s = float(gaps.mean() * LAP_S) if even else None
    return Pulses(float(areas.sum() / laps.sum()), tallest * LAP_S / TAPS, period_s)


def count_pulses(counts: NDArray[Any], live: NDArray[Any], most: int) -> int:
    """The evenly spaced pulses in periodic histograms (pixel, bin), or 1. `live` is each bin's exposure.

    The light is known to be locked, and the question is the period on which to fold it.
    With n pulses, only every n-th harmonic has power. Powers are added, so the pixels' delays do not matter.
    """
    totals = counts.sum(axis=1, keepdims=True)
    if not (lit := totals[:, 0] > 0).any():
        return 1
    steady = live[lit] * (totals[lit] / np.maximum(live[lit].sum(axis=1, keepdims=True), 1e-9))
    harmonics = fft.rfft(counts[lit] - steady)[:, 1 : 1 + 3 * max(most, 4)]
    excess = (abs(harmonics) ** 2 / totals[lit] - 1).sum(axis=0) / np.sqrt(lit.sum())  # in sigmas
    for n in range(min(most, len(excess)), 1, -1):
        first = excess[: max(3 * n, 12)]
        on = first[n - 1 :: n].sum()
        if first[n - 1] > 2 * _SIGMAS and first.sum() - on < 0.3 * on + 2 * np.sqrt(len(first)):
            return n
    return 1


def in_a_handful(codes: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Whether as many codes as one lap has hold nearly all hits."""
    top = np.partition(codes, -TAPS, axis=-1)[..., -TAPS:]
    return np.asarray(top.sum(axis=-1) >= _HANDFUL_SHARE * codes.sum(axis=-1))


@brief_kernel
def pool_with_its_like(codes: Array, reaches: Array, pooled: Array) -> None:
    """Adds codes to a row of (reach, handful or not, code), as `reach` and `in_a_handful` would judge them.

    Pooled like this, no odd file is drowned by the others.
    """
    counts = np.zeros(pooled.shape[-1], np.int32)
    squares = 0
    for code in codes:
        squares += 2 * counts[code] + 1
        counts[code] += 1
    end, below = 0, int(counts[0])
    while below < _REACHED_SHARE * len(codes):
        end += 1
        below += counts[end]
    least, in_fullest = _HANDFUL_SHARE * len(codes), 0
    for _ in range(TAPS if TAPS * squares >= least * least else 0):  # fewer squares exclude a handful
        fullest = codes[0]
        for code in codes:
            fullest = code if counts[code] > counts[fullest] else fullest
        in_fullest += counts[fullest]
        counts[fullest] = 0
    step = 0
    for each in reaches:
        step += each < end / _REACHED_SHARE
    row = pooled[step, int(in_fullest >= least)]
    for code in codes:
        row[code] += 1


def has_flanks(pooled: NDArray[np.integer], code: int) -> bool:
    """Whether the peak near this code falls off through lower codes, rather than straight to the floor."""
    laps = in_laps(pooled)
    floor = np.median(laps[: max(int(reach(laps > 0)), FEWEST_LAPS)]) / TAPS
    for nearby in _NEARBY:
        excess = np.sort(pooled[max(1, code - nearby) : code + nearby + 1]) - floor
        flanks = excess[: max(len(excess) - TAPS, int(np.searchsorted(excess, _FLANK * excess[-1])))]
        if flanks.sum() > 0.02 * excess.sum() + _SIGMAS * np.sqrt(len(flanks) * floor):
            return True
    return False


def stuck_pixels(codes: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Of histograms (pixel, code): those in a handful of codes that are not a pulse of light."""
    hits = codes.sum(axis=1)
    # The tallest code rules out most pixels, which spares sorting theirs.
    narrow = (hits >= PIXEL_HITS) & (TAPS * codes.max(axis=1, initial=0) >= _HANDFUL_SHARE * hits)
    narrow[narrow] = in_a_handful(codes[narrow])
    if not narrow.any():
        return narrow
    own, pooled = codes[narrow], codes.sum(axis=0)
    peaks = own.argmax(axis=1)
    stuck = np.isin(peaks, [code for code in np.unique(peaks) if not has_flanks(pooled, code)])
    # Pixels that each stick at a code of their own can add up to a peak with flanks.
    one_code = own.max(axis=1) >= _HANDFUL_SHARE * own.sum(axis=1)
    narrow[narrow] = stuck | (one_code & (one_code[~stuck].sum() > (~stuck).sum() / 2))
    return narrow
