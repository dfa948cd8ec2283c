"""Cross-talk between neighbouring pixels in a joint distribution: measuring it, and taking it out.

Each hit fires the pixel at an offset with a chance x. With X the square of those chances and A = 1 + X,
the observed excess is the off-diagonal part of `A.T @ (pairs + diag(primary hits)) @ A`. That holds the
coincidences of a hit with its own cross-talk, and those of its cross-talk with its partner photon.
"""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import sparse

from kelpiex._physics.common_light import CROSSTALK_RADIUS
from kelpiex._physics.pixel_pairs import Geometry, pair_number

Floats = NDArray[np.float64]
OFFSETS = np.arange(-CROSSTALK_RADIUS, CROSSTALK_RADIUS + 1)
_ROUNDS = 3


class Neighbours:
    def __init__(self, joint: xr.Dataset) -> None:
        geometry = Geometry(joint.row.values, joint.col.values)
        rows, cols = geometry.places
        near = geometry.neighbours(CROSSTALK_RADIUS) & ~np.eye(len(rows), dtype=bool)
        self.cause, self.effect = np.nonzero(near)
        down, right = (each[self.effect] - each[self.cause] + CROSSTALK_RADIUS for each in (rows, cols))
        self.offset = down * len(OFFSETS) + right  # flat in (row_offset, col_offset)
        self.hits = joint.hits.transpose("row", "col").values.ravel().astype(np.float64)
        # A pixel that records only its first photon may have fired before the cross-talk comes.
        n_frames = np.maximum(joint.n_frames.transpose("row", "col").values.ravel(), 1)
        occupancy = np.clip(self.hits / n_frames, 1e-12, 1 - 1e-6)
        self.first_only = "time_counts" in joint
        ready = occupancy / -np.log1p(-occupancy) if self.first_only else np.ones(len(occupancy))
        # Where runs with different masks were pooled, it was observed in only some of its neighbour's frames.
        together = joint.pair_frames.values[0][pair_number(self.cause, self.effect)]
        self.ready = ready[self.effect] * together / n_frames[self.cause]
        self._ready_in_reverse = ready[self.cause] * together / n_frames[self.effect]

    @property
    def causes(self) -> Floats:
        """For each (cause, effect): the coincidences of the two, were their chance 1. Either can be first."""
        return self.hits[self.cause] * self.ready + self.hits[self.effect] * self._ready_in_reverse

    def added(self, chances: Floats, pairs: Floats) -> Floats:
        """What cross-talk adds to the square of true `pairs`, which holds no NaN."""
        each = chances.ravel()[self.offset] * self.ready
        spread = sparse.csr_array((each, (self.effect, self.cause)), pairs.shape)
        primary = self.hits - spread @ (self.hits - spread @ self.hits)
        once = spread @ (pairs + np.diag(primary))
        added = np.asarray(once + once.T + spread @ once.T)
        if self.first_only:  # a neighbour that the partner photon has fired cannot fire again
            added[self.cause, self.effect] -= 2 * each * pairs[self.cause, self.effect]
        return added

    def removed(self, chances: Floats, excess: Floats) -> Floats:
        pairs = np.zeros_like(excess)
        for _ in range(_ROUNDS):
            pairs = np.nan_to_num(excess - self.added(chances, pairs))
        return np.where(np.isnan(excess), np.nan, pairs)

    def measured(self, excess: Floats, variance: Floats) -> tuple[Floats, Floats]:
        """The chances by offset and their errors, of a run without true pairs. NaN without any causes."""
        seen = ~np.isnan(excess[self.cause, self.effect])

        def by_offset(values: Any) -> Floats:
            return np.bincount(self.offset[seen], values[seen], len(OFFSETS) ** 2).astype(np.float64)

        causes, chances = by_offset(self.causes), np.zeros(len(OFFSETS) ** 2)
        causes[len(causes) // 2] = np.inf  # a pixel and itself
        for _ in range(_ROUNDS):
            rest = excess - self.added(chances, np.zeros_like(excess))
            chances += by_offset(rest[self.cause, self.effect]) / np.maximum(causes, 1)
        errors = np.sqrt(np.maximum(by_offset(variance[self.cause, self.effect]), 1)) / np.where(
            causes, causes, np.nan
        )
        return chances.reshape(len(OFFSETS), -1), errors.reshape(len(OFFSETS), -1)

    def shifts(self, errors: Floats, observed: NDArray[np.bool_]) -> list[tuple[Any, Any, Floats]]:
        """For each independent offset: the two pixels, and how far its chance's error moves their excess."""
        moves = errors.ravel()[self.offset] * self.causes * observed[self.cause, self.effect]
        mirrored = np.minimum(self.offset, len(OFFSETS) ** 2 - 1 - self.offset)
        chosen = (mirrored == each for each in range(len(OFFSETS) ** 2 // 2))
        return [(self.cause[each], self.effect[each], moves[each]) for each in chosen]
