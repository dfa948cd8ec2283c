"""The time differences between two groups of pixels of any size, summed over their pairs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy import int32, uint32, uint64
from numpy.typing import NDArray

from kelpiex._camera.frame import MAX_CODE
from kelpiex._compat.numba_internals import Array, kernel
from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.common.observed import observed_frames
from kelpiex._tiles.hits import Pixels
from kelpiex._tiles.tile import Grid, Tile

BLOCKS = 32  # the scatter between this many stretches of frames gives errors that are good to 13 %
Pairing = Literal["all", "within", "one_to_one"]


class _Counters(NamedTuple):
    same_frame: Array  # (block, difference of ticks)
    shifted: Array  # (lag from 1, difference of ticks)
    in_window: Array  # (block, lag from 1)
    frames: Array  # (block, lag)
    singles: Array  # (block, arm, tick)
    by_member: Array  # (member, tick), where the pairing needs it
    untimed: Array  # (code,)


@dataclass(frozen=True, eq=False)
class G2Sum:
    """Times are whole ticks from 0, so that the singles predict the differences exactly.

    A pixel's member number is its place in its arm. `"within"` pairs all with all, less each member with
    itself, and `"one_to_one"` pairs each member with itself only.
    """

    pixels: Pixels
    members: NDArray[np.int32]  # (arm, place in `pixels`), or -1
    pairing: Pairing
    ticks: NDArray[np.int32]  # (code, place in `pixels`), or -1; the last row serves all later codes
    n_ticks: int
    ticks_per_bin: int  # odd
    half: int  # bins on each side of zero
    lookahead: int
    block_frames: int
    listed: bool  # whether the tile lists just `pixels`; else they are all its pixels, in order

    @property
    def _reach(self) -> int:
        return self.half * self.ticks_per_bin + self.ticks_per_bin // 2

    @property
    def n_members(self) -> int:
        return int(self.members.max()) + 1

    def start(self, grid: Grid, n_files: int) -> _Counters:
        n_differences = 2 * max(self.n_ticks, self._reach) + 1
        n_listed = {"all": 0, "within": 1, "one_to_one": 2}[self.pairing] * self.n_members
        return _Counters(
            np.zeros((BLOCKS, n_differences), np.int64),
            np.zeros((self.lookahead, n_differences), np.int64),
            np.zeros((BLOCKS, self.lookahead), np.int64),
            np.zeros((BLOCKS, self.lookahead + 1), np.int64),
            np.zeros((BLOCKS, 2, self.n_ticks), np.uint32),
            np.zeros((n_listed, self.n_ticks), np.uint32),
            np.zeros(MAX_CODE + 1, np.int64),
        )

    def add(self, state: _Counters, tile: Tile) -> None:
        hits = tile.hits(self.pixels if self.listed else None)
        observed = observed_frames(tile, *(self.pixels[arm >= 0] for arm in self.members))
        if tile.unobserved is not None:
            hits = hits.in_frames(observed)
        blocks = (tile.first + np.arange(tile.n_own)) // self.block_frames % BLOCKS
        matched = self.pairing != "all"
        at, tick, member = _arms(*hits, self.members, self.ticks, matched, tile.n_own, state.untimed)
        _add_singles(at, tick, blocks, observed, state.frames, state.singles)
        pairs = (blocks, self._reach, state.same_frame, state.shifted, state.in_window)
        if self.pairing != "one_to_one":
            _add_all_pairs(at, tick, *pairs)
        if matched:
            _add_matched(at, tick, member, -1 if self.pairing == "within" else 1, state.by_member, *pairs)

    def totals(self, state: _Counters) -> Totals:
        def in_bins(counts: Array) -> Array:
            zero = counts.shape[1] // 2
            window = counts[:, zero - self._reach : zero + self._reach + 1]
            return np.asarray(window.reshape(len(counts), 2 * self.half + 1, self.ticks_per_bin).sum(axis=2))

        same_frame = in_bins(state.same_frame)
        counts = np.concatenate([same_frame.sum(axis=0, keepdims=True), in_bins(state.shifted)])
        in_window = np.column_stack([same_frame.sum(axis=1), state.in_window])
        totals = {
            "counts": Tally.of(counts, "lag", "delta"),
            "block_counts": Tally.of(same_frame, "block", "delta"),
            "block_pairs": Tally.of(in_window, "block", "lag"),
            "block_frames": Tally.of(state.frames, "block", "lag"),
            "block_singles": Tally.of(state.singles, "block", "arm", "time"),
            "untimed": Tally.of(state.untimed, "code"),
        }
        if self.pairing != "all":
            totals["member_singles"] = Tally.of(state.by_member, "member", "time")
        return totals


@kernel
def _arms(
    starts: Array,
    pixel: Array,
    code: Array,
    members: Array,
    ticks: Array,
    with_members: bool,
    n_own: int,
    untimed: Array,
) -> tuple[Array, Array, Array]:
    """For each arm, the hits that have a time: their starts by frame, their ticks and their members.

    It is one loop over all hits: the mispredicted ends of a loop a frame would cost more than the work.
    """
    n_hits, n_columns, last_row = len(code), ticks.shape[1], len(ticks) - 1
    tick, member = np.empty((2, n_hits + 1), int32), np.empty((2, n_hits * with_members + 1), int32)
    before = np.empty((n_hits + 1, 2), uint32)
    table, step = ticks.ravel(), int(n_columns > 1)
    n_a = n_b = uint64(0)
    for hit in range(uint64(n_hits)):
        before[hit, 0], before[hit, 1] = n_a, n_b
        place = uint64(pixel[hit])
        time = table[uint64(min(code[hit], last_row) * n_columns + pixel[hit] * step)]
        a, b = members[0, place], members[1, place]
        if time < 0:
            untimed[code[hit]] += max(a, b) >= 0 and hit < starts[n_own]
            continue
        tick[0, n_a] = tick[1, n_b] = time
        if with_members:
            member[0, n_a], member[1, n_b] = a, b
        n_a += uint64(a >= 0)
        n_b += uint64(b >= 0)
    before[n_hits, 0], before[n_hits, 1] = n_a, n_b
    at = np.empty((2, len(starts)), uint64)
    for frame in range(len(starts)):
        at[0, frame], at[1, frame] = before[starts[frame], 0], before[starts[frame], 1]
    return at, tick, member


@kernel
def _add_singles(
    at: Array, tick: Array, blocks: Array, observed: Array, frames: Array, singles: Array
) -> None:
    first = 0
    for frame in range(len(blocks)):
        block = uint64(blocks[frame])
        for lag in range(min(frames.shape[1], len(observed) - frame)):
            frames[block, lag] += observed[frame] & observed[frame + lag]
        if frame + 1 == len(blocks) or blocks[frame + 1] != blocks[frame]:
            for arm in range(2):
                for hit in range(at[arm, first], at[arm, frame + 1]):
                    singles[block, arm, uint32(tick[arm, hit])] += 1
            first = frame + 1


@kernel
def _add_all_pairs(
    at: Array, tick: Array, blocks: Array, reach: int, same_frame: Array, shifted: Array, in_window: Array
) -> None:
    """Every difference has a cell, so none is tested. Four of A at a time share a loop over B."""
    width, n_frames = same_frame.shape[1], at.shape[1] - 1
    tick_a, tick_b = tick[0], tick[1]
    for lag in range(len(shifted) + 1):
        counts = shifted.ravel() if lag else same_frame.ravel()
        for frame in range(min(len(blocks), n_frames - lag)):
            zero = (lag - 1 if lag else blocks[frame]) * width + width // 2
            a, stop, later = np.int64(at[0, frame]), np.int64(at[0, frame + 1]), frame + lag
            while a + 4 <= stop:
                w, x, y, z = (
                    zero - tick_a[a],
                    zero - tick_a[a + 1],
                    zero - tick_a[a + 2],
                    zero - tick_a[a + 3],
                )
                for b in range(at[1, later], at[1, later + 1]):
                    time = tick_b[b]
                    counts[uint64(w + time)] += 1
                    counts[uint64(x + time)] += 1
                    counts[uint64(y + time)] += 1
                    counts[uint64(z + time)] += 1
                a += 4
            for rest in range(a, stop):
                w = zero - tick_a[rest]
                for b in range(at[1, later], at[1, later + 1]):
                    counts[uint64(w + tick_b[b])] += 1
            if lag and (frame + 1 in (len(blocks), n_frames - lag) or blocks[frame + 1] != blocks[frame]):
                # What the window has gained since the last block is this block's.
                so_far = counts[zero - reach : zero + reach + 1].sum()
                in_window[blocks[frame], lag - 1] += so_far - in_window[:, lag - 1].sum()


@kernel
def _add_matched(
    at: Array,
    tick: Array,
    member: Array,
    weight: int,
    by_member: Array,
    blocks: Array,
    reach: int,
    same_frame: Array,
    shifted: Array,
    in_window: Array,
) -> None:
    """The pairs of each member of A with the same member of B. With a weight of -1, A is B."""
    n_own, n_frames, zero = len(blocks), at.shape[1] - 1, same_frame.shape[1] // 2
    for arm in range(1 + (weight > 0)):
        for hit in range(at[arm, n_own]):
            by_member[arm * len(by_member) // 2 + member[arm, hit], tick[arm, hit]] += 1
    seen_in, seen_at = np.full(len(by_member), -1), np.zeros(len(by_member), np.int64)
    for frame in range(n_own):
        for hit in range(at[0, frame], at[0, frame + 1]):
            seen_in[member[0, hit]], seen_at[member[0, hit]] = frame, tick[0, hit]
        for lag in range(min(len(shifted) + 1, n_frames - frame)):
            for hit in range(at[1, frame + lag], at[1, frame + lag + 1]):
                if seen_in[member[1, hit]] == frame:
                    difference = tick[1, hit] - seen_at[member[1, hit]]
                    if lag:
                        shifted[lag - 1, zero + difference] += weight
                        in_window[blocks[frame], lag - 1] += weight * (abs(difference) <= reach)
                    else:
                        same_frame[blocks[frame], zero + difference] += weight
