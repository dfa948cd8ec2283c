"""The time differences between two groups of pixels of any size, summed over their pairs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy import int32, uint32, uint64
from numpy.typing import NDArray

from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.common.observed import observed_frames
from kelpiex._raw.frame import MAX_CODE
from kelpiex._sources.compiling import Array, kernel
from kelpiex._sources.hits import Pixels
from kelpiex._sources.tile import Grid, Tile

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
    ticks: NDArray[np.int32]  # (code, place in `pixels`), or -1 for no time; one column may serve all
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
        arms = [] if tile.unobserved is None else [self.pixels[arm >= 0] for arm in self.members]
        weights = {"all": (1, 0), "within": (1, -1), "one_to_one": (0, 1)}[self.pairing]
        blocks = (tile.first, self.block_frames, tile.n_own)
        observed = observed_frames(tile, *arms)
        _add(*hits, observed, self.members, self.ticks, *weights, *blocks, self._reach, *state)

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
def _add(
    starts: Array,
    pixel: Array,
    code: Array,
    observed: Array,
    members: Array,
    ticks: Array,
    all_pairs: int,
    matched: int,
    first_frame: int,
    block_frames: int,
    n_own: int,
    reach: int,
    same_frame: Array,
    shifted: Array,
    in_window: Array,
    frames: Array,
    singles: Array,
    by_member: Array,
    untimed: Array,
) -> None:
    n_frames, n_lags = len(observed), frames.shape[1]
    blocks = (first_frame + np.arange(n_frames)) // block_frames % len(frames)
    tick = _ticks_of(pixel, code, ticks)
    for frame in range(n_own if (tick < 0).any() else 0):
        for hit in range(starts[frame], starts[frame + 1]):
            in_an_arm = max(members[0, pixel[hit]], members[1, pixel[hit]]) >= 0
            untimed[code[hit]] += observed[frame] and in_an_arm and tick[hit] < 0
    at_a, tick_a, member_a = _arm(starts, pixel, tick, observed, members[0], matched != 0)
    at_b, tick_b, member_b = _arm(starts, pixel, tick, observed, members[1], matched != 0)

    zero = same_frame.shape[1] // 2
    for frame in range(n_own):
        if not observed[frame]:
            continue
        block, own_a = blocks[frame], tick_a[at_a[frame] : at_a[frame + 1]]
        for hit in range(uint64(at_a[frame]), uint64(at_a[frame + 1])):
            singles[uint64(block), 0, uint32(tick_a[hit])] += 1
        for hit in range(uint64(at_b[frame]), uint64(at_b[frame + 1])):
            singles[uint64(block), 1, uint32(tick_b[hit])] += 1
        for lag in range(min(n_lags, n_frames - frame)):
            frames[block, lag] += observed[frame + lag]
        if all_pairs:
            _count_pairs(own_a, tick_b[at_b[frame] : at_b[frame + 1]], zero, same_frame[block])
            for lag in range(1, min(n_lags, n_frames - frame)):
                later = tick_b[at_b[frame + lag] : at_b[frame + lag + 1]]
                _count_pairs(own_a, later, zero, shifted[lag - 1])
                in_window[block, lag - 1] += _n_close(own_a, later, reach)
    if not matched:
        return

    for hit in range(at_a[n_own]):
        by_member[member_a[hit], tick_a[hit]] += 1
    for hit in range(at_b[n_own] if matched > 0 else 0):
        by_member[len(by_member) // 2 + member_b[hit], tick_b[hit]] += 1
    seen_in, seen_at = np.full(len(by_member), -1), np.zeros(len(by_member), np.int64)
    for frame in range(n_own):
        for hit in range(at_a[frame], at_a[frame + 1]):
            seen_in[member_a[hit]], seen_at[member_a[hit]] = frame, tick_a[hit]
        for lag in range(min(n_lags, n_frames - frame)):
            for hit in range(at_b[frame + lag], at_b[frame + lag + 1]):
                if seen_in[member_b[hit]] == frame:
                    difference = tick_b[hit] - seen_at[member_b[hit]]
                    if lag:
                        shifted[lag - 1, zero + difference] += matched
                        in_window[blocks[frame], lag - 1] += matched * (abs(difference) <= reach)
                    else:
                        same_frame[blocks[frame], zero + difference] += matched


@kernel
def _ticks_of(pixel: Array, code: Array, ticks: Array) -> Array:
    tick, flat = np.empty(len(code), int32), ticks.ravel()
    n_columns = ticks.shape[1]
    for hit in range(len(code)):
        row = min(code[hit], len(ticks) - 1)  # the last row is for the codes past the clock's range
        tick[hit] = flat[uint64(row * n_columns + min(pixel[hit], n_columns - 1))]
    return tick


@kernel
def _arm(
    starts: Array, pixel: Array, tick: Array, observed: Array, member: Array, with_members: bool
) -> tuple[Array, Array, Array]:
    """The hits of one arm that have a time: their starts by frame, their ticks and their members."""
    at = np.empty(len(observed) + 1, np.int64)
    ticks, members = np.empty(len(tick) + 1, int32), np.empty(len(tick) + 1 if with_members else 1, int32)
    n = 0
    for frame in range(len(observed)):
        at[frame] = n
        for hit in range(uint64(starts[frame]), uint64(starts[frame + observed[frame]])):
            own = member[uint64(pixel[hit])]
            ticks[uint64(n)] = tick[hit]
            if with_members:
                members[uint64(n)] = own
            n += (own | tick[hit]) >= 0
    at[-1] = n
    return at, ticks, members


@kernel
def _count_pairs(a: Array, b: Array, zero: int, counts: Array) -> None:
    """Every difference has a cell, so nothing is tested. Two at a time halves the mispredicted loop ends."""
    for i in range(0, len(a) - 1, 2):
        first, second = zero - a[i], zero - a[i + 1]
        for later in b:
            counts[uint64(first + later)] += 1
            counts[uint64(second + later)] += 1
    if len(a) % 2:
        last = zero - a[len(a) - 1]
        for later in b:
            counts[uint64(last + later)] += 1


@kernel
def _n_close(a: Array, b: Array, reach: int) -> int:
    n = 0
    for earlier in a:
        for later in b:
            n += abs(later - earlier) <= reach
    return n
