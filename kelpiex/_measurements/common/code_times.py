"""Turns codes into times, with or without a calibration. Events, gates and all histograms use it.

The time of a hit is the middle of its code, counted from the start of the clock's period. A calibration's
table rises with the code. In a run that is `time_reversed`, it is counted back from the period's end.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, NOMINAL_CODE_PS, TAPS
from kelpiex._measurements.calibration.code_histogram import last_code
from kelpiex._physics.timing.pile_up import Exposure
from kelpiex._physics.timing.tdc import widths_between
from kelpiex._schema.labelled import as_result
from kelpiex._schema.provenance import Provenance
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.limits import seconds

UNCALIBRATED = "Without a calibration each code is 74.9 ps, so pixels disagree by about 1 % of the time."
_ROUNDING_PS = 1e-3


class Sensor(Protocol):
    """The pixels and settings of a run, or of a result."""

    @property
    def name(self) -> str: ...
    @property
    def rows(self) -> NDArray[np.int64]: ...
    @property
    def cols(self) -> NDArray[np.int64]: ...
    @property
    def settings(self) -> dict[str, Any]: ...
    @property
    def attrs(self) -> dict[str, str]: ...


@dataclass(frozen=True, eq=False)
class CodeTimes:
    """Pixels are flat positions in the Dataset's rows and columns."""

    frames: Sensor
    table: NDArray[np.float64] | None  # (pixel, code) in ps; None without a calibration
    model: str | None
    clock_period_s: float | None  # the run's, else that of a dense table
    parameters: dict[str, Any]  # what a result records of the calibration
    notes: tuple[str, ...] = ()
    undelayed: NDArray[np.bool_] | None = None  # where the calibration has delays for other pixels
    tap_widths: NDArray[np.float64] | None = None  # (pixel, code modulo 8), of the tap model

    @property
    def calibrated(self) -> bool:
        return self.table is not None

    @property
    def unit_ps(self) -> float:
        return 1.0 if self.calibrated else NOMINAL_CODE_PS

    @property
    def exposure(self) -> Exposure:
        settings, order = self.frames.settings, self.parameters.get("calibration_order", "reference")
        return Exposure(
            settings["shutter_s"], self.clock_period_s, order, bool(settings.get("time_reversed"))
        )

    def centres_ps(self, pixels: NDArray[np.int64], n_codes: int = MAX_CODE + 1) -> NDArray[np.float64]:
        """Times (pixel, code), NaN where there is none. Uncalibrated, one row serves all pixels.

        Code 0 is no hit. Its time is the edge of the period from which the codes count.
        """
        times = self._rising(pixels, n_codes)
        if self.exposure.time_reversed:
            times = (self.clock_period_s or 0) * 1e12 - times
            times[:, last_code(self.clock_period_s) + 1 :] = np.nan  # they would lie long before the period
        return times

    def of(self, pixels: NDArray[np.int64], n_codes: int = MAX_CODE + 1) -> NDArray[np.float64]:
        """`centres_ps` in `unit_ps`, for differences. Uncalibrated, they are shifted to be whole numbers."""
        times = self.centres_ps(pixels, n_codes)
        if self.calibrated:
            return times
        codes = np.arange(n_codes)
        if self.exposure.time_reversed:
            codes = math.ceil(times[0, 0] / NOMINAL_CODE_PS) - codes
        return np.where(np.isnan(times), np.nan, codes)

    def widths_ps(self, n_codes: int) -> NDArray[np.float64]:
        """The widths of the codes, as (pixel, code). Both axes repeat, so a ring needs eight columns."""
        if self.table is None:
            return np.full((1, 1), NOMINAL_CODE_PS)
        if self.tap_widths is not None:
            return self.tap_widths
        widths = widths_between(self._rising(np.arange(len(self.table)), n_codes), self.exposure.order)
        if widths is None:
            raise KelpieError(
                f"{self.frames.name}: the calibration's times are not the middles of its codes, so their "
                "widths are unknown. Make it with calibrate_tdc."
            )
        return widths

    def _rising(self, pixels: NDArray[np.int64], n_codes: int) -> NDArray[np.float64]:
        codes = np.arange(n_codes)
        if self.table is None:
            return np.maximum(codes[None] - 0.5, 0) * NOMINAL_CODE_PS
        known = min(n_codes, self.table.shape[1])
        if known == n_codes:
            return self.table[pixels, :known]
        times = np.full((len(pixels), n_codes), np.nan)
        times[:, :known] = self.table[pixels]
        if self.model == "taps":
            # The ring goes on turning, so a slower clock only adds laps.
            laps, tap = np.divmod(codes[known:] - 1, TAPS)
            first_lap = self.table[pixels, 1 : 2 + TAPS]
            times[:, known:] = first_lap[:, tap] + laps * (first_lap[:, -1:] - first_lap[:, :1])
        return times

    def notes_on(self, pixels: NDArray[np.int64]) -> list[str]:
        if self.table is None:
            return []
        dead = np.isnan(self.table[pixels]).all(axis=1)
        lacking = {"times for {}; their hits are left out": dead}
        if self.undelayed is not None:
            lacking["delay for {}, which may widen a peak"] = self.undelayed[pixels] & ~dead
        rows, cols = np.divmod(pixels, self.frames.cols.size)
        places = np.column_stack([self.frames.rows[rows], self.frames.cols[cols]])
        return list(self.notes) + [
            f"The calibration has no {what.format(first_few(list(map(tuple, places[flags].tolist()))))}."
            for what, flags in lacking.items()
            if flags.any()
        ]

    def clock_to_confirm(self, *, wrap: bool) -> tuple[float, str] | None:
        """The clock period that the result rests on, and whose it is, for `require_codes_fit_clock`."""
        if Provenance.of(self.frames.attrs).gates:  # the range of gated codes tells nothing
            return None
        if self.clock_period_s and self.model == "dense":
            return self.clock_period_s, "the clock of the dense calibration"
        return (self.clock_period_s, "its clock_period_s") if wrap and self.clock_period_s else None


def code_times(calibration: xr.Dataset | None, frames: Sensor) -> CodeTimes:
    clock_period_s = frames.settings["clock_period_s"]
    if calibration is None:
        return CodeTimes(frames, None, None, clock_period_s, {})
    calibration = as_result(calibration, "calibrate_tdc")
    model, own_clock_s = calibration.model.item(), float(calibration.clock_period_s)
    if model == "dense":
        if clock_period_s and not math.isclose(clock_period_s, own_clock_s, rel_tol=1e-3):
            raise KelpieError(
                f"{frames.name} has a clock period of {clock_period_s * 1e9:g} ns, and the dense calibration "
                f"fits {own_clock_s * 1e9:g} ns only. One of model='taps' fits any clock; use that."
            )
        clock_period_s = own_clock_s
    code_time = calibration.code_time.transpose("row", "col", "code").reset_coords(drop=True)
    if (
        not np.array_equal(code_time.code, np.arange(code_time.sizes["code"]))
        or code_time.sizes["code"] <= 1 + TAPS
    ):
        raise KelpieError("The calibration's code axis is cut. Pass it with all its codes, from 0.")
    table = code_time.reindex(row=frames.rows, col=frames.cols, copy=False).values
    parameters = {
        "calibration_id": calibration_id(calibration),
        "calibration_model": model,
        "calibration_order": calibration.order.item(),
        "clock_period_s": clock_period_s,
    } | ({"calibration_nominal": True} if _is_nominal(code_time.values) else {})
    notes = tuple(f"Calibration: {line}" for line in Provenance.of(calibration).cautions)
    undelayed = None
    if "delay" in calibration:
        delay = calibration.delay.transpose("row", "col").reset_coords(drop=True)
        undelayed = np.isnan(delay.reindex(row=frames.rows, col=frames.cols).values).ravel()
    table = table.reshape(-1, table.shape[-1])
    taps = None
    if model == "taps":
        tap_width = calibration.tap_width.transpose("row", "col", "tap").reset_coords(drop=True)
        taps = tap_width.reindex(row=frames.rows, col=frames.cols, copy=False).values.reshape(-1, TAPS)
    return CodeTimes(frames, table, model, clock_period_s, parameters, notes, undelayed, taps)


def _is_nominal(code_time: NDArray[np.float64]) -> bool:
    """Whether several pixels have times, and all the same lap. No measurement gives that."""
    laps = code_time[..., 1 + TAPS] - code_time[..., 1]
    laps = laps[np.isfinite(laps)]
    return bool(len(laps) > 1 and np.ptp(laps) < _ROUNDING_PS)


def has_measured_laps(result: xr.Dataset) -> bool:
    """Whether a result's times allow for each pixel's own lap."""
    return bool(result.calibration_id.item()) and "calibration_nominal" not in result.variables


def calibration_id(calibration: xr.Dataset) -> str:
    """Changes whenever a time of the table does."""
    times = np.ascontiguousarray(calibration.code_time.transpose("row", "col", "code"), np.float64)
    return hashlib.sha256(times.data).hexdigest()[:16]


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
