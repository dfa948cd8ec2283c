"""What the functions that take a joint distribution share."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._engine.finished import listed, variables_of
from kelpiex._measurements.imaging.neighbours import Neighbours
from kelpiex._measurements.pairs.accidentals import light_notes
from kelpiex._measurements.pairs.sums import SUM_FIELDS
from kelpiex._schema.shared import CALIBRATION_USED, PROVENANCE
from kelpiex._schema.spec import parameter
from kelpiex._util.errors import KelpieError

JOINT_DIMS = ("row_a", "col_a", "row_b", "col_b")
INHERITED = {
    "window_s": SUM_FIELDS["window_s"],
    "crosstalk_removed": parameter("bool", "neighbours' cross-talk is taken out"),
    **CALIBRATION_USED,
    **PROVENANCE,
}
INCLUDES_CROSSTALK = (
    "This includes cross-talk between neighbouring pixels, which looks like photons that land together. "
    "Give joint_distribution a dark or flat run as crosstalk= to take it out."
)


def whole_joint(joint: Any) -> xr.Dataset:
    """A fresh or loaded result of `joint_distribution`, computed."""
    (result,) = listed([joint], "this", "joint_distribution")
    if not all(np.array_equal(result[dim], result[dim[:3]]) for dim in JOINT_DIMS):
        raise KelpieError(
            f"{result.attrs.get('run', 'The result')}: A and B hold different pixels. Pass the joint "
            "distribution whole; to use a part of the sensor, select it in the run."
        )
    return result.compute()


def square(values: xr.DataArray) -> NDArray[Any]:
    """(pixel A, pixel B)."""
    return values.transpose(*JOINT_DIMS).values.reshape(values.sizes["row_a"] * values.sizes["col_a"], -1)


def crosstalk_shifts(joint: xr.Dataset) -> list[tuple[Any, Any, Any]]:
    """The errors of the cross-talk that was taken out. Each moves many pairs together."""
    if "crosstalk" not in joint.variables:
        return []
    return Neighbours(joint).shifts(joint.crosstalk_error.values, ~np.isnan(square(joint.excess)))


def inherited(joint: xr.Dataset) -> dict[str, Any]:
    return variables_of(joint, INHERITED)


def notes_on_light(joint: xr.Dataset) -> list[str]:
    return light_notes(
        float(joint.common_light), bool(joint.common_light_unknown), bool(joint.uneven_sidebands)
    )
