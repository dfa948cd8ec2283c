"""Leaves out more frames than are left out by default: small garbage, and frames above a size."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._camera.frame import PIXELS, SATURATED
from kelpiex._dataset.filters import filtered
from kelpiex._engine.frames import frames_of
from kelpiex._physics.sensor.bursts import SAME_CODE_HITS, frame_sizes, of_one_value
from kelpiex._tiles.hits import Hits
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import whole_number


def drop_bursts(ds: xr.Dataset, *, max_hits: int | None = None) -> xr.Dataset:
    """Leave out the bursts that the check `bursts` names, whether they are garbage or light.

    Every analysis already leaves out the frames that are certainly garbage. This also drops a frame of
    timestamps in which most hits, and as few as 24, have the very same code, and frames above a size.

    Args:
        ds: A run. Call this before selecting pixels, since it judges a frame by those that are left.
        max_hits: Also leaves out the frames with more hits, or counts, than this. Where a run needs
            it, the check suggests a value. Count programs always need it.

    Returns:
        The lazy run, in which those frames are NaN. Analyses keep their compiled path, their `n_frames`
        is lower by the frames left out, and their `notes` state the rule.

    Examples:
        >>> _ = kx.simulate("bursts", program="ORC", n_files=1, nframes=500, tail=False, bursts=3)
        >>> int(kx.hitmap(kx.drop_bursts(kx.open_run("bursts"), max_hits=200)).n_frames.max())
        497
    """
    frames = frames_of(ds)
    if max_hits is not None:
        max_hits = whole_number("max_hits", max_hits, 0, PIXELS * SATURATED)
    elif not frames.is_timestamps:
        raise KelpieError(
            f"{frames.name} holds counts, so a burst is known by its size alone. Give max_hits; "
            "kelpiex check suggests a value."
        )
    unmasked = np.zeros(PIXELS, bool)
    unmasked[frames.sensor_pixels()] = ~frames.masked.values.ravel()
    by = _NoBursts(not frames.is_timestamps, max_hits, None if unmasked.all() else unmasked)
    return filtered(frames.ds, frames.field, by)


@dataclass(frozen=True, eq=False)
class _NoBursts:
    counts: bool
    max_hits: int | None
    judged: NDArray[np.bool_] | None  # by pixel; raw files would also show those that are not selected
    drops_frames = True

    @property
    def description(self) -> str:
        rules = [] if self.counts else [f"most hits, and at least {SAME_CODE_HITS}, have one code"]
        rules += [] if self.max_hits is None else [f"there are more than {self.max_hits:,} hits"]
        return f"Bursts are left out: the frames in which {', or '.join(rules)}."

    def keep(self, hits: Hits) -> NDArray[np.bool_]:
        if self.judged is not None:
            hits = hits.where(self.judged[hits.pixel])
        kept = np.ones(len(hits.starts) - 1, bool)
        if not self.counts:
            kept[of_one_value(hits.starts, hits.value, False, SAME_CODE_HITS)[:, 0]] = False
        if self.max_hits is not None:
            kept &= frame_sizes(hits.starts, hits.value, counts=self.counts) <= self.max_hits
        return kept
