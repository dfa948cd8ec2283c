"""Splits the pixels of a pair search into the two groups that `coincidences` takes."""

from numbers import Real

import numpy as np
import xarray as xr
from scipy.sparse import csgraph

from kelpiex._schema.labelled import as_result
from kelpiex._util.errors import KelpieError

Group = list[tuple[int, int]]


def pair_groups(found: xr.Dataset, *, min_share: float = 0.1) -> tuple[Group, Group]:
    """Split the pixels of the pairs that were found into groups A and B.

    Args:
        found: A result of `find_pairs`.
        min_share: Leaves out pixels with less than this share of the excess of their group's
            best pixel. Cross-talk gives the neighbours of a spot such a faint copy of its pairs.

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
    if not found.excess.size:
        raise KelpieError(
            f"{found.attrs.get('run', 'The search')}: there is no significant pair of distant pixels. "
            "Take more frames, widen window_s, or name the pixels yourself."
        )
    ends = np.column_stack([found[name].values for name in ("row_a", "col_a", "row_b", "col_b")])
    pixels, index = np.unique(ends.reshape(-1, 2), axis=0, return_inverse=True)
    first, second = index.reshape(-1, 2).T
    excess = found.excess.values.ravel()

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
    strength = np.bincount(first, across, len(pixels)) + np.bincount(second, across, len(pixels))
    a, b = (
        [(row, col) for row, col in pixels[side & (strength >= min_share * strength[side].max())].tolist()]
        for side in (~in_b, in_b)
    )
    return a, b
