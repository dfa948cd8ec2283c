"""Searches all pixel pairs for coincidences, and measures cross-talk between macropixels."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Kind, View, has_timestamps
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._errors import KelpieError
from kelpiex._layout.labelled import variable
from kelpiex._layout.shared import (
    CALIBRATION_USED,
    HITS,
    PAIR,
    PAIRS,
    PIXELS,
    PROVENANCE,
)
from kelpiex._layout.spec import Field, close, coordinate, parameter
from kelpiex._limits import seconds, whole_number
from kelpiex._measurements.coincidences import DEFAULT_WINDOW_S
from kelpiex._measurements.common.clock import require_codes_fit_clock
from kelpiex._measurements.common.code_times import CodeTimes, code_times
from kelpiex._measurements.common.hit_sum import hit_sum
from kelpiex._measurements.common.significance import log_chance, require_significance, sigmas
from kelpiex._measurements.pairs.close_pairs import close_pair_sum, pair_number, pair_pixels
from kelpiex._measurements.pairs.pair_groups import pair_groups
from kelpiex._plot.crosstalk import by_offset
from kelpiex._plot.pairs import on_hitmap
from kelpiex._raw.frame import SIDE

MAX_LAG = 100
MAX_OFFSET = 8
CALIBRATED_WINDOW_S = 2e-9
# Two rings drift apart by 1.7 % rms of the period; this is three times that.
UNCALIBRATED_SHARE = 0.05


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

    Each pair's coincidences in the same frame are tested against those of shifted frames, with an
    exact binomial test that allows for the number of pairs.

    Args:
        ds: A run of a timestamp program.
        calibration: A TDC calibration. Without one, each code is 74.9 ps.
        window_s: The largest time difference of a coincidence. By default 2 ns with a calibration;
            without one, 5 % of the clock period (5 ns if that is unknown) and at least 2 ns.
        max_lag: Accidentals come from lags 1 to this, with either pixel first. Up to 100.
        min_significance: In sigmas, for the whole search: at 3, at most one run in 740 of
            uncorrelated data lists a pair.
        crosstalk_radius: Pixels at most this many rows and columns apart are neighbours. Their
            coincidences count as cross-talk and are not listed; 0 lists them too.

    Returns:
        A computed result. Along `pair`, most significant first: `row_a`, `col_a`, `row_b`, `col_b`,
        `counts`, `accidentals`, `excess`, `excess_error` and `significance`. Also the hitmap
        `hits`, and `crosstalk` with its error along (row_offset, col_offset).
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
    max_lag = whole_number("max_lag", max_lag, 1, MAX_LAG)
    radius = whole_number("crosstalk_radius", crosstalk_radius, 0, SIDE)
    min_significance = require_significance(min_significance)
    times = code_times(calibration, frames)
    window_s = seconds("window_s", _default_window_s(times) if window_s is None else window_s, 0, 1e-6)
    used = ~frames.masked.values.ravel()
    notes = times.notes_on(np.flatnonzero(used))
    if times.table is not None:
        used &= ~np.isnan(times.table).all(axis=1)
    if used.sum() < 2:
        raise KelpieError(
            f"{frames.name}: a pair search needs two pixels that are selected, unmasked and calibrated. "
            "Keep more pixels."
        )

    parameters = {
        "window_s": window_s,
        "max_lag": max_lag,
        "min_significance": min_significance,
        "crosstalk_radius": radius,
    }
    clock, shutter_s = times.clock_to_confirm(wrap=False), frames.settings["shutter_s"]
    return Plan(
        [hit_sum(frames), close_pair_sum(times, used, window_s, max_lag)],
        frames.pixels | parameters | times.parameters,
        partial(_collect, name=frames.name, used=used, max_lag=max_lag, clock=clock, shutter_s=shutter_s),
        notes=notes,
    )


def _collect(
    singles: xr.Dataset,
    close: xr.Dataset,
    *,
    name: str,
    used: NDArray[np.bool_],
    max_lag: int,
    clock: Any,
    shutter_s: Any,
) -> dict[str, Any]:
    if not close.frame_pairs.values[1]:
        raise KelpieError(
            f"{name}: no two frames of one file are within {max_lag} of each other, so accidentals "
            "cannot be measured. Select consecutive frames, or raise max_lag."
        )
    if clock:
        require_codes_fit_clock(close.codes_seen.values, *clock, name=name, shutter_s=shutter_s)
    tested = np.outer(used, used)[np.tri(len(used), k=-1, dtype=bool)]
    return {
        "hits": singles.hits,
        "n_frames": singles.n_frames,
        "close_counts": close.counts,
        "pair_frames": (close.frame_pairs - close.unobserved) * tested,
        "untimed": close.untimed,
    }


def _derive(r: xr.Dataset) -> xr.Dataset:
    if "close_counts" not in r:
        raise KelpieError("These pair searches do not hold the counts of all pairs. Search their runs again.")
    notes = []
    if untimed := int(r.untimed):
        notes.append(f"{untimed:,} hits have codes without a time in the calibration, and are left out.")
    min_significance, radius = float(r.min_significance), int(r.crosstalk_radius)
    hits, n_frames = r.hits.values, r.n_frames.values
    used = n_frames.ravel() > 0
    rows, cols = (axis.ravel() for axis in np.meshgrid(r.row.values, r.col.values, indexing="ij"))
    pairs = _PairSums(r.close_counts.values, r.pair_frames.values, rows, cols)
    n_tested = int(np.count_nonzero(r.pair_frames.values[0]))
    significant, significance = _significant(pairs, n_tested, min_significance)
    places = pairs.places(significant)
    distant = (
        np.maximum(abs(places["row_a"] - places["row_b"]), abs(places["col_a"] - places["col_b"])) > radius
    )
    listed = significant[distant]
    if n_neighbours := int((~distant).sum()):
        notes.append(
            f"{n_neighbours:,} significant pairs of pixels at most {radius} apart count as cross-talk, "
            "and are not listed."
        )
    if not len(listed):
        notes.append(f"No pair of distant pixels reaches {min_significance:g} sigma.")

    counts, accidentals, variance, _ = pairs.of(listed)
    values = {
        **pairs.places(listed),
        "pair": np.arange(len(listed)),
        "counts": counts,
        "accidentals": accidentals,
        "excess": counts - accidentals,
        "excess_error": np.sqrt(variance),
        "significance": significance[distant],
        "n_tested": n_tested,
        "n_crosstalk_pairs": n_neighbours,
        **_crosstalk_by_offset(pairs, (hits / np.maximum(n_frames, 1)).ravel(), used, listed),
    }
    found = {name: variable(FIND_PAIRS.fields[name], value) for name, value in values.items()}
    return r.assign(found).assign_attrs(notes="\n".join(notes))


def _default_window_s(times: CodeTimes) -> float:
    drift_s = 0 if times.calibrated else UNCALIBRATED_SHARE * (times.clock_period_s or DEFAULT_WINDOW_S)
    return min(max(CALIBRATED_WINDOW_S, drift_s), DEFAULT_WINDOW_S)


@dataclass(frozen=True)
class _PairSums:
    """The first axis is the same frame, then shifted frames."""

    counts: NDArray[np.int64]
    frames: NDArray[np.int64]
    rows: NDArray[np.int64]  # of each flat position
    cols: NDArray[np.int64]

    def exposure(self, numbers: NDArray[np.int64]) -> tuple[Any, Any]:
        """The frames, and their ratio to the shifted pairs of frames; NaN without any of those."""
        same, shifted = self.frames[:, numbers]
        return same, same / np.where(shifted > 0, shifted, np.nan)

    def of(self, numbers: NDArray[np.int64]) -> tuple[Any, Any, Any, Any]:
        """Counts, accidentals, the variance of their difference, and frames."""
        same, shifted = self.counts[:, numbers]
        n_frames, ratio = self.exposure(numbers)
        return same, ratio * shifted, same + ratio**2 * shifted, n_frames

    def places(self, numbers: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
        """A is the pixel that comes first on the sensor, however the selection is ordered."""
        a, b = np.sort([(self.rows * SIDE + self.cols)[pixel] for pixel in pair_pixels(numbers)], axis=0)
        return {"row_a": a // SIDE, "col_a": a % SIDE, "row_b": b // SIDE, "col_b": b % SIDE}


def _significant(pairs: _PairSums, n_tested: int, least: float) -> tuple[NDArray[np.int64], Any]:
    numbers = np.flatnonzero(pairs.counts[0])
    same, shifted = pairs.counts[:, numbers]
    ratio = pairs.exposure(numbers)[1]
    # The exact test is slow. Under two sigmas of this cheap one, no pair of a search can pass it.
    likely = same - ratio * shifted > (2 if n_tested > 100 else 0) * np.sqrt(ratio * (same + shifted))
    log_p = log_chance(same[likely], shifted[likely], ratio[likely])
    significance = sigmas(log_p, n_tested)
    passed = np.flatnonzero(significance >= least)
    passed = passed[np.argsort(log_p[passed], kind="stable")]
    return numbers[likely][passed], significance[passed]


def _crosstalk_by_offset(
    pairs: _PairSums, occupancy: NDArray[np.float64], used: NDArray[np.bool_], listed: NDArray[np.int64]
) -> dict[str, Any]:
    """The excess of the pairs at an offset over the hits of both pixels, since either can be the cause."""
    offsets = np.arange(-MAX_OFFSET, MAX_OFFSET + 1)
    n_cells = len(offsets) ** 2
    position = np.full((SIDE + 2 * MAX_OFFSET,) * 2, -1)
    pixels = np.flatnonzero(used)
    rows, cols = pairs.rows[pixels] + MAX_OFFSET, pairs.cols[pixels] + MAX_OFFSET
    position[rows, cols] = pixels
    # The first half of the offsets holds each pair once; the second half is its mirror image.
    down, right = (offsets[index] for index in np.divmod(np.arange(n_cells // 2), len(offsets)))
    partners = position[rows + down[:, None], cols + right[:, None]]
    cell, which = np.nonzero(partners >= 0)
    a, b = pixels[which], partners[cell, which]
    numbers = pair_number(a, b)
    counts, accidentals, variance, n_frames = pairs.of(numbers)
    kept = ~np.isnan(accidentals) & ~np.isin(numbers, listed)
    excess, variance, causes = (
        np.bincount(cell[kept], term[kept], n_cells // 2)
        for term in (counts - accidentals, variance, (occupancy[a] + occupancy[b]) * n_frames)
    )
    causes = np.where(causes > 0, causes, np.nan)

    def mirrored(half: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.concatenate([half, [np.nan], half[::-1]]).reshape(len(offsets), -1)

    return {
        "crosstalk": mirrored(excess / causes),
        # No coincidence is not a certain zero: it gets the error of one count.
        "crosstalk_error": mirrored(np.sqrt(np.maximum(variance, 1)) / causes),
        "row_offset": offsets,
        "col_offset": offsets,
    }


_OFFSETS = ("row_offset", "col_offset")

FIND_PAIRS = register(
    Kind(
        name="find_pairs",
        rank=55,
        plan=_plan,
        derive=_derive,
        lazy=False,
        suits=has_timestamps,
        recipe_keys={"calibration": "calibration"},
        provides=(("a", "b"), pair_groups),
        fields={
            "counts": Field("int64", PAIR, "coincidences in the same frame"),
            "accidentals": Field("float64", PAIR, "accidentals from shifted frames"),
            "excess": Field("float64", PAIR, "coincidences above accidentals"),
            "excess_error": Field("float64", PAIR, "error of the excess"),
            "significance": Field("float64", PAIR, "significance in sigmas, allowing for the search"),
            "n_tested": Field("int64", (), "pixel pairs tested"),
            "n_crosstalk_pairs": Field("int64", (), "significant pairs of neighbours, which are not listed"),
            "hits": HITS["hits"],
            "n_frames": HITS["n_frames"],
            "close_counts": Field(
                "int64", ("shifted", "any_pair"), "coincidences of every pair", optional="sums", adds=True
            ),
            "pair_frames": Field(
                "int64", ("shifted", "any_pair"), "frame pairs observed", optional="sums", adds=True
            ),
            "untimed": Field("int64", (), "hits without a calibrated time", optional="sums", adds=True),
            "crosstalk": Field("float64", _OFFSETS, "chance that a hit fires the pixel at this offset"),
            "crosstalk_error": Field("float64", _OFFSETS, "error of the cross-talk probability"),
            "row_offset": coordinate("int64", _OFFSETS[:1], "row offset", "pixel"),
            "col_offset": coordinate("int64", _OFFSETS[1:], "column offset", "pixel"),
            "window_s": parameter("float64", "largest time difference", "s"),
            "max_lag": parameter("int64", "last frame lag"),
            "min_significance": parameter("float64", "least significance of a listed pair"),
            "crosstalk_radius": parameter("int64", "largest offset that counts as cross-talk", "pixel"),
        }
        | PAIRS
        | PIXELS
        | CALIBRATION_USED
        | PROVENANCE,
        relations={"excess is counts less accidentals": lambda r: close(r.excess, r.counts - r.accidentals)},
        views={"pairs": View(on_hitmap, "Pixel pairs"), "crosstalk": View(by_offset, "Cross-talk by offset")},
    )
)
