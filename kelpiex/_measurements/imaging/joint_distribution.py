"""The coincidences of every pixel with every other."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.programs import see_other_spads
from kelpiex._camera.settings import are_known_to_differ
from kelpiex._engine.frames import Frames
from kelpiex._engine.kind import Choice, Computation, Display, Kind, View
from kelpiex._engine.measurement import Plan, measure
from kelpiex._engine.registry import register
from kelpiex._measurements.imaging.joint import INHERITED, JOINT_DIMS, whole_joint, with_reasons
from kelpiex._measurements.imaging.project import both_projections
from kelpiex._measurements.pairs.excess import EARLY, LATE, OPPOSITE, Excess, PairSums
from kelpiex._measurements.pairs.neighbours import own_crosstalk
from kelpiex._measurements.pairs.sums import SUM_FIELDS, plan_pairs
from kelpiex._physics.imaging.crosstalk import RADIUS, Crosstalk, without_crosstalk
from kelpiex._physics.imaging.pixel_pairs import Geometry, sums_by_pixel, symmetric
from kelpiex._schema.shared import CALIBRATION_USED, MAP, PIXELS, PROVENANCE, uncorrected, with_error
from kelpiex._schema.spec import Field, Migration, coordinate
from kelpiex._util.errors import KelpieError

_BY_OFFSET = ("row_offset", "col_offset")
_OFFSETS = np.arange(-RADIUS, RADIUS + 1)
_WIDEST_SPECKLE = 8  # pixels
_NOTABLE_SPECKLE = 0.05  # of the nearby pixels' excess
_SPECKLE_SIGMAS = 3.5
_COMMON_TOLERANCE = 1.2  # common light is never quite a product


def joint_distribution(
    ds: xr.Dataset,
    *,
    calibration: xr.Dataset | None = None,
    window_s: float | None = None,
    max_lag: int = 4,
    crosstalk: xr.Dataset | None = None,
) -> xr.Dataset:
    """Count the coincidences of every pixel with every other, and subtract the accidentals.

    In a timestamp run a coincidence is two hits of one frame within the time window, which wraps with
    the clock. In a count run the excess is the covariance of the two pixels' counts, times the frames.

    Args:
        ds: A run, or any selection of one.
        calibration: A TDC calibration, which allows a narrower window.
        window_s: The largest time difference of a coincidence. The default is that of `find_pairs`.
        max_lag: Accidentals that the same frames cannot give come from lags 1 to this. Up to 100.
        crosstalk: The joint distribution of a dark or evenly lit run, made with the same options.
            The cross-talk that it shows between pixels up to two apart is taken out of `excess`. Without
            it the run's own is measured, which a near field does not allow: its neighbours are then NaN.

    Returns:
        A lazy result with `counts`, `accidentals`, `excess` and `excess_error` along (row_a, col_a,
        row_b, col_b), which are symmetric in A and B, and the plain hitmap `hits`. `excess` includes the
        pairs that a pixel missed because it had already fired. What cannot be observed, such as a pixel
        with itself, has no counts and is NaN in the others.

    Examples:
        >>> _ = kx.simulate("beam", nframes=2000, tail=False, pair_field="far", pairs_per_frame=5)
        >>> joint = kx.joint_distribution(kx.open_run("beam", clock_period_s=100e-9))
        >>> dict(joint.excess.sizes)
        {'row_a': 32, 'col_a': 32, 'row_b': 32, 'col_b': 32}
    """
    options = {"calibration": calibration, "window_s": window_s, "max_lag": max_lag, "crosstalk": crosstalk}
    return measure(JOINT_DISTRIBUTION, ds, **options)


def _plan(
    frames: Frames,
    *,
    calibration: xr.Dataset | None = None,
    window_s: float | None = None,
    max_lag: int = 4,
    crosstalk: xr.Dataset | None = None,
) -> Plan:
    if calibration is not None or window_s is not None:
        frames.require_timestamps("a time window or a calibration")
    frames.sensor_pixels()
    plan = plan_pairs(frames, calibration=calibration, window_s=window_s, max_lag=max_lag)
    coords = {
        **plan.coords,
        **dict(zip(JOINT_DIMS, (frames.rows, frames.cols) * 2, strict=True)),
        **dict.fromkeys(_BY_OFFSET, _OFFSETS),
        "crosstalk_removed": crosstalk is not None,
    }
    if crosstalk is not None:
        coords |= _measured_crosstalk(crosstalk, frames, coords)
    return replace(plan, coords=coords)


def _measured_crosstalk(other: xr.Dataset, frames: Frames, own: dict[str, Any]) -> dict[str, Any]:
    dark = whole_joint(other)
    name = dark.attrs.get("run", "The cross-talk run")
    alike = {
        "time window": np.allclose(
            float(dark.window_s), own.get("window_s", math.nan), 1e-6, 0, equal_nan=True
        ),
        "calibration": dark.calibration_id.item() == own.get("calibration_id", ""),
        "clock": bool(dark.wrap) == own["wrap"],
        "bias": not are_known_to_differ(float(dark.bias_voltage_v), frames.settings["bias_voltage_v"]),
        "SPADs": not see_other_spads(dark.program.item(), frames.settings["program"]),
    }
    if different := [what for what, same in alike.items() if not same]:
        raise KelpieError(
            f"{name} and {frames.name} differ in their {' and '.join(different)}, so their cross-talk does "
            "too. Take both at one bias with one program, and analyse them with the same options."
        )
    if dark.own_crosstalk.isnull().sum() > 1:  # the middle is a pixel with itself
        raise KelpieError(
            f"{name} does not show the cross-talk: it has too few hits or pixels, a fault, or light that "
            "correlates neighbours. Use a long run in the dark or under a lamp."
        )
    chances, errors = (dark[name].fillna(0).values for name in ("own_crosstalk", "own_crosstalk_error"))
    return {"crosstalk": chances, "crosstalk_error": errors}


def _derive(r: xr.Dataset) -> xr.Dataset:
    found, by_pair = _judged(r)
    counts = symmetric(by_pair.pop("counts"))
    squares = {name: symmetric(by_pair.pop(name), np.nan) for name in list(by_pair)}
    squares |= {"counts": counts, "accidentals": counts - squares["excess_uncorrected"]}
    r, geometry = r.assign(found), Geometry(r.row.values, r.col.values)
    if "crosstalk" in r or r.own_crosstalk_removed:
        chance = (r.crosstalk if "crosstalk" in r else r.own_crosstalk).values
        squares["excess"] = without_crosstalk(
            squares["excess"], chance, r.avalanches.values.ravel(), geometry, first_only="time_counts" in r
        )
    if r.hidden_radius:
        hidden = geometry.neighbours(int(r.hidden_radius))
        squares["excess"][hidden] = squares["excess_error"][hidden] = np.nan
    r = r.assign({name: (JOINT_DIMS, each.reshape(r.hits.shape * 2)) for name, each in squares.items()})
    return with_reasons(r, r)


def _judged(r: xr.Dataset) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """What the sums show of the light, and the values by pair. Its 70 MB are free again for the squares."""
    sums = PairSums(r, imaging=True)
    window, found = sums.in_window, sums.in_frame if sums.needs_whole_frames else sums.in_window
    avalanches, correction = losses = sums.losses(found, found.recorded)

    own = own_crosstalk(sums, found, losses, RADIUS)
    speckle_radius = _speckle_radius(sums, found) if own.is_seen else 0
    measured = Crosstalk(*np.nan * np.array(own.crosstalk)) if speckle_radius else own.crosstalk
    is_given = "crosstalk" in r
    # Without a ridge the neighbours' excess may as well be pairs, so it is no measurement of cross-talk.
    uses_own = not is_given and own.has_ridge and np.isfinite(measured.within(1).chance).any()
    is_ambiguous = own.is_seen and not is_given and not (uses_own and own.pairs_lie_apart)
    return {
        "avalanches": (MAP, np.where(sums.n_frames > 0, avalanches, np.nan).reshape(r.hits.shape)),
        "own_crosstalk": (_BY_OFFSET, measured.chance),
        "own_crosstalk_error": (_BY_OFFSET, measured.error),
        "own_crosstalk_removed": uses_own,
        "hidden_radius": speckle_radius or RADIUS * is_ambiguous,
        "speckle": speckle_radius > 0,
        "whole_frames": sums.needs_whole_frames,
        "common_light": np.sum(found.common.counts),
        "common_light_error": found.common.error,
        "common_light_unknown": not found.common.separable,
        "uneven_sidebands": sums.bunching.is_seen,
    }, {
        "counts": window.counts,
        "excess_uncorrected": window.recorded,
        "excess": found.recorded * correction,
        "excess_error": found.variance**0.5 * correction,
    }


def _speckle_radius(sums: PairSums, found: Excess) -> int:
    """How far apart pixels share light that is no pairs, and that the accidentals do not hold; or 0.

    Speckle correlates nearby pixels, as a near field does. But it lasts: into the next frames, or beyond
    the window. Where it is level across the frame, the sidebands have already taken it off.
    """
    r, share = sums.r, sums.share
    if sums.needs_whole_frames or sums.close.sum(where=sums.by_sidebands) < sums.close.sum() / 2:
        scale = 1 / np.nanmean(share) if sums.needs_whole_frames else 1
        shifted = sums.shifted * sums.shifted_ratio
        lasting, variance = (
            scale * (shifted - share * sums.independent),
            scale**2 * shifted * sums.shifted_ratio,
        )
    elif "arc_counts" in r and r.wrap and sums.times:
        arcs = sums.times.pooled_in_arcs()
        opposite, ratio = r.arc_counts.values[1], (arcs[LATE] + arcs[EARLY]) / max(arcs[OPPOSITE], 1e-9)
        flanks = r.far_counts.values - opposite
        lasting, variance = flanks - ratio * opposite, flanks + ratio**2 * (opposite + 1e-3)
    else:
        lasting, variance = r.far_counts.values - (1 - share) * sums.independent, r.far_counts.values

    pairs, by_pixel = sums.geometry.by_offset(_WIDEST_SPECKLE), sums_by_pixel(lasting)
    local = lasting[pairs.number]
    if np.nansum(lasting) > 3 * np.sqrt(np.nansum(variance)):  # light that all pixels share is no speckle
        local = local - _COMMON_TOLERANCE * by_pixel[pairs.a] * by_pixel[pairs.b] / by_pixel.sum()
    local, noise, excess = (
        np.bincount(pairs.distance, pairs.sums(each))[1:]
        for each in (local, variance[pairs.number], found.recorded[pairs.number])
    )
    # What lasts is sought where the excess is, at each distance.
    weights = np.where(np.arange(len(excess)) <= RADIUS, excess.clip(0) / (noise + 1), 0)
    least = _SPECKLE_SIGMAS * np.sqrt(weights**2 @ (noise + 1))
    if weights @ local <= max(least, _NOTABLE_SPECKLE * weights @ excess):
        return 0
    return max(RADIUS, 1 + int(np.cumprod(local > 2 * np.sqrt(noise)).sum()))


def _from_version_1(old: xr.Dataset) -> dict[Any, Any]:
    with np.errstate(divide="ignore", invalid="ignore"):
        found = _derive(old.assign_coords(dict.fromkeys(_BY_OFFSET, _OFFSETS)))
    return dict(found.variables)


_REMOVED: dict[str, Any] = {"optional": "crosstalk"}

JOINT_DISTRIBUTION = register(
    Kind(
        name="joint_distribution",
        rank=90,
        fields={
            "counts": Field("int64", JOINT_DIMS, "coincidences in the same frame"),
            "accidentals": Field("float64", JOINT_DIMS, "accidental coincidences"),
            "excess": Field("float64", JOINT_DIMS, "pairs of photons in the two pixels"),
            "excess_error": Field("float64", JOINT_DIMS, "error of the excess"),
            "excess_uncorrected": Field("float64", JOINT_DIMS, "coincidences above accidentals"),
            "excess_error_uncorrected": Field(
                "float64", JOINT_DIMS, "its error, from format 1", optional="format 1"
            ),
            "avalanches": Field("float64", MAP, "hits of a pixel that is always ready"),
            "own_crosstalk": Field("float64", _BY_OFFSET, "cross-talk that this run shows"),
            "own_crosstalk_error": Field("float64", _BY_OFFSET, "error of this run's cross-talk"),
            "own_crosstalk_removed": Field("bool", (), "this run's cross-talk is taken out"),
            "hidden_radius": Field("int64", (), "largest offset at which pairs cannot be told", "pixel"),
            "speckle": Field("bool", (), "nearby pixels share light that lasts"),
            "whole_frames": Field("bool", (), "pairs are counted at any time difference"),
            **with_error("common_light", "accidentals from light that all lit pixels share"),
            "common_light_unknown": Field("bool", (), "too few pixels are lit to tell such light from pairs"),
            "uneven_sidebands": Field("bool", (), "time differences have peaks outside the window"),
            "row_a": coordinate("int64", ("row_a",), "row of pixel A", "pixel"),
            "col_a": coordinate("int64", ("col_a",), "column of pixel A", "pixel"),
            "row_b": coordinate("int64", ("row_b",), "row of pixel B", "pixel"),
            "col_b": coordinate("int64", ("col_b",), "column of pixel B", "pixel"),
            "crosstalk_removed": INHERITED["crosstalk_removed"],
            "crosstalk": coordinate("float64", _BY_OFFSET, "cross-talk that is taken out", **_REMOVED),
            "crosstalk_error": coordinate("float64", _BY_OFFSET, "error of that cross-talk", **_REMOVED),
            "row_offset": coordinate("int64", _BY_OFFSET[:1], "row offset", "pixel"),
            "col_offset": coordinate("int64", _BY_OFFSET[1:], "column offset", "pixel"),
        }
        | SUM_FIELDS
        | PIXELS
        | CALIBRATION_USED
        | PROVENANCE,
        relations={"counts are not negative": lambda r: (r.counts >= 0).all()},
        migration=Migration(
            renamed=uncorrected("excess"),
            derive=_from_version_1,
        ),
        computation=Computation(version=3, plan=_plan, derive=_derive),
        choice=Choice(recipe_keys={"calibration": "calibration"}, takes={"crosstalk": "joint_distribution"}),
        display=Display(lighting="lit", views={"projections": View(both_projections, wide=True)}),
    )
)
