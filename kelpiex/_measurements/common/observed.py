"""Which frames of a tile count, for sums that treat a group of pixels as one detector."""

import numpy as np

from kelpiex._tiles.hits import Pixels
from kelpiex._tiles.tile import Flags, Tile


def observed_frames(tile: Tile, *groups: Pixels | slice) -> Flags:
    """For each frame, look-ahead included: it is selected, and a pixel of every group has observed it."""
    observed = np.ones(tile.n_frames, bool) if tile.kept is None else tile.kept
    for group in groups if tile.unobserved is not None else ():
        assert tile.unobserved is not None
        observed = observed & ~tile.unobserved[:, group].all(axis=1)
    return observed
