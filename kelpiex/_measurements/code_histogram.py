"""How often each pixel gave each TDC code."""

import math
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._engine.accumulators import Codes
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Kind, View, has_timestamps
from kelpiex._engine.measurement import FrameSum, Plan, measure, sum_blocks
from kelpiex._engine.registry import register
from kelpiex._engine.tally import Tally, Totals
from kelpiex._errors import KelpieError
from kelpiex._layout.shared import (
    CODE,
    HITS,
    MAP,
    PIXELS,
    PROVENANCE,
)
from kelpiex._layout.spec import Field
from kelpiex._limits import whole_number
from kelpiex._measurements.hitmap import without_masked
from kelpiex._plot import codes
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
    return measure(CODE_HISTOGRAM, ds, max_code=max_code)


def _plan(frames: Frames, *, max_code: int | None = None) -> Plan:
    frames.require_timestamps("a code histogram")
    max_code = _clock_range(frames) if max_code is None else whole_number("max_code", max_code, 1, MAX_CODE)
    return Plan(
        [code_sum(frames)],
        frames.pixels | {"code": np.arange(max_code + 1)},
        partial(_finish, max_code=max_code, masked=frames.masked),
    )


def _clock_range(frames: Frames) -> int:
    clock_period_s = frames.settings["clock_period_s"]
    if not clock_period_s:
        return MAX_CODE
    return min(MAX_CODE, math.ceil(_CODE_MARGIN * clock_period_s * 1e12 / NOMINAL_CODE_PS) + 2 * TAPS)


def _finish(sums: xr.Dataset, *, max_code: int, masked: xr.DataArray) -> dict[str, xr.Variable]:
    kept = sums.isel(code=slice(max_code + 1))
    kept["outside"] = sums.code_counts.isel(code=slice(max_code + 1, None)).sum("code")
    return without_masked(kept, masked)


def code_sum(frames: Frames) -> FrameSum:
    """Over all codes, so that the quality checks can share it and still see what a wrong clock would hide."""
    return FrameSum(lambda: sum_blocks(_count_codes, [frames.data.data]), Codes())


def require_codes(code: NDArray[np.int64]) -> None:
    if code.max(initial=0) > MAX_CODE:
        raise KelpieError(
            f"time_series holds {code.max()}, above the largest code, {MAX_CODE}. Pass TDC codes."
        )


def _count_codes(block: NDArray[Any]) -> Totals:
    pixels = {"row": block.shape[0], "col": block.shape[1]}
    n_pixels = math.prod(pixels.values())
    by_frame = np.moveaxis(block, -1, 0).ravel()
    hits = np.flatnonzero(by_frame > 0)
    pixel, code = hits % n_pixels, by_frame[hits].astype(np.int64)
    require_codes(code)
    unobserved = (
        np.isnan(block).sum(axis=-1) if block.dtype.kind == "f" else np.zeros(block.shape[:2], np.int64)
    )
    return {
        "code_counts": Tally({"code": MAX_CODE + 1} | pixels).count(code * n_pixels + pixel),
        "n_frames": Tally(pixels).add(block.shape[-1] - unobserved),
    }


CODE_HISTOGRAM = register(
    Kind(
        name="code_histogram",
        rank=30,
        fields={
            "code_counts": Field("int64", (*MAP, "code"), "hits", adds=True),
            "outside": Field("int64", MAP, "hits above the largest code", adds=True),
            "n_frames": HITS["n_frames"],
        }
        | CODE
        | PIXELS
        | PROVENANCE,
        relations={
            "code_counts are not negative": lambda r: (r.code_counts >= 0).all(),
            "a pixel has at most one hit a frame": lambda r: (
                r.code_counts.sum("code") + r.outside <= r.n_frames
            ).all(),
        },
        plan=_plan,
        derive=lambda r: r,
        suits=has_timestamps,
        by_default=has_timestamps,
        views={"histogram": View(codes.code_histogram, "Code histogram")},
    )
)
