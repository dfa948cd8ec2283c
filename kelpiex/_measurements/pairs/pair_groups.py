"""Splits the pixels of a pair search into the two groups that `coincidences` takes."""

from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.sparse import csgraph

from kelpiex._camera.frame import SIDE
from kelpiex._measurements.pairs.excess import PairSums
from kelpiex._physics.fitting.significance import log_chance, sigmas
from kelpiex._physics.imaging.crosstalk import RADIUS, Crosstalk
from kelpiex._physics.imaging.pixel_pairs import symmetric
from kelpiex._schema.labelled import as_result
from kelpiex._util.errors import KelpieError

Group = list[tuple[int, int]]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_MOST_RINGS = 8
_SIGMAS = 3
_LEAST_OWN = 0.5  # of a pixel's pairs; the others are its neighbours' cross-talk
_NEGLIGIBLE, _TOLERATED = 0.005, 0.03  # shares of the pairs that a ring may be seen to hold, and may hide
_TOLERANCE = 1.1  # in a sum over many pairs, small errors of their accidentals add up
_HOT = 10  # times the median


def pair_groups(found: xr.Dataset, *, min_share: float = 0.0) -> tuple[Group, Group]:
    """Split the pixels of the pairs that were found into groups A and B, and add the wings of their spots.

    Pixels that are too faint to be significant alone can hold most of a spot's pairs. So each group takes
    in the ring of pixels around it, again and again, until the data shows that a ring is empty. The faint
    copy of a spot's pairs that cross-talk gives its neighbours does not count. If the search listed no
    pair, the groups start from the two squares of 3 x 3 pixels that have most pairs, if that is significant.

    If no pair was listed, the groups start from the best two squares of 3 x 3 pixels, provided that they
    are significant. In simulated runs with 1,000 to 4,000 pairs, the groups held 95 to 100 % of them.

    Args:
        found: A result of `find_pairs`.
        min_share: Leaves out pixels with less than this share of the pairs of their group's best pixel.

    Returns:
        `(a, b)`: two sorted lists of (row, col) with no pixel in common.

    Raises:
        KelpieError: The search found no pair.

    Examples:
        >>> spots = {"spot_a": [(8, 8)], "spot_b": [(20, 20)], "pairs_per_frame": 0.5}
        >>> _ = kx.simulate("spots", n_files=1, nframes=2000, tail=False, **spots)
        >>> kx.pair_groups(kx.find_pairs(kx.open_run("spots", clock_period_s=100e-9)))
        ([(8, 8)], [(20, 20)])
    """
    found = as_result(found, "find_pairs")
    if not isinstance(min_share, Real) or not 0 <= float(min_share) <= 1:
        raise KelpieError(f"min_share is {min_share!r}. Give a share from 0 to 1.")
    with np.errstate(divide="ignore", invalid="ignore"):
        sums = PairSums(found, imaging=False) if "time_counts" in found else None
        sides = _sides(found) if found.excess.size else sums and _faint_spots(sums)
        if sides and sums:
            sides = _with_wings(sides[0], sums)
    if not sides:
        raise KelpieError(
            f"{found.attrs.get('run', 'The search')}: there is no significant pair of distant pixels. "
            "Take more frames, or name the pixels yourself."
        )
    groups, strength = sides
    a, b = (
        group & (strength >= min_share * strength[group].max()) if min_share else group for group in groups
    )
    return [(row, col) for row, col in np.argwhere(a).tolist()], [
        (row, col) for row, col in np.argwhere(b).tolist()
    ]


def _sides(found: xr.Dataset) -> tuple[Flags, Floats]:
    """Maps of the sensor: the listed pixels of A and of B, and each pixel's pairs with the other side."""
    ends = np.column_stack([found[name].values for name in ("row_a", "col_a", "row_b", "col_b")])
    pixels, index = np.unique(ends.reshape(-1, 2), axis=0, return_inverse=True)
    first, second = index.reshape(-1, 2).T
    excess = found.excess.fillna(found.excess_upper).fillna(found.excess_uncorrected).values.ravel()

    # Where pairs contradict each other, the tree of the strongest ones decides who faces whom.
    weakness = np.zeros((len(pixels), len(pixels)))
    weakness[first, second] = 1 + excess.max() - excess
    tree = csgraph.minimum_spanning_tree(weakness)
    n_sets, set_of = csgraph.connected_components(tree, directed=False)
    in_b = np.zeros(len(pixels), bool)
    axis = pixels[second[excess.argmax()]] - pixels[first[excess.argmax()]]
    for members in (np.flatnonzero(set_of == each) for each in range(n_sets)):
        odd = csgraph.dijkstra(tree, directed=False, indices=members[0], unweighted=True)[members] % 2 == 1
        # Sets that no pair joins are turned to face the same way as the strongest pair.
        facing = (pixels[members[odd]].mean(axis=0) - pixels[members[~odd]].mean(axis=0)) @ axis
        in_b[members] = odd if facing >= 0 else ~odd

    across = excess * (in_b[first] != in_b[second])
    groups, strength = np.zeros((2, SIDE, SIDE), bool), np.zeros((SIDE, SIDE))
    groups[in_b.astype(int), *pixels.T] = True
    strength[*pixels.T] = np.bincount(first, across, len(pixels)) + np.bincount(second, across, len(pixels))
    return groups, strength


def _faint_spots(sums: PairSums) -> tuple[Flags, Floats] | None:
    """As `_sides`, where no two pixels are significant, but two squares of 3 x 3 pixels are."""
    window, geometry = sums.in_window, sums.geometry
    if not window.common.separable:
        return None
    judged = symmetric(~np.isnan(window.recorded)) & ~geometry.neighbours(int(sums.r.crosstalk_radius) + 2)
    near = geometry.neighbours(1)
    boxes, chance = sparse.csr_array(near * 1.0), window.ratio * window.control + window.common.counts
    squares = [np.where(judged, symmetric(each * 1.0), 0) for each in (window.counts, window.control, chance)]
    on, off, expected = (boxes @ (boxes @ each).T for each in squares)
    expected *= _TOLERANCE
    ratio = np.where(off > 0, expected / off, np.nanmean(window.ratio))
    height = np.nan_to_num((on - expected) / np.sqrt(ratio * (on + off) + 1))
    best = np.unravel_index(height.argmax(), height.shape)
    log_p = log_chance(on[best], off[best], ratio[best])
    if not sigmas(log_p, int(sums.r.n_tested)) >= float(sums.r.min_significance):
        return None
    groups, strength, (rows, cols) = np.zeros((2, SIDE, SIDE), bool), np.zeros((SIDE, SIDE)), geometry.places
    ends = sorted(best, key=lambda pixel: (rows[pixel], cols[pixel]))
    for group, own, other in zip(groups, ends, ends[::-1], strict=True):
        pairs = (squares[0] - squares[2])[near[other]].sum(axis=0) * near[own]
        chosen = pairs >= pairs.max() / 2
        group[rows[chosen], cols[chosen]], strength[rows[chosen], cols[chosen]] = True, pairs[chosen]
    return None if (groups[0] & groups[1]).any() else (groups, strength)


def _with_wings(groups: Flags, sums: PairSums) -> tuple[Flags, Floats]:
    found = sums.r
    pairs = sums.in_frame if sums.pixels_have_delays else sums.in_window
    radius, places = int(found.crosstalk_radius), sums.geometry.places
    distant = ~sums.geometry.neighbours(radius)
    squares = [np.nan_to_num(symmetric(each)) * distant for each in (pairs.recorded, pairs.variance)]
    chance = np.nan_to_num(
        Crosstalk(found.crosstalk.values, found.crosstalk_error.values).within(RADIUS).chance
    )

    def on_sensor(values: NDArray[Any]) -> Floats:
        sensor = np.zeros((SIDE, SIDE))
        sensor[places] = values
        return sensor

    def partners_of(group: Flags) -> tuple[Floats, Floats, Flags]:
        """Each pixel's pairs with the group, their variance, and whether they are largely its own."""
        excess, variance = (on_sensor(each[group[places]].sum(axis=0)) for each in squares)
        own = excess
        for _ in range(2):
            own = excess - ndimage.correlate(own, chance, mode="constant")
        return own, variance, own > _LEAST_OWN * excess

    hits, observed = on_sensor(sums.hits), on_sensor(sums.n_frames) > 0
    for side in range(2):
        if (kept := groups[side] & partners_of(groups[1 - side])[2]).any():
            groups[side] = kept
    # Only what is seen to hold pairs has a next ring. That reaches across masked pixels.
    seen = groups.copy()
    for side in [0, 1] * _MOST_RINGS:
        # A pixel beside the other group would add their cross-talk to the pairs.
        free = observed & ~ndimage.maximum_filter(groups[1 - side], 2 * radius + 1)
        around = ndimage.maximum_filter(seen[side], 3)
        if (ring := around & ~seen[side] & free).any():
            added, hold_pairs = _wing(ring, seen[side] & observed, hits, *partners_of(groups[1 - side]))
            groups[side] |= added
            seen[side] |= hold_pairs | (around & ~observed & hold_pairs.any())
    return groups, np.where(groups[0], partners_of(groups[1])[0], partners_of(groups[0])[0])


def _wing(
    ring: Flags, group: Flags, hits: Floats, pairs: Floats, variance: Floats, is_own: Flags
) -> tuple[Flags, Flags]:
    """The pixels of the ring that join the group, and those that are seen to hold pairs."""
    total, total_error = pairs[group].sum(), np.sqrt(variance[group].sum())
    significant = ring & is_own & (pairs > np.maximum(_SIGMAS * np.sqrt(variance), _NEGLIGIBLE * total / 3))
    # A hot pixel would bring far more noise than pairs.
    rest = ring & ~significant & (hits <= _HOT * (np.median(hits[ring]) + 1))
    held, error = pairs[rest].sum(), np.sqrt(variance[rest].sum())
    is_seen = held > max(_SIGMAS * error, _NEGLIGIBLE * total)
    may_matter = held + 2 * error > max(_TOLERATED * total, total_error)
    return significant | (rest & (is_seen or may_matter)), significant | (rest & is_seen)
