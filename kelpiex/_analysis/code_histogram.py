"""How often each pixel gave each TDC code."""

import math
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._analysis.frames import Frames, frames_of
from kelpiex._analysis.hitmap import without_masked
from kelpiex._analysis.measurement import FrameSum, Measurement, evaluate, sum_blocks
from kelpiex._fold.accumulators import Codes
from kelpiex._fold.tally import Tally, Totals
from kelpiex._limits import whole_number
from kelpiex._raw.frame import MAX_CODE, NOMINAL_CODE_PS, TAPS

# The fastest rings and their stray hits reach 4 % past the nominal last code.
_CODE_MARGIN = 1.1


def code_histogram(ds: xr.Dataset, *, max_code: int | None = None) -> xr.Dataset:
    """Count each pixel's hits by TDC code.

    Args:
        ds: A run of a timestamp program.
        max_code: The last code of the axis. By default it is the clock's range with a margin, or
            8180 when the clock is unknown.

    Returns:
        A lazy result with `code_counts` (row, col, code), from code 0, which is always empty;
        `outside`, the hits above `max_code`; and `n_frames`.
    """
    frames = frames_of(ds)
    return evaluate(frames, [plan_code_histogram(frames, max_code=max_code)])[0]


def plan_code_histogram(frames: Frames, *, max_code: int | None = None) -> Measurement:
    frames.require_timestamps("a code histogram")
    max_code = (
        default_max_code(frames) if max_code is None else whole_number("max_code", max_code, 1, MAX_CODE)
    )
    return Measurement(
        "code_histogram",
        [code_sum(frames, max_code)],
        partial(without_masked, masked=frames.masked),
        frames.pixels | {"code": np.arange(max_code + 1)},
    )


def default_max_code(frames: Frames) -> int:
    clock_period_s = frames.settings["clock_period_s"]
    if not clock_period_s:
        return MAX_CODE
    return min(MAX_CODE, math.ceil(_CODE_MARGIN * clock_period_s * 1e12 / NOMINAL_CODE_PS) + 2 * TAPS)


def code_sum(frames: Frames, max_code: int) -> FrameSum:
    return FrameSum(lambda: sum_blocks(partial(_count_codes, max_code), [frames.data.data]), Codes(max_code))


def _count_codes(max_code: int, block: NDArray[Any]) -> Totals:
    pixels = {"row": block.shape[0], "col": block.shape[1]}
    n_pixels = math.prod(pixels.values())
    by_frame = np.moveaxis(block, -1, 0).ravel()
    hits = np.flatnonzero(by_frame > 0)
    pixel, code = hits % n_pixels, by_frame[hits].astype(np.int64)
    inside = code <= max_code
    unobserved = (
        np.isnan(block).sum(axis=-1) if block.dtype.kind == "f" else np.zeros(block.shape[:2], np.int64)
    )
    return {
        "code_counts": Tally({"code": max_code + 1} | pixels).count(code[inside] * n_pixels + pixel[inside]),
        "outside": Tally(pixels).count(pixel[~inside]),
        "n_frames": Tally(pixels).add(block.shape[-1] - unobserved),
    }
