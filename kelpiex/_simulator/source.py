"""Draws when a source of light emits its photons, and where the photons of a pair land."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import SIDE

Arrivals = tuple[NDArray[np.int64], NDArray[np.float64]]  # each photon's frame, and its time in that frame


@dataclass(frozen=True)
class Source:
    """Describes how the light varies in time: steady, in pulses, in thermal bunches, or flickering."""

    pulse_period_s: float | None = None
    locked: bool = True
    pulse_delay_s: float = 0.0
    pulse_width_s: float = 0.0
    coherence_s: float = 0.0
    flicker: float = 0.0
    flicker_frames: int = 1

    @property
    def is_steady(self) -> bool:
        return not (self.pulse_period_s or self.coherence_s or self.flicker)


@dataclass(frozen=True, eq=False)
class Beam:
    """Describes the image of a crystal's near or far field.

    The sum and the difference of a pair's positions are independent Gaussians. Lengths are rms, in pixels.
    """

    far_field: bool
    width: float  # of either photon alone
    correlation_width: float
    centres: NDArray[np.float64]  # (arm, row and col)
    mask: NDArray[np.float64]  # what the first arm transmits to each flat pixel

    @property
    def sum_and_minus_widths(self) -> tuple[float, float]:
        wide = math.sqrt(4 * self.width**2 - self.correlation_width**2)
        return (self.correlation_width, wide) if self.far_field else (wide, self.correlation_width)

    def pixels(self, n: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Flat pixels (arm, pair), and -1 for a photon that misses the sensor or that the mask stops."""
        total, difference = (rng.normal(0, width, (n, 2)) for width in self.sum_and_minus_widths)
        position = self.centres[:, None] + np.array([total + difference, total - difference]) / 2
        position = np.rint(position).astype(np.int64)
        pixel = np.where(((position >= 0) & (position < SIDE)).all(axis=-1), position @ [SIDE, 1], -1)
        pixel[0, rng.random(n) >= self.mask[pixel[0]]] = -1
        return pixel


class Emission:
    """Draws the photons of some frames, which share each frame's brightness and phase of the laser.

    Time is cut into slots that cover the shutter: the laser's periods, or the coherence times.
    """

    def __init__(self, source: Source, shutter_s: float, n_frames: int, rng: np.random.Generator) -> None:
        self.source, self.shutter_s, self.rng = source, shutter_s, rng
        self.brightness = np.ones(n_frames)
        if source.flicker:
            levels = rng.gamma(source.flicker**-2, source.flicker**2, -(-n_frames // source.flicker_frames))
            self.brightness = levels.repeat(source.flicker_frames)[:n_frames]
        self.slot_s = source.pulse_period_s or source.coherence_s or shutter_s
        self.n_slots = math.ceil(shutter_s / self.slot_s * (1 - 1e-9))
        if source.pulse_period_s and source.locked:
            self.phase_s = np.full(n_frames, source.pulse_delay_s)
        else:
            self.phase_s = rng.uniform(0, self.slot_s, n_frames)
        # Slots lie on a circle. A spare one keeps a bunch from showing at both ends of the shutter.
        self.n_slots += bool(source.coherence_s and not source.pulse_period_s)

    def independent(self, per_frame: float) -> Arrivals:
        frame = self._frames(self._per_slot(per_frame))
        return self._in_slots(frame, self.rng.integers(0, self.n_slots, len(frame)))

    def thermal(self, per_frame: float) -> Arrivals:
        """A slot's photon number is geometric, which is a Poisson number of bunches of logarithmic size."""
        mean = self._per_slot(per_frame)
        frame = self._frames(np.log1p(mean))
        size = self.rng.logseries((mean / (1 + mean))[frame])
        slot = self.rng.integers(0, self.n_slots, len(frame))
        return self._in_slots(frame.repeat(size), slot.repeat(size))

    def one_at_a_time(self, per_frame: float, decay_s: float) -> Arrivals:
        """Draws a single emitter's photons: at most one a pulse, or else after two exponential waits."""
        rng = self.rng
        if self.source.pulse_period_s:
            chance = np.minimum(self._per_slot(per_frame), 1)
            # The same as a trial for each pulse, at the cost of the photons only.
            frame = self._frames(-np.log1p(-np.minimum(chance, 1 - 1e-6)))
            pulse = np.unique(frame * self.n_slots + rng.integers(0, self.n_slots, len(frame)))
            frame, time_s = self._in_slots(*np.divmod(pulse, self.n_slots))
            return frame, time_s + rng.exponential(decay_s, len(frame))
        # The emitter runs on through the frames, as if their shutters were joined.
        n_frames = len(self.brightness)
        n = int(per_frame * n_frames + 6 * math.sqrt(per_frame * n_frames) + 10)
        waits = rng.exponential(self.shutter_s / per_frame - decay_s, n) + rng.exponential(decay_s, n)
        frame, time_s = np.divmod(waits.cumsum(), self.shutter_s)
        return frame[frame < n_frames].astype(np.int64), time_s[frame < n_frames]

    def in_shutter(self, time_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """NaN outside the shutter. A time past the last slot stands for an earlier pulse's light."""
        time_s = time_s % (self.n_slots * self.slot_s)
        return np.where(time_s < self.shutter_s, time_s, np.nan)

    def _per_slot(self, per_frame: float) -> NDArray[np.float64]:
        return per_frame * self.brightness * self.slot_s / self.shutter_s

    def _frames(self, per_slot: NDArray[np.float64]) -> NDArray[np.int64]:
        return np.arange(len(per_slot)).repeat(self.rng.poisson(per_slot * self.n_slots))

    def _in_slots(self, frame: NDArray[np.int64], slot: NDArray[np.int64]) -> Arrivals:
        if self.source.pulse_period_s:
            within_s = self.rng.normal(0, self.source.pulse_width_s, len(frame))
        else:
            within_s = self.rng.uniform(0, self.slot_s, len(frame))
        return frame, self.phase_s[frame] + slot * self.slot_s + within_s
