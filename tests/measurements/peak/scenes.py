"""A source of photon pairs under any mix of conditions. Its photons and truth share no code with kelpiex."""

from dataclasses import dataclass, field, replace

import numpy as np
import xarray as xr

import kelpiex as kx
from tests.support.photons import Flickering, Pulsed, Recording, Steady

CODE_PS, SHAPE = 74.9, (2, 6)
A = ((0, 0), (0, 1), (1, 0), (1, 1))
B = ((0, 4), (0, 5), (1, 4), (1, 5))
B_BESIDE_A = ((0, 2), (0, 3), (1, 2), (1, 3))
TAIL_PS = 1000


class UnequalPulses(Flickering):
    """One pulse in each period of 100 ns, with an energy that changes from frame to frame."""

    def emit(self, rng, mean, n_frames, shutter_s):
        frame, time = super().emit(rng, mean, n_frames, shutter_s)
        return frame, time // 100e-9 * 100e-9 + 5e-9


@dataclass(frozen=True)
class Scene:
    """Times are in ps, and amounts of light are a frame's."""

    light: object = field(default_factory=Steady)
    pairs: float = 1.0
    efficiency: tuple = (0.3, 0.4)
    dark: float = 0.0  # in each pixel
    jitter: float = 150
    tails: float = 0.0  # the share of photons that come late by an exponential
    delay: float = 0.0  # of arm B, on the way to the camera
    pixel_delays: float = 0.0  # their range, likewise
    crosstalk: float = 0.0  # to each of the four neighbours
    b: tuple = B
    masked: tuple = ()
    gate: tuple | None = None  # in each clock period
    period: float = 100e3
    periods: float = 8
    clock_is_stated: bool = True
    n_frames: int = 20_000

    @classmethod
    def draw(cls, seed):
        rng = np.random.default_rng([seed, 0])

        def one_of(*choices):
            return choices[rng.integers(len(choices))]

        light = one_of(Steady(), Steady(), Flickering(0.4), Pulsed(25e-9), Pulsed(12.5e-9, locked=False))
        scene = cls(
            light=light,
            pairs=one_of(0.2, 1, 3),
            dark=one_of(0.001, 0.03),
            jitter=one_of(60, 200, 500),
            tails=one_of(0, 0.2),
            crosstalk=one_of(0, 0.01),
            b=one_of(B, B, B_BESIDE_A),
            masked=one_of((), (), ((0, 0),)),
            periods=one_of(1, 2, 8, 80),
        )
        return replace(
            scene,
            **one_of(
                {},
                {"delay": one_of(-17e3, 5e3, 40e3)},
                {"pixel_delays": 12e3, "crosstalk": 0},
                {"gate": one_of((0, 50e3), (50e3, 95e3)), "n_frames": 8192},
            ),
        )

    def record(self, seed=0):
        """The run, ungated and unmasked, and the truth with gate and mask."""
        rng, shutter = np.random.default_rng([seed, 1]), self.period * self.periods
        # The source shines before the shutter opens and after it closes.
        before = self.period * (1 + abs(self.delay) // self.period)
        longer = shutter + 2 * before
        frame, born = self.light.emit(rng, self.pairs * longer / shutter, self.n_frames, longer * 1e-12)
        own_delay = self.pixel_delays * (rng.permutation(12) / 11 - 0.5)
        columns = []
        for group, chance, delay in zip((A, self.b), self.efficiency, (0, self.delay), strict=True):
            pair = np.flatnonzero(rng.random(len(frame)) < chance)
            pixel = rng.choice([6 * row + col for row, col in group], len(pair))
            time = 1e12 * born[pair] - before + delay + own_delay[pixel] + self._lateness(rng, len(pair))
            columns.append((frame[pair], pixel, time, pair))
        # In whole clock periods, so that the rates in a gate are those of an endless shutter.
        span = np.ceil(self.periods) * self.period
        emitted = np.hstack(columns)
        since = 1e12 * born[emitted[3].astype(int)] - before
        emitted = self._kept(emitted[:, (since >= 0) & (since < span)])
        n_dark = rng.poisson(12 * self.dark * self.n_frames)
        darks = (
            rng.integers(0, self.n_frames, n_dark),
            rng.integers(0, 12, n_dark),
            rng.random(n_dark) * shutter,
        )
        photons = np.hstack([*columns, (*darks, np.full(n_dark, -1))])
        photons = photons[:, (photons[2] >= 0) & (photons[2] < shutter)]
        hits = _first(photons)
        for down, right in ((0, 1), (0, -1), (1, 0), (-1, 0)):
            row, col = hits[1] // 6 + down, hits[1] % 6 + right
            fired = (row >= 0) & (row < 2) & (col >= 0) & (col < 6) & (rng.random(len(row)) < self.crosstalk)
            time = hits[2] + abs(rng.normal(0, 60, len(row)))
            copies = np.array([hits[0], 6 * row + col, time, np.full(len(row), -1)])
            photons = np.hstack([photons, copies[:, fired & (time < shutter)]])
        hits = _first(photons)

        codes = np.zeros((12, self.n_frames), np.int16)
        codes[hits[1].astype(int), hits[0].astype(int)] = hits[2] % self.period // CODE_PS + 1
        coords = {"row": np.arange(2), "col": np.arange(6), "program": "ORT", "shutter_s": shutter * 1e-12}
        coords |= {
            "file_id": ("frame", np.zeros(self.n_frames, int)),
            "frame_in_file": ("frame", np.arange(self.n_frames)),
        }
        if self.clock_is_stated:
            coords["clock_period_s"] = self.period * 1e-12
        run = xr.Dataset({"time_series": (("row", "col", "frame"), codes.reshape(*SHAPE, -1))}, coords)
        return run, self._truth(emitted, shutter / span, self._kept(hits), shutter * 1e-12)

    def opened(self, run, folder):
        """With the mask and the gate. The hits before a gate are known only of files."""
        if self.gate:
            Recording(run, *[None] * 8).write(folder)
            clock_s = self.period * 1e-12 if self.clock_is_stated else None
            run = kx.open_run(folder, clock_period_s=clock_s).isel(row=slice(2), col=slice(6))
            run = kx.gate(run, *(1e-12 * each for each in self.gate))
        return kx.mask_pixels(run, self.masked) if self.masked else run

    def _lateness(self, rng, n):
        return rng.normal(0, self.jitter, n) + (rng.random(n) < self.tails) * rng.exponential(TAIL_PS, n)

    def _kept(self, hits):
        kept = (hits[3] >= 0) & ~np.isin(hits[1], [6 * row + col for row, col in self.masked])
        if self.gate:
            kept &= (hits[2] % self.period >= self.gate[0]) & (hits[2] % self.period < self.gate[1])
        return hits[:, kept]

    def _truth(self, photons, share, hits, shutter_s):
        chances = [
            each * np.mean([pixel not in self.masked for pixel in group])
            for each, group in zip(self.efficiency, (A, self.b), strict=True)
        ]
        n_pairs, n_a = self.pairs * np.prod(chances), self.pairs * chances[0]
        if self.gate:
            in_a = np.isin(photons[1], [6 * row + col for row, col in A])
            n_pairs, n_a = share * np.array([_n_pairs(photons), in_a.sum()]) / self.n_frames
        return {
            "n_coincidences": _n_pairs(hits),
            "n_coincidences_corrected": n_pairs * self.n_frames,
            "pair_rate": n_pairs / shutter_s,
            "singles_a": n_a / shutter_s,
            "efficiency_a": chances[0],
            "efficiency_b": chances[1],
            "fwhm": self._fwhm(),
        }

    def _fwhm(self):
        step = 2.0
        x = np.arange(-3000, 3001) * step
        tail = (x >= 0) * np.exp(-abs(x) / TAIL_PS)
        late = (1 - self.tails) * (x == 0) + self.tails * tail / tail.sum()
        core = np.exp(-(x**2) / (4 * self.jitter**2 + CODE_PS**2 / 6))
        shape = np.convolve(np.convolve(late, late[::-1], "same"), core, "same")
        return step * (shape >= shape.max() / 2).sum()


def _n_pairs(hits):
    return int((np.bincount(hits[3].astype(int)) == 2).sum())


def _first(photons):
    """Each pixel's first of a frame. The rows are frame, pixel, time and the number of the pair."""
    photons = photons[:, np.argsort(photons[2])]
    return photons[:, np.unique(12 * photons[0] + photons[1], return_index=True)[1]]
