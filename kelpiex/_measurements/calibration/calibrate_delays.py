"""Each pixel's fixed delay, folded into a calibration."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import SIDE
from kelpiex._engine.finished import variables_of
from kelpiex._measurements.calibration.delay_sources import Delays, from_crosstalk, from_laser, from_pairs
from kelpiex._measurements.calibration.tdc_tables import CALIBRATE_TDC
from kelpiex._measurements.common.code_times import calibration_id
from kelpiex._schema.labelled import METHOD, as_result, labelled, notes_with
from kelpiex._schema.provenance import built_on
from kelpiex._util.errors import KelpieError


def calibrate_delays(coincidences: xr.Dataset, calibration: xr.Dataset) -> xr.Dataset:
    """Find each pixel's delay, and fold it into a calibration.

    Photon pairs give the delays of the pixels that they reach. A real delay between the groups cannot
    be told from theirs, and is absorbed. A laser pulse gives those of the whole sensor, and so does the
    cross-talk between neighbours, in any light.

    Args:
        coincidences: For pairs, a result of `coincidences`, or of `fit_peak` with `per_pair=True`.
            For a laser that is locked to the clock, its `arrival_histogram`. For cross-talk, a run.
        calibration: The calibration with which that result was made.

    Returns:
        The calibration with each pixel's delay taken off its `code_time`, and with `delay`,
        `delay_error` and `delay_group`. Pixels whose delays are known relative to each other share a
        group, in which the delays average zero. The others have group -1, a NaN delay and unchanged times.

    Raises:
        KelpieError: The result was made with another calibration, or holds no peak.

    Examples:
        >>> truth = kx.simulate("flash", n_files=1, nframes=600, tail=False, light=0.2, pulse_period_s=1e-7)
        >>> np.save("flash_taps.npy", truth.tap_width)
        >>> taps = kx.load_calibration("flash_taps.npy")
        >>> run = kx.open_run("flash", clock_period_s=100e-9)
        >>> calibration = kx.calibrate_delays(kx.arrival_histogram(run, calibration=taps), taps)
        >>> bool((calibration.delay - truth.delay).std() < 15)
        True
    """
    attrs = built_on(calibration, delays=coincidences)
    calibration = as_result(calibration, "calibrate_tdc").transpose("row", "col", ...)
    found = _measured(coincidences, calibration)

    def as_map(values: NDArray[Any], elsewhere: float) -> NDArray[Any]:
        sensor = np.full(SIDE * SIDE, elsewhere)
        sensor[found.pixels] = values
        return np.asarray(sensor.reshape(SIDE, SIDE)[np.ix_(calibration.row.values, calibration.col.values)])

    step = as_map(found.delay, 0.0)
    new = {
        "delay": as_map(found.delay, np.nan),
        "delay_error": as_map(found.error, np.nan),
        "delay_group": as_map(found.group, -1),
    }
    if "delay" in calibration:
        # This round corrects an earlier one. Pixels that it does not reach keep what they had.
        earlier = {key: calibration[key].values for key in new}
        earlier["delay_group"] = np.where(
            earlier["delay_group"] < 0, -1, earlier["delay_group"] + found.group.max() + 1
        )
        reached = new["delay_group"] >= 0
        new["delay"] += np.nan_to_num(earlier["delay"])
        new = {key: np.where(reached, new[key], earlier[key]) for key in new}
    values = variables_of(calibration, CALIBRATE_TDC.fields) | new
    values["code_time"] = calibration.code_time.values - step[..., None]
    method = "\n".join([*calibration.attrs.get(METHOD, "").splitlines(), *found.method])
    attrs |= {METHOD: method, "notes": notes_with(calibration, *found.method, *found.notes)}
    return labelled(CALIBRATE_TDC, values, calibration.attrs | attrs)


def _measured(data: xr.Dataset, calibration: xr.Dataset) -> Delays:
    if isinstance(data, xr.Dataset) and ("time_series" in data or "photon_counts" in data):
        return from_crosstalk(data, calibration)
    result = as_result(data, "coincidences", "fit_peak", "arrival_histogram")
    name, analysis = result.attrs.get("run", "The result"), result.attrs["analysis"]
    if result.calibration_id.item() != calibration_id(calibration):
        raise KelpieError(
            f"{name}: the result was not made with this calibration. Make it again with calibration=."
        )
    return from_laser(result, name) if analysis == "arrival_histogram" else from_pairs(result, name)
