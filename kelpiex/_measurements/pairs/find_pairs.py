"""Searches all pixel pairs for coincidences, and measures cross-talk between macropixels."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import SIDE
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Kind, View, has_timestamps
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.pairs.accidentals import Accidentals, accidentals_of, light_notes
from kelpiex._measurements.pairs.neighbours import PromptNeighbours, crosstalk_by_offset
from kelpiex._measurements.pairs.pair_groups import pair_groups
from kelpiex._measurements.pairs.sums import SUM_FIELDS, plan_pairs
from kelpiex._measurements.pairs.views import on_hitmap
from kelpiex._measurements.rates.crosstalk_views import by_offset
from kelpiex._physics.pixel_pairs import Geometry, pair_pixels
from kelpiex._physics.significance import log_chance, require_significance, sigmas
from kelpiex._schema.labelled import variable
from kelpiex._schema.shared import CALIBRATION_USED, PAIR, PAIRS, PIXELS, PROVENANCE
from kelpiex._schema.spec import Field, close, coordinate, parameter
from kelpiex._util.limits import whole_number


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
    differences outside the window, so flickering light makes no pairs.

    Args:
        ds: A run of a timestamp program.
        calibration: A TDC calibration. Without one, each code is 74.9 ps.
        window_s: The largest time difference of a coincidence. By default 2 ns with a calibration;
            without one, 5 % of the clock period (5 ns if that is unknown) and at least 2 ns.
        max_lag: Where most of a pair's time differences lie within the window, its accidentals come from
            lags 1 to this instead. Up to 100.
        min_significance: In sigmas, for the whole search: at 3, at most one run in 740 of
            uncorrelated data lists a pair.
        crosstalk_radius: Pixels at most this many rows and columns apart are neighbours. Their
            coincidences count as cross-talk and are not listed; 0 lists them too.

    Returns:
        A computed result. Along `pair`, most significant first: `row_a`, `col_a`, `row_b`, `col_b`,
        `counts`, `accidentals`, `excess`, `excess_error` and `significance`. Also the hitmap
        `hits`, and `crosstalk` with its error along (row_offset, col_offset).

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
    plan = plan_pairs(frames, calibration=calibration, window_s=window_s, max_lag=max_lag, wrap=False)
    prompt = PromptNeighbours.of(plan.sums[-1], Geometry(frames.rows, frames.cols))
    collect = partial(_collect, plan.collect)
    return replace(plan, sums=[prompt, *plan.sums], coords={**plan.coords, **parameters}, collect=collect)


def _collect(collect: Any, prompt: xr.Dataset, *sums: xr.Dataset) -> dict[str, Any]:
    return {**collect(*sums), **prompt}


def _derive(r: xr.Dataset) -> xr.Dataset:
    pairs, geometry = accidentals_of(r, imaging=False), Geometry(r.row.values, r.col.values)
    least, radius = float(r.min_significance), int(r.crosstalk_radius)
    n_tested = int(np.count_nonzero(r.pair_frames.values[0]))
    significant, significance = _significant(pairs, n_tested, least)
    places = _places(geometry, significant)
    distant = (
        np.maximum(abs(places["row_a"] - places["row_b"]), abs(places["col_a"] - places["col_b"])) > radius
    )
    listed = significant[distant]

    notes = light_notes(
        float(np.sum(pairs.common.counts)), not pairs.common.determined, pairs.uneven_sidebands
    )
    if untimed := int(r.untimed):
        notes.append(f"{untimed:,} hits have codes without a time in the calibration, and are left out.")
    if n_neighbours := int((~distant).sum()):
        notes.append(
            f"{n_neighbours:,} significant pairs of pixels at most {radius} apart count as cross-talk, "
            "and are not listed."
        )
    if not len(listed):
        notes.append(f"No pair of distant pixels reaches {least:g} sigma.")

    expected, variance = pairs.expected, pairs.variance
    excess = pairs.counts - expected
    values = {
        **_places(geometry, listed),
        "pair": np.arange(len(listed)),
        "counts": pairs.counts[listed],
        "accidentals": expected[listed],
        "excess": excess[listed],
        "excess_error": np.sqrt(variance[listed]),
        "significance": significance[distant],
        "n_tested": n_tested,
        "n_crosstalk_pairs": n_neighbours,
    }
    excess[listed] = np.nan
    values |= crosstalk_by_offset(r, geometry, excess, variance)
    found = {name: variable(FIND_PAIRS.fields[name], value) for name, value in values.items()}
    return r.assign(found).assign_attrs(notes="\n".join(notes))


def _places(geometry: Geometry, numbers: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
    """A is the pixel that comes first on the sensor, however the selection is ordered."""
    rows, cols = geometry.places
    a, b = np.sort([(rows * SIDE + cols)[pixel] for pixel in pair_pixels(numbers)], axis=0)
    return {"row_a": a // SIDE, "col_a": a % SIDE, "row_b": b // SIDE, "col_b": b % SIDE}


def _significant(pairs: Accidentals, n_tested: int, least: float) -> tuple[NDArray[np.int64], Any]:
    on, off = pairs.counts, pairs.control
    ratio = pairs.ratio + np.maximum(pairs.common.counts, 0) / np.maximum(off, 1)
    # The exact test is slow. Under two sigmas of this cheap one, no pair of a search can pass it.
    likely = np.flatnonzero(on - ratio * off > (2 if n_tested > 100 else 0) * np.sqrt(ratio * (on + off)))
    log_p = log_chance(on[likely], off[likely], ratio[likely])
    significance = sigmas(log_p, n_tested)
    passed = np.flatnonzero(significance >= least)
    passed = passed[np.argsort(log_p[passed], kind="stable")]
    return likely[passed], significance[passed]


_OFFSETS = ("row_offset", "col_offset")

FIND_PAIRS = register(
    Kind(
        name="find_pairs",
        rank=55,
        fields={
            "counts": Field("int64", PAIR, "coincidences in the same frame"),
            "accidentals": Field("float64", PAIR, "accidental coincidences"),
            "excess": Field("float64", PAIR, "coincidences above accidentals"),
            "excess_error": Field("float64", PAIR, "error of the excess"),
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
        relations={"excess is counts less accidentals": lambda r: close(r.excess, r.counts - r.accidentals)},
        computation=Computation(version=2, plan=_plan, derive=_derive, lazy=False),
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
