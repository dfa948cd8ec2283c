"""The time differences between two groups of pixels of any size, summed over their pairs."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy import int64, uint32, uint64
from numpy.typing import NDArray

from kelpiex._compat.numba_internals import Array, kernel, prefetch
from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.common.observed import observed_frames
from kelpiex._tiles.hits import Pixels
from kelpiex._tiles.tile import Grid, Tile

BLOCKS = 32  # the scatter between this many stretches of frames gives errors that are good to 13 %
Pairing = Literal["all", "within", "one_to_one"]
_A, _B, _NEAR = range(3)  # the lists of hits
_PLACE_BITS = 10
_AHEAD = 32  # hits, whose counters are fetched meanwhile
MOST_TICKS = 2 ** (32 - _PLACE_BITS)


class _Counters(NamedTuple):
    same_frame: Array  # (block, difference of ticks)
    of_neighbours: Array  # the same
    shifted: Array  # (lag from 1, difference of ticks)
    in_window: Array  # (block, lag from 1)
    frames: Array  # (block, lag)
    singles: Array  # (block, in A + 2 * in B, tick)
    by_member: Array  # (row of `stored`, tick)
    hits: Array  # (place,), and last those that have no time


@dataclass(frozen=True, eq=False)
class G2Sum:
    """Times are whole ticks from 0, so that the singles predict the differences exactly.

    A pixel's member number is its place in its arm. `"within"` pairs all with all, less each member with
    itself, and `"one_to_one"` pairs each member with itself only.
    """

    pixels: Pixels
    members: NDArray[np.int32]  # (arm, place in `pixels`), or -1
    live: NDArray[np.bool_]  # by place: not masked
    neighbours: NDArray[np.int64]  # (arm, pair): the places of the pairs that are counted apart too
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
    def stored(self) -> NDArray[np.int64]:
        """The members whose own singles are needed. Those of B are numbered after all of the larger arm."""
        n_members = int(self.members.max()) + 1
        if self.pairing != "all":
            return np.arange(n_members * (1 + (self.pairing == "one_to_one")))
        near = np.unique(self.neighbours)
        return np.asarray(self.members[:, near].max(axis=0) + n_members * (self.members[1, near] >= 0), int64)

    def _tables(self) -> tuple[Array, Array, Array]:
        """By place: a bit for each list that its hits join, and its number among the places with neighbours.

        By two such numbers: a bit if they are a pair of A with B, and one if of B with A.
        """
        near, index = np.unique(self.neighbours, return_inverse=True)
        number, paired = np.full(len(self.pixels), -1, np.int32), np.zeros((len(near), len(near)), np.uint8)
        number[near], (a, b) = np.arange(len(near)), index.reshape(2, -1)
        paired[a, b] = 1
        paired[b, a] |= 2
        return np.packbits(np.vstack([self.members, number]) >= 0, 0, "little")[0], number, paired

    def start(self, grid: Grid, n_files: int) -> tuple[_Counters, tuple[Array, ...], list[Pixels]]:
        n_differences = 2 * max(self.n_ticks, self._reach) + 1
        counters = _Counters(
            np.zeros((BLOCKS, n_differences), np.int64),
            np.zeros((BLOCKS, n_differences), np.int64),
            np.zeros((self.lookahead, n_differences), np.int64),
            np.zeros((BLOCKS, self.lookahead), np.int64),
            np.zeros((BLOCKS, self.lookahead + 1), np.int64),
            np.zeros((BLOCKS, 4, self.n_ticks), np.uint32),
            np.zeros((len(self.stored), self.n_ticks), np.uint32),
            np.zeros(len(self.pixels) + 1, np.int64),
        )
        return counters, self._tables(), [self.pixels[(arm >= 0) & self.live] for arm in self.members]

    def add(self, whole: tuple[_Counters, tuple[Array, ...], list[Pixels]], tile: Tile) -> None:
        state, (lists, number, paired), groups = whole
        hits, observed = tile.hits(self.pixels if self.listed else None), observed_frames(tile, *groups)
        if tile.unobserved is not None:
            hits = hits.in_frames(observed)
        edges, blocks = _add_frames(observed, tile.first, tile.n_own, self.block_frames, state.frames)
        at, listed = _listed(*hits, lists, self.ticks, edges, blocks, state.singles, state.hits)
        singles = state.by_member[: len(state.by_member) * (self.pairing == "all")]
        _add_neighbours(at[_NEAR], listed[_NEAR], number, paired, edges, blocks, state.of_neighbours, singles)
        pairs = (edges, blocks, self._reach, state.same_frame, state.shifted, state.in_window)
        if self.pairing != "one_to_one":
            _add_all_pairs(at, listed, *pairs)
        if self.pairing != "all":
            weight = -1 if self.pairing == "within" else 1
            _add_matched(*hits, self.members, self.ticks, weight, state.by_member, *pairs)

    def totals(self, whole: tuple[_Counters, tuple[Array, ...], list[Pixels]]) -> Totals:
        def in_bins(counts: Array) -> Array:
            zero = counts.shape[1] // 2
            window = counts[:, zero - self._reach : zero + self._reach + 1]
            return np.asarray(window.reshape(len(counts), 2 * self.half + 1, self.ticks_per_bin).sum(axis=2))

        state = whole[0]
        same_frame = in_bins(state.same_frame)
        counts = np.concatenate([same_frame.sum(axis=0, keepdims=True), in_bins(state.shifted)])
        in_window = np.column_stack([same_frame.sum(axis=1), state.in_window])
        distant = state.same_frame.sum(axis=1) - state.of_neighbours.sum(axis=1)
        totals = {
            "counts": Tally.of(counts, "lag", "delta"),
            "block_counts": Tally.of(same_frame, "block", "delta"),
            "block_neighbours": Tally.of(in_bins(state.of_neighbours), "block", "delta"),
            "block_distant": Tally.of(distant, "block"),
            "block_pairs": Tally.of(in_window, "block", "lag"),
            "block_frames": Tally.of(state.frames, "block", "lag"),
            "block_singles": Tally.of(state.singles[:, 1:3] + state.singles[:, 3:], "block", "arm", "time"),
            "outside": Tally({}).add(state.hits[-1:]),
            "hits": Tally.of(state.hits[:-1], "place"),
        }
        if len(state.by_member):
            totals["member_singles"] = Tally.of(state.by_member, "member", "time")
        return totals


# In these kernels, the own frames from `edges[k]` to `edges[k + 1]` belong to `blocks[k]`.


@kernel
def _add_frames(observed: Array, first: int, n_own: int, size: int, frames: Array) -> tuple[Array, Array]:
    """Counts the pairs of observed frames at each lag. Returns the edges and the blocks."""
    numbers = np.arange(first // size, (first + n_own - 1) // size + 2)
    edges, blocks = np.minimum(np.maximum(numbers * size - first, 0), n_own), numbers[:-1] % BLOCKS
    for k, block in enumerate(blocks):
        for lag in range(frames.shape[1]):
            n = 0
            for frame in range(uint64(edges[k]), uint64(max(min(edges[k + 1], len(observed) - lag), 0))):
                n += observed[frame] & observed[frame + uint64(lag)]
            frames[block, lag] += n
    return edges, blocks


@kernel
def _listed(
    starts: Array,
    pixel: Array,
    code: Array,
    lists: Array,
    ticks: Array,
    edges: Array,
    blocks: Array,
    singles: Array,
    hits: Array,
) -> tuple[Array, Array]:
    """Counts the singles, and sorts the hits that have a time into three lists, with their starts by frame.

    Those of A and B hold ticks. That of the pixels with neighbours holds `tick << 10 | place`.
    """
    listed, at = np.empty((3, len(code) + 1), uint32), np.zeros((3, len(starts)), int64)
    of_a, of_b, near = listed[_A], listed[_B], listed[_NEAR]
    table, n_columns, last_row = ticks.ravel(), uint64(ticks.shape[1]), uint64(len(ticks) - 1)
    step, n_ticks = uint64(n_columns > 1), uint64(singles.shape[2])
    n_a = n_b = n_near = uint64(0)
    for k in range(len(edges)):
        is_own = k < len(blocks)
        counts = singles[blocks[k]].ravel() if is_own else np.empty(singles[0].size, uint32)
        fired = hits if is_own else np.empty_like(hits)
        for frame in range(edges[k], edges[k + 1] if is_own else len(starts) - 1):
            for hit in range(uint64(starts[frame]), uint64(starts[frame + 1])):
                place = uint64(pixel[hit])
                time, joins = (
                    table[min(uint64(code[hit]), last_row) * n_columns + place * step],
                    uint64(lists[place]),
                )
                fired[place] += 1
                if time < 0:
                    fired[-1] += joins > 0
                    continue
                counts[(joins & uint64(3)) * n_ticks + uint64(time)] += 1
                of_a[n_a] = of_b[n_b] = time
                near[n_near] = uint64(time) << uint64(_PLACE_BITS) | place
                n_a += joins & uint64(1)
                n_b += joins >> uint64(1) & uint64(1)
                n_near += joins >> uint64(2)
            at[_A, frame + 1], at[_B, frame + 1], at[_NEAR, frame + 1] = n_a, n_b, n_near
    return at, listed


@kernel
def _add_neighbours(
    at: Array,
    near: Array,
    number: Array,
    paired: Array,
    edges: Array,
    blocks: Array,
    same_frame: Array,
    singles: Array,
) -> None:
    """Counts the pairs of neighbours. If `singles` has rows, these are the places with neighbours.

    Each hit is tried with the one before it, then with the second before it, and so on. Loops over the few
    hits of a frame would be mispredicted, and so would a test of each pair, so those found are listed first.
    """
    zero, bits, n_hits = same_frame.shape[1] // 2, uint32(_PLACE_BITS), at[edges[-1]]
    own, earlier = np.empty(n_hits, uint32), np.ones(n_hits + 1, uint32)  # `earlier` hits in its frame
    for frame in range(uint64(edges[-1])):
        earlier[uint64(at[frame])] = 0
    n_earlier = uint32(0)
    for hit in range(uint64(n_hits)):
        earlier[hit] = n_earlier = uint32((n_earlier + 1) * earlier[hit])
        own[hit] = number[near[hit] & uint32(2**_PLACE_BITS - 1)]
    cells, n_ticks = singles.ravel(), uint64(singles.shape[1])
    for hit in range(uint64(n_hits if len(singles) else 0)):
        coming = min(hit + uint64(_AHEAD), uint64(n_hits - 1))
        prefetch(cells, own[coming] * n_ticks + (near[coming] >> bits))
        cells[own[hit] * n_ticks + (near[hit] >> bits)] += 1
    left, found = np.empty((2, n_hits + 1), uint32)
    for k, block in enumerate(blocks):
        n_left, back = uint64(0), uint32(1)
        for hit in range(uint64(at[edges[k]]), uint64(at[edges[k + 1]])):
            left[n_left] = hit
            n_left += uint64(earlier[hit] > 0)
        while n_left:
            n_tried, n_left, n_found = n_left, uint64(0), uint64(0)
            for each in range(n_tried):
                one = found[n_found] = left[n_left] = left[each]
                n_left += uint64(earlier[one] > back)
                n_found += uint64(paired[own[one], own[uint32(one - back)]] > 0)
            for one in found[:n_found]:
                other = uint32(one - back)
                ways = paired[own[one], own[other]]
                later = int64(near[other] >> bits) - int64(near[one] >> bits)
                same_frame[block, zero + (later if ways & 1 else -later)] += 1
                if ways == 3:
                    same_frame[block, zero - later] += 1
            back = uint32(back + 1)


@kernel
def _add_all_pairs(
    at: Array,
    listed: Array,
    edges: Array,
    blocks: Array,
    reach: int,
    same_frame: Array,
    shifted: Array,
    in_window: Array,
) -> None:
    """Every difference has a cell, so none is tested. Four of A at a time share a loop over B."""
    zero, n_frames, of_a, of_b = same_frame.shape[1] // 2, at.shape[1] - 1, listed[_A], listed[_B]
    for lag in range(len(shifted) + 1):
        for k, block in enumerate(blocks):
            counts = shifted[lag - 1] if lag else same_frame[block]
            for frame in range(edges[k], min(edges[k + 1], n_frames - lag)):
                a, stop = at[_A, frame], at[_A, frame + 1]
                first, last = uint64(at[_B, frame + lag]), uint64(at[_B, frame + lag + 1])
                while a + 4 <= stop:
                    w, x, y, z = zero - of_a[a], zero - of_a[a + 1], zero - of_a[a + 2], zero - of_a[a + 3]
                    for b in range(first, last):
                        time = of_b[b]
                        counts[uint64(w + time)] += 1
                        counts[uint64(x + time)] += 1
                        counts[uint64(y + time)] += 1
                        counts[uint64(z + time)] += 1
                    a += 4
                for rest in range(a, stop):
                    w = zero - of_a[rest]
                    for b in range(first, last):
                        counts[uint64(w + of_b[b])] += 1
            if lag:  # what the window has gained since the last block is this block's
                so_far = counts[zero - reach : zero + reach + 1].sum()
                in_window[block, lag - 1] += so_far - in_window[:, lag - 1].sum()


@kernel
def _add_matched(
    starts: Array,
    pixel: Array,
    code: Array,
    members: Array,
    ticks: Array,
    weight: int,
    by_member: Array,
    edges: Array,
    blocks: Array,
    reach: int,
    same_frame: Array,
    shifted: Array,
    in_window: Array,
) -> None:
    """The pairs of each member of A with the same member of B. With a weight of -1, A is B."""
    n_frames, zero = len(starts) - 1, same_frame.shape[1] // 2
    tick, member = np.empty(len(code), np.int32), np.empty((2, len(code)), np.int32)
    for hit in range(uint64(len(code))):
        place = uint64(pixel[hit])
        tick[hit] = ticks[uint64(min(code[hit], len(ticks) - 1)), place * uint64(ticks.shape[1] > 1)]
        for arm in range(2):
            member[arm, hit] = members[arm, place] if tick[hit] >= 0 else -1
    for arm in range(1 + (weight > 0)):
        for hit in range(uint64(starts[edges[-1]])):
            if member[arm, hit] >= 0:
                by_member[arm * len(by_member) // 2 + member[arm, hit], tick[hit]] += 1
    # The last entry takes the hits that are no member. It is never seen in a frame.
    seen_in, seen_at = np.full(len(by_member) + 1, -1), np.zeros(len(by_member) + 1, np.int64)
    for k, block in enumerate(blocks):
        for frame in range(edges[k], edges[k + 1]):
            for hit in range(uint64(starts[frame]), uint64(starts[frame + 1])):
                seen_in[member[0, hit]], seen_at[member[0, hit]] = frame, tick[hit]
            seen_in[-1] = -1
            for lag in range(min(len(shifted) + 1, n_frames - frame)):
                for hit in range(uint64(starts[frame + lag]), uint64(starts[frame + lag + 1])):
                    if seen_in[member[1, hit]] == frame:
                        difference = tick[hit] - seen_at[member[1, hit]]
                        if lag:
                            shifted[lag - 1, zero + difference] += weight
                            in_window[block, lag - 1] += weight * (abs(difference) <= reach)
                        else:
                            same_frame[block, zero + difference] += weight
