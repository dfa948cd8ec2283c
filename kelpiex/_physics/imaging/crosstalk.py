"""Measures the cross-talk between neighbouring pixels, and takes it out of their coincidences.

An avalanche fires the pixel at the offset d at once, with the chance x(d). With X the square of these
chances, A = 1 + X and p the primary avalanches of each pixel, the excess of coincidences is the part of

    A^T (pairs + diag p) A

that lies off the diagonal. It holds the coincidences of an avalanche with its own cross-talk, and those of
its cross-talk with its partner photon. All counts here are corrected for the first photon, so that they
are those of pixels which are always ready.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse

from kelpiex._physics.imaging.pixel_pairs import Geometry

Floats = NDArray[np.float64]

RADIUS = 2  # pixels at most this many rows and columns apart are neighbours
_ROUNDS = 3


class Crosstalk(NamedTuple):
    """Squares along (row offset, column offset), with zero in the middle. Unknown chances are NaN."""

    chance: Floats
    error: Floats

    def within(self, radius: int) -> "Crosstalk":
        inner = slice(len(self.chance) // 2 - radius, len(self.chance) // 2 + radius + 1)
        return Crosstalk(self.chance[inner, inner], self.error[inner, inner])

    @property
    def total_error(self) -> float:
        """Of the chances' sum. An offset and its mirror image are one measurement."""
        return float(np.sqrt(2 * np.nansum(self.error**2)))


def crosstalk_by_offset(excess: Floats, variance: Floats, avalanches: Floats) -> Crosstalk:
    """Estimate x from sums over the pairs of pixels at each offset of a `PairsByOffset`.

    `avalanches` are those of both pixels, since either can be the cause. A share 1 / (1 + sum x) of them
    is primary, and one that fires two neighbours makes these coincide too. So x solves

        excess(d) / avalanches(d) = (x(d) + sum_e x(e) x(e + d) / 2) / (1 + sum_e x(e)).

    The data cannot say which pixel fired first, so opposite offsets are equal.
    """
    ratio, error = found = excess_per_hit(excess, variance, avalanches)
    for _ in range(_ROUNDS):
        near = np.nan_to_num(found.within(RADIUS).chance)
        near = near if abs(near).sum() < 1 else np.zeros_like(near)  # else it is noise of a few hits
        twice = ndimage.correlate(np.pad(near, len(ratio) // 2 - RADIUS), near, mode="constant")
        found = Crosstalk(ratio * (1 + near.sum()) - twice / 2, error * (1 + near.sum()))
    return found


def excess_per_hit(excess: Floats, variance: Floats, hits: Floats) -> Crosstalk:
    """The first order of `crosstalk_by_offset`. Without a coincidence, the error is that of one count."""
    hits = np.where(hits > 0, hits, np.nan)
    halves = excess / hits, np.sqrt(np.maximum(variance, 1)) / hits
    width = round((2 * len(hits) + 1) ** 0.5)
    return Crosstalk(*(np.r_[half, np.nan, half[::-1]].reshape(width, width) for half in halves))


def without_crosstalk(
    excess: Floats, chance: Floats, avalanches: Floats, geometry: Geometry, *, first_only: bool
) -> Floats:
    """Solve for the square of true pairs. `chance` reaches to RADIUS, and NaN in `excess` stays."""
    near = geometry.by_offset(RADIUS)
    cause, effect = np.r_[near.a, near.b], np.r_[near.b, near.a]
    each = np.tile(np.nan_to_num(chance.ravel())[near.offset], 2)
    spread = sparse.csr_array((each, (effect, cause)), excess.shape)
    primary = np.nan_to_num(avalanches)
    primary = primary - spread @ (primary - spread @ primary)
    pairs = np.zeros_like(excess)
    for _ in range(_ROUNDS):
        np.fill_diagonal(pairs, primary)
        once = spread @ pairs
        added = once + once.T + spread @ once.T
        if first_only:  # a neighbour that the partner photon has fired cannot fire again
            added[cause, effect] -= 2 * each * pairs[cause, effect]
        pairs = np.nan_to_num(excess - added)
    return np.where(np.isnan(excess), np.nan, pairs)


def shifts_by_error(
    error: Floats, avalanches: Floats, geometry: Geometry, observed: NDArray[np.bool_]
) -> list[tuple[Any, Any, Floats]]:
    """For each independent offset: its ordered pairs, and how far the error of x moves their excess."""
    near = geometry.by_offset(RADIUS)
    moves = error.ravel()[near.offset] * (avalanches[near.a] + avalanches[near.b])
    moves = np.where(observed[near.a, near.b], np.nan_to_num(moves), 0)
    chosen = (near.offset == each for each in range(len(near.down)))
    return [
        (np.r_[near.a[each], near.b[each]], np.r_[near.b[each], near.a[each]], np.tile(moves[each], 2))
        for each in chosen
    ]
