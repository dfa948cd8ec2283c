"""Draws the photons of simulated frames, and the values that the pixels record of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import PIXELS, SATURATED, SIDE, pixels_from_codes, pixels_from_counts
from kelpiex._camera.metadata import READOUT_S
from kelpiex._camera.programs import EITHER_OF_BOTH, field_of
from kelpiex._simulator.sensor import BLINKING_FACTOR, Blinking, Sensor
from kelpiex._simulator.source import Beam, Emission, Source

_NEIGHBOURS = ((0, 1), (0, -1), (1, 0), (-1, 0))
BURST_PIXELS = 468  # as in a garbage frame of a real PF32 camera

# Each avalanche's frame * 1024 + pixel, its time, and n. The n whole pairs come first: all A, then all B.
Avalanches = tuple[NDArray[np.int64], NDArray[np.float64], int]


@dataclass(frozen=True, eq=False)
class Scene:
    """Holds all that decides what the camera records: the sensor, the settings and the light."""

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
    source: Source = field(default_factory=Source)
    decay_s: NDArray[np.float64] = field(default_factory=lambda: np.zeros(PIXELS))
    single_photons_per_frame: float = 0.0
    beam: Beam | None = None
    passing: tuple[float, float] = (1.0, 1.0)  # a photon passes its polariser; then its partner does too
    dead_time_s: float = 0.0
    afterpulsing: float = 0.0
    afterpulse_delay_s: float = 0.0
    blinking: Blinking | None = None

    def mean_counts(self) -> NDArray[np.float64]:
        """Returns the mean number of uncorrelated events that the program counts in a pixel and frame."""
        dark = self.sensor.dcr * self.shutter_s
        if self.program[0] == "S":
            return np.asarray(dark[int(self.program[1])] + self.light)
        if "S0S" not in self.program:
            return np.asarray(dark.sum(axis=0) + self.light)
        first, second = dark[0] + self.light / 2, dark[int(self.program[-1])] + self.light / 2
        if self.program in EITHER_OF_BOTH:
            return np.asarray(self.crosstalk * (first + second) + first * second)
        return np.asarray(first + second)

    def dark_counts(self) -> NDArray[np.float64]:
        return replace(self, light=0 * self.light).mean_counts()

    def record(
        self, n_frames: int, rng: np.random.Generator, bursts: Sequence[int] = ()
    ) -> tuple[NDArray[np.uint16], dict[str, Any]]:
        """Returns the 14-bit values (frame, row, col), and the true numbers of hits and recorded pairs."""
        is_plain = self.source.is_steady and self.beam is None and not self.single_photons_per_frame
        cell, time_s, n_pairs = self._steady(n_frames, rng) if is_plain else self._shaped(n_frames, rng)
        if self.blinking:
            high = self.blinking.high_cells(n_frames, rng)
            more = high.repeat(rng.poisson((BLINKING_FACTOR - 1) * self.dark_counts()[high % PIXELS]))
            cell, time_s = np.append(cell, more), np.append(time_s, rng.uniform(0, self.shutter_s, len(more)))
        cell, time_s = self._with_neighbours(cell, time_s, rng)
        if self.afterpulsing:
            cell, time_s = self._with_afterpulses(cell, time_s, n_frames, rng)
        garbage = np.array(
            [frame * PIXELS + rng.choice(PIXELS, BURST_PIXELS, replace=False) for frame in bursts], np.int64
        )
        values = np.zeros(n_frames * PIXELS, np.uint16)
        if field_of(self.program) == "photon_counts":
            if self.dead_time_s:
                cell = self._outside_dead_time(cell, time_s, n_frames)
            fired, counts = np.unique(np.append(cell, garbage), return_counts=True)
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
        for cells in garbage:
            phase = rng.uniform(0, self.clock_period_s * 1e12, 1)
            values[cells] = pixels_from_codes(self.sensor.codes(cells[:1] % PIXELS, phase, self.order))
        if garbage.size:
            is_first &= ~np.isin(cell, garbage)
            fired = np.union1d(fired, garbage)
        a, b = slice(0, n_pairs), slice(n_pairs, 2 * n_pairs)
        recorded = is_first[a] & is_first[b]
        return values.reshape(-1, SIDE, SIDE), {
            "hits": np.bincount(fired % PIXELS, minlength=PIXELS),
            "pairs_recorded": recorded.sum(),
            "pairs_across_edge": (recorded & (period[a] != period[b])).sum(),
        }

    def _outside_dead_time(
        self, cell: NDArray[np.int64], time_s: NDArray[np.float64], n_frames: int
    ) -> NDArray[np.int64]:
        """A non-paralysable counter, which runs on through the frames as if their shutters were joined."""
        frame, pixel = np.divmod(cell, PIXELS)
        along_s = pixel * (n_frames * self.shutter_s + 2 * self.dead_time_s) + frame * self.shutter_s + time_s
        order = np.argsort(along_s)
        along_s = along_s[order]
        # An avalanche after a long gap counts, and so does the first one after each dead time.
        counts = np.append(np.diff(along_s, prepend=-np.inf) > self.dead_time_s, True)
        following, latest = np.searchsorted(along_s, along_s + self.dead_time_s), np.flatnonzero(counts[:-1])
        while latest.size:
            latest = following[latest]
            latest = latest[~counts[latest]]
            counts[latest] = True
        return cell[order[counts[:-1]]]

    def _steady(self, n_frames: int, rng: np.random.Generator) -> Avalanches:
        """Draws dark counts, steady light and pairs. Reordering the draws would change a seed's files."""

        def arrivals(n: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
            return rng.integers(0, n_frames, n) * PIXELS, rng.uniform(0, self.shutter_s, n)

        emitted, partner = self.pairs_per_frame * n_frames * self.passing[0], self.passing[1]
        n_pairs = int(rng.poisson(emitted * self.efficiency**2 * partner))
        frame, time_s = arrivals(n_pairs)
        cells, times = [frame + rng.choice(spot, n_pairs) for spot in self.spots], [time_s, time_s]

        singles = self.mean_counts() * n_frames
        for spot in self.spots:
            np.add.at(singles, spot, emitted * self.efficiency * (1 - self.efficiency * partner) / len(spot))
        pixel = np.repeat(np.arange(PIXELS), rng.poisson(singles))
        frame, time_s = arrivals(len(pixel))
        return np.concatenate([*cells, frame + pixel]), np.concatenate([*times, time_s]), n_pairs

    def _shaped(self, n_frames: int, rng: np.random.Generator) -> Avalanches:
        """Draws dark counts and the light of any source."""
        emission = Emission(self.source, self.shutter_s, n_frames, rng)
        frame, time_s = emission.independent(self.pairs_per_frame)
        if self.beam:
            arms = self.beam.pixels(len(frame), rng)
        else:
            arms = np.array([rng.choice(spot, len(frame)) for spot in self.spots])
        seen = (arms >= 0) & (rng.random(arms.shape) < self.efficiency)
        if self.passing[0] < 1:
            first = rng.random(len(frame)) < self.passing[0]
            seen &= np.array([first, first == (rng.random(len(frame)) < self.passing[1])])
        whole = seen.all(axis=0) & np.isfinite(emission.in_shutter(time_s))
        parts = [(frame[whole], arm[whole], time_s[whole]) for arm in arms]
        parts += [
            (frame[kept], arm[kept], time_s[kept]) for arm, kept in zip(arms, seen & ~whole, strict=True)
        ]

        if total := self.light.sum():
            frame, time_s = (emission.thermal if self.source.coherence_s else emission.independent)(total)
            pixel = rng.choice(PIXELS, len(frame), p=self.light / total)
            parts.append((frame, pixel, time_s + rng.exponential(self.decay_s[pixel])))
        if self.single_photons_per_frame:
            frame, time_s = emission.one_at_a_time(self.single_photons_per_frame, self.decay_s[0])
            a, b = (rng.choice(spot, len(frame)) for spot in self.spots)
            parts.append((frame, np.where(rng.random(len(frame)) < 0.5, a, b), time_s))

        frame, pixel, time_s = (np.concatenate(each) for each in zip(*parts, strict=True))
        time_s = emission.in_shutter(time_s)
        is_open = np.isfinite(time_s)
        dark_cell, dark_time_s, _ = replace(self, light=0 * self.light, pairs_per_frame=0)._steady(
            n_frames, rng
        )
        cell = np.append((frame * PIXELS + pixel)[is_open], dark_cell)
        return cell, np.append(time_s[is_open], dark_time_s), int(whole.sum())

    def _with_afterpulses(
        self, cell: NDArray[np.int64], time_s: NDArray[np.float64], n_frames: int, rng: np.random.Generator
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """An afterpulse can have one too. One that comes while the shutter is closed is lost."""
        frame_s = READOUT_S + self.shutter_s * (self.shutter_s > READOUT_S)
        cells, times = [cell], [time_s]
        while len(cells[-1]):
            source = np.flatnonzero(rng.random(len(cells[-1])) < self.afterpulsing)
            delay_s = self.dead_time_s + rng.exponential(self.afterpulse_delay_s, len(source))
            later, time_s = np.divmod(times[-1][source] + delay_s, frame_s)
            cell = cells[-1][source] + later.astype(np.int64) * PIXELS
            is_seen = (time_s < self.shutter_s) & (cell < n_frames * PIXELS)
            cells.append(cell[is_seen])
            times.append(time_s[is_seen])
        return np.concatenate(cells), np.concatenate(times)

    def _with_neighbours(
        self, cell: NDArray[np.int64], time_s: NDArray[np.float64], rng: np.random.Generator
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        cells, times = [cell], [time_s]
        for down, right in _NEIGHBOURS if self.neighbour_crosstalk else ():
            source = np.flatnonzero(rng.random(len(cell)) < self.neighbour_crosstalk)
            row, col = np.divmod(cell[source] % PIXELS, SIDE)
            source = source[
                (row + down >= 0) & (row + down < SIDE) & (col + right >= 0) & (col + right < SIDE)
            ]
            cells.append(cell[source] + down * SIDE + right)
            times.append(time_s[source])
        return np.concatenate(cells), np.concatenate(times)
