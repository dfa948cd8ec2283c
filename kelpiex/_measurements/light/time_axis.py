"""The stretch of time that each code stands for, and the period onto which times are folded."""

import math

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import NOMINAL_CODE_PS, TAPS
from kelpiex._measurements.calibration.tdc_tables import in_time_order
from kelpiex._measurements.common.code_times import CodeTimes
from kelpiex._schema.labelled import as_result
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import seconds

UNCALIBRATED = "Without a calibration each code is 74.9 ps, so pixels disagree by about 1 % of the time."
_ROUNDING_PS = 1.0


def centres_ps(times: CodeTimes, n_codes: int) -> NDArray[np.float64]:
    """(pixel, code), NaN where there is no time. Uncalibrated, one row serves all pixels."""
    if times.table is None:
        return (np.arange(n_codes)[None] - 0.5) * NOMINAL_CODE_PS
    return times.of(np.arange(len(times.table)), n_codes)


def edges_ps(times: CodeTimes, calibration: xr.Dataset | None, n_codes: int) -> NDArray[np.float64]:
    """Where each code starts and ends, as (2, pixel, code)."""
    centres = centres_ps(times, n_codes)
    if calibration is None:
        return centres + NOMINAL_CODE_PS * np.array([-0.5, 0.5])[:, None, None]
    calibration = as_result(calibration, "calibrate_tdc")
    if times.model == "taps":
        taps = calibration.tap_width.reindex(row=times.frames.rows, col=times.frames.cols)
        widths = taps.transpose("row", "col", "tap").values.reshape(-1, TAPS)[:, np.arange(n_codes) % TAPS]
    else:
        widths = _widths_between(centres, calibration.order.item(), times.frames.name)
    edges = np.array([centres - widths / 2, centres + widths / 2])
    if times.clock_period_s:
        # The clock's edge cuts a pixel's last code short. Code 0 marks the start of its period.
        end = centres[:, :1] + times.clock_period_s * 1e12
        edges[1] = np.where(edges[0] < end, np.minimum(edges[1], end), edges[1])
    return edges


def _widths_between(centres: NDArray[np.float64], order: str, name: str) -> NDArray[np.float64]:
    """A dense table holds the middle of each code, so each end is the last end mirrored in it."""
    codes = in_time_order(centres.shape[1], order)
    codes = codes[codes < centres.shape[1]]
    codes = codes[~np.isnan(centres[:, codes]).all(axis=0)]
    signs = (-1) ** np.arange(len(codes))
    ends = 2 * signs * np.cumsum(signs * (centres[:, codes] - centres[:, :1]), axis=1)
    widths = np.full(centres.shape, np.nan)
    widths[:, codes] = np.diff(ends, axis=1, prepend=0)
    if (widths < -_ROUNDING_PS).any():
        raise KelpieError(
            f"{name}: the calibration's times are not the middles of its codes, so their widths are unknown. "
            "Make it with calibrate_tdc."
        )
    return widths.clip(0)


def folding_period_s(period_s: float | None, times: CodeTimes) -> float | None:
    """The laser's period if one is given, else the clock's if that is known."""
    clock_s, shutter_s = times.clock_period_s, times.frames.settings["shutter_s"]
    if period_s is None:
        return clock_s
    period_s = seconds("period_s", period_s, 1e-10, 1e-3)
    # In a shutter of one clock period, a time is that since the frame began, and any period folds it.
    if not clock_s or (shutter_s and max(shutter_s, period_s) <= clock_s * (1 + 1e-9)):
        return period_s
    pulses = round(clock_s / period_s)
    if not math.isclose(pulses * period_s, clock_s, rel_tol=1e-3):
        raise KelpieError(
            f"{times.frames.name}: period_s of {period_s * 1e9:g} ns does not divide the clock period of "
            f"{clock_s * 1e9:g} ns. A time is a phase of the clock, so only a laser that is locked to it "
            "can be folded. Check both periods, or leave period_s out."
        )
    return float(clock_s / pulses)
