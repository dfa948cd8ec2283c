"""The photons of simulated frames, and the values that the pixels record of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._raw.frame import PIXELS, SATURATED, SIDE, pixels_from_codes, pixels_from_counts
from kelpiex._raw.programs import EITHER_OF_BOTH, field_of
from kelpiex._simulator.sensor import Sensor

_NEIGHBOURS = ((0, 1), (0, -1), (1, 0), (-1, 0))


@dataclass(frozen=True, eq=False)
class Scene:
    sensor: Sensor
    program: str
    shutter_s: float
    clock_period_s: float
    light: NDArray[np.float64]  # uncorrelated photons a frame in each pixel
    pairs_per_frame: float
    spots: tuple[NDArray[np.int64], NDArray[np.int64]]  # flat pixels
    efficiency: float
    jitter_s: float
    crosstalk: float
    neighbour_crosstalk: float
    order: str

    def mean_counts(self) -> NDArray[np.float64]:
        """Uncorrelated events a frame that the program counts in each pixel."""
        dark = self.sensor.dcr * self.shutter_s
        if self.program[0] == "S":
            return np.asarray(dark[int(self.program[1])] + self.light)
        if "S0S" not in self.program:
            return np.asarray(dark.sum(axis=0) + self.light)
        first, second = dark[0] + self.light / 2, dark[int(self.program[-1])] + self.light / 2
        if self.program in EITHER_OF_BOTH:
            return np.asarray(self.crosstalk * (first + second) + first * second)
        return np.asarray(first + second)

    def record(self, n_frames: int, rng: np.random.Generator) -> tuple[NDArray[np.uint16], dict[str, Any]]:
        """14-bit values (frame, row, col), and their truth: `hits` and the pairs that were recorded."""
        cell, time_s, n_pairs = self._photons(n_frames, rng)
        values = np.zeros(n_frames * PIXELS, np.uint16)
        if field_of(self.program) == "photon_counts":
            fired, counts = np.unique(cell, return_counts=True)
            values[fired] = pixels_from_counts(counts)
            hits = np.bincount(fired % PIXELS, np.minimum(counts, SATURATED), PIXELS).astype(np.int64)
            return values.reshape(-1, SIDE, SIDE), {"hits": hits, "pairs_recorded": 0, "pairs_across_edge": 0}

        in_time_order = np.argsort(time_s)
        fired, earliest = np.unique(cell[in_time_order], return_index=True)
        first = in_time_order[earliest]
        seen_ps = (
            time_s * 1e12
            + self.sensor.delays_ps[cell % PIXELS]
            + rng.normal(0, self.jitter_s * 1e12, len(cell))
        )
        period, phase_ps = np.divmod(seen_ps, self.clock_period_s * 1e12)
        values[fired] = pixels_from_codes(self.sensor.codes(fired % PIXELS, phase_ps[first], self.order))

        is_first = np.zeros(len(cell), bool)
        is_first[first] = True
        a, b = slice(0, n_pairs), slice(n_pairs, 2 * n_pairs)
        recorded = is_first[a] & is_first[b]
        return values.reshape(-1, SIDE, SIDE), {
            "hits": np.bincount(fired % PIXELS, minlength=PIXELS),
            "pairs_recorded": recorded.sum(),
            "pairs_across_edge": (recorded & (period[a] != period[b])).sum(),
        }

    def _photons(
        self, n_frames: int, rng: np.random.Generator
    ) -> tuple[NDArray[np.int64], NDArray[np.float64], int]:
        """Each avalanche's frame * 1024 + pixel and time. The whole pairs come first: all A, then all B."""

        def arrivals(n: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
            return rng.integers(0, n_frames, n) * PIXELS, rng.uniform(0, self.shutter_s, n)

        emitted = self.pairs_per_frame * n_frames
        n_pairs = int(rng.poisson(emitted * self.efficiency**2))
        frame, time_s = arrivals(n_pairs)
        cells, times = [frame + rng.choice(spot, n_pairs) for spot in self.spots], [time_s, time_s]

        singles = self.mean_counts() * n_frames
        for spot in self.spots:
            np.add.at(singles, spot, emitted * self.efficiency * (1 - self.efficiency) / len(spot))
        pixel = np.repeat(np.arange(PIXELS), rng.poisson(singles))
        frame, time_s = arrivals(len(pixel))
        cell, time_s = np.concatenate([*cells, frame + pixel]), np.concatenate([*times, time_s])

        cells, times = [cell], [time_s]
        for down, right in _NEIGHBOURS if self.neighbour_crosstalk else ():
            source = np.flatnonzero(rng.random(len(cell)) < self.neighbour_crosstalk)
            row, col = np.divmod(cell[source] % PIXELS, SIDE)
            source = source[
                (row + down >= 0) & (row + down < SIDE) & (col + right >= 0) & (col + right < SIDE)
            ]
            cells.append(cell[source] + down * SIDE + right)
            times.append(time_s[source])
        return np.concatenate(cells), np.concatenate(times), n_pairs
