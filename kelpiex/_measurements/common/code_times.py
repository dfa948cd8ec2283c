"""The time of each code of each pixel, with or without a calibration."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, NOMINAL_CODE_PS, TAPS
from kelpiex._physics.tdc import in_time_order
from kelpiex._schema.labelled import as_result, cautions_of
from kelpiex._util.errors import KelpieError, first_few
from kelpiex._util.limits import seconds

GATED = "gated"  # the attribute that states a run's gates, after which the range of its codes tells nothing
UNCALIBRATED = "Without a calibration each code is 74.9 ps, so pixels disagree by about 1 % of the time."
_ROUNDING_PS = 1.0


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

    @property
    def calibrated(self) -> bool:
        return self.table is not None

    @property
    def unit_ps(self) -> float:
        return 1.0 if self.calibrated else NOMINAL_CODE_PS

    def of(self, pixels: NDArray[np.int64], n_codes: int = MAX_CODE + 1) -> NDArray[np.float64]:
        """Times (pixel, code) from code 0, NaN where there is none. Uncalibrated, one row serves all."""
        codes = np.arange(n_codes)
        if self.table is None:
            return codes[None].astype(np.float64)
        known = self.table[pixels, : len(codes)]
        times = np.full((len(pixels), len(codes)), np.nan)
        times[:, : known.shape[1]] = known
        if self.model == "taps":
            # The ring goes on turning, so a slower clock only adds laps.
            laps, tap = np.divmod(codes[known.shape[1] :] - 1, TAPS)
            first_lap = self.table[pixels, 1 : 2 + TAPS]
            times[:, known.shape[1] :] = first_lap[:, tap] + laps * (first_lap[:, -1:] - first_lap[:, :1])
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
        if GATED in self.frames.attrs:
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
    }
    notes = tuple(f"Calibration: {line}" for line in cautions_of(calibration))
    undelayed = None
    if "delay" in calibration:
        delay = calibration.delay.transpose("row", "col").reset_coords(drop=True)
        undelayed = np.isnan(delay.reindex(row=frames.rows, col=frames.cols).values).ravel()
    table = table.reshape(-1, table.shape[-1])
    return CodeTimes(frames, table, model, clock_period_s, parameters, notes, undelayed)


def calibration_id(calibration: xr.Dataset) -> str:
    """Changes whenever a time of the table does."""
    times = np.ascontiguousarray(calibration.code_time.transpose("row", "col", "code"), np.float64)
    return hashlib.sha256(times.data).hexdigest()[:16]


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
