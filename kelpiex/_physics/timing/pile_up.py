"""How a pixel's earlier photons hide its later ones, and how often the shutter exposes each phase.

The shutter is taken to open on an edge of the clock. A shutter of M periods then exposes the first
`M % 1` of the period once more than the rest.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import NOMINAL_CODE_PS
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._physics.timing.tdc import in_time_order

Floats = NDArray[np.float64]

_ROUNDING = 1e-6  # of the shutter, which files record in single precision
# Without the shutter or the clock, pile-up lies between none and that of a shutter of one period.
_PERIODS_IF_UNKNOWN = 2.0
_HARMLESS_OCCUPANCY = 0.04  # that guess then changes no count by more than 1 %


class Exposure(NamedTuple):
    """What decides which of a pixel's photons is its first. None means not known."""

    shutter_s: float | None
    period_s: float | None
    order: str = "reference"
    time_reversed: bool = False

    @property
    def is_known(self) -> bool:
        return bool(self.shutter_s and self.period_s)

    @property
    def periods(self) -> float:
        return self.shutter_s / self.period_s if self.shutter_s and self.period_s else _PERIODS_IF_UNKNOWN

    def is_correctable(self, fired: Any, n_frames: Any) -> Any:
        """Whether pile-up can be corrected in pixels that fired in so many frames."""
        return (fired == 0) | (fired < n_frames * (1 if self.is_known else _HARMLESS_OCCUPANCY))

    def phases(self, n_codes: int, code_ps: Any = NOMINAL_CODE_PS) -> Floats:
        """The place of each code in the period, from 0 to 1, as (code, pixel) for widths along pixels."""
        phase = np.minimum(np.arange(n_codes)[:, None] * code_ps / ((self.period_s or np.inf) * 1e12), 1)
        return np.asarray(1 - phase if self.time_reversed else phase)

    def survival(
        self, codes: NDArray[Any], fired: Any, n_frames: Any, code_ps: Any = NOMINAL_CODE_PS
    ) -> Floats:
        """`survival` for a histogram (code from 0, pixel)."""
        in_time: Any = slice(None)
        if self.order != "reference":
            in_time = in_time_order(len(codes), self.order)
            in_time = in_time[in_time < len(codes)]
        step = -1 if self.time_reversed else 1
        phases = self.phases(len(codes), code_ps)[in_time][::step]
        chance = survival(codes[in_time][::step], fired, n_frames, phases, self.periods)[::step]
        return chance if self.order == "reference" else chance[np.argsort(in_time)]


def whole_and_rest(periods: float) -> tuple[int, float]:
    """The whole periods in a shutter, and the share of one more."""
    if abs(periods - round(periods)) <= _ROUNDING * periods:
        return round(periods), 0.0
    return int(periods), periods % 1


def passes(start: Any, stop: Any, periods: float) -> Floats:
    """How often a shutter of this many periods exposes the phases from `start` to `stop`, on average.

    Phases are in periods, and may lie outside the first.
    """
    whole, rest = whole_and_rest(periods)
    before, until = (np.floor(phase) * rest + np.minimum(phase % 1, rest) for phase in (start, stop))
    return np.asarray(whole + (until - before) / (stop - start))


def survival(
    hits: NDArray[Any], fired: NDArray[Any], n_frames: NDArray[Any], phase: Any, periods: float
) -> Floats:
    """The chance that a pixel has not yet fired when a photon comes, for each bin of its histogram.

    `hits` is (bin, pixel), in the order of time. `fired` counts all frames in which each pixel fired, and
    `phase` is each bin's place in the period, from 0 to 1. Hits over this chance are the photons that came.

    This is the usual correction of pile-up, for a shutter of several periods. Let F be the chance that a
    photon comes between the start of a period and a phase, and q the chance that a period has none. A phase
    that the shutter exposes n times then gets `N (1 + q + ... + q^(n - 1)) dF` hits in N frames. That gives
    F from the hits, and q follows from `F = 1 - q` at the period's end.
    """
    whole, rest = whole_and_rest(periods)
    n_frames = np.maximum(n_frames, 1)
    if whole == 0:
        whole, rest = 1, 0.0
    empty = np.maximum(1 - fired / n_frames, 1e-12)
    q = empty ** (1 / whole)
    longer = np.asarray(phase < rest) if rest else np.zeros((1, 1), bool)
    if rest:
        # The share of empty frames is q^whole, times the chance of no photon in the last, partial period.
        early = hits.sum(axis=0, where=longer) / n_frames
        low, high = np.zeros(len(q)), np.ones(len(q))
        for _ in range(50):
            q = (low + high) / 2
            too_dark = q**whole * (1 - early / _series(q, whole + 1)) > empty
            low, high = np.where(too_dark, low, q), np.where(too_dark, q, high)
    tries = np.where(longer, _series(q, whole + 1), _series(q, whole))
    step = hits / (n_frames * tries)
    after = step.copy()
    _accumulate(after)
    np.maximum(np.subtract(1, after, out=after), 0, out=after)
    # Within a bin the chance falls exponentially, so its mean is the logarithmic mean of its ends. Only
    # for a bin that takes much of what is left does that differ from the ordinary mean.
    steep = step > 0.02 * after
    exact = step[steep] / np.log1p(step[steep] / np.maximum(after[steep], 0.1 * step[steep]))
    step *= 0.5
    after += step
    after[steep] = exact
    after *= tries / (whole + longer)
    return np.asarray(after)


@kernel
def _accumulate(values: Array) -> None:
    """In place, along the first axis. NumPy's `cumsum` goes down each column, and misses the cache."""
    for row in range(1, len(values)):
        for column in range(values.shape[1]):
            values[row, column] += values[row - 1, column]


def _series(q: Floats, n: int) -> Floats:
    """1 + q + ... + q^(n - 1)."""
    log_q = np.log(np.clip(q, 1e-300, 1 - 1e-15))
    return np.asarray(np.expm1(n * log_q) / np.expm1(log_q))
