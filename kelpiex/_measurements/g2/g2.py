"""The second-order correlation of two groups of pixels, against what their singles predict."""

import math
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, NOMINAL_CODE_PS
from kelpiex._camera.masks import pixel_list
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, Situation, View, has_timestamps
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.calibration.code_histogram import last_code
from kelpiex._measurements.coincidences.coincidences import MAX_LAG, Pixels
from kelpiex._measurements.common.bins import bins_about_zero
from kelpiex._measurements.common.code_times import CodeTimes, code_times
from kelpiex._measurements.g2 import views
from kelpiex._measurements.g2.estimate import estimate
from kelpiex._measurements.g2.sums import BLOCKS, G2Sum, Pairing
from kelpiex._physics.clock import require_codes_fit_clock
from kelpiex._schema.shared import CALIBRATION_USED, DELTA, MAP, PIXELS, PROVENANCE, with_error
from kelpiex._schema.spec import Field, close, coordinate, parameter
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import require_memory, whole_number

DEFAULT_CALIBRATED_BIN_S = 100e-12
_LONGEST_TICK_PS = 25.0  # rounding to it adds 7 ps rms to a hit


def g2(
    ds: xr.Dataset,
    a: Pixels,
    b: Pixels | None = None,
    *,
    pairing: str = "all",
    calibration: xr.Dataset | None = None,
    window_s: float | None = None,
    bin_s: float | None = None,
    max_lag: int = 8,
) -> xr.Dataset:
    """Measure g2: the pairs of hits at each `t_B - t_A`, over those that independent pixels would give.

    The pairs of all pixels are added up, so a group can be half the sensor. A shutter of M clock periods
    folds them together, which brings a peak or dip that is narrower than a period M times closer to 1.

    Args:
        ds: A run of a timestamp program.
        a: The (row, col) of the pixels of group A.
        b: Those of group B. Without it, every two pixels of A are paired, in both orders.
        pairing: `"all"` pairs each A with each B; `"one_to_one"` pairs them in order.
        calibration: A TDC calibration. Without one, each code is 74.9 ps.
        window_s: The largest difference to keep. By default the clock period, or 100 ns if that is unknown.
        bin_s: The bin width. Uncalibrated, it is the nearest odd number of codes, by default one.
            Calibrated, it is 100 ps by default. For pulsed light, choose one that holds a whole tooth.
        max_lag: The last lag, up to 1000. Lag k pairs A in a frame with B k frames later in the same file.

    Returns:
        A lazy result with `counts` (lag, delta); `expected` (delta), from the singles; `g2` (delta), their
        ratio at lag 0; `g2_zero`, its central bin; and `g2_by_lag` (lag), over the whole window. Each
        ratio has an `_error`. `shutter_periods` is M, and `delta` is in ps.

    Examples:
        >>> _ = kx.simulate("lamp", nframes=4000, tail=False, median_dcr=0, light=0.002, flicker=0.7)
        >>> left, right = ([(r, c + half) for r in range(32) for c in range(16)] for half in (0, 16))
        >>> kx.g2(kx.open_run("lamp"), left, right, max_lag=2).g2_by_lag.values.round(1)
        array([1.5, 1. , 1. ])
    """
    options = {"calibration": calibration, "window_s": window_s, "bin_s": bin_s, "max_lag": max_lag}
    return measure(G2, ds, a=a, b=b, pairing=pairing, **options)


def _plan(
    frames: Frames,
    *,
    a: Pixels,
    b: Pixels | None = None,
    pairing: str = "all",
    calibration: xr.Dataset | None = None,
    window_s: float | None = None,
    bin_s: float | None = None,
    max_lag: int = 8,
) -> Plan:
    frames.require_timestamps("g2")
    max_lag = whole_number("max_lag", max_lag, 0, MAX_LAG)
    members, how = _members(frames, a, b, pairing)
    times = code_times(calibration, frames)
    if times.calibrated and bin_s is None:
        bin_s = DEFAULT_CALIBRATED_BIN_S
    width_ps, half, notes = bins_about_zero(window_s, bin_s, 0, times)
    if times.calibrated:
        per_bin = 2 * math.ceil((width_ps / _LONGEST_TICK_PS - 1) / 2) + 1
    else:
        per_bin = round(width_ps / NOMINAL_CODE_PS)
    tick_ps = width_ps / per_bin

    used = np.flatnonzero((members >= 0).any(axis=0))
    # Most of the sensor is quicker listed whole, in the list that other sums share.
    listed = 2 * len(used) <= members.shape[1]
    pixels = used if listed else np.arange(members.shape[1])
    ticks, first_tick = _ticks(times, pixels, tick_ps)
    n_ticks, n_members = int(ticks.max(initial=0)) + 1, int(members.max()) + 1
    n_stored = {"all": 0, "within": 1, "one_to_one": 2}[how] * n_members
    require_memory(
        8
        * (
            4 * (BLOCKS + max_lag) * max(n_ticks, (half + 1) * per_bin)
            + (12 * BLOCKS + 2 * n_stored) * n_ticks
        ),
        f"A g2 with {max_lag + 1} lags and steps of {tick_ps:g} ps",
        "Use fewer lags, a wider bin_s or a narrower window_s.",
    )
    block_frames = math.ceil((frames.files.last - frames.files.first + 1).max(initial=1) / BLOCKS)
    grid = (ticks, n_ticks, per_bin, half)
    total = G2Sum(pixels, members.take(pixels, axis=1), how, *grid, max_lag, block_frames, listed)

    on_map = members.reshape(2, len(frames.rows), len(frames.cols))
    coords = {
        "lag": np.arange(max_lag + 1),
        "delta": width_ps * np.arange(-half, half + 1),
        "time": tick_ps * (first_tick + np.arange(n_ticks)),
        "block": np.arange(BLOCKS),
        "arm": np.arange(2),
        "member_a": on_map[0],
        "member_b": on_map[1],
        "window_s": half * width_ps / 1e12,
        "bin_s": width_ps / 1e12,
        "tick_s": tick_ps / 1e12,
        "pairing": how,
    }
    if n_stored:
        coords["member"] = np.arange(n_stored)
    collect = partial(
        _collect,
        time_ps=coords["time"],
        name=frames.name,
        clock=times.clock_to_confirm(wrap=True),
        shutter_s=frames.settings["shutter_s"],
    )
    notes += times.notes_on(used) + _on_neighbours(frames, on_map, how)
    coords |= frames.pixels | times.parameters
    return Plan([total], coords, collect, optional=["members"] if n_stored else [], notes=notes)


def _members(frames: Frames, a: Pixels, b: Pixels | None, pairing: str) -> tuple[NDArray[np.int32], Pairing]:
    """Each pixel's place in A and in B, or -1. Masked pixels are in neither."""
    if pairing not in ("all", "one_to_one"):
        raise KelpieError(f"pairing is {pairing!r}. Use 'all' or 'one_to_one'.")
    how: Pairing = "one_to_one" if pairing == "one_to_one" else "within" if b is None else "all"
    named = pixel_list("a", a), pixel_list("b", a if b is None else b)
    arms = [frames.positions(each) for each in named]
    if any(len(np.unique(arm)) < len(arm) for arm in arms):
        raise KelpieError("a or b names a pixel twice, which would count it twice. Name each pixel once.")
    if how == "one_to_one" and (b is None or len(arms[0]) != len(arms[1])):
        raise KelpieError("one_to_one needs a and b, with as many pixels in each.")
    if (
        same := arms[0] == arms[1] if how == "one_to_one" else np.isin(arms[0], arms[1]) & (how == "all")
    ).any():
        raise KelpieError(
            f"Pixel {tuple(named[0][same][0].tolist())} is in both a and b. Paired with itself it gives a "
            "false peak at zero. Leave it out of one group, or leave out b for the pairs within a."
        )
    live = [~frames.masked.values.ravel()[arm] for arm in arms]
    if how == "one_to_one":
        live = [live[0] & live[1]] * 2
    if min(each.sum() for each in live) < 1 + (how == "within"):
        raise KelpieError(f"{frames.name}: a and b leave no pair of pixels that are not masked. Name more.")
    members = np.full((2, frames.masked.size), -1, np.int32)
    for own, arm, kept in zip(members, arms, live, strict=True):
        own[arm[kept]] = np.arange(kept.sum())
    return members, how


def _ticks(times: CodeTimes, pixels: NDArray[np.int64], tick_ps: float) -> tuple[NDArray[np.int32], int]:
    """The table of `G2Sum`, and the tick that its 0 stands for."""
    table = np.rint(times.of(pixels, last_code(times.clock_period_s) + 1) * (times.unit_ps / tick_ps))
    first = int(np.fmin.reduce(table, axis=None, initial=0))
    ticks = np.pad(np.nan_to_num(table.T - first, nan=-1), [(0, 1), (0, 0)], constant_values=-1)
    return np.ascontiguousarray(ticks, np.int32), first


def _on_neighbours(frames: Frames, members: NDArray[np.int32], how: Pairing) -> list[str]:
    in_a, in_b = (np.argwhere(each >= 0) for each in members)
    a, b = (np.stack([frames.rows[each[:, 0]], frames.cols[each[:, 1]]], axis=1) for each in (in_a, in_b))
    touch = abs(a[:, None] - b).max(axis=-1) == 1
    if how == "one_to_one":
        touch &= members[0][*in_a.T][:, None] == members[1][*in_b.T]
    return ["Some pairs are neighbours, whose cross-talk raises g2 near zero."] if touch.any() else []


def _collect(
    sums: xr.Dataset,
    *,
    time_ps: NDArray[np.float64],
    name: str,
    clock: tuple[float, str] | None,
    shutter_s: float | None,
) -> dict[Any, Any]:
    if clock:
        codes = np.rint(time_ps / NOMINAL_CODE_PS).astype(np.int64).clip(1, MAX_CODE)
        seen = np.bincount(codes, sums.block_singles.values.sum(axis=(0, 1)), MAX_CODE + 1).astype(np.int64)
        require_codes_fit_clock(seen + sums.untimed.values, *clock, name=name, shutter_s=shutter_s)
    return {**sums.drop_vars("untimed"), "outside": sums.untimed.sum()}


def _needs(run: Situation) -> str | None:
    return None if "a" in run.given else "g2 needs pixels. Give a, and as a rule b."


G2 = register(
    Kind(
        name="g2",
        rank=75,
        fields={
            "counts": Field("int64", ("lag", "delta"), "time differences", adds=True),
            "n_frames": Field("int64", ("lag",), "frame pairs observed"),
            "outside": Field("int64", (), "hits without a time", adds=True),
            "expected": Field("float64", ("delta",), "time differences of independent pixels"),
            "g2": Field("float64", ("delta",), "g2"),
            "g2_error": Field("float64", ("delta",), "error of g2"),
            "g2_by_lag": Field("float64", ("lag",), "g2 over the window"),
            "g2_by_lag_error": Field("float64", ("lag",), "error of g2 over the window"),
            **with_error("g2_zero", "g2 of the bin at zero"),
            "shutter_periods": Field("float64", (), "M, the clock periods in the shutter"),
            "occupancy": Field("float64", ("arm",), "mean occupancy of the group's pixels"),
            "block_counts": Field("int64", ("block", "delta"), "time differences at lag 0", adds=True),
            "block_pairs": Field("int64", ("block", "lag"), "time differences in the window", adds=True),
            "block_frames": Field("int64", ("block", "lag"), "frame pairs observed", adds=True),
            "block_singles": Field("int64", ("block", "arm", "time"), "hits", adds=True),
            "member_singles": Field("int64", ("member", "time"), "hits", adds=True, optional="members"),
            "member": coordinate("int64", ("member",), "pixel of A, then of B", optional="members"),
            "member_a": coordinate("int64", MAP, "place of the pixel in A, or -1"),
            "member_b": coordinate("int64", MAP, "place of the pixel in B, or -1"),
            "block": coordinate("int64", ("block",), "stretch of each file"),
            "arm": coordinate("int64", ("arm",), "group: 0 is A and 1 is B"),
            "time": coordinate("float64", ("time",), "time of a hit", "ps"),
            "lag": coordinate(
                "int64", ("lag",), "frame lag", attrs={"convention": "B is this many frames after A"}
            ),
            "window_s": parameter("float64", "largest bin centre", "s"),
            "bin_s": parameter("float64", "bin width", "s"),
            "tick_s": parameter("float64", "step to which times are rounded", "s"),
            "pairing": parameter(("all", "within", "one_to_one"), "pairing"),
        }
        | DELTA
        | PIXELS
        | CALIBRATION_USED
        | PROVENANCE,
        relations={
            "counts are not negative": lambda r: (r.counts >= 0).all(),
            "g2 is lag 0 over expected": lambda r: close(r.g2, r.counts.isel(lag=0) / r.expected),
        },
        computation=Computation(plan=_plan, derive=estimate, needs=_needs),
        choice=Choice(suits=has_timestamps, recipe_keys={"a": "a", "b": "b"}),
        display=Display(
            lighting="lit",
            title="Photon statistics",
            views={"delta": View(views.g2_by_delta, "g2"), "lag": View(views.g2_by_lag, "g2 between frames")},
            headlines={
                "g2_zero": Headline(
                    "g2_zero",
                    "g2(0)",
                    scanned=True,
                    meaning="A shutter of M clock periods brings a narrow peak or dip of g2 M times closer "
                    "to 1.",
                    qualifier=views.periods_of,
                )
            },
        ),
    )
)
