"""A run's own cross-talk, from the sums over all pixel pairs.

It allows for neighbours that had already fired, and for hits that are cross-talk themselves. Where the
neighbours' peak is much narrower than the window, they are counted in a narrower one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from kelpiex._camera.frame import SIDE
from kelpiex._compat.numba_internals import Array, kernel, trailing_zeros
from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.pairs.excess import Excess, Losses, PairSums
from kelpiex._measurements.pairs.kernels import NO_PHASE
from kelpiex._physics.imaging.crosstalk import RADIUS, Crosstalk, crosstalk_by_offset, excess_per_hit
from kelpiex._physics.imaging.pixel_pairs import ONTO, Geometry, PairsByOffset, symmetric
from kelpiex._physics.imaging.spot_fit import MIN_SIGMAS, Peak, Projected, SpotFit
from kelpiex._physics.peak.accidentals import accidentals
from kelpiex._tiles.tile import Grid, Tile

Floats = NDArray[np.float64]

_WIDTH = 2 * RADIUS + 1
_HALVINGS = 5
_LEAST_BINS = 2
_SIGMAS = 3
_SEEN_SIGMAS = 4  # less cannot make a peak, which needs 5
_DIM_SHARES = (0.03, 0.1, 0.3)  # of the hits
# Cross-talk itself may differ across the sensor by this factor, and by this chance. That of a real LinoSPAD2
# differs by 0.0003 between the two classes of `_follows_light`.
_UNEVEN, _UNEVEN_FLOOR = 1.25, 5e-4


@dataclass(frozen=True, eq=False)
class PromptNeighbours:
    """The coincidences of neighbours, by how often the window can be halved and still hold them."""

    phases: NDArray[np.uint32]
    window: int
    places: NDArray[np.int64]  # (pixel, row and column)
    lookahead = 0

    @classmethod
    def of(cls, close_pairs: Any, geometry: Geometry) -> "PromptNeighbours":
        return cls(close_pairs.phases, close_pairs.window, np.column_stack(geometry.places))

    def start(self, grid: Grid, n_files: int) -> NDArray[np.int64]:
        return np.zeros((_WIDTH**2 // 2, _HALVINGS), np.int64)

    def add(self, counts: NDArray[np.int64], tile: Tile) -> None:
        _add_prompt(*tile.hits(), tile.n_own, self.places, self.phases, self.window, counts)

    def totals(self, counts: NDArray[np.int64]) -> Totals:
        return {"prompt_counts": Tally.of(counts, "neighbour", "halving")}


@kernel
def _add_prompt(
    starts: Array,
    pixel: Array,
    code: Array,
    n_own: int,
    places: Array,
    phases: Array,
    window: int,
    counts: Array,
) -> None:
    lit = np.zeros(SIDE + RADIUS, uint64)  # a bit for each column, with a margin above and to the left
    hit_at = np.zeros((SIDE + RADIUS, 64), np.int64)
    row_of_square, last = uint64(2**_WIDTH - 1), len(phases) - 1
    for frame in range(n_own):
        lit[:] = 0
        for hit in range(uint64(starts[frame]), uint64(starts[frame + 1])):
            row, col = (
                places[uint64(pixel[hit]), 0] + RADIUS,
                places[uint64(pixel[hit]), 1] + RADIUS,
            )
            lit[uint64(row)] |= uint64(1) << uint64(col)
            hit_at[uint64(row), uint64(col)] = hit
        for hit in range(uint64(starts[frame]), uint64(starts[frame + 1])):
            row, col = places[uint64(pixel[hit]), 0], places[uint64(pixel[hit]), 1]
            found = uint64(0)  # the bits are in the order of the neighbours
            for down in range(RADIUS + 1):
                found |= (lit[uint64(row + down)] >> uint64(col) & row_of_square) << uint64(_WIDTH * down)
            found &= uint64(2 ** (_WIDTH**2 // 2) - 1)
            while found:
                neighbour = np.int64(trailing_zeros(found))
                found &= found - uint64(1)
                other = hit_at[row + neighbour // _WIDTH, col + neighbour % _WIDTH]
                own, its = (
                    phases[min(pixel[hit], last), code[hit]],
                    phases[min(pixel[other], last), code[other]],
                )
                size = abs(np.int64(np.int32(its - own)))
                if size <= window and NO_PHASE not in (own, its):
                    for halving in range(_HALVINGS):
                        counts[neighbour, halving] += size <= window >> halving


class OwnCrosstalk(NamedTuple):
    crosstalk: Crosstalk  # NaN for neighbours where pairs of photons land together
    uncorrected: Crosstalk  # the excess over the hits
    is_seen: bool  # neighbours coincide more than by chance
    has_ridge: bool
    pairs_lie_apart: bool  # so all neighbours' pairs but those on the ridge are cross-talk


def own_crosstalk(
    sums: PairSums, found: Excess, losses: Losses, radius: int, left_out: Any = ()
) -> OwnCrosstalk:
    """Measure the cross-talk up to `radius`, without the pairs `left_out` and without pairs of photons.

    Those lie on a ridge of the joint distribution, which the distant pixels show. Where the ridge passes
    through neighbours, these are left out. Where it lies on all of them, as in a near field, the fitted
    ridge is taken off. One that is too faint to fit counts only if the excess follows the light.
    """
    pairs, (avalanches, correction) = sums.geometry.by_offset(radius), losses
    is_near = pairs.distance <= RADIUS
    # A pair is weighted by the share of its coincidences that was recorded.
    causes = (avalanches[pairs.a] + avalanches[pairs.b]) / correction[pairs.number]
    excess, variance = found.recorded[pairs.number], found.variance[pairs.number]
    observed = np.isfinite(excess) & np.isfinite(causes)
    kept = observed & ~np.isin(pairs.number, left_out)

    def by_offset(values: Floats) -> Floats:
        return pairs.sums(np.where(kept, values, 0))

    total, noise = by_offset(excess), by_offset(variance)
    hits = by_offset((sums.occupancy[pairs.a] + sums.occupancy[pairs.b]) * sums.frames[pairs.number])
    uncorrected = excess_per_hit(total, noise, hits)
    common = np.broadcast_to(found.common.counts, len(correction))
    of_common = by_offset(common[pairs.number]) * found.common.error / max(common.sum(), 1)
    is_seen = any(
        total[each].sum() > _SEEN_SIGMAS * np.sqrt(noise[each].sum() + of_common[each].sum() ** 2 + 1)
        for each in (pairs.is_adjacent, is_near)
    )
    strongest = _Ridge.sought(sums.geometry, found, correction) if is_seen or sums.imaging else None
    ridge = strongest.fitted() if strongest and is_seen else None
    if strongest and strongest.onto == "sum" and not is_seen:
        # A far field's pairs of neighbours are no cross-talk, even where they are too few to be seen.
        kept &= ~strongest.holds(pairs, strongest.rough_values)
        total, noise = by_offset(excess), by_offset(variance)
    # A hot pixel has no more light than its neighbour, and the dimmest pixels have many dark counts.
    light = np.minimum(avalanches[pairs.a], avalanches[pairs.b])
    lit_share = (light - np.percentile(light[kept], 5) / 2) / causes if is_seen else light
    follows_light = False
    if is_seen and (ridge is None or (ridge.is_at_zero and ridge.is_hidden)):
        adjacent = kept & pairs.is_adjacent[pairs.offset]
        follows_light = _follows_light(*(each[adjacent] for each in (excess, variance, causes, lit_share)))
        ridge = ridge if follows_light else None  # real cross-talk has a faint tail beyond the neighbours
    if follows_light and ridge is None:
        total = np.where(is_near, np.nan, total)
    lie_apart = ridge is not None
    if ridge is not None:
        assert strongest
        near_ridge = strongest.holds(pairs, ridge.spot.values)
        lie_apart = ridge.projected.onto == "sum" or not near_ridge[is_near[pairs.offset]].any()
        if lie_apart:
            kept &= ~near_ridge
            total, noise = by_offset(excess), by_offset(variance)
        elif ridge.is_hidden:
            total = np.where(is_near, np.nan, total)
        else:
            true = by_offset(ridge.pairs()[pairs.a, pairs.b] / correction[pairs.number])
            total, noise = total - true, noise + (2 * ridge.relative_area_error * true) ** 2
    # The sums of a narrower window are over all neighbours, so they serve only if none with hits is left out.
    is_whole = not (is_near[pairs.offset] & observed & ~kept & (variance > 0)).any()
    is_plain = found is sums.in_window and is_whole and not follows_light and (lie_apart or ridge is None)
    if is_plain and (prompt := _in_narrower_window(sums, pairs, total[is_near])):
        total[is_near], noise[is_near] = prompt
    corrected = crosstalk_by_offset(total, np.where(np.isnan(total), np.nan, noise), by_offset(causes))
    return OwnCrosstalk(corrected, uncorrected, is_seen, ridge is not None or follows_light, lie_apart)


def _follows_light(excess: Floats, variance: Floats, causes: Floats, lit_share: Floats) -> bool:
    """Whether adjacent pixels coincide far more often for each hit where both are lit.

    A dark count has cross-talk like any hit. But it has no partner, so this tells a near field from
    cross-talk.
    """
    order = np.argsort(lit_share)
    running = np.cumsum([excess[order], variance[order], causes[order]], axis=1)
    for last in np.searchsorted(running[2], np.multiply(_DIM_SHARES, running[2, -1])) if len(order) else ():
        dim, lit = running[:, last], running[:, -1] - running[:, last]
        surplus = lit[0] / lit[2] - _UNEVEN * max(dim[0], 0) / dim[2] - _UNEVEN_FLOOR
        if surplus > _SIGMAS * np.sqrt(lit[1] / lit[2] ** 2 + _UNEVEN**2 * (dim[1] + 1) / dim[2] ** 2):
            return True
    return False


class _Ridge(NamedTuple):
    """The more significant peak of the two projections of the distant pixels."""

    geometry: Geometry
    onto: str
    by_pair: tuple[Floats, Floats]  # the excess and its variance
    projected: SpotFit
    rough_values: Floats

    @classmethod
    def sought(cls, geometry: Geometry, found: Excess, correction: Floats) -> "_Ridge | None":
        distant = correction.copy()
        distant[geometry.by_offset(RADIUS).number] = np.nan
        values = found.recorded * distant, found.variance * distant**2
        fits = {onto: SpotFit.of(geometry, onto, *values) for onto in ONTO}
        spots = {onto: fit.strongest() for onto, fit in fits.items()}
        onto = max(spots, key=lambda each: spots[each][0])
        return (
            cls(geometry, onto, values, fits[onto], spots[onto][1]) if spots[onto][0] >= MIN_SIGMAS else None
        )

    def fitted(self) -> Peak | None:
        excess, variance = (symmetric(each, np.nan) for each in self.by_pair)
        return Projected(self.geometry, self.onto, excess, variance).peak()

    def holds(self, pairs: PairsByOffset, values: Floats) -> Any:
        """Flags the pairs that lie on a spot of these values."""
        cells = self.geometry.projection(self.onto)
        return self.projected.near(values).ravel()[cells.of_first[pairs.a] + cells.of_second[pairs.b]]


def _in_narrower_window(sums: PairSums, pairs: PairsByOffset, excess: Floats) -> tuple[Any, Any] | None:
    """The neighbours' excess and its variance in a narrower window, if their peak clearly lies in one.

    The rest of the window then gives the accidentals. Those of neighbours can be rarer there than far
    away: in real data from pixels that share a TDC, by a third.
    """
    if "prompt_counts" not in sums.r or not (sums.times and sums.has_sidebands):
        return None
    counts, chosen = sums.r.prompt_counts.values, pairs.is_adjacent[pairs.offset]
    widths = [width for width in sums.times.window / 2 ** np.arange(_HALVINGS) if width >= _LEAST_BINS]
    shares = sums.times.summed_close_pairs(pairs.a[chosen], pairs.b[chosen], widths)
    if len(shares) < 3 or shares[0] <= 0:
        return None
    shares /= shares[0]
    adjacent = pairs.is_adjacent[pairs.distance <= RADIUS]
    seen = counts[adjacent, : len(shares)].sum(axis=0)
    expected = shares * max(seen[0] - excess[adjacent].sum(), 0)
    # Rings from the window's edge inwards that show nothing of the peak. The last of them is a margin.
    plain = -np.diff(seen) < 1 - np.diff(expected) + 2 * np.sqrt(abs(np.diff(expected)))
    halving = int(np.cumprod(plain).sum()) - 1
    if halving < 1 or shares[halving] > 0.6:
        return None
    if seen[halving + 1] - expected[halving + 1] < 5 * np.sqrt(seen[halving + 1] + 1):
        return None
    on = counts[:, halving]
    chance = accidentals(shares[halving], 1 - shares[halving], counts[:, 0] - on)
    return on - chance.expected, on + chance.variance
