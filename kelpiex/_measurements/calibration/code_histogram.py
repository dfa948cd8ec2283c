"""How often each pixel gave each TDC code."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from kelpiex._camera.frame import MAX_CODE, NOMINAL_CODE_PS, TAPS
from kelpiex._compat.numba_internals import Array, kernel, prefetch
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Kind, View, has_timestamps
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._engine.tally import ByteCounters, Tally, Totals
from kelpiex._measurements.calibration import views as codes
from kelpiex._schema.shared import (
    CODE,
    HITS,
    MAP,
    PIXELS,
    PROVENANCE,
)
from kelpiex._schema.spec import Field
from kelpiex._tiles.tile import Grid, Tile
from kelpiex._util.limits import whole_number

# The fastest rings and their stray hits reach 4 % past the nominal last code.
_CODE_MARGIN = 1.1
_BLOCK = 16  # codes
_AHEAD = 96  # hits, by which a counter is fetched before it is needed


def code_histogram(ds: xr.Dataset, *, max_code: int | None = None) -> xr.Dataset:
    """Count each pixel's hits by TDC code.

    Args:
        ds: A run of a timestamp program.
        max_code: The last code of the axis. By default it is the clock's range with a margin, or
            8180 when the clock is unknown.

    Returns:
        A lazy result with `code_counts` (row, col, code), from code 0, which is always empty;
        `outside`, the hits above `max_code`; and `n_frames`.

    Examples:
        >>> truth = kx.simulate("codes", n_files=1, nframes=200, light=0.1, tail=False)
        >>> result = kx.code_histogram(kx.open_run("codes"), max_code=1400).compute()
        >>> result.code_counts.shape, int(result.code_counts.sum()) == int(truth.hits.sum())
        ((32, 32, 1401), True)
    """
    return measure(CODE_HISTOGRAM, ds, max_code=max_code)


def _plan(frames: Frames, *, max_code: int | None = None) -> Plan:
    frames.require_timestamps("a code histogram")
    max_code = last_code(frames.settings["clock_period_s"]) if max_code is None else max_code
    max_code = whole_number("max_code", max_code, 1, MAX_CODE)
    return Plan(
        [CodeSum()],
        frames.pixels | {"code": np.arange(max_code + 1)},
        partial(_collect, max_code=max_code),
    )


def last_code(clock_period_s: float | None) -> int:
    if not clock_period_s:
        return MAX_CODE
    return min(MAX_CODE, math.ceil(_CODE_MARGIN * clock_period_s * 1e12 / NOMINAL_CODE_PS) + 2 * TAPS)


def reached_codes(totals: xr.Dataset) -> Array:
    """The totals of `CodeSum` as (code, position), without the empty codes past the last hit."""
    codes = totals.code_counts.values.reshape(totals.sizes["code"], -1)
    return np.asarray(codes[: np.flatnonzero(codes.any(axis=1)).max(initial=0) + 1])


def _collect(sums: xr.Dataset, *, max_code: int) -> dict[str, Any]:
    by_code = sums.variables["code_counts"].values
    inside, outside = by_code[: max_code + 1], by_code[max_code + 1 :]
    by_pixel = np.zeros((*by_code.shape[1:], max_code + 1), np.int64)
    for first in range(0, len(inside), _BLOCK):  # transposing all at once would miss the cache
        block = inside[first : first + _BLOCK]
        by_pixel[..., first : first + len(block)] = np.moveaxis(block, 0, -1)
    return {"code_counts": by_pixel, "outside": outside.sum(axis=0), "n_frames": sums.variables["n_frames"]}


@dataclass
class _Counters:
    grid: Grid
    # Code-major, so that the codes which a fast clock never reaches cost no memory.
    cells: ByteCounters
    largest: int = 0
    n_frames: Any = 0


@dataclass(frozen=True)
class CodeSum:
    """Over all codes, so that the quality checks can share it and still see what a wrong clock would hide."""

    ungated: bool = False  # it counts the hits as they were before any gate
    lookahead = 0

    def start(self, grid: Grid, n_files: int) -> _Counters:
        return _Counters(grid, ByteCounters.zeros((MAX_CODE + 1) * grid.n_pixels))

    def add(self, state: _Counters, tile: Tile) -> None:
        starts, pixel, code = tile.hits(ungated=self.ungated)
        own = slice(starts[tile.n_own])
        largest = _add_codes(pixel[own], code[own], state.grid.n_pixels, *state.cells)
        state.largest = max(state.largest, largest)
        state.n_frames += tile.frames_observed()

    def totals(self, state: _Counters) -> Totals:
        """The axis ends at the largest code that was seen, and is at least one lap long."""
        grid, n_codes = state.grid, max(state.largest, TAPS) + 1
        reached = state.cells.counts(n_codes * grid.n_pixels)
        return {
            "code_counts": Tally({"code": n_codes} | grid.sizes).add(reached),
            "n_frames": Tally(grid.sizes).add(state.n_frames * grid.unmasked),
        }


@kernel
def _add_codes(pixel: Array, code: Array, n_pixels: int, low: Array, carried: Array) -> int:
    """Returns the largest code."""
    largest = 0
    for hit in range(len(code)):
        later = np.uint64(min(hit + _AHEAD, len(code) - 1))
        prefetch(low, np.uint64(code[later] * n_pixels + pixel[later]))
        cell = np.uint64(code[hit] * n_pixels + pixel[hit])
        low[cell] += 1
        if low[cell] == 0:
            carried[cell] += 256
        largest = max(largest, code[hit])
    return largest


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
        computation=Computation(plan=_plan, derive=lambda r: r),
        choice=Choice(suits=has_timestamps, by_default=has_timestamps),
        display=Display(views={"histogram": View(codes.code_histogram, "Code histogram")}),
    )
)
