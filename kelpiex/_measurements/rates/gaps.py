"""Finds idle frames that are bunched more than chance allows, for `dcr` and for the checks."""

from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from kelpiex._engine.frames import Frames
from kelpiex._engine.tally import Tally, Totals
from kelpiex._physics.sensor.rates import after_gaps, most_lost_frames
from kelpiex._tiles.tile import Grid, Tile


@dataclass
class _Flags:
    idle: bytearray = field(default_factory=bytearray)
    n_busy: int = 0  # frames of tiles without an idle one, which wait to be appended


@dataclass(frozen=True)
class GapSum:
    """The counts of `after_gaps`. They depend a little on where tasks begin, so only a verdict is kept."""

    lookahead = 0

    def start(self, grid: Grid, n_files: int) -> _Flags:
        return _Flags()

    def add(self, flags: _Flags, tile: Tile) -> None:
        if (idle := tile.idle) is None:
            flags.n_busy += len(tile.own)
        else:
            flags.idle += bytes(flags.n_busy)
            flags.idle += idle[slice(tile.n_own) if tile.kept is None else tile.own].tobytes()
            flags.n_busy = 0

    def totals(self, flags: _Flags) -> Totals:
        # Of the frames that wait, only the first can follow a gap.
        counts = after_gaps(np.frombuffer(flags.idle + bytes(min(flags.n_busy, 1)), bool))
        counts[0, 0] += max(flags.n_busy - 1, 0)
        return {"after_gaps": Tally.of(counts, "gap", "fate")}


def gap_sums(frames: Frames, *, drop_idle: bool) -> list[GapSum]:
    """There is none where the user has decided what idle frames are."""
    return [GapSum()] if frames.reading.grid.screened and not drop_idle else []


def doubtful_frames(gaps: xr.Dataset | None = None) -> int:
    """From the totals of `gap_sums`."""
    return 0 if gaps is None else most_lost_frames(gaps.variables["after_gaps"].values)
