"""The cross-talk between pixels, by their offset."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy import uint64
from numpy.typing import NDArray
from scipy import fft

from kelpiex._camera.frame import SIDE
from kelpiex._compat.numba_internals import Array, kernel, trailing_zeros
from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.pairs.accidentals import has_sidebands, window_spectrum
from kelpiex._measurements.pairs.kernels import NO_PHASE
from kelpiex._physics.common_light import CROSSTALK_RADIUS
from kelpiex._physics.pixel_pairs import Geometry, pair_number
from kelpiex._tiles.tile import Grid, Tile

MAX_OFFSET = 8
_OFFSETS = np.arange(-MAX_OFFSET, MAX_OFFSET + 1)
# The first half of the offsets holds each pair once; the second half is its mirror image.
_DOWN, _RIGHT = _OFFSETS[np.stack(np.divmod(np.arange(len(_OFFSETS) ** 2 // 2), len(_OFFSETS)))]
_NEIGHBOURS = np.flatnonzero(np.maximum(abs(_DOWN), abs(_RIGHT)) <= CROSSTALK_RADIUS)
_WIDTH = 2 * CROSSTALK_RADIUS + 1
_HALVINGS = 5
_LEAST_BINS = 2


def _partners(geometry: Geometry) -> NDArray[np.int64]:
    """(offset, pixel): the pixel at that offset, or -1."""
    position = np.full((SIDE + 2 * MAX_OFFSET,) * 2, -1)
    rows, cols = (each + MAX_OFFSET for each in geometry.places)
    position[rows, cols] = np.arange(len(rows))
    return np.asarray(position[rows + _DOWN[:, None], cols + _RIGHT[:, None]])


@dataclass(frozen=True, eq=False)
class PromptNeighbours:
    """The coincidences of neighbours, by how often the window can be halved and still hold them."""

    phases: NDArray[np.uint32]
    window: int
    places: NDArray[np.int64]  # (pixel, row and column)
    lookahead = 0

    @classmethod
    def of(cls, close_pairs: Any, geometry: Geometry) -> "PromptNeighbours":
        return cls(close_pairs.phases, close_pairs.window, np.column_stack(geometry.places))

    def start(self, grid: Grid, n_files: int) -> NDArray[np.int64]:
        return np.zeros((len(_NEIGHBOURS), _HALVINGS), np.int64)

    def add(self, counts: NDArray[np.int64], tile: Tile) -> None:
        _add_prompt(*tile.hits(), tile.n_own, self.places, self.phases, self.window, counts)

    def totals(self, counts: NDArray[np.int64]) -> Totals:
        return {"prompt_counts": Tally.of(counts, "neighbour", "halving")}


@kernel
def _add_prompt(
    starts: Array,
    pixel: Array,
    code: Array,
    n_own: int,
    places: Array,
    phases: Array,
    window: int,
    counts: Array,
) -> None:
    lit = np.zeros(
        SIDE + CROSSTALK_RADIUS, uint64
    )  # a bit for each column, with a margin above and to the left
    hit_at = np.zeros((SIDE + CROSSTALK_RADIUS, 64), np.int64)
    row_of_square, last = uint64(2**_WIDTH - 1), len(phases) - 1
    for frame in range(n_own):
        lit[:] = 0
        for hit in range(uint64(starts[frame]), uint64(starts[frame + 1])):
            row, col = (
                places[uint64(pixel[hit]), 0] + CROSSTALK_RADIUS,
                places[uint64(pixel[hit]), 1] + CROSSTALK_RADIUS,
            )
            lit[uint64(row)] |= uint64(1) << uint64(col)
            hit_at[uint64(row), uint64(col)] = hit
        for hit in range(uint64(starts[frame]), uint64(starts[frame + 1])):
            row, col = places[uint64(pixel[hit]), 0], places[uint64(pixel[hit]), 1]
            found = uint64(0)  # the bits are in the order of the neighbours
            for down in range(CROSSTALK_RADIUS + 1):
                found |= (lit[uint64(row + down)] >> uint64(col) & row_of_square) << uint64(_WIDTH * down)
            found &= uint64(2 ** (_WIDTH**2 // 2) - 1)
            while found:
                neighbour = np.int64(trailing_zeros(found))
                found &= found - uint64(1)
                other = hit_at[row + neighbour // _WIDTH, col + neighbour % _WIDTH]
                own, its = (
                    phases[min(pixel[hit], last), code[hit]],
                    phases[min(pixel[other], last), code[other]],
                )
                size = abs(np.int64(np.int32(its - own)))
                if size <= window and NO_PHASE not in (own, its):
                    for halving in range(_HALVINGS):
                        counts[neighbour, halving] += size <= window >> halving


def crosstalk_by_offset(r: xr.Dataset, geometry: Geometry, excess: Any, variance: Any) -> dict[str, Any]:
    """The excess of the pairs at an offset over the hits of both pixels, since either can be the cause.

    `excess` and `variance` are by pair, and NaN for one that is to be left out.
    """
    partners = _partners(geometry)
    offset, a = np.nonzero(partners >= 0)
    b = partners[offset, a]
    numbers, occupancy = pair_number(a, b), (r.hits / r.n_frames).values.ravel()
    frames, kept = r.pair_frames.values[0, numbers], ~np.isnan(excess[numbers])
    excess, variance, causes, left_out = (
        np.bincount(offset, np.where(kept == wanted, term, 0), len(_DOWN)).astype(np.float64)
        for wanted, term in (
            (True, excess[numbers]),
            (True, variance[numbers]),
            (True, (occupancy[a] + occupancy[b]) * frames),
            (False, r.close_counts.values[0, numbers]),
        )
    )
    if has_sidebands(r) and not left_out[_NEIGHBOURS].any():
        adjacent = abs(_DOWN[offset]) + abs(_RIGHT[offset]) == 1
        if prompt := _prompt(r, a[adjacent], b[adjacent], excess[_NEIGHBOURS]):
            excess[_NEIGHBOURS], variance[_NEIGHBOURS] = prompt
    causes = np.where(causes > 0, causes, np.nan)

    def mirrored(half: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.concatenate([half, [np.nan], half[::-1]]).reshape(len(_OFFSETS), -1)

    return {
        "crosstalk": mirrored(excess / causes),
        # Where there is no coincidence, the error is that of one count.
        "crosstalk_error": mirrored(np.sqrt(np.maximum(variance, 1)) / causes),
        "row_offset": _OFFSETS,
        "col_offset": _OFFSETS,
    }


def _prompt(r: xr.Dataset, a: Any, b: Any, excess: Any) -> tuple[Any, Any] | None:
    """The neighbours' excess and its variance in a narrower window, if their peak clearly lies in one.

    The rest of the window then gives the accidentals. Those of neighbours can be rarer there than far
    away: in real data from pixels that share a TDC, by a third.
    """
    counts, singles = r.prompt_counts.values, r.time_counts.values.reshape(-1, r.sizes["time_bin"])
    spectra = fft.rfft(singles.astype(np.float32))
    cross = np.einsum("pf,pf->f", spectra[a], spectra.conj()[b])
    widths = [width for width in float(r.window_bins) / 2 ** np.arange(_HALVINGS) if width >= _LEAST_BINS]
    shares = np.array([fft.irfft(cross * window_spectrum(width, singles.shape[1]))[0] for width in widths])
    if len(shares) < 3 or shares[0] <= 0:
        return None
    shares /= shares[0]
    adjacent = abs(_DOWN[_NEIGHBOURS]) + abs(_RIGHT[_NEIGHBOURS]) == 1
    seen = counts[adjacent, : len(shares)].sum(axis=0)
    expected = shares * max(seen[0] - excess[adjacent].sum(), 0)
    # Rings from the window's edge inwards that show nothing of the peak. The last of them is a margin.
    plain = -np.diff(seen) < 1 - np.diff(expected) + 2 * np.sqrt(abs(np.diff(expected)))
    halving = int(np.cumprod(plain).sum()) - 1
    if halving < 1 or shares[halving] > 0.6:
        return None
    if seen[halving + 1] - expected[halving + 1] < 5 * np.sqrt(seen[halving + 1] + 1):
        return None
    ratio = shares[halving] / (1 - shares[halving])
    on, off = counts[:, halving], counts[:, 0] - counts[:, halving]
    return on - ratio * off, on + ratio**2 * off
