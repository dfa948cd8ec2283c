"""The Numba kernels that count pairs of hits by their two pixels."""

from typing import Any

import numpy as np
from numpy import int64, uint8, uint32, uint64

from kelpiex._compat.numba_internals import LANES, Array, kernel, prefetch, put_within

# Pairs are listed LANES at a time and counted in batches, since a test for each would be mispredicted.
_BATCH = 8192
_AHEAD = 384  # pairs, by which a counter is fetched before it is needed
_UNROLLED = 4
_ROOM = max(_AHEAD + _UNROLLED, LANES)  # is read or written past the end of a batch
# A listed pair is `pixel << 17 | lag << 10 | other`. One that is not close is 0, a pixel with itself.
_ROW_SHIFT, _LAG_SHIFT, _LAG, _OTHER = 17, 10, 127 << 10, 1023
SPARE_CELLS = 64  # take each pixel with itself. With one, each count would wait for the last
_MOST_SECTORS = 128
_SORTED_FRAMES = 256  # at a time, so that the lists of the sectors stay in the cache
_STEP_SHIFT = 20
STEPS = 2 ** (32 - _STEP_SHIFT)  # of a turn, to which `add_same_frame` rounds a phase
NO_PHASE = 1  # real phases are even
_FEW_HITS, _SAMPLED = 8, 8  # the spectrum takes every frame of few hits, and one in eight of the others


@kernel
def _list(
    cells: Array, n: int, words: Array, phases: Array, first: int, stop: int, low: int, span: int, row: int
) -> int:
    """Appends one hit's pairs with `words[first:stop]` to the `n` listed. Returns how many there are then."""
    end = n + stop - first
    while True:
        put_within(cells, n, words, phases, first, low, span, row)
        n, first = n + LANES, first + LANES
        if n >= end:
            return end


@kernel
def _pair_number(pixel: int, other: int) -> Any:
    """The casts, here and in the loops that call this, allow vector code."""
    high = max(pixel, other)
    return uint32(uint32(uint32(high * uint32(high - 1)) >> 1) + min(pixel, other))


@kernel
def _increment(cells: Array, n: int, low: Array, carried: Array) -> None:
    """Loads limit its speed, so it reads two cells at a time."""
    cells[n : n + _ROOM] = len(low) - SPARE_CELLS
    twos, half, lower = cells[: len(cells) // 2 * 2].view(uint64), uint64(32), uint64(2**32 - 1)
    for first in range(uint64(0), uint64((n + 1) // 2), uint64(_UNROLLED // 2)):
        for step in range(_UNROLLED // 2):
            coming, both = twos[first + uint64(step + _AHEAD // 2)], twos[first + uint64(step)]
            prefetch(low, coming >> half)
            prefetch(low, coming & lower)
            for cell in (both >> half, both & lower):
                low[cell] = count = uint8(low[cell] + 1)
                if count == 0:
                    carried[cell] += 256


@kernel
def _count(cells: Array, n: int, n_pixels: int, low: Array, carried: Array) -> None:
    """Folds listed pairs into the triangle, which fits the cache."""
    n_pairs, spare = uint32(n_pixels * (n_pixels - 1) // 2), uint32(len(low) - SPARE_CELLS)
    for k in range(uint64(n)):
        pixel, other = uint32(cells[k] >> _ROW_SHIFT), uint32(cells[k] & _OTHER)
        cell = uint32(_pair_number(pixel, other) + (n_pairs if cells[k] & _LAG else uint32(0)))
        cells[k] = cell if pixel != other else uint32(spare + (uint32(k) & (SPARE_CELLS - 1)))
    _increment(cells, n, low, carried)


@kernel
def _count_by_arc(cells: Array, n: int, n_pixels: int, edges: Array, low: Array, carried: Array) -> None:
    """A listed pair is `difference << 20 | pixel << 10 | other`."""
    n_pairs = uint32(n_pixels * (n_pixels - 1) // 2)
    late, opposite, early = uint32(edges[0]), uint32(edges[1]), uint32(edges[2])
    for k in range(uint64(n)):
        pixel, other = uint32(uint32(cells[k] >> 10) & _OTHER), uint32(cells[k] & _OTHER)
        steps = uint32(cells[k] >> _STEP_SHIFT)
        steps = steps if other > pixel else uint32(uint32(STEPS - steps) & (STEPS - 1))
        row = n_pairs if steps < opposite else uint32(2 * n_pairs)
        row = row if uint32(steps - late) < uint32(early - late) else uint32(0)
        cells[k] = uint32(_pair_number(pixel, other) + row)
    _increment(cells, n, low, carried)


@kernel
def add_same_frame(
    starts: Array,
    pixel: Array,
    phase: Array,
    n_own: int,
    n_pixels: int,
    edges: Array,
    low: Array,
    carried: Array,
) -> None:
    """Counts every two hits of a frame into flat (3, pair), by the higher pixel's phase less the lower's.

    The second and third row take the differences between the three `edges`, which are in STEPS a turn.
    The first takes all others.
    """
    cells, n = np.empty(_BATCH + n_pixels + _ROOM, uint32), 0
    words = np.empty(len(pixel), uint32)
    for hit in range(uint64(len(pixel))):
        words[hit] = phase[hit] >> _STEP_SHIFT << _STEP_SHIFT | pixel[hit]
    for frame in range(n_own):
        stop = starts[frame + 1]
        for hit in range(starts[frame], stop):
            word = words[uint64(hit)]
            row = uint32(((word & _OTHER) << 10) - (word & ~_OTHER))
            n = _list(cells, n, words, words, hit + 1, stop, 0, 2**32 - 1, row)
            if n >= _BATCH:
                _count_by_arc(cells, n, n_pixels, edges, low, carried)
                n = 0
    _count_by_arc(cells, n, n_pixels, edges, low, carried)


@kernel
def _by_sector(starts: Array, pixel: Array, phase: Array, window: int) -> tuple[Array, ...]:
    """Cuts the circle into sectors wider than the window, and lists each hit in its own and the two beside.

    Returns the lists' phases and words (`frame << 10 | pixel`), end to end; each hit's sector, and its
    place in that sector's list; and where each list ends after each frame.
    """
    pixel, phase, starts = pixel[starts[0] :], phase[starts[0] :], starts - starts[0]
    n_hits, n_frames = starts[-1], len(starts) - 1
    n_sectors = max(3, min(2**32 // (window + 1), _MOST_SECTORS))
    sector, sizes = np.empty(n_hits, uint32), np.zeros(n_sectors, uint32)
    for hit in range(uint64(n_hits)):
        sector[hit] = own = uint32(uint64(phase[hit]) * uint64(n_sectors) >> uint64(32))
        sizes[own] += 1
    before, after, filled = np.empty((3, n_sectors), uint32)
    total = 0
    for k in range(n_sectors):
        before[k], after[k], filled[k] = (k - 1) % n_sectors, (k + 1) % n_sectors, total
        total += sizes[before[k]] + sizes[k] + sizes[after[k]]
    phases, words = np.empty(total + LANES, uint32), np.empty(total + LANES, uint32)
    places, ends = np.empty(n_hits, uint32), np.empty((n_frames, n_sectors), uint32)
    for frame in range(n_frames):
        for hit in range(uint64(starts[frame]), uint64(starts[frame + 1])):
            middle, its_phase, word = sector[hit], phase[hit], uint32(frame << _LAG_SHIFT | pixel[hit])
            for each in (before[middle], after[middle], middle):
                place = filled[each]
                phases[place], words[place], filled[each] = its_phase, word, place + 1
            places[hit] = place
        for column in range(uint64(n_sectors)):
            ends[uint64(frame), column] = filled[column]
    return phases, words, sector, places, ends


@kernel
def add_close(
    starts: Array,
    pixel: Array,
    phase: Array,
    n_own: int,
    n_pixels: int,
    window: int,
    max_lag: int,
    low: Array,
    carried: Array,
) -> None:
    """Counts close hits into flat (2, pair): in one frame, and 1 to `max_lag` frames apart.

    The hits that can partner a hit follow it in its sector's list, and in steady light two thirds are close.
    """
    cells, n = np.empty(_BATCH + n_pixels * (max_lag + 1) + _ROOM, uint32), 0
    for begin in range(0, n_own, _SORTED_FRAMES):
        near = starts[begin : begin + _SORTED_FRAMES + max_lag + 1]
        phases, words, sector, places, ends = _by_sector(near, pixel, phase, window)
        for frame in range(min(_SORTED_FRAMES, n_own - begin)):
            last = uint64(min(frame + max_lag, len(ends) - 1))
            for hit in range(uint64(near[frame] - near[0]), uint64(near[frame + 1] - near[0])):
                place = places[hit]
                first, stop = int64(place) + 1, int64(ends[last, sector[hit]])
                earliest = uint32(phases[place] - window)
                row = uint32(((words[place] & _OTHER) << _ROW_SHIFT) - (frame << _LAG_SHIFT))
                n = _list(cells, n, words, phases, first, stop, earliest, uint32(2 * window), row)
                if n >= _BATCH:
                    _count(cells, n, n_pixels, low, carried)
                    n = 0
    _count(cells, n, n_pixels, low, carried)


@kernel
def with_phases(starts: Array, pixel: Array, code: Array, phases: Array) -> tuple[Array, Array, Array]:
    """A copy of the hits that have a time, with spare places at the end.

    `phases` is (pixel, code), or one row.
    """
    n_hits = len(pixel)
    new_pixel, phase = np.empty(n_hits + LANES, uint32), np.empty(n_hits + LANES, uint32)
    table, step, bits = phases.ravel(), phases.shape[1] * (len(phases) > 1), uint32(0)
    for hit in range(uint64(n_hits)):
        own = table[uint64(pixel[hit] * step + code[hit])]
        new_pixel[hit], phase[hit], bits = pixel[hit], own, uint32(bits | own)
    if bits & NO_PHASE:
        before, n = np.empty(n_hits + 1, int64), 0
        for hit in range(uint64(n_hits)):
            before[hit], new_pixel[uint64(n)], phase[uint64(n)] = n, new_pixel[hit], phase[hit]
            n += phase[uint64(n)] != NO_PHASE
        before[-1] = n_hits = n
        starts = before[starts]
    new_pixel[n_hits:], phase[n_hits:] = 0, 0
    return starts.copy(), new_pixel, phase


@kernel
def count_shifted(starts: Array, pixel: Array, n_own: int, n_pixels: int, max_lag: int) -> int:
    """The pairs of hits of different pixels that are 1 to `max_lag` frames apart."""
    ahead = np.zeros(n_pixels, int64)  # each pixel's hits in the frames that follow
    n_pairs, last = 0, len(starts) - 1
    for hit in range(uint64(starts[0]), uint64(starts[min(max_lag, last)])):
        ahead[pixel[hit]] += 1
    for frame in range(n_own):
        start, next_frame, stop = starts[frame], starts[frame + 1], starts[min(frame + max_lag + 1, last)]
        for hit in range(uint64(starts[min(frame + max_lag, last)]), uint64(stop)):
            ahead[pixel[hit]] += 1
        for hit in range(uint64(start), uint64(next_frame)):
            ahead[pixel[hit]] -= 1
            n_pairs += stop - next_frame - ahead[pixel[hit]]
    return n_pairs


@kernel
def add_spectrum(
    starts: Array, phase: Array, n_own: int, first: int, bins_a_turn: int, spectrum: Array
) -> None:
    """The size of the time differences within a frame, over all pairs. It only has to show a shape."""
    for frame in range(n_own):
        if starts[frame + 1] - starts[frame] <= _FEW_HITS or (first + frame) % _SAMPLED == 0:
            for hit in range(starts[frame], starts[frame + 1]):
                for other in range(uint64(hit + 1), uint64(starts[frame + 1])):
                    size: Any = abs(int64(np.int32(phase[other] - phase[hit])))
                    spectrum[min((size * bins_a_turn + 2**31) >> 32, len(spectrum) - 1)] += 1


@kernel
def bin_by_time(by_code: Array, phases: Array, bins_a_turn: int, by_time: Array) -> int:
    """Adds counts of (code, pixel) to (pixel, time bin). Returns those that have no time."""
    untimed, n_pixels = 0, by_code.shape[1]
    for first in range(0, n_pixels, 8):  # a cache line of pixels
        for code in range(len(by_code)):
            for pixel in range(first, min(first + 8, n_pixels)):
                phase = phases[min(pixel, len(phases) - 1), code]
                time_bin = int64(phase) * bins_a_turn >> 32
                if phase == NO_PHASE:
                    untimed += by_code[code, pixel]
                elif time_bin < by_time.shape[1]:
                    by_time[pixel, time_bin] += by_code[code, pixel]
    return untimed


@kernel
def add_products(
    starts: Array, pixel: Array, count: Array, n_own: int, max_lag: int, products: Array
) -> None:
    """`products` is (2, pair): of two pixels' counts in one frame, and 1 to `max_lag` frames apart."""
    for frame in range(n_own):
        next_frame, stop = starts[frame + 1], starts[min(frame + max_lag + 1, len(starts) - 1)]
        for hit in range(starts[frame], next_frame):
            for other in range(hit + 1, stop):
                low, high = int64(min(pixel[hit], pixel[other])), int64(max(pixel[hit], pixel[other]))
                if low != high:
                    products[int64(other >= next_frame), high * (high - 1) // 2 + low] += (
                        int64(count[hit]) * count[other]
                    )
