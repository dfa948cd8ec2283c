"""What a code histogram shows of each pixel's TDC: its edge, its taps and its flatness.

Histograms are (pixel, code) here, from code 1, and padded with empty codes to whole laps.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import TAPS
from kelpiex._physics.tdc import GROUP
from kelpiex._util.errors import KelpieError

_EDGE_GROUPS = 3  # a real edge is smeared over up to 12 codes
_STRAY_REACH = 0.05  # of the period; hits further past the edge are not part of it
_VOTE_LIMIT = 6  # sigmas, so that no few pixels decide the order
_DECIDED = 5

# Limits on the largest error that a dense table would have: a share of the period, or ps if that is more.
# On the real sensor it is 18 ps for all pixels together, and up to 285 ps for one.
FLAT = (0.001, 60.0)
CORRECTABLE = (0.005, 100.0)  # the tap model hardly feels this much
ONE_PIXEL = (0.01, 500.0)
_CHANCE = 2.7  # over the root of the hits: Kolmogorov's statistic exceeds it once in a million

_STEP = "a step, as when the shutter is no whole number of clock periods"
_SLOPE = "a slope, as from pile-up"
_REMEDY = "Use dim, steady, uncorrelated light and a shutter of many whole clock periods."


def whole_laps(code_counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """From (pixel, code from 0) to this module's form, which ends in at least one empty lap."""
    last = int(np.flatnonzero(code_counts.any(axis=0)).max(initial=0))
    return np.pad(code_counts[:, 1 : last + 1], [(0, 0), (0, -last % TAPS + TAPS)])


def _at(values: NDArray[Any], index: NDArray[np.integer]) -> NDArray[Any]:
    return np.asarray(values[np.arange(len(values)), index])


@dataclass(frozen=True, eq=False)
class Density:
    counts: NDArray[np.int64]

    @cached_property
    def groups(self) -> NDArray[np.int64]:
        """Sums over half laps, which are the same in both code orders."""
        return np.asarray(self.counts.reshape(len(self.counts), -1, GROUP).sum(axis=-1))

    @cached_property
    def _before(self) -> NDArray[np.int64]:
        """The hits before each group, and then all."""
        return np.pad(self.groups.cumsum(axis=1), [(0, 0), (1, 0)])

    @cached_property
    def edge(self) -> NDArray[np.int64]:
        """The last group that is at least half full, as a change point, which stray hits do not move."""
        most = (self._before < 0.9 * self._before[:, -1:]).sum(axis=1)
        level = _at(self._before, most) / np.maximum(most, 1)
        surplus = self._before - np.arange(self._before.shape[1]) * level[:, None] / 2
        return np.asarray(surplus[:, 1:].argmax(axis=1))

    @cached_property
    def n_laps(self) -> NDArray[np.int64]:
        """The whole laps that lie safely before the edge."""
        return np.asarray(np.maximum(1, (self.edge - _EDGE_GROUPS) // 2))

    @cached_property
    def tap_shares(self) -> NDArray[np.float64]:
        """Of a lap, for codes 1 to 8."""
        laps = self.counts.reshape(len(self.counts), -1, TAPS)
        safe = np.arange(laps.shape[1]) < self.n_laps[:, None]
        taps = laps.sum(axis=1, where=safe[..., None])
        return np.asarray(taps / taps.sum(axis=1, keepdims=True))

    @cached_property
    def _period(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        # The level of the last quarter, so that a slight step or slope before it changes nothing.
        start = 3 * self.n_laps // 4
        per_lap = (_at(self._before, 2 * self.n_laps) - _at(self._before, 2 * start)) / (self.n_laps - start)
        halves = self.tap_shares.reshape(-1, 2, GROUP).sum(axis=-1)
        # Full groups are counted, and only the rest is estimated from its hits. So each full
        # group that is found near the edge takes noise away.
        cut, laps = 2 * self.n_laps, self.n_laps.astype(float)
        for _ in range(_EDGE_GROUPS + 1):
            share = _at(halves, cut % 2)
            expected = share * per_lap
            full = (cut < self.edge) & (_at(self.groups, cut) > expected - 3 * np.sqrt(expected))
            cut, laps = cut + full, laps + full * share
        stop = np.minimum(
            self.groups.shape[1], (self.edge * (1 + _STRAY_REACH)).astype(int) + 2 * _EDGE_GROUPS
        )
        rest = _at(self._before, stop) - _at(self._before, cut)
        return laps + rest / per_lap, np.sqrt(rest) / per_lap

    @property
    def laps_in_period(self) -> NDArray[np.float64]:
        return self._period[0]

    @property
    def laps_in_period_error(self) -> NDArray[np.float64]:
        return self._period[1]

    @cached_property
    def safe_hits(self) -> NDArray[np.int64]:
        return _at(self._before, 2 * self.n_laps)

    @cached_property
    def surplus(self) -> NDArray[np.float64]:
        """The hits up to each lap less those of a flat histogram; over `safe_hits`, a share of a period."""
        before = self._before[:, ::2]
        along = np.arange(before.shape[1]) / self.n_laps[:, None]
        return np.where(along <= 1, before - along * self.safe_hits[:, None], 0)

    def favoured_order(self, voters: NDArray[np.bool_], last_code: int) -> str:
        """In a group that the period's end cuts, the codes that come first in time hold the hits."""
        by_group = self.counts.reshape(len(self.counts), -1, GROUP)
        surplus, variance = np.zeros((2, len(self.counts)))
        for group in (self.edge, np.minimum(self.edge + 1, by_group.shape[1] - 1)):
            # Where the code axis itself ends within the group, it would imitate the reference order.
            counts = _at(by_group, group) * (GROUP * (group + 1) <= last_code)[:, None]
            shares = _at(self.tap_shares.reshape(-1, 2, GROUP), group % 2)
            low_share = shares[:, : GROUP // 2].sum(axis=1) / shares.sum(axis=1)
            surplus += counts[:, : GROUP // 2].sum(axis=1) - low_share * counts.sum(axis=1)
            variance += low_share * (1 - low_share) * counts.sum(axis=1)
        voters = voters & (variance > 0)
        if not voters.any():
            return "undecided"
        votes = np.clip(surplus[voters] / np.sqrt(variance[voters]), -_VOTE_LIMIT, _VOTE_LIMIT)
        sigmas = votes.sum() / np.sqrt(len(votes) * max(1, votes.var()))
        return "undecided" if abs(sigmas) < _DECIDED else "reference" if sigmas > 0 else "linear"


def limit_share(limit: tuple[float, float], period_s: float) -> float:
    return max(limit[0], limit[1] / (period_s * 1e12))


def _exceeds(surplus: NDArray[np.float64], hits: NDArray[np.int64], share: float) -> NDArray[np.bool_]:
    return np.asarray(abs(surplus).max(axis=-1) > share * hits + _CHANCE * np.sqrt(hits))


def uneven_pixels(density: Density, period_s: float) -> NDArray[np.bool_]:
    return _exceeds(density.surplus, density.safe_hits, limit_share(ONE_PIXEL, period_s))


def pile_up_share(occupancy: NDArray[np.float64], period_s: float, shutter_s: float) -> NDArray[np.float64]:
    """The error, as a share of the period, that first photons hiding later ones give a dense table."""
    return np.asarray(-np.log1p(-np.minimum(occupancy, 1 - 1e-9)) * period_s / shutter_s / 8)


def require_flat(
    density: Density,
    pixels: NDArray[np.bool_],
    *,
    model: str,
    period_s: float,
    shutter_s: float,
    occupancy: NDArray[np.float64],
    name: str,
) -> list[str]:
    """Judges these pixels together, and returns notes. The shutter and the occupancy may be NaN."""
    surplus, hits = density.surplus[pixels].sum(axis=0), density.safe_hits[pixels].sum()
    if not _exceeds(surplus, hits, limit_share(FLAT, period_s)):
        return []
    share = abs(surplus).max() / hits
    periods = shutter_s / period_s
    expected = {
        _STEP: periods % 1 * (1 - periods % 1) / periods,
        _SLOPE: np.average(
            pile_up_share(occupancy, period_s, shutter_s)[pixels], weights=density.safe_hits[pixels]
        ),
    }
    causes = [cause for cause, size in expected.items() if size > share / 3]
    cause = " and ".join(causes) or _shape_of(surplus[: int(np.median(density.n_laps[pixels])) + 1])
    shift_ps = share * period_s * 1e12
    found = f"code histogram is not flat, by {shift_ps:,.0f} ps in a dense table: it has {cause}"
    if _exceeds(surplus, hits, limit_share(CORRECTABLE, period_s)):
        raise KelpieError(f"{name}: the {found}. {_REMEDY}")
    if model == "dense":
        raise KelpieError(f"{name}: the {found}. {_REMEDY} Or use model='taps', which corrects this much.")
    return [f"The {found}. The tap model corrects it, since it counts the laps up to each pixel's edge."]


def _shape_of(surplus: NDArray[np.float64]) -> str:
    """A slope makes the running surplus a parabola, and a step makes it a triangle."""
    along = np.linspace(0, 1, len(surplus))
    apex = np.clip(along[abs(surplus).argmax()], 1e-6, 1 - 1e-6)
    shapes = {_SLOPE: along * (1 - along), _STEP: np.minimum(along / apex, (1 - along) / (1 - apex))}
    match = {
        cause: abs(shape @ surplus) / max(np.linalg.norm(shape) * np.linalg.norm(surplus), 1e-9)
        for cause, shape in shapes.items()
    }
    best = max(match, key=lambda cause: match[cause])
    return best if match[best] > 0.95 else "a structure, as from light that follows the clock"
