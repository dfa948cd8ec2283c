"""Adds up a user's own function over the hits of a run."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd
import xarray as xr
from dask.base import tokenize
from numpy.typing import NDArray

from kelpiex._engine.frames import Frames, frames_of
from kelpiex._engine.graph import Request, array_in, lazy_totals, task
from kelpiex._engine.snapshot import Snapshot
from kelpiex._engine.tally import Tally, Totals, as_dataset
from kelpiex._parallel.client import active_client
from kelpiex._tiles.tile import Grid, Tile
from kelpiex._util.errors import KelpieError
from kelpiex._util.limits import require_memory, whole_number

MAX_LAG = 1000
# The first frames show the type of a sum. While they give only whole zeros, more of them are tried.
TRIAL_FRAMES = (16, 2**10, 2**15, 2**20)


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
        function: Takes a tile and returns numbers of the shape that `coords` gives. It may use NumPy or
            call Numba. It is copied at once, with all that it refers to, so later changes do not reach
            the sum. It is also tried on the first frames, to learn whether it gives whole numbers, which
            are added exactly. Masked elements add nothing, and the labels of a DataArray, a Series or a
            dict are matched to `coords`.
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
    name, labels = getattr(function, "__name__", "The function"), copy.deepcopy(dict(coords))
    counted = UsersSum(Snapshot.of(function), name, labels, frames.sensor_pixels(), max_lag)
    dtype = _type_on_data(frames, counted)
    totals = lazy_totals([Request.of(frames.reading, counted)])
    dense = task("sum-tiles", partial(_dense, name, dtype), totals, dtype)
    array = array_in(dense, "sum", tuple(sizes.values()), dtype)
    notes = {"notes": frames.attrs["notes"]} if frames.attrs["notes"] else {}
    return xr.DataArray(xr.Variable(tuple(sizes), array, notes), dict(coords))


def _type_on_data(frames: Frames, counted: "UsersSum") -> np.dtype[Any]:
    """Tries the function on the first frames, since a lazy array must state its type.

    Integer zeros show none: `np.bincount` gives them for an empty list of weights.
    """
    scheduler = None if active_client() else "synchronous"  # persisted frames live on the cluster
    n_frames = frames.reading.source.n_frames
    with suppress(Exception):  # computing the sum will raise it again
        for stop in TRIAL_FRAMES:
            first = frames if stop >= n_frames else frames_of(frames.ds.isel(frame=slice(stop)))
            (totals,) = dask.compute(*lazy_totals([Request.of(first.reading, counted)]), scheduler=scheduler)
            found = as_dataset(totals)["sum"].values
            if found.any() or found.dtype.kind != "i" or first is frames:
                return found.dtype
    return np.dtype(np.int64)


def _dense(name: str, dtype: np.dtype[Any], totals: Totals) -> dict[str, Any]:
    found = as_dataset(totals)["sum"].values
    if not np.can_cast(found.dtype, dtype) and not np.array_equal(found, found.real.round()):
        raise KelpieError(
            f"{name} returns {dtype} for the first frames, and {found.dtype} later. "
            f"Always return {'floats' if found.dtype.kind == 'f' else 'complex numbers'}."
        )
    return {"sum": (found if dtype.kind == "c" else found.real).astype(dtype, copy=False)}


@dataclass
class _Running:
    function: Callable[[HitTile], Any]  # each task has a copy of its own
    total: NDArray[Any]


@dataclass(frozen=True, eq=False)
class UsersSum:
    """The sum of what a user's function returns for each tile."""

    function: Snapshot
    name: str
    coords: dict[str, Any]
    pixels: NDArray[np.int64]  # on the sensor, of each position
    lookahead: int

    def __dask_tokenize__(self) -> object:
        labels = [(dim, tokenize(np.asarray(each))) for dim, each in self.coords.items()]
        return self.function.identity, labels, tokenize(self.pixels), self.lookahead

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.coords.values()))

    def start(self, grid: Grid, n_files: int) -> _Running:
        return _Running(self.function.copy(), np.zeros(self.shape, np.int64))

    def add(self, state: _Running, tile: Tile) -> None:
        for each in self._hit_tiles(tile):
            part = self._numbers(state.function(each))
            if part.dtype.kind in "fc":
                state.total = state.total.astype(np.result_type(state.total, part), copy=False)
            # NumPy would add signed and unsigned integers as floats.
            np.add(state.total, part, out=state.total, dtype=state.total.dtype, casting="unsafe")

    def totals(self, state: _Running) -> Totals:
        return {"sum": Tally(dict(zip(self.coords, self.shape, strict=True))).add(state.total)}

    def _numbers(self, returned: Any) -> NDArray[Any]:
        """Converts what the function returned to a plain array in the order of `coords`."""
        if isinstance(returned, Mapping) and not isinstance(returned, xr.Dataset):
            returned = pd.Series(returned, dtype=None if returned else np.int64)
        if isinstance(returned, pd.Series | pd.DataFrame | xr.DataArray | xr.Variable):
            returned = self._by_label(returned)
        elif hasattr(returned, "toarray"):  # SciPy's sparse arrays
            returned = returned.toarray()
        elif returned is np.ma.masked:
            returned = 0
        elif isinstance(returned, list | tuple):  # they may hold masked arrays
            returned = np.ma.array(returned)
        part = np.asarray(np.ma.filled(returned, 0))
        if part.shape != self.shape or part.dtype.kind not in "biufc":
            raise KelpieError(
                f"{self.name} returned {part.dtype} of the shape {part.shape}, and coords asks for numbers "
                f"of the shape {self.shape}. With np.bincount, pass minlength and give coords room for every "
                "value."
            )
        return part

    def _by_label(self, returned: Any) -> NDArray[Any]:
        """Adds each value at its labels in an array of zeros."""
        array, dims = xr.DataArray(returned), list(self.coords)
        if set(array.dims) == set(dims):
            array = array.transpose(*dims)
        elif array.ndim != len(dims) or not all(
            # pandas names an axis after a column, or not at all.
            its == dim or (its not in dims and (its == f"dim_{axis}" or hasattr(returned, "index")))
            for axis, (its, dim) in enumerate(zip(array.dims, dims, strict=True))
        ):
            raise KelpieError(
                f"{self.name} returned the dimensions {array.dims}, and coords has {tuple(dims)}. "
                "Give them the same names."
            )
        places = [self._places(array, its, dim) for its, dim in zip(array.dims, dims, strict=True)]
        if array.dtype.kind not in "biufc" or not dims:
            return array.values
        part = np.zeros(self.shape, np.int64 if array.dtype.kind in "biu" else array.dtype)
        np.add.at(part, np.ix_(*places), array.values.astype(part.dtype))
        return part

    def _places(self, array: xr.DataArray, axis: Any, dim: str) -> Any:
        """Returns the position in `coords` of each entry along an axis."""
        wanted = pd.Index(self.coords[dim])
        if axis not in array.coords or wanted.equals(array.get_index(axis)):
            if array.sizes[axis] != len(wanted):
                raise KelpieError(
                    f"{self.name} returned {array.sizes[axis]} values without labels along {dim}, and coords "
                    f"has {len(wanted)}. Label them, or return them all."
                )
            return np.arange(len(wanted))
        places = wanted.get_indexer(array.get_index(axis))
        if (places < 0).any():
            raise KelpieError(
                f"{self.name} returned the label {array.get_index(axis)[places < 0][0]} along {dim}, which "
                "coords lacks. Add it there, or return a plain array."
            )
        return places

    def _hit_tiles(self, tile: Tile) -> Iterator[HitTile]:
        """Leaves out the frames that do not count, which a user's function could take for empty ones."""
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
