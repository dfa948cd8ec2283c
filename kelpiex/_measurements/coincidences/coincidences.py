"""Histograms the time differences between pixels, in the same frame and in shifted frames."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, NOMINAL_CODE_PS, SIDE
from kelpiex._camera.masks import pixel_list
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Kind, Situation, has_timestamps
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._engine.tally import Sum
from kelpiex._measurements.calibration.code_histogram import last_code
from kelpiex._measurements.coincidences.background import subtract_background
from kelpiex._measurements.coincidences.differences import NEIGHBOUR_STEPS, Differences
from kelpiex._measurements.coincidences.views import TIME_DIFFERENCE_VIEWS
from kelpiex._measurements.common.bins import bins_about_zero
from kelpiex._measurements.common.code_times import code_times
from kelpiex._measurements.common.gates import GateCorrection, gate_correction, in_nominal_codes
from kelpiex._physics.timing.clock import require_codes_fit_clock
from kelpiex._schema.labelled import as_result
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.shared import (
    CALIBRATION_USED,
    CODE,
    DELTA,
    PAIR,
    PAIRS,
    PROVENANCE,
)
from kelpiex._schema.spec import Field, close, coordinate, parameter
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import require_memory, whole_number

MAX_LAG = 1000
_MOST_FINE_BINS = 2**23  # in all pairs
_WIDEST_DEFAULT_PS = 700  # the counting window still holds over a dozen
PROMPT_PS = 3000  # cross-talk follows its avalanche within this, even by uncalibrated times

Pixels = Sequence[tuple[int, int]]


def coincidences(
    ds: xr.Dataset,
    a: Pixels,
    b: Pixels,
    *,
    pairing: str = "all",
    max_lag: int = 8,
    window_s: float | None = None,
    bin_s: float | None = None,
    wrap: bool = False,
    calibration: xr.Dataset | None = None,
) -> xr.Dataset:
    """Histogram `t_B - t_A` for pairs of pixels, and subtract the accidentals.

    Lag k pairs A in a frame with B k frames later in the same file, so it holds accidentals only.
    The background is the mean over lags 1 to `max_lag`, each scaled to the frames of lag 0.

    With n_k the counts at lag k, s_k that scale and K lags, `background` is sum(s_k n_k) / K, `residual` is
    n_0 less that, and `residual_error` is sqrt(n_0 + sum(s_k^2 n_k) / K^2).

    Args:
        ds: A run of a timestamp program.
        a: The (row, col) of the pixels of group A.
        b: Those of group B.
        pairing: `"all"` pairs each A (outer) with each B (inner); `"one_to_one"` pairs them in order.
        max_lag: The last lag, up to 1000.
        window_s: The largest difference to keep. By default the clock period (half of it with
            `wrap`), or 100 ns when that is unknown.
        bin_s: The bin width. Uncalibrated, it is the nearest odd number of codes of 74.9 ps, by
            default one. Calibrated, it is 10 ps by default. Either default grows, up to about 700 ps, for
            groups of so many pairs that they would have over 8 million bins.
        wrap: Takes differences modulo the clock period, which keeps pairs that straddle a clock edge.
        calibration: A TDC calibration. Without one, each code is 74.9 ps.

    Returns:
        A lazy result with `counts` (lag, pair, delta), `n_frames` and `outside` (lag, pair), and
        `background`, `residual` and `residual_error` (pair, delta). `delta` is in ps. `hits_a` and
        `hits_b` are each pair's singles. These are raw sums: `fit_peak` and `pair_statistics` count the
        pairs in them.

    Examples:
        >>> _ = kx.simulate("twins", n_files=1, nframes=200, light=0.1, tail=False)
        >>> result = kx.coincidences(kx.open_run("twins"), [(8, 8)], [(20, 20)], window_s=1e-9, max_lag=4)
        >>> dict(result.counts.sizes)
        {'lag': 5, 'pair': 1, 'delta': 27}
    """
    options = {"window_s": window_s, "bin_s": bin_s, "wrap": wrap, "calibration": calibration}
    return measure(COINCIDENCES, ds, a=a, b=b, pairing=pairing, max_lag=max_lag, **options)


def _plan(
    frames: Frames,
    *,
    a: Pixels,
    b: Pixels,
    pairing: str = "all",
    max_lag: int = 8,
    window_s: float | None = None,
    bin_s: float | None = None,
    wrap: bool = False,
    calibration: xr.Dataset | None = None,
) -> Plan:
    frames.require_timestamps("a coincidence histogram")
    max_lag = whole_number("max_lag", max_lag, 0, MAX_LAG)
    pair_a, pair_b = _pairs(pixel_list("a", a), pixel_list("b", b), pairing)
    times = code_times(calibration, frames)
    if wrap and not times.clock_period_s:
        raise KelpieError(
            f"{frames.name}: wrap needs the clock. Open the run with clock_period_s= (--clock)."
        )
    period_ps = times.clock_period_s * 1e12 if wrap and times.clock_period_s else 0.0
    of_calibration = _of_calibration(calibration, pair_a, pair_b)
    delays = of_calibration.get("delay_taken_off", np.zeros(1))
    bins_of = partial(bins_about_zero, window_s, period_ps=period_ps, times=times, delay_ps=abs(delays).max())
    width_ps, half, notes = bins_of(bin_s)
    if bin_s is None:
        # The groups of two wide spots make thousands of pairs, whose finest bins would take gigabytes.
        needed = math.ceil(len(pair_a) * (2 * half + 1) / _MOST_FINE_BINS)
        coarser = min(needed, int(_WIDEST_DEFAULT_PS / width_ps)) | 1
        width_ps, half, notes = bins_of(coarser * width_ps / 1e12)
    require_memory(
        8 * (2 * (max_lag + 1) + 3) * len(pair_a) * (2 * half + 1),
        f"A histogram of {len(pair_a):,} pairs, {max_lag + 1} lags and {2 * half + 1:,} bins",
        "Use fewer pairs or lags, a narrower window_s or a wider bin_s; kx.find_pairs searches all pairs.",
    )

    flat_a, flat_b = frames.positions(pair_a), frames.positions(pair_b)
    _refuse_repeats(pair_a, flat_a, flat_b)
    pixels = np.union1d(flat_a, flat_b)
    masked = frames.masked.values.ravel()
    counted = ~(masked[flat_a] | masked[flat_b])
    pair_of = np.full((len(pixels), len(pixels)), -1, np.int32)
    pair_of[*np.searchsorted(pixels, [flat_a[counted], flat_b[counted]])] = np.flatnonzero(counted)
    if not counted.all():
        notes.append(f"{(~counted).sum()} of {len(counted)} pairs hold a masked pixel, and have no frames.")
    notes += times.notes_on(pixels)

    # Uncalibrated times stay in whole codes, so that no rounding can move a difference to the next bin.
    width = width_ps if times.calibrated else float(round(width_ps / times.unit_ps))
    period, prompt = period_ps / times.unit_ps, PROMPT_PS / times.unit_ps
    rows, cols = np.divmod(pixels, frames.cols.size)
    places = np.column_stack([frames.rows[rows], frames.cols[cols]])
    # Cross-talk is measured wherever whole groups are paired, so that runs with other masks still pool.
    neighbours = _neighbours(places, pair_of) if pairing == "all" and max_lag else None
    bins = (width, half, period)
    spec = Differences(pixels, times.of(pixels), pair_of, len(pair_a), max_lag, *bins, neighbours, prompt)
    clock = times.clock_to_confirm(wrap=wrap)
    coords = {
        "lag": np.arange(max_lag + 1),
        "pair": np.arange(len(pair_a)),
        "delta": width_ps * np.arange(-half, half + 1),
        **dict(zip(("row_a", "col_a", "row_b", "col_b"), (*pair_a.T, *pair_b.T), strict=True)),
        **{
            "window_s": half * width_ps / 1e12,
            "bin_s": width_ps / 1e12,
            "wrap": bool(wrap),
            "pairing": pairing,
        },
    }
    optional = ["singles", "codes"]
    if neighbours is not None:
        optional.append("neighbours")
        coords["contact"] = np.array([1, 2])
    coords |= of_calibration | {"code": np.arange(MAX_CODE + 1)}
    sums: list[Sum] = [spec]
    since_edge_ps = None
    if gate := gate_correction(frames):
        optional.append("gate")
        sums += [replace(spec, max_lag=0, half=0, neighbours=None, ungated=True), gate.sum]
    if gate and gate.bits is not None:
        optional.append("gate_times")
        middles = times.centres_ps(pixels, last_code(times.clock_period_s) + 1)
        since_edge_ps = abs(middles - middles[:, :1])
        kept = gate.kept(middles.shape[1])[:, pixels].T
        coords |= {
            "gate_pixel": places @ [SIDE, 1],
            "gate_time": NOMINAL_CODE_PS * np.arange(0.5, middles.shape[1] - 1),
            "gate_open": in_nominal_codes(kept, since_edge_ps, add=False),
            "gate_openings": gate.openings,
        }
    checked = {"name": frames.name, "clock": clock, "shutter_s": frames.settings["shutter_s"]}
    collect = partial(_collect, gate=gate, positions=(flat_a, flat_b), since_edge_ps=since_edge_ps, **checked)
    timed = np.union1d(flat_a[counted], flat_b[counted])
    return Plan(sums, coords | times.parameters, collect, optional=optional, notes=notes, timed=timed)


def _of_calibration(
    calibration: xr.Dataset | None, pair_a: NDArray[np.int64], pair_b: NDArray[np.int64]
) -> dict[str, NDArray[np.float64]]:
    """The coordinates that hold its delay for each pair, and its errors."""
    if calibration is None:
        return {}
    table = as_result(calibration, "calibrate_tdc").variables

    def at_pairs(name: str) -> NDArray[np.float64]:
        sensor = np.zeros((SIDE, SIDE))
        if name in table:
            sensor[np.ix_(table["row"].values, table["col"].values)] = (
                table[name].transpose("row", "col").values
            )
        return np.nan_to_num([sensor[*pair_a.T], sensor[*pair_b.T]])

    delay_a, delay_b = at_pairs("delay")
    coords = {"delay_taken_off": delay_b - delay_a} if (delay_a != delay_b).any() else {}
    if "code_time_error" in table or "delay_error" in table:
        scales = np.nan_to_num(at_pairs("code_time_error") / (1e12 * table["clock_period_s"].values))
        for arm, scale, delay in zip("ab", scales, at_pairs("delay_error"), strict=True):
            coords |= {f"scale_error_{arm}": scale, f"delay_error_{arm}": delay}
    return coords


def _neighbours(places: NDArray[np.int64], pair_of: NDArray[np.int32]) -> NDArray[np.int16]:
    """For `Differences`. `places` holds the row and column of each pixel."""
    group = np.asarray((pair_of >= 0).any(axis=1) + 2 * (pair_of >= 0).any(axis=0))
    number = {(row, col): n for n, (row, col) in enumerate(places.tolist())}
    found = np.array(
        [
            [number.get((row + down, col + right), -1) for down, right in NEIGHBOUR_STEPS]
            for row, col in number
        ]
    )
    return np.where((group[found] == group[:, None]) & (group[:, None] > 0), found, -1).astype(np.int16)


def paired_positions(
    frames: Frames, a: Pixels, b: Pixels, pairing: str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The flat positions of each pair's pixel of A, and of B."""
    pair_a, pair_b = _pairs(pixel_list("a", a), pixel_list("b", b), pairing)
    flat_a, flat_b = frames.positions(pair_a), frames.positions(pair_b)
    _refuse_repeats(pair_a, flat_a, flat_b)
    return flat_a, flat_b


def _pairs(
    a: NDArray[np.int64], b: NDArray[np.int64], pairing: str
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    if not len(a) or not len(b):
        raise KelpieError("a and b each need at least one pixel. kx.find_pairs can find them.")
    if pairing == "all":
        require_memory(128 * len(a) * len(b), f"A list of {len(a) * len(b):,} pairs", "Name each pixel once.")
        return a.repeat(len(b), axis=0), np.tile(b, (len(a), 1))
    if pairing != "one_to_one":
        raise KelpieError(f"pairing is {pairing!r}. Use 'all' or 'one_to_one'.")
    if len(a) != len(b):
        raise KelpieError(f"a has {len(a)} pixels and b has {len(b)}. one_to_one needs as many in each.")
    return a, b


def _refuse_repeats(pair_a: NDArray[np.int64], flat_a: NDArray[np.int64], flat_b: NDArray[np.int64]) -> None:
    if (same := flat_a == flat_b).any():
        raise KelpieError(
            f"Pixel {tuple(pair_a[same][0].tolist())} is in both a and b. Paired with itself it gives a "
            "false peak at zero; leave it out of one group."
        )
    if len(np.unique(flat_a << 32 | flat_b)) < len(flat_a):
        raise KelpieError("a and b name a pair twice, which would count it twice. Name each pixel once.")


def _collect(
    sums: xr.Dataset,
    *before_gate: xr.Dataset,
    gate: GateCorrection | None,
    positions: tuple[NDArray[np.int64], ...],
    since_edge_ps: NDArray[np.float64] | None,
    name: str,
    clock: tuple[float, str] | None,
    shutter_s: float | None,
) -> xr.Dataset:
    if clock:
        require_codes_fit_clock(sums.code_counts.values, *clock, name=name, shutter_s=shutter_s)
    if gate:
        ungated, codes = before_gate
        pixels = np.union1d(*positions)
        live_share = gate.live_share(codes, pixels).ravel()
        if since_edge_ps is not None:
            before = gate.over_time(codes, pixels, since_edge_ps)
            sums = sums.assign(ungated_photons=(_GATE_AXES, before))
        for arm, position in zip("ab", positions, strict=True):
            hits = sums[f"hits_{arm}"]
            photons = (hits / live_share[position]).where(sums.n_frames[0] > 0, 0)
            sums = sums.assign(
                {f"gate_photons_{arm}": photons, f"ungated_hits_{arm}": ungated[f"hits_{arm}"]}
            )
        sums = sums.assign(ungated_both=(ungated.counts.sum("delta") + ungated.outside).sum("lag"))
    return sums


def needs_groups(run: Situation) -> str | None:
    if "a" in run.given and "b" in run.given:
        return None
    if run.campaign:
        return "there are no pixel groups. Give a and b, or find_pairs."
    return "Coincidences need both groups of pixels. Pass a= and b=."


_NEIGHBOURS = {
    "contact": coordinate(
        "int64", ("contact",), "squared distance: 1 across a side, 2 across a corner", optional="neighbours"
    )
} | {
    f"neighbour_{name}": Field("int64", ("contact",), label, optional="neighbours", adds=True)
    for name, label in {
        "hits": "hits of both pixels, summed over the neighbours within a group",
        "prompt": "neighbours' time differences within 3 ns",
        "other": "neighbours' other time differences",
        "prompt_shifted": "neighbours' time differences within 3 ns, at lag 1",
        "other_shifted": "neighbours' other time differences, at lag 1",
    }.items()
}
GATE_SUMS = {
    name: Field(dtype, PAIR, label, optional="gate", adds=True)
    for name, dtype, label in (
        ("gate_photons_a", "float64", "photons of pixel A in the gate, with the hidden ones"),
        ("gate_photons_b", "float64", "photons of pixel B in the gate, with the hidden ones"),
        ("ungated_hits_a", "int64", "hits of pixel A before the gate"),
        ("ungated_hits_b", "int64", "hits of pixel B before the gate"),
        ("ungated_both", "int64", "frames in which both pixels fired, before the gate"),
    )
}
_GATE_AXES = ("gate_pixel", "gate_time")
_GATE_TIMES = {
    name: replace(field, optional="gate_times")
    for name, field in {
        "gate_pixel": coordinate("int64", _GATE_AXES[:1], "32 times the row, plus the column"),
        "gate_time": coordinate("float64", _GATE_AXES[1:], "time since the TDC's ring started", "ps"),
        "gate_open": coordinate("float64", _GATE_AXES, "share of the bin that lies in the gate"),
        "gate_openings": coordinate("float64", (), "the gate's openings over the average of all phases"),
        "ungated_photons": Field(
            "float64", _GATE_AXES, "photons before the gate, with the hidden ones", adds=True
        ),
    }.items()
}
_CALIBRATION_ERRORS = {
    f"{name}_error_{arm}": coordinate(
        "float64", PAIR, f"calibration's {label} of pixel {arm.upper()}", units, optional="calibration_errors"
    )
    for name, label, units in (
        ("scale", "largest error over its period,", None),
        ("delay", "error of the delay", "ps"),
    )
    for arm in "ab"
}
# Format 1 kept garbage frames in its sums, and stored these to tell how much of a peak they supplied.
_BURSTS = {
    "crowd": coordinate("int64", ("crowd",), "most differences near zero in one frame", optional="format_1"),
    "crowd_frames": Field("int64", ("crowd",), "frames with so many", optional="format_1"),
    "crowd_differences": Field("int64", ("crowd",), "their differences", optional="format_1"),
    "burst_frames": Field("int64", (), "frames with far more than the rest", optional="format_1"),
    "burst_share": Field("float64", (), "their share of a peak near zero", optional="format_1"),
}

COINCIDENCES = register(
    Kind(
        name="coincidences",
        rank=60,
        fields={
            "counts": Field("int64", ("lag", "pair", "delta"), "time differences", adds=True),
            "n_frames": Field("int64", ("lag", "pair"), "frame pairs observed", adds=True),
            "outside": Field(
                "int64", ("lag", "pair"), "differences outside the window or the calibration", adds=True
            ),
            "background": Field("float64", ("pair", "delta"), "accidentals from shifted frames"),
            "residual": Field("float64", ("pair", "delta"), "same frame less shifted frames"),
            "residual_error": Field("float64", ("pair", "delta"), "error of the residual"),
            "hits_a": Field("int64", PAIR, "hits of pixel A", optional="singles", adds=True),
            "hits_b": Field("int64", PAIR, "hits of pixel B", optional="singles", adds=True),
            "lag": coordinate(
                "int64", ("lag",), "frame lag", attrs={"convention": "B is this many frames after A"}
            ),
            "window_s": parameter("float64", "largest bin centre", "s"),
            "bin_s": parameter("float64", "bin width", "s"),
            "wrap": parameter("bool", "differences are modulo the clock period"),
            "pairing": parameter(("all", "one_to_one"), "pairing"),
        }
        | {
            "code": replace(CODE["code"], optional="codes"),
            "code_counts": Field("int64", ("code",), "hits of both groups", optional="codes", adds=True),
            "delay_taken_off": coordinate(
                "float64", PAIR, "calibration's delay of B less that of A", "ps", optional="delays"
            ),
        }
        | _NEIGHBOURS
        | GATE_SUMS
        | _GATE_TIMES
        | _CALIBRATION_ERRORS
        | _BURSTS
        | PAIRS
        | DELTA
        | CALIBRATION_USED
        | PROVENANCE,
        relations={
            "counts are not negative": lambda r: (r.counts >= 0).all(),
            "a pair has at most one difference a frame": lambda r: (
                r.counts.sum("delta") + r.outside <= r.n_frames
            ).all(),
            "residual is lag 0 less the background": lambda r: close(
                r.residual, r.counts.isel(lag=0) - r.background
            ),
        },
        computation=Computation(version=3, plan=_plan, derive=subtract_background, needs=needs_groups),
        choice=Choice(
            suits=has_timestamps,
            by_default=lambda run: (
                "a" in run.given or "b" in run.given or (run.campaign and "calibration" in run.given)
            ),
            recipe_keys={"window_s": "window", "bin_s": "bin"}
            | {key: key for key in ("a", "b", "pairing", "max_lag", "wrap", "calibration")},
        ),
        display=Display(lighting="lit", views=TIME_DIFFERENCE_VIEWS),
    )
)


def coincidence_histogram(coincidences: object) -> xr.Dataset:
    """Computes a result of `coincidences`, and checks that it has all its dimensions and even bins."""
    result = as_result(coincidences, "coincidences")
    name = Provenance.of(result).name
    if "pair" in result.coords and "pair" not in result.dims:
        fields = COINCIDENCES.fields
        of_pair = {
            key: result.variables[key].set_dims(("pair", *result.variables[key].dims))
            for key in fields
            if key in result.variables and "pair" in fields[key].dims
        }
        coords = {key: of_pair.pop(key) for key in list(of_pair) if key in result.coords}
        result = result.drop_vars(list(coords)).assign(of_pair).assign_coords(coords)
    needed = {"counts", "n_frames", "outside", "background", "residual_error", "bin_s", "row_a"}
    if not needed <= result.variables.keys() or not all(
        result.sizes.get(dim) for dim in ("lag", "pair", "delta")
    ):
        raise KelpieError(
            f"{name}: the coincidences have lost a variable or a dimension. "
            "Pass them unsummed; select with slices."
        )
    steps = np.diff(result.delta.values) / (float(result.bin_s) * 1e12)
    if result.lag.values[0] != 0 or not np.allclose(steps, 1):
        raise KelpieError(
            f"{name}: the coincidences have lost lag 0 or some of their bins. Pass them whole; "
            "kx.rebin changes bins and window."
        )
    return result.transpose("lag", "pair", "delta", ...).compute()
