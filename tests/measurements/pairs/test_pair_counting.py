"""The kernels that count all pairs, at the edges of their sectors, batches and bytes."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kelpiex._compat.numba_internals import LANES
from kelpiex._engine.tally import ByteCounters
from kelpiex._measurements.pairs.kernels import SPARE_CELLS, STEPS, add_close, add_same_frame
from kelpiex._measurements.pairs.sums import MAX_LAG
from kelpiex._physics.imaging.pixel_pairs import Geometry
from kelpiex._physics.imaging.time_shares import TimeShares

TURN = 2**32
WINDOWS = [4, TURN // 128, TURN // 20 - 1, TURN // 20, TURN // 4 - 1, TURN // 4, TURN // 3, TURN // 2 - 1]


@settings(max_examples=25)
@example(
    seed=0, shape=(600, 12), occupancy=1, window=TURN // 20, max_lag=MAX_LAG, lookahead=MAX_LAG, bunched=False
)
@example(seed=0, shape=(3, 1024), occupancy=1, window=TURN // 4, max_lag=2, lookahead=0, bunched=True)
@given(
    seed=st.integers(0, 99),
    shape=st.sampled_from([(1, 2), (256, 5), (257, 40), (700, 9)]),
    occupancy=st.sampled_from([0, 0.05, 0.6, 1]),
    window=st.sampled_from(WINDOWS),
    max_lag=st.sampled_from([1, 4, MAX_LAG]),
    lookahead=st.sampled_from([0, 2, 120]),
    bunched=st.booleans(),
)
def test_counts_equal_naive_numpy(seed, shape, occupancy, window, max_lag, lookahead, bunched):
    rng, (n_own, n_pixels) = np.random.default_rng(seed), shape
    fired = rng.random((n_own + lookahead, n_pixels)) < occupancy
    # Bunched hits straddle the clock's edge, and are often exactly a window apart.
    steps = rng.integers(-2, 3, fired.shape) * window + rng.integers(-1, 2, fired.shape)
    phases = (steps if bunched else rng.integers(0, TURN, fired.shape)) % TURN

    def close_at(lag):
        n = max(0, min(n_own, len(fired) - lag))
        apart = (phases[:n, :, None] - phases[lag : lag + n, None]) % TURN
        both = fired[:n, :, None] & fired[lag : lag + n, None]
        return (both & (np.minimum(apart, TURN - apart) <= window)).sum(axis=0)

    lower, shifted = np.tril_indices(n_pixels, -1), sum(map(close_at, range(1, max_lag + 1)))
    n_pairs, own = len(lower[0]), fired[:n_own].astype(int)
    order = rng.permutation(n_pixels)
    frame, column = np.nonzero(fired[:, order])
    starts = np.searchsorted(frame, np.arange(len(fired) + 1))
    pixel, phase = (
        np.pad(a, (0, LANES)).astype(np.uint32) for a in (order[column], phases[frame, order[column]])
    )
    close, same_frame = (ByteCounters.zeros(k * n_pairs + SPARE_CELLS) for k in (2, 3))

    add_close(starts, pixel, phase, n_own, n_pixels, window, max_lag, *close)
    edges = np.array([200, 1400, 2700])
    add_same_frame(starts, pixel, phase, n_own, n_pixels, edges, *same_frame)

    expected = np.concatenate([close_at(0)[lower], (shifted + shifted.T)[lower]])
    np.testing.assert_array_equal(close.counts(2 * n_pairs), expected)
    by_arc = same_frame.counts(3 * n_pairs).reshape(3, -1)
    np.testing.assert_array_equal(by_arc.sum(axis=0), (own.T @ own)[lower])
    rounded, (high, low) = phases[:n_own] // (TURN // STEPS), lower
    arc = np.searchsorted(edges, (rounded[:, high] - rounded[:, low]) % STEPS, "right")
    np.testing.assert_array_equal(
        by_arc[1:], [(own[:, high] * own[:, low] * (arc == k)).sum(0) for k in (1, 2)]
    )


@pytest.mark.parametrize("count", [255, 256, 2**16 - 1, 2**16, 2**32 - 1])
def test_no_count_is_lost_to_a_narrow_type(count):
    counters = ByteCounters.zeros(3)
    counters.low[1], counters.carried[1] = count % 256, count // 256 * 256
    assert counters.counts(3).tolist() == [0, count, 0]


def test_pairs_are_projected_by_their_labels():
    rows, cols = np.array([9, 3, 4]), np.array([1, 2, 5, 7])
    places = np.array([(row, col) for row in rows for col in cols])
    high, low = np.tril_indices(len(places), -1)
    values = np.random.default_rng(0).normal(size=len(high))
    sums, differences = np.zeros((2, 13, 13))
    for one, other, value in zip(places[high], places[low], values, strict=True):
        sums[tuple(one + other - (6, 2))] += value
        differences[tuple(one - other + 6)] += value
        differences[tuple(other - one + 6)] += value
    for onto, expected in ("sum", sums), ("minus", differences):
        np.testing.assert_allclose(Geometry(rows, cols).projected(values, onto), expected)


@pytest.mark.parametrize("wrap", [True, False])
def test_the_shares_of_the_arcs_are_those_of_all_differences(wrap):
    rng, n_bins, window = np.random.default_rng(0), 1024, 50.0
    times = [rng.normal(middle, 90, 1500).clip(0, 900) for middle in (200, 330, 650)]
    singles = np.array([np.bincount(each.astype(int), minlength=n_bins) for each in times])
    a, b = np.array([0, 0, 1, 2]), np.array([1, 2, 2, 0])
    for one, other, shares in zip(a, b, TimeShares(singles, window, wrap).in_arcs(a, b).T, strict=True):
        differences = np.subtract.outer(times[other], times[one]).ravel()
        if wrap:
            edges = 2 * window + (n_bins - 2 * window) * np.arange(3) / 3
            arc = np.searchsorted(edges, (differences + window) % n_bins)
        else:
            arc = np.select([differences > window, differences < -window], [1, 3], 0)
        np.testing.assert_allclose(shares, np.bincount(arc, minlength=4) / len(arc), atol=1e-3)
