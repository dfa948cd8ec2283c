"""A run that keeps only the photons of one stretch of each period."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from numpy import uint64
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, PIXELS
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._dataset.filters import filtered
from kelpiex._engine.frames import frames_of
from kelpiex._measurements.calibration.code_histogram import last_code
from kelpiex._measurements.common.code_times import (
    GATED,
    UNCALIBRATED,
    centres_ps,
    code_times,
    folding_period_s,
)
from kelpiex._schema.labelled import notes_with
from kelpiex._schema.provenance import built_on
from kelpiex._tiles.hits import Hits
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import seconds


def gate(
    ds: xr.Dataset,
    start_s: float,
    stop_s: float,
    *,
    calibration: xr.Dataset | None = None,
    period_s: float | None = None,
) -> xr.Dataset:
    """Keep the photons that arrive from `start_s` to `stop_s` in each period, and no others.

    The times are those of `arrival_histogram`. A code is kept if its middle lies in the gate. Frames
    and shutter stay as they are, so a rate is that of the gated photons over the whole live time.

    Args:
        ds: A run of a timestamp program.
        start_s: When the gate opens. With a period it may be negative, for a gate across the period's edge.
        stop_s: When it closes.
        calibration: A TDC calibration. Without one, each code is 74.9 ps.
        period_s: A laser's period, for a gate after each of its pulses. It must divide the clock period.

    Returns:
        The lazy run, in which the other hits are 0. Analyses keep their compiled path, and their results
        state the gate in `notes`.

    Examples:
        >>> laser = {"light": 0.02, "pulse_period_s": 100e-9, "pulse_delay_s": 20e-9}
        >>> truth = kx.simulate("gated", nframes=200, tail=False, median_dcr=0, **laser)
        >>> run = kx.open_run("gated", clock_period_s=100e-9)
        >>> pulse, between = kx.gate(run, 17e-9, 23e-9), kx.gate(run, 30e-9, 90e-9)
        >>> [float(kx.hitmap(each).hits.sum() / truth.hits.sum()) for each in (pulse, between)]
        [1.0, 0.0]
    """
    frames = frames_of(ds)
    frames.require_timestamps("a gate")
    times = code_times(calibration, frames)
    start_s, stop_s = seconds("start_s", start_s, -1e-3, 1e-3), seconds("stop_s", stop_s, -1e-3, 1e-3)
    period_s = folding_period_s(period_s, times)
    when = f"from {start_s * 1e9:.9g} ns to {stop_s * 1e9:.9g} ns"
    if stop_s <= start_s:
        raise KelpieError(
            f"{frames.name}: the gate {when} is empty. Give a stop_s after start_s; "
            "across the period's edge, start_s is negative."
        )
    if period_s and (max(start_s, -stop_s) >= period_s or stop_s - start_s > period_s * (1 + 1e-9)):
        raise KelpieError(
            f"{frames.name}: the gate {when} does not fit the period of {period_s * 1e9:g} ns. "
            "Give times within one period, in seconds."
        )
    since_ps = centres_ps(times, last_code(times.clock_period_s) + 1) - start_s * 1e12
    if period_s:
        since_ps -= period_s * 1e12 * np.floor(since_ps / (period_s * 1e12))
        when += f" of every {period_s * 1e9:.9g} ns"
    inside = (since_ps >= 0) & (since_ps < (stop_s - start_s) * 1e12)
    if not inside[:, 1:].any():
        raise KelpieError(f"{frames.name}: no code lies in the gate {when}. Widen it, or check its times.")
    bits = np.zeros((MAX_CODE // 8 + 1, PIXELS), np.uint8)
    packed = np.packbits(inside, 1, "little").T
    bits[: len(packed), frames.sensor_pixels() if times.calibrated else slice(None)] = packed
    how = f"calibration {times.parameters['calibration_id']}" if times.calibrated else "nominal codes"
    by = _Gate(bits, f"Only the hits {when} are kept, by {how}.")
    gated = filtered(frames.ds, frames.field, by)
    notes = times.notes_on(np.arange(len(inside))) if times.calibrated else [UNCALIBRATED]
    attrs = {
        GATED: f"{gated.attrs.get(GATED, '')} {by.description}".strip(),
        "notes": notes_with(gated, *notes),
    }
    return gated.assign_attrs(built_on(gated, calibration=calibration) | attrs)


@dataclass(frozen=True, eq=False)
class _Gate:
    bits: NDArray[np.uint8]  # (code // 8, pixel): a bit for each code keeps the table in the cache
    description: str
    drops_frames = False

    def keep(self, hits: Hits) -> NDArray[np.bool_]:
        return _look_up(self.bits.ravel(), hits.pixel, hits.value)


@kernel
def _look_up(bits: Array, pixel: Array, code: Array) -> Array:
    kept = np.empty(len(code), np.bool_)
    for hit in range(len(code)):
        kept[hit] = (bits[uint64((code[hit] >> 3) * PIXELS + pixel[hit])] >> (code[hit] & 7)) & 1
    return kept
