"""What a code histogram shows of each pixel's TDC: its edge, its taps and its flatness.

Histograms are (pixel, code) here, from code 1, and padded with empty codes to whole laps.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import NOMINAL_CODE_PS, TAPS
from kelpiex._physics.timing.pile_up import Exposure, whole_and_rest
from kelpiex._physics.timing.tdc import GROUP, running_sum
from kelpiex._util.errors import KelpieError

_EDGE_GROUPS = 3  # a real edge is smeared over up to 12 codes
_STRAY_REACH = 0.05  # of the period; hits further past the edge are not part of it
_VOTE_LIMIT = 6  # sigmas, so that no few pixels decide the order
_DECIDED = 5
_FEWEST_PIXELS = 8  # from which the spread of the taps over a sensor can be told
_ACROSS_THE_EDGE_PS = 25  # how far a hit with 60 ps of jitter is carried past an edge, on average
_TELLING = 25  # a gain in flatness, in about the units of chi-square

# Limits on the largest error that a dense table would have: a share of the period, or ps if that is more.
# On the real sensor it is 18 ps for all pixels together, and up to 285 ps for one.
FLAT = (0.001, 60.0)
CORRECTABLE = (0.005, 100.0)  # the tap model hardly feels this much
ONE_PIXEL = (0.01, 500.0)
_CHANCE = 2.7  # over the root of the hits: Kolmogorov's statistic exceeds it once in a million

_STEP = "a step, as when the shutter is no whole number of clock periods"
_SLOPE = "a slope, as from pile-up"
_REMEDY = "Use dim, steady, uncorrelated light and a shutter of many whole clock periods."


def whole_laps(code_counts: NDArray[Any]) -> NDArray[Any]:
    """From (pixel, code from 0) to this module's form, which ends in at least one empty lap."""
    last = int(np.flatnonzero(code_counts.any(axis=0)).max(initial=0))
    return np.pad(code_counts[:, 1 : last + 1], [(0, 0), (0, -last % TAPS + TAPS)])


def _at(values: NDArray[Any], index: NDArray[np.integer]) -> NDArray[Any]:
    return np.asarray(values[np.arange(len(values)), index])


@dataclass(frozen=True, eq=False)
class Density:
    """Finds the edge, the taps and the laps of histograms that `whole_laps` gave."""

    counts: NDArray[Any]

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


class Flattened(NamedTuple):
    """A histogram (pixel, code from 0) with the hits that even exposure and no pile-up would have given."""

    counts: NDArray[Any]
    error_ps: Any = 0.0  # of each pixel's times, since jitter carries hits across the period's edge
    is_notable: bool = False
    against_direction: bool = False  # it was flatter with time running the other way than is stated


def flattened(counts: NDArray[np.int64], fired: Any, n_frames: Any, exposure: Exposure) -> Flattened:
    """Corrects pile-up and a shutter that is no whole number of periods, as far as the histogram shows them.

    Both rest on the direction of the codes, and on a shutter that opens with the period. So the histogram
    is also tried the other way round and as it is, and the flattest is kept. `n_frames` may be NaN.
    """
    if not exposure.is_known or exposure.periods < 1 - 1e-6:
        return Flattened(counts)
    # Where the frames are not known, or all have a hit, only the shutter is corrected.
    n_frames = np.where(fired < n_frames, n_frames, 1e9 * (fired + 1))
    whole, rest = whole_and_rest(exposure.periods)
    codes = counts[:, : whole_laps(counts).shape[1] + 1].T

    def corrected(exposure: Exposure) -> NDArray[np.float64]:
        code_ps: Any = NOMINAL_CODE_PS
        # The step lies at another code in each pixel, which the first round finds.
        for _ in range(2 if rest else 1):
            passes = whole + (exposure.phases(len(codes), code_ps) < rest)
            photons = np.where(
                codes > 0, codes / exposure.survival(codes, fired, n_frames, code_ps) / passes, 0
            ).T
            if rest:
                laps = Density(whole_laps(photons)).laps_in_period
                code_ps = np.nan_to_num((exposure.period_s or 0) * 1e12 / TAPS / laps, nan=NOMINAL_CODE_PS)
        photons *= np.nan_to_num(counts.sum(axis=1) / photons.sum(axis=1))[:, None]
        return np.pad(photons, [(0, 0), (0, counts.shape[1] - len(codes))])

    def unevenness(counts: NDArray[Any]) -> Any:
        density = Density(whole_laps(counts))
        return 12 * (density.surplus**2).sum(axis=1) / density.n_laps / density.safe_hits

    def gain(photons: NDArray[np.float64], over: NDArray[Any] = counts) -> float:
        return float(np.nansum(np.clip(unevenness(over) - unevenness(photons), -2 * _TELLING, 2 * _TELLING)))

    def with_error(photons: NDArray[np.float64], is_notable: bool) -> Flattened:
        factors = np.where(counts > 0, photons / counts, np.nan)
        contrast = np.fmax.reduce(factors, axis=1) / np.fmin.reduce(factors, axis=1)
        return Flattened(photons, _ACROSS_THE_EDGE_PS * (contrast - 1), is_notable)

    stated = corrected(exposure)
    stated_gain = gain(stated)
    if not rest and stated_gain > -_TELLING / 2:
        return with_error(stated, stated_gain > _TELLING)
    other = corrected(exposure._replace(time_reversed=not exposure.time_reversed))
    if min(gain(other), gain(other, stated)) > _TELLING:
        return with_error(other, True)._replace(against_direction=True)
    return with_error(stated, stated_gain > _TELLING) if stated_gain > 0 else Flattened(counts)


def without_noise(
    taps: NDArray[np.float64], hits: NDArray[Any]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The best estimate of each pixel's taps (pixel, tap), in units of their mean, and its error.

    Taps that were measured with `hits` hits have a variance of v = 7 / hits from counting alone. If the true
    ones scatter by s^2 about the sensor's mean, a pixel keeps s^2 / (s^2 + v) of its own departure from that
    mean. NaN pixels stay NaN.
    """
    noise = (TAPS - 1) / hits
    known = np.isfinite(taps).all(axis=1) & (hits > 0)
    if known.sum() < _FEWEST_PIXELS:
        return taps, np.sqrt(noise)
    mean = np.average(taps[known], axis=0, weights=1 / (noise[known] + 1e-3))
    excess = ((taps - mean) ** 2).mean(axis=1) - noise
    odd = excess > 4 * noise + 4 * max(float(np.median(excess[known])), 0)  # such a pixel keeps its own taps
    usual = known & ~odd
    spread = np.average(excess[usual], weights=(noise[usual] + 1e-3) ** -2) if usual.any() else 0.0
    spread = np.where(odd, excess, max(spread, 0))
    kept = spread / (spread + noise)
    of_mean = np.sqrt(2 / known.sum()) * noise / 2 + 1 / (1 / noise[known]).sum()
    return mean + kept[:, None] * (taps - mean), np.sqrt(kept * noise + (1 - kept) ** 2 * of_mean)


def nonlinearity(bare_dnl: NDArray[np.float64], hits_a_code: NDArray[Any], order: str) -> dict[str, Any]:
    """The DNL and INL without counting noise, from each code's hits over the mean, less 1.

    `bare_dnl` is (pixel, code from 0), and NaN outside the whole laps. The taps repeat in each lap, so they
    are averaged over all. Of what then remains, a code keeps the share that is more than noise.
    """
    known, tap = np.isfinite(bare_dnl), np.arange(bare_dnl.shape[1]) % TAPS
    taps = np.stack(
        [np.nansum(bare_dnl[:, n::TAPS], axis=1) / known[:, n::TAPS].sum(axis=1) for n in range(TAPS)], axis=1
    )
    rest = np.nan_to_num(bare_dnl - taps[:, tap])
    noise = np.maximum(1 + taps[:, tap], 0.01) / hits_a_code[:, None]
    outlier = rest**2 > 49 * noise + 49 / hits_a_code[:, None] ** 2
    usual = known & ~outlier
    weight = noise[usual] ** -2.0
    excess = (weight * (rest**2 - noise)[usual]).sum() / weight.sum() if usual.any() else 0.0
    spread = excess if excess * np.sqrt(weight.sum() / 2) > _DECIDED else 0.0
    kept = np.where(outlier, 1, spread / (spread + noise))
    taps, error = without_noise(1 + taps, hits_a_code * known.sum(axis=1))
    dnl = np.where(known, taps[:, tap] - 1 + kept * rest, 0)
    return {
        "dnl": np.where(known, dnl, np.nan),
        "inl": np.where(known, running_sum(dnl, order), np.nan),
        "dnl_error": np.hypot(error, np.sqrt(spread / (1 + spread * hits_a_code))) + 0 * taps[:, 0],
    }


def _limit_share(limit: tuple[float, float], period_s: float) -> float:
    return max(limit[0], limit[1] / (period_s * 1e12))


def _exceeds(surplus: NDArray[np.float64], hits: NDArray[np.int64], share: float) -> NDArray[np.bool_]:
    return np.asarray(abs(surplus).max(axis=-1) > share * hits + _CHANCE * np.sqrt(hits))


def uneven_pixels(density: Density, period_s: float) -> NDArray[np.bool_]:
    return _exceeds(density.surplus, density.safe_hits, _limit_share(ONE_PIXEL, period_s))


def _pile_up_share(occupancy: NDArray[np.float64], period_s: float, shutter_s: float) -> NDArray[np.float64]:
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
    if not _exceeds(surplus, hits, _limit_share(FLAT, period_s)):
        return []
    share = abs(surplus).max() / hits
    periods = shutter_s / period_s
    expected = {
        _STEP: periods % 1 * (1 - periods % 1) / periods,
        _SLOPE: np.average(
            _pile_up_share(occupancy, period_s, shutter_s)[pixels], weights=density.safe_hits[pixels]
        ),
    }
    causes = [cause for cause, size in expected.items() if size > share / 3]
    cause = " and ".join(causes) or _shape_of(surplus[: int(np.median(density.n_laps[pixels])) + 1])
    shift_ps = share * period_s * 1e12
    found = f"code histogram is not flat, by {shift_ps:,.0f} ps in a dense table: it has {cause}"
    if _exceeds(surplus, hits, _limit_share(CORRECTABLE, period_s)):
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
