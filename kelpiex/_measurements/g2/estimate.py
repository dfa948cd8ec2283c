"""From the sums of `g2` to its ratios and their errors. docs/photon-statistics.md has the method.

Hits of one frame share its light, so counts of pairs are not Poisson. The errors come from the scatter of
blocks of frames around the ratio of their sums, which holds for any light whose blocks are independent.

Those errors are good to 13 % where a bin holds five counts or more. Calibrated times are rounded to
`tick_s`, at most 25 ps, so that `expected` has the same comb of codes as `counts`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import fft, ndimage, sparse, special

from kelpiex._camera.frame import NOMINAL_CODE_PS
from kelpiex._measurements.common.gates import GATE_IS_LOST
from kelpiex._physics.imaging.crosstalk import RADIUS
from kelpiex._physics.imaging.pixel_pairs import Geometry
from kelpiex._physics.peak.first_photon import photons_ahead, unhidden_g2
from kelpiex._physics.timing.pulses import locked_pulses
from kelpiex._schema.reasons import explained
from kelpiex._schema.shared import MAP

Floats = NDArray[np.float64]

_FEWEST_BLOCKS = 8
_AT_ONCE = 64
_LIGHT_SIGMAS = 5
_REASONS = {
    "crosstalk": "All these pairs of pixels are neighbours, whose cross-talk cannot be told from bunching, "
    "so g2_zero is only a bound. Choose pixels that lie further apart.",
    "gate": GATE_IS_LOST,
    "pile_up": "A pixel fired too often to tell how many photons it missed. Shorten the shutter, or mask it.",
    "dark": "A group has no more hits than in the dark, so its light has no g2.",
    "stored": "An earlier release stored this result, and its sums do not give g2. Analyse the run again.",
    "frames": f"The errors of g2 need at least {_FEWEST_BLOCKS} frames in a file.",
}


def neighbour_pairs(members: Any, pairing: str, geometry: Geometry, radius: int) -> NDArray[np.int64]:
    """(arm, pair): the flat positions of the pairs of A with B that lie at most `radius` apart."""
    if not radius:
        return np.zeros((2, 0), np.int64)
    near = geometry.by_offset(radius)
    a, b = np.r_[near.a, near.b], np.r_[near.b, near.a]
    paired = (members[0, a] >= 0) & (members[1, b] >= 0)
    return np.stack([a, b])[:, paired & ((members[0, a] == members[1, b]) | (pairing != "one_to_one"))]


class _Correlator:
    """Counts the pairs of hits, one from each of two histograms over ticks, in each bin of `delta`.

    One more bin at the end holds all the pairs, also those outside the window.
    """

    def __init__(self, r: xr.Dataset) -> None:
        self.per_bin = round(float(r.bin_s) / float(r.tick_s))
        ticks = np.rint(r.delta.values / (float(r.tick_s) * 1e12)).astype(np.int64)
        self.differences = ticks[:, None] + np.arange(self.per_bin) - self.per_bin // 2
        self.possible = abs(self.differences) < r.sizes["time"]
        self.length = fft.next_fast_len(2 * r.sizes["time"], real=True)

    def spectrum(self, a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.complex128]:
        return np.asarray(fft.rfft(a, self.length).conj() * fft.rfft(b, self.length))

    def pairs(self, spectrum: NDArray[np.complex128]) -> Floats:
        counts = fft.irfft(spectrum, self.length)
        counts[abs(counts) < 1e-13 * counts.max(initial=0)] = 0  # the rounding of the transform
        in_bins = (counts[..., self.differences % self.length] * self.possible).sum(axis=-1)
        return np.concatenate([in_bins, counts.sum(axis=-1, keepdims=True)], axis=-1)

    def matched(self, a: NDArray[Any], b: NDArray[Any]) -> Floats:
        """Of each row of `a` with the same row of `b`."""
        parts = [slice(first, first + _AT_ONCE) for first in range(0, len(a), _AT_ONCE)]
        return self.pairs(np.sum([self.spectrum(a[part], b[part]).sum(axis=0) for part in parts], axis=0))


class _Light(NamedTuple):
    share: Any  # of the expected pairs, in which neither hit is a dark count; by bin
    relative_error: float
    occupancy: Floats  # by arm: of the pixel that a photon of the light lands in, before any gate


@dataclass(frozen=True, eq=False)
class _Singles:
    """What the hits of single pixels predict. Pixels are flat positions, and bins are a `_Correlator`'s."""

    r: xr.Dataset
    correlator: _Correlator

    def flat(self, name: str) -> Any:
        values = self.r.variables[name].transpose(..., *MAP).values
        return values.reshape(*values.shape[:-2], -1)

    @cached_property
    def members(self) -> NDArray[np.int64]:
        return np.stack([self.flat("member_a"), self.flat("member_b")])

    @cached_property
    def blocks(self) -> NDArray[np.int64]:
        return self.r.variables["block_singles"].transpose("arm", "block", "time").values

    @cached_property
    def n_frames(self) -> Any:
        return self.r.variables["block_frames"].isel(lag=0).values.sum()

    @cached_property
    def frames(self) -> Any:
        """By pixel. They differ where runs with different masks were pooled."""
        own = self.flat("pixel_frames") if "hits" in self.r else self.n_frames * (self.members >= 0).any(0)
        return np.maximum(own, 1)

    @cached_property
    def hits(self) -> Any:
        """(arm, pixel). Format 1 has only their sums."""
        in_arm = self.members >= 0
        if "hits" in self.r:
            return self.flat("hits") * in_arm
        return in_arm * (self.blocks.sum(axis=(1, 2)) / in_arm.sum(axis=1))[:, None]

    @cached_property
    def neighbours(self) -> NDArray[np.int64]:
        radius = int(self.r.crosstalk_radius) if "hits" in self.r else RADIUS
        geometry = Geometry(self.r.row.values, self.r.col.values)
        return neighbour_pairs(self.members, self.r.pairing.item(), geometry, radius)

    @cached_property
    def pooled(self) -> Floats:
        return self.correlator.pairs(self.correlator.spectrum(*self.blocks.sum(axis=1)))

    @cached_property
    def expected(self) -> Floats:
        pairing = self.r.pairing.item()
        a, b = (np.flatnonzero(arm >= 0)[np.argsort(arm[arm >= 0])] for arm in self.members)
        if pairing == "one_to_one":
            return self.of_pairs(a, b)
        expected = self.pooled / self.n_frames
        if "hits" in self.r and expected[-1]:
            # Each pixel of A meets only the hits of B in those runs that did not mask it.
            met = self.hits[0] / self.frames @ self.flat("partner_hits")
            expected = expected * (met * self.n_frames / self.hits.sum(axis=1, dtype=float).prod())
        return _less(expected, self.of_pairs(a, a)) if pairing == "within" else expected

    def of_pairs(self, a: NDArray[np.int64], b: NDArray[np.int64]) -> Floats:
        """The same-frame differences that these pairs of pixels would have if they were independent."""
        if not len(a):
            return np.zeros(len(self.pooled))
        singles, row_of = self.r.variables["member_singles"].transpose("member", "time").values, self._row_of
        firsts, first = np.unique(row_of[0, a], return_inverse=True)
        weights = 1 / np.maximum(self.frames[a], self.frames[b])
        partners = sparse.csr_array((weights, (first, row_of[1, b])), (len(firsts), len(singles)))
        return self.correlator.matched(singles[firsts], partners @ singles)

    @cached_property
    def _row_of(self) -> NDArray[np.int64]:
        """(arm, pixel): its row in `member_singles`."""
        n_members, stored = int(self.members.max()) + 1, self.r.member.values
        rows = np.zeros(2 * n_members, np.int64)
        rows[stored] = np.arange(len(stored))
        first = np.array([[0], [n_members * (self.r.pairing.item() != "within")]])
        return np.asarray(rows[self.members + first])

    @cached_property
    def leverage(self) -> Floats:
        """(block, bin): how much of the product of the singles rests on each block, from 0 to 2."""
        spectrum, (a, b) = self.correlator.spectrum, self.blocks.sum(axis=1)
        return self.correlator.pairs(spectrum(self.blocks[0], b) + spectrum(a, self.blocks[1])) / self.pooled

    def light(self) -> _Light:
        fired = self.hits / self.frames
        occupancy = np.where(fired < 1, fired, np.nan)
        ready = special.exprel(np.log1p(-occupancy))
        if "gated_photons" in self.r:
            ready = np.where(fired > 0, self.hits / self.flat("gated_photons"), 1)
            occupancy = -np.expm1(-photons_ahead(ready))
        lit, share, error = self.hits, 1.0, 0.0
        if "dark_counts" in self.r:
            dark, noise = (
                self.flat(name) * ready * (fired > 0) for name in ("dark_counts", "dark_counts_error")
            )
            lit = self.hits - dark
            errors = np.sqrt((noise**2 + dark).sum(axis=1)) / lit.sum(axis=1)
            is_lit = ((errors >= 0) & (errors < 1 / _LIGHT_SIGMAS)).all()
            share = self._without(dark.sum(axis=1)) if is_lit else np.nan
            error = errors.sum() if self.r.pairing.item() == "within" else np.hypot(*errors)
            lit = lit.clip(0)
        return _Light(share, error, (lit * occupancy).sum(axis=1) / np.maximum(lit.sum(axis=1), 1e-9))

    def _without(self, dark: Floats) -> Any:
        """Dark counts are spread evenly, so they count for less in a pulse than between two."""
        singles, time_ps = self.blocks.sum(axis=1), self.r.time.values
        by_code = np.bincount(
            ((time_ps - time_ps[0]) / NOMINAL_CODE_PS + 0.5).astype(int), singles.sum(axis=0)
        )
        if not locked_pulses(by_code.astype(np.int64)):
            return (1 - dark / singles.sum(axis=1)).prod()
        # The stretch of time that is observed, of which few hits may leave gaps.
        gap = int(5 * len(time_ps) / max(dark.sum(), 5)) + 3 * self.correlator.per_bin
        is_open = ndimage.binary_closing(np.pad(singles.any(axis=0), gap), np.ones(gap))[gap:-gap]
        light = self.correlator.spectrum(*(singles - dark[:, None] * is_open / is_open.sum()))
        share = self.correlator.pairs(light) / self.pooled
        return np.where(share > 1 / _LIGHT_SIGMAS**2 * share[-1], share, np.nan)


def estimate(r: xr.Dataset) -> xr.Dataset:
    singles = _Singles(r, _Correlator(r))
    frames, counts, pairs = (
        r.variables[name].transpose("block", ...).values
        for name in ("block_frames", "block_counts", "block_pairs")
    )
    n_frames, expected = frames.sum(axis=0), singles.expected
    share = frames / n_frames
    own_share, n_blocks = share[:, :1], int(np.count_nonzero(frames[:, 0]))
    in_window = np.nansum(singles.leverage[:, :-1] * singles.pooled[:-1], axis=1) / singles.pooled[:-1].sum()
    shares = singles.leverage - own_share, in_window[:, None] - 2 * own_share + share
    bare = _ratio(counts, expected[:-1], shares[0][:, :-1], n_blocks)
    bare_by_lag = _ratio(pairs, expected[:-1].sum() * n_frames / n_frames[0], shares[1], n_blocks)

    distant, of_distant, reasons = _distant(singles, counts)
    light = singles.light()
    found = _ratio(distant, of_distant, shares[0], n_blocks)
    in_frame = _ratio(
        distant[:, :-1].sum(axis=1, keepdims=True), of_distant[:-1].sum(), shares[1][:, :1], n_blocks
    )
    by_lag = np.concatenate([in_frame, bare_by_lag[:, 1:]], axis=1)
    (g2, g2_error), (by_lag, by_lag_error) = _corrected(found, by_lag, of_distant, light)

    zero = int(abs(r.delta.values).argmin())
    if np.isnan(light.occupancy).any():
        unknown = np.isnan(singles.flat("gated_photons")).all() if "gated_photons" in r else False
        reasons.append("gate" if unknown else "pile_up")
    elif np.isnan(light.share).all():
        reasons.append("dark")
    reasons += ["frames"] * (n_blocks < _FEWEST_BLOCKS)
    live = (singles.members >= 0) * (singles.flat("pixel_frames") if "hits" in r else n_frames[0])
    r = r.assign(
        n_frames=("lag", n_frames),
        expected=("delta", expected[:-1]),
        g2=("delta", g2),
        g2_error=("delta", g2_error),
        g2_zero=g2[zero],
        g2_zero_error=g2_error[zero],
        g2_zero_upper=bare[0, zero] if "crosstalk" in reasons else np.nan,
        g2_by_lag=("lag", by_lag),
        g2_by_lag_error=("lag", by_lag_error),
        g2_uncorrected=("delta", bare[0]),
        g2_error_uncorrected=("delta", bare[1]),
        g2_zero_uncorrected=bare[0, zero],
        g2_zero_error_uncorrected=bare[1, zero],
        g2_by_lag_uncorrected=("lag", bare_by_lag[0]),
        g2_by_lag_error_uncorrected=("lag", bare_by_lag[1]),
        shutter_periods=float(r.variables["shutter_s"] / r.variables["clock_period_s"]) or np.nan,
        occupancy=("arm", singles.blocks.sum(axis=(1, 2)) / live.sum(axis=1)),
    )
    for topic in reasons:
        r = explained(r, topic, _REASONS[topic])
    return r


def _less(expected: Floats, part: Floats) -> Floats:
    """What is left of the rounding of two transforms is nothing."""
    return np.where(expected - part > 1e-9 * expected, expected - part, 0)


def _distant(singles: _Singles, counts: NDArray[np.int64]) -> tuple[Any, Floats, list[str]]:
    """The counts (block, bin) of the pairs that are no neighbours, those expected, and why there are none."""
    r, expected = singles.r, singles.expected
    if "hits" not in r:
        is_whole = not singles.neighbours.size and expected[:-1].sum() > 0.99 * expected[-1]
        expected = np.r_[expected[:-1], expected[:-1].sum()] * is_whole
        return np.column_stack([counts, counts.sum(axis=1)]), expected, ["stored"] * (not is_whole)
    near = r.variables["block_neighbours"].transpose("block", "delta").values
    left = _less(expected, singles.of_pairs(*singles.neighbours))
    distant = np.column_stack([counts - near, r.variables["block_distant"].values])
    return distant, left, ["crosstalk"] * bool(expected[-1] > 0 and not left[-1])


def _ratio(counts: Any, expected: Any, share: Any, n_blocks: int) -> Floats:
    """The ratio and its error. `share` is each block's part of `expected`.

    One count more in the variance keeps a dip honest.
    """
    total, expected = counts.sum(axis=0), np.where(expected > 0, expected, np.nan)
    scatter = ((counts - total * share) ** 2).sum(axis=0)
    variance = scatter * (n_blocks / (n_blocks - 1) if n_blocks >= _FEWEST_BLOCKS else np.nan)
    return np.array([total, (variance + 1) ** 0.5]) / expected


def _corrected(found: Floats, by_lag: Floats, expected: Floats, light: _Light) -> tuple[Floats, Floats]:
    """Take the dark counts out of the ratios (value and error, bin or lag), and add the hidden photons.

    Bright frames hide more photons, which lowers the level that all time differences share. A narrow peak
    above that level loses no more than the singles do.
    """
    share = np.broadcast_to(light.share, expected.shape)
    excess, error = (found - [[1], [0]]) / share
    lag_share = np.nansum(share[:-1] * expected[:-1]) / expected[:-1].sum() if expected[-1] else share[-1]
    lag_excess, lag_error = (by_lag - [[1], [0]]) / lag_share
    shifted = np.nansum(lag_excess[1:]) / np.isfinite(lag_excess[1:]).sum() if len(lag_excess) > 1 else 0
    whole = 1 + (excess[-1] if expected[-1] else shifted)
    step = 1e-3 * max(whole, 1)
    true, higher = (unhidden_g2(each, *light.occupancy) for each in (whole, whole + step))
    gain, slope = true / whole if whole > step else 1 + 0 * true, (higher - true) / step

    g2, weights = 1 + excess[:-1], np.where(np.isfinite(excess[:-1]), expected[:-1], 0)
    # Counts are too few for a median of single bins.
    sums, parts = (
        np.add.reduceat(each, np.arange(0, len(g2), -(-len(g2) // 9)))
        for each in (np.nan_to_num(g2) * weights, weights)
    )
    level = np.median((sums / parts)[parts > 0]) if parts.any() else np.nan
    is_peak = g2 > level + 3 * error[:-1]
    added = (gain - 1) * np.where(is_peak, level, g2)
    spread = np.hypot(error[:-1] * np.where(is_peak, 1, gain), excess[:-1] * light.relative_error)
    # Light that lasts into later frames loses the same share of its excess there.
    lag_gain = (true - 1) / (whole - 1) if abs(whole - 1) > step else slope
    lags = 1 + lag_excess * lag_gain
    lags[0] = 1 + lag_excess[0] + np.nansum(added * weights) / weights.sum()
    lag_spread = np.hypot(
        lag_error * np.r_[slope, np.full(len(lags) - 1, lag_gain)], lag_excess * light.relative_error
    )
    return np.array([g2 + added, spread]), np.array([lags, lag_spread])
