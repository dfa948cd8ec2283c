"""Each pixel's hits and frames, which most measurements need."""

from dataclasses import dataclass

import numpy as np

from kelpiex._engine.frames import Frames
from kelpiex._engine.tally import Tally, Totals
from kelpiex._tiles.tile import Grid, Tile
from kelpiex._util.errors import KelpieError

_TILES_AT_ONCE = 14  # their sum's scratch array then needs no fresh pages


def hit_sum(frames: Frames, *, by_file: bool = False, drop_idle: bool = False) -> "HitSum":
    if drop_idle and "idle" not in frames.ds.variables:
        raise KelpieError(f"{frames.name} has lost its `idle` coordinate, which drop_idle needs. Keep it.")
    return HitSum(bool(by_file), bool(drop_idle))


class _OfFile:
    def __init__(self, n_pixels: int) -> None:
        # Those of each tile, added many at a time, since every addition hands the GIL to another thread.
        self.hits = [np.zeros(n_pixels, np.int64)]
        self.saturated = self.hits.copy()
        self.n_frames: int | np.ndarray = 0
        self.n_idle = 0


@dataclass(frozen=True)
class _State:
    grid: Grid
    n_files: int
    files: dict[int, _OfFile]


@dataclass(frozen=True)
class HitSum:
    """`hits`, `n_frames`, `idle_frames`, and for counts `saturated_frames`. A masked pixel has no frames."""

    by_file: bool
    drop_idle: bool
    lookahead = 0

    def start(self, grid: Grid, n_files: int) -> _State:
        return _State(grid, n_files, {})

    def add(self, state: _State, tile: Tile) -> None:
        file = tile.file * self.by_file
        if file not in state.files:
            state.files[file] = _OfFile(state.grid.n_pixels)
        total = state.files[file]
        sums, n_frames = tile.pixel_sums(drop_idle=self.drop_idle)
        total.hits.append(sums.hits)
        if state.grid.counts:
            total.saturated.append(sums.saturated)
        if len(total.hits) > _TILES_AT_ONCE:
            total.hits, total.saturated = [np.sum(total.hits, axis=0)], [np.sum(total.saturated, axis=0)]
        total.n_frames += n_frames
        total.n_idle += sums.n_idle

    def totals(self, state: _State) -> Totals:
        grid, by_file = state.grid, {"file": state.n_files} if self.by_file else {}
        names = ["hits", "n_frames", *(["saturated_frames"] if grid.counts else [])]
        totals = {name: Tally(by_file | grid.sizes) for name in names} | {"idle_frames": Tally(by_file)}
        for file, total in state.files.items():
            hits, saturated = np.sum(total.hits, axis=0), np.sum(total.saturated, axis=0)
            for name, sums in zip(names, (hits, total.n_frames * grid.unmasked, saturated), strict=False):
                totals[name].add(sums, file * grid.n_pixels)
            totals["idle_frames"].add(np.array([total.n_idle]), file)
        return totals
