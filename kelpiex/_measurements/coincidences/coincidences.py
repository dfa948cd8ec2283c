"""Histograms the time differences between pixels, in the same frame and in shifted frames."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.masks import pixel_list
from kelpiex._engine.finished import coincidence_histogram, variables_of
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Kind, Situation, has_timestamps
from kelpiex._engine.measurement import Plan, derived, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.coincidences.differences import Differences
from kelpiex._measurements.coincidences.views import TIME_DIFFERENCE_VIEWS
from kelpiex._measurements.common import crowds
from kelpiex._measurements.common.bins import bins_about_zero
from kelpiex._measurements.common.code_times import code_times
from kelpiex._physics.clock import require_codes_fit_clock
from kelpiex._schema.labelled import labelled, notes_with
from kelpiex._schema.shared import (
    CALIBRATION_USED,
    DELTA,
    PAIR,
    PAIRS,
    PROVENANCE,
)
from kelpiex._schema.spec import Field, close, coordinate, parameter
from kelpiex._util.errors import KelpieError, warn
from kelpiex._util.limits import require_memory, seconds, whole_number

MAX_LAG = 1000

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

    Args:
        ds: A run of a timestamp program.
        a: The (row, col) of the pixels of group A.
        b: Those of group B.
        pairing: `"all"` pairs each A (outer) with each B (inner); `"one_to_one"` pairs them in order.
        max_lag: The last lag, up to 1000.
        window_s: The largest difference to keep. By default the clock period (half of it with
            `wrap`), or 100 ns when that is unknown.
        bin_s: The bin width. Uncalibrated, it is the nearest odd number of codes of 74.9 ps, by
            default one. Calibrated, it is 10 ps by default.
        wrap: Takes differences modulo the clock period, which keeps pairs that straddle a clock edge.
        calibration: A TDC calibration. Without one, each code is 74.9 ps.

    Returns:
        A lazy result with `counts` (lag, pair, delta), `n_frames` and `outside` (lag, pair), and
        `background`, `residual` and `residual_error` (pair, delta). `delta` is in ps. `hits_a` and
        `hits_b` are each pair's singles. `burst_share` is the share of a peak near zero that comes from
        a few crowded frames, `burst_frames`; from a tenth on, computing the result warns of it.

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
    width_ps, half, notes = bins_about_zero(window_s, bin_s, period_ps, times)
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
    period, near = period_ps / times.unit_ps, crowds.NEAR_PS / times.unit_ps
    spec = Differences(pixels, times.of(pixels), pair_of, len(pair_a), max_lag, width, half, period, near)
    clock = times.clock_to_confirm(wrap=wrap)
    coords = {
        "lag": np.arange(max_lag + 1),
        "pair": np.arange(len(pair_a)),
        "crowd": crowds.CROWDS,
        "delta": width_ps * np.arange(-half, half + 1),
        **dict(zip(("row_a", "col_a", "row_b", "col_b"), (*pair_a.T, *pair_b.T), strict=True)),
        **{
            "window_s": half * width_ps / 1e12,
            "bin_s": width_ps / 1e12,
            "wrap": bool(wrap),
            "pairing": pairing,
        },
    }
    collect = partial(_collect, name=frames.name, clock=clock, shutter_s=frames.settings["shutter_s"])
    return Plan([spec], coords | times.parameters, collect, optional=["singles"], notes=notes)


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
    sums: xr.Dataset, *, name: str, clock: tuple[float, str] | None, shutter_s: float | None
) -> xr.Dataset:
    if clock:
        require_codes_fit_clock(sums.codes_seen.values, *clock, name=name, shutter_s=shutter_s)
    return sums.drop_vars("codes_seen")


def subtract_background(sums: xr.Dataset) -> xr.Dataset:
    n_frames = sums.n_frames.transpose("lag", "pair").values
    counts = sums.counts.transpose("lag", "pair", "delta").values
    # A lag without frames, as after taking every second frame, is no estimate of the background.
    usable = n_frames[1:] > 0
    weight = np.where(usable, n_frames[0] / n_frames[1:] / usable.sum(axis=0), 0)
    background, residual, error = (np.empty(counts.shape[1:]) for _ in range(3))
    # Pair by pair, each histogram is read once and no second array of all counts is needed.
    for pair in range(counts.shape[1]):
        shifted = counts[1:, pair].astype(np.float64)  # einsum's own casting is slower
        background[pair], variance = np.einsum("wl,ld->wd", [weight[:, pair], weight[:, pair] ** 2], shifted)
        if not usable[:, pair].any():
            background[pair] = variance[:] = np.nan
        residual[pair] = counts[0, pair] - background[pair]
        error[pair] = np.sqrt(counts[0, pair] + variance)
    derived = {"background": background, "residual": residual, "residual_error": error}
    result = sums.assign({name: (("pair", "delta"), values) for name, values in derived.items()})
    if "crowd_frames" in result:
        result = result.assign(crowds.bursts(result))
        if remark := crowds.remark_on_bursts(result):
            warn(f"Coincidences: {remark}.")
    return result


def needs_groups(run: Situation) -> str | None:
    if "a" in run.given and "b" in run.given:
        return None
    if run.campaign:
        return "there are no pixel groups. Give a and b, or find_pairs."
    return "Coincidences need both groups of pixels. Pass a= and b=."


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
            "residual": Field("float64", ("pair", "delta"), "coincidences above accidentals"),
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
        | crowds.FIELDS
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
        computation=Computation(plan=_plan, derive=subtract_background, needs=needs_groups),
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


def rebin(
    coincidences: xr.Dataset, *, bin_s: float | None = None, window_s: float | None = None
) -> xr.Dataset:
    """Merge bins or narrow the window. The counts are those that `coincidences` would have given.

    Args:
        coincidences: A fresh or loaded result of `coincidences`.
        bin_s: The new width. It becomes the nearest odd number of old bins, which keeps zero at
            a centre and splits no bin.
        window_s: The largest bin centre to keep. By default, all bins that can be filled.

    Returns:
        A computed result of `coincidences`. What leaves the window is added to `outside`.

    Raises:
        KelpieError: The bins would be narrower, or the window wider, than they are.

    Examples:
        >>> _ = kx.simulate("fine", n_files=1, nframes=200, light=0.1, tail=False)
        >>> fine = kx.coincidences(kx.open_run("fine"), [(8, 8)], [(20, 20)], window_s=1e-9)
        >>> kx.rebin(fine, bin_s=375e-12).delta.values.tolist()
        [-749.0, -374.5, 0.0, 374.5, 749.0]
    """
    result = coincidence_histogram(coincidences)
    name, old_s = result.attrs.get("run", "The result"), float(result.bin_s)
    ratio = 1 if bin_s is None else seconds("bin_s", bin_s, 1e-13, 1e-3) / old_s
    if ratio < 0.99:
        raise KelpieError(
            f"{name}: bins of {old_s * 1e12:g} ps cannot be split. Run coincidences with that bin_s."
        )
    factor = 2 * math.floor(ratio / 2 + 1e-9) + 1
    width_ps = round(factor * old_s * 1e12, 9)
    exact = math.isclose(ratio, factor, rel_tol=0.01)
    notes = [] if exact else [f"bin_s is {width_ps:g} ps: the nearest odd number of old bins, {factor}."]

    offsets = np.rint(result.delta.values / (old_s * 1e12)).astype(np.int64)
    reach = int(min(-offsets[0], offsets[-1]))
    half_period_s = float(result.clock_period_s) / 2 if result.wrap else math.inf
    # Wrapped differences end at half a period, so outer bins that reach past it lack nothing.
    whole_period = (reach + 0.5) * old_s >= half_period_s
    half = (reach + factor // 2) // factor if whole_period else (reach - factor // 2) // factor
    if window_s is not None and not (
        whole_period and seconds("window_s", window_s, 0, 1e-3) >= half_period_s
    ):
        if seconds("window_s", window_s, 0, 1e-3) > (reach + 1) * old_s:
            raise KelpieError(
                f"{name}: the window is {reach * old_s * 1e9:g} ns and cannot grow. "
                "Run coincidences with that window_s."
            )
        half = min(half, math.floor(window_s * 1e12 / width_ps + 1e-9))
    if half < 0:
        raise KelpieError(
            f"{name}: the window holds no whole bin of {width_ps:g} ps about zero. Use a smaller bin_s."
        )

    new_bin = (offsets + factor // 2) // factor
    kept = np.flatnonzero(abs(new_bin) <= half)
    old = result.counts.values
    starts = np.flatnonzero(np.diff(new_bin[kept], prepend=-half - 1))
    counts = np.add.reduceat(old[..., kept[0] : kept[-1] + 1], starts, axis=-1)
    kept_sums = [name for name, field in COINCIDENCES.fields.items() if field.adds or name == "crowd"]
    sums = variables_of(result, kept_sums) | {
        "counts": counts,
        "outside": result.outside.variable + (old.sum(axis=-1) - counts.sum(axis=-1)),
        "delta": width_ps * np.arange(-half, half + 1),
        "bin_s": width_ps / 1e12,
        "window_s": half * width_ps / 1e12,
    }
    with np.errstate(divide="ignore", invalid="ignore"):
        values = derived(COINCIDENCES, sums).values
    attrs = result.attrs | {"notes": notes_with(result, *notes)}
    return labelled(COINCIDENCES, variables_of(result, COINCIDENCES.fields) | values, attrs)
