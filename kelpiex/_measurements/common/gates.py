"""Gates, which keep only the photons of one stretch of each period, and the corrections after one."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy import uint64
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE, NOMINAL_CODE_PS, PIXELS
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._dataset.filters import filtered
from kelpiex._engine.frames import Frames, frames_of
from kelpiex._measurements.calibration.code_histogram import CodeSum, last_code, reached_codes
from kelpiex._measurements.common.code_times import UNCALIBRATED, code_times, folding_period_s
from kelpiex._physics.timing.pile_up import Exposure, passes, whole_and_rest
from kelpiex._schema.provenance import Provenance
from kelpiex._tiles.hits import Hits
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import seconds

GATE_IS_LOST = (
    "The gated frames were loaded or changed, so the photons that hid others are unknown. "
    "Gate the lazy run, and analyse it as it is."
)


def gate(
    ds: xr.Dataset,
    start_s: float,
    stop_s: float,
    *,
    calibration: xr.Dataset | None = None,
    period_s: float | None = None,
) -> xr.Dataset:
    """Keep the photons that arrive from `start_s` to `stop_s` in each period, and no others.

    The times are those of `events` and `arrival_histogram`, modulo the period. A code is kept if its middle
    lies in the gate. Frames and shutter stay as they are, so a rate is that of the gated photons over the
    whole live time. In a shutter of at most one clock period, only the laser's whole periods are kept, so
    that every gate is open equally often.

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
    pixels = np.arange(frames.masked.size)
    time_ps = times.centres_ps(pixels, last_code(times.clock_period_s) + 1)
    since_ps = time_ps - start_s * 1e12
    if period_s:
        since_ps -= period_s * 1e12 * np.floor(since_ps / (period_s * 1e12))
        when += f" of every {period_s * 1e9:.9g} ns"
    inside = (since_ps >= 0) & (since_ps < (stop_s - start_s) * 1e12)
    shutter_s, openings = times.exposure.shutter_s, 1.0
    if period_s and shutter_s:
        whole, rest = whole_and_rest(shutter_s / period_s)
        if whole and rest and shutter_s <= (times.clock_period_s or 0) * (1 + 1e-6):
            inside &= time_ps < whole * period_s * 1e12
            when += f" in the shutter's {whole} whole periods"
            openings = whole / (whole + rest)
        elif whole and rest:
            openings = float(passes(start_s / period_s, stop_s / period_s, whole + rest)) / (whole + rest)
    if not inside[:, 1:].any():
        raise KelpieError(f"{frames.name}: no code lies in the gate {when}. Widen it, or check its times.")
    bits = np.zeros((MAX_CODE // 8 + 1, PIXELS), np.uint8)
    packed = np.packbits(inside, 1, "little").T
    bits[: len(packed), frames.sensor_pixels() if times.calibrated else slice(None)] = packed
    how = f"calibration {times.parameters['calibration_id']}" if times.calibrated else "nominal codes"
    by = _Gate(bits, f"Only the hits {when} are kept, by {how}.", times.exposure.order, openings)
    gated = filtered(frames.ds, frames.field, by)
    record = Provenance.of(gated).noting(*(times.notes_on(pixels) if times.calibrated else [UNCALIBRATED]))
    record = replace(record.using(calibration=calibration), gates=(*record.gates, by.description))
    return gated.assign_attrs(record.attrs(gated.attrs))


@dataclass(frozen=True, eq=False)
class _Gate:
    bits: NDArray[np.uint8]  # (code // 8, pixel): a bit for each code keeps the table in the cache
    description: str
    order: str  # of the codes in time
    openings: float  # how often it is open in a shutter, over the average of all phases
    drops_frames = False

    def keep(self, hits: Hits) -> NDArray[np.bool_]:
        return _look_up(self.bits.ravel(), hits.pixel, hits.value)


@kernel
def _look_up(bits: Array, pixel: Array, code: Array) -> Array:
    kept = np.empty(len(code), np.bool_)
    for hit in range(len(code)):
        kept[hit] = (bits[uint64((code[hit] >> 3) * PIXELS + pixel[hit])] >> (code[hit] & 7)) & 1
    return kept


@dataclass(frozen=True, eq=False)
class GateCorrection:
    """What it takes to correct the hits in a run's gates. A gate removes photons, but not their dead time."""

    exposure: Exposure
    bits: NDArray[np.uint8] | None  # (code // 8, position), of all gates together; None if they are unknown
    openings: float
    sum = CodeSum(ungated=True)

    def kept(self, n_codes: int) -> NDArray[np.bool_]:
        """Whether the gates keep a hit, as (code, position)."""
        assert self.bits is not None
        bits = self.bits[: math.ceil(n_codes / 8)]
        return np.unpackbits(bits, axis=0, count=n_codes, bitorder="little").view(bool)

    def live_share(self, totals: xr.Dataset, wanted: Any = slice(None)) -> NDArray[np.float64]:
        """Each pixel's gated hits over the photons that came in the gates, from the totals of `sum`.

        It holds the photons that an earlier one hid, and a shutter in which the gate is open more or less
        often than other phases. It is NaN where they cannot be known, and outside the `wanted` positions.
        """
        shares = np.full(totals.n_frames.shape, np.nan)
        if self.bits is None:
            return shares
        codes, n_frames = reached_codes(totals)[:, wanted], totals.n_frames.values.ravel()[wanted]
        fired, gated = codes.sum(axis=0), codes * self.kept(len(codes))[:, wanted]
        chance = self.exposure.survival(codes, fired, n_frames)
        photons = np.divide(gated, chance, out=np.zeros(chance.shape), where=gated > 0).sum(axis=0)
        share = np.divide(gated.sum(axis=0), photons, out=np.ones(len(photons)), where=photons > 0)
        is_known = self.exposure.is_correctable(fired, n_frames)
        shares.flat[wanted] = np.where(is_known, share * self.openings, np.nan)
        return shares

    def over_time(self, totals: xr.Dataset, wanted: Any, middles_ps: NDArray[np.float64]) -> Any:
        """The photons that came before the gate, as `in_nominal_codes`. The totals are those of `sum`."""
        codes, n_frames = reached_codes(totals)[:, wanted], totals.n_frames.values.ravel()[wanted]
        chance = self.exposure.survival(codes, codes.sum(axis=0), n_frames)
        photons = np.zeros((middles_ps.shape[1], len(wanted)))
        photons[: len(codes)] = (codes / chance.clip(1e-9))[: len(photons)]
        return in_nominal_codes(photons.T, middles_ps)


def in_nominal_codes(values: NDArray[Any], middles_ps: NDArray[np.float64], *, add: bool = True) -> Any:
    """Shares out (pixel, code from 0) over bins of 74.9 ps, by each code's time since the ring started.

    One row of times stands for nominal codes. Without `add`, a bin gets the mean of its codes' values.
    """
    if len(middles_ps) < len(values):
        return values[:, 1:].astype(np.float64)
    binned, edges = np.zeros((len(values), values.shape[1] - 1)), np.arange(values.shape[1])
    for row, own, middles in zip(binned, values[:, 1:], middles_ps[:, 1:] / NOMINAL_CODE_PS, strict=True):
        if len(codes := np.argsort(middles, kind="stable")[: np.isfinite(middles).sum()]):
            ends = np.concatenate(
                [[0], (middles[codes[1:]] + middles[codes[:-1]]) / 2, middles[codes[-1:]] + 0.5]
            )
            sums = np.append(0, np.cumsum(own[codes] * (1 if add else np.diff(ends))))
            row[:] = np.diff(np.interp(edges, ends, sums))
    return binned


def gate_correction(frames: Frames) -> GateCorrection | None:
    """None for a run without a gate."""
    gates = [each for each in frames.reading.grid.filters if isinstance(each, _Gate)]
    if not gates and not Provenance.of(frames.attrs).gates:
        return None
    exposure = code_times(None, frames).exposure
    if not gates:
        return GateCorrection(exposure, None, 1.0)
    bits: Any = np.bitwise_and.reduce([each.bits for each in gates])
    # Of several gates, the one whose openings differ most from the average decides.
    openings = max((each.openings for each in gates), key=lambda share: abs(share - 1))
    return GateCorrection(exposure._replace(order=gates[0].order), bits[:, frames.sensor_pixels()], openings)
