"""Says how much of a coincidence peak's width each cause adds, and what to do about the largest."""

import math
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import NOMINAL_CODE_PS, TAPS
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Headline, Kind, View, has_timestamps
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._engine.tally import MOST_SAMPLED, RANK
from kelpiex._measurements.coincidences.coincidences import Pixels, paired_positions
from kelpiex._measurements.coincidences.views import calibrated_or_not
from kelpiex._measurements.common.code_times import CodeTimes, code_times
from kelpiex._measurements.peak_causes import views
from kelpiex._measurements.peak_causes.sample import PairSample, files_of, stretches_of
from kelpiex._physics.imaging.pixel_pairs import Geometry
from kelpiex._physics.peak.peak_causes import FITTED, FOUND_SIGMAS, LAPS, Explanation, Sample, Setup, explain
from kelpiex._physics.timing.pulses import stuck_pixels
from kelpiex._schema.shared import CALIBRATION_USED, PROVENANCE, with_error
from kelpiex._schema.spec import Field, coordinate, parameter
from kelpiex._util.errors import KelpieError

CAUSES = (*FITTED, "quantisation")
_PAIRINGS = ("all", "one_to_one", "neighbours")
_CODE_WIDTH_ERROR = 0.01  # of the mean over a few pixels, whose rings are not known
_UPPER_SIGMAS = 2
_UNRESOLVED_SHARE = 0.5  # of the variance that is left; beyond it, the floor is only a bound

_NO_PEAK = "The pixels show no peak. Check a and b with kx.find_pairs, or take more frames."
_TOO_FEW = (
    "The pairs are too few to tell the jitter from the other causes. Take more frames, or fewer pixels."
)
_ADVICE = {
    "laps": "The pixels' TDCs run at different speeds. Record dim, steady light, give that run to "
    "kx.calibrate_tdc, and pass the result as calibration=.",
    "code_order": "The codes are taken in the wrong order. Calibrate with "
    "kx.calibrate_tdc(..., order={other_order!r}), and pass the result as calibration=.",
    "delays": "The pixels have different delays. Measure them with kx.calibrate_delays, from pairs, a laser "
    "or cross-talk, and pass the result as calibration=.",
    "drift": "The peak moves during the run. Let the camera and the source settle, hold their temperature, "
    "or analyse short parts of the run by themselves.",
    "quantisation": "The width of a code limits the peak. No calibration can narrow it further.",
    "jitter": "The jitter of the detectors and the source limits the peak, and no calibration removes that. "
    "Check the bias voltage, the reference clock and the spread of the optical paths.",
    "undecided": _TOO_FEW,
}
_ADVICE_WITH_CALIBRATION = {
    "laps": "The calibration's laps do not fit this run. Calibrate again with more hits, at the temperature "
    "and supply voltage of this run.",
    "delays": "The calibration lacks these pixels' delays, or they have changed. Measure them with "
    "kx.calibrate_delays, from pairs, a laser or cross-talk.",
}
_DENSE = " A dense calibration adds noise of its own, so try model='taps' first."


def explain_peak(
    ds: xr.Dataset,
    a: Pixels | None = None,
    b: Pixels | None = None,
    *,
    calibration: xr.Dataset | None = None,
    pairing: str = "all",
) -> xr.Dataset:
    """Say why a coincidence peak is as wide as it is, from the pairs alone.

    Each cause shows in the time differences. Unequal laps make them grow with the code, a wrong code order
    makes them depend on the codes modulo 4, delays on the pixels, and drift on the place in the run. All
    four are fitted together, to each half of the frames by itself. A cause adds the covariance of its two
    fits, and the floor is measured on the half that was not fitted, so free parameters explain nothing.
    A cause that is not there is found in at most 1 run in 1,000. A few thousand pairs are enough.

    With few pixels, laps and delays can partly add or cancel, so the squares need not sum to that of
    `sigma`. Under one laser pulse a period, laps act as delays, and `delays` holds both. Drift is that of B
    against A. Drift of single pixels, and changes faster than about a twelfth of the run, stay in the
    floor. Steps between files are followed for up to 256 files of 10 pairs or more. The floor of cross-talk
    holds the time that one avalanche takes to start another, so a source's may differ. At most a million
    time differences are used, and `share_used` records their share.

    Args:
        ds: A run of a timestamp program. Of a long one, a random sample of all its frames is used.
        a: The (row, col) of the pixels of group A. Without `a` and `b`, the peak is that of the cross-talk
            between all neighbours, which needs no source.
        b: Those of group B.
        calibration: A TDC calibration. The result then explains the width that remains with it.
        pairing: `"all"` or `"one_to_one"`, as in `coincidences`.

    Returns:
        A computed result in ps, whose values have an `_error`. `widening` (cause) is the sigma that
        `laps`, `code_order`, `delays`, `drift` and `quantisation` each add in quadrature. It is 0 for a
        cause that is not `found`, which may still add up to `widening_upper`. `floor` is the sigma that
        is left, in the difference of two pixels: that of the core, without any tails. `sigma` is
        that of all together. `main_cause` names the largest, or is `"jitter"` for the floor, and `advice`
        says what to do. Where the pairs are too few, it is `"undecided"` and `nan_reason` says so.

    Examples:
        >>> spots = {"spot_a": [(8, 8), (8, 9)], "spot_b": [(20, 20), (20, 21)], "efficiency": 0.7}
        >>> _ = kx.simulate("wide", n_files=1, nframes=4000, pairs_per_frame=1, jitter_s=1e-9, **spots)
        >>> run = kx.open_run("wide", clock_period_s=100e-9)
        >>> why = kx.explain_peak(run, spots["spot_a"], spots["spot_b"])
        >>> why.main_cause.item(), round(float(why.jitter_per_detector), -2)
        ('jitter', 1000.0)
    """
    return measure(EXPLAIN_PEAK, ds, a=a, b=b, calibration=calibration, pairing=pairing)


def _plan(
    frames: Frames,
    *,
    a: Pixels | None = None,
    b: Pixels | None = None,
    calibration: xr.Dataset | None = None,
    pairing: str = "all",
) -> Plan:
    frames.require_timestamps("the explanation of a peak")
    if (a is None) != (b is None):
        raise KelpieError("Give both a and b, or neither for the cross-talk between all neighbours.")
    touching = Geometry(frames.rows, frames.cols).neighbours(1)
    if a is None or b is None:
        ends, pairing = np.array(np.nonzero(np.triu(touching, 1))), "neighbours"
    else:
        ends = np.array(paired_positions(frames, a, b, pairing))
    ends = ends[:, ~frames.masked.values.ravel()[ends].any(axis=0)]
    if not ends.size:
        raise KelpieError(f"{frames.name} has no two such pixels that are not masked. Choose others.")
    pixels, numbers = np.unique(ends.ravel(), return_inverse=True)
    numbers = numbers.reshape(2, -1)
    pair_of = np.full((len(pixels), len(pixels)), -1, np.int32)
    pair_of[*numbers] = np.arange(ends.shape[1])
    times, stretches = code_times(calibration, frames), stretches_of(frames.files)
    return Plan(
        [PairSample(pixels, pair_of, stretches)],
        {"cause": np.array(CAUSES, object), "pairing": pairing} | times.parameters,
        partial(_collect, times, pixels, numbers, touching[*ends], stretches),
        notes=times.notes_on(pixels),
        timed=slice(None) if pairing == "neighbours" else pixels,
        on_fault=_without_answer("The times mean nothing, as nan_reason says."),
    )


def _collect(
    times: CodeTimes,
    pixels: NDArray[np.int64],
    ends: NDArray[np.int64],
    touching: NDArray[np.bool_],
    stretches: NDArray[np.int64],
    sums: xr.Dataset,
) -> dict[str, Any]:
    rank, stretch, half, lag, pair = (listed := sums["sample"].values.T)[:-2]
    codes = listed[-2:]
    timed = np.ones(len(rank), bool)
    share = 1.0
    if len(rank) == MOST_SAMPLED:  # the last rank is cut short
        timed = (rank < rank[-1]) | (rank[-1] == 0)
        share = max(rank[-1], 1) / PairSample.sizes(ends.shape[1])[RANK]
    table = times.centres_ps(pixels, n_codes := int(codes.max(initial=0)) + 2 * TAPS)
    pixel = ends[:, pair]
    sample = Sample(pair, table[pixel * (len(table) > 1), codes], codes, stretch, half)
    # Two TDCs that never stopped would pass for a very narrow peak.
    by_code = np.bincount((pixel * n_codes + codes).ravel(), minlength=len(pixels) * n_codes)
    stuck = stuck_pixels(by_code.reshape(-1, n_codes))
    timed &= ~(np.isnan(sample.times) | stuck[pixel]).any(axis=0)
    same, shifted = (sample.take(np.flatnonzero(timed & (lag == each))) for each in range(2))

    n_frames, n_shifted = sums["frames"].values
    code_ps, code_error = _code_width(times, pixels)
    exposure, found = times.exposure, None
    if len(same.pair):
        period_ps = times.clock_period_s * 1e12 if times.clock_period_s else None
        span_ps = period_ps or max(np.ptp(np.quantile(same.times, [0.01, 0.99])) / 0.98, 64 * code_ps)
        setup = Setup(
            ends,
            touching,
            files_of(stretches),
            period_ps,
            min(span_ps, (exposure.shutter_s or math.inf) * 1e12),
            code_ps,
            exposure.time_reversed,
            n_frames / n_shifted if n_shifted else 0.0,
        )
        found = explain(same, shifted, setup)
    values: dict[str, Any] = _without_answer(_NO_PEAK) | {"nan_reason": f"no_peak: {_NO_PEAK}"}
    values |= {name: np.full(len(CAUSES), np.nan) for name in _BY_CAUSE} | dict.fromkeys(_SCALARS, np.nan)
    values |= {"delta": np.zeros(1), "counts": np.zeros((len(CAUSES), 1), int), "n_pixel_pairs": 0}
    values |= {"stage": np.arange(len(CAUSES)), "removed": np.array(["", *FITTED], object)}
    if found:
        values |= _widths(found, code_ps, code_error)
        values |= _histograms(found, values["widening"], values["sigma"])
        values["advice"] = _advice(values, times)
        share *= found.share_used
    return values | {"share_used": share, "n_stuck_pixels": stuck.sum()}


def _code_width(times: CodeTimes, pixels: NDArray[np.int64]) -> tuple[float, float]:
    """With its relative error. A wide code gets more hits, and so counts for more."""
    if times.tap_widths is None or np.isnan(widths := times.tap_widths[pixels]).all():
        return NOMINAL_CODE_PS, _CODE_WIDTH_ERROR
    return math.sqrt(np.nansum(widths**3) / np.nansum(widths)), _CODE_WIDTH_ERROR / 2


def _without_answer(why: str) -> dict[str, Any]:
    return {"main_cause": "undecided", "advice": why, "found": np.zeros(len(CAUSES), bool)}


def _root(variance: Any, error: Any) -> tuple[Any, Any, Any]:
    """A sigma, its error and its upper bound, from its square."""
    variance = np.maximum(variance, 0)
    low, sigma, high = (np.sqrt(np.maximum(variance + step, 0)) for step in (-error, 0, error))
    upper = np.sqrt(variance + _UPPER_SIGMAS * error)
    return sigma, np.where(low > 0, (high - low) / 2, np.maximum(high - sigma, sigma)), upper


def _widths(explained: Explanation, code_ps: float, code_error: float) -> dict[str, Any]:
    of_codes, floor = code_ps**2 / 6, explained.floor
    variance = np.append(explained.variance, of_codes)
    widening, error, upper = _root(variance, np.append(explained.variance_error, 2 * code_error * of_codes))
    significance = np.append(explained.significance, np.nan)
    found = np.append(explained.significance >= FOUND_SIGMAS, True) & (variance > 0)
    values: dict[str, Any] = {
        "widening": widening * found,
        "widening_error": np.where(found, error, np.hypot(widening, error)),
        "widening_upper": upper,
        "significance": significance,
        "found": found,
        "n_pairs": floor.n_pairs,
        "n_pairs_error": floor.n_pairs_error,
        "n_pixel_pairs": explained.n_pixel_pairs,
    }
    left = floor.variance + explained.unresolved
    floor_error = math.hypot(floor.variance_error, 2 * code_error * of_codes)
    values["floor"], values["floor_error"], values["floor_upper"] = _root(floor.variance, floor_error)
    values["sigma"], values["sigma_error"], _ = _root(explained.total[0] + of_codes, explained.total[1])

    reasons = []
    if np.isnan(variance[LAPS]):
        reasons.append(
            "one_pulse: All pairs come at one time of the clock's period, where unequal laps act as delays. "
            "So the widening by delays includes them."
        )
    unseen = np.nansum(np.where(found[:-1], 0, explained.variance_error))
    if max(explained.unresolved, unseen) > _UNRESOLVED_SHARE * (left + of_codes):
        values["floor_upper"] = _root(left, floor_error)[2]
        values["floor"] = values["floor_error"] = math.nan
        reasons.append(f"few_pairs: The floor is only a bound. {_TOO_FEW}")
    for end in ("", "_error"):
        values[f"jitter_per_detector{end}"] = values[f"floor{end}"] / math.sqrt(2)

    # The main cause is the largest, and must exceed whatever is known only by a bound.
    sizes = np.append(np.nan_to_num(values["widening"]), np.nan_to_num(values["floor"]))
    bounds = np.append(values["widening_error"][~found], values["floor_upper"] * np.isnan(values["floor"]))
    is_clear = sizes.max() > np.nanmax(bounds)
    values["main_cause"] = (*CAUSES, "jitter")[sizes.argmax()] if is_clear else "undecided"
    return values | {"nan_reason": "\n".join(reasons)}


def _histograms(explained: Explanation, widening: NDArray[np.float64], sigma: float) -> dict[str, Any]:
    """The peak as measured, and with one cause after another removed, from the largest down."""
    order = np.argsort(-np.nan_to_num(widening[:-1]), kind="stable")
    stages = [explained.residuals, *(explained.residuals - explained.corrections[order].cumsum(axis=0))]
    # Uncalibrated differences are whole codes, so only bins of whole codes fill evenly.
    codes = max(1, int(math.sqrt(max(explained.floor.variance, 0)) / 3 / NOMINAL_CODE_PS))
    width = codes * NOMINAL_CODE_PS
    half = math.ceil(min(max(4 * sigma, 8 * width), explained.reach) / width)
    edges = width * (np.arange(-half, half + 2) - 0.5)
    return {
        "delta": width * np.arange(-half, half + 1),
        "counts": np.array([np.histogram(each, edges)[0] for each in stages]),
        "removed": np.array(["", *(FITTED[each] for each in order)], object),
    }


def _advice(values: dict[str, Any], times: CodeTimes) -> str:
    texts, main = _ADVICE | (_ADVICE_WITH_CALIBRATION if times.calibrated else {}), values["main_cause"]
    advice = texts[main].format(other_order="reference" if times.exposure.order == "linear" else "linear")
    if main == "jitter" and times.model == "dense":
        advice += _DENSE
    others = [
        f"{views.NAMES[cause]} ({sigma:,.0f} ps)"
        for sigma, cause in sorted(zip(np.nan_to_num(values["widening"]), FITTED, strict=False), reverse=True)
        if sigma and cause != main
    ]
    return f"{advice} Also found: {', '.join(others)}." if others else advice


def _by_cause(long_name: str, units: str | None = "ps") -> Field:
    return Field("float64", ("cause",), long_name, units)


_BY_CAUSE = {
    "widening": _by_cause("sigma that it adds in quadrature"),
    "widening_error": _by_cause("error of the widening"),
    "widening_upper": _by_cause("upper bound of the widening"),
    "significance": _by_cause("significance in sigmas", None),
}
_SCALARS = (
    with_error("floor", "sigma that is left without all causes", "ps")
    | {"floor_upper": Field("float64", (), "upper bound of the floor", "ps")}
    | with_error("jitter_per_detector", "floor of one of two equal pixels", "ps")
    | with_error("sigma", "sigma of the floor and all causes together", "ps")
    | with_error("n_pairs", "pairs in the peak that were used")
)

EXPLAIN_PEAK = register(
    Kind(
        name="explain_peak",
        rank=72,
        fields=_BY_CAUSE
        | _SCALARS
        | {
            "found": Field("bool", ("cause",), "the data shows this cause"),
            "main_cause": Field((*CAUSES, "jitter", "undecided"), (), "largest part of the peak's width"),
            "advice": Field("text", (), "what to do about the main cause"),
            "n_pixel_pairs": Field("int64", (), "pairs of pixels that were used"),
            "n_stuck_pixels": Field("int64", (), "pixels that were left out, since their TDC never stopped"),
            "share_used": Field("float64", (), "share of the frames in the random sample that was used"),
            "counts": Field(
                "int64", ("stage", "delta"), "time differences, corrected by the other half's fit"
            ),
            "cause": coordinate("text", ("cause",), "cause of the width"),
            "stage": coordinate("int64", ("stage",), "causes removed"),
            "removed": coordinate("text", ("stage",), "cause that this stage removes"),
            "delta": coordinate("float64", ("delta",), "time difference from the peak's centre", "ps"),
            "pairing": parameter(_PAIRINGS, "pairing"),
        }
        | CALIBRATION_USED
        | PROVENANCE,
        computation=Computation(plan=_plan, lazy=False),
        choice=Choice(
            suits=has_timestamps, recipe_keys={key: key for key in ("a", "b", "pairing", "calibration")}
        ),
        display=Display(
            title="Why the peak is wide",
            views={
                "narrowing": View(views.narrowing, "The peak as each cause is removed"),
                "causes": View(views.causes),
            },
            listings={"Causes of the peak's width": views.table},
            headlines={
                "main_cause": Headline("main_cause", "Main cause", qualifier=calibrated_or_not),
                "peak_floor": Headline(
                    "floor",
                    "Peak floor",
                    scanned=True,
                    meaning="Peak floor is the sigma of two pixels' time difference that is left without "
                    "unequal laps, the code order, delays, drift and the width of the codes.",
                ),
            },
        ),
    )
)
