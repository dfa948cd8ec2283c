"""Each pixel's fixed delay, from the peaks of the pairs that it is part of."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import sparse, special
from scipy.sparse import csgraph

from kelpiex._engine.finished import variables_of
from kelpiex._errors import KelpieError
from kelpiex._layout.doubt import built_on
from kelpiex._layout.labelled import as_result, labelled, notes_with
from kelpiex._measurements.common.code_times import calibration_id
from kelpiex._raw.frame import SIDE
from kelpiex._timing.peak.fit_peak import fit_peak
from kelpiex._timing.tdc_tables import CALIBRATE_TDC

_POOR_FIT = 1e-4


def calibrate_delays(coincidences: xr.Dataset, calibration: xr.Dataset) -> xr.Dataset:
    """Find the delays that bring the peaks of all pairs to zero, and fold them into a calibration.

    Each pair's centre measures the delay of B less that of A, and weighted least squares solves
    for the pixels. A real delay between the groups cannot be told from theirs, and is absorbed.

    Args:
        coincidences: A result of `coincidences`, or of `fit_peak` with `per_pair=True`.
        calibration: The calibration with which those coincidences were made.

    Returns:
        The calibration with each pixel's delay taken off its `code_time`, and with `delay`,
        `delay_error` and `delay_group`. Pixels that pairs connect share a group, in which the
        delays average zero. The others have group -1, a NaN delay and unchanged times.

    Raises:
        KelpieError: The coincidences were made with another calibration, or no pair has a peak.
    """
    peaks = as_result(coincidences, "coincidences", "fit_peak")
    calibration = as_result(calibration, "calibrate_tdc").transpose("row", "col", ...)
    name = peaks.attrs.get("run", "The result")
    if peaks.calibration_id.item() != calibration_id(calibration):
        raise KelpieError(
            f"{name}: the coincidences were not made with this calibration. "
            "Run coincidences with it as calibration=."
        )
    if peaks.attrs["analysis"] == "coincidences":
        peaks = fit_peak(peaks, per_pair=True)
    if "pair" not in peaks.centre.dims:
        raise KelpieError(f"{name}: delays need the peak of each pair. Fit with per_pair=True.")
    found = peaks.peak_found.values
    if not found.any():
        raise KelpieError(f"{name}: no pair has a significant peak of its own. Take more frames.")

    ends = np.stack([peaks[f"row_{end}"].values * SIDE + peaks[f"col_{end}"].values for end in "ab"])[
        :, found
    ]
    pixels, index = np.unique(ends, return_inverse=True)
    delays, errors, groups, chi2 = _solve(
        index.reshape(2, -1), peaks.centre.values[found], peaks.centre_error.values[found]
    )
    n_groups = groups.max() + 1
    notes = [
        f"Delays of {len(pixels)} pixels are folded in, from {found.sum()} of {len(found)} pairs of {name}.",
        "A real delay between groups A and B is absorbed in the pixel delays, so the peak lies at zero.",
    ]
    if n_groups > 1:
        notes.append(
            f"The pairs connect {n_groups} separate sets of pixels; delays between sets are unknown."
        )
    freedom = found.sum() - len(pixels) + n_groups
    if freedom and special.chdtrc(freedom, chi2) < _POOR_FIT:
        notes.append(
            f"The centres disagree: chi-square is {chi2:.0f} for {freedom} degrees of freedom, "
            "so delay_error is too small."
        )

    def as_map(values: NDArray[Any], elsewhere: float) -> NDArray[Any]:
        sensor = np.full(SIDE * SIDE, elsewhere)
        sensor[pixels] = values
        return np.asarray(sensor.reshape(SIDE, SIDE)[np.ix_(calibration.row.values, calibration.col.values)])

    step = as_map(delays, 0.0)
    new = {
        "delay": as_map(delays, np.nan),
        "delay_error": as_map(errors, np.nan),
        "delay_group": as_map(groups, -1),
    }
    if "delay" in calibration:
        # This round corrects an earlier one. Pixels that it does not reach keep what they had.
        earlier = {key: calibration[key].values for key in new}
        earlier["delay_group"] = np.where(earlier["delay_group"] < 0, -1, earlier["delay_group"] + n_groups)
        reached = new["delay_group"] >= 0
        new["delay"] += np.nan_to_num(earlier["delay"])
        new = {key: np.where(reached, new[key], earlier[key]) for key in new}
    values = variables_of(calibration, CALIBRATE_TDC.fields) | new
    values["code_time"] = calibration.code_time.values - step[..., None]
    attrs = calibration.attrs | built_on(calibration, delays=peaks)
    return labelled(CALIBRATE_TDC, values, attrs | {"notes": notes_with(calibration, *notes)})


def _solve(ends: NDArray[np.intp], centres: Any, errors: Any) -> tuple[Any, Any, Any, float]:
    """Delays, their errors, each pixel's connected set, and the chi-square."""
    n_pairs = len(centres)
    design = sparse.csr_array(
        (np.concatenate([-1 / errors, 1 / errors]), (np.tile(np.arange(n_pairs), 2), ends.ravel()))
    )
    normal = design.T @ design
    groups = csgraph.connected_components(normal, directed=False)[1]
    # Only differences are measured. The pseudo-inverse gives the solution whose mean is zero in each set.
    covariance = np.linalg.pinv(normal.toarray(), 1e-11, hermitian=True)
    delays = covariance @ (design.T @ (centres / errors))
    chi2 = float(((design @ delays - centres / errors) ** 2).sum())
    return delays, np.sqrt(np.diag(covariance)), groups, chi2
