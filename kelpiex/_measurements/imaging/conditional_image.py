"""Where the partners of some pixels' photons landed."""

from typing import Any

import numpy as np
import xarray as xr

from kelpiex._dataset.masks import sensor_mask
from kelpiex._engine.kind import Choice, Computation, Display, Kind, View
from kelpiex._engine.registry import register
from kelpiex._measurements.imaging import views as imaging
from kelpiex._measurements.imaging.joint import (
    INCLUDES_CROSSTALK,
    INHERITED,
    crosstalk_shifts,
    inherited,
    notes_on_light,
    square,
    whole_joint,
)
from kelpiex._schema.labelled import labelled, notes_with
from kelpiex._schema.shared import HITS, MAP, PIXELS
from kelpiex._schema.spec import Field, coordinate
from kelpiex._util.errors import KelpieError


def conditional_image(joint: xr.Dataset, pixels: Any) -> xr.Dataset:
    """Show where the partners of these pixels' photons landed.

    With all the pixels behind an object as one bucket detector, this is the object's ghost image.

    Args:
        joint: A fresh or loaded result of `joint_distribution`.
        pixels: A list of (row, col), or a boolean 32 x 32 array.

    Returns:
        A computed result with `excess` (row, col) and its `excess_error`, and the plain hitmap `hits`.
        A pixel that has no observed pair with any of `pixels` is NaN.

    Examples:
        >>> _ = kx.simulate("ghost", nframes=5000, tail=False, pair_field="far", pairs_per_frame=40)
        >>> joint = kx.joint_distribution(kx.open_run("ghost", clock_period_s=100e-9))
        >>> image = kx.conditional_image(joint, [(row, col) for row in (11, 12, 13) for col in range(32)])
        >>> int(image.excess.sum("col").idxmax()) in (18, 19, 20)
        True
    """
    joint = whole_joint(joint)
    name, sensor = joint.attrs.get("run", "The result"), sensor_mask(pixels)[0]
    chosen = sensor[np.ix_(joint.row.values, joint.col.values)]
    if chosen.sum() < sensor.sum():
        raise KelpieError(
            f"{name}: the joint distribution does not hold all these pixels. Name those that it does."
        )
    excess, error = (square(joint[each])[chosen.ravel()] for each in ("excess", "excess_error"))
    observed = ~np.isnan(excess).all(axis=0)
    if not observed.any():
        raise KelpieError(f"{name}: none of these pixels was observed. Name at least one that is not masked.")
    variance = np.nansum(error**2, axis=0)
    for a, b, moves in crosstalk_shifts(joint):
        variance += np.bincount(b, moves * chosen.ravel()[a], len(variance)) ** 2

    def as_map(values: Any) -> Any:
        return np.where(observed, values, np.nan).reshape(chosen.shape)

    values = {key: joint[key] for key in ("hits", "n_frames", *PIXELS)} | inherited(joint)
    values |= {
        "excess": as_map(np.nansum(excess, axis=0)),
        "excess_error": as_map(np.sqrt(variance)),
        "chosen": chosen,
    }
    notes = notes_on_light(joint) + [INCLUDES_CROSSTALK] * ("crosstalk" not in joint.variables)
    return labelled(CONDITIONAL_IMAGE, values, joint.attrs | {"notes": notes_with(joint, *notes)})


CONDITIONAL_IMAGE = register(
    Kind(
        name="conditional_image",
        rank=92,
        fields={
            "excess": Field("float64", MAP, "partners above accidentals"),
            "excess_error": Field("float64", MAP, "error of the excess"),
            "hits": HITS["hits"],
            "n_frames": HITS["n_frames"],
            "chosen": coordinate("bool", MAP, "pixel whose photons' partners are shown"),
        }
        | PIXELS
        | INHERITED,
        computation=Computation(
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
