"""Recognises frames that hold no answer: a stuck TDC, or values of another program than the stated one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kelpiex._physics.timing.pulses import MIN_HITS, has_flanks, in_a_handful, locked_pulses, stuck_pixels

_FEWEST_PIXELS = 16
_NEARLY_ALL = 0.9
_CLUMPED = 5  # variance over mean; counts have 1, and the times of the fastest clock 11
_TOGETHER = 3


class StuckTdc(NamedTuple):
    pixels: NDArray[np.bool_]
    everywhere: bool
    others: NDArray[np.int64]  # the pooled code histogram of the pixels that are not stuck


def stuck_tdc(codes: NDArray[np.integer]) -> StuckTdc:
    """Find the TDCs that never stopped, from histograms (pixel, code).

    Their hits lie in a handful of codes that lack the flanks of a pulse. Pixels that have too few hits to
    show this alone show it together.
    """
    stuck = stuck_pixels(codes)
    # A few stuck pixels can fire in every frame and outnumber the rest.
    others = codes.sum(axis=0, dtype=np.int64) - codes[stuck].sum(axis=0, dtype=np.int64)
    return StuckTdc(stuck, is_stuck(others) or bool(stuck.mean() > 0.5), others)


def is_stuck(pooled: NDArray[np.integer]) -> bool:
    """Of a code histogram that is pooled over the pixels."""
    return bool(
        pooled.sum() >= MIN_HITS and in_a_handful(pooled) and not has_flanks(pooled, int(pooled.argmax()))
    )


def stuck_for_a_while(pooled: NDArray[np.integer]) -> bool:
    """Whether some of the histograms (file, code) are those of a stuck TDC, and others are spread."""
    telling = pooled[pooled.sum(axis=1) >= MIN_HITS]
    return not in_a_handful(telling).all() and any(map(is_stuck, telling))


def look_like_counts(codes: NDArray[np.integer]) -> bool:
    """Whether histograms (pixel, code) are those of a count program that was read as timestamps.

    A count of n then gives the code 16 n - 8, give or take its five low bits. A laser pulse early in the
    period has such small codes too.
    """
    hits = codes.sum(axis=1)
    if hits.sum() < MIN_HITS or np.count_nonzero(hits) < _FEWEST_PIXELS:
        return False
    in_comb = codes[:, 8::16].sum(axis=1)
    if in_comb.sum() > _NEARLY_ALL * hits.sum():
        return True
    like_counts = np.maximum(in_comb, codes[:, :48].sum(axis=1))
    share = np.median(like_counts[hits > 0] / hits[hits > 0])
    return bool(share > _NEARLY_ALL and not locked_pulses(codes.sum(axis=0)))


def look_like_timestamps(hits: Any, squares: Any, n_frames: Any, frame_variance: float) -> bool:
    """Whether counts are those of a timestamp program, from each pixel's sums of counts and their squares.

    A time that is read as a count is a sixteenth of its code, so counts are rare and large. Those of a flash
    are too, but a flash lights its pixels together: `frame_variance`, the variance of a frame's total, is
    then far above the sum of the pixels' variances.
    """
    lit = hits > 0
    if hits.sum() < MIN_HITS or lit.sum() < _FEWEST_PIXELS:
        return False
    mean, mean_square = ((each / n_frames)[lit] for each in (hits, squares))
    variance = mean_square - mean**2
    return bool(np.median(variance / mean) > _CLUMPED and frame_variance < _TOGETHER * variance.sum())
