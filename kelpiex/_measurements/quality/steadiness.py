"""Whether the frames of a run are alike: bursts stand out from it, and flicker runs through it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._measurements.quality.frame_sums import FEWEST_HITS, Moments, Suspect

_SIGMAS = 5
# In widths from the median to the 95th percentile. Thermal light passes it in one frame of 10^12.
_FAR_OUT = 12
# Photon pairs and cross-talk bring one more hit with a hit at most, and so add less to the Fano factor.
_BEYOND_PAIRS = 1.5


@dataclass(frozen=True)
class Steadiness:
    frames: NDArray[np.int64]  # by their hits, without those of one code
    n_one_code: int
    one_code_hits: int
    stripes: Moments
    next_frame: Moments
    suspects: list[Suspect]
    paths: Sequence[str]

    @classmethod
    def of(cls, sums: xr.Dataset, paths: Sequence[str]) -> "Steadiness":
        """From the totals of `FrameSums`."""
        frames = sums["frames"].values
        n_one_code, one_code_hits = sums["one_code"].values.tolist()
        stripes, next_frame = (Moments(*each) for each in sums["moments"].values.tolist())
        suspects = [Suspect(*each) for each in sums["suspects"].values.tolist()]
        used = frames[: np.flatnonzero(frames).max(initial=0) + 1]
        return cls(used, n_one_code, one_code_hits, stripes, next_frame, suspects, paths)

    def name_of(self, burst: Suspect) -> str:
        file = PurePath(self.paths[burst.file]).name or f"file {burst.file}"
        return f"frame {burst.frame} of {file} ({burst.hits:,} hits)"

    @property
    def n_frames(self) -> int:
        return int(self.frames.sum()) + self.n_one_code

    @cached_property
    def max_hits(self) -> int:
        median, high = np.searchsorted(self.frames.cumsum(), np.array([0.5, 0.95]) * self.frames.sum())
        return int(median + _FAR_OUT * (high - median) + FEWEST_HITS)

    @cached_property
    def n_too_large(self) -> int:
        return int(self.frames[self.max_hits + 1 :].sum())

    @property
    def n_bursts(self) -> int:
        return self.n_one_code + self.n_too_large

    @property
    def burst_hits(self) -> int:
        return self.one_code_hits + int(
            (self.frames * np.arange(len(self.frames)))[self.max_hits + 1 :].sum()
        )

    @property
    def bursts(self) -> list[Suspect]:
        """Where they crowd, not all are known by name."""
        return [each for each in self.suspects if each.one_code or each.hits > self.max_hits]

    def flicker(self, own_variance: float, exclusion: float) -> float:
        """The rms over the mean of a frame's brightness, or 0 if it is not significant.

        `own_variance` is that of a frame's hits if pixels were independent. `exclusion` is the negative
        correlation of two stripes, between which a pixel's one hit has to choose.
        """
        n, size = self.frames.sum(), np.arange(len(self.frames))
        mean = self.frames @ size / n
        variance = self.frames @ (size - mean) ** 2 / n
        excess = max(variance - own_variance, 0)
        in_all = excess / mean**2
        noise = _SIGMAS * math.sqrt((2 * own_variance**2 + mean) / n)
        estimates = [
            _correlation(self.next_frame, 0),
            # A free-running laser makes stripes correlate too, but leaves the frame's total steady.
            min(_correlation(self.stripes, exclusion), in_all) * (excess > noise),
            in_all * (excess > _BEYOND_PAIRS * mean + noise),
        ]
        return math.sqrt(max(estimates))


def _correlation(sums: Moments, exclusion: float) -> float:
    """The covariance over the product of the means, or 0 if it is not significant."""
    if not sums.x or not sums.y:
        return 0.0
    by_chance = sums.x * sums.y / sums.n
    excess = sums.xy - by_chance * (1 - exclusion)
    noise = math.sqrt(max(0, (sums.xx - sums.x**2 / sums.n) * (sums.yy - sums.y**2 / sums.n)) / sums.n)
    return excess / by_chance if excess > _SIGMAS * (noise + 1) else 0.0
