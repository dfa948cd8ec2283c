"""What a gate and a delay together take from the pairs, from the photons' times before the gate."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from kelpiex._camera.frame import NOMINAL_CODE_PS, SIDE
from kelpiex._measurements.peak.delay import Delay
from kelpiex._measurements.peak.histogram import PairSet
from kelpiex._physics.peak.accidentals import Floats
from kelpiex._physics.peak.gate_overlap import Arm, Overlap, frequencies, later, response, times_exposed

# Of what the peak's width takes at the gate's edges. The gate hides its true width and its tails.
_WIDTH_ERROR = 0.3


@dataclass(frozen=True, eq=False)
class GatedPairs:
    pairs: PairSet
    delay: Delay
    fit: dict[str, Any]  # the variables of `fit_peak`, which give the peak's shape

    @staticmethod
    def can_tell(pairs: PairSet) -> bool:
        timebase = pairs.timebase
        return bool("ungated_photons" in pairs.result and timebase.period_ps > 0 and timebase.shutter_ps > 0)

    @cached_property
    def _n_bins(self) -> int:
        return int(fft.next_fast_len(round(self.pairs.timebase.period_ps / NOMINAL_CODE_PS), real=True))

    @property
    def _bin_ps(self) -> float:
        return self.pairs.timebase.period_ps / self._n_bins

    @property
    def _shutter(self) -> float:
        return self.pairs.timebase.shutter_ps / self._bin_ps

    @property
    def _openings(self) -> float:
        return float(self.pairs.result["gate_openings"])

    @cached_property
    def _pixels(self) -> list[NDArray[np.intp]]:
        """Where each pair's pixel of A, and of B, lies along `gate_pixel`."""
        stored, along = self.pairs.result.variables["gate_pixel"].values, self.pairs.along_pairs
        order = np.argsort(stored)
        numbers = (SIDE * along(f"row_{arm}") + along(f"col_{arm}") for arm in "ab")
        return [order[np.searchsorted(stored, each, sorter=order)] for each in numbers]

    @cached_property
    def _blocks(self) -> list[NDArray[np.intp]]:
        """The sets of pairs in which every A is paired with every B."""
        pairs = np.arange(len(self.pairs.pairs))
        is_whole = np.prod([len(np.unique(each)) for each in self._pixels]) == len(pairs)
        return [pairs] if is_whole else list(pairs[:, None])

    def _over_period(self, name: str, pixel: int, n_periods: int) -> Floats:
        values = self.pairs.result.variables[name].values[pixel]
        edges = np.arange(n_periods * self._n_bins + 1) * self._bin_ps / NOMINAL_CODE_PS
        sums = np.diff(np.interp(edges, np.arange(len(values) + 1), np.append(0, values.cumsum())))
        sums = sums.reshape(n_periods, -1).sum(axis=0)
        return np.asarray(sums[::-1] if self.pairs.result.get("time_reversed", False) else sums)

    def _arm(self, block: NDArray[np.intp], arm: int, dark: Floats) -> Arm:
        """The sum of its pixels, each without its own delay. `dark` is a frame's counts in the gate."""
        pixels, first, number = np.unique(self._pixels[arm][block], return_index=True, return_inverse=True)
        delays, n_frames = self.delay.differences[block], self.pairs.n_frames[block]
        late = (2 * arm - 1) * np.bincount(number, delays - delays.mean()) / np.bincount(number)
        exposed, total = times_exposed(self._n_bins, self._shutter), np.zeros((3, self._n_bins))
        light = 0.0
        for pixel, pair, by_ps in zip(pixels, first, late, strict=True):
            # The codes of a fast ring run past the period's end.
            photons = self._over_period("ungated_photons", pixel, 2) * n_frames.max() / n_frames[pair]
            is_open = self._over_period("gate_open", pixel, 1) * NOMINAL_CODE_PS / self._bin_ps
            in_gate = dark[block][pair] * n_frames.max() * self._openings
            lit = photons - in_gate * exposed / max(exposed @ is_open, 1e-9)
            light += (weight := max(lit.sum(), 1e-9))
            total += [
                later(each, -by_ps / self._bin_ps) for each in (photons, lit * is_open, weight * is_open)
            ]
        return Arm(total[0], total[1], total[2] / light)

    def _in_bins(self, name: str) -> float:
        return float(np.nan_to_num(self.fit.get(name, 0)) / self._bin_ps)

    def _response(self, sigma: float) -> Floats:
        square = frequencies(self._n_bins) ** 2
        tail, wide = (self._in_bins(name) ** 2 * square for name in ("tail", "sigma_wide"))
        in_tails, in_wide = (self.fit.get(name, 0) for name in ("tail_share", "wide_share"))
        core = np.exp(-(sigma**2) * square / 2) * (1 - in_wide - in_tails * tail / (1 + tail))
        return response(self._n_bins, core + in_wide * np.exp(-wide / 2))

    def _overlap(self, block: NDArray[np.intp], dark: list[Floats]) -> Overlap:
        """Seen from B, with the peak as it was fitted."""
        a, b = (self._arm(block, arm, dark[arm]) for arm in range(2))
        delay, at = (x[block].mean() / self._bin_ps for x in (self.delay.of_pairs, self.delay.differences))
        only_at = None if self.pairs.axis.period else at
        return Overlap(b, a, delay, only_at, self._shutter, self._response(self._in_bins("sigma")))

    @cached_property
    def _with_dark_counts(self) -> list[Overlap]:
        return [self._overlap(block, [np.zeros(len(self.pairs.pairs))] * 2) for block in self._blocks]

    @cached_property
    def in_shutter(self) -> Floats:
        """How often the shutter holds each pair's pairs in the gate, over the average of all phases."""
        shares, periods = np.ones(len(self.pairs.pairs)), self._shutter / self._n_bins
        for block, seen in zip(self._blocks, self._with_dark_counts, strict=True):
            shares[block] = seen.exposed()
        return shares / periods if periods > 1 + 1e-6 else shares * self._openings

    @cached_property
    def rough_overlap(self) -> float:
        """That of B's hits, with their dark counts."""
        heralds, hits = np.sum([(x.heralds(), x.own.gated.sum()) for x in self._with_dark_counts], axis=0)
        return float(heralds / max(hits, 1))

    def overlap(self, dark: list[Floats]) -> Floats:
        """The share of each arm's singles whose partner the gate keeps, as (arm, value or error)."""
        sums = np.zeros((2, 4))
        for block in self._blocks:
            of_b = self._overlap(block, dark)
            delay, sigma = of_b.before_gate(self._in_bins("sigma"))
            of_b = replace(of_b, delay=delay, response=self._response(sigma))
            for arm, seen in enumerate((of_b.reversed(), of_b)):
                sharp = replace(seen, response=np.ones_like(seen.response))
                moved = replace(seen, delay=seen.delay + self._in_bins("centre_noise"))
                scale = self._openings / self.in_shutter[block[0]]
                sums[arm] += [seen.own.gated.sum(), *(scale * x.heralds() for x in (seen, sharp, moved))]
        share, if_sharp, if_moved = (sums[:, 1:] / sums[:, :1].clip(1e-9)).T
        return np.column_stack([share, np.hypot(_WIDTH_ERROR * (if_sharp - share), if_moved - share)])
