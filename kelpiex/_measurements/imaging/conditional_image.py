"""Where the partners of some pixels' photons landed."""

from typing import Any

import numpy as np
import xarray as xr

from kelpiex._dataset.masks import sensor_mask
from kelpiex._engine.kind import Choice, Computation, Display, Kind, View
from kelpiex._engine.registry import register
from kelpiex._measurements.imaging import views as imaging
from kelpiex._measurements.imaging.delays import with_delayed_pairs
from kelpiex._measurements.imaging.joint import (
    INHERITED,
    crosstalk_shifts,
    made_from,
    square,
    whole_joint,
    with_reasons,
)
from kelpiex._schema.provenance import Provenance
from kelpiex._schema.reasons import faults_of
from kelpiex._schema.shared import HITS, MAP, PIXELS, uncorrected
from kelpiex._schema.spec import Field, Migration, coordinate
from kelpiex._util.errors import KelpieError


def conditional_image(joint: xr.Dataset, pixels: Any) -> xr.Dataset:
    """Show where the partners of these pixels' photons landed.

    With all the pixels behind an object as one bucket detector, this is the object's ghost image.

    Args:
        joint: A fresh or loaded result of `joint_distribution`.
        pixels: A list of (row, col), or a boolean 32 x 32 array.

    Returns:
        A computed result with `excess` (row, col) and its `excess_error`, and the plain hitmap `hits`.
        A pixel is NaN if it has no observed pair with any of `pixels`, or one that the joint distribution
        could not tell from cross-talk.

    Examples:
        >>> _ = kx.simulate("ghost", nframes=5000, tail=False, pair_field="far", pairs_per_frame=40)
        >>> joint = kx.joint_distribution(kx.open_run("ghost", clock_period_s=100e-9))
        >>> image = kx.conditional_image(joint, [(row, col) for row in (11, 12, 13) for col in range(32)])
        >>> int(image.excess.sum("col").idxmax()) in (18, 19, 20)
        True
    """
    joint, missed = with_delayed_pairs(whole_joint(joint))
    name, sensor = Provenance.of(joint).name, sensor_mask(pixels)[0]
    chosen = sensor[np.ix_(joint.row.values, joint.col.values)]
    if chosen.sum() < sensor.sum():
        raise KelpieError(
            f"{name}: the joint distribution does not hold all these pixels. Name those that it does."
        )
    names = "excess", "excess_error", "excess_uncorrected"
    excess, error, bare = (square(joint[each])[chosen.ravel()] for each in names)
    observed = ~np.isnan(bare).all(axis=0)
    if not observed.any() and not faults_of(joint):
        raise KelpieError(f"{name}: none of these pixels was observed. Name at least one that is not masked.")
    # A sum that lacks the pairs with some of the chosen pixels would be too low.
    known = observed & ~(np.isnan(excess) & ~np.isnan(bare)).any(axis=0) & ~joint.common_light_unknown.values
    image = np.nansum(excess, axis=0)
    variance = np.nansum(error**2, axis=0) + (max(missed.shares.values(), default=0) * image) ** 2
    if joint.common_light_error:
        spread = np.nan_to_num(square(joint.accidentals))
        variance += (
            2 * float(joint.common_light_error) * spread[chosen.ravel()].sum(axis=0) / spread.sum()
        ) ** 2
    for a, b, moves in crosstalk_shifts(joint):
        variance += np.bincount(b, moves * chosen.ravel()[a], len(variance)) ** 2

    def as_map(values: Any, where: Any) -> Any:
        return np.where(where, values, np.nan).reshape(chosen.shape)

    values = {key: joint[key] for key in ("hits", "n_frames", *PIXELS)} | {
        "excess": as_map(image, known),
        "excess_error": as_map(np.sqrt(variance), known),
        "excess_uncorrected": as_map(np.nansum(bare, axis=0), observed),
        "chosen": chosen,
    }
    result = made_from(joint, CONDITIONAL_IMAGE, values)
    return with_reasons(result, joint) if (observed & ~known).any() else result


CONDITIONAL_IMAGE = register(
    Kind(
        name="conditional_image",
        rank=92,
        fields={
            "excess": Field("float64", MAP, "partners of the chosen pixels' photons"),
            "excess_error": Field("float64", MAP, "error of the excess"),
            "excess_uncorrected": Field("float64", MAP, "coincidences above accidentals"),
            "excess_error_uncorrected": Field(
                "float64", MAP, "its error, from format 1", optional="format 1"
            ),
            "hits": HITS["hits"],
            "n_frames": HITS["n_frames"],
            "chosen": coordinate("bool", MAP, "pixel whose photons' partners are shown"),
        }
        | PIXELS
        | INHERITED,
        migration=Migration(renamed=uncorrected("excess")),
        computation=Computation(
            version=3,
            follows="joint_distribution",
            make=conditional_image,
            lazy=False,
            needs=lambda run: (
                None if "pixels" in run.given else "a conditional image needs pixels. Name them."
            ),
        ),
        choice=Choice(by_default=lambda run: run.campaign and "pixels" in run.given),
        display=Display(
            views={
                "images": View(imaging.beside_hitmap, wide=True),
                "map": View(imaging.conditional, "Conditional image"),
            }
        ),
    )
)
