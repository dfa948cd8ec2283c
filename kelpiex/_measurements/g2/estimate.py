"""From the sums of `g2` to its ratios and their errors.

Hits of one frame share its light, so counts of pairs are not Poisson. The errors come from the scatter of
blocks of frames around the ratio of their sums, which holds for any light whose blocks are independent.
"""

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import fft

_FEWEST_BLOCKS = 8
_AT_ONCE = 64


class _Correlator:
    """Counts the pairs of hits, one from each of two histograms over ticks, in each bin of `delta`."""

    def __init__(self, r: xr.Dataset) -> None:
        self.per_bin = round(float(r.bin_s) / float(r.tick_s))
        ticks = np.rint(r.delta.values / (float(r.tick_s) * 1e12)).astype(np.int64)
        self.differences = ticks[:, None] + np.arange(self.per_bin) - self.per_bin // 2
        self.possible = abs(self.differences) < r.sizes["time"]
        self.length = fft.next_fast_len(2 * r.sizes["time"], real=True)

    def spectrum(self, a: NDArray[np.int64], b: NDArray[np.int64]) -> NDArray[np.complex128]:
        return np.asarray(fft.rfft(a, self.length).conj() * fft.rfft(b, self.length))

    def pairs(self, spectrum: NDArray[np.complex128]) -> NDArray[np.float64]:
        counts = np.rint(fft.irfft(spectrum, self.length))
        counts[counts < 1e-13 * counts.max()] = 0  # the rounding of the transform
        return np.asarray((counts[..., self.differences % self.length] * self.possible).sum(axis=-1))

    def matched(self, a: NDArray[np.int64], b: NDArray[np.int64]) -> NDArray[np.float64]:
        """Of each row of `a` with the same row of `b`."""
        parts = [slice(first, first + _AT_ONCE) for first in range(0, len(a), _AT_ONCE)]
        return self.pairs(np.sum([self.spectrum(a[part], b[part]).sum(axis=0) for part in parts], axis=0))


def estimate(r: xr.Dataset) -> xr.Dataset:
    correlator, pairing = _Correlator(r), r.pairing.item()
    blocks = r.block_singles.transpose("arm", "block", "time").values
    a, b = blocks.sum(axis=1)
    chances = pooled = correlator.pairs(correlator.spectrum(a, b))
    if pairing != "all":
        members = r.member_singles.transpose("member", "time").values
        if pairing == "within":
            chances = (pooled - correlator.matched(members, members)).clip(0)
        else:
            chances = correlator.matched(*np.split(members, 2))
    # How much of the product of the singles rests on each block.
    leverage = correlator.pairs(correlator.spectrum(blocks[0], b) + correlator.spectrum(a, blocks[1]))
    leverage_at, pooled_at = xr.Variable(("block", "delta"), leverage), xr.Variable("delta", pooled)

    # As Variables, they need no aligning at each step, which would take as long as reading ten files.
    sums = r.variables
    n_frames = sums["block_frames"].sum("block")
    share = sums["block_frames"] / n_frames
    own_share, own_frames = share.isel(lag=0), n_frames.isel(lag=0)
    n_blocks = int((own_share > 0).sum())
    expected = xr.Variable("delta", chances) / own_frames
    g2, g2_error = _ratio(sums["block_counts"], expected, leverage_at / pooled_at - own_share, n_blocks)
    by_lag, by_lag_error = _ratio(
        sums["block_pairs"],
        expected.sum() * n_frames / own_frames,
        leverage_at.sum("delta") / pooled_at.sum() - 2 * own_share + share,
        n_blocks,
    )
    n_pixels = xr.Variable("arm", [int((sums[name] >= 0).sum()) for name in ("member_a", "member_b")])
    zero = {"delta": int(abs(r.delta.values).argmin())}
    return r.assign(
        n_frames=n_frames,
        expected=expected,
        g2=g2,
        g2_error=g2_error,
        g2_zero=g2[zero],
        g2_zero_error=g2_error[zero],
        g2_by_lag=by_lag,
        g2_by_lag_error=by_lag_error,
        shutter_periods=float(sums["shutter_s"] / sums["clock_period_s"]) or np.nan,
        occupancy=sums["block_singles"].sum(["block", "time"]) / (own_frames * n_pixels),
    )


def _ratio(
    counts: xr.Variable, expected: xr.Variable, share: xr.Variable, n_blocks: int
) -> tuple[xr.Variable, xr.Variable]:
    """`share` is each block's part of `expected`. One count more in the variance keeps a dip honest."""
    total, expected = counts.sum("block"), expected.where(expected > 0)
    scatter = ((counts - total * share) ** 2).sum("block")
    variance = scatter * (n_blocks / (n_blocks - 1) if n_blocks >= _FEWEST_BLOCKS else np.nan)
    return total / expected, (variance + 1) ** 0.5 / expected
