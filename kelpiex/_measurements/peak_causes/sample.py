"""The sum behind `explain_peak`: a bounded list of the pairs of hits in frames drawn from the whole run."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._engine.files import FileTable
from kelpiex._engine.tally import MOST_SAMPLED, RANK, Tally, Totals
from kelpiex._tiles.tile import Grid, Tile

N_STRETCHES = 256
_CODES = MAX_CODE + 1
_MOST_RANKS = 2**20
_CELLS_AT_ONCE = 2**16
_MIX = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def stretches_of(files: FileTable) -> NDArray[np.int64]:
    """For each file: its first stretch of the run, how many it has, its first frame, and its span."""
    n_files = len(files.ids)
    each = max(N_STRETCHES // n_files, 1)
    first = np.arange(n_files) * min(each * n_files, N_STRETCHES) // n_files
    return np.column_stack([first, np.full(n_files, each), files.first, files.last + 1 - files.first])


def files_of(stretches: NDArray[np.int64]) -> NDArray[np.int64]:
    """A number for the file of each stretch. In a long run, several files share one."""
    return np.arange(len(np.unique(stretches[:, 0]))).repeat(stretches[0, 1])


@dataclass
class _Listed:
    sample: Tally
    cells: NDArray[np.int64]
    frames: NDArray[np.int64]  # (lag,)
    is_a: NDArray[np.bool_]  # (pixel,)
    n_waiting: int = 0  # cells that were counted since the sample was last cut
    limit: int = 2**63 - 1  # a frame whose cells begin above it cannot enter the sample


@dataclass(frozen=True, eq=False)
class PairSample:
    """Each frame gets a random rank and half from its number, so the sample is the same in every read."""

    pixels: NDArray[np.int64]  # the flat positions of both groups, each once
    pair_of: NDArray[np.int32]  # (pixel as A, pixel as B): the pair's number, or -1
    stretches: NDArray[np.int64]
    lookahead = 1

    @staticmethod
    def sizes(n_pairs: int) -> dict[str, int]:
        rest = {
            "stretch": N_STRETCHES,
            "half": 2,
            "lag": 2,
            "pair": n_pairs,
            "code_a": _CODES,
            "code_b": _CODES,
        }
        return {RANK: min(_MOST_RANKS, 2**62 // math.prod(rest.values()))} | rest

    def start(self, grid: Grid, n_files: int) -> _Listed:
        sizes = self.sizes(int(self.pair_of.max()) + 1)
        cells = np.empty(_CELLS_AT_ONCE + 2 * sizes["pair"], np.int64)
        return _Listed(Tally(sizes), cells, np.zeros(2, np.int64), self.pair_of.max(axis=1) >= 0)

    def add(self, state: _Listed, tile: Tile) -> None:
        state.frames += tile.frame_pairs(1)
        hits, sizes, frame = tile.hits(self.pixels), state.sample.sizes, 0
        place = (tile.file, tile.first, self.stretches[tile.file], sizes[RANK], sizes["pair"])
        while frame < tile.n_own:
            frame, n = _list_pairs(
                *hits, frame, tile.n_own, state.is_a, self.pair_of, *place, state.limit, state.cells
            )
            state.sample.count(state.cells[:n])
            state.n_waiting += n
            if state.n_waiting > MOST_SAMPLED:
                state.limit, state.n_waiting = int(state.sample.packed().flat()[1].max()), MOST_SAMPLED // 2

    def totals(self, state: _Listed) -> Totals:
        return {"sample": state.sample, "frames": Tally.of(state.frames, "lag")}


@kernel
def _list_pairs(
    starts: Array,
    pixel: Array,
    code: Array,
    start: int,
    n_own: int,
    is_a: Array,
    pair_of: Array,
    file: int,
    first: int,
    stretches: Array,
    n_ranks: int,
    n_pairs: int,
    limit: int,
    cells: Array,
) -> tuple[int, int]:
    """Lists cells from frame `start` on, until `cells` is full. Returns the next frame and their number."""
    n = 0
    for frame in range(start, n_own):
        if n >= _CELLS_AT_ONCE:
            return frame, n
        own, following = starts[frame], starts[frame + 1]
        end = starts[min(frame + 2, len(starts) - 1)]
        if (following == own) | (end < own + 2):
            continue
        # The output function of the generator SplitMix64.
        bits = np.uint64((file << 32) + first + frame + 1) * _MIX[0]
        bits = (bits ^ (bits >> np.uint64(30))) * _MIX[1]
        bits = (bits ^ (bits >> np.uint64(27))) * _MIX[2]
        random = np.int64(bits >> np.uint64(32))
        rank, half = (random >> 1) * n_ranks >> 31, random & 1
        stretch = stretches[0] + (first + frame - stretches[2]) * stretches[1] // stretches[3]
        head = ((rank * N_STRETCHES + stretch) * 2 + half) * 2
        if head * n_pairs * _CODES * _CODES > limit:
            continue
        for a in range(own, following):
            if not is_a[pixel[a]]:
                continue
            for b in range(own, end):
                pair = pair_of[pixel[a], pixel[b]]
                if pair >= 0:
                    lag = np.int64(b >= following)
                    cells[n] = (((head + lag) * n_pairs + pair) * _CODES + code[a]) * _CODES + code[b]
                    n += 1
    return n_own, n
