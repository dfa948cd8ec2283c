"""Finds idle frames that are bunched more than chance allows, for `dcr` and for the checks."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from kelpiex._engine.frames import Frames
from kelpiex._engine.tally import Tally, Totals
from kelpiex._physics.sensor.rates import after_gaps, most_lost_frames
from kelpiex._tiles.tile import Grid, Tile


@dataclass(frozen=True)
class GapSum:
    """The counts of `after_gaps`. They depend a little on where tasks begin, so only a verdict is kept."""

    lookahead = 0

    def start(self, grid: Grid, n_files: int) -> bytearray:
        return bytearray()

    def add(self, flags: bytearray, tile: Tile) -> None:
        if (idle := tile.idle) is None:
            flags += bytes(tile.n_own if tile.kept is None else len(tile.own))
        else:
            flags += idle[slice(tile.n_own) if tile.kept is None else tile.own].tobytes()

    def totals(self, flags: bytearray) -> Totals:
        return {"after_gaps": Tally.of(after_gaps(np.frombuffer(flags, bool)), "gap", "fate")}


def gap_sums(frames: Frames, *, drop_idle: bool) -> list[GapSum]:
    """There is none where the user has decided what idle frames are."""
    return [GapSum()] if frames.reading.grid.screened and not drop_idle else []


def doubtful_frames(gaps: xr.Dataset | None = None) -> int:
    """From the totals of `gap_sums`."""
    return 0 if gaps is None else most_lost_frames(gaps.variables["after_gaps"].values)
