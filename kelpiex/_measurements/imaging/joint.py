"""What the functions that take a joint distribution share."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._engine.finished import listed, variables_of
from kelpiex._engine.kind import Kind
from kelpiex._measurements.pairs.excess import INSEPARABLE, notes_on_light, with_dead_time_explained
from kelpiex._measurements.pairs.sums import SUM_FIELDS
from kelpiex._physics.imaging.crosstalk import Crosstalk, shifts_by_error
from kelpiex._physics.imaging.pixel_pairs import Geometry
from kelpiex._schema.labelled import labelled
from kelpiex._schema.provenance import Provenance, attrs_from
from kelpiex._schema.reasons import explained, inheriting
from kelpiex._schema.shared import CALIBRATION_USED, MAP, PROVENANCE
from kelpiex._schema.spec import parameter
from kelpiex._util.errors import KelpieError

JOINT_DIMS = ("row_a", "col_a", "row_b", "col_b")
INHERITED = {
    "window_s": SUM_FIELDS["window_s"],
    "crosstalk_removed": parameter("bool", "the cross-talk of another run is taken out"),
    **CALIBRATION_USED,
    **PROVENANCE,
}
_NEAR_FIELD = (
    "crosstalk",
    "Pairs that land within two pixels of each other cannot be told from cross-talk. Give joint_distribution "
    "a dark or flat run as crosstalk=.",
)
_SPECKLE = (
    "speckle",
    "Nearby pixels are correlated beyond the time window or into the next frames, as by speckle or by "
    "delays, so their pairs cannot be told. Use a timestamp program and a shorter shutter, a calibration "
    "with delays, or a wider window_s.",
)


def whole_joint(joint: Any) -> xr.Dataset:
    """A fresh or loaded result of `joint_distribution`, computed."""
    (result,) = listed([joint], "this", "joint_distribution")
    if not all(np.array_equal(result[dim], result[dim[:3]]) for dim in JOINT_DIMS):
        raise KelpieError(
            f"{Provenance.of(result).name}: A and B hold different pixels. Pass the joint "
            "distribution whole; to use a part of the sensor, select it in the run."
        )
    return result.compute()


def square(values: xr.DataArray) -> NDArray[Any]:
    """(pixel A, pixel B)."""
    return values.transpose(*JOINT_DIMS).values.reshape(values.sizes["row_a"] * values.sizes["col_a"], -1)


def removed_crosstalk(joint: xr.Dataset) -> Crosstalk | None:
    name = "crosstalk" if "crosstalk" in joint.variables else "own_crosstalk"
    if name == "own_crosstalk" and not joint.own_crosstalk_removed:
        return None
    return Crosstalk(joint[name].values, joint[f"{name}_error"].values)


def crosstalk_shifts(joint: xr.Dataset) -> list[tuple[Any, Any, Any]]:
    """The errors of the cross-talk that was taken out. Each moves many pairs together."""
    if not (removed := removed_crosstalk(joint)):
        return []
    avalanches = joint.avalanches.transpose(*MAP).values.ravel()
    geometry = Geometry(joint.row.values, joint.col.values)
    return shifts_by_error(removed.error, avalanches, geometry, ~np.isnan(square(joint.excess)))


def with_reasons(result: xr.Dataset, joint: xr.Dataset) -> xr.Dataset:
    """Says what the joint distribution could not tell from pairs."""
    result = with_dead_time_explained(result, joint, joint.avalanches.transpose(*MAP).values)
    if joint.hidden_radius:
        result = explained(result, *(_SPECKLE if joint.speckle else _NEAR_FIELD))
    return explained(result, *INSEPARABLE) if joint.common_light_unknown else result


def made_from(joint: xr.Dataset, kind: Kind, values: dict[str, Any], *notes: str) -> xr.Dataset:
    """A result with these values, and the joint distribution's settings, provenance and faults."""
    light = notes_on_light(float(joint.common_light), bool(joint.uneven_sidebands), bool(joint.whole_frames))
    inherited = variables_of(joint.drop_vars("nan_reason", errors="ignore"), INHERITED)
    return inheriting(labelled(kind, inherited | values, attrs_from(joint, *light, *notes)), joint)
