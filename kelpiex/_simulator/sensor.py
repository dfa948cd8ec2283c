"""A simulated sensor, with the figures of a real one at 22 V."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import PIXELS, TAPS

MEDIAN_DCR = 117.0
HOT_FRACTION = 0.044
HOT_RANGE = (10.0, 290.0)  # times the median
_HOT_SLOPE = -0.45  # gives the real mean of 414 cps
_DCR_SPREAD = 0.5
BLINKING_FACTOR = 5
# The dark rates hold at this temperature and bias. How they change with both is invented.
REFERENCE_C, REFERENCE_V = 20.0, 22.0
_ACTIVATION_EV = (0.6, 0.05)  # mean and rms over the pixels
_BREAKDOWN_SPREAD_V = 0.1
_BOLTZMANN_EV, _ZERO_C = 8.617333e-5, 273.15

TAP_WIDTHS_PS = np.array([75.7, 82.6, 68.8, 76.4, 74.9, 74.8, 76.5, 69.5])  # for code mod 8
LAP_PS = 599.35
LAP_SPREAD = 0.0117
TAP_SCATTER_PS = 3.2


@dataclass(frozen=True, eq=False)
class Sensor:
    dcr: NDArray[np.float64]  # (spad, pixel), in 1/s
    tap_widths_ps: NDArray[np.float64]  # (pixel, code mod 8)
    delays_ps: NDArray[np.float64]  # (pixel,)

    @classmethod
    def draw(cls, seed: int, median_dcr: float, hot_fraction: float, delay_rms_s: float) -> "Sensor":
        rng = np.random.default_rng([seed, 0])
        shape = (4, PIXELS)
        # The hot pixels lift the median by this much, so the others start below it.
        ordinary = rng.lognormal(-1.31 * hot_fraction * _DCR_SPREAD, _DCR_SPREAD, shape)
        low, high = np.power(HOT_RANGE, _HOT_SLOPE)
        hot = rng.uniform(high, low, shape) ** (1 / _HOT_SLOPE)
        dcr = median_dcr * np.where(rng.random(shape) < hot_fraction, hot, ordinary)

        widths = TAP_WIDTHS_PS + rng.normal(0, TAP_SCATTER_PS, (PIXELS, TAPS))
        laps = LAP_PS * rng.normal(1, LAP_SPREAD, (PIXELS, 1))
        widths *= laps / widths.sum(axis=1, keepdims=True)
        return cls(dcr, widths, delay_rms_s * 1e12 * rng.standard_normal(PIXELS))

    def at(
        self, seed: int, temperature_c: float | None, bias_v: float | None, breakdown_v: float | None
    ) -> tuple["Sensor", dict[str, tuple[NDArray[np.float64], str]]]:
        """The sensor at another temperature and bias, and the pixels' properties behind that, with units."""
        rng, dcr, truth = np.random.default_rng([seed, 22]), self.dcr, {}
        energy, offset_v = rng.normal(*_ACTIVATION_EV, PIXELS), rng.normal(0, _BREAKDOWN_SPREAD_V, PIXELS)
        if temperature_c is not None:
            cooling = 1 / (temperature_c + _ZERO_C) - 1 / (REFERENCE_C + _ZERO_C)
            dcr, truth["activation_energy"] = dcr * np.exp(-energy / _BOLTZMANN_EV * cooling), (energy, "eV")
        if bias_v is not None and breakdown_v is not None:
            own_v = breakdown_v + offset_v
            dcr = dcr * np.maximum(bias_v - own_v, 0) / (REFERENCE_V - own_v)
            truth["breakdown_voltage"] = own_v, "V"
        return replace(self, dcr=dcr), truth

    def codes(
        self, pixel: NDArray[np.integer], phase_ps: NDArray[np.float64], order: str
    ) -> NDArray[np.int64]:
        """Returns the TDC code that a pixel gives to each phase within the clock period."""
        in_time_order = np.array([4, 3, 2, 1, 8, 7, 6, 5] if order == "linear" else [1, 2, 3, 4, 5, 6, 7, 8])
        ends = np.cumsum(self.tap_widths_ps[:, in_time_order % TAPS], axis=1)
        laps, rest = np.divmod(phase_ps, ends[pixel, -1])
        tap = sum(rest >= ends[pixel, k] for k in range(TAPS - 1))
        return np.asarray(laps.astype(np.int64) * TAPS + in_time_order[tap])


@dataclass(frozen=True, eq=False)
class Blinking:
    """Pixels whose dark rate jumps to `BLINKING_FACTOR` times its value and back, at random times."""

    pixels: NDArray[np.int64]
    dwell_frames: float
    is_high: NDArray[np.bool_]  # it changes, so that each stretch of frames goes on from the last

    def high_cells(self, n_frames: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Returns frame * 1024 + pixel wherever a pixel is at its high rate in the next frames."""
        jumps = rng.random((n_frames, len(self.pixels))) < 1 / self.dwell_frames
        is_high = np.logical_xor.accumulate(jumps) ^ self.is_high
        self.is_high[:] = is_high[-1]
        frame, which = np.nonzero(is_high)
        return np.asarray(frame * PIXELS + self.pixels[which])
