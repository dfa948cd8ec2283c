"""The second-order correlation of two groups of pixels, against what their singles predict."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import NOMINAL_CODE_PS
from kelpiex._camera.masks import pixel_list
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, Situation, View, has_timestamps
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.calibration.code_histogram import last_code
from kelpiex._measurements.coincidences.coincidences import MAX_LAG, Pixels
from kelpiex._measurements.common.bins import bins_about_zero
from kelpiex._measurements.common.code_times import CodeTimes, code_times
from kelpiex._measurements.common.gates import GateCorrection, gate_correction
from kelpiex._measurements.g2 import views
from kelpiex._measurements.g2.estimate import estimate, neighbour_pairs
from kelpiex._measurements.g2.sums import BLOCKS, MOST_TICKS, G2Sum, Pairing
from kelpiex._measurements.rates.dcr import dark_rates
from kelpiex._physics.imaging.pixel_pairs import Geometry
from kelpiex._schema.shared import CALIBRATION_USED, DELTA, MAP, PIXELS, PROVENANCE, uncorrected, with_error
from kelpiex._schema.spec import Field, Migration, close, coordinate, parameter
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.limits import require_memory, whole_number

DEFAULT_CALIBRATED_BIN_S = 100e-12
_WIDEST_RADIUS = 8
_CORRECTED = ("g2", "g2_zero", "g2_by_lag")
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
    crosstalk_radius: int = 2,
    dark: xr.Dataset | None = None,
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
        crosstalk_radius: Pairs of pixels at most this many rows and columns apart are left out of `g2`,
            since their cross-talk looks like bunching. Up to 8; 0 keeps them.
        dark: A dark run or its `dcr`. With it, `g2` is that of the light alone. Without it, `g2` is that
            of all detections, and dark counts bring it closer to 1.

    Returns:
        A lazy result with `g2` (delta); `g2_zero`, its central bin; and `g2_by_lag` (lag), over the whole
        window. Each has an `_error`, and allows for the photons that a pixel missed because it had already
        fired. `g2_uncorrected` is the bare ratio of `counts` (lag, delta) at lag 0 to `expected` (delta),
        which the singles give. `shutter_periods` is M, and `delta` is in ps.

    Examples:
        >>> _ = kx.simulate("lamp", nframes=4000, tail=False, median_dcr=0, light=0.002, flicker=0.7)
        >>> left, right = ([(r, c + half) for r in range(32) for c in range(16)] for half in (0, 16))
        >>> kx.g2(kx.open_run("lamp"), left, right, max_lag=2).g2_by_lag.values.round(1)
        array([1.5, 1. , 1. ])
    """
    options = {"calibration": calibration, "window_s": window_s, "bin_s": bin_s, "max_lag": max_lag}
    return measure(G2, ds, a=a, b=b, pairing=pairing, crosstalk_radius=crosstalk_radius, dark=dark, **options)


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
    crosstalk_radius: int = 2,
    dark: xr.Dataset | None = None,
) -> Plan:
    frames.require_timestamps("g2")
    max_lag = whole_number("max_lag", max_lag, 0, MAX_LAG)
    radius = whole_number("crosstalk_radius", crosstalk_radius, 0, _WIDEST_RADIUS)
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
    n_ticks = int(ticks.max(initial=0)) + 1
    neighbours = neighbour_pairs(members, how, Geometry(frames.rows, frames.cols), radius)
    block_frames = math.ceil((frames.files.last - frames.files.first + 1).max(initial=1) / BLOCKS)
    places = (
        members.take(pixels, axis=1),
        ~frames.masked.values.ravel()[pixels],
        np.searchsorted(pixels, neighbours),
    )
    total = G2Sum(pixels, *places, how, ticks, n_ticks, per_bin, half, max_lag, block_frames, listed)
    n_stored = len(total.stored)
    require_memory(
        8
        * (
            4 * (2 * BLOCKS + max_lag) * max(n_ticks, (half + 1) * per_bin)
            + (12 * BLOCKS + 2 * n_stored) * n_ticks
        ),
        f"A g2 with {max_lag + 1} lags and steps of {tick_ps:g} ps",
        "Use fewer lags, a wider bin_s or a narrower window_s.",
    )
    if n_ticks > MOST_TICKS:
        raise KelpieError(f"{frames.name}: steps of {tick_ps:g} ps are too many for g2. Use a wider bin_s.")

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
        "crosstalk_radius": radius,
    }
    if n_stored:
        coords["member"] = total.stored
    gates = gate_correction(frames)
    in_use = (on_map >= 0).any(axis=0) & ~frames.masked.values
    in_the_dark = None if dark is None else _dark_in_a_frame(dark, frames, in_use)
    notes += times.notes_on(np.flatnonzero(in_use))
    if neighbours.size:
        notes.append(f"Pairs of pixels at most {radius} apart have cross-talk, and are left out at lag 0.")
    optional = {"pixels": True, "members": n_stored, "gated": gates, "dark": dark is not None}
    return Plan(
        [total, *([gates.sum] if gates else [])],
        coords | frames.pixels | times.parameters,
        partial(_collect, pixels=pixels, in_use=in_use, in_b=on_map[1] >= 0, gates=gates, dark=in_the_dark),
        [label for label, is_given in optional.items() if is_given],
        notes=notes,
        timed=np.flatnonzero(in_use),
    )


def _members(frames: Frames, a: Pixels, b: Pixels | None, pairing: str) -> tuple[NDArray[np.int32], Pairing]:
    """Each pixel's place in A and in B, or -1. Masked pixels keep theirs, so that results pool."""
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
    for own, arm in zip(members, arms, strict=True):
        own[arm] = np.arange(len(arm))
    return members, how


def _ticks(times: CodeTimes, pixels: NDArray[np.int64], tick_ps: float) -> tuple[NDArray[np.int32], int]:
    """The table of `G2Sum`, and the tick that its 0 stands for."""
    table = np.rint(times.of(pixels, last_code(times.clock_period_s) + 1) * (times.unit_ps / tick_ps))
    first = int(np.fmin.reduce(table, axis=None, initial=0))
    ticks = np.pad(np.nan_to_num(table.T - first, nan=-1), [(0, 1), (0, 0)], constant_values=-1)
    return np.ascontiguousarray(ticks, np.int32), first


def _collect(
    sums: xr.Dataset,
    *ungated: xr.Dataset,
    pixels: NDArray[np.int64],
    in_use: NDArray[np.bool_],
    in_b: NDArray[np.bool_],
    gates: GateCorrection | None,
    dark: NDArray[np.float64] | None,
) -> dict[Any, Any]:
    hits = np.zeros(in_use.shape, np.int64)
    hits.flat[pixels] = sums.hits.values * in_use.flat[pixels]
    frames = in_use * sums.block_frames.values[:, 0].sum()
    values = {**sums, "hits": hits, "pixel_frames": frames}
    values["partner_hits"] = in_use * hits[in_b].sum()
    if gates:
        values["gated_photons"] = hits / replace(gates, openings=1.0).live_share(*ungated)
    if dark is not None:
        values["dark_counts"], values["dark_counts_error"] = dark * frames
    return values


def _dark_in_a_frame(dark: xr.Dataset, frames: Frames, used: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Each pixel's dark counts, and their error."""
    if not (shutter_s := frames.settings["shutter_s"]):
        raise KelpieError(f"{frames.name}: dark= needs the run's shutter. State shutter_s.")
    rates = dark_rates(dark, frames.ds).reset_coords(drop=True).reindex(row=frames.rows, col=frames.cols)
    both = np.array([rates[name].transpose(*MAP).values for name in ("dcr", "dcr_error")])
    if len(lacking := np.argwhere(used & ~np.isfinite(both).all(axis=0))):
        pixels = [(int(frames.rows[row]), int(frames.cols[col])) for row, col in lacking]
        raise KelpieError(
            f"{frames.name}: the dark run has no rate for {first_few(pixels)}. Mask the same pixels in both "
            "runs, and see the nan_reason of its dcr."
        )
    return np.asarray(np.where(used, both, 0) * shutter_s)


def _needs(run: Situation) -> str | None:
    return None if "a" in run.given else "g2 needs pixels. Give a, and as a rule b."


_PIXELS: dict[str, Any] = {"optional": "pixels", "adds": True}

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
            "g2_zero_upper": Field(
                "float64", (), "g2 at zero with cross-talk, where that cannot be left out"
            ),
            "g2_uncorrected": Field("float64", ("delta",), "counts over expected"),
            "g2_error_uncorrected": Field("float64", ("delta",), "error of the uncorrected g2"),
            "g2_by_lag_uncorrected": Field("float64", ("lag",), "counts over expected in the window"),
            "g2_by_lag_error_uncorrected": Field("float64", ("lag",), "error of that ratio"),
            **with_error("g2_zero_uncorrected", "uncorrected g2 of the bin at zero"),
            "shutter_periods": Field("float64", (), "M, the clock periods in the shutter"),
            "occupancy": Field("float64", ("arm",), "mean occupancy of the group's pixels"),
            "block_counts": Field("int64", ("block", "delta"), "time differences at lag 0", adds=True),
            "block_pairs": Field("int64", ("block", "lag"), "time differences in the window", adds=True),
            "block_frames": Field("int64", ("block", "lag"), "frame pairs observed", adds=True),
            "block_singles": Field("int64", ("block", "arm", "time"), "hits", adds=True),
            "block_neighbours": Field("int64", ("block", "delta"), "those of neighbours at lag 0", **_PIXELS),
            "block_distant": Field("int64", ("block",), "all the other differences at lag 0", **_PIXELS),
            "hits": Field("int64", MAP, "hits of the groups' pixels", **_PIXELS),
            "pixel_frames": Field("int64", MAP, "frames in which such a pixel was not masked", **_PIXELS),
            "partner_hits": Field("int64", MAP, "hits of B in those frames", **_PIXELS),
            "gated_photons": Field(
                "float64", MAP, "photons that came in the gate", optional="gated", adds=True
            ),
            "dark_counts": Field("float64", MAP, "dark counts expected", optional="dark", adds=True),
            "dark_counts_error": Field(
                "float64", MAP, "error of the dark counts", optional="dark", adds=True
            ),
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
            "crosstalk_radius": parameter("int64", "largest offset that counts as cross-talk", "pixel"),
        }
        | DELTA
        | PIXELS
        | CALIBRATION_USED
        | PROVENANCE,
        relations={
            "counts are not negative": lambda r: (r.counts >= 0).all(),
            "the uncorrected g2 is lag 0 over expected": lambda r: close(
                r.g2_uncorrected, r.counts.isel(lag=0) / r.expected
            ),
        },
        migration=Migration(
            renamed=uncorrected(*_CORRECTED),
            derive=estimate,
        ),
        computation=Computation(version=2, plan=_plan, derive=estimate, needs=_needs),
        choice=Choice(suits=has_timestamps, recipe_keys={"a": "a", "b": "b"}, takes={"dark": "dcr"}),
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
                    "to 1. So do dark counts, unless a dark run is given.",
                    qualifier=views.periods_of,
                )
            },
        ),
    )
)
