"""Searches all pixel pairs for coincidences, and measures cross-talk between macropixels."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import special

from kelpiex._camera.frame import SIDE
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Kind, View, has_timestamps
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.pairs.excess import INSEPARABLE, PairSums, notes_on_light, with_dead_time_explained
from kelpiex._measurements.pairs.neighbours import PromptNeighbours, own_crosstalk
from kelpiex._measurements.pairs.pair_groups import pair_groups
from kelpiex._measurements.pairs.sums import SUM_FIELDS, plan_pairs
from kelpiex._measurements.pairs.views import on_hitmap
from kelpiex._measurements.rates.crosstalk_views import by_offset
from kelpiex._physics.fitting.significance import log_chance, require_significance, sigmas
from kelpiex._physics.imaging.pixel_pairs import Geometry, pair_number, pair_pixels
from kelpiex._schema.labelled import variable
from kelpiex._schema.reasons import explained
from kelpiex._schema.shared import CALIBRATION_USED, MAP, PAIR, PAIRS, PIXELS, PROVENANCE, uncorrected
from kelpiex._schema.spec import Field, Migration, close, coordinate, parameter
from kelpiex._util.limits import whole_number

_MAX_OFFSET = 8
_ROUGH_SHARE = 0.7
_OFFSETS = ("row_offset", "col_offset")
_CORRECTED = ("excess", "crosstalk")


def find_pairs(
    ds: xr.Dataset,
    *,
    calibration: xr.Dataset | None = None,
    window_s: float | None = None,
    max_lag: int = 4,
    min_significance: float = 3.0,
    crosstalk_radius: int = 2,
) -> xr.Dataset:
    """Find the pairs of pixels that fire together, among all 523,776, in one read.

    Each pair's coincidences in the same frame are tested against its accidentals, with an exact
    binomial test that allows for the number of pairs. Accidentals come from the same frames' time
    differences outside the window, so flickering light makes no pairs. Unless a window is stated, a
    pair is also found at any delay between its pixels.

    A pair needs about ten coincidences to be listed. On a few pixels, a laser that is not locked to the
    clock can look like pairs. `excess` is then NaN, and `excess_upper` is a bound.

    Args:
        ds: A run of a timestamp program.
        calibration: A TDC calibration. Without one, each code is 74.9 ps.
        window_s: The largest time difference of a coincidence. By default it is 5 ns, but at most a
            quarter of the clock period, and without a calibration at least 5 % of it.
        max_lag: Where most of a pair's time differences lie within the window, its accidentals come from
            lags 1 to this instead. Up to 100.
        min_significance: In sigmas, for the whole search: at 3, at most one run in 740 of
            uncorrelated data lists a pair.
        crosstalk_radius: Pixels at most this many rows and columns apart are neighbours. Their
            coincidences count as cross-talk and are not listed; 0 lists them too.

    Returns:
        A computed result. Along `pair`, most significant first: `row_a`, `col_a`, `row_b`, `col_b`,
        `counts`, `accidentals`, `excess`, `excess_error` and `significance`. Also the hitmap
        `hits`, and `crosstalk` with its error along (row_offset, col_offset). `excess` and `crosstalk`
        include what a pixel missed because it had already fired.

    Examples:
        >>> found = kx.find_pairs(kx.open_run("demo/raw/pairs", clock_period_s=100e-9))
        >>> int(found.n_tested), found.sizes["pair"] > 30
        (523776, True)
    """
    options = {"max_lag": max_lag, "min_significance": min_significance, "crosstalk_radius": crosstalk_radius}
    return measure(FIND_PAIRS, ds, calibration=calibration, window_s=window_s, **options)


def _plan(
    frames: Frames,
    *,
    calibration: xr.Dataset | None = None,
    window_s: float | None = None,
    max_lag: int = 4,
    min_significance: float = 3.0,
    crosstalk_radius: int = 2,
) -> Plan:
    frames.require_timestamps("a pair search")
    frames.sensor_pixels()
    parameters = {
        "min_significance": require_significance(min_significance),
        "crosstalk_radius": whole_number("crosstalk_radius", crosstalk_radius, 0, SIDE),
    }
    plan = plan_pairs(frames, calibration=calibration, window_s=window_s, max_lag=max_lag)
    prompt = PromptNeighbours.of(plan.sums[0], Geometry(frames.rows, frames.cols))
    collect = partial(_collect, plan.collect)
    return replace(plan, sums=[prompt, *plan.sums], coords={**plan.coords, **parameters}, collect=collect)


def _collect(collect: Any, prompt: xr.Dataset, *sums: xr.Dataset) -> dict[str, Any]:
    return {**collect(*sums), **prompt}


def _derive(r: xr.Dataset) -> xr.Dataset:
    sums = PairSums(r, imaging=False)
    least, radius = float(r.min_significance), int(r.crosstalk_radius)
    n_tested = int(np.count_nonzero(sums.frames > 0))
    significant, significance = _significant(sums, n_tested, least)
    places = _places(sums.geometry, significant)
    distant = (
        np.maximum(abs(places["row_a"] - places["row_b"]), abs(places["col_a"] - places["col_b"])) > radius
    )
    listed, notes = significant[distant], []
    if untimed := int(r.untimed):
        notes.append(f"{untimed:,} hits have codes without a time in the calibration, and are left out.")
    if n_neighbours := int((~distant).sum()):
        notes.append(
            f"{n_neighbours:,} significant pairs of pixels at most {radius} apart count as cross-talk, "
            "and are not listed."
        )
    if not len(listed):
        notes.append(f"No pair of distant pixels reaches {least:g} sigma.")

    window = sums.in_window
    values = {
        **_places(sums.geometry, listed),
        "pair": np.arange(len(listed)),
        "counts": window.counts[listed],
        "accidentals": window.counts[listed] - window.recorded[listed],
        "excess_uncorrected": window.recorded[listed],
        "excess_error_uncorrected": np.sqrt(window.variance[listed]),
        "significance": significance[distant],
        "n_tested": n_tested,
        "n_crosstalk_pairs": n_neighbours,
    }
    return _corrected(_with(r, values), sums, listed, notes)


def _corrected(r: xr.Dataset, sums: PairSums, listed: NDArray[np.int64], notes: list[str]) -> xr.Dataset:
    """Adds the listed pairs' excess, and the cross-talk of the others."""
    found = sums.in_frame if sums.neighbours_have_delays else sums.in_window
    recorded, variance = found.recorded.copy(), found.variance[listed]
    if outside := sums.at_any_delay(listed):
        recorded[listed], variance = outside
    losses, common = sums.losses(found, recorded), sums.in_window.common
    own = own_crosstalk(sums, found, losses, _MAX_OFFSET, listed)

    excess = (recorded * losses.correction)[listed]
    # Where common light was not fitted, its error is the share that it may have in the excess.
    share = 0 if np.any(common.counts) else common.error / max(recorded[listed].sum(), common.error, 1)
    values: dict[str, Any] = {
        "excess": excess if common.separable else np.nan * excess,
        "excess_error": np.hypot(np.sqrt(variance) * losses.correction[listed], share * excess),
        "excess_upper": np.nan * excess if common.separable else excess,
        "crosstalk": own.crosstalk.chance,
        "crosstalk_error": own.crosstalk.error,
        "crosstalk_uncorrected": own.uncorrected.chance,
        "crosstalk_error_uncorrected": own.uncorrected.error,
        **dict.fromkeys(_OFFSETS, np.arange(-_MAX_OFFSET, _MAX_OFFSET + 1)),
    }
    notes = notes_on_light(float(np.sum(common.counts)), sums.bunching.is_seen, bool(outside)) + notes
    r = _with(r, values).assign_attrs(notes="\n".join(notes))
    r = with_dead_time_explained(r, r, losses.avalanches)
    if not common.separable:
        r = explained(r, *INSEPARABLE)
    if own.has_ridge and np.isnan(own.crosstalk.within(1).chance).all():
        remedy = "Pairs of photons land on neighbouring pixels, and hide their cross-talk. Use a dark run."
        r = explained(r, "near_field", remedy)
    return r


def _with(r: xr.Dataset, values: dict[str, Any]) -> xr.Dataset:
    return r.assign({name: variable(FIND_PAIRS.fields[name], value) for name, value in values.items()})


def _from_version_1(old: xr.Dataset) -> dict[Any, Any]:
    """The stored pairs stay the listed ones."""
    if "close_counts" not in old or "time_counts" not in old:
        return {}
    rows, cols = (old.indexes[dim].get_indexer for dim in MAP)
    a, b = (rows(old[f"row_{end}"]) * old.sizes["col"] + cols(old[f"col_{end}"]) for end in "ab")
    with np.errstate(divide="ignore", invalid="ignore"):
        return dict(_corrected(old, PairSums(old, imaging=False), pair_number(a, b), []).data_vars)


def _places(geometry: Geometry, numbers: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
    """A is the pixel that comes first on the sensor, however the selection is ordered."""
    rows, cols = geometry.places
    a, b = np.sort([(rows * SIDE + cols)[pixel] for pixel in pair_pixels(numbers)], axis=0)
    return {"row_a": a // SIDE, "col_a": a % SIDE, "row_b": b // SIDE, "col_b": b % SIDE}


def _significant(sums: PairSums, n_tested: int, least: float) -> tuple[NDArray[np.int64], Any]:
    """The pairs with a significant peak in the window or outside it, the most significant first."""
    window = sums.in_window
    on, off = window.counts, window.control
    ratio = window.ratio + np.maximum(window.common.counts, 0) / np.maximum(off, 1)
    # The exact test is slow. A pair that passes it has far more than this in the cheap one.
    rough = max(-_ROUGH_SHARE * special.ndtri(special.ndtr(-least) / max(n_tested, 1)) - 0.5, 0)
    likely = np.flatnonzero(on - ratio * off > min(rough, 5) * np.sqrt(ratio * (on + off)))
    numbers = np.r_[likely, sums.delayed.numbers]
    log_p = np.r_[log_chance(on[likely], off[likely], ratio[likely]), sums.delayed.log_p]
    significance = sigmas(log_p, n_tested * (1 + sums.may_look_outside))
    passed = np.flatnonzero(significance >= least)
    passed = passed[np.argsort(log_p[passed], kind="stable")]
    passed = passed[np.sort(np.unique(numbers[passed], return_index=True)[1])]
    return numbers[passed], significance[passed]


FIND_PAIRS = register(
    Kind(
        name="find_pairs",
        rank=55,
        fields={
            "counts": Field("int64", PAIR, "coincidences within the window"),
            "accidentals": Field("float64", PAIR, "accidental coincidences"),
            "excess": Field("float64", PAIR, "pairs of photons in the two pixels"),
            "excess_error": Field("float64", PAIR, "error of the excess"),
            "excess_upper": Field("float64", PAIR, "upper bound of an excess that is NaN"),
            "excess_uncorrected": Field("float64", PAIR, "coincidences above accidentals"),
            "excess_error_uncorrected": Field("float64", PAIR, "error of the uncorrected excess"),
            "significance": Field("float64", PAIR, "significance in sigmas, allowing for the search"),
            "n_tested": Field("int64", (), "pixel pairs tested"),
            "n_crosstalk_pairs": Field("int64", (), "significant pairs of neighbours, which are not listed"),
            "prompt_counts": Field(
                "int64",
                ("neighbour", "halving"),
                "coincidences of neighbours, by time difference",
                optional="times",
                adds=True,
            ),
            "crosstalk": Field("float64", _OFFSETS, "chance that a hit fires the pixel at this offset"),
            "crosstalk_error": Field("float64", _OFFSETS, "error of the cross-talk probability"),
            "crosstalk_uncorrected": Field("float64", _OFFSETS, "excess at this offset over the hits"),
            "crosstalk_error_uncorrected": Field("float64", _OFFSETS, "error of the uncorrected cross-talk"),
            "row_offset": coordinate("int64", _OFFSETS[:1], "row offset", "pixel"),
            "col_offset": coordinate("int64", _OFFSETS[1:], "column offset", "pixel"),
            "min_significance": parameter("float64", "least significance of a listed pair"),
            "crosstalk_radius": parameter("int64", "largest offset that counts as cross-talk", "pixel"),
        }
        | SUM_FIELDS
        | PAIRS
        | PIXELS
        | CALIBRATION_USED
        | PROVENANCE,
        relations={
            "the uncorrected excess is counts less accidentals": lambda r: close(
                r.excess_uncorrected, r.counts - r.accidentals
            )
        },
        migration=Migration(
            renamed=uncorrected(*_CORRECTED),
            derive=_from_version_1,
        ),
        computation=Computation(version=4, plan=_plan, derive=_derive, lazy=False),
        choice=Choice(
            suits=has_timestamps,
            recipe_keys={"calibration": "calibration"},
            provides=(("a", "b"), pair_groups),
        ),
        display=Display(
            views={
                "pairs": View(on_hitmap, "Pixel pairs"),
                "crosstalk": View(by_offset, "Cross-talk by offset"),
            }
        ),
    )
)
