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
from kelpiex._measurements.imaging.joint import INHERITED, JOINT_DIMS, square, whole_joint
from kelpiex._measurements.imaging.neighbours import OFFSETS, Neighbours
from kelpiex._measurements.imaging.project import both_projections
from kelpiex._measurements.pairs.accidentals import accidentals_of
from kelpiex._measurements.pairs.sums import SUM_FIELDS, plan_pairs
from kelpiex._physics.pixel_pairs import symmetric
from kelpiex._schema.shared import CALIBRATION_USED, PIXELS, PROVENANCE, with_error
from kelpiex._schema.spec import Field, coordinate, parameter
from kelpiex._util.errors import KelpieError

_BY_OFFSET = ("row_offset", "col_offset")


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
            The cross-talk that it shows between pixels up to two apart is taken out of `excess`.

    Returns:
        A lazy result with `counts`, `accidentals`, `excess` and `excess_error` along (row_a, col_a,
        row_b, col_b), which are symmetric in A and B, and the plain hitmap `hits`. What cannot be
        observed, such as a pixel with itself, has no counts and is NaN in the others.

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
    plan = plan_pairs(frames, calibration=calibration, window_s=window_s, max_lag=max_lag, wrap=True)
    axes = dict(zip(JOINT_DIMS, (frames.rows, frames.cols) * 2, strict=True))
    wraps = frames.is_timestamps and bool({**frames.settings, **plan.coords}["clock_period_s"])
    coords, notes = (
        {**plan.coords, **axes, "wrap": wraps, "crosstalk_removed": crosstalk is not None},
        list(plan.notes),
    )
    if frames.is_timestamps and not wraps:
        notes.append("The clock is unknown, so pairs that straddle its edge are lost. State clock_period_s.")
    if crosstalk is not None:
        coords |= _measured_crosstalk(crosstalk, frames, coords)
    return replace(plan, coords=coords, notes=notes)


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
    excess = square(dark.counts) - square(dark.accidentals)
    with np.errstate(invalid="ignore"):
        chances, errors = Neighbours(dark).measured(excess, square(dark.excess_error) ** 2)
    if np.isnan(errors).any():
        raise KelpieError(f"{name} has too few hits or pixels to measure cross-talk. Use a longer run.")
    return {"crosstalk": chances, "crosstalk_error": errors, **dict.fromkeys(_BY_OFFSET, OFFSETS)}


def _derive(r: xr.Dataset) -> xr.Dataset:
    pairs = accidentals_of(r, imaging=True)
    counts, accidentals = symmetric(pairs.counts), symmetric(pairs.expected, np.nan)
    excess = counts - accidentals
    if "crosstalk" in r:
        excess = Neighbours(r).removed(r.crosstalk.values, excess)

    def on_axes(values: NDArray[Any]) -> tuple[Any, ...]:
        return JOINT_DIMS, values.reshape(r.hits.shape * 2)

    return r.assign(
        counts=on_axes(counts),
        accidentals=on_axes(accidentals),
        excess=on_axes(excess),
        excess_error=on_axes(symmetric(np.sqrt(pairs.variance), np.nan)),
        common_light=np.sum(pairs.common.counts),
        common_light_error=pairs.common.error,
        common_light_unknown=not pairs.common.determined,
        uneven_sidebands=pairs.uneven_sidebands,
    )


_REMOVED: dict[str, Any] = {"optional": "crosstalk"}

JOINT_DISTRIBUTION = register(
    Kind(
        name="joint_distribution",
        rank=90,
        fields={
            "counts": Field("int64", JOINT_DIMS, "coincidences in the same frame"),
            "accidentals": Field("float64", JOINT_DIMS, "accidental coincidences"),
            "excess": Field("float64", JOINT_DIMS, "coincidences above accidentals"),
            "excess_error": Field("float64", JOINT_DIMS, "error of the excess"),
            **with_error("common_light", "accidentals from light that all lit pixels share"),
            "common_light_unknown": Field("bool", (), "too few pixels are lit to tell such light from pairs"),
            "uneven_sidebands": Field("bool", (), "time differences have peaks outside the window"),
            "row_a": coordinate("int64", ("row_a",), "row of pixel A", "pixel"),
            "col_a": coordinate("int64", ("col_a",), "column of pixel A", "pixel"),
            "row_b": coordinate("int64", ("row_b",), "row of pixel B", "pixel"),
            "col_b": coordinate("int64", ("col_b",), "column of pixel B", "pixel"),
            "wrap": parameter("bool", "differences are modulo the clock period"),
            "crosstalk_removed": INHERITED["crosstalk_removed"],
            "crosstalk": coordinate("float64", _BY_OFFSET, "cross-talk that is taken out", **_REMOVED),
            "crosstalk_error": coordinate("float64", _BY_OFFSET, "error of that cross-talk", **_REMOVED),
            "row_offset": coordinate("int64", _BY_OFFSET[:1], "row offset", "pixel", **_REMOVED),
            "col_offset": coordinate("int64", _BY_OFFSET[1:], "column offset", "pixel", **_REMOVED),
        }
        | SUM_FIELDS
        | PIXELS
        | CALIBRATION_USED
        | PROVENANCE,
        relations={"counts are not negative": lambda r: (r.counts >= 0).all()},
        computation=Computation(plan=_plan, derive=_derive),
        choice=Choice(recipe_keys={"calibration": "calibration"}, takes={"crosstalk": "joint_distribution"}),
        display=Display(lighting="lit", views={"projections": View(both_projections, wide=True)}),
    )
)
