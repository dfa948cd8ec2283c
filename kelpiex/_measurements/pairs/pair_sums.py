"""The sums behind `find_pairs`: for every pair of pixels, the hits that are close in time."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._engine.frames import Frames
from kelpiex._engine.lags import HitList, Partners, frames_observed, sum_over_lags
from kelpiex._engine.measurement import FrameSum
from kelpiex._engine.tally import Tally, Totals
from kelpiex._errors import KelpieError
from kelpiex._measurements.common.code_times import CodeTimes
from kelpiex._measurements.pairs.close_pairs import NO_TIME, ClosePairs, pair_number
from kelpiex._raw.frame import MAX_CODE


def close_pair_sum(
    frames: Frames, times: CodeTimes, used: NDArray[np.bool_], window_s: float, max_lag: int
) -> FrameSum:
    pixels = np.arange(len(used))
    # Whole codes or whole ps, so that both paths compare the same integers.
    table = times.of(pixels)
    np.rint(table, out=table)
    table -= np.nanmin(table)
    table[np.isnan(table)] = NO_TIME
    window = math.floor(window_s * 1e12 / times.unit_ps + 1e-9)
    spec = ClosePairs(used, table.astype(np.int32), window, max_lag)
    return FrameSum(partial(sum_over_lags, frames, pixels, max_lag, partial(_count, spec)), spec)


def _count(spec: ClosePairs, values: NDArray[Any], partners: Partners) -> Totals:
    """The definition of the sums, for one block (frame, pixel)."""
    hits = HitList.of(values)
    if hits.code.max(initial=0) > MAX_CODE:
        raise KelpieError(
            f"time_series holds {hits.code.max()}, above the largest code, {MAX_CODE}. Pass TDC codes."
        )
    time = spec.times[np.minimum(hits.pixel, len(spec.times) - 1), hits.code]
    used = spec.used[hits.pixel]
    timed = used & (time != NO_TIME)
    counts, unobserved = Tally(spec.sizes), Tally(spec.sizes)
    frame_pairs = np.zeros(2, np.int64)
    has_gaps = values.dtype.kind == "f" and np.isnan(values).any()
    for lag, (earlier, later) in enumerate(partners):
        shifted = min(lag, 1)
        first_cell = shifted * spec.sizes["pair"]
        frame_pairs[shifted] += (1 + shifted) * len(earlier)
        for i, j in hits.join(hits, earlier, later):
            close = abs(time[i] - time[j]) <= spec.window
            i, j = i[close], j[close]
            a, b = hits.pixel[i], hits.pixel[j]
            counted = timed[i] & timed[j] & (a != b if shifted else a < b)
            counts.count(first_cell + pair_number(a[counted], b[counted]))
        if has_gaps:
            lost = len(earlier) - frames_observed(values, values, earlier, later)
            unobserved.add((lost + shifted * lost.T)[np.tril_indices(len(lost), -1)], first_cell)

    # Lag 0 lists the frames that are this call's own.
    own = used & np.repeat(np.isin(np.arange(len(values)), partners[0][0]), np.diff(hits.starts))
    return {
        "counts": counts,
        "frame_pairs": Tally.of(frame_pairs, "shifted"),
        "unobserved": unobserved,
        "untimed": Tally({}).add(np.array([(own & ~timed).sum()])),
        "codes_seen": Tally({"code": MAX_CODE + 1}).count(hits.code[own]),
    }
