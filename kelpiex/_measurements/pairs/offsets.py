"""The cross-talk between pixels, by their offset."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy import uint64
from numpy.typing import NDArray
from scipy import fft

from kelpiex._engine.tally import Tally, Totals
from kelpiex._measurements.pairs.accidentals import has_sidebands, window_spectrum
from kelpiex._measurements.pairs.common_light import CROSSTALK_RADIUS
from kelpiex._measurements.pairs.geometry import Geometry
from kelpiex._measurements.pairs.pair_kernels import with_phases
from kelpiex._measurements.pairs.triangle import pair_number
from kelpiex._raw.frame import SIDE
from kelpiex._sources.compiling import Array, kernel
from kelpiex._sources.tile import Grid, Tile

MAX_OFFSET = 8
_OFFSETS = np.arange(-MAX_OFFSET, MAX_OFFSET + 1)
# The first half of the offsets holds each pair once; the second half is its mirror image.
_DOWN, _RIGHT = _OFFSETS[np.stack(np.divmod(np.arange(len(_OFFSETS) ** 2 // 2), len(_OFFSETS)))]
_NEIGHBOURS = np.flatnonzero(np.maximum(abs(_DOWN), abs(_RIGHT)) <= CROSSTALK_RADIUS)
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
    partners: NDArray[np.int16]  # (pixel, neighbour); one past the last pixel where there is none
    lookahead = 0

    @classmethod
    def of(cls, close_pairs: Any, geometry: Geometry) -> "PromptNeighbours":
        partners = np.ascontiguousarray(_partners(geometry)[_NEIGHBOURS].T, np.int16)
        partners[partners < 0] = len(partners)
        return cls(close_pairs.phases, close_pairs.window, partners)

    def start(self, grid: Grid, n_files: int) -> NDArray[np.int64]:
        return np.zeros((len(_NEIGHBOURS), _HALVINGS), np.int64)

    def add(self, counts: NDArray[np.int64], tile: Tile) -> None:
        _add_prompt(*with_phases(*tile.hits(), self.phases), tile.n_own, self.partners, self.window, counts)

    def totals(self, counts: NDArray[np.int64]) -> Totals:
        return {"prompt_counts": Tally.of(counts, "neighbour", "halving")}


@kernel
def _add_prompt(
    starts: Array, pixel: Array, phase: Array, n_own: int, partners: Array, window: int, counts: Array
) -> None:
    latest = np.full(len(partners) + 1, -1)  # each pixel's last hit, and no pixel's
    n_neighbours = partners.shape[1]
    found = np.empty((3, partners.size + 1), np.int64)
    for frame in range(n_own):
        first, stop, n = starts[frame], starts[frame + 1], 0
        for hit in range(uint64(first), uint64(stop)):
            latest[pixel[hit]] = hit
        for hit in range(uint64(first), uint64(stop)):
            its = partners[pixel[hit]]
            for neighbour in range(uint64(n_neighbours)):
                other = latest[uint64(its[neighbour])]
                found[0, uint64(n)], found[1, uint64(n)], found[2, uint64(n)] = hit, other, neighbour
                n += other >= first
        for k in range(n):
            size = abs(np.int64(np.int32(phase[found[1, k]] - phase[found[0, k]])))
            for halving in range(_HALVINGS):
                counts[found[2, k], halving] += size <= window >> halving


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
