"""A user's own sum over the hits of a run."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from kelpiex._engine.frames import frames_of
from kelpiex._engine.lazy import array_in, task
from kelpiex._engine.measurement import totals_of
from kelpiex._engine.tally import Tally, Totals, as_dataset
from kelpiex._tiles.tile import Grid, Tile
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import require_memory, whole_number

MAX_LAG = 1000


class HitTile(NamedTuple):
    """The tile that a user's function gets. Its integers are wide, so that arithmetic cannot overflow."""

    starts: NDArray[np.int64]
    pixel: NDArray[np.int64]
    value: NDArray[np.int64]
    file: int
    frame_in_file: NDArray[np.int64]
    n_own: int


def sum_tiles(
    ds: xr.Dataset, function: Callable[[Any], Any], *, coords: Mapping[str, Any], max_lag: int = 0
) -> xr.DataArray:
    """Add up a function of your own over all the hits of a run, as fast as a built-in measurement.

    The run is cut into tiles, each a short stretch of one file's frames. `function(tile)` counts
    what one tile holds, and must give the same total however the run is cut.

    | attribute of a tile | holds |
    |---|---|
    | `starts` | the hits of the tile's frame `f` are at `starts[f]:starts[f + 1]`, in no particular order |
    | `pixel` | each hit's `32 * row + col`. Masked pixels have no hits |
    | `value` | each hit's code, or its count |
    | `n_own` | the number of frames to count. Any later ones are look-ahead, which another tile counts |
    | `file` | the number of the file in the run, from 0 |
    | `frame_in_file` | the number of each frame in that file |

    Args:
        ds: A run, or any selection of one.
        function: Takes a tile and returns an array of the shape that `coords` gives. It may use
            NumPy or call Numba. It is first tried on a made-up tile of one hit, to learn whether it
            gives whole numbers, which are added exactly, or floats.
        coords: The labels along each dimension of the result, such as `{"n": range(1025)}`. An
            empty mapping gives one number.
        max_lag: The frames of look-ahead, up to 1000. Frame `f + k` of a tile is then always `k`
            frames after frame `f`. The look-ahead ends with the file, and at a gap in the selection.

    Returns:
        The lazy sum.

    Examples:
        >>> run = kx.open_run("demo/raw/pairs")
        >>> def frames_by_hits(tile):
        ...     return np.bincount(np.diff(tile.starts), minlength=1025)
        >>> frames = kx.sum_tiles(run, frames_by_hits, coords={"n": range(1025)})
        >>> int(frames.sum())
        40000
    """
    frames = frames_of(ds)
    max_lag = whole_number("max_lag", max_lag, 0, MAX_LAG)
    if not callable(function):
        raise KelpieError(f"sum_tiles needs a function of a tile, not a {type(function).__name__}.")
    try:
        sizes = {dim: len(labels) for dim, labels in coords.items()}
    except (AttributeError, TypeError):
        raise KelpieError(
            'coords must give the labels of each dimension, as in {"n": range(1025)}.'
        ) from None
    require_memory(
        32 * math.prod(sizes.values()), f"A sum of the shape {tuple(sizes.values())}", "Use fewer bins."
    )
    pixels = frames.sensor_pixels()
    dtype: np.dtype[Any] = np.dtype(np.int64)
    with suppress(Exception):  # if it fails on real tiles too, that error is the one to show
        one = np.ones(1, np.int64)
        trial = np.asarray(function(HitTile(np.arange(2), pixels[:1].copy(), one, 0, 0 * one, 1)))
        dtype = np.dtype(np.float64) if trial.dtype.kind == "f" else dtype
    (totals,) = totals_of(frames, [_UsersSum(function, sizes, dtype, pixels, max_lag)])
    array = array_in(
        task("sum-tiles", partial(_dense, dtype), [totals], ()), "sum", tuple(sizes.values()), dtype
    )
    notes = {"notes": frames.attrs["notes"]} if frames.attrs["notes"] else {}
    return xr.DataArray(xr.Variable(tuple(sizes), array, notes), dict(coords))


def _dense(dtype: np.dtype[Any], totals: Totals) -> dict[str, Any]:
    return {"sum": as_dataset(totals)["sum"].values.astype(dtype, copy=False)}


@dataclass(frozen=True, eq=False)
class _UsersSum:
    function: Callable[[HitTile], Any]
    sizes: dict[str, int]
    dtype: np.dtype[Any]
    pixels: NDArray[np.int64]  # on the sensor, of each position
    lookahead: int

    def start(self, grid: Grid, n_files: int) -> NDArray[Any]:
        return np.zeros(tuple(self.sizes.values()), self.dtype)

    def add(self, total: NDArray[Any], tile: Tile) -> None:
        for each in self._hit_tiles(tile):
            part = np.asarray(self.function(each))
            name = getattr(self.function, "__name__", "The function")
            if part.shape != total.shape or part.dtype.kind not in "biuf":
                raise KelpieError(
                    f"{name} returned {part.dtype} of the shape {part.shape}, and coords asks for "
                    f"numbers of the shape {total.shape}. With np.bincount, pass minlength and give coords "
                    "room for every value."
                )
            if part.dtype.kind == "f" and total.dtype.kind != "f" and (part % 1 != 0).any():
                raise KelpieError(f"{name} returns whole numbers for some tiles only. Always return floats.")
            np.add(total, part, out=total, casting="unsafe")

    def totals(self, total: NDArray[Any]) -> Totals:
        return {"sum": Tally(self.sizes).add(total)}

    def _hit_tiles(self, tile: Tile) -> Iterator[HitTile]:
        """Without the frames that do not count, which a user's function could take for empty ones."""
        starts, pixel, value = tile.hits()
        frames = np.arange(min(tile.n_frames, tile.n_own + self.lookahead))
        if tile.kept is not None:
            frames = frames[tile.kept[: len(frames)]]
        if tile.unobserved is not None:
            frames = frames[~tile.unobserved[frames].all(axis=1)]
        gaps = np.flatnonzero(np.diff(frames) > 1) + 1 if self.lookahead else frames[:0]
        for part in np.split(frames, gaps):
            if n_own := int(np.searchsorted(part, tile.n_own)):
                first, stop = starts[part[0]], starts[part[-1] + 1]
                yield HitTile(
                    np.append(starts[part], stop) - first,
                    self.pixels.take(pixel[first:stop]),
                    value[first:stop].astype(np.int64),
                    tile.file,
                    tile.first + part,
                    n_own,
                )
